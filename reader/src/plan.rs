//! Chooses the extents that one fetch will read, before any records are read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::erasures::ErasureFilter;
use siltlog_metadata::{Block, Extent, Offset, Partition};

use crate::block_form::BlockForm;
use crate::block_key::BlockKey;
use crate::cache::CachePriority;
use crate::erased::filter_over;
use crate::{ReadError, Reader};

/// The blocks that one fetch will read, and how much more it may add.
pub(crate) struct FetchPlan {
    pub blocks: BTreeMap<(BlockKey, BlockForm), (Arc<Block>, CachePriority)>,
    /// The size of `blocks` in memory.
    pub block_bytes: usize,
    /// How much more the blocks may [`cost`]. A small extent can lie in a large block, so this limit is separate from
    /// the answer's size.
    cost_left: usize,
    answer_bytes_left: usize,
    /// Whether repacked batches are compressed again, and so have about their produced size in the answer.
    compresses: bool,
}

/// The leaf extents that a fetch will read from one partition.
pub(crate) struct PartitionPlan {
    /// Each leaf comes with the form in which its block is loaded.
    pub leaves: Vec<(Extent, BlockForm)>,
    /// Whether the leaves reach to `until_offset`. It is an error if the extent list after them could not be read.
    pub is_complete: Result<bool, ReadError>,
    /// The consumer's isolation level hides everything from this offset on.
    pub until_offset: Offset,
    /// It is set if the leaves may hold erased records.
    pub erasure_filter: Option<Arc<ErasureFilter>>,
}

impl PartitionPlan {
    /// The offsets that the leaves cover, starting at `offset`.
    pub fn offsets(&self, offset: Offset) -> Range<Offset> {
        offset..self.leaves.last().map_or(offset, |(last, _)| last.offsets.end.min(self.until_offset))
    }
}

/// A tiny block still takes a request, so it counts as this much against the limits on one answer and on read-ahead.
pub(crate) const MIN_BLOCK_COST: usize = 64 << 10;

/// A marker that is not sealed takes no request, so it counts as much less.
const MARKER_COST: usize = 512;

/// What reading the block of `leaf` counts as, in bytes, against the limits on one answer and on read-ahead.
pub(crate) fn cost(leaf: &Extent, form: BlockForm) -> usize {
    form.size_bytes(leaf).max(if leaf.block.marker().is_some() { MARKER_COST } else { MIN_BLOCK_COST })
}

/// About how many of the extent's bytes hold `offset` and later.
pub(crate) fn bytes_from(extent: &Extent, offset: Offset) -> usize {
    extent.share_from(offset, extent.totals.batch_bytes) as usize
}

impl FetchPlan {
    pub fn new(max_answer_bytes: usize, max_cost: usize, compresses: bool) -> Self {
        Self {
            blocks: BTreeMap::new(),
            block_bytes: 0,
            cost_left: max_cost,
            answer_bytes_left: max_answer_bytes,
            compresses,
        }
    }

    /// Plans consecutive leaves within `offsets`, up to about `max_bytes`. The first leaf of the whole plan is taken
    /// whatever the limits.
    pub async fn add(
        &mut self,
        reader: &Reader,
        partition: &Partition,
        offsets: Range<Offset>,
        max_bytes: usize,
    ) -> PartitionPlan {
        let (offset, suits_recompressed) = (offsets.start, BlockForm::suits_recompressed(self.compresses, max_bytes));
        let limit_bytes = max_bytes.min(self.answer_bytes_left);
        let (mut walk, mut leaves, mut size_bytes) = (reader.walk(partition, offset), Vec::new(), 0);
        let is_complete = loop {
            let is_wanted = |extent: &Extent| extent.offsets.start.max(offset) < offsets.end;
            let Some(extent) = walk.next().filter(is_wanted) else { break Ok(true) };
            let form = BlockForm::for_fetch(&extent, partition, suits_recompressed);
            let key = (BlockKey::from(&*extent.block), form);
            let cost = match extent.height {
                0 if self.blocks.contains_key(&key) => 0,
                0 => cost(&extent, form),
                // The list's leaves may lie in blocks that the plan already has. But if no room is left, finding out is
                // not worth reading the list.
                _ if reader.lists.get(&extent).is_some() => 0,
                _ => MIN_BLOCK_COST,
            };
            if !self.blocks.is_empty() && (size_bytes >= limit_bytes || cost > self.cost_left) {
                break Ok(false);
            }
            self.cost_left = self.cost_left.saturating_sub(cost);
            if extent.height > 0 {
                match walk.enter(&extent).await {
                    Ok(()) => continue,
                    Err(error) => break Err(error),
                }
            }
            if cost > 0 {
                self.block_bytes += form.size_bytes(&extent);
                self.blocks.insert(key, (extent.block.clone(), CachePriority::History));
            }
            let whole_bytes = if self.compresses { extent.totals.batch_bytes } else { extent.bytes.len() as u64 };
            size_bytes += extent.share_from(offset, whole_bytes) as usize;
            leaves.push((extent, form));
        };
        if is_complete == Ok(true) {
            for (leaf, form) in &leaves {
                self.blocks
                    .entry((BlockKey::from(&*leaf.block), *form))
                    .and_modify(|(_, priority)| *priority = CachePriority::Tail);
            }
        }
        self.answer_bytes_left -= size_bytes.min(limit_bytes);
        let erasure_filter = leaves.iter().find_map(|(leaf, _)| filter_over(partition, leaf.offsets.clone())).cloned();
        PartitionPlan { leaves, is_complete, until_offset: offsets.end, erasure_filter }
    }
}
