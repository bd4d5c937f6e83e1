//! Fuzzes the decoders. An input is one byte that chooses a schema, and then a value. Whatever is decoded must have a
//! JSON form, in both its styles.

use std::sync::LazyLock;

use siltlog_metadata::schemas::SchemaType;
use siltlog_records::decode::change::ChangeEvent;
use siltlog_records::decode::{Decoded, Decoder, FoundSchema, JsonStyle, Part, SchemaCatalog, SchemaKey};
use siltlog_records::json::Parser;
use siltlog_segment::Record;

const AVRO: &str = r#"["null", {"type": "record", "name": "R", "fields": [
    {"name": "items", "type": {"type": "array", "items": ["null", "boolean", "float", "double", "string", "R",
        {"type": "int", "logicalType": "date"}, {"type": "long", "logicalType": "timestamp-millis"},
        {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        {"type": "enum", "name": "E", "symbols": ["A", "B"]},
        {"type": "fixed", "name": "U", "size": 16, "logicalType": "uuid"},
        {"type": "fixed", "name": "D", "size": 12, "logicalType": "duration"},
        {"type": "array", "items": "null"},
        {"type": "map", "values": [{"type": "int", "logicalType": "time-millis"},
            {"type": "long", "logicalType": "local-timestamp-nanos"}, {"type": "bytes", "logicalType": "big-decimal"}]}]}}]}]"#;
const PROTOBUF: &str = r#"syntax = "proto2";
    import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
    import "google/protobuf/struct.proto"; import "google/protobuf/wrappers.proto";
    import "google/type/date.proto"; import "google/type/timeofday.proto"; import "confluent/type/decimal.proto";
    message M {
        optional M m = 1; repeated M ms = 2; repeated sint32 ns = 3; map<sint64, M> by_id = 4; map<string, E> by_name = 5;
        oneof choice { string text = 6; Inner inner = 7; uint64 big = 8; }
        repeated group G = 9 { optional fixed32 f = 1; optional M m = 2; }
        optional google.protobuf.Timestamp at = 10; optional google.protobuf.Duration span = 11;
        optional google.protobuf.Value json = 12; repeated google.protobuf.DoubleValue doubles = 13;
        optional google.type.Date date = 14; optional google.type.TimeOfDay time = 15;
        optional confluent.type.Decimal decimal = 16;
        message Inner { required bool b = 1; optional bytes bytes = 2; optional float f = 3; }
        enum E { A = 0; }
    }"#;
const JSON_SCHEMA: &str = r##"{"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": ["integer", "null"]},
    "d": {"type": "number", "connect.type": "bytes", "title": "org.apache.kafka.connect.data.Decimal",
        "connect.parameters": {"scale": "2"}},
    "m": {"type": "object", "additionalProperties": {"type": "array", "items": {"$ref": "#"}}}}}"##;
const SCHEMAS: [(SchemaType, &str); 3] =
    [(SchemaType::Avro, AVRO), (SchemaType::Protobuf, PROTOBUF), (SchemaType::Json, JSON_SCHEMA)];
const CONNECT: &str = r#"{"schema":{"type":"struct","fields":[{"field":"after","type":"struct","fields":[
    {"field":"d","type":"bytes","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"},"default":"AQ=="},
    {"field":"t","type":"int64","name":"io.debezium.time.NanoTime"},
    {"field":"z","type":"string","name":"io.debezium.time.ZonedTimestamp"},
    {"field":"m","type":"map","keys":{"type":"int8"},"values":{"type":"array","items":{"type":"float"}}}]},
    {"field":"source","type":"map","keys":{"type":"string"},"values":{"type":"string"}},{"field":"op","type":"string"}]},
    "payload":{"after":{"d":1.5e3,"t":5,"z":"2026-01-01T00:00:00Z","m":[[1,["NaN"]]]},"source":{"connector":"c","scn":"1"},"op":"c"}}"#;

/// The first three choices are the schemas above, and the fourth is a value with no prefix. With the next three, the
/// input has its own schema, which ends at its first zero byte.
pub fn run(input: &[u8]) -> bool {
    static FIXED: LazyLock<[SchemaCatalog; 3]> = LazyLock::new(|| SCHEMAS.map(|(kind, text)| catalog(kind, text)));
    let Some((choice, rest)) = input.split_first() else { return false };
    let framed = |payload: &[u8]| [b"\0\0\0\0\x01", payload].concat();
    match usize::from(*choice) {
        at @ 0..3 => check(FIXED[at].clone(), &framed(rest)),
        3 => check(FIXED[0].clone(), rest),
        at @ 4..7 if let Some(end) = rest.iter().position(|byte| *byte == 0) => {
            check(catalog(SCHEMAS[at - 4].0, &String::from_utf8_lossy(&rest[..end])), &framed(&rest[end + 1..]))
        }
        _ => false,
    }
}

fn catalog(kind: SchemaType, text: &str) -> SchemaCatalog {
    let text = text.to_owned();
    let find = move || FoundSchema { id: Some(1), kind, text: text.clone(), dependencies: Vec::new() };
    SchemaCatalog::new(move |key| Ok((key == SchemaKey::Id(1)).then(&find)))
}

fn check(catalog: SchemaCatalog, value: &[u8]) -> bool {
    let mut decoder = Decoder::new(catalog);
    decoder.set_max_values(10_000);
    let record = Record { value: Some(value), ..Record::default() };
    let Decoded::Typed(typed) = decoder.decode(Part::Value, &record) else { return false };
    typed.declaration.value_type.clone().widen_for(&typed.value);
    ChangeEvent::of(&typed.value, 0);
    let [shown, stored] = [JsonStyle::Display, JsonStyle::Table].map(|style| typed.value.to_json(style));
    assert!(Parser::default().parse(&stored).is_some(), "{}", String::from_utf8_lossy(&stored));
    assert!(!shown.contains(&b'\n'));
    serde_json::from_slice::<&serde_json::value::RawValue>(&shown).expect("what is shown is standard JSON");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let values: [&[u8]; 3] = [
        b"\x02\x0a\x08\x02a\x0a\0\x10\x02\xff\x1a\x02\x02k\x04\x06\x02\x01\x02\0\x0c\x02\0",
        b"\0\x0a\x02\x18\x01\x22\x04\x08\x01\x12\0\x3a\x02\x08\x01\x4b\x4c\x52\x02\x08\x01\x62\x02\x2a\0\x82\x01\x03\x0a\x01\x05",
        br#"{"next":{"n":null},"d":1.50,"m":{"a":[{"other":[1e3,"\n"]}]}}"#,
    ];
    let mut seeds = vec![[&[3], CONNECT.as_bytes()].concat()];
    for (at, (value, (_, schema))) in (0..).zip(values.into_iter().zip(SCHEMAS)) {
        seeds.extend([[&[at], value].concat(), [&[at + 4], schema.as_bytes(), b"\0", value].concat()]);
    }
    seeds
}
