use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::ParsedSchema;
use crate::SchemaType::Json;

fn compare(reader: &Value, writer: &Value) -> String {
    Json.compare(&reader.to_string(), &writer.to_string())
}

fn closed(properties: Value) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn a_wider_schema_reads_a_narrower_one_and_the_reverse_names_the_fault() {
    let (integer, string, nil) = (json!({"type": "integer"}), json!({"type": "string"}), json!({"type": "null"}));
    let list = |item: &str| closed(json!({"n": {"type": item}, "next": {"oneOf": [nil, {"$ref": "#"}]}}));
    let event = |name: &str| json!({"type": "object", "properties": {name: string}});
    for (wide, narrow, reason) in [
        (list("number"), list("integer"), "n: the writer allows fractions, and the reader does not"),
        (json!({"type": ["string", "null"]}), string.clone(), "the writer allows null"),
        (json!({"oneOf": [nil, string, integer]}), json!({"type": ["string", "null"]}), "the writer allows integers"),
        (json!({"oneOf": [event("a"), event("b")]}), json!({"oneOf": [event("a")]}), "a: only the reader declares"),
        (json!({"enum": ["a", "b", 1.0]}), json!({"oneOf": [{"const": "a"}, {"const": 1}]}), "the writer allows \"b\""),
        (json!({"type": "string", "pattern": "^a"}), json!({"enum": ["a", "ab"]}), "only certain values"),
        (
            json!({"type": "integer", "minimum": 1}),
            json!({"type": "integer", "exclusiveMinimum": 1}),
            "exclusiveMinimum of 1",
        ),
        (json!({"maximum": 9007199254740993_u64}), json!({"maximum": 9007199254740992_u64}), "maximum of"),
        (json!({"multipleOf": 2}), json!({"multipleOf": 6}), "multipleOf of 6"),
        (json!({"items": {"maxLength": 5}}), json!({"items": {"maxLength": 4}}), "[]: the reader's maxLength of 4"),
        (
            json!({"items": integer}),
            json!({"items": [integer], "additionalItems": false}),
            "[]: the writer allows a value",
        ),
        (json!({}), json!({"uniqueItems": true}), "uniqueItems"),
        (json!({"not": integer}), json!({"not": {"type": "number"}}), "\"not\" may refuse"),
        (json!({"allOf": [event("a")]}), json!({"allOf": [event("a"), event("b")]}), "b: only the reader declares"),
        (closed(json!({"a": string, "b": string})), closed(json!({"a": string})), "b: the writer allows this property"),
        (json!({"type": "object"}), closed(json!({})), "the writer allows additional properties"),
        (json!({"required": ["a"]}), json!({"required": ["a", "b"]}), "b: the reader requires this property"),
        (json!({"patternProperties": {"^a": string}}), closed(json!({"ab": string})), "the writer allows null"),
        (json!({"dependencies": {"a": ["b"]}}), json!({"dependencies": {"a": ["b", "c"]}}), "c: the reader requires"),
        (
            json!({"if": string, "then": {"minLength": 1}}),
            json!({"if": string, "then": {"minLength": 1}, "minimum": 0}),
            "minimum",
        ),
    ] {
        assert_eq!(compare(&wide, &narrow), "", "{wide} should read {narrow}");
        let found = compare(&narrow, &wide);
        assert!(found.contains(reason), "{narrow} reading {wide} gave {found:?}");
    }
}

#[test]
fn a_branch_that_overlaps_another_breaks_a_one_of() {
    let found = compare(&json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), &json!({"type": "integer"}));
    assert!(found.contains("may match both"), "{found}");
    let patterns = [json!({"type": "string", "pattern": "a"}), json!({"type": "string", "pattern": "b"})];
    assert_eq!(
        compare(&json!({"oneOf": [{"type": "null"}, patterns[0], patterns[1]]}), &json!({"oneOf": patterns})),
        ""
    );
}

#[test]
fn an_event_can_change_in_a_one_of_that_lists_hundreds() {
    let topic = |kind: &str| {
        let event =
            |at| closed(json!({"kind": {"const": at}, "n": {"type": if at == 150 { kind } else { "integer" }}}));
        json!({"oneOf": Vec::from_iter((0..300).map(event))})
    };
    assert_eq!(compare(&topic("number"), &topic("integer")), "");
    assert_eq!(compare(&topic("integer"), &topic("number")), "n: the writer allows fractions, and the reader does not");
}

#[test]
fn a_comparison_with_too_many_cases_is_given_up() {
    let choice = |at: usize| json!({"anyOf": [{"required": [format!("a{at}")]}, {"required": [format!("b{at}")]}]});
    let choices = (0..20).map(choice).chain([json!({"anyOf": [{"required": ["z"]}]})]).chain((20..40).map(choice));
    let found = compare(&json!({"required": ["z"]}), &json!({"allOf": Vec::from_iter(choices)}));
    assert!(found.contains("cannot be compared within"), "{found}");
}

