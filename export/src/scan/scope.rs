use std::ops::Range;

use roaring::RoaringTreemap;
use siltlog_metadata::Extent;

use crate::coverage::Area;
use crate::table::{Partitioning, Period};

/// The records of one partition that a pass is to see.
#[derive(Debug, Clone)]
pub(crate) struct Wanted {
    pub partition: u32,
    /// In order of offset. Any two have the same offsets, or none in common.
    pub areas: Vec<Area>,
    /// If there are these, only the records at these offsets.
    pub only: Option<RoaringTreemap>,
    /// Before this, the index does not tell committed records from the rest.
    pub markers_until: i64,
}

impl Wanted {
    pub fn new(partition: u32, areas: impl IntoIterator<Item = Area>) -> Self {
        Self {
            partition,
            areas: areas.into_iter().filter(|area| !area.is_empty()).collect(),
            only: None,
            markers_until: 0,
        }
    }

    pub fn start_offset(&self) -> i64 {
        self.areas.first().map_or(i64::MAX, |area| area.offsets.start)
    }

    pub fn has(&self, offset: i64, timestamp_ms: i64) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(offset as u64))
            && self.areas_in(offset..offset + 1).any(|area| area.has_time(timestamp_ms))
    }

    /// False if the index rules out every record of the extent.
    pub fn meets(&self, extent: &Extent) -> bool {
        let (min_ms, max_ms) = (extent.min_timestamp_ms.min(i64::MAX - 1), extent.max_timestamp_ms);
        let is_in_time = |area: &Area| area.times_ms.start <= max_ms && min_ms < area.times_ms.end;
        self.areas_in(extent.offsets.clone()).any(is_in_time) && self.may_have(extent.offsets.clone())
    }

    pub fn may_have(&self, offsets: Range<i64>) -> bool {
        let has_some = |only: &RoaringTreemap| {
            let mut later = only.iter();
            later.advance_to(offsets.start as u64);
            later.next().is_some_and(|offset| offset < offsets.end as u64)
        };
        self.areas_in(offsets.clone()).next().is_some() && self.only.as_ref().is_none_or(has_some)
    }

    /// True if the index shows that every record of the extent is wanted.
    pub fn holds(&self, extent: &Extent) -> bool {
        let holds = |area: &Area| {
            area.within(extent.offsets.clone()).offsets == extent.offsets
                && area.has_time(extent.min_timestamp_ms)
                && area.has_time(extent.max_timestamp_ms)
        };
        self.only.is_none() && self.areas_in(extent.offsets.clone()).any(holds)
    }

    /// The period of all the extent's records, if they are all wanted and have the same.
    pub fn sole_period(&self, extent: &Extent, partitioning: Partitioning) -> Option<Period> {
        let period = partitioning.period(extent.min_timestamp_ms);
        let is_plain = extent.offsets.start >= self.markers_until;
        (is_plain && period == partitioning.period(extent.max_timestamp_ms) && self.holds(extent)).then_some(period)
    }

    fn areas_in(&self, offsets: Range<i64>) -> impl Iterator<Item = &Area> {
        let first = self.areas.partition_point(|area| area.offsets.end <= offsets.start);
        self.areas[first..].iter().take_while(move |area| area.offsets.start < offsets.end)
    }
}
