//! Which partitions key compaction should go through, and how far.

use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use siltlog_guards::Guard;
use siltlog_metadata::{Partition, Topic, TopicConfig};
use siltlog_reader::ReadError;

use super::judge::is_misdated;
use crate::notes::Edge;
use crate::shape::Pool;
use crate::{CompactError, Compactor, Part, PassMode};

pub(crate) struct Dirty {
    pub(super) part: Part,
    pub(super) config: Arc<TopicConfig>,
    pub(super) pool: Pool,
    /// The records that are to supersede older ones. Empty if only tombstones are due.
    pub(super) offsets: Range<i64>,
    /// Whether an extent is rewritten however little that removes.
    pub(super) is_exact: bool,
    /// About how much there is to read.
    pub(super) size_bytes: u64,
    pub has_fresh: bool,
}

/// A server lets tombstones overstay by one part in this many, so that one pass takes many. It also looks this many
/// times within the least lag for whether enough has come of age.
const SLACK: i64 = 10;
/// Once superseded records that were left in place are one part in this many, a pass starts from the first of their causes.
const STALE_SHARE: u64 = 10;
const PARALLEL_PARTITIONS: usize = 16;

impl Compactor {
    pub(crate) async fn dirty_partitions(&self, zeal: PassMode) -> Result<Vec<Dirty>, CompactError> {
        let state = self.manifest.snapshot();
        let topics = state.all_topics().filter(|topic| topic.config.compacts);
        let partitions = topics.flat_map(|topic| {
            let pool = Pool::new(topic, topic.stored_bytes() >= self.options.shape.exclusive_bytes);
            topic.partitions().map(move |(index, partition)| (topic, pool, index, partition))
        });
        let mut verdicts = futures_util::stream::iter(partitions)
            .map(|(topic, pool, index, partition)| self.dirt(zeal, topic, pool, index, partition))
            .buffered(PARALLEL_PARTITIONS);
        let mut dirty = Vec::new();
        while let Some(verdict) = verdicts.next().await {
            match verdict {
                Ok(verdict) => dirty.extend(verdict),
                Err(error) => drop(self.blame(error)?),
            }
        }
        Ok(dirty)
    }

    async fn dirt(
        &self,
        zeal: PassMode,
        topic: &Topic,
        pool: Pool,
        index: u32,
        partition: &Partition,
    ) -> Result<Option<Dirty>, ReadError> {
        let (part, config, now_ms) = ((topic.id, index), &topic.config, self.removal_ms());
        let rest = self.notes.lock().resting.get(&part).cloned();
        let rest_until_ms = rest.filter(|(rested, _)| rested == config).map_or(i64::MIN, |(_, until_ms)| until_ms);
        if rest_until_ms == i64::MAX {
            return Ok(None);
        }
        let offsets = self.cleanable(zeal, part, config, partition, now_ms < rest_until_ms).await?;
        let keep_ms = config.number("delete.retention.ms");
        let keep_ms = keep_ms.saturating_add(if matches!(zeal, PassMode::Lazy { .. }) { keep_ms / SLACK } else { 0 });
        let oldest_ms = partition.extents().filter_map(|extent| extent.tombstones_since_ms).min();
        let is_due = |since_ms: i64| since_ms.saturating_add(keep_ms) <= now_ms || is_misdated(since_ms, self.now_ms());
        if offsets.is_none() && !oldest_ms.is_some_and(is_due) {
            return Ok(None);
        }
        let totals = partition.totals();
        Ok(Some(Dirty {
            part,
            config: config.clone(),
            pool,
            has_fresh: offsets.is_some() && partition.has_fresh(),
            size_bytes: totals.batch_bytes + offsets.as_ref().map_or(0, |_| dirty_bytes(partition)),
            offsets: offsets.unwrap_or(0..0),
            // Whoever sets a greatest lag wants old values gone by then.
            is_exact: zeal == PassMode::Thorough || config.number("max.compaction.lag.ms") < i64::MAX,
        }))
    }

    async fn cleanable(
        &self,
        zeal: PassMode,
        part: Part,
        config: &Arc<TopicConfig>,
        partition: &Partition,
        is_resting: bool,
    ) -> Result<Option<Range<i64>>, ReadError> {
        let (cleaning, now_ms, total_bytes) = (partition.cleaning(), self.removal_ms(), partition.totals().batch_bytes);
        let [dirty_from, inexact_from] =
            [cleaning.until_offset, cleaning.exact_until_offset].map(|offset| offset.max(partition.start_offset()));
        let (min_lag_ms, max_lag_ms) = (config.number("min.compaction.lag.ms"), config.number("max.compaction.lag.ms"));
        let mut is_forced = zeal == PassMode::Thorough || (max_lag_ms < i64::MAX && inexact_from < dirty_from);
        let is_stale = cleaning.stale_bytes > (total_bytes - dirty_bytes(partition)) / STALE_SHARE;
        let from_offset = if is_forced || is_stale { inexact_from } else { dirty_from };
        if !is_forced && max_lag_ms < i64::MAX {
            let first = self.first_batch((part, Edge::Dirty), partition, dirty_from).await?;
            is_forced = first.is_some_and(|first| first.time_ms < now_ms.saturating_sub(max_lag_ms));
        }
        let is_dirty = |dirty_bytes: u64, young_bytes: u64| {
            (dirty_bytes.saturating_sub(young_bytes) as f64)
                > config.min_dirty_ratio() * total_bytes.saturating_sub(young_bytes) as f64
        };
        // A record whose transaction may yet abort must supersede nothing.
        let until_offset =
            if Guard::CompactsOnlyStable.is_on() { partition.stable_offset() } else { partition.end_offset() };
        if from_offset >= until_offset || !(is_forced || (!is_resting && is_dirty(dirty_bytes(partition), 0))) {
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
        let until_ms = now_ms.saturating_add(min_lag_ms / SLACK).min(i64::MAX - 1);
        self.notes.lock().resting.insert(part, (config.clone(), until_ms));
        Ok(None)
    }
}

/// What has been produced since the last pass, and is still there.
fn dirty_bytes(partition: &Partition) -> u64 {
    partition.produced_bytes().saturating_sub(partition.cleaning().produced_bytes).min(partition.totals().batch_bytes)
}
