//! Scale: a job at its usual size and at ten times that, on a directory. Nothing may grow faster than the job.

use std::time::Instant;

use kafka_protocol::messages::{ListGroupsRequest, MetadataRequest};
use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::{Store, Usage};

use crate::cluster::TOPIC;
use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::groups::Member;
use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::rounds::{alternate, in_threads, sync_disk};
use crate::testbed::PARTITIONS;

/// What a job has many of.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Dimension {
    Records,
    Partitions,
    Topics,
    Groups,
    Connections,
}

const USUAL_SIZES: [(Dimension, u32); 5] = [
    (Dimension::Records, 2_400_000),
    (Dimension::Partitions, 2400),
    (Dimension::Topics, 1000),
    (Dimension::Groups, 1000),
    (Dimension::Connections, 1000),
];
const GROWTH: u32 = 10;
/// The limit is tenfold and a quarter more, because rounds differ by about that much, and the small jobs fit in caches
/// that the large ones do not.
const MAX_GROWTH: f64 = 12.5;
const VALUE_BYTES: usize = 100;
/// How many batches each partition gets, in the jobs that have many.
const FLUSHES: u32 = 20;
const THREADS: u32 = 50;

/// One round's figures, for the node and the compactor together.
struct Sample {
    seconds: f64,
    cpu_seconds: f64,
    peak_rss_mib: f64,
}

pub fn run(options: &Options, section: &Section) {
    let cases = USUAL_SIZES.map(|(dimension, usual)| [(dimension, usual), (dimension, usual * GROWTH)]);
    let results =
        alternate(options.rounds, cases.as_flattened(), |(dimension, size), _| run_once(options, dimension, size));
    let row = |[((dimension, size), usual), (_, tenfold)]: &[((Dimension, u32), Vec<Sample>); 2]| {
        let compare = |what, figure: fn(&Sample) -> f64, decimals| {
            let [before, after] = [usual, tenfold].map(|samples| median(samples.iter().map(figure)));
            let what = format!("{dimension:?}: growth of {what}");
            let growth = section.target(&what, Bound::AtMost(MAX_GROWTH), ratio(after, before), 1);
            [format!("{} → {}", cell(before, decimals), cell(after, decimals)), growth]
        };
        let [seconds, time] = compare("time", |sample| sample.seconds, 1);
        let [cpu_seconds, cpu] = compare("CPU", |sample| sample.cpu_seconds, 1);
        let [peak, memory] = compare("memory", |sample| sample.peak_rss_mib, 0);
        [format!("{dimension:?}"), count(*size), seconds, time, cpu_seconds, cpu, peak, memory]
    };
    let headings = ["What grows", "Usual size", "Seconds", "Growth", "CPU-s", "Growth", "Peak RSS, MiB", "Growth"];
    section.table(headings, results.as_chunks().0.iter().map(row));
}

fn run_once(options: &Options, dimension: Dimension, size: u32) -> Sample {
    let deployment = Deployment::new(options, Store::directory());
    sync_disk();
    let node = deployment.serve_with(&["--roles", "writer,reader", "--group-initial-delay", "0s"]);
    let (address, start) = (node.address(), Instant::now());
    let compaction = match dimension {
        Dimension::Records => Some(round_trip(&deployment, address, 1, PARTITIONS, size / PARTITIONS / 1000, 1000)),
        Dimension::Partitions => Some(round_trip(&deployment, address, 1, size, FLUSHES, 1)),
        Dimension::Topics => Some(round_trip(&deployment, address, size, 1, FLUSHES, 1)),
        Dimension::Groups => groups(address, size),
        Dimension::Connections => wake_connections(address, size),
    };
    let (seconds, usages) = (start.elapsed().as_secs_f64(), [Some(node.usage()), compaction]);
    let cpu_seconds = usages.iter().flatten().map(|usage| usage.cpu_seconds).sum();
    let peak_rss_mib = usages.iter().flatten().map(|usage| usage.peak_rss_bytes as f64 / MIB).sum();
    eprintln!("{seconds:.1} s, {cpu_seconds:.1} CPU-s, {peak_rss_mib:.0} MiB");
    Sample { seconds, cpu_seconds, peak_rss_mib }
}

/// Creates topics, gives each partition its batches, seals them and reads them back. Returns what the compactor used.
fn round_trip(
    deployment: &Deployment<'_>,
    address: &str,
    topics: u32,
    partitions: u32,
    batches_each: u32,
    records: usize,
) -> Usage {
    let names = Vec::from_iter((0..topics).map(|number| format!("topic{number}")));
    let (names, mut connection) = (Vec::from_iter(names.iter().map(String::as_str)), Connection::connect(address));
    connection.create_topics(&names, partitions, &[]);
    assert_eq!(connection.call(&MetadataRequest::default().with_topics(None), 12).topics.len(), names.len());
    let mut rng = StdRng::seed_from_u64(1);
    let batches = Vec::from_iter((0..partitions).map(|_| keyless_batch(records, VALUE_BYTES, &mut rng)));
    for _ in 0..batches_each {
        connection.produce([names.iter().map(|topic| TopicBatches { topic, batches: batches.clone() }).collect()]);
    }
    let usage = deployment.compact_all().usage;
    let stored = u64::from(topics * partitions * batches_each) * records as u64;
    assert_eq!(connection.replay(&names, partitions).records, stored, "records read, and stored");
    usage
}

/// Each group gets a member, which commits three times; then all are listed.
fn groups(address: &str, groups: u32) -> Option<Usage> {
    let mut connection = Connection::connect(address);
    connection.create_topics(&[TOPIC], PARTITIONS, &[]);
    let _members = in_threads(0..THREADS, |thread| {
        let numbers = (thread..groups).step_by(THREADS as usize);
        let mut members = Vec::from_iter(numbers.map(|number| Member::join(address, number as usize)));
        for offset in 0..3 {
            members.iter_mut().for_each(|member| (member.heartbeat(), member.commit(offset)).0);
        }
        members
    });
    assert_eq!(connection.call(&ListGroupsRequest::default(), 4).groups.len(), groups as usize);
    None
}

/// Every connection waits in a fetch on a partition of its own, and then the partitions get a record each, a few at a
/// time.
fn wake_connections(address: &str, connections: u32) -> Option<Usage> {
    /// The number of partitions that get a record in one commit.
    const WAVE: usize = 10;
    let mut producer = Connection::connect(address);
    let names = Vec::from_iter((0..connections as usize / WAVE).map(|number| format!("topic{number}")));
    producer.create_topics(&Vec::from_iter(names.iter().map(String::as_str)), WAVE as u32, &[]);
    let open_waiting = |topic: &str, partition| {
        let mut connection = Connection::connect(address);
        // A response shows that the connection has left the listener's backlog, which would otherwise overflow.
        connection.partition_count(topic);
        connection.begin_fetch(topic, partition, 0);
        connection
    };
    let mut waves = Vec::from_iter(
        names.iter().map(|topic| Vec::from_iter((0..WAVE as u32).map(|partition| open_waiting(topic, partition)))),
    );
    let batch = keyless_batch(1, VALUE_BYTES, &mut StdRng::seed_from_u64(1));
    for (topic, wave) in names.iter().zip(&mut waves) {
        producer.produce([vec![TopicBatches { topic, batches: vec![batch.clone(); WAVE] }]]);
        for (connection, partition) in wave.iter_mut().zip(0..) {
            assert_eq!(connection.finish_fetch().records, 1);
            connection.begin_fetch(topic, partition, 1);
        }
    }
    None
}
