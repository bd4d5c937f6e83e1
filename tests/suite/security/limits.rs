//! Each limit from just below and just above, on a node with little memory, while a well-behaved client carries on.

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
use siltlog_rig::{Http, Node, heavy_turn, wait_for, wait_until};
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, MAX_DECOMPRESSED_BYTES, Record};

use super::{Realm, http_as, wire_as};
use crate::groups::{self, join};
use crate::requests::acl;
use crate::wire::{self, Wire, batch, batch_of, name, text};

const RECORDS: &str = "/v1/topics/t/records";
/// The topics, groups and ACLs at their limits take most of this. The rig's patience is the cap on time.
const MAX_RSS_BYTES: u64 = 1 << 30;

struct Scene<'a> {
    realm: &'a Realm,
    node: &'a Node,
    wire: Wire,
    http: Http,
}

fn play(flags: &[&str], story: impl FnOnce(&mut Scene<'_>)) {
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (realm, is_over) = (Realm::new(), AtomicBool::new(false));
    realm.siltlog.create_topic("bystander", 1);
    let node = realm.serve(&[&["--memory", "128MiB", "--roles", "writer,reader"], flags].concat());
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
        let _ending = Ending(&is_over);
        story(&mut Scene { realm: &realm, node: &node, wire: wire_as("root", &node), http: http_as("root", &node) });
    });
    println!("{} MiB at most", node.usage().peak_rss_bytes >> 20);
    assert!(node.usage().peak_rss_bytes < MAX_RSS_BYTES);
}

impl Scene<'_> {
    fn assert_closed(&self, mut wire: Wire, cause: &str) {
        assert_eq!(wire.read_frame(), None, "{cause}");
        wait_until(cause, || self.node.log().contains(cause));
    }

    /// Bytes after a request's body are ignored, so they bring it to any size.
    fn try_frame(&self, connect: impl Fn() -> Wire, frame: Vec<u8>, limit: usize, cause: &str) {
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

    fn try_body(&self, body: impl Fn(usize) -> String, limit: usize, status: u16, cause: &str) {
        assert_eq!(self.http.post(RECORDS, body(limit)).status, 200, "{cause}");
        self.http.post(RECORDS, body(limit + 1)).assert_problem(status, cause);
    }

    fn create_topics(&mut self, names: impl Iterator<Item = String>, partitions: i32) -> Vec<(i16, String)> {
        let new = CreatableTopic::default().with_num_partitions(partitions).with_replication_factor(1);
        let topics = names.map(|topic| new.clone().with_name(name(&topic))).collect();
        // A version whose answer does not have each topic's settings.
        let created = self.wire.call(&CreateTopicsRequest::default().with_topics(topics), 4).topics;
        let refused = created.into_iter().filter(|one| one.error_code != 0);
        refused.map(|one| (one.error_code, one.error_message.unwrap().to_string())).collect()
    }
}

fn padded(size: usize) -> String {
    "{}".to_owned() + &" ".repeat(size - 2)
}

#[test]
fn frames_and_their_elements() {
    let _turn = heavy_turn();
    play(&[], |scene| {
        let (known, hello) = (|| wire_as("root", scene.node), wire::frame(&wire::hello(), 3, 1));
        let produce = wire::frame(&wire::produce("t", &[(0, batch("v"))]), wire::PRODUCE, 1);
        scene.try_frame(known, produce, 100 << 20, "the --max-request-size is 104857600");
        scene.try_frame(known, hello.clone(), 16 << 20, "only a Produce request may be over 16777216 bytes");
        scene.try_frame(|| Wire::connect(scene.node.address()), hello, 16 << 10, "the limit before a login is 16384");

        let listing = |count| ListTransactionsRequest::default().with_producer_id_filters(vec![0.into(); count]);
        let mut wire = known();
        assert_eq!(wire.call(&listing(250_000), 0).error_code, 0);
        wire.send(&listing(250_001), 0);
        scene.assert_closed(wire, "limit of 250000 elements");
    });
    play(&["--max-request-size", "1MiB"], |scene| {
        let hello = wire::frame(&wire::hello(), 3, 1);
        scene.try_frame(|| wire_as("root", scene.node), hello, 1 << 20, "the --max-request-size is 1048576");
        scene.try_body(padded, 1 << 20, 413, "1 MiB at most");
    });
}

