//! One partition, and its part of the checkpoint.

use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;

use super::extent_map::ExtentMap;
use crate::apply::require;
use crate::erasures::ErasureFilter;
use crate::{
    Abort, Block, Cleaning, Contradiction, Extent, Marker, Offset, OpenTransaction, ProducerState, StoredPartition,
    Totals,
};

/// One partition: its offsets, the top of its index, its producers and its open transactions.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Partition {
    pub(super) start_offset: Offset,
    pub(super) end_offset: Offset,
    pub(super) gaps_until: Offset,
    pub(super) compacted_ms: Option<i64>,
    pub(super) produced_bytes: u64,
    pub(super) cleaning: Cleaning,
    pub(super) totals: Totals,
    pub(super) fresh_count: u64,
    /// The first extent may begin before `start_offset`.
    pub(super) extents: ExtentMap,
    pub(crate) producers: OrdMap<i64, Arc<ProducerState>>,
    /// The open transactions, sorted by first offset, which is the order in which they are added.
    pub(super) open: Vec<OpenTransaction>,
    pub(super) markers_until: Offset,
    /// The greatest distance that there has been between an aborted transaction's first record and its marker.
    pub(super) longest_abort: i64,
    /// It follows from the topic's erasures, so it is not stored.
    pub(super) erasure_filter: Option<Arc<ErasureFilter>>,
}

impl Partition {
    pub fn start_offset(&self) -> Offset {
        self.start_offset
    }

    /// The offset that the next record will get.
    pub fn end_offset(&self) -> Offset {
        self.end_offset
    }

    /// The last stable offset: every transaction with a record before it has ended. Readers of committed records stop
    /// here.
    pub fn stable_offset(&self) -> Offset {
        self.open.first().map_or(self.end_offset, |open| open.first_offset().max(self.start_offset))
    }

    /// The transactions that have records here and have not ended, oldest first.
    pub fn open_transactions(&self) -> &[OpenTransaction] {
        &self.open
    }

    pub fn open_transaction(&self, producer_id: i64) -> Option<&OpenTransaction> {
        self.open.iter().find(|open| open.producer_id == producer_id)
    }

    /// The idempotent producers that the partition remembers, sorted by id.
    pub fn producers(&self) -> impl Iterator<Item = &ProducerState> {
        self.producers.values().map(Arc::as_ref)
    }

    /// From this offset on there is no marker and no aborted record.
    pub fn markers_until(&self) -> Offset {
        self.markers_until
    }

    /// From this offset on, every offset has a record that is neither a marker nor aborted.
    pub fn plain_from(&self) -> Offset {
        self.gaps_until.max(self.markers_until)
    }

    /// From this offset on, every offset has a record.
    pub fn gaps_until(&self) -> Offset {
        self.gaps_until
    }

    /// The greatest timestamp that key compaction has acted on. The record that had it may be gone, since tombstones
    /// expire.
    pub fn compacted_ms(&self) -> Option<i64> {
        self.compacted_ms
    }

    /// Says which records readers must leave out. It is `None` unless the log may still have erased records here.
    pub fn erasure_filter(&self) -> Option<&Arc<ErasureFilter>> {
        self.erasure_filter.as_ref()
    }

    /// Erased records leave gaps, even while their bytes are still there.
    pub(crate) fn set_erasure_filter(&mut self, filter: Option<Arc<ErasureFilter>>) {
        let last_range = filter.as_ref().and_then(|filter| filter.ranges().last());
        self.gaps_until = last_range.map_or(self.gaps_until, |range| self.gaps_until.max(range.end));
        self.erasure_filter = filter;
    }

    /// The size of every batch that the partition has ever accepted.
    pub fn produced_bytes(&self) -> u64 {
        self.produced_bytes
    }

    /// How far key compaction has come.
    pub fn cleaning(&self) -> Cleaning {
        self.cleaning
    }

