//! Several nodes share one store. These tests check what their Metadata shows, what they send each other, and which
//! peers they refuse.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiVersionsRequest;
use siltlog_rig::{
    Client, Faults, Node, PeerLink, Process, Proxy, Record, RequestKind, Siltlog, Store, Tool, assert_each_stored_once,
    assert_keys_kept_order, heavy_test_lock, skipped_without, wait_for, wait_until,
};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{self, FETCH, LATEST, Wire, batch};

const TOPIC: &str = "orders";

/// Returns the broker addresses in a node's Metadata, and the address of each partition's leader.
pub fn metadata(node: &Node) -> (BTreeSet<String>, Vec<String>) {
    let response = Wire::connect(node.address()).call(&wire::metadata(TOPIC), 12);
    let brokers: BTreeMap<_, _> =
        response.brokers.iter().map(|broker| (broker.node_id, format!("{}:{}", broker.host, broker.port))).collect();
    let leaders = response.topics[0].partitions.iter().map(|partition| brokers[&partition.leader_id].clone()).collect();
    (brokers.into_values().collect(), leaders)
}

/// Waits until each of `nodes` lists exactly those nodes, and returns the partitions' leaders, on which they must
/// agree.
fn agreed_leaders(nodes: &[Node]) -> Vec<String> {
    let addresses: BTreeSet<_> = nodes.iter().map(|node| node.address().to_owned()).collect();
    let mut views: Vec<_> = wait_for("the nodes list each other", || {
        nodes.iter().map(|node| Some(metadata(node)).filter(|view| view.0 == addresses).map(|view| view.1)).collect()
    });
    views.dedup();
    assert_eq!(views.len(), 1, "{views:?}");
    views.remove(0)
}

fn partitions_per_leader(leaders: &[String]) -> Vec<usize> {
    BTreeSet::from_iter(leaders)
        .into_iter()
        .map(|address| leaders.iter().filter(|leader| *leader == address).count())
        .collect()
}

fn serve(siltlog: &Siltlog, role: &str, count: usize) -> Vec<Node> {
    (0..count).map(|_| siltlog.serve(&["--roles", role])).collect()
}

fn segment_bytes(proxy: &Proxy) -> u64 {
    proxy.requests().iter().filter(|request| request.key.starts_with("segments/")).map(|request| request.bytes).sum()
}

#[test]
fn metadata_lists_nodes_of_the_same_role_and_partitions_spread_evenly_over_readers_and_move_little() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 240);
    let (writers, mut readers) = (serve(&siltlog, "writer", 2), serve(&siltlog, "reader", 3));
    assert_eq!(partitions_per_leader(&agreed_leaders(&writers)).len(), 2);
    let before = agreed_leaders(&readers);
    assert_eq!(partitions_per_leader(&before), [80; 3]);

    readers.extend(serve(&siltlog, "reader", 1));
    let after = agreed_leaders(&readers);
    assert_eq!(partitions_per_leader(&after), [60; 4]);
    assert!(before.iter().zip(&after).filter(|(before, after)| before != after).count() <= 100);
    readers.pop().unwrap().kill();
    assert_eq!(agreed_leaders(&readers), before);

    let refusal = Wire::connect(readers[0].address()).produce(TOPIC, batch("no"));
    let message = refusal.error_message.unwrap().to_string();
    assert!(writers.iter().all(|writer| message.contains(writer.address())), "{message}");
}

