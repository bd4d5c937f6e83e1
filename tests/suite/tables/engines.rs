//! Tests that pyiceberg, Polars, DuckDB and Spark read from a table what was produced to its topic. The comparisons are
//! in `table_answers.py`, which explains a check's fields.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use siltlog_rig::{
    Node, Process, Siltlog, Store, Tool, engines, flights_json, heavy_test_lock, iceberg_spark, skipped_without,
};

use crate::BINARY;

pub(super) const LIGHT_ENGINES: &[&str] = &["pyiceberg", "Polars", "DuckDB"];
pub(super) const SPARK: &[&str] = &["Spark"];
const ALL_FLIGHTS: usize = 336_776;
/// The flights of the first three days, and a few more.
const FEW_FLIGHTS: usize = 3000;

/// A store, with a node that serves its catalog and leaves the tables to `table sync`.
pub(super) struct Lake {
    pub siltlog: Siltlog,
    node: Node,
    pub store: Store,
}

impl Lake {
    pub fn new(store: Store, topic: &str) -> Self {
        let siltlog = Siltlog::new(BINARY, &store);
        siltlog.create_topic(topic, 3);
        Self { node: siltlog.serve(&["--roles", "reader"]), siltlog, store }
    }

    pub fn run(&self, args: &[&str]) -> String {
        Process::spawn(&mut self.siltlog.command(args)).with_timeout(Duration::from_secs(600)).finish().success()
    }

    fn catalog(&self) -> String {
        format!("http://{}/iceberg", self.node.http_address())
    }

    pub fn describe(&self, table: &str) -> Value {
        serde_json::from_str(&self.run(&["table", "describe", table, "--json"])).unwrap()
    }

    pub fn snapshot_id(&self, table: &str) -> Value {
        let loaded = self.node.http().get(&format!("/iceberg/v1/namespaces/siltlog/tables/{table}")).ok();
        loaded["metadata"]["current-snapshot-id"].clone()
    }

    /// Returns the check that reads `table` by its path, and has `fields` besides.
    pub fn by_path(&self, table: &str, fields: &Value) -> Value {
        with(&json!({"name": table, "location": self.describe(table)["location"]}), fields)
    }

    pub fn by_catalog(&self, table: &str, fields: &Value) -> Value {
        with(&self.by_path(table, fields), &json!({"catalog": self.catalog()}))
    }

    /// Returns the check that runs the lines which `table describe` prints for each engine.
    fn pasted(&self, table: &str, flags: &[&str]) -> Value {
        let printed = self.run(&[&["table", "describe", table], flags].concat());
        let sections = printed.split("\nIn ").skip(1).map(|section| section.split_once(":\n").unwrap());
        json!({"lines": Value::from_iter(sections)})
    }

    /// Runs every check in each engine, and returns what they printed.
    pub fn assert_agree(&self, names: &[&str], checks: &[Value]) -> String {
        let script = "table_answers.py";
        let mut command = if names == SPARK { iceberg_spark(script, self.store.scratch()) } else { engines(script) };
        let process = Process::spawn(command.args(names).envs(self.store.env()));
        process.write_stdin(String::from_iter(checks.iter().map(|check| format!("{check}\n"))));
        let printed = process.with_timeout(Duration::from_secs(1800)).finish().success();
        assert_eq!(printed.lines().filter(|line| line.starts_with("agreed ")).count(), names.len() * checks.len());
        printed
    }
}

pub(super) fn with(object: &Value, more: &Value) -> Value {
    Value::Object([object, more].into_iter().flat_map(|fields| fields.as_object().unwrap().clone()).collect())
}

fn first_flights(count: usize) -> Vec<String> {
    fs::read_to_string(flights_json()).unwrap().lines().take(count).map(|line| format!("{line}\n")).collect()
}

