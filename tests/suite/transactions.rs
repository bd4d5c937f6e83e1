//! Tests of transactions with raw requests. They cover the ways in which transactions have failed in other logs, and
//! how the commands treat transactional records.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::*;
use serde_json::{Value, json};
use siltlog_rig::{Node, Process, Siltlog, Store, Tool, kafka_tool, skipped_without, wait_for, wait_until};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::export::assert_export_matches_topic;
use crate::txn_producer::{PROTOCOLS, Protocol, TxnProducer, init_producer_id_request};
use crate::wire::{self, LATEST, Wire, text};

const WRITER: [&str; 4] = ["--roles", "writer", "--group-initial-delay", "0s"];

fn with_topics(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    ["t", "u"].iter().for_each(|topic| siltlog.create_topic(topic, 1));
    siltlog
}

fn connect(node: &Node) -> Wire {
    Wire::connect(node.address())
}

fn report(siltlog: &Siltlog, args: &[&str]) -> Value {
    serde_json::from_str(&siltlog.run(&[args, &["--json"]].concat()).success()).unwrap()
}

#[test]
fn a_late_end_txn_does_not_end_the_next_transaction() {
    for protocol in PROTOCOLS {
        let store = Store::directory();
        let siltlog = with_topics(&store);
        let (slow, other) = (siltlog.serve(&WRITER), siltlog.serve(&WRITER));
        let (mut delayed, mut wire) = (connect(&slow), connect(&other));
        let mut producer = TxnProducer::start(&mut delayed, "p", protocol);
        producer.send(&mut delayed, "t", "a=1");
        producer.send_offset(&mut delayed, "g", "u", 1);
        let mut late = producer.clone();
        assert_eq!(producer.end(&mut wire, true), 0);
        producer.send(&mut wire, "t", "b=2");

        assert_ne!(late.end(&mut delayed, true), 0);
        assert_eq!(wire.transaction_state("p"), "Ongoing");
        producer.transact(&mut wire, "t", &["c=3"], false);
        assert_eq!(wire.all_committed("t"), ["a=1"]);
    }
}

#[test]
fn an_end_txn_delayed_in_a_paused_node_is_dropped_with_its_connection() {
    assert_abandoned_end_txn_is_dropped(|_| {});
}

#[test]
fn an_end_txn_delayed_in_a_paused_node_is_dropped_though_more_requests_lie_before_the_end_of_its_connection() {
    // The node reads only so far ahead, so it has not reached the end of the connection when it runs the EndTxn.
    assert_abandoned_end_txn_is_dropped(|abandoned| {
        let request = wire::frame(&wire::api_versions(), 0, i32::MAX);
        abandoned.write(&[&(request.len() as u32).to_be_bytes()[..], &request].concat().repeat(1500));
    });
}

fn assert_abandoned_end_txn_is_dropped(send_more: impl FnOnce(&mut Wire)) {
    let store = Store::directory();
    let siltlog = with_topics(&store);
    let (other, mut paused) = (siltlog.serve(&WRITER), siltlog.serve(&WRITER));
    let (mut abandoned, mut wire) = (connect(&paused), connect(&other));
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Old);
    producer.send(&mut wire, "t", "a=1");
    assert_eq!(abandoned.transaction_state("p"), "Ongoing");
    paused.pause_during(|| {
        abandoned.send(&producer.end_txn_request(true), 3);
        send_more(&mut abandoned);
        abandoned.stop_writing();
        assert_eq!(producer.end(&mut wire, true), 0);
        producer.send(&mut wire, "t", "b=2");
    });
    assert_ne!(abandoned.receive::<EndTxnResponse>(3).error_code, 0);
    assert_eq!(producer.end(&mut wire, false), 0);
    assert_eq!(wire.all_committed("t"), ["a=1"]);
}

#[test]
fn records_delayed_in_a_paused_node_do_not_join_the_next_transaction() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let (other, mut paused) = (siltlog.serve(&WRITER), siltlog.serve(&WRITER));
    // With the partition at the paused node, the other node asks for no handover. The next test covers the opposite
    // case.
    let topic = &create_topic_led_by(&siltlog, &paused);
    let (mut abandoned, mut wire) = (connect(&paused), connect(&other));
    let mut producer = TxnProducer::start(&mut abandoned, "p", Protocol::Old);
    producer.send(&mut abandoned, topic, "a=aborted");
    paused.pause_during(|| abort_behind_a_late_batch(&mut producer, topic, &mut abandoned, &mut wire));
    assert_late_batch_is_refused(abandoned);
    // This batch has the same sequence number as the late one.
    producer.transact(&mut wire, topic, &["c=kept"], true);
    assert_eq!(wire.all_committed(topic), ["c=kept"]);
}

