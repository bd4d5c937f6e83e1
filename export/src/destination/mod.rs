//! The folder that an export goes to, and the steps that add each record to it exactly once.
//!
//! A run writes its files under staged names, which no reader takes for data. It then commits, by creating the next
//! ledger with put-if-absent, and only then renames the files. The next run finishes any renaming that was left undone,
//! and deletes files that were staged for a run number which has been taken. No ledger is ever deleted, because a
//! paused run could then take its number again.

mod keys;
mod publish;
mod staging;
mod swap;

use std::hash::Hasher;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use siltlog_store::{Backoff, CreateOutcome, Host, Store, StoreError, StoreErrorKind};
use siphasher::sip::SipHasher13;

pub(crate) use self::keys::{Attempt, run_of_file};
pub use self::keys::{LEDGER_FOLDER, STATE_FOLDER};
use self::keys::{
    PUBLISHED_FOLDER, STAGED_FOLDER, UPLOADS_FOLDER, is_data_file, is_ignorable, ledger_key, run_of_ledger,
    run_of_published,
};
pub use self::swap::LockedDirectory;
use crate::ExportError;
use crate::ledger::{LEDGER_FORMAT, Ledger};
use crate::stored::StoredFile;
use crate::table::{Field, Partitioning};

/// The directory or S3 prefix that holds an export's data files and ledgers.
#[derive(Clone)]
pub struct Destination {
    store: Store,
    /// The lock on a local destination, which lets a table of latest values be replaced atomically.
    directory: Option<Arc<LockedDirectory>>,
}

const COMMIT_TRIES: u32 = 40;
const PARALLEL_FOOTERS: usize = 16;

impl Destination {
    pub fn new(store: Store, directory: Option<LockedDirectory>) -> Self {
        Self { store, directory: directory.map(Arc::new) }
    }

    pub(crate) fn host(&self) -> &Host {
        self.store.host()
    }

    /// Builds the error for a destination that holds `what`, which this export cannot add to.
    pub(crate) fn refuse(&self, what: impl std::fmt::Display) -> ExportError {
        ExportError::Refused(format!("{} holds {what}; nothing was changed, so choose another --to", self.store.url()))
    }

    /// Returns the newest ledger, or `None` for an empty destination. One that has files but no ledger is refused.
    pub(crate) async fn newest_ledger(&self) -> Result<Option<Ledger>, ExportError> {
        let mut seen_run = None;
        loop {
            let run = self.last_run().await?;
            let unexpected = match run {
                0 => self.store.find_key(|key| !is_ignorable(key)).await?,
                _ => match self.ledger(run).await? {
                    Some(ledger) => return Ok(Some(ledger)),
                    None => Some(ledger_key(run)),
                },
            };
            let Some(key) = unexpected else { return Ok(None) };
            // Another export may have committed since the listing, so the same finding must be made twice.
            if seen_run.replace(run) == Some(run) {
                return Err(match run {
                    0 => self.refuse(format_args!("files that are no Siltlog export, such as {key:?}")),
                    _ => self.refuse(format_args!(
                        "an export whose newest ledger, {key}, is empty and has no copy under {PUBLISHED_FOLDER}/"
                    )),
                });
            }
        }
    }

    /// Reads the ledger of `run`. The JSON is read before the published copy: it is emptied only after that copy
    /// exists, so in this order the two reads cannot both miss.
    async fn ledger(&self, run: u64) -> Result<Option<Ledger>, ExportError> {
        let json = self.store.get(&ledger_key(run)).await?.filter(|bytes| !bytes.is_empty());
        let key =
            self.store.list(PUBLISHED_FOLDER, "").await?.into_iter().find(|key| run_of_published(key) == Some(run));
        if let Some(key) = key
            && let Some(file) = self.open(&key).await?
        {
            let ledger = self.decode(run, Ledger::json_in(file.metadata()))?;
            return Ok(Some(Ledger { is_published: json.is_none(), ..ledger }));
        }
        json.map(|json| self.decode(run, &json)).transpose()
    }

    /// Returns the number of the newest committed run, or 0 if there is none.
    pub(crate) async fn last_run(&self) -> Result<u64, StoreError> {
        Ok(self.store.list(LEDGER_FOLDER, "").await?.iter().filter_map(|key| run_of_ledger(key)).max().unwrap_or(0))
    }