    /// The sum over its extents. This includes whatever the first extent holds from before the start offset.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn stored_bytes(&self) -> u64 {
        self.totals.stored_bytes
    }

    /// The number of committed records. It is an estimate if the start offset lies inside a transaction, or inside an
    /// extent that has gaps or markers.
    pub fn record_count(&self) -> u64 {
        let Some(first) = self.extents().next() else { return 0 };
        let retained = |all: u64, in_first: u64| all - in_first + first.share_from(self.start_offset, in_first);
        // An abort's records are counted where its marker is, even those that lie before the start.
        let aborting = self.extents_aborting(self.start_offset..self.start_offset + 1);
        let straddling = aborting.filter(|extent| extent.offsets.start >= self.start_offset);
        let before_start = |abort: &Abort| abort.share_of(abort.first_offset()..self.start_offset);
        let trimmed: u64 = straddling.map(|extent| extent.abort_list().iter().map(before_start).sum::<u64>()).sum();
        let uncommitted = retained(self.totals.hidden, first.totals.hidden).saturating_sub(trimmed)
            + self.open.iter().map(|open| open.records).sum::<u64>();
        retained(self.totals.records, first.totals.records).saturating_sub(uncommitted)
    }

    /// The number of records in `offsets` that are neither markers nor aborted. It is an estimate if either end lies
    /// before [`Self::plain_from`].
    pub fn records_in(&self, offsets: Range<Offset>) -> u64 {
        let plain_from = self.plain_from().clamp(offsets.start, offsets.end);
        let count = |whole: fn(Totals) -> u64| -> u64 {
            let from = |extent: &Extent, offset| extent.share_from(offset, whole(extent.totals));
            let extents = self.extents_in(offsets.start..plain_from);
            extents.map(|extent| from(&extent, offsets.start) - from(&extent, plain_from)).sum()
        };
        count(|totals| totals.records).saturating_sub(count(|totals| totals.hidden)) + (offsets.end - plain_from) as u64
    }

    /// Those of the state's own extents whose markers may abort records in `offsets`.
    pub fn extents_aborting(&self, offsets: Range<Offset>) -> impl Iterator<Item = Extent> + Send {
        let has_any = self.longest_abort > 0 && !offsets.is_empty() && offsets.start < self.markers_until;
        let reach = has_any.then(|| offsets.start..offsets.end.saturating_add(self.longest_abort));
        let near = reach.into_iter().flat_map(|reach| self.extents_in(reach));
        near.filter(move |extent| extent.aborts_before(offsets.end))
    }

    /// Whether any of its extents has not been sealed.
    pub fn has_fresh(&self) -> bool {
        self.fresh_count > 0
    }

    /// The extents that the state itself holds. Each may stand for a list of smaller ones.
    pub fn extents(&self) -> impl DoubleEndedIterator<Item = Extent> + Send {
        self.extents.after(Offset::ZERO)
    }

    /// The extent that holds `offset` or follows it, and all later ones.
    pub fn extents_from(&self, offset: Offset) -> impl DoubleEndedIterator<Item = Extent> + Send {
        self.extents.after(offset)
    }

    /// The extents that overlap `offsets`.
    pub fn extents_in(&self, offsets: Range<Offset>) -> impl Iterator<Item = Extent> + Send {
        self.extents_from(offsets.start).take_while(move |extent| extent.offsets.start < offsets.end)
    }

    /// Adds extents that are in order, and that overlap none of the partition's own.
    pub(super) fn insert(&mut self, extents: impl Iterator<Item = Extent>) {
        self.extents.insert(extents.inspect(|extent| {
            self.totals += extent.totals;
            self.fresh_count += u64::from(extent.is_fresh());
        }));
    }

    /// Adds a fresh extent that begins at the end offset.
    pub(super) fn append(&mut self, extent: Extent) {
        self.end_offset = extent.offsets.end;
        self.produced_bytes += extent.totals.batch_bytes;
        self.totals += extent.totals;
        self.fresh_count += 1;
        self.extents.push(extent);
    }

    /// Counts a transactional batch that has just been appended.
    pub(super) fn add_to_open_transaction(&mut self, producer_id: i64, first_offset: Offset, records: u64) {
        match self.open.iter_mut().find(|open| open.producer_id == producer_id) {
            Some(open) => open.records += records,
            None => self.open.push(OpenTransaction { producer_id, first_offset: first_offset.0, records }),
        }
    }

    /// Takes records off the count of the producer's open transaction, if `base_offset` lies in that.
    pub(crate) fn uncount_open_records(&mut self, producer_id: i64, base_offset: Offset, records: u64) {
        if let Some(open) = self.open.iter_mut().find(|open| open.producer_id == producer_id)
            && open.first_offset() <= base_offset
        {
            open.records = open.records.saturating_sub(records);
        }
    }

    /// Ends a transaction in this partition. `block` comes from [`Marker::block`].
    pub(crate) fn append_marker(&mut self, marker: Marker, block: Arc<Block>) {
        let (producer_id, marker_offset) = (marker.producer_id, self.end_offset);
        let open = self.open.iter().position(|open| open.producer_id == producer_id).map(|at| self.open.remove(at));
        let abort = open.filter(|_| !marker.commits).map(|open| {
            self.longest_abort = self.longest_abort.max(marker_offset - open.first_offset());
            Abort::new(producer_id, open.first_offset(), marker_offset, open.records)
        });
        self.append(Extent::marker(marker_offset, block, marker.time_ms, abort));
        self.markers_until = self.end_offset;
    }

    /// Drops the extents that end within `(after, until]`.
    pub(super) fn remove(&mut self, after: Offset, until: Offset) {
        self.extents.remove(after, until, |extent| {
            self.totals -= extent.totals;
            self.fresh_count -= u64::from(extent.is_fresh());
        });
    }

    /// Whether `extents` lie in order within `offsets`, and leave out only offsets that may have no record.
    pub(super) fn is_covered<'a>(&self, offsets: Range<Offset>, extents: impl IntoIterator<Item = &'a Extent>) -> bool {
        let (follows, mut end) = (self.may_follow(), offsets.start);
        extents.into_iter().all(|extent| follows(std::mem::replace(&mut end, extent.offsets.end), extent.offsets.start))
            && follows(end, offsets.end)
    }

    /// A test of whether an extent may start at its second argument when the one before it ends at the first.
    fn may_follow(&self) -> impl Fn(Offset, Offset) -> bool + use<> {
        let vacant_until = self.gaps_until.max(self.start_offset);
        move |end, start| start == end || (end..=vacant_until).contains(&start)
    }
}

