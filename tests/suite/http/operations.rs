//! Tests the health probes, the metrics, the logs and the OpenAPI document.

use std::collections::BTreeMap;

use serde_json::Value;
use siltlog_rig::{
    Faults, Http, Process, RequestKind, Store, Tool, heavy_test_lock, python, skipped_without, wait_for, wait_until,
};

use super::{RECORDS, TestEnv, numbered};
use crate::wire::{Wire, batch};

/// Parses `/metrics` with Prometheus's own parser. The keys read `name{label=value,…}`, without the prefix `siltlog_`.
fn scrape(http: &Http) -> BTreeMap<String, f64> {
    let page = http.get("/metrics");
    assert_eq!(page.status, 200);
    serde_json::from_str(&Process::run(&mut python("metrics.py"), page.body).success()).unwrap()
}

#[test]
fn metrics_count_what_was_done_and_store_requests_as_the_proxy_does() {
    if skipped_without(&[Tool::Python, Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (node_proxy, siltlog) = (store.another_proxy(), siltlog_rig::Siltlog::new(crate::BINARY, &store));
    siltlog.create_topic("t", 2);
    siltlog.run_with_input(&["produce", "t", "-p", "1"], "before\n".repeat(10)).success();
    let node = siltlog.through_proxy(&node_proxy).serve(&["--compact-interval", "200ms", "--gc-grace", "0s"]);
    let http = node.http();
    http.post(RECORDS, numbered(0..6, 2)).ok();
    // This request is too large to be inlined in a commit.
    http.post(RECORDS, format!("{{\"partition\":0,\"value\":\"{}\"}}", "x".repeat(900_000)).repeat(4)).ok();
    http.post(RECORDS, "{").assert_problem(400, "");
    assert_eq!(Wire::connect(node.address()).produce("t", batch("by kafka")).error_code, 0);
    http.get("/v1/topics/t/partitions/1/records").ok();
    let group = "g\"\\{}";
    siltlog.run(&["group", "reset", group, "--topic", "t", "--to", "2", "--yes"]).success();
    siltlog.run(&["topic", "trim", "t", "--before", "3", "--yes"]).success();

    let lost = format!("group_lost_records{{group={group}}}");
    let kinds = [
        ("PUT", RequestKind::Put),
        ("GET", RequestKind::Get),
        ("HEAD", RequestKind::Head),
        ("LIST", RequestKind::List),
        ("DELETE", RequestKind::Delete),
    ];
    let metrics = wait_for("the node has sealed, and has no request under way", || {
        let before = kinds.map(|(_, kind)| node_proxy.totals(kind));
        let page = http.get("/metrics").body;
        let counted = |what: &str, name: &str| {
            let series = format!("siltlog_store_{what}_total{{kind=\"{name}\"}} ");
            page.lines().find_map(|line| line.strip_prefix(&series)?.parse::<u64>().ok())
        };
        let agree =
            kinds.iter().zip(before).all(|((name, _), tally)| counted("requests", name) == Some(tally.requests));
        let is_busy = before.iter().all(|tally| tally.requests > 0 || tally.bytes == 0) && before[4].requests > 0;
        (agree && is_busy && counted("bytes", "PUT") == Some(before[0].bytes))
            .then(|| scrape(&http))
            .filter(|all| all.get(&lost) == Some(&2.0))
    });
    for (series, value) in [
        ("produce_records_total{door=http}", 10.0),
        ("produce_records_total{door=kafka}", 1.0),
        ("produce_seconds_count{door=kafka}", 1.0),
        ("topic_partitions{topic=t}", 2.0),
        ("partition_start_offset{partition=1,topic=t}", 3.0),
        ("partition_end_offset{partition=1,topic=t}", 13.0),
        (&format!("group_partition_margin_records{{group={group},partition=1,topic=t}}"), 0.0),
        ("http_requests_total{route=/v1/topics/{topic}/records,status=400}", 1.0),
        ("sequencer{}", 1.0),
    ] {
        assert_eq!(metrics.get(series), Some(&value), "{series} in {metrics:#?}");
    }
    for series in [
        "commits_total{}",
        "fetch_bytes_total{door=http}",
        "compactor_last_success_timestamp_seconds{}",
        "topic_stored_bytes{topic=t}",
        "partition_produced_bytes_total{partition=0,topic=t}",
        &format!("group_lag_records{{group={group}}}"),
    ] {
        assert!(metrics.get(series).is_some_and(|value| *value > 0.0), "{series} in {metrics:#?}");
    }
    let manual = include_str!("../../../docs/metrics.md");
    for series in metrics.keys() {
        let name = series.split('{').next().unwrap();
        let name = ["_bucket", "_sum", "_count"].iter().find_map(|part| name.strip_suffix(part)).unwrap_or(name);
        assert!(manual.contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
    }
}

#[test]
fn series_per_partition_stop_at_their_cap_and_say_how_many_are_left_out() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let env = TestEnv::on(Store::directory(), 30, &["--metrics-partitions", "8"]);
    env.http.post(RECORDS, numbered(0..30, 30)).ok();
    env.run("group reset g --topic t --to start --yes");
    let metrics = wait_for("it knows the group", || {
        Some(scrape(&env.http)).filter(|all| all.contains_key("group_members{group=g}"))
    });
    let count = |name: &str| metrics.keys().filter(|series| series.starts_with(name)).count();
    assert_eq!((count("partition_end_offset{"), count("group_partition_lag_records{")), (8, 8));
    assert_eq!(
        ["partitions_left_out{of=topics}", "partitions_left_out{of=groups}", "group_lag_records{group=g}"]
            .map(|series| metrics[series]),
        [22.0, 22.0, 30.0]
    );
}

#[test]
fn readiness_follows_the_bucket_and_liveness_does_not() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let env = TestEnv::on(Store::proxied(), 1, &[]);
    let status = |path: &str| env.http.get(path).status;
    assert_eq!(status("/readyz"), 200);
    env.store.proxy().inject(Faults { outage: true, ..Faults::default() });
    env.http.get("/readyz").assert_problem(503, "store");
    env.http.get("/v1/overview").assert_problem(503, "");
    assert_eq!((status("/healthz"), status("/metrics")), (200, 200));

    env.store.proxy().inject(Faults { deny_writes: true, ..Faults::default() });
    let pending = env.http.begin("POST", RECORDS, numbered(0..1, 1)).unwrap();
    wait_until("it says that it cannot write", || env.http.get("/readyz").body.contains("commits do not land"));
    env.store.proxy().clear_faults();
    wait_until("it is ready again", || status("/readyz") == 200);
    drop(pending);
}

#[test]
fn a_compactor_alone_serves_probes_and_metrics() {
    let env = TestEnv::new(1);
    let mut compactor = env.siltlog.serve_compactor(&[]);
    let http = Http::new(compactor.wait_for_line(0).rsplit(' ').next().unwrap());
    assert_eq!(http.get("/readyz").status, 200);
    wait_until("it has made a pass", || {
        http.get("/metrics").body.contains("\nsiltlog_compactor_last_success_timestamp_seconds 1")
    });
}

#[test]
fn with_json_logs_every_line_is_an_object() {
    let mut env = TestEnv::on(Store::directory(), 1, &["--log-format", "json"]);
    Wire::connect(env.node.address()).write(b"GET / HTTP/1.1\r\n\r\n");
    wait_until("it has logged the stray request", || env.node.log().contains("WARN"));
    assert!(env.node.terminate().success());
    for line in env.node.log().lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        assert!(["timestamp", "level", "message"].iter().all(|field| entry[field].is_string()), "{line}");
    }
}

#[test]
fn schemathesis_finds_no_server_error_and_no_undocumented_response() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let _turn = heavy_test_lock();
    let env = TestEnv::new(1);
    let mut check = python("conformance.py");
    let outcome = Process::run(check.arg(env.node.http_address()).current_dir(env.store.scratch()), []);
    assert!(outcome.status.success(), "{}{}", outcome.stdout, outcome.stderr);
    assert!(!env.node.log().contains("panicked"));
    env.run("verify --deep");
}
