//! Maps offsets and times to records, through a cache. Needs only read access to the bucket.
//!
//! Invariant: a partition's answer is an unbroken run from the requested offset, and bytes that fail their checksum are
//! neither served nor cached.

mod aborted;
mod answer;
mod block_form;
mod block_key;
mod cache;
mod contents;
mod count;
mod disk;
mod disk_sweep;
mod erased;
mod erasure_watch;
mod error;
mod fetch;
mod forecast;
mod key_index;
mod load;
mod measure;
mod offset_spec;
mod plan;
mod progress;
mod range;
mod read_ahead;
mod retention;
mod shares;
mod tailed_topics;
#[cfg(test)]
mod tests;
mod time;
mod visit;
mod waiters;
mod walk;

use std::sync::Arc;

pub use aborted::AbortedTransactions;
pub use answer::FetchedPartition;
pub use block_key::BlockKey;
pub use cache::CacheCounts;
pub use contents::{encode_contents, ends_in_contents, read_contents};
pub use disk::{DiskCache, DiskError, MIN_DISK_BYTES};
pub use error::ReadError;
pub use fetch::{Fetch, FetchPartition, Fetched, Isolation};
pub use key_index::{
    BlockFilter, BlockKeys, IndexedSchema, KeyDecoding, KeyDirectory, KeyIndexBuilder, KeyIndexCheck, KeyLookup,
};
pub use load::LoadedBlocks;
pub use measure::BatchTime;
pub use offset_spec::OffsetSpec;
pub use progress::{Progress, ProgressCallback};
pub use range::{
    Direction, KeySearch, LeafExaminer, PartitionCursor, RangeReader, RecordSink, RoundOutcome, ScanGrant, StepOutcome,
    StepRequest, TimeRange, TrimmedPartition, UnsearchedRange,
};
pub use read_ahead::ReadAhead;
pub use shares::{FetchShares, PartitionShare};
use siltlog_manifest::Manifest;
use siltlog_metadata::{BlockInfo, Partition, SegmentId, State, Topic, TopicId, TopicRef};
use siltlog_segment::Rope;
use siltlog_store::Budget;
pub use time::{TimeQuery, TimestampAndOffset};
use tokio::sync::Semaphore;
pub use visit::{PartitionExtent, UnreadablePage};
pub use walk::{ExtentWalker, batches, batches_in};

use crate::cache::BlockCache;
use crate::erasure_watch::ErasureWatch;
use crate::range::DecompressionBudget;
use crate::read_ahead::ReadAheadLimit;
use crate::tailed_topics::TailedTopics;
use crate::waiters::FetchWaiters;
use crate::walk::ListCache;

/// Reads records from the log. Clones share their caches and their budgets of memory.
#[derive(Clone)]
pub struct Reader {
    manifest: Manifest,
    memory_bytes: usize,
    cache: BlockCache,
    lists: ListCache,
    /// Bounds the blocks that answers are being built from, or that answers hold until they are sent.
    answer_budget: Budget,
    /// Bounds the read-ahead that has been requested and has not arrived yet.
    read_ahead_budget: Budget,
    read_ahead_limit: Arc<ReadAheadLimit>,
    /// Limits how many look-ups by time decompress at once, because each decoder may need a large window.
    time_search_permits: Arc<Semaphore>,
    decompression: DecompressionBudget,
    waiters: FetchWaiters,
    tailed_topics: TailedTopics,
    erasure_watch: ErasureWatch,
}

impl Reader {
    /// Divides `memory_bytes` among the caches and budgets. With a disk cache, it also starts the task that sweeps it.
    pub fn new(manifest: Manifest, memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        let cache_bytes = memory_bytes / 2;
        let cache = BlockCache::new(manifest.store().clone(), cache_bytes, disk);
        let reader = Self {
            erasure_watch: ErasureWatch::start(&manifest, cache.clone()),
            cache,
            lists: ListCache::new(memory_bytes / 32),
            manifest,
            memory_bytes,
            answer_budget: Budget::new(memory_bytes / 3),
            read_ahead_budget: Budget::new(memory_bytes / 6),
            read_ahead_limit: Arc::new(ReadAheadLimit { size_bytes: cache_bytes / 2, consumers: Arc::default() }),
            time_search_permits: Arc::new(Semaphore::new(2)),
            decompression: DecompressionBudget::new(memory_bytes / 6),
            waiters: FetchWaiters::default(),
            tailed_topics: TailedTopics::default(),
        };
        if reader.cache.disk().is_some() {
            reader.manifest.host().spawn(disk_sweep::run(reader.clone()));
        }
        reader
    }

    /// Caches a block that this process is writing, if a consumer is likely to ask for it.
    pub fn cache_written_block(&self, segment: SegmentId, position: u64, info: &BlockInfo, bytes: &Rope) {
        if self.tailed_topics.has_any(info.batches.iter().map(|batch| batch.topic)) {
            self.cache.insert(BlockKey { segment, position, crc32c: info.crc32c }, bytes);
        }
    }

    /// Catches up with the chain, and returns the partition as it is now. An object that could not be read may have
    /// been replaced there.
    pub async fn latest_partition(&self, topic: TopicId, index: u32) -> Result<Partition, ReadError> {
        Ok(locate(&*self.manifest.sync().await?, &TopicRef::Id(topic), index)?.1.clone())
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

/// Finds a topic and one of its partitions in `state`.
fn locate<'a>(state: &'a State, topic: &TopicRef, partition: u32) -> Result<(&'a Topic, &'a Partition), ReadError> {
    let found = state.find(topic).ok_or_else(|| ReadError::NoSuchTopic(topic.clone()))?;
    Ok((found, found.partition(partition).ok_or(ReadError::NoSuchPartition)?))
}
