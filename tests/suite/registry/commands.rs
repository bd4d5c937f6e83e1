//! Tests `siltlog schema` on a store with no node.

use serde_json::{Value, json};
use siltlog_rig::{ProcessOutput, Siltlog, Store};

use super::{record_schema, run_json};
use crate::BINARY;

fn run(siltlog: &Siltlog, line: &str) -> ProcessOutput {
    siltlog.run(&Vec::from_iter(["schema"].into_iter().chain(line.split(' '))))
}

#[test]
fn schemas_are_added_checked_listed_and_printed() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    for (name, fields) in [("v1.avsc", &["x"][..]), ("v2.avsc", &["x", "y?"]), ("bad.avsc", &["x", "needed"])] {
        store.scratch_file(name, record_schema(fields).to_string());
    }
    assert!(run(&siltlog, "add s v1.avsc").stderr.contains(r#"added version 1 of "s", with the id 1"#));
    assert_eq!(run_json(&siltlog, "schema add s v1.avsc")["created"], false);
    assert!(run(&siltlog, "check typo bad.avsc").stderr.contains("there is no subject"));
    assert_eq!(
        run_json(&siltlog, "schema check s v2.avsc"),
        json!({"compatible": true, "level": "BACKWARD", "messages": []})
    );
    for command in ["check", "add"] {
        run(&siltlog, &format!("{command} s bad.avsc")).assert_fails(1, "needed");
    }
    assert_eq!(run_json(&siltlog, "schema add s v2.avsc")["version"], 2);

    let printed = |line| serde_json::from_str::<Value>(&run(&siltlog, line).success()).unwrap();
    assert_eq!(printed("get s"), record_schema(&["x", "y?"]));
    assert_eq!([printed("get s --version 1"), printed("get --id 1")], [record_schema(&["x"]), record_schema(&["x"])]);
    run(&siltlog, "get s --version 3").assert_fails(1, "no version 3");
    run(&siltlog, "get t").assert_fails(1, "siltlog schema list");
    let listed = run(&siltlog, "list").success();
    assert_eq!(
        Vec::from_iter(listed.lines().nth(1).unwrap().split_whitespace()),
        ["s", "AVRO", "2", "2", "2", "BACKWARD", "READWRITE"]
    );
    assert_eq!(run_json(&siltlog, "schema list s")[1], run_json(&siltlog, "schema get s"));

    let settings = run_json(&siltlog, "schema config s --level full-transitive --mode readonly");
    assert_eq!(
        settings,
        json!({"level": "FULL_TRANSITIVE", "level_is_set": true, "mode": "READONLY", "mode_is_set": true})
    );
    run(&siltlog, "add s bad.avsc").assert_fails(1, "READONLY");
    run(&siltlog, "config --mode import").assert_fails(1, "--force");
    run(&siltlog, "config --level sideways").assert_fails(2, "backward");
    run(&siltlog, "config s --level none --mode default").success();
    assert_eq!(run_json(&siltlog, "schema add s bad.avsc")["version"], 3);
}

#[test]
fn files_are_read_as_editors_save_them_and_their_type_is_inferred() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let money = "syntax = \"proto3\";\r\n// In cents.\r\nmessage Money {\r\n  int64 cents = 1;\r\n}\r\n";
    let utf16 = Vec::from_iter(format!("\u{feff}{money}").encode_utf16().flat_map(u16::to_le_bytes));
    let avro = record_schema(&["x"]).to_string();
    for (name, bytes, kind, id) in [
        ("money.proto", money.replace('\r', "").into_bytes(), "PROTOBUF", 1),
        ("marked.PROTO", format!("\u{feff}{money}").into_bytes(), "PROTOBUF", 1),
        ("wide.proto", utf16, "PROTOBUF", 1),
        ("marked.avsc", format!("\u{feff}{avro}\r\n").into_bytes(), "AVRO", 2),
        ("avro.json", avro.clone().into_bytes(), "AVRO", 2),
        ("order.schema.json", br#"{"type": "object"}"#.to_vec(), "JSON", 3),
    ] {
        store.scratch_file(name, bytes);
        assert_eq!(run_json(&siltlog, &format!("schema add {name} {name}"))["id"], id, "{name}");
        assert_eq!(run_json(&siltlog, &format!("schema get {name}"))["type"], kind, "{name}");
    }

    let order = "syntax = \"proto3\"; import \"a/money.proto\"; message Order { Money total = 1; }";
    let add = |flags: &[&str]| siltlog.run_with_input(&[&["schema", "add", "orders", "-"], flags].concat(), order);
    add(&[]).assert_fails(2, "--type");
    add(&["--type", "protobuf"]).assert_fails(1, "a/money.proto");
    add(&["--type", "protobuf", "--reference", "a/money.proto=money.proto:2"]).assert_fails(1, "no version 2");
    add(&["--type", "protobuf", "--reference", "a/money.proto=money.proto"]).success();
    add(&["--reference", "a/money.proto=money.proto:1"]).success();
    let stored = run_json(&siltlog, "schema get orders");
    assert_eq!((&stored["version"], &stored["references"][0]["version"]), (&json!(1), &json!(1)));

    for (bytes, why) in [
        (json!({"schema": avro}).to_string().into_bytes(), "a request to a registry"),
        (b" \n".to_vec(), "is empty"),
        (b"\"caf\xe9\"".to_vec(), "not text"),
        (vec![b' '; 5 << 20], "1 MiB"),
    ] {
        store.scratch_file("wrong.json", bytes);
        run(&siltlog, "add wrong wrong.json").assert_fails(1, why);
    }
    run(&siltlog, "add wrong missing.avsc").assert_fails(1, "cannot open missing.avsc");
}

#[test]
fn a_permanent_delete_shows_what_could_no_longer_be_decoded_and_asks() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("orders", 1);
    siltlog.run_with_input(&["produce", "orders"], "a\nb\n").success();
    for (subject, field) in [("orders-value", "x?"), ("orders-value", "y?"), ("orders-value", "z?"), ("other", "x?")] {
        siltlog.run_with_input(&["schema", "add", subject, "-"], record_schema(&[field]).to_string()).success();
    }
    run(&siltlog, "delete orders-value --version latest").success();
    run(&siltlog, "delete orders-value --version 3").assert_fails(1, "--permanent");
    assert_eq!(run_json(&siltlog, "schema get orders-value --version 3")["deleted"], true);

    let asked = run(&siltlog, "delete orders-value --permanent");
    for text in
        ["--yes", "stays, as another version has it", "is forgotten", "never be decoded", "orders has 2 records"]
    {
        asked.assert_fails(2, text);
    }
    assert_eq!(run_json(&siltlog, "schema list")[0]["versions"], 2);
    run(&siltlog, "delete orders-value --permanent --yes").success();
    assert_eq!(run_json(&siltlog, "schema list --deleted").as_array().unwrap().len(), 1);
    run(&siltlog, "get --id 1").success();
    run(&siltlog, "get --id 2").assert_fails(1, "no schema");
}

#[test]
fn a_delete_warns_if_a_topic_validates_against_the_subject() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "a-b", "-c", "confluent.value.schema.validation=true"]).success();
    for (subject, field) in [("a-b-value", "x?"), ("a-b-value", "y?"), ("a-b-key", "x?")] {
        siltlog.run_with_input(&["schema", "add", subject, "-"], record_schema(&[field]).to_string()).success();
    }
    let warning = "topic a-b has confluent.value.schema.validation=true, so it will refuse";
    run(&siltlog, "delete a-b-value --permanent").assert_fails(2, &format!("{warning} every record"));
    run(&siltlog, "delete a-b-value --version 1").assert_fails(0, &format!("{warning} records that"));
    for line in ["delete a-b-key", "delete a-b-value --version 1 --permanent --yes"] {
        let deleted = run(&siltlog, line);
        assert!(deleted.status.success() && !deleted.stderr.contains("refuse"), "{deleted:?}");
    }
}
