//! Pages through a topic's records by time, forwards or backwards, with a bounded effort for each page.
//!
//! Each partition is read in the order of its offsets, and the partitions are merged by the times of their next records.
//! One is read only once the index says that its next record could be the next of all.

use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Deserialize;
use siltlog_manifest::state::{Extent, Partition, Topic};
use siltlog_reader::{ReadError, Reader};
use siltlog_segment::{BatchError, Placed};
use siltlog_store::Host;
use tokio::time::Instant;
use utoipa::ToSchema;

use crate::{Bookmark, Filter, record};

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
    /// Each as JSON.
    pub records: Vec<Vec<u8>>,
    /// Where to go on from, unless everything has been looked at.
    pub rest: Option<Bookmark>,
    /// The offsets that lie between where it began and that.
    pub searched: u64,
    pub unsearched: u64,
}

/// One partition.
struct Lane<'a> {
    index: u32,
    partition: &'a Partition,
    /// What has not been read.
    unread: Range<i64>,
    hits: VecDeque<Hit>,
}

struct Hit {
    offset: i64,
    timestamp_ms: i64,
    json: Vec<u8>,
}

const PARALLEL_LANES: usize = 16;
/// What the lanes that are read together share.
const ROUND_BYTES: u64 = 8 << 20;
const MAX_LEAVES: usize = 32;
// Past any of these, a page ends with what it has.
const SCAN_BYTES: u64 = 256 << 20;
const SCAN_TIME: Duration = Duration::from_secs(2);
const HELD_BYTES: usize = 16 << 20;
const PAGE_BYTES: usize = 4 << 20;

impl Search {
    /// Reads on from `from`: the records at its offsets and after, or for [`Order::Newest`] those before them.
    pub async fn run(
        &self,
        reader: &Reader,
        host: &Host,
        topic: &Topic,
        from: &Bookmark,
    ) -> Result<Findings, ReadError> {
        let mut lanes = Vec::with_capacity(from.offsets.len());
        for (index, offset) in from.partitions().zip(&from.offsets) {
            let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
            let (start, end) = (partition.start_offset(), partition.stable_offset().max(partition.start_offset()));
            let offset = (*offset).clamp(start, end);
            let unread = if self.order == Order::Oldest { offset..end } else { start..offset };
            lanes.push(Lane { index, partition, unread, hits: VecDeque::new() });
        }
        let before: u64 = lanes.iter().map(|lane| self.left(lane)).sum();
        let mut queue = BinaryHeap::from_iter(lanes.iter().enumerate().filter_map(|(at, lane)| self.rank(at, lane)));
        let (deadline, mut scanned_bytes, mut held_bytes) = (Instant::now() + SCAN_TIME, 0, 0);
        let (mut records, mut page_bytes, mut is_strict) = (Vec::new(), 0, true);
        while records.len() < self.limit && page_bytes < PAGE_BYTES {
            let Some((_, _, at)) = queue.pop() else { break };
            if let Some(hit) = lanes[at].hits.pop_front() {
                page_bytes += hit.json.len();
                records.push(hit.json);
                queue.extend(self.rank(at, &lanes[at]));
                continue;
            }
            if scanned_bytes >= SCAN_BYTES || held_bytes >= HELD_BYTES || Instant::now() >= deadline {
                // The next page would come to the same stand, so a page with nothing takes what it has found.
                is_strict &= !records.is_empty();
                if is_strict {
                    break;
                }
                continue;
            }
            let mut round = vec![at];
            while round.len() < PARALLEL_LANES && queue.peek().is_some_and(|(_, has_hits, _)| !has_hits) {
                round.extend(queue.pop().map(|(_, _, at)| at));
            }
            let share_bytes = ROUND_BYTES / round.len() as u64;
            let mut steps = Vec::new();
            for at in &round {
                steps.push(self.step(reader, host, &topic.name, &lanes[*at], share_bytes));
            }
            let steps = try_join_all(steps).await?;
            for (at, (hits, unread, size_bytes)) in round.into_iter().zip(steps) {
                scanned_bytes += size_bytes;
                held_bytes += hits.iter().map(|hit| hit.json.len()).sum::<usize>();
                (lanes[at].hits, lanes[at].unread) = (hits, unread);
                queue.extend(self.rank(at, &lanes[at]));
            }
        }
        let unsearched = lanes.iter().map(|lane| self.left(lane)).sum();
        let offsets = lanes.iter().map(|lane| self.place(lane)).collect();
        let rest = (unsearched > 0).then(|| Bookmark::new(topic, from.partitions().start, offsets));
        Ok(Findings { records, rest, searched: before - unsearched, unsearched })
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
        host: &Host,
        topic: &Arc<str>,
        lane: &Lane<'_>,
        share_bytes: u64,
    ) -> Result<(VecDeque<Hit>, Range<i64>, u64), ReadError> {
        let Range { start, end } = lane.unread;
        let mut walk = match self.order {
            Order::Oldest => reader.walk(lane.partition, start),
            Order::Newest => reader.walk_back(lane.partition),
        };
        let (mut leaves, mut size_bytes, mut records) = (Vec::<Extent>::new(), 0, 0);
        let is_enough = |records: u64| self.filter.takes_all() && records >= self.limit as u64;
        let mut covered = start..start;
        while size_bytes < share_bytes && leaves.len() < MAX_LEAVES && !is_enough(records) {
            let is_back = self.order == Order::Newest;
            let leaf = walk.next_where(0, |extent| !is_back || extent.offsets.start < end).await?;
            let Some(leaf) = leaf.filter(|leaf| leaf.offsets.start < end && leaf.offsets.end > start) else {
                covered = start..end;
                break;
            };
            covered = if is_back { leaf.offsets.start.max(start)..end } else { start..leaf.offsets.end.min(end) };
            (size_bytes, records) = (size_bytes + leaf.totals.batch_bytes, records + leaf.totals.records);
            leaves.push(leaf);
        }
        let mut reads = Vec::new();
        for leaf in &leaves {
            reads.push(reader.committed_batches(lane.partition, leaf));
        }
        let batches = try_join_all(reads).await?;
        let (search, topic, index, offsets) = (self.clone(), topic.clone(), lane.index, covered.clone());
        let sift = move || {
            let mut hits = VecDeque::new();
            for (leaf, mut batches) in leaves.iter().zip(batches) {
                if search.order == Order::Newest {
                    batches.reverse();
                }
                for placed in
                    batches.iter().filter(|one| one.base_offset < offsets.end && one.end_offset() > offsets.start)
                {
                    let sifted = search.sift(placed, &topic, index, &offsets, &mut hits);
                    if !sifted.map_err(|error| ReadError::damaged(&leaf.block, error))? {
                        return Ok((hits, false));
                    }
                }
            }
            Ok::<_, ReadError>((hits, true))
        };
        let (hits, is_all) = host.offload(sift).await?;
        let last = hits.back().filter(|_| !is_all).map(|hit| hit.offset);
        let unread = match self.order {
            Order::Oldest => last.map_or(covered.end, |offset| offset + 1)..end,
            Order::Newest => start..last.unwrap_or(covered.start),
        };
        Ok((hits, unread, size_bytes))
    }

