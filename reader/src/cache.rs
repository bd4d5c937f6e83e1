//! Blocks from memory, else from the SSD, else from the bucket.

use std::sync::Arc;

use bytes::Bytes;
use foyer::{Cache, CacheBuilder, CacheProperties, Hint, LruConfig};
use siltlog_manifest::chain::keys;
use siltlog_manifest::state::Block;
use siltlog_manifest::{ClusterId, SegmentId};
use siltlog_segment::{Rope, checksum};
use siltlog_store::Store;

use crate::{DiskCache, ReadError};

#[derive(Clone)]
pub(crate) struct BlockCache {
    memory: Cache<BlockKey, Bytes>,
    below: Arc<Below>,
}

struct Below {
    store: Store,
    cluster: ClusterId,
    disk: Option<DiskCache>,
}

/// Never a slot, whose name can be reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BlockKey {
    pub segment: SegmentId,
    pub position: u64,
    pub crc32c: u32,
}

/// Part of the memory is kept for the tail, so that a long replay cannot push it out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Heat {
    Tail,
    History,
}

const TAIL_SHARE: f64 = 0.25;
/// What an entry costs beside its bytes.
const ENTRY_BYTES: usize = 256;

impl From<&Block> for BlockKey {
    fn from(block: &Block) -> Self {
        Self { segment: block.segment, position: block.position, crc32c: block.crc32c }
    }
}

impl BlockCache {
    pub fn new(store: Store, cluster: ClusterId, memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        let memory = CacheBuilder::new(memory_bytes)
            .with_shards(1)
            .with_eviction_config(LruConfig { high_priority_pool_ratio: TAIL_SHARE })
            .with_weighter(|_: &BlockKey, bytes: &Bytes| bytes.len() + ENTRY_BYTES)
            .build();
        Self { memory, below: Arc::new(Below { store, cluster, disk }) }
    }

    pub fn is_in_memory(&self, block: &Block) -> bool {
        self.memory.contains(&BlockKey::from(block))
    }

    /// Concurrent misses share one read, which goes on even if its callers leave.
    pub async fn get(&self, block: &Arc<Block>, heat: Heat) -> Result<Bytes, ReadError> {
        let load = || {
            let (below, block) = (self.below.clone(), block.clone());
            let hint = if heat == Heat::Tail { Hint::Normal } else { Hint::Low };
            async move { below.load(&block).await.map(|bytes| (bytes, CacheProperties::default().with_hint(hint))) }
        };
        match self.memory.get_or_fetch(&BlockKey::from(&**block), load).await {
            Ok(entry) => Ok(entry.value().clone()),
            Err(error) => {
                Err(error.downcast_ref().cloned().unwrap_or_else(|| ReadError::Unavailable(error.to_string())))
            }
        }
    }

    /// Never waits. A block that the disk has no time for is left out of memory too, so that its first reader puts it in both.
    pub fn insert(&self, key: BlockKey, bytes: &Rope) {
        let disk = match &self.below.disk {
            Some(disk) => match disk.try_reserve(bytes.len()) {
                Some(room) => Some((disk, room)),
                None => return,
            },
            None => None,
        };
        let bytes = bytes.to_bytes();
        if let Some((disk, room)) = disk {
            disk.write_reserved(self.below.cluster, key, &bytes, room);
        }
        self.memory.insert(key, bytes);
    }

    pub async fn close(&self) {
        if let Some(disk) = &self.below.disk {
            disk.close().await;
        }
    }
}

impl Below {
    async fn load(&self, block: &Block) -> Result<Bytes, ReadError> {
        let key = BlockKey::from(block);
        let size_bytes = block.size_bytes as usize;
        if let Some(disk) = &self.disk
            && let Some(bytes) = disk.read(self.cluster, key, size_bytes).await
            && checksum(&bytes) == block.crc32c
        {
            return Ok(bytes);
        }
        let (object, range) = keys::block(block);
        let read = self.store.get_range(&object, range.clone()).await;
        let bytes = read.map_err(|error| ReadError::Unavailable(error.to_string()))?;
        let bytes = bytes.ok_or_else(|| ReadError::damaged(block, "it is missing"))?;
        if bytes.len() != size_bytes {
            return Err(ReadError::damaged(block, format_args!("it ends before byte {}", range.end)));
        }
        if checksum(&bytes) != block.crc32c {
            return Err(ReadError::damaged(block, format_args!("bytes {range:?} fail their checksum")));
        }
        // A small body can be a slice of a large receive buffer, all of which the cache would keep alive.
        let bytes = if size_bytes < 256 << 10 { Bytes::copy_from_slice(&bytes) } else { bytes };
        if let Some(disk) = &self.disk {
            disk.write(self.cluster, key, &bytes).await;
        }
        Ok(bytes)
    }
}
