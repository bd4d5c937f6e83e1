//! A partition's extents, in order. A clone is cheap, and so is an append to a clone, which every commit makes for
//! every partition that it touches.

use std::iter::Peekable;
use std::sync::{Arc, OnceLock};

use imbl::OrdMap;

use super::packed_extents::{PACKED_EXTENTS, PackedExtents};
use crate::{Extent, Offset};

/// The extents of one partition, in the order of their offsets.
#[derive(Default, Clone)]
pub(super) struct ExtentMap {
    /// The older extents, keyed by the offset at which each entry ends.
    body: OrdMap<Offset, Entry>,
    body_count: usize,
    /// The newest extents. They are kept out of the persistent map, which would copy a whole leaf for each append.
    /// Clones share these cells, and each clone sees only as many as it has filled or inherited.
    tail: Option<Arc<[OnceLock<Extent>; PACKED_EXTENTS]>>,
    tail_count: usize,
}

#[derive(Clone)]
enum Entry {
    Single(Arc<Extent>),
    Packed(Arc<PackedExtents>),
}

impl ExtentMap {
    pub fn len(&self) -> usize {
        self.body_count + self.tail_count
    }

    /// The extents that end after `offset`.
    pub fn after(&self, offset: Offset) -> impl DoubleEndedIterator<Item = Extent> + Send {
        let body = self.body.range(offset.saturating_add(1)..).flat_map(move |(_, entry)| entry.after(offset));
        let tail = self.tail.iter().flat_map(|tail| &tail[..self.tail_count]).filter_map(OnceLock::get);
        body.chain(tail.filter(move |extent| extent.offsets.end > offset).cloned())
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

    /// Adds extents that are in order, and that overlap none of the others.
    pub fn insert(&mut self, extents: impl Iterator<Item = Extent>) {
        self.flush_tail();
        self.insert_into_body(extents);
    }

    /// Removes the extents that end within `(after, until]`, and shows each to `on_removed`.
    pub fn remove(&mut self, after: Offset, until: Offset, mut on_removed: impl FnMut(&Extent)) {
        let next_end = |extents: &Self| extents.after(after).next().map(|extent| extent.offsets.end);
        while let Some(end_offset) = next_end(self).filter(|end_offset| *end_offset <= until) {
            self.flush_tail();
            let key = *self.body.get_next(&end_offset).expect("it was seen just now").0;
            let entry = self.body.remove(&key).expect("it was seen just now");
            self.body_count -= entry.after(Offset::MIN).len();
            self.insert_into_body(entry.after(Offset::MIN).filter(|extent| {
                let is_removed = after < extent.offsets.end && extent.offsets.end <= until;
                is_removed.then(|| on_removed(extent)).is_none()
            }));
        }
    }

    /// Moves the tail's extents into the body.
    fn flush_tail(&mut self) {
        let (tail, count) = (self.tail.take(), std::mem::take(&mut self.tail_count));
        self.insert_into_body(tail.iter().flat_map(|tail| &tail[..count]).filter_map(OnceLock::get).cloned());
    }

    fn insert_into_body(&mut self, extents: impl Iterator<Item = Extent>) {
        let mut extents = extents.peekable();
        while let Some(entry) = Entry::take_from(&mut extents) {
            self.body_count += entry.after(Offset::MIN).len();
            let last = entry.after(Offset::MIN).next_back().expect("no entry is empty");
            self.body.insert(last.offsets.end, entry);
        }
    }
}

impl Entry {
    fn take_from(extents: &mut Peekable<impl Iterator<Item = Extent>>) -> Option<Self> {
        match PackedExtents::take_from(extents) {
            Some(packed) => Some(Self::Packed(Arc::new(packed))),
            None => extents.next().map(|extent| Self::Single(Arc::new(extent))),
        }
    }

