//! Pages through a topic's records by time, forwards or backwards, with a bounded effort for each page.
//!
//! Each partition is read in the order of its offsets, and the partitions are merged by the times of their next
//! records. A partition is read only once the index says that its next record could be the next of all. The merge holds
//! only the positions and sizes of records; those that are chosen for the page are then read again and written out.

mod hits;
mod last;
mod page;

use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Deserialize;
use siltlog_metadata::{Offset, Partition, State, Topic};
use siltlog_reader::{
    Direction, OffsetSpec, ReadError, Reader, ScanGrant, StepOutcome, StepRequest, TimeRange, TrimmedPartition,
};
use tokio::time::Instant;
use utoipa::ToSchema;

use self::hits::{Hit, Hits};
pub(crate) use self::last::offsets_of_last_matches;
use crate::record::JsonBuffer;
use crate::{Cursor, RecordSelector};

/// Whether a search returns the newest or the oldest records first.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Newest,
    Oldest,
}

/// What a search looks for. `limit` is the most records on one page.
#[derive(Clone)]
pub struct Search {
    pub order: Order,
    pub selector: RecordSelector,
    pub limit: usize,
}

/// One page of a search's results.
pub struct SearchPage {
    /// The matching records as JSON objects, with commas between them.
    pub records: JsonBuffer,
    /// The memory grant under which the record was written, if the page has only one record.
    pub memory: Option<ScanGrant>,
    /// Where the next page begins, or `None` if everything has been searched.
    pub next_cursor: Option<Cursor>,
    /// How many offsets this page covers.
    pub searched: u64,
    /// How many offsets are left for later pages.
    pub unsearched: u64,
    /// The partitions in which the place to go on from has been removed since the last page.
    pub removed: Vec<TrimmedPartition>,
}

impl SearchPage {
    /// Adds the partitions that [`Search::begin`] found removed, and sorts the list by partition. Retention may have
    /// moved on since then, so a partition that is in both lists keeps this page's newer start.
    pub fn add_removed(&mut self, at_begin: Vec<TrimmedPartition>) {
        self.removed.extend(at_begin);
        self.removed.sort_by_key(|removed| removed.partition);
        self.removed.dedup_by_key(|removed| removed.partition);
    }
}

/// The progress of the search in one partition.
struct PartitionScan<'a> {
    index: u32,
    partition: &'a Partition,
    /// The offsets that have not been read.
    unread: Range<Offset>,
    /// The matches that have been read but not yet chosen for the page.
    hits: VecDeque<Hit>,
}

const PARALLEL_PARTITIONS: usize = 16;
/// How many bytes the partitions that are read in one round share between them.
const ROUND_BYTES: usize = 8 << 20;
/// The blocks that can hold a key are scattered, so each takes a read of its own, and more are read at once.
const KEY_ROUND_BYTES: usize = 32 << 20;
// When any of the next three limits is reached, a page ends with the records that it has.
const MAX_SCAN_BYTES: usize = 256 << 20;
const MAX_SCAN_TIME: Duration = Duration::from_secs(2);
const MAX_HELD_HITS: usize = 500_000;
/// The most that a page's records come to when they are decompressed. A larger record has a page to itself.
const PAGE_BYTES: usize = 4 << 20;
/// The offset that a cursor has for a partition that has been read back to its start, wherever that start is by the
/// next page.
const EXHAUSTED: Offset = Offset::ZERO;

