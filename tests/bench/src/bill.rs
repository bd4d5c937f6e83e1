//! The monthly bill for the orders workload, from counted requests and bytes, beside an estimate for Kafka on disks.
//! The orders are random bytes, so the bill is also worked out for the same rate of JSON from a producer that
//! compresses.

use serde_json::Value;
use siltlog_segment::Codec;

use crate::cluster::{RECORDS_PER_SECOND, TOPIC, VALUE_BYTES};
use crate::deployment::{Deployment, SEGMENTS};
use crate::estimate::{compare, run_estimate};
use crate::flights::{Batching, Flights};
use crate::options::Options;
use crate::report::{Chart, GIB, Section, cell, median};
use crate::requests::{Requests, SECONDS_PER_MONTH};

const RETENTIONS: [(&str, u32); 2] = [("14 days", 14), ("A year", 365)];
// These are AWS's prices in us-east-1. The first three are for a GiB.
const S3_DOLLARS_PER_MONTH: f64 = 0.023;
const GP3_DOLLARS_PER_MONTH: f64 = 0.08;
const CROSS_ZONE_DOLLARS: f64 = 0.02;
const DOLLARS_PER_LIST: f64 = 0.005 / 1000.0;
const KEYS_PER_LIST: f64 = 1000.0;
/// The collector lists the whole bucket this often.
const FULL_SCAN_SECONDS: f64 = 86_400.0;
const REPLICAS: f64 = 3.0;

/// Reports the bill. `requests` were counted over `seconds` of orders, and the store must still hold the last of those
/// orders.
pub fn report(options: &Options, deployment: &Deployment<'_>, section: &Section, requests: Requests, seconds: f64) {
    let rate_bytes = f64::from(RECORDS_PER_SECOND * VALUE_BYTES);
    let segment_bytes =
        median(deployment.store.sizes(SEGMENTS).into_values().map(|size| size as f64)).expect("segments");
    let stored_bytes_per_second = f64::from(RECORDS_PER_SECOND) * stored_bytes_per_record(deployment);
    let request_dollars = requests.dollars / seconds * SECONDS_PER_MONTH;
    let json = Flights::read().load(Batching::usual(Codec::Zstd));
    let json_ratio = json.bytes_at_rest(options, true) as f64 / json.size_bytes() as f64;
    let (mut rows, mut bars, mut checks) = (Vec::new(), Vec::new(), Vec::new());
    for (kept, days) in RETENTIONS {
        let kept_seconds = f64::from(days) * 86_400.0;
        let (siltlog_bytes, kafka_bytes) =
            (stored_bytes_per_second * kept_seconds, REPLICAS * rate_bytes * kept_seconds);
        // The soak stores too few objects to show what the collector's listings would cost, so that is calculated.
        let lists = siltlog_bytes / segment_bytes / KEYS_PER_LIST / FULL_SCAN_SECONDS * SECONDS_PER_MONTH;
        let siltlog = [siltlog_bytes / GIB * S3_DOLLARS_PER_MONTH, request_dollars + lists * DOLLARS_PER_LIST];
        let (rate, size, retention) = (rate_bytes.to_string(), VALUE_BYTES.to_string(), format!("{days}d"));
        let load = ["--rate", &rate, "--record-size", &size, "--retention", &retention];
        // The soak's retention is too short for repacking, so the requests of that are calculated too.
        let estimate_with = |flags: &[&str]| run_estimate(deployment, &[&load[..], flags].concat());
        let estimate = estimate_with(&["--no-repack"]);
        let repacking_dollars = |ratio: f64| {
            estimate_with(&["--repacked-ratio", &ratio.to_string()]).request_dollars_per_month
                - estimate.request_dollars_per_month
        };
        let random = [siltlog[0], siltlog[1] + repacking_dollars(1.0)];
        let json_bytes = rate_bytes * json_ratio * kept_seconds;
        let json = [json_bytes / GIB * S3_DOLLARS_PER_MONTH, siltlog[1] + repacking_dollars(json_ratio)];
        let copied_gib = (REPLICAS - 1.0) * rate_bytes * SECONDS_PER_MONTH / GIB;
        let kafka = [kafka_bytes / GIB * GP3_DOLLARS_PER_MONTH, copied_gib * CROSS_ZONE_DOLLARS];
        for (name, bytes, [storage, traffic]) in [
            ("Siltlog, JSON in zstd", json_bytes, json),
            ("Siltlog, random bytes", siltlog_bytes, random),
            ("Kafka, estimated", kafka_bytes, kafka),
        ] {
            let all = storage + traffic;
            rows.push([
                kept.into(),
                name.into(),
                cell(bytes / 1e12, 1),
                cell(storage, 0),
                cell(traffic, 0),
                cell(all, 0),
            ]);
            bars.push((format!("{kept}: {name}"), Some(all), name.starts_with("Siltlog")));
        }
        if checks.is_empty() {
            let [writes, reads] = [requests.puts + requests.lists, requests.gets.requests + requests.heads];
            checks.push(compare(section, "Writes", estimate.writes_per_second, writes as f64 / seconds, 1));
            checks.push(compare(section, "Reads", estimate.reads_per_second, reads as f64 / seconds, 1));
        }
        checks.push(compare(section, &format!("{kept}, requests"), estimate.request_dollars_per_month, siltlog[1], 0));
        checks.push(compare(section, &format!("{kept}, storage"), estimate.storage_dollars_per_month, siltlog[0], 0));
    }
    section.table(["Kept", "Log", "TB stored", "Storage, $ a month", "Requests, or replication", "All"], rows);
    let names = [
        "PUTs and LISTs a second",
        "GETs and HEADs a second",
        "Requests, 14 days, $",
        "Storage, 14 days, $",
        "Requests, a year, $",
        "Storage, a year, $",
    ];
    let rows = names.into_iter().zip(checks).map(|(name, check)| [name.to_owned(), check]);
    section.table(["", "`cost --estimate` / measured: % off"], rows);
    section.chart(Chart::bars("bill", "Dollars a month for orders, without machines", bars));
}

/// Measures the bytes that a sealed record takes in the bucket, including its share of batch headers, footers and the
/// manifest.
fn stored_bytes_per_record(deployment: &Deployment<'_>) -> f64 {
    deployment.siltlog.run(&["topic", "alter", TOPIC, "-c", "retention.ms=-1"]).success();
    deployment.compact_all();
    let printed = deployment.siltlog.run(&["topic", "describe", TOPIC, "--json"]).success();
    let topic: Value = serde_json::from_str(&printed).expect("a topic in JSON");
    let offset = |partition: &Value, field| partition[field].as_f64().expect("an offset");
    let partitions = topic["partitions"].as_array().expect("a list of partitions");
    let records: f64 =
        partitions.iter().map(|partition| offset(partition, "end_offset") - offset(partition, "start_offset")).sum();
    deployment.store.size_bytes("") as f64 / records
}
