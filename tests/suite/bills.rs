//! Tests of what S3 would charge. They count the requests of a flush, a replay and an idle node at the proxy, and check
//! the cluster's bill, storage classes and `cost --estimate`.

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use rand::prelude::*;
use serde_json::{Value, json};
use siltlog_rig::{Http, Process, Request, RequestKind, Siltlog, Store, Tool, skipped_without, wait_for, wait_until};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{PRODUCE, Wire, batch_of, produce};

const NO_COMPACTOR: &[&str] = &["--roles", "writer,reader", "--flush-interval", "10ms"];

/// Counts the distinct requests of a kind for keys in a folder. On a busy machine a stalled request is hedged, and the
/// two attempts count once.
fn count_requests(store: &Store, kind: RequestKind, folder: &str) -> usize {
    const MAX_HEDGES: usize = 3;
    let requests =
        store.proxy().requests().into_iter().filter(|request| request.kind == kind && request.key.starts_with(folder));
    let all = Vec::from_iter(requests.map(|request| (request.key, request.range)));
    let distinct = BTreeSet::from_iter(&all).len();
    assert!(all.len() <= distinct + MAX_HEDGES, "requests were repeated: {all:?}");
    distinct
}

fn random_batch(size_bytes: usize, seed: u64) -> Bytes {
    let mut value = vec![0; size_bytes];
    StdRng::seed_from_u64(seed).fill_bytes(&mut value);
    batch_of(&[(1000, &value)], Codec::None, None)
}

#[test]
fn a_flush_costs_one_put_for_any_number_of_partitions_and_two_if_it_is_large() {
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
        let puts =
            ["manifest/commits/", "segments/", ""].map(|folder| count_requests(&store, RequestKind::Put, folder));
        assert_eq!(puts, [10, segments, 10 + segments], "for {partitions} batches of {batch_bytes} bytes");
    }
}

#[test]
fn a_replay_reads_sealed_records_once_with_five_blocks_per_get() {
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
        count_requests(&store, RequestKind::Get, "segments/")
    };
    // The first replay reads the footer, one block for each of the two fetches before read-ahead begins, and then five
    // blocks per GET. The second is served from the cache.
    assert_eq!([replay(), replay()], [1 + 2 + 58usize.div_ceil(5), 0]);
}

#[test]
fn an_idle_node_only_polls_for_the_next_commit() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 24);
    let node = siltlog.serve(&["--compact-interval", "100ms"]);
    Wire::connect(node.address()).produce("t", random_batch(100, 0));
    let proxy = store.proxy();
    let has_polled = |times| proxy.totals(RequestKind::Get).requests >= times;
    let is_poll =
        |request: &Request| matches!(request.kind, RequestKind::Get | RequestKind::Head) && request.status == Some(404);
    wait_until("the record is sealed, and the node is idle", || {
        let requests = proxy.requests();
        let last = Vec::from_iter(requests.iter().rev().take(8));
        !store.list("segments").is_empty() && last.into_iter().all(is_poll)
    });

    let began = Instant::now();
    proxy.clear();
    wait_until("the node has polled three more times", || has_polled(3));
    let requests = proxy.requests();
    assert!(requests.iter().all(is_poll), "{requests:?}");
    // This bound is safe on a slow machine, which polls less often and never more.
    assert!(requests.len() as u64 <= 2 * (began.elapsed().as_secs() + 2), "{requests:?}");
}

/// Connects to the HTTP address that a compactor prints when it starts.
fn http_of(compactor: &mut Process) -> Http {
    Http::new(compactor.wait_for_line(0).rsplit(' ').next().unwrap())
}

fn cost(siltlog: &Siltlog, flags: &[&str]) -> Value {
    serde_json::from_str(&siltlog.run(&[&["cost", "--json"], flags].concat()).success()).unwrap()
}

#[track_caller]
fn assert_near(figure: &Value, expected: f64) {
    assert!((figure.as_f64().unwrap() - expected).abs() <= expected * 1e-9, "{figure} is not {expected}");
}

