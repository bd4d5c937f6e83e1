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
mod error;
mod fetch;
mod load;
mod measure;
mod place;
mod plan;
mod progress;
mod retention;
mod shares;
mod survey;
#[cfg(test)]
mod tests;
mod time;
mod walk;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::state::{BlockInfo, Partition, State, Topic, TopicRef};
use siltlog_manifest::{Manifest, SegmentId, TopicId};
use siltlog_segment::Rope;
use siltlog_store::Budget;
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub use aborted::Aborted;
pub use ahead::ReadAhead;
pub use cache::BlockKey;
pub use contents::{encode_contents, read_contents};
pub use disk::{DiskCache, DiskError, MIN_DISK_BYTES};
pub use error::ReadError;
pub use fetch::{Fetch, Fetched, Isolation, Part, Want};
pub use load::Blocks;
pub use measure::Dated;
pub use place::Place;
pub use progress::{Progress, Watcher};
pub use shares::{Share, Shares};
pub use survey::{Held, Unreadable};
pub use time::{Found, TimeQuery};
pub use walk::{Walk, batches, batches_in};

use crate::ahead::Window;
use crate::cache::BlockCache;
use crate::walk::Lists;

#[derive(Clone)]
pub struct Reader {
    manifest: Manifest,
    cache: BlockCache,
    lists: Lists,
    /// For the blocks that answers are being cut from, or are waiting in to be sent.
    answers: Budget,
    /// For read-ahead that has not arrived yet.
    ahead: Budget,
    window: Arc<Window>,
    /// Limits how many look-ups by time decompress at once; each may need a large window.
    scans: Arc<Semaphore>,
    /// When a consumer was last at the end of each topic.
    tailed: Arc<Mutex<BTreeMap<TopicId, Instant>>>,
}

/// For this long after a consumer was at a topic's end, its new blocks are cached as they are written.
const TAIL_MEMORY: Duration = Duration::from_secs(60);

impl Reader {
    pub fn new(manifest: Manifest, memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        let cache_bytes = memory_bytes / 2;
        Self {
            cache: BlockCache::new(manifest.store().clone(), manifest.cluster(), cache_bytes, disk),
            lists: Lists::new(memory_bytes / 32),
            manifest,
            answers: Budget::new(memory_bytes / 3),
            ahead: Budget::new(memory_bytes / 6),
            window: Arc::new(Window { size_bytes: cache_bytes / 2, consumers: Arc::default() }),
            scans: Arc::new(Semaphore::new(2)),
            tailed: Arc::default(),
        }
    }

    /// Caches a block that this process is writing, if a consumer is likely to ask for it.
    pub fn offer(&self, segment: SegmentId, position: u64, info: &BlockInfo, bytes: &Rope) {
        let is_wanted = {
            let mut tailed = self.tailed.lock();
            tailed.retain(|_, at| at.elapsed() < TAIL_MEMORY);
            info.batches.iter().any(|batch| tailed.contains_key(&batch.topic))
        };
        if is_wanted {
            self.cache.insert(BlockKey { segment, position, crc32c: info.crc32c }, bytes);
        }
    }

    /// Finishes writing the disk cache.
    pub async fn close(&self) {
        self.cache.close().await;
    }
}

fn locate<'a>(state: &'a State, topic: &TopicRef, partition: u32) -> Result<(&'a Topic, &'a Partition), ReadError> {
    let found = state.find(topic).ok_or_else(|| ReadError::NoSuchTopic(topic.clone()))?;
    Ok((found, found.partition(partition).ok_or(ReadError::NoSuchPartition)?))
}
