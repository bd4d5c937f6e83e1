//! Decompresses batches within the budget, and gives a sink exactly those of their records that are in a range.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::{Block, Offset};
use siltlog_segment::{BatchError, PlacedBatch, Record, RecordSummary};

use super::TimeRange;
use super::memory::{DecompressionBudget, FIRST_GRANT_BYTES, OUTPUT_BYTES, ScanGrant, needed_bytes};
use crate::{ReadError, Reader};

/// Receives the records of a range. It is called on a thread that may block.
pub trait RecordSink: Send + 'static {
    /// Receives one record that is in the range.
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>);

    /// Receives each record's summary before [`Self::take`]. If it returns true, the summary was enough, and the record
    /// is skipped without being held in memory.
    fn take_summary(&mut self, _offset: Offset, _summary: &RecordSummary) -> bool {
        false
    }

    /// Whether the sink wants no more records. In a backward scan, this may become true only in [`Self::end_batch`].
    fn is_full(&self) -> bool;

    /// The size of the output that the sink holds. A scan ends once that passes a few megabytes.
    fn output_bytes(&self) -> usize {
        0
    }

    /// Whether the sink may want a record among these offsets. Offsets that it declines are not read.
    fn wants(&self, _offsets: Range<Offset>) -> bool {
        true
    }

    /// Called after the last record of each batch.
    fn end_batch(&mut self) {}
}

/// The order of a partition's batches. The records within a batch always come in the order of their offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

/// The committed batches that one partition has in some offsets.
pub(super) struct ScanChunk {
    pub partition: u32,
    /// The offsets that have not been scanned.
    pub offsets: Range<Offset>,
    /// The batches that are left, in the order in which they are to be scanned.
    pub batches: VecDeque<PlacedBatch>,
    /// The block that holds the batches, if that is known, so that an error can name its object.
    pub block: Option<Arc<Block>>,
}

/// One pass over some chunks into a sink. It can pause to wait for memory, and then resume.
pub(super) struct Scan<S> {
    pub chunks: Vec<ScanChunk>,
    pub sink: S,
    times: TimeRange,
    direction: Direction,
    /// No further batch is begun once this many decompressed bytes have been scanned.
    max_bytes: usize,
    passed_bytes: usize,
    /// The offset at which to resume within the first batch, after a wait for memory.
    resume_offset: Option<Offset>,
}

/// Why a scan has returned.
enum ScanStop {
    /// The chunks have ended, or the scan has reached a limit.
    Done,
    /// The scan can resume once it has a grant of this size.
    NeedsMemory { size_bytes: usize },
}

/// A scan whose sink holds more than this ends instead of waiting for memory, because no budget would count that output
/// during the wait.
const MAX_WAITING_OUTPUT_BYTES: usize = 64 << 10;

impl Reader {
    /// Scans until the chunks end, the sink is full or a limit is reached. Unless the sink is full, it always makes
    /// progress. The scan is returned even after an error, with the records that came before the error.
    pub(super) async fn run_scan<S: RecordSink>(
        &self,
        mut scan: Scan<S>,
    ) -> (Scan<S>, Option<ScanGrant>, Result<(), (u32, ReadError)>) {
        let mut size_bytes = FIRST_GRANT_BYTES;
        loop {
            let decompression = self.decompression.clone();
            let mut memory = match decompression.take(size_bytes).await {
                Ok(memory) => memory,
                Err(error) => {
                    let waiting = scan.chunks.iter().find(|chunk| !chunk.batches.is_empty());
                    let partition = waiting.expect("only a batch can need an oversized grant").partition;
                    return (scan, None, Err((partition, error)));
                }
            };
            let permit = decompression.core_permits.clone().acquire_owned().await;
            // The closure owns the grant and the permit, because it keeps running if this future is dropped.
            let work = move || (scan.run(&decompression, &mut memory), scan, memory, drop(permit));
            let stop;
            (stop, scan, memory, ()) = self.manifest.host().offload(work).await;
            match stop {
                Ok(ScanStop::NeedsMemory { size_bytes: needed })
                    if scan.sink.output_bytes() <= MAX_WAITING_OUTPUT_BYTES =>
                {
                    size_bytes = needed;
                }
                stop => return (scan, Some(memory), stop.map(drop)),
            }
        }
    }
}

impl<S: RecordSink> Scan<S> {
    pub fn new(chunks: Vec<ScanChunk>, sink: S, times: TimeRange, direction: Direction, max_bytes: usize) -> Self {
        Self { chunks, sink, times, direction, max_bytes, passed_bytes: 0, resume_offset: None }
    }