#[test]
fn no_value_of_a_compatible_writer_is_refused_by_the_reader() {
    let mut compatible = 0;
    for seed in 0..3000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut schemas = [random_schema(rng, 2), Value::Null];
        schemas[1] = mutated(&schemas[0], rng);
        schemas.swap(0, seed as usize % 2);
        let parse = |schema: &Value| {
            let text = json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "allOf": [schema]});
            Json.parse_with(&text.to_string(), &[]).unwrap()
        };
        let (reader, writer) = (parse(&schemas[0]), parse(&schemas[1]));
        if !reader.incompatibilities(&writer).is_empty() {
            continue;
        }
        compatible += 1;
        let (ParsedSchema::Json(reader), ParsedSchema::Json(writer)) = (reader, writer) else { unreachable!() };
        for value in (0..100).map(|_| random_value(rng, 2)).filter(|value| writer.validate(value).is_ok()) {
            assert_eq!(reader.validate(&value), Ok(()), "reader {}\nwriter {}\nvalue {value}", schemas[0], schemas[1]);
        }
    }
    assert!((900..2400).contains(&compatible), "{compatible} pairs are compatible");
}

#[test]
fn validation_agrees_with_the_jsonschema_crate() {
    for seed in 0..1500 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let text = json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "allOf": [random_schema(rng, 3)]});
        let ParsedSchema::Json(ours) = Json.parse_with(&text.to_string(), &[]).unwrap() else { unreachable!() };
        let theirs = jsonschema::validator_for(&text).unwrap();
        for value in (0..40).map(|_| random_value(rng, 2)) {
            assert_eq!(ours.validate(&value).is_ok(), theirs.is_valid(&value), "schema {text}\nvalue {value}");
        }
    }
}

const NAMES: [&str; 3] = ["a", "b", "ab"];

fn random_value(rng: &mut StdRng, depth: u32) -> Value {
    match rng.random_range(0..if depth == 0 { 5 } else { 9 }) {
        0 => [json!(null), json!(true), json!(""), json!(1.5)].choose(rng).unwrap().clone(),
        1 | 2 => rng.random_range(0..4).into(),
        3 | 4 => (*NAMES.choose(rng).unwrap()).into(),
        5 | 6 => (0..rng.random_range(0..4)).map(|_| random_value(rng, depth - 1)).collect(),
        _ => (0..rng.random_range(0..4)).map(|_| (*NAMES.choose(rng).unwrap(), random_value(rng, depth - 1))).collect(),
    }
}

fn random_schema(rng: &mut StdRng, depth: u32) -> Value {
    if rng.random_bool(0.15) {
        return rng.random_bool(0.4).into();
    }
    (0..rng.random_range(1..4)).map(|_| random_keyword(rng, depth)).collect()
}

fn random_keyword(rng: &mut StdRng, depth: u32) -> (&'static str, Value) {
    let pick = |rng: &mut StdRng, words: &'static str| *Vec::from_iter(words.split(' ')).choose(rng).unwrap();
    let child =
        |rng: &mut StdRng| if rng.random_bool(0.1) { json!({"$ref": "#"}) } else { random_schema(rng, depth - 1) };
    let name = *NAMES.choose(rng).unwrap();
    match rng.random_range(0..if depth == 0 { 8 } else { 19 }) {
        0 | 1 => ("type", json!(pick(rng, "null integer number string array object"))),
        2 => ("enum", json!([random_value(rng, 0), random_value(rng, 1)])),
        3 => (
            pick(rng, "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"),
            json!([0.5, 1.0, 2.0].choose(rng)),
        ),
        4 => (
            pick(rng, "minLength maxLength minItems maxItems minProperties maxProperties"),
            json!(rng.random_range(0..3)),
        ),
        5 => ("required", json!([name])),
        6 => ("pattern", json!(name)),
        7 => [("uniqueItems", json!(true)), ("dependentRequired", json!({name: ["b"]}))].choose(rng).unwrap().clone(),
        8..11 => (pick(rng, "properties properties patternProperties"), json!({name: child(rng)})),
        11..14 => (
            pick(rng, "additionalProperties unevaluatedProperties propertyNames items unevaluatedItems contains"),
            child(rng),
        ),
        14 if rng.random_bool(0.5) => ("not", random_schema(rng, depth - 1)),
        14 => {
            ("allOf", json!([Value::from_iter(["if", "then", "else"].map(|key| (key, random_schema(rng, depth - 1))))]))
        }
        15 => ("dependentSchemas", json!({name: random_schema(rng, depth - 1)})),
        // Objects in a `oneOf` are the checker's one exception.
        16 => {
            ("oneOf", (0..2).map(|_| json!({"type": ["number", "string"], "allOf": [random_schema(rng, 0)]})).collect())
        }
        _ => (pick(rng, "allOf anyOf anyOf prefixItems"), (0..2).map(|_| random_schema(rng, depth - 1)).collect()),
    }
}

/// Adds, removes or changes one keyword, at the top or in a subschema.
fn mutated(schema: &Value, rng: &mut StdRng) -> Value {
    let Some(mut keywords) = schema.as_object().cloned() else { return random_schema(rng, 1) };
    let keyword = Vec::from_iter(keywords.keys().cloned()).choose(rng).unwrap().clone();
    let child = match &mut keywords[&keyword] {
        _ if keyword == "$ref" => return schema.clone(),
        Value::Array(list) if ["allOf", "anyOf", "prefixItems"].contains(&&*keyword) => list.first_mut(),
        Value::Object(map) if ["properties", "patternProperties"].contains(&&*keyword) => map.values_mut().next(),
        child @ Value::Object(_) if !keyword.starts_with("dependent") => Some(child),
        _ => None,
    };
    match (child, rng.random_range(0..4)) {
        (Some(child), 1..) => *child = mutated(child, rng),
        (_, 0 | 1) => drop(keywords.remove(&keyword)),
        _ => keywords.extend([random_keyword(rng, 1)].map(|(keyword, value)| (keyword.to_owned(), value))),
    }
    keywords.into()
}
