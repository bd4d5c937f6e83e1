//! Says where the bytes of a topic's erased records remain, and what removes them. The field names are part of the
//! product's interface.

use serde::Serialize;
use siltlog_metadata::backups::BackupDestination;
use siltlog_metadata::erasures::{Erasure, ErasureStage, TopicErasures};
use siltlog_metadata::{State, TopicId};
use utoipa::ToSchema;

/// All the erasures of a topic.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct ErasureReport {
    pub count: u64,
    /// How many keys they were given, and how many records their searches found.
    pub keys: u64,
    pub records: u64,
    /// When the last was made, in milliseconds since 1970.
    pub last_erased_at: i64,
    /// Each place that has had the erased records, or may have.
    pub places: Vec<PlaceReport>,
}

/// Whether one place still has bytes of erased records.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct PlaceReport {
    pub place: Place,
    /// The table's name, or the backup's URL if the user may describe the cluster.
    pub name: Option<String>,
    pub status: BytesStatus,
    /// When the oldest erasure was made that is known to be unfinished here, in milliseconds since 1970.
    pub pending_since: Option<i64>,
    /// What removes the bytes. It is null once they are gone.
    pub removed_by: Option<String>,
}

/// A kind of place that can have bytes of erased records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ErasurePlace)]
pub enum Place {
    /// The objects that the log refers to.
    Segments,
    /// The objects that the log no longer refers to, until they are collected.
    ReplacedObjects,
    /// The nodes' caches, in memory and on disk.
    Caches,
    Table,
    Backup,
    Exports,
    /// The noncurrent versions of deleted objects, in a bucket with versioning.
    OldVersions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BytesStatus {
    Remain,
    Gone,
    /// The store cannot see this place.
    Unknown,
}

const NEXT_BACKUP: &str = "a `siltlog backup` to it, once the segments have been rewritten";
const KEYS_IN_HEX: &str = "an erasure with --hex, if the log had dropped records whose keys another registry decodes";
const EXPIRY_RULE: &str = "a lifecycle rule that expires noncurrent versions";

impl ErasureReport {
    /// Returns `None` if the topic has had no erasure.
    pub(crate) fn new(state: &State, topic: TopicId) -> Option<Self> {
        let erasures = state.erasures(topic)?;
        let [rewritten, collected] = [ErasureStage::Rewritten, ErasureStage::Collected].map(|it| erasures.reached(it));
        let known =
            |place, name, through, removed_by: &str| PlaceReport::known(erasures, place, name, through, removed_by);
        let caches = known(Place::Caches, None, rewritten, "each node, once the segments have been rewritten");
        let mut places = vec![
            known(Place::Segments, None, rewritten, "a node's compactor, or `siltlog compact`"),
            known(Place::ReplacedObjects, None, collected, "a compactor, once its --gc-grace has passed"),
            match caches.status {
                BytesStatus::Remain => caches,
                _ => PlaceReport::unknown(Place::Caches, "a running node by itself, and a stopped one when it starts"),
            },
        ];
        let mut tables = Vec::from_iter(state.all_tables().filter(|table| table.definition.topic == topic));
        tables.sort_by_key(|table| &table.definition.name);
        for table in tables {
            let name = &table.definition.name;
            let removed_by = match &table.problem {
                _ if table.is_deleted => "a compactor, when it deletes the files of this deleted table".into(),
                Some(_) => format!("its next sync, which is failing; see `siltlog table describe {name}`"),
                None => format!("a node's compactor, or `siltlog table sync {name}`"),
            };
            places.push(known(Place::Table, Some(name.clone()), table.progress.erased_through, &removed_by));
        }
        for destination in state.backup_destinations() {
            places.push(PlaceReport::of_backup(erasures, destination));
        }
        places.push(PlaceReport::unknown(Place::Exports, "the next `siltlog export` to each destination"));
        places.push(PlaceReport::unknown(Place::OldVersions, &format!("{EXPIRY_RULE}, if the bucket has versioning")));
        Some(Self {
            count: erasures.last().number,
            keys: erasures.iter().map(|erasure| erasure.keys).sum(),
            records: erasures.iter().map(|erasure| erasure.records).sum(),
            last_erased_at: erasures.last().time_ms,
            places,
        })
    }

    pub(crate) fn hide_backup_urls(&mut self) {
        self.places.iter_mut().filter(|report| report.place == Place::Backup).for_each(|report| report.name = None);
    }

    /// Records that the store is a directory, or a bucket that has never had versioning.
    pub fn set_unversioned(&mut self) {
        self.places.retain(|report| report.place != Place::OldVersions);
    }

    /// Records that the bucket keeps old versions, for `expiry_days` if a rule that expires them is known.
    pub fn set_versioned(&mut self, expiry_days: Option<i32>) {
        let is_pending =
            |report: &PlaceReport| report.place == Place::ReplacedObjects && report.pending_since.is_some();
        let is_uncollected = self.places.iter().any(is_pending);
        for report in self.places.iter_mut().filter(|report| report.place == Place::OldVersions) {
            // The state does not say when the objects were deleted, so it is never known that a rule has taken effect.
            report.status = if expiry_days.is_none() || is_uncollected { BytesStatus::Remain } else { report.status };
            report.removed_by = Some(match expiry_days {
                Some(days) => format!("the bucket's lifecycle rule, {days}d after each object was deleted"),
                None => format!("nothing that was found; the bucket has versioning, and needs {EXPIRY_RULE}"),
            });
        }
    }
}

impl PlaceReport {
    /// A place that has finished the erasures up to the number `through`.
    fn known(erasures: &TopicErasures, place: Place, name: Option<String>, through: u64, removed_by: &str) -> Self {
        let pending_since = erasures.get(through + 1).map(|erasure| erasure.time_ms);
        let status = if pending_since.is_some() { BytesStatus::Remain } else { BytesStatus::Gone };
        Self { place, name, status, pending_since, removed_by: pending_since.map(|_| removed_by.into()) }
    }

    /// A run erases from every point that it keeps. But until the segments have been rewritten each run copies the
    /// records again first, and one that is killed leaves them there.
    fn of_backup(erasures: &TopicErasures, destination: &BackupDestination) -> Self {
        let is_applied = |erasure: &&Erasure| {
            erasure.stage() > ErasureStage::Hidden
                && destination.last.is_some_and(|last| erasure.fence.unwrap_or(erasure.slot) < last.next_slot)
        };
        let (name, through) = (Some(destination.url.clone()), erasures.iter().take_while(is_applied).count() as u64);
        let report = Self::known(erasures, Place::Backup, name, through, NEXT_BACKUP);
        if report.status == BytesStatus::Gone && erasures.iter().any(|erasure| erasure.has_other_registry) {
            return Self { name: report.name, ..Self::unknown(Place::Backup, KEYS_IN_HEX) };
        }
        report
    }

    fn unknown(place: Place, removed_by: &str) -> Self {
        Self {
            place,
            name: None,
            status: BytesStatus::Unknown,
            pending_since: None,
            removed_by: Some(removed_by.into()),
        }
    }
}