#[test]
fn a_partition_moves_only_to_a_writer_that_joins_and_metadata_never_goes_back() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 240);
    let writers = serve(&siltlog, "writer", 2);
    let before = agreed_leaders(&writers);

    let mut new_writer = std::thread::scope(|scope| {
        let joining = scope.spawn(|| siltlog.serve(&["--roles", "writer"]));
        let mut in_rotation = writers.iter().cycle();
        wait_until("a writer lists the new one", || metadata(in_rotation.next().unwrap()).0.len() == 3);
        assert_eq!(metadata(in_rotation.next().unwrap()).0.len(), 3);
        joining.join().unwrap()
    });
    let after = metadata(&writers[0]).1;
    assert!(before.iter().zip(&after).all(|(before, after)| after == before || after == new_writer.address()));
    assert_eq!(partitions_per_leader(&after).len(), 3);

    // A client asks for Metadata as soon as its connection closes, here with a request that it will have to send again.
    let (mut wire, http) = (Wire::connect(new_writer.address()), new_writer.http_address().to_owned());
    assert_eq!(wire.produce(TOPIC, batch("first")).error_code, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(new_writer.terminate().success()));
        wait_until("the writer is stopping", || std::net::TcpStream::connect(&http).is_err());
        wire.send(&wire::produce(TOPIC, &[(0, batch("second"))]), wire::PRODUCE);
        assert_eq!(wire.read_frame(), None);
        assert_eq!(metadata(&writers[0]).1, before);
    });
}

#[test]
fn inspect_follows_the_writers_and_the_sequencer_as_they_come_and_go() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let mut writers = serve(&siltlog, "writer", 3);
    let _reader = serve(&siltlog, "reader", 1);
    let sorted =
        |nodes: &[Node]| Vec::from_iter(BTreeSet::from_iter(nodes.iter().map(|node| node.address().to_owned())));
    wait_until("all writers are listed", || siltlog.writers() == sorted(&writers));

    // Even with nobody producing, another writer becomes the sequencer and dead writers are dropped from the list.
    for kills_sequencer in [true, false] {
        let sequencer = siltlog.sequencer().unwrap();
        let victim = writers.iter().position(|writer| (writer.address() == sequencer) == kills_sequencer).unwrap();
        writers.remove(victim).kill();
        wait_until("the killed writer is dropped from the list", || {
            siltlog.writers() == sorted(&writers) && siltlog.sequencer().is_some()
        });
    }
    assert!(writers[0].terminate().success());
    assert_eq!((siltlog.writers(), siltlog.sequencer()), (Vec::new(), None));
}

#[test]
fn a_writer_that_is_stopped_does_not_wait_out_a_long_flush_interval() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 64);
    let serve = || siltlog.serve(&["--roles", "writer", "--flush-interval", "20s"]);
    let stop = |mut leaving: Node, staying: &Node| {
        // The stopping node has the lower score for this partition, so the batch is queued at once and waits for no
        // handover.
        let partition = metadata(&leaving).1.iter().position(|leader| leader == staying.address()).unwrap() as i32;
        let produce = wire::produce(TOPIC, &[(partition, batch("last"))]);
        let frames = [wire::frame(&wire::metadata(TOPIC), 12, 1), wire::frame(&produce, wire::PRODUCE, 2)];
        let mut wire = Wire::connect(leaving.address());
        // The requests arrive together, so the response to the first shows that the second has been read.
        wire.write(&frames.map(|frame| [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).concat());
        wire.receive::<kafka_protocol::messages::MetadataResponse>(12);
        assert!(leaving.terminate().success());
        assert_eq!(wire.receive_produce().error_code, 0);
        assert!(!leaving.log().contains("WARN"), "{}", leaving.log());
    };
    let sequencer = serve();
    stop(serve(), &sequencer);
    let successor = serve();
    stop(sequencer, &successor);
    assert_eq!(siltlog.sequencer().as_deref(), Some(successor.address()));
    assert_eq!(siltlog.run(&["consume", TOPIC]).success(), "last\nlast\n");
}