impl Search {
    /// Returns the cursor of the first page, and the partitions from which the place `from` has been removed. In a
    /// backward search, an offset is inclusive and a time is exclusive.
    pub async fn begin(
        &self,
        reader: &Reader,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        from: Option<OffsetSpec>,
        now_ms: i64,
    ) -> Result<(Cursor, Vec<TrimmedPartition>), ReadError> {
        if self.order == Order::Oldest {
            return Cursor::at(reader, state, topic, partitions, from.unwrap_or(OffsetSpec::Start), now_ms).await;
        }
        let from = from.unwrap_or(OffsetSpec::End);
        let until =
            if let OffsetSpec::Offset(offset) = from { OffsetSpec::Offset(offset.saturating_add(1)) } else { from };
        let mut offsets = reader.offsets_until(topic, partitions.clone(), until, now_ms).await?;
        for (index, offset) in partitions.clone().zip(&mut offsets) {
            if topic.partition(index).is_some_and(|partition| *offset <= partition.start_offset()) {
                *offset = EXHAUSTED;
            }
        }
        let cursor =
            Cursor::new(topic, partitions.start, offsets, TimeRange::between(OffsetSpec::Start, until, now_ms));
        Ok((cursor, reader.trimmed_partitions(state, topic, partitions, from, now_ms).await?))
    }

    /// Reads the page at `from`: the records at its offsets and after, or for [`Order::Newest`] those before them.
    pub async fn run(&self, reader: &Reader, topic: &Topic, from: &Cursor) -> Result<SearchPage, ReadError> {
        let (mut scans, mut removed) = (Vec::with_capacity(from.offsets.len()), Vec::new());
        for (index, &offset) in from.partitions().zip(&from.offsets) {
            let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
            let (start, end) = (partition.start_offset(), partition.stable_offset().max(partition.start_offset()));
            let (unread, is_removed) = match self.order {
                // A place within an open transaction must not slip back to the stable offset.
                Order::Oldest => (offset.max(start)..end.max(offset), offset < start),
                Order::Newest => (start..offset.clamp(start, end), offset != EXHAUSTED && offset <= start),
            };
            removed.extend(is_removed.then_some(TrimmedPartition {
                partition: index,
                start_offset: start,
                start_ms: None,
            }));
            scans.push(PartitionScan { index, partition, unread, hits: VecDeque::new() });
        }
        let before: u64 = scans.iter().map(|scan| self.offsets_left(scan)).sum();
        let chosen = self.merge(reader, &mut scans, from.times).await?;
        let (records, memory) = page::write(reader, topic, &chosen, &self.selector).await?;
        let unsearched = scans.iter().map(|scan| self.offsets_left(scan)).sum();
        let offsets = scans.iter().map(|scan| match self.order {
            Order::Newest if self.offsets_left(scan) == 0 => EXHAUSTED,
            _ => self.resume_offset(scan),
        });
        let next_cursor =
            (unsearched > 0).then(|| Cursor::new(topic, from.partitions().start, offsets.collect(), from.times));
        Ok(SearchPage { records, memory, next_cursor, searched: before - unsearched, unsearched, removed })
    }

