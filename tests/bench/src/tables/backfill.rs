//! Table backfill: the first sync of a table of ten times the flights, beside an export of the same topic, and beside
//! Spark reading that topic into Iceberg.

use std::fs;
use std::time::Duration;

use serde::Deserialize;
use siltlog_rig::{Process, Store, flights_json, iceberg_spark};

use super::{describe_synced, repeated_flights};
use crate::deployment::Deployment;
use crate::export::parquet_sizes;
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::rounds::{alternate, sync_disk};

#[derive(Debug, Clone, Copy)]
enum Converter {
    Table,
    Export,
}

#[derive(Deserialize)]
struct Sample {
    seconds: f64,
    files: u64,
    size_bytes: u64,
}

const TOPIC: &str = "flights";
const PARTITIONS: u32 = 24;

pub fn run(options: &Options, section: &Section) {
    let flights = fs::read(flights_json()).expect("read the flights");
    let lines = Vec::from_iter(repeated_flights(&flights).take(options.flights as usize)).concat();
    let (deployment, input_mib) = (Deployment::new(options, Store::directory()), lines.len() as f64 / MIB);
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    deployment.produce_flights(TOPIC, &lines);
    drop(lines);
    deployment.compact_all();

    let results = alternate(options.rounds, &[Converter::Table, Converter::Export], |converter, round| {
        sync_disk();
        let sample = match converter {
            Converter::Table => sync_table(options, &deployment, round),
            Converter::Export => export(&deployment, round),
        };
        eprintln!("{:.1} s", sample.seconds);
        sample
    });
    let spark = [convert_with_spark(options, &deployment)];

    let seconds = |samples: &[Sample]| median(samples.iter().map(|sample| sample.seconds));
    let row = |label: &str, samples: &[Sample], min_ratio: Option<f64>| {
        let (what, table_over_this) =
            (format!("Rate over that of {label}"), ratio(seconds(samples), seconds(&results[0].1)));
        [
            label.to_owned(),
            cell(seconds(samples), 1),
            cell(ratio(Some(input_mib), seconds(samples)), 0),
            min_ratio.map_or(cell(None, 0), |min| section.target(&what, Bound::AtLeast(min), table_over_this, 2)),
            count(samples[0].files),
            cell(samples[0].size_bytes as f64 / MIB, 1),
        ]
    };
    let rows = [
        row("`siltlog table sync`", &results[0].1, None),
        row("`siltlog export`", &results[1].1, Some(0.8)),
        row("Spark, into Iceberg", &spark, Some(2.0)),
    ];
    section.table(["Converter", "Seconds", "MiB/s", "The table's rate over this", "Data files", "MiB"], rows);
}

fn sync_table(options: &Options, deployment: &Deployment<'_>, round: u32) -> Sample {
    let name = format!("round{round}");
    deployment.siltlog.run(&["table", "create", TOPIC, "--name", &name, "--no-sync"]).success();
    let seconds = deployment.measure(&["table", "sync", &name]).seconds;
    let table = describe_synced(deployment, &name, options.flights.into());
    Sample { seconds, files: table.data_files, size_bytes: table.bytes }
}

fn export(deployment: &Deployment<'_>, round: u32) -> Sample {
    let target = deployment.store.scratch().join(format!("export{round}"));
    let seconds = deployment.measure(&["export", TOPIC, "--to", &target.to_string_lossy()]).seconds;
    let sizes = parquet_sizes(&target);
    Sample { seconds, files: sizes.len() as u64, size_bytes: sizes.iter().sum() }
}

/// Spark runs only once, since it takes longer than all the other rounds together.
fn convert_with_spark(options: &Options, deployment: &Deployment<'_>) -> Sample {
    let (node, home) = (deployment.serve(), deployment.store.scratch().join("spark"));
    fs::create_dir(&home).expect("create Spark's directory");
    let mut spark = iceberg_spark("spark_backfill.py", &home);
    spark.args([node.address(), TOPIC, &options.flights.to_string()]);
    sync_disk();
    let printed = Process::spawn(&mut spark).with_timeout(Duration::from_secs(3600)).finish().success();
    eprintln!("Spark: {}", printed.trim());
    serde_json::from_str(&printed).expect("Spark's figures")
}
