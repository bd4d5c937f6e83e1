//! The key of a block in the memory cache and the disk cache.

use siltlog_metadata::{Block, SegmentId};

/// Identifies a block in the caches. It never includes a commit's slot, because a slot's name can be reused for other
/// bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockKey {
    pub(crate) segment: SegmentId,
    pub(crate) position: u64,
    pub(crate) crc32c: u32,
}

impl From<&Block> for BlockKey {
    fn from(block: &Block) -> Self {
        Self { segment: block.segment, position: block.position, crc32c: block.crc32c }
    }
}
