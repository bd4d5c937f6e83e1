//! Table hourly: a table's files after a month of hourly syncs, and a query of it beside one of a fresh export.

use std::fs;
use std::time::Instant;

use serde::Deserialize;
use siltlog_rig::{Process, Store, engines, flights_json};
use siltlog_segment::{BatchBuilder, Codec, Record};

use super::{describe_synced, repeated_flights};
use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::export::parquet_sizes;
use crate::options::Options;
use crate::records::now_ms;
use crate::report::{Bound, Section, cell, count};
use crate::rounds::sync_disk;

#[derive(Deserialize)]
struct Figures {
    most_files_in_a_day: u32,
    table_ms: f64,
    export_ms: f64,
}

const TOPIC: &str = "flights";
const PARTITIONS: usize = 6;
const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
/// An hour passes in a fraction of a second here, so this keeps about as many snapshots as the default of a day would.
const KEEP_SNAPSHOTS: &str = "5s";

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::directory());
    deployment.siltlog.create_topic(TOPIC, PARTITIONS as u32);
    deployment.siltlog.run(&["table", "create", TOPIC, "--keep-snapshots", KEEP_SNAPSHOTS]).success();
    let table = describe_synced(&deployment, TOPIC, produce_and_sync_each_hour(options, &deployment));

    let export = deployment.store.scratch().join("export");
    deployment.measure(&["export", TOPIC, "--prefix", "_kafka_", "--to", &export.to_string_lossy()]);
    sync_disk();
    let mut driver = engines("compare_queries.py");
    let printed = Process::run(driver.envs(deployment.store.env()).arg(&table.location).arg(&export), []).success();
    let figures: Figures = serde_json::from_str(&printed).expect("the driver's figures");

    let (most_files, slowdown) = (f64::from(figures.most_files_in_a_day), figures.table_ms / figures.export_ms);
    let row = [
        count(table.data_files),
        section.target("Most files in a day", Bound::AtMost(3.0), Some(most_files), 0),
        count(parquet_sizes(&export).len() as u64),
        cell(figures.table_ms, 0),
        cell(figures.export_ms, 0),
        section.target("Query time over that on the export", Bound::AtMost(1.3), Some(slowdown), 2),
    ];
    let headings =
        ["Table's files", "Most in a day", "Export's files", "Query of the table, ms", "Of the export, ms", "Ratio"];
    section.table(headings, [row]);
}

/// Spreads the flights evenly over the hours that end at last midnight, and returns how many records that made.
fn produce_and_sync_each_hour(options: &Options, deployment: &Deployment<'_>) -> u64 {
    let flights = fs::read(flights_json()).expect("read the flights");
    let (mut lines, node, began) = (repeated_flights(&flights), deployment.serve(), Instant::now());
    let mut connection = Connection::connect(node.address());
    let hours = i64::from(options.hours);
    let per_batch = (options.flights as usize).div_ceil(options.hours as usize * PARTITIONS);
    let first_ms = now_ms() / DAY_MS * DAY_MS - hours * HOUR_MS;
    for hour in 0..hours {
        let batch = |_| {
            let mut builder = BatchBuilder::default();
            for (index, line) in (0..per_batch as i64).zip(&mut lines) {
                let timestamp_ms = first_ms + hour * HOUR_MS + index * HOUR_MS / per_batch as i64;
                builder.push(&Record { timestamp_ms, value: Some(line.trim_ascii_end()), ..Record::default() });
            }
            builder.finish(Codec::None, None)
        };
        connection.produce([vec![TopicBatches { topic: TOPIC, batches: (0..PARTITIONS).map(batch).collect() }]]);
        deployment.siltlog.run(&["table", "sync", TOPIC]).success();
        if (hour + 1) % 120 == 0 {
            eprintln!("{} syncs in {} s", hour + 1, began.elapsed().as_secs());
        }
    }
    u64::from(options.hours) * (PARTITIONS * per_batch) as u64
}
