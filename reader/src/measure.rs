//! Finds offsets in a partition by age, size and count, reading only the index and the block at the boundary.

use siltlog_guards::CLOCK_TOLERANCE_MS;
use siltlog_metadata::{Extent, Offset, Partition};
use siltlog_segment::PlacedBatch;

use crate::erased::filter_over;
use crate::{ReadError, Reader};

/// The offset of a batch, and the time from which retention and compaction measure its age.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchTime {
    pub offset: Offset,
    /// The batch's greatest timestamp, or the time of its commit if it has none. If a wrong clock has put both in the
    /// future, this is the earliest time by which the batch is known to have been written.
    pub time_ms: i64,
}

impl Reader {
    /// The first batch, from the one that holds `offset`, whose time is `cutoff_ms` or later.
    pub async fn first_batch_since(
        &self,
        partition: &Partition,
        offset: Offset,
        cutoff_ms: i64,
    ) -> Result<Option<BatchTime>, ReadError> {
        let offset = offset.max(partition.start_offset());
        let mut walk = self.walk(partition, offset);
        let (future_ms, mut successor) = (self.manifest.host().now_ms() + CLOCK_TOLERANCE_MS, None);
        while let Some(leaf) = walk.next_where(0, |extent| extent.latest_ms() >= cutoff_ms).await? {
            let batches = self.batches(&leaf).await?;
            // A producer may give its records future timestamps on purpose, but only a wrong clock gives their commit
            // one.
            let written_by_ms = match leaf.written_ms > future_ms {
                true => Some(self.written_by_ms(partition, &leaf, future_ms, &mut successor).await?),
                false => None,
            };
            let time_ms = |placed| match time_ms(placed, &leaf) {
                time_ms if time_ms > future_ms => written_by_ms.unwrap_or(time_ms),
                time_ms => time_ms,
            };
            let mut times = batches
                .iter()
                .filter(|placed| placed.records_end_offset() > offset)
                .map(|placed| BatchTime { offset: placed.base_offset.max(offset), time_ms: time_ms(placed) });
            if let Some(found) = times.find(|batch| batch.time_ms >= cutoff_ms) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// A time by which `leaf` had certainly been written, although its commit's time is after `future_ms`. `successor`
    /// caches, across calls, the offset and time of the next extent whose commit has a plausible time.
    async fn written_by_ms(
        &self,
        partition: &Partition,
        leaf: &Extent,
        future_ms: i64,
        successor: &mut Option<(Offset, i64)>,
    ) -> Result<i64, ReadError> {
        if successor.is_none_or(|(offset, _)| offset < leaf.offsets.end) {
            let mut later = self.walk(partition, leaf.offsets.end);
            let found = later.next_where(0, |extent| extent.height > 0 || extent.written_ms <= future_ms).await?;
            *successor = Some(found.map_or((Offset::MAX, future_ms), |found| (found.offsets.start, found.written_ms)));
        }
        let bounds = successor.map(|(_, written_ms)| written_ms).into_iter();
        Ok(bounds.chain(leaf.sealed().map(|sealed| sealed.made_ms)).fold(future_ms, i64::min))
    }

    /// The size of the batches that have records at `offset` or later.
    pub async fn batch_bytes_from(&self, partition: &Partition, offset: Offset) -> Result<u64, ReadError> {
        let offset = offset.max(partition.start_offset());
        let (mut walk, mut total_bytes) = (self.walk(partition, offset), 0);
        while let Some(extent) = walk.next() {
            if extent.offsets.start >= offset {
                total_bytes += extent.totals.batch_bytes;
            } else if extent.height > 0 {
                walk.enter(&extent).await?;
            } else {
                let batches = self.batches(&extent).await?;
                total_bytes += batches
                    .iter()
                    .filter(|placed| placed.records_end_offset() > offset)
                    .map(batch_bytes_of)
                    .sum::<u64>();
            }
        }
        Ok(total_bytes)
    }

    /// Where the shortest suffix of the partition begins whose batches total `size_bytes` or more.
    pub async fn offset_of_last_bytes(&self, partition: &Partition, size_bytes: u64) -> Result<Offset, ReadError> {
        let stops = |placed: &PlacedBatch, stops: &mut Vec<(Offset, u64)>| {
            stops.push((placed.base_offset, batch_bytes_of(placed)));
            Ok(())
        };
        self.count_back(partition, size_bytes, |extent| extent.totals.batch_bytes, stops).await
    }

    /// Where the last `count` committed records begin.
    pub async fn offset_of_last_records(&self, partition: &Partition, count: u64) -> Result<Offset, ReadError> {
        let guess = partition
            .stable_offset()
            .saturating_sub(count.try_into().unwrap_or(i64::MAX))
            .max(partition.start_offset());
        if guess >= partition.plain_from() && filter_over(partition, guess..Offset::MAX).is_none() {
            return Ok(guess);
        }
        let has_transactions =
            partition.markers_until() > partition.start_offset() || !partition.open_transactions().is_empty();
        if has_transactions || partition.erasure_filter().is_some() {
            return self.offset_of_last_committed(partition, count).await;
        }
        let stops = |placed: &PlacedBatch, stops: &mut Vec<_>| placed.for_each_key(|offset, _| stops.push((offset, 1)));
        self.count_back(partition, count, |extent| extent.totals.records, stops).await
    }

    /// Counts back from the partition's end until `wanted` is reached, and returns the offset there. `weigh` gives an
    /// extent's total. `stops` lists the offsets in a batch at which the count can stop, each with the amount that it
    /// adds.
    async fn count_back(
        &self,
        partition: &Partition,
        mut wanted: u64,
        weigh: impl Fn(&Extent) -> u64,
        stops: impl Fn(&PlacedBatch, &mut Vec<(Offset, u64)>) -> Result<(), siltlog_segment::BatchError>,
    ) -> Result<Offset, ReadError> {
        if wanted == 0 {
            return Ok(partition.end_offset());
        }
        let reaches = |extent: &Extent| {
            let is_short = weigh(extent) < wanted;
            wanted -= if is_short { weigh(extent) } else { 0 };
            !is_short
        };
        let Some(leaf) = self.walk_back(partition).next_where(0, reaches).await? else {
            return Ok(partition.start_offset());
        };
        let mut found = Vec::new();
        for placed in self.batches(&leaf).await? {
            stops(&placed, &mut found).map_err(|error| ReadError::damaged(&leaf.block, error))?;
        }
        let stop = found.into_iter().rfind(|(_, weight)| {
            wanted = wanted.saturating_sub(*weight);
            wanted == 0
        });
        Ok(stop.map_or(leaf.offsets.start, |(offset, _)| offset).max(partition.start_offset()))
    }
}

fn batch_bytes_of(placed: &PlacedBatch) -> u64 {
    placed.batch.produced_bytes() as u64
}

/// The time from which a batch ages: its greatest timestamp, or the time of its commit if it has none.
pub(crate) fn time_ms(placed: &PlacedBatch, leaf: &Extent) -> i64 {
    Some(placed.batch.max_timestamp_ms()).filter(|time_ms| *time_ms >= 0).unwrap_or(leaf.written_ms)
}
