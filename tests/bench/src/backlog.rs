//! Backlog: the memory in which `siltlog compact` seals as many extents as writers will leave unsealed.

use siltlog_rig::Store;
use siltlog_writer::MAX_UNSEALED_EXTENTS;

use crate::deployment::Deployment;
use crate::history;
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count};

const PARTITIONS: u32 = 1000;
const MEMORY_MIB: u32 = 256;

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::proxied());
    history::build_backlog(&deployment.store, PARTITIONS, MAX_UNSEALED_EXTENTS as u32 / PARTITIONS);
    let extents = deployment.inspect().unsealed_extents;
    assert_eq!(extents, MAX_UNSEALED_EXTENTS);

    // With this grace period the run also collects, and so reads the large checkpoint a second time.
    let measured = deployment.compact(&["--memory", &format!("{MEMORY_MIB}MiB"), "--gc-grace", "1s"]);
    assert_eq!(deployment.inspect().unsealed_extents, 0, "unsealed extents");
    let (what, max) = (format!("Peak RSS within --memory {MEMORY_MIB}MiB"), 1.25 * f64::from(MEMORY_MIB));
    let row = [
        count(extents),
        count(MEMORY_MIB),
        section.target(&what, Bound::AtMost(max), Some(measured.usage.peak_rss_bytes as f64 / MIB), 0),
        cell(measured.seconds, 1),
        cell(measured.usage.cpu_seconds, 1),
    ];
    section.table(["Unsealed extents", "`--memory`, MiB", "Peak RSS, MiB", "Seconds", "CPU-seconds"], [row]);
}
