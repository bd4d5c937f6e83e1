//! Mirror: a topic of 1 KiB incompressible records is copied from Kafka to a directory, beside MirrorMaker 2 doing the
//! same through a node.

use std::time::{Duration, Instant};

use serde_json::Value;
use siltlog_rig::{ConnectWorker, Kafka, Process, Store, java, python};

use crate::deployment::Deployment;
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, median, ratio};
use crate::rounds::{alternate, samples_of, sync_disk};
use crate::testbed::{PARTITIONS, start_kafka};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Copier {
    Siltlog,
    MirrorMaker,
}

/// One copy, or the part of it that was measured.
struct Sample {
    records: u64,
    seconds: f64,
    /// The copier's own CPU time. That of Kafka, and of the node that MirrorMaker produces to, is not in it.
    cpu_seconds: f64,
    peak_rss_bytes: u64,
}

const TOPIC: &str = "bulk";
const TOPIC_MIB: u32 = 1024;
const VALUE_BYTES: f64 = 1024.0;
/// A faster poll would take CPU from MirrorMaker's node.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// MirrorMaker copies records and nothing else, in large batches, with a task for each core of the reference machine.
const MIRROR_MAKER_SETTINGS: &str = "
    clusters=kafka,siltlog
    kafka->siltlog.enabled=true
    kafka->siltlog.topics=bulk
    replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy
    emit.heartbeats.enabled=false
    emit.checkpoints.enabled=false
    emit.offset-syncs.enabled=false
    sync.topic.acls.enabled=false
    tasks.max=2
    siltlog.producer.batch.size=524288
    siltlog.producer.linger.ms=10
    siltlog.producer.buffer.memory=134217728
";

pub fn run(options: &Options, section: &Section) {
    let kafka = start_kafka(&[]);
    let partitions = format!("partitions={PARTITIONS}");
    Process::run(python("confluent.py").args(["create", kafka.address(), TOPIC, &partitions]), []).success();
    let mut fill = java(&["-Xmx1g"], "Bulk");
    Process::run(fill.args([kafka.address(), TOPIC, "prebuilt", "0", &TOPIC_MIB.to_string(), "2"]), []).success();
    // The first copy warms Kafka up, and counts the records.
    let records = copy_with_siltlog(options, &kafka).records;
    assert!(records as f64 * VALUE_BYTES / MIB >= f64::from(TOPIC_MIB), "the copy lacks records");

    let results = alternate(options.rounds, &[Copier::Siltlog, Copier::MirrorMaker], |copier, _| {
        sync_disk();
        let sample = match copier {
            Copier::Siltlog => copy_with_siltlog(options, &kafka),
            Copier::MirrorMaker => copy_with_mirror_maker(options, &kafka, records),
        };
        eprintln!("{} records in {:.1} s, {:.2} CPU-s", sample.records, sample.seconds, sample.cpu_seconds);
        sample
    });
    let figure = |copier, of: fn(&Sample) -> f64| median(samples_of(&results, copier).iter().map(of));
    let rate: fn(&Sample) -> f64 = |sample| sample.records as f64 * VALUE_BYTES / MIB / sample.seconds;
    let cpu: fn(&Sample) -> f64 = |sample| sample.cpu_seconds / (sample.records as f64 * VALUE_BYTES / 1e9);
    let memory: fn(&Sample) -> f64 = |sample| sample.peak_rss_bytes as f64 / MIB;
    let row = |label: &str, copier| {
        [label.into(), cell(figure(copier, rate), 0), cell(figure(copier, cpu), 2), cell(figure(copier, memory), 0)]
    };
    let over = |of| ratio(figure(Copier::Siltlog, of), figure(Copier::MirrorMaker, of));
    let ratios = [
        "Siltlog over MirrorMaker 2".into(),
        section.target("Rate over MirrorMaker 2's", Bound::AtLeast(2.0), over(rate), 2),
        section.target("CPU over MirrorMaker 2's", Bound::AtMost(0.25), over(cpu), 2),
        cell(over(memory), 2),
    ];
    let rows = [row("`siltlog mirror`", Copier::Siltlog), row("MirrorMaker 2", Copier::MirrorMaker), ratios];
    section.table(["Copier", "MiB/s", "CPU-s per GB", "Peak RSS, MiB"], rows);
}

/// Measures the whole command, from its start to its exit.
fn copy_with_siltlog(options: &Options, kafka: &Kafka) -> Sample {
    let deployment = Deployment::new(options, Store::directory());
    let run = deployment.measure(&["mirror", "--from", kafka.address(), "--topic", TOPIC]);
    let report = deployment.siltlog.run(&["topic", "describe", TOPIC, "--json"]).success();
    let records = total_offsets(&report.parse().expect("a report in JSON"));
    Sample {
        records,
        seconds: run.seconds,
        cpu_seconds: run.usage.cpu_seconds,
        peak_rss_bytes: run.usage.peak_rss_bytes,
    }
}

/// Measures from when a third of the records have arrived, which leaves out the JVM's start and most of its compiling.
fn copy_with_mirror_maker(options: &Options, kafka: &Kafka, records: u64) -> Sample {
    let deployment = Deployment::new(options, Store::directory());
    let node = deployment.serve_with(&["--roles", "writer,reader", "--group-initial-delay", "0s"]);
    let addresses =
        format!("kafka.bootstrap.servers={}\nsiltlog.bootstrap.servers={}", kafka.address(), node.address());
    let mut worker = ConnectWorker::production_mirror_maker(&format!("{addresses}{MIRROR_MAKER_SETTINGS}"));
    let [(first, began_at, before), (last, ended_at, after)] = [records / 3, records].map(|wanted| {
        let arrived = worker.wait_for("the records arrive", || {
            std::thread::sleep(POLL_INTERVAL);
            let report = node.http().get(&format!("/v1/topics/{TOPIC}")).body.parse().ok()?;
            Some(total_offsets(&report)).filter(|arrived| *arrived >= wanted)
        });
        (arrived, Instant::now(), worker.usage())
    });
    Sample {
        records: last - first,
        seconds: (ended_at - began_at).as_secs_f64(),
        cpu_seconds: after.cpu_seconds - before.cpu_seconds,
        peak_rss_bytes: after.peak_rss_bytes,
    }
}

fn total_offsets(topic: &Value) -> u64 {
    topic["partitions"].as_array().into_iter().flatten().filter_map(|partition| partition["end_offset"].as_u64()).sum()
}
