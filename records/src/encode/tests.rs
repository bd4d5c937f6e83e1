//! The suite has confluent-kafka's deserializers read what is encoded. These tests cover the forms and the refusals.

use serde_json::{Value, json};
use siltlog_metadata::schemas::SchemaType::{self, Avro, Json, Protobuf};
use siltlog_segment::Record;

use super::Encoder;
use crate::decode::{Decoded, Decoder, FoundSchema, JsonStyle, Part, SchemaCatalog};

/// Encodes `text`, and returns the JSON that it decodes to or else the error. That JSON must encode too.
fn round_trip(kind: SchemaType, schema: &str, text: &str) -> String {
    let schema = schema.to_owned();
    let found = move || FoundSchema { id: Some(7), kind, text: schema.clone(), dependencies: Vec::new() };
    let mut encoder = Encoder::new(7, found().parse().unwrap(), None).unwrap();
    let mut decoder = Decoder::new(SchemaCatalog::new(move |_| Ok(Some(found()))));
    let mut once = |text: &[u8]| {
        let record =
            Record { value: Some(encoder.encode(text).map_err(|error| error.to_string())?), ..Record::default() };
        match decoder.decode(Part::Value, &record) {
            Decoded::Typed(typed) => Ok::<_, String>(typed.value.to_json(JsonStyle::Display)),
            _ => panic!("{record:?} does not decode"),
        }
    };
    match once(text.as_bytes()) {
        Ok(decoded) => {
            assert_eq!(once(&decoded).as_ref(), Ok(&decoded));
            String::from_utf8(decoded).unwrap()
        }
        Err(error) => error,
    }
}

/// Each case is a value, and the JSON or a part of the error that it gives. An empty result means the value itself.
#[track_caller]
fn check(kind: SchemaType, schema: &str, cases: &[(&str, &str)]) {
    for (value, result) in cases {
        let found = round_trip(kind, schema, &format!("{{\"f\":{value}}}"));
        let wanted = format!("{{\"f\":{}}}", if result.is_empty() { value } else { result });
        let is_refusal = found.starts_with('f') && !result.is_empty() && found.contains(result);
        assert!(found == wanted || is_refusal, "{value} gave {found}");
    }
}

#[track_caller]
fn avro(field: Value, cases: &[(&str, &str)]) {
    check(Avro, &json!({"type": "record", "name": "R", "fields": [{"name": "f", "type": field}]}).to_string(), cases);
}

#[track_caller]
fn protobuf(field: &str, cases: &[(&str, &str)]) {
    let files = "protobuf/timestamp protobuf/duration protobuf/struct protobuf/wrappers type/date type/timeofday";
    let imports = String::from_iter(files.split(' ').map(|file| format!("import \"google/{file}.proto\";")));
    let types = "enum E { A = 0; B = 1; } message N { oneof o { int32 a_b = 1; string c = 2; } }";
    let head = format!("syntax = \"proto3\"; {imports} import \"confluent/type/decimal.proto\";");
    check(Protobuf, &format!("{head} message M {{ {field} f = 1; }} {types}"), cases);
}

#[test]
fn avro_numbers_are_never_rounded() {
    avro(
        json!("int"),
        &[("-2147483648", ""), ("1e3", "1000"), ("2147483648", "fits an int"), ("1.5", "whole"), ("\"1\"", "a number")],
    );
    avro(
        json!("long"),
        &[("9223372036854775807", ""), ("9007199254740993.0", "9007199254740993"), ("1e999999999", "fits")],
    );
    avro(
        json!("float"),
        &[
            ("0.1", ""),
            ("0.10000000149011612", "0.1"),
            ("16777217", "rounded"),
            ("1e39", "rounded"),
            ("1e-50", "rounded"),
        ],
    );
    avro(
        json!("double"),
        &[("0.10000000000000001", "0.1"), ("9007199254740993", "rounded"), ("\"NaN\"", ""), ("-0.0", "")],
    );
    let decimal =
        json!({"type": "fixed", "name": "D", "size": 4, "logicalType": "decimal", "precision": 5, "scale": 2});
    avro(decimal, &[("-1.50", ""), ("\"7\"", "7.00"), ("0.001", "2 decimal places"), ("1000", "at most 5 digits")]);
    avro(
        json!({"type": "bytes", "logicalType": "big-decimal"}),
        &[("-123456789012345678901234567890123456789012.345", "")],
    );
    let fields = json!([{"name": "scale", "type": "int"}, {"name": "value", "type": "bytes"}]);
    avro(
        json!({"type": "record", "name": "io.debezium.data.VariableScaleDecimal", "fields": fields}),
        &[("1.250", "")],
    );
}

