//! Tests `siltlog mirror` and `serve --mirror-from`. The stories here copy from Siltlog, which starts at once, and
//! those in the other files copy from Apache Kafka.

mod moving_in;
mod security;
mod stops;

use serde_json::{Value, json};
use siltlog_rig::{Kafka, Process, Siltlog, Store, kafka_tool, unused_address, wait_until};

use crate::BINARY;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::Wire;

/// Keeps the tests' old timestamps, and spares the broker partitions and delays that no test needs.
const KAFKA_SETTINGS: [&str; 6] = [
    "log.retention.ms=-1",
    "log.initial.task.delay.ms=100",
    "log.cleaner.backoff.ms=100",
    "group.initial.rebalance.delay.ms=0",
    "offsets.topic.num.partitions=3",
    "transaction.state.log.num.partitions=1",
];

/// Runs one of Kafka's tools. `line` is what a user would type, without `kafka-`, `.sh` and the address.
fn on_kafka(kafka: &Kafka, line: &str) -> String {
    let mut words = line.split_whitespace();
    let mut command = kafka_tool(words.next().unwrap());
    Process::run(command.args(["--bootstrap-server", kafka.address()]).args(words), []).success()
}

/// Removes the records before `offset` from the first `partitions` partitions.
fn trim(kafka: &Kafka, scratch: &Store, topic: &str, partitions: u32, offset: i64) {
    let starts = Vec::from_iter((0..partitions).map(|at| json!({"topic": topic, "partition": at, "offset": offset})));
    let plan = scratch.scratch_file("trim.json", json!({"version": 1, "partitions": starts}).to_string());
    on_kafka(kafka, &format!("delete-records --offset-json-file {plan}"));
}

/// What a command prints with `--json`, or null if it fails, as it does for a topic that has not been copied yet.
fn report(siltlog: &Siltlog, args: &[&str]) -> Value {
    siltlog.run(&[args, &["--json"]].concat()).stdout.parse().unwrap_or_default()
}

/// One of the offsets of each of a topic's partitions, such as `end_offset`.
fn offsets(siltlog: &Siltlog, topic: &str, field: &str) -> Vec<i64> {
    let report = report(siltlog, &["topic", "describe", topic]);
    report["partitions"].as_array().into_iter().flatten().map(|partition| partition[field].as_i64().unwrap()).collect()
}

#[test]
fn a_store_is_copied_once_then_followed_by_a_node_and_promoted() {
    let (source_store, store) = (Store::directory(), Store::directory());
    let (source, siltlog) = (Siltlog::new(BINARY, &source_store), Siltlog::new(BINARY, &store));
    let script = "seq 10 | siltlog produce orders; siltlog topic trim orders --before 3 --yes
        siltlog topic alter orders -c max.message.bytes=5000; siltlog group reset g --topic orders --to 7 --yes
        echo x | siltlog produce scratch";
    source.run_script(script).success();
    let source_node = source.serve(&["--roles", "writer,reader"]);
    let (from, mut wire) = (source_node.address(), Wire::connect(source_node.address()));
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Kip890);
    producer.transact(&mut wire, "orders", &["a=aborted"], false);
    producer.transact(&mut wire, "orders", &["b=committed"], true);
    let records = |siltlog: &Siltlog, topic| siltlog.run(&["consume", topic, "--format", "json"]).success();

    siltlog.run(&["mirror", "--from", &unused_address()]).assert_fails(1, "cannot connect to 127.0.0.1:");
    siltlog.run(&["mirror", "--from", from, "--topic", "*"]).assert_fails(2, "not a regular expression");
    siltlog.run(&["mirror", "--from", from, "--topic", "order", "--dry-run"]).assert_fails(1, "no topic that matches");
    let mirror = ["mirror", "--from", from, "--exclude", "scr.*"];
    let plan = report(&siltlog, &[&mirror[..], &["--dry-run"]].concat());
    assert_eq!(plan, json!([{"name": "orders", "partitions": 1, "offsets": 11}]));
    assert_eq!(store.list(""), [""; 0]);

    let summary = report(&siltlog, &mirror);
    assert_eq!([&summary["lag"], &summary["groups"]], [0, 1], "{summary}");
    assert_eq!(summary["topics"]["orders"]["status"], "mirroring");
    assert_eq!(records(&siltlog, "orders"), records(&source, "orders"));
    assert_eq!(report(&siltlog, &["topic", "describe", "orders"])["config"]["max.message.bytes"], "5000");
    assert_eq!(report(&siltlog, &["group", "describe", "g"])["partitions"][0]["committed"], 7);
    assert_eq!(report(&siltlog, &mirror)["copied_records"], 0);

    siltlog.serve_until_refused(&["--roles", "reader", "--mirror-from", from]).assert_fails(2, "compactor role");
    let mut node =
        siltlog.serve(&["--mirror-from", from, "--mirror-topic", "orders scratch", "--mirror-interval=20ms"]);
    source.run_with_input(&["produce", "orders"], "later\n").success();
    wait_until("the node has copied both new records", || {
        node.http().get("/metrics").body.lines().any(|line| line == "siltlog_mirror_records_total 2")
    });
    assert!(node.terminate().success());
    assert_eq!(records(&siltlog, "scratch"), records(&source, "scratch"));

    let mut follower = Process::spawn(siltlog.command(&mirror).args(["--follow", "--interval", "20ms"]));
    source.run_with_input(&["produce", "orders"], "last\n").success();
    follower.wait_for("it has caught up", |_| (offsets(&siltlog, "orders", "end_offset") == [16]).then_some(()));
    assert!(follower.terminate().success() && follower.stderr().contains("copied "), "{}", follower.stderr());
    siltlog.run_with_input(&["produce", "orders"], "early\n").assert_fails(1, "promote");
    siltlog.run(&["topic", "promote", "orders", "--yes"]).success();
    assert_eq!(records(&siltlog, "orders"), records(&source, "orders"));
    siltlog.run_with_input(&["produce", "orders"], "here\n").success();
}

#[test]
fn erased_records_do_not_return_when_a_restored_mirror_fetches_their_offsets_again() {
    let (source_store, store) = (Store::directory(), Store::directory());
    let (source, archive) = (Siltlog::new(BINARY, &source_store), Siltlog::new(BINARY, &store));
    source.run_with_input(&["produce", "t", "-K", ":"], "ann:1\nbob:2\n").success();
    let node = source.serve(&[]);
    let mirror = format!("siltlog mirror --from {}", node.address());
    archive.run_script(&format!("{mirror}; siltlog backup --to backup")).success();
    source.run_with_input(&["produce", "t", "-K", ":"], "ann:3\nbob:4\n").success();
    archive
        .run_script(&format!("{mirror}; siltlog topic erase t --key ann --yes; siltlog backup --to backup"))
        .success();
    source.run_with_input(&["produce", "t", "-K", ":"], "ann:5\n").success();

    let restored = format!(
        "export SILTLOG_STORE=restored; siltlog restore --from backup --point 1; {mirror} >&2; \
         siltlog verify --deep >&2; siltlog consume t"
    );
    assert_eq!(archive.run_script(&restored).success().trim(), "2\n4\n5");
}