    /// Adds the batch's hits. Returns false once there are enough, when later ones may have been left out.
    fn sift(
        &self,
        placed: &Placed,
        topic: &str,
        partition: u32,
        offsets: &Range<i64>,
        hits: &mut VecDeque<Hit>,
    ) -> Result<bool, BatchError> {
        // A batch can only be read forwards, so the records are chosen before any is written out.
        let mut found = Vec::new();
        placed.for_each(|offset, record| {
            if offsets.contains(&offset) && self.filter.takes(record) {
                found.push((offset, record.max_encoded_bytes()));
            }
        })?;
        if found.is_empty() {
            return Ok(true);
        }
        if self.order == Order::Newest {
            found.reverse();
        }
        let (mut size_bytes, mut count) = (hits.iter().map(|hit| hit.json.len()).sum::<usize>(), 0);
        let has_room = |count: usize, size_bytes: usize| hits.len() + count < self.limit && size_bytes < PAGE_BYTES / 4;
        while count < found.len() && (count == 0 || has_room(count, size_bytes)) {
            (size_bytes, count) = (size_bytes + found[count].1, count + 1);
        }
        let (goes_on, first, last) = (has_room(count, size_bytes), found[0].0, found[count - 1].0);
        let mut chosen = Vec::with_capacity(count);
        placed.for_each(|offset, record| {
            if (first.min(last)..=first.max(last)).contains(&offset) && self.filter.takes(record) {
                let mut json = Vec::new();
                record::write(&mut json, topic, partition, offset, record).expect("memory takes any write");
                chosen.push(Hit { offset, timestamp_ms: record.timestamp_ms, json });
            }
        })?;
        if self.order == Order::Newest {
            chosen.reverse();
        }
        hits.extend(chosen);
        Ok(goes_on)
    }
}
