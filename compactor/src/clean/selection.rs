//! Chooses which partitions the cleaner goes through, and how far, as Kafka's `LogCleanerManager` does.

use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use siltlog_guards::Guard;
use siltlog_metadata::{Offset, Partition, State, Topic, TopicConfig};
use siltlog_reader::ReadError;

use super::filter::is_misdated;
use crate::hints::Boundary;
use crate::sizing::SegmentAffinity;
use crate::{CompactError, Compactor, PartitionId, PassMode};

/// A partition that is due for cleaning, like Kafka's `LogToClean`.
pub(crate) struct PartitionToClean {
    pub(super) partition_id: PartitionId,
    pub(super) config: Arc<TopicConfig>,
    pub(super) affinity: SegmentAffinity,
    /// The dirty offsets, whose records are to supersede older ones. The range is empty if only tombstones are due.
    pub(super) offsets: Range<Offset>,
    /// Whether an extent is rewritten however little that removes.
    pub(super) is_exact: bool,
    /// About how much there is to read, for reports of progress.
    pub(super) size_bytes: u64,
    pub(super) has_repacked: bool,
    /// Whether the partition has fresh extents, which must be sealed before they can be cleaned.
    pub has_fresh: bool,
}

/// A background pass lets tombstones overstay by one part in this many, so that one pass takes many of them. The
/// cleaner also checks this many times within `min.compaction.lag.ms` whether enough records have become old enough.
const SLACK_DIVISOR: i64 = 10;
/// Superseded records are left in place where a rewrite would gain little. Once they are one part in this many of the
/// clean bytes, the cleaner starts again from the first record that may have superseded one.
const STALE_DIVISOR: u64 = 10;
const PARALLEL_PARTITIONS: usize = 16;

impl Compactor {
    pub(crate) async fn dirty_partitions(&self, mode: PassMode) -> Result<Vec<PartitionToClean>, CompactError> {
        let state = self.manifest.snapshot();
        // A group that moves in must find every record that its source still has, so such a copy is not compacted.
        let topics = state.all_topics().filter(|topic| topic.config.compacts && !state.follows_source_start(topic));
        let partitions = topics.flat_map(|topic| {
            let affinity =
                SegmentAffinity::new(topic, topic.stored_bytes() >= self.options.size_targets.exclusive_bytes);
            topic.partitions().map(move |(index, partition)| (topic, affinity, index, partition))
        });
        let mut plans = futures_util::stream::iter(partitions)
            .map(|(topic, affinity, index, partition)| {
                self.plan_cleaning(mode, &state, topic, affinity, index, partition)
            })
            .buffered(PARALLEL_PARTITIONS);
        let mut dirty = Vec::new();
        while let Some(plan) = plans.next().await {
            match plan {
                Ok(plan) => dirty.extend(plan),
                Err(error) => drop(self.note_unreadable(error)?),
            }
        }
        Ok(dirty)
    }

    /// Plans the cleaning of one partition, or returns `None` if neither dirty records nor tombstones are due.
    async fn plan_cleaning(
        &self,
        mode: PassMode,
        state: &State,
        topic: &Topic,
        affinity: SegmentAffinity,
        index: u32,
        partition: &Partition,
    ) -> Result<Option<PartitionToClean>, ReadError> {
        let (partition_id, config, now_ms) = ((topic.id, index), &topic.config, self.removal_ms());
        let pause = self.hints.lock().cleaning_paused_until.get(&partition_id).cloned();
        let paused_until_ms =
            pause.filter(|(paused_config, _)| paused_config == config).map_or(i64::MIN, |(_, until_ms)| until_ms);
        if paused_until_ms == i64::MAX {
            return Ok(None);
        }
        let Some(limit) = state.compaction_limit(topic.id, index) else { return Ok(None) };
        let is_paused = now_ms < paused_until_ms;
        let offsets = self.cleanable_offsets(mode, partition_id, config, partition, limit, is_paused).await?;
        let delete_retention_ms = config.number("delete.retention.ms");
        let delete_retention_ms = delete_retention_ms.saturating_add(if matches!(mode, PassMode::Background { .. }) {
            delete_retention_ms / SLACK_DIVISOR
        } else {
            0
        });
        let oldest_ms = partition.extents().filter_map(|extent| extent.tombstones_since_ms).min();
        let is_due = |since_ms: i64| {
            since_ms.saturating_add(delete_retention_ms) <= now_ms || is_misdated(since_ms, self.now_ms())
        };
        if offsets.is_none() && !oldest_ms.is_some_and(is_due) {
            return Ok(None);
        }
        let totals = partition.totals();
        Ok(Some(PartitionToClean {
            partition_id,
            config: config.clone(),
            affinity,
            has_repacked: totals.repacked_bytes > 0,
            has_fresh: offsets.is_some() && partition.has_fresh(),
            size_bytes: totals.batch_bytes + offsets.as_ref().map_or(0, |_| dirty_bytes(partition)),
            offsets: offsets.unwrap_or(Offset::ZERO..Offset::ZERO),
            // Whoever sets `max.compaction.lag.ms` wants old values gone by then.
            is_exact: mode == PassMode::Thorough || config.number("max.compaction.lag.ms") < i64::MAX,
        }))
    }