#[test]
fn a_partitions_new_leader_has_a_batch_sent_again_if_the_old_one_refuses_an_earlier_batch_as_late() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let (leader, mut paused) = (siltlog.serve(&WRITER), siltlog.serve(&WRITER));
    let topic = &create_topic_led_by(&siltlog, &leader);
    let (mut abandoned, mut wire) = (connect(&paused), connect(&leader));
    let mut producer = TxnProducer::start(&mut abandoned, "p", Protocol::Old);
    producer.send(&mut abandoned, topic, "a=aborted");
    let next = producer.produce_request(topic, "c=kept");
    paused.pause_during(|| {
        abort_behind_a_late_batch(&mut producer, topic, &mut abandoned, &mut wire);
        wire.send(&next, 9);
    });
    assert_late_batch_is_refused(abandoned);
    // The leader cannot tell that the producer has given up on the refused batch, so it closes the connection.
    assert_eq!(wire.read_frame(), None);

    // A node knows only roughly when a request arrived, so one that comes just after the close may be turned away too.
    let response = wait_for("the batch is answered", || {
        wire = connect(&leader);
        wire.send(&next, 9);
        wire.try_receive::<ProduceResponse>(9)
    });
    assert_eq!((response.responses[0].partition_responses[0].error_code, producer.end(&mut wire, true)), (0, 0));
    assert_eq!(wire.all_committed(topic), ["c=kept"]);
}

/// A topic's id is random and decides which of two writers leads it, so this creates topics until one is led by `node`.
fn create_topic_led_by(siltlog: &Siltlog, node: &Node) -> String {
    let mut wire = connect(node);
    wait_until("both writers are listed", || wire.call(&MetadataRequest::default(), 12).brokers.len() == 2);
    let is_led = |topic: &String| {
        siltlog.create_topic(topic, 1);
        let response = wire.call(&wire::metadata(topic), 12);
        let leader =
            response.brokers.iter().find(|broker| broker.node_id == response.topics[0].partitions[0].leader_id);
        leader.is_some_and(|leader| format!("{}:{}", leader.host, leader.port) == node.address())
    };
    (0..).map(|number| format!("t{number}")).find(is_led).unwrap()
}

/// Leaves a batch in the socket of a paused node, aborts its transaction at another node, and begins the next there.
fn abort_behind_a_late_batch(producer: &mut TxnProducer, topic: &str, paused: &mut Wire, other: &mut Wire) {
    let began = Instant::now();
    paused.send(&producer.produce_request(topic, "b=aborted"), 9);
    assert_eq!(producer.end(other, false), 0);
    other.call(&producer.add_partition_request(topic), 3);
    wait_until("a client might have given up", || began.elapsed() > Duration::from_secs(1));
}

fn assert_late_batch_is_refused(mut wire: Wire) {
    let response = wire.receive::<ProduceResponse>(9);
    assert_eq!(response.responses[0].partition_responses[0].error_code, Code::NotLeaderOrFollower.code());
    assert_eq!(wire.read_frame(), None);
}

#[test]
fn an_open_transaction_outlives_every_node_and_commits_atomically() {
    for protocol in PROTOCOLS {
        let store = Store::directory();
        let mut node = with_topics(&store).serve(&["--volume-commits", "2"]);
        let mut producer = TxnProducer::start(&mut connect(&node), "p", protocol);
        let mut restart = || {
            node.kill();
            node.restart();
            connect(&node)
        };
        producer.send(&mut restart(), "t", "a=1");
        producer.send_offset(&mut restart(), "g", "u", 7);
        producer.send(&mut restart(), "u", "b=2");
        let (mut wire, mut retry) = (restart(), producer.clone());
        assert_eq!((wire.all_committed("t").len(), wire.all_committed("u").len()), (0, 0));
        assert_eq!(producer.end(&mut wire, true), 0);

        let mut wire = restart();
        assert_eq!(retry.clone().end(&mut wire, false), Code::InvalidTxnState.code());
        assert_eq!((retry.end(&mut wire, true), retry.epoch), (0, producer.epoch));
        assert_eq!([wire.all_committed("t"), wire.all_committed("u")], [["a=1"], ["b=2"]]);
        assert_eq!((wire.stable_group_offset("g", "u"), wire.list_offset("t", LATEST).offset), ((0, 7), 2));
    }
}

