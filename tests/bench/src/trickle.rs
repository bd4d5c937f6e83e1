//! Trickle: the PUTs that sealing thousands of slow topics takes, beside the same records in one topic.

use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::Store;

use crate::connection::{Connection, TopicBatches};
use crate::deployment::{Deployment, PAGES, SEGMENTS};
use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{MIB, Section, cell, count};
use crate::requests::{Requests, puts_under};

const FLUSHES: usize = 10;
/// The number of records for each topic in each flush.
const RECORDS: usize = 3;
const VALUE_BYTES: usize = 200;
/// In the run with a single topic, each batch has the records of this many topics, which keeps it below the size limit.
const TOPICS_PER_BATCH: usize = 1000;

pub fn run(options: &Options, section: &Section) {
    let names: Vec<_> = (0..options.trickle_topics).map(|index| format!("trickle{index}")).collect();
    let topics: Vec<_> = names.iter().map(String::as_str).collect();

    let spread = seal(options, &topics, |connection, rng| {
        let load = |&topic| TopicBatches { topic, batches: vec![keyless_batch(RECORDS, VALUE_BYTES, rng)] };
        connection.produce([topics.iter().map(load).collect()])
    });
    let together = seal(options, &topics[..1], |connection, rng| {
        let shares = topics.chunks(TOPICS_PER_BATCH);
        connection.append(topics[0], shares.map(|share| keyless_batch(share.len() * RECORDS, VALUE_BYTES, rng)))
    });

    let headings = ["Topics", "Batches, MiB", "PUTs", "Of segments", "Of index pages", "GETs", "Requests, $", "CPU-s"];
    section.table(headings, [spread, together]);
}

/// Produces records, seals them, and returns the table's row. `flush` must send one flush's records and return their
/// size.
fn seal(options: &Options, topics: &[&str], flush: impl Fn(&mut Connection, &mut StdRng) -> u64) -> [String; 8] {
    let deployment = Deployment::new(options, Store::proxied());
    let node = deployment.serve();
    let (mut connection, mut rng) = (Connection::connect(node.address()), StdRng::seed_from_u64(1));
    connection.create_topics(topics, 1, &[]);
    let bytes: u64 = (0..FLUSHES).map(|_| flush(&mut connection, &mut rng)).sum();
    drop(node);

    let proxy = deployment.store.proxy();
    proxy.clear();
    let run = deployment.compact_all();
    let requests = Requests::counted_by(proxy);
    [
        count(topics.len() as u64),
        cell(Some(bytes as f64 / MIB), 1),
        requests.puts.to_string(),
        puts_under(proxy, SEGMENTS).requests.to_string(),
        puts_under(proxy, PAGES).requests.to_string(),
        requests.gets.requests.to_string(),
        cell(Some(requests.dollars), 5),
        cell(Some(run.usage.cpu_seconds), 2),
    ]
}
