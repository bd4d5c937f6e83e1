//! Reads many blocks at once, with as few requests as it can. Callers answer for the memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use siltlog_metadata::{Block, Extent};
use siltlog_store::Budget;

use crate::cache::{BlockKey, Heat, Stretch};
use crate::{ReadError, Reader};

/// Blocks after decompression, or why each could not be had.
pub type Blocks = BTreeMap<BlockKey, Result<Bytes, ReadError>>;

pub(crate) const PARALLEL_READS: usize = 64;

impl Reader {
    /// Each block is given once.
    pub async fn load(&self, blocks: Vec<Arc<Block>>) -> Blocks {
        self.load_as(&blocks, |_| Heat::History).await
    }

    pub(crate) async fn load_as(&self, blocks: &[Arc<Block>], heat: impl Fn(&Block) -> Heat) -> Blocks {
        let reads = Stretch::gather(blocks, usize::MAX).into_iter().map(|stretch| {
            let heat = heat(&stretch.blocks[stretch.blocks.len() - 1]);
            async move {
                let read = self.cache.get_stretch(&stretch.blocks, heat).await;
                stretch.blocks.iter().map(|block| BlockKey::from(&**block)).zip(read).collect::<Vec<_>>()
            }
        });
        let reads = futures_util::stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(PARALLEL_READS);
        reads.collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    /// The bytes of each leaf. Every block is read once and only the leaves are kept, so beside them it needs no more
    /// than `spare_bytes`, however many blocks they are spread over.
    pub async fn load_leaves(&self, leaves: &[Extent], spare_bytes: usize) -> Vec<Result<Bytes, ReadError>> {
        let mut wanted = BTreeMap::<&Arc<Block>, Vec<(usize, Range<usize>)>>::new();
        for (at, leaf) in leaves.iter().enumerate() {
            wanted.entry(&leaf.block).or_default().push((at, leaf.bytes.start as usize..leaf.bytes.end as usize));
        }
        let (spare, wanted) = (&Budget::new(spare_bytes), &wanted);
        let reads = Stretch::gather(wanted.keys().copied(), spare_bytes / 4).into_iter().map(|stretch| async move {
            let _room = spare.take(stretch.plain_bytes).await;
            let mut found = Vec::new();
            for (block, read) in stretch.blocks.iter().zip(self.cache.get_stretch(&stretch.blocks, Heat::History).await)
            {
                let ranges = &wanted[block];
                let is_most = ranges.iter().map(|(_, range)| range.len()).sum::<usize>() >= block.plain_bytes() / 8 * 7;
                let cut = |bytes: Bytes, range| {
                    if is_most { bytes.slice(range) } else { Bytes::copy_from_slice(&bytes[range]) }
                };
                found.extend(
                    ranges.iter().map(|(at, range)| (*at, read.clone().map(|bytes| cut(bytes, range.clone())))),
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
