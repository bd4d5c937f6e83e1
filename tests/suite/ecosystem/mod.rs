//! What is built on Kafka works unchanged, with the settings in `docs/ecosystem.md`.

mod connect;
mod mirror;
mod spark;
mod streams;

use serde_json::Value;
use siltlog_rig::Siltlog;

/// The records that `consume` prints, which are the committed ones, as JSON.
fn stored(siltlog: &Siltlog, topic: &str) -> Vec<Value> {
    let lines = siltlog.run(&["consume", topic, "--format", "json"]).success();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
