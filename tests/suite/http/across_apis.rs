//! Tests that records are the same whether they are written and read through the HTTP API, the Kafka API or the
//! commands.

use std::fs;

use serde_json::{Value, json};
use siltlog_rig::{Client, Process, Record, Tool, flights_json, heavy_test_lock, python, skipped_without};

use super::{RECORDS, TestEnv, column};

fn edge_case_records() -> Vec<Value> {
    let header = |key: &str, value: Value| json!({"key": key, "value": value});
    let mut records = vec![
        json!({"key": null, "value": null, "headers": []}),
        json!({"key": "", "value": "", "headers": [header("", json!("")), header("a", Value::Null), header("a", json!("2"))]}),
        json!({"key_base64": "/wD+", "value_base64": "gAABAv8=", "headers": [{"key": "h", "value_base64": "wMA="}]}),
        json!({"key": "naïve 🌊", "value": "\u{feff}a\r\n\0\t\"\\\u{2028}</script>", "headers": []}),
        json!({"key": "big", "value": "é".repeat(400_000), "headers": []}),
    ];
    for (index, record) in records.iter_mut().enumerate() {
        record["timestamp"] = json!(1_767_225_600_000 - index as i64);
        record["partition"] = json!(0);
    }
    records
}

fn without(mut records: Vec<Value>, fields: &[&str]) -> Vec<Value> {
    for record in &mut records {
        record.as_object_mut().unwrap().retain(|name, _| !fields.contains(&name.as_str()));
    }
    records
}

#[test]
fn any_bytes_written_through_any_api_are_read_unchanged_through_every_api() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let env = TestEnv::new(1);
    let records = edge_case_records();
    let lines = String::from_iter(records.iter().map(|record| format!("{record}\n")));
    let kafka = |verb: &str, input: &str| {
        Process::run(python("forms.py").args([verb, env.node.address(), "t"]), input).success()
    };
    env.http.post(RECORDS, &lines).ok();
    env.siltlog.run_with_input(&["produce", "t", "--format", "json"], lines.clone()).success();
    kafka("produce", &lines);

    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let fetched = env.http.get("/v1/topics/t/partitions/0/records").ok()["records"].as_array().unwrap().clone();
    let tailed = env.http.events("/v1/topics/t/tail?from=start&limit=15").filter_map(|event| event.data);
    let tailed = Vec::from_iter(tailed.map(|data| parse(&data)));
    let by_kafka = Vec::from_iter(kafka("consume", "").lines().map(parse));
    let expected = [&records[..]; 3].concat();
    for (api, read) in [("fetch", fetched), ("tail", tailed), ("consume", env.consume("t")), ("kafka", by_kafka)] {
        assert!(without(read, &["topic", "offset"]) == expected, "{api} changed a record");
    }
}

#[test]
fn every_api_partitions_keys_as_the_java_client_does() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let env = TestEnv::new(7);
    let keys = Vec::from_iter((0..300).map(|n| format!("{}{n}", ["", "k", "ключ-", "🌊"][n % 4].repeat(n % 5))));
    let record = |key: &String| Record { timestamp_ms: 1, key: Some(key.clone()), headers: String::new(), value: None };
    let mut producer = Client::Java.producer(env.node.address(), "t", &[]);
    producer.send(&Vec::from_iter(keys.iter().map(record)));
    let by_java = Vec::from_iter(producer.finish().iter().map(|(position, _)| json!(position.partition)));

    let lines = String::from_iter(keys.iter().map(|key| format!("{}\n", json!({"key": key, "value": "v"}))));
    assert_eq!(column(&env.http.post(RECORDS, &lines).ok()["offsets"], "partition"), by_java);
    env.siltlog.run_with_input(&["produce", "t", "--format", "json"], lines).success();
    let stored = env.consume("t");
    assert_eq!(stored.len(), 900);
    for record in stored {
        assert_eq!(record["partition"], by_java[keys.iter().position(|key| record["key"] == **key).unwrap()]);
    }
}

#[test]
fn flights_posted_in_bulk_are_read_by_java_at_the_acknowledged_offsets() {
    if skipped_without(&[Tool::Java, Tool::Flights]) {
        return;
    }
    let _turn = heavy_test_lock();
    let env = TestEnv::new(6);
    let flights = fs::read_to_string(flights_json()).unwrap();
    let lines = Vec::from_iter(flights.lines().take(60_000));
    let mut acknowledged = Vec::new();
    for lines in lines.chunks(30_000) {
        // A value that is JSON is stored as it was written.
        let body =
            String::from_iter(lines.iter().map(|line| format!("{{\"key\":\"{}\",\"value\":{line}}}\n", line.len())));
        let offsets = env.http.post(RECORDS, body).ok()["offsets"].take();
        let position = |entry: &Value| (entry["partition"].as_i64().unwrap() as i32, entry["offset"].as_i64().unwrap());
        acknowledged
            .extend(offsets.as_array().unwrap().iter().map(position).zip(lines.iter().map(|line| line.to_string())));
    }
    let read = Client::Java.consume(env.node.address(), "t").into_iter();
    let mut read = Vec::from_iter(read.map(|(at, record)| ((at.partition, at.offset), record.value.unwrap())));
    read.sort();
    acknowledged.sort();
    assert!(read.len() == 60_000 && read == acknowledged);
}
