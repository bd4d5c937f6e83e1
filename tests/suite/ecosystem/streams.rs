//! Tests a Kafka Streams application.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::Value;
use siltlog_rig::{
    Client, Consumer, Process, Siltlog, Store, Tool, flights_json, heavy_test_lock, python, skipped_without,
    streams_counts, wait_until,
};
use tempfile::TempDir;

use super::committed_records;
use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;

const PARTITIONS: usize = 3;
const CHANGELOG: &str = "tally-counts-changelog";
const REPARTITION: &str = "tally-destinations-repartition";
const SETTINGS: &[&str] = &[
    "application.id=tally",
    "processing.guarantee=exactly_once_v2",
    "replication.factor=3",
    // These only shorten the test.
    "session.timeout.ms=10000",
    "repartition.purge.interval.ms=1000",
];

#[test]
fn streams_counts_exactly_once_through_a_kill_and_a_restore_from_a_compacted_changelog() {
    if skipped_without(&[Tool::Streams, Tool::Flights, Tool::Python]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    ["flights", "counts"].iter().for_each(|topic| siltlog.create_topic(topic, PARTITIONS as u32));
    let source = fs::read_to_string(flights_json()).unwrap();
    let flights = Vec::from_iter(source.split_inclusive('\n'));
    let produce = |lines: &[&str]| {
        let flags = ["produce", "flights", "--key-field", "tailnum", "--timestamp-field", "time_hour"];
        siltlog.run_with_input(&flags, lines.concat()).success();
    };
    // Some records are held back, so that the application is killed before the end however fast it runs.
    let (early, late) = flights.split_at(300_000);
    produce(early);
    let nodes = [(); 2].map(|()| siltlog.serve(&["--roles", "writer,reader", "--group-initial-delay", "0s"]));
    let start = |state: &TempDir| {
        let bootstrap = format!("bootstrap.servers={}", nodes[0].address());
        Process::spawn(streams_counts("flights", "counts", state).arg(bootstrap).args(SETTINGS))
    };
    let tail = Client::Confluent.tail(nodes[1].address(), "counts", &["isolation.level=read_committed"]);
    let mut counts = Counts { tail, latest: BTreeMap::new() };

    let state = TempDir::new().unwrap();
    let mut application = start(&state);
    counts.wait_for_total(&mut application, 100_000);
    application.kill();
    state.close().unwrap();

    let updates = committed_records(&siltlog, CHANGELOG).len();
    // The killed application's last commit may still be in flight, so compaction is repeated.
    wait_until("the changelog has one record for each key", || {
        siltlog.run(COMPACT_WITHOUT_GRACE).success();
        let records = committed_records(&siltlog, CHANGELOG);
        records.len() == BTreeSet::from_iter(records.iter().map(|record| record["key"].to_string())).len()
    });
    let keys = committed_records(&siltlog, CHANGELOG).len();
    assert!(0 < keys && keys < updates, "{updates} updates were compacted to {keys}");

    produce(late);
    let state = TempDir::new().unwrap();
    let mut application = start(&state);
    counts.wait_for_total(&mut application, flights.len());
    application.wait_for("it has purged its repartition topic", |_| {
        let topic = siltlog.run(&["topic", "describe", REPARTITION, "--json"]).success();
        (serde_json::from_str::<Value>(&topic).unwrap()["partitions"][0]["start_offset"] != 0).then_some(())
    });
    let restores = application.finish().success();
    let restored: usize = restores.lines().take(PARTITIONS).map(|records| records.parse::<usize>().unwrap()).sum();
    assert_eq!(restored, keys);

    let printed = Process::run(python("destinations.py").arg(flights_json()), []).success();
    let rows = printed.lines().map(|line| line.split_once(' ').unwrap());
    let expected = BTreeMap::from_iter(rows.map(|(key, count)| (key.to_owned(), count.parse().unwrap())));
    assert_eq!(counts.latest, expected);
    // The tail stopped when it reached the total, so it could have missed a later count that is too high.
    let text = |field: &Value| field.as_str().unwrap().to_owned();
    let last = committed_records(&siltlog, "counts")
        .into_iter()
        .map(|record| (text(&record["key"]), text(&record["value"]).parse().unwrap()));
    assert_eq!(BTreeMap::from_iter(last), expected);
    siltlog.run(&["verify", "--deep"]).success();
}

/// The latest committed count for each key in the application's output.
struct Counts {
    tail: Consumer,
    latest: BTreeMap<String, usize>,
}

impl Counts {
    fn wait_for_total(&mut self, application: &mut Process, total: usize) {
        application.wait_for(&format!("{total} flights are counted"), |_| {
            for (position, record) in self.tail.take_new_records() {
                let count = record.value.unwrap().parse().unwrap();
                let before = self.latest.insert(record.key.unwrap(), count);
                assert!(before < Some(count), "a count went from {before:?} to {count} at {position:?}");
            }
            (self.latest.values().sum::<usize>() >= total).then_some(())
        });
    }
}
