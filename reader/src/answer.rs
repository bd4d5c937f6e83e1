//! Fills one partition's part of a fetch's answer from the blocks that were loaded for it.

use siltlog_metadata::{Offset, Partition};
use siltlog_segment::{BatchError, PlacedBatch, Recompressor, Rope};

use crate::block_form::BlockForm;
use crate::erased::without_erased;
use crate::plan::PartitionPlan;
use crate::walk::parse_batches;
use crate::{AbortedTransactions, BlockKey, LoadedBlocks, ReadError, batches};

/// The answer for one partition.
#[derive(Debug)]
pub struct FetchedPartition {
    pub start_offset: Offset,
    pub stable_offset: Offset,
    pub end_offset: Offset,
    /// Under [`Isolation::Committed`], the aborted transactions that overlap the batches.
    pub aborted: AbortedTransactions,
    /// Whole batches with their offsets stamped. The first may begin before the requested offset.
    pub batches: Rope,
    /// Where to fetch from next.
    pub next_offset: Offset,
    /// Whether `next_offset` lies beyond the batches, because the partition's last records have been removed, or
    /// because all that was read is erased.
    pub ends_in_gap: bool,
}

/// The blocks that have been loaded for a fetch, in each form.
pub(crate) struct AnswerBlocks {
    pub plain: LoadedBlocks,
    pub recompressed: LoadedBlocks,
}

/// What one partition's answer may hold.
#[derive(Clone, Copy)]
pub(crate) struct AnswerLimits {
    pub max_bytes: usize,
    /// No earlier partition has a batch in the answer, so this one's first batch is sent whatever its size.
    pub is_first: bool,
    /// Whether repacked batches are compressed again.
    pub compresses: bool,
}

impl FetchedPartition {
    pub(crate) fn empty(partition: &Partition, next_offset: Offset) -> Self {
        Self {
            start_offset: partition.start_offset(),
            stable_offset: partition.stable_offset(),
            end_offset: partition.end_offset(),
            aborted: AbortedTransactions::default(),
            batches: Rope::default(),
            next_offset,
            ends_in_gap: false,
        }
    }

    /// Appends the planned batches, as far as `limits` allow.
    pub(crate) fn fill(
        &mut self,
        plan: PartitionPlan,
        blocks: &AnswerBlocks,
        limits: AnswerLimits,
    ) -> Result<(), ReadError> {
        let mut recompressor = limits.compresses.then(Recompressor::default);
        for (leaf, form) in &plan.leaves {
            let key = BlockKey::from(&*leaf.block);
            let stored = match form {
                BlockForm::Plain => batches(leaf, blocks.plain[&key].as_ref().map_err(Clone::clone)?)?,
                BlockForm::Recompressed => parse_batches(leaf, blocks.recompressed[&key].clone()?, false)?,
            };
            let from_offset = self.next_offset;
            // A batch with no record at or after the offset is left out, because a consumer that got only earlier
            // records would ask again forever.
            let is_wanted = |placed: &PlacedBatch| placed.records_end_offset() > from_offset;
            let wanted =
                stored.into_iter().filter(is_wanted).take_while(|placed| placed.base_offset < plan.until_offset);
            // Batches are filtered one by one, because the answer may have room for few of them.
            let mut failure = None;
            let visible = wanted.map_while(|placed| match &plan.erasure_filter {
                Some(filter) => without_erased(filter, placed).map_err(|error| failure = Some(error)).ok(),
                None => Some(Some(placed)),
            });
            let is_whole = self.append(visible.flatten().filter(is_wanted), recompressor.as_mut(), limits);
            if !failure.map_or(is_whole, Err).map_err(|error| ReadError::damaged(&leaf.block, error))? {
                return Ok(());
            }
            // If all that has been read so far is erased, the position moves over it, or the consumer would ask again
            // forever.
            if self.batches.is_empty() && plan.erasure_filter.is_some() {
                (self.next_offset, self.ends_in_gap) = (leaf.offsets.end.min(plan.until_offset), true);
            }
        }
        // If the partition's last records have been removed, the position moves over the gap. Otherwise the consumer
        // could never reach the end, and would ask again forever.
        if plan.is_complete? && self.next_offset < plan.until_offset {
            (self.next_offset, self.ends_in_gap) = (plan.until_offset, true);
        }
        Ok(())
    }

    /// Appends batches of one leaf, and returns whether there was room for them all.
    fn append(
        &mut self,
        wanted: impl Iterator<Item = PlacedBatch>,
        mut recompressor: Option<&mut Recompressor>,
        limits: AnswerLimits,
    ) -> Result<bool, BatchError> {
        let mut wanted = wanted.peekable();
        while let Some(next) = wanted.peek() {
            let room_bytes = limits.max_bytes.saturating_sub(self.batches.len());
            let placed = match recompressor.as_mut().filter(|_| next.batch.is_decompressed()) {
                // A batch that is unlikely to fit is not worth compressing.
                Some(_) if !self.has_room_for(next.batch.produced_bytes(), limits) => return Ok(false),
                Some(recompressor) => recompressor.next(&mut wanted, room_bytes)?,
                None => wanted.next().expect("it was seen just now"),
            };
            if !self.has_room_for(placed.batch.bytes().len(), limits) {
                return Ok(false);
            }
            placed.batch.stamp_into(placed.base_offset, &mut self.batches);
            (self.next_offset, self.ends_in_gap) = (placed.end_offset(), false);
        }
        Ok(true)
    }

    fn has_room_for(&self, size_bytes: usize, limits: AnswerLimits) -> bool {
        self.batches.len() + size_bytes <= limits.max_bytes || (limits.is_first && self.batches.is_empty())
    }
}
