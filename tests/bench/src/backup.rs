//! Backup: a first backup, a second one after 1% more has been written and compacted, and a restore.

use serde_json::Value;
use siltlog_rig::Store;

use crate::connection::Connection;
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::add_records;
use crate::report::{Bound, MIB, Section, cell};
use crate::rounds::sync_disk;

const TOPIC: &str = "history";
const PARTITIONS: u32 = 10;
const HISTORY_MIB: u32 = 1000;

pub fn run(options: &Options, section: &Section) {
    let stores = [("Directory", Store::directory as fn() -> Store), ("MinIO", Store::minio)];
    let rows = stores.into_iter().flat_map(|(name, store)| measure(name, &Deployment::new(options, store()), section));
    let headings =
        ["Store and backup", "Run", "MiB written", "% of the store", "Seconds", "CPU-seconds", "Peak RSS, MiB"];
    section.table(headings, Vec::from_iter(rows));
}

fn measure(name: &str, deployment: &Deployment<'_>, section: &Section) -> [[String; 7]; 3] {
    let Deployment { store, siltlog, .. } = deployment;
    let (backup, restored) = (store.sibling("backup"), store.sibling("restored"));
    siltlog.create_topic(TOPIC, PARTITIONS);
    let produce = |mebibytes| {
        let node = deployment.serve();
        add_records(&mut Connection::connect(node.address()), TOPIC, PARTITIONS, mebibytes);
        drop(node);
        deployment.compact_all();
    };
    // What a run has written is measured at its destination, so it includes the state and the catalog.
    let row = |run: &str, args: &[&str], to: &Store, bound: Option<f64>| {
        let before = to.sizes("");
        sync_disk();
        let measured = deployment.measure(args);
        let written: u64 = to.sizes("").into_iter().filter(|(key, _)| !before.contains_key(key)).map(|new| new.1).sum();
        let share = Some(100.0 * written as f64 / store.size_bytes("") as f64);
        let what = format!("{name}: % of the store that a second backup copies");
        [
            name.into(),
            run.into(),
            cell(written as f64 / MIB, 1),
            bound.map_or(cell(share, 1), |bound| section.target(&what, Bound::AtMost(bound), share, 1)),
            cell(measured.seconds, 2),
            cell(measured.usage.cpu_seconds, 2),
            cell(measured.usage.peak_rss_bytes as f64 / MIB, 0),
        ]
    };
    let back_up = ["backup", "--to", backup.url()];
    produce(HISTORY_MIB);
    let first = row("First backup", &back_up, &backup, None);
    produce(HISTORY_MIB / 100);
    let second = row("After 1% more", &back_up, &backup, Some(3.0));
    let restore = row("Restore", &["restore", "--from", backup.url(), "--store", restored.url()], &restored, None);
    let records = |store: &Store| {
        let report = siltlog.run(&["verify", "--json", "--store", store.url()]).success();
        report.parse::<Value>().expect("a report in JSON")["records"].take()
    };
    assert_eq!(records(&restored), records(store), "the records that were restored");
    [first, second, restore]
}
