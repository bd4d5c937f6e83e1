//! Tests each limit from just below and just above, on a node with little memory, while a well-behaved client keeps
//! working.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::*;
use serde_json::json;
use siltlog_metadata::access::{AclOperation, ResourceType};
use siltlog_rig::{Http, Node, heavy_test_lock, wait_for, wait_until};
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, MAX_DECOMPRESSED_BYTES, Record};

use super::{SecuredStore, http_as, wire_as};
use crate::groups::{self, join};
use crate::requests::acl;
use crate::wire::{self, Wire, batch, batch_of, name, text};

const RECORDS: &str = "/v1/topics/t/records";
/// The most memory that the node may use. The topics, groups and ACLs at their limits take most of it. The rig's
/// timeout limits the time.
const MAX_RSS_BYTES: u64 = 1 << 30;

/// The node under test, with Kafka and HTTP clients that are logged in as the admin.
struct LimitTest<'a> {
    secured: &'a SecuredStore,
    node: &'a Node,
    wire: Wire,
    http: Http,
}

/// Starts a node with `flags` and runs `test` against it. Meanwhile another client must be able to produce and fetch,
/// and the node must stay within [`MAX_RSS_BYTES`].
fn with_node(flags: &[&str], test: impl FnOnce(&mut LimitTest<'_>)) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (secured, is_over) = (SecuredStore::new(), AtomicBool::new(false));
    secured.siltlog.create_topic("bystander", 1);
    let node = secured.serve(&[&["--memory", "128MiB", "--roles", "writer,reader"], flags].concat());
    let mut bystander = wire_as("root", &node);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut offsets = 0..;
            while {
                let (was_over, offset, began) =
                    (is_over.load(Relaxed), offsets.next().unwrap(), std::time::Instant::now());
                assert_eq!(bystander.produce("bystander", batch("v")).base_offset, offset);
                assert!(!bystander.fetch("bystander", offset).records.unwrap().is_empty());
                wait_until("its next record is due", || began.elapsed().as_millis() > 100);
                !was_over
            } {}
        });
        let _stop = StopOnDrop(&is_over);
        test(&mut LimitTest {
            secured: &secured,
            node: &node,
            wire: wire_as("root", &node),
            http: http_as("root", &node),
        });
    });
    println!("{} MiB at most", node.usage().peak_rss_bytes >> 20);
    assert!(node.usage().peak_rss_bytes < MAX_RSS_BYTES);
}

impl LimitTest<'_> {
    fn assert_closed(&self, mut wire: Wire, cause: &str) {
        assert_eq!(wire.read_frame(), None, "{cause}");
        wait_until(cause, || self.node.log().contains(cause));
    }

    /// Asserts that a frame of `limit` bytes is answered, and that one more byte closes the connection. Bytes after a
    /// request's body are ignored, so the frame can be padded to any size.
    fn assert_frame_limit(&self, connect: impl Fn() -> Wire, frame: Vec<u8>, limit: usize, cause: &str) {
        for size in [limit, limit + 1] {
            let (mut wire, mut frame) = (connect(), frame.clone());
            frame.resize(size, 0);
            wire.write_frame(&frame);
            if size == limit {
                assert!(wire.read_frame().is_some(), "{cause}")
            } else {
                self.assert_closed(wire, cause)
            }
        }
    }

    /// Asserts that `body(limit)` is stored, and that `body(limit + 1)` is refused with `status`.
    fn assert_body_limit(&self, body: impl Fn(usize) -> String, limit: usize, status: u16, cause: &str) {
        assert_eq!(self.http.post(RECORDS, body(limit)).status, 200, "{cause}");
        self.http.post(RECORDS, body(limit + 1)).assert_problem(status, cause);
    }

    /// Creates the topics, and returns the error code and message of each one that was refused.
    fn create_topics(&mut self, names: impl Iterator<Item = String>, partitions: i32) -> Vec<(i16, String)> {
        let new = CreatableTopic::default().with_num_partitions(partitions).with_replication_factor(1);
        let topics = names.map(|topic| new.clone().with_name(name(&topic))).collect();
        // Version 4 is used because its response does not list each topic's settings.
        let created = self.wire.call(&CreateTopicsRequest::default().with_topics(topics), 4).topics;
        let refused = created.into_iter().filter(|topic| topic.error_code != 0);
        refused.map(|topic| (topic.error_code, topic.error_message.unwrap().to_string())).collect()
    }
}

