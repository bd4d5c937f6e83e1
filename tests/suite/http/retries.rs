//! Tests idempotency keys, and what a client is told when the store fails.

use std::thread;

use serde_json::json;
use siltlog_rig::{Fault, Faults, Store, Tool, skipped_without, wait_for, wait_until};

use super::{RECORDS, TestEnv, numbered};

const BODY: &str =
    r#"[{"key":"a","value":"1"},{"value":"2"},{"key":"b","value":"3"},{"key":"a","value":"4"},{"value":"5"}]"#;

#[test]
fn an_idempotency_key_gets_the_same_response_at_any_writer_whatever_has_happened_since() {
    let mut env = TestEnv::new(5);
    env.http.post(RECORDS, numbered(0..7, 5)).ok();
    let first = env.http.with_header("idempotency-key", "k").post(RECORDS, BODY);
    assert!(first.status == 200 && !first.headers.contains_key("idempotent-replayed"));
    env.node.kill();
    env.run("topic alter t -p 9");
    env.run("compact --gc-grace 0s");

    let other = env.siltlog.serve(&[]);
    let keyed = other.http().with_header("idempotency-key", "k");
    let again = keyed.post(RECORDS, BODY);
    assert_eq!((again.ok(), &*again.headers["idempotent-replayed"]), (first.ok(), "true"));
    keyed.post(RECORDS, BODY.replace('5', "6")).assert_problem(422, "another body");
    assert_eq!(env.consume("t").len(), 12);

    keyed.post("/v1/topics/u/records", BODY).ok();
    assert_eq!(env.consume("u").len(), 5, "each topic has its own keys");
    other.http().with_header("idempotency-key", &"k".repeat(256)).post(RECORDS, BODY).assert_problem(422, "255");
}

#[test]
fn a_recreated_topic_does_not_inherit_the_idempotency_keys_of_the_old_one() {
    let env = TestEnv::new(1);
    for _ in 0..3 {
        env.http.with_header("idempotency-key", "k").post(RECORDS, BODY).ok();
        assert_eq!(env.end_offsets(), [5]);
        env.run("topic delete t --yes");
        env.siltlog.create_topic("t", 1);
    }
}

#[test]
fn duplicates_that_race_through_two_writers_are_stored_once() {
    let env = TestEnv::new(3);
    let other = env.siltlog.serve(&[]);
    for round in 0..20 {
        let clients = [env.http.clone(), other.http(), env.http.clone(), other.http()];
        let pending = clients
            .map(|http| http.with_header("idempotency-key", &round.to_string()).begin("POST", RECORDS, BODY).unwrap());
        let responses = pending.map(|pending| pending.response().unwrap());
        assert!(responses.iter().all(|response| response.ok() == responses[0].ok()), "{responses:?}");
        assert_eq!(
            responses.iter().filter(|response| !response.headers.contains_key("idempotent-replayed")).count(),
            1
        );
    }
    assert_eq!(env.consume("t").len(), 100);
}

#[test]
fn a_request_whose_writer_died_before_answering_is_stored_once_by_its_retry() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let mut env = TestEnv::on(Store::proxied(), 3, &[]);
    env.http.post(RECORDS, numbered(0..3, 3)).ok();
    env.store.proxy().inject(Faults { lose_put_replies: 1.0, ..Faults::default() });
    let pending = env.http.with_header("idempotency-key", "k").begin("POST", RECORDS, BODY).unwrap();
    wait_until("its commit is stored", || env.store.proxy().fault_count(Fault::ReplyLost) > 0);
    env.node.kill();
    drop(pending);
    env.store.proxy().clear_faults();
    env.node.restart();
    let again = env.node.http().with_header("idempotency-key", "k").post(RECORDS, BODY);
    assert_eq!((again.status, &*again.headers["idempotent-replayed"], env.consume("t").len()), (200, "true", 8));
}

#[test]
fn with_the_store_gone_a_full_node_says_when_to_retry_and_retries_store_each_request_once() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let env = TestEnv::on(Store::proxied(), 1, &["--memory", "128MiB"]);
    env.http.post(RECORDS, numbered(0..1, 1)).ok();
    let body = format!("{}\n", json!({"value": "x".repeat(500_000)})).repeat(16);
    let post = |n: usize| env.http.with_header("idempotency-key", &n.to_string()).post(RECORDS, &body);
    env.store.proxy().inject(Faults { outage: true, ..Faults::default() });
    let responses = thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5, 6, 7].map(|n| scope.spawn(move || post(n))).map(|handle| handle.join().unwrap())
    });
    assert!(responses.iter().any(|response| response.status == 429), "{responses:?}");
    for response in &responses {
        match response.status {
            429 | 503 => assert!(response.headers["retry-after"].parse::<u32>().is_ok()),
            _ => drop(response.assert_problem(504, "")),
        }
    }
    env.store.proxy().clear_faults();
    for n in 0..8 {
        wait_for("the retry is accepted", || Some(post(n)).filter(|response| response.status == 200));
    }
    assert_eq!(env.end_offsets(), [1 + 8 * 16]);
}
