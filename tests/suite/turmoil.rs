//! Three writers, two readers and a compactor on MinIO, under real producers and consumers, while things go wrong.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use siltlog_rig::{
    Cable, Client, Fault, Faults, Kind, Node, Position, Process, Producer, Record, Siltlog, Store, Tool,
    assert_each_stored_once, assert_keys_kept_order, heavy_turn, python, skipped_without, wait_for, wait_until,
};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{self, FETCH, LATEST, PRODUCE, Wire};

const TOPIC: &str = "orders";
const TRANSFERS: &str = "transfers";
/// A request to a stopped node ends only when its client gives up on it.
const JAVA: &[&str] = &["enable.idempotence=true", "request.timeout.ms=6000", "delivery.timeout.ms=280000"];
const CONFLUENT: &[&str] = &["enable.idempotence=true", "socket.timeout.ms=6000"];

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

/// Uses Fetch, because ListOffsets would make a reader catch up that had stopped following the chain.
fn wait_until_caught_up(reader: &Node, acknowledged: &[(Position, Record)]) {
    let mut wire = Wire::connect(reader.address());
    for partition in 0..6 {
        let end_offset = acknowledged.iter().filter(|(position, _)| position.partition == partition).count() as i64;
        wait_until(
            &format!("partition {partition} ends at {end_offset} at the reader at {}", reader.address()),
            || {
                let answer = wire.call(&wire::fetch(TOPIC, &[(partition, 0)]).with_max_bytes(1), FETCH);
                answer.responses[0].partitions[0].high_watermark >= end_offset
            },
        );
    }
}

/// Producers that send all the time, so that every fault meets requests in flight.
struct Traffic {
    producers: Vec<Producer>,
    /// Runs a transaction in each round.
    transactor: Option<Process>,
    rounds: usize,
}

impl Traffic {
    fn send(&mut self) {
        self.rounds += 1;
        self.transactor.iter().for_each(|transactor| transactor.feed("\n"));
        for (number, producer) in self.producers.iter_mut().enumerate() {
            producer.send(&Record::series(&format!("producer{number}"), 20 * self.rounds)[20 * (self.rounds - 1)..]);
        }
    }

    /// Goes on until some more has been acknowledged, and leaves records in flight.
    fn flow(&mut self) {
        for _ in 0..3 {
            self.send();
            self.producers.iter_mut().for_each(Producer::flush);
        }
        self.transactor.iter_mut().for_each(|transactor| drop(transactor.wait_for_line(self.rounds - 2)));
        self.send();
    }
}

#[test]
fn nothing_is_lost_repeated_reordered_or_skipped_through_kills_pauses_cuts_and_a_restart_of_minio() {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let _turn = heavy_turn();
    let mut store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 6);
    let cables = [(); 5].map(|()| Cable::lay());
    let serve =
        |role, cable: &Cable| siltlog.serve(&[&["--roles", role, "--lanes", "2"][..], &cable.peer_flags()].concat());
    let mut writers: Vec<Node> = cables[..3].iter().map(|cable| serve("writer", cable)).collect();
    let mut readers: Vec<Node> = cables[3..].iter().map(|cable| serve("reader", cable)).collect();
    let start_compactor = || siltlog.serve_compactor(&["--compact-interval", "1s", "--gc-grace", "2s"]);
    let mut compactor = start_compactor();
    let producers = [(Client::Java, JAVA), (Client::Confluent, CONFLUENT)];
    let producers = producers.map(|(client, settings)| client.producer(&addresses(&writers), TOPIC, settings));
    siltlog.create_topic(TRANSFERS, 3);
    let transactor = Process::spawn(python("transfers.py").args([&addresses(&writers), TRANSFERS]).args(CONFLUENT));
    let mut traffic = Traffic { producers: producers.into(), transactor: Some(transactor), rounds: 0 };
    let witness = Client::Java.tail(
        &addresses(&readers),
        TRANSFERS,
        &["isolation.level=read_committed", "request.timeout.ms=6000"],
    );
    let consumers = [
        Client::Confluent.tail(&addresses(&readers), TOPIC, &["socket.timeout.ms=6000"]),
        Client::Java.tail(&addresses(&writers), TOPIC, &["request.timeout.ms=6000"]),
    ];
    traffic.flow();

    for _ in 0..2 {
        let doomed = sequencer(&siltlog, &writers);
        traffic.send();
        writers[doomed].kill();
        readers[doomed % 2].kill();
        compactor.kill();
        traffic.flow();
        assert_ne!(sequencer(&siltlog, &writers), doomed);
        writers[doomed].restart();
        readers[doomed % 2].restart();
        compactor = start_compactor();
        traffic.flow();
    }

    // It sleeps through a whole cycle of the collector, and so wakes to find its next slot free again.
    let sleeper = sequencer(&siltlog, &writers);
    traffic.send();
    writers[sleeper].pause_during(|| {
        readers[0].pause_during(|| traffic.flow());
        siltlog.run(&["compact", "--gc-grace", "0s"]).success();
        traffic.flow();
    });
    compactor.pause_during(|| traffic.flow());

    store.proxy().clear();
    cables.iter().for_each(Cable::cut);
    wait_until("the writers have used the inbox, and dropped each other", || {
        traffic.flow();
        store.proxy().requests().iter().any(|request| request.key.starts_with("manifest/inbox/"))
            && siltlog.writers().len() == 1
    });
    cables.iter().for_each(Cable::mend);
    wait_until("all three are listed again", || siltlog.writers().len() == 3);
    traffic.flow();

    store.kill_minio();
    store.proxy().clear();
    traffic.send();
    wait_until("the writers have tried and failed", || store.proxy().tally(Kind::Put).requests >= 3);
    store.restart_minio();
    traffic.flow();

    let acknowledged: Vec<_> = traffic.producers.into_iter().flat_map(Producer::finish).collect();
    assert_keys_kept_order(&acknowledged);
    readers.iter().for_each(|reader| wait_until_caught_up(reader, &acknowledged));
    for consumer in consumers {
        assert_each_stored_once(&acknowledged, &consumer.finish(acknowledged.len()));
    }
    let outcomes = traffic.transactor.unwrap().finish().success();
    let committed = Vec::from_iter(outcomes.lines().filter_map(|line| line.strip_prefix("committed ")));
    assert!(committed.len() > traffic.rounds / 3 && committed.len() < traffic.rounds);
    assert_each_partition_has(&committed, &witness.finish(3 * committed.len()));
    drop((writers, readers, compactor));
    let newcomer = siltlog.serve(&["--roles", "reader"]);
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(newcomer.address(), TOPIC));
    assert_each_partition_has(&committed, &Client::Confluent.consume(newcomer.address(), TRANSFERS));
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn a_rolling_restart_hands_the_role_over_and_fails_and_repeats_no_record() {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let _turn = heavy_turn();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 6);
    store.proxy().model_s3(1);
    let mut writers: Vec<Node> = (0..3).map(|_| siltlog.serve(&["--roles", "writer,reader"])).collect();
    // With no idempotence, a request that was stored and not answered would be stored again.
    let producers = [Client::Java, Client::Confluent];
    let producers = producers.map(|client| client.producer(&addresses(&writers), TOPIC, &["enable.idempotence=false"]));
    let mut traffic = Traffic { producers: producers.into(), transactor: None, rounds: 0 };
    let consumer = Client::Confluent.tail(&addresses(&writers), TOPIC, &[]);

    for leaver in [0, 1, 2, 0] {
        traffic.flow();
        assert!(writers[leaver].terminate().success());
        let (listed, sequencer) = (siltlog.writers(), siltlog.sequencer().expect("the role was handed over"));
        assert!(listed.len() == 2 && !listed.contains(&writers[leaver].address().to_owned()), "{listed:?}");
        assert!(listed.contains(&sequencer));
        traffic.send();
        writers[leaver].restart();
        wait_until("it is listed again", || siltlog.writers().len() == 3);
    }

    let acknowledged: Vec<_> = traffic.producers.into_iter().flat_map(Producer::finish).collect();
    assert_each_stored_once(&acknowledged, &consumer.finish(acknowledged.len()));
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(writers[1].address(), TOPIC));
}

