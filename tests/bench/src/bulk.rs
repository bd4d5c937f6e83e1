//! Bulk: 1 KiB incompressible records over 24 partitions, in large batches, as fast as they go.

use std::process::Command;

use serde::Deserialize;
use siltlog_rig::{Store, java};

use crate::connection::Connection;
use crate::deployment::Deployment;
use crate::options::{Options, Rig};
use crate::raw::put_objects;
use crate::records::BULK_VALUE_BYTES;
use crate::report::{Bound, Chart, GIB, MIB, Section, cell, median, ratio};
use crate::requests::Requests;
use crate::rounds::{alternate, samples_of, sync_disk};
use crate::testbed::{PARTITIONS, Testbed, measure_driver};

/// These settings make batches just under Kafka's default limit, in requests as large as the prebuilt ones.
const JAVA_SETTINGS: [&str; 6] = [
    "acks=all",
    "linger.ms=10",
    "batch.size=1000000",
    "max.request.size=4194304",
    "buffer.memory=67108864",
    // With the default of 128 KiB, the JDK copies the rest of a large request for each small write.
    "send.buffer.bytes=-1",
];

/// The most that each round sends before it is measured, to warm the client and the server.
const WARM_UP_MIB: u64 = 512;
/// This many raw PUTs at once have as many bytes in flight as the producers do.
const RAW_PUTS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Driver {
    /// Sends requests that Kafka's Java classes encoded beforehand, so that the server sets the rate.
    Prebuilt,
    /// The Java producer, which needs about two cores to itself to outrun a server.
    Java,
    /// Sends plain PUTs straight to MinIO, as a baseline.
    RawPuts,
}

type Case = (Driver, Rig);

const CASES: [Case; 6] = [
    (Driver::Prebuilt, Rig::Kafka),
    (Driver::Prebuilt, Rig::Directory),
    (Driver::Java, Rig::Kafka),
    (Driver::Java, Rig::Directory),
    (Driver::RawPuts, Rig::Minio),
    (Driver::Prebuilt, Rig::Minio),
];

/// The figures in a driver's last line: how many bytes of values it moved, and in what time.
#[derive(Deserialize)]
pub struct Throughput {
    pub seconds: f64,
    pub value_bytes: u64,
}

/// One round's figures. Raw PUTs have no server, and so no CPU time or memory.
struct Sample {
    mib_per_second: f64,
    cpu_seconds_per_gib: Option<f64>,
    peak_rss_mib: Option<f64>,
}

impl Throughput {
    pub fn mib_per_second(&self) -> f64 {
        self.value_bytes as f64 / MIB / self.seconds
    }
}

pub fn run(testbed: &Testbed, section: &Section) {
    let options = testbed.options;
    let cases = Vec::from_iter(CASES.into_iter().filter(|case| options.rigs.contains(&case.1)));
    if options.rigs.contains(&Rig::Kafka) {
        eprint!("warming Kafka up: ");
        run_once(testbed, CASES[0], 0);
    }
    report(section, &alternate(options.rounds, &cases, |case, round| run_once(testbed, case, round)));
    if options.rigs.contains(&Rig::S3Model) {
        report_cost(options, section);
    }
}

pub fn warm_up_mib(options: &Options) -> u64 {
    WARM_UP_MIB.min(mebibytes(options) / 4)
}

pub fn prebuilt(options: &Options, address: &str, topic: &str) -> Command {
    command(options, Driver::Prebuilt, address, topic, warm_up_mib(options))
}

pub fn mebibytes(options: &Options) -> u64 {
    ((options.gib * 1024.0) as u64).max(1)
}

fn command(options: &Options, driver: Driver, address: &str, topic: &str, warm_up_mib: u64) -> Command {
    let (client, settings) = if driver == Driver::Java { ("java", &JAVA_SETTINGS[..]) } else { ("prebuilt", &[][..]) };
    let numbers = [warm_up_mib, mebibytes(options), options.producers.into()];
    let mut command = java(&["-Xms1g", "-Xmx4g", "-XX:+UseParallelGC"], "Bulk");
    command.args([address, topic, client]).args(numbers.map(|number| number.to_string())).args(settings);
    command
}

fn run_once(testbed: &Testbed, (driver, rig): Case, round: u32) -> Sample {
    let warm_up_mib = warm_up_mib(testbed.options);
    if driver == Driver::RawPuts {
        let store = Store::minio();
        sync_disk();
        put_objects(&store, warm_up_mib, RAW_PUTS);
        let put = put_objects(&store, mebibytes(testbed.options), RAW_PUTS);
        let mib_per_second = put.bytes as f64 / MIB / put.seconds;
        eprintln!("{mib_per_second:.0} MiB/s");
        return Sample { mib_per_second, cpu_seconds_per_gib: None, peak_rss_mib: None };
    }
    let sample = testbed.measure::<Throughput>(rig, round, |address, topic| {
        command(testbed.options, driver, address, topic, warm_up_mib)
    });
    Sample {
        mib_per_second: sample.figures.mib_per_second(),
        cpu_seconds_per_gib: Some(sample.usage.cpu_seconds / (sample.figures.value_bytes as f64 / GIB)),
        peak_rss_mib: Some(sample.usage.peak_rss_bytes as f64 / MIB),
    }
}

