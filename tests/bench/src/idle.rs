//! Idle: what three writers, two readers and a compactor ask of the store when nobody uses them.

use std::time::Duration;

use crate::cluster::{Cluster, Layout, latency};
use crate::options::Options;
use crate::report::{Bound, Targets};
use crate::requests::Requests;

const NODES: f64 = 6.0;
/// For the last commit to be heard of, and the polling to slow down.
const SETTLING: Duration = Duration::from_secs(5);
const SECONDS_PER_MONTH: f64 = 730.0 * 3600.0;

pub fn run(options: &Options) {
    let cluster = Cluster::start(options, Layout { writers: 3, partitions: 24, readers: 2 }, 0);
    let _compactor = cluster.siltlog.serve_compactor(&[]);
    latency(&mut cluster.begin_orders(options, 1));
    std::thread::sleep(SETTLING);
    cluster.store.proxy().clear();
    let window = Duration::from_secs(options.seconds.unwrap_or(30).into());
    std::thread::sleep(window);
    let requests = Requests::counted_by(cluster.store.proxy());

    let node_seconds = NODES * window.as_secs_f64();
    println!("\n### Idle\n\nThree writers, two readers and a compactor, for {} s after some orders.", window.as_secs());
    let mut targets = Targets::default();
    targets.check("PUTs", Bound::AtMost(0.0), Some(requests.puts as f64), 0);
    targets.check("Reads a second, for each node", Bound::AtMost(4.0), Some(requests.all as f64 / node_seconds), 1);
    let dollars = requests.dollars / node_seconds * SECONDS_PER_MONTH;
    targets.check("Dollars a month, for each node", Bound::AtMost(10.0), Some(dollars), 2);
    targets.print();
}
