//! Asks segments' key indexes which of their blocks can hold a key.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use siltlog_metadata::{Block, Extent, SegmentId};
use tokio::sync::{OnceCell, Semaphore};

use super::directory::{IndexedBlock, IndexedSchema, KeyDirectory, MALFORMED, Shard};
use crate::cache::CachePriority;
use crate::{ReadError, Reader};

/// One search for a key. It remembers each segment's answer, which the segment's partitions and all clones share.
#[derive(Clone)]
pub struct KeyLookup(Arc<Shared>);

/// How a look-up decodes keys that have a schema. An index has their JSON forms only as its writer decoded them.
pub trait KeyDecoding: Send + Sync + 'static {
    /// Whether each key that decoders of this version read with these schemas now has the same JSON form, or none. It
    /// may block.
    fn agrees_with(&self, decoder_version: u32, schemas: &[IndexedSchema]) -> bool;

    /// Whether the registry may have a schema whose id is at least `id`.
    fn may_have_schema_from(&self, id: u32) -> bool;
}

struct Shared {
    hashes: Vec<u64>,
    decoding: Box<dyn KeyDecoding>,
    answers: Mutex<BTreeMap<SegmentId, Arc<OnceCell<Candidates>>>>,
    read_permits: Semaphore,
}

/// The blocks of one segment that can hold the key.
#[derive(Clone)]
pub(crate) enum Candidates {
    All,
    /// The blocks at these positions, which are sorted.
    Only(Arc<[u64]>),
}

/// How many segments a look-up reads from at once.
const PARALLEL_SEGMENTS: usize = 128;
/// A look-up forgets its answers once it has this many.
const MAX_ANSWERS: usize = 16_384;

impl KeyLookup {
    /// Looks for keys that have any of `hashes`.
    pub fn new(hashes: Vec<u64>, decoding: impl KeyDecoding) -> Self {
        let (decoding, read_permits) = (Box::new(decoding), Semaphore::new(PARALLEL_SEGMENTS));
        Self(Arc::new(Shared { hashes, decoding, answers: Mutex::default(), read_permits }))
    }

    fn answer(&self, segment: SegmentId) -> Arc<OnceCell<Candidates>> {
        let mut answers = self.0.answers.lock();
        if answers.len() >= MAX_ANSWERS {
            answers.clear();
        }
        answers.entry(segment).or_default().clone()
    }
}

impl Candidates {
    /// Whether `extent`, which lies in the segment, can hold the key.
    pub fn may_be_in(&self, extent: &Extent) -> bool {
        match self {
            Self::All => true,
            Self::Only(positions) if extent.height > 0 => !positions.is_empty(),
            Self::Only(positions) => positions.binary_search(&extent.block.position).is_ok(),
        }
    }
}

impl Reader {
    /// Finds which blocks can hold the key, in the segment that `extent` points into.
    pub(crate) async fn candidates(&self, lookup: &KeyLookup, extent: &Extent) -> Result<Candidates, ReadError> {
        let Some(directory) = directory_block(extent) else { return Ok(Candidates::All) };
        let ask = || async {
            let _permit = lookup.0.read_permits.acquire().await;
            match self.ask_index(lookup, extent, &directory).await {
                // The records may be intact. If the whole segment has gone, reading them will say so.
                Err(ReadError::Damaged { key, why }) => {
                    tracing::warn!("{key} is read without its key index, because {why}");
                    Ok(Candidates::All)
                }
                positions => positions.map(|positions| Candidates::Only(positions.into_iter().collect())),
            }
        };
        lookup.answer(extent.block.segment).get_or_try_init(ask).await.cloned()
    }

    /// The leaves of `extent`, which has a height of at most 1, that are among `candidates`.
    pub(crate) async fn candidate_leaves(
        &self,
        lookup: &KeyLookup,
        extent: &Extent,
        candidates: &Candidates,
    ) -> Result<Vec<Extent>, ReadError> {
        if extent.height == 0 {
            return Ok(vec![extent.clone()]);
        }
        let _permit = lookup.0.read_permits.acquire().await;
        Ok(self.children(extent).await?.iter().filter(|leaf| candidates.may_be_in(leaf)).cloned().collect())
    }

    async fn ask_index(
        &self,
        lookup: &KeyLookup,
        extent: &Extent,
        block: &Arc<Block>,
    ) -> Result<BTreeSet<u64>, ReadError> {
        let (directory, lookup) = (self.read_key_directory(extent, block).await?, lookup.0.clone());
        let needed = directory.groups.iter().flat_map(|group| lookup.hashes.iter().map(|hash| group.shard_of(*hash)));
        let shards = self.read_shards(block, needed.flatten().copied().collect()).await?;
        let search = move || {
            let Shared { hashes, decoding, .. } = &*lookup;
            let is_decoded_alike = decoding.agrees_with(directory.decoder_version, &directory.schemas);
            let may_lack_key = |block: &&IndexedBlock| {
                block.is_incomplete
                    || (block.has_decoded_keys && !is_decoded_alike)
                    || block.least_unknown_schema.is_some_and(|id| decoding.may_have_schema_from(id))
            };
            let mut positions =
                BTreeSet::from_iter(directory.blocks().filter(may_lack_key).map(|block| block.position));
            for hash in hashes {
                positions.extend(directory.blocks_with(*hash, |position, _| shards.get(&position).cloned())?);
            }
            Some(positions)
        };
        self.manifest.host().offload(search).await.ok_or_else(|| ReadError::damaged(block, MALFORMED))
    }

    /// Reads `block`, which is the [`directory_block`] of `extent`.
    pub(super) async fn read_key_directory(
        &self,
        extent: &Extent,
        block: &Arc<Block>,
    ) -> Result<KeyDirectory, ReadError> {
        let bytes = self.cache.get(block, CachePriority::History).await?;
        let segment_bytes = extent.sealed().map_or(0, |sealed| sealed.size_bytes);
        KeyDirectory::parse(bytes, segment_bytes).ok_or_else(|| ReadError::damaged(block, MALFORMED))
    }

    /// Reads shards of the index whose directory is the block `directory`, and returns them by their positions.
    pub(super) async fn read_shards(
        &self,
        directory: &Block,
        shards: Vec<Shard>,
    ) -> Result<BTreeMap<u64, Bytes>, ReadError> {
        let block = |Shard { position, size_bytes, crc32c, .. }| {
            (position, Arc::new(Block { position, size_bytes, crc32c, ..directory.clone() }))
        };
        let blocks = BTreeMap::from_iter(shards.into_iter().map(block));
        let read = self.load_blocks(blocks.into_values().collect()).await;
        read.into_iter().map(|(key, bytes)| Ok((key.position, bytes?))).collect()
    }
}

/// The directory of the key index of the segment that `extent` points into, if it has one.
pub(super) fn directory_block(extent: &Extent) -> Option<Arc<Block>> {
    let index = extent.sealed()?.key_index.as_ref()?;
    Some(Arc::new(Block {
        position: index.position,
        size_bytes: index.size_bytes,
        crc32c: index.crc32c,
        plain_bytes: None,
        is_repacked: false,
        ..Block::clone(&extent.block)
    }))
}
