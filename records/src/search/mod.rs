//! Pages through a topic's records by time, forwards or backwards, with a bounded effort for each page.
//!
//! Each partition is read in the order of its offsets, and the partitions are merged by the times of their next records.
//! One is read only once the index says that its next record could be the next of all. The merge holds only the places
//! and sizes of records, and those that make the page are then read again and written out.

mod hits;
mod page;

use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Deserialize;
use siltlog_metadata::{Partition, State, Topic};
use siltlog_reader::{Direction, Memory, Place, ReadError, Reader, Removed, Step, Stepped, Times};
use tokio::time::Instant;
use utoipa::ToSchema;

use self::hits::{Hit, Hits};
use crate::record::JsonBuffer;
use crate::{Cursor, Filter};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Newest,
    Oldest,
}

#[derive(Debug, Clone)]
pub struct Search {
    pub order: Order,
    pub filter: Filter,
    pub limit: usize,
}

pub struct Findings {
    /// With commas between them.
    pub records: JsonBuffer,
    /// The grant under which the record was written, if the page has only one.
    pub memory: Option<Memory>,
    /// Where to go on from, unless everything has been looked at.
    pub rest: Option<Cursor>,
    /// The offsets that lie between where it began and that.
    pub searched: u64,
    pub unsearched: u64,
    /// The partitions in which the place to go on from has been removed since the last page.
    pub removed: Vec<Removed>,
}

impl Findings {
    /// Adds the partitions that [`Search::begin`] found removed, and sorts the list by partition. Retention may have moved
    /// on since then, so a partition that is in both lists keeps this page's newer start.
    pub fn add_removed(&mut self, at_begin: Vec<Removed>) {
        self.removed.extend(at_begin);
        self.removed.sort_by_key(|removed| removed.partition);
        self.removed.dedup_by_key(|removed| removed.partition);
    }
}

/// One partition.
struct Lane<'a> {
    index: u32,
    partition: &'a Partition,
    /// What has not been read.
    unread: Range<i64>,
    hits: VecDeque<Hit>,
}

const PARALLEL_LANES: usize = 16;
/// What the lanes that are read together share.
const ROUND_BYTES: usize = 8 << 20;
// Past any of these, a page ends with what it has.
const SCAN_BYTES: usize = 256 << 20;
const SCAN_TIME: Duration = Duration::from_secs(2);
const HELD_HITS: usize = 500_000;
/// The most that a page's records come to when they are decompressed. A larger record has a page to itself.
const PAGE_BYTES: usize = 4 << 20;
/// Stands in a bookmark for a partition that has been read back to its start, wherever that is by the next page.
const EXHAUSTED: i64 = 0;

impl Search {
    /// The bookmark of the first page, and the partitions that no longer have the place `from`. Going back, an offset is
    /// inclusive and a time is exclusive.
    pub async fn begin(
        &self,
        reader: &Reader,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        from: Option<Place>,
        now_ms: i64,
    ) -> Result<(Cursor, Vec<Removed>), ReadError> {
        if self.order == Order::Oldest {
            return Cursor::at(reader, state, topic, partitions, from.unwrap_or(Place::Start), now_ms).await;
        }
        let from = from.unwrap_or(Place::End);
        let until = if let Place::Offset(offset) = from { Place::Offset(offset.saturating_add(1)) } else { from };
        let mut offsets = reader.offsets_until(topic, partitions.clone(), until, now_ms).await?;
        for (index, offset) in partitions.clone().zip(&mut offsets) {
            if topic.partition(index).is_some_and(|partition| *offset <= partition.start_offset()) {
                *offset = EXHAUSTED;
            }
        }
        let bookmark = Cursor::new(topic, partitions.start, offsets, Times::between(Place::Start, until, now_ms));
        Ok((bookmark, reader.removed(state, topic, partitions, from, now_ms).await?))
    }

    /// Reads on from `from`: the records at its offsets and after, or for [`Order::Newest`] those before them.
    pub async fn run(&self, reader: &Reader, topic: &Topic, from: &Cursor) -> Result<Findings, ReadError> {
        let (mut lanes, mut removed) = (Vec::with_capacity(from.offsets.len()), Vec::new());
        for (index, &offset) in from.partitions().zip(&from.offsets) {
            let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
            let (start, end) = (partition.start_offset(), partition.stable_offset().max(partition.start_offset()));
            let (unread, is_removed) = match self.order {
                // A place within an open transaction must not slip back to the stable offset.
                Order::Oldest => (offset.max(start)..end.max(offset), offset < start),
                Order::Newest => (start..offset.clamp(start, end), offset != EXHAUSTED && offset <= start),
            };
            removed.extend(is_removed.then_some(Removed { partition: index, start_offset: start, start_ms: None }));
            lanes.push(Lane { index, partition, unread, hits: VecDeque::new() });
        }
        let before: u64 = lanes.iter().map(|lane| self.left(lane)).sum();
        let chosen = self.merge(reader, &mut lanes, from.times).await?;
        let (records, memory) = page::write(reader, topic, &chosen).await?;
        let unsearched = lanes.iter().map(|lane| self.left(lane)).sum();
        let offsets = lanes.iter().map(|lane| match self.order {
            Order::Newest if self.left(lane) == 0 => EXHAUSTED,
            _ => self.place(lane),
        });
        let rest = (unsearched > 0).then(|| Cursor::new(topic, from.partitions().start, offsets.collect(), from.times));
        Ok(Findings { records, memory, rest, searched: before - unsearched, unsearched, removed })
    }

