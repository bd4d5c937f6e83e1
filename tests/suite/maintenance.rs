//! Tests of the commands `compact`, `verify` and `cost`, the roles of `serve`, and what other commands say about
//! retention.

use kafka_protocol::ResponseError as Code;
use serde_json::{Value, json};
use siltlog_rig::{Process, Siltlog, Store, wait_until};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::wire::{self, Wire};

fn json(siltlog: &Siltlog, args: &[&str]) -> Value {
    siltlog.run(args).success().parse().unwrap()
}

/// Stores and seals three records, each large enough for a block of its own.
fn sealed(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    let lines: String = ["a", "b", "c"].map(|letter| letter.repeat(800_000) + "\n").concat();
    siltlog.run_with_input(&["produce", "t"], lines).success();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    siltlog
}

#[test]
fn compact_says_what_it_did_and_when_the_rest_can_go() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    for command in ["compact", "verify", "cost"] {
        siltlog.run(&[command]).assert_fails(1, "there is no Siltlog store");
    }
    siltlog.run(&["compact", "--memory", "1MiB"]).assert_fails(2, "at least 32.0 MiB");
    siltlog.run(&["topic", "create", "t", "-c", "cleanup.policy=compact"]).success();
    siltlog.run_with_input(&["produce", "t", "-K", ":"], "k:1\nk:2\nl:3\n").success();
    let commits = store.list("manifest/commits");

    let outcome = siltlog.run(&["compact"]);
    assert!(["removed 1 record by key", "deleted by a run after"].iter().all(|text| outcome.stderr.contains(text)));
    assert!(
        commits.iter().all(|key| store.list("manifest/commits").contains(key)),
        "commits were deleted within the grace period"
    );
    assert_eq!(json(&siltlog, &["topic", "describe", "t", "--json"])["partitions"][0]["records"], 2);

    let summary = json(&siltlog, &["compact", "--gc-grace", "0s", "--json"]);
    assert!(summary["deleted_objects"].as_u64() > Some(commits.len() as u64) && summary["collect_at"].is_null());
    let contents = json(&siltlog, &["inspect", &store.list("segments")[0]]);
    assert_eq!(contents["contents"]["extents"][0]["records"], 2);
}