#[test]
fn the_java_producer_neither_reorders_nor_duplicates_batches_when_its_partition_moves() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let writers = serve(&siltlog, "writer", 2);
    let [mut old, mut new] = [0, 1].map(|at| {
        let (mut wire, java) = (Wire::connect(writers[at].address()), wire::text("apache-kafka-java"));
        let api_versions = ApiVersionsRequest::default().with_client_software_name(java);
        wire.call(&api_versions.with_client_software_version(wire::text("4.4.0")), 3);
        wire
    });
    let nth = |sequence| wire::batch_of(&[(0, b"v")], Codec::None, Some(sequence));

    // The producer's first batch is still on its way to the old node.
    assert_eq!(new.produce(TOPIC, nth(1)).error_code, Code::OutOfOrderSequenceNumber.code());
    assert_eq!(old.produce(TOPIC, nth(0)).base_offset, 0);
    // That response is lost, and more than five batches follow before the producer sends the batch again.
    (1..8).for_each(|sequence| assert_eq!(new.produce(TOPIC, nth(sequence)).base_offset, i64::from(sequence)));
    assert_eq!(new.produce(TOPIC, nth(0)).error_code, Code::DuplicateSequenceNumber.code());
    let other_client = Wire::connect(writers[1].address()).produce(TOPIC, nth(0));
    assert_eq!(other_client.error_code, Code::OutOfOrderSequenceNumber.code());
    assert_eq!(new.list_offset(TOPIC, LATEST).offset, 8);
}

#[test]
fn the_java_producer_carries_on_after_its_topic_is_recreated() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    let node = siltlog.serve(&["--no-auto-create"]);
    let mut producer = Client::Java.producer(node.address(), TOPIC, &["batch.size=1000"]);
    producer.send(&Record::series("before", 100));
    producer.flush();
    siltlog.run(&["topic", "delete", TOPIC, "--yes"]).success();
    siltlog.create_topic(TOPIC, 1);

    producer.send(&Record::series("after", 100));

    let acknowledged = &producer.finish()[100..];
    assert_keys_kept_order(acknowledged);
    assert_each_stored_once(acknowledged, &Client::Java.consume(node.address(), TOPIC));
}

#[test]
fn a_record_is_within_every_nodes_latest_offset_once_it_is_acknowledged() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 1);
    store.proxy().model_s3(1);
    let links = [(); 5].map(|()| PeerLink::start());
    let roles = ["writer", "writer", "writer", "reader", "reader"].into_iter().zip(&links);
    let nodes: Vec<Node> =
        roles.map(|(role, link)| siltlog.serve(&[&["--roles", role][..], &link.peer_flags()].concat())).collect();
    let mut wires: Vec<Wire> = nodes.iter().map(|node| Wire::connect(node.address())).collect();

    for offset in 0..24 {
        if offset == 18 {
            links.iter().for_each(PeerLink::cut);
        }
        assert_eq!(wires[offset as usize % 3].produce(TOPIC, batch("one")).base_offset, offset);
        wires.iter_mut().for_each(|wire| wire.send(&wire::list_offsets(TOPIC, LATEST), 9));
        for wire in &mut wires {
            let response: kafka_protocol::messages::ListOffsetsResponse = wire.receive(9);
            assert_eq!(response.topics[0].partitions[0].offset, offset + 1);
        }
    }
}

#[test]
fn a_writer_relays_fetches_to_each_partitions_reader_and_reads_for_itself_when_there_is_none() {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic(TOPIC, 4);
    let writer = siltlog.serve(&["--roles", "writer"]);
    let mut producer = Client::Confluent.producer(writer.address(), TOPIC, &[]);
    producer.send(&Record::series("order", 100_000));
    let acknowledged = producer.finish();
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    let proxies = [(); 2].map(|()| store.another_proxy());
    let mut readers = proxies.each_ref().map(|proxy| siltlog.through_proxy(proxy).serve(&["--roles", "reader"]));
    agreed_leaders(&readers);

    store.proxy().clear();
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(writer.address(), TOPIC));
    let read = proxies.each_ref().map(segment_bytes);
    assert_eq!(segment_bytes(store.proxy()), 0);
    assert!(read.iter().all(|bytes| (1..store.size_bytes("segments")).contains(bytes)), "{read:?}");
    // The readers' own Metadata sends each partition to the reader that has already cached it.
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(readers[0].address(), TOPIC));
    assert_eq!(proxies.each_ref().map(segment_bytes), read);

    let mut wire = Wire::connect(writer.address());
    let offsets = [(0, 0), (1, 0), (2, 0), (3, 0), (0, 1 << 40), (9, 0)];
    let partitions = wire.call(&wire::fetch(TOPIC, &offsets).with_max_bytes(1), FETCH).responses.remove(0).partitions;
    let has_records =
        Vec::from_iter(partitions.iter().map(|partition| !partition.records.as_ref().unwrap().is_empty()));
    assert_eq!(has_records, [true, false, false, false, false, false]);
    assert_eq!(
        [partitions[4].error_code, partitions[5].error_code],
        [Code::OffsetOutOfRange, Code::UnknownTopicOrPartition].map(|c| c.code())
    );

    for reader in &mut readers {
        reader.kill();
        assert_each_stored_once(&acknowledged, &Client::Confluent.consume(writer.address(), TOPIC));
    }
    assert!(segment_bytes(store.proxy()) > 0);
}

