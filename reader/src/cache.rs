//! The block cache. A block comes from memory, or else from the disk cache, or else from the bucket. Only memory holds
//! blocks decompressed.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foyer::{Cache, CacheBuilder, CacheProperties, Hint, LruConfig};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, Shared, join_all, ready};
use parking_lot::Mutex;
use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::{self, Object};
use siltlog_metadata::{Block, Marker};
use siltlog_segment::{Batch, Rope, checksum};
use siltlog_store::{RangeBytes, Store};
use tokio::sync::Semaphore;

use crate::block_form::BlockForm;
use crate::{BlockKey, DiskCache, ReadError};

/// The memory tier of the cache, in front of a [`BlockLoader`].
#[derive(Clone)]
pub(crate) struct BlockCache {
    memory: Cache<MemoryKey, Bytes>,
    loader: Arc<BlockLoader>,
}

type MemoryKey = (BlockKey, BlockForm);

/// Loads the blocks that are not in memory, from the disk cache or the bucket.
struct BlockLoader {
    store: Store,
    disk: Option<DiskCache>,
    /// The blocks that some caller has claimed and is loading.
    loading: Mutex<BTreeSet<MemoryKey>>,
    counts: Mutex<CacheCounts>,
    /// Limits how many repacked blocks are decoded at once, because that takes several times a block's size, which no
    /// budget counts.
    unpack_permits: Semaphore,
}

/// Counts look-ups of blocks, including those of read-ahead. A block that is already being loaded counts as a hit in
/// memory.
#[derive(Debug, Default, Clone, Copy)]
pub struct CacheCounts {
    pub memory_hits: u64,
    pub memory_misses: u64,
    pub disk_hits: u64,
    pub disk_misses: u64,
}

/// Blocks that are adjacent in one object, and so can be read with one request. A commit holds the inline segments of
/// many writers, so there the blocks may have gaps between them.
#[derive(Default)]
pub(crate) struct BlockGroup {
    pub blocks: Vec<Arc<Block>>,
    pub plain_bytes: usize,
}

/// One GET that several blocks share. It is sent only when one of them turns out not to be in the disk cache.
#[derive(Clone)]
struct SharedGet {
    ranges: Arc<[Range<u64>]>,
    answer: Shared<BoxFuture<'static, Result<Option<SharedRanges>, ReadError>>>,
}

/// The result of a [`SharedGet`], with one element for each of its ranges.
type SharedRanges = Arc<[RangeBytes]>;

/// Marks a block as being loaded until it is dropped, which keeps the block out of other consumers' requests.
struct LoadClaim(Arc<BlockLoader>, MemoryKey);

/// Whether a block is at the end of its partition or further back. Part of the memory is kept for the tail, so that a
/// long replay cannot evict it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CachePriority {
    Tail,
    History,
}

const TAIL_SHARE: f64 = 0.25;
/// The memory that a cache entry takes in addition to its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 256;
/// A group takes no block that begins this far after its first.
const MAX_GROUP_SPAN_BYTES: u64 = 4 << 20;
/// The largest gap between blocks that one request to a commit reads over.
const MAX_GAP_BYTES: u64 = 512 << 10;
/// A group takes no more blocks once they decompress to this much.
const MAX_GROUP_PLAIN_BYTES: usize = 16 << 20;