/// Returns an empty JSON object that is padded with spaces to `size` bytes.
fn padded(size: usize) -> String {
    "{}".to_owned() + &" ".repeat(size - 2)
}

#[test]
fn kafka_frames_and_their_element_counts_are_limited() {
    let _turn = heavy_test_lock();
    with_node(&[], |context| {
        let (logged_in, hello) = (|| wire_as("root", context.node), wire::frame(&wire::api_versions(), 3, 1));
        let produce = wire::frame(&wire::produce("t", &[(0, batch("v"))]), wire::PRODUCE, 1);
        context.assert_frame_limit(logged_in, produce, 100 << 20, "the --max-request-size is 104857600");
        context.assert_frame_limit(
            logged_in,
            hello.clone(),
            16 << 20,
            "only a Produce request may be over 16777216 bytes",
        );
        context.assert_frame_limit(
            || Wire::connect(context.node.address()),
            hello,
            16 << 10,
            "the limit before a login is 16384",
        );

        let listing = |count| ListTransactionsRequest::default().with_producer_id_filters(vec![0.into(); count]);
        let mut wire = logged_in();
        assert_eq!(wire.call(&listing(250_000), 0).error_code, 0);
        wire.send(&listing(250_001), 0);
        context.assert_closed(wire, "limit of 250000 elements");
    });
    with_node(&["--max-request-size", "1MiB"], |context| {
        let hello = wire::frame(&wire::api_versions(), 3, 1);
        context.assert_frame_limit(
            || wire_as("root", context.node),
            hello,
            1 << 20,
            "the --max-request-size is 1048576",
        );
        context.assert_body_limit(padded, 1 << 20, 413, "1 MiB at most");
    });
}

#[test]
fn batches_are_limited_both_as_sent_and_decompressed() {
    let _turn = heavy_test_lock();
    with_node(&[], |context| {
        let zeros = vec![0; MAX_DECOMPRESSED_BYTES];
        // The overhead is measured at a similar size, so that the batch's varints have the same length.
        let overhead = |size| batch_of(&[(1, &zeros[..size])], Codec::None, None).len() - size;
        for (codec, value_bytes, cause) in [
            (Codec::None, 1_048_588 - overhead(1_048_000), "max.message.bytes of 1048588"),
            (
                Codec::Zstd,
                MAX_DECOMPRESSED_BYTES + siltlog_segment::HEADER_BYTES - overhead(200 << 20),
                "decompresses to more than",
            ),
        ] {
            let [below, above] = [value_bytes, value_bytes + 1]
                .map(|size| context.wire.produce("t", batch_of(&[(1, &zeros[..size])], codec, None)));
            assert_eq!([below.error_code, above.error_code], [0, Code::MessageTooLarge.code()], "{cause}");
            assert!(above.error_message.unwrap().contains(cause));
        }
    });
}

