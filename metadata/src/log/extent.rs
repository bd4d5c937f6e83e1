//! Extents, which make up a partition's index, and the blocks and objects that they point into.

use std::ops::Range;
use std::sync::Arc;

use crate::{Aborts, Epoch, KeyIndexLocation, Marker, Offset, SegmentId, Slot, StorageClass};

/// A range of one partition's offsets. It points at their batches, or at a list of smaller extents.
#[derive(Debug, Clone, PartialEq)]
pub struct Extent {
    /// The range ends just after the extent's last record.
    pub offsets: Range<Offset>,
    /// It is 0 if the extent points at batches, 1 if it points at a list in the footer of the segment that holds those
    /// batches, and more if it points at a list in a page.
    pub height: u8,
    pub block: Arc<Block>,
    /// Where its batches or its list lie in the block, after decompression.
    pub bytes: Range<u32>,
    /// No record in the extent is older than this, though none need be this old.
    pub min_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    /// When its last batch was committed. Records with no timestamp age from here.
    pub written_ms: i64,
    /// When key compaction left the first of its tombstones as the only trace of its key.
    pub tombstones_since_ms: Option<i64>,
    /// The aborted transactions whose markers lie in the extent.
    pub aborts: Option<Arc<Aborts>>,
    pub totals: Totals,
}

/// Counts and sizes that add up from one extent to the next.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Totals {
    /// The number of records, including markers.
    pub records: u64,
    /// The number of markers, plus the records that those markers abort, wherever those records lie.
    pub hidden: u64,
    /// The size of the batches as they were produced. Repacking does not change it.
    pub batch_bytes: u64,
    /// The part of `batch_bytes` that lies in repacked segments.
    pub repacked_bytes: u64,
    /// The batches' share of the stored size of their blocks.
    pub stored_bytes: u64,
}

/// The part of an object that is read, checked and cached as a unit.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pub segment: SegmentId,
    /// Where it begins in the segment or page.
    pub position: u64,
    pub size_bytes: u32,
    /// Its size after decompression, if it is compressed.
    pub plain_bytes: Option<u32>,
    /// Whether it holds uncompressed batches, each behind its producer's codec and size, and is stored as streams.
    pub is_repacked: bool,
    /// The checksum of the bytes as they are stored.
    pub crc32c: u32,
    pub location: BlockLocation,
}

/// The object that holds a block.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockLocation {
    /// A fresh segment that is an object of its own, uploaded in this epoch.
    Object {
        epoch: Epoch,
    },
    /// A commit in which an inline segment begins at this byte.
    Commit {
        slot: Slot,
        position: u64,
    },
    Sealed(Arc<Sealed>),
    Page {
        epoch: Epoch,
    },
    /// A marker that has not been sealed yet, and so lies in no object.
    Marker(Marker),
}

/// A sealed segment as it was written. Each extent in it carries this, so the state needs no table of segments.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sealed {
    pub epoch: Epoch,
    pub size_bytes: u64,
    /// The size of its batches when it was written. Whatever its live extents fall short of this is dead.
    pub batch_bytes: u64,
    /// When the segment's oldest records were committed.
    pub born_ms: i64,
    /// When the segment was written.
    pub made_ms: i64,
    /// How often its records have been merged into a segment that was large enough for the merge to count.
    pub merges: u32,
    /// The segment was made for one topic, and is merged only with other segments of that topic.
    pub is_exclusive: bool,
    pub class: StorageClass,
    /// Each of its blocks has been repacked, or has nothing to gain from that.
    pub is_repacked: bool,
    /// Without an index, a look-up by key reads the whole segment.
    pub key_index: Option<KeyIndexLocation>,
}

impl Extent {
    /// Builds the extent that stands for `children`, whose list lies at `bytes` in `block`.
    pub fn parent_of(children: &[Self], height: u8, block: Arc<Block>, bytes: Range<u32>) -> Self {
        let first = &children[0];
        let mut parent = Self { offsets: first.offsets.clone(), height, block, bytes, aborts: None, ..*first };
        parent.take_aborts_of(first);
        children[1..].iter().for_each(|child| parent.absorb(child));
        parent
    }

    /// Grows the extent to stand for the one that follows it too. The caller must update `bytes`.
    pub fn absorb(&mut self, next: &Self) {
        self.offsets.end = next.offsets.end;
        self.min_timestamp_ms = self.min_timestamp_ms.min(next.min_timestamp_ms);
        self.max_timestamp_ms = self.max_timestamp_ms.max(next.max_timestamp_ms);
        self.written_ms = self.written_ms.max(next.written_ms);
        self.tombstones_since_ms = self.tombstones_since_ms.into_iter().chain(next.tombstones_since_ms).min();
        self.totals += next.totals;
        self.take_aborts_of(next);
    }

    /// Whether the extent has not been sealed yet.
    pub fn is_fresh(&self) -> bool {
        matches!(
            self.block.location,
            BlockLocation::Object { .. } | BlockLocation::Commit { .. } | BlockLocation::Marker(_)
        )
    }

    /// Whether the extent points at a list in a page.
    pub fn is_page(&self) -> bool {
        self.height > 1
    }

    pub fn sealed(&self) -> Option<&Sealed> {
        if let BlockLocation::Sealed(sealed) = &self.block.location { Some(sealed) } else { None }
    }

    /// The latest time from which any of its batches ages.
    pub fn latest_ms(&self) -> i64 {
        if self.min_timestamp_ms < 0 { self.max_timestamp_ms.max(self.written_ms) } else { self.max_timestamp_ms }
    }

    /// How much of `whole`, which is one of its totals, lies at `offset` or later if it is spread evenly.
    pub fn share_from(&self, offset: Offset, whole: u64) -> u64 {
        let count = (self.offsets.end - self.offsets.start) as u128;
        let wanted = (self.offsets.end - offset.clamp(self.offsets.start, self.offsets.end)) as u128;
        (u128::from(whole) * wanted).div_ceil(count) as u64
    }
}

impl Block {
    pub fn marker(&self) -> Option<Marker> {
        if let BlockLocation::Marker(marker) = self.location { Some(marker) } else { None }
    }

    /// How much of `batch_bytes` in this block counts as repacked, which is all or nothing.
    pub fn repacked_share(&self, batch_bytes: u64) -> u64 {
        if matches!(&self.location, BlockLocation::Sealed(sealed) if sealed.is_repacked) { batch_bytes } else { 0 }
    }

    /// The block's size in memory, after any decompression.
    pub fn plain_bytes(&self) -> usize {
        self.plain_bytes.unwrap_or(self.size_bytes) as usize
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.hidden += other.hidden;
        self.batch_bytes += other.batch_bytes;
        self.repacked_bytes += other.repacked_bytes;
        self.stored_bytes += other.stored_bytes;
    }
}

impl std::ops::SubAssign for Totals {
    fn sub_assign(&mut self, other: Self) {
        self.records -= other.records;
        self.hidden -= other.hidden;
        self.batch_bytes -= other.batch_bytes;
        self.repacked_bytes -= other.repacked_bytes;
        self.stored_bytes -= other.stored_bytes;
    }
}

impl<'a> std::iter::Sum<&'a Extent> for Totals {
    fn sum<I: Iterator<Item = &'a Extent>>(extents: I) -> Self {
        let mut sum = Self::default();
        extents.for_each(|extent| sum += extent.totals);
        sum
    }
}
