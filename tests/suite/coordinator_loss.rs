//! A transactional librdkafka producer goes on when its coordinators leave Metadata. A node wakes a producer that may
//! be stuck by closing its connection; see "When a coordinator leaves" in docs/transactions.md.

use std::time::Duration;

use kafka_protocol::messages::FindCoordinatorRequest;
use siltlog_rig::{
    Client, Node, PeerLink, Process, Siltlog, Store, Tool, python, skipped_without, wait_for, wait_until,
};

use crate::BINARY;
use crate::groups::coordinator_of;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::{self, Wire, batch, text};

const TOPIC: &str = "transfers";
/// This is well short of the ten minutes after which a node closes an idle connection, which would wake the producer
/// too.
const PRODUCER_TIMEOUT: Duration = Duration::from_secs(120);

/// Finds a group name or a transactional id whose coordinator is `node`.
fn name_coordinated_by(node: &Node, prefix: &str) -> String {
    (0..).map(|n| format!("{prefix}{n}")).find(|name| coordinator_of(node, name) == node.address()).unwrap()
}

fn wait_for_listing(node: &Node, count: usize) {
    let mut wire = Wire::connect(node.address());
    wait_until(&format!("{count} nodes are listed"), || wire.call(&wire::metadata(TOPIC), 12).brokers.len() == count);
}

fn start_producer(node: &Node, id: &str, group: &str) -> Process {
    let names = [format!("transactional.id={id}"), format!("group={group}")];
    let mut program = python("transfers.py");
    program.args([node.address(), TOPIC, "topic.metadata.refresh.interval.ms=200", "debug=broker"]).args(names);
    Process::spawn(&mut program).with_timeout(PRODUCER_TIMEOUT)
}

fn commit(producer: &mut Process, number: usize) {
    producer.write_stdin("\n");
    assert_eq!(producer.wait_for_line(number), format!("committed {number}"));
}

fn assert_stored_once(node: &Node, group: &str, count: usize) {
    let read = Client::Confluent.consume_at(node.address(), TOPIC, "read_uncommitted");
    let values = Vec::from_iter(read.into_iter().map(|(_, record)| record.value.unwrap()));
    assert_eq!(values, Vec::from_iter((0..count).map(|number| number.to_string())));
    assert_eq!(Wire::connect(node.address()).committed(group, TOPIC), count as i64 - 1);
}

#[test]
fn librdkafka_sends_offsets_after_its_groups_coordinator_has_left() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let [staying, mut leaving] = [(); 2].map(|()| siltlog.serve(&["--roles", "writer,reader", "--lanes", "1"]));
    [&staying, &leaving].into_iter().for_each(|node| wait_for_listing(node, 2));
    let group = name_coordinated_by(&leaving, "group");
    let mut producer = start_producer(&staying, &name_coordinated_by(&staying, "id"), &group);
    commit(&mut producer, 0);

    assert!(leaving.terminate().success());
    let dropped = format!("Sending TERMINATE to {}/", leaving.address());
    producer.wait_for("librdkafka has dropped the node", |producer| producer.stderr().contains(&dropped).then_some(()));
    commit(&mut producer, 1);

    assert_stored_once(&staying, &group, 2);
}

#[test]
fn librdkafka_transacts_at_a_node_that_is_cut_off_from_its_coordinators() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let links = [(); 2].map(|()| PeerLink::start());
    let serve = |link: &PeerLink| siltlog.serve(&[&["--roles", "writer,reader"][..], &link.peer_flags()].concat());
    let mut nodes = links.each_ref().map(serve);
    nodes.iter().for_each(|node| wait_for_listing(node, 2));
    links.iter().for_each(PeerLink::cut);
    nodes.iter().for_each(|node| wait_for_listing(node, 1));
    // The one writer that the chain still lists coordinates everything.
    let listed =
        wait_for("one writer has dropped the other", || Some(siltlog.writers()).filter(|writers| writers.len() == 1));
    nodes.sort_by_key(|node| node.address() == listed[0]);
    let [dropped, coordinator] = &nodes;
    wait_until("the dropped node names the other as coordinator", || {
        coordinator_of(dropped, "group") == coordinator.address()
    });

    let mut producer = start_producer(dropped, "id", "group");
    (0..2).for_each(|number| commit(&mut producer, number));

    assert_stored_once(coordinator, "group", 2);
}

#[test]
fn a_node_closes_a_producers_connections_until_its_offsets_arrive_but_spares_those_that_carry_records() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let (writer, reader) = (siltlog.serve(&["--roles", "writer"]), siltlog.serve(&["--roles", "reader"]));
    let as_librdkafka = |node: &Node| {
        let mut wire = Wire::connect(node.address());
        let api_versions = wire::api_versions().with_client_software_name(text("librdkafka"));
        wire.call(&api_versions.with_client_software_version(text("2.12.0")), 3);
        wire
    };
    let (mut first, mut of_another_library) = (as_librdkafka(&reader), Wire::connect(writer.address()));
    let mut producer = TxnProducer::start(&mut first, "id", Protocol::Old);
    assert_eq!(first.call(&producer.add_offsets_request("g"), 3).error_code, 0);
    assert_eq!(first.read_frame(), None);

    // The producer may reconnect to the same node, or ask another node for its coordinator.
    let mut second = as_librdkafka(&reader);
    let mut producing = as_librdkafka(&writer);
    assert_eq!(producing.produce(TOPIC, batch("before")).base_offset, 0);
    producing.call(&FindCoordinatorRequest::default().with_key_type(1).with_key(text("id")), 3);
    let mut third = as_librdkafka(&writer);
    assert_eq!((second.read_frame(), third.read_frame()), (None, None));

    assert_eq!(producing.produce(TOPIC, batch("after")).base_offset, 1);
    assert_eq!(producing.call(&producer.offset_commit_request("g", TOPIC, 7), 3).topics[0].partitions[0].error_code, 0);
    // A new connection is now left alone, for as long as it takes another producer to be woken.
    let mut fourth = as_librdkafka(&writer);
    let mut other_wire = as_librdkafka(&reader);
    let stuck = TxnProducer::start(&mut other_wire, "witness", Protocol::Old);
    assert_eq!((other_wire.call(&stuck.add_offsets_request("h"), 3).error_code, other_wire.read_frame()), (0, None));
    assert_eq!(producer.end(&mut fourth, true), 0);
    assert_eq!(of_another_library.committed("g", TOPIC), 7);
}
