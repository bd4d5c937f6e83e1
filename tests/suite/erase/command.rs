//! What the command and the route take, show and refuse, and what can be read straight afterwards.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use siltlog_rig::{RequestKind, Store, Tool, skipped_without};

use super::{Log, NO_COMPACTOR};
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::registry::{Registry, record};

const ERASE: &str = "/v1/topics/t/erase";

#[test]
fn a_key_file_gives_the_same_keys_however_it_was_saved_and_a_bad_one_erases_nothing() {
    let log = Log::on(Store::directory(), 2);
    log.produce_keys(&["ann", "bob", "zoë", "ann", "cy"]);
    let text = "ann\nnobody\n\nzoë\n";
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let clean = log.json(&format!("topic erase t --dry-run --key-file {}", log.store.scratch_file("keys", text)));
    assert_eq!(
        json!([clean["records"], clean["erasure"]["keys"], clean["erasure"]["unmatched_keys"]]),
        json!([3, 3, [2]])
    );
    for saved in [windows.clone().into_bytes(), utf16(&windows), text.trim_end().replace('\n', "\r").into_bytes()] {
        let file = log.store.scratch_file("keys", saved);
        assert_eq!(log.json(&format!("topic erase t --dry-run --key-file {file}")), clean);
    }

    let from_stdin = |flags: &[&str], keys: &[u8]| {
        log.siltlog.run_with_input(&[&["topic", "erase", "t", "--key-file", "-"], flags].concat(), keys)
    };
    from_stdin(&["--yes"], b"\xef\xbb\xbf\r\n \n").assert_fails(2, "has no keys");
    from_stdin(&["--yes"], &utf16("ann")).assert_fails(2, "has NUL bytes");
    from_stdin(&["--yes"], b"zo\xeb").assert_fails(2, "is not text in UTF-8");
    from_stdin(&["--yes", "--hex"], b"616e6e\n\nbob").assert_fails(2, "line 3 is not hex");
    log.siltlog.run(&["topic", "erase", "t", "--key", "ann", "", "--yes"]).assert_fails(2, "--key number 2 is empty");
    log.try_run("topic erase t --yes").assert_fails(2, "--key");
    log.try_run("topic erase other --key ann --yes").assert_fails(1, "there is no topic");
    let unconfirmed = from_stdin(&["--key", "-1"], text.as_bytes());
    for expected in
        ["\n3 records will go", "2 of 4 keys matched no record in the log: --key number 1, line 2\n", "pass --yes"]
    {
        unconfirmed.assert_fails(2, expected);
    }
    assert!(!unconfirmed.stderr.contains("nobody") && !unconfirmed.stderr.contains("zoë"));
    assert_eq!((log.records().len(), &log.json("topic describe t")["erasures"]), (5, &Value::Null));

    from_stdin(&["--yes"], text.as_bytes()).success();
    let mut left = Vec::from_iter(log.run("consume t").lines().map(String::from));
    left.sort();
    assert_eq!(left, ["bob", "cy"]);
}

