//! Key compaction can remove a partition's last records, which leaves a gap at its end. There no client sees a record
//! that nobody produced, and none fetches in a busy loop.

use std::time::Instant;

use kafka_protocol::messages::FetchResponse;
use siltlog_rig::{Client, ClientLibrary, Node, Siltlog, Store, Tool, heavy_test_lock, skipped_without, wait_until};
use siltlog_segment::Batches;

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::wire::{self, FETCH, Wire};

const TOPIC: &str = "table";
/// This is far more than a consumer of three partitions sends if its fetches wait, and far less than in a busy loop.
const MAX_FETCHES_PER_SECOND: f64 = 12.0;

/// Produces one batch. Each of `records` is `key=value`, or the key alone for a tombstone.
fn produce(siltlog: &Siltlog, partition: usize, records: &[&str]) {
    let line = |record: &&str| {
        let (key, value) = record.split_once('=').map_or((*record, None), |(key, value)| (key, Some(value)));
        serde_json::json!({"partition": partition, "key": key, "value": value}).to_string() + "\n"
    };
    siltlog
        .run_with_input(&["produce", TOPIC, "--format", "json"], String::from_iter(records.iter().map(line)))
        .success();
}

/// Creates three compacted partitions that each end at offset 4. The first keeps offsets 0 and 1 in a batch of their
/// own, the second keeps them in a batch that reaches to the end, and the third keeps nothing.
fn with_trailing_gaps(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    let settings = ["-c", "cleanup.policy=compact", "-c", "delete.retention.ms=0"];
    siltlog.run(&[&["topic", "create", TOPIC, "-p", "3"][..], &settings].concat()).success();
    produce(&siltlog, 0, &["a=1", "z=1"]);
    produce(&siltlog, 0, &["b=2", "b"]);
    produce(&siltlog, 1, &["a=1", "z=1", "b=2", "b"]);
    produce(&siltlog, 2, &["a=1", "a", "b=2", "b"]);
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_eq!(siltlog.run(&["consume", TOPIC]).success(), "1\n".repeat(4));
    siltlog
}

fn fetch_count(node: &Node) -> f64 {
    let metrics = node.http().get("/metrics").body;
    let lines = metrics.lines().filter(|line| line.starts_with("siltlog_fetch_requests_total"));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[test]
fn every_client_sees_only_produced_records_at_a_trailing_gap_and_waits_there() {
    use ClientLibrary::*;
    if skipped_without(&[Tool::Java, Tool::Python, Tool::Node, Tool::Go]) {
        return;
    }
    let (_heavy_guard, store) = (heavy_test_lock(), Store::directory());
    let siltlog = with_trailing_gaps(&store);
    let node = siltlog.serve(&["--roles", "writer,reader", "--group-initial-delay", "0s"]);
    if !skipped_without(&[Tool::Kcat]) {
        assert_eq!(Client::Kcat.consume(node.address(), TOPIC).len(), 4);
    }
    let libraries = [Java, Confluent, KafkaPython, Aiokafka, Kafkajs, FranzGo, Sarama, KafkaGo];
    let groups = libraries.map(|library| format!("{library:?}"));
    let members = Vec::from_iter(
        libraries.iter().zip(&groups).map(|(library, group)| library.join(node.address(), TOPIC, &[(group, 1)], &[])),
    );
    let wait_for_commits = |partitions: &[usize], offset: i64| {
        for (member, group) in members.iter().zip(&groups) {
            wait_until(&format!("{group} has committed offset {offset}"), || {
                let transcript = member.transcript();
                partitions.iter().all(|at| transcript.offsets("committed", group, TOPIC, *at).contains(&offset))
            });
        }
    };
    wait_for_commits(&[0, 1], 1);

    // This fetch is at the true end, so it is answered only when its wait is over.
    let (began, before) = (Instant::now(), fetch_count(&node));
    Wire::connect(node.address()).call(&wire::fetch(TOPIC, &[(0, 4)]).with_max_wait_ms(3000), FETCH);
    let rate = (fetch_count(&node) - before) / began.elapsed().as_secs_f64();
    assert!(rate > 0.0 && rate < MAX_FETCHES_PER_SECOND * libraries.len() as f64, "{rate} fetches a second");

    (0..3).for_each(|partition| produce(&siltlog, partition, &["c=3"]));
    wait_for_commits(&[0, 1, 2], 4);
    for (member, group) in members.iter().zip(&groups) {
        let read = [0, 1, 2].map(|partition| member.transcript().offsets("read", group, TOPIC, partition));
        assert_eq!(read, [&[0, 1, 4][..], &[0, 1, 4], &[4]], "{group} read something else");
    }
}

#[test]
fn a_trailing_gap_is_an_empty_batch_and_asking_for_it_again_waits_for_records() {
    let store = Store::directory();
    let siltlog = with_trailing_gaps(&store);
    // The writer relays its fetches to the reader.
    let (writer, reader) = (siltlog.serve(&["--roles", "writer"]), siltlog.serve(&["--roles", "reader"]));
    // Receives a fetch response, and returns its high watermark and each batch's first offset and count of records.
    let receive = |wire: &mut Wire, version| {
        let partition = wire.receive::<FetchResponse>(version).responses.remove(0).partitions.remove(0);
        let batches = Batches(partition.records.unwrap()).map(Result::unwrap);
        let batches = batches.inspect(|batch| assert!(batch.passes_crc() && !batch.is_marker()));
        (partition.high_watermark, Vec::from_iter(batches.map(|batch| (batch.base_offset().0, batch.record_count()))))
    };
    let from = |offset| wire::fetch(TOPIC, &[(0, offset)]).with_max_wait_ms(100_000);
    let mut waiting = Vec::new();
    for node in [&writer, &reader] {
        // kafka-go fetches in version 10.
        for (version, tail, in_gap) in [(FETCH, Some((3, 0)), (4, vec![(3, 0)])), (10, None, (2, Vec::new()))] {
            let mut wire = Wire::connect(node.address());
            [0, 2, 2].into_iter().for_each(|offset| wire.send(&from(offset), version));
            assert_eq!(receive(&mut wire, version), (4, Vec::from_iter([(0, 2)].into_iter().chain(tail))));
            assert_eq!(receive(&mut wire, version), in_gap);
            waiting.push((wire, version));
        }
    }

    produce(&siltlog, 0, &["c=3"]);

    for (mut wire, version) in waiting {
        assert_eq!(receive(&mut wire, version), (5, vec![(4, 1)]));
    }
}

#[test]
fn a_group_that_has_read_every_record_before_a_trailing_gap_has_no_lag() {
    let store = Store::directory();
    let siltlog = with_trailing_gaps(&store);
    siltlog.run(&["group", "reset", "g", "--topic", TOPIC, "--to", "2", "--yes"]).success();
    let report: serde_json::Value =
        serde_json::from_str(&siltlog.run(&["group", "describe", "g", "--json"]).success()).unwrap();
    assert_eq!(report["lag"], 0);
}
