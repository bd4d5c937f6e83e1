use serde_json::{Map, Value, json};

use super::DocumentId;
use crate::ParsedSchema;
use crate::SchemaType::Json;
use crate::limits::{MAX_COMBINATOR_DEPTH, MAX_JSON_NESTING};

fn validate(schema: &ParsedSchema, value: Value) -> Result<(), String> {
    let ParsedSchema::Json(schema) = schema else { unreachable!() };
    schema.validate(&value)
}

/// A schema whose definitions `0` to `last` are made by `link` from a reference to the next.
fn chain(last: usize, link: impl Fn(Value) -> Value, end: Value) -> String {
    let reference = |at: usize| json!({"$ref": format!("#/definitions/{at}")});
    let mut definitions: Map<_, _> = (0..last).map(|at| (at.to_string(), link(reference(at + 1)))).collect();
    definitions.insert(last.to_string(), end);
    json!({"$ref": "#/definitions/0", "definitions": definitions}).to_string()
}

#[test]
fn canonical_text_rounds_no_number() {
    for number in ["12345678901234567890123", "-99999999999999999.99", "0.1", "18446744073709551615"] {
        let schema = Json.accept(&format!(r#"{{ "title": "a \" b", /* why */ "maximum": {number} }}"#));
        assert_eq!(schema.canonical_text(), format!(r#"{{"title":"a \" b","maximum":{number}}}"#));
    }
}

#[test]
fn canonical_text_keeps_the_order_and_normalized_text_sorts_it() {
    let schema = Json.accept(r#"{ "type": "object", "properties": {"b": {}, "a": true} }"#);
    assert_eq!(schema.canonical_text(), r#"{"type":"object","properties":{"b":{},"a":true}}"#);
    assert_eq!(schema.normalized_text(), r#"{"properties":{"a":true,"b":{}},"type":"object"}"#);
}

#[test]
fn each_draft_has_its_own_meaning() {
    let accepts = |draft: &str, mut schema: Value, value: Value| {
        schema["$schema"] = format!("http://json-schema.org/{draft}/schema#").into();
        validate(&Json.accept(&schema.to_string()), value).is_ok()
    };
    assert!(!accepts("draft-04", json!({"minimum": 1, "exclusiveMinimum": true}), json!(1)));
    assert!(!accepts("draft-06", json!({"dependencies": {"a": ["b"]}}), json!({"a": 1})));
    assert!(!accepts("draft-07", json!({"items": [true], "additionalItems": false}), json!([1, 2])));
    let beside_reference = json!({"$ref": "#any", "type": "null", "$defs": {"a": {"$id": "#any", "title": "any"}}});
    assert!(accepts("draft-07", beside_reference.clone(), json!(1)));
    assert!(!accepts("draft/2019-09", beside_reference, json!(1)));
    let id_beside_reference = json!({"items": {"$id": "item", "$ref": "#/$defs/a"}, "$defs": {"a": false}});
    assert!(!accepts("draft-07", id_beside_reference, json!([1])));
    let closed = json!({"anyOf": [{"properties": {"a": true}}], "unevaluatedProperties": false});
    assert!(accepts("draft/2020-12", closed.clone(), json!({"a": 1})));
    assert!(!accepts("draft/2020-12", closed, json!({"b": 1})));
    assert!(!accepts("draft/2020-12", json!({"prefixItems": [true], "items": false}), json!([1, 2])));
}

#[test]
fn an_invalid_schema_is_refused_with_its_place() {
    Json.refuse(r#"{"properties": {"a": {"type": "text"}}}"#, "#/properties/a/type: ");
    Json.refuse(r#"{"items": {"minLength": -1}}"#, "#/items/minLength: ");
    Json.refuse(r#"{"pattern": "("}"#, "regex");
    Json.refuse(r#"{"properties": {"a": 1}}"#, "#/properties/a: a schema must be");
    Json.refuse(r##"{"anyOf": [{"$ref": "#"}]}"##, "refers to itself");
    Json.refuse("\"string\"", "a schema must be");
}

#[test]
fn a_ref_leads_only_into_the_schema_and_its_references() {
    for target in ["#/nowhere", "other.json", "http://schemas.invalid/a.json", "file:///nowhere/a.json"] {
        Json.refuse(&json!({"$ref": target}).to_string(), "is not in the schema or its references");
    }
    let address = r##"{"$id": "urn:address", "properties": {"zip": {"$ref": "#/$defs/a%20b"}}, "$defs": {"a b": {"type": "integer"}}}"##;
    for (id, name, reference) in [
        (None, "address.json", "address.json"),
        (None, "a name", "a name#"),
        (None, "address.json", "urn:address"),
        (Some("http://example.com/s/customer.json"), "address.json", "./address.json"),
        (Some("http://example.com/s/customer.json"), "http://example.com/address.json", "../address.json"),
    ] {
        let text =
            json!({"$id": id.unwrap_or(""), "properties": {"homes": {"items": {"$ref": reference}}}}).to_string();
        let schema = Json.parse_with(&text, &[(name, address)]).unwrap();
        let error = validate(&schema, json!({"homes": [{"zip": "x"}]})).unwrap_err();
        assert_eq!(error, r#"homes.0.zip: "x" is not of type "integer""#);
        let ParsedSchema::Json(schema) = schema else { unreachable!() };
        let (document, _) = schema.resolve(DocumentId::ROOT, reference).unwrap();
        assert_eq!(schema.resolve(document, "#/$defs/a b").unwrap().1, &json!({"type": "integer"}));
    }
}

#[test]
fn nesting_and_chains_are_accepted_up_to_the_limits() {
    let nested = format!("{}false{}", r#"{"items":"#.repeat(MAX_JSON_NESTING), "}".repeat(MAX_JSON_NESTING));
    assert_eq!(Json.compare(&nested.replace("false", "true"), &nested), "");
    let through_properties =
        |last| chain(3000, |next| json!({"properties": {"a": next, "b": next}}), json!({"type": last}));
    assert!(
        Json.compare(&through_properties("integer"), &through_properties("number"))
            .contains(".a: the writer allows fractions, and the reader does not")
    );
    Json.refuse(&chain(3000, |next| next, json!(true)), "levels deep");
    Json.refuse(&chain(25, |next| json!({"allOf": [next, next]}), json!(true)), "subschemas to one value");
}

#[test]
fn validating_a_deep_value_fits_the_stack() {
    let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!([inner]));
    let end = json!({"items": {"$ref": "#"}});
    let schema = |links| Json.accept(&chain(links, |next| json!({"anyOf": [next]}), end.clone()));
    assert_eq!(validate(&schema(0), nested(127)), Ok(()));
    for (links, levels) in [(0, 500), (MAX_COMBINATOR_DEPTH / 3 - 1, 127)] {
        assert!(validate(&schema(links), nested(levels)).unwrap_err().contains("too deep"));
    }
}

#[test]
fn validating_against_a_schema_that_doubles_at_each_level_ends() {
    let again = json!({"items": {"$ref": "#"}});
    for keyword in ["allOf", "anyOf"] {
        let schema = Json.accept(&json!({"type": "array", keyword: [again, again]}).to_string());
        let nested = |last| (0..60).fold(last, |inner, _| json!([inner]));
        assert_eq!(validate(&schema, nested(json!([]))), Ok(()));
        assert!(validate(&schema, nested(json!(1))).is_err());
    }
}
