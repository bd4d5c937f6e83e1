//! Chooses how each block is stored: repacked, compressed with zstd, or as it is. It does no I/O.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use siltlog_metadata::schemas::Schemas;
use siltlog_metadata::{Offset, SchemaId, State};
use siltlog_reader::BlockKeys;
use siltlog_records::key_index::block_keys;
use siltlog_segment::{
    BLOCK_BYTES, Batch, BatchDecompressor, PRODUCED_PREFIX_BYTES, PlacedBatch, checksum, compress_block,
    sample_compression,
};

use crate::avro_layout::avro_layout;

/// A block of batches that is being filled. Only encoding shows whether repacking gains anything, so until then the
/// block is kept in each form in which it might be stored.
#[derive(Default)]
pub(crate) struct OpenBlock {
    /// The batches as they were produced. It is empty if some of them are no longer to be had in that form.
    as_produced: Vec<u8>,
    /// The batches as a repacked block holds them. It is empty if the block will not be repacked.
    repacked: Vec<u8>,
}

/// A batch on its way into a block.
pub(crate) struct InputBatch {
    pub placed: PlacedBatch,
    /// The batch with its records uncompressed, if it may be repacked.
    uncompressed: Option<Batch>,
}

/// Decompresses the batches of one segment, within the limits on a batch's size and on their average expansion.
pub(crate) struct InputDecompressor {
    decompressor: BatchDecompressor,
    /// How much more decompressing may yield. A stray batch that expands a great deal is paid for by its neighbours.
    allowance_bytes: usize,
}

/// Where a batch lies in each form of its block.
pub(crate) struct BatchPosition {
    pub as_produced: Range<u32>,
    pub repacked: Range<u32>,
}

/// A block as it will be stored.
pub(crate) struct EncodedBlock {
    pub bytes: Bytes,
    /// The size before compression, or `None` if the block is stored uncompressed.
    pub plain_bytes: Option<u32>,
    pub is_repacked: bool,
    pub crc32c: u32,
    /// Its keys, if it is a block of batches in a segment that gets a key index.
    pub keys: Option<BlockKeys>,
}

/// A batch that is larger than this when it is uncompressed is not repacked. This bounds the memory that repacking
/// takes, and that reading a repacked block takes.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Decompressing may yield this many times its input, on average. Batches that keep expanding more have little left to
/// gain, and a segment of them would have too many blocks.
const MAX_EXPANSION: usize = 128;
/// A block is small if it has less than one part in this many of a full one.
const SMALL_BLOCK_DIVISOR: usize = 16;

impl InputBatch {
    /// A batch that is to be stored in the form in which it was read, from a block that `is_repacked` or not.
    pub fn unchanged(placed: PlacedBatch, is_repacked: bool) -> Self {
        Self { uncompressed: is_repacked.then(|| placed.batch.clone()), placed }
    }

    fn size_bytes(&self) -> usize {
        match &self.uncompressed {
            Some(batch) => PRODUCED_PREFIX_BYTES + batch.bytes().len(),
            None => self.placed.batch.bytes().len(),
        }
    }
}

impl Default for InputDecompressor {
    fn default() -> Self {
        Self { decompressor: BatchDecompressor::default(), allowance_bytes: MAX_BATCH_BYTES }
    }
}

impl InputDecompressor {
    /// Takes batches off the front of `batches` and decompresses them, until they come to a block's size. A batch that
    /// cannot be decompressed within the limits will be stored as it is.
    pub fn next(&mut self, batches: &mut VecDeque<PlacedBatch>) -> Vec<InputBatch> {
        let (mut inputs, mut size_bytes) = (Vec::new(), 0);
        while size_bytes < BLOCK_BYTES
            && let Some(placed) = batches.pop_front()
        {
            let limit_bytes = MAX_BATCH_BYTES.min(self.allowance_bytes + placed.batch.bytes().len() * MAX_EXPANSION);
            let uncompressed = self.decompressor.decompress(&placed.batch, limit_bytes).ok();
            self.allowance_bytes = uncompressed.as_ref().map_or(0, |batch| limit_bytes - batch.bytes().len());
            size_bytes += inputs.push_mut(InputBatch { placed, uncompressed }).size_bytes();
        }
        inputs
    }
}

impl OpenBlock {
    pub fn size_bytes(&self) -> usize {
        self.as_produced.len().max(self.repacked.len())
    }

    /// Whether the batch belongs in this block, which is to have about `block_bytes`. An empty block takes any batch.
    pub fn accepts(&self, input: &InputBatch, block_bytes: usize) -> bool {
        let is_same_kind = self.repacked.is_empty() == input.uncompressed.is_none();
        // A small block goes without repacking rather than end, or batches that can be repacked and batches that cannot
        // would get a block each when they alternate.
        let may_stay_as_produced = self.size_bytes() < block_bytes / SMALL_BLOCK_DIVISOR
            && !self.as_produced.is_empty()
            && !input.placed.batch.is_decompressed();
        self.size_bytes() == 0
            || (self.size_bytes() + input.size_bytes() <= block_bytes && (is_same_kind || may_stay_as_produced))
    }

