//! Reads a bounded piece of one partition's range, from either end. It reads only the extents that the index does not
//! rule out.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use siltlog_metadata::{Extent, Offset, Partition};
use siltlog_segment::BLOCK_BYTES;
use siltlog_store::Grant;

use super::scan::{Scan, ScanChunk};
use super::{Direction, RecordSink, ScanGrant, TimeRange};
use crate::{ExtentWalker, KeyLookup, ReadError, Reader};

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

/// The leaves that one step reads, in its order.
pub(super) struct ChosenLeaves {
    pub leaves: Vec<Extent>,
    /// The offsets of the last extent that the step has dealt with, or `None` if that is the whole range.
    pub passed: Option<Range<Offset>>,
}

/// One step reads at most this many leaves.
pub(super) const MAX_LEAVES: usize = 32;

impl StepRequest {
    /// Walks the partition in the step's direction, from the range or from before it.
    pub(super) fn walk<'a>(&self, reader: &'a Reader, partition: &'a Partition) -> ExtentWalker<'a> {
        match self.direction {
            Direction::Forward => reader.walk(partition, self.offsets.start),
            Direction::Backward => reader.walk_back(partition),
        }
    }

    /// Whether that walk has left the range behind when it comes to the extent.
    pub(super) fn ends_before(&self, extent: &Extent) -> bool {
        match self.direction {
            Direction::Forward => extent.offsets.start >= self.offsets.end,
            Direction::Backward => extent.offsets.end <= self.offsets.start,
        }
    }

    /// Whether the extent may hold a record of the range.
    pub(super) fn may_be_in(&self, extent: &Extent) -> bool {
        !self.offsets_in(extent).is_empty() && self.times.may_be_in(extent)
    }

    /// The offsets of the range that lie in the extent.
    pub(super) fn offsets_in(&self, extent: &Extent) -> Range<Offset> {
        extent.offsets.start.max(self.offsets.start)..extent.offsets.end.min(self.offsets.end)
    }

    /// Where the next step begins, given [`ChosenLeaves::passed`].
    pub(super) fn far_edge(&self, passed: Option<Range<Offset>>) -> Offset {
        let Range { start, end } = self.offsets;
        match self.direction {
            Direction::Forward => passed.map_or(end, |passed| passed.end.clamp(start, end)),
            Direction::Backward => passed.map_or(start, |passed| passed.start.clamp(start, end)),
        }
    }
}

impl Reader {
    /// Gives `sink` the next committed records of the range, within the step's limits. With `key`, it leaves out blocks
    /// that cannot hold that key.
    pub async fn read_step<S: RecordSink>(
        &self,
        partition: &Partition,
        step: StepRequest,
        key: Option<&KeyLookup>,
        mut sink: S,
    ) -> Result<StepOutcome<S>, ReadError> {
        let ChosenLeaves { leaves, passed } = match key {
            Some(key) => self.choose_leaves_by_key(partition, &step, key).await?,
            None => self.choose_leaves(partition, &step, &mut sink).await?,
        };
        let (Range { start, end }, far_edge) = (step.offsets.clone(), step.far_edge(passed));
        let is_forward = step.direction == Direction::Forward;
        let unread_beyond = |edge: Offset| if is_forward { edge..end } else { start..edge };
        if leaves.is_empty() {
            return Ok(StepOutcome { sink, memory: None, unread: unread_beyond(far_edge), read_bytes: 0 });
        }
        let read_bytes = leaves.iter().map(|leaf| leaf.bytes.len()).sum::<usize>();
        let (loaded, _blocks) = self.load_step(&leaves, step.max_bytes).await;
        let mut chunks = Vec::with_capacity(leaves.len());
        for (leaf, bytes) in leaves.iter().zip(loaded) {
            chunks.push(self.leaf_chunk(partition, &step, leaf, bytes).await?);
        }
        let scan = Scan::new(chunks, sink, step.times, step.direction, step.max_bytes);
        let (Scan { chunks, sink, .. }, memory, outcome) = self.run_scan(scan).await;
        outcome.map_err(|(_, error)| error)?;
        let unfinished = chunks.iter().map(|chunk| &chunk.offsets).find(|offsets| !offsets.is_empty());
        let edge = unfinished.map_or(far_edge, |offsets| if is_forward { offsets.start } else { offsets.end });
        Ok(StepOutcome { sink, memory, unread: unread_beyond(edge), read_bytes })
    }

    /// Returns the bytes of each leaf, and the grant that covers them.
    pub(super) async fn load_step(
        &self,
        leaves: &[Extent],
        max_bytes: usize,
    ) -> (Vec<Result<Bytes, ReadError>>, Grant) {
        let read_bytes = leaves.iter().map(|leaf| leaf.bytes.len()).sum::<usize>();
        let block_bytes = leaves.iter().map(|leaf| leaf.block.plain_bytes()).sum::<usize>();
        let spare_bytes = max_bytes.max(2 * BLOCK_BYTES);
        let grant = self.answer_budget.take(read_bytes + block_bytes.min(spare_bytes)).await;
        (self.load_leaves(leaves, spare_bytes).await, grant)
    }

    /// The committed batches of one of the step's leaves, in the step's order.
    pub(super) async fn leaf_chunk(
        &self,
        partition: &Partition,
        step: &StepRequest,
        leaf: &Extent,
        bytes: Result<Bytes, ReadError>,
    ) -> Result<ScanChunk, ReadError> {
        let mut batches = self.committed_batches_in(partition, leaf, bytes).await?;
        if step.direction == Direction::Backward {
            batches.reverse();
        }
        let (offsets, block) = (step.offsets_in(leaf), Some(leaf.block.clone()));
        Ok(ScanChunk { partition: step.partition, offsets, batches: VecDeque::from(batches), block })
    }

    /// Chooses the leaves that this step reads.
    async fn choose_leaves(
        &self,
        partition: &Partition,
        step: &StepRequest,
        sink: &mut impl RecordSink,
    ) -> Result<ChosenLeaves, ReadError> {
        let mut walk = step.walk(self, partition);
        let (mut leaves, mut size_bytes, mut records) = (Vec::new(), 0, 0);
        while leaves.is_empty()
            || (size_bytes < step.max_bytes && records < step.max_records && leaves.len() < MAX_LEAVES)
        {
            let Some(extent) = walk.next().filter(|extent| !step.ends_before(extent)) else {
                return Ok(ChosenLeaves { leaves, passed: None });
            };
            if !step.may_be_in(&extent) || !sink.wants(step.offsets_in(&extent)) {
                continue;
            }
            if extent.height > 0 {
                walk.enter(&extent).await?;
                continue;
            }
            (size_bytes, records) = (size_bytes + extent.bytes.len(), records + extent.totals.records);
            leaves.push(extent);
        }
        Ok(ChosenLeaves { passed: leaves.last().map(|last| last.offsets.clone()), leaves })
    }
}
