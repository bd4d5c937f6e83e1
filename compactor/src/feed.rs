//! Reads a job's input a window at a time, one window ahead of the work.

use std::collections::{BTreeMap, VecDeque};

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::state::Extent;
use siltlog_reader::{BlockKey, Blocks, ReadError, Reader, batches};
use siltlog_segment::Placed;
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Feed {
    reader: Reader,
    window_bytes: usize,
    leaves: VecDeque<Extent>,
    /// How many of the leaves have their blocks in `blocks`.
    ready_count: usize,
    blocks: Blocks,
    /// How many leaves the next window has, and their blocks.
    next: Option<(usize, AbortOnDropHandle<Blocks>)>,
}

/// What an extent takes in a job beside its bytes: as input, as output and in the swap.
pub(crate) const EXTENT_BYTES: usize = 768;
const PARALLEL_LISTS: usize = 32;

impl Feed {
    /// Begins to read at once.
    pub fn new(reader: &Reader, leaves: Vec<Extent>, window_bytes: usize) -> Self {
        let (reader, leaves) = (reader.clone(), leaves.into());
        let mut feed = Self { reader, window_bytes, leaves, ready_count: 0, blocks: Blocks::new(), next: None };
        feed.read_ahead();
        feed
    }

    pub async fn next(&mut self) -> Result<Option<(Extent, Vec<Placed>)>, ReadError> {
        if self.ready_count == 0 {
            let Some((count, blocks)) = self.next.take() else { return Ok(None) };
            self.blocks.clear();
            (self.ready_count, self.blocks) = (count, blocks.await.expect("reading does not panic"));
            self.read_ahead();
        }
        tokio::task::coop::consume_budget().await;
        self.ready_count -= 1;
        let leaf = self.leaves.pop_front().expect("it was counted");
        let batches = batches(&leaf, self.blocks[&BlockKey::from(&*leaf.block)].as_ref().map_err(Clone::clone)?)?;
        Ok(Some((leaf, batches)))
    }

    /// Everything that is wrong in the present window.
    pub fn errors(&self) -> impl Iterator<Item = ReadError> {
        self.blocks.values().filter_map(|block| block.as_ref().err().cloned())
    }

    fn read_ahead(&mut self) {
        let (mut wanted, mut size_bytes, mut count) = (BTreeMap::new(), 0, 0);
        for leaf in self.leaves.range(self.ready_count..) {
            let key = BlockKey::from(&*leaf.block);
            size_bytes += if wanted.contains_key(&key) { 0 } else { leaf.block.plain_bytes() };
            if size_bytes > self.window_bytes && count > 0 {
                break;
            }
            wanted.insert(key, leaf.block.clone());
            count += 1;
        }
        // A merge goes through all its inputs side by side, so each window ends in a block of each.
        let mut blocks: Blocks =
            self.blocks.iter().filter(|(key, _)| wanted.remove(key).is_some()).map(clone).collect();
        let reader = self.reader.clone();
        let load = async move {
            blocks.append(&mut reader.load(wanted.into_values().collect()).await);
            blocks
        };
        self.next = (count > 0).then(|| (count, AbortOnDropHandle::new(tokio::spawn(load))));
    }
}

fn clone<K: Clone, V: Clone>((key, value): (&K, &V)) -> (K, V) {
    (key.clone(), value.clone())
}

/// The leaves of each extent, from the offset that is given with it.
pub(crate) async fn leaves<'a>(
    reader: &Reader,
    extents: impl IntoIterator<Item = (&'a Extent, i64)>,
) -> Result<Vec<Vec<Extent>>, ReadError> {
    let lists = extents.into_iter().map(async |(extent, offset)| {
        let (mut walk, mut leaves) = (reader.walk_within(extent, offset), Vec::with_capacity(1));
        while let Some(leaf) = walk.next_leaf().await? {
            leaves.push(leaf);
        }
        Ok(leaves)
    });
    futures_util::stream::iter(lists).buffered(PARALLEL_LISTS).try_collect().await
}
