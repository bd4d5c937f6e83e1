//! Replay: one sealed partition read from its start through a cold node, beside plain GETs of the same objects.

use std::time::Instant;

use siltlog_rig::{Store, Usage};

use crate::connection::Connection;
use crate::deployment::Deployment;
use crate::options::Options;
use crate::raw::{Transfer, get_ranges};
use crate::records::fill_topic;
use crate::report::{Bound, Chart, GIB, MIB, Section, cell, median, ratio};
use crate::requests::Requests;
use crate::rounds::{alternate, in_threads, samples_of, sync_disk};

const TOPIC: &str = "replay";
/// The number of GETs to make one at a time. They are slow, and this many already give a steady mean.
const SERIAL_GETS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
enum ReadMethod {
    OneConsumer,
    TenConsumers,
    RawGets,
    GetPerFetch,
}

struct Sample {
    /// What a single reader got.
    read: Transfer,
    requests: Requests,
    /// What the node used, if the case has one.
    usage: Option<Usage>,
}

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::proxied());
    let node = deployment.serve();
    let records = fill_topic(&mut Connection::connect(node.address()), TOPIC, 1, options.replay_mib);
    drop(node);
    deployment.compact_all();

    let proxy = deployment.store.proxy();
    let raw = |range_bytes, in_flight, max_gets| {
        proxy.clear();
        let read = get_ranges(&deployment.store, range_bytes, in_flight, max_gets);
        Sample { read, requests: Requests::counted_by(proxy), usage: None }
    };
    let methods = [ReadMethod::OneConsumer, ReadMethod::TenConsumers, ReadMethod::RawGets, ReadMethod::GetPerFetch];
    let results = alternate(options.rounds, &methods, |method, round| {
        proxy.model_s3(round.into());
        sync_disk();
        let sample = match method {
            ReadMethod::OneConsumer => replay(&deployment, records, 1),
            ReadMethod::TenConsumers => replay(&deployment, records, 10),
            ReadMethod::RawGets => raw(4 << 20, options.raw_gets as usize, usize::MAX),
            ReadMethod::GetPerFetch => raw(1 << 20, 1, SERIAL_GETS),
        };
        eprintln!("{:.0} MiB/s", sample.mib_per_second());
        sample
    });
    report(options, section, &results);
}

fn replay(deployment: &Deployment<'_>, records: u64, consumers: usize) -> Sample {
    let (node, proxy) = (deployment.serve(), deployment.store.proxy());
    let connections = Vec::from_iter((0..consumers).map(|_| Connection::connect(node.address())));
    proxy.clear();
    let (start, cpu_before) = (Instant::now(), node.usage().cpu_seconds);
    let reads = in_threads(connections, |mut connection| connection.replay(&[TOPIC], 1));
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

fn report(options: &Options, section: &Section, results: &[(ReadMethod, Vec<Sample>)]) {
    let median_of =
        |method, figure: fn(&Sample) -> Option<f64>| median(samples_of(results, method).iter().filter_map(figure));
    let rate = |method| median_of(method, |sample| Some(sample.mib_per_second()));
    let label = |method| match method {
        ReadMethod::OneConsumer => "One consumer".to_owned(),
        ReadMethod::TenConsumers => "Each of ten consumers".to_owned(),
        ReadMethod::RawGets => format!("GETs of 4 MiB, {} at a time", options.raw_gets),
        ReadMethod::GetPerFetch => "GETs of 1 MiB, one at a time".to_owned(),
    };
    let row = |&(method, _): &(ReadMethod, _)| {
        let consumer_over_this = ratio(rate(ReadMethod::OneConsumer), rate(method));
        let fetched = median_of(method, |sample| Some(sample.requests.gets.bytes as f64 / sample.read.bytes as f64));
        [
            label(method),
            cell(rate(method), 0),
            match method {
                ReadMethod::RawGets => {
                    section.target("Rate over the raw GET rate", Bound::AtLeast(0.6), consumer_over_this, 2)
                }
                ReadMethod::GetPerFetch => {
                    section.target("Rate over one GET per fetch", Bound::AtLeast(5.0), consumer_over_this, 1)
                }
                ReadMethod::OneConsumer | ReadMethod::TenConsumers => cell(None, 0),
            },
            cell(median_of(method, |sample| Some(sample.per_gib(sample.requests.gets.requests as f64))), 0),
            match method {
                ReadMethod::TenConsumers => {
                    section.target("Ten at once: bucket bytes over data", Bound::AtMost(1.1), fetched, 2)
                }
                _ => cell(fetched, 2),
            },
            cell(median_of(method, |sample| Some(sample.per_gib(sample.usage?.cpu_seconds))), 2),
            cell(median_of(method, |sample| Some(sample.usage?.peak_rss_bytes as f64 / MIB)), 0),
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
    let bars = results.iter().map(|(method, samples)| (label(*method), rate(*method), samples[0].usage.is_some()));
    section.chart(Chart::bars("replay", "Cold replay on the S3 model, MiB/s", bars));
}
