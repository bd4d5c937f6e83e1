//! Tests of what `cost`, `cost --estimate`, the HTTP API and the metrics say about compression and repacking.

use serde_json::{Value, json};
use siltlog_rig::{Siltlog, Store};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::wire::{Wire, batch_of};

const TOPICS: [&str; 3] = ["empty", "off", "on"];

/// Sends the same small zstd batches of JSON to both topics that get records, and returns their size.
fn produce(siltlog: &Siltlog) -> u64 {
    let batch = |first: i64| {
        let orders =
            [0, 1, 2].map(|index| json!({"order": first + index, "status": "paid", "total": first % 7}).to_string());
        batch_of(&orders.each_ref().map(|order| (1000, order.as_bytes())), Codec::Zstd, None)
    };
    let (node, batches) = (siltlog.serve(&["--roles", "writer,reader"]), Vec::from_iter((0..60).map(|n| batch(3 * n))));
    let mut wire = Wire::connect(node.address());
    for topic in ["off", "on"] {
        batches.iter().for_each(|batch| assert_eq!(wire.produce(topic, batch.clone()).error_code, 0));
    }
    batches.iter().map(|batch| batch.len() as u64).sum()
}

fn cost(siltlog: &Siltlog) -> [Value; 3] {
    let report: Value = siltlog.run(&["cost", "--json"]).success().parse().unwrap();
    TOPICS.map(|name| report["topics"].as_array().unwrap().iter().find(|topic| topic["name"] == name).unwrap().clone())
}

fn progress(topic: &Value) -> Value {
    json!([topic["repacked_bytes"], topic["unrepacked_bytes"], topic["repack_saving_bytes"]])
}

/// The cells under RATIO and REPACKED in a topic's row.
fn cells(table: &str, topic: &str) -> Vec<String> {
    let row = table.lines().find(|row| row.starts_with(topic)).unwrap();
    let cells = Vec::from_iter(row.split_whitespace().map(str::to_owned));
    cells[cells.len() - 2..].to_vec()
}

#[test]
fn every_report_follows_a_topic_as_it_is_repacked() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script =
        "siltlog topic create empty; siltlog topic create on; siltlog topic create off -c siltlog.repack=false";
    siltlog.run_script(script).success();
    let sent = produce(&siltlog);
    let [empty, off, on] = cost(&siltlog);
    assert_eq!((&empty["stored_ratio"], &on["stored_ratio"]), (&Value::Null, &json!(1.0)));
    assert_eq!([progress(&on), progress(&off)], [json!([0, sent, null]), json!([0, 0, 0])]);

    let said = siltlog.run(COMPACT_WITHOUT_GRACE).stderr;
    assert!(said.lines().any(|line| line.starts_with("repacked ") && line.ends_with(" into 1 segment")), "{said}");
    let [_, off, on] = cost(&siltlog);
    assert_eq!([progress(&on), progress(&off)], [json!([sent, 0, 0]), json!([0, 0, 0])]);
    let stored = on["stored_bytes"].as_u64().unwrap();
    let ratio = on["stored_ratio"].as_f64().unwrap();
    assert!((ratio * sent as f64 - stored as f64).abs() < 0.01, "{on}");
    assert!(ratio < off["stored_ratio"].as_f64().unwrap(), "{on} {off}");

    // The second half is fresh, so repacking will take it from its size as sent to the size of the first half.
    produce(&siltlog);
    let topics = cost(&siltlog);
    let [_, _, on] = &topics;
    assert_eq!((&on["repacked_bytes"], &on["unrepacked_bytes"]), (&json!(sent), &json!(sent)));
    assert!(on["repack_saving_bytes"].as_u64().unwrap().abs_diff(sent - stored) <= 1, "{on}");
    let printed = siltlog.run(&["cost"]);
    assert!(printed.stderr.contains("Repacking the rest would save about"), "{}", printed.stderr);
    let table = printed.success();
    assert_eq!(cells(&table, "on"), [format!("{:.3}", on["stored_ratio"].as_f64().unwrap()), "50%".into()]);
    assert_eq!(cells(&table, "off")[1], "off");
    assert_eq!(cells(&table, "empty"), ["-", "-"]);

    let node = siltlog.serve(&["--roles", "reader"]);
    let (usages, metrics) = (node.http().get("/v1/usage").ok(), node.http().get("/metrics").body);
    for (index, (name, topic)) in TOPICS.iter().zip(&topics).enumerate() {
        for field in ["name", "stored_ratio", "repacked_bytes", "unrepacked_bytes"] {
            assert_eq!(usages[index][field], topic[field], "{field}");
        }
        let series = format!("\nsiltlog_topic_unrepacked_bytes{{topic=\"{name}\"}} {}\n", topic["unrepacked_bytes"]);
        assert!(metrics.contains(&series), "{metrics}");
    }

    // An ordinary pass seals the second half into a segment that is not finished.
    let summary: Value = siltlog.run(&["compact", "--json"]).success().parse().unwrap();
    assert_eq!(json!([summary["repacked_bytes"], summary["unrepacked_bytes"]]), json!([0, sent]));
}