    /// The entry's extents that end after `offset`.
    fn after(&self, offset: Offset) -> impl DoubleEndedIterator<Item = Extent> + ExactSizeIterator + Send {
        let indexes = match self {
            Self::Single(extent) => usize::from(extent.offsets.end <= offset)..1,
            Self::Packed(packed) => packed.count_until(offset)..packed.len(),
        };
        indexes.map(move |index| match self {
            Self::Single(extent) => Extent::clone(extent),
            Self::Packed(packed) => packed.get(index),
        })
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
    use crate::{Abort, Block, BlockLocation, Epoch, Marker, Totals};

    fn fresh(offsets: std::ops::Range<Offset>, written_ms: i64, rng: &mut StdRng) -> Extent {
        let location = BlockLocation::Object { epoch: Epoch::ZERO };
        let (segment, position) = (rng.random::<u128>().into(), rng.random_range(0..1000));
        let records = (offsets.end - offsets.start) as u64;
        Extent {
            offsets,
            height: 0,
            block: Arc::new(Block {
                segment,
                position: 0,
                size_bytes: 2000,
                plain_bytes: None,
                is_repacked: false,
                crc32c: 0,
                location,
            }),
            bytes: position..position + 70,
            min_timestamp_ms: rng.random(),
            max_timestamp_ms: rng.random(),
            written_ms,
            tombstones_since_ms: None,
            aborts: None,
            totals: Totals { records, batch_bytes: 70, stored_bytes: 70, ..Totals::default() },
        }
    }

    fn marker(offset: Offset, time_ms: i64, commits: bool) -> Extent {
        let block = Marker { commits, time_ms, ..Marker::default() }.block();
        Extent::marker(offset, block, time_ms, (!commits).then(|| Abort::new(1, Offset::ZERO, offset, 1)))
    }

    /// Most of these can be packed, and the others each have one reason why they cannot.
    fn random_extent(start: Offset, now_ms: i64, rng: &mut StdRng) -> Extent {
        match rng.random_range(0..60) {
            0 => marker(start, now_ms, false),
            1..5 => marker(start, now_ms, true),
            5 => fresh(start + 3..start + 4, now_ms, rng),
            6 => fresh(start..start + (1 << 33), now_ms, rng),
            7 => fresh(start..start + 1, rng.random(), rng),
            8 => Extent { tombstones_since_ms: Some(now_ms), ..fresh(start..start + 1, now_ms, rng) },
            _ => fresh(start..start + rng.random_range(1..5), now_ms, rng),
        }
    }

    #[test]
    fn clones_that_go_separate_ways_give_back_exactly_their_own_extents() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut all = vec![(ExtentMap::default(), Vec::<Extent>::new())];
        for step in 0..2000 {
            let at = all.len().saturating_sub(if rng.random_bool(0.95) { 1 } else { rng.random_range(1..5) });
            let (mut extents, mut model) = all[at].clone();
            if rng.random_bool(0.97) || model.is_empty() {
                let start = model.last().map_or(Offset::ZERO, |last| last.offsets.end);
                extents.push(model.push_mut(random_extent(start, step, &mut rng)).clone());
            } else {
                let from = rng.random_range(0..model.len());
                let range = from..model.len().min(from + rng.random_range(1..40));
                let mut removed = Vec::new();
                let (after, until) = (model[from].offsets.start, model[range.end - 1].offsets.end);
                extents.remove(after, until, |extent| removed.push(extent.clone()));
                assert_eq!(removed, model[range.clone()]);
                removed.retain(|_| rng.random_bool(0.7));
                extents.insert(removed.iter().cloned());
                model.splice(range, removed);
            }
            all.push((extents, model));
        }
        for (extents, model) in all {
            let offset = model.choose(&mut rng).map_or(Offset::ZERO, |extent| extent.offsets.start + 1);
            let expected = model.iter().filter(|extent| extent.offsets.end > offset).cloned();
            assert_eq!(extents.len(), model.len());
            assert!(extents.after(offset).eq(expected.clone()) && extents.after(offset).rev().eq(expected.rev()));
        }
    }

    #[test]
    fn appended_batches_and_the_markers_of_commits_are_packed() {
        let (mut extents, mut rng) = (ExtentMap::default(), StdRng::seed_from_u64(1));
        for offset in (0..=10 * PACKED_EXTENTS as i64).map(Offset) {
            let is_marker = offset.0 % 3 == 2;
            extents.push(if is_marker { marker(offset, 7, true) } else { fresh(offset..offset + 1, 7, &mut rng) });
        }
        assert_eq!(extents.body.len(), 10);
    }
}
