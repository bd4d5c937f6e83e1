//! Reads a range of several partitions forward, in rounds of one fetch each. The caller makes the fetch, so it chooses
//! which node reads the bytes and how long to wait at the end.

use std::ops::Range;

use siltlog_metadata::{Offset, Partition, Topic, TopicId, TopicRef};
use siltlog_segment::{BLOCK_BYTES, Batches, PlacedBatch};

use super::scan::{Scan, ScanChunk, unreadable};
use super::{Direction, RecordSink, ScanGrant, TimeRange};
use crate::{Fetch, FetchPartition, FetchedPartition, Isolation, ReadError, Reader};

/// Reads the committed records of a range: call [`Self::next_fetch`], make that fetch, and give its answer to
/// [`Self::read`].
pub struct RangeReader {
    pub(super) reader: Reader,
    pub(super) topic: TopicId,
    pub(super) times: TimeRange,
    /// One cursor for each partition. The partitions' numbers are consecutive.
    pub(super) cursors: Vec<PartitionCursor>,
    /// The offsets to read from each partition that the topic gains. It is `None` if new partitions are ignored.
    new_partition_offsets: Option<Range<Offset>>,
    rounds: usize,
    /// The damage that [`Self::read_by_key`] met before it last caught up with the chain.
    pub(super) last_damage: Option<ReadError>,
}

/// Where a range stands in one partition.
#[derive(Debug, Clone)]
pub struct PartitionCursor {
    pub partition: u32,
    /// Where the next fetch begins. It is before `offsets` while the partition has not reached them.
    pub next_offset: Offset,
    /// The offsets that are in the range.
    pub offsets: Range<Offset>,
}

/// The outcome of one fetch.
pub struct RoundOutcome<S> {
    pub sink: S,
    /// The grant that covers the sink's output. It is `None` if the fetch brought no batches or no grant could be had.
    pub memory: Option<ScanGrant>,
    /// Whether every partition has now been read up to the stable offset that the fetch saw.
    pub is_caught_up: bool,
    /// A partition that could not be read, and why. Its cursor stays before the failure.
    pub failure: Option<(u32, ReadError)>,
}

/// A round ends after decompressing this much, so that a filter which matches nothing does not keep a core to itself.
const ROUND_BYTES: usize = 256 << 20;

impl PartitionCursor {
    /// A cursor that reads from `offset` on, with no end.
    pub fn unbounded(partition: u32, offset: Offset) -> Self {
        Self { partition, next_offset: offset, offsets: offset..Offset::MAX }
    }

    fn has_ended(&self) -> bool {
        self.next_offset >= self.offsets.end && self.offsets.end < Offset::MAX
    }
}

impl RangeReader {
    pub fn new(reader: &Reader, topic: TopicId, times: TimeRange, cursors: Vec<PartitionCursor>) -> Self {
        assert!(cursors.is_sorted_by(|a, b| a.partition + 1 == b.partition), "the partitions are not neighbours");
        Self {
            reader: reader.clone(),
            topic,
            times,
            cursors,
            new_partition_offsets: None,
            rounds: 0,
            last_damage: None,
        }
    }

    /// Also reads these offsets of each partition that the topic gains. There must already be a cursor for every
    /// existing partition.
    pub fn include_new_partitions(&mut self, offsets: Range<Offset>) {
        self.new_partition_offsets = Some(offsets);
    }

    /// Makes the range end at the current last stable offsets of `topic`.
    pub fn stop_at_current_end(&mut self, topic: &Topic) {
        self.add_partitions(topic);
        self.new_partition_offsets = None;
        for PartitionCursor { partition, offsets, .. } in &mut self.cursors {
            offsets.end = offsets.end.min(topic.partition(*partition).map_or(Offset::ZERO, Partition::stable_offset));
        }
    }

    pub fn cursors(&self) -> &[PartitionCursor] {
        &self.cursors
    }

