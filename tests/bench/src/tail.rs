//! Tail: how late a live consumer gets orders while the same node serves a long replay, or compacts.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use siltlog_rig::{Kind, Store, wait_until};

use crate::cluster::{Latency, TOPIC, begin_orders, latency, tail_orders};
use crate::keys::DirtyLog;
use crate::options::Options;
use crate::records::fill;
use crate::report::{Bound, MIB, Section, cell, median};
use crate::requests::{Requests, puts_under};
use crate::rounds::{alternate, settle_disk};
use crate::server::PARTITIONS;
use crate::subject::{SEGMENTS, Subject};
use crate::wire::Wire;

const HISTORY: &str = "history";
/// A quarter of the history, so that each pass over it comes from the bucket.
const CACHE_SHARE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Beside {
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
    let cases = [Beside::Nothing, Beside::Replay, Beside::Compactor];
    let results = alternate(options.rounds, &cases, |beside, round| run_once(options, beside, &dirty, round));
    let row = |(beside, samples): &(Beside, Vec<Sample>)| {
        let on = |figure: fn(&Sample) -> f64| median(samples.iter().map(figure));
        let label = ["Nothing", "A replay", "Sealing and key compaction"][*beside as usize];
        let target = |what, most, result| {
            section.target(
                &format!("Beside {}: consumed {what}, ms", label.to_lowercase()),
                Bound::AtMost(most),
                result,
                0,
            )
        };
        [
            label.to_owned(),
            format!("{} / {}", cell(on(|one| one.acknowledged.p50_ms), 0), cell(on(|one| one.acknowledged.p99_ms), 0)),
            target("p50", 300.0, on(|one| one.consumed.p50_ms)),
            target("p99", 600.0, on(|one| one.consumed.p99_ms)),
            cell(on(|one| one.bucket_mib_per_second), 0),
            cell(on(|one| one.cpu_percent), 0),
        ]
    };
    let headings =
        ["Beside", "Ack p50 / p99, ms", "Consumed p50", "Consumed p99", "Bucket reads, MiB/s", "Server, % of a core"];
    section.table(headings, results.iter().map(row));
}

fn run_once(options: &Options, beside: Beside, dirty: &DirtyLog, round: u32) -> Sample {
    let subject = Subject::new(options, Store::proxied());
    prepare(options, &subject, beside, dirty);
    let (proxy, seconds) = (subject.store.proxy(), options.seconds.unwrap_or(15));
    proxy.model_s3(round.into());
    settle_disk();
    let cache_size = format!("{}MiB", (options.replay_mib / CACHE_SHARE).max(32));
    let interval = if beside == Beside::Compactor { "1s" } else { "1h" };
    proxy.clear();
    let node = subject.serve_with(&["--cache-size", &cache_size, "--compact-interval", interval]);
    if beside == Beside::Compactor {
        wait_until("the compactor is at work", || puts_under(proxy, SEGMENTS).requests > 0);
    }
    let (address, is_over) = (node.address(), AtomicBool::new(beside != Beside::Replay));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                Wire::connect(address).replay(&[HISTORY], 1);
            }
        });
        let mut consumer = tail_orders(address, seconds);
        let mut producer = begin_orders(options, address, seconds);
        proxy.clear();
        let (start, cpu_before) = (Instant::now(), node.usage().cpu_seconds);
        let (acknowledged, consumed) = (latency(&mut producer), latency(&mut consumer));
        let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), node.usage().cpu_seconds - cpu_before);
        let bucket_mib_per_second = Requests::counted_by(proxy).gets.bytes as f64 / MIB / seconds;
        eprintln!("{} PUTs", proxy.tally(Kind::Put).requests);
        is_over.store(true, Relaxed);
        Sample { acknowledged, consumed, bucket_mib_per_second, cpu_percent: 100.0 * cpu_seconds / seconds }
    })
}

fn prepare(options: &Options, subject: &Subject<'_>, beside: Beside, dirty: &DirtyLog) {
    subject.siltlog.create_topic(TOPIC, PARTITIONS);
    let node = subject.serve();
    let mut wire = Wire::connect(node.address()).with_window(if beside == Beside::Replay { 32 } else { 2000 });
    match beside {
        Beside::Nothing => {}
        Beside::Replay => {
            fill(&mut wire, HISTORY, 1, options.replay_mib);
            subject.compact_all();
        }
        Beside::Compactor => {
            dirty.load(&mut wire, HISTORY);
            wire.set_config(HISTORY, "cleanup.policy", "compact");
        }
    }
    { node }.terminate();
}
