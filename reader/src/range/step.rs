//! Reads a bounded piece of one partition's range, from either end. It reads only the extents that the index does not
//! rule out.

use std::collections::VecDeque;
use std::ops::Range;

use siltlog_metadata::{Extent, Offset, Partition};
use siltlog_segment::BLOCK_BYTES;

use super::scan::{Scan, ScanChunk};
use super::{Direction, RecordSink, ScanGrant, TimeRange};
use crate::{ReadError, Reader, batches_in};

/// What one call of [`Reader::read_step`] should read.
#[derive(Debug, Clone)]
pub struct StepRequest {
    pub partition: u32,
    /// The offsets of the range that are still unread. They must end at or before the last stable offset.
    pub offsets: Range<Offset>,
    pub times: TimeRange,
    pub direction: Direction,
    /// About how much to read, and about how much to decompress. One batch is read whatever its size.
    pub max_bytes: usize,
    /// No further extent is read once those that were chosen have this many records.
    pub max_records: u64,
}

/// The result of [`Reader::read_step`].
pub struct StepOutcome<S> {
    pub sink: S,
    /// The grant that covers the sink's output. It is `None` if there was nothing to read.
    pub memory: Option<ScanGrant>,
    /// The offsets that are left for the next step.
    pub unread: Range<Offset>,
    /// The size of the batches that were read, before decompression.
    pub read_bytes: usize,
}

/// One step reads at most this many leaves.
const MAX_LEAVES: usize = 32;

impl Reader {
    /// Gives `sink` the next committed records of the range, within the step's limits.
    pub async fn read_step<S: RecordSink>(
        &self,
        partition: &Partition,
        step: StepRequest,
        mut sink: S,
    ) -> Result<StepOutcome<S>, ReadError> {
        let (leaves, is_complete) = self.choose_leaves(partition, &step, &mut sink).await?;
        let Range { start, end } = step.offsets;
        let is_forward = step.direction == Direction::Forward;
        let unread_beyond = |edge: Offset| if is_forward { edge..end } else { start..edge };
        let far_edge = match leaves.last().filter(|_| !is_complete) {
            Some(last) => if is_forward { last.offsets.end } else { last.offsets.start }.clamp(start, end),
            None if is_forward => end,
            None => start,
        };
        if leaves.is_empty() {
            return Ok(StepOutcome { sink, memory: None, unread: unread_beyond(far_edge), read_bytes: 0 });
        }
        let read_bytes = leaves.iter().map(|leaf| leaf.bytes.len()).sum::<usize>();
        let block_bytes = leaves.iter().map(|leaf| leaf.block.plain_bytes()).sum::<usize>();
        let spare_bytes = step.max_bytes.max(2 * BLOCK_BYTES);
        let _blocks = self.answer_budget.take(read_bytes + block_bytes.min(spare_bytes)).await;
        let mut chunks = Vec::with_capacity(leaves.len());
        for (leaf, bytes) in leaves.iter().zip(self.load_leaves(&leaves, spare_bytes).await) {
            let aborted = self.aborted(partition, leaf.offsets.clone()).await?;
            let mut batches = batches_in(leaf, bytes?)?;
            batches.retain(|placed| !aborted.hides(placed));
            if !is_forward {
                batches.reverse();
            }
            let (offsets, block) = (leaf.offsets.start.max(start)..leaf.offsets.end.min(end), Some(leaf.block.clone()));
            chunks.push(ScanChunk { partition: step.partition, offsets, batches: VecDeque::from(batches), block });
        }
        let scan = Scan::new(chunks, sink, step.times, step.direction, step.max_bytes);
        let (Scan { chunks, sink, .. }, memory, outcome) = self.run_scan(scan).await;
        outcome.map_err(|(_, error)| error)?;
        let unfinished = chunks.iter().map(|chunk| &chunk.offsets).find(|offsets| !offsets.is_empty());
        let edge = unfinished.map_or(far_edge, |offsets| if is_forward { offsets.start } else { offsets.end });
        Ok(StepOutcome { sink, memory, unread: unread_beyond(edge), read_bytes })
    }

    /// Chooses the leaves that this step reads. It also returns whether no other leaf could hold a record of the range.
    async fn choose_leaves(
        &self,
        partition: &Partition,
        step: &StepRequest,
        sink: &mut impl RecordSink,
    ) -> Result<(Vec<Extent>, bool), ReadError> {
        let Range { start, end } = step.offsets;
        let (mut walk, is_forward) = match step.direction {
            Direction::Forward => (self.walk(partition, start), true),
            Direction::Backward => (self.walk_back(partition), false),
        };
        let is_beyond =
            |extent: &Extent| if is_forward { extent.offsets.start >= end } else { extent.offsets.end <= start };
        let (mut leaves, mut size_bytes, mut records) = (Vec::new(), 0, 0);
        while leaves.is_empty()
            || (size_bytes < step.max_bytes && records < step.max_records && leaves.len() < MAX_LEAVES)
        {
            let Some(extent) = walk.next().filter(|extent| !is_beyond(extent)) else { return Ok((leaves, true)) };
            let offsets = extent.offsets.start.max(start)..extent.offsets.end.min(end);
            if offsets.is_empty() || !step.times.may_be_in(&extent) || !sink.wants(offsets) {
                continue;
            }
            if extent.height > 0 {
                walk.enter(&extent).await?;
                continue;
            }
            (size_bytes, records) = (size_bytes + extent.bytes.len(), records + extent.totals.records);
            leaves.push(extent);
        }
        Ok((leaves, false))
    }
}
