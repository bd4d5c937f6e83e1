//! Chooses the extents for one answer, before any is read. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_manifest::state::{Block, Extent, Partition};

use crate::cache::{BlockKey, Heat};

pub(crate) struct Plan {
    pub blocks: BTreeMap<BlockKey, (Arc<Block>, Heat)>,
    pub block_bytes: usize,
    /// What the blocks may still cost. A small extent can lie in a large block, so this is a limit of its own.
    cost_left: usize,
    answer_bytes_left: usize,
}

/// A tiny block still takes a request, so it counts as this much against the limits on one answer and on read-ahead.
const MIN_BLOCK_COST: usize = 64 << 10;

pub(crate) fn cost(block: &Block) -> usize {
    (block.size_bytes as usize).max(MIN_BLOCK_COST)
}

/// About how many of the extent's bytes hold `offset` and later.
pub(crate) fn bytes_from(extent: &Extent, offset: i64) -> usize {
    let count = (extent.offsets.end - extent.offsets.start) as u64;
    let wanted = (extent.offsets.end - offset.max(extent.offsets.start)) as u64;
    (extent.bytes.len() as u64 * wanted).div_ceil(count) as usize
}

impl Plan {
    pub fn new(max_answer_bytes: usize, max_cost: usize) -> Self {
        Self { blocks: BTreeMap::new(), block_bytes: 0, cost_left: max_cost, answer_bytes_left: max_answer_bytes }
    }

    /// Takes a run of extents from `offset`. The plan's first extent is taken whatever the limits.
    pub fn add<'a>(&mut self, partition: &'a Partition, offset: i64, max_bytes: usize) -> Vec<&'a Extent> {
        let limit_bytes = max_bytes.min(self.answer_bytes_left);
        let mut extents = Vec::new();
        let mut size_bytes = 0;
        for extent in partition.extents_from(offset) {
            let key = BlockKey::from(&*extent.block);
            let cost = if self.blocks.contains_key(&key) { 0 } else { cost(&extent.block) };
            if !self.blocks.is_empty() && (size_bytes >= limit_bytes || cost > self.cost_left) {
                break;
            }
            if cost > 0 {
                self.cost_left = self.cost_left.saturating_sub(cost);
                self.block_bytes += extent.block.size_bytes as usize;
                self.blocks.insert(key, (extent.block.clone(), Heat::History));
            }
            size_bytes += bytes_from(extent, offset);
            extents.push(extent);
        }
        if extents.last().is_some_and(|last| last.offsets.end == partition.end_offset()) {
            for extent in &extents {
                self.blocks.entry(BlockKey::from(&*extent.block)).and_modify(|(_, heat)| *heat = Heat::Tail);
            }
        }
        self.answer_bytes_left -= size_bytes.min(limit_bytes);
        extents
    }
}