#[expect(clippy::disallowed_methods, reason = "real processes begin a new bill by the real clock")]
fn today() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() / 86_400
}

#[test]
fn every_node_reports_the_same_bill_which_matches_minios_requests_and_the_cost_command() {
    // A new month would begin a new bill, so the test runs again if it crosses midnight.
    while !skipped_without(&[Tool::Minio]) && !check_bill_against_proxy(today()) {}
}

/// Compares each node's bill with the proxy's counts. Returns false if `day` ended before the comparison did.
fn check_bill_against_proxy(day: u64) -> bool {
    let store = Store::proxied();
    let (for_nodes, uncounted) = (Siltlog::new(BINARY, &store), store.another_proxy());
    let for_commands = for_nodes.through_proxy(&uncounted);
    for_commands.create_topic("t", 1);
    let mut nodes = ["writer", "writer", "reader"].map(|role| for_nodes.serve(&["--roles", role]));
    for (node, seed) in nodes[..2].iter().zip(0..) {
        let mut wire = Wire::connect(node.address());
        (0..5).for_each(|_| assert_eq!(wire.produce("t", random_batch(300_000, seed)).error_code, 0));
    }
    assert!(!Wire::connect(nodes[2].address()).fetch("t", 0).records.unwrap().is_empty());
    let mut compactor = for_nodes.serve_compactor(&["--compact-interval", "500ms"]);
    let at_compactor = http_of(&mut compactor);
    wait_until("the compactor has sealed everything", || {
        at_compactor.get("/metrics").body.contains("compactor_backlog_bytes 0\n")
    });

    let counted = |kinds: [RequestKind; 2]| kinds.map(|kind| store.proxy().totals(kind).requests).iter().sum::<u64>();
    // A node's counts reach the others within seconds, while idle nodes go on reading. So each bill should soon have
    // exactly the proxy's count of writes, and a count of reads between the proxy's earlier and later counts.
    let wait_for_full_bill = |http: &Http, listed: usize| {
        let earlier_reads = counted([RequestKind::Get, RequestKind::Head]);
        wait_for("the bill has all the requests", || {
            let mut overview = http.get("/v1/overview").ok();
            let (writes, reads) =
                (counted([RequestKind::Put, RequestKind::List]), counted([RequestKind::Get, RequestKind::Head]));
            let is_counted = |node: &Value| node["is_reachable"] == true && node["is_in_bill"] == true;
            let lists_all =
                overview["nodes"].as_array().is_some_and(|nodes| nodes.len() == listed && nodes.iter().all(is_counted));
            let bill = overview["bill"].take();
            let is_complete = bill["write_requests"] == writes
                && (earlier_reads..=reads).contains(&bill["read_requests"].as_u64().unwrap());
            (today() != day || (lists_all && is_complete)).then_some(bill)
        })
    };
    let all = [nodes[0].http(), nodes[1].http(), nodes[2].http(), at_compactor.clone()];
    let bills = all.each_ref().map(|http| wait_for_full_bill(http, 4));
    let bill = &bills[0];
    let [writes, reads] = ["write_requests", "read_requests"].map(|field| bill[field].as_f64().unwrap());
    assert_near(&bill["requests_so_far"], (writes * 0.005 + reads * 0.0004) / 1000.0);
    wait_until("the bill's storage agrees with `siltlog cost`", || {
        let total = cost(&for_commands, &[])["total"].take();
        assert!(total["stored_bytes"].as_u64().unwrap() > 3_000_000);
        let dollars = all[2].get("/v1/overview").ok()["bill"]["storage_per_month"].as_f64().unwrap();
        (dollars / total["dollars_per_month"].as_f64().unwrap() - 1.0).abs() < 1e-9
    });

    // The requests of nodes that have stopped stay in the bill, even at a node that starts later.
    assert!(compactor.terminate().success() && nodes[0].terminate().success());
    nodes[0].restart();
    assert!(nodes[1].terminate().success());
    assert!(nodes[2].terminate().success());
    let last = nodes[0].http();
    let later = wait_for_full_bill(&last, 1);
    wait_until("the bill lacks only the reads that the last node has made since it counted", || {
        let reads = last.get("/v1/overview").ok()["bill"]["read_requests"].as_u64().unwrap();
        today() != day || counted([RequestKind::Get, RequestKind::Head]) - reads <= 5
    });
    today() == day && {
        for other in bills.iter().chain([&later]) {
            assert_eq!(
                (&other["requests_since_ms"], &other["nodes_left_out"]),
                (&bill["requests_since_ms"], &json!(0))
            );
        }
        true
    }
}

