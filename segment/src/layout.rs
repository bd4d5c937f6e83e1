//! Lays out producers' batches as the blocks of a new segment.

use std::ops::Range;

use crate::{CheckedBatch, Rope, checksum_parts};

/// A segment as a writer stores it: batches of any partitions, back to back, divided into blocks. A block is the unit
/// that is checksummed, read and cached. The segment has no header or index of its own, because the manifest holds
/// both.
#[derive(Debug, Default)]
pub struct FreshSegment {
    pub blocks: Vec<BlockLayout>,
}

/// One block of a [`FreshSegment`].
#[derive(Debug)]
pub struct BlockLayout {
    pub bytes: Rope,
    pub crc32c: u32,
    /// The indexes, in the order that they were laid out, of the batches in this block.
    pub batches: Range<usize>,
}

/// A block ends before it would pass this size, unless it holds a single batch.
pub const BLOCK_BYTES: usize = 1 << 20;

impl FreshSegment {
    /// Lays out `batches` in the order given, which must keep each partition's batches together.
    pub fn lay_out<'a, P: PartialEq>(batches: impl IntoIterator<Item = (P, &'a CheckedBatch)>) -> Self {
        let mut segment = Self::default();
        let mut block = Rope::default();
        let mut previous = None;
        let (mut count, mut last) = (0, None);
        for (partition, batch) in batches {
            let overflows = block.len() + batch.size_bytes() > BLOCK_BYTES;
            // Ending a block where a partition ends spares a reader of that partition the bytes of the others.
            let at_partition_boundary = previous.as_ref() != Some(&partition) && block.len() >= BLOCK_BYTES / 2;
            if overflows || at_partition_boundary {
                segment.end_block(std::mem::take(&mut block), count, last);
            }
            batch.write_into(&mut block);
            (previous, last) = (Some(partition), Some(batch));
            count += 1;
        }
        segment.end_block(block, count, last);
        segment
    }

    fn end_block(&mut self, bytes: Rope, end: usize, last: Option<&CheckedBatch>) {
        if !bytes.is_empty() {
            let start = self.blocks.last().map_or(0, |block| block.batches.end);
            // The checksum of a block that is one large batch is derived from that batch's CRC, which saves reading it
            // again.
            let crc32c = match last.filter(|batch| batch.size_bytes() == bytes.len() && bytes.len() >= BLOCK_BYTES / 2)
            {
                Some(only_batch) => only_batch.checksum(),
                None => checksum_parts(bytes.slices()),
            };
            self.blocks.push(BlockLayout { crc32c, bytes, batches: start..end });
        }
    }
}