#[test]
fn a_reader_without_write_access_serves_records_before_during_and_after_a_writers_life() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (siltlog, read_only) = (Siltlog::new(BINARY, &store), store.another_proxy());
    read_only.inject(Faults { deny_writes: true, ..Faults::default() });
    siltlog.run_with_input(&["produce", TOPIC], "before\n").success();
    let mut reader = siltlog.through_proxy(&read_only).serve(&["--roles", "reader"]);
    let mut wire = Wire::connect(reader.address());
    let mut await_record = |offset, value: &str| {
        wait_until("the reader has the record", || {
            let response = wire.call(&wire::fetch(TOPIC, &[(0, offset)]).with_max_wait_ms(5000), FETCH);
            String::from_utf8_lossy(response.responses[0].partitions[0].records.as_ref().unwrap()).contains(value)
        })
    };
    await_record(0, "before");

    let mut writer = siltlog.serve(&["--roles", "writer"]);
    Wire::connect(writer.address()).produce(TOPIC, batch("during"));
    await_record(1, "during");
    writer.kill();
    siltlog.run_with_input(&["produce", TOPIC], "after\n").success();
    await_record(2, "after");

    assert!(reader.terminate().success());
    assert_eq!([RequestKind::Put, RequestKind::Delete].map(|kind| read_only.totals(kind).requests), [0, 0]);
}

#[test]
fn writers_that_share_a_sequencer_do_not_race_and_an_idle_cluster_writes_nothing() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let (siltlog, forwarders) = (Siltlog::new(BINARY, &store), store.another_proxy());
    siltlog.create_topic(TOPIC, 1);
    let mut writers = serve(&siltlog, "writer", 1);
    writers.extend(serve(&siltlog.through_proxy(&forwarders), "writer", 2));
    let _others = (serve(&siltlog, "reader", 2), siltlog.serve_compactor(&[]));
    agreed_leaders(&writers);

    forwarders.clear();
    let mut wires: Vec<Wire> = writers.iter().map(|writer| Wire::connect(writer.address())).collect();
    for _ in 0..10 {
        wires.iter_mut().for_each(|wire| wire.send(&wire::produce(TOPIC, &[(0, batch("small"))]), wire::PRODUCE));
        wires.iter_mut().for_each(|wire| assert_eq!(wire.receive_produce().error_code, 0));
    }
    assert_eq!(forwarders.totals(RequestKind::Put).requests, 0);
    assert_eq!(wires[1].produce(TOPIC, batch(&"large".repeat(60_000))).base_offset, 30);
    let puts: BTreeSet<_> = forwarders
        .requests()
        .into_iter()
        .filter(|request| request.kind == RequestKind::Put)
        .map(|request| request.key)
        .collect();
    assert!(puts.len() == 1 && puts.iter().all(|key| key.starts_with("segments/")), "{puts:?}");

    [store.proxy(), &forwarders].into_iter().for_each(Proxy::clear);
    wait_until("each forwarding writer has polled ten times", || forwarders.totals(RequestKind::Get).requests >= 20);
    assert_eq!([store.proxy(), &forwarders].map(|proxy| proxy.totals(RequestKind::Put).requests), [0, 0]);
}

