//! Fuzzes the parsers of schemas. A schema that is accepted must print as a text that parses to the same schema, and
//! must be compatible with itself.
//!
//! An input is one text, or two with a zero byte between them. The second is then compared with the first, and may
//! refer to it by the name `other`. A Protobuf input is also tried as the bytes of a descriptor.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use siltlog_registry::{Dependency, ParsedSchema, SchemaType};

pub fn run_avro(input: &[u8]) -> bool {
    run(SchemaType::Avro, input)
}

pub fn run_protobuf(input: &[u8]) -> bool {
    check(SchemaType::Protobuf, &BASE64_STANDARD.encode(input), &[]).is_some() | run(SchemaType::Protobuf, input)
}

pub fn run_json(input: &[u8]) -> bool {
    run(SchemaType::Json, input)
}

fn run(kind: SchemaType, input: &[u8]) -> bool {
    let input = String::from_utf8_lossy(input);
    let Some((first, second)) = input.split_once('\0') else { return check(kind, &input, &[]).is_some() };
    let dependencies = [Dependency { name: "other".into(), text: first.into() }];
    let second = check(kind, second, &dependencies).or_else(|| check(kind, second, &[]));
    let Some((first, second)) = check(kind, first, &[]).zip(second) else { return false };
    first.incompatibilities(&second);
    second.incompatibilities(&first);
    if let (ParsedSchema::Json(schema), ParsedSchema::Json(value)) = (first, second) {
        let _ = schema.validate(value.root());
    }
    true
}

fn check(kind: SchemaType, text: &str, dependencies: &[Dependency]) -> Option<ParsedSchema> {
    let schema = ParsedSchema::parse(kind, text, dependencies).ok()?;
    let parse =
        |text: &str| ParsedSchema::parse(kind, text, dependencies).unwrap_or_else(|why| panic!("{why}\n{text}"));
    let (canonical, normalized) = (schema.canonical_text(), schema.normalized_text());
    for text in [canonical.clone()].into_iter().chain(schema.serialized()) {
        assert_eq!(parse(&text).canonical_text(), canonical);
    }
    let again = parse(&normalized);
    assert_eq!(again.normalized_text(), normalized);
    // An Avro record whose aliases match two of its own fields cannot read even its own data.
    let fault = again.incompatibilities(&schema).into_iter().find(|fault| !fault.reason.contains("aliases match two"));
    assert_eq!(fault, None);
    Some(schema)
}

pub fn avro_seeds() -> Vec<Vec<u8>> {
    let order = r#"{"type":"record","name":"Order","namespace":"shop","aliases":["old.Order"],"doc":"d","fields":[
        {"name":"id","type":"int","aliases":["key"],"order":"ignore"},
        {"name":"next","type":["null","Order"],"default":null},
        {"name":"kind","type":{"type":"enum","name":"Kind","symbols":["A","B"],"default":"A"}},
        {"name":"tags","type":{"type":"map","values":{"type":"array","items":"shop.Kind"}}},
        {"name":"sum","type":{"type":"fixed","name":"x.Sum","size":8,"logicalType":"decimal","precision":9}}]}"#;
    let pairs = [format!("{order}\0{}", order.replace("int", "long")), format!("{order}\0[\"null\",\"shop.Order\"]")];
    pairs.into_iter().chain([order.to_owned(), "/* c */ {\"type\":\"bytes\"}".to_owned()]).map(Vec::from).collect()
}

pub fn protobuf_seeds() -> Vec<Vec<u8>> {
    let proto3 = r#"syntax = "proto3"; package shop; import "confluent/meta.proto"; option java_package = "a\x62";
        message Order { reserved 9 to 11; reserved "x"; map<string, Line> lines = 1; message Line { repeated sint32 n = 1; }
        oneof payer { string name = 2; Kind kind = 3; } optional bytes note = 4 [(confluent.field_meta) = { doc: "d" }]; }
        enum Kind { option allow_alias = true; A = 0; B = 0; } service S { rpc Go (stream Order) returns (Order); }"#;
    let proto2 = r#"import "google/protobuf/descriptor.proto"; extend google.protobuf.FieldOptions { optional M m = 5000; }
        message M { required float f = 1 [default = -inf, (m).f = 1.5]; optional group G = 2 { optional M m = 1; }
        optional bytes b = 3 [default = "\001", json_name = "c"]; extensions 100 to max; }"#;
    let descriptor = |text| {
        let schema = ParsedSchema::parse(SchemaType::Protobuf, text, &[]).expect("the seed is valid");
        BASE64_STANDARD.decode(schema.serialized().expect("it is Protobuf")).expect("it is base64")
    };
    let importer = format!("{proto3}\0import public \"other\"; message N {{ optional shop.Order o = 1; }}");
    vec![proto3.into(), proto2.into(), importer.into(), descriptor(proto3), descriptor(proto2)]
}

pub fn json_seeds() -> Vec<Vec<u8>> {
    let old = r##"{"$id":"http://example.com/a","type":"object","required":["id"],"additionalProperties":false,
        "properties":{"id":{"type":"integer","minimum":0,"multipleOf":2},"next":{"oneOf":[{"type":"null"},{"$ref":"#"}]},
        "kind":{"enum":["a",1.0]},"pair":{"items":[{"$ref":"#/definitions/s"}],"additionalItems":false}},
        "patternProperties":{"^x":{"not":{"const":1}}},"dependencies":{"id":["kind"]},
        "definitions":{"s":{"type":"string","pattern":"^a+$","maxLength":5}}}"##;
    let recent = r##"{"$schema":"https://json-schema.org/draft/2020-12/schema","$dynamicAnchor":"n",
        "prefixItems":[{"$dynamicRef":"#n"}],"contains":{"exclusiveMaximum":3},"minContains":2,"uniqueItems":true,
        "if":{"minProperties":1},"then":{"propertyNames":{"minLength":1}},"unevaluatedProperties":false}"##;
    let pairs = [old.replace("integer", "number"), r#"{"anyOf":[{"$ref":"other#/definitions/s"},true]}"#.to_owned()];
    pairs.map(|second| format!("{old}\0{second}")).into_iter().chain([recent.to_owned()]).map(Vec::from).collect()
}

#[test]
fn schemas_with_random_edits_pass_their_targets() {
    let mut state = 1_u64;
    let mut below = |end: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % end
    };
    for target in crate::TARGETS.iter().filter(|target| target.name.ends_with("-schema")) {
        let (seeds, mut accepted) = ((target.seeds)(), 0);
        for _ in 0..1000 {
            let mut input = seeds[below(seeds.len())].clone();
            let (at, from) = (below(input.len()), below(input.len()));
            match below(3) {
                0 => input[at] = input[from],
                1 => drop(input.drain(at..input.len().min(at + 1 + below(12)))),
                _ => drop(input.splice(at..at, input[from..input.len().min(from + 1 + below(12))].to_vec())),
            }
            accepted += usize::from((target.run)(&input));
        }
        assert!(accepted > 20, "{} accepts only {accepted} inputs", target.name);
    }
}