    /// Returns a fetch of about `max_bytes` that waits for one record. It names no partitions once the range has ended.
    pub fn next_fetch(&mut self, max_bytes: usize) -> Fetch {
        if let Some(topic) = self.reader.manifest.snapshot().topic(self.topic) {
            self.add_partitions(topic);
        }
        let open = Vec::from_iter(self.cursors.iter().filter(|cursor| !cursor.has_ended()));
        let request = |cursor: &&PartitionCursor| FetchPartition {
            topic: TopicRef::Id(self.topic),
            partition: cursor.partition,
            offset: cursor.next_offset,
            max_bytes: (max_bytes / open.len()).max(BLOCK_BYTES),
        };
        let mut requests = Vec::from_iter(open.iter().map(request));
        // The partitions rotate, so that each gets to be first, which is the only position where an oversized batch is
        // returned.
        self.rounds += 1;
        requests.rotate_left(self.rounds % open.len().max(1));
        Fetch { partitions: requests, max_bytes, min_bytes: 1, isolation: Isolation::Committed, compresses: false }
    }

    /// Gives `sink` the range's records from `results`, which answer `fetch`, and moves the cursors past them. Records
    /// that the sink or the budget had no room for are fetched again in the next round.
    pub async fn read<S: RecordSink>(
        &mut self,
        fetch: &Fetch,
        results: Vec<Result<FetchedPartition, ReadError>>,
        sink: S,
    ) -> RoundOutcome<S> {
        let mut round = RoundOutcome { sink, memory: None, is_caught_up: true, failure: None };
        let (mut chunks, mut ends) = (Vec::new(), Vec::new());
        for (request, fetched) in fetch.partitions.iter().zip(results) {
            let cursor = self.cursor(request.partition);
            match fetched.and_then(|fetched| Ok((chunk_of(cursor, &fetched)?, fetched))) {
                Ok((chunk, fetched)) => {
                    round.is_caught_up &= fetched.next_offset >= fetched.stable_offset;
                    if fetched.batches.is_empty() {
                        cursor.next_offset = fetched.next_offset;
                    } else {
                        chunks.push(chunk);
                        ends.push(fetched.next_offset);
                    }
                }
                Err(error) => (round.failure, round.is_caught_up) = (Some((request.partition, error)), false),
            }
        }
        if chunks.is_empty() {
            return round;
        }
        let scan = Scan::new(chunks, round.sink, self.times, Direction::Forward, ROUND_BYTES);
        let (Scan { chunks, sink, .. }, memory, outcome) = self.reader.run_scan(scan).await;
        for (ScanChunk { partition, offsets, .. }, end_offset) in chunks.into_iter().zip(ends) {
            round.is_caught_up &= offsets.is_empty();
            self.cursor(partition).next_offset = if offsets.is_empty() { end_offset } else { offsets.start };
        }
        RoundOutcome { sink, memory, is_caught_up: round.is_caught_up, failure: outcome.err().or(round.failure) }
    }

    pub(super) fn cursor(&mut self, partition: u32) -> &mut PartitionCursor {
        let first = self.cursors[0].partition;
        &mut self.cursors[(partition - first) as usize]
    }

    fn add_partitions(&mut self, topic: &Topic) {
        let Some(offsets) = &self.new_partition_offsets else { return };
        let added = self.cursors.len() as u32..topic.partition_count();
        self.cursors.extend(added.map(|partition| PartitionCursor {
            partition,
            next_offset: Offset::ZERO,
            offsets: offsets.clone(),
        }));
    }
}

/// The committed batches that a fetch has brought for the cursor's range.
fn chunk_of(cursor: &PartitionCursor, fetched: &FetchedPartition) -> Result<ScanChunk, ReadError> {
    let offsets = cursor.next_offset.max(cursor.offsets.start)..fetched.next_offset.min(cursor.offsets.end);
    let mut chunk = ScanChunk { partition: cursor.partition, offsets, batches: Default::default(), block: None };
    for batch in Batches(fetched.batches.to_bytes()) {
        let batch = batch.map_err(|error| unreadable(cursor.next_offset, error))?;
        let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
        if !fetched.aborted.hides(&placed) {
            chunk.batches.push_back(placed);
        }
    }
    Ok(chunk)
}
