//! The metrics that are counted as things happen: the listeners' traffic and connections, and the compactor's passes.

use std::iter::Sum;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};
use siltlog_mirror::Mirror;
use siltlog_reader::Fetched;
use siltlog_segment::Batch;
use tokio::time::Instant;

use super::registry::{counters, register};

/// One node's running counts. The label `door` names the listener that a series belongs to.
pub struct Metrics {
    pub(super) registry: Registry,
    pub(crate) kafka: Traffic,
    pub(crate) http: Traffic,
    pub(crate) http_requests: IntCounterVec,
    /// The number of open connections at all listeners together.
    pub(crate) all_connections: Arc<AtomicUsize>,
    connections: IntGaugeVec,
    refused_connections: IntCounterVec,
    passes: OutcomeCounters,
    /// When a pass of the compactor last succeeded.
    last_success: Gauge,
    /// The mirror that this node runs, if it runs one.
    pub(super) mirror: OnceLock<Arc<Mirror>>,
}

/// The produce and fetch metrics of one API, Kafka's or HTTP.
pub(crate) struct Traffic {
    produces: OutcomeCounters,
    produced_records: IntCounter,
    produced_bytes: IntCounter,
    produce_seconds: Histogram,
    fetches: OutcomeCounters,
    fetched_bytes: IntCounter,
    fetch_seconds: Histogram,
}

/// How many records a request has stored, and the size of their batches.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct RecordTotals {
    pub records: u64,
    pub size_bytes: u64,
}

/// A counter of failures, and then a counter of successes.
struct OutcomeCounters([IntCounter; 2]);

const LATENCY_BUCKETS_SECONDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.175, 0.25, 0.35, 0.5, 1.0, 2.5, 5.0, 10.0];

impl Metrics {
    /// A node that runs no compactor exposes no series about passes, because they would look overdue.
    pub fn new(has_compactor: bool) -> Self {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| counters(&registry, name, help, labels);
        let histogram = |name: &str, help: &str| {
            let options = HistogramOpts::new(format!("siltlog_{name}"), help).buckets(LATENCY_BUCKETS_SECONDS.into());
            register(&registry, HistogramVec::new(options, &["door"]))
        };
        let produces = counter("produce_requests_total", "Requests to store records.", &["door", "outcome"]);
        let produced_records = counter("produce_records_total", "Records that were acknowledged.", &["door"]);
        let produced_bytes =
            counter("produce_bytes_total", "The size of the batches that were acknowledged.", &["door"]);
        let produce_seconds =
            histogram("produce_seconds", "The time from the arrival of a whole produce request to its outcome.");
        let fetches = counter("fetch_requests_total", "Fetches, including empty ones.", &["door", "outcome"]);
        let fetched_bytes = counter("fetch_bytes_total", "The size of the batches that were fetched.", &["door"]);
        let fetch_seconds =
            histogram("fetch_seconds", "The time to read a fetch's records, not counting the wait for new ones.");
        let [kafka, http] = ["kafka", "http"].map(|listener| Traffic {
            produces: OutcomeCounters::new(&produces, &[listener]),
            produced_records: produced_records.with_label_values(&[listener]),
            produced_bytes: produced_bytes.with_label_values(&[listener]),
            produce_seconds: produce_seconds.with_label_values(&[listener]),
            fetches: OutcomeCounters::new(&fetches, &[listener]),
            fetched_bytes: fetched_bytes.with_label_values(&[listener]),
            fetch_seconds: fetch_seconds.with_label_values(&[listener]),
        });
        let http_requests = counter("http_requests_total", "Responses of the HTTP API.", &["route", "status"]);
        let connections = IntGaugeVec::new(Opts::new("siltlog_connections", "Connections that are open."), &["door"]);
        let connections = register(&registry, connections);
        let refused_connections =
            counter("connections_refused_total", "Connections that were refused because of a limit.", &["door"]);

        let compactor_registry = if has_compactor { registry.clone() } else { Registry::new() };
        let passes = counters(&compactor_registry, "compactor_passes_total", "Passes of the compactor.", &["outcome"]);
        let last_success = Gauge::new(
            "siltlog_compactor_last_success_timestamp_seconds",
            "When a pass of the compactor last did all the work that was due, or 0 before the first such pass.",
        );
        let (passes, last_success) = (OutcomeCounters::new(&passes, &[]), register(&compactor_registry, last_success));
        Self {
            registry,
            kafka,
            http,
            http_requests,
            all_connections: Arc::default(),
            connections,
            refused_connections,
            passes,
            last_success,
            mirror: OnceLock::new(),
        }
    }

    /// Adds the series of a node's one mirror, and returns the counter of its restarts.
    pub fn watch_mirror(&self, mirror: Arc<Mirror>) -> IntCounter {
        assert!(self.mirror.set(mirror).is_ok(), "a node runs one mirror");
        let help = "How often the mirror has failed as a whole, and been started again.";
        counters(&self.registry, "mirror_restarts_total", help, &[]).with_label_values::<&str>(&[])
    }

    pub fn record_compactor_pass(&self, is_success: bool, now_ms: i64) {
        self.passes.count(is_success);
        if is_success {
            self.last_success.set(now_ms as f64 / 1000.0);
        }
    }

    /// Returns a listener's gauge of open connections, and its counter of refused ones.
    pub(crate) fn connections(&self, listener: &str) -> (IntGauge, IntCounter) {
        (self.connections.with_label_values(&[listener]), self.refused_connections.with_label_values(&[listener]))
    }

    /// The bytes that have been fetched through both APIs.
    pub(crate) fn fetched_bytes(&self) -> u64 {
        self.kafka.fetched_bytes.get() + self.http.fetched_bytes.get()
    }
}

impl Traffic {
    pub fn record_produce(&self, began_at: Instant, stored: RecordTotals, is_success: bool) {
        self.produces.count(is_success);
        self.produced_records.inc_by(stored.records);
        self.produced_bytes.inc_by(stored.size_bytes);
        self.produce_seconds.observe(began_at.elapsed().as_secs_f64());
    }

    /// Only a fetch that returns records counts towards the latency.
    pub fn record_fetch(&self, fetched: &Fetched) {
        let size_bytes: usize = fetched.partitions.iter().flatten().map(|partition| partition.batches.len()).sum();
        self.fetches.count(fetched.partitions.iter().all(Result::is_ok));
        if size_bytes > 0 {
            self.fetched_bytes.inc_by(size_bytes as u64);
            self.fetch_seconds.observe(fetched.began_at.elapsed().as_secs_f64());
        }
    }
}

impl RecordTotals {
    /// A batch whose header cannot be read counts as having no records.
    pub fn of_batch(bytes: &Bytes) -> Self {
        let records = Batch::split_from(&mut bytes.clone()).map_or(0, |batch| batch.record_count().max(0));
        Self { records: records as u64, size_bytes: bytes.len() as u64 }
    }
}

impl Sum for RecordTotals {
    fn sum<I: Iterator<Item = Self>>(totals: I) -> Self {
        totals.fold(Self::default(), |sum, next| Self {
            records: sum.records + next.records,
            size_bytes: sum.size_bytes + next.size_bytes,
        })
    }
}

impl OutcomeCounters {
    /// The outcome must be the last label of `counters`. `other_labels` has the values of those before it.
    fn new(counters: &IntCounterVec, other_labels: &[&str]) -> Self {
        Self(["error", "ok"].map(|outcome| counters.with_label_values(&[other_labels, &[outcome]].concat())))
    }

    fn count(&self, is_success: bool) {
        self.0[usize::from(is_success)].inc();
    }
}
