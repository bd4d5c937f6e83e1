//! Looks up offsets by time. Timestamps are not ordered, so the index can only rule extents out.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use siltlog_metadata::{Extent, Offset, Partition, State, TopicRef};
use siltlog_segment::{NO_TIMESTAMP, PlacedBatch};

use crate::erased::filter_over;
use crate::{ReadError, Reader, locate};

/// Which record a look-up by time is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeQuery {
    /// The first record whose timestamp is this or later. As in Kafka, markers and uncommitted records count.
    AtOrAfter(i64),
    /// The first committed record whose timestamp is this or later.
    Committed(i64),
    /// The first record with the greatest timestamp.
    Greatest,
}

/// The record that a look-up has found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TimestampAndOffset {
    pub offset: Offset,
    pub timestamp_ms: i64,
}

impl Reader {
    /// Finds the record that `query` describes among those visible in `state`. If an object cannot be read, it searches
    /// again at the head, where the object may have been replaced.
    pub async fn find_by_time(
        &self,
        state: &State,
        topic: &TopicRef,
        partition: u32,
        query: TimeQuery,
    ) -> Result<Option<TimestampAndOffset>, ReadError> {
        let mut found = self.search(locate(state, topic, partition)?.1, query).await;
        let mut last_damage = None;
        while let Err(damage @ ReadError::Damaged { .. }) = &found
            && last_damage.replace(damage.clone()).as_ref() != Some(damage)
        {
            let head = self.manifest.sync().await?;
            found = self.search(locate(&head, topic, partition)?.1, query).await;
        }
        found
    }

    async fn search(&self, partition: &Partition, query: TimeQuery) -> Result<Option<TimestampAndOffset>, ReadError> {
        let start_offset = partition.start_offset();
        let time_ms = match query {
            TimeQuery::AtOrAfter(time_ms) => time_ms,
            TimeQuery::Committed(time_ms) => {
                return Ok(self.first_committed(partition, start_offset, time_ms).await?.map(|(found, _)| found));
            }
            TimeQuery::Greatest => match self.greatest_timestamp_ms(partition).await? {
                None | Some(NO_TIMESTAMP) => return Ok(None),
                Some(time_ms) => time_ms,
            },
        };
        let mut walk = self.walk(partition, start_offset);
        while let Some(leaf) = walk.next_where(0, |extent| extent.max_timestamp_ms >= time_ms).await? {
            if let Some(found) = self.search_leaf(partition, &leaf, start_offset, TimeQuery::AtOrAfter(time_ms)).await?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The first committed record from `offset` on. A record with no timestamp gets the time of its commit.
    pub async fn first_record_from(
        &self,
        partition: &Partition,
        offset: Offset,
    ) -> Result<Option<TimestampAndOffset>, ReadError> {
        let first = self.first_committed(partition, offset.max(partition.start_offset()), i64::MIN).await?;
        Ok(first.map(|(found, leaf)| TimestampAndOffset {
            timestamp_ms: if found.timestamp_ms < 0 { leaf.written_ms } else { found.timestamp_ms },
            ..found
        }))
    }

    /// The first committed record from `offset` on whose timestamp is `time_ms` or later, and the leaf that holds it.
    pub async fn first_committed(
        &self,
        partition: &Partition,
        offset: Offset,
        time_ms: i64,
    ) -> Result<Option<(TimestampAndOffset, Extent)>, ReadError> {
        let (mut walk, stable_offset) = (self.walk(partition, offset), partition.stable_offset());
        let may_have = |extent: &Extent| extent.max_timestamp_ms >= time_ms && extent.offsets.start < stable_offset;
        while let Some(leaf) = walk.next_where(0, may_have).await? {
            if let Some(found) = self.search_leaf(partition, &leaf, offset, TimeQuery::Committed(time_ms)).await? {
                return Ok(Some((found, leaf)));
            }
        }
        Ok(None)
    }

    async fn greatest_timestamp_ms(&self, partition: &Partition) -> Result<Option<i64>, ReadError> {
        let start_offset = partition.start_offset();
        let mut listed: Box<dyn Iterator<Item = Extent> + Send> = Box::new(partition.extents_from(start_offset));
        let (mut greatest, mut doubtful) = (None, BTreeMap::new());
        loop {
            for extent in listed.by_ref().filter(|extent| extent.offsets.end > start_offset) {
                // An extent's greatest timestamp may belong to a trimmed or erased record, so it is used only if the
                // whole extent is visible.
                if extent.offsets.start >= start_offset && filter_over(partition, extent.offsets.clone()).is_none() {
                    greatest = greatest.max(Some(extent.max_timestamp_ms));
                } else {
                    doubtful.insert((extent.max_timestamp_ms, extent.offsets.start), extent);
                }
            }
            let next = doubtful.pop_last().filter(|((max_ms, _), _)| Some(*max_ms) > greatest);
            let Some((_, extent)) = next else { return Ok(greatest) };
            if extent.height > 0 {
                listed = Box::new(Vec::from(&*self.children(&extent).await?).into_iter());
            } else {
                let found = self.search_leaf(partition, &extent, start_offset, TimeQuery::Greatest).await?;
                greatest = greatest.max(found.map(|found| found.timestamp_ms));
            }
        }
    }

    /// Answers `query` among the records of one leaf, from `start_offset` on.
    async fn search_leaf(
        &self,
        partition: &Partition,
        extent: &Extent,
        start_offset: Offset,
        query: TimeQuery,
    ) -> Result<Option<TimestampAndOffset>, ReadError> {
        let _memory = self.answer_budget.take(extent.block.plain_bytes()).await;
        let (batches, query) = match query {
            TimeQuery::Committed(time_ms) => {
                (self.committed_batches(partition, extent).await?, TimeQuery::AtOrAfter(time_ms))
            }
            query => (self.hide_erased(partition, extent, self.batches(extent).await?).await?, query),
        };
        let scan = move || {
            let mut best: Option<TimestampAndOffset> = None;
            for placed @ PlacedBatch { base_offset, batch } in &batches {
                let is_too_old = matches!(query, TimeQuery::AtOrAfter(time_ms) if batch.max_timestamp_ms() < time_ms);
                if is_too_old || placed.records_end_offset() <= start_offset {
                    continue;
                }
                let first = batch.visit_times(|delta, timestamp_ms| {
                    let found = TimestampAndOffset { offset: *base_offset + i64::from(delta), timestamp_ms };
                    match query {
                        _ if found.offset < start_offset => {}
                        TimeQuery::AtOrAfter(time_ms) if found.timestamp_ms >= time_ms => {
                            return ControlFlow::Break(found);
                        }
                        TimeQuery::Greatest if best.is_none_or(|best| found.timestamp_ms > best.timestamp_ms) => {
                            best = Some(found)
                        }
                        _ => {}
                    }
                    ControlFlow::Continue(())
                })?;
                if first.is_some() {
                    return Ok(first);
                }
            }
            Ok(best)
        };
        let _permit = self.time_search_permits.acquire().await;
        let found: Result<_, siltlog_segment::BatchError> = self.manifest.host().offload(scan).await;
        found.map_err(|error| ReadError::damaged(&extent.block, error))
    }
}