#[test]
fn verify_names_the_damage_its_offsets_and_how_to_recover() {
    let store = Store::directory();
    let siltlog = sealed(&store);
    assert!(siltlog.run(&["verify"]).success().starts_with("ok"));
    let key = store.list("segments").remove(0);
    let second_block = &json(&siltlog, &["inspect", &key])["contents"]["catalog"]["blocks"][1];
    store.flip_byte(&key, second_block["position"].as_u64().unwrap() as usize);

    let outcome = siltlog.run(&["verify", "--deep"]);
    outcome.assert_fails(1, "siltlog consume t -p 0 --from 2");
    assert!(outcome.stdout.contains(&key) && outcome.stdout.contains("offsets 1 to 1"));
    let report: Value = siltlog.run(&["verify", "--deep", "--json"]).stdout.parse().unwrap();
    let lost = &report["damage"][0]["lost"][0];
    assert_eq!(
        json!([report["ok"], lost["topic"], lost["start_offset"], lost["end_offset"]]),
        json!([false, "t", 1, 2])
    );
    assert_eq!(siltlog.run(&["consume", "t", "--from", "2"]).success().len(), 800_001);

    siltlog.run(&["verify", "--drop-damaged"]).assert_fails(2, "--yes");
    siltlog.run(&["consume", "t"]).assert_fails(1, &key);
    siltlog.run(&["verify", "--drop-damaged", "--yes"]).success();
    assert_eq!(siltlog.run(&["consume", "t"]).success().lines().map(|line| &line[..1]).collect::<String>(), "ac");
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn dropping_damaged_records_does_not_claim_to_fix_a_lost_retired_marker() {
    let store = Store::directory();
    let siltlog = sealed(&store);
    let marker = store.list("manifest/retired").remove(0);
    siltlog.run_script(&format!(r#"cd "$SILTLOG_STORE"; rm {marker} segments/*"#)).success();

    siltlog.run(&["verify", "--drop-damaged", "--yes"]).assert_fails(1, "dropping does not fix");
    store.write(&marker, Vec::new());
    siltlog.run(&["verify"]).success();
}

#[test]
fn verify_works_on_a_store_that_does_not_open() {
    let store = Store::directory();
    let siltlog = sealed(&store);
    let (checkpoint, spare) = (store.list("manifest/checkpoints").remove(0), store.list("manifest/spares").remove(0));
    store.flip_byte(&checkpoint, 40);
    store.flip_byte(&spare, 40);

    let outcome = siltlog.run(&["verify"]);
    outcome.assert_fails(1, "the store does not open");
    assert!(outcome.stdout.starts_with(&checkpoint) && outcome.stdout.contains(&format!("{spare} is corrupt")));
    siltlog.run(&["verify", "--drop-damaged", "--yes"]).assert_fails(1, "the store does not open");

    store.flip_byte(&spare, 40);
    siltlog.run(&["verify", "--repair"]).success();
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn cost_adds_up_to_the_bucket_at_the_prices_given() {
    let store = Store::directory();
    let siltlog = sealed(&store);
    let report = json(&siltlog, &["cost", "--json", "--storage-price", "1024"]);
    let (topic, number) = (&report["topics"][0], |value: &Value| value.as_f64().unwrap());
    assert_eq!(json!([topic["name"], topic["objects"]]), json!(["t", 1]));
    assert!(number(&topic["produced_bytes"]) > 2_400_000.0 && number(&topic["stored_bytes"]) < 24_000.0);
    assert_eq!(number(&topic["dollars_per_month"]), number(&topic["stored_bytes"]) / f64::from(1 << 20));
    assert_eq!(
        number(&topic["stored_bytes"]) + number(&report["overhead"]["stored_bytes"]),
        store.size_bytes("") as f64
    );
    assert_eq!(
        json!([report["total"]["stored_bytes"], report["total"]["objects"]]),
        json!([store.size_bytes(""), store.list("").len()])
    );

    assert!(siltlog.run(&["cost"]).success().lines().nth(1).unwrap().contains("2.3 MiB"));
    siltlog.run(&["cost", "--class-price", "TAPE=1"]).assert_fails(2, "GLACIER_IR");
    siltlog.run(&["cost", "--storage-price", "NaN"]).assert_fails(2, "dollars");
}

#[test]
fn produce_warns_of_records_that_are_already_too_old_and_alter_counts_what_will_go() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let produce = |line: &str| siltlog.run_with_input(&["produce", "t", "--format", "json", "-y"], line).stderr;
    let old = r#"{"value":"v","timestamp":"2020-01-01"}"#;
    assert!(!produce(old).contains("warning"));
    produce(r#"{"value":"young"}"#);

    let lower = ["topic", "alter", "t", "-c", "retention.ms=86400000", "--yes"];
    siltlog.run(&lower[..5]).assert_fails(2, "1 record will go");
    siltlog.run(&lower).success();
    assert!(
        produce(old).contains("dated 2020-01-01T00:00:00Z, which is already older than the topic's retention of 1day")
    );
    assert!(!produce(r#"{"value":"young"}"#).contains("warning"));
}

#[test]
fn a_node_applies_a_retention_that_is_changed_while_it_runs() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let node = siltlog.serve(&["--compact-interval", "20ms", "--gc-grace", "0s"]);
    siltlog.run_with_input(&["produce", "t"], "one\ntwo\n").success();
    wait_until("the records are sealed", || store.list("segments").len() == 1);

    siltlog.run(&["topic", "alter", "t", "-c", "retention.ms=1", "--yes"]).success();
    wait_until("the segment is deleted", || store.list("segments").is_empty());
    let mut wire = Wire::connect(node.address());
    assert_eq!(wire.fetch("t", 0).error_code, Code::OffsetOutOfRange.code());
    assert_eq!(wire.list_offset("t", -2).offset, 2);
}

#[test]
fn each_role_does_only_its_own_work() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store).with_env("SILTLOG_COMPACT_INTERVAL", "1ms");
    siltlog.serve_until_refused(&["--roles", "cook"]).assert_fails(2, "writer, reader, compactor");
    siltlog.create_topic("t", 1);
    let [writer, reader] = ["writer", "reader"].map(|role| siltlog.serve(&["--roles", role]));
    let [mut writing, mut reading] = [&writer, &reader].map(|node| Wire::connect(node.address()));

    let refusal = reading.produce("t", wire::batch("refused"));
    assert!(
        refusal.error_code == Code::PolicyViolation.code() && refusal.error_message.unwrap().contains("not a writer")
    );
    for offset in 0..100 {
        assert_eq!(writing.produce("t", wire::batch("v")).base_offset, offset);
    }
    assert_eq!(reading.list_offset("t", -1).offset, 100);
    assert_eq!(json(&siltlog, &["inspect"])["unsealed_extents"], 100);

    let mut compactor =
        Process::spawn(&mut siltlog.command(&["serve", "--roles", "compactor", "--http-listen", "127.0.0.1:0"]));
    assert!(compactor.wait_for_line(0).starts_with("http listening on"));
    wait_until("the records are sealed", || json(&siltlog, &["inspect"])["unsealed_extents"] == 0);
    assert!(compactor.terminate().success());
}

#[test]
fn a_store_at_its_limit_on_partitions_says_that_deleted_topics_count() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    (0..10).for_each(|number| siltlog.create_topic(&format!("t{number}"), 100_000));
    siltlog.run(&["topic", "delete", "t0", "--yes"]).success();
    siltlog.run(&["topic", "create", "more"]).assert_fails(1, "deleted topics count until they are purged");
    siltlog.run_script("siltlog topic delete t0 --purge --yes; siltlog topic create more").success();
}
