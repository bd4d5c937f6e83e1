//! The forms in which the memory cache holds a block, and how a stored block is decoded into each.

use bytes::Bytes;
use siltlog_metadata::{Block, Contradiction, Extent, Partition};
use siltlog_repack::{UnpackError, unpack};
use siltlog_segment::{decompress_block, recompress_block};

use crate::ReadError;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum BlockForm {
    /// The bytes that extents point into.
    #[default]
    Plain,
    /// The batches of a repacked block, compressed again as consumers get them. Read-ahead can prepare this form while
    /// a consumer is busy, other consumers share it, and it takes a fraction of the memory.
    Recompressed,
}

const MIN_RECOMPRESSED_FETCH_BYTES: usize = 64 << 10;

impl BlockForm {
    /// Whether a fetch that `compresses` or not, and takes `max_bytes` of a partition, can use recompressed blocks.
    /// Their joined batches might never fit in a smaller answer.
    pub fn suits_recompressed(compresses: bool, max_bytes: usize) -> bool {
        compresses && max_bytes >= MIN_RECOMPRESSED_FETCH_BYTES
    }

    /// The form from which a fetch takes the batches of `leaf`.
    pub fn for_fetch(leaf: &Extent, partition: &Partition, suits_recompressed: bool) -> Self {
        // Batches are joined, so the block must hold no other partition's, and none that a trim has removed.
        let is_whole_block =
            leaf.bytes.len() == leaf.block.plain_bytes() && leaf.offsets.start >= partition.start_offset();
        let was_compressed = leaf.totals.batch_bytes < leaf.bytes.len() as u64 / 10 * 9;
        let is_recompressed = suits_recompressed && leaf.block.is_repacked && is_whole_block && was_compressed;
        if is_recompressed { Self::Recompressed } else { Self::Plain }
    }

    /// About how much memory the block of `leaf` takes in this form.
    pub fn size_bytes(self, leaf: &Extent) -> usize {
        match self {
            Self::Plain => leaf.block.plain_bytes(),
            Self::Recompressed => leaf.totals.batch_bytes as usize,
        }
    }

    /// Brings a block into this form, from the bytes that are stored for it.
    pub fn decode(self, block: &Block, stored: Bytes) -> Result<Bytes, ReadError> {
        let plain = match block.plain_bytes {
            None => stored,
            Some(size_bytes) if block.is_repacked => {
                let unpacked = unpack(&stored, size_bytes as usize).map_err(|error| match error {
                    UnpackError::UnknownVersion(_) => ReadError::rejected(block, Contradiction::UNKNOWN_KIND),
                    UnpackError::Damaged(_) => ReadError::damaged(block, error),
                });
                unpacked?.into()
            }
            Some(size_bytes) => {
                decompress_block(&stored, size_bytes as usize).map_err(|error| ReadError::damaged(block, error))?.into()
            }
        };
        match self {
            Self::Plain => Ok(plain),
            Self::Recompressed => recompress_block(plain).map_err(|error| ReadError::damaged(block, error)),
        }
    }
}
