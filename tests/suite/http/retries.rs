//! Idempotency keys, and what a client is told when the store fails.

use std::thread;

use serde_json::json;
use siltlog_rig::{Fault, Faults, Store, Tool, skipped_without, wait_for, wait_until};

use super::{RECORDS, Site, numbered};

const BODY: &str =
    r#"[{"key":"a","value":"1"},{"value":"2"},{"key":"b","value":"3"},{"key":"a","value":"4"},{"value":"5"}]"#;

#[test]
fn a_key_gets_the_same_answer_at_any_writer_whatever_has_happened_since() {
    let mut site = Site::new(5);
    site.http.post(RECORDS, numbered(0..7, 5)).ok();
    let first = site.http.with("idempotency-key", "k").post(RECORDS, BODY);
    assert!(first.status == 200 && !first.headers.contains_key("idempotent-replayed"));
    site.node.kill();
    site.run("topic alter t -p 9");
    site.run("compact --gc-grace 0s");

    let other = site.siltlog.serve(&[]);
    let keyed = other.http().with("idempotency-key", "k");
    let again = keyed.post(RECORDS, BODY);
    assert_eq!((again.ok(), &*again.headers["idempotent-replayed"]), (first.ok(), "true"));
    keyed.post(RECORDS, BODY.replace('5', "6")).assert_problem(422, "another body");
    assert_eq!(site.consume("t").len(), 12);

    keyed.post("/v1/topics/u/records", BODY).ok();
    assert_eq!(site.consume("u").len(), 5, "each topic has its own keys");
    other.http().with("idempotency-key", &"k".repeat(256)).post(RECORDS, BODY).assert_problem(422, "255");
}

#[test]
fn a_key_is_new_to_a_topic_that_has_just_taken_anothers_name() {
    let site = Site::new(1);
    for _ in 0..3 {
        site.http.with("idempotency-key", "k").post(RECORDS, BODY).ok();
        assert_eq!(site.end_offsets(), [5]);
        site.run("topic delete t --yes");
        site.siltlog.create_topic("t", 1);
    }
}

#[test]
fn copies_that_race_through_two_writers_land_once() {
    let site = Site::new(3);
    let other = site.siltlog.serve(&[]);
    for round in 0..20 {
        let doors = [site.http.clone(), other.http(), site.http.clone(), other.http()];
        let pending =
            doors.map(|http| http.with("idempotency-key", &round.to_string()).begin("POST", RECORDS, BODY).unwrap());
        let answers = pending.map(|pending| pending.answer().unwrap());
        assert!(answers.iter().all(|answer| answer.ok() == answers[0].ok()), "{answers:?}");
        assert_eq!(answers.iter().filter(|answer| !answer.headers.contains_key("idempotent-replayed")).count(), 1);
    }
    assert_eq!(site.consume("t").len(), 100);
}

#[test]
fn a_request_whose_writer_died_before_answering_is_stored_once_by_its_retry() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let mut site = Site::on(Store::proxied(), 3, &[]);
    site.http.post(RECORDS, numbered(0..3, 3)).ok();
    site.store.proxy().inject(Faults { lose_put_replies: 1.0, ..Faults::default() });
    let pending = site.http.with("idempotency-key", "k").begin("POST", RECORDS, BODY).unwrap();
    wait_until("its commit is stored", || site.store.proxy().injected(Fault::ReplyLost) > 0);
    site.node.kill();
    drop(pending);
    site.store.proxy().heal();
    site.node.restart();
    let again = site.node.http().with("idempotency-key", "k").post(RECORDS, BODY);
    assert_eq!((again.status, &*again.headers["idempotent-replayed"], site.consume("t").len()), (200, "true", 8));
}

#[test]
fn with_the_store_gone_a_full_node_says_when_to_retry_and_retries_store_each_request_once() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let site = Site::on(Store::proxied(), 1, &["--memory", "128MiB"]);
    site.http.post(RECORDS, numbered(0..1, 1)).ok();
    let body = format!("{}\n", json!({"value": "x".repeat(500_000)})).repeat(16);
    let post = |n: usize| site.http.with("idempotency-key", &n.to_string()).post(RECORDS, &body);
    site.store.proxy().inject(Faults { outage: true, ..Faults::default() });
    let answers = thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5, 6, 7].map(|n| scope.spawn(move || post(n))).map(|one| one.join().unwrap())
    });
    assert!(answers.iter().any(|answer| answer.status == 429), "{answers:?}");
    for answer in &answers {
        match answer.status {
            429 | 503 => assert!(answer.headers["retry-after"].parse::<u32>().is_ok()),
            _ => drop(answer.assert_problem(504, "")),
        }
    }
    site.store.proxy().heal();
    for n in 0..8 {
        wait_for("the retry is taken", || Some(post(n)).filter(|answer| answer.status == 200));
    }
    assert_eq!(site.end_offsets(), [1 + 8 * 16]);
}
