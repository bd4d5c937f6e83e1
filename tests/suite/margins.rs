//! Tests of a group's margin as it shrinks to a loss, and of the hold that prevents the loss.

use std::time::{SystemTime, UNIX_EPOCH};

use kafka_protocol::messages::OffsetFetchRequest;
use serde_json::{Value, json};
use siltlog_rig::{ClientLibrary, ProcessOutput, Siltlog, Store, Tool, skipped_without, wait_until};

use crate::BINARY;
use crate::groups::{GroupMember, join, sync};
use crate::wire::{Wire, text};

const HOUR_MS: u64 = 3_600_000;

/// Runs commands, given as lines, on a store with a topic `t` and a group `g`.
struct Cli(Siltlog);

impl Cli {
    /// Stores ten batches of ten records, which are 100, 90 and so on down to 10 hours old. Group `g` has read 45
    /// records.
    fn new(store: &Store, retention_hours: u64) -> Self {
        let cli = Self(Siltlog::new(BINARY, store));
        cli.ok(&format!("topic create t -c retention.ms={}", retention_hours * HOUR_MS));
        #[expect(clippy::disallowed_methods, reason = "the records are dated for a real process")]
        let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
        for age in (1..=10).rev() {
            let record = json!({ "value": "x".repeat(100), "timestamp": now_ms - age * 10 * HOUR_MS });
            cli.0.run_with_input(&["produce", "t", "--format", "json"], format!("{record}\n").repeat(10)).success();
        }
        cli.ok("group reset g --topic t --to 45 --yes");
        cli
    }