#[test]
fn http_bodies_and_their_contents_are_limited() {
    let _turn = heavy_test_lock();
    with_node(&[], |context| {
        context.assert_body_limit(padded, 64 << 20, 413, "64 MiB at most");
        context.assert_body_limit(|count| "{}".repeat(count), 500_000, 413, "at most 500000 records");
        let headers = |count| json!({"headers": vec![json!({"key": ""}); count]}).to_string();
        context.assert_body_limit(headers, 100_000, 400, "at most 100000 headers");
        let nested = |depth| format!(r#"{{"value": {}"[\"[" {}}}"#, "[".repeat(depth), "]".repeat(depth));
        context.assert_body_limit(nested, 1000, 422, "limit of 1000 levels");
        context.http.post(RECORDS, nested(5_000_000)).assert_problem(422, "limit of 1000 levels");
        context.http.post("/v1/topics/t/search", padded(2 << 20)).ok();
        context.http.post("/v1/topics/t/search", padded((2 << 20) + 1)).assert_problem(413, "2 MiB at most");
    });
}

#[test]
fn http_headers_are_limited() {
    with_node(&[], |context| {
        let status = |size| {
            context
                .http
                .with_header("padding", &"x".repeat(size))
                .try_send("GET", "/", "")
                .map(|response| response.status)
        };
        assert_eq!(status(400 << 10).unwrap(), 200);
        // The node may close the connection before it has read all the headers.
        assert_eq!(status(1 << 20).unwrap_or(431), 431);

        let unfinished = format!("GET / HTTP/1.1\r\nPadding: {}", "x".repeat(33 << 10));
        let slow_client = || {
            let mut wire = Wire::connect(context.node.http_address());
            wire.write(unfinished.as_bytes());
            wire
        };
        let _slow_clients = Vec::from_iter((0..257).map(|_| slow_client()));
        wait_until("the log says why", || context.node.log().contains("256 others too have sent over 32768 bytes"));
        assert_eq!(status(30 << 10).unwrap(), 200);
    });
}

#[test]
fn names_and_passwords_are_limited_in_length() {
    with_node(&[], |context| {
        let long = |size: usize| "n".repeat(size);
        let refused = context.create_topics([249, 250].map(long).into_iter(), 1);
        assert!(matches!(&refused[..], [(_, why)] if why.contains("longer than 249")), "{refused:?}");

        let reset =
            |size| context.http.post(&format!("/v1/groups/{}/offsets", long(size)), r#"{"topic": "t", "to": 0}"#);
        reset(32_767).ok();
        reset(32_768).assert_problem(422, "32,767");
        let keyed = |size| context.http.with_header("idempotency-key", &long(size)).post(RECORDS, "{}");
        keyed(255).ok();
        keyed(256).assert_problem(422, "255");
        let init = |size| InitProducerIdRequest::default().with_transactional_id(Some(text(&long(size)).into()));
        assert_eq!(context.wire.call(&init(32_767).with_transaction_timeout_ms(1000), 4).error_code, 0);
        let mut wire = wire_as("root", context.node);
        wire.send(&init(32_768), 4);
        context.assert_closed(wire, "a string is longer than 32767 bytes");

        let add =
            |name, password| context.secured.siltlog.run_with_input(&["user", "add", &long(name)], long(password));
        add(256, 1024).assert_fails(2, "255 bytes");
        add(255, 1025).assert_fails(2, "1,024 bytes");
        add(255, 1024).success();
        assert_eq!(Wire::connect(context.node.address()).log_in(&long(255), &long(1024)).unwrap().error_code, 0);
        assert_eq!(super::with_login(&context.http, &long(255), &long(1024)).get("/").status, 200);
        let grant =
            |size| context.secured.siltlog.run(&["acl", "add", "ann", "--group", &long(size), "--allow", "read"]);
        grant(1024).success();
        grant(1025).assert_fails(2, "1,024 bytes");
    });
}

#[test]
fn the_number_of_partitions_is_limited() {
    with_node(&[], |context| {
        let mut create =
            |topics: std::ops::Range<i32>, count| context.create_topics(topics.map(|n| format!("p{n}")), count);
        let assert_refused = |refused: Vec<(i16, String)>| {
            assert_eq!(refused[0].0, Code::InvalidPartitions.code());
            assert!(refused[0].1.contains("at most 100000 partitions, and a store at most 1000000"));
        };
        assert_refused(create(0..1, 100_001));
        assert_eq!([create(0..9, 100_000), create(9..10, 100_000 - 2)], [[], []]);
        assert_refused(create(10..11, 1));
    });
}

#[test]
fn the_number_of_topics_is_limited() {
    let _turn = heavy_test_lock();
    with_node(&[], |context| {
        for first in (2..100_000).step_by(5000) {
            assert_eq!(context.create_topics((first..100_000).take(5000).map(|n| n.to_string()), 1), []);
        }
        let refused = context.create_topics(["one-more".into()].into_iter(), 1);
        assert!(refused[0].0 == Code::PolicyViolation.code() && refused[0].1.contains("at most 100000 topics"));
    });
}

#[test]
fn the_number_of_groups_is_limited() {
    let _turn = heavy_test_lock();
    with_node(&[], |context| {
        for first in (0..100_000).step_by(2000) {
            (first..first + 2000)
                .for_each(|n| context.wire.send(&groups::commit(&n.to_string(), None, "t", 0), groups::COMMIT));
            let mut codes = (0..2000).map(|_| {
                context.wire.receive::<OffsetCommitResponse>(groups::COMMIT).topics[0].partitions[0].error_code
            });
            assert_eq!(codes.find(|code| *code != 0), None);
        }
        assert_eq!(context.wire.commit("one-more", None, "t", 0), Code::InvalidCommitOffsetSize.code());
        let refused = context.http.post("/v1/groups/one-more/offsets", r#"{"topic": "t", "to": 0}"#);
        refused.assert_problem(409, "at most 100000 groups");
        assert_eq!(context.wire.commit("7", None, "t", 1), 0);
    });
}

#[test]
fn the_numbers_of_users_and_acls_are_limited() {
    let _turn = heavy_test_lock();
    with_node(&[], |context| {
        let new = ScramCredentialUpsertion::default().with_mechanism(1).with_iterations(4096).with_salt("salt".into());
        let new = new.with_salted_password(Bytes::from_static(&[1; 32]));
        let mut add = |names: std::ops::Range<u32>| {
            let users = names.map(|n| new.clone().with_name(text(&n.to_string()))).collect();
            let added =
                context.wire.call(&AlterUserScramCredentialsRequest::default().with_upsertions(users), 0).results;
            added.into_iter().find_map(|result| result.error_message)
        };
        assert_eq!(add(2..10_000), None);
        assert!(add(0..1).unwrap().contains("at most 10000 users"));
        let mut grant = |names: std::ops::Range<u32>| {
            let acls = names.map(|n| acl("ann", ResourceType::Topic, &n.to_string(), AclOperation::Read)).collect();
            context.wire.call(&CreateAclsRequest::default().with_creations(acls), 3).results.remove(0).error_message
        };
        assert_eq!(grant(0..100_000), None);
        assert!(grant(100_000..100_001).unwrap().contains("100000 ACLs"));
    });
}

#[test]
fn the_numbers_of_group_members_and_producers_are_limited() {
    with_node(&["--max-group-members", "50", "--max-producers", "50"], |context| {
        let heartbeat =
            ConsumerGroupHeartbeatRequest::default().with_group_id(text("g").into()).with_rebalance_timeout_ms(600_000);
        let heartbeat =
            heartbeat.with_subscribed_topic_names(Some(vec![name("t")])).with_topic_partitions(Some(Vec::new()));
        let mut join_as = |n: u32| context.wire.call(&heartbeat.clone().with_member_id(text(&n.to_string())), 1);
        assert!((0..50).all(|n| join_as(n).error_code == 0));
        assert!(join_as(50).error_message.unwrap().contains("--max-group-members"));
        let mut join_classic = || context.wire.call(&join("classic", &text("")), 9).error_code;
        assert!((0..50).all(|_| join_classic() == Code::MemberIdRequired.code()));
        assert_eq!(join_classic(), Code::GroupMaxSizeReached.code());

        let mut send = |producer_id, first| {
            let mut builder = BatchBuilder::default();
            builder.push(&Record::default());
            context.wire.produce(
                "t",
                builder
                    .finish(Codec::None, Some(BatchSequence { producer_id, producer_epoch: 0, base_sequence: first })),
            )
        };
        assert!((0..50).all(|id| send(id, 0).error_code == 0));
        let refused = send(50, 0);
        assert!(
            refused.error_code == Code::PolicyViolation.code()
                && refused.error_message.unwrap().contains("--max-producers")
        );
        assert_eq!([send(7, 1).base_offset, send(8, 0).base_offset], [50, 8], "known producers can continue");
    });
}

/// Connects from the loopback address `127.0.0.<host>`.
fn connect_from(host: u8, address: &str) -> TcpStream {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, host], 0)).into()).unwrap();
    socket.connect(&address.parse::<SocketAddr>().unwrap().into()).unwrap();
    socket.into()
}

