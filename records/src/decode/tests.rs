//! Tests the encodings that the reference libraries never write, and the limits. The suite's property tests cover what
//! they do write.

use siltlog_metadata::schemas::SchemaType;
use siltlog_segment::Header;

use super::*;

fn decoder(kind: SchemaType, text: &str) -> Decoder {
    let text = text.to_owned();
    Decoder::new(SchemaCatalog::new(move |key| {
        let is_known = [SchemaKey::Id(1), SchemaKey::Guid([7; 16])].contains(&key);
        Ok(is_known.then(|| FoundSchema { id: Some(1), kind, text: text.clone(), dependencies: Vec::new() }))
    }))
}

fn proto(body: &str) -> Decoder {
    decoder(SchemaType::Protobuf, body)
}

/// Decodes a payload behind the id 1, and returns its JSON form or the error.
fn decode(decoder: &mut Decoder, payload: &[u8]) -> String {
    show(decoder, &Record { value: Some(&[b"\0\0\0\0\x01", payload].concat()), ..Record::default() })
}

fn show(decoder: &mut Decoder, record: &Record<'_>) -> String {
    decoder
        .readable(Part::Value, record)
        .map_or("no schema".into(), |found| found.map_or_else(|error| error.to_string(), |found| found.json))
}

fn declared_type(decoder: &mut Decoder, payload: &[u8]) -> ValueType {
    match decoder
        .decode(Part::Value, &Record { value: Some(&[b"\0\0\0\0\x01", payload].concat()), ..Record::default() })
    {
        Decoded::Typed(typed) => typed.declaration.value_type.clone(),
        _ => panic!("it was not decoded"),
    }
}