    /// Takes a page's records out of `scans` in the order of the search, and returns the partition and offset of each.
    async fn merge(
        &self,
        reader: &Reader,
        scans: &mut [PartitionScan<'_>],
        times: TimeRange,
    ) -> Result<Vec<(u32, Offset)>, ReadError> {
        let mut queue =
            BinaryHeap::from_iter(scans.iter().enumerate().filter_map(|(position, scan)| self.rank(position, scan)));
        let (deadline, mut scanned_bytes, mut held_hits) = (Instant::now() + MAX_SCAN_TIME, 0, 0);
        let (mut chosen, mut page_bytes, mut keeps_order) = (Vec::new(), 0, true);
        let round_bytes = if self.selector.key_lookup().is_some() { KEY_ROUND_BYTES } else { ROUND_BYTES };
        while chosen.len() < self.limit {
            let Some((_, _, position)) = queue.pop() else { break };
            if let Some(&Hit { offset, size_bytes, .. }) = scans[position].hits.front() {
                page_bytes += size_bytes;
                if page_bytes > PAGE_BYTES && !chosen.is_empty() {
                    break;
                }
                chosen.push((scans[position].index, offset));
                scans[position].hits.pop_front();
                queue.extend(self.rank(position, &scans[position]));
                continue;
            }
            if scanned_bytes >= MAX_SCAN_BYTES || held_hits >= MAX_HELD_HITS || Instant::now() >= deadline {
                // The next page would stop at this same partition. So a page that is still empty gives up the order,
                // and takes the hits that the other partitions have.
                keeps_order &= !chosen.is_empty();
                if keeps_order {
                    break;
                }
                continue;
            }
            let mut round = vec![position];
            while round.len() < PARALLEL_PARTITIONS && queue.peek().is_some_and(|(_, has_hits, _)| !has_hits) {
                round.extend(queue.pop().map(|(_, _, position)| position));
            }
            let (share_bytes, mut steps) = (round_bytes / round.len(), Vec::new());
            for position in &round {
                steps.push(self.step(reader, &scans[*position], times, share_bytes));
            }
            let steps = try_join_all(steps).await?;
            for (position, (hits, unread, read_bytes)) in round.into_iter().zip(steps) {
                (scanned_bytes, held_hits) = (scanned_bytes + read_bytes, held_hits + hits.len());
                (scans[position].hits, scans[position].unread) = (hits, unread);
                queue.extend(self.rank(position, &scans[position]));
            }
        }
        Ok(chosen)
    }

    /// The offset at which the next page would begin in this partition.
    fn resume_offset(&self, scan: &PartitionScan<'_>) -> Offset {
        match self.order {
            Order::Oldest => scan.hits.front().map_or(scan.unread.start, |hit| hit.offset),
            Order::Newest => scan.hits.front().map_or(scan.unread.end, |hit| hit.offset + 1),
        }
    }

    fn offsets_left(&self, scan: &PartitionScan<'_>) -> u64 {
        match self.order {
            Order::Oldest => (scan.unread.end - self.resume_offset(scan)) as u64,
            Order::Newest => (self.resume_offset(scan) - scan.unread.start) as u64,
        }
    }

    /// The partition's key in the merge's heap, where the greatest comes first. It is `None` if the partition has
    /// nothing left. Without a hit, the index gives the best time that its next record could have.
    fn rank(&self, position: usize, scan: &PartitionScan<'_>) -> Option<(i64, bool, usize)> {
        let extent_at = |offset| scan.partition.extents_from(offset).next();
        let time_ms = match (scan.hits.front(), self.order) {
            (Some(hit), _) => hit.timestamp_ms,
            (None, _) if scan.unread.is_empty() => return None,
            (None, Order::Oldest) => extent_at(scan.unread.start).map_or(i64::MIN, |extent| extent.min_timestamp_ms),
            (None, Order::Newest) => extent_at(scan.unread.end - 1).map_or(i64::MAX, |extent| extent.max_timestamp_ms),
        };
        Some((if self.order == Order::Newest { time_ms } else { !time_ms }, !scan.hits.is_empty(), position))
    }

    /// Reads a little of one partition. Returns the hits, the offsets that are then unread, and the number of bytes
    /// that were read.
    async fn step(
        &self,
        reader: &Reader,
        scan: &PartitionScan<'_>,
        times: TimeRange,
        max_bytes: usize,
    ) -> Result<(VecDeque<Hit>, Range<Offset>, usize), ReadError> {
        let direction = if self.order == Order::Oldest { Direction::Forward } else { Direction::Backward };
        let max_records = if self.selector.matches_all() { self.limit as u64 } else { u64::MAX };
        let step = StepRequest {
            partition: scan.index,
            offsets: scan.unread.clone(),
            times,
            direction,
            max_bytes,
            max_records,
        };
        let sink = Hits::new(self.selector.clone(), direction, self.limit);
        let StepOutcome { sink, unread, read_bytes, .. } =
            reader.read_step(scan.partition, step, self.selector.key_lookup(), sink).await?;
        let (hits, unread) = sink.finish(unread);
        Ok((hits, unread, read_bytes))
    }
}
