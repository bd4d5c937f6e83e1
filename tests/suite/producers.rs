//! Producers get no duplicates and no reordering when writers restart or pause. When the store is down, only requests
//! that were in flight can be duplicated.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use siltlog_rig::{
    Client, Fault, Faults, Node, Position, Producer, Record, Siltlog, Store, Tool, assert_each_stored_once,
    assert_keys_kept_order, heavy_test_lock, skipped_without, wait_until,
};

use crate::BINARY;
use crate::wire::{self, Wire};

const TOPIC: &str = "orders";
const WITHOUT_IDEMPOTENCE: &[&str] = &["enable.idempotence=false"];
/// Makes librdkafka see a change of Metadata at once, as it does by default whenever a connection closes.
const EAGER_METADATA: &[&str] = &["topic.metadata.refresh.interval.ms=200"];

fn addresses(nodes: &[Node]) -> String {
    nodes.iter().map(Node::address).collect::<Vec<_>>().join(",")
}

/// Hands each producer `count` records of its own.
fn send(producers: &mut [Producer], label: &str, count: usize) {
    for (number, producer) in producers.iter_mut().enumerate() {
        producer.send(&Record::series(&format!("{label}{number}"), count));
    }
}

/// Keeps requests in flight while `scenario` runs. Each producer writes to the same 16 keys again and again.
fn under_load(producers: &mut [Producer], scenario: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0..).take_while(|_| !is_over.load(SeqCst)) {
                for (number, producer) in producers.iter_mut().enumerate() {
                    let mut records = Record::series(&format!("producer{number}"), 16);
                    records.iter_mut().for_each(|record| record.value = Some(round.to_string()));
                    producer.send(&records[round % 4 * 4..][..4]);
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(scenario));
        is_over.store(true, SeqCst);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

fn assert_stored_once_and_in_order(producer: Producer, node: &Node) {
    let acknowledged = producer.finish();
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(node.address(), TOPIC));
    assert_keys_kept_order(&acknowledged);
}

#[test]
fn rolling_restarts_duplicate_and_reorder_nothing() {
    restart_writers(4);
}

#[test]
#[ignore = "takes minutes"]
fn twenty_rolling_restarts_duplicate_and_reorder_nothing() {
    restart_writers(20 * 3);
}

fn restart_writers(restarts: usize) {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python, Tool::Go]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 24);
    store.proxy().model_s3(1);
    let mut writers: Vec<Node> = (0..3).map(|_| siltlog.serve(&["--roles", "writer,reader"])).collect();
    // The librdkafka producers all have the same client id, and hear of each change of Metadata at different times.
    let defaults =
        [Client::Confluent, Client::Confluent, Client::Confluent, Client::Sarama, Client::KafkaPython, Client::Java];
    let defaults = defaults.map(|client| (client, &[][..]));
    let others = [(Client::Confluent, EAGER_METADATA), (Client::KafkaPython, WITHOUT_IDEMPOTENCE)];
    let start = |(client, settings): (Client, _)| client.producer(&addresses(&writers), TOPIC, settings);
    let mut producers = Vec::from_iter(defaults.into_iter().chain(others).map(start));
    send(&mut producers, "first", 16);
    producers.iter_mut().for_each(Producer::flush);

    under_load(&mut producers, || {
        for leaving in (0..3).cycle().take(restarts) {
            assert!(writers[leaving].terminate().success());
            writers[leaving].restart();
            let mut wire = Wire::connect(writers[leaving].address());
            let start = wire.list_offset(TOPIC, wire::LATEST).offset;
            wait_until("records flow again", || wire.list_offset(TOPIC, wire::LATEST).offset > start + 20);
        }
    });

    let acknowledged = Vec::from_iter(producers.into_iter().map(Producer::finish));
    // Without idempotence, kafka-python sends a closed connection's requests again in reverse order, to Kafka too.
    assert_keys_kept_order(&acknowledged[..acknowledged.len() - 1].concat());
    assert_each_stored_once(&acknowledged.concat(), &Client::Confluent.consume(writers[0].address(), TOPIC));
}

