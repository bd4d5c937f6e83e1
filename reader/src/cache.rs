//! Blocks from memory, else from the SSD, else from the bucket. Only memory holds them decompressed.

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
use siltlog_metadata::{Block, Marker, SegmentId};
use siltlog_segment::{Batch, Rope, checksum, decompress_block};
use siltlog_store::{Piece, Store};

use crate::{DiskCache, ReadError};

#[derive(Clone)]
pub(crate) struct BlockCache {
    memory: Cache<BlockKey, Bytes>,
    below: Arc<Below>,
}

struct Below {
    store: Store,
    disk: Option<DiskCache>,
    loading: Mutex<BTreeSet<BlockKey>>,
    counts: Mutex<CacheCounts>,
}

/// Look-ups of blocks, those of read-ahead included. One that is already on its way counts as a hit in memory.
#[derive(Debug, Default, Clone, Copy)]
pub struct CacheCounts {
    pub memory_hits: u64,
    pub memory_misses: u64,
    pub disk_hits: u64,
    pub disk_misses: u64,
}

/// Blocks that lie one after another in an object, and can be had with one request. In a commit, where the segments of
/// many writers ride, there may be others between them.
#[derive(Default)]
pub(crate) struct Stretch {
    pub blocks: Vec<Arc<Block>>,
    pub plain_bytes: usize,
}

/// One GET, sent when the first of the blocks in it turns out not to be on the SSD.
#[derive(Clone)]
struct Request {
    ranges: Arc<[Range<u64>]>,
    answer: Shared<BoxFuture<'static, Result<Option<Pieces>, ReadError>>>,
}

/// One for each range.
type Pieces = Arc<[Piece]>;

/// Keeps a block out of other consumers' requests while it is on its way.
struct Claim(Arc<Below>, BlockKey);

/// Never a slot, whose name can be reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockKey {
    pub(crate) segment: SegmentId,
    pub(crate) position: u64,
    pub(crate) crc32c: u32,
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
const STRETCH_BYTES: u64 = 4 << 20;
const GAP_BYTES: u64 = 512 << 10;
const STRETCH_PLAIN_BYTES: usize = 16 << 20;

impl From<&Block> for BlockKey {
    fn from(block: &Block) -> Self {
        Self { segment: block.segment, position: block.position, crc32c: block.crc32c }
    }
}

impl BlockCache {
    pub fn new(store: Store, memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        let memory = CacheBuilder::new(memory_bytes)
            .with_shards(1)
            .with_eviction_config(LruConfig { high_priority_pool_ratio: TAIL_SHARE })
            .with_weighter(|_: &BlockKey, bytes: &Bytes| bytes.len() + ENTRY_BYTES)
            .build();
        Self { memory, below: Arc::new(Below { store, disk, loading: Mutex::default(), counts: Mutex::default() }) }
    }

    pub fn counts(&self) -> CacheCounts {
        *self.below.counts.lock()
    }

    pub fn disk(&self) -> Option<&DiskCache> {
        self.below.disk.as_ref()
    }

    pub fn is_in_memory(&self, block: &Block) -> bool {
        block.marker().is_some() || self.memory.contains(&BlockKey::from(block))
    }

    pub async fn get(&self, block: &Arc<Block>, heat: Heat) -> Result<Bytes, ReadError> {
        self.get_stretch(std::slice::from_ref(block), heat).await.remove(0)
    }

