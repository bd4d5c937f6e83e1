//! Reads a range of several partitions forward, in rounds of one fetch each. The caller makes the fetch, so it chooses
//! which node reads the bytes and how long to wait at the end.

use std::ops::Range;

use siltlog_metadata::{Partition, Topic, TopicId, TopicRef};
use siltlog_segment::{BLOCK_BYTES, Batches, Placed};

use super::scan::{Chunk, Scan, unreadable};
use super::{Direction, Memory, Sink, Times};
use crate::{Fetch, FetchPartition, FetchedPartition, Isolation, ReadError, Reader};

pub struct RangeReader {
    reader: Reader,
    topic: TopicId,
    times: Times,
    /// For neighbouring partitions, in order.
    cursors: Vec<PartitionCursor>,
    /// The offsets that are read of a partition that is added, if such partitions join in.
    added: Option<Range<i64>>,
    rounds: usize,
}

/// Where a range stands in one partition.
#[derive(Debug, Clone)]
pub struct PartitionCursor {
    pub partition: u32,
    /// Where the next fetch begins. It is before `offsets` while the partition has not reached them.
    pub next_offset: i64,
    /// The offsets that are in the range.
    pub offsets: Range<i64>,
}

/// The outcome of one fetch.
pub struct Round<S> {
    pub sink: S,
    /// It is `None` if the fetch brought no batches.
    pub memory: Option<Memory>,
    /// Whether every partition has now been read up to the stable offset that the fetch saw.
    pub is_caught_up: bool,
    /// A partition that could not be read, and why. Its cursor stays before the fault.
    pub failure: Option<(u32, ReadError)>,
}

/// A round ends after decompressing this much, so that a filter which takes nothing does not keep a core to itself.
const ROUND_BYTES: usize = 256 << 20;

impl PartitionCursor {
    /// From `offset` on, with no end.
    pub fn endless(partition: u32, offset: i64) -> Self {
        Self { partition, next_offset: offset, offsets: offset..i64::MAX }
    }

    fn has_ended(&self) -> bool {
        self.next_offset >= self.offsets.end && self.offsets.end < i64::MAX
    }
}

impl RangeReader {
    pub fn new(reader: &Reader, topic: TopicId, times: Times, cursors: Vec<PartitionCursor>) -> Self {
        assert!(cursors.is_sorted_by(|a, b| a.partition + 1 == b.partition), "the partitions are not neighbours");
        Self { reader: reader.clone(), topic, times, cursors, added: None, rounds: 0 }
    }

    /// Also reads these offsets of each partition that the topic gains. The cursors must be for all that it has.
    pub fn include_new_partitions(&mut self, offsets: Range<i64>) {
        self.added = Some(offsets);
    }

    /// Makes the range end where the partitions of `topic` do now.
    pub fn end_with(&mut self, topic: &Topic) {
        self.add_partitions(topic);
        self.added = None;
        for PartitionCursor { partition, offsets, .. } in &mut self.cursors {
            offsets.end = offsets.end.min(topic.partition(*partition).map_or(0, Partition::stable_offset));
        }
    }

    pub fn cursors(&self) -> &[PartitionCursor] {
        &self.cursors
    }

    /// A fetch of about `max_bytes` that waits for one record. It has no wants once the range has ended.
    pub fn next_fetch(&mut self, max_bytes: usize) -> Fetch {
        if let Some(topic) = self.reader.manifest.snapshot().topic(self.topic) {
            self.add_partitions(topic);
        }
        let open = Vec::from_iter(self.cursors.iter().filter(|cursor| !cursor.has_ended()));
        let want = |cursor: &&PartitionCursor| FetchPartition {
            topic: TopicRef::Id(self.topic),
            partition: cursor.partition,
            offset: cursor.next_offset,
            max_bytes: (max_bytes / open.len()).max(BLOCK_BYTES),
        };
        let mut wants = Vec::from_iter(open.iter().map(want));
        // Each partition gets its turn at the front, where an oversized batch is let through.
        self.rounds += 1;
        wants.rotate_left(self.rounds % open.len().max(1));
        Fetch { partitions: wants, max_bytes, min_bytes: 1, isolation: Isolation::Committed }
    }

    /// Gives `sink` the range's records among `parts`, which answer `fetch`, and moves the cursors past them. What the
    /// sink or the budget had no room for comes again with the next fetch.
    pub async fn read<S: Sink>(
        &mut self,
        fetch: &Fetch,
        parts: Vec<Result<FetchedPartition, ReadError>>,
        sink: S,
    ) -> Round<S> {
        let mut round = Round { sink, memory: None, is_caught_up: true, failure: None };
        let (mut chunks, mut ends) = (Vec::new(), Vec::new());
        for (want, part) in fetch.partitions.iter().zip(parts) {
            let cursor = self.cursor(want.partition);
            match part.and_then(|part| Ok((chunk_of(cursor, &part)?, part))) {
                Ok((chunk, part)) => {
                    round.is_caught_up &= part.next_offset >= part.stable_offset;
                    if part.batches.is_empty() {
                        cursor.next_offset = part.next_offset;
                    } else {
                        chunks.push(chunk);
                        ends.push(part.next_offset);
                    }
                }
                Err(error) => (round.failure, round.is_caught_up) = (Some((want.partition, error)), false),
            }
        }
        if chunks.is_empty() {
            return round;
        }
        let scan = Scan::new(chunks, round.sink, self.times, Direction::Forward, ROUND_BYTES);
        let (Scan { chunks, sink, .. }, memory, outcome) = self.reader.run_scan(scan).await;
        for (Chunk { partition, offsets, .. }, end_offset) in chunks.into_iter().zip(ends) {
            round.is_caught_up &= offsets.is_empty();
            self.cursor(partition).next_offset = if offsets.is_empty() { end_offset } else { offsets.start };
        }
        Round { sink, memory, is_caught_up: round.is_caught_up, failure: outcome.err().or(round.failure) }
    }

    fn cursor(&mut self, partition: u32) -> &mut PartitionCursor {
        let first = self.cursors[0].partition;
        &mut self.cursors[(partition - first) as usize]
    }

    fn add_partitions(&mut self, topic: &Topic) {
        let Some(offsets) = &self.added else { return };
        let added = self.cursors.len() as u32..topic.partition_count();
        self.cursors.extend(added.map(|partition| PartitionCursor {
            partition,
            next_offset: 0,
            offsets: offsets.clone(),
        }));
    }
}

fn chunk_of(cursor: &PartitionCursor, part: &FetchedPartition) -> Result<Chunk, ReadError> {
    let offsets = cursor.next_offset.max(cursor.offsets.start)..part.next_offset.min(cursor.offsets.end);
    let mut chunk = Chunk { partition: cursor.partition, offsets, batches: Default::default(), block: None };
    for batch in Batches(part.batches.to_bytes()) {
        let batch = batch.map_err(|error| unreadable(cursor.next_offset, error))?;
        let placed = Placed { base_offset: batch.base_offset(), batch };
        if !part.aborted.hides(&placed) {
            chunk.batches.push_back(placed);
        }
    }
    Ok(chunk)
}
