//! Bad bytes cost at most their own connection. In each test a well-behaved client stays connected throughout.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{ApiKey, DeleteTopicsRequest};
use rand::prelude::*;
use siltlog_rig::{Node, Siltlog, Store, wait_until};
use siltlog_segment::{Codec, MAX_DECOMPRESSED_BYTES};

use crate::BINARY;
use crate::requests::{ApiSweep, SentRequest};
use crate::wire::{self, Wire, batch, batch_of};

/// A node, and a well-behaved client whose connection must keep working.
struct Harness {
    node: Node,
    bystander: Wire,
    stored: i64,
    _store: Store,
}

impl Harness {
    fn new(flags: &[&str]) -> Self {
        let store = Store::directory();
        let siltlog = Siltlog::new(BINARY, &store);
        siltlog.create_topic("bystander", 1);
        let node = siltlog.serve(flags);
        Self { bystander: Wire::connect(node.address()), node, stored: 0, _store: store }
    }

    fn connect(&self) -> Wire {
        Wire::connect(self.node.address())
    }

    fn assert_unharmed(&mut self) {
        assert_eq!(self.bystander.produce("bystander", batch(&"v".repeat(100_000))).base_offset, self.stored);
        self.stored += 1;
        assert!(!self.node.log().contains("panicked"));
    }
}

#[test]
fn absurd_sizes_and_counts_close_the_connection_and_the_log_says_why() {
    let mut harness = Harness::new(&[]);
    let framed = |frame: Vec<u8>| [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat();
    let metadata = |version, body: &[u8]| framed([&wire::header(ApiKey::Metadata as i16, version)[..], body].concat());
    let many_names = [&300_000u32.to_be_bytes()[..], &[0; 600_000]].concat();
    let cases = [
        (i32::MAX.to_be_bytes().to_vec(), "a request of 2147483647 bytes"),
        ((-5i32).to_be_bytes().to_vec(), "a request of -5 bytes"),
        (framed(vec![0, 3]), "a request of 2 bytes"),
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "spoke HTTP"),
        (framed(wire::header(9999, 0)), "API key 9999"),
        (metadata(1, &i32::MAX.to_be_bytes()), "counts 2147483647 elements"),
        (metadata(12, b"\0\xff\xff\xff\xff\x0f"), "counts 4294967294 elements"),
        (metadata(1, &many_names), "limit of 250000 elements"),
        (metadata(1, &[0, 0]), "cut short"),
    ];
    for (bytes, cause) in cases {
        let mut wire = harness.connect();
        wire.write(&bytes);
        assert_eq!(wire.read_frame(), None, "{cause}");
        wait_until(cause, || harness.node.log().contains(cause));
        harness.assert_unharmed();
    }
}

#[test]
fn no_truncated_or_mangled_request_harms_the_node() {
    let mut harness = Harness::new(&["--default-partitions", "3", "--no-auto-create", "--group-initial-delay", "0s"]);
    let sample_source = Harness::new(&["--default-partitions", "3", "--group-initial-delay", "0s"]);
    let mut rng = StdRng::seed_from_u64(1);
    let mut answered = 0;
    for SentRequest { frame, .. } in ApiSweep::run(sample_source.node.address()).sent {
        // An absurd count, in either encoding, is written at each position where a count could lie.
        let absurd = (8..frame.len().min(90)).map(|at| {
            let count: &[u8] = if rng.random() { b"\x7f\xff\xff\xff" } else { b"\xff\xff\xff\xff\x07" };
            [&frame[..at], count, frame.get(at + rng.random_range(1..5)..).unwrap_or_default()].concat()
        });
        let truncated = (8..frame.len()).step_by(7).map(|len| frame[..len].to_vec());
        for mangled in absurd.chain(truncated) {
            let mut wire = harness.connect();
            wire.write_frame(&mangled);
            wire.stop_writing();
            answered += usize::from(wire.read_frame().is_some());
        }
        harness.assert_unharmed();
    }
    assert!(answered > 100, "the mangled requests never reached a handler");
}

#[test]
fn requests_that_are_announced_and_never_sent_hold_nobody_up() {
    let mut harness = Harness::new(&["--memory", "16MiB"]);
    let stalled = [100, 100, 100, 100_000].map(|sent_bytes| {
        let mut wire = harness.connect();
        wire.write(&[&(100u32 << 20).to_be_bytes()[..], &vec![0; sent_bytes]].concat());
        wire
    });
    harness.assert_unharmed();
    assert!(stalled.into_iter().all(|mut wire| wire.read_frame().is_none()));
    harness.assert_unharmed();
}

#[test]
fn large_requests_that_wait_behind_their_clients_own_long_poll_hold_nobody_up() {
    let mut harness = Harness::new(&["--memory", "16MiB"]);
    let mut waiting = [(); 4].map(|()| harness.connect());
    for wire in &mut waiting {
        wire.send(&wire::fetch("bystander", &[(0, 0)]).with_min_bytes(i32::MAX).with_max_wait_ms(300_000), wire::FETCH);
        // DeleteTopics must run alone, so it waits for the fetch. The small produce request makes the node read on to
        // the large one.
        wire.send(&DeleteTopicsRequest::default().with_topic_names(vec![wire::name("absent")]), 4);
        for value in ["small".to_owned(), "x".repeat(900_000)] {
            wire.send(&wire::produce("absent", &[(0, batch(&value))]), wire::PRODUCE);
        }
    }
    (0..3).for_each(|_| harness.assert_unharmed());
}

#[test]
fn a_bad_crc_or_a_decompression_bomb_is_refused_and_nothing_of_it_is_stored() {
    let mut harness = Harness::new(&[]);
    let mut wire = harness.connect();
    let mut garbled = batch("value").to_vec();
    *garbled.last_mut().unwrap() ^= 1;
    assert_eq!(wire.produce("bystander", garbled.into()).error_code, Code::CorruptMessage.code());
    assert_eq!(wire.produce("bystander", batch("value").slice(..65)).error_code, Code::InvalidRecord.code());

    let zeros = vec![0; MAX_DECOMPRESSED_BYTES / 8];
    let bomb = batch_of(&[(1, &zeros[..]); 9], Codec::Zstd, None);
    assert!(bomb.len() < 100_000);
    let response = wire.produce("bystander", bomb);
    assert_eq!(response.error_code, Code::MessageTooLarge.code());
    assert!(response.error_message.unwrap().contains("decompresses to more than"));
    harness.assert_unharmed();
}

#[test]
fn consumers_that_leave_their_responses_unread_give_way_to_one_that_reads() {
    let mut harness = Harness::new(&["--memory", "16MiB"]);
    (0..30).for_each(|_| harness.assert_unharmed());
    let everything = wire::fetch("bystander", &[(0, 0)]);
    let _idle: Vec<_> = (0..30)
        .map(|_| {
            let mut wire = harness.connect();
            // These responses fill the socket's buffers, so that one is left in the node's memory.
            (0..200).for_each(|_| wire.send(&everything, wire::FETCH));
            wire
        })
        .collect();
    wait_until("an idle consumer is dropped", || {
        assert!(!harness.bystander.fetch("bystander", 0).records.unwrap().is_empty());
        harness.node.log().contains("it is not reading its answer")
    });
}
