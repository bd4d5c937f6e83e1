//! Cluster: the orders workload on the S3 model, over more partitions, more writers and a separate reader.

use serde::Deserialize;
use siltlog_rig::{Node, Process, Siltlog, Store, python};

use crate::options::Options;
use crate::report::{Bound, Section, cell, count, median, ratio};
use crate::requests::Requests;
use crate::rounds::{alternate, sync_disk};

pub const TOPIC: &str = "orders";
pub const RECORDS_PER_SECOND: u32 = 3000;
pub const VALUE_BYTES: u32 = 1500;
const WARM_UP_SECONDS: u32 = 3;

/// How many nodes of each role a cluster has, and how many partitions its topic has.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub writers: usize,
    pub partitions: u32,
    pub readers: usize,
}

const LAYOUTS: [Layout; 5] = [
    Layout { writers: 1, partitions: 24, readers: 0 },
    Layout { writers: 1, partitions: 2400, readers: 0 },
    Layout { writers: 8, partitions: 24, readers: 0 },
    Layout { writers: 1, partitions: 24, readers: 1 },
    Layout { writers: 3, partitions: 24, readers: 2 },
];

/// A new store on the S3 model, with its nodes. The first writer is the sequencer.
pub struct Cluster {
    pub writers: Vec<Node>,
    pub readers: Vec<Node>,
    pub siltlog: Siltlog,
    pub store: Store,
}

/// The latencies that a driver prints.
#[derive(Clone, Copy, Deserialize)]
pub struct Latency {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

struct Sample {
    acknowledged: Latency,
    consumed: Option<Latency>,
    requests: Requests,
}

impl Cluster {
    pub fn start(options: &Options, layout: Layout, round: u32) -> Self {
        let store = Store::proxied();
        let siltlog = Siltlog::new(&options.binary, &store);
        siltlog.create_topic(TOPIC, layout.partitions);
        store.proxy().model_s3(round.into());
        let serve = |role| {
            let extra = options.serve_flags.iter().map(String::as_str);
            siltlog.serve(&["--roles", role].into_iter().chain(extra).collect::<Vec<_>>())
        };
        let writers = (0..layout.writers).map(|_| serve("writer")).collect();
        let readers = (0..layout.readers).map(|_| serve("reader")).collect();
        sync_disk();
        Self { writers, readers, siltlog, store }
    }

    pub fn begin_orders(&self, options: &Options, seconds: u32) -> Process {
        begin_orders(options, &Vec::from_iter(self.writers.iter().map(Node::address)).join(","), seconds)
    }
}

/// Starts the producer of orders, and returns once its warm-up is over.
pub fn begin_orders(options: &Options, bootstrap: &str, seconds: u32) -> Process {
    let mut driver = python("orders.py");
    driver.args([bootstrap, TOPIC, &WARM_UP_SECONDS.to_string(), &seconds.to_string()]);
    driver.args(["acks=all", "linger.ms=10"]).args(&options.client_settings);
    let mut driver = Process::spawn(&mut driver);
    assert_eq!(driver.wait_for_line(0), "measuring");
    driver
}

/// Starts a consumer that measures how late orders arrive. Call it before [`begin_orders`].
pub fn tail_orders(bootstrap: &str, seconds: u32) -> Process {
    // The producer sends one record before it begins.
    let counts = [1 + WARM_UP_SECONDS * RECORDS_PER_SECOND, seconds * RECORDS_PER_SECOND].map(|n| n.to_string());
    let mut consumer = Process::spawn(python("arrivals.py").args([bootstrap, TOPIC]).args(counts));
    assert_eq!(consumer.wait_for_line(0), "assigned");
    consumer
}

/// Waits for a driver's second line, and returns the latencies in it.
pub fn latency(driver: &mut Process) -> Latency {
    let line = driver.wait_for_line(1);
    eprint!("{line} ");
    serde_json::from_str(&line).expect("the driver's figures")
}

pub fn run(options: &Options, section: &Section) {
    let seconds = options.seconds.unwrap_or(15);
    let results = alternate(options.rounds, &LAYOUTS, |layout, round| run_once(options, layout, round, seconds));
    let median_of =
        |index: usize, figure: &dyn Fn(&Sample) -> Option<f64>| median(results[index].1.iter().filter_map(figure));
    let puts = |index| median_of(index, &|sample| Some(sample.requests.puts as f64 / f64::from(seconds)));
    let row = |(index, layout): (usize, &Layout)| {
        let [ack_p50, ack_p99] = [
            median_of(index, &|sample| Some(sample.acknowledged.p50_ms)),
            median_of(index, &|sample| Some(sample.acknowledged.p99_ms)),
        ];
        let [p50, p99] = [
            median_of(index, &|sample| Some(sample.consumed?.p50_ms)),
            median_of(index, &|sample| Some(sample.consumed?.p99_ms)),
        ];
        let Layout { writers, partitions, readers } = *layout;
        let name = format!("{writers} writers, {partitions} partitions, {readers} readers");
        let target = |what, max, result, decimals| {
            section.target(&format!("{name}: {what}"), Bound::AtMost(max), result, decimals)
        };
        let growth = ratio(puts(index), puts(0)).filter(|_| index > 0);
        [
            writers.to_string(),
            count(partitions),
            readers.to_string(),
            format!("{} / {}", cell(ack_p50, 0), cell(ack_p99, 0)),
            target("consumed p50, ms", 300.0, p50, 0),
            target("consumed p99, ms", 600.0, p99, 0),
            cell(puts(index), 1),
            target("PUTs over one writer's with 24", 1.2, growth, 2),
            cell(median_of(index, &|sample| Some(sample.requests.gets.requests as f64 / f64::from(seconds))), 1),
        ]
    };
    let headings = [
        "Writers",
        "Partitions",
        "Readers",
        "Ack p50 / p99, ms",
        "Consumed p50",
        "Consumed p99",
        "PUTs a second",
        "Over the first row",
        "GETs a second",
    ];
    section.table(headings, LAYOUTS.iter().enumerate().map(row));
}

fn run_once(options: &Options, layout: Layout, round: u32, seconds: u32) -> Sample {
    let cluster = Cluster::start(options, layout, round);
    let consumer = cluster.readers.first().map(|reader| tail_orders(reader.address(), seconds));
    let mut producer = cluster.begin_orders(options, seconds);
    cluster.store.proxy().clear();
    let (acknowledged, requests) = (latency(&mut producer), Requests::counted_by(cluster.store.proxy()));
    let consumed = consumer.map(|mut consumer| latency(&mut consumer));
    eprintln!("{} PUTs", requests.puts);
    Sample { acknowledged, consumed, requests }
}