#[test]
fn avro_is_consumed_exactly_in_whatever_blocks_it_comes() {
    let mut decoder = decoder(SchemaType::Avro, r#"{"type":"map","values":"int"}"#);
    for (payload, expected) in [
        (&b"\x02\x02b\x02\x03\x0c\x02a\x04\x02b\x06\0"[..], r#"{"a":2,"b":3}"#),
        (b"\x01\x08\x02a\x04\0", "not of the size"),
        (b"\x02\x02a\x04", "ends too soon"),
        (b"\0\0", "left over"),
        (b"\x02\x02\xff\x04\0", "not UTF-8"),
        (b"\x02\x02a\x80\x80\x80\x80\x10\0", "too large for its type"),
    ] {
        let found = decode(&mut decoder, payload);
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn an_avro_value_that_is_only_bytes_has_no_length() {
    assert_eq!(decode(&mut decoder(SchemaType::Avro, r#""bytes""#), b"\x02a"), r#""AmE=""#);
}

#[test]
fn a_few_bytes_cannot_stand_for_unbounded_work() {
    let nulls = r#"{"type":"array","items":"null"}"#;
    let endless = r#"{"type":"record","name":"R","fields":[{"name":"r","type":"R"}]}"#;
    let too_large = DecodeError::TooLarge.to_string();
    assert_eq!(decode(&mut decoder(SchemaType::Avro, nulls), b"\xfe\xff\xff\xff\xff\x7f\0"), too_large);
    assert_eq!(decode(&mut decoder(SchemaType::Avro, endless), b""), too_large);
    let mut groups = proto(r#"syntax = "proto2"; message M { optional group G = 1 { optional M m = 2; } }"#);
    assert_eq!(decode(&mut groups, &[&[0][..], &[0x0b; 10_000]].concat()), too_large);
}

#[test]
fn a_schema_that_uses_each_type_twice_declares_a_bounded_type() {
    let messages = (0..40).map(|at| format!("message M{at} {{ M{0} a = 1; M{0} b = 2; }}", at + 1));
    let mut decoder =
        proto(&format!(r#"syntax = "proto3"; {} message M40 {{ int32 n = 1; }}"#, String::from_iter(messages)));
    assert!(serde_json::to_string(&declared_type(&mut decoder, b"\0")).unwrap().len() < 1 << 20);
}

#[test]
fn protobuf_merges_what_comes_twice_and_refuses_what_its_schema_lacks() {
    let mut decoder = proto(
        r#"syntax = "proto3";
        message M { P p = 1; repeated int32 n = 2; oneof o { string s = 3; P q = 4; } E e = 5; }
        message P { int32 x = 1; optional int32 y = 2; message Inner { bool b = 1; } }
        enum E { ZERO = 0; }"#,
    );
    for (payload, expected) in [
        (&b"\0"[..], r#"{"p":null,"n":[],"s":null,"q":null,"e":"ZERO"}"#),
        (b"\0\x0a\x02\x08\x01\x0a\x02\x10\x00", r#""p":{"x":1,"y":0}"#),
        (b"\0\x10\x01\x12\x02\x02\x03\x10\x04", r#""n":[1,2,3,4]"#),
        (b"\0\x22\x02\x08\x01\x1a\x01a", r#""s":"a","q":null"#),
        (b"\0\x28\x07", r#""e":"7""#),
        (b"\x04\x02\x00\x08\x01", r#"{"b":true}"#),
        (b"\x02\x04", "names no message"),
        (b"\0\x30\x01", "a field that its schema lacks"),
        (b"\0\x08\x01", "not encoded as its type requires"),
    ] {
        let found = decode(&mut decoder, payload);
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn a_header_names_the_schema_and_the_message_and_wins_over_a_prefix() {
    let mut decoder = proto(r#"syntax = "proto3"; message A {} message B { int32 n = 1; }"#);
    let id = [&[1][..], &[7; 16], b"\x02\x02"].concat();
    let headers = vec![Header { key: b"__value_schema_id", value: Some(&id) }];
    for (value, expected) in [(&b"\x08\x05"[..], r#"{"n":5}"#), (b"", r#"{"n":0}"#)] {
        assert_eq!(
            show(&mut decoder, &Record { value: Some(value), headers: headers.clone(), ..Record::default() }),
            expected
        );
    }
    for (value, expected) in [(&7i64.to_be_bytes()[..], "no schema"), (b"\0\0\0\0\x09", "the registry has no schema 9")]
    {
        assert_eq!(show(&mut decoder, &Record { value: Some(value), ..Record::default() }), expected);
    }
}

#[test]
fn connects_json_gets_the_meanings_that_its_schema_names() {
    let decimal = r#""type":"bytes","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"}"#;
    let named = |kind: &str, name: &str| format!(r#""type":"{kind}","name":"io.debezium.time.{name}""#);
    let pairs = r#""type":"map","keys":{"type":"int32"},"values":{"type":"double"}"#;
    for (schema, payload, expected) in [
        (decimal, r#""/w==""#, "-0.01"),
        (decimal, "12.50", "12.50"),
        (decimal, r#""AQAAAAAAAAAAAAAAAAAAAAA=""#, "3402823669209384634633746074317682114.56"),
        (&named("int64", "MicroTimestamp"), "-1", r#""1969-12-31T23:59:59.999999""#),
        (&named("int64", "MicroTimestamp"), "9223372036825200000", "9223372036825200000"),
        (&named("int64", "MicroTime"), "86400000000", r#""24:00:00""#),
        (&named("string", "ZonedTimestamp"), r#""2026-01-01T02:00:00+02:00""#, r#""2026-01-01T00:00:00Z""#),
        (pairs, r#"[[2,"NaN"],[1,0.5]]"#, r#"{"1":0.5,"2":"NaN"}"#),
        (r#""type":"int32""#, "3000000000", "it is not a value of its schema: its payload does not fit its schema"),
        (
            r#""type":"struct","fields":[]"#,
            r#"{"a":1}"#,
            "it is not a value of its schema: its payload does not fit its schema",
        ),
        (r#""type":"object""#, "{}", "no schema"),
    ] {
        let value = format!(r#"{{"schema":{{{schema},"optional":true}},"payload":{payload}}}"#);
        let record = Record { value: Some(value.as_bytes()), ..Record::default() };
        assert_eq!(show(&mut proto(""), &record), expected, "{value}");
    }
}

#[test]
fn a_json_schema_declares_what_it_can_and_loses_nothing_else() {
    let mut decoder = decoder(
        SchemaType::Json,
        r##"{"type":"object","properties":{"any":{},"next":{"$ref":"#"},"at":{"oneOf":[{"type":"null"},
            {"type":"integer","title":"io.debezium.time.Date","connect.type":"int32"}]}}}"##,
    );
    let payload = br#"{"at":1,"more":[1.000000000000000000001,{"a":null}],"next":"x"}"#;
    assert_eq!(
        decode(&mut decoder, payload),
        r#"{"at":"1970-01-02","more":[1.000000000000000000001,{"a":null}],"next":"x"}"#
    );
    let fields = [("any", ValueType::Undeclared), ("next", ValueType::Json), ("at", ValueType::Date)];
    assert_eq!(
        declared_type(&mut decoder, payload),
        ValueType::Struct(fields.map(|(name, kind)| (name.into(), kind)).into())
    );
    assert!(decode(&mut decoder, br#"{"at":1,"at":2}"#).contains("repeats a name"));
}

#[test]
fn types_merge_to_the_same_type_in_any_order() {
    use ValueType::*;
    let of =
        |inner: ValueType| [List(inner.clone().into()), Map(inner.clone().into()), Struct(vec![("a".into(), inner)])];
    let scalars =
        [Null, Undeclared, Boolean, Int32, Int64, Float, Double, String, Timestamp, TimestampNanos, Mixed, Json];
    let decimals = [ValueType::decimal(3, 2), ValueType::UNBOUNDED_DECIMAL];
    let all = Vec::from_iter(scalars.into_iter().chain(decimals).chain(of(Int32)).chain(of(Float)));
    let merged = |ours: &ValueType, theirs: &ValueType| {
        let mut merged = ours.clone();
        merged.merge(theirs);
        merged
    };
    for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
        assert_eq!((merged(a, b), &merged(a, a)), (merged(b, a), a));
        for c in &all {
            assert_eq!(merged(&merged(a, b), c), merged(a, &merged(b, c)), "{a:?} {b:?} {c:?}");
        }
    }
}

#[test]
fn an_envelopes_column_defaults_are_found_in_avro_and_in_json_schema() {
    let avro = r#"{"type":"record","name":"E","fields":[{"name":"after","type":["null",
        {"type":"record","name":"V","fields":[{"name":"n","type":["int","null"],"default":7}]}]}]}"#;
    let json = r#"{"properties":{"after":{"oneOf":[{"type":"null"},
        {"properties":{"n":{"oneOf":[{"type":"null"},{"type":"integer","default":7}]}}}]}}}"#;
    for (kind, text, value) in
        [(SchemaType::Avro, avro, &b"\0\0\0\0\x01\0"[..]), (SchemaType::Json, json, b"\0\0\0\0\x01{}")]
    {
        let mut decoder = decoder(kind, text);
        let Decoded::Typed(typed) = decoder.decode(Part::Value, &Record { value: Some(value), ..Record::default() })
        else {
            panic!("it was not decoded")
        };
        assert_eq!(typed.declaration.column_defaults, [("n".into(), b"7".into())]);
    }
}

#[test]
fn a_databases_log_orders_its_changes_across_a_small_step_of_its_clock_but_not_across_a_move() {
    let at = |time_ms, log_position| change::SourcePosition { time_ms, log_position };
    assert!(at(1000, 5).compare(at(999, 6)).is_lt());
    assert!(at(1000, 5).compare(at(3_600_000, 1)).is_lt());
    assert!(at(1000, 0).compare(at(999, 0)).is_gt());
}

/// Key indexes hold the hashes of these JSON forms. If one has to change, raise `DECODER_VERSION` with it, or look-ups
/// would miss the keys that were indexed before.
#[test]
fn the_json_forms_of_keys_change_only_with_the_decoder_version() {
    let field = |(name, kind): (&str, &str)| format!(r#"{{"name":"{name}","type":{kind}}}"#);
    let logical =
        |kind: &str, name: &str| format!(r#"{{"type":"{kind}","logicalType":"{name}","precision":4,"scale":2}}"#);
    let fields = [
        ("long", r#""long""#),
        ("text", r#"["null","string"]"#),
        ("bytes", r#""bytes""#),
        ("float", r#""float""#),
        ("enum", r#"{"type":"enum","name":"E","symbols":["A"]}"#),
        ("decimal", &logical("bytes", "decimal")),
        ("date", &logical("int", "date")),
        ("time", &logical("long", "timestamp-micros")),
    ];
    let avro = format!(r#"{{"type":"record","name":"K","fields":[{}]}}"#, fields.map(field).join(","));
    let protobuf = r#"syntax = "proto3"; message K { int64 long_id = 1; string text = 2; bytes raw = 3; }"#;
    let connect = br#"{"schema":{"type":"struct","fields":[{"type":"int64","field":"id"},
        {"type":"int32","name":"io.debezium.time.Date","field":"day"}]},"payload":{"id":7,"day":1}}"#;
    let forms = [
        decode(&mut decoder(SchemaType::Avro, &avro), b"\x0e\x02\x06\xc3\xa9\"\x02\xff\0\0\xc0\x3f\0\x02\x7b\x02\x02"),
        decode(&mut proto(protobuf), b"\0\x08\x07\x12\x01a\x1a\x01\xff"),
        decode(&mut decoder(SchemaType::Json, "{}"), br#"{ "b": 1.50, "a": "\u00e9" }"#),
        show(&mut proto(protobuf), &Record { value: Some(connect), ..Record::default() }),
    ];
    let expected = [
        concat!(
            r#"{"long":7,"text":"é\"","bytes":"/w==","float":1.5,"enum":"A","decimal":1.23,"#,
            r#""date":"1970-01-02","time":"1970-01-01T00:00:00.000001Z"}"#
        ),
        r#"{"long_id":7,"text":"a","raw":"/w=="}"#,
        r#"{"b":1.50,"a":"é"}"#,
        r#"{"id":7,"day":"1970-01-02"}"#,
    ];
    assert_eq!((crate::key_index::DECODER_VERSION, forms), (1, expected.map(String::from)));
}
