//! Replay: one sealed partition read from its start through a cold node, beside plain GETs of the same objects.

use std::time::Instant;

use siltlog_rig::{Store, Usage};

use crate::options::Options;
use crate::raw::{Transfer, get_ranges};
use crate::records::fill;
use crate::report::{Bound, Chart, GIB, MIB, Section, cell, median, ratio};
use crate::requests::Requests;
use crate::rounds::{alternate, in_threads, samples_of, settle_disk};
use crate::subject::Subject;
use crate::wire::Wire;

const TOPIC: &str = "replay";
/// One at a time they are slow, and this many already give a steady mean.
const SERIAL_GETS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    OneConsumer,
    TenConsumers,
    RawGets,
    GetPerFetch,
}

struct Sample {
    /// For one reader.
    read: Transfer,
    requests: Requests,
    /// Of the node, if there is one.
    usage: Option<Usage>,
}

pub fn run(options: &Options, section: &Section) {
    let subject = Subject::new(options, Store::proxied());
    let node = subject.serve();
    let records = fill(&mut Wire::connect(node.address()), TOPIC, 1, options.replay_mib);
    drop(node);
    subject.compact_all();

    let proxy = subject.store.proxy();
    let raw = |range_bytes, in_flight, most_gets| {
        proxy.clear();
        let read = get_ranges(&subject.store, range_bytes, in_flight, most_gets);
        Sample { read, requests: Requests::counted_by(proxy), usage: None }
    };
    let ways = [Way::OneConsumer, Way::TenConsumers, Way::RawGets, Way::GetPerFetch];
    let results = alternate(options.rounds, &ways, |way, round| {
        proxy.model_s3(round.into());
        settle_disk();
        let sample = match way {
            Way::OneConsumer => replay(&subject, records, 1),
            Way::TenConsumers => replay(&subject, records, 10),
            Way::RawGets => raw(4 << 20, options.raw_gets as usize, usize::MAX),
            Way::GetPerFetch => raw(1 << 20, 1, SERIAL_GETS),
        };
        eprintln!("{:.0} MiB/s", sample.mib_per_second());
        sample
    });
    report(options, section, &results);
}

fn replay(subject: &Subject<'_>, records: u64, consumers: usize) -> Sample {
    let (node, proxy) = (subject.serve(), subject.store.proxy());
    let wires = Vec::from_iter((0..consumers).map(|_| Wire::connect(node.address())));
    proxy.clear();
    let (start, cpu_before) = (Instant::now(), node.usage().cpu_seconds);
    let reads = in_threads(wires, |mut wire| wire.replay(&[TOPIC], 1));
    let (seconds, after) = (start.elapsed().as_secs_f64(), node.usage());
    assert!(reads.iter().all(|read| read.records == records), "a consumer did not get what was stored");
    let usage = Some(Usage { cpu_seconds: after.cpu_seconds - cpu_before, ..after });
    Sample { read: Transfer { bytes: reads[0].bytes, seconds }, requests: Requests::counted_by(proxy), usage }
}

impl Sample {
    fn mib_per_second(&self) -> f64 {
        self.read.bytes as f64 / MIB / self.read.seconds
    }

    fn per_gib(&self, amount: f64) -> f64 {
        amount / (self.read.bytes as f64 / GIB)
    }
}

fn report(options: &Options, section: &Section, results: &[(Way, Vec<Sample>)]) {
    let on = |way, figure: fn(&Sample) -> Option<f64>| median(samples_of(results, way).iter().filter_map(figure));
    let rate = |way| on(way, |sample| Some(sample.mib_per_second()));
    let label = |way| match way {
        Way::OneConsumer => "One consumer".to_owned(),
        Way::TenConsumers => "Each of ten consumers".to_owned(),
        Way::RawGets => format!("GETs of 4 MiB, {} at a time", options.raw_gets),
        Way::GetPerFetch => "GETs of 1 MiB, one at a time".to_owned(),
    };
    let row = |&(way, _): &(Way, _)| {
        let ours_over = ratio(rate(Way::OneConsumer), rate(way));
        let fetched = on(way, |sample| Some(sample.requests.gets.bytes as f64 / sample.read.bytes as f64));
        [
            label(way),
            cell(rate(way), 0),
            match way {
                Way::RawGets => section.target("Rate over the raw GET rate", Bound::AtLeast(0.6), ours_over, 2),
                Way::GetPerFetch => section.target("Rate over one GET per fetch", Bound::AtLeast(5.0), ours_over, 1),
                Way::OneConsumer | Way::TenConsumers => cell(None, 0),
            },
            cell(on(way, |sample| Some(sample.per_gib(sample.requests.gets.requests as f64))), 0),
            match way {
                Way::TenConsumers => {
                    section.target("Ten at once: bucket bytes over data", Bound::AtMost(1.1), fetched, 2)
                }
                _ => cell(fetched, 2),
            },
            cell(on(way, |sample| Some(sample.per_gib(sample.usage?.cpu_seconds))), 2),
            cell(on(way, |sample| Some(sample.usage?.peak_rss_bytes as f64 / MIB)), 0),
        ]
    };
    let headings = [
        "Read by",
        "MiB/s",
        "One consumer over this",
        "GETs per GiB",
        "Bucket bytes over the data",
        "Server CPU-s per GiB",
        "Peak RSS, MiB",
    ];
    section.table(headings, results.iter().map(row));
    let bars = results.iter().map(|(way, samples)| (label(*way), rate(*way), samples[0].usage.is_some()));
    section.chart(Chart::bars("replay", "Cold replay on the S3 model, MiB/s", bars));
}