impl Cleaning {
    pub fn new(until_offset: Offset, produced_bytes: u64, exact_until_offset: Offset, stale_bytes: u64) -> Self {
        Self { until_offset: until_offset.0, produced_bytes, exact_until_offset: exact_until_offset.0, stale_bytes }
    }
}

impl Partition {
    pub(crate) fn counts(&self) -> PartitionCounts {
        let (extents, producers) = (self.extents.len() as u64, self.producers.len() as u64);
        PartitionCounts { extents, fresh_extents: self.fresh_count, producers }
    }

    /// The stored form, without the extents. `checkpoint_codec.rs` adds those.
    pub(crate) fn store(&self) -> StoredPartition {
        StoredPartition {
            start_offset: self.start_offset.0,
            end_offset: self.end_offset.0,
            extents: Vec::new(),
            producers: self.producers().cloned().collect(),
            gaps_until: self.gaps_until.0,
            produced_bytes: self.produced_bytes,
            cleaning: self.cleaning,
            compacted_ms: self.compacted_ms,
            open: self.open.clone(),
            markers_until: self.markers_until.0,
            longest_abort: self.longest_abort,
        }
    }

    /// Restores all but the extents. [`Self::restore_extents`] must follow.
    pub(crate) fn restore(stored: StoredPartition) -> Result<Self, Contradiction> {
        let mut partition = Self {
            start_offset: Offset(stored.start_offset),
            end_offset: Offset(stored.end_offset),
            gaps_until: Offset(stored.gaps_until),
            compacted_ms: stored.compacted_ms,
            produced_bytes: stored.produced_bytes,
            cleaning: stored.cleaning,
            open: stored.open,
            markers_until: Offset(stored.markers_until),
            longest_abort: stored.longest_abort,
            ..Self::default()
        };
        for producer in stored.producers {
            let id = producer.recent.first().ok_or(Contradiction("a producer has no batches"))?.producer_id;
            partition.producers.insert(id, Arc::new(producer));
        }
        Ok(partition)
    }

    pub(crate) fn restore_extents(
        &mut self,
        extents: impl Iterator<Item = Result<Extent, Contradiction>>,
    ) -> Result<(), Contradiction> {
        const UNCOVERED: &str = "a partition's extents do not cover its offsets";
        let (follows, mut end, mut outcome) = (self.may_follow(), Offset::ZERO, Ok(()));
        let checked = extents.map(|extent| {
            let extent = extent?;
            require(follows(std::mem::replace(&mut end, extent.offsets.end), extent.offsets.start), UNCOVERED)?;
            Ok(extent)
        });
        self.insert(checked.map_while(|extent| extent.map_err(|why| outcome = Err(why)).ok()).fuse());
        outcome.and(require(follows(end, self.end_offset), UNCOVERED))
    }
}

/// How many entries some partitions add to the state.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) struct PartitionCounts {
    pub extents: u64,
    pub fresh_extents: u64,
    pub producers: u64,
}

impl std::ops::AddAssign for PartitionCounts {
    fn add_assign(&mut self, other: Self) {
        self.extents += other.extents;
        self.fresh_extents += other.fresh_extents;
        self.producers += other.producers;
    }
}

impl std::ops::SubAssign for PartitionCounts {
    fn sub_assign(&mut self, other: Self) {
        self.extents -= other.extents;
        self.fresh_extents -= other.fresh_extents;
        self.producers -= other.producers;
    }
}
