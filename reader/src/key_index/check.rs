//! Reads a whole key index block by block, so that `verify` can compare it with the records.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::Arc;

use siltlog_metadata::{Block, Extent};

use super::directory::{Group, IndexedBlock, MALFORMED, bucket_of};
use super::gaps::GapReader;
use super::lookup::directory_block;
use crate::{ReadError, Reader};

/// Gives the filters of a segment's blocks in order. It holds one group at a time.
pub struct KeyIndexCheck {
    reader: Reader,
    directory: Arc<Block>,
    unopened_groups: VecDeque<Group>,
    /// The blocks of the open group that are still to come, and the sum of the widths of those before them.
    blocks: VecDeque<IndexedBlock>,
    base: u64,
    buckets: Vec<(u8, Peekable<GapReader>)>,
}

/// The filter of one block.
pub struct BlockFilter {
    block: IndexedBlock,
    /// The bucket and the number of each key, in order.
    numbers: Vec<(u8, u64)>,
}

impl KeyIndexCheck {
    /// Opens the key index of the segment that `extent` points into. Returns `None` if it has none.
    pub async fn open(reader: &Reader, extent: &Extent) -> Result<Option<Self>, ReadError> {
        let Some(directory) = directory_block(extent) else { return Ok(None) };
        let unopened_groups = reader.read_key_directory(extent, &directory).await?.groups.into();
        let (reader, blocks, buckets) = (reader.clone(), VecDeque::new(), Vec::new());
        Ok(Some(Self { reader, directory, unopened_groups, blocks, base: 0, buckets }))
    }

    /// The filter of `block`, which must come after the blocks that have been asked for.
    pub async fn filter_of(&mut self, block: &Block) -> Result<BlockFilter, ReadError> {
        loop {
            while let Some(next) = self.blocks.pop_front() {
                let (start, mut numbers) = (self.base, Vec::new());
                self.base += u64::from(next.width);
                for (bucket, gaps) in &mut self.buckets {
                    while let Some(number) = gaps.next_if(|number| *number < self.base) {
                        numbers.push((*bucket, number - start));
                    }
                }
                if next.position == block.position {
                    return Ok(BlockFilter { block: next, numbers });
                }
            }
            let group = self.unopened_groups.pop_front();
            self.open_group(group.ok_or_else(|| ReadError::damaged(block, "its key index leaves out a block"))?)
                .await?;
        }
    }

    async fn open_group(&mut self, group: Group) -> Result<(), ReadError> {
        (self.blocks, self.base, self.buckets) = (group.blocks.into(), 0, Vec::new());
        let read = self.reader.read_shards(&self.directory, group.shards.clone()).await?;
        let mut shards = Vec::from_iter(group.shards.iter().map(|shard| (shard.last_bucket, &read[&shard.position])));
        if shards.is_empty() {
            shards.push((u8::MAX.into(), &group.inline_shard));
        }
        let mut first_bucket = 0;
        for (last_bucket, shard) in shards {
            let buckets = GapReader::split_shard(shard.clone());
            let buckets = buckets.ok_or_else(|| ReadError::damaged(&self.directory, MALFORMED))?;
            // A look-up would not find a bucket that lies in another shard than its own.
            let own =
                buckets.into_iter().filter(|(bucket, _)| (first_bucket..=last_bucket).contains(&(*bucket).into()));
            self.buckets.extend(own.map(|(bucket, gaps)| (bucket, gaps.peekable())));
            first_bucket = last_bucket + 1;
        }
        Ok(())
    }
}

impl BlockFilter {
    /// Whether a look-up of `hash` would read the block.
    pub fn may_hold(&self, hash: u64) -> bool {
        self.block.is_incomplete || self.numbers.binary_search(&(bucket_of(hash), self.block.number_of(hash))).is_ok()
    }
}