    fn run(&self, line: &str) -> ProcessOutput {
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

    /// Returns the partition's start offset, and group `g`'s margin in offsets, margin in hours and count of lost
    /// records.
    fn margin_and_loss(&self) -> (u64, u64, Option<u64>, u64) {
        let partition = self.partition("g");
        let number = |field: &str| partition[field].as_u64().unwrap();
        (number("start_offset"), number("margin"), hours(&partition["margin_seconds"]), number("lost"))
    }
}

fn hours(seconds: &Value) -> Option<u64> {
    seconds.as_f64().map(|seconds| (seconds / 3600.0).round() as u64)
}

fn collapse_spaces(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[test]
fn a_stopped_group_goes_from_a_wide_margin_to_none_to_a_loss_that_outlasts_its_silent_reset() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let cli = Cli::new(&store, 1000);
    let first = cli.partition("g");
    assert_eq!((&first["committed"], &first["lag"], hours(&first["lag_seconds"])), (&json!(45), &json!(55), Some(60)));
    assert_eq!(cli.margin_and_loss(), (0, 45, Some(940), 0));
    cli.retain_hours(65);
    assert_eq!(cli.margin_and_loss(), (40, 5, Some(5), 0));

    cli.ok("group reset safe --topic t --to 90 --yes");
    let preview = cli.run(&format!("topic alter t -c retention.ms={}", 35 * HOUR_MS));
    preview.assert_fails(2, "--yes");
    assert!(
        collapse_spaces(&preview.stderr).contains("COMPACTED g 1 25 0 0") && !preview.stderr.contains("safe"),
        "{preview:?}"
    );
    cli.ok(&format!("topic alter t -c retention.ms={} --yes", 35 * HOUR_MS));
    assert_eq!(cli.margin_and_loss(), (40, 5, Some(0), 0));
    cli.ok("compact");
    assert_eq!(cli.margin_and_loss(), (70, 0, Some(0), 25));
    assert_eq!(
        Vec::from_iter(cli.json("group list").as_array().unwrap().iter().map(|group| &group["group"])),
        ["g", "safe"]
    );

    let node = cli.0.serve(&["--group-initial-delay", "0s"]);
    let members = ClientLibrary::Confluent.join(node.address(), "t", &[("g", 2)], &[]);
    wait_until("the group looks healthy", || {
        let group = cli.json("group describe g");
        group["lag"] == 0 && group["state"] == "Stable" && group["members"] == 2 && group["idle_members"] == 1
    });
    assert_eq!(cli.margin_and_loss(), (70, 30, None, 25));
    assert!(collapse_spaces(&cli.ok("group describe g")).contains("Z t:0"), "a member's row lacks its partition");
    let loss = &cli.partition("g")["losses"][0];
    assert_eq!((&loss["from_offset"], &loss["until_offset"]), (&json!(45), &json!(70)));
    assert!(collapse_spaces(&cli.ok("group describe g")).contains("RECORDS WHEN t 0 45 69 25 "));

    cli.ok("group reset g --topic t --to current --yes");
    assert_eq!(cli.margin_and_loss(), (70, 30, None, 0));
    members.close();
}

#[test]
fn a_hold_keeps_unread_records_for_at_most_its_maximum_time() {
    let store = Store::directory();
    let cli = Cli::new(&store, 1000);
    cli.run("group hold nobody --max 1d").assert_fails(1, "there is no group");
    cli.ok("group hold g --max 50h");
    let preview = cli.run(&format!("topic alter t -c retention.ms={}", 35 * HOUR_MS));
    assert!(collapse_spaces(&preview.stderr).contains("COMPACTED g 1 0 25 0"), "{preview:?}");
    cli.retain_hours(35);
    assert_eq!(cli.margin_and_loss(), (45, 0, Some(25), 0));
    assert_eq!(cli.ok("consume t").lines().count(), 55);
    let cost = cli.json("cost");
    let held_bytes = cost["topics"][0]["held_bytes"].as_u64().unwrap();
    assert!((2500..3500).contains(&held_bytes) && cost["holds"][0]["held_bytes"] == held_bytes, "{cost}");
    assert!(collapse_spaces(&cli.ok("cost")).contains("HELD $/MONTH g 2d2h 2."));

    // Retention removes what the group has read. While the group reads no more, the compactor writes nothing.
    let node = cli.0.serve(&["--roles", "writer"]);
    assert_eq!(Wire::connect(node.address()).commit("g", None, "t", 52), 0);
    cli.ok("compact --gc-grace 0s");
    assert_eq!(cli.margin_and_loss(), (52, 0, Some(35), 0));
    let head = cli.json("topic describe t");
    let commit = cli.ok("inspect");
    cli.ok("compact --gc-grace 0s");
    assert_eq!((cli.json("topic describe t"), cli.ok("inspect")), (head, commit));

    let shorter = cli.run("group hold g --max 10h").stderr;
    assert!(shorter.contains("instead of 2d2h\nthat covers t\n") && shorter.contains("8 records will go"), "{shorter}");
    cli.ok("compact");
    assert_eq!(cli.margin_and_loss(), (60, 0, Some(0), 8));
    assert!(cli.run("group release g").stderr.contains("10 records will go"));
    cli.ok("compact");
    assert_eq!(cli.margin_and_loss(), (70, 0, Some(0), 18));
    assert_eq!(cli.partition("g")["losses"].as_array().unwrap().len(), 1);
    assert!(cli.run("group reset g --topic t --to start --yes").stderr.contains("its 18 lost records"));
    assert_eq!(cli.margin_and_loss(), (70, 0, Some(5), 0));
}

#[test]
fn a_subscriber_with_no_commit_in_a_partition_loses_only_what_came_after_it_began() {
    let store = Store::directory();
    let cli = Cli(Siltlog::new(BINARY, &store));
    let produce = |partition, count| cli.0.run_with_input(&["produce", "t", "-p", partition], "v\n".repeat(count));
    cli.ok("topic create t -p 2");
    produce("1", 7).success();
    let node = cli.0.serve(&["--roles", "writer", "--group-initial-delay", "0s"]);
    let mut wire = Wire::connect(node.address());
    let joined = wire.call(&join("g", &text("")).with_protocol_type(text("consumer")), 3);
    let member = GroupMember(joined.member_id, joined.generation_id);
    wire.call(&sync("g", &member), 3);
    assert_eq!([wire.commit("g", Some(&member), "t", 0), wire.commit("assigner", None, "t", 0)], [0, 0]);
    cli.ok("topic alter t -p 3");
    produce("1", 20).success();
    produce("2", 300).success();

    let soon = cli.run("topic alter t -c retention.ms=300000 --yes");
    assert!(
        soon.stderr.contains("group g will lose 320 records within") && !soon.stderr.contains("assigner"),
        "{soon:?}"
    );
    let group = cli.json("group describe g");
    assert!(group["margin_seconds"].as_f64().unwrap() <= 300.0 && group["lag_seconds"].as_f64().unwrap() > 0.0);
    // The group's lag is what it stands to lose, and `uncounted` says how many records the lag leaves out.
    let lag_fields = |group: &Value| json!([group["lag"], group["lag_gone"], group["uncounted"]]);
    assert_eq!(lag_fields(&group), json!([320, 0, 7]));
    assert_eq!(lag_fields(&cli.json("group describe assigner")), json!([0, 0, 327]));
    assert!(cli.run("group list").stderr.contains("the lag of group assigner leaves out 327 records"));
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

    cli.retain_hours(0);
    let group = cli.json("group describe g");
    assert_eq!((lag_fields(&group), &group["lag_seconds"]), (json!([320, 320, 0]), &Value::Null));
    let losses = group["partitions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|partition| json!([partition["committed"], partition["lost"]]));
    assert_eq!(json!(Vec::from_iter(losses)), json!([[null, 300], [null, 20], [0, 0]]));
    assert_eq!(cli.json("group describe assigner")["lost"], 0);
    let all = OffsetFetchRequest::default().with_group_id(text("g").into()).with_topics(None);
    assert_eq!(wire.call(&all, 7).topics[0].partitions.len(), 1);

    assert_eq!(wire.commit("assigner", None, "t", 9), 0);
    assert!(cli.run("group list").stderr.contains("the offset of group assigner is past the end of 1 partition"));
    wait_until("the metrics show the offset that is past the end", || {
        has_series(&["partitions_past_end{group=\"assigner\"} 1\n"])
    });
}

#[test]
fn records_that_are_gone_have_no_age() {
    let store = Store::directory();
    let cli = Cli::new(&store, 1000);
    cli.ok("topic trim t --before 70 --yes");
    assert!(collapse_spaces(&cli.ok("group describe g")).contains("Lag 55 (25 gone, the rest up to 1d6h)"));
    cli.ok("topic trim t --before 100 --yes");
    assert!(collapse_spaces(&cli.ok("group describe g")).contains("Lag 55 (all gone)"));
    assert_eq!(cli.partition("g")["lag_seconds"], Value::Null);
}

#[test]
fn retention_by_size_has_a_margin_and_respects_a_hold() {
    let store = Store::directory();
    let cli = Cli::new(&store, 1000);
    cli.ok("topic alter t --unset retention.ms");
    assert_eq!(cli.margin_and_loss(), (0, 45, None, 0));
    cli.ok("topic alter t -c retention.bytes=1000000 --yes");
    assert!(cli.partition("g")["margin_seconds"].as_f64().unwrap() > 0.0);

    cli.ok("group hold g --max 5h");
    cli.ok("topic alter t -c retention.bytes=2000 --yes");
    cli.ok("compact");
    assert_eq!(cli.margin_and_loss(), (45, 0, Some(5), 0));
    cli.ok("group hold g --max 1ms");
    cli.ok("compact");
    assert_eq!(cli.margin_and_loss(), (80, 0, Some(0), 35));
}

#[test]
fn a_trim_overrides_a_hold_and_what_key_compaction_removed_is_no_loss() {
    let store = Store::directory();
    let cli = Cli(Siltlog::new(BINARY, &store));
    cli.ok("topic create t -c cleanup.policy=compact,delete");
    // Of the first 50 records only those at 0 and 30 are the last of their keys.
    let key = |n: u32| if n == 0 || n == 30 || n >= 50 { n } else { n + 50 };
    cli.0
        .run_with_input(&["produce", "t", "-K", ":"], String::from_iter((0..100).map(|n| format!("{}:v\n", key(n)))))
        .success();
    cli.ok("group reset g --topic t --to 1 --yes");
    cli.ok("group hold g --max 1d");
    cli.ok("compact --gc-grace 0s");
    assert_eq!(cli.margin_and_loss(), (0, 1, None, 0));
    cli.ok("topic trim t --before 30 --yes");
    assert_eq!(cli.margin_and_loss(), (30, 0, None, 0));

    let trimmed = cli.run("topic trim t --before 55 --yes");
    assert!(collapse_spaces(&trimmed.stderr).contains("COMPACTED g 1 6 0 0"), "{trimmed:?}");
    assert_eq!(cli.margin_and_loss(), (55, 0, Some(0), 6));
}

#[test]
fn destructive_commands_preview_and_ask_and_group_names_are_escaped() {
    let store = Store::directory();
    let cli = Cli::new(&store, 1000);
    let preview = cli.run("group reset g --topic t --to -25h");
    preview.assert_fails(2, "--yes");
    assert!(
        collapse_spaces(&preview.stderr).contains("LOST 0 0 45 80 100 0 the group will skip 35 offsets"),
        "{preview:?}"
    );
    cli.run("group reset g --topic t --to 101 --yes").assert_fails(1, "past the end");
    cli.run("group reset g --topic none --to end --yes").assert_fails(1, "no topic");
    assert!(collapse_spaces(&cli.run("topic delete t").stderr).contains("COMPACTED g 1 55 0 0"));
    cli.run("group delete g").assert_fails(2, "--yes");
    assert_eq!(cli.partition("g")["committed"], 45);
    cli.ok("group delete g --yes");
    cli.run("group describe g").assert_fails(1, "there is no group");

    cli.ok("group reset a\tb\n\x1b[31m/../é --topic t --to end --yes");
    assert_eq!(cli.json("group list")[0]["group"], "a\tb\n\x1b[31m/../é");
    assert!(cli.ok("group list").lines().nth(1).unwrap().starts_with(r"a\tb\n\u{1b}[31m/../é  Empty"));
}
