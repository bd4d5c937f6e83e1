use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;

use super::extents::Extents;
use super::fact::Cleaning;
use super::producer::Producer;
use super::{Extent, Totals};

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Partition {
    pub(super) start_offset: i64,
    pub(super) end_offset: i64,
    pub(super) gaps_until: i64,
    pub(super) compacted_ms: Option<i64>,
    pub(super) produced_bytes: u64,
    pub(super) cleaning: Cleaning,
    pub(super) totals: Totals,
    pub(super) fresh_count: u64,
    /// The first may begin before `start_offset`.
    pub(super) extents: Extents,
    pub(super) producers: OrdMap<i64, Arc<Producer>>,
}

impl Partition {
    pub fn start_offset(&self) -> i64 {
        self.start_offset
    }

    /// The offset that the next record will get.
    pub fn end_offset(&self) -> i64 {
        self.end_offset
    }

    /// From here on every offset has its record.
    pub fn gaps_until(&self) -> i64 {
        self.gaps_until
    }

    /// The greatest timestamp that key compaction has acted on. The record that had it may be gone, as a tombstone goes.
    pub fn compacted_ms(&self) -> Option<i64> {
        self.compacted_ms
    }

    /// The size of every batch that it has ever taken.
    pub fn produced_bytes(&self) -> u64 {
        self.produced_bytes
    }

    pub fn cleaning(&self) -> Cleaning {
        self.cleaning
    }

    /// Of its extents, and so with whatever the first of them holds from before the start.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn stored_bytes(&self) -> u64 {
        self.totals.stored_bytes
    }

    /// An estimate if the start lies inside an extent that has gaps.
    pub fn record_count(&self) -> u64 {
        let Some(first) = self.extents().next() else { return 0 };
        self.totals.records - first.totals.records + first.share_from(self.start_offset, first.totals.records)
    }

    /// An estimate if an end of `offsets` lies inside an extent that has gaps.
    pub fn records_in(&self, offsets: Range<i64>) -> u64 {
        let gapless_from = self.gaps_until.clamp(offsets.start, offsets.end);
        let share = |extent: &Extent| {
            let [first, last] =
                [offsets.start, gapless_from].map(|from| extent.share_from(from, extent.totals.records));
            first - last
        };
        self.extents_in(offsets.start..gapless_from).map(share).sum::<u64>() + (offsets.end - gapless_from) as u64
    }

    pub fn has_fresh(&self) -> bool {
        self.fresh_count > 0
    }

    /// The extents that the state itself holds. Each may stand for a list of more.
    pub fn extents(&self) -> impl DoubleEndedIterator<Item = &Extent> + Send {
        self.extents.after(0)
    }

    /// The extent that holds `offset` or follows it, and all after that.
    pub fn extents_from(&self, offset: i64) -> impl DoubleEndedIterator<Item = &Extent> + Send {
        self.extents.after(offset)
    }

    /// The extents that overlap `offsets`.
    pub fn extents_in(&self, offsets: Range<i64>) -> impl Iterator<Item = &Extent> + Send {
        self.extents_from(offsets.start).take_while(move |extent| extent.offsets.start < offsets.end)
    }

    pub(super) fn insert(&mut self, extent: Extent) {
        self.totals += extent.totals;
        self.fresh_count += u64::from(extent.is_fresh());
        self.extents.insert(extent);
    }

    /// Takes a fresh extent that begins at the end.
    pub(super) fn append(&mut self, extent: Extent) {
        self.end_offset = extent.offsets.end;
        self.produced_bytes += extent.totals.batch_bytes;
        self.totals += extent.totals;
        self.fresh_count += 1;
        self.extents.push(extent);
    }

    /// Drops the extents that end within `(after, until]`.
    pub(super) fn remove(&mut self, after: i64, until: i64) {
        let ends = self.extents_from(after).map(|extent| extent.offsets.end).take_while(|end| *end <= until);
        for end in ends.collect::<Vec<_>>() {
            let extent = self.extents.remove(end).expect("it was seen just now");
            self.totals -= extent.totals;
            self.fresh_count -= u64::from(extent.is_fresh());
        }
    }

    /// Whether `extents` lie in order within `offsets`, and leave out only offsets that may be vacant.
    pub(super) fn is_covered<'a>(&self, offsets: Range<i64>, extents: impl IntoIterator<Item = &'a Extent>) -> bool {
        let vacant_until = self.gaps_until.max(self.start_offset);
        let follows = |end: i64, start: i64| start == end || (end..=vacant_until).contains(&start);
        let mut end = offsets.start;
        extents.into_iter().all(|extent| follows(std::mem::replace(&mut end, extent.offsets.end), extent.offsets.start))
            && follows(end, offsets.end)
    }
}
