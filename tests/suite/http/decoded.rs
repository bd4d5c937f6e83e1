//! Tests how a search, a tail and `siltlog consume --decode` show records that have schemas.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{RECORDS, TestEnv, column};
use crate::registry::{Registry, record};

/// Registers the schemas 1, a string, and 2, a record of `n`. Then stores two sound records, a cut one, and text.
fn with_records() -> TestEnv {
    let env = TestEnv::new(1);
    let registry = Registry(env.http.clone());
    registry.register("t-key", json!({"schema": "\"string\""}));
    registry.register("t-value", record(&["n"]));
    let framed = |id: u8, payload: &[u8]| BASE64_STANDARD.encode([&[0, 0, 0, 0, id], payload].concat());
    let pairs: [(&[u8], &[u8]); 3] = [(b"\x02a", b"\xf2\x01"), (b"\x02b", b"\x0e"), (b"\x02c", b"\xf2")];
    let records = pairs.map(|(key, value)| json!({"key_base64": framed(1, key), "value_base64": framed(2, value)}));
    env.http.post(RECORDS, json!(records).to_string()).ok();
    env.http.post(RECORDS, r#"{"key": "a", "value": "121 and more"}"#).ok();
    env
}

#[test]
fn filters_match_the_decoded_form_which_is_returned_only_when_it_is_asked_for() {
    let env = with_records();
    let search = |form: Value| env.http.post("/v1/topics/t/search", form.to_string()).ok()["records"].take();
    for (form, offsets) in [(json!({"text": "121"}), json!([3, 0])), (json!({"key": "b"}), json!([1]))] {
        let found = search(form);
        assert_eq!(json!(column(&found, "offset")), offsets);
        assert!(!found.to_string().contains("_decoded"));
    }
    let all = search(json!({"decode": true, "order": "oldest"}));
    assert_eq!(all[0]["key_decoded"], json!({"json": "\"a\"", "schema_id": 1, "schema_name": "string"}));
    let expected = json!([
        {"json": r#"{"n":121}"#, "schema_id": 2, "schema_name": "R"},
        {"json": r#"{"n":7}"#, "schema_id": 2, "schema_name": "R"},
        {"error": "it is not a value of its schema: it ends too soon"},
        null,
    ]);
    assert_eq!(json!(column(&all, "value_decoded")), expected);
    assert_eq!(all[0]["value_base64"], env.consume("t")[0]["value_base64"]);
}

#[test]
fn a_tail_decodes_with_a_schema_that_is_registered_after_it_began() {
    let env = TestEnv::new(1);
    let reader = env.siltlog.serve(&["--roles", "reader"]);
    let events = reader.http().events("/v1/topics/t/tail?decode=true&text=%22n%22:7&limit=1");
    Registry(env.http.clone()).register("t-value", record(&["n"]));
    env.http.post(RECORDS, r#"[{"value_base64": "AAAAAAEC"}, {"value_base64": "AAAAAAEO"}]"#).ok();
    let records = Vec::from_iter(events.filter_map(|event| serde_json::from_str::<Value>(&event.data?).ok()));
    assert_eq!(
        column(&json!(records), "value_decoded"),
        [json!({"json": r#"{"n":7}"#, "schema_id": 1, "schema_name": "R"})]
    );
}

#[test]
fn consume_prints_what_it_cannot_decode_as_it_is_stored_and_fails_if_the_registry_is_down() {
    let env = with_records();
    let outcome = env.siltlog.run(&["consume", "t", "--decode", "--format", "json"]);
    outcome.assert_fails(0, "the value at offset 2 of partition 0 is printed as it is stored, since it is not a value");
    let records = json!(Vec::from_iter(outcome.success().lines().map(|line| line.parse::<Value>().unwrap())));
    assert_eq!(json!(column(&records, "key")), json!(["a", "b", "c", "a"]));
    assert_eq!(json!(column(&records, "value")), json!([{"n": 121}, {"n": 7}, null, "121 and more"]));
    assert_eq!(records[2]["value_base64"], "AAAAAALy");

    let url = format!("http://ann:secret@{}/registry", env.node.http_address());
    assert_eq!(env.run(&format!("consume t -n 1 --decode --registry {url}")), "{\"n\":121}\n");
    env.siltlog.run(&["consume", "t", "--registry", &url]).assert_fails(2, "no effect without --decode");
    env.siltlog.run(&["consume", "t", "--decode", "--registry", &format!("{url}y")]).assert_fails(1, "check its path");
    drop(env.node);
    let outcome = env.siltlog.run(&["consume", "t", "--decode", "--registry", &url]);
    outcome.assert_fails(1, "cannot read schemas from the registry");
    assert!(outcome.stdout.is_empty() && !outcome.stderr.contains("secret"), "{outcome:?}");
}