#[test]
fn a_timeout_aborts_all_of_a_transaction_and_fences_the_rest_of_it() {
    for protocol in PROTOCOLS {
        let store = Store::directory();
        let node = with_topics(&store).serve(&WRITER);
        let mut wire = connect(&node);
        let mut producer = TxnProducer::start_with_timeout(&mut wire, "p", protocol, 1000);
        producer.send(&mut wire, "t", "a=1");
        wait_until("the transaction is aborted", || wire.transaction_state("p") == "CompleteAbort");

        assert_eq!(producer.produce(&mut wire, "t", "b=2"), Code::InvalidProducerEpoch.code());
        assert_eq!(wire.call(&producer.add_offsets_request("g"), 3).error_code, Code::ProducerFenced.code());
        let offset_response = wire.call(&producer.offset_commit_request("g", "u", 7), producer.version());
        assert_eq!(offset_response.topics[0].partitions[0].error_code, Code::InvalidProducerEpoch.code());
        assert_ne!(producer.end(&mut wire, true), 0);
        assert_eq!(producer.restart(&mut wire), 0, "no newer instance has fenced the producer");
        producer.transact(&mut wire, "t", &["c=3"], true);
        assert_eq!((wire.all_committed("t"), wire.stable_group_offset("g", "u")), (vec!["c=3".into()], (0, -1)));
    }
}

#[test]
fn a_timeout_aborts_whichever_nodes_are_alive() {
    let store = Store::directory();
    let siltlog = with_topics(&store);
    let reader = siltlog.serve(&["--roles", "reader"]);
    let mut wire = connect(&reader);
    let abandon = |id| {
        let mut victim = siltlog.serve(&WRITER);
        TxnProducer::start_with_timeout(&mut connect(&victim), id, Protocol::Kip890, 2000).send(
            &mut connect(&victim),
            "t",
            "a=1",
        );
        victim.kill();
    };
    abandon("first");
    wait_until("a command aborts the transaction", || {
        siltlog.run(&["compact"]).success();
        wire.transaction_state("first") == "CompleteAbort"
    });
    let compactor = siltlog.serve_compactor(&["--compact-interval", "1d"]);
    abandon("second");
    wait_until("the compactor aborts the transaction", || wire.transaction_state("second") == "CompleteAbort");
    drop(compactor);
    let _writer = siltlog.serve(&WRITER);
    abandon("third");
    wait_until("the other writer aborts the transaction", || wire.transaction_state("third") == "CompleteAbort");
    assert_eq!((wire.all_committed("t").len(), wire.fetch_committed("t", 0, 1).last_stable_offset), (0, 6));
}

#[test]
fn a_new_producer_instance_fences_the_old_one_and_loses_no_record_to_its_abort() {
    for protocol in PROTOCOLS {
        let store = Store::directory();
        let siltlog = with_topics(&store);
        let (writer, reader) = (siltlog.serve(&WRITER), siltlog.serve(&["--roles", "reader"]));
        let mut wire = connect(&writer);
        let mut old = TxnProducer::start(&mut wire, "p", protocol);
        old.send(&mut wire, "t", "old=1");
        let mut new = TxnProducer::start(&mut connect(&reader), "p", protocol);
        new.send(&mut wire, "t", "new=1");

        assert_eq!(old.produce(&mut wire, "t", "old=2"), Code::InvalidProducerEpoch.code());
        assert_eq!(
            [old.end(&mut wire, true), old.end(&mut wire, false), old.restart(&mut wire)],
            [Code::ProducerFenced.code(); 3]
        );
        assert_eq!(new.end(&mut wire, true), 0);
        assert_eq!(wire.all_committed("t"), ["new=1"]);
    }
}

