//! A whole move from Kafka, under live producers, with a mirror that is killed again and again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rand::prelude::*;
use siltlog_rig::{
    Client, ClientLibrary, Kafka, KafkaListener, Position, Process, Record, Siltlog, Store, Switch, Tool, Transcript,
    heavy_test_lock, python, skipped_without, unused_address, wait_until,
};

use super::{KAFKA_SETTINGS, offsets, on_kafka, report, trim};
use crate::BINARY;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::Wire;

type Records = Vec<(Position, Record)>;

const ORDER_PARTITIONS: usize = 3;
/// It lies inside the first batch of each partition of `orders`.
const TRIMMED_TO: i64 = 7;
const KILLS: usize = 24;

#[test]
#[ignore = "slow: tests/run --full"]
fn a_live_kafka_moves_in_with_its_offsets_its_groups_and_a_running_producer() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let (_turn, store, switch) = (heavy_test_lock(), Store::directory(), Switch::start());
    let siltlog = Siltlog::new(BINARY, &store);
    let listener =
        KafkaListener { protocol: "PLAINTEXT", address: unused_address(), advertised: Some(switch.address()) };
    let kafka = Kafka::start_with_listeners(std::slice::from_ref(&listener), &KAFKA_SETTINGS);
    let from = kafka.address();
    switch.move_to(Some(&listener.address));
    on_kafka(&kafka, "topics --create --topic orders --partitions 3");
    on_kafka(&kafka, "topics --create --topic transfers --partitions 2");
    let compacted = "--config cleanup.policy=compact --config segment.ms=100 --config min.cleanable.dirty.ratio=0.01";
    on_kafka(&kafka, &format!("topics --create --topic latest --partitions 1 {compacted}"));

    // These three producers run until the move is over. Only the first goes through the address that is switched.
    let patient = ["delivery.timeout.ms=900000", "max.block.ms=900000", "compression.type=lz4", "linger.ms=20"];
    let mut orders = Client::Java.producer(switch.address(), "orders", &patient);
    let mut latest = Client::Confluent.producer(from, "latest", &["batch.num.messages=150", "compression.type=zstd"]);
    let mut transfers = Process::spawn(python("transfers.py").args([from, "transfers"]));
    orders.send(&Record::series("first", 3000));
    latest.send(&updates("first", 3000));
    transfers.write_stdin("\n".repeat(3));
    orders.flush();
    latest.flush();
    transfers.wait_for_line(2);
    let java_before = read_as_group(ClientLibrary::Java, from, 3000);
    trim(&kafka, &store, "orders", ORDER_PARTITIONS as u32, TRIMMED_TO);
    wait_until("Kafka's cleaner has left gaps", || read(from, "latest", "read_committed").len() < 1000);

    let (mut rng, mut wire) = (StdRng::seed_from_u64(1), Wire::connect(from));
    let mut slow = TxnProducer::start(&mut wire, "slow", Protocol::Old);
    let mut librdkafka_before = Transcript::default();
    let follow = ["mirror", "--from", from, "--follow", "--interval", "20ms", "--memory", "16MiB"];
    for round in 0..KILLS {
        let copied = offsets(&siltlog, "orders", "end_offset");
        let mut mirror = Process::spawn(&mut siltlog.command(&follow));
        orders.send(&Record::series(&format!("round{round}"), 500));
        latest.send(&updates(&format!("round{round}"), 400));
        transfers.write_stdin("\n".repeat(4));
        // One transaction stays open for many runs of the mirror, while others begin and end behind it.
        match round {
            3 | 5 => slow.send(&mut wire, "transfers", "slow=aborted in the end"),
            9 => assert_eq!(slow.end(&mut wire, false), 0),
            _ => {}
        }
        // Some runs die before their first commit, and however slow the machine is, the others die after it.
        if round % 3 != 0 {
            mirror.wait_for("it copies", |_| (offsets(&siltlog, "orders", "end_offset") != copied).then_some(()));
        }
        let end = Instant::now() + Duration::from_millis(rng.random_range(0..300));
        mirror.wait_for("its time is up", |_| (Instant::now() >= end).then_some(()));
        mirror.kill();
        if round == KILLS / 2 {
            orders.flush();
            let unread = orders.acknowledged() - ORDER_PARTITIONS * TRIMMED_TO as usize;
            librdkafka_before = read_as_group(ClientLibrary::Confluent, from, unread);
        }
    }
    orders.flush();
    let all_updates = BTreeMap::from_iter(latest.finish());
    transfers.finish().success();

    // Kafka stores some last records, and the producer never hears of it. It will send them again after the switch.
    let (acknowledged, source_ends) = (orders.acknowledged(), on_kafka(&kafka, "get-offsets --topic orders"));
    switch.lose_responses();
    orders.send(&Record::series("in doubt", 100));
    wait_until("Kafka stores records in doubt", || on_kafka(&kafka, "get-offsets --topic orders") != source_ends);
    switch.move_to(None);
    assert_eq!(orders.acknowledged(), acknowledged);

    let promote = ["topic", "promote", "orders", "latest", "transfers", "--yes"];
    siltlog.run(&promote).assert_fails(1, "orders");
    assert_eq!(report(&siltlog, &["mirror", "--from", from])["lag"], 0);
    let plain = siltlog.serve(&["--roles", "reader"]);
    let expected = [("orders", "read_committed"), ("transfers", "read_committed"), ("transfers", "read_uncommitted")]
        .map(|(topic, level)| (topic, level, read(from, topic, level)));
    let compare = |address: &str| {
        for (topic, level, at_source) in &expected {
            assert!(read(address, topic, level) == *at_source, "{topic} differs at {level}");
        }
    };
    compare(plain.address());
    assert!(expected[1].2.len() > 100 && expected[1].2.len() < expected[2].2.len(), "nothing was aborted");
    assert!(sorted(Client::Java.consume_at(plain.address(), "transfers", "read_committed")) == expected[1].2);
    assert_eq!(offsets(&siltlog, "orders", "start_offset"), [TRIMMED_TO; ORDER_PARTITIONS]);
    // Kafka's cleaner has gone on since, so the copy may have records that Kafka no longer has.
    let (kept, copy) = (
        read(from, "latest", "read_committed"),
        BTreeMap::from_iter(read(plain.address(), "latest", "read_committed")),
    );
    assert!(kept.iter().all(|(position, record)| copy.get(position) == Some(record)), "latest lacks a record");
    assert!(copy.iter().all(|(position, record)| all_updates[position] == *record) && copy.len() < all_updates.len());
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    compare(plain.address());
    assert!(last_values(read(plain.address(), "latest", "read_committed")) == last_values(kept));
    drop(plain);

    siltlog.run(&promote).success();
    drop(kafka);
    let node = siltlog.serve(&["--advertise", switch.address(), "--group-initial-delay", "0s"]);
    switch.move_to(Some(node.address()));
    orders.send(&Record::series("after", 500));
    let mut all_orders = sorted(orders.finish());
    all_orders.retain(|(position, _)| position.offset >= TRIMMED_TO);
    let stored = read(node.address(), "orders", "read_committed");
    assert_eq!(stored.len(), all_orders.len(), "an order is missing or repeated");
    assert_eq!(stored.iter().zip(&all_orders).find(|(stored, acknowledged)| stored != acknowledged), None);

    let ends = offsets(&siltlog, "orders", "end_offset");
    for (library, before, start) in
        [(ClientLibrary::Java, java_before, 0), (ClientLibrary::Confluent, librdkafka_before, TRIMMED_TO)]
    {
        let unread = ends.iter().map(|end| end - start).sum::<i64>() as usize - count(&before, library, "read");
        assert!(unread > 5000, "the group does not lag");
        let both = Transcript::join([before, read_as_group(library, node.address(), unread)]);
        for (partition, end) in ends.iter().enumerate() {
            let offsets = both.offsets("read", &format!("{library:?}"), "orders", partition);
            assert!(offsets.into_iter().eq(start..*end), "{library:?} skipped or repeated a record");
        }
    }
    siltlog.run(&["verify", "--deep"]).success();
}

