//! The catalog, which lists the points that a backup keeps. Committing the next one is the only way to change a backup.

use bytes::Bytes;
use siltlog_manifest::chain::envelope;
use siltlog_manifest::chain::keys::BACKUP_MARKER;
use siltlog_metadata::{ClusterId, CommitId, FormatLevel, Slot};
use siltlog_store::{Backoff, CreateOutcome, Store, StoreError};

use crate::{Backup, BackupError, keys};

/// One version of the list of points. A backup that has none yet has the empty catalog number 0.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Catalog {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// A random number, by which a run tells its own catalog from a rival's.
    #[prost(fixed64, tag = "2")]
    id: u64,
    /// The points, in the order in which they were made. That need not be the order of their times.
    #[prost(message, repeated, tag = "3")]
    pub points: Vec<Point>,
}

/// What the catalog says about one point.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Point {
    /// Users name the point by this. It is the number of the catalog that first had it.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// The point has everything that was acknowledged before this time.
    #[prost(int64, tag = "2")]
    pub time_ms: i64,
    /// The generation and the id give the keys of its state and of its list of copies.
    #[prost(uint64, tag = "3")]
    pub(crate) generation: u64,
    #[prost(fixed64, tag = "4")]
    pub(crate) id: u64,
    #[prost(message, required, tag = "5")]
    pub cluster: ClusterId,
    #[prost(message, required, tag = "6")]
    pub last_slot: Slot,
    #[prost(message, required, tag = "7")]
    pub last_commit: CommitId,
    #[prost(uint64, tag = "8")]
    pub records: u64,
    /// The number and the size of the copies that it needs, most of which other points share.
    #[prost(uint64, tag = "9")]
    pub objects: u64,
    #[prost(uint64, tag = "10")]
    pub size_bytes: u64,
    /// How many erasures the cluster had had when the point was last found to have none of their records.
    #[prost(uint64, tag = "11")]
    pub(crate) erasures: u64,
}

const MAGIC: [u8; 4] = *b"SLBC";
/// A catalog is deleted once there are this many later ones.
pub(crate) const KEPT_CATALOGS: u64 = 100;
/// How often a put-if-absent that has left no object is sent.
const CREATE_ATTEMPTS: u32 = 30;

impl Catalog {
    /// The generation of whatever is written for the next catalog.
    pub fn next_generation(&self) -> u64 {
        self.number + 1
    }

    /// The last point to have been made whose time is not after `time_ms`.
    pub fn point_at(&self, time_ms: i64) -> Option<Point> {
        self.points.iter().rfind(|point| point.time_ms <= time_ms).copied()
    }
}

impl Point {
    pub(crate) fn keys(&self) -> [String; 2] {
        keys::point(self.generation, self.id)
    }
}

impl Backup {
    /// Reads the newest catalog.
    pub async fn catalog(&self) -> Result<Catalog, BackupError> {
        let Some(number) = self.newest_catalog_number().await? else { return Ok(Catalog::default()) };
        let key = keys::catalog(number);
        let damaged = |why: &str| {
            let advice = "delete it to go back to the catalog before it, which lacks the newest point";
            BackupError::damaged(&self.store, &key, format_args!("{why}; {advice}"))
        };
        let bytes = self.store.get(&key).await?.ok_or(BackupError::Conflict)?;
        match envelope::decode::<Catalog>(&key, MAGIC, &bytes) {
            Ok(catalog) if catalog.number == number => Ok(catalog),
            Ok(_) => Err(damaged("it is a copy of another catalog")),
            Err(siltlog_manifest::ManifestError::Corrupt { why, .. }) => Err(damaged(&why)),
            Err(error) => Err(error.into()),
        }
    }

    /// Reads the newest catalog, and fails unless it has a point.
    pub async fn catalog_with_points(&self) -> Result<Catalog, BackupError> {
        let (catalog, url) = (self.catalog().await?, self.store.url());
        if !catalog.points.is_empty() {
            return Ok(catalog);
        }
        Err(BackupError::Refused(if self.store.exists(BACKUP_MARKER).await? {
            format!("no run of the backup at {url} has finished; run `siltlog backup` again")
        } else if self.holds_store().await? {
            format!("{url} is a store, not a backup; `siltlog backup` makes a backup of it")
        } else {
            format!("there is no backup at {url}")
        }))
    }

    /// Commits the catalog after `base`, with these points. Returns `None` if another run has done so first.
    ///
    /// The points may refer only to what the points of `base` refer to, and to objects of its next generation. Anything
    /// else may be deleted at any moment.
    pub async fn commit(&self, base: &Catalog, points: Vec<Point>) -> Result<Option<Catalog>, BackupError> {
        let catalog = Catalog { number: base.next_generation(), id: self.store.host().random() as u64, points };
        let bytes = envelope::encode(MAGIC, FormatLevel::FIRST.0, &catalog);
        if create_or_read(&self.store, &keys::catalog(catalog.number), &bytes).await? != bytes {
            return Ok(None);
        }
        // The name of a deleted catalog is free again. A paused run that filled it and believed that it had committed
        // would delete the copies of the real points.
        let newest = self.newest_catalog_number().await?.unwrap_or_default();
        Ok((newest < catalog.number + KEPT_CATALOGS).then_some(catalog))
    }

    pub(crate) async fn newest_catalog_number(&self) -> Result<Option<u64>, StoreError> {
        Ok(self.store.list(keys::CATALOGS, "").await?.iter().filter_map(|key| keys::parse_catalog(key)).max())
    }
}

/// Puts `bytes` at `key` unless there is an object already, and returns what is there afterwards.
pub(crate) async fn create_or_read(store: &Store, key: &str, bytes: &Bytes) -> Result<Bytes, BackupError> {
    let mut backoff = Backoff::default();
    loop {
        let failure = match store.create(key, std::slice::from_ref(bytes), backoff.attempts()).await {
            Ok(CreateOutcome::Created) => return Ok(bytes.clone()),
            Ok(CreateOutcome::ReportedExisting) => None,
            Err(error) => Some(error),
        };
        // The write may have landed with its reply lost, or have collided with its own earlier attempt.
        if let Some(found) = store.get(key).await? {
            store.ensure_durable(key).await?;
            return Ok(found);
        }
        if backoff.attempts() == CREATE_ATTEMPTS || failure.as_ref().is_some_and(|error| !error.kind.is_retriable()) {
            return Err(failure.map_or(BackupError::Conflict, BackupError::Store));
        }
        backoff.pause(store.host()).await;
    }
}
