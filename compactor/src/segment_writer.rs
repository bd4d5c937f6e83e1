//! Writes a sealed segment. Each run of adjacent extents that goes in comes out as one extent.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::{Block, BlockLocation, Epoch, Extent, FormatLevel, Offset, Sealed, StorageClass, Totals};
use siltlog_segment::{Codec, PlacedBatch};
use siltlog_store::StoreError;

use crate::block_encoder::{InputBatch, InputDecompressor, OpenBlock};
use crate::object_writer::{ListedExtent, ObjectWriter};
use crate::sizing::{MIN_CLASS_BYTES, SegmentAffinity};
use crate::{Compactor, PartitionId};

/// A sealed segment that is being written.
pub(crate) struct SegmentWriter<'a> {
    compactor: &'a Compactor,
    object: ObjectWriter<'a>,
    sealed: Sealed,
    /// One edit for each run of adjacent input extents.
    edits: Vec<ExtentEdit>,
    /// For each new leaf of `edits` in turn, where it lies in its block if that turns out to be repacked.
    repacked_ranges: Vec<Range<u32>>,
    open: OpenBlock,
    decompressor: Option<InputDecompressor>,
    /// Whether blocks of batches are compressed. It may be cleared only if the segment is not repacked.
    pub compresses: bool,
    /// The produced size of the batches that are being repacked for the first time.
    pub newly_repacked_bytes: u64,
    /// Whether repacked batches are stored as they were produced again, where that needs no compressing. The segment
    /// must not be one that is repacked.
    pub unpacks: bool,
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
    /// Whether it is repacked, and gets its topic's storage class, even if it is small enough to be merged again.
    pub is_final: bool,
}

/// Handing this little to another thread would take longer than decompressing it.
const MAX_INLINE_DECOMPRESS_BYTES: usize = 16 << 10;

impl<'a> SegmentWriter<'a> {
    pub fn new(
        compactor: &'a Compactor,
        epoch: Epoch,
        affinity: SegmentAffinity,
        segment_options: SegmentOptions,
        wants_repacking: bool,
    ) -> Self {
        let may_repack = affinity.repacks && compactor.manifest.snapshot().format_level() >= FormatLevel::SECOND;
        let sealed = Sealed {
            epoch,
            born_ms: i64::MAX,
            made_ms: compactor.now_ms(),
            merges: segment_options.merges,
            is_exclusive: affinity.only_topic.is_some(),
            is_repacked: may_repack && (wants_repacking || segment_options.is_final),
            ..Sealed::default()
        };
        let class_from_bytes =
            if segment_options.is_final { MIN_CLASS_BYTES } else { compactor.options.size_targets.exclusive_bytes };
        // The cheaper classes charge for reading a segment and for deleting it early, so it is repacked first.
        let class = if may_repack && !sealed.is_repacked { StorageClass::Standard } else { affinity.class };
        let class = (compactor.usable_class(class), class_from_bytes);
        let object = ObjectWriter::new(compactor, BlockLocation::Sealed(Arc::new(sealed.clone())), class);
        Self {
            compactor,
            object,
            sealed,
            edits: Vec::new(),
            repacked_ranges: Vec::new(),
            open: OpenBlock::default(),
            decompressor: None,
            compresses: true,
            newly_repacked_bytes: 0,
            unpacks: false,
        }
    }

    /// Whether the segment could take all of `extent` too. An empty segment takes any extent.
    pub fn has_room_for(&self, extent: &Extent) -> bool {
        let Totals { stored_bytes, batch_bytes, .. } = extent.totals;
        let size_targets = &self.compactor.options.size_targets;
        self.is_empty()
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
        if self.open.size_bytes() >= self.compactor.options.size_targets.block_bytes / 2 {
            self.end_block().await?;
        }
        self.edits.push(ExtentEdit { partition_id, old: vec![old.clone()], new: Vec::new() });
        Ok(())
    }

    /// Appends batches from the leaf `source`. They must have no record before `start_offset`.
    pub async fn push(
        &mut self,
        batches: Vec<PlacedBatch>,
        source: &Extent,
        start_offset: Offset,
    ) -> Result<(), StoreError> {
        let mut batches = VecDeque::from(batches);
        while !batches.is_empty() {
            for input in self.next_inputs(&mut batches, source).await {
                self.push_input(&input, source, start_offset).await?;
            }
        }
        Ok(())
    }

