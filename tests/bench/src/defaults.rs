//! Defaults: the rates that one producer and one consumer of each library get on the S3 model, with default settings
//! and tuned.

use std::process::Command;

use siltlog_rig::{Store, franz_flood, java, python};

use crate::bulk::Throughput;
use crate::connection::Connection;
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::fill_topic;
use crate::report::{Chart, Section, cell, median};
use crate::rounds::{alternate, samples_of};
use crate::testbed::{PARTITIONS, measure_driver};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Library {
    Java,
    Librdkafka,
    /// librdkafka with idempotence switched on. Java and franz-go are idempotent by default.
    LibrdkafkaIdempotent,
    FranzGo,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Job {
    Produce,
    ProduceTuned,
    Consume,
}

type Case = (Library, u32, Job);

const LIBRARIES: [Library; 4] = [Library::Java, Library::Librdkafka, Library::LibrdkafkaIdempotent, Library::FranzGo];
const JOBS: [Job; 3] = [Job::Produce, Job::ProduceTuned, Job::Consume];
const LARGE_BATCHES: &str = "max.message.bytes=8388608";
const WARM_UP_SECONDS: u32 = 2;
pub const JVM_OPTIONS: &[&str] = &["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC"];

impl Library {
    fn label(self) -> &'static str {
        match self {
            Self::Java => "Java",
            Self::Librdkafka => "librdkafka",
            Self::LibrdkafkaIdempotent => "librdkafka, idempotent",
            Self::FranzGo => "franz-go",
        }
    }

    fn command(self) -> Command {
        match self {
            Self::Java => java(JVM_OPTIONS, "Flood"),
            Self::Librdkafka | Self::LibrdkafkaIdempotent => python("flood.py"),
            Self::FranzGo => franz_flood(),
        }
    }

    fn tuning(self) -> &'static [&'static str] {
        match self {
            Self::Java => &[
                "batch.size=4000000",
                "linger.ms=50",
                "max.request.size=8000000",
                "buffer.memory=268435456",
                "send.buffer.bytes=-1",
            ],
            Self::Librdkafka => &[],
            Self::LibrdkafkaIdempotent => {
                &["batch.size=8000000", "message.max.bytes=8000000", "linger.ms=100", "sticky.partitioning.linger.ms=0"]
            }
            Self::FranzGo => &[
                "ProducerBatchMaxBytes=4000000",
                "BrokerMaxWriteBytes=8100000",
                "MaxBufferedRecords=100000",
                "ProducerLinger=50ms",
            ],
        }
    }

    fn supports(self, job: Job) -> bool {
        !matches!((self, job), (Self::Librdkafka, Job::ProduceTuned) | (Self::LibrdkafkaIdempotent, Job::Consume))
    }
}

pub fn run(options: &Options, section: &Section) {
    let combinations = Vec::from_iter(LIBRARIES.iter().flat_map(|library| [(*library, 1), (*library, PARTITIONS)]));
    let cases = combinations.iter().flat_map(|&(library, count)| JOBS.map(|job| (library, count, job)));
    let cases = Vec::from_iter(cases.filter(|(library, _, job)| library.supports(*job)));
    let history = Deployment::new(options, Store::proxied());
    let node = history.serve();
    let store =
        |count| fill_topic(&mut Connection::connect(node.address()), &topic(count), count, options.replay_mib / 2);
    let records = [1, PARTITIONS].map(store);
    drop(node);
    history.compact_all();

    let results = alternate(options.rounds, &cases, |case @ (library, partitions, job), round| match job {
        Job::Consume => consume(&history, library, partitions, records[usize::from(partitions > 1)], round),
        Job::Produce | Job::ProduceTuned => produce(options, case, round),
    });
    let median_of = |case: Case, figure: fn(&(f64, f64)) -> f64| median(samples_of(&results, case).iter().map(figure));
    let rate = |case| median_of(case, |sample| sample.0);
    let row = |&(library, partitions): &(Library, u32)| {
        let [default, tuned, consumed] = JOBS.map(|job| cell(rate((library, partitions, job)), 1));
        let puts = cell(median_of((library, partitions, Job::Produce), |sample| sample.1), 1);
        [library.label().to_owned(), partitions.to_string(), default, puts, tuned, consumed]
    };
    let headings = ["Client", "Partitions", "Produces, MiB/s", "PUTs a second", "Tuned, MiB/s", "Replays, MiB/s"];
    section.table(headings, combinations.iter().map(row));
    let tuned = LIBRARIES.into_iter().filter(|library| library.supports(Job::ProduceTuned));
    let row = |library: Library| [library.label().to_owned(), format!("`{}`", library.tuning().join(" "))];
    section.table(["Client", &format!("Tuned, for a topic with `{LARGE_BATCHES}`")], tuned.map(row));
    let bars = combinations.iter().flat_map(|&(library, partitions)| {
        [(Job::Produce, "default"), (Job::ProduceTuned, "tuned")].map(|(job, settings)| {
            (
                format!("{}, {partitions}, {settings}", library.label()),
                rate((library, partitions, job)),
                job != Job::Produce,
            )
        })
    });
    section.chart(Chart::bars("defaults", "One producer to one partition and to 24, on the S3 model, MiB/s", bars));
}

fn topic(partitions: u32) -> String {
    format!("flood{partitions}")
}

/// Returns MiB a second and PUTs a second.
fn produce(options: &Options, (library, partitions, job): Case, round: u32) -> (f64, f64) {
    let deployment = Deployment::new(options, Store::proxied());
    deployment
        .siltlog
        .run(&["topic", "create", &topic(partitions), "-p", &partitions.to_string(), "-c", LARGE_BATCHES])
        .success();
    deployment.store.proxy().model_s3(round.into());
    let (node, mut driver) = (deployment.serve(), library.command());
    driver.args(["produce", node.address(), &topic(partitions)]);
    driver.args([WARM_UP_SECONDS, options.seconds.unwrap_or(5)].map(|seconds| seconds.to_string()));
    driver.args((library == Library::LibrdkafkaIdempotent).then_some("enable.idempotence=true"));
    if job == Job::ProduceTuned {
        driver.args(library.tuning());
    }
    let sample = measure_driver::<Throughput>(driver, || node.usage(), Some(deployment.store.proxy()));
    let puts = sample.requests.map_or(0, |requests| requests.puts);
    (sample.figures.mib_per_second(), puts as f64 / sample.figures.seconds)
}

fn consume(history: &Deployment<'_>, library: Library, partitions: u32, records: u64, round: u32) -> (f64, f64) {
    history.store.proxy().model_s3(round.into());
    let (node, mut driver) = (history.serve(), library.command());
    driver.args(["consume", node.address(), &topic(partitions), &records.to_string()]);
    (measure_driver::<Throughput>(driver, || node.usage(), None).figures.mib_per_second(), 0.0)
}
