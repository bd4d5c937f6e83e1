//! Tests that every command and route that changes topics, groups or transactions either previews the records that it
//! removes, or removes none.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use siltlog_rig::Store;

use super::{RECORDS, TestEnv};
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::Wire;

/// An operation that removes records from the topic of [`held_topic`].
struct Removal {
    command: &'static str,
    /// The method, path and body of the HTTP request that does the same as the command.
    request: Option<[&'static str; 3]>,
    /// How many records the operation removes.
    records: u64,
    /// How many of the removed records the group `slow` has not read.
    unread: u64,
}

const fn removal(command: &'static str, request: Option<[&'static str; 3]>, records: u64, unread: u64) -> Removal {
    Removal { command, request, records, unread }
}

#[rustfmt::skip]
const REMOVALS: &[Removal] = &[
    removal("topic alter t -c cleanup.policy=compact", Some(["PATCH", "/v1/topics/t", r#"{"config": {"cleanup.policy": "compact"}}"#]), 22, 16),
    removal("topic trim t --before 9", None, 8, 2),
    removal("topic delete t", Some(["DELETE", "/v1/topics/t", ""]), 30, 24),
    removal("group reset held --topic t --to 12", Some(["POST", "/v1/groups/held/offsets", r#"{"topic": "t", "to": 12}"#]), 14, 8),
    removal("group hold held --max 1h", Some(["PUT", "/v1/groups/held/hold", r#"{"max": "1h"}"#]), 30, 24),
    removal("group release held", Some(["DELETE", "/v1/groups/held/hold", ""]), 30, 24),
    removal("group delete held", Some(["DELETE", "/v1/groups/held", ""]), 30, 24),
    removal("topic erase t --key k1", Some(["POST", "/v1/topics/t/erase", r#"{"keys": ["k1"]}"#]), 6, 0),
];
/// The commands that are not in [`REMOVALS`]. Of these only `transaction abort` removes records, and it has its own
/// test below.
const OTHER_COMMANDS: [&str; 9] = [
    "topic create",
    "topic list",
    "topic describe",
    "topic restore",
    "topic promote",
    "group list",
    "group describe",
    "transaction list",
    "transaction abort",
];
const OTHER_ROUTES: [&str; 7] = [
    // These remove none of a topic's records. `tables.rs` tests the preview of a table's deletion.
    "DELETE /v1/tables/{table}",
    "POST /v1/tables",
    "POST /v1/topics",
    "POST /v1/topics/t/preview",
    "POST /v1/topics/t/records",
    "POST /v1/topics/t/restore",
    "POST /v1/topics/t/search",
];

/// Returns a topic whose two partitions have offsets 5 to 19. All the records are long past their retention, and only
/// the hold of the group `held` keeps them. The group `slow` is at offset 8. Each partition has four keys, and every
/// tenth record has no key.
fn held_topic() -> TestEnv {
    let env = TestEnv::on(Store::directory(), 2, &["--roles", "writer,reader"]);
    let record = |n: i64| {
        let key = (n / 2 % 10 != 9).then(|| format!("k{}", n / 2 % 4));
        json!({"partition": n % 2, "timestamp": 1_600_000_000_000 + n * 1000, "key": key, "value": n.to_string()})
    };
    env.http.post(RECORDS, json!(Vec::from_iter((0..40).map(record))).to_string()).ok();
    for (group, offset) in [("held", 5), ("slow", 8)] {
        env.http.post(&format!("/v1/groups/{group}/offsets"), json!({"topic": "t", "to": offset}).to_string()).ok();
    }
    env.http.send("PUT", "/v1/groups/held/hold", r#"{"max": "100y"}"#).expect(204);
    env.http.send("PATCH", "/v1/topics/t", r#"{"config": {"retention.ms": 86400000}}"#).ok();
    env.run("compact");
    env
}

/// Returns the timestamp of each record, by partition and offset. The result is empty if the topic has been deleted.
fn timestamps(env: &TestEnv) -> BTreeMap<(u64, u64), u64> {
    let records = if env.json("topic list") == json!([]) { Vec::new() } else { env.consume("t") };
    let number = |record: &Value, field: &str| record[field].as_u64().unwrap();
    records
        .iter()
        .map(|record| ((number(record, "partition"), number(record, "offset")), number(record, "timestamp")))
        .collect()
}

/// Runs a command in a terminal, types `reply` at its prompt, and returns what it showed.
fn at_terminal(env: &TestEnv, command: &str, reply: &str) -> String {
    let script = format!("echo {reply} | script --quiet --command 'siltlog {command}' /dev/null");
    env.siltlog.run_script(&script).success().replace('\r', "")
}

fn dry_run(env: &TestEnv, [method, path, body]: [&str; 3]) -> Value {
    let with_flag = body.replacen('{', r#"{"dry_run": true, "#, 1);
    match method {
        "PATCH" => env.http.post(&format!("{path}/preview"), body).ok(),
        "DELETE" => env.http.send(method, &format!("{path}?dry_run=true"), "").ok(),
        "PUT" => env.http.send(method, path, with_flag).ok(),
        _ => env.http.post(path, with_flag).ok()["preview"].take(),
    }
}

#[test]
fn every_command_and_route_that_changes_something_is_known_to_remove_records_or_not() {
    let env = TestEnv::new(1);
    let mut commands = BTreeSet::new();
    for noun in ["topic", "group", "transaction"] {
        let help = env.run(&format!("{noun} --help"));
        let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let verbs = lines.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        commands.extend(verbs.filter(|verb| !["", "help"].contains(verb)).map(|verb| format!("{noun} {verb}")));
    }
    let removing = REMOVALS.iter().map(|removal| Vec::from_iter(removal.command.split(' ').take(2)).join(" "));
    assert_eq!(commands, removing.chain(OTHER_COMMANDS.map(String::from)).collect());

    let mut routes = BTreeSet::new();
    for (pattern, methods) in env.http.get("/openapi.json").ok()["paths"].as_object().unwrap() {
        let path = pattern.replace("{topic}", "t").replace("{group}", "held");
        let methods = methods.as_object().unwrap().keys().filter(|method| *method != "get");
        routes.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    let removing =
        REMOVALS.iter().filter_map(|removal| removal.request).map(|[method, path, _]| format!("{method} {path}"));
    assert_eq!(routes, removing.chain(OTHER_ROUTES.map(String::from)).collect());
}

#[test]
fn the_prompt_and_the_dry_run_show_exactly_what_is_then_removed() {
    for (index, Removal { command, request, records, unread }) in REMOVALS.iter().enumerate() {
        let env = held_topic();
        let (before, head) = (timestamps(&env), env.run("inspect"));
        let prompt = at_terminal(&env, command, "n");
        assert!(prompt.contains("? [y/N] ") && prompt.contains("nothing was changed"), "{prompt}");
        let preview = request.map(|request| dry_run(&env, request));
        if let Some(["DELETE", path, _]) = request {
            env.http.send("DELETE", path, r#"{"dry_run": true}"#).assert_problem(400, "?dry_run=true");
        }
        assert_eq!(env.run("inspect"), head, "{command}");

        match request.filter(|_| index % 2 == 0) {
            Some([method, path, body]) => assert!(env.http.send(method, path, body).status < 300),
            None => drop(at_terminal(&env, command, "y")),
        }
        env.run("compact");
        let after = timestamps(&env);
        let gone = Vec::from_iter(before.into_iter().filter(|(position, _)| !after.contains_key(position)));
        let newest_ms = gone.iter().map(|(_, timestamp_ms)| *timestamp_ms).max().unwrap();
        let unread_and_gone = gone.iter().filter(|((_, offset), _)| *offset >= 8).count();
        assert_eq!(gone.len() as u64, *records, "{command}");

        let newest = chrono::DateTime::from_timestamp_millis(newest_ms as i64).unwrap().format("%FT%TZ");
        assert!(prompt.contains(&format!("\n{records} records will go, dated up to {newest}\n")), "{prompt}");
        if let Some(preview) = &preview {
            assert_eq!([&preview["records"], &preview["newest_timestamp"]], [*records, newest_ms], "{command}");
        }
        // Nobody is meant to read an erased record, so no group has lost it.
        if command.starts_with("topic erase") {
            continue;
        }
        assert_eq!(unread_and_gone as u64, *unread, "{command}");
        let row = prompt.lines().find(|line| line.starts_with("slow ")).unwrap();
        let [lost, compacted] = [2, 4].map(|at| row.split_whitespace().nth(at).unwrap().parse::<u64>().unwrap());
        assert_eq!(lost + compacted, *unread, "{prompt}");
        if let Some(preview) = preview {
            let slow = |field: &str| preview["groups"]["slow"][field].as_u64().unwrap();
            assert_eq!(slow("lost_records") + slow("compacted_records"), *unread, "{command}");
        }
    }
}

#[test]
fn a_trim_counts_the_backfill_that_waited_behind_what_it_drops() {
    let env = TestEnv::on(Store::directory(), 1, &["--roles", "writer,reader"]);
    env.http.post(RECORDS, r#"{"value": "young"}"#).ok();
    env.http.post(RECORDS, r#"{"value": "old", "timestamp": 1600000000000}"#.repeat(5)).ok();
    env.run("group reset g --topic t --to 1 --yes");
    env.run("topic alter t -c retention.ms=86400000 --yes");

    let prompt = at_terminal(&env, "topic trim t --before 1", "y");
    env.run("compact");

    assert!(prompt.contains("\n6 records will go") && prompt.contains("includes 5 old records"), "{prompt}");
    let row = prompt.lines().find(|line| line.starts_with("g ")).unwrap();
    assert_eq!((row.split_whitespace().nth(2), &env.json("group describe g")["lost"]), (Some("5"), &json!(5)));
}

#[test]
fn an_abort_shows_the_records_that_no_consumer_will_get() {
    let env = TestEnv::new(1);
    let mut wire = Wire::connect(env.node.address());
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Old);
    ["a=1", "b=2"].into_iter().for_each(|record| producer.send(&mut wire, "t", record));
    env.siltlog.run(&["transaction", "abort", "p"]).assert_fails(2, "\n2 records will go\n");
    env.run("transaction abort p --yes");
    assert_eq!((env.consume("t").len(), env.end_offsets()), (0, vec![json!(3)]));
}

#[test]
fn only_a_change_that_removes_records_sooner_needs_confirmation() {
    let env = held_topic();
    let run = |line: &str| env.siltlog.run(&Vec::from_iter(line.split(' ')));
    for line in ["group hold held --max 200y", "group hold slow --max 1h", "group release slow"] {
        assert!(!at_terminal(&env, line, "n").contains("[y/N]"), "{line}");
    }
    env.run("topic alter t -c retention.ms=172800000 -c min.compaction.lag.ms=9000000000000");
    let young = run("topic alter t -c cleanup.policy=compact");
    young.assert_fails(2, "no record goes yet");
    env.run("topic alter t -c cleanup.policy=compact --yes");
    assert!(run("topic alter t -c retention.ms=1").stderr.contains("retention.ms is not in force"));
    assert!(env.run("topic describe t").contains("1 (not in force, because cleanup.policy lacks delete)"));

    let lowered = run("topic alter t -c min.compaction.lag.ms=0");
    for expected in ["22 records will go", "18 records that a later one", "4 records with no key"] {
        lowered.assert_fails(2, expected);
    }
    run("topic alter t -c cleanup.policy=compact,delete").assert_fails(2, "no limit  1\n");
    assert!(run("topic create empty -c retention.ms=7").stderr.contains("retention.ms is only 7ms"));
    assert!(run("topic alter empty -c siltlog.storage.class=GLACIER_IR").stderr.contains("costs more than STANDARD"));
    env.run("topic alter empty -c cleanup.policy=compact");
}

#[test]
fn a_reset_counts_partitions_with_no_commit_and_warns_if_its_target_has_been_removed() {
    let env = held_topic();
    let reset = |body: Value| env.http.post("/v1/groups/one/offsets", body.to_string());
    reset(json!({"topic": "t", "to": 10, "create": false})).assert_problem(404, "no group");
    reset(json!({"topic": "t", "to": 10, "partition": 0})).ok();
    let plan = reset(json!({"topic": "t", "to": "end", "dry_run": true})).ok();
    assert_eq!([&plan["skipped"], &plan["preview"]["groups"]["one"]["skipped_records"]], [25, 25]);
    reset(json!({"topic": "t", "to": [20]})).assert_problem(422, "one offset for each partition");
    reset(json!({"topic": "t", "to": [20, 21]})).assert_problem(422, "partition 1 has no offset 21");
    reset(json!({"topic": "t", "to": [20, 1.5]})).assert_problem(422, "1.5 is not an offset");
    let plan = reset(json!({"topic": "t", "to": [12.0, 0], "dry_run": true})).ok();
    let moves = [0, 1].map(|at| json!([plan["partitions"][at]["offset"], plan["partitions"][at]["is_no_longer_kept"]]));
    assert_eq!(moves, [json!([12, false]), json!([5, true])]);

    for (to, partitions) in [("2020-01-01", 2), ("4", 2), ("2020-09-13T12:26:50Z", 1), ("5", 0), ("start", 0)] {
        let prompt = env.siltlog.run(&["group", "reset", "one", "--topic", "t", "--to", to]).stderr;
        let warning = prompt.lines().find(|line| line.contains("no longer kept"));
        assert_eq!(warning.map_or(0, |line| line.split(' ').nth(2).unwrap().parse().unwrap()), partitions, "{prompt}");
    }
}

#[test]
fn of_several_deleted_topics_of_one_name_any_is_restored_or_purged_by_its_id() {
    let env = TestEnv::new(1);
    let ids = ["first", "second", "third", "fourth"].map(|value| {
        env.http.post(RECORDS, json!({"value": value}).to_string()).ok();
        let id = env.json("topic describe t")["id"].as_str().unwrap().to_owned();
        env.run("topic delete t --yes");
        id
    });
    assert!(ids.iter().all(|id| env.run("topic list --deleted").contains(id)));
    env.run(&format!("topic restore t --id {} --as a", ids[0]));
    env.http.post("/v1/topics/t/restore", json!({"id": ids[1], "as": "b"}).to_string()).expect(204);
    env.http.post("/v1/topics/t/restore", json!({"id": ids[1], "as": "c"}).to_string()).assert_problem(404, &ids[1]);
    // Permission to restore is checked against the name, so an id must not reach a topic that has another name.
    env.http.post("/v1/topics/other/restore", json!({"id": ids[2]}).to_string()).assert_problem(404, "other");
    env.run(&format!("topic delete t --purge --id {} --yes", ids[3]));
    env.run("topic restore t --as c");
    assert_eq!(["a", "b", "c"].map(|topic| env.run(&format!("consume {topic}"))), ["first\n", "second\n", "third\n"]);
}
