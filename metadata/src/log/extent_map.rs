//! A partition's extents, in order. A clone is cheap, and so is an append to a clone, which every commit makes for
//! every partition that it touches.

use std::sync::{Arc, OnceLock};

use imbl::OrdMap;

use crate::{Extent, Offset};

/// The extents of one partition, in the order of their offsets.
#[derive(Default, Clone)]
pub(super) struct ExtentMap {
    /// The older extents, keyed by end offset.
    body: OrdMap<Offset, Extent>,
    /// The newest extents. They are kept out of the persistent map, which would copy a whole leaf for each append.
    /// Clones share these cells, and each clone sees only as many as it has filled or inherited.
    tail: Option<Arc<[OnceLock<Extent>; TAIL_EXTENTS]>>,
    tail_count: usize,
}

const TAIL_EXTENTS: usize = 16;

impl ExtentMap {
    pub fn len(&self) -> usize {
        self.body.len() + self.tail_count
    }

    /// The extents that end after `offset`.
    pub fn after(&self, offset: Offset) -> impl DoubleEndedIterator<Item = &Extent> + Send {
        let body = self.body.range(offset.saturating_add(1)..).map(|(_, extent)| extent);
        body.chain(self.tail().filter(move |extent| extent.offsets.end > offset))
    }

    fn tail(&self) -> impl DoubleEndedIterator<Item = &Extent> + Send {
        self.tail.iter().flat_map(|tail| &tail[..self.tail_count]).filter_map(OnceLock::get)
    }

    /// Adds an extent that follows all the others.
    pub fn push(&mut self, mut extent: Extent) {
        // The next cell may already have been filled by a clone, for a commit that lost.
        while let Err(rejected) = match self.tail.get_or_insert_default().get(self.tail_count) {
            Some(cell) => cell.set(extent),
            None => Err(extent),
        } {
            extent = rejected;
            self.flush_tail();
        }
        self.tail_count += 1;
    }

    pub fn insert(&mut self, extent: Extent) {
        self.flush_tail();
        self.body.insert(extent.offsets.end, extent);
    }

    pub fn remove(&mut self, end_offset: Offset) -> Option<Extent> {
        self.flush_tail();
        self.body.remove(&end_offset)
    }

    /// Moves the tail's extents into the body.
    fn flush_tail(&mut self) {
        let (tail, count) = (self.tail.take(), std::mem::take(&mut self.tail_count));
        for extent in tail.iter().flat_map(|tail| &tail[..count]).filter_map(OnceLock::get) {
            self.body.insert(extent.offsets.end, extent.clone());
        }
    }
}

impl PartialEq for ExtentMap {
    fn eq(&self, other: &Self) -> bool {
        self.after(Offset::ZERO).eq(other.after(Offset::ZERO))
    }
}

impl std::fmt::Debug for ExtentMap {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_list().entries(self.after(Offset::ZERO)).finish()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::{Block, BlockLocation, Epoch, Totals};

    fn extent(end: i64, written_ms: i64) -> Extent {
        let location = BlockLocation::Object { epoch: Epoch::ZERO };
        let block = Arc::new(Block {
            segment: 0.into(),
            position: 0,
            size_bytes: 0,
            plain_bytes: None,
            is_repacked: false,
            crc32c: 0,
            location,
        });
        let (min_timestamp_ms, max_timestamp_ms, tombstones_since_ms, totals) = (0, 0, None, Totals::default());
        let (offsets, height, bytes) = (Offset(end - 1)..Offset(end), 0, 0..0);
        Extent {
            offsets,
            height,
            block,
            bytes,
            min_timestamp_ms,
            max_timestamp_ms,
            written_ms,
            tombstones_since_ms,
            aborts: None,
            totals,
        }
    }

    #[test]
    fn clones_that_go_separate_ways_never_see_each_others_extents() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut all = vec![(ExtentMap::default(), Vec::<Extent>::new())];
        for step in 0..2000 {
            let at = all.len().saturating_sub(if rng.random_bool(0.95) { 1 } else { rng.random_range(1..5) });
            let (mut extents, mut model) = all[at].clone();
            if rng.random_bool(0.97) || model.is_empty() {
                model.push(extent(step + 1, step));
                extents.push(extent(step + 1, step));
            } else {
                let gone = model.remove(rng.random_range(0..model.len()));
                assert_eq!(extents.remove(gone.offsets.end), Some(gone));
            }
            all.push((extents, model));
        }
        for (extents, model) in all {
            let offset = Offset(rng.random_range(0..2000));
            assert_eq!(extents.len(), model.len());
            assert!(extents.after(offset).rev().eq(model.iter().filter(|extent| extent.offsets.end > offset).rev()));
        }
    }
}
