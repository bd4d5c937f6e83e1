//! Find: one key's history in 2 GiB of flights that have a million keys, through the S3 model.

use std::fs;
use std::time::Instant;

use rand::prelude::*;
use serde_json::json;
use siltlog_rig::{Store, flights_json};
use siltlog_segment::{BatchBuilder, Codec, Record};

use crate::connection::{Connection, TopicBatches};
use crate::deployment::{Deployment, SEGMENTS};
use crate::options::Options;
use crate::records::now_ms;
use crate::report::{Bound, MIB, Section, cell, median};
use crate::requests::Requests;

/// One look-up, from a process that has nothing cached.
struct Sample {
    records: usize,
    seconds: f64,
    requests: Requests,
}

const TOPIC: &str = "flights";
const KEYS: usize = 1_000_000;
const VALUE_BYTES: usize = 2 << 30;
const RECORDS_PER_BATCH: usize = 1000;
const LOOK_UPS: usize = 5;

pub fn run(options: &Options, section: &Section) {
    let flights = fs::read_to_string(flights_json()).expect("read the flights");
    let mut rows = Vec::new();
    for (layout, partitions) in [("1 partition", 1), ("24 partitions, in turn", 24)] {
        let deployment = Deployment::new(options, Store::proxied());
        let counts = load(&deployment, &flights, partitions);
        deployment.compact_all();
        let stored_bytes = deployment.store.size_bytes(SEGMENTS) as f64;
        deployment.store.proxy().model_s3(1);
        for (client, look_up) in [("`consume --key`", consume as fn(&_, &_) -> _), ("HTTP search", search)] {
            let samples = Vec::from_iter((0..KEYS).step_by(KEYS / LOOK_UPS).map(|number| {
                let sample: Sample = look_up(&deployment, &key(number));
                assert_eq!(sample.records, counts[number], "the records of key {number}");
                sample
            }));
            let middle = |figure: fn(&Sample) -> f64| median(samples.iter().map(figure));
            let most_bytes = samples.iter().map(|sample| sample.requests.gets.bytes).max();
            let percent = most_bytes.map(|bytes| 100.0 * bytes as f64 / stored_bytes);
            rows.push([
                format!("{layout}, {client}"),
                cell(stored_bytes / MIB, 0),
                cell(middle(|sample| sample.seconds), 2),
                cell(middle(|sample| sample.requests.gets.requests as f64), 0),
                section.target(&format!("Percent read, {layout}, {client}"), Bound::AtMost(2.0), percent, 2),
            ]);
        }
    }
    section.table(["Topic and client", "At rest, MiB", "Seconds", "GETs", "Most read, % of bytes at rest"], rows);
}

fn key(number: usize) -> String {
    format!("customer-{number}")
}

/// Produces the flights over and over with random keys, to each partition in turn. Returns each key's number of
/// records.
fn load(deployment: &Deployment<'_>, flights: &str, partitions: u32) -> Vec<usize> {
    let node = deployment.serve();
    let mut connection = Connection::connect(node.address());
    connection.create_topics(&[TOPIC], partitions, &[]);
    let (mut lines, mut rng, mut counts) = (flights.lines().cycle(), StdRng::seed_from_u64(1), vec![0; KEYS]);
    let mut produced_bytes = 0;
    let request = || {
        if produced_bytes >= VALUE_BYTES {
            return None;
        }
        let batch = |_| {
            let (mut builder, timestamp_ms) = (BatchBuilder::default(), now_ms());
            for line in lines.by_ref().take(RECORDS_PER_BATCH) {
                let number = rng.random_range(0..KEYS);
                counts[number] += 1;
                produced_bytes += line.len();
                let (key, value) = (key(number), Some(line.as_bytes()));
                builder.push(&Record { timestamp_ms, key: Some(key.as_bytes()), value, ..Record::default() });
            }
            builder.finish(Codec::Lz4, None)
        };
        Some(vec![TopicBatches { topic: TOPIC, batches: (0..partitions).map(batch).collect() }])
    };
    connection.produce(std::iter::from_fn(request));
    counts
}

fn consume(deployment: &Deployment<'_>, key: &str) -> Sample {
    measure(deployment, || deployment.siltlog.run(&["consume", TOPIC, "--key", key]).success().lines().count())
}

fn search(deployment: &Deployment<'_>, key: &str) -> Sample {
    let node = deployment.serve_with(&["--roles", "reader"]);
    measure(deployment, || {
        let (mut form, mut records) = (json!({"key": key}), 0);
        loop {
            let mut page = node.http().post(&format!("/v1/topics/{TOPIC}/search"), form.to_string()).ok();
            records += page["records"].as_array().expect("a list of records").len();
            form["cursor"] = page["cursor"].take();
            if form["cursor"].is_null() {
                return records;
            }
        }
    })
}

fn measure(deployment: &Deployment<'_>, look_up: impl FnOnce() -> usize) -> Sample {
    deployment.store.proxy().clear();
    let start = Instant::now();
    let records = look_up();
    Sample { records, seconds: start.elapsed().as_secs_f64(), requests: Requests::counted_by(deployment.store.proxy()) }
}
