//! Replay: one sealed partition read from its start through a cold node, beside plain GETs of the same objects.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::{Store, Usage};
use tokio::runtime::Runtime;

use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{Bound, GIB, MIB, Targets, cell, median, print_table};
use crate::requests::Requests;
use crate::rounds::{alternate, settle_disk};
use crate::subject::{SEGMENTS, Subject};
use crate::wire::Wire;

const TOPIC: &str = "replay";
const VALUE_BYTES: usize = 1024;
/// As in bulk: just under Kafka's default limit on a batch.
const RECORDS_PER_BATCH: usize = 960;
/// One at a time they are slow, and this many already give a steady mean.
const SERIAL_GETS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Siltlog,
    RawGets,
    GetPerFetch,
}

struct Sample {
    bytes: u64,
    seconds: f64,
    requests: Requests,
    /// Of the node, if there is one.
    usage: Option<Usage>,
}

pub fn run(options: &Options) {
    let subject = Subject::new(options, Store::proxied());
    let records = load(&subject, options.replay_mib as usize);
    let proxy = subject.store.proxy();
    proxy.clear();
    let sealing = subject.compact_all();
    let sealing_requests = Requests::counted_by(proxy);

    let results = alternate(options.rounds, &[Way::Siltlog, Way::RawGets, Way::GetPerFetch], |way, round| {
        proxy.model_s3(round.into());
        settle_disk();
        let sample = match way {
            Way::Siltlog => replay(&subject, records),
            Way::RawGets => get_ranges(&subject.store, 4 << 20, options.raw_gets as usize, usize::MAX),
            Way::GetPerFetch => get_ranges(&subject.store, 1 << 20, 1, SERIAL_GETS),
        };
        eprintln!("{:.0} MiB/s", sample.mib_per_second());
        sample
    });

    let gib = (records * VALUE_BYTES) as f64 / GIB;
    println!("\n### Replay\n\n{} MiB of incompressible records in one partition, on the S3 model.", options.replay_mib);
    println!(
        "Sealing them took {:.1} CPU-s and {:.0} MiB, and its requests would cost ${:.5} per GiB.",
        sealing.usage.cpu_seconds,
        sealing.usage.peak_rss_bytes as f64 / MIB,
        sealing_requests.dollars / gib
    );
    report(options, &results);
}

/// Returns how many records it stored.
fn load(subject: &Subject<'_>, mebibytes: usize) -> usize {
    let batches = (mebibytes << 20).div_ceil(RECORDS_PER_BATCH * VALUE_BYTES);
    let node = subject.serve();
    let (mut wire, mut rng) = (Wire::connect(node.address()), StdRng::seed_from_u64(1));
    wire.create_topics(&[TOPIC], 1, &[]);
    wire.append(TOPIC, (0..batches).map(|_| keyless_batch(RECORDS_PER_BATCH, VALUE_BYTES, &mut rng)));
    batches * RECORDS_PER_BATCH
}

fn replay(subject: &Subject<'_>, records: usize) -> Sample {
    let (node, proxy) = (subject.serve(), subject.store.proxy());
    let mut wire = Wire::connect(node.address());
    proxy.clear();
    let (start, cpu_before) = (Instant::now(), node.usage().cpu_seconds);
    let read = wire.read_until(TOPIC, records as i64);
    let (seconds, after) = (start.elapsed().as_secs_f64(), node.usage());
    assert_eq!(read.records, records as u64, "records read, and stored");
    let usage = Some(Usage { cpu_seconds: after.cpu_seconds - cpu_before, ..after });
    Sample { bytes: read.bytes, seconds, requests: Requests::counted_by(proxy), usage }
}

/// Reads the segments from end to end, or until `most_gets`.
fn get_ranges(store: &Store, range_bytes: u64, in_flight: usize, most_gets: usize) -> Sample {
    let ranges = store.sizes(SEGMENTS).into_iter().flat_map(|(key, size)| {
        let starts = (0..size).step_by(range_bytes as usize);
        starts.map(move |start| (Path::from(key.as_str()), start..size.min(start + range_bytes)))
    });
    let (runtime, client) = (Runtime::new().expect("start a runtime"), store.s3_client());
    let get = |(key, range)| {
        let client = client.clone();
        tokio::spawn(async move { client.get_range(&key, range).await.expect("read a range").len() as u64 })
    };
    let sizes = stream::iter(ranges.take(most_gets)).map(get).buffer_unordered(in_flight);

    store.proxy().clear();
    let start = Instant::now();
    let bytes = runtime.block_on(sizes.try_fold(0, async |sum, size| Ok(sum + size))).expect("every GET ends");
    Sample { bytes, seconds: start.elapsed().as_secs_f64(), requests: Requests::counted_by(store.proxy()), usage: None }
}

impl Sample {
    fn mib_per_second(&self) -> f64 {
        self.bytes as f64 / MIB / self.seconds
    }

    fn per_gib(&self, amount: f64) -> f64 {
        amount / (self.bytes as f64 / GIB)
    }
}

fn report(options: &Options, results: &[(Way, Vec<Sample>)]) {
    let on = |way, figure: fn(&Sample) -> Option<f64>| {
        median(results.iter().filter(|result| result.0 == way).flat_map(|result| &result.1).filter_map(figure))
    };
    let rate = |way| on(way, |sample| Some(sample.mib_per_second()));
    let row = |&(way, _): &(Way, _)| {
        [
            match way {
                Way::Siltlog => "A cold node, one fetch of 1 MiB at a time".to_owned(),
                Way::RawGets => format!("GETs of 4 MiB, {} at a time", options.raw_gets),
                Way::GetPerFetch => "GETs of 1 MiB, one at a time".to_owned(),
            },
            cell(rate(way), 0),
            cell(on(way, |sample| Some(sample.per_gib(sample.requests.gets.requests as f64))), 0),
            cell(on(way, |sample| Some(sample.requests.gets.bytes as f64 / sample.bytes as f64)), 2),
            cell(on(way, |sample| Some(sample.per_gib(sample.requests.dollars))), 5),
            cell(on(way, |sample| Some(sample.per_gib(sample.usage?.cpu_seconds))), 2),
            cell(on(way, |sample| Some(sample.usage?.peak_rss_bytes as f64 / MIB)), 0),
        ]
    };
    let headings = [
        "Read by",
        "MiB/s",
        "GETs per GiB",
        "Bucket bytes over bytes read",
        "Requests, $ per GiB",
        "Server CPU-s per GiB",
        "Peak RSS, MiB",
    ];
    print_table(headings, results.iter().map(row));

    let over = |way| Some(rate(Way::Siltlog)? / rate(way)?);
    let mut targets = Targets::default();
    targets.check("S3 model: rate over the raw GET rate", Bound::AtLeast(0.6), over(Way::RawGets), 2);
    targets.check("S3 model: rate over one GET per fetch", Bound::AtLeast(5.0), over(Way::GetPerFetch), 1);
    targets.print();
}