/// Records that mostly replace each other, with some keys that appear once and so stay in the middle of their batches.
fn updates(label: &str, count: usize) -> Vec<Record> {
    let mut records = Record::series(label, count);
    records.iter_mut().step_by(37).for_each(|record| record.key = record.value.clone());
    records
}

fn read(address: &str, topic: &str, level: &str) -> Records {
    sorted(Client::Confluent.consume_at(address, topic, level))
}

fn sorted(mut records: Records) -> Records {
    records.sort_by_key(|(position, _)| *position);
    records
}

fn last_values(records: Records) -> BTreeMap<Option<String>, (Position, Record)> {
    records.into_iter().map(|(position, record)| (record.key.clone(), (position, record))).collect()
}

/// Runs a member of the library's own group on `orders`, until it has committed `records` records.
fn read_as_group(library: ClientLibrary, address: &str, records: usize) -> Transcript {
    let mut member = library.join(address, "orders", &[(&format!("{library:?}"), 1)], &[]);
    wait_until("the group has read what there is", || {
        member.assert_alive();
        count(&member.transcript(), library, "committed") >= records
    });
    member.close()
}

fn count(transcript: &Transcript, library: ClientLibrary, verb: &str) -> usize {
    (0..ORDER_PARTITIONS).map(|at| transcript.offsets(verb, &format!("{library:?}"), "orders", at).len()).sum()
}
