//! A group's way from a wide margin to a loss, and the hold that bars it.

use std::time::{SystemTime, UNIX_EPOCH};

use kafka_protocol::messages::OffsetFetchRequest;
use serde_json::{Value, json};
use siltlog_rig::{Library, Outcome, Siltlog, Store, Tool, skipped_without, wait_until};

use crate::BINARY;
use crate::groups::{Seat, join, sync};
use crate::wire::{Wire, text};

const HOUR_MS: u64 = 3_600_000;

struct Desk(Siltlog);

impl Desk {
    /// Ten batches of ten records, which are 100, 90 and so on down to 10 hours old. Group `g` has read 45 records.
    fn new(store: &Store, retention_hours: u64) -> Self {
        let desk = Self(Siltlog::new(BINARY, store));
        desk.ok(&format!("topic create t -c retention.ms={}", retention_hours * HOUR_MS));
        #[expect(clippy::disallowed_methods, reason = "the records are dated for a real process")]
        let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
        for age in (1..=10).rev() {
            let record = json!({ "value": "x".repeat(100), "timestamp": now_ms - age * 10 * HOUR_MS });
            desk.0.run_with_input(&["produce", "t", "--format", "json"], format!("{record}\n").repeat(10)).success();
        }
        desk.ok("group reset g --topic t --to 45 --yes");
        desk
    }

    fn run(&self, line: &str) -> Outcome {
        self.0.run(&Vec::from_iter(line.split(' ')))
    }