#[test]
fn no_command_or_route_reads_an_erased_record_even_before_the_compactor_has_run() {
    let log = Log::on(Store::directory(), 1);
    let node = log.siltlog.serve(&NO_COMPACTOR);
    let http = node.http();
    Registry(http.clone()).register("t-key", record(&["n"]));
    // The first key is `{"n":7}` in Avro, and the second `{"n":8}`.
    let keys: [&[u8]; 5] = [b"\0\0\0\0\x01\x0e", b"\0\0\0\0\x01\x10", b"\xff\0A", b"kept", b"ann-7f3a"];
    let produce = |first: usize| {
        let record = |(key, n)| json!({"key_base64": BASE64_STANDARD.encode(key), "value": n, "timestamp": 1000 + n});
        log.produce(keys.iter().zip(first..).map(record));
    };
    produce(0);
    log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
    produce(5);

    assert_eq!(log.json(r#"topic erase t --yes --key {"n":7}"#)["records"], 2);
    assert_eq!(log.json("topic erase t --yes --hex --key ff0041")["records"], 2);
    for (body, status, cause) in [
        (json!({"keys": "ann-7f3a"}), 400, "a list of strings"),
        (json!({"keys": []}), 422, "no key"),
        (json!({"keys": ["ann-7f3a"], "hex": true}), 422, "key 1 is not hex"),
        (json!({"keys": ["ann-7f3a"], "id": "other"}), 409, "no longer the same"),
    ] {
        assert!(!http.post(ERASE, body.to_string()).assert_problem(status, cause).to_string().contains("ann-7f3a"));
    }
    let erased = http.post(ERASE, json!({"keys": [r#"{"n": 7}"#, "ann-7f3a"]}).to_string()).ok();
    let (preview, impact) = (&erased["preview"], &erased["preview"]["erasure"]);
    assert_eq!(json!([erased["is_erased"], preview["records"], impact["unmatched_keys"]]), json!([true, 2, [1]]));

    let offsets_in = |records: &[Value]| Vec::from_iter(records.iter().map(|it| it["offset"].as_u64().unwrap()));
    let offsets = |response: Value| offsets_in(response["records"].as_array().unwrap());
    let search = |form: Value| offsets(http.post("/v1/topics/t/search", form.to_string()).ok());
    let tail = http.events("/v1/topics/t/tail?from=start&wait=0s");
    let tail = Vec::from_iter(tail.filter_map(|event| event.data?.parse::<Value>().ok()));
    let fetched = offsets(http.get("/v1/topics/t/partitions/0/records?from=start").ok());
    for read in [offsets_in(&log.records()), offsets_in(&tail), fetched, search(json!({"order": "oldest"}))] {
        assert_eq!(read, [1, 3, 6, 8]);
    }
    assert_eq!(search(json!({"limit": 3})), [8, 6, 3]);
    assert_eq!((search(json!({"key": "ann-7f3a"})), log.run(r#"consume t --key {"n":7}"#)), (vec![], String::new()));
    assert_eq!(log.run("consume t --last 2"), "6\n8\n");
    let mut wire = crate::wire::Wire::connect(node.address());
    let max_timestamp = -3;
    assert_eq!([1004, 1009, max_timestamp].map(|time| wire.list_offset("t", time).offset), [6, -1, 8]);

    let described = log.json("topic describe t");
    assert_eq!(http.get("/v1/topics/t").ok(), described);
    assert_eq!([&described["erasures"]["count"], &described["erasures"]["records"]], [3, 6]);
    assert_eq!(log.places(), ["segments=remain", "replaced_objects=remain", "caches=remain", "exports=unknown"]);
    log.produce_keys(&["ann-7f3a"]);
    assert_eq!(log.run("consume t --key ann-7f3a"), "ann-7f3a\n");
}

#[test]
fn the_preview_warns_of_what_the_erasure_cannot_reach() {
    let log = Log::on(Store::directory(), 1);
    log.run("table create t --name earlier");
    let earlier = log.json("topic describe t")["id"].take();
    log.run("topic delete t --yes");
    log.run("topic create t");
    log.try_run("topic erase t --key ann").assert_fails(2, "nothing is erased from table earlier");
    log.run("table delete earlier --yes");
    log.run("table create t");
    log.produce_keys(&["ann", "bob"]);
    log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
    log.produce_keys(&["ann", "cy"]);
    let segment = log.store.list("segments").remove(0);
    log.store.flip_byte(&segment, 20);

    let erased = log.try_run("topic erase t --key ann --yes");

    for expected in [
        "\n1 record will go",
        "table t will lose the rows",
        &format!("--id {} --as NAME", earlier.as_str().unwrap()),
        &format!("cannot search offsets 0 to 1 of partition 0: {segment} is damaged"),
    ] {
        assert!(erased.status.success() && erased.stderr.contains(expected), "{expected}: {erased:?}");
    }
    log.try_run("compact --gc-grace 0s").assert_fails(1, &segment);
    assert_eq!(log.places()[0], "segments=remain");
    log.store.flip_byte(&segment, 20);
    assert_eq!(log.run("consume t"), "bob\ncy\n");
    log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_eq!(log.places()[0], "segments=gone");
}

#[test]
fn a_backup_is_said_to_have_erased_bytes_until_a_run_after_the_rewrite() {
    let log = Log::on(Store::directory(), 1);
    let backup = format!("backup --to {}", log.store.scratch().join("backup").display());
    log.produce_keys(&["ann", "bob"]);
    log.run(&backup);
    for key in ["ann", "bob"] {
        log.run(&format!("topic erase t --key {key} --yes"));
        assert_eq!(log.places()[3], "backup=remain");
        log.run(&backup);
        assert_eq!(log.places()[3], "backup=remain");
        log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
        log.run(&backup);
        assert_eq!(log.places()[3], "backup=gone");
    }
}

#[test]
fn the_search_reads_only_the_blocks_that_may_have_the_keys_and_a_versioned_bucket_is_reported() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let log = Log::on(Store::proxied(), 1);
    let padding = |n: u64| String::from_iter((1..50).map(|at| format!("{:x}", (n + at).wrapping_pow(13))));
    log.produce((0..20_000).map(|n| json!({"key": format!("k{n}"), "value": padding(n)})));
    log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
    let erase = |keys: String| {
        log.store.proxy().clear();
        let preview = log.json(&format!("topic erase t --yes --key-file {}", log.store.scratch_file("keys", keys)));
        let share = log.store.proxy().totals(RequestKind::Get).bytes as f64 / log.store.size_bytes("segments") as f64;
        (preview["records"].as_u64().unwrap(), share)
    };

    let (records, share) = erase("k9000\nk9001\nnobody".into());
    assert!(records == 2 && share < 0.3, "{records} records, from {share} of the topic");
    let (records, share) = erase((0..20_000).step_by(4).map(|n| format!("k{n}\n")).collect());
    assert!(records == 4999 && share < 1.1, "{records} records, from {share} of the topic");

    assert!(!log.run("topic describe t").contains("old versions"));
    let bucket = log.store.url().trim_start_matches("s3://").split('/').next().unwrap();
    let mc = |command: &str| {
        let alias = r#"mc alias set minio "$AWS_ENDPOINT_URL" "$AWS_ACCESS_KEY_ID" "$AWS_SECRET_ACCESS_KEY""#;
        log.siltlog.run_script(&format!("{alias}; mc {command} minio/{bucket}")).success();
        log.run("topic describe t")
    };
    assert!(mc("version enable").contains("the bucket has versioning, and needs a lifecycle rule"));
    assert!(mc("ilm rule add --noncurrent-expire-days 5").contains("lifecycle rule, 5d after each object was deleted"));
}
