//! Reads a job's input a window at a time, one window ahead of the work.
//!
//! The input is a list of leaves: extents of height 0, each of which is a run of batches within one block.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Extent, Offset};
use siltlog_reader::{ReadError, Reader, batches_in};
use siltlog_segment::{BLOCK_BYTES, PlacedBatch};
use tokio_util::task::AbortOnDropHandle;

/// Yields the batches of each leaf in order, while it reads the next window in the background.
pub(crate) struct LeafReader {
    reader: Reader,
    window_bytes: usize,
    /// The leaves that have not been requested from the store yet.
    leaves: VecDeque<Extent>,
    /// What is left of the current window.
    ready: VecDeque<LoadedLeaf>,
    /// The read of the next window.
    next: Option<AbortOnDropHandle<VecDeque<LoadedLeaf>>>,
}

/// A leaf with its bytes, or the reason why they could not be read.
pub(crate) type LoadedLeaf = (Extent, Result<Bytes, ReadError>);

/// The memory that an extent takes in a job on top of its bytes: as input, as output and in the swap.
pub(crate) const EXTENT_OVERHEAD_BYTES: usize = 768;
const PARALLEL_LISTS: usize = 32;

impl LeafReader {
    /// Begins to read at once.
    pub fn new(reader: &Reader, leaves: Vec<Extent>, window_bytes: usize) -> Self {
        // A merge of many small partitions has so many extents that they take as much memory as a window. Each of the
        // two windows gives up half of that.
        let window_bytes = window_bytes.saturating_sub(leaves.len() * EXTENT_OVERHEAD_BYTES / 2).max(window_bytes / 2);
        let mut leaf_reader = Self { window_bytes, leaves: leaves.into(), ..Self::preloaded(reader, VecDeque::new()) };
        leaf_reader.read_ahead();
        leaf_reader
    }

    /// Yields leaves that have been read already.
    pub fn preloaded(reader: &Reader, ready: VecDeque<LoadedLeaf>) -> Self {
        Self { reader: reader.clone(), window_bytes: 0, leaves: VecDeque::new(), ready, next: None }
    }

    pub async fn next(&mut self) -> Result<Option<(Extent, Vec<PlacedBatch>)>, ReadError> {
        if let Some(next) = self.next.take_if(|_| self.ready.is_empty()) {
            self.ready = next.await.expect("reading does not panic");
            self.read_ahead();
        }
        tokio::task::coop::consume_budget().await;
        let Some((leaf, bytes)) = self.ready.pop_front() else { return Ok(None) };
        let batches = batches_in(&leaf, bytes?)?;
        Ok(Some((leaf, batches)))
    }

    /// The errors of the leaves that are left in the current window.
    pub fn errors(&self) -> impl Iterator<Item = ReadError> {
        self.ready.iter().filter_map(|(_, bytes)| bytes.clone().err())
    }

    /// Starts to read the next window, which has at least one leaf however large that is.
    fn read_ahead(&mut self) {
        let mut size_bytes = 0;
        let overflows = |leaf: &Extent| {
            size_bytes += leaf.bytes.len();
            size_bytes > self.window_bytes
        };
        let count = self.leaves.iter().position(overflows).map_or(self.leaves.len(), |count| count.max(1));
        let (reader, leaves, window_bytes) =
            (self.reader.clone(), self.leaves.drain(..count).collect(), self.window_bytes);
        let load = async move { load(&reader, leaves, window_bytes).await };
        self.next = (count > 0).then(|| AbortOnDropHandle::new(tokio::spawn(load)));
    }
}

/// Reads leaves that come to about `window_bytes`.
pub(crate) async fn load(reader: &Reader, leaves: Vec<Extent>, window_bytes: usize) -> VecDeque<LoadedLeaf> {
    let read = reader.load_leaves(&leaves, (window_bytes / 4).clamp(2 * BLOCK_BYTES, 64 * BLOCK_BYTES)).await;
    leaves.into_iter().zip(read).collect()
}

/// Lists the leaves of each extent, from the offset that is given with it.
pub(crate) async fn leaves<'a>(
    reader: &Reader,
    extents: impl IntoIterator<Item = (&'a Extent, Offset)>,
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
