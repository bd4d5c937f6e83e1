//! What S3 would charge for: the requests of a flush, a replay and an idle node, counted at the proxy, and the estimate.

use std::collections::BTreeSet;
use std::time::Instant;

use bytes::Bytes;
use rand::prelude::*;
use serde_json::Value;
use siltlog_rig::{Kind, Request, Siltlog, Store, Tool, skipped_without, wait_until};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{PRODUCE, Wire, batch_of, produce};

const NO_COMPACTOR: &[&str] = &["--roles", "writer,reader", "--flush-interval", "10ms"];

/// The different requests of a kind for keys in a folder. On a busy machine a stalled one is sent twice, and counts once.
fn count(store: &Store, kind: Kind, folder: &str) -> usize {
    const MAX_HEDGES: usize = 3;
    let requests = store.proxy().requests().into_iter().filter(|one| one.kind == kind && one.key.starts_with(folder));
    let all = Vec::from_iter(requests.map(|request| (request.key, request.range)));
    let different = BTreeSet::from_iter(&all).len();
    assert!(all.len() <= different + MAX_HEDGES, "requests were repeated: {all:?}");
    different
}

fn random_batch(size_bytes: usize, seed: u64) -> Bytes {
    let mut value = vec![0; size_bytes];
    StdRng::seed_from_u64(seed).fill_bytes(&mut value);
    batch_of(&[(1000, &value)], Codec::None, None)
}

#[test]
fn a_flush_is_one_put_whatever_its_partitions_and_two_if_it_is_large() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 2400);
    let node = siltlog.serve(NO_COMPACTOR);
    let mut wire = Wire::connect(node.address());
    wire.produce("t", random_batch(1, 0));

    for (partitions, batch_bytes, segments) in [(1, 100, 0), (24, 20_000, 0), (2400, 100, 0), (24, 100_000, 10)] {
        let batch = random_batch(batch_bytes, 1);
        let request = produce("t", &Vec::from_iter((0..partitions).map(|index| (index, batch.clone()))));
        store.proxy().clear();
        for _ in 0..10 {
            assert_eq!(wire.call(&request, PRODUCE).responses[0].partition_responses[0].error_code, 0);
        }
        let puts = ["manifest/commits/", "segments/", ""].map(|folder| count(&store, Kind::Put, folder));
        assert_eq!(puts, [10, segments, 10 + segments], "for {partitions} batches of {batch_bytes} bytes");
    }
}

#[test]
fn a_replay_reads_sealed_records_once_and_five_blocks_to_a_get() {
    const BATCHES: i64 = 60;
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut node = siltlog.serve(NO_COMPACTOR);
    let mut wire = Wire::connect(node.address());
    (0..BATCHES).for_each(|seed| assert_eq!(wire.produce("t", random_batch(1_000_000, seed as u64)).error_code, 0));
    node.terminate();
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();

    let reader = siltlog.serve(&["--roles", "reader"]);
    let replay = || {
        store.proxy().clear();
        let mut wire = Wire::connect(reader.address());
        (0..BATCHES).for_each(|offset| assert!(wire.fetch("t", offset).records.unwrap().len() > 1_000_000));
        count(&store, Kind::Get, "segments/")
    };
    // The footer, two fetches before read-ahead begins, and the rest.
    assert_eq!([replay(), replay()], [1 + 2 + 58usize.div_ceil(5), 0]);
}

#[test]
fn an_idle_node_only_looks_for_the_next_commit() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 24);
    let node = siltlog.serve(&["--compact-interval", "100ms"]);
    Wire::connect(node.address()).produce("t", random_batch(100, 0));
    let proxy = store.proxy();
    let has_polled = |times| proxy.tally(Kind::Get).requests >= times;
    let is_poll = |request: &Request| matches!(request.kind, Kind::Get | Kind::Head) && request.status == Some(404);
    wait_until("the record is sealed, and the node has come to rest", || {
        let requests = proxy.requests();
        let last = Vec::from_iter(requests.iter().rev().take(8));
        !store.list("segments").is_empty() && last.into_iter().all(is_poll)
    });

    let began = Instant::now();
    proxy.clear();
    wait_until("it has polled three times more", || has_polled(3));
    let requests = proxy.requests();
    assert!(requests.iter().all(is_poll), "{requests:?}");
    // A slow machine makes fewer, never more.
    assert!(requests.len() as u64 <= 2 * (began.elapsed().as_secs() + 2), "{requests:?}");
}

#[test]
fn an_estimate_needs_no_store_and_follows_its_flags() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let orders = ["cost", "--estimate", "--rate", "4.5MB/s", "--retention", "14d"];
    let run = |flags: &[&str]| siltlog.run(&[&orders, flags].concat());
    let figure = |flags: &[&str], pointer: &str| {
        let estimate: Value = serde_json::from_str(&run(&[flags, &["--json"]].concat()).success()).unwrap();
        estimate.pointer(pointer).and_then(Value::as_f64).unwrap()
    };

    assert_eq!(figure(&[], "/kafka/stored_bytes"), 3.0 * 4.5e6 * 14.0 * 86_400.0);
    assert!((5.44e12..5.46e12).contains(&figure(&[], "/stored_bytes")));
    assert!((0.54e12..0.55e12).contains(&figure(&["--stored-ratio", "0.1"], "/stored_bytes")));
    let writes = |interval| figure(&["--flush-interval", interval], "/writes_per_second");
    assert!((10.0..12.0).contains(&writes("100ms")) && (4.0..6.0).contains(&writes("250ms")));
    assert!(writes("0s") < 14.0, "S3 takes no more commits than that");
    for more in [["--readers", "2"], ["--replays", "3"], ["--read-price", "1"]] {
        assert!(figure(&more, "/dollars_per_month") > figure(&[], "/dollars_per_month"), "{more:?}");
    }
    assert!(figure(&["--flush-interval", "1s", "--writers", "3"], "/writes_per_second") > writes("1s") + 0.5);
    let free = ["--storage-price", "0", "--write-price", "0", "--read-price", "0"];
    assert_eq!(figure(&free, "/dollars_per_month"), 0.0);
    assert!(run(&[]).success().contains("14.9 TiB"));
    assert_eq!(store.list(""), [""; 0]);

    let note = |rate: &str| siltlog.run(&["cost", "--estimate", "--retention", "1h", "--rate", rate]).stderr;
    assert!(note("100KB").contains("With --flush-interval 250ms"));
    assert!(!note("100MB").contains("--flush-interval"), "its flushes are full before they are due");
    assert_eq!(note("86.4GB/day"), note("1MB/s"));
    assert!(note("4,5MB").contains("1TB/day") && note("1MB/week").contains("1TB/day"));

    siltlog.run(&orders[..4]).assert_fails(2, "--retention");
    siltlog.run(&["cost", "--rate", "1MB"]).assert_fails(2, "--estimate");
    siltlog.run(&["cost", "--writers", "2"]).assert_fails(2, "--estimate");
    siltlog.run(&[&orders[..5], &["forever"]].concat()).assert_fails(2, "such as 1y");
    siltlog.run(&["cost", "--estimate", "--retention", "1d", "--rate", "0"]).assert_fails(2, "at least 1 B");
    siltlog.run(&["cost", "--estimate", "--retention", "1d", "--rate", "100Mb/s"]).assert_fails(2, "not bits");
    run(&["--stored-ratio", "NaN"]).assert_fails(2, "up to 1");
}