#[test]
fn a_compactor_on_a_copy_of_the_store_stays_out_of_the_originals_nodes_and_bill() {
    let (store, copy) = (Store::directory(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let writer = siltlog.serve(&["--roles", "writer"]);
    siltlog.run_script(&format!("cp -R \"$SILTLOG_STORE\"/. '{}'", copy.url())).success();
    let mut copy_compactor = Siltlog::new(BINARY, &copy).serve_compactor(&[]);
    let nodes = |http: &Http| http.get("/v1/overview").ok()["nodes"].as_array().unwrap().clone();
    let at_copy_compactor = http_of(&mut copy_compactor);
    wait_until("the copy's compactor lists only itself", || nodes(&at_copy_compactor).len() == 1);

    let mut own = siltlog.serve_compactor(&[]);
    let own_id = nodes(&http_of(&mut own))[0]["id"].clone();
    wait_until("the writer lists its own compactor", || nodes(&writer.http()).iter().any(|node| node["id"] == own_id));
    assert_eq!(nodes(&writer.http()).len(), 2);
}

#[test]
#[ignore = "builds the released commit"]
fn beside_released_nodes_the_bill_says_that_it_leaves_them_out() {
    if skipped_without(&[Tool::Released]) {
        return;
    }
    let store = Store::directory();
    let (old, new) = (Siltlog::new(Tool::Released.home().join("siltlog"), &store), Siltlog::new(BINARY, &store));
    old.create_topic("t", 1);
    let nodes =
        [(&old, "writer"), (&old, "reader"), (&new, "writer")].map(|(siltlog, role)| siltlog.serve(&["--roles", role]));
    let mut compactor = new.serve_compactor(&[]);
    for http in [nodes[2].http(), http_of(&mut compactor)] {
        wait_until("the node reaches all four nodes, and its bill leaves out two", || {
            let overview = http.get("/v1/overview").ok();
            let reached = overview["nodes"].as_array().unwrap().iter().filter(|node| node["is_reachable"] == true);
            reached.count() == 4 && overview["bill"]["nodes_left_out"] == 2
        });
    }
    assert_eq!(Wire::connect(nodes[0].address()).produce("t", random_batch(1, 0)).error_code, 0);
    assert_eq!(nodes[0].http().get("/v1/overview").ok()["nodes"].as_array().unwrap().len(), 3);
    assert!(nodes.iter().all(|node| !node.log().contains("cannot work with")));
}

#[test]
fn cost_bills_a_class_for_its_minimum_time_and_prices_a_replay() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    // MinIO has only this class besides STANDARD, so the flags give it the prices and minimum time of GLACIER_IR.
    let script = "siltlog topic create t -c siltlog.storage.class=REDUCED_REDUNDANCY -c retention.ms=777600000
        head -c 300000 /dev/urandom | base64 | siltlog produce t; siltlog compact --gc-grace 0s";
    siltlog.run_script(script).success();
    let terms = [
        "--class-price=REDUCED_REDUNDANCY=0.004",
        "--minimum-time=REDUCED_REDUNDANCY=90d",
        "--retrieval-price=REDUCED_REDUNDANCY=0.03",
    ];
    let report = cost(&siltlog, &terms);
    let topic = &report["topics"][0];
    let gib = topic["stored_bytes"].as_f64().unwrap() / f64::from(1 << 30);
    // Records that are kept for 9 days are billed for 90.
    assert_near(&topic["dollars_per_month"], gib * 0.004 * 10.0);
    assert_near(&topic["early_deletion_dollars_per_month"], gib * 0.004 * 9.0);
    assert_near(&topic["retrieval_dollars"], gib * 0.03);
    let overhead = report["overhead"]["dollars_per_month"].as_f64().unwrap();
    assert_near(&report["total"]["dollars_per_month"], gib * 0.004 * 10.0 + overhead);
    assert!(siltlog.run(&[&["cost"][..], &terms].concat()).success().contains("$/REPLAY"));

    let reader = siltlog.serve(&["--roles", "reader"]);
    let bill = wait_for("the reader has listed the bucket", || {
        Some(reader.http().get("/v1/overview").ok()["bill"].take()).filter(|bill| bill["storage_listed_ms"].is_i64())
    });
    assert_near(&bill["storage_per_month"], cost(&siltlog, &[])["total"]["dollars_per_month"].as_f64().unwrap());
}

#[test]
fn cost_warns_of_a_class_that_costs_more_than_standard() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = "create() { siltlog topic create $1 -c siltlog.storage.class=GLACIER_IR -c $2; }
        create week retention.ms=604800000; create year retention.ms=31536000000; create keys cleanup.policy=compact
        create small retention.bytes=1000; seq 100 | siltlog produce small";
    siltlog.run_script(script).success();
    let stderr = siltlog.run(&["cost"]).stderr;
    for words in [
        "warning: for week, GLACIER_IR costs more than STANDARD: $0.0514 a GiB a month against $0.0230, since it bills 90d",
        "warning: for small, GLACIER_IR costs more than STANDARD",
        "note: for year, GLACIER_IR costs more than STANDARD if everything is read more than 0.63 times a month",
        "warning: GLACIER_IR bills 90d for each segment of keys that key compaction rewrites",
    ] {
        assert!(stderr.contains(words), "{stderr}");
    }
    siltlog.run(&["cost", "--minimum-time", "STANDARD=90d"]).assert_fails(2, "other than STANDARD");

    let estimate = |line: &str| {
        let flags =
            Vec::from_iter(["cost", "--json", "--estimate", "--rate", "1MB"].into_iter().chain(line.split(' ')));
        let outcome = siltlog.run(&flags);
        let warns = outcome.stderr.contains("warning");
        (serde_json::from_str::<Value>(&outcome.success()).unwrap()["dollars_per_month"].as_f64().unwrap(), warns)
    };
    for (load, costs_more) in
        [("--retention 7d", true), ("--retention 1y", false), ("--retention 1y --replays 1", true)]
    {
        let (dollars, warns) = estimate(&format!("{load} --storage-class GLACIER_IR"));
        assert_eq!((dollars > estimate(load).0, warns), (costs_more, costs_more), "{load}");
    }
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
    assert!((5.44e12..5.47e12).contains(&figure(&[], "/stored_bytes")));
    assert!((0.54e12..0.57e12).contains(&figure(&["--stored-ratio", "0.1"], "/stored_bytes")));
    let writes = |interval| figure(&["--flush-interval", interval, "--no-repack"], "/writes_per_second");
    assert!((10.0..12.0).contains(&writes("100ms")) && (4.0..6.0).contains(&writes("250ms")));
    assert!(writes("0s") < 14.0, "S3 takes no more commits than that");
    for more in [["--readers", "2"], ["--replays", "3"], ["--read-price", "1"]] {
        assert!(figure(&more, "/dollars_per_month") > figure(&[], "/dollars_per_month"), "{more:?}");
    }
    assert!(
        figure(&["--flush-interval", "1s", "--writers", "3", "--no-repack"], "/writes_per_second") > writes("1s") + 0.5
    );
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
