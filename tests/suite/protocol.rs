//! Tests of what clients rely on in Produce, Fetch and Metadata, beyond the format of each message.

use std::io::{Read, Write};

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::*;
use siltlog_rig::{
    Client, Faults, Process, Record, RequestKind, Siltlog, Store, Tool, python, repository, skipped_without, wait_until,
};
use siltlog_segment::{Batches, Codec};

use crate::BINARY;
use crate::wire::{self, FETCH, LATEST, PRODUCE, Wire, batch, batch_of, text};

fn with_topic(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    siltlog.create_topic("t", 1);
    siltlog
}

/// If this fails, generate `layouts.rs` again, as CONTRIBUTING.md says.
#[test]
fn the_request_layouts_are_those_of_kafkas_own_definitions() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let mut jars = std::fs::read_dir(Tool::Java.home().join("jars")).unwrap().map(|entry| entry.unwrap().path());
    let jar = jars.find(|jar| jar.file_name().unwrap().to_str().unwrap().starts_with("kafka-clients-")).unwrap();
    let generated = Process::run(python("request_layouts.py").arg(jar).arg(repository("server/src/kafka/apis.rs")), "");
    assert!(generated.success() == include_str!("../../server/src/kafka/layouts.rs"), "layouts.rs is out of date");
}

#[test]
fn the_advertised_versions_fit_together_and_a_newer_client_is_told_them() {
    let store = Store::directory();
    let node = with_topic(&store).serve(&[]);
    let mut wire = Wire::connect(node.address());
    wire.write_frame(&wire::header(ApiKey::ApiVersions as i16, 99));
    let refusal: ApiVersionsResponse = wire.receive(0);
    assert_eq!(refusal.error_code, Code::UnsupportedVersion.code());

    wire.send(&ApiVersionsRequest::default(), 0);
    wire.read_frame().expect("the connection stays open");
    let apis = wire.call(&wire::api_versions(), refusal.api_keys[0].max_version).api_keys;
    let has = |key: ApiKey, version| {
        apis.iter().any(|api| api.api_key == key as i16 && (api.min_version..=api.max_version).contains(&version))
    };
    // Older librdkafka looks for the first five of these before it compresses or is idempotent. Topic ids need the last
    // two.
    assert!(has(ApiKey::Produce, 0) && has(ApiKey::Produce, 7) && has(ApiKey::Fetch, 10));
    assert!(has(ApiKey::FindCoordinator, 0) && has(ApiKey::InitProducerId, 0));
    assert!(has(ApiKey::Fetch, 13) && has(ApiKey::Metadata, 10));

    wire.write_frame(&wire::header(ApiKey::Produce as i16, 2));
    assert_eq!(wire.read_frame(), None);
    wait_until("the node says why", || node.log().contains("version 2 of Produce"));
}

#[test]
fn pipelined_produces_share_commits_and_a_later_request_sees_them() {
    let store = Store::directory();
    let node = with_topic(&store).serve(&["--flush-interval", "500ms"]);
    let (mut wire, before) = (Wire::connect(node.address()), store.list("manifest/commits").len());
    for sequence in 0..200 {
        wire.send(&wire::produce("t", &[(0, batch_of(&[(1, b"v")], Codec::None, Some(sequence)))]), PRODUCE);
    }
    wire.send(&wire::produce("t", &[(0, batch("unanswered"))]).with_acks(0), PRODUCE);
    wire.send(&wire::list_offsets("t", LATEST), 9);
    assert!((0..200).all(|offset| wire.receive_produce().base_offset == offset));
    assert_eq!(wire.receive::<ListOffsetsResponse>(9).topics[0].partitions[0].offset, 201);
    assert!(store.list("manifest/commits").len() - before < 20);
}

#[test]
fn a_refused_batch_has_offset_minus_one_and_uses_up_no_offset() {
    let store = Store::directory();
    let node = with_topic(&store).serve(&[]);
    let mut wire = Wire::connect(node.address());
    let sequenced = |first| batch_of(&[(1, b"v")], Codec::None, Some(first));
    assert_eq!(wire.produce("t", sequenced(0)).base_offset, 0);
    let refusals = [
        ("t", sequenced(2), Code::OutOfOrderSequenceNumber),
        ("t", batch(&"x".repeat(2 << 20)), Code::MessageTooLarge),
        ("t", batch_of(&[(i64::MAX, b"v")], Codec::None, None), Code::InvalidTimestamp),
        ("t", "".into(), Code::InvalidRecord),
        ("missing", batch("v"), Code::UnknownTopicOrPartition),
    ];
    for (topic, batch, code) in refusals {
        let response = wire.produce(topic, batch);
        assert_eq!((response.error_code, response.base_offset), (code.code(), -1));
        assert!(response.error_message.is_some());
    }
    wire.send(&wire::produce("t", &[(0, batch("v"))]).with_acks(2), PRODUCE);
    assert_eq!(wire.receive_produce().error_code, Code::InvalidRequiredAcks.code());
    assert_eq!([sequenced(0), sequenced(1)].map(|batch| wire.produce("t", batch).base_offset), [0, 1]);

    wire.send(&wire::produce("missing", &[(0, batch("v"))]).with_acks(0), PRODUCE);
    assert_eq!(wire.read_frame(), None, "with acks=0, closing is the only error there is");
}