#[test]
fn the_peer_channel_needs_its_secret_and_nodes_without_it_still_commit_through_the_bucket() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let [ours, other, short] =
        [("ours", "a secret of some length\n"), ("other", "another secret altogether"), ("short", "abc")]
            .map(|(name, secret)| store.scratch_file(name, secret));
    let refusal = |flags: &[&str], text| siltlog.serve_until_refused(flags).assert_fails(1, text);
    refusal(&["--peer-listen", "0.0.0.0:0"], "needs --peer-secret-file");
    refusal(&["--peer-secret-file", &short], "must hold 16 to 4096 bytes");
    refusal(&["--peer-secret-file", "no-such-file"], "cannot read the --peer-secret-file");

    siltlog.create_topic(TOPIC, 1);
    let link = PeerLink::start();
    let peers = [
        siltlog.serve(&[&["--peer-secret-file", &ours][..], &link.peer_flags()].concat()),
        siltlog.serve(&["--peer-secret-file", &ours]),
    ];
    let outsiders = [siltlog.serve(&["--peer-secret-file", &other]), siltlog.serve(&[])];
    for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[&b"SLPEER01"[..], &[0xff; 200]].concat()] {
        let mut wire = Wire::connect(link.peer_flags()[1]);
        wire.write(junk);
        wire.stop_writing();
    }

    for (node, offset) in peers.iter().chain(&outsiders).zip(0..) {
        assert_eq!(Wire::connect(node.address()).produce(TOPIC, batch("one")).base_offset, offset);
    }
    // The nodes without the secret have neither become the sequencer nor had any writer dropped from the list.
    assert_eq!((siltlog.sequencer().as_deref(), siltlog.writers().len()), (Some(peers[0].address()), 4));
    agreed_leaders(&peers);
    let compactor = siltlog.serve_compactor(&[]);
    wait_until("the compactor warns", || compactor.stderr().contains("--peer-secret-file differs"));
    for outsider in &outsiders {
        assert!(outsider.log().contains("--peer-secret-file differs"));
        agreed_leaders(std::slice::from_ref(outsider));
    }
    assert!(store.list("").iter().all(|key| !String::from_utf8_lossy(&store.read(key)).contains("secret")));
}

#[test]
fn nodes_on_a_copy_of_a_live_store_keep_apart_from_those_on_the_original() {
    let (store, copy) = (Store::directory(), Store::directory());
    let (siltlog, on_copy) = (Siltlog::new(BINARY, &store), Siltlog::new(BINARY, &copy));
    siltlog.create_topic(TOPIC, 1);
    let (writer, reader) = (serve(&siltlog, "writer", 1), serve(&siltlog, "reader", 1));
    Process::run(Command::new("cp").args(["-rT", store.url(), copy.url()]), []).success();

    let copy_reader = serve(&on_copy, "reader", 1);
    assert_eq!(Wire::connect(writer[0].address()).produce(TOPIC, batch("original")).base_offset, 0);
    assert_eq!(Wire::connect(copy_reader[0].address()).list_offset(TOPIC, LATEST).offset, 0);
    let copy_writer = serve(&on_copy, "writer", 1);
    assert_eq!(metadata(&copy_writer[0]).0.len(), 1);
    assert_eq!(Wire::connect(copy_writer[0].address()).produce(TOPIC, batch("copy")).base_offset, 0);

    assert_eq!(siltlog.run(&["consume", TOPIC]).success(), "original\n");
    assert_eq!(on_copy.run(&["consume", TOPIC]).success(), "copy\n");
    [writer, reader, copy_writer, copy_reader].iter().for_each(|nodes| drop(agreed_leaders(nodes)));
}