fn report(section: &Section, results: &[(Case, Vec<Sample>)]) {
    type Figure = fn(&Sample) -> Option<f64>;
    let [rate, cpu, memory]: [Figure; 3] =
        [|sample| Some(sample.mib_per_second), |sample| sample.cpu_seconds_per_gib, |sample| sample.peak_rss_mib];
    let median_of = |case, figure: Figure| median(samples_of(results, case).iter().filter_map(figure));
    let names = |(driver, rig): Case| match driver {
        Driver::Prebuilt => ["Prebuilt", rig.label()],
        Driver::Java => ["Java", rig.label()],
        Driver::RawPuts => ["PUTs of 8 MiB", "MinIO alone"],
    };
    let row = |&(case, _): &(Case, _)| {
        let [driver, rig] = names(case).map(str::to_owned);
        [driver, rig, cell(median_of(case, rate), 0), cell(median_of(case, cpu), 2), cell(median_of(case, memory), 0)]
    };
    section.table(["Driver", "Rig", "MiB/s", "Server CPU-s per GiB", "Peak RSS, MiB"], results.iter().map(row));
    let bars = results.iter().map(|&(case, _)| {
        (names(case).join(": "), median_of(case, rate), case.1 != Rig::Kafka && case.0 != Driver::RawPuts)
    });
    section.chart(Chart::bars("bulk", "Bulk ingest, MiB/s", bars));

    let over_kafka = |driver| {
        let name = names((driver, Rig::Directory))[0];
        let target = |what, bound, figure| {
            let result = ratio(median_of((driver, Rig::Directory), figure), median_of((driver, Rig::Kafka), figure));
            section.target(&format!("Directory, {name}: {what} over Kafka's"), bound, result, 2)
        };
        [
            format!("{name}: directory over Kafka"),
            target("rate", Bound::AtLeast(1.0), rate),
            target("CPU", Bound::AtMost(0.75), cpu),
            target("memory", Bound::AtMost(0.25), memory),
        ]
    };
    section.table(["", "Rate", "CPU", "Memory"], [Driver::Prebuilt, Driver::Java].map(over_kafka));
    let (siltlog, raw) = ((Driver::Prebuilt, Rig::Minio), (Driver::RawPuts, Rig::Minio));
    let row = [
        section.target(
            "MinIO: rate over the raw PUT rate",
            Bound::AtLeast(0.7),
            ratio(median_of(siltlog, rate), median_of(raw, rate)),
            2,
        ),
        section.target(
            "MinIO: CPU-s per GB",
            Bound::AtMost(1.2),
            median_of(siltlog, cpu).map(|cpu| cpu * 1e9 / GIB),
            2,
        ),
    ];
    section.table(["On MinIO: rate over the raw rate", "CPU-s per GB"], [row]);
}

/// Reports the requests of ingest, sealing and one replay from a cold node. They are counts, so one round is enough.
fn report_cost(options: &Options, section: &Section) {
    const TOPIC: &str = "bulk";
    let deployment = Deployment::new(options, Store::proxied());
    let proxy = deployment.store.proxy();
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    proxy.model_s3(0);
    let node = deployment.serve();
    eprint!("ingest, sealing and replay on the S3 model: ");
    let driver = command(options, Driver::Prebuilt, node.address(), TOPIC, 0);
    let throughput: Throughput = measure_driver(driver, || node.usage(), Some(proxy)).figures;
    let take = || (Requests::counted_by(proxy), proxy.clear()).0;
    let ingest = (take(), throughput.seconds, node.usage().cpu_seconds);
    drop(node);
    let compacted = deployment.compact_all();
    let sealing = (take(), compacted.seconds, compacted.usage.cpu_seconds);
    let (node, start) = (deployment.serve(), std::time::Instant::now());
    let read = Connection::connect(node.address()).replay(&[TOPIC], PARTITIONS);
    assert_eq!(read.records * BULK_VALUE_BYTES as u64, throughput.value_bytes, "bytes read, and stored");
    let replay = (take(), start.elapsed().as_secs_f64(), node.usage().cpu_seconds);

    let gib = throughput.value_bytes as f64 / GIB;
    let steps = [("Ingest", ingest), ("Sealing and collecting", sealing), ("Replay", replay)];
    let rows = steps.map(|(step, (requests, seconds, cpu_seconds))| {
        let [puts, others] = [requests.puts, requests.all - requests.puts].map(|count| cell(count as f64 / gib, 0));
        let [rate, cpu] = [cell(gib * 1024.0 / seconds, 0), cell(cpu_seconds / gib, 2)];
        [step.to_owned(), rate, cpu, puts, others, cell(requests.dollars / gib, 5)]
    });
    let dollars = steps.iter().map(|(_, (requests, ..))| requests.dollars / gib).sum();
    let all = section.target("S3 model: $ per GiB, with sealing and a replay", Bound::AtMost(0.002), Some(dollars), 5);
    let total = ["All".to_owned(), String::new(), String::new(), String::new(), String::new(), all];
    let headings = ["On the S3 model", "MiB/s", "CPU-s per GiB", "PUTs per GiB", "Other requests", "Dollars per GiB"];
    section.table(headings, rows.into_iter().chain([total]));
}
