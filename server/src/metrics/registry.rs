//! Creates families of metrics in a registry, with the prefix that all of Siltlog's metrics have.

use prometheus::core::Collector;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry};

/// Why creating, registering or encoding a metric cannot fail.
pub(super) const VALID_METRIC: &str = "the metric's name and labels are valid, and no other metric has that name";

pub(super) fn counters(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(registry, IntCounterVec::new(Opts::new(format!("siltlog_{name}"), help), labels))
}

pub(super) fn gauges(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
    register(registry, GaugeVec::new(Opts::new(format!("siltlog_{name}"), help), labels))
}

/// Registers a metric that already has its full name, and returns the handle through which it is updated.
pub(super) fn register<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
    let metric = metric.expect(VALID_METRIC);
    registry.register(Box::new(metric.clone())).expect(VALID_METRIC);
    metric
}
