//! Scale: a job at its usual size and at ten times that, on a directory. Nothing may grow faster than the job.

use std::time::Instant;

use kafka_protocol::messages::{ListGroupsRequest, MetadataRequest};
use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::{Store, Usage};

use crate::cluster::TOPIC;
use crate::groups::Member;
use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::rounds::{alternate, in_threads, settle_disk};
use crate::server::PARTITIONS;
use crate::subject::Subject;
use crate::wire::{Load, Wire};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Many {
    Records,
    Partitions,
    Topics,
    Groups,
    Connections,
}

const USUAL: [(Many, u32); 5] = [
    (Many::Records, 2_400_000),
    (Many::Partitions, 2400),
    (Many::Topics, 1000),
    (Many::Groups, 1000),
    (Many::Connections, 1000),
];
const GROWTH: u32 = 10;
/// Tenfold, and a quarter more: rounds differ by about that, and the small jobs fit in caches that the large ones do not.
const MAX_GROWTH: f64 = 12.5;
const VALUE_BYTES: usize = 100;
/// How many batches each partition gets, in the jobs that have many.
const FLUSHES: u32 = 20;
const THREADS: u32 = 50;

/// Of the node and the compactor together.
struct Sample {
    seconds: f64,
    cpu_seconds: f64,
    peak_rss_mib: f64,
}

pub fn run(options: &Options, section: &Section) {
    let cases = USUAL.map(|(many, usual)| [(many, usual), (many, usual * GROWTH)]);
    let results = alternate(options.rounds, cases.as_flattened(), |(many, size), _| run_once(options, many, size));
    let row = |[((many, size), usual), (_, tenfold)]: &[((Many, u32), Vec<Sample>); 2]| {
        let compare = |what, figure: fn(&Sample) -> f64, decimals| {
            let [before, after] = [usual, tenfold].map(|samples| median(samples.iter().map(figure)));
            let what = format!("{many:?}: growth of {what}");
            let growth = section.target(&what, Bound::AtMost(MAX_GROWTH), ratio(after, before), 1);
            [format!("{} → {}", cell(before, decimals), cell(after, decimals)), growth]
        };
        let [seconds, time] = compare("time", |one| one.seconds, 1);
        let [cpu_seconds, cpu] = compare("CPU", |one| one.cpu_seconds, 1);
        let [peak, memory] = compare("memory", |one| one.peak_rss_mib, 0);
        [format!("{many:?}"), count(*size), seconds, time, cpu_seconds, cpu, peak, memory]
    };
    let headings = ["Many", "Usual", "Seconds", "Growth", "CPU-s", "Growth", "Peak RSS, MiB", "Growth"];
    section.table(headings, results.as_chunks().0.iter().map(row));
}

fn run_once(options: &Options, many: Many, size: u32) -> Sample {
    let subject = Subject::new(options, Store::directory());
    settle_disk();
    let node = subject.serve_with(&["--roles", "writer,reader", "--group-initial-delay", "0s"]);
    let (address, start) = (node.address(), Instant::now());
    let compaction = match many {
        Many::Records => Some(round_trip(&subject, address, 1, PARTITIONS, size / PARTITIONS / 1000, 1000)),
        Many::Partitions => Some(round_trip(&subject, address, 1, size, FLUSHES, 1)),
        Many::Topics => Some(round_trip(&subject, address, size, 1, FLUSHES, 1)),
        Many::Groups => groups(address, size),
        Many::Connections => connections(address, size),
    };
    let (seconds, usages) = (start.elapsed().as_secs_f64(), [Some(node.usage()), compaction]);
    let cpu_seconds = usages.iter().flatten().map(|usage| usage.cpu_seconds).sum();
    let peak_rss_mib = usages.iter().flatten().map(|usage| usage.peak_rss_bytes as f64 / MIB).sum();
    eprintln!("{seconds:.1} s, {cpu_seconds:.1} CPU-s, {peak_rss_mib:.0} MiB");
    Sample { seconds, cpu_seconds, peak_rss_mib }
}

/// Creates topics, gives each partition its batches, seals them and reads them back. Returns what the compactor used.
fn round_trip(
    subject: &Subject<'_>,
    address: &str,
    topics: u32,
    partitions: u32,
    batches_each: u32,
    records: usize,
) -> Usage {
    let names = Vec::from_iter((0..topics).map(|number| format!("topic{number}")));
    let (names, mut wire) = (Vec::from_iter(names.iter().map(String::as_str)), Wire::connect(address));
    wire.create_topics(&names, partitions, &[]);
    assert_eq!(wire.call(&MetadataRequest::default().with_topics(None), 12).topics.len(), names.len());
    let mut rng = StdRng::seed_from_u64(1);
    let batches = Vec::from_iter((0..partitions).map(|_| keyless_batch(records, VALUE_BYTES, &mut rng)));
    for _ in 0..batches_each {
        wire.produce([names.iter().map(|topic| Load { topic, batches: batches.clone() }).collect()]);
    }
    let usage = subject.compact_all().usage;
    let stored = u64::from(topics * partitions * batches_each) * records as u64;
    assert_eq!(wire.replay(&names, partitions).records, stored, "records read, and stored");
    usage
}

/// Each group gets a member, which commits three times; then all are listed.
fn groups(address: &str, groups: u32) -> Option<Usage> {
    let mut wire = Wire::connect(address);
    wire.create_topics(&[TOPIC], PARTITIONS, &[]);
    let _members = in_threads(0..THREADS, |thread| {
        let numbers = (thread..groups).step_by(THREADS as usize);
        let mut members = Vec::from_iter(numbers.map(|number| Member::join(address, number as usize)));
        for offset in 0..3 {
            members.iter_mut().for_each(|member| (member.heartbeat(), member.commit(offset)).0);
        }
        members
    });
    assert_eq!(wire.call(&ListGroupsRequest::default(), 4).groups.len(), groups as usize);
    None
}

/// Every connection waits in a fetch on a partition of its own, and they get a record one after another.
fn connections(address: &str, connections: u32) -> Option<Usage> {
    /// As many as one commit brings records to.
    const WAVE: usize = 10;
    let mut producer = Wire::connect(address);
    let names = Vec::from_iter((0..connections as usize / WAVE).map(|number| format!("topic{number}")));
    producer.create_topics(&Vec::from_iter(names.iter().map(String::as_str)), WAVE as u32, &[]);
    let park = |topic: &str, partition| {
        let mut wire = Wire::connect(address);
        // An answer shows that the connection has left the listener's queue, which would otherwise overflow.
        wire.partition_count(topic);
        wire.park(topic, partition, 0);
        wire
    };
    let mut waves =
        Vec::from_iter(names.iter().map(|topic| Vec::from_iter((0..WAVE as u32).map(|at| park(topic, at)))));
    let batch = keyless_batch(1, VALUE_BYTES, &mut StdRng::seed_from_u64(1));
    for (topic, wave) in names.iter().zip(&mut waves) {
        producer.produce([vec![Load { topic, batches: vec![batch.clone(); WAVE] }]]);
        for (wire, partition) in wave.iter_mut().zip(0..) {
            assert_eq!(wire.await_parked().records, 1);
            wire.park(topic, partition, 1);
        }
    }
    None
}
