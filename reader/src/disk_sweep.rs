//! Deletes removed records from the disk cache.
//!
//! A sweep compares the cached blocks with the state, and not with the changes to it, so it also finds what was removed
//! while the node was down. A block is deleted once the state no longer refers to its object, or if it holds records of
//! a purged topic. That covers erased records too, once the compactor has rewritten their segments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Block, BlockLocation, Offset, Sealed, SegmentId, State, TopicId};
use tokio::time::{Instant, sleep, timeout};

use crate::block_key::BlockKey;
use crate::{DiskCache, PartitionExtent, ReadError, Reader, read_contents};

/// The background task that sweeps one disk cache.
struct Sweeper<'a> {
    reader: &'a Reader,
    disk: &'a DiskCache,
    /// Which topics have records in each block, for the cached segments that several topics share and that have dead
    /// bytes.
    block_topics: BTreeMap<SegmentId, BlockTopics>,
}

/// Pairs of a block and a topic that has records in it.
type BlockTopics = BTreeSet<(BlockKey, TopicId)>;

/// The state's references to the objects that have blocks in the cache.
#[derive(Default)]
struct References {
    /// The live bytes of each block of a fresh segment, and its size.
    fresh: BTreeMap<BlockKey, (u64, u64)>,
    /// The live batch bytes of each sealed segment.
    sealed: BTreeMap<SegmentId, (u64, Arc<Sealed>)>,
    pages: BTreeSet<SegmentId>,
}

const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A sweep goes through the whole index, so the pause after it is this many times as long as the sweep took.
const PAUSE_RATIO: u32 = 200;

/// Sweeps the disk cache until the reader is closed.
pub(crate) async fn run(reader: Reader) {
    let Some(disk) = reader.cache.disk() else { return };
    tokio::select! {
        () = disk.closed() => {}
        () = Sweeper { reader: &reader, disk, block_topics: BTreeMap::new() }.sweep_forever() => {}
    }
}

impl Sweeper<'_> {
    async fn sweep_forever(mut self) {
        let (mut cached, mut last_swept) = (self.disk.keys(), None);
        let mut erasures = self.reader.erasure_watch.clone();
        loop {
            let (state, began_at) = (self.reader.manifest.snapshot(), Instant::now());
            let inputs = Some((state.next_slot(), cached));
            if let Some((_, cached)) = inputs.as_ref().filter(|_| inputs != last_swept) {
                match self.sweep(&state, cached).await {
                    Ok(()) => last_swept = inputs,
                    Err(error) => tracing::debug!("the disk cache will be swept again: {error}"),
                }
            }
            drop(state);
            let pause = (began_at.elapsed() * PAUSE_RATIO).min(LONGEST_PAUSE).saturating_sub(SHORTEST_PAUSE);
            // Erased records must not stay for the rest of a long pause.
            let _ = timeout(pause, erasures.advanced()).await;
            // A writer caches its blocks before they are committed. The keys are taken before this pause, so that those
            // blocks have time to appear in the state.
            cached = self.disk.keys();
            sleep(SHORTEST_PAUSE).await;
        }
    }

    /// Deletes from the disk those of the `cached` blocks that hold records which `state` no longer has.
    async fn sweep(&mut self, state: &State, cached: &BTreeSet<BlockKey>) -> Result<(), ReadError> {
        let segments = BTreeSet::from_iter(cached.iter().map(|key| key.segment));
        self.block_topics.retain(|id, _| segments.contains(id));
        if segments.is_empty() {
            return Ok(());
        }
        let mut references = References::default();
        let visit = |entry: &PartitionExtent<'_>| {
            if segments.contains(&entry.extent.block.segment) {
                references.add(entry);
            }
        };
        for (_, error) in self.reader.visit_extents(state, visit).await {
            // Nothing is deleted while the store is down, which is when the cache matters most. A damaged page does not
            // stop the sweep, since what it lists cannot be read anyway.
            if matches!(error, ReadError::Unavailable(_)) {
                return Err(error);
            }
        }
        self.disk.discard(cached.iter().copied().filter(|key| !references.has(key)));
        let is_partly_dead = |(live_bytes, size_bytes): &(u64, u64)| live_bytes < size_bytes;
        self.disk.exclude(cached.iter().copied().filter(|key| references.fresh.get(key).is_some_and(is_partly_dead)));
        for (id, (live_bytes, sealed)) in references.sealed {
            if live_bytes < sealed.batch_bytes && !sealed.is_exclusive {
                self.exclude_purged(state, id, sealed).await?;
            }
        }
        Ok(())
    }

    /// Excludes the blocks of a shared segment that hold records of a purged topic. The compactor may not rewrite such
    /// a segment for a day.
    async fn exclude_purged(&mut self, state: &State, id: SegmentId, sealed: Arc<Sealed>) -> Result<(), ReadError> {
        if !self.block_topics.contains_key(&id) {
            let block_topics = match self.read_block_topics(id, sealed).await {
                Err(ReadError::Damaged { .. }) => {
                    // Any of its blocks may hold purged records.
                    self.disk.exclude(self.disk.keys().into_iter().filter(|key| key.segment == id));
                    return Ok(());
                }
                block_topics => block_topics?,
            };
            self.block_topics.insert(id, block_topics);
        }
        let purged = self.block_topics[&id].iter().filter(|(_, topic)| state.any_topic(*topic).is_none());
        self.disk.exclude(purged.map(|(key, _)| *key));
        Ok(())
    }

    /// Reads from a sealed segment's table of contents which topics have records in each block.
    async fn read_block_topics(&self, id: SegmentId, sealed: Arc<Sealed>) -> Result<BlockTopics, ReadError> {
        let key = Object::Segment { epoch: sealed.epoch, id }.key();
        let contents = read_contents(self.reader.manifest.store(), &key, sealed.size_bytes).await?;
        let damaged = |why| ReadError::Damaged { key: key.clone(), why: format!("{why}") };
        let blocks = contents.block_table.open(Some((id, &BlockLocation::Sealed(sealed)))).map_err(damaged)?;
        let mut block_topics = BlockTopics::new();
        for owned in &contents.extents {
            let extent = blocks.extent(&owned.extent).map_err(damaged)?;
            let mut walk = self.reader.walk_within(&extent, Offset::ZERO);
            while let Some(leaf) = walk.next_leaf().await? {
                block_topics.insert((BlockKey::from(&*leaf.block), owned.topic));
            }
        }
        Ok(block_topics)
    }
}

impl References {
    fn add(&mut self, PartitionExtent { extent, .. }: &PartitionExtent<'_>) {
        let block: &Block = &extent.block;
        match &block.location {
            BlockLocation::Object { .. } | BlockLocation::Commit { .. } => {
                self.fresh.entry(block.into()).or_insert((0, block.size_bytes.into())).0 += extent.bytes.len() as u64;
            }
            BlockLocation::Sealed(sealed) => {
                self.sealed.entry(block.segment).or_insert_with(|| (0, sealed.clone())).0 += extent.totals.batch_bytes;
            }
            BlockLocation::Page { .. } => _ = self.pages.insert(block.segment),
            BlockLocation::Marker(_) => {}
        }
    }

    fn has(&self, key: &BlockKey) -> bool {
        self.fresh.contains_key(key) || self.sealed.contains_key(&key.segment) || self.pages.contains(&key.segment)
    }
}
