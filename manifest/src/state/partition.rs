use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;

use super::producer::Producer;
use crate::{SegmentId, Slot};

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Partition {
    pub(super) start_offset: i64,
    pub(super) end_offset: i64,
    pub(super) stored_bytes: u64,
    /// By end offset. They adjoin, and the first may begin before `start_offset`.
    pub(super) extents: OrdMap<i64, Extent>,
    pub(super) producers: OrdMap<i64, Arc<Producer>>,
}

/// Adjoining batches of one partition in one block.
#[derive(Debug, Clone, PartialEq)]
pub struct Extent {
    pub offsets: Range<i64>,
    pub min_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    pub block: Arc<Block>,
    /// Within the block.
    pub bytes: Range<u32>,
}

/// The part of a segment that is read, checked and cached as one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pub segment: SegmentId,
    /// Where it begins in the segment.
    pub position: u64,
    pub size_bytes: u32,
    pub crc32c: u32,
    pub home: Home,
}

/// The object that holds a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Home {
    /// One of its own, uploaded in this epoch.
    Object { epoch: u64 },
    /// A commit, from this byte of it on.
    Commit { slot: Slot, position: u64 },
}

impl Partition {
    pub fn start_offset(&self) -> i64 {
        self.start_offset
    }

    /// The offset that the next record will get.
    pub fn end_offset(&self) -> i64 {
        self.end_offset
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    /// The extent that holds `offset`, and all after it.
    pub fn extents_from(&self, offset: i64) -> impl DoubleEndedIterator<Item = &Extent> {
        self.extents.range(offset.saturating_add(1)..).map(|(_, extent)| extent)
    }

    pub(super) fn push(&mut self, extent: Extent) {
        self.end_offset = extent.offsets.end;
        self.stored_bytes += extent.bytes.len() as u64;
        self.extents.insert(extent.offsets.end, extent);
    }

    /// Returns how many extents that dropped.
    pub(super) fn trim(&mut self, start_offset: i64) -> u64 {
        self.start_offset = start_offset;
        let dead: Vec<i64> = self.extents.range(..=start_offset).map(|(end, _)| *end).collect();
        for end in &dead {
            self.stored_bytes -= self.extents.remove(end).map_or(0, |extent| extent.bytes.len() as u64);
        }
        dead.len() as u64
    }
}