    /// One result for each block of a [`Stretch`]. The reads begin at once, and go on even if the caller leaves.
    /// Concurrent misses share one.
    pub fn get_stretch(
        &self,
        blocks: &[Arc<Block>],
        heat: Heat,
    ) -> impl Future<Output = Vec<Result<Bytes, ReadError>>> + use<> {
        let claim = |block: &Arc<Block>| {
            let key = BlockKey::from(&**block);
            let is_ours = !self.is_in_memory(block) && self.below.loading.lock().insert(key);
            is_ours.then(|| Claim(self.below.clone(), key))
        };
        let claims: Vec<_> = blocks.iter().map(claim).collect();
        let claimed =
            Vec::from_iter(blocks.iter().zip(&claims).filter(|(_, claim)| claim.is_some()).map(|one| &**one.0));
        {
            let mut counts = self.below.counts.lock();
            counts.memory_hits += (blocks.len() - claimed.len()) as u64;
            counts.memory_misses += claimed.len() as u64;
        }
        let request = (!claimed.is_empty()).then(|| self.below.request(&claimed));
        let hint = if heat == Heat::Tail { Hint::Normal } else { Hint::Low };
        let reads = blocks.iter().zip(claims).map(|(block, claim)| {
            if let Some(Marker { producer_id, producer_epoch, commits, time_ms }) = block.marker() {
                return Either::Left(ready(Ok(Batch::marker(producer_id, producer_epoch as i16, commits, time_ms))));
            }
            let load = || {
                let (below, block) = (self.below.clone(), block.clone());
                let request = request.clone().filter(|_| claim.is_some());
                async move {
                    let _claim = claim;
                    let request = request.unwrap_or_else(|| below.request(&[&block]));
                    below.load(&block, request).await.map(|bytes| (bytes, CacheProperties::default().with_hint(hint)))
                }
            };
            Either::Right(self.memory.get_or_fetch(&BlockKey::from(&**block), load).map(|entry| match entry {
                Ok(entry) => Ok(entry.value().clone()),
                Err(error) => {
                    Err(error.downcast_ref().cloned().unwrap_or_else(|| ReadError::Unavailable(error.to_string())))
                }
            }))
        });
        join_all(reads.collect::<Vec<_>>())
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
            disk.write_reserved(key, &bytes, room);
        }
        self.memory.insert(key, bytes);
    }

    pub async fn close(&self) {
        if let Some(disk) = &self.below.disk {
            disk.close().await;
        }
    }
}

impl Stretch {
    /// Gathers blocks into as few requests as it can that each decompress to about `plain_bytes` at most.
    pub fn gather<'a>(blocks: impl IntoIterator<Item = &'a Arc<Block>>, plain_bytes: usize) -> Vec<Self> {
        let mut stretches: Vec<Self> = Vec::new();
        let mut blocks: Vec<_> = blocks.into_iter().collect();
        blocks.sort_by_key(|block| (Object::of(block), keys::place(block).start));
        for block in blocks {
            match stretches.last_mut().filter(|last| last.takes(block) && last.plain_bytes < plain_bytes) {
                Some(last) => last.push(block),
                None => stretches.push_mut(Self::default()).push(block),
            }
        }
        stretches
    }

    pub fn takes(&self, block: &Block) -> bool {
        let Some((first, last)) = self.blocks.first().zip(self.blocks.last()) else { return true };
        let (object, start) = (Object::of(block), keys::place(block).start);
        let max_gap_bytes = if matches!(object, Object::Commit(_)) { GAP_BYTES } else { 0 };
        object == Object::of(last)
            && start.checked_sub(keys::place(last).end).is_some_and(|gap_bytes| gap_bytes <= max_gap_bytes)
            && start - keys::place(first).start < STRETCH_BYTES
            && self.plain_bytes < STRETCH_PLAIN_BYTES
    }

    pub fn push(&mut self, block: &Arc<Block>) {
        self.plain_bytes += block.plain_bytes();
        self.blocks.push(block.clone());
    }
}

impl Below {
    /// The blocks lie in one object, in order.
    fn request(&self, blocks: &[&Block]) -> Request {
        let (store, (key, _)) = (self.store.clone(), keys::block(blocks[0]));
        let ranges: Arc<[_]> = blocks.iter().map(|block| keys::place(block)).collect();
        let wanted = ranges.clone();
        let answer = async move {
            let pieces = store.get_pieces(&key, &wanted, checksum).await;
            Ok(pieces.map_err(|error| ReadError::Unavailable(error.to_string()))?.map(Pieces::from))
        };
        Request { ranges, answer: answer.boxed().shared() }
    }

    async fn load(&self, block: &Arc<Block>, request: Request) -> Result<Bytes, ReadError> {
        let stored = self.load_stored(block, request).await?;
        let Some(plain_bytes) = block.plain_bytes else { return Ok(stored) };
        let plain = self.store.host().offload(move || decompress_block(&stored, plain_bytes as usize)).await;
        plain.map(Bytes::from).map_err(|error| ReadError::damaged(block, error))
    }

    async fn load_stored(&self, block: &Block, request: Request) -> Result<Bytes, ReadError> {
        let key = BlockKey::from(block);
        let size_bytes = block.size_bytes as usize;
        if let Some(disk) = &self.disk
            && let Some(bytes) = disk.read(key).await
        {
            self.counts.lock().disk_hits += 1;
            return Ok(bytes);
        }
        self.counts.lock().disk_misses += u64::from(self.disk.is_some());
        let range = keys::place(block);
        let at = request.ranges.partition_point(|one| one.start < range.start);
        let Piece { bytes, checksum } =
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

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.loading.lock().remove(&self.1);
    }
}
