//! Tests of the commands `topic`, `consume`, `inspect` and `completions`, and of what all commands have in common.

use std::process::Stdio;

use serde_json::{Value, json};
use siltlog_rig::{Siltlog, Store};

use crate::BINARY;
use crate::input::{column, consume_json};

fn json(siltlog: &Siltlog, args: &[&str]) -> Value {
    siltlog.run(args).success().parse().unwrap()
}

/// Produces the values 0 to 4 to topic `t`, dated 1, 4, 2, 5 and 3 January 2020.
fn with_five_days(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    let lines: String = [1, 4, 2, 5, 3]
        .iter()
        .zip(0..)
        .map(|(day, n)| format!("{{\"value\":\"{n}\",\"timestamp\":\"2020-01-0{day}\"}}\n"))
        .collect();
    siltlog.run_with_input(&["produce", "t", "--format", "json"], lines).success();
    siltlog
}

#[test]
fn only_commands_that_create_a_topic_create_a_store() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store).with_env("SILTLOG_STORE", "absent");
    for command in [&["topic", "list"][..], &["consume", "t"], &["inspect"], &["topic", "delete", "t", "--yes"]] {
        siltlog.run(command).assert_fails(1, "there is no Siltlog store at absent");
    }
    siltlog.run(&["topic", "create", "no good"]).assert_fails(1, "cannot be a topic's name");
    siltlog.run(&["topic", "create", "t", "-p", "1000000"]).assert_fails(1, "a topic has at most");
    assert!(!store.scratch().join("absent").exists());
}

#[test]
fn a_trim_is_carried_out_even_if_nobody_reads_its_preview() {
    let store = Store::directory();
    let siltlog = with_five_days(&store);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut trim = siltlog.command(&["topic", "trim", "t", "--before", "end", "--yes"]);
    assert!(trim.stderr(writer).status().unwrap().success());
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "");
}

#[test]
fn a_topic_is_not_restored_if_its_name_collides_with_another_topics() {
    let store = Store::directory();
    let script =
        "siltlog topic create a.b; siltlog topic delete a.b -y; siltlog topic create a_b; siltlog topic restore a.b";
    Siltlog::new(BINARY, &store).run_script(script).assert_fails(1, "differs from it only in '.' and '_'");
}

#[test]
fn bad_usage_exits_with_two() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["consume", "t", "--from", "yesterday"]).assert_fails(2, "a span back from now");
    siltlog.run(&["produce", "t", "--format", "json", "-K", ":"]).assert_fails(2, "--format lines");
    siltlog.run(&["topic", "list", "--store", "gs://bucket"]).assert_fails(2, "s3://bucket/prefix");
    siltlog.clone().with_env("SILTLOG_MEMORY", "lots").run(&["serve"]).assert_fails(2, "512MiB");
    assert!(siltlog.run(&["completions", "zsh"]).success().contains("--flush-interval"));
}

#[test]
fn a_topic_is_described_and_altered_and_destructive_changes_need_confirmation() {
    let store = Store::directory();
    let siltlog = with_five_days(&store);
    siltlog.run(&["topic", "create", "t"]).assert_fails(1, "already exists");
    assert!(siltlog.run(&["topic", "alter", "t", "-p", "2"]).stderr.contains("keys will move"));
    for command in
        [&["topic", "alter", "t", "-c", "retention.ms=5"][..], &["topic", "trim", "t", "--before", "2020-01-03"]]
    {
        let before = json(&siltlog, &["topic", "describe", "t", "--json"]);
        siltlog.run(command).assert_fails(2, "--yes");
        assert_eq!(json(&siltlog, &["topic", "describe", "t", "--json"]), before);
        siltlog.run(&[command, &["--yes"]].concat()).success();
    }
    siltlog.run(&["topic", "alter", "t", "-c", "retention.ms=6"]).success();

    let topic = json(&siltlog, &["topic", "describe", "t", "--json"]);
    assert_eq!((&topic["name"], &topic["config"]["retention.ms"]), (&json!("t"), &json!("6")));
    assert!(topic["id"].is_string() && topic["stored_bytes"].as_u64() > Some(0));
    let partitions = topic["partitions"].as_array().unwrap();
    assert_eq!(
        ["partition", "start_offset", "end_offset"].map(|field| column(partitions, field)),
        [json!([0, 1]), json!([1, 0]), json!([5, 0])]
    );
    assert_eq!(json(&siltlog, &["topic", "list", "--json"]), json!([topic]));
    assert!(
        siltlog.run(&["topic", "list"]).success().starts_with("NAME  PARTITIONS  RECORDS  STORED\nt     2           4")
    );
}

