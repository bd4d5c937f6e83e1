//! Says which records a pass wants, and which extents the index lets it skip. A scope is one such entry for each
//! partition.

use std::ops::Range;

use roaring::RoaringTreemap;
use siltlog_metadata::{Extent, Offset};

use crate::coverage::Area;
use crate::table::{Partitioning, Period};

/// The records of one partition that a pass is to see.
#[derive(Debug, Clone)]
pub struct PartitionScope {
    pub partition: u32,
    /// The wanted areas, sorted by offset. Any two have either the same offsets or none in common.
    pub areas: Vec<Area>,
    /// If this is set, only the records at these offsets are wanted.
    pub only_offsets: Option<RoaringTreemap>,
    /// Below this offset there may be transaction markers and aborted records, so the index's counts are not counts of
    /// rows.
    pub markers_until: Offset,
}

impl PartitionScope {
    pub fn new(partition: u32, areas: impl IntoIterator<Item = Area>) -> Self {
        Self {
            partition,
            areas: areas.into_iter().filter(|area| !area.is_empty()).collect(),
            only_offsets: None,
            markers_until: Offset::ZERO,
        }
    }

    pub fn start_offset(&self) -> Offset {
        self.areas.first().map_or(Offset::MAX, |area| area.offsets.start)
    }

    /// Whether the record with this offset and timestamp is wanted.
    pub fn contains(&self, offset: Offset, timestamp_ms: i64) -> bool {
        self.only_offsets.as_ref().is_none_or(|only| only.contains(offset.0 as u64))
            && self.areas_in(offset..offset + 1).any(|area| area.contains_time(timestamp_ms))
    }

    /// Whether the extent may have a wanted record, as far as the index can tell.
    pub fn may_match_extent(&self, extent: &Extent) -> bool {
        let (min_ms, max_ms) = (extent.min_timestamp_ms.min(i64::MAX - 1), extent.max_timestamp_ms);
        let is_in_time = |area: &Area| area.times_ms.start <= max_ms && min_ms < area.times_ms.end;
        self.areas_in(extent.offsets.clone()).any(is_in_time) && self.may_match_offsets(extent.offsets.clone())
    }

    /// Whether any of these offsets may be wanted, whatever the records' timestamps are.
    pub fn may_match_offsets(&self, offsets: Range<Offset>) -> bool {
        let has_some = |only: &RoaringTreemap| {
            let mut later = only.iter();
            later.advance_to(offsets.start.0 as u64);
            later.next().is_some_and(|offset| offset < offsets.end.0 as u64)
        };
        self.areas_in(offsets.clone()).next().is_some() && self.only_offsets.as_ref().is_none_or(has_some)
    }

    /// Whether the index shows that every record of the extent is wanted.
    pub fn contains_extent(&self, extent: &Extent) -> bool {
        let covers = |area: &Area| {
            area.limit_offsets(extent.offsets.clone()).offsets == extent.offsets
                && area.contains_time(extent.min_timestamp_ms)
                && area.contains_time(extent.max_timestamp_ms)
        };
        self.only_offsets.is_none() && self.areas_in(extent.offsets.clone()).any(covers)
    }

    /// Returns the period of the extent's records, if they are all committed, all wanted and all in one period.
    pub fn single_period(&self, extent: &Extent, partitioning: Partitioning) -> Option<Period> {
        let period = partitioning.period(extent.min_timestamp_ms);
        let has_no_transactions = extent.offsets.start >= self.markers_until;
        (has_no_transactions && period == partitioning.period(extent.max_timestamp_ms) && self.contains_extent(extent))
            .then_some(period)
    }

    fn areas_in(&self, offsets: Range<Offset>) -> impl Iterator<Item = &Area> {
        let first = self.areas.partition_point(|area| area.offsets.end <= offsets.start);
        self.areas[first..].iter().take_while(move |area| area.offsets.start < offsets.end)
    }
}
