//! Decode: the flights are exported to typed Parquet from Avro and from Protobuf, beside the same flights from JSON.

use std::fs;

use serde_json::Value;
use siltlog_rig::{Process, Store, flights_json, python};

use crate::deployment::{Deployment, Measurement};
use crate::options::Options;
use crate::report::{Bound, Section, cell, median, ratio};
use crate::rounds::{alternate, samples_of, sync_disk};

const PARTITIONS: u32 = 24;
/// Each format's topic, and its label.
const FORMATS: [(&str, &str); 3] = [("json", "JSON"), ("avro", "Avro"), ("protobuf", "Protobuf")];
/// Each layout's `--partition-by`, and its label.
const LAYOUTS: [(&str, &str); 2] = [("day", "by date"), ("none", "into one file")];
const FIELDS: u64 = 19;

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::directory());
    let flight_count = load_flights(&deployment);
    let mut rows = Vec::new();
    for (period, layout) in LAYOUTS {
        let topics = FORMATS.map(|(topic, _)| topic);
        topics.iter().for_each(|topic| warm_up(&deployment, topic, period, flight_count));
        let results = alternate(options.rounds, &topics, |topic, round| {
            let target = format!("{topic}-{period}-{round}");
            sync_disk();
            let run = deployment.measure(&["export", topic, "--to", &target, "--partition-by", period]);
            eprintln!("{:.2} s", run.seconds);
            run
        });
        let median_of = |topic, figure: fn(&Measurement) -> f64| median(samples_of(&results, topic).iter().map(figure));
        for (topic, format) in FORMATS {
            let seconds = median_of(topic, |run| run.seconds);
            let over_json = ratio(median_of("json", |run| run.seconds), seconds).filter(|_| topic != "json");
            rows.push([
                format!("{format}, {layout}"),
                cell(seconds, 2),
                cell(median_of(topic, |run| run.usage.cpu_seconds), 2),
                cell(ratio(Some(flight_count as f64), seconds), 0),
                section.target(&format!("{format}, {layout}: rate over JSON's"), Bound::AtLeast(1.0), over_json, 2),
            ]);
        }
    }
    section.table(["Values", "Seconds", "CPU seconds", "Records a second", "Rate over JSON's"], rows);
}

/// Stores and seals the flights in each format, and returns how many flights there are.
fn load_flights(deployment: &Deployment<'_>) -> usize {
    let mut node = deployment.serve();
    let registry = format!("http://{}/registry", node.http_address());
    for (topic, _) in FORMATS {
        eprintln!("encoding the flights as {topic}");
        let records = Process::run(python("encode_flights.py").arg(flights_json()).args([topic, &registry]), []);
        deployment.siltlog.create_topic(topic, PARTITIONS);
        deployment.siltlog.run_with_input(&["produce", topic, "--format", "json"], records.success()).success();
    }
    node.terminate();
    deployment.compact_all();
    fs::read_to_string(flights_json()).expect("read the flights").lines().count()
}

/// Exports once without measuring. It also checks the summary, because values that stayed raw would be fast to export.
fn warm_up(deployment: &Deployment<'_>, topic: &str, period: &str, flight_count: usize) {
    let target = format!("{topic}-{period}-warm-up");
    let printed = deployment.siltlog.run(&["export", topic, "--to", &target, "--partition-by", period, "--json"]);
    let summary: Value = serde_json::from_str(&printed.success()).expect("a summary in JSON");
    let is_typed = summary["records"] == flight_count && summary["columns"] == FIELDS && summary["raw_records"] == 0;
    assert!(is_typed, "the flights as {topic} did not all become typed columns: {summary}");
}
