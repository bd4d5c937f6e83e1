//! Tests the HTTP API and the console.

mod across_apis;
mod admin;
mod catalog;
mod console;
mod console_changes;
mod console_figures;
mod console_records;
mod console_schemas;
mod console_tables;
mod cross_origin;
mod decoded;
mod fetch;
mod keys;
mod operations;
mod previews;
mod produce;
mod ranges;
mod retries;
mod tables;
mod tail;

use serde_json::{Value, json};
use siltlog_rig::{Http, Node, Siltlog, Store};

use crate::BINARY;

const RECORDS: &str = "/v1/topics/t/records";

/// A running node, whose store has the topic `t`.
struct TestEnv {
    http: Http,
    node: Node,
    siltlog: Siltlog,
    store: Store,
}

impl TestEnv {
    fn new(partitions: u32) -> Self {
        Self::on(Store::directory(), partitions, &[])
    }

    fn on(store: Store, partitions: u32, flags: &[&str]) -> Self {
        let siltlog = Siltlog::new(BINARY, &store);
        siltlog.create_topic("t", partitions);
        let node = siltlog.serve(flags);
        Self { http: node.http(), node, siltlog, store }
    }

    /// Runs a `siltlog` command line on the node's store, and returns its output.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.siltlog.run(&Vec::from_iter(line.split(' '))).success()
    }

    /// Runs a command line with `--json`, and parses its output.
    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }

    /// Returns the records that `siltlog consume` reads, sorted by partition and offset.
    fn consume(&self, topic: &str) -> Vec<Value> {
        let text = self.run(&format!("consume {topic} --format json"));
        let mut records = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        records.sort_by_key(|record| (record["partition"].as_u64(), record["offset"].as_u64()));
        records
    }

    fn end_offsets(&self) -> Vec<Value> {
        column(&self.json("topic describe t")["partitions"], "end_offset")
    }
}

/// Returns a JSON line for each number `n`. The record's value is `n` as text, its timestamp is `n` seconds into 2026,
/// and its partition is `n % partitions`.
fn numbered(numbers: std::ops::Range<u64>, partitions: u64) -> String {
    let record = |n: u64| json!({"partition": n % partitions, "timestamp": 1_767_225_600_000 + n * 1000, "value": n.to_string()});
    numbers.map(|n| format!("{}\n", record(n))).collect()
}

fn number_in(record: &Value) -> u64 {
    record["value"].as_str().unwrap().parse().unwrap()
}

fn numbers_in(response: &Value) -> Vec<u64> {
    response["records"].as_array().unwrap().iter().map(number_in).collect()
}

fn column(rows: &Value, name: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}
