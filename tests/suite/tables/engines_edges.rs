//! Tests that engines read every type, every partitioning, an empty table and unusual paths.

use serde_json::{Value, json};
use siltlog_rig::{Store, Tool, heavy_test_lock, skipped_without};

use super::engines::{LIGHT_ENGINES, Lake, SPARK, with};

/// One record a day, so that each has a file whose bounds are its own values. A wrong bound then loses a row. The last
/// two come after the schema has changed.
const RECORDS: [&str; 5] = [
    r#"{"at":"2026-01-01T00:00:00Z","date":"0001-01-01","hour":-2147483647,"paid":true,"count":-9007199254740991,
        "ratio":-1.5,"digit":-9,"cents":-1.28,"huge":-9999999999999999999999999999.9999999999,"text":"","blob":"",
        "local":"1969-12-31T23:59:59.999999","tags":{},"stops":[],"ship":{"city":"Leeds"}}"#,
    r#"{"at":"2026-01-02T23:59:59.999000Z","date":"1969-12-31","hour":7,"paid":false,"count":3,"ratio":"NaN","digit":0,
        "cents":1.28,"huge":0.0000000001,"text":"sixteen letters 😀 and a tail that is cut from the bounds",
        "blob":"//////////////////////////8=","local":"2026-01-02T00:00:00","tags":{"a":{"n":1},"b":{"n":null}},
        "stops":[{"city":"York"},{"city":null}],"ship":{"city":null},"_kafka_timestamp_day":"a field"}"#,
    r#"{"at":"2026-01-03T12:00:00Z"}"#,
    r#"{"at":"2026-01-04T00:00:00Z","date":"9999-12-31","hour":2147483647,"paid":true,"count":0.5,"ratio":2.5,"digit":9,
        "cents":9999999.99,"huge":9999999999999999999999999999.9999999999,"text":"fifteen letters😀😀 and more",
        "blob":"AIAAgACAAIAAgACAAIAAgACAAIA=","local":"9999-12-31T23:59:59.999999","tags":{"c":{"n":2,"note":"new"}},
        "stops":[{"city":"Hull","note":"new"}],"ship":{"city":"Ürümqi","note":"new"},"note":"new"}"#,
    r#"{"at":"2026-01-05T00:00:00Z","ratio":0.25,"text":"\uffee is above every surrogate in UTF-16","blob":"gA==",
        "ship":{"note":"alone"}}"#,
];
const FILTERED: [&str; 14] = [
    "at",
    "date",
    "hour",
    "paid",
    "count",
    "ratio",
    "digit",
    "cents",
    "huge",
    "text",
    "blob",
    "local",
    "ship.city",
    "ship.note",
];

/// An Avro schema with every type of column. The second version adds a field at each level, and makes a long a double.
fn schema(is_second: bool) -> String {
    let record = |name: &str, mut fields: Vec<(&str, Value)>| {
        fields.extend(is_second.then(|| ("note", json!("string"))));
        let fields =
            fields.into_iter().map(|(name, kind)| json!({"name": name, "type": ["null", kind], "default": null}));
        json!({"type": "record", "name": name, "fields": Value::from_iter(fields)})
    };
    let logical = |kind, name| json!({"type": kind, "logicalType": name});
    let decimal =
        |precision, scale| with(&logical("bytes", "decimal"), &json!({"precision": precision, "scale": scale}));
    let fields = vec![
        ("at", logical("long", "timestamp-micros")),
        ("date", logical("int", "date")),
        ("hour", json!("int")),
        ("paid", json!("boolean")),
        ("count", json!(if is_second { "double" } else { "long" })),
        ("ratio", json!("float")),
        ("digit", decimal(1, 0)),
        ("cents", decimal(12, 2)),
        ("huge", decimal(38, 10)),
        ("text", json!("string")),
        ("blob", json!("bytes")),
        ("local", logical("long", "local-timestamp-micros")),
        ("tags", json!({"type": "map", "values": record("Tag", vec![("n", json!("long"))])})),
        ("stops", json!({"type": "array", "items": record("Stop", vec![("city", json!("string"))])})),
        ("ship", record("Ship", vec![("city", json!("string"))])),
        ("_kafka_timestamp_day", json!("string")),
    ];
    record("Order", fields).to_string()
}

