//! Tests a migration from Kafka with MirrorMaker 2.

use std::process::Command;

use serde_json::Value;
use siltlog_rig::{
    Client, ConnectWorker, Kafka, Position, Process, Record, Siltlog, Store, Tool, flights, heavy_test_lock,
    kafka_tool, skipped_without,
};

use crate::BINARY;

const TOPIC: &str = "flights";
const SETTINGS: &str = "
    clusters=kafka,siltlog
    kafka->siltlog.enabled=true
    kafka->siltlog.topics=flights
    replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy
    emit.heartbeats.enabled=false
    sync.topic.acls.enabled=false
    sync.group.offsets.enabled=true
    offset.lag.max=0
    offset-syncs.topic.location=target
    kafka.consumer.isolation.level=read_committed
    siltlog.exactly.once.source.support=enabled
    dedicated.mode.enable.internal.rest=true
    # These only shorten the test.
    emit.checkpoints.interval.seconds=1
    sync.group.offsets.interval.seconds=1
";

#[test]
#[ignore = "slow: tests/run --full"]
fn mirror_maker_moves_a_topic_and_its_groups_in_from_kafka() {
    if skipped_without(&[Tool::Connect, Tool::Flights, Tool::Java]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let node = siltlog.serve(&["--group-initial-delay", "0s"]);
    let kafka = Kafka::start(&["log.retention.ms=-1"]);
    let on_kafka = |line: &str| Process::run(&mut tool(kafka.address(), line), []).success();
    on_kafka("topics --create --topic flights --partitions 3 --config max.message.bytes=2000000");
    let flights = flights();
    let mut producer = Client::Java.producer(kafka.address(), TOPIC, &["compression.type=lz4"]);
    producer.send(&flights[..70_000]);
    let mut source = producer.finish();
    // Kafka's partitions then start past 0 and Siltlog's do not, so an offset that was merely copied is wrong.
    let starts = [0, 1, 2].map(|at| format!(r#"{{"topic":"flights","partition":{at},"offset":5000}}"#)).join(",");
    let plan = store.scratch_file("plan.json", format!(r#"{{"version":1,"partitions":[{starts}]}}"#));
    Process::run(tool(kafka.address(), "delete-records --offset-json-file").arg(plan), []).success();
    source.retain(|(position, _)| position.offset >= 5000);
    source.sort_by_key(|(position, _)| *position);
    on_kafka("consumer-groups --reset-offsets --execute --topic flights --group behind --to-offset 15000");
    on_kafka("consumer-groups --reset-offsets --execute --topic flights --group abreast --to-latest");

    let addresses =
        format!("kafka.bootstrap.servers={}\nsiltlog.bootstrap.servers={}", kafka.address(), node.address());
    let mut mirror = ConnectWorker::mirror_maker(&format!("{addresses}{SETTINGS}"));
    let tail = mirror.wait_for("the topic exists", || {
        let exists = siltlog.run(&["topic", "describe", TOPIC]).status.success();
        exists.then(|| Client::Java.tail(node.address(), TOPIC, &["isolation.level=read_committed"]))
    });
    let mut copy = tail.finish(source.len());
    copy.sort_by_key(|(position, _)| position.partition);
    let without_offset = |(position, record): &(Position, Record)| (position.partition, record.clone());
    assert!(copy.iter().map(without_offset).eq(source.iter().map(without_offset)), "the copy differs");

    // Returns the indexes in `copy` of the records that a group has yet to read, once it has offsets in Siltlog.
    let unread = |group: &str| {
        let report = siltlog.run(&["group", "describe", group, "--json"]);
        let report: Value = serde_json::from_str(&report.stdout).ok()?;
        let offset = |partition: i32| {
            report["partitions"].as_array()?.iter().find(|row| row["partition"] == partition)?["committed"].as_i64()
        };
        let offsets = [offset(0)?, offset(1)?, offset(2)?];
        Some(Vec::from_iter((0..copy.len()).filter(|at| copy[*at].0.offset >= offsets[copy[*at].0.partition as usize])))
    };
    mirror
        .wait_for("the group that had no lag in Kafka has none in Siltlog", || unread("abreast").filter(Vec::is_empty));
    mirror.wait_for("the other group has offsets", || unread("behind"));
    mirror.terminate();
    drop(kafka);

    // MirrorMaker keeps only some of the old offset syncs, so a group that lags is moved back to the nearest one.
    let backlog = unread("behind").unwrap();
    assert!(backlog.len() < copy.len(), "the group is at the start");
    let is_kept = |at: usize| source[at].0.offset < 15_000 || backlog.binary_search(&at).is_ok();
    assert!((0..source.len()).all(is_kept), "the group would skip records");
    let later = &flights[70_000..70_100];
    Client::Java.produce(node.address(), TOPIC, &[], later);
    for (group, backlog) in [("abreast", Vec::new()), ("behind", backlog)] {
        let records = backlog.iter().map(|at| &copy[*at].1).chain(later);
        let mut expected = Vec::from_iter(records.map(|record| record.value.as_deref().unwrap()));
        let line = format!("console-consumer --topic flights --group {group} --max-messages {}", expected.len());
        let read = Process::run(&mut tool(node.address(), &line), []).success();
        let mut read = Vec::from_iter(read.lines());
        read.sort_unstable();
        expected.sort_unstable();
        assert!(read == expected, "{group} resumed elsewhere");
    }
    let topic: Value = serde_json::from_str(&siltlog.run(&["topic", "describe", TOPIC, "--json"]).success()).unwrap();
    assert_eq!(topic["config"]["max.message.bytes"], "2000000");
}

/// Builds the command for one of Kafka's tools. `line` is what a user would type, without `kafka-`, `.sh` and the
/// address.
fn tool(address: &str, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = kafka_tool(words.next().unwrap());
    command.args(["--bootstrap-server", address]).args(words);
    command
}
