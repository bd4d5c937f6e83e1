//! Soak: orders and a live consumer on one node for 20 minutes, with retention and collection short enough to keep up.

use std::time::{Duration, Instant};

use siltlog_rig::{Node, Store};

use crate::bill;
use crate::cluster::{Latency, TOPIC, begin_orders, latency, tail_orders};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::report::{Bound, Chart, MIB, Section, cell, ratio};
use crate::requests::{Requests, by_folder};

const RETENTION: &str = "retention.ms=120000";
/// The grace period is shorter than any pause between the compactor's passes, so that each pass collects.
const GC_GRACE: &str = "40s";
const SAMPLE_SPACING: Duration = Duration::from_secs(10);
const GAUGES: [&str; 4] = ["Memory (RSS), MiB", "Objects", "Bucket, MiB", "Newest checkpoint, KiB"];
/// The growth that is allowed for each gauge. All but memory get more room, because they rise and fall with the
/// compactor's passes, whose timing is random.
const MAX_GROWTH: [f64; 4] = [1.1, 1.25, 1.25, 1.25];

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::proxied());
    let (proxy, seconds) = (deployment.store.proxy(), options.soak_minutes * 60);
    deployment.siltlog.run(&["topic", "create", TOPIC, "-p", "24", "-c", RETENTION]).success();
    proxy.model_s3(0);
    let node = deployment.serve_with(&["--gc-grace", GC_GRACE]);
    let mut consumer = tail_orders(node.address(), seconds);
    let mut producer = begin_orders(options, node.address(), seconds);

    let (start, sample_count) = (Instant::now(), seconds / SAMPLE_SPACING.as_secs() as u32);
    let (mut samples, mut counted_from) = (Vec::new(), start);
    for number in 1..=sample_count {
        std::thread::sleep((start + SAMPLE_SPACING * number).saturating_duration_since(Instant::now()));
        let (minutes, gauges) = (start.elapsed().as_secs_f64() / 60.0, read_gauges(&deployment, &node));
        eprintln!("{minutes:.1} minutes: {gauges:.0?}");
        samples.push((minutes, gauges));
        if number == sample_count / 4 {
            counted_from = (proxy.clear(), Instant::now()).1;
        }
    }
    let (requests, counted_seconds) = (Requests::counted_by(proxy), counted_from.elapsed().as_secs_f64());
    eprintln!("{}", by_folder(proxy, counted_seconds));
    let (acknowledged, consumed) = (latency(&mut producer), latency(&mut consumer));

    let peak = |gauge: usize, third: usize| {
        let third = samples.chunks(samples.len().div_ceil(3)).nth(third)?;
        third.iter().map(|(_, gauges)| gauges[gauge]).reduce(f64::max)
    };
    let row = |(gauge, name): (usize, &str)| {
        let growth = ratio(peak(gauge, 2), peak(gauge, 1));
        let growth =
            section.target(&format!("{name}: last third over second"), Bound::AtMost(MAX_GROWTH[gauge]), growth, 2);
        [name.to_owned(), cell(peak(gauge, 1), 0), cell(peak(gauge, 2), 0), growth]
    };
    section.table(["Peak of", "Second third", "Last third", "Growth"], GAUGES.into_iter().enumerate().map(row));
    let row = |(name, latency): (&str, Latency)| {
        [name.to_owned(), cell(latency.p50_ms, 0), cell(latency.p99_ms, 0), cell(latency.max_ms, 0)]
    };
    section.table(["", "p50, ms", "p99", "Worst"], [("Acknowledged", acknowledged), ("Consumed", consumed)].map(row));
    let line = |(gauge, name)| {
        (name, Vec::from_iter(samples.iter().map(|(at, gauges): &(f64, [f64; 4])| (*at, gauges[gauge]))))
    };
    section.chart(Chart::lines("soak", "The soak, by the minute", GAUGES.into_iter().enumerate().map(line).collect()));

    drop(node);
    bill::report(options, &deployment, section, requests, counted_seconds);
}

fn read_gauges(deployment: &Deployment<'_>, node: &Node) -> [f64; 4] {
    let sizes = deployment.store.sizes("");
    let checkpoint = sizes.iter().rfind(|(key, _)| key.starts_with("manifest/checkpoints/"));
    [
        node.rss_bytes() as f64 / MIB,
        sizes.len() as f64,
        sizes.values().sum::<u64>() as f64 / MIB,
        checkpoint.map_or(0.0, |(_, size_bytes)| *size_bytes as f64 / 1024.0),
    ]
}
