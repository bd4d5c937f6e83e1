//! Reads a job's input a window at a time, one window ahead of the work.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::Extent;
use siltlog_reader::{ReadError, Reader, batches_in};
use siltlog_segment::{BLOCK_BYTES, Placed};
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Feed {
    reader: Reader,
    window_bytes: usize,
    /// Those that have not been asked for yet.
    leaves: VecDeque<Extent>,
    ready: VecDeque<Loaded>,
    next: Option<AbortOnDropHandle<VecDeque<Loaded>>>,
}

pub(crate) type Loaded = (Extent, Result<Bytes, ReadError>);

/// What an extent takes in a job beside its bytes: as input, as output and in the swap.
pub(crate) const EXTENT_BYTES: usize = 768;
const PARALLEL_LISTS: usize = 32;

impl Feed {
    /// Begins to read at once.
    pub fn new(reader: &Reader, leaves: Vec<Extent>, window_bytes: usize) -> Self {
        let mut feed = Self { window_bytes, leaves: leaves.into(), ..Self::of(reader, VecDeque::new()) };
        feed.read_ahead();
        feed
    }

    /// Of leaves that have been read already.
    pub fn of(reader: &Reader, ready: VecDeque<Loaded>) -> Self {
        Self { reader: reader.clone(), window_bytes: 0, leaves: VecDeque::new(), ready, next: None }
    }

    pub async fn next(&mut self) -> Result<Option<(Extent, Vec<Placed>)>, ReadError> {
        if let Some(next) = self.next.take_if(|_| self.ready.is_empty()) {
            self.ready = next.await.expect("reading does not panic");
            self.read_ahead();
        }
        tokio::task::coop::consume_budget().await;
        let Some((leaf, bytes)) = self.ready.pop_front() else { return Ok(None) };
        let batches = batches_in(&leaf, bytes?)?;
        Ok(Some((leaf, batches)))
    }

    /// Everything that is wrong in the rest of the present window.
    pub fn errors(&self) -> impl Iterator<Item = ReadError> {
        self.ready.iter().filter_map(|(_, bytes)| bytes.clone().err())
    }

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
pub(crate) async fn load(reader: &Reader, leaves: Vec<Extent>, window_bytes: usize) -> VecDeque<Loaded> {
    let read = reader.load_leaves(&leaves, (window_bytes / 4).clamp(2 * BLOCK_BYTES, 64 * BLOCK_BYTES)).await;
    leaves.into_iter().zip(read).collect()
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
