//! The month's bill for the whole cluster, computed from each node's request counts and from a listing of the bucket.
//! This module does no I/O. The field names are part of the product's interface.

use std::ops::Range;
use std::time::Duration;

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveTime};
use serde::Serialize;
use siltlog_store::{Meter, RequestKind};
use utoipa::ToSchema;

use crate::UnitPrices;

/// The whole cluster's bill, in dollars at S3's prices in us-east-1. It leaves out the requests of commands (`compact`
/// among them), data transfer, and what storage classes other than STANDARD charge extra for requests and retrieval.
#[derive(Debug, Serialize, ToSchema)]
pub struct Bill {
    /// The cost of storage for the part of this month (UTC) that has passed, assuming that the store has held all along
    /// what it holds now.
    pub storage_so_far: f64,
    /// The cost of the requests of every node that has reported since `requests_since_ms`, even if it has stopped
    /// since.
    pub requests_so_far: f64,
    /// When the month began, or when the first of those nodes started if that was later.
    pub requests_since_ms: i64,
    /// The PUTs and LISTs in `requests_so_far`.
    pub write_requests: u64,
    /// The GETs and HEADs in `requests_so_far`.
    pub read_requests: u64,
    /// The monthly cost of storage, which is the total of `siltlog cost`.
    pub storage_per_month: f64,
    /// When the bucket was listed for `storage_per_month`. It is null until the first listing, and until then that
    /// figure leaves out the index and dead bytes.
    pub storage_listed_ms: Option<i64>,
    /// The monthly cost of requests, if they go on at the rate of the last `pace_seconds`.
    pub requests_per_month: f64,
    /// Fifteen minutes, or the time for which requests have been counted if that is less.
    pub pace_seconds: f64,
    /// How many of the listed nodes do not report their requests, so that the bill lacks some or all of those requests.
    pub nodes_left_out: usize,
}

/// Counts of the requests that S3 charges for.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct RequestCounts {
    /// PUT and LIST.
    pub writes: u64,
    /// GET and HEAD.
    pub reads: u64,
}

/// The requests to the store that one node has counted.
#[derive(Debug, Clone, Copy)]
pub struct NodeRequests {
    /// When the node started or its current month began, whichever was later.
    pub since_ms: i64,
    pub this_month: RequestCounts,
    /// The requests that the node made during the `recent_span` that ended `stopped_for` ago.
    pub recent: RequestCounts,
    pub recent_span: Duration,
    /// How long ago the node stopped running or reporting. It is zero while it does both.
    pub stopped_for: Duration,
}

impl Bill {
    /// The longest time over which the rate of requests is measured.
    pub const PACE_WINDOW: Duration = Duration::from_secs(15 * 60);

    pub fn new(
        nodes: &[NodeRequests],
        nodes_left_out: usize,
        storage_per_month: f64,
        storage_listed_ms: Option<i64>,
        now_ms: i64,
    ) -> Self {
        let month = month_of(now_ms);
        let month_seconds = (month.end - month.start) as f64 / 1000.0;
        let counted = || nodes.iter().filter(|node| month.contains(&node.since_ms));
        let this_month = RequestCounts {
            writes: counted().map(|node| node.this_month.writes).sum(),
            reads: counted().map(|node| node.this_month.reads).sum(),
        };
        // One window serves all nodes. With a window each, a node and the one that replaced it would both count in
        // full.
        let spans = nodes.iter().map(|node| node.stopped_for + node.recent_span);
        let window = spans.max().unwrap_or_default().min(Self::PACE_WINDOW);
        let recent_dollars = nodes.iter().fold(0.0, |sum, node| sum + node.dollars_within(window));
        Self {
            storage_so_far: storage_per_month * (now_ms - month.start) as f64 / 1000.0 / month_seconds,
            requests_so_far: this_month.dollars(),
            requests_since_ms: counted().map(|node| node.since_ms).min().unwrap_or(now_ms),
            write_requests: this_month.writes,
            read_requests: this_month.reads,
            storage_per_month,
            storage_listed_ms,
            requests_per_month: recent_dollars * month_seconds / window.as_secs_f64().max(1.0),
            pace_seconds: window.as_secs_f64(),
            nodes_left_out,
        }
    }
}

impl NodeRequests {
    /// The cost of the node's requests within the last `window`, assuming that they were spread evenly over
    /// `recent_span`.
    fn dollars_within(&self, window: Duration) -> f64 {
        match window.checked_sub(self.stopped_for) {
            Some(overlap) if overlap >= self.recent_span => self.recent.dollars(),
            Some(overlap) => self.recent.dollars() * overlap.div_duration_f64(self.recent_span),
            None => 0.0,
        }
    }
}

impl RequestCounts {
    /// The requests that `meter` has counted so far.
    pub fn of(meter: &Meter) -> Self {
        let count = |kind| meter.usage(kind).requests;
        Self {
            writes: count(RequestKind::Put) + count(RequestKind::List),
            reads: count(RequestKind::Get) + count(RequestKind::Head),
        }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { writes: self.writes - earlier.writes, reads: self.reads - earlier.reads }
    }

    pub fn dollars(self) -> f64 {
        (self.writes as f64 * UnitPrices::THOUSAND_WRITES + self.reads as f64 * UnitPrices::THOUSAND_READS) / 1000.0
    }
}

/// The calendar month (UTC) that contains `time_ms`, as a range of milliseconds since 1970.
pub fn month_of(time_ms: i64) -> Range<i64> {
    let day = DateTime::from_timestamp_millis(time_ms).unwrap_or_default().date_naive();
    let first = day.with_day(1).unwrap_or(day);
    let midnight_ms = |day: NaiveDate| day.and_time(NaiveTime::MIN).and_utc().timestamp_millis();
    midnight_ms(first)..midnight_ms(first + Months::new(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first moment of 2027.
    const NEW_YEAR_MS: i64 = 1_798_761_600_000;

    /// A node that made ten writes a second for `ran_minutes`.
    fn node(since_ms: i64, ran_minutes: u64, stopped_minutes: u64) -> NodeRequests {
        let counts = RequestCounts { writes: 600 * ran_minutes, reads: 0 };
        let (recent_span, stopped_for) = (Duration::from_mins(ran_minutes), Duration::from_mins(stopped_minutes));
        NodeRequests { since_ms, this_month: counts, recent: counts, recent_span, stopped_for }
    }

    #[test]
    fn replacing_a_node_leaves_the_request_rate_unchanged() {
        let pace = |nodes: &[NodeRequests]| Bill::new(nodes, 0, 0.0, None, NEW_YEAR_MS + 1).requests_per_month;
        let steady = 10.0 * 31.0 * 86_400.0 * UnitPrices::THOUSAND_WRITES / 1000.0;
        for nodes in [
            &[node(0, 15, 0)][..],
            &[node(0, 2, 0)],
            &[node(0, 15, 5), node(0, 5, 0)],
            &[node(0, 15, 40), node(0, 15, 0)],
        ] {
            assert!((pace(nodes) - steady).abs() < 1e-6, "{nodes:?}");
        }
    }

    #[test]
    fn a_new_month_leaves_out_the_requests_of_the_last() {
        let nodes = [node(NEW_YEAR_MS - 1, 15, 1), node(NEW_YEAR_MS, 1, 0)];
        let bill = Bill::new(&nodes, 0, 31.0, None, NEW_YEAR_MS + 86_400_000);
        assert_eq!((bill.write_requests, bill.requests_since_ms, bill.storage_so_far), (600, NEW_YEAR_MS, 1.0));
    }
}
