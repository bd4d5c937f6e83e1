//! A producer's batch at a partition's new writer never overtakes its earlier one at the old writer.

use siltlog_rig::{Fault, Faults, Node, Proxy, Siltlog, Store, Tool, skipped_without, wait_until};

use crate::BINARY;
use crate::cluster::metadata;
use crate::wire::{self, PRODUCE, Wire};

const TOPIC: &str = "orders";
/// There are so many partitions that every writer leads some.
const PARTITIONS: u32 = 200;

/// The partitions that Metadata gives to `node`.
fn led_by(node: &Node) -> Vec<i32> {
    let leaders = metadata(node).1;
    (0..).zip(leaders).filter(|(_, leader)| leader == node.address()).map(|(partition, _)| partition).collect()
}

fn send(wire: &mut Wire, partition: i32, value: &str) {
    wire.send(&wire::produce(TOPIC, &[(partition, wire::batch(value))]), PRODUCE);
}

/// Sends a batch that stays at its writer until the proxy is healed. It is so large that a writer uploads it itself.
fn send_stuck(wire: &mut Wire, proxy: &Proxy, partition: i32) {
    proxy.inject(Faults { refuse_puts: 1.0, ..Faults::default() });
    send(wire, partition, &"x".repeat(500_000));
    wait_until("the writer's upload has been refused", || proxy.fault_count(Fault::Refused) > 0);
}

/// Waits for two commits through `node`. By then any batch that it has been sent, and has not held back, is committed.
fn wait_for_two_commits(node: &Node) {
    let mut wire = Wire::connect(node.address());
    for _ in 0..2 {
        assert_eq!(wire.produce("other", wire::batch("other")).error_code, 0);
    }
}

/// Creates the topics, and starts the node that becomes the sequencer.
fn start_sequencer(siltlog: &Siltlog) -> Node {
    siltlog.create_topic(TOPIC, PARTITIONS);
    siltlog.create_topic("other", 1);
    siltlog.serve(&[])
}

#[test]
fn a_batch_waits_for_one_that_is_stuck_and_for_one_that_is_behind_a_waiting_request() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (siltlog, proxy) = (Siltlog::new(BINARY, &store), store.another_proxy());
    let (_sequencer, oldest) = (start_sequencer(&siltlog), siltlog.through_proxy(&proxy).serve(&[]));
    let middle = siltlog.serve(&[]);
    let moved_once = led_by(&middle);
    let newest = siltlog.serve(&[]);
    let moved_again = led_by(&newest).into_iter().find(|partition| moved_once[1..].contains(partition)).unwrap();
    let mut wires = [&oldest, &middle, &newest].map(|node| Wire::connect(node.address()));

    send_stuck(&mut wires[0], &proxy, moved_once[0]);
    send(&mut wires[1], moved_once[0], "waits for the stuck one");
    send(&mut wires[1], moved_again, "is behind that");
    wait_for_two_commits(&middle);
    send(&mut wires[2], moved_again, "is last");
    wait_for_two_commits(&newest);
    proxy.clear_faults();

    assert_eq!([0, 1, 1, 2].map(|at| wires[at].receive_produce().base_offset), [0, 1, 0, 1]);
}

#[test]
fn a_batch_is_refused_if_a_stopping_writer_drops_an_earlier_one() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (siltlog, proxy) = (Siltlog::new(BINARY, &store), store.another_proxy());
    let (_sequencer, mut leaving) = (start_sequencer(&siltlog), siltlog.through_proxy(&proxy).serve(&[]));
    let staying = siltlog.serve(&[]);
    let (moved, http) = (led_by(&staying), leaving.http_address().to_owned());
    let (mut old, mut new) = (Wire::connect(leaving.address()), Wire::connect(staying.address()));
    send_stuck(&mut old, &proxy, moved[0]);

    std::thread::scope(|scope| {
        scope.spawn(|| assert!(leaving.terminate().success()));
        wait_until("the writer is stopping", || std::net::TcpStream::connect(&http).is_err());
        // The connection has not carried this partition before.
        send(&mut old, moved[1], "dropped");
        wait_for_two_commits(&staying);
        send(&mut new, moved[1], "later");
        wait_for_two_commits(&staying);
        proxy.clear_faults();
    });

    assert_eq!((old.receive_produce().error_code, old.read_frame()), (0, None));
    assert_eq!(new.read_frame(), None);
    let mut again = Wire::connect(staying.address());
    send(&mut again, moved[1], "dropped");
    assert_eq!(again.receive_produce().base_offset, 0);
}

#[test]
fn a_stopping_writer_does_not_keep_open_a_connection_that_produces_with_acks_0() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (siltlog, proxy) = (Siltlog::new(BINARY, &store), store.another_proxy());
    let (_sequencer, mut leaving) = (start_sequencer(&siltlog), siltlog.through_proxy(&proxy).serve(&[]));
    let [mut without_acks, mut with_acks] = [(); 2].map(|()| Wire::connect(leaving.address()));
    without_acks.send(&wire::produce(TOPIC, &[(0, wire::batch("once"))]).with_acks(0), PRODUCE);
    without_acks.call(&wire::api_versions(), 3);
    send_stuck(&mut with_acks, &proxy, 1);

    std::thread::scope(|scope| {
        scope.spawn(|| assert!(leaving.terminate().success()));
        assert_eq!(without_acks.read_frame(), None);
        proxy.clear_faults();
    });

    assert_eq!(with_acks.receive_produce().error_code, 0);
}

#[test]
fn a_batch_with_acks_0_is_stored_though_another_writer_hangs() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let (node, mut other) = (start_sequencer(&siltlog), siltlog.serve(&[]));
    let (mut wire, partition) = (Wire::connect(node.address()), led_by(&node)[0]);

    other.pause_during(|| {
        let request = wire::produce(TOPIC, &[(partition, wire::batch("once"))]);
        wire.send(&request.with_acks(0).with_timeout_ms(200), PRODUCE);
        wait_until("the batch is stored", || siltlog.run(&["consume", TOPIC]).success() == "once\n");
    });
}
