//! Repack: the CPU time that repacking takes, and the rate at which a consumer replays what has been repacked.

use siltlog_rig::{Store, java};
use siltlog_segment::Codec;

use crate::bulk::Throughput;
use crate::connection::Connection;
use crate::defaults::JVM_OPTIONS;
use crate::deployment::Deployment;
use crate::flights::{Batching, Flights, PARTITIONS, Producer};
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count, median, ratio};
use crate::rounds::{alternate, samples_of};
use crate::testbed::measure_driver;

const CODECS: [Codec; 4] = [Codec::None, Codec::Lz4, Codec::Zstd, Codec::Gzip];

/// One replay's figures.
struct Replay {
    records_per_second: f64,
    /// The server's CPU time for a million records.
    cpu_seconds: f64,
}

pub fn run(options: &Options, section: &Section) {
    let flights = Flights::read();
    let mut cases = Vec::from(CODECS.map(Batching::usual));
    cases.push(Batching { codec: Codec::Zstd, records: 3 });
    let loads = Vec::from_iter(cases.iter().map(|batching| (*batching, flights.load(*batching))));
    let results = alternate(options.rounds, &cases, |case, _| {
        let (_, load) = loads.iter().find(|(batching, _)| *batching == case).expect("each case has a load");
        let deployment = load.store(options, true);
        let usage = deployment.compact_all().usage;
        assert_eq!(deployment.repacked_bytes(), load.size_bytes(), "the pass did not repack everything");
        eprintln!("{:.2} CPU-s", usage.cpu_seconds);
        usage
    });
    let row = |batching: &Batching| {
        let samples = samples_of(&results, *batching);
        let cpu_seconds = median(samples.iter().map(|usage| usage.cpu_seconds));
        let rate = ratio(Some(flights.value_bytes() as f64 / MIB), cpu_seconds);
        [
            batching.codec_name(),
            count(batching.records as u64),
            cell(cpu_seconds, 2),
            section.target(&format!("{batching:?}: MiB repacked in a CPU-s"), Bound::AtLeast(60.0), rate, 0),
        ]
    };
    section.table(["Codec", "Records a batch", "CPU-s", "MiB of values for each CPU-s"], cases.iter().map(row));
}

pub fn run_replay(options: &Options, section: &Section) {
    let flights = Flights::read();
    let row = |batching: Batching| {
        let history = store_history(options, &flights, batching);
        let records = flights.records().len() as u64 * u64::from(options.replay_copies);
        let results = alternate(options.rounds, &[false, true], |repacks, round| {
            replay(&history, topic(repacks), records, round)
        });
        let medians = |figure: fn(&Replay) -> f64| {
            [false, true].map(|repacks| median(samples_of(&results, repacks).iter().map(figure)))
        };
        let [sealed, repacked] = medians(|replay| replay.records_per_second);
        let [sealed_cpu, repacked_cpu] = medians(|replay| replay.cpu_seconds);
        let what = format!("{}: records a second, repacked over sealed", batching.codec_name());
        [
            batching.codec_name(),
            cell(sealed, 0),
            cell(repacked, 0),
            section.target(&what, Bound::AtLeast(0.8), ratio(repacked, sealed), 2),
            cell(sealed_cpu, 2),
            cell(repacked_cpu, 2),
        ]
    };
    let headings = [
        "Codec",
        "Records a second, sealed",
        "Repacked",
        "Repacked over sealed",
        "Server CPU-s for a million, sealed",
        "Repacked",
    ];
    section.table(headings, CODECS.map(Batching::usual).map(row));
}

fn topic(repacks: bool) -> &'static str {
    if repacks { "repacked" } else { "sealed" }
}

/// Stores the same batches in a topic that is repacked and in one that is only sealed.
fn store_history<'a>(options: &'a Options, flights: &Flights, batching: Batching) -> Deployment<'a> {
    let deployment = Deployment::new(options, Store::proxied());
    let node = deployment.serve();
    let mut connection = Connection::connect(node.address());
    for repacks in [false, true] {
        connection.create_topics(&[topic(repacks)], PARTITIONS, &[("siltlog.repack", &repacks.to_string())]);
    }
    let (mut producer, mut produced_bytes) = (Producer::new(batching), 0);
    for _ in 0..options.replay_copies {
        let load = producer.load(flights.records());
        for repacks in [false, true] {
            load.send(&mut connection, topic(repacks));
        }
        produced_bytes += load.size_bytes();
    }
    drop(node);
    deployment.compact_all();
    assert_eq!(deployment.repacked_bytes(), produced_bytes, "exactly one of the topics must be repacked");
    deployment
}

fn replay(history: &Deployment<'_>, topic: &str, records: u64, round: u32) -> Replay {
    history.store.proxy().model_s3(round.into());
    let (node, mut driver) = (history.serve(), java(JVM_OPTIONS, "Flood"));
    driver.args(["consume", node.address(), topic, &records.to_string()]);
    let sample = measure_driver::<Throughput>(driver, || node.usage(), None);
    Replay {
        records_per_second: records as f64 / sample.figures.seconds,
        cpu_seconds: sample.usage.cpu_seconds * 1e6 / records as f64,
    }
}
