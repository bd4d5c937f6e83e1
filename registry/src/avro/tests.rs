//! The suite compares verdicts with Java's. These tests cover texts, messages and limits.

use serde_json::{Value, json};

use crate::SchemaType::Avro;
use crate::limits::MAX_JSON_NESTING;

fn record(name: &str, fields: Value) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

#[test]
fn spellings_of_one_schema_have_one_canonical_text() {
    let schema = Avro.accept(
        r#"{"fields": [{"type": {"type": "int"}, "name": "id", "order": "ascending"}, // The key.
            {"name": "next", "z": 1, "a": 2, "type": ["null", "shop.Order"]}], "name": "shop.Order", "type": "record"}"#,
    );
    let canonical = r#"{"type":"record","name":"Order","namespace":"shop","fields":[{"name":"id","type":"int"},{"name":"next","type":["null","Order"],"z":1,"a":2}]}"#;
    assert_eq!(schema.canonical_text(), canonical);
    assert_eq!(schema.normalized_text(), canonical.replace(r#""z":1,"a":2"#, r#""a":2,"z":1"#));
}

#[test]
fn what_kafka_connect_generates_is_accepted() {
    let decimal =
        json!({"type": "bytes", "logicalType": "decimal", "scale": 70, "precision": 64, "connect.version": 1});
    let fields = json!([
        {"name": "price", "type": [decimal, "null"], "default": "\u{0}"},
        {"name": "note", "type": ["string", "null"], "default": null},
        {"name": "count", "type": "int", "default": "none"},
    ]);
    let envelope =
        json!([{"name": "before", "type": ["null", record("Value", fields)]}, {"name": "after", "type": "Value"}]);
    let text = Avro.accept(&record("db-1.public.2024_sales.Envelope", envelope).to_string()).canonical_text();
    assert!(text.contains(r#""namespace":"db-1.public.2024_sales""#) && text.contains(r#""scale":70"#), "{text}");
}

#[test]
fn an_invalid_schema_is_refused_with_its_place() {
    let field = |kind: Value| record("R", json!([{"name": "f", "type": kind}])).to_string();
    Avro.refuse(&field(json!("Missing")), "\"Missing\" is not defined");
    Avro.refuse(&field(json!({"type": "array"})), "R.f: an array needs \"items\"");
    Avro.refuse(&field(json!(["int", {"type": "int"}])), "the branch \"int\" twice");
    Avro.refuse(&field(json!([["int"]])), "another union");
    Avro.refuse(&field(record("R", json!([]))), "defined twice");
    Avro.refuse(
        &field(json!({"type": "enum", "name": "E", "symbols": ["A"], "default": "B"})),
        "not one of the symbols",
    );
    Avro.refuse(&field(json!({"type": "fixed", "name": "F", "size": -1})), "\"size\"");
    Avro.refuse(&record("a-b", json!([])).to_string(), "not a valid name");
    Avro.refuse("\"int\" 1", "not JSON");
}

#[test]
fn types_of_references_are_used_by_name_and_compared() {
    let address = |kind: &str| record("a.Address", json!([{"name": "zip", "type": kind}])).to_string();
    let text =
        record("Customer", json!([{"name": "homes", "type": {"type": "array", "items": "a.Address"}}])).to_string();
    let with = |kind| Avro.parse_with(&text, &[("a", &address(kind)), ("b", &address(kind))]).unwrap();
    assert_eq!(with("int").canonical_text(), text);
    assert_eq!(with("long").incompatibilities(&with("int")), []);
    let found = with("int").incompatibilities(&with("long"));
    assert_eq!(found[0].to_string(), "Customer.homes[].zip: the writer's long cannot be read as int");
}

#[test]
fn each_fault_is_reported_once_in_a_recursive_type() {
    let list = |more: Value| record("List", json!([{"name": "next", "type": ["null", "List"]}, more])).to_string();
    assert_eq!(
        Avro.compare(&list(json!({"name": "a", "type": "int"})), &list(json!({"name": "b", "type": "int"}))),
        "List.a: the writer lacks this field, and the reader has no default for it"
    );
}

#[test]
fn long_chains_of_types_take_no_stack_and_no_exponential_time() {
    let chain = |last: &str| {
        let link = |at: usize| {
            let next = if at == 5000 { last.to_owned() } else { format!("T{}", at + 1) };
            record(&format!("T{at}"), json!([{"name": "a", "type": next}, {"name": "b", "type": next}]))
        };
        record("Root", json!([{"name": "all", "type": Vec::from_iter((0..=5000).map(link))}])).to_string()
    };
    assert_eq!(Avro.compare(&chain("long"), &chain("int")), "");
    assert!(Avro.compare(&chain("int"), &chain("long")).contains("the writer's long cannot be read as int"));
}

#[test]
fn nesting_is_accepted_up_to_the_limit() {
    let nested = |levels| format!("{}\"int\"{}", r#"{"type":"array","items":"#.repeat(levels), "}".repeat(levels));
    assert_eq!(Avro.compare(&nested(MAX_JSON_NESTING), &nested(MAX_JSON_NESTING)), "");
    Avro.refuse(&nested(MAX_JSON_NESTING + 1), "more than 127 levels");
}
