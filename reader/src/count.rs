//! Counts the records in a range of offsets, and finds their newest timestamp. Subtracting offsets is not enough where
//! there are gaps, markers or aborted transactions.

use std::ops::{ControlFlow, Range};

use siltlog_metadata::{Abort, Extent, Offset, Partition};
use siltlog_segment::{NO_TIMESTAMP, PlacedBatch};

use crate::{ReadError, Reader};

/// An aborted transaction that crosses an end of the range is counted exactly if that takes at most this many leaves.
/// Otherwise its count is estimated in proportion.
const MAX_LEAVES: usize = 16;

impl Reader {
    /// Counts the records in `offsets` that are neither markers nor aborted. Erased records count until the compactor
    /// has removed them.
    pub async fn count_records(&self, partition: &Partition, offsets: Range<Offset>) -> Result<u64, ReadError> {
        if offsets.is_empty() || offsets.start >= partition.plain_from() {
            return Ok((offsets.end - offsets.start).max(0) as u64);
        }
        let offsets = offsets.start.max(partition.start_offset())..offsets.end;
        let (mut walk, mut records, mut hidden) = (self.walk(partition, offsets.start), 0, 0);
        while let Some(extent) = walk.next().filter(|extent| extent.offsets.start < offsets.end) {
            if offsets.start <= extent.offsets.start && extent.offsets.end <= offsets.end {
                records += extent.totals.records;
                hidden += extent.totals.hidden;
            } else if extent.height > 0 {
                walk.enter(&extent).await?;
            } else {
                records += self.count_in_leaf(&extent, &offsets, |_| true).await?;
                hidden += self.count_in_leaf(&extent, &offsets, |placed| placed.batch.is_marker()).await?;
                let aborts = extent.abort_list().iter().filter(|abort| offsets.contains(&abort.marker_offset()));
                hidden += aborts.map(|abort| abort.records).sum::<u64>();
            }
        }
        // So far, all the records of an aborted transaction have been counted at its marker. That is corrected for the
        // transactions that cross either end of the range.
        let mut crossing = self.aborted(partition, offsets.start..offsets.start + 1).await?.all().to_vec();
        crossing.retain(|abort| abort.first_offset() < offsets.start && abort.marker_offset() < offsets.end);
        hidden = hidden.saturating_sub(crossing.iter().map(|abort| abort.records).sum());
        let at_end = self.aborted(partition, offsets.end - 1..offsets.end).await?;
        crossing.extend(at_end.all().iter().filter(|abort| abort.marker_offset() >= offsets.end));
        for abort in crossing {
            hidden += self.count_aborted(partition, abort, &offsets).await?;
        }
        Ok(records.saturating_sub(hidden))
    }

    /// The newest timestamp among `offsets`, which may belong to a marker or an aborted record. It is `None` if no
    /// record has a timestamp.
    pub async fn newest_timestamp_in(
        &self,
        partition: &Partition,
        offsets: Range<Offset>,
    ) -> Result<Option<i64>, ReadError> {
        let (mut walk, mut newest_ms) = (self.walk(partition, offsets.start), NO_TIMESTAMP);
        while let Some(extent) = walk.next().filter(|extent| extent.offsets.start < offsets.end) {
            if offsets.start <= extent.offsets.start && extent.offsets.end <= offsets.end {
                newest_ms = newest_ms.max(extent.max_timestamp_ms);
            } else if extent.height > 0 {
                walk.enter(&extent).await?;
            } else {
                newest_ms = newest_ms.max(self.newest_timestamp_in_leaf(&extent, &offsets).await?);
            }
        }
        Ok(Some(newest_ms).filter(|newest_ms| *newest_ms >= 0))
    }