    #[track_caller]
    fn ok(&self, line: &str) -> String {
        self.run(line).success()
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    fn retain_hours(&self, hours: u64) {
        self.ok(&format!("topic alter t -c retention.ms={} --yes", hours * HOUR_MS));
        self.ok("compact");
    }

    fn partition(&self, group: &str) -> Value {
        self.json(&format!("group describe {group}"))["partitions"][0].take()
    }

    /// Its start offset, margin, margin in hours, and loss.
    fn standing(&self) -> (u64, u64, Option<u64>, u64) {
        let one = self.partition("g");
        let number = |field: &str| one[field].as_u64().unwrap();
        (number("start_offset"), number("margin"), hours(&one["margin_seconds"]), number("lost"))
    }
}

fn hours(seconds: &Value) -> Option<u64> {
    seconds.as_f64().map(|seconds| (seconds / 3600.0).round() as u64)
}

fn words(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[test]
fn a_stopped_group_goes_from_a_wide_margin_to_none_to_a_loss_that_outlasts_its_silent_reset() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let desk = Desk::new(&store, 1000);
    let first = desk.partition("g");
    assert_eq!((&first["committed"], &first["lag"], hours(&first["lag_seconds"])), (&json!(45), &json!(55), Some(60)));
    assert_eq!(desk.standing(), (0, 45, Some(940), 0));
    desk.retain_hours(65);
    assert_eq!(desk.standing(), (40, 5, Some(5), 0));

    desk.ok("group reset safe --topic t --to 90 --yes");
    let asked = desk.run(&format!("topic alter t -c retention.ms={}", 35 * HOUR_MS));
    asked.assert_fails(2, "--yes");
    assert!(words(&asked.stderr).contains("COMPACTED g 1 25 0 0") && !asked.stderr.contains("safe"), "{asked:?}");
    desk.ok(&format!("topic alter t -c retention.ms={} --yes", 35 * HOUR_MS));
    assert_eq!(desk.standing(), (40, 5, Some(0), 0));
    desk.ok("compact");
    assert_eq!(desk.standing(), (70, 0, Some(0), 25));
    assert_eq!(
        Vec::from_iter(desk.json("group list").as_array().unwrap().iter().map(|one| &one["group"])),
        ["g", "safe"]
    );

    let node = desk.0.serve(&["--group-initial-delay", "0s"]);
    let members = Library::Confluent.join(node.address(), "t", &[("g", 2)], &[]);
    wait_until("it looks healthy", || {
        let group = desk.json("group describe g");
        group["lag"] == 0 && group["state"] == "Stable" && group["members"] == 2 && group["idle_members"] == 1
    });
    assert_eq!(desk.standing(), (70, 30, None, 25));
    assert!(words(&desk.ok("group describe g")).contains("Z t:0"), "a member's row lacks its partition");
    let loss = &desk.partition("g")["losses"][0];
    assert_eq!((&loss["from_offset"], &loss["until_offset"]), (&json!(45), &json!(70)));
    assert!(words(&desk.ok("group describe g")).contains("RECORDS WHEN t 0 45 69 25 "));

    desk.ok("group reset g --topic t --to current --yes");
    assert_eq!(desk.standing(), (70, 30, None, 0));
    members.close();
}

#[test]
fn a_hold_keeps_unread_records_for_at_most_so_much_longer() {
    let store = Store::directory();
    let desk = Desk::new(&store, 1000);
    desk.run("group hold nobody --max 1d").assert_fails(1, "there is no group");
    desk.ok("group hold g --max 50h");
    let asked = desk.run(&format!("topic alter t -c retention.ms={}", 35 * HOUR_MS));
    assert!(words(&asked.stderr).contains("COMPACTED g 1 0 25 0"), "{asked:?}");
    desk.retain_hours(35);
    assert_eq!(desk.standing(), (45, 0, Some(25), 0));
    assert_eq!(desk.ok("consume t").lines().count(), 55);
    let cost = desk.json("cost");
    let held_bytes = cost["topics"][0]["held_bytes"].as_u64().unwrap();
    assert!((2500..3500).contains(&held_bytes) && cost["holds"][0]["held_bytes"] == held_bytes, "{cost}");
    assert!(words(&desk.ok("cost")).contains("HELD $/MONTH g 2d2h 2."));

    // What the group reads is let go, and nothing is written while it does not.
    let node = desk.0.serve(&["--roles", "writer"]);
    assert_eq!(Wire::connect(node.address()).commit("g", None, "t", 52), 0);
    desk.ok("compact --gc-grace 0s");
    assert_eq!(desk.standing(), (52, 0, Some(35), 0));
    let head = desk.json("topic describe t");
    let commit = desk.ok("inspect");
    desk.ok("compact --gc-grace 0s");
    assert_eq!((desk.json("topic describe t"), desk.ok("inspect")), (head, commit));

    let shorter = desk.run("group hold g --max 10h").stderr;
    assert!(shorter.contains("instead of 2d2h\nthat covers t\n") && shorter.contains("8 records will go"), "{shorter}");
    desk.ok("compact");
    assert_eq!(desk.standing(), (60, 0, Some(0), 8));
    assert!(desk.run("group release g").stderr.contains("10 records will go"));
    desk.ok("compact");
    assert_eq!(desk.standing(), (70, 0, Some(0), 18));
    assert_eq!(desk.partition("g")["losses"].as_array().unwrap().len(), 1);
    assert!(desk.run("group reset g --topic t --to start --yes").stderr.contains("its 18 lost records"));
    assert_eq!(desk.standing(), (70, 0, Some(5), 0));
}

#[test]
fn where_a_subscriber_has_no_commit_it_loses_what_came_after_it_began() {
    let store = Store::directory();
    let desk = Desk(Siltlog::new(BINARY, &store));
    let produce = |partition, count| desk.0.run_with_input(&["produce", "t", "-p", partition], "v\n".repeat(count));
    desk.ok("topic create t -p 2");
    produce("1", 7).success();
    let node = desk.0.serve(&["--roles", "writer", "--group-initial-delay", "0s"]);
    let mut wire = Wire::connect(node.address());
    let joined = wire.call(&join("g", &text("")).with_protocol_type(text("consumer")), 3);
    let seat = Seat(joined.member_id, joined.generation_id);
    wire.call(&sync("g", &seat), 3);
    assert_eq!([wire.commit("g", Some(&seat), "t", 0), wire.commit("assigner", None, "t", 0)], [0, 0]);
    desk.ok("topic alter t -p 3");
    produce("1", 20).success();
    produce("2", 300).success();

    let soon = desk.run("topic alter t -c retention.ms=300000 --yes");
    assert!(
        soon.stderr.contains("group g will lose 320 records within") && !soon.stderr.contains("assigner"),
        "{soon:?}"
    );
    let group = desk.json("group describe g");
    assert!(group["margin_seconds"].as_f64().unwrap() <= 300.0 && group["lag_seconds"].as_f64().unwrap() > 0.0);
    // Its lag is what it stands to lose, and it says what that leaves out.
    let figures = |group: &Value| json!([group["lag"], group["lag_gone"], group["uncounted"]]);
    assert_eq!(figures(&group), json!([320, 0, 7]));
    assert_eq!(figures(&desk.json("group describe assigner")), json!([0, 0, 327]));
    assert!(desk.run("group list").stderr.contains("the lag of group assigner leaves out 327 records"));
    let has_series = |series: &[&str]| {
        let page = node.http().get("/metrics").body;
        series.iter().all(|series| page.contains(&format!("\nsiltlog_group_{series}")))
    };
    wait_until("the metrics count the partitions with no commit", || {
        has_series(&[
            "lag_records{group=\"g\"} 320\n",
            "uncounted_records{group=\"g\"} 7\n",
            "partition_lag_records{group=\"g\",partition=\"2\",topic=\"t\"} 300\n",
            "partition_lag_seconds{group=\"g\",partition=\"2\"",
            "partition_margin_seconds{group=\"g\",partition=\"2\"",
        ])
    });

    desk.retain_hours(0);
    let group = desk.json("group describe g");
    assert_eq!((figures(&group), &group["lag_seconds"]), (json!([320, 320, 0]), &Value::Null));
    let losses = group["partitions"].as_array().unwrap().iter().map(|one| json!([one["committed"], one["lost"]]));
    assert_eq!(json!(Vec::from_iter(losses)), json!([[null, 300], [null, 20], [0, 0]]));
    assert_eq!(desk.json("group describe assigner")["lost"], 0);
    let all = OffsetFetchRequest::default().with_group_id(text("g").into()).with_topics(None);
    assert_eq!(wire.call(&all, 7).topics[0].partitions.len(), 1);

    assert_eq!(wire.commit("assigner", None, "t", 9), 0);
    assert!(desk.run("group list").stderr.contains("the offset of group assigner is past the end of 1 partition"));
    wait_until("the metrics show that", || has_series(&["partitions_past_end{group=\"assigner\"} 1\n"]));
}

#[test]
fn records_that_are_gone_have_no_age() {
    let store = Store::directory();
    let desk = Desk::new(&store, 1000);
    desk.ok("topic trim t --before 70 --yes");
    assert!(words(&desk.ok("group describe g")).contains("Lag 55 (25 gone, the rest up to 1d6h)"));
    desk.ok("topic trim t --before 100 --yes");
    assert!(words(&desk.ok("group describe g")).contains("Lag 55 (all gone)"));
    assert_eq!(desk.partition("g")["lag_seconds"], Value::Null);
}

#[test]
fn a_limit_on_size_has_a_margin_and_waits_for_a_hold_too() {
    let store = Store::directory();
    let desk = Desk::new(&store, 1000);
    desk.ok("topic alter t --unset retention.ms");
    assert_eq!(desk.standing(), (0, 45, None, 0));
    desk.ok("topic alter t -c retention.bytes=1000000 --yes");
    assert!(desk.partition("g")["margin_seconds"].as_f64().unwrap() > 0.0);

    desk.ok("group hold g --max 5h");
    desk.ok("topic alter t -c retention.bytes=2000 --yes");
    desk.ok("compact");
    assert_eq!(desk.standing(), (45, 0, Some(5), 0));
    desk.ok("group hold g --max 1ms");
    desk.ok("compact");
    assert_eq!(desk.standing(), (80, 0, Some(0), 35));
}

#[test]
fn a_trim_goes_through_a_hold_and_what_key_compaction_removed_is_no_loss() {
    let store = Store::directory();
    let desk = Desk(Siltlog::new(BINARY, &store));
    desk.ok("topic create t -c cleanup.policy=compact,delete");
    // Of the first 50 records only those at 0 and 30 are the last of their keys.
    let key = |n: u32| if n == 0 || n == 30 || n >= 50 { n } else { n + 50 };
    desk.0
        .run_with_input(&["produce", "t", "-K", ":"], String::from_iter((0..100).map(|n| format!("{}:v\n", key(n)))))
        .success();
    desk.ok("group reset g --topic t --to 1 --yes");
    desk.ok("group hold g --max 1d");
    desk.ok("compact --gc-grace 0s");
    assert_eq!(desk.standing(), (0, 1, None, 0));
    desk.ok("topic trim t --before 30 --yes");
    assert_eq!(desk.standing(), (30, 0, None, 0));

    let trimmed = desk.run("topic trim t --before 55 --yes");
    assert!(words(&trimmed.stderr).contains("COMPACTED g 1 6 0 0"), "{trimmed:?}");
    assert_eq!(desk.standing(), (55, 0, Some(0), 6));
}

#[test]
fn destructive_steps_show_what_goes_and_ask_and_names_stay_text() {
    let store = Store::directory();
    let desk = Desk::new(&store, 1000);
    let preview = desk.run("group reset g --topic t --to -25h");
    preview.assert_fails(2, "--yes");
    assert!(words(&preview.stderr).contains("LOST 0 0 45 80 100 0 the group will skip 35 offsets"), "{preview:?}");
    desk.run("group reset g --topic t --to 101 --yes").assert_fails(1, "past the end");
    desk.run("group reset g --topic none --to end --yes").assert_fails(1, "no topic");
    assert!(words(&desk.run("topic delete t").stderr).contains("COMPACTED g 1 55 0 0"));
    desk.run("group delete g").assert_fails(2, "--yes");
    assert_eq!(desk.partition("g")["committed"], 45);
    desk.ok("group delete g --yes");
    desk.run("group describe g").assert_fails(1, "there is no group");

    desk.ok("group reset a\tb\n\x1b[31m/../é --topic t --to end --yes");
    assert_eq!(desk.json("group list")[0]["group"], "a\tb\n\x1b[31m/../é");
    assert!(desk.ok("group list").lines().nth(1).unwrap().starts_with(r"a\tb\n\u{1b}[31m/../é  Empty"));
}