/// Changes a flight as a later version of its producer might. In the first stage delays gain fractions, and a struct and
/// a list appear. In the second, each of those gains a field, and a number inside them gains fractions.
fn drifted(line: &str, stage: usize) -> String {
    let mut flight: Value = serde_json::from_str(line).unwrap();
    flight["dep_delay"] = json!(flight["dep_delay"].as_f64().map(|minutes| minutes + 0.25));
    flight["crew"] = json!({"size": flight["minute"], "hours": 8});
    flight["legs"] = json!([{"to": flight["dest"]}, {"to": flight["origin"]}]);
    if stage == 2 {
        flight["crew"]["hours"] = json!(7.5);
        flight["crew"]["captain"] = json!({"base": flight["origin"]});
        flight["legs"][0]["miles"] = flight["distance"].clone();
    }
    format!("{flight}\n")
}

fn produce_flights(lake: &Lake, lines: &[String]) {
    let file = lake.store.scratch_file("input.jsonl", lines.concat());
    lake.run(&["produce", "flights", &file, "--key-field", "tailnum", "--timestamp-field", "time_hour"]);
}

/// Produces `count` flights in four parts, of which the middle ones drift. Then checks an append table and an upsert
/// table, as they are and as they were after the first part.
fn the_flights_agree(store: Store, count: usize, engine_sets: &[&[&str]]) {
    let (_turn, lake, mut lines) = (heavy_test_lock(), Lake::new(store, "flights"), first_flights(count));
    // The last part is small and changes no type, so it leaves delete files in the upsert table.
    let ends = [count / 2, count * 3 / 4, count - 50, count];
    for stage in [1, 2] {
        lines[ends[stage - 1]..ends[stage]].iter_mut().for_each(|line| *line = drifted(line, stage));
    }
    produce_flights(&lake, &lines[..ends[0]]);
    lake.run(&["table", "create", "flights"]);
    lake.run(&["table", "create", "flights", "--name", "aircraft", "--upsert"]);
    let first_snapshots = ["flights", "aircraft"].map(|table| lake.snapshot_id(table));
    for part in ends.windows(2) {
        produce_flights(&lake, &lines[part[0]..part[1]]);
        lake.run(&["table", "sync"]);
    }
    let columns = lake.describe("flights")["columns"].clone();
    assert!(columns.as_array().unwrap().contains(&json!({"name": "dep_delay", "type": "double"})), "{columns}");
    assert_ne!(lake.describe("aircraft")["delete_files"], 0);

    let (source, mut checks) = (lake.store.scratch_file("source.jsonl", lines.concat()), Vec::new());
    for ((table, key), snapshot_id) in
        [("flights", None), ("aircraft", Some("tailnum"))].into_iter().zip(first_snapshots)
    {
        let now = json!({"source": source, "records": count, "key": key});
        // Comparing every cell of all the flights takes so long that it is done only once.
        let columns = (count == ALL_FLIGHTS).then_some(["time_hour", "flight", "dep_delay"]);
        let again = with(&now, &json!({"columns": columns}));
        let then = with(&again, &json!({"records": ends[0], "snapshot_id": snapshot_id}));
        let filters = json!({"filters": ["_kafka_timestamp", "dep_delay", "tailnum", "crew.size"]});
        checks.extend([lake.by_catalog(table, &with(&now, &filters)), lake.by_path(table, &again)]);
        checks.extend([lake.by_catalog(table, &then), lake.by_path(table, &then)]);
    }
    for names in engine_sets {
        // By path, Spark reaches a bucket only through hadoop-aws, which needs another AWS SDK than Iceberg's.
        let needs_catalog = *names == SPARK && lake.store.s3_address().is_some();
        let checks = checks.iter().filter(|check| !needs_catalog || check["catalog"].is_string());
        lake.assert_agree(names, &Vec::from_iter(checks.cloned()));
    }
}

#[test]
fn drifting_flights_give_the_sources_rows_on_a_directory() {
    if !skipped_without(&[Tool::Flights, Tool::Engines]) {
        the_flights_agree(Store::directory(), FEW_FLIGHTS, &[LIGHT_ENGINES]);
    }
}

