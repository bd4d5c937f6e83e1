//! Table upsert: what a sync writes, and the memory that it takes, when 1% of a large upsert table's keys have changed.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use siltlog_rig::Store;
use siltlog_segment::{BatchBuilder, Codec, Record};

use super::describe_synced;
use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::now_ms;
use crate::report::{Bound, MIB, Section, cell, count};
use crate::rounds::sync_disk;

const TOPIC: &str = "accounts";
const PARTITIONS: u32 = 8;
const MEMORY_MIB: u32 = 256;
const KEYS_PER_REQUEST: usize = 16_000;
/// The keys were first written over this long, so the table has many days, and every day has keys that change.
const HISTORY_MS: i64 = 30 * 86_400_000;
const STATES: [&str; 4] = ["trial", "active", "overdue", "closed"];

pub fn run(options: &Options, section: &Section) {
    let (deployment, keys) = (Deployment::new(options, Store::directory()), options.keys);
    let (mut rng, began_ms) = (StdRng::seed_from_u64(1), now_ms());
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    let first_written_ms = |key| began_ms - HISTORY_MS + HISTORY_MS * i64::from(key) / i64::from(keys);
    produce(&deployment, &Vec::from_iter(0..keys), first_written_ms, &mut rng);
    deployment.compact_all();
    deployment.siltlog.run(&["table", "create", TOPIC, "--upsert", "--no-sync"]).success();

    let mut rows = vec![sync(&deployment, keys, "The first sync", None, section)];
    for round in 1..=options.rounds {
        let changed = rand::seq::index::sample(&mut rng, keys as usize, keys.div_ceil(100) as usize);
        produce(&deployment, &Vec::from_iter(changed.iter().map(|key| key as u32)), |_| began_ms, &mut rng);
        rows.push(sync(&deployment, keys, &format!("Change {round}"), Some(5.0), section));
    }
    let headings =
        ["Sync", "Seconds", "MiB written", "% of the table's bytes", "Data files", "Delete files", "Peak RSS, MiB"];
    section.table(headings, rows);
}

/// Stores a record with a new JSON value for each of `keys`.
fn produce(deployment: &Deployment<'_>, keys: &[u32], timestamp_ms: impl Fn(u32) -> i64, rng: &mut StdRng) {
    let node = deployment.serve();
    let requests = keys.chunks(KEYS_PER_REQUEST).map(|keys| {
        let mut builders = Vec::from_iter((0..PARTITIONS).map(|_| BatchBuilder::default()));
        for &id in keys {
            let (cents, state) = (rng.random_range(0..10_000_000), STATES[rng.random_range(0..STATES.len())]);
            let (key, email) = (format!("account-{id:08}"), format!("{:08x}@example.com", rng.random::<u32>()));
            let value = format!(r#"{{"id":{id},"email":"{email}","cents":{cents},"state":"{state}"}}"#);
            let (key, value) = (Some(key.as_bytes()), Some(value.as_bytes()));
            let record = Record { timestamp_ms: timestamp_ms(id), key, value, ..Record::default() };
            builders[(id % PARTITIONS) as usize].push(&record);
        }
        let batches = builders.into_iter().map(|builder| builder.finish(Codec::None, None)).collect();
        vec![TopicBatches { topic: TOPIC, batches }]
    });
    Connection::connect(node.address()).produce(requests);
}

/// Syncs the table, and returns the row that reports it. Every new file at the table's location counts as written, the
/// metadata and the index of keys too.
fn sync(
    deployment: &Deployment<'_>,
    keys: u32,
    label: &str,
    max_percent: Option<f64>,
    section: &Section,
) -> [String; 7] {
    let before = deployment.store.sizes("tables");
    sync_disk();
    let run = deployment.measure(&["table", "sync", TOPIC, "--memory", &format!("{MEMORY_MIB}MiB")]);
    let new_files = deployment.store.sizes("tables").into_iter().filter(|(key, _)| !before.contains_key(key));
    let written_bytes = new_files.map(|(_, size_bytes)| size_bytes as f64).sum::<f64>();
    let table = describe_synced(deployment, TOPIC, keys.into());
    eprintln!("{label}: {:.1} s, {:.1} MiB written", run.seconds, written_bytes / MIB);

    let (percent, peak_mib) = (100.0 * written_bytes / table.bytes as f64, run.usage.peak_rss_bytes as f64 / MIB);
    let target = |what: &str, max, result, decimals| {
        section.target(&format!("{label}: {what}"), Bound::AtMost(max), Some(result), decimals)
    };
    [
        label.to_owned(),
        cell(run.seconds, 1),
        cell(written_bytes / MIB, 1),
        max_percent.map_or(cell(percent, 1), |max| target("% of the table's bytes written", max, percent, 1)),
        count(table.data_files),
        count(table.delete_files),
        target("peak RSS, MiB", MEMORY_MIB.into(), peak_mib, 0),
    ]
}