impl BlockCache {
    pub fn new(store: Store, memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        let memory = CacheBuilder::new(memory_bytes)
            .with_shards(1)
            .with_eviction_config(LruConfig { high_priority_pool_ratio: TAIL_SHARE })
            .with_weighter(|_: &MemoryKey, bytes: &Bytes| bytes.len() + ENTRY_OVERHEAD_BYTES)
            .build();
        let unpack_permits = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from));
        Self {
            memory,
            loader: Arc::new(BlockLoader {
                store,
                disk,
                loading: Mutex::default(),
                counts: Mutex::default(),
                unpack_permits,
            }),
        }
    }

    pub fn counts(&self) -> CacheCounts {
        *self.loader.counts.lock()
    }

    pub fn disk(&self) -> Option<&DiskCache> {
        self.loader.disk.as_ref()
    }

    /// Whether the block needs no I/O. A marker that is not sealed needs none, since it is built from its extent.
    pub fn is_in_memory(&self, block: &Block, form: BlockForm) -> bool {
        block.marker().is_some() || self.memory.contains(&(BlockKey::from(block), form))
    }

    /// Returns the block's decompressed bytes.
    pub async fn get(&self, block: &Arc<Block>, priority: CachePriority) -> Result<Bytes, ReadError> {
        self.get_group(std::slice::from_ref(block), BlockForm::Plain, priority).await.remove(0)
    }

    /// Returns one result for each block of a [`BlockGroup`]. The reads begin at once, and continue even if the future
    /// is dropped. Concurrent misses of a block share one read.
    pub fn get_group(
        &self,
        blocks: &[Arc<Block>],
        form: BlockForm,
        priority: CachePriority,
    ) -> impl Future<Output = Vec<Result<Bytes, ReadError>>> + use<> {
        let claim = |block: &Arc<Block>| {
            let key = (BlockKey::from(&**block), form);
            let is_ours = !self.is_in_memory(block, form) && self.loader.loading.lock().insert(key);
            is_ours.then(|| LoadClaim(self.loader.clone(), key))
        };
        let claims: Vec<_> = blocks.iter().map(claim).collect();
        let claimed =
            Vec::from_iter(blocks.iter().zip(&claims).filter(|(_, claim)| claim.is_some()).map(|(block, _)| &**block));
        {
            let mut counts = self.loader.counts.lock();
            counts.memory_hits += (blocks.len() - claimed.len()) as u64;
            counts.memory_misses += claimed.len() as u64;
        }
        let request = (!claimed.is_empty()).then(|| self.loader.request(&claimed));
        let hint = if priority == CachePriority::Tail { Hint::Normal } else { Hint::Low };
        let reads = blocks.iter().zip(claims).map(|(block, claim)| {
            if let Some(marker @ Marker { producer_id, commits, time_ms, .. }) = block.marker() {
                return Either::Left(ready(Ok(Batch::marker(producer_id, marker.producer_epoch(), commits, time_ms))));
            }
            let load = || {
                let (loader, block) = (self.loader.clone(), block.clone());
                let request = request.clone().filter(|_| claim.is_some());
                async move {
                    let _claim = claim;
                    let request = request.unwrap_or_else(|| loader.request(&[&block]));
                    loader
                        .load(&block, form, request)
                        .await
                        .map(|bytes| (bytes, CacheProperties::default().with_hint(hint)))
                }
            };
            Either::Right(self.memory.get_or_fetch(&(BlockKey::from(&**block), form), load).map(|entry| match entry {
                Ok(entry) => Ok(entry.value().clone()),
                Err(error) => {
                    Err(error.downcast_ref().cloned().unwrap_or_else(|| ReadError::Unavailable(error.to_string())))
                }
            }))
        });
        join_all(reads.collect::<Vec<_>>())
    }

    /// Caches a block without waiting. If the disk's queue is full, the block is left out of memory too, so that its
    /// first reader puts it in both tiers.
    pub fn insert(&self, key: BlockKey, bytes: &Rope) {
        let disk = match &self.loader.disk {
            Some(disk) => match disk.try_reserve(bytes.len()) {
                Some(grant) => Some((disk, grant)),
                None => return,
            },
            None => None,
        };
        let bytes = bytes.to_bytes();
        if let Some((disk, grant)) = disk {
            disk.write_reserved(key, &bytes, grant);
        }
        self.memory.insert((key, BlockForm::Plain), bytes);
    }

    pub fn clear_memory(&self) {
        // The library's `clear` goes on counting the entries' sizes, which would leave the cache with no room.
        self.memory.evict_all();
    }

    pub async fn close(&self) {
        if let Some(disk) = &self.loader.disk {
            disk.close().await;
        }
    }
}

