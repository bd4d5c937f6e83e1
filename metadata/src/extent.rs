use std::ops::Range;
use std::sync::Arc;

use super::{Aborts, Marker, StorageClass};
use crate::{SegmentId, Slot};

/// A stretch of one partition: where its batches are, or where the list of its smaller extents is.
#[derive(Debug, Clone, PartialEq)]
pub struct Extent {
    /// It ends after its last record.
    pub offsets: Range<i64>,
    /// 0 for batches; 1 for a list in the footer of the segment that holds them; more for a list in a page.
    pub height: u8,
    pub block: Arc<Block>,
    /// Within the block, after decompression.
    pub bytes: Range<u32>,
    /// No record is older, though none need be this old.
    pub min_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    /// When its last batch was committed. Records with no timestamp age from here.
    pub written_ms: i64,
    /// When key compaction left the first of its tombstones as the only trace of its key.
    pub tombstones_since_ms: Option<i64>,
    pub aborts: Option<Arc<Aborts>>,
    pub totals: Totals,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Totals {
    /// Markers too.
    pub records: u64,
    /// Its markers, and the records that they abort, wherever those lie.
    pub hidden: u64,
    /// As consumers get them.
    pub batch_bytes: u64,
    /// Their share of their blocks.
    pub stored_bytes: u64,
}

/// The part of an object that is read, checked and cached as one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pub segment: SegmentId,
    /// Where it begins in the segment or page.
    pub position: u64,
    pub size_bytes: u32,
    /// Its size after decompression, if it is compressed.
    pub plain_bytes: Option<u32>,
    /// Of the bytes as they are stored.
    pub crc32c: u32,
    pub home: BlockLocation,
}

/// The object that holds a block.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockLocation {
    /// A fresh segment of its own, uploaded in this epoch.
    Object {
        epoch: u64,
    },
    /// A commit, in which a fresh segment begins at this byte.
    Commit {
        slot: Slot,
        position: u64,
    },
    Sealed(Arc<Sealed>),
    Page {
        epoch: u64,
    },
    /// None, until it is sealed.
    Marker(Marker),
}

/// A sealed segment as it was written. Each extent in it carries this, so the state needs no table of segments.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sealed {
    pub epoch: u64,
    pub size_bytes: u64,
    /// Whatever of this its extents no longer add up to is dead.
    pub batch_bytes: u64,
    /// When its oldest records were committed.
    pub born_ms: i64,
    pub made_ms: i64,
    /// How often its records have been merged at a size where that counts.
    pub merges: u32,
    /// It was made for one topic, and is merged only with that topic's own.
    pub is_exclusive: bool,
    pub class: StorageClass,
}

impl Extent {
    /// The extent that stands for `children`, whose list is `bytes` of `block`.
    pub fn over(children: &[Self], height: u8, block: Arc<Block>, bytes: Range<u32>) -> Self {
        let first = &children[0];
        let mut parent = Self { offsets: first.offsets.clone(), height, block, bytes, aborts: None, ..*first };
        parent.take_aborts_of(first);
        children[1..].iter().for_each(|child| parent.absorb(child));
        parent
    }

    /// Comes to stand for the extent that follows it too. Its bytes are left for the caller.
    pub fn absorb(&mut self, next: &Self) {
        self.offsets.end = next.offsets.end;
        self.min_timestamp_ms = self.min_timestamp_ms.min(next.min_timestamp_ms);
        self.max_timestamp_ms = self.max_timestamp_ms.max(next.max_timestamp_ms);
        self.written_ms = self.written_ms.max(next.written_ms);
        self.tombstones_since_ms = self.tombstones_since_ms.into_iter().chain(next.tombstones_since_ms).min();
        self.totals += next.totals;
        self.take_aborts_of(next);
    }

    pub fn is_fresh(&self) -> bool {
        matches!(
            self.block.home,
            BlockLocation::Object { .. } | BlockLocation::Commit { .. } | BlockLocation::Marker(_)
        )
    }

    pub fn is_page(&self) -> bool {
        self.height > 1
    }

    pub fn sealed(&self) -> Option<&Sealed> {
        if let BlockLocation::Sealed(sealed) = &self.block.home { Some(sealed) } else { None }
    }

    /// No batch in it ages from a later time.
    pub fn latest_ms(&self) -> i64 {
        if self.min_timestamp_ms < 0 { self.max_timestamp_ms.max(self.written_ms) } else { self.max_timestamp_ms }
    }

    /// The part of `whole`, one of its totals, that falls to `offset` and later if it is spread evenly.
    pub fn share_from(&self, offset: i64, whole: u64) -> u64 {
        let count = (self.offsets.end - self.offsets.start) as u128;
        let wanted = (self.offsets.end - offset.clamp(self.offsets.start, self.offsets.end)) as u128;
        (u128::from(whole) * wanted).div_ceil(count) as u64
    }
}

impl Block {
    pub fn marker(&self) -> Option<Marker> {
        if let BlockLocation::Marker(marker) = self.home { Some(marker) } else { None }
    }

    /// What it takes in memory.
    pub fn plain_bytes(&self) -> usize {
        self.plain_bytes.unwrap_or(self.size_bytes) as usize
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.hidden += other.hidden;
        self.batch_bytes += other.batch_bytes;
        self.stored_bytes += other.stored_bytes;
    }
}

impl std::ops::SubAssign for Totals {
    fn sub_assign(&mut self, other: Self) {
        self.records -= other.records;
        self.hidden -= other.hidden;
        self.batch_bytes -= other.batch_bytes;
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
