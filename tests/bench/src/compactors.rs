//! Compactors: four `siltlog compact` commands work off one backlog together, beside one that does it alone.

use std::fs;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde::Deserialize;
use siltlog_rig::{Process, Proxy, RequestKind, Store, flights_json};
use siltlog_segment::{BatchBuilder, Codec, Record};

use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::{now_ms, random_batch};
use crate::report::{Bound, MIB, Section, cell};
use crate::requests::{by_folder, puts_under};
use crate::testbed::PARTITIONS;

/// A compactor seals a quarter of this at a time, which makes segments large enough to be finished.
const MEMORY: &str = "384MiB";
const FLIGHTS_BYTES: usize = 750 << 20;
const FLIGHTS_PER_BATCH: usize = 3;
const KEYS_PER_PARTITION: u32 = 110_000;
const RECORDS_PER_KEYED_BATCH: usize = 440;
const VALUE_BYTES: usize = 16;
const REQUESTS_IN_FLIGHT: usize = 200;

/// The batches that each run begins with. Every partition gets all of `keyed`.
struct Backlog {
    flights: Vec<Bytes>,
    keyed: Vec<Bytes>,
}

/// The part of `siltlog compact --json` that says how much a command did.
#[derive(Deserialize)]
struct Summary {
    sealed_bytes: u64,
    repacked_bytes: u64,
    compacted_records: u64,
}

struct Run {
    seconds: f64,
    summaries: Vec<Summary>,
    /// The bytes that each command read and wrote.
    moved_bytes: Vec<u64>,
    puts: u64,
    commit_puts: u64,
}

pub fn run(options: &Options, section: &Section) {
    let backlog = Backlog::generate();
    let [one, four] = [1, 4].map(|count| run_once(options, &backlog, count));
    let row = |run: &Run| {
        let share_of = |figure: fn(&Summary) -> u64| cell(largest_share(run.summaries.iter().map(figure)), 2);
        let (share, over_one) = (largest_share(run.moved_bytes.iter().copied()), run.puts as f64 / one.puts as f64);
        let [share, over_one] = match run.summaries.len() {
            1 => [cell(share, 2), cell(over_one, 2)],
            _ => [
                section.target("Largest share of the bytes", Bound::AtMost(0.35), share, 2),
                section.target("PUTs over one compactor's", Bound::AtMost(1.15), Some(over_one), 2),
            ],
        };
        [
            run.summaries.len().to_string(),
            cell(run.seconds, 0),
            cell(run.moved_bytes.iter().sum::<u64>() as f64 / MIB, 0),
            share,
            share_of(|summary| summary.sealed_bytes),
            share_of(|summary| summary.repacked_bytes),
            share_of(|summary| summary.compacted_records),
            format!("{} ({})", run.puts, run.commit_puts),
            over_one,
        ]
    };
    let headings = [
        "Compactors",
        "Seconds",
        "MiB read and written",
        "Largest share of those",
        "Of sealing",
        "Of repacking",
        "Of key compaction",
        "PUTs (for commits)",
        "Over one's",
    ];
    section.table(headings, [row(&one), row(&four)]);
}

fn run_once(options: &Options, backlog: &Backlog, count: u64) -> Run {
    let deployment = Deployment::new(options, Store::proxied());
    let node = deployment.serve_with(&["--roles", "writer", "--flush-interval", "5ms"]);
    backlog.load(&mut Connection::connect(node.address()).with_window(REQUESTS_IN_FLIGHT));
    drop(node);

    let proxies = Vec::from_iter((0..count).map(|_| deployment.store.another_proxy()));
    for (proxy, seed) in proxies.iter().zip(0..) {
        // The first write through a new address runs the thorough probe, which a real bucket passes only once.
        deployment.siltlog.through_proxy(proxy).create_topic(&format!("unused{seed}"), 1);
        proxy.clear();
        proxy.model_s3(seed);
    }
    let start = Instant::now();
    let compact = |proxy: &Proxy| {
        let mut command = deployment.siltlog.through_proxy(proxy).command(&["compact", "--json", "--memory", MEMORY]);
        Process::spawn(&mut command).with_timeout(Duration::from_secs(3600))
    };
    let commands = Vec::from_iter(proxies.iter().map(compact));
    let summary = |command: Process| serde_json::from_str(&command.finish().success()).expect("a summary in JSON");
    let summaries: Vec<Summary> = commands.into_iter().map(summary).collect();
    let seconds = start.elapsed().as_secs_f64();

    proxies.iter().for_each(|proxy| eprintln!("{}", by_folder(proxy, 1.0)));
    let removed: u64 = summaries.iter().map(|summary| summary.compacted_records).sum();
    assert_eq!(removed, u64::from(PARTITIONS * KEYS_PER_PARTITION), "records that key compaction removed");
    assert_eq!(deployment.inspect().unsealed_extents, 0, "unsealed extents");
    let moved_bytes = |proxy: &Proxy| proxy.totals(RequestKind::Get).bytes + proxy.totals(RequestKind::Put).bytes;
    let puts = |prefix| proxies.iter().map(|proxy| puts_under(proxy, prefix).requests).sum();
    let moved_bytes = proxies.iter().map(moved_bytes).collect();
    Run { seconds, summaries, moved_bytes, puts: puts(""), commit_puts: puts("manifest/commits/") }
}

fn largest_share(amounts: impl Iterator<Item = u64> + Clone) -> Option<f64> {
    let total = amounts.clone().sum::<u64>();
    amounts.max().filter(|_| total > 0).map(|largest| largest as f64 / total as f64)
}

impl Backlog {
    fn generate() -> Self {
        let (lines, timestamp_ms) = (fs::read_to_string(flights_json()).expect("read the flights"), now_ms());
        let flights_batch = |lines: &[&str]| {
            let mut builder = BatchBuilder::default();
            for line in lines {
                builder.push(&Record { timestamp_ms, value: Some(line.as_bytes()), ..Record::default() });
            }
            builder.finish(Codec::Zstd, None)
        };
        let flights = Vec::from_iter(lines.lines()).chunks(FLIGHTS_PER_BATCH).map(flights_batch).collect();

        let mut rng = StdRng::seed_from_u64(1);
        let mut keys = Vec::from_iter((0..KEYS_PER_PARTITION).chain(0..KEYS_PER_PARTITION));
        keys.shuffle(&mut rng);
        let keyed_batch = |keys: &[u32]| {
            random_batch(keys.iter().map(|key| Some(format!("key-{key:08}"))), VALUE_BYTES, timestamp_ms, &mut rng)
        };
        Self { flights, keyed: keys.chunks(RECORDS_PER_KEYED_BATCH).map(keyed_batch).collect() }
    }

    fn load(&self, connection: &mut Connection) {
        connection.create_topics(&["flights"], PARTITIONS, &[]);
        // With a maximum lag, key compaction skips nothing. The values are random, so repacking would gain little.
        let config = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "3600000"), ("siltlog.repack", "false")];
        connection.create_topics(&["keyed"], PARTITIONS, &config);

        let mut size_bytes = 0;
        let requests = self.flights.chunks_exact(PARTITIONS as usize).cycle().take_while(|batches| {
            size_bytes += batches.iter().map(Bytes::len).sum::<usize>();
            size_bytes <= FLIGHTS_BYTES
        });
        connection.produce(requests.map(|batches| vec![TopicBatches { topic: "flights", batches: batches.to_vec() }]));
        let to_all =
            |batch: &Bytes| vec![TopicBatches { topic: "keyed", batches: vec![batch.clone(); PARTITIONS as usize] }];
        connection.produce(self.keyed.iter().map(to_all));
    }
}
