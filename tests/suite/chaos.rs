//! Clusters on MinIO serve real producers and consumers while nodes are killed, paused, cut off, restarted or
//! saturated.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use siltlog_rig::{
    Client, Fault, Faults, Node, PeerLink, Position, Process, Producer, Record, RequestKind, Siltlog, Store, Tool,
    assert_each_stored_once, assert_keys_kept_order, heavy_test_lock, python, skipped_without, wait_for, wait_until,
};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{self, FETCH, LATEST, PRODUCE, Wire};

const TOPIC: &str = "orders";
const TRANSFERS: &str = "transfers";
/// The timeouts are short, because a request to a paused node ends only when its client gives up on it.
const JAVA: &[&str] =
    &["enable.idempotence=true", "compression.type=lz4", "request.timeout.ms=6000", "delivery.timeout.ms=280000"];
const CONFLUENT: &[&str] = &["enable.idempotence=true", "compression.type=zstd", "socket.timeout.ms=6000"];

fn addresses(nodes: &[Node]) -> String {
    nodes.iter().map(Node::address).collect::<Vec<_>>().join(",")
}

fn sequencer(siltlog: &Siltlog, writers: &[Node]) -> usize {
    wait_for("there is a sequencer", || {
        let address = siltlog.sequencer()?;
        writers.iter().position(|writer| writer.address() == address)
    })
}

fn assert_each_partition_has(values: &[&str], read: &[(Position, Record)]) {
    for partition in 0..3 {
        let own = read.iter().filter(|(position, _)| position.partition == partition);
        assert_eq!(Vec::from_iter(own.filter_map(|(_, record)| record.value.as_deref())), values);
    }
}

/// Asks with Fetch, because ListOffsets would make the reader catch up, and so hide that it had stopped following the
/// chain.
fn wait_until_caught_up(reader: &Node, acknowledged: &[(Position, Record)]) {
    let mut wire = Wire::connect(reader.address());
    for partition in 0..6 {
        let end_offset = acknowledged.iter().filter(|(position, _)| position.partition == partition).count() as i64;
        wait_until(
            &format!("partition {partition} ends at {end_offset} at the reader at {}", reader.address()),
            || {
                let response = wire.call(&wire::fetch(TOPIC, &[(partition, 0)]).with_max_bytes(1), FETCH);
                response.responses[0].partitions[0].high_watermark >= end_offset
            },
        );
    }
}

/// Producers that send all the time, so that every fault meets requests in flight.
struct Traffic {
    producers: Vec<Producer>,
    /// A transactional producer, which runs one transaction in each round.
    txn_producer: Option<Process>,
    rounds: usize,
}

impl Traffic {
    fn send(&mut self) {
        self.rounds += 1;
        self.txn_producer.iter().for_each(|txn_producer| txn_producer.write_stdin("\n"));
        for (number, producer) in self.producers.iter_mut().enumerate() {
            producer.send(&Record::series(&format!("producer{number}"), 20 * self.rounds)[20 * (self.rounds - 1)..]);
        }
    }

    /// Sends a few rounds and waits for their acknowledgements, and then leaves one more round in flight.
    fn advance(&mut self) {
        for _ in 0..3 {
            self.send();
            self.producers.iter_mut().for_each(Producer::flush);
        }
        self.txn_producer.iter_mut().for_each(|txn_producer| drop(txn_producer.wait_for_line(self.rounds - 2)));
        self.send();
    }
}

