use std::ops::Range;

use crate::{CheckedBatch, Rope, checksum_parts};

/// Batches of any partitions, back to back, in blocks. A block is the unit that is checksummed, read and cached.
/// The segment has no header or index of its own: the manifest holds both.
#[derive(Debug, Default)]
pub struct FreshSegment {
    pub blocks: Vec<BlockLayout>,
}

#[derive(Debug)]
pub struct BlockLayout {
    pub bytes: Rope,
    pub crc32c: u32,
    /// Which of the segment's batches it holds.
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
            // Ending with the partition spares a reader of one partition the bytes of the others.
            let good_place = previous.as_ref() != Some(&partition) && block.len() >= BLOCK_BYTES / 2;
            if overflows || good_place {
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
            let crc32c = match last.filter(|batch| batch.size_bytes() == bytes.len() && bytes.len() >= BLOCK_BYTES / 2)
            {
                Some(sole) => sole.checksum(),
                None => checksum_parts(bytes.slices()),
            };
            self.blocks.push(BlockLayout { crc32c, bytes, batches: start..end });
        }
    }
}