/// librdkafka hangs up on a node that has left Metadata, and sends its unanswered requests again elsewhere.
#[test]
fn a_stopping_writer_stays_in_metadata_until_it_has_answered() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _turn = heavy_turn();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let own = store.another_proxy();
    let mut leaver = siltlog.through(&own).serve(&["--roles", "writer"]);
    let (address, stayer) = (leaver.http_address().to_owned(), siltlog.serve(&["--roles", "writer"]));
    let mut watcher = Wire::connect(stayer.address());
    let mut listed = || watcher.call(&wire::metadata(TOPIC), 12).brokers.len();
    wait_until("both are listed", || listed() == 2);
    own.inject(Faults { refuse_puts: 1.0, ..Faults::default() });
    let mut producer = Wire::connect(leaver.address());
    producer.send(&wire::produce(TOPIC, &[(0, wire::batch("last"))]), PRODUCE);
    wait_until("its commit has been refused", || own.injected(Fault::Refused) > 0);

    std::thread::scope(|scope| {
        scope.spawn(|| assert!(leaver.terminate().success()));
        wait_until("it has closed its HTTP port", || TcpStream::connect(&address).is_err());
        let while_owing = listed();
        own.heal();
        assert_eq!((while_owing, producer.produced().error_code), (2, 0));
    });
    wait_until("it is listed no more", || listed() == 1);
}

#[test]
fn produce_and_compact_finish_beside_a_saturated_sequencer() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _turn = heavy_turn();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    [TOPIC, "lines"].iter().for_each(|topic| siltlog.create_topic(topic, 1));
    store.proxy().model_s3(1);
    // With no pause between them, each commit is sent the moment that the last has won.
    let node = siltlog.serve(&["--roles", "writer", "--flush-interval", "0ms"]);
    let has_posted = || store.proxy().requests().iter().any(|request| request.key.starts_with("manifest/inbox/"));
    let (is_done, mut expected) = (AtomicBool::new(false), String::new());

    let sent = std::thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let (mut wire, mut sent) = (Wire::connect(node.address()), 0);
            let request = wire::produce(TOPIC, &[(0, wire::batch_of(&[(0, &[7; 100])], Codec::None, None))]);
            (0..200).for_each(|_| wire.send(&request, PRODUCE));
            while !is_done.load(SeqCst) {
                assert_eq!(wire.produced().base_offset, sent);
                wire.send(&request, PRODUCE);
                sent += 1;
            }
            (sent..sent + 200).for_each(|offset| assert_eq!(wire.produced().base_offset, offset));
            sent + 200
        });
        let commands = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            // Either may win its races by luck, so it runs until it has needed the inbox.
            store.proxy().clear();
            wait_until("produce has used the inbox", || {
                let lines: String = (0..30_000).map(|line| format!("{line:0100}\n")).collect();
                expected.push_str(&lines);
                siltlog.run_with_input(&["produce", "lines"], lines).success();
                has_posted()
            });
            store.proxy().clear();
            wait_until("compact has used the inbox", || {
                let summary = siltlog.run(&["compact", "--gc-grace", "0s", "--json"]).success();
                assert!(
                    serde_json::from_str::<serde_json::Value>(&summary).unwrap()["sealed_bytes"].as_u64() > Some(0)
                );
                has_posted()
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