#[test]
fn nothing_is_lost_duplicated_reordered_or_skipped_through_kills_pauses_cut_links_and_a_restart_of_minio() {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let mut store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 6);
    let links = [(); 5].map(|()| PeerLink::start());
    let serve =
        |role, link: &PeerLink| siltlog.serve(&[&["--roles", role, "--lanes", "2"][..], &link.peer_flags()].concat());
    let mut writers: Vec<Node> = links[..3].iter().map(|link| serve("writer", link)).collect();
    let mut readers: Vec<Node> = links[3..].iter().map(|link| serve("reader", link)).collect();
    let start_compactor = || siltlog.serve_compactor(&["--compact-interval", "1s", "--gc-grace", "2s"]);
    let mut compactors = [(); 3].map(|()| start_compactor());
    let producers = [(Client::Java, JAVA), (Client::Confluent, CONFLUENT)];
    let producers = producers.map(|(client, settings)| client.producer(&addresses(&writers), TOPIC, settings));
    siltlog.create_topic(TRANSFERS, 3);
    let txn_producer = Process::spawn(python("transfers.py").args([&addresses(&writers), TRANSFERS]).args(CONFLUENT));
    let mut traffic = Traffic { producers: producers.into(), txn_producer: Some(txn_producer), rounds: 0 };
    let txn_consumer = Client::Java.tail(
        &addresses(&readers),
        TRANSFERS,
        &["isolation.level=read_committed", "request.timeout.ms=6000"],
    );
    let consumers = [
        Client::Confluent.tail(&addresses(&readers), TOPIC, &["socket.timeout.ms=6000"]),
        Client::Java.tail(&addresses(&writers), TOPIC, &["request.timeout.ms=6000"]),
    ];
    traffic.advance();

    for compactor in &mut compactors[..2] {
        let victim = sequencer(&siltlog, &writers);
        traffic.send();
        writers[victim].kill();
        readers[victim % 2].kill();
        compactor.kill();
        traffic.advance();
        assert_ne!(sequencer(&siltlog, &writers), victim);
        writers[victim].restart();
        readers[victim % 2].restart();
        *compactor = start_compactor();
        traffic.advance();
    }

    // The sequencer is paused for a whole cycle of collection, and so finds its next slot free again when it resumes.
    let paused = sequencer(&siltlog, &writers);
    traffic.send();
    writers[paused].pause_during(|| {
        readers[0].pause_during(|| traffic.advance());
        siltlog.run(&["compact", "--gc-grace", "0s"]).success();
        traffic.advance();
    });
    compactors[2].pause_during(|| traffic.advance());

    store.proxy().clear();
    links.iter().for_each(PeerLink::cut);
    wait_until("the writers have used the inbox, and dropped each other", || {
        traffic.advance();
        store.proxy().requests().iter().any(|request| request.key.starts_with("manifest/inbox/"))
            && siltlog.writers().len() == 1
    });
    links.iter().for_each(PeerLink::restore);
    wait_until("all three are listed again", || siltlog.writers().len() == 3);
    traffic.advance();

    store.kill_minio();
    store.proxy().clear();
    traffic.send();
    wait_until("the writers have tried and failed", || store.proxy().totals(RequestKind::Put).requests >= 3);
    store.restart_minio();
    traffic.advance();

    let acknowledged: Vec<_> = traffic.producers.into_iter().flat_map(Producer::finish).collect();
    assert_keys_kept_order(&acknowledged);
    readers.iter().for_each(|reader| wait_until_caught_up(reader, &acknowledged));
    for consumer in consumers {
        assert_each_stored_once(&acknowledged, &consumer.finish(acknowledged.len()));
    }
    let outcomes = traffic.txn_producer.unwrap().finish().success();
    let committed = Vec::from_iter(outcomes.lines().filter_map(|line| line.strip_prefix("committed ")));
    assert!(committed.len() > traffic.rounds / 3 && committed.len() < traffic.rounds);
    assert_each_partition_has(&committed, &txn_consumer.finish(3 * committed.len()));
    drop((writers, readers, compactors));
    let newcomer = siltlog.serve(&["--roles", "reader"]);
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(newcomer.address(), TOPIC));
    assert_each_partition_has(&committed, &Client::Confluent.consume(newcomer.address(), TRANSFERS));
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn a_rolling_restart_replaces_the_sequencer_and_neither_fails_nor_duplicates_a_record() {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 6);
    store.proxy().model_s3(1);
    let mut writers: Vec<Node> = (0..3).map(|_| siltlog.serve(&["--roles", "writer,reader"])).collect();
    // With no idempotence, a request that was stored and not answered would be stored again.
    let producers = [Client::Java, Client::Confluent];
    let producers = producers.map(|client| client.producer(&addresses(&writers), TOPIC, &["enable.idempotence=false"]));
    let mut traffic = Traffic { producers: producers.into(), txn_producer: None, rounds: 0 };
    let consumer = Client::Confluent.tail(&addresses(&writers), TOPIC, &[]);

    for leaving in [0, 1, 2, 0] {
        traffic.advance();
        assert!(writers[leaving].terminate().success());
        let (listed, sequencer) =
            (siltlog.writers(), siltlog.sequencer().expect("the sequencer's role was handed over"));
        assert!(listed.len() == 2 && !listed.contains(&writers[leaving].address().to_owned()), "{listed:?}");
        assert!(listed.contains(&sequencer));
        traffic.send();
        writers[leaving].restart();
        wait_until("the restarted writer is listed again", || siltlog.writers().len() == 3);
    }

    let acknowledged: Vec<_> = traffic.producers.into_iter().flat_map(Producer::finish).collect();
    assert_each_stored_once(&acknowledged, &consumer.finish(acknowledged.len()));
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(writers[1].address(), TOPIC));
}