    /// Appends a batch that the block accepts. If the batch is a marker that aborts records, `aborts_from` is the first
    /// of their offsets.
    pub fn push(&mut self, input: &InputBatch, aborts_from: Option<Offset>, block_bytes: usize) -> BatchPosition {
        let append = |batch: &Batch, has_prefix: bool, block: &mut Vec<u8>| {
            let (start, placed) = (block.len(), PlacedBatch { batch: batch.clone(), ..input.placed });
            if start == 0 {
                block.reserve_exact(block_bytes.max(input.size_bytes()));
            }
            if has_prefix {
                batch.write_produced_prefix(block);
            }
            match aborts_from {
                Some(first_offset) => placed.seal_abort_into(first_offset, block),
                None => placed.seal_into(block),
            }
            start as u32..block.len() as u32
        };
        let mut position = BatchPosition { as_produced: 0..0, repacked: 0..0 };
        let may_be_repacked = self.size_bytes() == 0 || !self.repacked.is_empty();
        if input.placed.batch.is_decompressed() {
            self.as_produced = Vec::new();
        } else if self.repacked.is_empty() || !self.as_produced.is_empty() {
            position.as_produced = append(&input.placed.batch, false, &mut self.as_produced);
        }
        match input.uncompressed.as_ref().filter(|_| may_be_repacked) {
            Some(uncompressed) => position.repacked = append(uncompressed, true, &mut self.repacked),
            None => self.repacked = Vec::new(),
        }
        position
    }

    /// Stores the batches as they are. None of them may have been decompressed.
    pub fn encode_as_produced(self) -> EncodedBlock {
        EncodedBlock::new(self.as_produced, None, false)
    }

    /// Like [`Self::encode`], and also gathers the block's keys, which are decoded with the schemas of `state`.
    pub fn encode_with_keys(self, state: Arc<State>) -> EncodedBlock {
        let is_repacked = !self.repacked.is_empty();
        let bytes = Bytes::copy_from_slice(if is_repacked { &self.repacked } else { &self.as_produced });
        let keys = Some(block_keys(Batch::all_in(bytes, is_repacked), state.clone()));
        EncodedBlock { keys, ..self.encode(state.schemas()) }
    }

    /// Repacks the block if that saves a tenth of what it would take otherwise, or if there is no other way to store
    /// it.
    pub fn encode(self, schemas: &Schemas) -> EncodedBlock {
        let Self { as_produced, repacked } = self;
        if as_produced.is_empty() {
            return EncodedBlock::repacked(&repacked, schemas)
                .unwrap_or_else(|| EncodedBlock::new(repacked, None, true));
        }
        let has_shrunk_before = as_produced.len() < repacked.len() / 10 * 9;
        let may_gain = has_shrunk_before
            || (!repacked.is_empty() && sample_compression(&repacked).is_none_or(|sample| sample.is_worthwhile()));
        let Some(packed) = may_gain.then(|| EncodedBlock::repacked(&repacked, schemas)).flatten() else {
            return EncodedBlock::compressed(as_produced);
        };
        // A whole block compresses better than a sample of it, so only a wide lead is believed.
        if sample_compression(&as_produced).is_some_and(|sample| packed.bytes.len() <= sample.block_bytes / 3 * 2) {
            return packed;
        }
        let compressed = EncodedBlock::compressed(as_produced);
        if packed.bytes.len() <= compressed.bytes.len() / 10 * 9 { packed } else { compressed }
    }
}

impl EncodedBlock {
    /// Compresses the block with zstd, if that is worthwhile.
    pub fn compressed(plain: Vec<u8>) -> Self {
        match compress_block(&plain) {
            Some(compressed) => Self::new(compressed, Some(plain.len()), false),
            None => Self::new(plain, None, false),
        }
    }

    /// Packs the block and unpacks it again, because the result is about to become the only copy of these records.
    fn repacked(plain: &[u8], schemas: &Schemas) -> Option<Self> {
        let packed = siltlog_repack::pack(plain, &|id| avro_layout(schemas, SchemaId(id)))?;
        if !siltlog_repack::unpack(&packed, plain.len()).is_ok_and(|unpacked| unpacked == plain) {
            tracing::error!("a block did not unpack to its own bytes, and is stored unpacked; please report this");
            return None;
        }
        Some(Self::new(packed, Some(plain.len()), true))
    }

    fn new(mut bytes: Vec<u8>, plain_bytes: Option<usize>, is_repacked: bool) -> Self {
        bytes.shrink_to_fit();
        let plain_bytes = plain_bytes.map(|size_bytes| size_bytes as u32);
        Self { crc32c: checksum(&bytes), bytes: bytes.into(), plain_bytes, is_repacked, keys: None }
    }
}