#[test]
fn a_deleted_topic_frees_its_name_and_can_be_restored_until_purged() {
    let store = Store::directory();
    let siltlog = with_five_days(&store);
    siltlog.run(&["topic", "delete", "t"]).assert_fails(2, "holds 5 records");
    siltlog.run(&["topic", "delete", "t", "--yes"]).success();
    siltlog.run(&["consume", "t"]).assert_fails(1, "topic restore");
    siltlog.create_topic("t", 1);
    siltlog.run(&["topic", "restore", "t"]).assert_fails(1, "--as");
    siltlog.run(&["topic", "restore", "t", "--as", "old"]).success();
    assert_eq!(["t", "old"].map(|topic| consume_json(&siltlog, &[topic]).len()), [0, 5]);
    siltlog.run(&["topic", "delete", "old", "--yes"]).success();
    siltlog.run(&["topic", "delete", "old", "--purge", "--yes"]).success();
    siltlog.run(&["topic", "restore", "old"]).assert_fails(1, "no deleted topic");
}

#[test]
fn consume_selects_by_offset_count_and_exactly_by_unordered_time() {
    let store = Store::directory();
    let siltlog = with_five_days(&store);
    let cases: [(&[&str], &str); 9] = [
        (&[], "01234"),
        (&["--from", "1", "--until", "3"], "12"),
        (&["--from", "end"], ""),
        (&["--last", "2"], "34"),
        (&["--last", "9", "-n", "2"], "01"),
        (&["--from", "2020-01-03"], "134"),
        (&["--from", "2020-01-02", "--until", "2020-01-04T00:00:00Z"], "24"),
        (&["--from", "-2h"], ""),
        (&["--follow", "--until", "5"], "01234"),
    ];
    for (flags, expected) in cases {
        assert_eq!(
            siltlog.run(&[&["consume", "t"], flags].concat()).success().replace('\n', ""),
            expected,
            "{flags:?}"
        );
    }
    siltlog.run(&["consume", "t", "-p", "1"]).assert_fails(1, "no partition 1");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let store = Store::directory();
    let siltlog = with_five_days(&store);
    for command in [
        &["consume", "t"][..],
        &["consume", "t", "--format", "json"],
        &["topic", "list"],
        &["inspect"],
        &["completions", "bash"],
    ] {
        let (closed, pipe) = std::io::pipe().unwrap();
        drop(closed);
        let output = siltlog.command(command).stdout(pipe).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{command:?}");
    }
}

#[test]
fn inspect_shows_the_head_and_any_manifest_object_even_in_a_damaged_store() {
    let store = Store::directory();
    let siltlog = with_five_days(&store);
    let node = siltlog.serve(&["--volume-commits", "1"]);
    crate::wire::Wire::connect(node.address()).produce("t", crate::wire::batch("v"));
    siltlog_rig::wait_until("there is a checkpoint", || !store.list("manifest/checkpoints").is_empty());
    let head = json(&siltlog, &["inspect"])["head"].clone();
    let checkpoint = json(&siltlog, &["inspect", head["key"].as_str().unwrap()])["checkpoint"].clone();
    assert_eq!(
        (&checkpoint["last_commit"], &checkpoint["topics"][0]["partitions"][0]["end_offset"]),
        (&head["id"], &json!(6))
    );

    let commits = store.list("manifest/commits");
    assert_eq!(json(&siltlog, &["inspect", "manifest/commits"])["keys"], json!(commits));
    store.flip_byte(&commits[0], 30);
    siltlog.run(&["inspect", &commits[0]]).assert_fails(1, "is corrupt");
    assert_eq!(json(&siltlog, &["inspect", &commits[1]])["commit"]["facts"][0]["topic_created"]["name"], "t");
}