#[test]
fn batches_as_sent_and_decompressed() {
    let _turn = heavy_turn();
    play(&[], |scene| {
        let zeros = vec![0; MAX_DECOMPRESSED_BYTES];
        // Of a size with as many digits in its varints.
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
                .map(|size| scene.wire.produce("t", batch_of(&[(1, &zeros[..size])], codec, None)));
            assert_eq!([below.error_code, above.error_code], [0, Code::MessageTooLarge.code()], "{cause}");
            assert!(above.error_message.unwrap().contains(cause));
        }
    });
}

#[test]
fn http_bodies_and_what_is_in_them() {
    let _turn = heavy_turn();
    play(&[], |scene| {
        scene.try_body(padded, 64 << 20, 413, "64 MiB at most");
        scene.try_body(|count| "{}".repeat(count), 500_000, 413, "at most 500000 records");
        let headers = |count| json!({"headers": vec![json!({"key": ""}); count]}).to_string();
        scene.try_body(headers, 100_000, 400, "at most 100000 headers");
        let nested = |depth| format!(r#"{{"value": {}"[\"[" {}}}"#, "[".repeat(depth), "]".repeat(depth));
        scene.try_body(nested, 1000, 422, "limit of 1000 levels");
        scene.http.post(RECORDS, nested(5_000_000)).assert_problem(422, "limit of 1000 levels");
        scene.http.post("/v1/topics/t/search", padded(2 << 20)).ok();
        scene.http.post("/v1/topics/t/search", padded((2 << 20) + 1)).assert_problem(413, "2 MiB at most");
    });
}

#[test]
fn http_headers() {
    play(&[], |scene| {
        let status =
            |size| scene.http.with("padding", &"x".repeat(size)).try_send("GET", "/", "").map(|one| one.status);
        assert_eq!(status(400 << 10).unwrap(), 200);
        // It may close before it has taken them all.
        assert_eq!(status(1 << 20).unwrap_or(431), 431);

        let unfinished = format!("GET / HTTP/1.1\r\nPadding: {}", "x".repeat(33 << 10));
        let stranger = || {
            let mut wire = Wire::connect(scene.node.http_address());
            wire.write(unfinished.as_bytes());
            wire
        };
        let _crowd = Vec::from_iter((0..257).map(|_| stranger()));
        wait_until("the log says why", || scene.node.log().contains("256 others too have sent over 32768 bytes"));
        assert_eq!(status(30 << 10).unwrap(), 200);
    });
}

#[test]
fn names_and_passwords() {
    play(&[], |scene| {
        let long = |size: usize| "n".repeat(size);
        let refused = scene.create_topics([249, 250].map(long).into_iter(), 1);
        assert!(matches!(&refused[..], [(_, why)] if why.contains("longer than 249")), "{refused:?}");

        let reset = |size| scene.http.post(&format!("/v1/groups/{}/offsets", long(size)), r#"{"topic": "t", "to": 0}"#);
        reset(32_767).ok();
        reset(32_768).assert_problem(422, "32,767");
        let keyed = |size| scene.http.with("idempotency-key", &long(size)).post(RECORDS, "{}");
        keyed(255).ok();
        keyed(256).assert_problem(422, "255");
        let init = |size| InitProducerIdRequest::default().with_transactional_id(Some(text(&long(size)).into()));
        assert_eq!(scene.wire.call(&init(32_767).with_transaction_timeout_ms(1000), 4).error_code, 0);
        let mut wire = wire_as("root", scene.node);
        wire.send(&init(32_768), 4);
        scene.assert_closed(wire, "a string is longer than 32767 bytes");

        let add = |name, password| scene.realm.siltlog.run_with_input(&["user", "add", &long(name)], long(password));
        add(256, 1024).assert_fails(2, "255 bytes");
        add(255, 1025).assert_fails(2, "1,024 bytes");
        add(255, 1024).success();
        assert_eq!(Wire::connect(scene.node.address()).log_in(&long(255), &long(1024)).unwrap().error_code, 0);
        assert_eq!(super::with_login(&scene.http, &long(255), &long(1024)).get("/").status, 200);
        let grant = |size| scene.realm.siltlog.run(&["acl", "add", "ann", "--group", &long(size), "--allow", "read"]);
        grant(1024).success();
        grant(1025).assert_fails(2, "1,024 bytes");
    });
}

#[test]
fn partitions() {
    play(&[], |scene| {
        let mut create =
            |topics: std::ops::Range<i32>, count| scene.create_topics(topics.map(|n| format!("p{n}")), count);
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
fn topics() {
    let _turn = heavy_turn();
    play(&[], |scene| {
        for first in (2..100_000).step_by(5000) {
            assert_eq!(scene.create_topics((first..100_000).take(5000).map(|n| n.to_string()), 1), []);
        }
        let refused = scene.create_topics(["one-more".into()].into_iter(), 1);
        assert!(refused[0].0 == Code::PolicyViolation.code() && refused[0].1.contains("at most 100000 topics"));
    });
}

#[test]
fn groups() {
    let _turn = heavy_turn();
    play(&[], |scene| {
        for first in (0..100_000).step_by(2000) {
            (first..first + 2000)
                .for_each(|n| scene.wire.send(&groups::commit(&n.to_string(), None, "t", 0), groups::COMMIT));
            let mut codes = (0..2000)
                .map(|_| scene.wire.receive::<OffsetCommitResponse>(groups::COMMIT).topics[0].partitions[0].error_code);
            assert_eq!(codes.find(|code| *code != 0), None);
        }
        assert_eq!(scene.wire.commit("one-more", None, "t", 0), Code::InvalidCommitOffsetSize.code());
        let refused = scene.http.post("/v1/groups/one-more/offsets", r#"{"topic": "t", "to": 0}"#);
        refused.assert_problem(409, "at most 100000 groups");
        assert_eq!(scene.wire.commit("7", None, "t", 1), 0);
    });
}

#[test]
fn users_and_acls() {
    let _turn = heavy_turn();
    play(&[], |scene| {
        let new = ScramCredentialUpsertion::default().with_mechanism(1).with_iterations(4096).with_salt("salt".into());
        let new = new.with_salted_password(Bytes::from_static(&[1; 32]));
        let mut add = |names: std::ops::Range<u32>| {
            let users = names.map(|n| new.clone().with_name(text(&n.to_string()))).collect();
            let added = scene.wire.call(&AlterUserScramCredentialsRequest::default().with_upsertions(users), 0).results;
            added.into_iter().find_map(|one| one.error_message)
        };
        assert_eq!(add(2..10_000), None);
        assert!(add(0..1).unwrap().contains("at most 10000 users"));
        let mut grant = |names: std::ops::Range<u32>| {
            let acls = names.map(|n| acl("ann", ResourceType::Topic, &n.to_string(), AclOperation::Read)).collect();
            scene.wire.call(&CreateAclsRequest::default().with_creations(acls), 3).results.remove(0).error_message
        };
        assert_eq!(grant(0..100_000), None);
        assert!(grant(100_000..100_001).unwrap().contains("100000 ACLs"));
    });
}

#[test]
fn members_and_producers() {
    play(&["--max-group-members", "50", "--max-producers", "50"], |scene| {
        let beat =
            ConsumerGroupHeartbeatRequest::default().with_group_id(text("g").into()).with_rebalance_timeout_ms(600_000);
        let beat = beat.with_subscribed_topic_names(Some(vec![name("t")])).with_topic_partitions(Some(Vec::new()));
        let mut enter = |n: u32| scene.wire.call(&beat.clone().with_member_id(text(&n.to_string())), 1);
        assert!((0..50).all(|n| enter(n).error_code == 0));
        assert!(enter(50).error_message.unwrap().contains("--max-group-members"));
        let mut ask = || scene.wire.call(&join("classic", &text("")), 9).error_code;
        assert!((0..50).all(|_| ask() == Code::MemberIdRequired.code()));
        assert_eq!(ask(), Code::GroupMaxSizeReached.code());

        let mut send = |producer_id, first| {
            let mut builder = BatchBuilder::default();
            builder.push(&Record::default());
            scene.wire.produce(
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
        assert_eq!([send(7, 1).base_offset, send(8, 0).base_offset], [50, 8], "those that are known carry on");
    });
}

/// From another of loopback's addresses.
fn connect_from(host: u8, address: &str) -> TcpStream {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, host], 0)).into()).unwrap();
    socket.connect(&address.parse::<SocketAddr>().unwrap().into()).unwrap();
    socket.into()
}

#[test]
fn connections_in_all_and_from_one_host() {
    play(&["--max-connections", "40"], |scene| {
        let kafka = |host| {
            let mut wire = Wire::over(connect_from(host, scene.node.address()));
            wire.send(&wire::hello(), 3);
            wire.try_receive::<ApiVersionsResponse>(3)?;
            wire.log_in("root", super::PASSWORD).map(|_| wire)
        };
        // The scene has two of its own.
        let mut crowd = Vec::from_iter((0..30).map(|_| kafka(2).unwrap()));
        assert!(kafka(2).is_none());
        wait_until("the log says why", || scene.node.log().contains("--max-connections-per-host of 30 from 127.0.0.2"));
        crowd.extend((0..8).map(|_| kafka(3).unwrap()));
        wait_until("the log says why", || {
            kafka(4).is_none() && scene.node.log().contains("its --max-connections of 40")
        });
        crowd.pop();
        wait_for("there is room again", || kafka(4));

        let tails = Vec::from_iter((0..30).map(|_| scene.http.events("/v1/topics/t/tail")));
        scene.http.get("/healthz").assert_problem(429, "--max-connections-per-host of 30");
        drop(tails);
        wait_until("there is room again", || scene.http.post(RECORDS, "{}").status == 200);
    });
}

#[test]
fn connections_at_all_ports_leave_files_for_the_store() {
    let realm = Realm::new();
    let node = realm.siltlog.clone().with_file_limit(200).serve(&[]);
    let greet = |mut wire: Wire| {
        wire.send(&wire::hello(), 3);
        wire.try_receive::<ApiVersionsResponse>(3).map(|_| wire)
    };
    let _tails = Vec::from_iter((0..50).map(|_| node.http().events("/v1/topics/t/tail")));
    let mut crowd = Vec::from_iter((0..50).map(|_| greet(Wire::connect(node.address())).unwrap()));
    assert!(greet(Wire::connect(node.address())).is_none());
    wait_until("the log says why", || node.log().contains("100 connections that its limit on open files allows"));
    assert_eq!(crowd[0].produce("t", batch("v")).base_offset, 0);
}

#[test]
fn idle_clients_slow_clients_and_strangers_who_linger() {
    play(&["--idle-timeout", "3s"], |scene| {
        let mut patient = wire_as("root", scene.node);
        // It is not idle while it waits for an answer.
        patient.send(&wire::fetch("t", &[(0, 0)]).with_max_wait_ms(1500), wire::FETCH);
        patient.receive::<FetchResponse>(wire::FETCH);
        let [mut stranger, mut slow] = [Wire::connect(scene.node.address()), wire_as("root", scene.node)];
        stranger.call(&wire::hello(), 3);
        slow.write(&[0, 0, 1, 0, 0, 18]);
        let mut half_a_head = Wire::connect(scene.node.http_address());
        half_a_head.write(b"GET / HTTP/1.1\r\n");
        let half_a_body = scene.http.with("content-length", "100").begin("POST", RECORDS, "{").unwrap();

        assert_eq!([patient.read_frame(), half_a_head.read_frame()], [None, None]);
        half_a_body.answer().unwrap().assert_problem(408, "stopped coming");
        scene.assert_closed(slow, "it stalled in the middle of a request");
        scene.assert_closed(stranger, "its login in 15 s");
    });
}