#[test]
fn connections_are_limited_in_total_and_per_host() {
    with_node(&["--max-connections", "40"], |context| {
        let kafka = |host| {
            let mut wire = Wire::over(connect_from(host, context.node.address()));
            wire.send(&wire::api_versions(), 3);
            wire.try_receive::<ApiVersionsResponse>(3)?;
            wire.log_in("root", super::PASSWORD).map(|_| wire)
        };
        // Two Kafka connections are already open: the context's and the bystander's.
        let mut connections = Vec::from_iter((0..30).map(|_| kafka(2).unwrap()));
        assert!(kafka(2).is_none());
        wait_until("the log says why", || {
            context.node.log().contains("--max-connections-per-host of 30 from 127.0.0.2")
        });
        connections.extend((0..8).map(|_| kafka(3).unwrap()));
        wait_until("the log says why", || {
            kafka(4).is_none() && context.node.log().contains("its --max-connections of 40")
        });
        connections.pop();
        wait_for("there is room again", || kafka(4));

        let tails = Vec::from_iter((0..30).map(|_| context.http.events("/v1/topics/t/tail")));
        context.http.get("/healthz").assert_problem(429, "--max-connections-per-host of 30");
        drop(tails);
        wait_until("there is room again", || context.http.post(RECORDS, "{}").status == 200);
    });
}