impl BlockGroup {
    /// Sorts blocks into as few groups as it can, each of which decompresses to about `plain_bytes` at most.
    pub fn gather<'a>(blocks: impl IntoIterator<Item = &'a Arc<Block>>, plain_bytes: usize) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        let mut blocks: Vec<_> = blocks.into_iter().collect();
        blocks.sort_by_key(|block| (Object::of(block), keys::block_range(block).start));
        for block in blocks {
            match groups.last_mut().filter(|last| last.can_add(block) && last.plain_bytes < plain_bytes) {
                Some(last) => last.push(block),
                None => groups.push_mut(Self::default()).push(block),
            }
        }
        groups
    }

    /// Whether `block` can be read with the same request as the blocks so far.
    pub fn can_add(&self, block: &Block) -> bool {
        let Some((first, last)) = self.blocks.first().zip(self.blocks.last()) else { return true };
        let (object, start) = (Object::of(block), keys::block_range(block).start);
        let max_gap_bytes = if matches!(object, Object::Commit(_)) { MAX_GAP_BYTES } else { 0 };
        object == Object::of(last)
            && start.checked_sub(keys::block_range(last).end).is_some_and(|gap_bytes| gap_bytes <= max_gap_bytes)
            && start - keys::block_range(first).start < MAX_GROUP_SPAN_BYTES
            && self.plain_bytes < MAX_GROUP_PLAIN_BYTES
    }

    pub fn push(&mut self, block: &Arc<Block>) {
        self.plain_bytes += block.plain_bytes();
        self.blocks.push(block.clone());
    }
}

impl BlockLoader {
    /// Prepares a GET for `blocks`, which must be in order within one object. Nothing is sent until it is awaited.
    fn request(&self, blocks: &[&Block]) -> SharedGet {
        let (store, (key, _)) = (self.store.clone(), keys::block(blocks[0]));
        let ranges: Arc<[_]> = blocks.iter().map(|block| keys::block_range(block)).collect();
        let wanted = ranges.clone();
        let answer = async move {
            let results = store.get_ranges(&key, &wanted, checksum).await;
            Ok(results.map_err(|error| ReadError::Unavailable(error.to_string()))?.map(SharedRanges::from))
        };
        SharedGet { ranges, answer: answer.boxed().shared() }
    }

    /// Loads a block and brings it into `form`.
    async fn load(&self, block: &Arc<Block>, form: BlockForm, request: SharedGet) -> Result<Bytes, ReadError> {
        let stored = self.load_stored(block, request).await?;
        if block.plain_bytes.is_none() && form == BlockForm::Plain {
            return Ok(stored);
        }
        let _permit = if block.is_repacked { self.unpack_permits.acquire().await.ok() } else { None };
        let block = block.clone();
        self.store.host().offload(move || form.decode(&block, stored)).await
    }

    /// Loads a block as it is stored. A block from the bucket is checked against its checksum and then written to the
    /// disk cache.
    async fn load_stored(&self, block: &Block, request: SharedGet) -> Result<Bytes, ReadError> {
        let key = BlockKey::from(block);
        let size_bytes = block.size_bytes as usize;
        if let Some(disk) = &self.disk
            && let Some(bytes) = disk.read(key).await
        {
            self.counts.lock().disk_hits += 1;
            return Ok(bytes);
        }
        self.counts.lock().disk_misses += u64::from(self.disk.is_some());
        let range = keys::block_range(block);
        let at = request.ranges.partition_point(|requested| requested.start < range.start);
        let RangeBytes { bytes, checksum } =
            request.answer.await?.ok_or_else(|| ReadError::damaged(block, "it is missing"))?[at].clone();
        if bytes.len() < size_bytes {
            return Err(ReadError::damaged(block, format_args!("it ends before byte {}", range.end)));
        }
        if checksum != block.crc32c && Guard::ChecksBlocks.is_on() {
            return Err(ReadError::damaged(block, format_args!("bytes {range:?} fail their checksum")));
        }
        if let Some(disk) = &self.disk {
            disk.write(key, &bytes).await;
        }
        Ok(bytes)
    }
}

impl Drop for LoadClaim {
    fn drop(&mut self) {
        self.0.loading.lock().remove(&self.1);
    }
}