#[test]
fn a_groups_offsets_are_unstable_until_their_transaction_ends() {
    for protocol in PROTOCOLS {
        let store = Store::directory();
        let siltlog = with_topics(&store);
        let (writer, reader) = (siltlog.serve(&WRITER), siltlog.serve(&["--roles", "reader"]));
        let (mut wire, mut elsewhere) = (connect(&writer), connect(&reader));
        let mut producer = TxnProducer::start(&mut wire, "p", protocol);
        for (offset, commits, after) in [(3, true, 3), (5, false, 3), (4, true, 4)] {
            producer.send(&mut wire, "t", "a=1");
            producer.send_offset(&mut wire, "g", "u", offset);
            assert_eq!(elsewhere.stable_group_offset("g", "u"), (Code::UnstableOffsetCommit.code(), -1));
            assert_ne!(elsewhere.committed("g", "u"), offset);
            assert_eq!(producer.end(&mut wire, commits), 0);
            assert_eq!(elsewhere.stable_group_offset("g", "u"), (0, after));
        }

        let member = wire.create_group("g");
        wire.call(&producer.add_offsets_request("g"), 3);
        let mut commit_offset = |generation| {
            let request = producer
                .offset_commit_request("g", "u", 9)
                .with_member_id(member.0.clone())
                .with_generation_id_or_member_epoch(generation);
            wire.call(&request, producer.version()).topics[0].partitions[0].error_code
        };
        assert_eq!([commit_offset(member.1 - 1), commit_offset(member.1)], [Code::IllegalGeneration.code(), 0]);
    }
}

#[test]
fn a_plain_commit_of_an_unchanged_offset_still_supersedes_a_transactional_one() {
    let store = Store::directory();
    let node = with_topics(&store).serve(&WRITER);
    let mut wire = connect(&node);
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Kip890);
    assert_eq!(wire.commit("g", None, "u", 3), 0);
    producer.send_offset(&mut wire, "g", "u", 9);
    assert_eq!((wire.commit("g", None, "u", 3), producer.end(&mut wire, true)), (0, 0));
    assert_eq!(wire.stable_group_offset("g", "u"), (0, 3));
}

#[test]
fn the_aborted_list_is_sorted_and_right_from_any_offset_of_fresh_and_sealed_data() {
    let store = Store::directory();
    let siltlog = with_topics(&store);
    let (writer, reader) = (siltlog.serve(&WRITER), siltlog.serve(&["--roles", "reader"]));
    let mut wire = connect(&writer);
    let [mut long, mut short] =
        PROTOCOLS.map(|protocol| TxnProducer::start(&mut wire, &format!("{protocol:?}"), protocol));
    long.transact(&mut wire, "t", &["a=0"], true);
    long.send(&mut wire, "t", "x=2");
    short.transact(&mut wire, "t", &["x=3"], false);
    short.transact(&mut wire, "t", &["b=5"], true);
    // The long transaction's records are sealed while it is still open.
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    let partition = wire.fetch_committed("t", 0, 1 << 20);
    assert_eq!(
        (partition.last_stable_offset, partition.high_watermark, partition.aborted_transactions),
        (2, 7, Some(Vec::new()))
    );
    let mut search = |level, time| {
        wire.call(&wire::list_offsets("t", time).with_isolation_level(level), 9).topics[0].partitions[0].offset
    };
    assert_eq!([search(1, LATEST), search(0, LATEST)], [2, 7]);
    long.transact(&mut wire, "t", &["x=7"], false);
    long.transact(&mut wire, "t", &["c=9"], true);

    for _ in ["fresh", "sealed"] {
        for mut wire in [&writer, &reader].map(connect) {
            assert_eq!(wire.list_offset("t", LATEST).offset, 11);
            for (offset, max_bytes) in (0..=11).flat_map(|offset| [(offset, 1), (offset, 200), (offset, 1 << 20)]) {
                let later =
                    ["a=0", "b=5", "c=9"].into_iter().filter(|record| record[2..].parse::<i64>().unwrap() >= offset);
                assert_eq!(wire.read_committed("t", offset, max_bytes), Vec::from_iter(later));
            }
            let listed = wire.fetch_committed("t", 3, 1 << 20).aborted_transactions.unwrap();
            let listed = Vec::from_iter(listed.iter().map(|aborted| (aborted.producer_id.0, aborted.first_offset)));
            assert_eq!(listed, [(long.producer_id, 2), (short.producer_id, 3)]);
            assert_eq!(wire.fetch("t", 0).aborted_transactions, None);
        }
        siltlog.run(COMPACT_WITHOUT_GRACE).success();
    }
}

