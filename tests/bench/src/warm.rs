//! Warm: a replay of records that have been read before, from Kafka's page cache and from Siltlog on a directory.

use std::fs;
use std::path::Path;
use std::time::Instant;

use siltlog_rig::{Store, Usage};

use crate::connection::Connection;
use crate::deployment::{Deployment, SEGMENTS};
use crate::options::{Options, Rig};
use crate::records::fill_topic;
use crate::report::{Bound, Chart, GIB, MIB, Section, cell, median, ratio};
use crate::rounds::{alternate, samples_of, sync_disk};
use crate::testbed::{PARTITIONS, start_kafka};

/// Where the records are served from.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ServedFrom {
    Kafka,
    /// Siltlog with default settings, under which the kernel's page cache is the only cache beyond the node's memory.
    Directory,
    /// Siltlog's memory cache. For this and the SSD cache the segments are taken out of the store, so a read of the
    /// bucket would fail the run.
    MemoryCache,
    SsdCache,
}

type Case = (u32, ServedFrom);

struct Sample {
    mib_per_second: f64,
    cpu_seconds_per_gib: f64,
}

/// Each sample is of several passes, because one takes less than a second.
const PASSES: usize = 3;

pub fn run(options: &Options, section: &Section) {
    let kafka = options.rigs.contains(&Rig::Kafka).then(|| start_kafka(&[]));
    let deployment = Deployment::new(options, Store::directory());
    let (node, mut cases) = (deployment.serve(), Vec::new());
    for partitions in [1, PARTITIONS] {
        for address in kafka.iter().map(|kafka| kafka.address()).chain([node.address()]) {
            fill_topic(&mut Connection::connect(address), &topic(partitions), partitions, options.replay_mib);
        }
        cases.extend(
            [ServedFrom::Kafka, ServedFrom::MemoryCache, ServedFrom::Directory, ServedFrom::SsdCache]
                .map(|source| (partitions, source)),
        );
    }
    cases.retain(|case| case.1 != ServedFrom::Kafka || kafka.is_some());
    drop(node);
    deployment.compact_all();

    let results = alternate(options.rounds, &cases, |(partitions, source), _| match (source, &kafka) {
        (ServedFrom::Kafka, Some(kafka)) => {
            read(kafka.address(), partitions);
            measure(kafka.address(), partitions, || kafka.usage())
        }
        _ => measure_siltlog(&deployment, partitions, options.replay_mib, source),
    });
    report(section, &results);
}

fn topic(partitions: u32) -> String {
    format!("warm{partitions}")
}

/// Replays the topic once, and returns the size of its batches.
fn read(address: &str, partitions: u32) -> u64 {
    Connection::connect(address).replay(&[&topic(partitions)], partitions).bytes
}

fn measure_siltlog(deployment: &Deployment<'_>, partitions: u32, mebibytes: u32, source: ServedFrom) -> Sample {
    let [cache, hidden] = ["cache", "hidden"].map(|name| deployment.store.scratch().join(name));
    let node = match source {
        ServedFrom::SsdCache => deployment.serve_with(&["--roles", "reader", "--cache-dir", &cache.to_string_lossy()]),
        ServedFrom::MemoryCache => {
            deployment.serve_with(&["--roles", "reader", "--memory", &format!("{}MiB", 6 * mebibytes)])
        }
        _ => deployment.serve_with(&["--roles", "reader"]),
    };
    read(node.address(), partitions);
    if source == ServedFrom::Directory {
        return measure(node.address(), partitions, || node.usage());
    }
    let segments = Path::new(deployment.store.url()).join(SEGMENTS);
    fs::rename(&segments, &hidden).expect("hide the segments");
    let sample = measure(node.address(), partitions, || node.usage());
    fs::rename(&hidden, &segments).expect("bring the segments back");
    sample
}

fn measure(address: &str, partitions: u32, usage: impl Fn() -> Usage) -> Sample {
    sync_disk();
    let (start, cpu_before) = (Instant::now(), usage().cpu_seconds);
    let bytes = (0..PASSES).map(|_| read(address, partitions)).sum::<u64>() as f64;
    let mib_per_second = bytes / MIB / start.elapsed().as_secs_f64();
    eprintln!("{mib_per_second:.0} MiB/s");
    Sample { mib_per_second, cpu_seconds_per_gib: (usage().cpu_seconds - cpu_before) / (bytes / GIB) }
}

fn report(section: &Section, results: &[(Case, Vec<Sample>)]) {
    let median_of = |case, figure: fn(&Sample) -> f64| median(samples_of(results, case).iter().map(figure));
    let rate = |case| median_of(case, |sample| sample.mib_per_second);
    let label = |source| match source {
        ServedFrom::Kafka => Rig::Kafka.label(),
        ServedFrom::Directory => "Siltlog, from the directory",
        ServedFrom::MemoryCache => "Siltlog, from memory",
        ServedFrom::SsdCache => "Siltlog, from the SSD cache",
    };
    let row = |&(case @ (partitions, source), _): &(Case, _)| {
        let over_kafka =
            ratio(rate(case), rate((partitions, ServedFrom::Kafka))).filter(|_| source != ServedFrom::Kafka);
        let what = format!("{}, {partitions} partitions: rate over Kafka's", label(source));
        [
            partitions.to_string(),
            label(source).to_owned(),
            cell(rate(case), 0),
            section.target(&what, Bound::AtLeast(0.9), over_kafka, 2),
            cell(median_of(case, |sample| sample.cpu_seconds_per_gib), 2),
        ]
    };
    section.table(["Partitions", "Rig", "MiB/s", "Over Kafka's", "Server CPU-s per GiB"], results.iter().map(row));
    let bars = results.iter().map(|&(case @ (partitions, source), _)| {
        (format!("{}, {partitions}", label(source)), rate(case), source != ServedFrom::Kafka)
    });
    section.chart(Chart::bars("warm", "Warm replay of one partition and of 24, MiB/s", bars));
}