#[test]
fn connections_on_all_listeners_leave_file_descriptors_for_the_store() {
    let secured = SecuredStore::new();
    let node = secured.siltlog.clone().with_file_limit(200).serve(&[]);
    let handshake = |mut wire: Wire| {
        wire.send(&wire::api_versions(), 3);
        wire.try_receive::<ApiVersionsResponse>(3).map(|_| wire)
    };
    let _tails = Vec::from_iter((0..50).map(|_| node.http().events("/v1/topics/t/tail")));
    let mut connections = Vec::from_iter((0..50).map(|_| handshake(Wire::connect(node.address())).unwrap()));
    assert!(handshake(Wire::connect(node.address())).is_none());
    wait_until("the log says why", || node.log().contains("100 connections that its limit on open files allows"));
    assert_eq!(connections[0].produce("t", batch("v")).base_offset, 0);
}

#[test]
fn idle_slow_and_unauthenticated_connections_time_out() {
    with_node(&["--idle-timeout", "3s"], |context| {
        let mut waiting = wire_as("root", context.node);
        // A connection is not idle while it waits for a response.
        waiting.send(&wire::fetch("t", &[(0, 0)]).with_max_wait_ms(1500), wire::FETCH);
        waiting.receive::<FetchResponse>(wire::FETCH);
        let [mut anonymous, mut slow] = [Wire::connect(context.node.address()), wire_as("root", context.node)];
        anonymous.call(&wire::api_versions(), 3);
        slow.write(&[0, 0, 1, 0, 0, 18]);
        let mut half_a_head = Wire::connect(context.node.http_address());
        half_a_head.write(b"GET / HTTP/1.1\r\n");
        let half_a_body = context.http.with_header("content-length", "100").begin("POST", RECORDS, "{").unwrap();

        assert_eq!([waiting.read_frame(), half_a_head.read_frame()], [None, None]);
        half_a_body.response().unwrap().assert_problem(408, "stopped coming");
        context.assert_closed(slow, "it stalled in the middle of a request");
        context.assert_closed(anonymous, "its login in 15 s");
    });
}
