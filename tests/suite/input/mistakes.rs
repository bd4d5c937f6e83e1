//! Tests that `siltlog produce` catches two mistakes before it stores anything: a key field that no record has, and
//! records that retention would remove at once.

use serde_json::json;
use siltlog_rig::{Process, Siltlog, Store};

use super::{column, consume_json};
use crate::BINARY;

#[test]
fn a_key_field_that_no_record_has_is_refused_and_a_similar_name_is_suggested() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("piped", 1);
    let lines = "{\"id\":1,\"user\":{\"email\":\"a\"}}\n".repeat(3);
    store.scratch_file("a", &lines);
    for (flags, help) in [
        (["--key-field", "ID"], "no record has the key field \"ID\"; did you mean \"id\"?"),
        (["--key-field", "email"], "did you mean \"user.email\"?"),
        (["--key-field", "zzz"], "the fields are 'id', 'user', 'user.email'"),
        (["-K", "\\t"], "no record has the key separator \"\\t\"; the lines have ',', ':'"),
    ] {
        siltlog.run(&[&["produce", "new", "a"], &flags[..]].concat()).assert_fails(1, help);
        siltlog.run_with_input(&[&["produce", "piped"], &flags[..]].concat(), &*lines).assert_fails(1, help);
    }
    siltlog.run(&["consume", "new"]).assert_fails(1, "there is no topic");
    assert_eq!(siltlog.run(&["consume", "piped"]).success(), "");
}

#[test]
fn records_without_the_key_are_stored_once_another_has_it() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let mut producer = Process::spawn(&mut siltlog.command(&["produce", "t", "--key-field", "id"]));
    producer.write_stdin("{}\n");
    producer.wait_for("it warns", |producer| producer.stderr().contains("nothing is stored until").then_some(()));
    producer.write_stdin("{\"id\":1}\n{}\n");
    producer.finish().success();
    store.scratch_file("a", "{}\n");
    store.scratch_file("b", "{\"id\":null}\n");
    siltlog.run(&["produce", "t", "a", "b", "--key-field", "id"]).success();
    assert_eq!(column(&consume_json(&siltlog, &["t"]), "key"), json!([null, "1", null, null, null]));
}

#[test]
fn keys_are_taken_from_the_json_that_encoders_really_write() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let deep = format!("{{\"a\":{}{},\"o\":{{\"k\":\"deep\"}}}}", "[".repeat(200), "]".repeat(200));
    let lines = [
        r#"{"x": NaN, "y": [-Infinity], "o": {"k": "a\u00e9"}}"#,
        r#"{"o": {"k": NaN}}"#,
        r#"{"o": {"k": "\ud83d"}}"#,
        r#"{"o": {"k": "\ud83e"}}"#,
        r#"{"o": {"k": 1, "\u006b": 2}}"#,
        &deep,
    ];
    siltlog.run_with_input(&["produce", "t", "--key-field", "o.k"], lines.join("\n")).success();
    let stored = consume_json(&siltlog, &["t"]);
    assert_eq!(column(&stored, "value"), json!(lines));
    assert_eq!(column(&stored, "key"), json!(["aé", "NaN", null, null, "2", "deep"]));
    assert_eq!(column(&stored[2..4], "key_base64"), json!(["7aC9", "7aC+"]));
}

#[test]
fn records_older_than_the_retention_need_confirmation() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "retention.ms=86400000"]).success();
    let (young, old) = ("{\"value\":\"young\"}\n", "{\"value\":\"old\",\"timestamp\":\"2020-01-01\"}\n");
    store.scratch_file("a", young);
    store.scratch_file("b", old);
    let files = ["produce", "t", "--format", "json", "a", "b"];
    siltlog.run(&files).assert_fails(2, "retention will remove 1 of 2 records");
    siltlog.run_with_input(&files[..4], format!("{young}{old}")).assert_fails(2, "pass --yes");
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "");

    let mut follower = Process::spawn(&mut siltlog.command(&["consume", "t", "--follow"]));
    let producer = Process::spawn(&mut siltlog.command(&files[..4]));
    producer.write_stdin(young);
    follower.wait_for_line(0);
    producer.write_stdin(old);
    producer.finish().assert_fails(2, "add --resume --yes");
    siltlog.run(&[&files[..], &["--resume", "--yes"]].concat()).success();
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "young\nold\n");
}