/// librdkafka disconnects from a node that has left Metadata, and sends its unanswered requests again elsewhere.
#[test]
fn a_stopping_writer_stays_in_metadata_until_it_has_answered() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let node_proxy = store.another_proxy();
    let mut leaving = siltlog.through_proxy(&node_proxy).serve(&["--roles", "writer"]);
    let (address, staying) = (leaving.http_address().to_owned(), siltlog.serve(&["--roles", "writer"]));
    let mut watcher = Wire::connect(staying.address());
    let mut listed = || watcher.call(&wire::metadata(TOPIC), 12).brokers.len();
    wait_until("both nodes are listed", || listed() == 2);
    node_proxy.inject(Faults { refuse_puts: 1.0, ..Faults::default() });
    let mut producer = Wire::connect(leaving.address());
    producer.send(&wire::produce(TOPIC, &[(0, wire::batch("last"))]), PRODUCE);
    wait_until("the writer's commit has been refused", || node_proxy.fault_count(Fault::Refused) > 0);

    std::thread::scope(|scope| {
        scope.spawn(|| assert!(leaving.terminate().success()));
        wait_until("the writer has closed its HTTP port", || TcpStream::connect(&address).is_err());
        let listed_while_pending = listed();
        node_proxy.clear_faults();
        assert_eq!((listed_while_pending, producer.receive_produce().error_code), (2, 0));
    });
    wait_until("the writer has left Metadata", || listed() == 1);
}

#[test]
fn produce_and_compact_finish_beside_a_saturated_sequencer() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    [TOPIC, "lines"].iter().for_each(|topic| siltlog.create_topic(topic, 1));
    store.proxy().model_s3(1);
    // With no flush interval, each commit is sent the moment that the one before has been written.
    let node = siltlog.serve(&["--roles", "writer", "--flush-interval", "0ms"]);
    let has_used_inbox = || store.proxy().requests().iter().any(|request| request.key.starts_with("manifest/inbox/"));
    let (is_done, mut expected) = (AtomicBool::new(false), String::new());

    let sent = std::thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let (mut wire, mut sent) = (Wire::connect(node.address()), 0);
            let request = wire::produce(TOPIC, &[(0, wire::batch_of(&[(0, &[7; 100])], Codec::None, None))]);
            (0..200).for_each(|_| wire.send(&request, PRODUCE));
            while !is_done.load(SeqCst) {
                assert_eq!(wire.receive_produce().base_offset, sent);
                wire.send(&request, PRODUCE);
                sent += 1;
            }
            (sent..sent + 200).for_each(|offset| assert_eq!(wire.receive_produce().base_offset, offset));
            sent + 200
        });
        let commands = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            // Either command may win its races for a slot by luck, so each runs until it has needed the inbox.
            store.proxy().clear();
            wait_until("produce has used the inbox", || {
                let lines: String = (0..30_000).map(|line| format!("{line:0100}\n")).collect();
                expected.push_str(&lines);
                siltlog.run_with_input(&["produce", "lines"], lines).success();
                has_used_inbox()
            });
            store.proxy().clear();
            wait_until("compact has used the inbox", || {
                let summary = siltlog.run(&["compact", "--gc-grace", "0s", "--json"]).success();
                assert!(
                    serde_json::from_str::<serde_json::Value>(&summary).unwrap()["sealed_bytes"].as_u64() > Some(0)
                );
                has_used_inbox()
            });
        }));
        is_done.store(true, SeqCst);
        commands.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        flood.join().unwrap()
    });

    assert_eq!(Wire::connect(node.address()).list_offset(TOPIC, LATEST).offset, sent);
    assert!(siltlog.run(&["consume", "lines"]).success() == expected);
    assert_eq!(store.list("manifest/inbox"), [""; 0]);
}