#[test]
fn a_writer_that_stops_while_the_store_stalls_duplicates_nothing() {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 6);
    let node_proxy = store.another_proxy();
    let mut leaving = siltlog.through_proxy(&node_proxy).serve(&[]);
    let clients = [(Client::Confluent, EAGER_METADATA), (Client::KafkaPython, WITHOUT_IDEMPOTENCE)];
    let staying = siltlog.serve(&[]);
    let mut producers = clients.map(|(client, settings)| client.producer(staying.address(), TOPIC, settings));
    send(&mut producers, "before", 16);
    producers.iter_mut().for_each(Producer::flush);

    let proxies = [&node_proxy, store.proxy()];
    proxies.iter().for_each(|proxy| proxy.inject(Faults { refuse_puts: 1.0, ..Faults::default() }));
    send(&mut producers, "during", 16);
    wait_until("the stopping writer's commit is stuck", || node_proxy.fault_count(Fault::Refused) > 3);
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(leaving.terminate().success()));
        std::thread::sleep(Duration::from_millis(4500));
        proxies.iter().for_each(|proxy| proxy.clear_faults());
    });

    let acknowledged = producers.map(Producer::finish);
    assert_keys_kept_order(&acknowledged[0]);
    assert_each_stored_once(&acknowledged.concat(), &Client::Confluent.consume(staying.address(), TOPIC));
}

#[test]
fn kafka_python_gets_the_last_response_of_a_writer_that_stops() {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let mut node = siltlog.serve(&[]);
    let mut producer = Client::KafkaPython.producer(node.address(), TOPIC, WITHOUT_IDEMPOTENCE);
    for round in 0..3 {
        producer.send(&Record::series(&format!("before{round}"), 1));
        producer.flush();
        store.proxy().clear();
        store.proxy().inject(Faults { refuse_puts: 1.0, ..Faults::default() });
        producer.send(&Record::series(&format!("last{round}"), 1));
        wait_until("the node's commit is stuck", || store.proxy().fault_count(Fault::Refused) > 0);
        let http = node.http_address().to_owned();
        std::thread::scope(|scope| {
            scope.spawn(|| assert!(node.terminate().success()));
            wait_until("the writer is stopping", || std::net::TcpStream::connect(&http).is_err());
            store.proxy().clear_faults();
        });
        node.restart();
    }
    assert_stored_once_and_in_order(producer, &node);
}

#[test]
fn a_writer_that_is_paused_for_seconds_duplicates_nothing() {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 6);
    let [mut paused, other] = [(); 2].map(|()| siltlog.serve(&[]));
    let mut producer = Client::Confluent.producer(other.address(), TOPIC, EAGER_METADATA);
    producer.send(&Record::series("before", 16));
    producer.flush();

    paused.pause_during(|| {
        producer.send(&Record::series("during", 16));
        wait_until("the other writer finds the paused one out of reach", || other.log().contains("is out of reach"));
        std::thread::sleep(Duration::from_millis(1500));
    });

    wait_until("the paused writer is listed again", || siltlog.writers().len() == 2);
    producer.send(&Record::series("after", 16));
    assert_stored_once_and_in_order(producer, &other);
}

#[test]
fn an_outage_duplicates_only_what_was_in_flight_and_stores_nothing_else_that_failed() {
    let java = ["failures=print", "request.timeout.ms=6000", "delivery.timeout.ms=22000"];
    outlast_the_timeouts(&java, &["request.timeout.ms=5000"]);
}

#[test]
#[ignore = "waits for Java's default delivery timeout of two minutes"]
fn an_outage_that_outlasts_the_default_timeouts_duplicates_only_what_was_in_flight() {
    outlast_the_timeouts(&["failures=print"], &[]);
}

fn outlast_the_timeouts(java: &[&str], librdkafka: &[&str]) {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 3);
    let node = siltlog.serve(&[]);
    let clients = [(Client::Java, java), (Client::Confluent, librdkafka)];
    let mut producers = clients.map(|(client, settings)| client.producer(node.address(), TOPIC, settings));
    send(&mut producers, "before", 16);
    producers.iter_mut().for_each(Producer::flush);

    store.proxy().inject(Faults { refuse_puts: 1.0, ..Faults::default() });
    send(&mut producers, "in flight", 16);
    wait_until("a commit is stuck", || store.proxy().fault_count(Fault::Refused) > 3);
    send(&mut producers, "during", 200);
    // The Java producer reports all these records as failed, while librdkafka goes on trying.
    producers[0].flush();
    store.proxy().clear_faults();
    producers[1].flush();
    send(&mut producers, "after", 16);

    let reported = Vec::from_iter(producers.into_iter().flat_map(Producer::finish));
    let mut copies = HashMap::<_, usize>::new();
    for (_, record) in Client::Confluent.consume(node.address(), TOPIC) {
        *copies.entry(record.value).or_default() += 1;
    }
    for (Position { offset, .. }, record) in reported {
        let (stored, acknowledged) = (copies.get(&record.value).copied().unwrap_or(0), usize::from(offset >= 0));
        let most = acknowledged + usize::from(record.headers.contains("in flight"));
        assert!(
            (acknowledged..=most).contains(&stored),
            "{record:?} was told offset {offset}, and has {stored} copies"
        );
    }
}
