//! What the end of a transaction leaves in a partition's index: a marker, and for an abort the offsets that it hides.
//!
//! An abort is kept with the extent that holds its marker, so it is sealed, paged, trimmed and compacted with that
//! extent.

use std::ops::Range;
use std::sync::Arc;

use crate::{Abort, Aborts, Block, BlockLocation, Extent, Marker, Offset, Totals};

/// The size of a marker's batch.
pub const MARKER_BYTES: u32 = 78;

impl Abort {
    pub fn new(producer_id: i64, first_offset: Offset, marker_offset: Offset, records: u64) -> Self {
        Self { producer_id, first_offset: first_offset.0, marker_offset: marker_offset.0, records }
    }

    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.first_offset() < offsets.end && offsets.start <= self.marker_offset()
    }

    /// How many of its records would lie in `offsets` if they were spread evenly. `offsets` must lie within the abort.
    pub fn share_of(&self, offsets: Range<Offset>) -> u64 {
        let [length, whole] =
            [(offsets.end - offsets.start).max(0), (self.marker_offset() - self.first_offset()).max(1)];
        (u128::from(self.records) * length as u128 / whole as u128) as u64
    }
}

impl Marker {
    /// A block that stands for the marker, which lies in no object. Its id is made from the marker's fields, so that
    /// different markers are never taken for the same block.
    pub fn block(self) -> Arc<Block> {
        let [id, time, epoch] = [self.producer_id, self.time_ms, self.producer_epoch.into()].map(|field| field as u128);
        let segment = ((id << 64) ^ (time << 16) ^ (epoch << 1) ^ u128::from(self.commits)).into();
        let location = BlockLocation::Marker(self);
        Arc::new(Block {
            segment,
            position: 0,
            size_bytes: MARKER_BYTES,
            plain_bytes: None,
            is_repacked: false,
            crc32c: 0,
            location,
        })
    }
}

impl Extent {
    /// The extent of a marker that has just been written. `block` comes from [`Marker::block`].
    pub fn marker(offset: Offset, block: Arc<Block>, time_ms: i64, abort: Option<Abort>) -> Self {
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

    /// Sets the totals and aborts of an extent whose only batch is a marker.
    pub fn note_marker(&mut self, abort: Option<Abort>) {
        self.totals.hidden = 1 + abort.map_or(0, |abort| abort.records);
        self.aborts = abort.map(|abort| Arc::new(Aborts { from_offset: abort.first_offset, list: vec![abort] }));
    }

    /// The aborts whose markers lie in the extent. The list is empty above height 0.
    pub fn abort_list(&self) -> &[Abort] {
        self.aborts.as_ref().map_or(&[], |aborts| &aborts.list)
    }

    /// The abort whose marker is at this offset.
    pub fn abort_at(&self, marker_offset: Offset) -> Option<Abort> {
        let list = self.abort_list();
        list.binary_search_by_key(&marker_offset, Abort::marker_offset).ok().map(|at| list[at])
    }

    /// Whether one of its markers aborts a record before `offset`.
    pub fn aborts_before(&self, offset: Offset) -> bool {
        self.aborts.as_ref().is_some_and(|aborts| aborts.from_offset() < offset)
    }

    /// Adds the aborts of an extent that this one has come to stand for.
    pub(super) fn take_aborts_of(&mut self, later: &Self) {
        let Some(added) = &later.aborts else { return };
        let none = || Arc::new(Aborts { from_offset: i64::MAX, list: Vec::new() });
        let aborts = Arc::make_mut(self.aborts.get_or_insert_with(none));
        aborts.from_offset = aborts.from_offset.min(added.from_offset);
        if self.height == 0 {
            aborts.list.extend(&added.list);
        }
    }
}
