//! Where a pass gets its batches. It reads a partition up to three times, and a small one lies in blocks that it shares
//! with thousands of others, in dozens of segments. So small partitions are read in groups, block by block, and kept.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use siltlog_metadata::Extent;
use siltlog_reader::{BlockKey, ReadError};

use super::Dirty;
use crate::Compactor;
use crate::feed::{EXTENT_BYTES, Feed, leaves, load};

pub(super) struct Source<'a> {
    compactor: &'a Compactor,
    /// By block and position.
    kept: BTreeMap<(BlockKey, u32), Result<Bytes, ReadError>>,
}

impl<'a> Source<'a> {
    /// For as many of the first `partitions` as fit in memory together, or else for one. Returns how many.
    pub async fn new(compactor: &'a Compactor, partitions: &[Dirty]) -> (Self, usize) {
        let (state, room_bytes) = (compactor.manifest.snapshot(), compactor.options.memory_bytes / 8);
        let (mut wanted, mut size_bytes, mut count) = (Vec::new(), 0, 0);
        for dirty in partitions {
            if let Some(partition) = state.any_partition(dirty.part.0, dirty.part.1) {
                size_bytes += partition.totals().batch_bytes as usize + EXTENT_BYTES / 2 * partition.extents().count();
                if size_bytes > room_bytes {
                    break;
                }
                let mut walk = compactor.reader.walk(partition, 0);
                // The pass meets a list that cannot be read again, and says so.
                while let Ok(Some(leaf)) = walk.next_where(0, |extent| !extent.is_fresh()).await {
                    wanted.push(leaf);
                }
            }
            count += 1;
        }
        let loaded = load(&compactor.reader, wanted, room_bytes).await;
        let kept = loaded.into_iter().map(|(leaf, bytes)| (key(&leaf), bytes)).collect();
        (Self { compactor, kept }, count.max(1))
    }

    /// The leaves of `extent` that overlap `offsets`.
    pub async fn feed(&self, extent: &Extent, offsets: Range<i64>) -> Result<Feed, ReadError> {
        let reader = &self.compactor.reader;
        let mut leaves = leaves(reader, [(extent, offsets.start)]).await?.concat();
        leaves.retain(|leaf| leaf.offsets.start < offsets.end);
        Ok(match leaves.iter().map(|leaf| Some((leaf.clone(), self.kept.get(&key(leaf))?.clone()))).collect() {
            Some(ready) => Feed::of(reader, ready),
            // The keys have most of the memory.
            None => Feed::new(reader, leaves, (self.compactor.options.memory_bytes / 32).min(32 << 20)),
        })
    }
}

fn key(leaf: &Extent) -> (BlockKey, u32) {
    (BlockKey::from(&*leaf.block), leaf.bytes.start)
}