    fn run(
        &mut self,
        decompression: &DecompressionBudget,
        memory: &mut ScanGrant,
    ) -> Result<ScanStop, (u32, ReadError)> {
        for at in 0..self.chunks.len() {
            while let Some(placed) = self.chunks[at].batches.front().cloned() {
                if self.is_sink_full() || (self.passed_bytes >= self.max_bytes && self.resume_offset.is_none()) {
                    return Ok(ScanStop::Done);
                }
                match self.scan_batch(at, &placed, decompression, memory) {
                    Ok(None) => self.end_batch(at, &placed),
                    Ok(Some(stop)) => return Ok(stop),
                    Err(error) => return Err((self.chunks[at].partition, self.chunks[at].damage(&placed, error))),
                }
            }
            let offsets = &mut self.chunks[at].offsets;
            offsets.start = offsets.start.max(offsets.end);
        }
        Ok(ScanStop::Done)
    }

    /// Scans one batch of the chunk `at`. Returns why it stopped, if that was before the batch's end.
    fn scan_batch(
        &mut self,
        at: usize,
        placed: &PlacedBatch,
        decompression: &DecompressionBudget,
        memory: &mut ScanGrant,
    ) -> Result<Option<ScanStop>, BatchError> {
        let ScanChunk { partition, ref offsets, .. } = self.chunks[at];
        let from_offset = self.resume_offset.take().unwrap_or(offsets.start.max(placed.base_offset));
        let offsets = from_offset..offsets.end.min(placed.records_end_offset());
        let may_match_time = self.times.overlaps(i64::MIN, placed.batch.max_timestamp_ms());
        if offsets.is_empty() || !may_match_time || !self.sink.wants(offsets.clone()) {
            return Ok(None);
        }
        let decoder_bytes = placed.batch.decoder_bytes()?;
        let size_bytes = needed_bytes(decoder_bytes, 0);
        if !decompression.try_grow(memory, size_bytes) {
            self.pause_at(at, from_offset);
            return Ok(Some(ScanStop::NeedsMemory { size_bytes }));
        }
        let mut records = placed.batch.records()?;
        while let Some(next) = records.peek()? {
            let offset = placed.base_offset + i64::from(next.offset_delta);
            if offset >= offsets.end {
                break;
            }
            if offset < offsets.start || !self.times.contains(next.timestamp_ms) || !self.sink.wants(offset..offset + 1)
            {
                records.skip(next)?;
                continue;
            }
            let size_bytes = needed_bytes(decoder_bytes, next.size_bytes);
            if self.sink.take_summary(offset, &next) {
                records.skip(next)?;
            } else if decompression.try_grow(memory, size_bytes) {
                self.sink.take(partition, offset, &records.read(next)?);
            } else {
                self.pause_at(at, offset);
                return Ok(Some(ScanStop::NeedsMemory { size_bytes }));
            }
            if self.is_sink_full() && offset + 1 < offsets.end {
                self.pause_at(at, offset + 1);
                return Ok(Some(ScanStop::Done));
            }
        }
        self.passed_bytes += records.passed_bytes();
        Ok(None)
    }

    fn is_sink_full(&self) -> bool {
        self.sink.is_full() || self.sink.output_bytes() >= OUTPUT_BYTES
    }

    fn pause_at(&mut self, at: usize, offset: Offset) {
        self.resume_offset = Some(offset);
        if self.direction == Direction::Forward {
            self.chunks[at].offsets.start = offset;
        }
    }

    fn end_batch(&mut self, at: usize, placed: &PlacedBatch) {
        let ScanChunk { offsets, batches, .. } = &mut self.chunks[at];
        batches.pop_front();
        match self.direction {
            Direction::Forward => offsets.start = offsets.start.max(placed.end_offset().min(offsets.end)),
            Direction::Backward => offsets.end = offsets.end.min(placed.base_offset.max(offsets.start)),
        }
        self.sink.end_batch();
    }
}

impl ScanChunk {
    /// The error for a batch that cannot be decoded. Its block has passed its checksum, so the batch was stored like
    /// this.
    fn damage(&self, placed: &PlacedBatch, error: BatchError) -> ReadError {
        match &self.block {
            Some(block) => ReadError::damaged(block, error),
            None => unreadable(placed.base_offset, error),
        }
    }
}

/// The error for a batch that cannot be decoded and whose object is not known.
pub(super) fn unreadable(offset: Offset, error: BatchError) -> ReadError {
    ReadError::Damaged { key: format!("the batch at offset {offset}"), why: error.to_string() }
}
