//! Finds a table's newest version, and takes the number of the next.

use bytes::Bytes;
use siltlog_guards::Guard;
use siltlog_store::{Backoff, CreateOutcome, StoreErrorKind};

use super::names::{METADATA_FOLDER, metadata_path, retired_path, version_of_metadata};
use super::{TableStore, TableVersion};
use crate::TableError;
use crate::iceberg::{MetadataError, TableMetadata};

/// The metadata file of a committed version.
#[derive(Debug, Clone)]
pub struct StoredMetadata {
    pub version: u64,
    pub json: Bytes,
    pub metadata: TableMetadata,
    /// Where the file is now, which Iceberg calls the metadata location.
    pub url: String,
}

/// A version with this property is the last of a deleted table. It stays so that its number is not used again.
pub const DROPPED_PROPERTY: &str = "siltlog.dropped";
/// This property has the number of the version that applied the last erasure.
pub const ERASED_PROPERTY: &str = "siltlog.erased";
/// The search for the newest version steps forward this often before it lists the folder instead.
const PROBES: u32 = 4;
const COMMIT_TRIES: u32 = 20;

impl StoredMetadata {
    /// Whether the version was committed at another location, so that its paths lead engines to the original's files.
    pub fn is_moved(&self, table: &TableStore) -> bool {
        self.metadata.location != table.url
    }

    pub fn is_dropped(&self) -> bool {
        self.property(DROPPED_PROPERTY).is_some()
    }

    /// The metadata files of the versions before this one must not keep their contents.
    pub(super) fn first_kept_version(&self) -> u64 {
        let erased = self.property(ERASED_PROPERTY).and_then(|version| version.parse().ok());
        if self.is_dropped() { self.version } else { erased.unwrap_or(0) }
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.metadata.properties.get(name).map(String::as_str)
    }
}

impl TableStore {
    /// Returns a version that was the newest at some time during the call, or `None` if there has been no commit.
    /// `known_version` only saves a listing, and may be 0, stale or too high.
    pub async fn newest(&self, known_version: u64) -> Result<Option<StoredMetadata>, TableError> {
        if known_version > 0
            && let Some(found) = self.newest_near(known_version).await?
        {
            return Ok(Some(found));
        }
        let mut last_listed = None;
        loop {
            let keys = self.store.list(&self.key(METADATA_FOLDER), "").await?;
            let listed = keys.iter().filter_map(|key| version_of_metadata(self.path(key))).max().unwrap_or(0);
            if listed == 0 && !self.is_retired(0).await? {
                return Ok(None);
            }
            if listed > 0
                && let Some(found) = self.newest_near(listed).await?
            {
                return Ok(Some(found));
            }
            // Commits and a sweep may have overtaken the listing, so the same finding must be made twice.
            if last_listed.replace(listed) == Some(listed) {
                return Err(match self.store.size(&self.key(&metadata_path(listed))).await? {
                    Some(0) => TableError::damaged(&self.url_of(&metadata_path(listed)), "it is empty"),
                    _ => TableError::Missing { key: format!("the newest file in {}", self.url_of(METADATA_FOLDER)) },
                });
            }
        }
    }

    /// Returns the newest version if it is `version` or comes soon after it.
    async fn newest_near(&self, mut version: u64) -> Result<Option<StoredMetadata>, TableError> {
        let mut probes = 0;
        while self.store.exists(&self.key(&metadata_path(version + 1))).await? {
            (version, probes) = (version + 1, probes + 1);
            if probes == PROBES {
                return Ok(None);
            }
        }
        let path = metadata_path(version);
        // The files of a deleted table's last volume are emptied, and so are those from before an erasure.
        let Some(json) = self.store.get(&self.key(&path)).await?.filter(|json| !json.is_empty()) else {
            return Ok(None);
        };
        // The markers are read last. Only then do they prove that the file was not a paused process's, and that the
        // next one was not merely deleted.
        let spans_volumes = self.volume(version) != self.volume(version + 1);
        if self.is_retired(version).await? || spans_volumes && self.is_retired(version + 1).await? {
            return Ok(None);
        }
        self.store.ensure_durable(&self.key(&path)).await?;
        let url = self.url_of(&path);
        match TableMetadata::decode(&json, version) {
            Ok(metadata) => Ok(Some(StoredMetadata { version, json, metadata, url })),
            Err(MetadataError::Malformed(why)) => Err(TableError::damaged(&url, why)),
            Err(MetadataError::Newer) => {
                Err(TableError::Refused(format!("{url} was written by a newer Siltlog; upgrade this one")))
            }
            Err(MetadataError::Foreign) => Err(TableError::Refused(format!(
                "{url} was written by another program, and only Siltlog may write to its tables"
            ))),
        }
    }

    /// Whether `current` is no longer the newest version. That is also so if its own file has gone.
    pub async fn has_newer(&self, current: &TableVersion) -> Result<bool, TableError> {
        self.is_superseded(&current.stored).await
    }

    pub(super) async fn is_superseded(&self, stored: &StoredMetadata) -> Result<bool, TableError> {
        let [own, next] = [stored.version, stored.version + 1].map(|version| self.key(&metadata_path(version)));
        let (own_bytes, has_next) = futures_util::try_join!(self.store.size(&own), self.store.exists(&next))?;
        Ok(has_next || own_bytes != Some(stored.json.len() as u64) || self.is_retired(stored.version + 1).await?)
    }

    /// Commits `json` as `version`. After any error, even `LostRace`, the version may be this one all the same.
    pub(super) async fn create_version(&self, version: u64, json: &Bytes) -> Result<(), TableError> {
        let key = self.key(&metadata_path(version));
        let (mut backoff, mut timeouts) = (Backoff::default(), 0);
        loop {
            let answer = self.store.create(&key, std::slice::from_ref(json), timeouts).await;
            if matches!(answer, Ok(CreateOutcome::Created)) || answer.is_ok() && !Guard::TableReadsVersion.is_on() {
                break;
            }
            // "Already exists" may be the answer to our own earlier request, or to a conflict that left no object.
            match self.store.get(&key).await? {
                Some(found) if found == json => break self.store.ensure_durable(&key).await?,
                Some(_) => return Err(TableError::LostRace),
                None => {}
            }
            timeouts += u32::from(answer.as_ref().is_err_and(|error| error.kind == StoreErrorKind::TimedOut));
            let may_retry = backoff.attempts() < COMMIT_TRIES;
            match answer {
                Err(error) if !error.kind.is_retriable() || !may_retry => return Err(error.into()),
                _ if !may_retry => return Err(TableError::LostRace),
                _ => backoff.pause(self.store.host()).await,
            }
        }
        if self.is_retired(version).await? {
            // The name may have been free only because a sweep had deleted the real version.
            self.store.delete(&[key]).await?;
            return Err(TableError::LostRace);
        }
        Ok(())
    }

    pub(super) fn volume(&self, version: u64) -> u64 {
        version / self.volume_versions
    }

    /// Whether the volume of `version` is retired.
    async fn is_retired(&self, version: u64) -> Result<bool, TableError> {
        let marker = self.key(&retired_path(self.volume(version)));
        Ok(Guard::TableChecksRetired.is_on() && self.store.exists(&marker).await?)
    }
}
