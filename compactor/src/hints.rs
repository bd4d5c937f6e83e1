//! What a compactor remembers between rounds, to save reads and to avoid running into the same fault twice. These are
//! only hints: forgetting them makes nothing less safe.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Extent, FormatLevel, FullScan, Offset, Partition, StorageClass, TopicConfig, TopicId};
use siltlog_reader::{BatchTime, BlockKey, ReadError};
use tokio::time::Instant;

use crate::disk_full::SpaceShortage;
use crate::erase::ErasureHints;
use crate::{CompactError, Compactor, PartitionId};

/// What earlier rounds have learnt. It is cleared every [`HINTS_LIFETIME`].
#[derive(Default)]
pub(crate) struct Hints {
    /// When the hints were last cleared.
    pub since: Option<Instant>,
    /// Whether the compactor has looked for dead bytes and orphans since then.
    pub has_scanned: bool,
    /// What the reclaim job has learnt, if it has just done its half of a full scan. The sweep does the other half.
    pub full_scan: Option<FullScan>,
    /// Whether something was left for another round, which must begin at the head.
    pub needs_another_round: bool,
    /// Whether a job was left out because another compactor had finished one that overlaps it.
    pub has_skipped_jobs: bool,
    /// Since when paging has been put off because other compactors are at work.
    pub paging_deferred_since: Option<Instant>,
    /// The format level at which an attempt to clamp future times left some behind. None is made again at that level.
    pub cannot_clamp_at: Option<FormatLevel>,
    /// Whether the compactor is freeing space in a full store, so that dead objects get no grace period.
    pub is_full: bool,
    /// Set when the store is full and nothing more could be freed.
    pub shortage: Option<SpaceShortage>,
    /// The keys of objects that could not be read. Another compactor may just have replaced and deleted them.
    suspects: BTreeSet<String>,
    /// The suspects from before the head was last confirmed. If the newer state leads to one of them again, it is
    /// damaged.
    earlier_suspects: BTreeSet<String>,
    /// The objects that are known to be damaged, which the jobs leave out.
    damaged: BTreeSet<Object>,
    /// Whether this pass has forgotten some damage, and so will try jobs that are likely to fail again.
    pub rechecks_damage: bool,
    /// The storage classes that the store has turned out not to have.
    pub refused_classes: BTreeSet<StorageClass>,
    /// How many stored bytes the repack job has read in this pass, and the time before which its rate allows no more.
    pub repack_read_bytes: u64,
    pub repack_paused_until: Option<Instant>,
    /// The topics whose pages had no segment that was due for repacking, with their settings at that time.
    pub nothing_to_repack: BTreeMap<TopicId, Arc<TopicConfig>>,
    pub erasures: ErasureHints,
    /// The faults that a pass reports in its summary.
    pub problems: BTreeSet<String>,
    /// For each partition, the time before which its dirty ratio need not be worked out again while its settings stay
    /// the same. `i64::MAX` marks a damaged partition, which the cleaner skips altogether.
    pub cleaning_paused_until: BTreeMap<PartitionId, (Arc<TopicConfig>, i64)>,
    /// For each partition with `retention.bytes`, the last search for its new start: the limit, the bytes produced by
    /// then, and the start offset that was found.
    pub size_retention_searches: BTreeMap<PartitionId, (u64, u64, Offset)>,
    /// The last result of [`Compactor::first_batch`], with the offset and the block that it holds for.
    first_batches: BTreeMap<(PartitionId, Boundary), (Offset, BlockKey, Option<BatchTime>)>,
}

/// An offset in a partition whose first batch the compactor looks up again and again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Boundary {
    /// The log start offset, for retention by time.
    LogStart,
    /// The first offset that the cleaner has not been through, for `max.compaction.lag.ms`.
    FirstDirty,
}

const HINTS_LIFETIME: Duration = Duration::from_secs(3600);

impl Hints {
    /// Resets what is counted for each pass. It also clears the hints once they are old, so that whatever has been
    /// repaired or left behind meanwhile is noticed.
    pub fn begin_pass(&mut self) {
        self.repack_read_bytes = 0;
        self.rechecks_damage = false;
        if self.since.is_none_or(|since| since.elapsed() >= HINTS_LIFETIME) {
            *self = Self { since: Some(Instant::now()), rechecks_damage: !self.damaged.is_empty(), ..Self::default() };
        }
    }

    pub fn has_damaged_page(&self) -> bool {
        self.damaged.iter().any(|object| matches!(object, Object::Page { .. }))
    }

    /// Records that the state has just been confirmed as the head, so a suspect that fails again is damaged.
    pub fn note_confirmed_head(&mut self) {
        self.earlier_suspects.append(&mut self.suspects);
    }
}

impl Compactor {
    /// Notes an object that could not be read, so that the round can go on without it. Returns whether it is known to
    /// be damaged. Any other error ends the round.
    pub(crate) fn note_unreadable(&self, error: ReadError) -> Result<bool, CompactError> {
        let ReadError::Damaged { key, .. } = &error else { return Err(error.into()) };
        let mut hints = self.hints.lock();
        let is_certain = hints.earlier_suspects.contains(key);
        if is_certain {
            hints.damaged.extend(Object::parse(key));
            hints.problems.insert(error.to_string());
        } else {
            hints.suspects.insert(key.clone());
            hints.needs_another_round = true;
        }
        Ok(is_certain)
    }

    pub(crate) fn is_damaged(&self, extent: &Extent) -> bool {
        self.hints.lock().damaged.contains(&Object::of(&extent.block))
    }

    /// The offset and time of the batch that holds `offset` or follows it. The result is cached while the block stays
    /// the same.
    pub(crate) async fn first_batch(
        &self,
        (partition_id, boundary): (PartitionId, Boundary),
        partition: &Partition,
        offset: Offset,
    ) -> Result<Option<BatchTime>, ReadError> {
        let Some(extent) = partition.extents_from(offset).next() else { return Ok(None) };
        let block = BlockKey::from(&*extent.block);
        let cached = self.hints.lock().first_batches.get(&(partition_id, boundary)).copied();
        if let Some((_, _, first)) = cached.filter(|cached| (cached.0, cached.1) == (offset, block)) {
            return Ok(first);
        }
        let first = self.reader.first_batch_since(partition, offset, i64::MIN).await?;
        // The time of a batch that a wrong clock has dated changes as more becomes known about it, so it is not cached.
        if !self.is_future(extent.written_ms) {
            self.hints.lock().first_batches.insert((partition_id, boundary), (offset, block, first));
        }
        Ok(first)
    }
}
