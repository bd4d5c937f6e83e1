//! The form in which the state holds fresh extents. There can be millions, and each takes 40 bytes here.

use std::sync::Arc;

use crate::{Block, Extent, Offset, Totals};

/// Fresh extents that follow one another with no gap.
pub(super) struct PackedExtents {
    start_offset: Offset,
    /// When the first extent was committed.
    written_ms: i64,
    extents: Vec<PackedExtent>,
}

/// What cannot be worked out about a fresh extent from its block and its neighbours.
struct PackedExtent {
    block: Arc<Block>,
    min_timestamp_ms: i64,
    max_timestamp_ms: i64,
    /// How far it ends after the start of the first extent.
    end_delta: u32,
    /// How much later than the first extent it was committed.
    written_delta_ms: i32,
    position: u32,
    size_bytes: u32,
}

/// The most extents that are packed together.
pub(super) const PACKED_EXTENTS: usize = 16;

impl PackedExtents {
    /// Packs as many of the first extents as it can, which may be none.
    pub fn take_from(extents: &mut std::iter::Peekable<impl Iterator<Item = Extent>>) -> Option<Self> {
        let first = extents.peek().filter(|first| first.is_fresh())?;
        let (start_offset, written_ms) = (first.offsets.start, first.written_ms);
        let mut packed = Self { start_offset, written_ms, extents: Vec::with_capacity(PACKED_EXTENTS) };
        while packed.len() < PACKED_EXTENTS && extents.next_if(|extent| packed.try_push(extent).is_some()).is_some() {}
        packed.extents.shrink_to_fit();
        (packed.len() > 0).then_some(packed)
    }

    fn try_push(&mut self, extent: &Extent) -> Option<()> {
        self.extents.push(PackedExtent {
            end_delta: extent.offsets.end.0.checked_sub(self.start_offset.0)?.try_into().ok()?,
            written_delta_ms: extent.written_ms.checked_sub(self.written_ms)?.try_into().ok()?,
            block: extent.is_fresh().then(|| extent.block.clone())?,
            min_timestamp_ms: extent.min_timestamp_ms,
            max_timestamp_ms: extent.max_timestamp_ms,
            position: extent.bytes.start,
            size_bytes: extent.bytes.len() as u32,
        });
        // An extent that would not come back the same, such as the marker of an abort, is left as it is.
        if self.get(self.len() - 1) != *extent {
            self.extents.pop();
            return None;
        }
        Some(())
    }

    pub fn len(&self) -> usize {
        self.extents.len()
    }

    /// How many of the extents end at `offset` or before it.
    pub fn count_until(&self, offset: Offset) -> usize {
        self.extents.partition_point(|packed| self.end_of(packed) <= offset)
    }

    pub fn get(&self, index: usize) -> Extent {
        let packed = &self.extents[index];
        let start_offset = index.checked_sub(1).map_or(self.start_offset, |last| self.end_of(&self.extents[last]));
        let offsets = start_offset..self.end_of(packed);
        let (is_marker, size_bytes) = (packed.block.marker().is_some(), u64::from(packed.size_bytes));
        Extent {
            totals: Totals {
                records: (offsets.end - offsets.start) as u64,
                hidden: is_marker.into(),
                batch_bytes: size_bytes,
                stored_bytes: if is_marker { 0 } else { size_bytes },
                ..Totals::default()
            },
            offsets,
            height: 0,
            block: packed.block.clone(),
            bytes: packed.position..packed.position + packed.size_bytes,
            min_timestamp_ms: packed.min_timestamp_ms,
            max_timestamp_ms: packed.max_timestamp_ms,
            written_ms: self.written_ms + i64::from(packed.written_delta_ms),
            tombstones_since_ms: None,
            aborts: None,
        }
    }

    fn end_of(&self, packed: &PackedExtent) -> Offset {
        Offset(self.start_offset.0 + i64::from(packed.end_delta))
    }
}
