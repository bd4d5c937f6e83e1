//! Tests that applications built on Kafka work unchanged, with the settings in `docs/ecosystem.md`.

mod connect;
mod debezium;
mod mirror;
mod spark;
mod streams;

use serde_json::Value;
use siltlog_rig::Siltlog;

/// Returns the topic's committed records, as `siltlog consume` prints them in JSON.
fn committed_records(siltlog: &Siltlog, topic: &str) -> Vec<Value> {
    let lines = siltlog.run(&["consume", topic, "--format", "json"]).success();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
