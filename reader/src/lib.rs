//! Maps offsets and times to records, through a cache. Needs only read access to the bucket.
//!
//! Invariant: a partition's answer is an unbroken run from the offset asked for, and bytes that fail their checksum
//! are neither served nor cached.

mod aborted;
mod ahead;
mod cache;
mod contents;
mod count;
mod disk;
mod disk_files;
mod disk_index;
mod error;
mod fetch;
mod forecast;
mod load;
mod measure;
mod parked;
mod place;
mod plan;
mod progress;
mod range;
mod retention;
mod shares;
mod space;
mod survey;
mod sweep;
mod tails;
#[cfg(test)]
mod tests;
mod time;
mod walk;

use std::sync::Arc;

pub use aborted::Aborted;
pub use ahead::ReadAhead;
pub use cache::{BlockKey, CacheCounts};
pub use contents::{encode_contents, read_contents};
pub use disk::{DiskCache, DiskError, MIN_DISK_BYTES};
pub use error::ReadError;
pub use fetch::{Fetch, FetchPartition, Fetched, FetchedPartition, Isolation};
pub use load::Blocks;
pub use measure::Dated;
pub use place::Place;
pub use progress::{Progress, Watcher};
pub use range::{Direction, Memory, PartitionCursor, RangeReader, Removed, Round, Sink, Step, Stepped, Times};
pub use shares::{Share, Shares};
use siltlog_manifest::Manifest;
use siltlog_metadata::{BlockInfo, Partition, SegmentId, State, Topic, TopicRef};
use siltlog_segment::Rope;
use siltlog_store::Budget;
pub use survey::{Held, Unreadable};
pub use time::{Found, TimeQuery};
use tokio::sync::Semaphore;
pub use walk::{Walk, batches, batches_in};

use crate::ahead::Window;
use crate::cache::BlockCache;
use crate::parked::Parked;
use crate::range::Decompression;
use crate::tails::Tails;
use crate::walk::Lists;

#[derive(Clone)]
pub struct Reader {
    manifest: Manifest,
    memory_bytes: usize,
    cache: BlockCache,
    lists: Lists,
    /// For the blocks that answers are being cut from, or are waiting in to be sent.
    answers: Budget,
    /// For read-ahead that has not arrived yet.
    ahead: Budget,
    window: Arc<Window>,
    /// Limits how many look-ups by time decompress at once; each may need a large window.
    scans: Arc<Semaphore>,
    decompression: Decompression,
    parked: Parked,
    tails: Tails,
}

impl Reader {
    pub fn new(manifest: Manifest, memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        let cache_bytes = memory_bytes / 2;
        let reader = Self {
            cache: BlockCache::new(manifest.store().clone(), cache_bytes, disk),
            lists: Lists::new(memory_bytes / 32),
            manifest,
            memory_bytes,
            answers: Budget::new(memory_bytes / 3),
            ahead: Budget::new(memory_bytes / 6),
            window: Arc::new(Window { size_bytes: cache_bytes / 2, consumers: Arc::default() }),
            scans: Arc::new(Semaphore::new(2)),
            decompression: Decompression::new(memory_bytes / 6),
            parked: Parked::default(),
            tails: Tails::default(),
        };
        if reader.cache.disk().is_some() {
            reader.manifest.host().spawn(sweep::run(reader.clone()));
        }
        reader
    }

    /// Caches a block that this process is writing, if a consumer is likely to ask for it.
    pub fn offer(&self, segment: SegmentId, position: u64, info: &BlockInfo, bytes: &Rope) {
        if self.tails.has_any(info.batches.iter().map(|batch| batch.topic)) {
            self.cache.insert(BlockKey { segment, position, crc32c: info.crc32c }, bytes);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn cache_counts(&self) -> CacheCounts {
        self.cache.counts()
    }

    /// Finishes writing the disk cache, and stops sweeping it.
    pub async fn close(&self) {
        self.cache.close().await;
    }
}

fn locate<'a>(state: &'a State, topic: &TopicRef, partition: u32) -> Result<(&'a Topic, &'a Partition), ReadError> {
    let found = state.find(topic).ok_or_else(|| ReadError::NoSuchTopic(topic.clone()))?;
    Ok((found, found.partition(partition).ok_or(ReadError::NoSuchPartition)?))
}
