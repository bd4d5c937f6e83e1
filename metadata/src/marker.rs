//! What the end of a transaction leaves in a partition's index: a marker, and for an abort the offsets that it hides.
//!
//! An abort is kept with the extent that holds its marker, so it is sealed, paged, trimmed and compacted with that.

use std::ops::Range;
use std::sync::Arc;

use prost::Message;
use serde::Serialize;

use super::{Block, BlockLocation, Extent, Totals};

/// The size of a marker's batch.
pub const MARKER_BYTES: u32 = 78;

/// All that a reader needs to make the batch. Tags are part of the format.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Message)]
pub struct Marker {
    #[prost(sfixed64, tag = "1")]
    pub producer_id: i64,
    #[prost(int32, tag = "2")]
    pub producer_epoch: i32,
    #[prost(bool, tag = "3")]
    pub commits: bool,
    #[prost(int64, tag = "4")]
    pub time_ms: i64,
}

/// An aborted transaction's part of one partition.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Message)]
pub struct Abort {
    #[prost(sfixed64, tag = "1")]
    pub producer_id: i64,
    #[prost(int64, tag = "2")]
    pub first_offset: i64,
    #[prost(int64, tag = "3")]
    pub marker_offset: i64,
    #[prost(uint64, tag = "4")]
    pub records: u64,
}

/// Those whose markers lie in one extent.
#[derive(Clone, PartialEq, Eq, Serialize, Message)]
pub struct Aborts {
    /// The least of their first offsets.
    #[prost(int64, tag = "1")]
    pub from_offset: i64,
    /// In the order of their markers. Only an extent of height 0 has them.
    #[prost(message, repeated, tag = "2")]
    pub list: Vec<Abort>,
}

impl Abort {
    pub fn overlaps(&self, offsets: &Range<i64>) -> bool {
        self.first_offset < offsets.end && offsets.start <= self.marker_offset
    }

    /// How many of its records would lie in `offsets`, which are among its own, if they were spread evenly.
    pub fn share_of(&self, offsets: Range<i64>) -> u64 {
        let [part, whole] = [(offsets.end - offsets.start).max(0), (self.marker_offset - self.first_offset).max(1)];
        (u128::from(self.records) * part as u128 / whole as u128) as u64
    }
}

impl Marker {
    /// It lies in no object. Its id is made of its fields, so that different markers never pass for one block.
    pub fn block(self) -> Arc<Block> {
        let [id, time, epoch] = [self.producer_id, self.time_ms, self.producer_epoch.into()].map(|field| field as u128);
        let segment = ((id << 64) ^ (time << 16) ^ (epoch << 1) ^ u128::from(self.commits)).into();
        let home = BlockLocation::Marker(self);
        Arc::new(Block { segment, position: 0, size_bytes: MARKER_BYTES, plain_bytes: None, crc32c: 0, home })
    }
}

impl Extent {
    /// `block` is the marker's.
    pub fn marker(offset: i64, block: Arc<Block>, time_ms: i64, abort: Option<Abort>) -> Self {
        let mut extent = Self {
            offsets: offset..offset + 1,
            height: 0,
            block,
            bytes: 0..MARKER_BYTES,
            min_timestamp_ms: time_ms,
            max_timestamp_ms: time_ms,
            written_ms: time_ms,
            tombstones_since_ms: None,
            aborts: None,
            totals: Totals { records: 1, batch_bytes: MARKER_BYTES.into(), ..Totals::default() },
        };
        extent.note_marker(abort);
        extent
    }

    /// For the extent of one batch, which is a marker.
    pub fn note_marker(&mut self, abort: Option<Abort>) {
        self.totals.hidden = 1 + abort.map_or(0, |abort| abort.records);
        self.aborts = abort.map(|abort| Arc::new(Aborts { from_offset: abort.first_offset, list: vec![abort] }));
    }

    /// Empty above height 0.
    pub fn abort_list(&self) -> &[Abort] {
        self.aborts.as_ref().map_or(&[], |aborts| &aborts.list)
    }

    pub fn abort_at(&self, marker_offset: i64) -> Option<Abort> {
        let list = self.abort_list();
        list.binary_search_by_key(&marker_offset, |abort| abort.marker_offset).ok().map(|at| list[at])
    }

    /// Whether one of its markers aborts a record before `offset`.
    pub fn aborts_before(&self, offset: i64) -> bool {
        self.aborts.as_ref().is_some_and(|aborts| aborts.from_offset < offset)
    }

    pub(super) fn take_aborts_of(&mut self, later: &Self) {
        let Some(theirs) = &later.aborts else { return };
        let none = || Arc::new(Aborts { from_offset: i64::MAX, list: Vec::new() });
        let ours = Arc::make_mut(self.aborts.get_or_insert_with(none));
        ours.from_offset = ours.from_offset.min(theirs.from_offset);
        if self.height == 0 {
            ours.list.extend(&theirs.list);
        }
    }
}