#[test]
fn avro_logical_types_take_their_text_or_what_is_stored() {
    let logical = |base: &str, name: &str| json!({"type": base, "logicalType": name});
    avro(
        logical("int", "date"),
        &[("\"1969-12-31\"", ""), ("1", "\"1970-01-02\""), ("\"2026-02-30\"", "a date"), ("\"26-1-5\"", "a date")],
    );
    avro(logical("int", "time-millis"), &[("\"12:34:56.789\"", ""), ("\"00:00:00.0001\"", "whole milliseconds")]);
    let utc = "\"2026-01-31T10:00:00Z\"";
    avro(
        logical("long", "timestamp-micros"),
        &[
            ("\"2026-01-31T12:00:00+02:00\"", utc),
            ("\"2026-01-31 10:00:00\"", utc),
            ("\"2026-01-31 11:00:00+01\"", utc),
            ("\"2026-01-31T10:00Z\"", utc),
            ("\"26-01-31T10:00:00\"", "a time"),
        ],
    );
    avro(
        logical("long", "timestamp-nanos"),
        &[("\"1969-12-31T23:59:59.999999999Z\"", ""), ("\"2026-01-31T10:00:00.0000000001Z\"", "a time")],
    );
    avro(logical("long", "local-timestamp-millis"), &[("\"2026-01-31T10:00:00\"", ""), (utc, "without a zone")]);
    let fixed = |size: u32, name: &str| json!({"type": "fixed", "name": "F", "size": size, "logicalType": name});
    for uuid in [logical("string", "uuid"), fixed(16, "uuid")] {
        avro(uuid, &[("\"123e4567-e89b-12d3-a456-426614174000\"", ""), ("\"x\"", "a UUID")]);
    }
    avro(fixed(12, "duration"), &[(r#"{"months":1,"days":2,"milliseconds":3}"#, ""), (r#"{"years":1}"#, "f.years: ")]);
    avro(fixed(2, "unknown"), &[("\"/wA=\"", ""), ("\"AA==\"", "2 bytes"), ("\"?\"", "base64")]);
    avro(json!("string"), &[(r#""é\n""#, ""), (r#""\ud800""#, "surrogate")]);
}

#[test]
fn a_value_whose_whole_schema_is_bytes_has_no_length() {
    assert_eq!(round_trip(Avro, "\"bytes\"", "\"/wA=\""), "\"/wA=\"");
}

#[test]
fn an_avro_union_takes_a_named_branch_or_the_only_one_that_fits() {
    avro(json!(["null", "string"]), &[("null", ""), ("\"a\"", ""), (r#"{"string":"a"}"#, "\"a\""), ("1", "a string")]);
    avro(
        json!(["null", {"type": "map", "values": "string"}]),
        &[(r#"{"map":"a"}"#, ""), (r#"{"a":"1","a":"2"}"#, "twice")],
    );
    let record = json!({"type": "record", "name": "a.P", "fields": [{"name": "x", "type": "int"}]});
    avro(
        json!(["int", "long", record]),
        &[
            (r#"{"long":1}"#, ""),
            ("3000000000", r#"{"long":3000000000}"#),
            (r#"{"x":1}"#, r#"{"P":{"x":1}}"#),
            (r#"{"a.P":{"x":1}}"#, r#"{"P":{"x":1}}"#),
            ("1", "fits both int and long"),
            (r#"{"x":true}"#, "f.x: expected a number"),
            ("null", "expected one of int, long, a.P"),
        ],
    );
}

#[test]
fn a_missing_avro_field_gets_its_default_or_null() {
    let fields = json!([
        {"name": "a", "type": ["string", "null"]},
        {"name": "b", "type": {"type": "array", "items": ["null", "bytes"]}, "default": ["\u{ff}"]},
        {"name": "c", "type": "int", "default": "bad"},
        {"name": "d", "type": {"type": "enum", "name": "E", "symbols": ["X"]}},
    ]);
    avro(
        json!({"type": "record", "name": "I", "fields": fields}),
        &[
            (r#"{"d":"X","c":1}"#, r#"{"a":null,"b":["/w=="],"c":1,"d":"X"}"#),
            (r#"{"d":"X"}"#, "f.c: it is missing, and its default"),
            (r#"{"c":1}"#, "f.d: it is missing, and has no default"),
            (r#"{"c":1,"D":"X"}"#, "f.D: the schema has no such field"),
            (r#"{"c":1,"d":"Y"}"#, "f.d: expected a symbol of E"),
            (r#"{"c":1,"d":"X","b":[null,1]}"#, "f.b.1: "),
        ],
    );
    let endless = json!({"type": "record", "name": "I", "fields": [{"name": "i", "type": "I", "default": {}}]});
    avro(endless, &[("{}", "its default")]);
}

#[test]
fn nested_unions_that_all_fit_are_given_up_on() {
    let record =
        |name: &str, next: Value| json!({"type": "record", "name": name, "fields": [{"name": "f", "type": next}]});
    let schema =
        record("A", json!(["A", record("B", json!(["A", "B", {"type": "array", "items": "int"}]))])).to_string();
    let text = format!("{}[{}0]{}", "{\"f\":".repeat(60), "0,".repeat(20_000), "}".repeat(60));
    assert!(round_trip(Avro, &schema, &text).contains("too much work"));
}

#[test]
fn protobuf_takes_its_own_json_too() {
    protobuf("uint64", &[("18446744073709551615", ""), ("\"5\"", "5"), ("null", "0"), ("-1", "fits a uint64")]);
    protobuf("repeated sint32", &[("[-1,0,7]", ""), ("[]", ""), ("[1,null]", "f.1: ")]);
    protobuf("optional int32", &[("0", ""), ("-1", ""), ("null", "")]);
    protobuf("sfixed64", &[("-2", "")]);
    protobuf("float", &[("-0.0", ""), ("\"-Infinity\"", ""), ("\"inf\"", "float"), ("3.141592653589793", "rounded")]);
    protobuf("bytes", &[("\"AA==\"", ""), ("\"_w\"", "\"/w==\"")]);
    protobuf("E", &[("1", "\"B\""), ("\"9\"", ""), ("\"C\"", "not a symbol of E")]);
    protobuf(
        "map<int32, string>",
        &[(r#"{"-1":"a","0":""}"#, ""), (r#"{"1":"a","1.0":"b"}"#, "twice"), (r#"{"x":""}"#, "f.x: ")],
    );
    protobuf(
        "repeated N",
        &[
            (r#"[{"aB":0}]"#, r#"[{"a_b":0,"c":null}]"#),
            (r#"[{"a_b":1,"c":""}]"#, "oneof o"),
            (r#"[{"d":null}]"#, "f.0.d: "),
        ],
    );
    let proto2 = "message M { required group F = 1 { repeated bool b = 2; } }";
    check(Protobuf, proto2, &[(r#"{"b":[true,false]}"#, ""), ("null", "is required")]);
}

#[test]
fn protobufs_well_known_types_take_the_values_that_they_stand_for() {
    let before_1970 = "\"1969-12-31T23:59:59.500Z\"";
    protobuf(
        "google.protobuf.Timestamp",
        &[(before_1970, ""), (r#"{"seconds":-1,"nanos":5e8}"#, before_1970), ("5", "a time")],
    );
    protobuf("google.protobuf.Duration", &[("\"-1.5s\"", "-1.500000000"), ("1e-10", "9 decimal places")]);
    protobuf("google.protobuf.Struct", &[(r#"{"a":[null,1.5,"",false,{}],"b":null}"#, "")]);
    protobuf("google.protobuf.Int64Value", &[("0", ""), ("null", "")]);
    protobuf("google.type.Date", &[("\"2026-01-31\"", "")]);
    protobuf("google.type.TimeOfDay", &[("\"12:34:56.789\"", "")]);
    protobuf("confluent.type.Decimal", &[("-12.50", ""), ("0.00", "")]);
}

#[test]
fn a_protobuf_value_names_its_message() {
    let text = "syntax = \"proto3\"; package p; message A {} message B { map<bool, A> m = 1; message C {} }".to_owned();
    let schema = FoundSchema { id: None, kind: Protobuf, text, dependencies: Vec::new() }.parse().unwrap();
    let encode =
        |name| Encoder::new(258, schema.clone(), name).map(|mut encoder| encoder.encode(b"{}").unwrap().to_vec());
    assert_eq!(encode(None).unwrap(), [0, 0, 0, 1, 2, 0]);
    assert_eq!(encode(Some("p.B")).unwrap()[5..], [2, 2]);
    assert_eq!(encode(Some("B.C")).unwrap()[5..], [4, 2, 2]);
    assert_eq!(encode(Some("C")).unwrap_err().to_string(), "the schema has no message \"C\"; it has A, B, B.C");
}

#[test]
fn json_is_validated_and_kept_as_it_is_written() {
    let schema = r#"{"type": "object", "properties": {"f": {"type": ["number", "object"]}}}"#;
    check(
        Json,
        schema,
        &[("1.10", ""), ("\"a\"", "f: \"a\" is not of type"), (r#"{"a":1,"a":2}"#, "f.a: it is given twice")],
    );
    assert!(round_trip(Json, schema, "{").starts_with("it is not JSON"));
}
