//! Tests `siltlog topic erase` and its route. `repacked_history.rs` has real clients read past erased records.

pub mod byte_search;
mod command;
mod everywhere;

use serde_json::{Value, json};
use siltlog_rig::{ProcessOutput, Siltlog, Store};

use crate::BINARY;

const NO_COMPACTOR: [&str; 2] = ["--roles", "writer,reader"];

/// A store that has the topic `t`.
struct Log {
    siltlog: Siltlog,
    store: Store,
}

impl Log {
    fn on(store: Store, partitions: u32) -> Self {
        let siltlog = Siltlog::new(BINARY, &store);
        siltlog.create_topic("t", partitions);
        Self { siltlog, store }
    }

    fn try_run(&self, line: &str) -> ProcessOutput {
        self.siltlog.run(&Vec::from_iter(line.split(' ')))
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.try_run(line).success()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).parse().unwrap()
    }

    fn produce(&self, records: impl IntoIterator<Item = Value>) {
        let lines = String::from_iter(records.into_iter().map(|record| format!("{record}\n")));
        self.siltlog.run_with_input(&["produce", "t", "--format", "json"], lines).success();
    }

    /// Produces one record for each key, with the key as its value.
    fn produce_keys(&self, keys: &[&str]) {
        self.produce(keys.iter().map(|key| json!({"key": key, "value": key})));
    }

    /// The topic's committed records, by partition and offset.
    fn records(&self) -> Vec<Value> {
        let text = self.run("consume t --format json");
        let mut records = Vec::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
        records.sort_by_key(|record| (record["partition"].as_u64(), record["offset"].as_u64()));
        records
    }

    /// Each place that `topic describe` lists for erased bytes, as `place=status`.
    fn places(&self) -> Vec<String> {
        let places = self.json("topic describe t")["erasures"]["places"].take();
        let show = |it: &Value| format!("{}={}", it["place"].as_str().unwrap(), it["status"].as_str().unwrap());
        places.as_array().unwrap().iter().map(show).collect()
    }
}