    /// The newest timestamp among the records of `leaf` that lie in `offsets`.
    async fn newest_timestamp_in_leaf(&self, leaf: &Extent, offsets: &Range<Offset>) -> Result<i64, ReadError> {
        let mut newest_ms = NO_TIMESTAMP;
        for placed in self.batches(leaf).await? {
            if offsets.start <= placed.base_offset && placed.end_offset() <= offsets.end {
                newest_ms = newest_ms.max(placed.batch.max_timestamp_ms());
            } else if placed.base_offset < offsets.end && offsets.start < placed.end_offset() {
                let visited = placed.batch.visit_times(|delta, timestamp_ms| {
                    if offsets.contains(&(placed.base_offset + i64::from(delta))) {
                        newest_ms = newest_ms.max(timestamp_ms);
                    }
                    ControlFlow::<()>::Continue(())
                });
                visited.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            }
        }
        Ok(newest_ms)
    }

    /// Counts the records of one aborted transaction that lie in `offsets`.
    async fn count_aborted(
        &self,
        partition: &Partition,
        abort: Abort,
        offsets: &Range<Offset>,
    ) -> Result<u64, ReadError> {
        let within = abort.first_offset().max(offsets.start)..abort.marker_offset().min(offsets.end);
        let (mut walk, mut leaves) = (self.walk(partition, within.start), Vec::new());
        while let Some(leaf) = walk.next_leaf().await?.filter(|leaf| leaf.offsets.start < within.end) {
            if leaves.len() == MAX_LEAVES {
                return Ok(abort.share_of(within));
            }
            leaves.push(leaf);
        }
        let mut count = 0;
        for leaf in leaves {
            count += self
                .count_in_leaf(&leaf, &within, |placed| {
                    placed.batch.transactional_producer_id() == Some(abort.producer_id)
                })
                .await?;
        }
        Ok(count)
    }

    /// Counts the records of `leaf` that lie in `offsets`, in the batches that `is_wanted` accepts.
    async fn count_in_leaf(
        &self,
        leaf: &Extent,
        offsets: &Range<Offset>,
        is_wanted: impl Fn(&PlacedBatch) -> bool,
    ) -> Result<u64, ReadError> {
        let mut count = 0;
        for placed in self.batches(leaf).await?.into_iter().filter(is_wanted) {
            if offsets.start <= placed.base_offset && placed.end_offset() <= offsets.end {
                count += placed.batch.record_count() as u64;
            } else if placed.base_offset < offsets.end && offsets.start < placed.end_offset() {
                let counted = placed.for_each_key(|offset, _| count += u64::from(offsets.contains(&offset)));
                counted.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            }
        }
        Ok(count)
    }

    /// Like [`Self::offset_of_last_records`], for a partition with transactions or erased records, where the index
    /// alone cannot say which records count.
    pub(crate) async fn offset_of_last_committed(
        &self,
        partition: &Partition,
        mut count: u64,
    ) -> Result<Offset, ReadError> {
        let (mut walk, mut offset) = (self.walk_back(partition), partition.stable_offset());
        while count > 0 {
            let is_stable = |extent: &Extent| extent.offsets.start < partition.stable_offset();
            let Some(leaf) = walk.next_where(0, is_stable).await? else { return Ok(partition.start_offset()) };
            for placed in self.committed_batches(partition, &leaf).await?.into_iter().rev() {
                if let Some(left) = count.checked_sub(placed.batch.record_count() as u64).filter(|left| *left > 0) {
                    count = left;
                    continue;
                }
                let mut earlier = placed.batch.record_count() as u64 - count;
                let first = placed.batch.visit_times(|delta, _| match earlier.checked_sub(1) {
                    None => ControlFlow::Break(placed.base_offset + i64::from(delta)),
                    Some(left) => {
                        earlier = left;
                        ControlFlow::Continue(())
                    }
                });
                let first = first.map_err(|error| ReadError::damaged(&leaf.block, error))?;
                (offset, count) = (first.expect("the batch has more records than were passed"), 0);
                break;
            }
        }
        Ok(offset.max(partition.start_offset()))
    }
}
