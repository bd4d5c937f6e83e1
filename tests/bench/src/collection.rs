//! Collection: what one cycle from cron costs when the same records die in a long history and in a tenth of it.

use std::time::Duration;

use siltlog_rig::Store;

use crate::deployment::{Deployment, SEGMENTS};
use crate::history::{self, TOPIC};
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, ratio};
use crate::requests::Requests;

const PARTITIONS: u32 = 8;
/// The lengths of the two histories. Each segment has one record of each partition. The longer one has a further level
/// of pages, which costs a trim two more GETs for each partition in each run.
const HISTORY_SEGMENTS: [u32; 2] = [1500, 150];
/// How many segments die in each cycle.
const TRIMMED_SEGMENTS: u32 = 10;
const GC_GRACE: Duration = Duration::from_secs(2);

/// The cost of some runs of `siltlog compact`.
struct Cost {
    requests: Requests,
    cpu_seconds: f64,
    peak_rss_mib: f64,
}

pub fn run(options: &Options, section: &Section) {
    let [(long, full_scan), (short, _)] = HISTORY_SEGMENTS.map(|segments| measure(options, segments));
    let figures = |cost: &Cost| {
        [cost.requests.all as f64, cost.requests.gets.bytes as f64 / MIB, cost.cpu_seconds, cost.peak_rss_mib]
    };
    let row = |what: &str, segments: u32, cost| {
        let [requests, read, cpu, peak] = figures(cost);
        [what.into(), count(segments * PARTITIONS), cell(requests, 0), cell(read, 1), cell(cpu, 2), cell(peak, 0)]
    };
    let growth = |figure: usize| ratio(Some(figures(&long)[figure]), Some(figures(&short)[figure]));
    let target = |what, figure| {
        section.target(&format!("{what} over that with a tenth of the history"), Bound::AtMost(1.5), growth(figure), 2)
    };
    let (requests, memory) = (target("Requests", 0), target("Memory", 3));
    let rows = [
        row("An ordinary cycle", HISTORY_SEGMENTS[0], &long),
        row("An ordinary cycle", HISTORY_SEGMENTS[1], &short),
        ["First over second".into(), String::new(), requests, cell(growth(1), 2), cell(growth(2), 2), memory],
        row("A full scan", HISTORY_SEGMENTS[0], &full_scan),
    ];
    section.table(["", "Sealed extents", "Requests", "Read, MiB", "CPU-seconds", "Peak RSS, MiB"], rows);
}

/// Returns the cost of an ordinary cycle, and that of a full scan which finds nothing.
fn measure(options: &Options, segments: u32) -> (Cost, Cost) {
    let deployment = Deployment::new(options, Store::proxied());
    history::build(&deployment.store, PARTITIONS, segments);
    // The first cycles still list the epoch in which the whole history was written.
    let mut cycles = Vec::from_iter((1..=3).map(|number| {
        let before = (number * TRIMMED_SEGMENTS).to_string();
        deployment.siltlog.run(&["topic", "trim", TOPIC, "--before", &before, "--yes"]).success();
        let cost = cost_of_runs(&deployment, GC_GRACE, 2);
        let left = deployment.store.sizes(SEGMENTS).len() as u32;
        assert_eq!(left, segments - number * TRIMMED_SEGMENTS, "the segments that are left");
        cost
    }));
    (cycles.pop().expect("there were cycles"), cost_of_runs(&deployment, Duration::ZERO, 1))
}

/// Runs `siltlog compact` this many times, a grace period apart.
fn cost_of_runs(deployment: &Deployment<'_>, gc_grace: Duration, runs: u32) -> Cost {
    let (mut cpu_seconds, mut peak_rss_bytes) = (0.0, 0);
    deployment.store.proxy().clear();
    for _ in 0..runs {
        let usage = deployment.compact(&["--gc-grace", &format!("{}s", gc_grace.as_secs())]).usage;
        cpu_seconds += usage.cpu_seconds;
        peak_rss_bytes = peak_rss_bytes.max(usage.peak_rss_bytes);
        std::thread::sleep(gc_grace);
    }
    let requests = Requests::counted_by(deployment.store.proxy());
    Cost { requests, cpu_seconds, peak_rss_mib: peak_rss_bytes as f64 / MIB }
}
