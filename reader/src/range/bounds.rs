//! Finds where a range begins and ends, and whether retention has removed its beginning.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Extent, Offset, Partition, State, Topic, TopicRef};

use crate::load::PARALLEL_READS;
use crate::{OffsetSpec, ReadError, Reader, TimeQuery};

/// The timestamps that a range selects. By default it selects all.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct TimeRange {
    /// The earliest timestamp that is selected.
    pub from_ms: Option<i64>,
    /// Only timestamps before this one are selected.
    pub until_ms: Option<i64>,
}

/// A partition that now starts after the requested position, because its earlier records have been removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TrimmedPartition {
    pub partition: u32,
    pub start_offset: Offset,
    /// The timestamp of the partition's first record, if the position was a time and the partition has a record.
    pub start_ms: Option<i64>,
}

impl TimeRange {
    /// The times from `from` until `until`. A position that is not a time sets no bound.
    pub fn between(from: OffsetSpec, until: OffsetSpec, now_ms: i64) -> Self {
        Self { from_ms: from.time_ms(now_ms), until_ms: until.time_ms(now_ms) }
    }

    pub(super) fn contains(self, timestamp_ms: i64) -> bool {
        self.overlaps(timestamp_ms, timestamp_ms)
    }

    pub(super) fn overlaps(self, min_ms: i64, max_ms: i64) -> bool {
        self.from_ms.is_none_or(|from_ms| max_ms >= from_ms) && self.until_ms.is_none_or(|until_ms| min_ms < until_ms)
    }

    /// Whether the extent may hold a record whose timestamp is selected.
    pub(super) fn may_be_in(self, extent: &Extent) -> bool {
        self.overlaps(extent.min_timestamp_ms, extent.max_timestamp_ms)
    }
}

impl Reader {
    /// The offset at which a range that ends at `until` can stop, because no committed record from there on lies before
    /// `until`. It is at most the last stable offset.
    pub async fn offset_until(&self, partition: &Partition, until: OffsetSpec, now_ms: i64) -> Offset {
        let (start_offset, stable_offset) = (partition.start_offset(), partition.stable_offset());
        let offset = match (until, until.time_ms(now_ms)) {
            // Timestamps are not ordered, so the last record before the time may come after records that are later than
            // it.
            (_, Some(until_ms)) => {
                let last = self.walk_back(partition).next_where(0, |extent| extent.min_timestamp_ms < until_ms).await;
                // If the index cannot be read, the range runs to the end. The reads that follow will report the error
                // or find the index replaced.
                last.map_or(stable_offset, |last| last.map_or(start_offset, |extent| extent.offsets.end))
            }
            (OffsetSpec::Offset(offset), _) => offset,
            (OffsetSpec::Start, _) => start_offset,
            _ => stable_offset,
        };
        offset.min(stable_offset)
    }

    /// Like [`Self::offset_until`] for each of `partitions`.
    pub async fn offsets_until(
        &self,
        topic: &Topic,
        partitions: Range<u32>,
        until: OffsetSpec,
        now_ms: i64,
    ) -> Result<Vec<Offset>, ReadError> {
        let offsets = partitions.map(|index| async move {
            Ok(self.offset_until(topic.partition(index).ok_or(ReadError::NoSuchPartition)?, until, now_ms).await)
        });
        futures_util::stream::iter(offsets).buffered(PARALLEL_READS).try_collect().await
    }

    /// Finds which of `partitions` have lost records and now start after `spec`. The timestamps of removed records are
    /// not kept, so a time is compared with the first record that is left.
    pub async fn trimmed_partitions(
        &self,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        spec: OffsetSpec,
        now_ms: i64,
    ) -> Result<Vec<TrimmedPartition>, ReadError> {
        let checks = partitions.map(|index| async move {
            let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
            let removed = TrimmedPartition { partition: index, start_offset: partition.start_offset(), start_ms: None };
            let Some(time_ms) = spec.time_ms(now_ms).filter(|_| removed.start_offset > Offset::ZERO) else {
                return Ok(
                    matches!(spec, OffsetSpec::Offset(offset) if offset < removed.start_offset).then_some(removed)
                );
            };
            // For a time well within the partition, the index answers without a read of records.
            if let Ok(Some(first)) = self.walk(partition, Offset::ZERO).next_leaf().await
                && first.max_timestamp_ms < time_ms
            {
                return Ok(None);
            }
            let first =
                self.find_by_time(state, &TopicRef::Id(topic.id), index, TimeQuery::Committed(i64::MIN)).await?;
            let start_ms = first.map(|first| first.timestamp_ms);
            Ok::<_, ReadError>(
                (time_ms < start_ms.unwrap_or(now_ms)).then_some(TrimmedPartition { start_ms, ..removed }),
            )
        });
        let checks: Vec<_> = futures_util::stream::iter(checks).buffered(PARALLEL_READS).try_collect().await?;
        Ok(checks.into_iter().flatten().collect())
    }
}
