//! Reads many blocks at once, with as few requests as possible. The caller must account for the memory of the results.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use siltlog_metadata::{Block, Extent};
use siltlog_store::Budget;

use crate::block_form::BlockForm;
use crate::block_key::BlockKey;
use crate::cache::{BlockGroup, CachePriority};
use crate::{ReadError, Reader};

/// Each block's decompressed bytes, or the reason why it could not be read.
pub type LoadedBlocks = BTreeMap<BlockKey, Result<Bytes, ReadError>>;

/// How many reads one operation has in flight at most.
pub(crate) const PARALLEL_READS: usize = 64;

impl Reader {
    /// Loads `blocks`, which must have no duplicates.
    pub async fn load_blocks(&self, blocks: Vec<Arc<Block>>) -> LoadedBlocks {
        self.load_with_priority(&blocks, BlockForm::Plain, |_| CachePriority::History).await
    }

    /// Like [`Self::load_blocks`], in any form. Each group of blocks is cached with the `priority` of its last block.
    pub(crate) async fn load_with_priority(
        &self,
        blocks: &[Arc<Block>],
        form: BlockForm,
        priority: impl Fn(&Block) -> CachePriority,
    ) -> LoadedBlocks {
        let reads = BlockGroup::gather(blocks, usize::MAX).into_iter().map(|group| {
            let priority = priority(&group.blocks[group.blocks.len() - 1]);
            async move {
                let read = self.cache.get_group(&group.blocks, form, priority).await;
                group.blocks.iter().map(|block| BlockKey::from(&**block)).zip(read).collect::<Vec<_>>()
            }
        });
        let reads = futures_util::stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(PARALLEL_READS);
        reads.collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    /// Returns the bytes of each leaf. Every block is read once and only the leaves are kept, so it needs no more than
    /// `spare_bytes` in addition to them, however many blocks they are spread over.
    pub async fn load_leaves(&self, leaves: &[Extent], spare_bytes: usize) -> Vec<Result<Bytes, ReadError>> {
        let mut wanted = BTreeMap::<&Arc<Block>, Vec<(usize, Range<usize>)>>::new();
        for (at, leaf) in leaves.iter().enumerate() {
            wanted.entry(&leaf.block).or_default().push((at, leaf.bytes.start as usize..leaf.bytes.end as usize));
        }
        let (spare, wanted) = (&Budget::new(spare_bytes), &wanted);
        let reads = BlockGroup::gather(wanted.keys().copied(), spare_bytes / 4).into_iter().map(|group| async move {
            let _grant = spare.take(group.plain_bytes).await;
            let mut found = Vec::new();
            for (block, read) in group
                .blocks
                .iter()
                .zip(self.cache.get_group(&group.blocks, BlockForm::Plain, CachePriority::History).await)
            {
                let ranges = &wanted[block];
                // A slice keeps its whole block in memory, so the leaves are copied out unless they make up most of it.
                let fills_block =
                    ranges.iter().map(|(_, range)| range.len()).sum::<usize>() >= block.plain_bytes() / 8 * 7;
                let extract = |bytes: Bytes, range| {
                    if fills_block { bytes.slice(range) } else { Bytes::copy_from_slice(&bytes[range]) }
                };
                found.extend(
                    ranges.iter().map(|(at, range)| (*at, read.clone().map(|bytes| extract(bytes, range.clone())))),
                );
            }
            found
        });
        let reads = futures_util::stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(PARALLEL_READS);
        let mut found = reads.concat().await;
        found.sort_unstable_by_key(|(at, _)| *at);
        found.into_iter().map(|(_, bytes)| bytes).collect()
    }
}
