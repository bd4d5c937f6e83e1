//! Writes a sealed segment. Each run of adjacent extents that goes in comes out as one extent.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::{Block, BlockLocation, Epoch, Extent, Offset, Sealed, StorageClass, Totals};
use siltlog_segment::PlacedBatch;
use siltlog_store::StoreError;

use crate::object_writer::ObjectWriter;
use crate::sizing::{MIN_CLASS_BYTES, SegmentAffinity};
use crate::{Compactor, PartitionId};

/// A sealed segment that is being written.
pub(crate) struct SegmentWriter<'a> {
    compactor: &'a Compactor,
    object: ObjectWriter<'a>,
    sealed: Sealed,
    /// One edit for each run of adjacent input extents.
    edits: Vec<ExtentEdit>,
}

/// Extents that follow one another in a partition, and those that take their place.
pub(crate) struct ExtentEdit {
    pub partition_id: PartitionId,
    pub old: Vec<Extent>,
    pub new: Vec<Extent>,
}

/// What a job decides about the segment that it writes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SegmentOptions {
    /// How often its records have been merged, which limits how often they may be again.
    pub merges: u32,
    /// Whether it gets its topic's storage class even if it is small enough to be merged again.
    pub is_final: bool,
}

impl<'a> SegmentWriter<'a> {
    pub fn new(
        compactor: &'a Compactor,
        epoch: Epoch,
        affinity: SegmentAffinity,
        segment_options: SegmentOptions,
    ) -> Self {
        let sealed = Sealed {
            epoch,
            born_ms: i64::MAX,
            made_ms: compactor.now_ms(),
            merges: segment_options.merges,
            is_exclusive: affinity.only_topic.is_some(),
            ..Sealed::default()
        };
        let class_from_bytes =
            if segment_options.is_final { MIN_CLASS_BYTES } else { compactor.options.size_targets.exclusive_bytes };
        let class = (compactor.usable_class(affinity.class), class_from_bytes);
        let object = ObjectWriter::new(compactor, BlockLocation::Sealed(Arc::new(sealed.clone())), class);
        Self { compactor, object, sealed, edits: Vec::new() }
    }

    /// Whether the segment could take all of `extent` too. An empty segment takes any extent.
    pub fn has_room_for(&self, extent: &Extent) -> bool {
        let Totals { stored_bytes, batch_bytes, .. } = extent.totals;
        let size_targets = &self.compactor.options.size_targets;
        self.object.is_empty()
            || size_targets
                .fits_in_segment(self.object.size_bytes() + stored_bytes, self.sealed.batch_bytes + batch_bytes)
    }

    /// Says which extent the next batches come from. `adjoins` is whether it directly follows the previous one in its
    /// partition.
    pub async fn begin(&mut self, partition_id: PartitionId, old: &Extent, adjoins: bool) -> Result<(), StoreError> {
        let born_ms = old.sealed().map_or(old.written_ms, |sealed| sealed.born_ms);
        self.sealed.born_ms = self.sealed.born_ms.min(born_ms).min(self.sealed.made_ms);
        if let Some(edit) = self.edits.last_mut().filter(|edit| adjoins && edit.partition_id == partition_id) {
            edit.old.push(old.clone());
            return Ok(());
        }
        // Ending a block where a run ends spares a reader of one partition the bytes of the others.
        if self.object.open_bytes.len() >= self.compactor.options.size_targets.block_bytes / 2 {
            self.object.end_block().await?;
        }
        self.edits.push(ExtentEdit { partition_id, old: vec![old.clone()], new: Vec::new() });
        Ok(())
    }

