//! Values of random schemas, encoded by the reference libraries, come back equal from Parquet and from
//! `consume --decode`. `tests/clients/python/decoded_round_trip.py` makes the records and judges the results.

use std::env;
use std::time::Duration;

use siltlog_rig::{Node, Process, Siltlog, Store, Tool, heavy_test_lock, java, python, skipped_without};

use crate::BINARY;

const FORMATS: [&str; 4] = ["avro", "protobuf", "json", "connect"];
const DEFAULT_SEEDS: &str = "0..6";

fn check_round_trips(format: &str, seeds: &str) {
    if skipped_without(&[Tool::Python, Tool::Java]) {
        return;
    }
    let (_turn, stores) = (heavy_test_lock(), [Store::directory(), Store::directory()]);
    let nodes = stores.each_ref().map(|store| Siltlog::new(BINARY, store).serve(&["--roles", "writer,reader"]));
    let registry_url = |node: &Node| format!("http://{}/registry", node.http_address());

    let mut command = python("decoded_round_trip.py");
    command.current_dir(stores[0].scratch()).env("SILTLOG_STORE", stores[0].url());
    command.args([BINARY, format, &env::var("SILTLOG_SEEDS").unwrap_or(seeds.into()), nodes[0].address()]);
    command.args(nodes.iter().map(registry_url));
    if format == "connect" {
        let converter = java(&["-XX:TieredStopAtLevel=1"], "ConnectJson");
        command.arg(converter.get_program()).args(converter.get_args());
    }
    // The script's output ends with the seed that failed.
    Process::spawn(&mut command).with_timeout(Duration::from_hours(1)).finish().success();
}

#[test]
fn avro_from_fastavro_comes_back_equal() {
    check_round_trips("avro", DEFAULT_SEEDS);
}

#[test]
fn protobuf_from_googles_library_comes_back_equal() {
    check_round_trips("protobuf", DEFAULT_SEEDS);
}

#[test]
fn json_with_a_json_schema_comes_back_equal() {
    check_round_trips("json", DEFAULT_SEEDS);
}

#[test]
fn json_from_connects_converter_comes_back_equal() {
    check_round_trips("connect", DEFAULT_SEEDS);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn every_format_comes_back_equal_with_more_seeds() {
    FORMATS.into_iter().for_each(|format| check_round_trips(format, "6..40"));
}
