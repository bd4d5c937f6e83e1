//! Tests `siltlog produce --subject`.

use serde_json::{Value, json};
use siltlog_rig::{Process, Tool, python, skipped_without};

use super::{TestEnv, record};

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn confluent_kafkas_deserializers_read_what_is_encoded_and_so_does_produce() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let avro = json!({"type": "record", "name": "Order", "fields": [
        {"name": "id", "type": "long"},
        {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2}},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "tags", "type": {"type": "map", "values": {"type": "array", "items": ["float", "string"]}}},
        {"name": "next", "type": ["null", "Order"]},
        {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}, "default": "PAID"},
    ]});
    let protobuf = r#"syntax = "proto3"; package shop;
        import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto";
        message Refund {}
        message Order { sint64 id = 1; google.protobuf.Timestamp at = 2; map<int32, Order> parts = 3;
            repeated fixed32 counts = 4; oneof payer { string name = 5; bytes card = 6; } google.protobuf.Struct more = 7; }"#;
    let at = "2026-01-05T09:00:00.250Z";
    let cases = [
        (
            "avro",
            json!({"schema": avro.to_string()}),
            format!(r#"{{"id":-1,"total":-1234567890123456789012.5,"at":"{at}","tags":{{"é":[0.5,"a"]}}}}"#),
            json!({"id": -1, "total": "-1234567890123456789012.50", "at": "2026-01-05 09:00:00.250000+00:00",
                "tags": {"é": [0.5, "a"]}, "next": null, "state": "PAID"}),
        ),
        (
            "protobuf",
            json!({"schemaType": "PROTOBUF", "schema": protobuf}),
            format!(r#"{{"id":-1,"at":"{at}","parts":{{"-2":{{"name":""}}}},"counts":[0,7],"more":{{"a":[null]}}}}"#),
            json!({"id": "-1", "at": at, "parts": {"-2": {"name": ""}}, "counts": [0, 7], "more": {"a": [null]}}),
        ),
        (
            "json",
            json!({"schemaType": "JSON", "schema": r#"{"type": "object", "required": ["id"]}"#}),
            format!(r#"{{"id":-1,"at":"{at}"}}"#),
            json!({"id": -1, "at": at}),
        ),
    ];
    let env = TestEnv::new();
    for (topic, schema, input, expected) in cases {
        env.registry.register(&format!("{topic}-value"), schema);
        let flags = format!("--subject {topic}-value {}", if topic == "protobuf" { "--message Order" } else { "" });
        let script = format!(
            "echo '{input}' | siltlog produce {topic} {flags} --key-field id --timestamp-field at
             siltlog consume {topic} --decode --format json > decoded.json
             siltlog produce {topic} decoded.json {flags} --format json
             siltlog consume {topic} --format json"
        );
        let stored = lines(&env.siltlog.run_script(&script).success());
        for part in ["key", "timestamp", "value", "value_base64"] {
            assert_eq!(stored[0][part], stored[1][part], "{topic}");
        }
        assert_eq!((&stored[0]["key"], &stored[0]["timestamp"]), (&json!("-1"), &json!(1_767_603_600_250_i64)));
        let mut reader = python("deserializers.py");
        let read = Process::run(reader.args([env.node.address(), &env.url(), topic, "shop.Order"]), []).success();
        assert_eq!(lines(&read), [expected.clone(), expected]);
    }
}

#[test]
fn a_value_that_does_not_fit_is_named_and_a_new_version_stores_nothing_twice() {
    let TestEnv { registry, siltlog, node: _node, store: _store } = TestEnv::new();
    let run = |script: &str| siltlog.run_script(script);
    run("echo '{}' | siltlog produce t --subject s").assert_fails(1, "there is no subject \"s\"");
    registry.register("s", record(&["a"]));
    run("echo '{}' | siltlog produce t --subject s --message M").assert_fails(1, "only a Protobuf schema");
    run("echo '{}' | siltlog produce t --subject s -H __value_schema_id=x").assert_fails(2, "would override");

    run(r#"printf '{"a":1}\n\n{"a":2.5}\n' > bad.jsonl; sed s/2.5/2/ bad.jsonl > good.jsonl"#).success();
    let misfit = "it does not fit version 1 of \"s\": a: 2.5 is not a whole number";
    run("siltlog produce t bad.jsonl --subject s").assert_fails(1, &format!("line 3 of bad.jsonl: {misfit}"));
    run("siltlog consume t").assert_fails(1, "there is no topic");
    run("cat bad.jsonl | siltlog produce t --subject s").assert_fails(1, "stored: 1 record");

    registry.register("s", record(&["a", "b?"]));
    run("cat good.jsonl | siltlog produce t --subject s --resume").assert_fails(1, "--subject-version");
    run("cat good.jsonl | siltlog produce t --subject s --subject-version 1 --resume").success();
    run(r#"echo 'k:{"a":3}' | siltlog produce t --subject s -K :"#).success();
    let stored = lines(&run("siltlog consume t --decode").success());
    assert_eq!(stored, [json!({"a": 1}), json!({"a": 2}), json!({"a": 3, "b": 0})]);
}

#[test]
fn whole_records_keep_their_tombstones_and_strings() {
    let TestEnv { registry, siltlog, node: _node, store: _store } = TestEnv::new();
    registry.register("text", json!({"schema": "\"string\""}));
    registry.register("record", record(&["a"]));
    let input = r#"{"value": "{\"a\":1}", "headers": [{"key": "__value_schema_id", "value_base64": "AAAAAAk="}]}
        {"value": null}"#;
    for (subject, value) in [("text", json!("{\"a\":1}")), ("record", json!({"a": 1}))] {
        siltlog.run_with_input(&["produce", subject, "--subject", subject, "--format", "json"], input).success();
        let stored = lines(&siltlog.run(&["consume", subject, "--decode", "--format", "json"]).success());
        assert_eq!(Vec::from_iter(stored.iter().map(|record| &record["value"])), [&value, &Value::Null]);
    }
}
