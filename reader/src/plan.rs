//! Chooses the extents for one answer, before any records are read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::{Block, Extent, Partition};

use crate::cache::{BlockKey, Heat};
use crate::{ReadError, Reader};

pub(crate) struct Plan {
    pub blocks: BTreeMap<BlockKey, (Arc<Block>, Heat)>,
    pub block_bytes: usize,
    /// What the blocks may still cost. A small extent can lie in a large block, so this is a limit of its own.
    cost_left: usize,
    answer_bytes_left: usize,
}

/// One partition's part of a plan.
pub(crate) struct Run {
    pub leaves: Vec<Extent>,
    /// Whether nothing follows them, or why that could not be told.
    pub is_all: Result<bool, ReadError>,
    /// Its consumer may see nothing from here on.
    pub until_offset: i64,
}

impl Run {
    /// Of its leaves, from `offset`.
    pub fn offsets(&self, offset: i64) -> Range<i64> {
        offset..self.leaves.last().map_or(offset, |last| last.offsets.end.min(self.until_offset))
    }
}

/// A tiny block still takes a request, so it counts as this much against the limits on one answer and on read-ahead.
pub(crate) const MIN_BLOCK_COST: usize = 64 << 10;

/// A marker that is not sealed takes none.
const MARKER_COST: usize = 512;

pub(crate) fn cost(block: &Block) -> usize {
    block.plain_bytes().max(if block.marker().is_some() { MARKER_COST } else { MIN_BLOCK_COST })
}

/// About how many of the extent's bytes hold `offset` and later.
pub(crate) fn bytes_from(extent: &Extent, offset: i64) -> usize {
    extent.share_from(offset, extent.totals.batch_bytes) as usize
}

impl Plan {
    pub fn new(max_answer_bytes: usize, max_cost: usize) -> Self {
        Self { blocks: BTreeMap::new(), block_bytes: 0, cost_left: max_cost, answer_bytes_left: max_answer_bytes }
    }

    /// Takes a run of leaves within `offsets`. The plan's first leaf is taken whatever the limits.
    pub async fn add(&mut self, reader: &Reader, partition: &Partition, offsets: Range<i64>, max_bytes: usize) -> Run {
        let offset = offsets.start;
        let limit_bytes = max_bytes.min(self.answer_bytes_left);
        let (mut walk, mut leaves, mut size_bytes) = (reader.walk(partition, offset), Vec::new(), 0);
        let is_all = loop {
            let is_wanted = |extent: &Extent| extent.offsets.start.max(offset) < offsets.end;
            let Some(extent) = walk.next().filter(is_wanted) else { break Ok(true) };
            let key = BlockKey::from(&*extent.block);
            let cost = match extent.height {
                0 if self.blocks.contains_key(&key) => 0,
                0 => cost(&extent.block),
                // Its leaves may lie in blocks that the plan has; but with no room left, that is not worth a read.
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
                self.block_bytes += extent.block.plain_bytes();
                self.blocks.insert(key, (extent.block.clone(), Heat::History));
            }
            size_bytes += bytes_from(&extent, offset);
            leaves.push(extent);
        };
        if is_all == Ok(true) {
            for leaf in &leaves {
                self.blocks.entry(BlockKey::from(&*leaf.block)).and_modify(|(_, heat)| *heat = Heat::Tail);
            }
        }
        self.answer_bytes_left -= size_bytes.min(limit_bytes);
        Run { leaves, is_all, until_offset: offsets.end }
    }
}
