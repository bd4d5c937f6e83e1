//! Table orders: how soon an acknowledged order can be queried on the S3 model, and what the table writes once the
//! orders have stopped.

use std::time::Duration;

use serde::Deserialize;
use siltlog_rig::{RequestKind, Store, python, wait_until};

use crate::deployment::Deployment;
use crate::options::Options;
use crate::report::{Bound, Section, cell};
use crate::requests::by_folder;
use crate::testbed::{PARTITIONS, Sample, measure_driver};

#[derive(Deserialize)]
struct Figures {
    p50_ms: f64,
    p99_ms: f64,
    queryable_p50_seconds: f64,
    queryable_p99_seconds: f64,
}

const TOPIC: &str = "orders";
const EVERY: Duration = Duration::from_secs(10);
const WARM_UP_SECONDS: u32 = 2;
/// The orders end shortly before the compactor's pass at one minute. That seals them all, so the idle time can begin.
const SECONDS: u32 = 50;

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::proxied());
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    deployment
        .siltlog
        .run(&["table", "create", TOPIC, "--no-sync", "--every", &format!("{}s", EVERY.as_secs())])
        .success();
    let proxy = deployment.store.proxy();
    proxy.model_s3(0);
    let node = deployment.serve_with(&[]);

    let mut driver = python("table_orders.py");
    let seconds = options.seconds.unwrap_or(SECONDS);
    driver.args([node.http_address(), node.address(), TOPIC, &WARM_UP_SECONDS.to_string(), &seconds.to_string()]);
    driver.args(["acks=all", "linger.ms=10", "enable.idempotence=false"]).args(&options.client_settings);
    let Sample::<Figures> { figures, usage, .. } = measure_driver(driver, || node.usage(), None);

    let count_puts_during = |window: Duration| {
        proxy.clear();
        std::thread::sleep(window);
        proxy.totals(RequestKind::Put).requests
    };
    wait_until("the node is idle", || {
        let is_sealed = deployment.inspect().unsealed_extents == 0;
        count_puts_during(EVERY) == 0 && is_sealed
    });
    let idle_window = EVERY * 5 / 2;
    let idle_puts = count_puts_during(idle_window);
    eprintln!("idle requests a second: {}", by_folder(proxy, idle_window.as_secs_f64()));

    let target = |what, max, result, decimals| section.target(what, Bound::AtMost(max), Some(result), decimals);
    let row = [
        cell(figures.queryable_p50_seconds, 1),
        target("Queryable p99, s", 15.0, figures.queryable_p99_seconds, 1),
        target("Ack p50, ms", 175.0, figures.p50_ms, 0),
        target("Ack p99, ms", 350.0, figures.p99_ms, 0),
        cell(usage.peak_rss_bytes as f64 / crate::report::MIB, 0),
        target("PUTs when idle", 0.0, idle_puts as f64, 0),
    ];
    let headings =
        ["Queryable p50, s", "Queryable p99, s", "Ack p50, ms", "Ack p99, ms", "Peak RSS, MiB", "PUTs when idle"];
    section.table(headings, [row]);
}
