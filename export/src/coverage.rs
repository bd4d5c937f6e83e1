//! Tracks which records of a partition have been exported.
//!
//! Timestamps are in no order, so a range of times does not map to a range of offsets. A run therefore covers an area,
//! which is a range of offsets by a range of times, and a later run exports the part of its own area that is not
//! covered yet.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use siltlog_metadata::{Offset, Partition};

/// The records of a partition whose offset is in `offsets` and whose timestamp is in `times_ms`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Area {
    pub offsets: Range<Offset>,
    /// A half-open range cannot hold `i64::MAX`, so that timestamp is treated as `i64::MAX - 1`.
    pub times_ms: Range<i64>,
}

/// The union of the areas that have been exported, as consecutive intervals of offsets that start at 0.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage(Vec<CoveredInterval>);

/// An interval of offsets in which the same times have been exported. It starts where the previous interval ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct CoveredInterval {
    until_offset: Offset,
    /// The exported times, as half-open `[start, end]` ranges that are sorted and do not touch.
    times_ms: Vec<[i64; 2]>,
}

pub const ALL_TIMES: Range<i64> = i64::MIN..i64::MAX;

impl Area {
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty() || self.times_ms.is_empty()
    }

    pub fn contains_time(&self, timestamp_ms: i64) -> bool {
        self.times_ms.contains(&timestamp_ms.min(i64::MAX - 1))
    }

    /// Returns the part of this area that lies within `offsets`.
    pub fn limit_offsets(&self, offsets: Range<Offset>) -> Self {
        let offsets = self.offsets.start.max(offsets.start)..self.offsets.end.min(offsets.end);
        Self { offsets, times_ms: self.times_ms.clone() }
    }

    /// Whether key compaction has acted on a record beyond the end of this area, which may have superseded one in it.
    pub fn is_compacted_past(&self, partition: &Partition) -> bool {
        let is_past =
            |time_ms: i64| partition.gaps_until() > self.offsets.end || time_ms.min(i64::MAX - 1) >= self.times_ms.end;
        !self.is_empty() && partition.compacted_ms().is_some_and(is_past)
    }
}

impl Coverage {
    /// Returns the offset from which nothing has been exported.
    pub fn end_offset(&self) -> Offset {
        self.0.last().map_or(Offset::ZERO, |interval| interval.until_offset)
    }

    /// Marks `area` as exported, and joins neighbouring intervals that then have the same times.
    pub fn add(&mut self, area: &Area) {
        if area.is_empty() {
            return;
        }
        let [first, last] = [area.offsets.start, area.offsets.end].map(|offset| self.split_at(offset));
        let Range { start, end } = area.times_ms;
        for CoveredInterval { times_ms, .. } in &mut self.0[first..last] {
            let touched = times_ms.extract_if(.., |[from, until]| *from <= end && start <= *until);
            let joined = touched.fold([start, end], |[start, end], [from, until]| [start.min(from), end.max(until)]);
            times_ms.insert(times_ms.partition_point(|other| *other < joined), joined);
        }
        self.0.dedup_by(|later, earlier| {
            let is_same = later.times_ms == earlier.times_ms;
            earlier.until_offset = if is_same { later.until_offset } else { earlier.until_offset };
            is_same
        });
    }

    /// Returns the parts of `area` that are not covered, sorted by offset. Any two of them have either the same offsets
    /// or none in common.
    pub fn missing(&self, area: &Area) -> Vec<Area> {
        let (mut missing, mut from_offset) = (Vec::<Area>::new(), Offset::ZERO);
        let beyond = CoveredInterval { until_offset: Offset::MAX, times_ms: Vec::new() };
        for interval in self.0.iter().chain([&beyond]) {
            let offsets = area
                .limit_offsets(std::mem::replace(&mut from_offset, interval.until_offset)..interval.until_offset)
                .offsets;
            let mut from_ms = area.times_ms.start;
            for [start_ms, end_ms] in interval.times_ms.iter().chain([&[i64::MAX; 2]]) {
                let part = Area { offsets: offsets.clone(), times_ms: from_ms..area.times_ms.end.min(*start_ms) };
                from_ms = from_ms.max(*end_ms);
                missing.extend((!part.is_empty()).then_some(part));
            }
        }
        missing
    }

    /// Makes `offset` a boundary between intervals, and returns how many intervals lie before it.
    fn split_at(&mut self, offset: Offset) -> usize {
        if offset == Offset::ZERO {
            return 0;
        }
        let at = self.0.partition_point(|interval| interval.until_offset < offset);
        if self.0.get(at).is_none_or(|interval| interval.until_offset > offset) {
            let times_ms = self.0.get(at).map(|interval| interval.times_ms.clone()).unwrap_or_default();
            self.0.insert(at, CoveredInterval { until_offset: offset, times_ms });
        }
        at + 1
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    fn points(area: &Area) -> Vec<(i64, i64)> {
        Offset::each(area.offsets.clone())
            .flat_map(|Offset(offset)| area.times_ms.clone().map(move |time| (offset, time)))
            .collect()
    }

    #[test]
    fn missing_areas_hold_each_uncovered_point_exactly_once() {
        for seed in 0..500 {
            let (mut rng, mut coverage, mut covered) =
                (StdRng::seed_from_u64(seed), Coverage::default(), BTreeSet::new());
            for _ in 0..10 {
                let [offsets, times_ms] = [(); 2].map(|()| rng.random_range(0..8)..rng.random_range(0..12));
                let area = Area { offsets: Offset(offsets.start)..Offset(offsets.end), times_ms };
                let mut missing: Vec<_> = coverage.missing(&area).iter().flat_map(points).collect();
                missing.sort_unstable();
                assert_eq!(missing, Vec::from_iter(points(&area).into_iter().filter(|point| covered.insert(*point))));
                coverage.add(&area);
            }
            coverage.add(&Area { offsets: Offset::ZERO..Offset(12), times_ms: ALL_TIMES });
            assert_eq!(coverage.0.len(), 1);
        }
    }
}
