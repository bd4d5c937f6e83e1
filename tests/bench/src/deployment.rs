//! Siltlog on one store, for the workloads that decide for themselves when nodes start and when the compactor runs.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use siltlog_rig::{Node, Process, Siltlog, Store, Usage};

use crate::options::Options;

pub const SEGMENTS: &str = "segments";
pub const PAGES: &str = "manifest/pages";

/// A store, and the means to start nodes and measure commands on it.
pub struct Deployment<'a> {
    pub store: Store,
    pub siltlog: Siltlog,
    options: &'a Options,
}

/// The time from a command's start to its exit, and the resources that it used.
pub struct Measurement {
    pub seconds: f64,
    pub usage: Usage,
}

/// The counts of extents that `siltlog inspect` reports.
#[derive(Deserialize)]
pub struct ExtentCounts {
    pub extents: u64,
    pub extents_in_memory: u64,
    pub unsealed_extents: u64,
}

impl<'a> Deployment<'a> {
    pub fn new(options: &'a Options, store: Store) -> Self {
        Self { siltlog: Siltlog::new(&options.binary, &store), store, options }
    }

    /// Starts a node with an empty cache and no compactor.
    pub fn serve(&self) -> Node {
        self.serve_with(&["--roles", "writer,reader"])
    }

    pub fn serve_with(&self, flags: &[&str]) -> Node {
        let extra = self.options.serve_flags.iter().map(String::as_str);
        self.siltlog.serve(&flags.iter().copied().chain(extra).collect::<Vec<_>>())
    }

    /// Stores JSON Lines of flights in uncompressed batches.
    pub fn produce_flights(&self, topic: &str, lines: &[u8]) {
        let args = ["produce", topic, "--key-field", "tailnum", "--timestamp-field", "time_hour"];
        self.siltlog.run_with_input(&args, lines).success();
    }

    /// Seals everything, and leaves no dead records in the bucket.
    pub fn compact_all(&self) -> Measurement {
        self.compact(&["--gc-grace", "0s"])
    }

    pub fn compact(&self, flags: &[&str]) -> Measurement {
        self.measure(&[&["compact"], flags].concat())
    }

    /// Runs a `siltlog` command, which must succeed, and measures it.
    pub fn measure(&self, args: &[&str]) -> Measurement {
        let start = Instant::now();
        let process = Process::spawn(&mut self.siltlog.command(args));
        let (outcome, usage) = process.with_timeout(Duration::from_secs(3600)).finish_measured();
        outcome.success();
        Measurement { seconds: start.elapsed().as_secs_f64(), usage }
    }

    /// The size as produced of the batches that are repacked, in all topics.
    pub fn repacked_bytes(&self) -> u64 {
        let report: Value = self.siltlog.run(&["cost", "--json"]).success().parse().expect("a report in JSON");
        let topics = report["topics"].as_array().expect("a list of topics");
        topics.iter().map(|topic| topic["repacked_bytes"].as_u64().expect("a size")).sum()
    }

    pub fn inspect(&self) -> ExtentCounts {
        serde_json::from_str(&self.siltlog.run(&["inspect"]).success()).expect("a report in JSON")
    }
}
