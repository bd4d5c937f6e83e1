//! Warm: a replay of records that have been read before, from Kafka's page cache and from Siltlog on a directory.

use std::fs;
use std::path::Path;
use std::time::Instant;

use siltlog_rig::{Store, Usage};

use crate::options::{Options, Rig};
use crate::records::fill;
use crate::report::{Bound, Chart, GIB, MIB, Section, cell, median, ratio};
use crate::rounds::{alternate, samples_of, settle_disk};
use crate::server::{PARTITIONS, start_kafka};
use crate::subject::{SEGMENTS, Subject};
use crate::wire::Wire;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Kafka,
    /// With default settings, under which the kernel's cache of the directory is the only one beyond memory.
    Directory,
    /// For this and the next, the segments are taken out of the store, so a read of the bucket would fail the run.
    MemoryCache,
    SsdCache,
}

type Case = (u32, Source);

struct Sample {
    mib_per_second: f64,
    cpu_seconds_per_gib: f64,
}

/// A pass takes under a second.
const PASSES: usize = 3;

pub fn run(options: &Options, section: &Section) {
    let kafka = options.rigs.contains(&Rig::Kafka).then(|| start_kafka(&[]));
    let subject = Subject::new(options, Store::directory());
    let (node, mut cases) = (subject.serve(), Vec::new());
    for partitions in [1, PARTITIONS] {
        for address in kafka.iter().map(|kafka| kafka.address()).chain([node.address()]) {
            fill(&mut Wire::connect(address), &topic(partitions), partitions, options.replay_mib);
        }
        cases.extend(
            [Source::Kafka, Source::MemoryCache, Source::Directory, Source::SsdCache]
                .map(|source| (partitions, source)),
        );
    }
    cases.retain(|case| case.1 != Source::Kafka || kafka.is_some());
    drop(node);
    subject.compact_all();

    let results = alternate(options.rounds, &cases, |(partitions, source), _| match (source, &kafka) {
        (Source::Kafka, Some(kafka)) => {
            read(kafka.address(), partitions);
            measure(kafka.address(), partitions, || kafka.usage())
        }
        _ => measure_ours(&subject, partitions, options.replay_mib, source),
    });
    report(section, &results);
}

fn topic(partitions: u32) -> String {
    format!("warm{partitions}")
}

/// Returns the bytes of the batches.
fn read(address: &str, partitions: u32) -> u64 {
    Wire::connect(address).replay(&[&topic(partitions)], partitions).bytes
}

fn measure_ours(subject: &Subject<'_>, partitions: u32, mebibytes: u32, source: Source) -> Sample {
    let [cache, hidden] = ["cache", "hidden"].map(|name| subject.store.scratch().join(name));
    let node = match source {
        Source::SsdCache => subject.serve_with(&["--roles", "reader", "--cache-dir", &cache.to_string_lossy()]),
        Source::MemoryCache => subject.serve_with(&["--roles", "reader", "--memory", &format!("{}MiB", 6 * mebibytes)]),
        _ => subject.serve_with(&["--roles", "reader"]),
    };
    read(node.address(), partitions);
    if source == Source::Directory {
        return measure(node.address(), partitions, || node.usage());
    }
    let segments = Path::new(subject.store.url()).join(SEGMENTS);
    fs::rename(&segments, &hidden).expect("hide the segments");
    let sample = measure(node.address(), partitions, || node.usage());
    fs::rename(&hidden, &segments).expect("bring the segments back");
    sample
}

fn measure(address: &str, partitions: u32, usage: impl Fn() -> Usage) -> Sample {
    settle_disk();
    let (start, cpu_before) = (Instant::now(), usage().cpu_seconds);
    let bytes = (0..PASSES).map(|_| read(address, partitions)).sum::<u64>() as f64;
    let mib_per_second = bytes / MIB / start.elapsed().as_secs_f64();
    eprintln!("{mib_per_second:.0} MiB/s");
    Sample { mib_per_second, cpu_seconds_per_gib: (usage().cpu_seconds - cpu_before) / (bytes / GIB) }
}

fn report(section: &Section, results: &[(Case, Vec<Sample>)]) {
    let on = |case, figure: fn(&Sample) -> f64| median(samples_of(results, case).iter().map(figure));
    let rate = |case| on(case, |sample| sample.mib_per_second);
    let label = |source| match source {
        Source::Kafka => Rig::Kafka.label(),
        Source::Directory => "Siltlog, from the directory",
        Source::MemoryCache => "Siltlog, from memory",
        Source::SsdCache => "Siltlog, from the SSD cache",
    };
    let row = |&(case @ (partitions, source), _): &(Case, _)| {
        let over_kafka = ratio(rate(case), rate((partitions, Source::Kafka))).filter(|_| source != Source::Kafka);
        let what = format!("{}, {partitions} partitions: rate over Kafka's", label(source));
        [
            partitions.to_string(),
            label(source).to_owned(),
            cell(rate(case), 0),
            section.target(&what, Bound::AtLeast(0.9), over_kafka, 2),
            cell(on(case, |sample| sample.cpu_seconds_per_gib), 2),
        ]
    };
    section.table(["Partitions", "Rig", "MiB/s", "Over Kafka's", "Server CPU-s per GiB"], results.iter().map(row));
    let bars = results.iter().map(|&(case @ (partitions, source), _)| {
        (format!("{}, {partitions}", label(source)), rate(case), source != Source::Kafka)
    });
    section.chart(Chart::bars("warm", "Warm replay of one partition and of 24, MiB/s", bars));
}
