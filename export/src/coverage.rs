//! Which records of a partition have been exported. Timestamps are in no order, so a range of times is no range of
//! offsets: a run covers an area of the two, and a later run takes whatever of its own area is not covered yet.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Area {
    pub offsets: Range<i64>,
    /// The greatest timestamp there is counts as the one before it.
    pub times_ms: Range<i64>,
}

/// Strips of offsets, back to back from 0.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Coverage(Vec<Strip>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Strip {
    until_offset: i64,
    /// In order and apart, each from its first to before its second.
    times_ms: Vec<[i64; 2]>,
}

pub(crate) const ALL_TIMES: Range<i64> = i64::MIN..i64::MAX;

impl Area {
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty() || self.times_ms.is_empty()
    }

    pub fn has_time(&self, timestamp_ms: i64) -> bool {
        self.times_ms.contains(&timestamp_ms.min(i64::MAX - 1))
    }

    pub fn within(&self, offsets: Range<i64>) -> Self {
        let offsets = self.offsets.start.max(offsets.start)..self.offsets.end.min(offsets.end);
        Self { offsets, times_ms: self.times_ms.clone() }
    }
}

impl Coverage {
    pub fn end_offset(&self) -> i64 {
        self.0.last().map_or(0, |strip| strip.until_offset)
    }

    pub fn add(&mut self, area: &Area) {
        if area.is_empty() {
            return;
        }
        let [first, last] = [area.offsets.start, area.offsets.end].map(|offset| self.cut_at(offset));
        let Range { start, end } = area.times_ms;
        for Strip { times_ms, .. } in &mut self.0[first..last] {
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

    /// The parts of `area` that it lacks, in order of offset. Any two have the same offsets, or none in common.
    pub fn lacking(&self, area: &Area) -> Vec<Area> {
        let (mut lacking, mut from_offset) = (Vec::<Area>::new(), 0);
        let beyond = Strip { until_offset: i64::MAX, times_ms: Vec::new() };
        for strip in self.0.iter().chain([&beyond]) {
            let offsets =
                area.within(std::mem::replace(&mut from_offset, strip.until_offset)..strip.until_offset).offsets;
            let mut from_ms = area.times_ms.start;
            for [start_ms, end_ms] in strip.times_ms.iter().chain([&[i64::MAX; 2]]) {
                let part = Area { offsets: offsets.clone(), times_ms: from_ms..area.times_ms.end.min(*start_ms) };
                from_ms = from_ms.max(*end_ms);
                lacking.extend((!part.is_empty()).then_some(part));
            }
        }
        lacking
    }

    /// Returns how many strips lie before `offset`.
    fn cut_at(&mut self, offset: i64) -> usize {
        if offset == 0 {
            return 0;
        }
        let at = self.0.partition_point(|strip| strip.until_offset < offset);
        if self.0.get(at).is_none_or(|strip| strip.until_offset > offset) {
            let times_ms = self.0.get(at).map(|strip| strip.times_ms.clone()).unwrap_or_default();
            self.0.insert(at, Strip { until_offset: offset, times_ms });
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
        area.offsets.clone().flat_map(|offset| area.times_ms.clone().map(move |time| (offset, time))).collect()
    }

    #[test]
    fn what_is_lacking_is_each_point_that_no_earlier_area_had_once() {
        for seed in 0..500 {
            let (mut rng, mut coverage, mut had) = (StdRng::seed_from_u64(seed), Coverage::default(), BTreeSet::new());
            for _ in 0..10 {
                let [offsets, times_ms] = [(); 2].map(|()| rng.random_range(0..8)..rng.random_range(0..12));
                let area = Area { offsets, times_ms };
                let mut lacking: Vec<_> = coverage.lacking(&area).iter().flat_map(points).collect();
                lacking.sort_unstable();
                assert_eq!(lacking, Vec::from_iter(points(&area).into_iter().filter(|point| had.insert(*point))));
                coverage.add(&area);
            }
            coverage.add(&Area { offsets: 0..12, times_ms: ALL_TIMES });
            assert_eq!(coverage.0.len(), 1);
        }
    }
}