    fn decode(&self, run: u64, bytes: &[u8]) -> Result<Ledger, ExportError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let damaged = |why: &dyn std::fmt::Display| {
            self.refuse(format_args!("an export whose ledger {} is damaged ({why})", ledger_key(run)))
        };
        if serde_json::from_slice::<Versioned>(bytes).map_err(|error| damaged(&error))?.format > LEDGER_FORMAT {
            return Err(ExportError::Refused(format!("{} was written by a newer Siltlog; upgrade", self.store.url())));
        }
        let ledger: Ledger = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        if ledger.run == run { Ok(ledger) } else { Err(damaged(&"it is another run's")) }
    }

    /// Commits a run by creating its ledger. Fails with [`ExportError::LostRace`] if another attempt has the run's
    /// number. After a store error, the run may or may not have been committed.
    pub(crate) async fn commit(&self, ledger: &Ledger) -> Result<(), ExportError> {
        let (key, body, mut backoff) = (ledger_key(ledger.run), [ledger.to_json().into()], Backoff::default());
        let mut timeouts = 0;
        loop {
            let answer = self.store.create(&key, &body, timeouts).await;
            if matches!(answer, Ok(CreateOutcome::Created)) {
                return Ok(());
            }
            // "Already exists" may be the answer to our own earlier request, or to a conflict that left no object.
            match self.store.get(&key).await? {
                Some(found) if !found.is_empty() && self.decode(ledger.run, &found)?.attempt == ledger.attempt => {
                    return Ok(self.store.ensure_durable(&key).await?);
                }
                // An emptied ledger may have been ours. But then its files are in place, and the next attempt does not
                // export their records again.
                Some(_) => return Err(ExportError::LostRace),
                None => {}
            }
            timeouts += u32::from(answer.as_ref().is_err_and(|error| error.kind == StoreErrorKind::TimedOut));
            match answer {
                Err(error) if !error.kind.is_retriable() || backoff.attempts() >= COMMIT_TRIES => {
                    return Err(error.into());
                }
                _ if backoff.attempts() >= COMMIT_TRIES => return Err(ExportError::LostRace),
                _ => backoff.pause(self.store.host()).await,
            }
        }
    }

    /// Returns the keys of the table's data files, sorted.
    pub(crate) async fn data_files(&self, partitioning: Partitioning) -> Result<Vec<String>, StoreError> {
        Ok(self.store.list("", "").await?.into_iter().filter(|key| is_data_file(key, partitioning)).collect())
    }

    /// Returns a digest that changes when a data file is added, removed, or replaced by one of another size.
    pub(crate) async fn listing_digest(&self, partitioning: Partitioning) -> Result<u64, StoreError> {
        let mut hasher = SipHasher13::new();
        for file in self.store.list_objects("").await?.iter().filter(|file| is_data_file(&file.key, partitioning)) {
            hasher.write(file.key.as_bytes());
            hasher.write(&file.size_bytes.to_le_bytes());
        }
        Ok(hasher.finish())
    }

    pub(crate) async fn open(&self, key: &str) -> Result<Option<StoredFile>, ExportError> {
        StoredFile::open(&self.store, key).await
    }

    /// Returns the files among `keys` that must be rewritten to have `fields`, with their sizes.
    ///
    /// `outdated` is sorted. The files that it names must be rewritten even if they have those fields, for as long as
    /// they are of format 1.
    pub(crate) async fn stale_files(
        &self,
        keys: &[String],
        fields: &[Field],
        outdated: &[String],
        run: u64,
    ) -> Result<Vec<(String, u64)>, ExportError> {
        let check = async |key: &String| {
            let Some(file) = self.open(key).await? else { return Ok(None) };
            Ok(file.is_stale(fields, outdated, run)?.then(|| (key.clone(), file.size_bytes())))
        };
        let found = futures_util::stream::iter(keys).map(check).buffered(PARALLEL_FOOTERS);
        found.try_filter_map(async |stale| Ok(stale)).try_collect().await
    }

    /// Deletes what was staged for runs up to and including `published`. Returns the last time at which anything was
    /// staged for a later run.
    pub(crate) async fn clean_up_staged(&self, published: u64) -> Result<Option<i64>, StoreError> {
        self.store
            .clear_staging(LEDGER_FOLDER, move |key, _| run_of_ledger(key).is_some_and(|run| run <= published))
            .await?;
        self.delete_staged(move |key| run_of_file(key).is_some_and(|run| run <= published)).await
    }

    /// Deletes what `attempt` has staged. The attempt must not have been committed, and must never be.
    pub(crate) async fn discard(&self, attempt: &Attempt) -> Result<(), StoreError> {
        let prefix = format!("{STAGED_FOLDER}/{}", attempt.prefix());
        self.delete_staged(move |key| key.starts_with(&prefix)).await.map(drop)
    }

    /// Deletes the staged files and aborts the uploads whose keys `is_dead` accepts. Returns the last time at which any
    /// of the others was written.
    async fn delete_staged(
        &self,
        is_dead: impl Fn(&str) -> bool + Clone + Send + 'static,
    ) -> Result<Option<i64>, StoreError> {
        let (uploads, staged) =
            tokio::try_join!(self.store.list_objects(UPLOADS_FOLDER), self.store.list_objects(STAGED_FOLDER))?;
        let (mut dead, mut newest_ms) = (Vec::new(), None);
        for object in uploads.into_iter().chain(staged) {
            let upload_key = object.key.strip_prefix(UPLOADS_FOLDER).and_then(|key| key.strip_prefix('/'));
            match upload_key.unwrap_or(&object.key) {
                key if run_of_file(key).is_none() => {}
                key if !is_dead(key) => newest_ms = newest_ms.max(Some(object.modified_ms)),
                key if upload_key.is_some() => self.store.abandon_upload(UPLOADS_FOLDER, key).await?,
                _ => dead.push(object.key),
            }
        }
        self.store.delete(&dead).await?;
        let (half_written, _) = self.store.clear_staging(STAGED_FOLDER, move |key, _| is_dead(key)).await?;
        let is_writing = half_written.iter().any(|key| run_of_file(key).is_some());
        Ok(newest_ms.or(is_writing.then(|| self.store.host().now_ms())))
    }
}
