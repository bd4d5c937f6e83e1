//! Where the cleaner gets its batches. It reads a partition up to three times, and a small partition lies in blocks
//! that it shares with thousands of others, in dozens of segments. So small partitions are read in groups, block by
//! block, and cached.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use siltlog_metadata::{Extent, Offset};
use siltlog_reader::{BlockKey, ReadError};

use super::PartitionToClean;
use crate::Compactor;
use crate::prefetch::{EXTENT_OVERHEAD_BYTES, LeafReader, leaves, load};

/// The batches of a group of partitions, from memory if they fit there and otherwise from the store.
pub(super) struct BatchSource<'a> {
    compactor: &'a Compactor,
    /// The bytes of each leaf, by its block and its position in that block.
    cached: BTreeMap<(BlockKey, u32), Result<Bytes, ReadError>>,
}

impl<'a> BatchSource<'a> {
    /// Loads as many of the first `partitions` as fit in memory together. Returns how many partitions the source is
    /// for, which is at least one even if none fitted.
    pub async fn new(compactor: &'a Compactor, partitions: &[PartitionToClean]) -> (Self, usize) {
        let (state, room_bytes) = (compactor.manifest.snapshot(), compactor.options.memory_bytes / 8);
        let (mut wanted, mut size_bytes, mut count) = (Vec::new(), 0, 0);
        for dirty in partitions {
            if let Some(partition) = state.any_partition(dirty.partition_id.0, dirty.partition_id.1) {
                if size_bytes + partition.totals().batch_bytes as usize > room_bytes {
                    break;
                }
                let (mut walk, count_before) = (compactor.reader.walk(partition, Offset::ZERO), wanted.len());
                // An error is ignored here, because the scan will meet the same list and report it.
                while size_bytes <= room_bytes
                    && let Ok(Some(leaf)) = walk.next_where(0, |extent| !extent.is_fresh()).await
                {
                    // Repacked batches take more memory than their produced size says.
                    size_bytes += wanted.push_mut(leaf).bytes.len() + EXTENT_OVERHEAD_BYTES / 2;
                }
                if size_bytes > room_bytes {
                    wanted.truncate(count_before);
                    break;
                }
            }
            count += 1;
        }
        let loaded = load(&compactor.reader, wanted, room_bytes).await;
        let cached = loaded.into_iter().map(|(leaf, bytes)| (cache_key(&leaf), bytes)).collect();
        (Self { compactor, cached }, count.max(1))
    }

    /// Reads the leaves of `extent` that overlap `offsets`.
    pub async fn read(&self, extent: &Extent, offsets: Range<Offset>) -> Result<LeafReader, ReadError> {
        let reader = &self.compactor.reader;
        let mut leaves = leaves(reader, [(extent, offsets.start)]).await?.concat();
        leaves.retain(|leaf| leaf.offsets.start < offsets.end);
        Ok(match leaves.iter().map(|leaf| Some((leaf.clone(), self.cached.get(&cache_key(leaf))?.clone()))).collect() {
            Some(ready) => LeafReader::preloaded(reader, ready),
            // The window is small, because the offset map has most of the memory.
            None => LeafReader::new(reader, leaves, (self.compactor.options.memory_bytes / 32).min(32 << 20)),
        })
    }
}

fn cache_key(leaf: &Extent) -> (BlockKey, u32) {
    (BlockKey::from(&*leaf.block), leaf.bytes.start)
}
