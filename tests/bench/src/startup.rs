//! Startup: the time from spawning a node to its first fetch of an old offset, with a long history and a tenth of it.

use std::time::Instant;

use siltlog_rig::Store;

use crate::connection::Connection;
use crate::deployment::{Deployment, ExtentCounts};
use crate::history::{self, TOPIC};
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::requests::Requests;
use crate::rounds::{alternate, sync_disk};

/// How much of the history a store has.
#[derive(Clone, Copy, Debug)]
enum Length {
    Whole,
    Tenth,
}

struct Sample {
    seconds: f64,
    peak_rss_mib: f64,
    requests: Requests,
}

pub fn run(options: &Options, section: &Section) {
    let partitions = options.startup_partitions;
    let subjects = [options.startup_extents, options.startup_extents / 10].map(|each| prepare(options, each));
    let results = alternate(options.rounds, &[Length::Whole, Length::Tenth], |length, round| {
        start_once(&subjects[length as usize].0, partitions, round)
    });

    let median_of = |length, figure: fn(&Sample) -> f64| median(results[length as usize].1.iter().map(figure));
    let seconds = |length: Length| median_of(length, |sample| sample.seconds);
    let peak_rss_mib = |length: Length| median_of(length, |sample| sample.peak_rss_mib);
    let row = |length: Length, [seconds, peak]: [String; 2]| {
        let counts = &subjects[length as usize].1;
        [
            count(counts.extents),
            count(counts.extents_in_memory),
            seconds,
            peak,
            cell(median_of(length, |sample| sample.requests.all as f64), 0),
            cell(median_of(length, |sample| sample.requests.gets.bytes as f64 / MIB), 1),
        ]
    };
    let whole = [
        section.target("Seconds to the first fetch", Bound::AtMost(3.0), seconds(Length::Whole), 2),
        section.target("Peak RSS, MiB", Bound::AtMost(256.0), peak_rss_mib(Length::Whole), 0),
    ];
    let tenth = [cell(seconds(Length::Tenth), 2), cell(peak_rss_mib(Length::Tenth), 0)];
    let growth = |what, figure: &dyn Fn(Length) -> Option<f64>| {
        let result = ratio(figure(Length::Whole), figure(Length::Tenth));
        section.target(&format!("{what} over that with a tenth of the history"), Bound::AtMost(1.5), result, 2)
    };
    let (time, memory, none) = (growth("Time", &seconds), growth("Memory", &peak_rss_mib), String::new);
    let growth = ["First over second".to_owned(), none(), time, memory, none(), none()];
    let headings = ["Sealed extents", "Entries in memory", "Seconds", "Peak RSS, MiB", "Requests", "Read, MiB"];
    section.table(headings, [row(Length::Whole, whole), row(Length::Tenth, tenth), growth]);
}

fn prepare(options: &Options, extents_each: u32) -> (Deployment<'_>, ExtentCounts) {
    let deployment = Deployment::new(options, Store::proxied());
    let extents = u64::from(options.startup_partitions) * u64::from(extents_each);
    eprint!("building {extents} extents: ");
    let start = Instant::now();
    history::build(&deployment.store, options.startup_partitions, extents_each);
    eprint!("{} s, ", start.elapsed().as_secs());
    let (start, counts) = (Instant::now(), deployment.inspect());
    eprintln!("and {} s to count them", start.elapsed().as_secs());
    assert_eq!((counts.extents, counts.unsealed_extents), (extents, 0), "all extents, and unsealed ones");
    (deployment, counts)
}

fn start_once(deployment: &Deployment<'_>, partitions: u32, round: u32) -> Sample {
    let proxy = deployment.store.proxy();
    proxy.model_s3(round.into());
    proxy.clear();
    sync_disk();

    let start = Instant::now();
    let node = deployment.serve();
    let mut connection = Connection::connect(node.address());
    assert_eq!(connection.partition_count(TOPIC), partitions as usize);
    connection.fetch(TOPIC, partitions / 2, 0..1);
    let seconds = start.elapsed().as_secs_f64();

    let peak_rss_mib = node.usage().peak_rss_bytes as f64 / MIB;
    eprintln!("{seconds:.2} s, {peak_rss_mib:.0} MiB");
    Sample { seconds, peak_rss_mib, requests: Requests::counted_by(proxy) }
}