    /// Appends a batch from the leaf `source`. The batch must have no record before `start_offset`.
    pub async fn push(
        &mut self,
        placed: &PlacedBatch,
        source: &Extent,
        start_offset: Offset,
    ) -> Result<(), StoreError> {
        let (size_bytes, block_bytes) = (placed.batch.bytes().len(), self.compactor.options.size_targets.block_bytes);
        if self.object.open_bytes.len() + size_bytes > block_bytes {
            self.object.end_block().await?;
        }
        if self.object.open_bytes.is_empty() {
            self.object.open_bytes.reserve_exact(block_bytes.max(size_bytes));
        }
        let start = self.object.open_bytes.len() as u32;
        match source.abort_at(placed.base_offset) {
            Some(abort) => placed.seal_abort_into(abort.first_offset(), &mut self.object.open_bytes),
            None => placed.seal_into(&mut self.object.open_bytes),
        }
        self.sealed.batch_bytes += size_bytes as u64;
        let mut leaf =
            batch_leaf(placed, source, self.object.open_block().clone(), start..self.object.open_bytes.len() as u32);
        leaf.offsets.start = leaf.offsets.start.max(start_offset);
        let leaves = &mut self.edits.last_mut().expect("an extent has begun").new;
        match leaves.last_mut().filter(|last| Arc::ptr_eq(&last.block, &leaf.block)) {
            Some(last) => {
                last.absorb(&leaf);
                last.bytes.end = leaf.bytes.end;
            }
            None => leaves.push(leaf),
        }
        Ok(())
    }

    /// Writes the footer and completes the upload. Returns the object's key, unless nothing was left to store, and the
    /// edits to swap in.
    pub async fn finish(self) -> Result<(Option<String>, Vec<ExtentEdit>), StoreError> {
        let Self { mut object, sealed, mut edits, .. } = self;
        if object.is_empty() {
            return Ok((None, edits));
        }
        object.end_block().await?;
        // An extent that lies in one block points straight at it, which spares its readers the footer.
        for edit in edits.iter_mut().filter(|edit| edit.new.len() > 1) {
            edit.new = vec![object.list(&mut edit.new, 1).await?];
        }
        for edit in &mut edits {
            object.resolve(&mut edit.new).await?;
        }
        let extents: Vec<_> = edits.iter().filter_map(|edit| Some((edit.partition_id, edit.new.first()?))).collect();
        let written = object.finish(&extents).await?;
        let home =
            BlockLocation::Sealed(Arc::new(Sealed { size_bytes: written.size_bytes, class: written.class, ..sealed }));
        let mut blocks = BTreeMap::new();
        for extent in edits.iter_mut().flat_map(|edit| &mut edit.new) {
            let described = || Arc::new(Block { location: home.clone(), ..Block::clone(&extent.block) });
            extent.block = blocks.entry(extent.block.position).or_insert_with(described).clone();
        }
        Ok((Some(written.key), edits))
    }
}

/// The extent of one batch that comes from `source`. Its share of the stored bytes is left for the caller.
pub(crate) fn batch_leaf(placed: &PlacedBatch, source: &Extent, block: Arc<Block>, bytes: Range<u32>) -> Extent {
    let mut leaf = Extent {
        offsets: placed.base_offset.max(source.offsets.start)..placed.records_end_offset(),
        height: 0,
        totals: Totals {
            records: placed.batch.record_count() as u64,
            batch_bytes: bytes.len() as u64,
            ..Totals::default()
        },
        block,
        bytes,
        min_timestamp_ms: source.min_timestamp_ms,
        max_timestamp_ms: placed.batch.max_timestamp_ms(),
        written_ms: source.written_ms,
        tombstones_since_ms: placed.tombstones_since_ms(),
        aborts: None,
    };
    if placed.batch.is_marker() {
        leaf.note_marker(source.abort_at(placed.base_offset));
    }
    leaf
}

impl Compactor {
    /// `class`, or the standard class if the store does not have it.
    pub(crate) fn usable_class(&self, class: StorageClass) -> StorageClass {
        let is_usable = !self.manifest.store().is_directory() && !self.hints.lock().refused_classes.contains(&class);
        if is_usable { class } else { StorageClass::Standard }
    }
}