    /// Takes a page's records out of the lanes, and returns the partition and offset of each.
    async fn merge(&self, reader: &Reader, lanes: &mut [Lane<'_>], times: Times) -> Result<Vec<(u32, i64)>, ReadError> {
        let mut queue = BinaryHeap::from_iter(lanes.iter().enumerate().filter_map(|(at, lane)| self.rank(at, lane)));
        let (deadline, mut scanned_bytes, mut held_hits) = (Instant::now() + SCAN_TIME, 0, 0);
        let (mut chosen, mut page_bytes, mut is_strict) = (Vec::new(), 0, true);
        while chosen.len() < self.limit {
            let Some((_, _, at)) = queue.pop() else { break };
            if let Some(&Hit { offset, size_bytes, .. }) = lanes[at].hits.front() {
                page_bytes += size_bytes;
                if page_bytes > PAGE_BYTES && !chosen.is_empty() {
                    break;
                }
                chosen.push((lanes[at].index, offset));
                lanes[at].hits.pop_front();
                queue.extend(self.rank(at, &lanes[at]));
                continue;
            }
            if scanned_bytes >= SCAN_BYTES || held_hits >= HELD_HITS || Instant::now() >= deadline {
                // The next page would come to the same stand, so a page with nothing takes what it has found.
                is_strict &= !chosen.is_empty();
                if is_strict {
                    break;
                }
                continue;
            }
            let mut round = vec![at];
            while round.len() < PARALLEL_LANES && queue.peek().is_some_and(|(_, has_hits, _)| !has_hits) {
                round.extend(queue.pop().map(|(_, _, at)| at));
            }
            let (share_bytes, mut steps) = (ROUND_BYTES / round.len(), Vec::new());
            for at in &round {
                steps.push(self.step(reader, &lanes[*at], times, share_bytes));
            }
            let steps = try_join_all(steps).await?;
            for (at, (hits, unread, read_bytes)) in round.into_iter().zip(steps) {
                (scanned_bytes, held_hits) = (scanned_bytes + read_bytes, held_hits + hits.len());
                (lanes[at].hits, lanes[at].unread) = (hits, unread);
                queue.extend(self.rank(at, &lanes[at]));
            }
        }
        Ok(chosen)
    }

    /// Where the next page would begin.
    fn place(&self, lane: &Lane<'_>) -> i64 {
        match self.order {
            Order::Oldest => lane.hits.front().map_or(lane.unread.start, |hit| hit.offset),
            Order::Newest => lane.hits.front().map_or(lane.unread.end, |hit| hit.offset + 1),
        }
    }

    fn left(&self, lane: &Lane<'_>) -> u64 {
        match self.order {
            Order::Oldest => (lane.unread.end - self.place(lane)) as u64,
            Order::Newest => (self.place(lane) - lane.unread.start) as u64,
        }
    }

    /// The greatest goes first. `None` if the lane has ended.
    fn rank(&self, at: usize, lane: &Lane<'_>) -> Option<(i64, bool, usize)> {
        let extent_at = |offset| lane.partition.extents_from(offset).next();
        let time_ms = match (lane.hits.front(), self.order) {
            (Some(hit), _) => hit.timestamp_ms,
            (None, _) if lane.unread.is_empty() => return None,
            (None, Order::Oldest) => extent_at(lane.unread.start).map_or(i64::MIN, |extent| extent.min_timestamp_ms),
            (None, Order::Newest) => extent_at(lane.unread.end - 1).map_or(i64::MAX, |extent| extent.max_timestamp_ms),
        };
        Some((if self.order == Order::Newest { time_ms } else { !time_ms }, !lane.hits.is_empty(), at))
    }

    /// Reads a little of the lane. Returns what it found, what is then unread, and the size of what it read.
    async fn step(
        &self,
        reader: &Reader,
        lane: &Lane<'_>,
        times: Times,
        max_bytes: usize,
    ) -> Result<(VecDeque<Hit>, Range<i64>, usize), ReadError> {
        let direction = if self.order == Order::Oldest { Direction::Forward } else { Direction::Backward };
        let max_records = if self.filter.takes_all() { self.limit as u64 } else { u64::MAX };
        let step =
            Step { partition: lane.index, offsets: lane.unread.clone(), times, direction, max_bytes, max_records };
        let sink = Hits::new(self.filter.clone(), direction, self.limit);
        let Stepped { sink, unread, read_bytes, .. } = reader.step(lane.partition, step, sink).await?;
        let (hits, unread) = sink.finish(unread);
        Ok((hits, unread, read_bytes))
    }
}
