//! Backfill: `siltlog produce` loads ten copies of the flights from each input format, and must stay within `--memory`.

use std::fs;

use siltlog_rig::{Store, flights_json};

use crate::deployment::Deployment;
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, median};
use crate::rounds::{alternate, sync_disk};

const COPIES: u64 = 10;
const FLIGHTS: u64 = 336_776;
const PARTITIONS: u32 = 24;
const MEMORY_MIB: [u32; 2] = [64, 1024];
/// Each input's label, its file name, and the options with which DuckDB writes it.
const FILES: [(&str, &str, &str); 5] = [
    ("JSON Lines", "flights.jsonl", "FORMAT json"),
    ("gzip", "flights.jsonl.gz", "FORMAT json, COMPRESSION gzip"),
    ("zstd", "flights.jsonl.zst", "FORMAT json, COMPRESSION zstd"),
    ("A JSON array", "flights.json", "FORMAT json, ARRAY true"),
    ("Parquet", "flights.parquet", "FORMAT parquet"),
];

pub fn run(options: &Options, section: &Section) {
    let (files, source) = (Deployment::new(options, Store::directory()), flights_json());
    let input_mib = (COPIES * fs::metadata(&source).expect("find the flights").len()) as f64 / MIB;
    let copies = vec![format!("'{}'", source.display()); COPIES as usize].join(", ");
    let mut rows = Vec::new();
    for (label, name, format) in FILES {
        let copy = format!("COPY (FROM read_json([{copies}])) TO '{name}' ({format})");
        let written = files.siltlog.program("duckdb", &["-c", &copy]).output().expect("start DuckDB");
        assert!(written.status.success(), "{}", String::from_utf8_lossy(&written.stderr));
        let path = files.store.scratch().join(name).display().to_string();
        let results = alternate(options.rounds, &MEMORY_MIB, |memory_mib, _| {
            let (deployment, memory) = (Deployment::new(options, Store::directory()), format!("{memory_mib}MiB"));
            deployment.siltlog.create_topic("flights", PARTITIONS);
            sync_disk();
            let fields = ["--key-field", "tailnum", "--timestamp-field", "time_hour"];
            let run = deployment.measure(&[&["produce", "flights", &path, "--memory", &memory], &fields[..]].concat());
            eprintln!("{label}: {:.1} s", run.seconds);
            assert_eq!(stored_count(&deployment), COPIES * FLIGHTS);
            run
        });
        fs::remove_file(&path).expect("remove the input");
        for (memory_mib, runs) in results {
            let peak_mib = runs.iter().map(|run| run.usage.peak_rss_bytes).max().map(|bytes| bytes as f64 / MIB);
            let rate = median(runs.iter().map(|run| input_mib / run.seconds));
            let (what, max) = (format!("{label}: peak RSS within --memory {memory_mib}MiB"), f64::from(memory_mib));
            let peak = section.target(&what, Bound::AtMost(max), peak_mib, 0);
            rows.push([label.to_owned(), count(memory_mib), cell(rate, 0), peak]);
        }
    }
    section.table(["Input", "`--memory`, MiB", "MiB/s", "Peak RSS of all rounds, MiB"], rows);
}

fn stored_count(deployment: &Deployment<'_>) -> u64 {
    let printed = deployment.siltlog.run(&["topic", "describe", "flights", "--json"]).success();
    let topic: serde_json::Value = serde_json::from_str(&printed).expect("a report in JSON");
    let partitions = topic["partitions"].as_array().expect("a list");
    partitions.iter().map(|partition| partition["records"].as_u64().expect("a count")).sum()
}
