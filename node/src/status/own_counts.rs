//! Divides this node's running count of requests to the store into this month's and the recent ones. Nothing here does
//! I/O.

use std::collections::VecDeque;
use std::time::Duration;

use siltlog_admin::{Bill, NodeRequests, RequestCounts, month_of};
use tokio::time::Instant;

/// The samples of this node's running count that its status is worked out from.
pub(super) struct OwnCounts {
    /// When the node started, or its month began.
    since_ms: i64,
    /// The running count at `since_ms`.
    counts_at_start: RequestCounts,
    /// The running counts over the bill's window, oldest first. The first of all is taken after start-up, whose burst
    /// of requests says nothing of the pace.
    samples: VecDeque<(Instant, RequestCounts)>,
    /// When the last sample was taken.
    sampled_ms: i64,
}

impl OwnCounts {
    pub fn new(now_ms: i64) -> Self {
        Self {
            since_ms: now_ms,
            counts_at_start: RequestCounts::default(),
            samples: VecDeque::new(),
            sampled_ms: now_ms,
        }
    }

    /// Takes a sample, and returns the figures for the node's status. `counts` must be the totals since the process
    /// began.
    pub fn advance(&mut self, counts: RequestCounts, now_ms: i64) -> NodeRequests {
        let (now, month) = (Instant::now(), month_of(now_ms));
        if !month.contains(&self.since_ms) {
            self.counts_at_start = self.samples.back().map_or(self.counts_at_start, |(_, counts)| *counts);
            // A clock that has jumped here from another month has not counted this one from its start.
            self.since_ms = if month_of(self.sampled_ms).end == month.start { month.start } else { now_ms };
        }
        self.sampled_ms = now_ms;
        self.samples.push_back((now, counts));
        while self.samples.get(1).is_some_and(|(at, _)| now - *at >= Bill::PACE_WINDOW) {
            self.samples.pop_front();
        }
        let (first_at, first) = self.samples[0];
        NodeRequests {
            since_ms: self.since_ms,
            this_month: counts.since(self.counts_at_start),
            recent: counts.since(first),
            recent_span: now - first_at,
            stopped_for: Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_month_starts_afresh_at_midnight_and_the_pace_goes_on() {
        const NEW_YEAR_MS: i64 = 1_798_761_600_000;
        let began_ms = NEW_YEAR_MS - 20 * 60_000 + 1;
        let mut own = OwnCounts::new(began_ms);
        for minute in 0..25 {
            let counts = RequestCounts { writes: 500 + minute, reads: 0 };
            let requests = own.advance(counts, began_ms + minute as i64 * 60_000);
            let expected = if minute < 20 { (began_ms, 500 + minute) } else { (NEW_YEAR_MS, minute - 19) };
            assert_eq!((requests.since_ms, requests.this_month.writes), expected);
            assert_eq!((requests.recent.writes, requests.recent_span.as_secs()), (minute.min(15), minute.min(15) * 60));
            tokio::time::advance(Duration::from_secs(60)).await;
        }
    }
}
