//! Tests the topic settings that make a writer refuse records without one of the topic's schemas.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kafka_protocol::ResponseError;
use serde_json::json;
use siltlog_rig::{Process, Tool, python, skipped_without};
use siltlog_segment::Codec;

use super::{TestEnv, record};
use crate::wire::{Wire, batch_of};

/// A store with the topic `t`, which validates its `part`.
fn validating(part: &str) -> TestEnv {
    let env = TestEnv::new();
    env.siltlog.run(&["topic", "create", "t", "-c", &format!("confluent.{part}.schema.validation=true")]).success();
    env
}

fn framed(id: i64, payload: &[u8]) -> Vec<u8> {
    [&[0], &(id as i32).to_be_bytes()[..], payload].concat()
}

#[test]
fn an_idempotent_producer_goes_on_after_its_invalid_records() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let env = validating("value");
    let report = Process::run(python("validated.py").args([env.node.address(), &env.url(), "t"]), []).success();
    assert_eq!(report, "text INVALID_RECORD\nprefix 0\nbare INVALID_RECORD\nheader 1\ntombstone 2\n");
}

#[test]
fn a_batch_is_refused_whole_with_each_invalid_record_listed() {
    let env = validating("value");
    let (id, other) = (env.registry.register("t-value", record(&["a"])), env.registry.register("u", record(&["b"])));
    let values = [framed(id, &[2]), framed(id, &[2, 2]), framed(other, &[2]), framed(id, &[]), b"{}".to_vec()];
    let values = Vec::from_iter(values.iter().map(|value| (0, &value[..])));
    let mut wire = Wire::connect(env.node.address());
    for codec in [Codec::None, Codec::Zstd] {
        let refused = wire.produce("t", batch_of(&values, codec, Some(0)));
        assert_eq!(refused.error_code, ResponseError::InvalidRecord.code());
        assert_eq!(Vec::from_iter(refused.record_errors.iter().map(|error| error.batch_index)), [1, 2, 3, 4]);
        assert!(refused.error_message.unwrap().contains("bytes are left over"));
    }
    // As after any refusal, a later batch must not overtake the refused one.
    let mut produce = |sequence| wire.produce("t", batch_of(&values[..1], Codec::None, sequence));
    assert_eq!(produce(Some(5)).error_code, ResponseError::OutOfOrderSequenceNumber.code());
    assert_eq!(produce(Some(0)).base_offset, 0);

    env.registry.delete("/subjects/t-value");
    assert!(produce(None).error_message.unwrap().contains("which the subject lacks"));
    let retried = produce(Some(0));
    assert_eq!((retried.error_code, retried.base_offset), (0, 0), "a batch that is stored is never said not to be");
    env.siltlog.run(&["topic", "alter", "t", "-c", "confluent.value.schema.validation=false"]).success();
    assert_eq!(produce(None).base_offset, 1);
}

#[test]
fn a_schema_that_another_process_has_just_registered_is_accepted() {
    let env = validating("value");
    let (mut wire, http) = (Wire::connect(env.node.address()), env.node.http());
    for id in 1..=6 {
        let add = format!(r#"echo '{{"type": "int", "version": {id}}}' > v.avsc; siltlog schema add t-value v.avsc"#);
        env.siltlog.run_script(&add).success();
        let value = framed(id, &[2]);
        if id % 2 == 0 {
            assert_eq!(wire.produce("t", batch_of(&[(0, &value)], Codec::None, None)).base_offset, id - 1);
        } else {
            http.post("/v1/topics/t/records", json!({"value_base64": BASE64_STANDARD.encode(value)}).to_string()).ok();
        }
    }
}

#[test]
fn http_and_the_command_validate_too() {
    let env = validating("key");
    let id = env.registry.register("t-key", json!({"schemaType": "JSON", "schema": r#"{"required": ["id"]}"#}));
    let record = |key: &[u8]| json!({"key_base64": BASE64_STANDARD.encode(framed(id, key)), "value": "any"});
    let (valid, invalid, keyless) = (record(br#"{"id":1}"#), record(b"{}"), json!({"value": "any"}));
    let reason = "subject \"t-key\", and this one does not fit the schema 1: \"id\" is a required property";

    env.node.http().post("/v1/topics/t/records", json!([valid, invalid]).to_string()).assert_problem(422, reason);
    env.node.http().post("/v1/topics/t/records", json!([valid, keyless]).to_string()).ok();
    let produced = env.siltlog.run_with_input(&["produce", "t", "--format", "json"], format!("{valid}\n{invalid}\n"));
    produced.assert_fails(1, reason);
    produced.assert_fails(1, "line 2 of stdin");
    assert_eq!(env.siltlog.run(&["consume", "t"]).success(), "any\n".repeat(3));
}