    /// Takes at least one of `batches`, and decompresses what it takes if this segment is to be repacked.
    async fn next_inputs(&mut self, batches: &mut VecDeque<PlacedBatch>, source: &Extent) -> Vec<InputBatch> {
        if !self.sealed.is_repacked || source.block.is_repacked {
            let unchanged = |placed: PlacedBatch| {
                let stays_repacked = source.block.is_repacked && (!self.unpacks || placed.batch.is_decompressed());
                InputBatch::unchanged(placed, stays_repacked)
            };
            return batches.drain(..).map(unchanged).collect();
        }
        let compressed = batches.iter().filter(|placed| placed.batch.codec() != Ok(Codec::None));
        let is_slow = compressed.map(|placed| placed.batch.bytes().len()).sum::<usize>() > MAX_INLINE_DECOMPRESS_BYTES;
        let (mut remaining, mut decompressor) = (std::mem::take(batches), self.decompressor.take().unwrap_or_default());
        let decompress = move || (decompressor.next(&mut remaining), remaining, Some(decompressor));
        let inputs;
        (inputs, *batches, self.decompressor) =
            if is_slow { self.compactor.manifest.host().offload(decompress).await } else { decompress() };
        inputs
    }

    async fn push_input(
        &mut self,
        input: &InputBatch,
        source: &Extent,
        start_offset: Offset,
    ) -> Result<(), StoreError> {
        let (placed, block_bytes) = (&input.placed, self.compactor.options.size_targets.block_bytes);
        if !self.open.accepts(input, block_bytes) {
            self.end_block().await?;
        }
        let aborts_from = source.abort_at(placed.base_offset).map(|abort| abort.first_offset());
        let position = self.open.push(input, aborts_from, block_bytes);
        let mut leaf = batch_leaf(placed, source, self.object.open_block().clone(), position.as_produced);
        leaf.offsets.start = leaf.offsets.start.max(start_offset);
        self.sealed.batch_bytes += leaf.totals.batch_bytes;
        if source.totals.repacked_bytes == 0 {
            self.newly_repacked_bytes += leaf.totals.repacked_bytes;
        }
        let leaves = &mut self.edits.last_mut().expect("an extent has begun").new;
        match leaves.last_mut().filter(|last| Arc::ptr_eq(&last.block, &leaf.block)) {
            Some(last) => {
                last.absorb(&leaf);
                last.bytes.end = leaf.bytes.end;
                self.repacked_ranges.last_mut().expect("each leaf has a range").end = position.repacked.end;
            }
            None => {
                leaves.push(leaf);
                self.repacked_ranges.push(position.repacked);
            }
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.repacked_ranges.is_empty()
    }

    /// Ends the open block of batches, and starts to encode it.
    async fn end_block(&mut self) -> Result<(), StoreError> {
        let open = std::mem::take(&mut self.open);
        if !self.compresses {
            return self.object.add_block(open.size_bytes(), || open.encode_as_produced()).await;
        }
        let (size_bytes, indexes_keys, state) =
            (open.size_bytes(), self.sealed.is_repacked, self.compactor.manifest.snapshot());
        let encode = move || if indexes_keys { open.encode_with_keys(state) } else { open.encode(state.schemas()) };
        self.object.add_block(size_bytes, encode).await
    }

    /// Writes the footer and completes the upload. Returns the object's key, unless nothing was left to store, and the
    /// edits to swap in.
    pub async fn finish(mut self) -> Result<(Option<String>, Vec<ExtentEdit>), StoreError> {
        if self.is_empty() {
            return Ok((None, self.edits));
        }
        if self.open.size_bytes() > 0 {
            self.end_block().await?;
        }
        let Self { mut object, sealed, mut edits, repacked_ranges, .. } = self;
        let blocks = object.place_all().await?;
        for (leaf, range) in edits.iter_mut().flat_map(|edit| &mut edit.new).zip(repacked_ranges) {
            if blocks[leaf.block.position as usize].is_repacked {
                leaf.bytes = range;
            }
        }
        let plain_sizes =
            Vec::from_iter(edits.iter().map(|edit| edit.new.iter().map(|leaf| leaf.bytes.len() as u64).sum()));
        // An extent that lies in one block points straight at it, which spares its readers the footer.
        for edit in edits.iter_mut().filter(|edit| edit.new.len() > 1) {
            edit.new = vec![object.list(&mut edit.new, 1).await?];
        }
        for edit in &mut edits {
            object.resolve(&mut edit.new).await?;
        }
        let listed = edits.iter().zip(plain_sizes).filter_map(|(edit, plain_bytes)| {
            Some(ListedExtent { partition_id: edit.partition_id, extent: edit.new.first()?, plain_bytes })
        });
        let written = object.finish(&Vec::from_iter(listed)).await?;
        let home = BlockLocation::Sealed(Arc::new(Sealed {
            size_bytes: written.size_bytes,
            class: written.class,
            key_index: written.key_index,
            ..sealed
        }));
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
    let batch_bytes = placed.batch.produced_bytes() as u64;
    let mut leaf = Extent {
        offsets: placed.base_offset.max(source.offsets.start)..placed.records_end_offset(),
        height: 0,
        totals: Totals {
            records: placed.batch.record_count() as u64,
            batch_bytes,
            repacked_bytes: block.repacked_share(batch_bytes),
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