#[test]
fn compaction_neither_commits_aborted_records_nor_lets_them_displace_committed_ones() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "cleanup.policy=compact"]).success();
    let node = siltlog.serve(&WRITER);
    let mut wire = connect(&node);
    let [mut first, mut second] =
        PROTOCOLS.map(|protocol| TxnProducer::start(&mut wire, &format!("{protocol:?}"), protocol));
    first.transact(&mut wire, "t", &["a=old", "b=kept", "c=kept"], true);
    second.transact(&mut wire, "t", &["a=kept"], true);
    first.transact(&mut wire, "t", &["a=aborted", "b"], false);
    second.send(&mut wire, "t", "c=open");
    first.transact(&mut wire, "t", &["d=kept"], true);
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    // Asking for the latest offset also brings the node to the head of the chain.
    assert_eq!(wire.list_offset("t", LATEST).offset, 12);
    assert_eq!(wire.all_committed("t"), ["b=kept", "c=kept", "a=kept"]);

    assert_eq!(second.end(&mut wire, false), 0);
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_eq!(wire.list_offset("t", LATEST).offset, 13);
    assert_eq!(wire.read_committed("t", 0, 1), ["b=kept", "c=kept", "a=kept", "d=kept"]);
    let left = siltlog_segment::Batches(wire.fetch("t", 0).records.unwrap()).map(Result::unwrap);
    let left = left.filter(|batch| batch.transactional_producer_id().is_some());
    let left = Vec::from_iter(left.map(|batch| (batch.base_offset().0, batch.is_marker())));
    assert_eq!(left, [(1, false), (2, false), (3, true), (4, false), (5, true), (10, false), (11, true)]);
    assert_eq!(wire.commit("g", None, "t", 0), 0);
    assert_eq!(report(&siltlog, &["group", "describe", "g"])["lag"], 4);
}

#[test]
fn commands_and_reports_see_only_committed_records() {
    let store = Store::directory();
    let siltlog = with_topics(&store);
    let node = siltlog.serve(&WRITER);
    let mut wire = connect(&node);
    let [mut first, mut second] =
        PROTOCOLS.map(|protocol| TxnProducer::start(&mut wire, &format!("{protocol:?}"), protocol));
    first.transact(&mut wire, "t", &["k=a", "k=b"], true);
    first.transact(&mut wire, "t", &["k=x", "k=y"], false);
    first.transact(&mut wire, "t", &["k=c"], true);
    first.transact(&mut wire, "t", &["k=z"], false);
    second.send(&mut wire, "t", "k=d");
    first.transact(&mut wire, "t", &["k=e"], true);
    let mut lag_at = |offset| {
        assert_eq!(wire.commit("g", None, "t", offset), 0);
        report(&siltlog, &["group", "describe", "g"])["lag"].as_i64().unwrap()
    };
    assert_eq!([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10].map(&mut lag_at), [3, 2, 1, 1, 1, 1, 1, 0, 0, 0, 0]);

    siltlog.run(&["group", "reset", "g", "--topic", "t", "--to", "end", "--yes"]).success();
    assert_eq!(wire.stable_group_offset("g", "t"), (0, 10), "the open transaction's records are still to come");

    let lake = store.scratch().join("lake");
    let export =
        |flags: &[&str]| siltlog.run(&[&["export", "t", "--to", lake.to_str().unwrap()], flags].concat()).success();
    let consumed = siltlog.run(&["consume", "t"]);
    assert!(consumed.stderr.contains("stopping at offset 10 of partition 0, where the transaction of \"Kip890\""));
    assert_eq!(consumed.success(), "a\nb\nc\n");
    assert_eq!(siltlog.run(&["consume", "t", "--last", "2"]).success(), "b\nc\n");
    export(&["--values", "raw"]);
    let mut follower = Process::spawn(&mut siltlog.command(&["consume", "t", "--follow"]));
    assert_eq!(follower.wait_for_line(2), "c");

    assert_eq!(second.end(&mut wire, true), 0);
    assert_eq!([3, 4].map(|line| follower.wait_for_line(line)), ["d", "e"]);
    assert_eq!(report(&siltlog, &["topic", "describe", "t"])["partitions"][0]["records"], 5);
    export(&["--values", "raw"]);
    if !skipped_without(&[Tool::Python]) {
        assert_eq!(assert_export_matches_topic(&store, "t", &lake, &[])[0], 5);
    }
}

