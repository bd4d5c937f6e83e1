//! Tail: how late a live consumer gets orders while the same node serves a long replay, or compacts.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use siltlog_rig::{RequestKind, Store, wait_until};

use crate::cluster::{Latency, TOPIC, begin_orders, latency, tail_orders};
use crate::connection::Connection;
use crate::deployment::{Deployment, SEGMENTS};
use crate::keys::DirtyLog;
use crate::options::Options;
use crate::records::fill_topic;
use crate::report::{Bound, MIB, Section, cell, median};
use crate::requests::{Requests, puts_under};
use crate::rounds::{alternate, sync_disk};
use crate::testbed::PARTITIONS;

const HISTORY: &str = "history";
/// The cache holds a quarter of the history, so that each pass over the history comes from the bucket.
const HISTORY_TO_CACHE_RATIO: u32 = 4;

/// What else the node does while it serves the live consumer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum BackgroundWork {
    Nothing,
    Replay,
    Compactor,
}

struct Sample {
    acknowledged: Latency,
    consumed: Latency,
    bucket_mib_per_second: f64,
    cpu_percent: f64,
}

pub fn run(options: &Options, section: &Section) {
    let dirty = DirtyLog::generate(options.keys);
    let cases = [BackgroundWork::Nothing, BackgroundWork::Replay, BackgroundWork::Compactor];
    let results = alternate(options.rounds, &cases, |background, round| run_once(options, background, &dirty, round));
    let row = |(background, samples): &(BackgroundWork, Vec<Sample>)| {
        let median_of = |figure: fn(&Sample) -> f64| median(samples.iter().map(figure));
        let label = ["Nothing", "A replay", "Sealing and key compaction"][*background as usize];
        let target = |what, max, result| {
            section.target(
                &format!("Beside {}: consumed {what}, ms", label.to_lowercase()),
                Bound::AtMost(max),
                result,
                0,
            )
        };
        [
            label.to_owned(),
            format!(
                "{} / {}",
                cell(median_of(|sample| sample.acknowledged.p50_ms), 0),
                cell(median_of(|sample| sample.acknowledged.p99_ms), 0)
            ),
            target("p50", 300.0, median_of(|sample| sample.consumed.p50_ms)),
            target("p99", 600.0, median_of(|sample| sample.consumed.p99_ms)),
            cell(median_of(|sample| sample.bucket_mib_per_second), 0),
            cell(median_of(|sample| sample.cpu_percent), 0),
        ]
    };
    let headings =
        ["Beside", "Ack p50 / p99, ms", "Consumed p50", "Consumed p99", "Bucket reads, MiB/s", "Server, % of a core"];
    section.table(headings, results.iter().map(row));
}

fn run_once(options: &Options, background: BackgroundWork, dirty: &DirtyLog, round: u32) -> Sample {
    let deployment = Deployment::new(options, Store::proxied());
    prepare(options, &deployment, background, dirty);
    let (proxy, seconds) = (deployment.store.proxy(), options.seconds.unwrap_or(15));
    proxy.model_s3(round.into());
    sync_disk();
    let cache_size = format!("{}MiB", (options.replay_mib / HISTORY_TO_CACHE_RATIO).max(32));
    let interval = if background == BackgroundWork::Compactor { "1s" } else { "1h" };
    proxy.clear();
    let node = deployment.serve_with(&["--cache-size", &cache_size, "--compact-interval", interval]);
    if background == BackgroundWork::Compactor {
        wait_until("the compactor is at work", || puts_under(proxy, SEGMENTS).requests > 0);
    }
    let (address, is_over) = (node.address(), AtomicBool::new(background != BackgroundWork::Replay));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                Connection::connect(address).replay(&[HISTORY], 1);
            }
        });
        let mut consumer = tail_orders(address, seconds);
        let mut producer = begin_orders(options, address, seconds);
        proxy.clear();
        let (start, cpu_before) = (Instant::now(), node.usage().cpu_seconds);
        let (acknowledged, consumed) = (latency(&mut producer), latency(&mut consumer));
        let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), node.usage().cpu_seconds - cpu_before);
        let bucket_mib_per_second = Requests::counted_by(proxy).gets.bytes as f64 / MIB / seconds;
        eprintln!("{} PUTs", proxy.totals(RequestKind::Put).requests);
        is_over.store(true, Relaxed);
        Sample { acknowledged, consumed, bucket_mib_per_second, cpu_percent: 100.0 * cpu_seconds / seconds }
    })
}

fn prepare(options: &Options, deployment: &Deployment<'_>, background: BackgroundWork, dirty: &DirtyLog) {
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    let node = deployment.serve();
    let mut connection =
        Connection::connect(node.address()).with_window(if background == BackgroundWork::Replay { 32 } else { 2000 });
    match background {
        BackgroundWork::Nothing => {}
        BackgroundWork::Replay => {
            fill_topic(&mut connection, HISTORY, 1, options.replay_mib);
            deployment.compact_all();
        }
        BackgroundWork::Compactor => {
            dirty.load(&mut connection, HISTORY);
            connection.set_config(HISTORY, "cleanup.policy", "compact");
        }
    }
    { node }.terminate();
}
