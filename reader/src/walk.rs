//! Walks a partition's index, which is a shallow tree of extents. The state holds its top level, and the footers of
//! sealed segments and pages hold lists of smaller extents. An extent of height 0 is a leaf, and points at batches.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foyer::{Cache, CacheBuilder};
use siltlog_metadata::{Block, Extent, Offset, Partition};
use siltlog_segment::{Batch, PlacedBatch};

use crate::block_key::BlockKey;
use crate::cache::CachePriority;
use crate::{ReadError, Reader};

/// Iterates over extents in order, and descends into those that it is told to enter. It leaves out the extents before
/// the partition's start, whose objects may be gone.
pub struct ExtentWalker<'a> {
    reader: &'a Reader,
    top: Box<dyn Iterator<Item = Extent> + Send + 'a>,
    /// The lists that have been entered, each with the part of it that is still to come.
    lists: Vec<(Arc<[Extent]>, Range<usize>)>,
    from_offset: Offset,
    is_backward: bool,
}

/// A cache of decoded extent lists. A consumer needs the same lists again with each fetch.
#[derive(Clone)]
pub(crate) struct ListCache(Cache<(BlockKey, u32), Arc<[Extent]>>);

impl ListCache {
    pub fn new(memory_bytes: usize) -> Self {
        let weigh = |_: &_, list: &Arc<[Extent]>| {
            let weigh =
                |extent: &Extent| size_of::<Extent>() + 2 * size_of::<Block>() + size_of_val(extent.abort_list());
            128 + list.iter().map(weigh).sum::<usize>()
        };
        Self(CacheBuilder::new(memory_bytes).with_shards(1).with_weighter(weigh).build())
    }

    /// Returns the children of `parent`, if they are cached.
    pub fn get(&self, parent: &Extent) -> Option<Arc<[Extent]>> {
        self.0.get(&Self::key(parent)).map(|entry| entry.value().clone())
    }

    fn key(parent: &Extent) -> (BlockKey, u32) {
        (BlockKey::from(&*parent.block), parent.bytes.start)
    }
}

impl Reader {
    /// Walks to the partition's end, from the extent that holds `offset` or else from the next one.
    pub fn walk<'a>(&'a self, partition: &'a Partition, offset: Offset) -> ExtentWalker<'a> {
        let from_offset = offset.max(partition.start_offset());
        let top = Box::new(partition.extents_from(from_offset));
        ExtentWalker { reader: self, top, lists: Vec::new(), from_offset, is_backward: false }
    }

    /// Walks backward from the partition's end to its start.
    pub fn walk_back<'a>(&'a self, partition: &'a Partition) -> ExtentWalker<'a> {
        ExtentWalker {
            top: Box::new(partition.extents().rev()),
            is_backward: true,
            ..self.walk(partition, Offset::ZERO)
        }
    }

    /// Walks through one extent, from `offset` on.
    pub fn walk_within<'a>(&'a self, extent: &'a Extent, offset: Offset) -> ExtentWalker<'a> {
        let top = Box::new(std::iter::once(extent).filter(move |extent| extent.offsets.end > offset).cloned());
        ExtentWalker { reader: self, top, lists: Vec::new(), from_offset: offset, is_backward: false }
    }

    /// Reads the list of extents that an extent of height 1 or more points at.
    pub async fn children(&self, parent: &Extent) -> Result<Arc<[Extent]>, ReadError> {
        if let Some(list) = self.lists.get(parent) {
            return Ok(list);
        }
        let block = self.cache.get(&parent.block, CachePriority::History).await?;
        let list: Arc<[Extent]> =
            parent.children(&block).map_err(|why| ReadError::rejected(&parent.block, why))?.into();
        self.lists.0.insert(ListCache::key(parent), list.clone());
        Ok(list)
    }

    /// Reads the batches of a leaf.
    pub async fn batches(&self, leaf: &Extent) -> Result<Vec<PlacedBatch>, ReadError> {
        batches(leaf, &self.cache.get(&leaf.block, CachePriority::History).await?)
    }
}

impl Iterator for ExtentWalker<'_> {
    type Item = Extent;

    fn next(&mut self) -> Option<Extent> {
        while let Some((list, remaining)) = self.lists.last_mut() {
            match if self.is_backward { remaining.next_back() } else { remaining.next() } {
                Some(at) => return Some(list[at].clone()),
                None => self.lists.pop(),
            };
        }
        self.top.next()
    }
}

impl ExtentWalker<'_> {
    /// Descends into `parent`, which the walker has just returned, so that its children come next.
    pub async fn enter(&mut self, parent: &Extent) -> Result<(), ReadError> {
        self.enter_list(self.reader.children(parent).await?);
        Ok(())
    }

    /// Like [`Self::enter`], with children that the caller already has.
    pub(crate) fn enter_list(&mut self, list: Arc<[Extent]>) {
        let remaining = list.partition_point(|child| child.offsets.end <= self.from_offset)..list.len();
        self.lists.push((list, remaining));
    }

    /// Returns the next extent of at most `height`. An extent of any height that `is_wanted` declines is skipped with
    /// everything below it.
    pub async fn next_where(
        &mut self,
        height: u8,
        mut is_wanted: impl FnMut(&Extent) -> bool,
    ) -> Result<Option<Extent>, ReadError> {
        while let Some(extent) = self.find(&mut is_wanted) {
            if extent.height <= height {
                return Ok(Some(extent));
            }
            self.enter(&extent).await?;
        }
        Ok(None)
    }

    /// The next extent of height 0.
    pub async fn next_leaf(&mut self) -> Result<Option<Extent>, ReadError> {
        self.next_where(0, |_| true).await
    }
}

/// Parses the batches of `leaf` out of its whole block.
pub fn batches(leaf: &Extent, block: &Bytes) -> Result<Vec<PlacedBatch>, ReadError> {
    batches_in(leaf, block.slice(leaf.bytes.start as usize..leaf.bytes.end as usize))
}

/// Parses the batches of `leaf` out of its own bytes, and checks them against the index. A fresh segment stores no base
/// offsets, so there they are counted from the leaf's start.
pub fn batches_in(leaf: &Extent, bytes: Bytes) -> Result<Vec<PlacedBatch>, ReadError> {
    parse_batches(leaf, bytes, leaf.block.is_repacked)
}

/// Like [`batches_in`], for batches that are laid out as in a repacked block or not, whatever the leaf's own block is.
pub(crate) fn parse_batches(leaf: &Extent, bytes: Bytes, is_repacked: bool) -> Result<Vec<PlacedBatch>, ReadError> {
    let mut end_offset = if leaf.is_fresh() { leaf.offsets.start } else { Offset::ZERO };
    let (mut batches, mut records, mut is_in_order) = (Vec::new(), 0, true);
    for batch in Batch::all_in(bytes, is_repacked) {
        let batch = batch.map_err(|error| ReadError::damaged(&leaf.block, error))?;
        let base_offset = if leaf.is_fresh() { end_offset } else { batch.base_offset() };
        is_in_order &= base_offset >= end_offset;
        records += i64::from(batch.record_count());
        end_offset = batches.push_mut(PlacedBatch { base_offset, batch }).end_offset();
    }
    let ends = batches.first().zip(batches.last());
    let fits = ends.is_some_and(|(first, last)| {
        (first.base_offset..first.records_end_offset()).contains(&leaf.offsets.start)
            && last.records_end_offset() == leaf.offsets.end
    });
    if !(fits && is_in_order && records as u64 == leaf.totals.records) {
        return Err(ReadError::damaged(&leaf.block, "its batches do not cover the offsets that the index gives them"));
    }
    Ok(batches)
}