fn every_type_agrees(names: &[&str]) {
    let lake = Lake::new(Store::directory(), "orders");
    let lines = RECORDS.map(|record| record.replace('\n', "") + "\n");
    lake.run(&["table", "create", "orders"]);
    for (is_second, lines) in [(false, &lines[..3]), (true, &lines[3..])] {
        lake.run(&["schema", "add", "orders-value", &lake.store.scratch_file("order.avsc", schema(is_second))]);
        let input = lake.store.scratch_file("input.jsonl", lines.concat());
        lake.run(&["produce", "orders", &input, "--subject", "orders-value", "--timestamp-field", "at"]);
        lake.run(&["table", "sync"]);
    }
    let source = lake.store.scratch_file("source.jsonl", lines.concat());
    let rows = json!({"source": source, "records": lines.len()});
    let filtered = with(&rows, &json!({"filters": FILTERED}));
    lake.assert_agree(names, &[lake.by_catalog("orders", &filtered), lake.by_path("orders", &rows)]);
}

/// Makes a table of each partitioning, some of them at unusual paths. Each is read as it was while it was empty, and
/// after records from either side of the ends of periods have replaced one another.
fn every_layout_agrees(names: &[&str]) {
    let lake = Lake::new(Store::directory(), "events");
    lake.run(&["topic", "alter", "events", "-c", &format!("message.timestamp.after.max.ms={}", i64::MAX)]);
    let times = [
        "1970-01-01T00:00:00Z",
        "2025-12-31T23:59:59.999Z",
        "2026-01-01T00:00:00Z",
        "2026-01-01T01:00:00Z",
        "9999-12-31T23:59:59Z",
    ];
    let events = (0..50).map(|id| json!({"id": id, "at": times[id % times.len()], "date": "mine", "month": id}));
    let events = events.chain([json!({"id": 2, "at": times[1], "date": "again"})]);
    let lines = Vec::from_iter(events.map(|event| format!("{event}\n")));
    let source = lake.store.scratch_file("source.jsonl", lines.concat());
    let tables =
        [("day", "my lake"), ("hour", "date=2020-01-01/month=7"), ("month", "données/表"), ("none", "a+b,c@d~(e)")];
    for (period, folder) in tables {
        let to = lake.store.scratch().join(folder).display().to_string();
        lake.run(&["table", "create", "events", "--name", period, "--partition-by", period, "--upsert", "--to", &to]);
    }
    let empty = json!({"source": source, "records": 0});
    lake.assert_agree(names, &[lake.by_catalog("day", &empty), lake.by_path("none", &empty)]);

    for part in [&lines[..50], &lines[50..]] {
        let input = lake.store.scratch_file("input.jsonl", part.concat());
        lake.run(&["produce", "events", &input, "--key-field", "id", "--timestamp-field", "at"]);
        lake.run(&["table", "sync"]);
    }
    let rows = json!({"source": source, "records": lines.len(), "key": "id"});
    let filtered = with(&rows, &json!({"filters": ["_kafka_timestamp"]}));
    let checks = tables.map(|(period, _)| {
        assert_eq!(lake.describe(period)["delete_files"], 1);
        [lake.by_catalog(period, &rows), lake.by_path(period, &filtered)]
    });
    lake.assert_agree(names, checks.as_flattened());
}

#[test]
fn every_type_is_read_and_filtered_rightly_after_its_schema_changes() {
    if !skipped_without(&[Tool::Engines]) {
        every_type_agrees(LIGHT_ENGINES);
    }
}

#[test]
fn every_partitioning_is_read_rightly_at_any_path_even_while_empty() {
    if !skipped_without(&[Tool::Engines]) {
        every_layout_agrees(LIGHT_ENGINES);
    }
}

#[test]
#[ignore = "needs Spark"]
fn spark_reads_every_type_and_every_partitioning() {
    if !skipped_without(&[Tool::Iceberg]) {
        let _turn = heavy_test_lock();
        every_type_agrees(SPARK);
        every_layout_agrees(SPARK);
    }
}
