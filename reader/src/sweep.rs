//! Takes removed records out of the disk cache.
//!
//! It holds the cached blocks against the state, and not against the changes to it, so it also finds what was removed while
//! the node was down. A block goes once the state no longer refers to its object, or if it holds records of a purged topic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Block, BlockLocation, Sealed, SegmentId, State, TopicId};
use tokio::time::{Instant, sleep};

use crate::cache::BlockKey;
use crate::{DiskCache, Held, ReadError, Reader, read_contents};

struct Sweeper<'a> {
    reader: &'a Reader,
    disk: &'a DiskCache,
    /// Whose records each block holds, for the cached segments that are shared by topics and have dead bytes.
    owners: BTreeMap<SegmentId, Owners>,
}

type Owners = BTreeSet<(BlockKey, TopicId)>;

/// What the state refers to, of the objects that have blocks in the cache.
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
/// A sweep goes through the whole index, so it takes at most this fraction of the time.
const PAUSE_PER_WORK: u32 = 200;

/// Runs until the reader is closed.
pub(crate) async fn run(reader: Reader) {
    let Some(disk) = reader.cache.disk() else { return };
    tokio::select! {
        () = disk.closed() => {}
        () = Sweeper { reader: &reader, disk, owners: BTreeMap::new() }.sweep_for_ever() => {}
    }
}

impl Sweeper<'_> {
    async fn sweep_for_ever(mut self) {
        let (mut cached, mut last_swept) = (self.disk.keys(), None);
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
            sleep((began_at.elapsed() * PAUSE_PER_WORK).min(LONGEST_PAUSE).saturating_sub(SHORTEST_PAUSE)).await;
            // A writer caches its blocks before they are committed, so those get this long to appear in the state.
            cached = self.disk.keys();
            sleep(SHORTEST_PAUSE).await;
        }
    }

    async fn sweep(&mut self, state: &State, cached: &BTreeSet<BlockKey>) -> Result<(), ReadError> {
        let segments = BTreeSet::from_iter(cached.iter().map(|key| key.segment));
        self.owners.retain(|id, _| segments.contains(id));
        if segments.is_empty() {
            return Ok(());
        }
        let mut references = References::default();
        let visit = |held: &Held<'_>| {
            if segments.contains(&held.extent.block.segment) {
                references.add(held);
            }
        };
        for (_, error) in self.reader.survey(state, visit).await {
            // The cache matters most while the store is down. What a damaged page lists cannot be read anyway.
            if matches!(error, ReadError::Unavailable(_)) {
                return Err(error);
            }
        }
        self.disk.discard(cached.iter().copied().filter(|key| !references.has(key)));
        let is_part_dead = |(live_bytes, size_bytes): &(u64, u64)| live_bytes < size_bytes;
        self.disk.bar(cached.iter().copied().filter(|key| references.fresh.get(key).is_some_and(is_part_dead)));
        for (id, (live_bytes, sealed)) in references.sealed {
            if live_bytes < sealed.batch_bytes && !sealed.is_exclusive {
                self.bar_purged(state, id, sealed).await?;
            }
        }
        Ok(())
    }

    /// The compactor may leave such a segment as it is for a day.
    async fn bar_purged(&mut self, state: &State, id: SegmentId, sealed: Arc<Sealed>) -> Result<(), ReadError> {
        if !self.owners.contains_key(&id) {
            let owners = match self.read_owners(id, sealed).await {
                Err(ReadError::Damaged { .. }) => {
                    // Any of its blocks may hold purged records.
                    self.disk.bar(self.disk.keys().into_iter().filter(|key| key.segment == id));
                    return Ok(());
                }
                owners => owners?,
            };
            self.owners.insert(id, owners);
        }
        let purged = self.owners[&id].iter().filter(|(_, topic)| state.any_topic(*topic).is_none());
        self.disk.bar(purged.map(|(key, _)| *key));
        Ok(())
    }

    async fn read_owners(&self, id: SegmentId, sealed: Arc<Sealed>) -> Result<Owners, ReadError> {
        let key = Object::Segment { epoch: sealed.epoch, id }.key();
        let contents = read_contents(self.reader.manifest.store(), &key, sealed.size_bytes).await?;
        let damaged = |why| ReadError::Damaged { key: key.clone(), why: format!("{why}") };
        let blocks = contents.catalog.open(Some((id, &BlockLocation::Sealed(sealed)))).map_err(damaged)?;
        let mut owners = Owners::new();
        for owned in &contents.extents {
            let extent = blocks.extent(&owned.extent).map_err(damaged)?;
            let mut walk = self.reader.walk_within(&extent, 0);
            while let Some(leaf) = walk.next_leaf().await? {
                owners.insert((BlockKey::from(&*leaf.block), owned.topic));
            }
        }
        Ok(owners)
    }
}

impl References {
    fn add(&mut self, Held { extent, .. }: &Held<'_>) {
        let block: &Block = &extent.block;
        match &block.home {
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