#[test]
fn retention_stops_at_an_open_transaction_and_a_marker_is_no_loss() {
    let store = Store::directory();
    let siltlog = with_topics(&store);
    let node = siltlog.serve(&WRITER);
    let mut wire = connect(&node);
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Kip890);
    producer.transact(&mut wire, "t", &["k=a", "k=b"], true);
    producer.transact(&mut wire, "t", &["k=x"], false);
    producer.send(&mut wire, "t", "k=c");
    assert_eq!([wire.commit("done", None, "t", 2), wire.commit("behind", None, "t", 1)], [0, 0]);
    siltlog.run(&["topic", "alter", "t", "-c", "retention.bytes=0", "--yes"]).success();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();

    let lost = |group| report(&siltlog, &["group", "describe", group])["lost"].as_i64().unwrap();
    assert_eq!([lost("done"), lost("behind")], [0, 1]);
    assert_eq!(["done", "behind"].map(|group| report(&siltlog, &["group", "describe", group])["lag"].clone()), [0, 1]);
    assert_eq!(producer.end(&mut wire, true), 0);
    assert_eq!(wire.read_committed("t", 5, 1), ["k=c"]);
}

#[test]
fn an_operator_finds_an_open_transaction_and_aborts_it() {
    let store = Store::directory();
    let siltlog = with_topics(&store);
    let node = siltlog.serve(&WRITER);
    let mut wire = connect(&node);
    let mut producer = TxnProducer::start(&mut wire, "stuck", Protocol::Old);
    producer.send(&mut wire, "t", "k=x");
    let listed = report(&siltlog, &["transaction", "list"]);
    assert_eq!(listed[0]["partitions"], json!([{"topic": "t", "partition": 0, "first_offset": 0, "records": 1}]));
    siltlog.run(&["transaction", "abort", "stuck"]).assert_fails(2, "--yes");
    siltlog.run(&["transaction", "abort", "stuck", "--yes"]).success();
    siltlog.run(&["transaction", "abort", "stuck", "--yes"]).assert_fails(1, "is not open");
    assert_eq!(producer.end(&mut wire, true), Code::ProducerFenced.code());
    if skipped_without(&[Tool::Java]) {
        return;
    }

    TxnProducer::start(&mut wire, "stuck", Protocol::Kip890).send(&mut wire, "t", "k=y");
    let tool = |args: &[&str]| {
        Process::run(kafka_tool("transactions").args(["--bootstrap-server", node.address()]).args(args), []).success()
    };
    assert!(tool(&["list"]).contains("Ongoing"));
    assert!(tool(&["describe", "--transactional-id", "stuck"]).contains("t-0"));
    tool(&["abort", "--topic", "t", "--partition", "0", "--start-offset", "2"]);
    assert_eq!((wire.all_committed("t").len(), wire.fetch_committed("t", 0, 1).last_stable_offset), (0, 4));
}

#[test]
fn invalid_transactional_requests_are_refused_and_store_nothing() {
    let store = Store::directory();
    let node = with_topics(&store).serve(&WRITER);
    let mut wire = connect(&node);
    let refusals = [
        init_producer_id_request("", 1000),
        init_producer_id_request("p", 0),
        init_producer_id_request("p", 900_001),
        init_producer_id_request("p", 1000).with_producer_id(3.into()),
    ];
    let codes =
        [Code::InvalidRequest, Code::InvalidTransactionTimeout, Code::InvalidTransactionTimeout, Code::InvalidRequest];
    assert_eq!(refusals.map(|request| wire.call(&request, 5).error_code), codes.map(|code| code.code()));

    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Old);
    assert_eq!(
        [producer.end(&mut wire, true), producer.produce(&mut wire, "t", "k=v")],
        [Code::InvalidTxnState.code(); 2]
    );
    producer.send(&mut wire, "u", "k=v");
    assert_eq!(producer.produce(&mut wire, "t", "k=v"), Code::InvalidTxnState.code());
    let offset_response = wire.call(&producer.offset_commit_request("g", "t", 1), 3);
    assert_eq!(offset_response.topics[0].partitions[0].error_code, Code::InvalidTxnState.code());
    assert_eq!(
        wire.produce("u", producer.batch("u", "k=v")).error_code,
        Code::TransactionalIdAuthorizationFailed.code()
    );
    let borrowed = wire::produce("u", &[(0, producer.batch("u", "k=v"))]).with_transactional_id(Some(text("q").into()));
    assert_eq!(
        wire.call(&borrowed, 12).responses[0].partition_responses[0].error_code,
        Code::InvalidProducerIdMapping.code()
    );
    assert_eq!(["t", "u"].map(|topic| wire.list_offset(topic, LATEST).offset), [0, 1]);
}
