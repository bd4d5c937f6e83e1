//! Look-up by time. Timestamps are in no order, so the index only rules extents out.

use std::ops::ControlFlow;

use siltlog_manifest::state::{Extent, Partition, State, TopicRef};
use siltlog_segment::NO_TIMESTAMP;

use crate::cache::Heat;
use crate::fetch::batches;
use crate::{ReadError, Reader, locate};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeQuery {
    /// The first record whose timestamp is this or later.
    AtOrAfter(i64),
    /// The first record with the greatest timestamp.
    Greatest,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Found {
    pub offset: i64,
    pub timestamp_ms: i64,
}

impl Reader {
    /// Searches the records that are visible in `state`, or in a later state if their objects have been replaced.
    pub async fn find(
        &self,
        state: &State,
        topic: &TopicRef,
        partition: u32,
        query: TimeQuery,
    ) -> Result<Option<Found>, ReadError> {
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

    async fn search(&self, partition: &Partition, query: TimeQuery) -> Result<Option<Found>, ReadError> {
        let start_offset = partition.start_offset();
        let mut extents = partition.extents_from(start_offset).peekable();
        let time_ms = match query {
            TimeQuery::AtOrAfter(time_ms) => time_ms,
            TimeQuery::Greatest => {
                // The index cannot speak for an extent whose first records have been trimmed away.
                let mut greatest = None;
                if let Some(cut) = extents.peek().filter(|first| first.offsets.start < start_offset) {
                    greatest = self.scan(cut, start_offset, TimeQuery::Greatest).await?.map(|found| found.timestamp_ms);
                }
                let whole = extents.filter(|extent| extent.offsets.start >= start_offset);
                match whole.map(|extent| extent.max_timestamp_ms).chain(greatest).max() {
                    None | Some(NO_TIMESTAMP) => return Ok(None),
                    Some(time_ms) => time_ms,
                }
            }
        };
        for extent in partition.extents_from(start_offset) {
            if extent.max_timestamp_ms >= time_ms
                && let Some(found) = self.scan(extent, start_offset, TimeQuery::AtOrAfter(time_ms)).await?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    async fn scan(&self, extent: &Extent, start_offset: i64, query: TimeQuery) -> Result<Option<Found>, ReadError> {
        let _memory = self.answers.take(extent.block.size_bytes as usize).await;
        let batches = batches(extent, &self.cache.get(&extent.block, Heat::History).await?)?;
        let scan = move || {
            let mut best: Option<Found> = None;
            for (base_offset, batch) in batches {
                if matches!(query, TimeQuery::AtOrAfter(time_ms) if batch.max_timestamp_ms() < time_ms) {
                    continue;
                }
                let first = batch.visit_times(|delta, timestamp_ms| {
                    let found = Found { offset: base_offset + i64::from(delta), timestamp_ms };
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
        let _turn = self.scans.acquire().await;
        let found: Result<_, siltlog_segment::BatchError> = self.manifest.host().offload(scan).await;
        found.map_err(|error| ReadError::damaged(&extent.block, error))
    }
}
