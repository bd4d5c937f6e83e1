//! Estimate: what `siltlog cost --estimate` predicts for a load, beside the requests that the load then makes.

use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde::Deserialize;
use siltlog_rig::{Node, Store};

use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::{now_ms, random_batch};
use crate::report::{Bound, Section, cell, count};
use crate::requests::{Requests, SECONDS_PER_MONTH, by_folder};
use crate::rounds::in_threads;

const TOPIC: &str = "load";
const RECORD_BYTES: u32 = 1000;
/// Producers send a batch of whatever has accumulated in this time.
const LINGER: Duration = Duration::from_millis(20);
/// The warm-up is long enough to include the compactor's first pass.
const WARM_UP_SECONDS: u32 = 65;
/// The slowest load is sealed once in this time.
const WINDOW_SECONDS: u32 = 600;

#[derive(Clone, Copy, Debug)]
struct Case {
    records_per_second: u32,
    flush_interval: &'static str,
    writers: u32,
    /// The number of reader nodes, each of which has a live consumer of all the records.
    readers: u32,
    /// Records that do not compress are rewritten by repacking only if they have keys, for the index of those keys.
    has_keys: bool,
}

const CASES: [Case; 7] = [
    Case { records_per_second: 1, flush_interval: "100ms", writers: 1, readers: 0, has_keys: false },
    Case { records_per_second: 100, flush_interval: "25ms", writers: 1, readers: 0, has_keys: false },
    Case { records_per_second: 100, flush_interval: "1s", writers: 1, readers: 1, has_keys: false },
    Case { records_per_second: 1500, flush_interval: "250ms", writers: 3, readers: 0, has_keys: false },
    Case { records_per_second: 4500, flush_interval: "1s", writers: 1, readers: 0, has_keys: false },
    Case { records_per_second: 4500, flush_interval: "1s", writers: 1, readers: 0, has_keys: true },
    Case { records_per_second: 30_000, flush_interval: "100ms", writers: 1, readers: 0, has_keys: false },
];

/// What the command prints with `--json`.
#[derive(Deserialize)]
pub struct Estimate {
    pub writes_per_second: f64,
    pub reads_per_second: f64,
    pub request_dollars_per_month: f64,
    pub storage_dollars_per_month: f64,
}

/// Runs `siltlog cost --estimate` with these flags.
pub fn run_estimate(deployment: &Deployment<'_>, flags: &[&str]) -> Estimate {
    let printed = deployment.siltlog.run(&[&["cost", "--estimate", "--json"], flags].concat()).success();
    serde_json::from_str(&printed).expect("an estimate in JSON")
}

/// Returns a cell with both figures, and the percentage by which the estimate is off.
pub fn compare(section: &Section, what: &str, estimated: f64, measured: f64, decimals: usize) -> String {
    let percent = Some(100.0 * (estimated / measured - 1.0).abs());
    let error = section.target(&format!("{what}: error of the estimate, %"), Bound::AtMost(20.0), percent, 0);
    format!("{} / {}: {error}", cell(estimated, decimals), cell(measured, decimals))
}

pub fn run(options: &Options, section: &Section) {
    // The cases run at the same time, because they only count requests and together take little of the machine.
    let results = in_threads(CASES, |case| (case, run_once(options, case)));
    let row = |(case, (estimate, requests, seconds)): (Case, (Estimate, Requests, f64))| {
        let Case { records_per_second, flush_interval, writers, readers, has_keys } = case;
        let keyed = if has_keys { ", keyed" } else { "" };
        let name = format!("{records_per_second} KB/s every {flush_interval}{keyed}");
        let [writes, reads] = [requests.puts + requests.lists, requests.gets.requests + requests.heads];
        let dollars = requests.dollars / seconds * SECONDS_PER_MONTH;
        [
            count(records_per_second) + keyed,
            flush_interval.to_owned(),
            format!("{writers} + {readers}"),
            compare(section, &format!("{name}, writes"), estimate.writes_per_second, writes as f64 / seconds, 1),
            compare(section, &format!("{name}, reads"), estimate.reads_per_second, reads as f64 / seconds, 1),
            compare(section, &format!("{name}, dollars"), estimate.request_dollars_per_month, dollars, 0),
        ]
    };
    let headings =
        ["KB/s", "Flush interval", "Writers + readers", "PUTs and LISTs a second", "GETs and HEADs", "Dollars a month"];
    section.table(headings, results.into_iter().map(row));
}

fn run_once(options: &Options, case: Case) -> (Estimate, Requests, f64) {
    let deployment = Deployment::new(options, Store::proxied());
    let proxy = deployment.store.proxy();
    deployment.siltlog.create_topic(TOPIC, case.writers);
    proxy.model_s3(0);
    let serve = |roles| deployment.serve_with(&["--roles", roles, "--flush-interval", case.flush_interval]);
    let roles = |number| if number == 0 { "writer,reader,compactor" } else { "writer,reader" };
    let writers = Vec::from_iter((0..case.writers).map(|number| serve(roles(number))));
    let readers = Vec::from_iter((0..case.readers).map(|_| serve("reader")));

    let [warm_up, window] =
        [WARM_UP_SECONDS, options.seconds.unwrap_or(WINDOW_SECONDS)].map(|seconds| Duration::from_secs(seconds.into()));
    let until = Instant::now() + warm_up + window;
    let requests = std::thread::scope(|scope| {
        for address in writers.iter().map(Node::address) {
            scope.spawn(move || produce(address, case.records_per_second / case.writers, case.has_keys, until));
        }
        for address in readers.iter().map(Node::address) {
            scope.spawn(move || Connection::connect(address).follow(TOPIC, until));
        }
        std::thread::sleep(warm_up);
        proxy.clear();
        std::thread::sleep(window);
        Requests::counted_by(proxy)
    });
    eprintln!("{case:?}: {}", by_folder(proxy, window.as_secs_f64()));
    let [rate, size, writers, readers] =
        [case.records_per_second * RECORD_BYTES, RECORD_BYTES, case.writers, case.readers]
            .map(|number| number.to_string());
    let flags = [
        ["--rate", &rate],
        ["--record-size", &size],
        ["--retention", "14d"],
        ["--flush-interval", case.flush_interval],
        ["--writers", &writers],
        ["--readers", &readers],
    ];
    let flags = Vec::from_iter(flags.into_iter().flatten().chain((!case.has_keys).then_some("--no-repack")));
    (run_estimate(&deployment, &flags), requests, window.as_secs_f64())
}

fn produce(address: &str, records_per_second: u32, has_keys: bool, until: Instant) {
    let spacing = LINGER.max(Duration::from_secs(1) / records_per_second);
    let records = (f64::from(records_per_second) * spacing.as_secs_f64()).round() as usize;
    let (start, mut rng) = (Instant::now(), StdRng::seed_from_u64(1));
    let requests = (0..).map(|number| start + spacing * number).take_while(|due| *due < until).map(|due| {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let keys = (0..records).map(|number| has_keys.then(|| number.to_string()));
        vec![TopicBatches {
            topic: TOPIC,
            batches: vec![random_batch(keys, RECORD_BYTES as usize, now_ms(), &mut rng)],
        }]
    });
    Connection::connect(address).with_window(1000).produce(requests);
}
