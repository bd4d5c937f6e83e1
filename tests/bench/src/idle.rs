//! Idle: the requests that three writers, two readers and a compactor make when nobody uses them.

use std::time::Duration;

use siltlog_rig::{RequestKind, wait_until};

use crate::cluster::{Cluster, Layout, latency};
use crate::options::Options;
use crate::report::{Bound, Section};
use crate::requests::{Requests, SECONDS_PER_MONTH};

const NODES: f64 = 6.0;
/// The compactor's intervals are short, so that it has done its work before requests are counted, and makes many passes
/// while they are.
const COMPACTOR_FLAGS: [&str; 4] = ["--compact-interval", "2s", "--gc-grace", "2s"];
/// The cluster counts as idle once it has made no PUT for this long.
const SETTLING: Duration = Duration::from_secs(10);

pub fn run(options: &Options, section: &Section) {
    let cluster = Cluster::start(options, Layout { writers: 3, partitions: 24, readers: 2 }, 0);
    let _compactor = cluster.siltlog.serve_compactor(&COMPACTOR_FLAGS);
    latency(&mut cluster.begin_orders(options, 1));
    wait_until("the cluster is idle", || {
        cluster.store.proxy().clear();
        std::thread::sleep(SETTLING);
        cluster.store.proxy().totals(RequestKind::Put).requests == 0
    });
    cluster.store.proxy().clear();
    let window = Duration::from_secs(options.seconds.unwrap_or(30).into());
    std::thread::sleep(window);
    let requests = Requests::counted_by(cluster.store.proxy());

    let node_seconds = NODES * window.as_secs_f64();
    let [reads, dollars] = [requests.all as f64, requests.dollars * SECONDS_PER_MONTH].map(|all| all / node_seconds);
    let row = [
        section.target("PUTs", Bound::AtMost(0.0), Some(requests.puts as f64), 0),
        section.target("Reads a second, mean for a node", Bound::AtMost(4.0), Some(reads), 1),
        section.target("Dollars a month, mean for a node", Bound::AtMost(10.0), Some(dollars), 2),
    ];
    section.table(["PUTs", "Reads a second, mean for a node", "Dollars a month, mean for a node"], [row]);
}