#[test]
fn a_produce_times_out_in_an_outage_and_its_retry_is_stored_once() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let node = with_topic(&store).serve(&[]);
    let mut wire = Wire::connect(node.address());
    let batch = batch_of(&[(1, b"v")], Codec::None, Some(0));
    store.proxy().inject(Faults { deny: true, ..Faults::default() });
    wire.send(&wire::produce("t", &[(0, batch.clone())]).with_timeout_ms(1), PRODUCE);
    let response = wire.receive_produce();
    assert_eq!((response.error_code, response.base_offset), (Code::RequestTimedOut.code(), -1));
    assert!(response.error_message.unwrap().contains("403"));
    assert_eq!(wire.list_offset("t", LATEST).error_code, Code::NotLeaderOrFollower.code());
    assert_eq!(wire.call(&wire::metadata("other"), 12).topics[0].error_code, Code::LeaderNotAvailable.code());

    store.proxy().clear_faults();
    assert_eq!(wire.produce("t", batch).base_offset, 0);
    assert_eq!(wire.list_offset("t", LATEST).offset, 1);
}

#[test]
fn librdkafka_carries_on_after_its_first_batch_is_refused() {
    if skipped_without(&[Tool::Kcat]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "max.message.bytes=1000"]).success();
    let node = siltlog.serve(&[]);
    let mut kcat = siltlog_rig::kcat(node.address(), "t");
    kcat.args(["-P", "-X", "enable.idempotence=true", "-X", "batch.num.messages=1"]);
    let outcome = Process::run(&mut kcat, format!("{}\na\nb\nc\nd\ne\nf\n", "x".repeat(2000)));
    outcome.assert_fails(1, "too large");
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "a\nb\nc\nd\ne\nf\n", "{}", outcome.stderr);
}

#[test]
fn what_one_node_acknowledges_another_knows_at_once_and_returns_to_a_waiting_fetch() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let nodes = [(); 2].map(|()| siltlog.serve(&[]));
    let [mut first, mut second] = [0, 1].map(|index| Wire::connect(nodes[index].address()));
    for offset in 0..20 {
        assert_eq!(first.produce("t", batch("v")).base_offset, offset);
        match offset % 2 {
            0 => assert_eq!(second.list_offset("t", LATEST).offset, offset + 1),
            _ => assert_eq!(second.fetch("t", offset + 1).error_code, 0),
        }
    }
    second.send(&wire::fetch("t", &[(0, 20)]).with_max_wait_ms(200_000), FETCH);
    siltlog.run_with_input(&["produce", "t"], "from the shell").success();
    assert_eq!(second.receive::<FetchResponse>(FETCH).responses[0].partitions[0].high_watermark, 21);
}

#[test]
fn a_fetch_is_out_of_range_only_outside_the_log_and_gets_an_oversized_batch_whole() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let node = siltlog.serve(&[]);
    let mut wire = Wire::connect(node.address());
    let three = batch_of(&[(30, b"a"), (10, b"b"), (20, b"c")], Codec::Gzip, None);
    wire.produce("t", three.clone());
    siltlog.run(&["topic", "trim", "t", "--before", "1", "--yes"]).success();
    assert_eq!([-2, -3, 0, 15, 21].map(|time| wire.list_offset("t", time).offset), [1, 2, 1, 2, -1]);

    let out_of_range = Code::OffsetOutOfRange.code();
    assert_eq!(
        [-1, 0, 1, 3, 4].map(|offset| wire.fetch("t", offset).error_code),
        [out_of_range, out_of_range, 0, 0, out_of_range]
    );
    let mut tiny = wire::fetch("t", &[(0, 2)]).with_max_bytes(1);
    tiny.topics[0].partitions[0].partition_max_bytes = 1;
    let partition = wire.call(&tiny, FETCH).responses.remove(0).partitions.remove(0);
    assert_eq!((partition.records, partition.log_start_offset, partition.aborted_transactions), (Some(three), 1, None));

    assert_eq!(wire.call(&tiny.clone().with_session_epoch(0), FETCH).session_id, 0);
    assert_eq!(
        wire.call(&tiny.with_session_id(5).with_session_epoch(1), FETCH).error_code,
        Code::FetchSessionIdNotFound.code()
    );
}

