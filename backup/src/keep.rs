//! Chooses the points that a backup keeps.

use siltlog_store::Now;

use crate::Point;

/// Which points are kept. A point stays if any one rule keeps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeepPolicy {
    /// This many of the latest points are kept, and always at least one.
    pub last: u32,
    /// The last point of a day in UTC is kept, for this many of the days that have one.
    pub daily: u32,
    /// The same for weeks, which begin on Monday.
    pub weekly: u32,
}

const DAY_MS: i64 = 24 * 60 * 60 * 1000;

impl KeepPolicy {
    pub const DEFAULT: Self = Self { last: 3, daily: 7, weekly: 4 };

    /// The points to keep out of `points`, which are in the order in which they were made.
    ///
    /// Periods are counted, so no jump of the date and no pause in the backups makes the points expire together. A
    /// period must also be past by the earliest clock, so that points with wrong dates do not push the others out.
    pub fn choose(self, points: &[Point], now: Now) -> Vec<Point> {
        let first_latest = points.len().saturating_sub(self.last.max(1) as usize);
        let mut is_kept = Vec::from_iter((0..points.len()).map(|at| at >= first_latest));
        for (count, days) in [(self.daily, 1), (self.weekly, 7)].into_iter().filter(|(count, _)| *count > 0) {
            // 1 January 1970 was a Thursday.
            let period = |time_ms: i64| (time_ms.div_euclid(DAY_MS) + 3).div_euclid(days);
            let period_of = |at: usize| points.get(at).map(|point| period(point.time_ms));
            let last_of_periods = (0..points.len()).rev().filter(|at| period_of(*at) != period_of(at + 1));
            for (at, later_periods) in last_of_periods.zip(0..) {
                is_kept[at] |= later_periods < count || period_of(at) > Some(period(now.removal_ms) - i64::from(count));
            }
        }
        points.iter().zip(is_kept).filter_map(|(point, is_kept)| is_kept.then_some(*point)).collect()
    }
}