#[test]
fn an_estimate_counts_what_repacking_saves_and_what_it_costs() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let run = |line: &str| siltlog.run(&Vec::from_iter(["cost", "--estimate"].into_iter().chain(line.split(' '))));
    let estimate = |line: &str| run(&format!("{line} --json")).success().parse::<Value>().unwrap();
    let stored = |line: &str| estimate(line)["stored_bytes"].as_f64().unwrap();
    let repacking_dollars = |line: &str| {
        let requests = estimate(line)["requests"].take();
        let repacking = requests.as_array().unwrap().iter().find(|cost| cost["purpose"] == "repacking").unwrap();
        repacking["dollars_per_month"].as_f64().unwrap()
    };
    let share = |load: &str| stored(&format!("{load} --repacked-ratio 0.4")) / stored(&format!("{load} --no-repack"));

    // At this rate segments are finished as they are sealed, so repacking them is a rewrite of its own.
    let orders = "--rate 4.5MB --retention 1y";
    assert!((0.4..0.403).contains(&share(orders)));
    assert!(repacking_dollars(&format!("{orders} --repacked-ratio 0.4")) > 1.0);
    assert_eq!(repacking_dollars(&format!("{orders} --no-repack")), 0.0);
    assert_eq!(estimate(&format!("{orders} --no-repack"))["repacked_share"], 0.0);
    assert_eq!(estimate(&format!("{orders} --repacked-ratio 0.4"))["kafka"], estimate(orders)["kafka"]);
    assert!(run(orders).stderr.contains("--repacked-ratio"));
    assert!(stored(&format!("{orders} --stored-ratio 0.2 --repacked-ratio 0.5")) < 0.21 * stored(orders));

    // At this rate the merge that finishes a segment repacks it.
    assert!((0.4..0.403).contains(&share("--rate 100KB --retention 1y")));
    assert_eq!(repacking_dollars("--rate 100KB --retention 1y --repacked-ratio 0.4"), 0.0);

    // These segments are finished only by their age, after an eighth of the retention.
    assert!((0.47..0.52).contains(&share("--rate 100 --retention 7d")));

    // Records that stay for less than a day are not worth a rewrite.
    let brief = "--rate 4.5MB --retention 12h";
    assert_eq!((share(brief), repacking_dollars(&format!("{brief} --repacked-ratio 0.4"))), (1.0, 0.0));
    assert!(run(brief).stderr.contains("expire too soon"));
    assert!(run("--rate 20MiB --retention 7d").stderr.contains("only with 3 compactors"));

    run(&format!("{orders} --repacked-ratio 0")).assert_fails(2, "up to 1");
    run(&format!("{orders} --repacked-ratio 0.4 --no-repack")).assert_fails(2, "--no-repack");
}
