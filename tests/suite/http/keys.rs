//! Tests finding records by key, with `siltlog consume --key`, a search and a tail, in history that has key indexes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use siltlog_rig::{Process, RequestKind, Store, Tool, skipped_without};

use super::{RECORDS, TestEnv, number_in, numbers_in};
use crate::registry::{Registry, record};

const NO_COMPACTOR: [&str; 2] = ["--roles", "writer,reader"];

/// Stores a record for each number `n`, with the key `k` and `n % 10`, at `n` seconds into 2026.
fn produce(env: &TestEnv, numbers: std::ops::Range<u64>) {
    let record = |n| json!({"key": format!("k{}", n % 10), "timestamp": 1_767_225_600_000 + n * 1000, "value": n});
    env.http.post(RECORDS, json!(Vec::from_iter(numbers.map(record))).to_string()).ok();
}

fn sorted(numbers: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort_unstable();
    numbers
}

fn consume(env: &TestEnv, flags: &str) -> Vec<u64> {
    sorted(env.run(&format!("consume t {flags}")).lines().map(|line| line.parse().unwrap()))
}

fn tail(env: &TestEnv, query: &str) -> Vec<u64> {
    let events = env.http.events(&format!("/v1/topics/t/tail?from=start&wait=0s&{query}"));
    sorted(events.filter_map(|event| Some(number_in(&serde_json::from_str(&event.data?).unwrap()))))
}

fn search(env: &TestEnv, form: Value) -> Vec<u64> {
    numbers_in(&env.http.post("/v1/topics/t/search", form.to_string()).ok())
}

#[test]
fn a_key_is_found_in_every_partition_that_has_held_it_and_in_fresh_records() {
    let env = TestEnv::on(Store::directory(), 2, &NO_COMPACTOR);
    produce(&env, 0..20);
    env.run("compact --gc-grace 0s");
    env.run("topic alter t -p 7");
    produce(&env, 20..40);
    env.http.post(RECORDS, r#"{"key": "k3", "partition": 6, "timestamp": 1767225640000, "value": 40}"#).ok();
    env.run("compact --gc-grace 0s");
    produce(&env, 41..50);

    let all = [3, 13, 23, 33, 40, 43];
    assert_eq!(consume(&env, "--key k3"), all);
    assert_eq!(tail(&env, "key=k3"), all);
    assert_eq!(search(&env, json!({"key": "k3", "order": "oldest"})), all);
    assert_eq!(search(&env, json!({"key": "k3", "text": "3", "limit": 2})), [43, 40]);
    assert_eq!(consume(&env, "--key k3 --from 2026-01-01T00:00:13Z --until 2026-01-01T00:00:40Z"), [13, 23, 33]);
    assert_eq!(consume(&env, "--key k3 -n 2").len(), 2);
    assert!(consume(&env, "--key k").is_empty() && tail(&env, "key=k").is_empty());

    let mut follower = Process::spawn(&mut env.siltlog.command(&["consume", "t", "--key", "k3", "-f", "-n", "7"]));
    follower.wait_for_line(5);
    env.run("topic alter t -p 8");
    env.http
        .post(RECORDS, r#"[{"key": "k4", "partition": 7, "value": 1}, {"key": "k3", "partition": 7, "value": 99}]"#)
        .ok();
    assert_eq!(follower.finish().success().lines().last(), Some("99"));
}

#[test]
fn last_counts_only_the_records_that_have_the_key() {
    let env = TestEnv::on(Store::directory(), 1, &NO_COMPACTOR);
    produce(&env, 0..40);
    env.run("compact --gc-grace 0s");
    produce(&env, 40..50);
    assert_eq!(consume(&env, "--key k3 --last 3"), [23, 33, 43]);
    assert_eq!(consume(&env, "--key k3 --last 9 -n 2"), [3, 13]);
    assert_eq!(consume(&env, "--key k3 --last 1 --until 2026-01-01T00:00:30Z"), [23]);
}

#[test]
fn a_key_is_found_by_its_json_or_in_hex_and_a_registry_that_is_down_is_an_error() {
    let env = TestEnv::on(Store::directory(), 1, &NO_COMPACTOR);
    Registry(env.http.clone()).register("t-key", record(&["n"]));
    let keys: [&[u8]; 3] = [b"\0\0\0\0\x01\x0e", b"\0\0\0\0\x01\x10", b"\xff\0A"];
    let records = keys.iter().zip(0..).map(|(key, n)| json!({"key_base64": BASE64_STANDARD.encode(key), "value": n}));
    env.http.post(RECORDS, json!(Vec::from_iter(records)).to_string()).ok();
    env.run("compact --gc-grace 0s");

    assert_eq!(consume(&env, r#"--key {"n":8}"#), [1]);
    assert!(env.run(r#"consume t --key {"n":7} --decode --format json"#).contains(r#""key":{"n":7}"#));
    assert_eq!(search(&env, json!({"key": r#"{"n": 8}"#})), [1]);
    assert_eq!(consume(&env, "--key ff0041 --hex"), [2]);
    assert_eq!(consume(&env, "--key 00000000010e --hex"), [0]);
    assert!(consume(&env, "--key ff0041").is_empty());
    env.siltlog.run(&["consume", "t", "--hex"]).assert_fails(2, "--key");

    let url = format!("http://{}/registry", env.node.http_address());
    assert_eq!(consume(&env, &format!(r#"--key {{"n":8}} --registry {url}"#)), [1]);
    drop(env.node);
    let outcome = env.siltlog.run(&["consume", "t", "--key", r#"{"n":8}"#, "--registry", &url]);
    outcome.assert_fails(1, "cannot read schemas from the registry");
}

#[test]
fn the_command_a_search_and_a_tail_each_read_a_small_part_of_the_topic() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let env = TestEnv::on(Store::proxied(), 1, &NO_COMPACTOR);
    let line = |n: u64| {
        let padding = String::from_iter((1..50).map(|at| format!("{:x}", (n + at).wrapping_pow(13))));
        format!("{}\n", json!({"key": format!("k{n}"), "value": n, "headers": [{"key": "padding", "value": padding}]}))
    };
    env.siltlog
        .run_with_input(&["produce", "t", "--format", "json"], String::from_iter((0..40_000).map(line)))
        .success();
    env.run("compact --gc-grace 0s");
    let stored_bytes = env.store.size_bytes("segments");
    let look_ups: [&dyn Fn() -> Vec<u64>; 3] =
        [&|| consume(&env, "--key k9000"), &|| search(&env, json!({"key": "k19000"})), &|| tail(&env, "key=k29000")];
    for (look_up, number) in look_ups.into_iter().zip([9000, 19_000, 29_000]) {
        env.store.proxy().clear();
        assert_eq!(look_up(), [number]);
        let read_bytes = env.store.proxy().totals(RequestKind::Get).bytes;
        assert!(read_bytes < stored_bytes / 5, "{read_bytes} of {stored_bytes} bytes were read for {number}");
    }
}
