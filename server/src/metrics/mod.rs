//! Prometheus metrics. Those of the doors and the compactor are counted as things happen; the rest are read off the
//! node and its state at each scrape.

mod scrape;

use std::iter::Sum;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use bytes::Bytes;
use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};
use siltlog_reader::Fetched;
use siltlog_segment::Batch;
use tokio::time::Instant;

pub(crate) use self::scrape::scrape;

pub struct Meters {
    registry: Registry,
    pub(crate) kafka: Traffic,
    pub(crate) http: Traffic,
    pub(crate) http_requests: IntCounterVec,
    /// At all doors together.
    pub(crate) sockets: Arc<AtomicUsize>,
    connections: IntGaugeVec,
    refused_connections: IntCounterVec,
    passes: Outcomes,
    last_success: Gauge,
}

/// What goes through one door.
pub(crate) struct Traffic {
    produces: Outcomes,
    produced_records: IntCounter,
    produced_bytes: IntCounter,
    produce_seconds: Histogram,
    fetches: Outcomes,
    fetched_bytes: IntCounter,
    fetch_seconds: Histogram,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Volume {
    pub records: u64,
    pub size_bytes: u64,
}

/// Failures, then successes.
struct Outcomes([IntCounter; 2]);

const SECONDS: [f64; 15] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.175, 0.25, 0.35, 0.5, 1.0, 2.5, 5.0, 10.0];
const SOUND: &str = "the metric's name and labels are valid, and its own";

impl Meters {
    /// A node that runs no compactor shows no series of its passes, which would look overdue.
    pub fn new(has_compactor: bool) -> Self {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| counters(&registry, name, help, labels);
        let histogram = |name: &str, help: &str| {
            let options = HistogramOpts::new(format!("siltlog_{name}"), help).buckets(SECONDS.into());
            register(&registry, HistogramVec::new(options, &["door"]))
        };
        let produces = counter("produce_requests_total", "Requests to store records.", &["door", "outcome"]);
        let produced_records = counter("produce_records_total", "Records acknowledged.", &["door"]);
        let produced_bytes = counter("produce_bytes_total", "The size of the batches acknowledged.", &["door"]);
        let produce_seconds = histogram("produce_seconds", "From the arrival of a whole request to its outcome.");
        let fetches = counter("fetch_requests_total", "Fetches, empty ones too.", &["door", "outcome"]);
        let fetched_bytes = counter("fetch_bytes_total", "The size of the batches fetched.", &["door"]);
        let fetch_seconds = histogram("fetch_seconds", "Reading the records of a fetch, without the wait for any.");
        let [kafka, http] = ["kafka", "http"].map(|door| Traffic {
            produces: Outcomes::new(&produces, &[door]),
            produced_records: produced_records.with_label_values(&[door]),
            produced_bytes: produced_bytes.with_label_values(&[door]),
            produce_seconds: produce_seconds.with_label_values(&[door]),
            fetches: Outcomes::new(&fetches, &[door]),
            fetched_bytes: fetched_bytes.with_label_values(&[door]),
            fetch_seconds: fetch_seconds.with_label_values(&[door]),
        });
        let http_requests = counter("http_requests_total", "Answers of the HTTP door.", &["route", "status"]);
        let connections = IntGaugeVec::new(Opts::new("siltlog_connections", "Those that are open."), &["door"]);
        let connections = register(&registry, connections);
        let refused_connections = counter("connections_refused_total", "Those that were past a limit.", &["door"]);

        let shown = if has_compactor { registry.clone() } else { Registry::new() };
        let passes = counters(&shown, "compactor_passes_total", "The compactor's passes.", &["outcome"]);
        let last_success = Gauge::new(
            "siltlog_compactor_last_success_timestamp_seconds",
            "When a pass last did all that was due; 0 before the first.",
        );
        let (passes, last_success) = (Outcomes::new(&passes, &[]), register(&shown, last_success));
        Self {
            registry,
            kafka,
            http,
            http_requests,
            sockets: Arc::default(),
            connections,
            refused_connections,
            passes,
            last_success,
        }
    }

    pub fn compacted(&self, is_success: bool, now_ms: i64) {
        self.passes.count(is_success);
        if is_success {
            self.last_success.set(now_ms as f64 / 1000.0);
        }
    }

    /// Those of a door that are open, and those that it has refused.
    pub(crate) fn connections(&self, door: &str) -> (IntGauge, IntCounter) {
        (self.connections.with_label_values(&[door]), self.refused_connections.with_label_values(&[door]))
    }

    pub(crate) fn fetched_bytes(&self) -> u64 {
        self.kafka.fetched_bytes.get() + self.http.fetched_bytes.get()
    }
}

impl Traffic {
    pub fn produced(&self, began_at: Instant, stored: Volume, is_success: bool) {
        self.produces.count(is_success);
        self.produced_records.inc_by(stored.records);
        self.produced_bytes.inc_by(stored.size_bytes);
        self.produce_seconds.observe(began_at.elapsed().as_secs_f64());
    }

    pub fn fetched(&self, fetched: &Fetched) {
        let size_bytes: usize = fetched.partitions.iter().flatten().map(|part| part.batches.len()).sum();
        self.fetches.count(fetched.partitions.iter().all(Result::is_ok));
        if size_bytes > 0 {
            self.fetched_bytes.inc_by(size_bytes as u64);
            self.fetch_seconds.observe(fetched.began_at.elapsed().as_secs_f64());
        }
    }
}

impl Volume {
    pub fn of_batch(bytes: &Bytes) -> Self {
        let records = Batch::split_from(&mut bytes.clone()).map_or(0, |batch| batch.record_count().max(0));
        Self { records: records as u64, size_bytes: bytes.len() as u64 }
    }
}

impl Sum for Volume {
    fn sum<I: Iterator<Item = Self>>(volumes: I) -> Self {
        volumes.fold(Self::default(), |sum, one| Self {
            records: sum.records + one.records,
            size_bytes: sum.size_bytes + one.size_bytes,
        })
    }
}

impl Outcomes {
    /// The outcome is the last label, after `others`.
    fn new(counters: &IntCounterVec, others: &[&str]) -> Self {
        Self(["error", "ok"].map(|outcome| counters.with_label_values(&[others, &[outcome]].concat())))
    }

    fn count(&self, is_success: bool) {
        self.0[usize::from(is_success)].inc();
    }
}

fn counters(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(registry, IntCounterVec::new(Opts::new(format!("siltlog_{name}"), help), labels))
}

fn register<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
    let metric = metric.expect(SOUND);
    registry.register(Box::new(metric.clone())).expect(SOUND);
    metric
}
