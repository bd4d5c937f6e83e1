//! What can happen at Kafka that must stop the copy of one topic, and of no other.

use std::fs::OpenOptions;

use siltlog_rig::{Client, Kafka, Process, Record, Siltlog, Store, Tool, heavy_test_lock, python, skipped_without};

use super::{KAFKA_SETTINGS, offsets, report, trim};
use crate::BINARY;

#[test]
#[ignore = "slow: tests/run --full"]
fn a_topic_that_was_recreated_or_truncated_or_has_lost_records_stops_alone() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let (siltlog, mut kafka) = (Siltlog::new(BINARY, &store), Kafka::start(&KAFKA_SETTINGS));
    let (from, topics) = (kafka.address().to_owned(), ["fine", "lost", "recreated", "truncated"]);
    let admin =
        |args: &[&str]| Process::run(python("confluent.py").arg(args[0]).arg(&from).args(&args[1..]), []).success();
    let produce = |topic, label, count| Client::Confluent.produce(&from, topic, &[], &Record::series(label, count));
    for topic in topics {
        admin(&["create", topic, "partitions=1"]);
        produce(topic, "first", 10);
    }
    let log = kafka.partition_dirs("truncated")[0].join("00000000000000000000.log");
    let size_of_ten = log.metadata().unwrap().len();
    produce("truncated", "doomed", 10);
    let mirror = ["mirror", "--from", &from];
    siltlog.run(&mirror).success();

    // The broker comes back without the end of one log, as after a power cut. Every partition gets a new leader epoch.
    kafka.kill_and_restart(|| OpenOptions::new().write(true).open(&log).unwrap().set_len(size_of_ten).unwrap());
    admin(&["delete", "recreated"]);
    admin(&["create", "recreated", "partitions=1"]);
    // Each log grows past the end of its copy, so that its offsets alone show nothing wrong.
    topics.into_iter().for_each(|topic| produce(topic, "second", 30));
    trim(&kafka, &store, "lost", 1, 25);

    let output = siltlog.run(&[&mirror[..], &["--json"]].concat());
    output.assert_fails(1, "some of the source is not being copied");
    let summary: serde_json::Value = output.stdout.parse().unwrap();
    for (topic, cause) in [("lost", "--accept-loss"), ("recreated", "created"), ("truncated", "truncated")] {
        let reason = summary["topics"][topic]["reason"].as_str().unwrap_or_default();
        assert!(reason.contains(cause), "{topic}: {summary}");
    }
    assert_eq!(topics.map(|topic| offsets(&siltlog, topic, "end_offset")[0]), [40, 10, 10, 20]);

    let summary = report(&siltlog, &[&mirror[..], &["--topic", "lost", "--accept-loss"]].concat());
    assert_eq!(summary["topics"]["lost"]["status"], "mirroring", "{summary}");
    assert_eq!(offsets(&siltlog, "lost", "end_offset"), [40]);
    siltlog.run(&["verify", "--deep"]).success();
}
