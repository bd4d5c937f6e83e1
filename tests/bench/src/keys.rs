//! Keys: compacts one partition in which every key was written twice, in random order, beside Kafka's log cleaner.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use siltlog_rig::{Kafka, Store, Usage, wait_for};

use crate::connection::Connection;
use crate::deployment::{Deployment, Measurement};
use crate::kafka_cleaner;
use crate::options::{Options, Rig};
use crate::records::{now_ms, random_batch};
use crate::report::{Bound, MIB, Section, cell, median, ratio};
use crate::rounds::{alternate, samples_of, sync_disk};
use crate::testbed::{remove_topic, start_kafka};

const MEMORY_MIB: u32 = 256;
const VALUE_BYTES: usize = 16;
/// This makes batches of about 16 KiB, the Java producer's default.
const RECORDS_PER_BATCH: usize = 440;
/// The records are older than Kafka's default `segment.ms`, so that a record with the current time rolls the active
/// segment.
const AGE_MS: i64 = 8 * 24 * 3600 * 1000;
const TOPIC_CONFIG: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    // By default Kafka would delete records of this age, and stop with up to half of the log dirty.
    ("retention.ms", "-1"),
    ("min.cleanable.dirty.ratio", "0"),
    // Without a maximum lag, Siltlog leaves an extent alone when rewriting it would remove little.
    ("max.compaction.lag.ms", "3600000"),
];
const KAFKA_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Batches in which each key occurs twice.
pub struct DirtyLog {
    keys: u32,
    batches: Vec<Bytes>,
}

pub fn run(options: &Options, section: &Section) {
    let rigs = options.rigs_among(&[Rig::Kafka, Rig::Directory]);
    let kafka = rigs.contains(&Rig::Kafka).then(|| start_kafka(&["log.cleaner.backoff.ms=200"]));
    let topics = Cell::new(0);
    let round = |rig, log: &DirtyLog| {
        let topic = format!("keys{}", topics.replace(topics.get() + 1));
        let run = match (rig, &kafka) {
            (Rig::Kafka, Some(kafka)) => clean_on_kafka(kafka, &topic, log),
            _ => compact_on_directory(options, &topic, log),
        };
        eprintln!("{:.1} s, {:.1} CPU-s", run.seconds, run.usage.cpu_seconds);
        run
    };
    if kafka.is_some() {
        eprint!("warming Kafka up: ");
        round(Rig::Kafka, &DirtyLog::generate(options.keys / 10));
    }
    let log = DirtyLog::generate(options.keys);
    report(section, &log, &alternate(options.rounds, &rigs, |rig, _| round(rig, &log)));
}

impl DirtyLog {
    pub fn generate(keys: u32) -> Self {
        let (mut rng, timestamp_ms) = (StdRng::seed_from_u64(1), now_ms() - AGE_MS);
        let mut order: Vec<_> = (0..keys).chain(0..keys).collect();
        order.shuffle(&mut rng);
        let batch = |keys: &[u32]| {
            random_batch(keys.iter().map(|key| Some(format!("key-{key:08}"))), VALUE_BYTES, timestamp_ms, &mut rng)
        };
        Self { keys, batches: order.chunks(RECORDS_PER_BATCH).map(batch).collect() }
    }

    fn records(&self) -> i64 {
        2 * i64::from(self.keys)
    }

    pub fn load(&self, connection: &mut Connection, topic: &str) {
        connection.create_topics(&[topic], 1, &TOPIC_CONFIG);
        connection.append(topic, self.batches.iter().cloned());
    }

    fn assert_compacted(&self, connection: &mut Connection, topic: &str) {
        assert_eq!(
            connection.read_until(topic, self.records()).records,
            u64::from(self.keys),
            "records left, and keys"
        );
    }
}

fn compact_on_directory(options: &Options, topic: &str, log: &DirtyLog) -> Measurement {
    let deployment = Deployment::new(options, Store::directory());
    let node = deployment.serve();
    log.load(&mut Connection::connect(node.address()), topic);
    drop(node);
    deployment.compact_all();
    deployment.siltlog.run(&["topic", "alter", topic, "-c", "cleanup.policy=compact", "--yes"]).success();

    sync_disk();
    let run = deployment.compact(&["--memory", &format!("{MEMORY_MIB}MiB")]);

    let node = deployment.serve();
    log.assert_compacted(&mut Connection::connect(node.address()), topic);
    run
}

fn clean_on_kafka(kafka: &Kafka, topic: &str, log: &DirtyLog) -> Measurement {
    let mut connection = Connection::connect(kafka.address());
    log.load(&mut connection, topic);
    // The cleaner never touches the active segment, so one more record rolls it.
    connection.append(topic, [random_batch([Some("roll".to_owned())], 1, now_ms(), &mut StdRng::seed_from_u64(1))]);

    sync_disk();
    let cpu_before = kafka.usage().cpu_seconds;
    connection.set_config(topic, "cleanup.policy", "compact");
    let passes = wait_for("Kafka has cleaned the whole log", || {
        std::thread::sleep(KAFKA_POLL_INTERVAL);
        let passes = kafka_cleaner::passes(&kafka.log(), topic);
        (passes.last()?.end_offset >= log.records()).then_some(passes)
    });
    let after = kafka.usage();
    eprint!("{} passes, ", passes.len());

    log.assert_compacted(&mut connection, topic);
    remove_topic(kafka, topic);
    let usage = Usage { cpu_seconds: after.cpu_seconds - cpu_before, ..after };
    Measurement { seconds: passes.iter().map(|pass| pass.seconds).sum(), usage }
}

fn report(section: &Section, log: &DirtyLog, results: &[(Rig, Vec<Measurement>)]) {
    let dirty_mib = log.batches.iter().map(Bytes::len).sum::<usize>() as f64 / MIB;
    let median_of = |rig, figure: &dyn Fn(&Measurement) -> f64| median(samples_of(results, rig).iter().map(figure));
    let rate = |rig| median_of(rig, &|run| dirty_mib / run.seconds);
    let row = |&(rig, _): &(Rig, _)| {
        let peak_mib = median_of(rig, &|run| run.usage.peak_rss_bytes as f64 / MIB);
        let [over_kafka, peak] = match rig {
            Rig::Kafka => [cell(None, 0), cell(peak_mib, 0)],
            _ => [
                section.target("Rate over Kafka's", Bound::AtLeast(1.0), ratio(rate(rig), rate(Rig::Kafka)), 2),
                section.target("Peak RSS, MiB", Bound::AtMost(MEMORY_MIB.into()), peak_mib, 0),
            ],
        };
        let [seconds, cpu] = [median_of(rig, &|run| run.seconds), median_of(rig, &|run| run.usage.cpu_seconds)];
        [rig.label().to_owned(), cell(seconds, 1), cell(rate(rig), 1), over_kafka, cell(cpu, 1), peak]
    };
    section.table(["Rig", "Seconds", "MiB/s", "Over Kafka's", "CPU-s", "Peak RSS, MiB"], results.iter().map(row));
}