#[test]
fn drifting_flights_give_the_sources_rows_on_minio() {
    if !skipped_without(&[Tool::Flights, Tool::Engines, Tool::Minio]) {
        the_flights_agree(Store::minio(), FEW_FLIGHTS / 3, &[LIGHT_ENGINES]);
    }
}

#[test]
#[ignore = "takes minutes"]
fn all_the_flights_give_the_sources_rows_in_every_engine_on_a_directory() {
    if !skipped_without(&[Tool::Flights, Tool::Engines, Tool::Iceberg]) {
        the_flights_agree(Store::directory(), ALL_FLIGHTS, &[LIGHT_ENGINES, SPARK]);
    }
}

#[test]
#[ignore = "takes minutes"]
fn all_the_flights_give_the_sources_rows_in_every_engine_on_minio() {
    if !skipped_without(&[Tool::Flights, Tool::Engines, Tool::Iceberg, Tool::Minio]) {
        the_flights_agree(Store::minio(), ALL_FLIGHTS, &[LIGHT_ENGINES, SPARK]);
    }
}

/// Deletes every data file but those of one day, so that an engine which opens any other fails.
fn filters_skip_files(names: &[&str]) {
    let (lake, lines) = (Lake::new(Store::directory(), "flights"), first_flights(FEW_FLIGHTS));
    produce_flights(&lake, &lines);
    lake.run(&["table", "create", "flights"]);
    let (kept, others): (Vec<_>, Vec<_>) =
        lake.store.list("tables/flights/data").into_iter().partition(|key| key.contains("/2013-01-02-"));
    assert!(!kept.is_empty() && others.len() >= 3, "{kept:?} {others:?}");
    others.iter().for_each(|key| lake.store.delete(key));
    let hour = "2013-01-02T15:00:00Z";
    let records = lines.iter().filter(|line| line.contains(hour)).count();
    let only = |column| lake.by_path("flights", &json!({"only": [column, hour], "records": records}));
    lake.assert_agree(names, &["_kafka_timestamp", "time_hour"].map(only));
}

/// Runs the lines that `table describe` prints. On a bucket, those by path need settings that they do not show.
fn the_printed_lines_work(store: Store, names: &[&str]) {
    let (lake, table) = (Lake::new(store, "flights"), "nyc.flights-2013");
    produce_flights(&lake, &first_flights(1));
    lake.run(&["table", "create", "flights", "--name", table]);
    let mut checks = vec![lake.pasted(table, &["--catalog", &lake.catalog()])];
    checks.extend(lake.store.s3_address().is_none().then(|| lake.pasted(table, &[])));
    let printed = lake.assert_agree(names, &checks);
    let answers = printed.split("agreed ").filter(|answer| answer.contains("_kafka") && answer.contains("2013"));
    assert_eq!(answers.count(), names.len() * checks.len(), "{printed}");
}

#[test]
fn engines_skip_files_by_their_partitions_and_bounds() {
    if !skipped_without(&[Tool::Flights, Tool::Engines]) {
        filters_skip_files(LIGHT_ENGINES);
    }
}

#[test]
fn the_lines_that_describe_prints_show_the_table_in_each_engine() {
    if !skipped_without(&[Tool::Flights, Tool::Engines, Tool::Minio]) {
        the_printed_lines_work(Store::directory(), LIGHT_ENGINES);
        the_printed_lines_work(Store::minio(), LIGHT_ENGINES);
    }
}

#[test]
#[ignore = "needs Spark"]
fn spark_skips_files_and_runs_the_lines_that_describe_prints() {
    if !skipped_without(&[Tool::Flights, Tool::Iceberg, Tool::Minio]) {
        let _turn = heavy_test_lock();
        filters_skip_files(SPARK);
        the_printed_lines_work(Store::directory(), SPARK);
        the_printed_lines_work(Store::minio(), SPARK);
    }
}
