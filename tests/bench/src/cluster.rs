//! Cluster: the orders workload on the S3 model, over more partitions, more writers and a separate reader.

use serde::Deserialize;
use siltlog_rig::{Node, Process, Siltlog, Store, python};

use crate::options::Options;
use crate::report::{Bound, Targets, cell, median, print_table};
use crate::requests::Requests;
use crate::rounds::{alternate, settle_disk};

pub const TOPIC: &str = "orders";
const RECORDS_PER_SECOND: u32 = 3000;
const WARM_UP_SECONDS: u32 = 3;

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
        settle_disk();
        Self { writers, readers, siltlog, store }
    }

    /// Returns once the warm-up is over.
    pub fn begin_orders(&self, options: &Options, seconds: u32) -> Process {
        let addresses: Vec<&str> = self.writers.iter().map(Node::address).collect();
        let mut driver = python("orders.py");
        driver.args([&addresses.join(","), TOPIC, &WARM_UP_SECONDS.to_string(), &seconds.to_string()]);
        driver.args(["acks=all", "linger.ms=10"]).args(&options.client_settings);
        let mut driver = Process::spawn(&mut driver);
        assert_eq!(driver.wait_for_line(0), "measuring");
        driver
    }
}

/// From the second line that a driver prints.
pub fn latency(driver: &mut Process) -> Latency {
    let line = driver.wait_for_line(1);
    eprint!("{line} ");
    serde_json::from_str(&line).expect("the driver's figures")
}

pub fn run(options: &Options) {
    let seconds = options.seconds.unwrap_or(15);
    let results = alternate(options.rounds, &LAYOUTS, |layout, round| run_once(options, layout, round, seconds));
    let on = |at: usize, figure: &dyn Fn(&Sample) -> Option<f64>| median(results[at].1.iter().filter_map(figure));
    let puts = |at| on(at, &|sample| Some(sample.requests.puts as f64 / f64::from(seconds)));
    let consumed = |at| [on(at, &|s| Some(s.consumed?.p50_ms)), on(at, &|s| Some(s.consumed?.p99_ms))];
    let row = |(at, layout): (usize, &Layout)| {
        let acknowledged = [on(at, &|s| Some(s.acknowledged.p50_ms)), on(at, &|s| Some(s.acknowledged.p99_ms))];
        let pair = |[p50, p99]: [Option<f64>; 2]| format!("{} / {}", cell(p50, 0), cell(p99, 0));
        [
            layout.writers.to_string(),
            layout.partitions.to_string(),
            layout.readers.to_string(),
            pair(acknowledged),
            pair(consumed(at)),
            cell(puts(at), 1),
            cell(on(at, &|sample| Some(sample.requests.gets.requests as f64 / f64::from(seconds))), 1),
        ]
    };
    println!("\n### Cluster\n\nOrders through librdkafka, on the S3 model, for {seconds} s.");
    let headings =
        ["Writers", "Partitions", "Readers", "Ack p50 / p99, ms", "Consumed, ms", "PUTs a second", "GETs a second"];
    print_table(headings, LAYOUTS.iter().enumerate().map(row));

    let mut targets = Targets::default();
    let growth = |at| Some(puts(at)? / puts(0)?);
    targets.check("PUTs with 2,400 partitions, over those with 24", Bound::AtMost(1.2), growth(1), 2);
    targets.check("PUTs with 8 writers, over those with one", Bound::AtMost(1.2), growth(2), 2);
    targets.check("Produce to consume through a separate reader: p50, ms", Bound::AtMost(300.0), consumed(3)[0], 0);
    targets.check("Produce to consume through a separate reader: p99, ms", Bound::AtMost(600.0), consumed(3)[1], 0);
    targets.print();
}

fn run_once(options: &Options, layout: Layout, round: u32, seconds: u32) -> Sample {
    let cluster = Cluster::start(options, layout, round);
    let consumer = cluster.readers.first().map(|reader| {
        // The producer sends one record before it begins.
        let counts = [1 + WARM_UP_SECONDS * RECORDS_PER_SECOND, seconds * RECORDS_PER_SECOND].map(|n| n.to_string());
        let mut consumer = Process::spawn(python("arrivals.py").args([reader.address(), TOPIC]).args(counts));
        assert_eq!(consumer.wait_for_line(0), "assigned");
        consumer
    });
    let mut producer = cluster.begin_orders(options, seconds);
    cluster.store.proxy().clear();
    let (acknowledged, requests) = (latency(&mut producer), Requests::counted_by(cluster.store.proxy()));
    let consumed = consumer.map(|mut consumer| latency(&mut consumer));
    eprintln!("{} PUTs", requests.puts);
    Sample { acknowledged, consumed, requests }
}