#[test]
fn ids_leaders_and_the_leader_epoch_survive_a_restart_but_a_recreated_topic_gets_a_new_id() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 8);
    let mut node = siltlog.serve(&["--lanes", "4", "--advertise", "silt.example:1234"]);
    let with_lanes = |address: &str| {
        let mut wire = Wire::connect(address);
        wire.call(
            &ApiVersionsRequest::default()
                .with_client_software_name(text("librdkafka"))
                .with_client_software_version(text("2.10.0")),
            3,
        );
        // librdkafka drops a broker that is missing from any Metadata response, even from one about no topic.
        assert_eq!(wire.call(&MetadataRequest::default(), 12).brokers.len(), 4);
        wire.call(&wire::metadata("t"), 12)
    };
    let before = with_lanes(node.address());
    for broker in &before.brokers {
        assert_eq!((broker.host.as_str(), broker.port), ("silt.example", 1234));
        assert_eq!(
            before.topics[0].partitions.iter().filter(|partition| partition.leader_id == broker.node_id).count(),
            2
        );
    }
    node.kill();
    node.restart();
    assert_eq!(with_lanes(node.address()), before);

    let mut wire = Wire::connect(node.address());
    let epoch = wire.call(&wire::metadata("t"), 12).topics[0].partitions[0].leader_epoch;
    assert_eq!((epoch, before.topics[0].partitions[0].leader_epoch), (0, -1));
    let mut sent = batch("v").to_vec();
    sent[12..16].fill(0xff);
    wire.produce("t", sent.into());
    let fetched = Batches(wire.fetch("t", 0).records.unwrap()).next().unwrap().unwrap();
    assert_eq!(
        (&fetched.bytes()[12..16], wire.list_offset("t", LATEST).leader_epoch),
        (&epoch.to_be_bytes()[..], epoch)
    );

    siltlog.run(&["topic", "delete", "t", "--yes"]).success();
    let mut by_old_id = wire::fetch("t", &[(0, 0)]);
    by_old_id.topics[0].topic_id = before.topics[0].topic_id;
    assert_ne!(wire.call(&wire::metadata("t"), 12).topics[0].topic_id, before.topics[0].topic_id);
    assert_eq!(wire.call(&by_old_id, 16).responses[0].partitions[0].error_code, Code::UnknownTopicId.code());
}

#[test]
fn a_fresh_librdkafka_consumer_finds_the_end_of_a_partition_on_every_lane() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 8);
    let node = siltlog.serve(&[]);
    let ends =
        Process::run(siltlog_rig::python("confluent.py").args(["ends", node.address(), "t", "partitions=8"]), []);
    assert_eq!(ends.success(), "0\n".repeat(8));
}

#[test]
fn log_append_time_is_what_the_producer_is_told_and_real_clients_read() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "message.timestamp.type=LogAppendTime"]).success();
    let node = siltlog.serve(&[]);
    let append_time_ms = Wire::connect(node.address())
        .produce("t", batch_of(&[(1, b"a"), (2, b"b")], Codec::Lz4, None))
        .log_append_time_ms;
    assert!(append_time_ms > 1_700_000_000_000);
    for client in [Client::Java, Client::Confluent, Client::KafkaPython] {
        let read: Vec<Record> = client.consume(node.address(), "t").into_iter().map(|(_, record)| record).collect();
        assert_eq!(read.iter().map(|record| record.timestamp_ms).collect::<Vec<_>>(), [append_time_ms; 2]);
    }
}

#[test]
fn sigterm_answers_what_is_in_flight_and_exits_cleanly() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = with_topic(&store);
    let mut node = siltlog.serve(&[]);
    let mut health = std::net::TcpStream::connect(node.http_address()).unwrap();
    health.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(health.take(1000)).unwrap().contains(" 200 OK"));

    let [mut producer, mut long_poll] = [(); 2].map(|()| Wire::connect(node.address()));
    long_poll.send(&wire::fetch("t", &[(0, 0)]).with_max_wait_ms(200_000).with_min_bytes(1 << 20), FETCH);
    store.proxy().clear();
    store.proxy().inject(Faults { refuse_puts: 1.0, ..Faults::default() });
    producer.send(&wire::produce("t", &[(0, batch("in flight"))]), PRODUCE);
    wait_until("the commit is being tried", || store.proxy().totals(RequestKind::Put).requests > 2);
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(node.terminate().success()));
        assert_eq!(long_poll.receive::<FetchResponse>(FETCH).responses[0].partitions[0].error_code, 0);
        store.proxy().clear_faults();
        assert_eq!(producer.receive_produce().base_offset, 0);
    });
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "in flight\n");
}

#[test]
fn a_producer_far_larger_than_memory_is_made_to_wait_and_loses_nothing() {
    let store = Store::directory();
    let node = with_topic(&store).serve(&["--memory", "16MiB"]);
    let mut wire = Wire::connect(node.address());
    let request = wire::produce("t", &[(0, batch(&"x".repeat(1_000_000)))]);
    (0..100).for_each(|_| wire.send(&request, PRODUCE));
    assert!((0..100).all(|offset| wire.receive_produce().base_offset == offset));
    assert!((0..100).all(|offset| wire.fetch("t", offset).records.unwrap().len() > 1_000_000));
}

#[test]
fn pipelined_requests_for_the_latest_offset_share_their_reads_of_the_bucket() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let node = with_topic(&store).serve(&[]);
    let mut wire = Wire::connect(node.address());
    store.proxy().model_s3(1);
    store.proxy().clear();
    (0..500).for_each(|_| wire.send(&wire::list_offsets("t", LATEST), 9));
    assert!((0..500).all(|_| wire.receive::<ListOffsetsResponse>(9).topics[0].partitions[0].offset == 0));
    assert!((1..100).contains(&store.proxy().totals(RequestKind::Get).requests));
}
