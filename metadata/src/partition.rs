use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;

use super::extents::Extents;
use super::fact::Cleaning;
use super::producer::Producer;
use super::{Abort, Block, Extent, Marker, Totals};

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
    /// By first offset, which is the order in which they come.
    pub(super) open: Vec<OpenTransaction>,
    pub(super) markers_until: i64,
    /// The most offsets that have lain between an abort's first record and its marker.
    pub(super) longest_abort: i64,
}

/// An open transaction's records in one partition. Tags are part of the format.
#[derive(Clone, Copy, PartialEq, serde::Serialize, prost::Message)]
pub struct OpenTransaction {
    #[prost(sfixed64, tag = "1")]
    pub producer_id: i64,
    #[prost(int64, tag = "2")]
    pub first_offset: i64,
    #[prost(uint64, tag = "3")]
    pub records: u64,
}

impl Partition {
    pub fn start_offset(&self) -> i64 {
        self.start_offset
    }

    /// The offset that the next record will get.
    pub fn end_offset(&self) -> i64 {
        self.end_offset
    }

    /// Every transaction with a record before this has ended. Readers of committed records stop here.
    pub fn stable_offset(&self) -> i64 {
        self.open.first().map_or(self.end_offset, |open| open.first_offset.max(self.start_offset))
    }

    /// Oldest first.
    pub fn open_transactions(&self) -> &[OpenTransaction] {
        &self.open
    }

    pub fn open_transaction(&self, producer_id: i64) -> Option<&OpenTransaction> {
        self.open.iter().find(|open| open.producer_id == producer_id)
    }

    /// By id.
    pub fn producers(&self) -> impl Iterator<Item = &Producer> {
        self.producers.values().map(Arc::as_ref)
    }

    /// From here on there is no marker, and no aborted record.
    pub fn markers_until(&self) -> i64 {
        self.markers_until
    }

    /// From here on every offset has a record that is neither a marker nor aborted.
    pub fn plain_from(&self) -> i64 {
        self.gaps_until.max(self.markers_until)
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

    /// The committed ones. An estimate if the start lies inside a transaction, or an extent that has gaps or markers.
    pub fn record_count(&self) -> u64 {
        let Some(first) = self.extents().next() else { return 0 };
        let live = |all: u64, in_first: u64| all - in_first + first.share_from(self.start_offset, in_first);
        // An abort's records count where its marker is, even those before the start.
        let aborting = self.extents_aborting(self.start_offset..self.start_offset + 1);
        let cut = aborting.filter(|extent| extent.offsets.start >= self.start_offset).flat_map(Extent::abort_list);
        let gone: u64 = cut.map(|abort| abort.share_of(abort.first_offset..self.start_offset)).sum();
        let uncommitted = live(self.totals.hidden, first.totals.hidden).saturating_sub(gone)
            + self.open.iter().map(|open| open.records).sum::<u64>();
        live(self.totals.records, first.totals.records).saturating_sub(uncommitted)
    }

    /// Those that are neither markers nor aborted. An estimate if an end of `offsets` lies before [`Self::plain_from`].
    pub fn records_in(&self, offsets: Range<i64>) -> u64 {
        let plain_from = self.plain_from().clamp(offsets.start, offsets.end);
        let count = |whole: fn(Totals) -> u64| -> u64 {
            let from = |extent: &Extent, offset| extent.share_from(offset, whole(extent.totals));
            let extents = self.extents_in(offsets.start..plain_from);
            extents.map(|extent| from(extent, offsets.start) - from(extent, plain_from)).sum()
        };
        count(|totals| totals.records).saturating_sub(count(|totals| totals.hidden)) + (offsets.end - plain_from) as u64
    }

    /// The extents that the state holds whose markers may abort records in `offsets`.
    pub fn extents_aborting(&self, offsets: Range<i64>) -> impl Iterator<Item = &Extent> + Send {
        let has_any = self.longest_abort > 0 && !offsets.is_empty() && offsets.start < self.markers_until;
        let reach = has_any.then(|| offsets.start..offsets.end.saturating_add(self.longest_abort));
        let near = reach.into_iter().flat_map(|reach| self.extents_in(reach));
        near.filter(move |extent| extent.aborts_before(offsets.end))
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

    /// Notes a transaction's batch that has just been appended.
    pub(super) fn keep_open(&mut self, producer_id: i64, first_offset: i64, records: u64) {
        match self.open.iter_mut().find(|open| open.producer_id == producer_id) {
            Some(open) => open.records += records,
            None => self.open.push(OpenTransaction { producer_id, first_offset, records }),
        }
    }

    /// Ends a transaction. `block` is the marker's.
    pub(super) fn mark(&mut self, marker: Marker, block: Arc<Block>) {
        let (producer_id, marker_offset) = (marker.producer_id, self.end_offset);
        let open = self.open.iter().position(|open| open.producer_id == producer_id).map(|at| self.open.remove(at));
        let abort = open.filter(|_| !marker.commits).map(|OpenTransaction { first_offset, records, .. }| {
            self.longest_abort = self.longest_abort.max(marker_offset - first_offset);
            Abort { producer_id, first_offset, marker_offset, records }
        });
        self.append(Extent::marker(marker_offset, block, marker.time_ms, abort));
        self.markers_until = self.end_offset;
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