    /// The offsets that the cleaner should map, if the dirty ratio or the maximum lag calls for cleaning. They end
    /// before the first open transaction, before the first record that is younger than the minimum lag, and at `limit`,
    /// from which a table has yet to read.
    async fn cleanable_offsets(
        &self,
        mode: PassMode,
        partition_id: PartitionId,
        config: &Arc<TopicConfig>,
        partition: &Partition,
        limit: Offset,
        is_paused: bool,
    ) -> Result<Option<Range<Offset>>, ReadError> {
        let (cleaning, now_ms, total_bytes) = (partition.cleaning(), self.removal_ms(), partition.totals().batch_bytes);
        let [dirty_from, inexact_from] =
            [cleaning.until_offset(), cleaning.exact_until_offset()].map(|offset| offset.max(partition.start_offset()));
        let (min_lag_ms, max_lag_ms) = (config.number("min.compaction.lag.ms"), config.number("max.compaction.lag.ms"));
        let mut is_forced = mode == PassMode::Thorough || (max_lag_ms < i64::MAX && inexact_from < dirty_from);
        let is_stale = cleaning.stale_bytes > (total_bytes - dirty_bytes(partition)) / STALE_DIVISOR;
        let from_offset = if is_forced || is_stale { inexact_from } else { dirty_from };
        if !is_forced && max_lag_ms < i64::MAX {
            let first = self.first_batch((partition_id, Boundary::FirstDirty), partition, dirty_from).await?;
            is_forced = first.is_some_and(|first| first.time_ms < now_ms.saturating_sub(max_lag_ms));
        }
        let is_dirty = |dirty_bytes: u64, young_bytes: u64| {
            (dirty_bytes.saturating_sub(young_bytes) as f64)
                > config.min_dirty_ratio() * total_bytes.saturating_sub(young_bytes) as f64
        };
        // A record whose transaction may yet abort must supersede nothing.
        let stable_offset =
            if Guard::CompactsOnlyStable.is_on() { partition.stable_offset() } else { partition.end_offset() };
        let until_offset = stable_offset.min(limit);
        if from_offset >= until_offset || !(is_forced || (!is_paused && is_dirty(dirty_bytes(partition), 0))) {
            return Ok(None);
        }
        // Unread records do not count as dirty, or each step of a table that is far behind would cause a cleaning.
        if !is_forced
            && limit < stable_offset
            && !is_dirty(dirty_bytes(partition), self.reader.batch_bytes_from(partition, limit).await?)
        {
            return Ok(None);
        }
        let young = match min_lag_ms {
            0 => None,
            _ => self.reader.first_batch_since(partition, from_offset, now_ms.saturating_sub(min_lag_ms) + 1).await?,
        };
        let Some(young) = young.filter(|young| young.offset < until_offset) else {
            return Ok(Some(from_offset..until_offset));
        };
        if is_forced || is_dirty(dirty_bytes(partition), self.reader.batch_bytes_from(partition, young.offset).await?) {
            return Ok(Some(from_offset..young.offset).filter(|offsets| !offsets.is_empty()));
        }
        let until_ms = now_ms.saturating_add(min_lag_ms / SLACK_DIVISOR).min(i64::MAX - 1);
        self.hints.lock().cleaning_paused_until.insert(partition_id, (config.clone(), until_ms));
        Ok(None)
    }
}

/// How many bytes have been produced since the partition was last cleaned, and are still there.
fn dirty_bytes(partition: &Partition) -> u64 {
    partition.produced_bytes().saturating_sub(partition.cleaning().produced_bytes).min(partition.totals().batch_bytes)
}
