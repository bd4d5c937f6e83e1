//! HTTP: the bulk workload's records as JSON Lines, beside the Kafka API of the same binary.

use std::time::Instant;

use rand::distr::Alphanumeric;
use rand::prelude::*;
use siltlog_rig::{Http, Store};

use crate::bulk::{self, Throughput};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::{BULK_RECORDS, BULK_VALUE_BYTES};
use crate::report::{Bound, GIB, MIB, Section, cell, median, ratio};
use crate::rounds::{alternate, in_threads, samples_of, sync_disk};
use crate::testbed::{PARTITIONS, measure_driver};

const TOPIC: &str = "bulk";
/// The number of batches in a request, which is the same as in the bulk workload's prebuilt requests.
const BATCHES: u32 = 4;
/// An HTTP connection has one request in flight where a Kafka producer has five, so five connections stand for one
/// producer.
const CONNECTIONS_PER_PRODUCER: u32 = 5;

/// How the records are sent.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Api {
    Kafka,
    Text,
    Base64,
    Idempotent,
}

struct Sample {
    mib_per_second: f64,
    cpu_seconds_per_gib: f64,
    peak_rss_mib: f64,
}

pub fn run(options: &Options, section: &Section) {
    let apis = [Api::Kafka, Api::Text, Api::Base64, Api::Idempotent];
    let results = alternate(options.rounds, &apis, |api, _| run_once(options, api));
    let median_of = |api, figure: fn(&Sample) -> f64| median(samples_of(&results, api).iter().map(figure));
    let rate = |api| median_of(api, |sample| sample.mib_per_second);
    let row = |api| {
        let name = match api {
            Api::Kafka => "Kafka, prebuilt",
            Api::Text => "HTTP, text",
            Api::Base64 => "HTTP, base64",
            Api::Idempotent => "HTTP, text, with idempotency keys",
        };
        let share = ratio(rate(api), rate(Api::Kafka));
        let share = match api {
            Api::Kafka => String::new(),
            Api::Text => section.target("Rate over the Kafka API's", Bound::AtLeast(0.5), share, 2),
            _ => cell(share, 2),
        };
        let (cpu, memory) =
            (median_of(api, |sample| sample.cpu_seconds_per_gib), median_of(api, |sample| sample.peak_rss_mib));
        [name.to_owned(), cell(rate(api), 0), share, cell(cpu, 2), cell(memory, 0)]
    };
    section.table(["API", "MiB/s", "Over the Kafka API", "Server CPU-s per GiB", "Peak RSS, MiB"], apis.map(row));
}

fn run_once(options: &Options, api: Api) -> Sample {
    let deployment = Deployment::new(options, Store::directory());
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    let node = deployment.serve();
    sync_disk();
    let (throughput, cpu_seconds) = if api == Api::Kafka {
        let sample =
            measure_driver::<Throughput>(bulk::prebuilt(options, node.address(), TOPIC), || node.usage(), None);
        (sample.figures, sample.usage.cpu_seconds)
    } else {
        let bodies = Vec::from_iter((0..PARTITIONS / BATCHES).map(|index| body(api, index * BATCHES)));
        let post = |label, mebibytes| {
            post_all(options, &node.http(), &bodies, (api == Api::Idempotent).then_some(label), mebibytes)
        };
        post("warm", bulk::warm_up_mib(options));
        let before = node.usage().cpu_seconds;
        (post("measured", bulk::mebibytes(options)), node.usage().cpu_seconds - before)
    };
    eprintln!("{:.0} MiB/s", throughput.mib_per_second());
    Sample {
        mib_per_second: throughput.mib_per_second(),
        cpu_seconds_per_gib: cpu_seconds / (throughput.value_bytes as f64 / GIB),
        peak_rss_mib: node.usage().peak_rss_bytes as f64 / MIB,
    }
}

fn body(api: Api, first_partition: u32) -> String {
    let mut rng = StdRng::seed_from_u64(first_partition.into());
    let mut letters = |count| String::from_iter((&mut rng).sample_iter(Alphanumeric).take(count).map(char::from));
    let record = |index: usize| {
        let value = match api {
            // Base64 has four letters for every three bytes, and `AA==` supplies the last byte.
            Api::Base64 => format!(r#""value_base64":"{}AA==""#, letters(BULK_VALUE_BYTES / 3 * 4)),
            _ => format!(r#""value":"{}""#, letters(BULK_VALUE_BYTES)),
        };
        format!("{{\"partition\":{},{value}}}\n", first_partition + index as u32 % BATCHES)
    };
    (0..BULK_RECORDS * BATCHES as usize).map(record).collect()
}

fn post_all(options: &Options, http: &Http, bodies: &[String], key: Option<&str>, mebibytes: u64) -> Throughput {
    let connections = (options.producers * CONNECTIONS_PER_PRODUCER) as usize;
    let request_bytes = (BULK_RECORDS * BULK_VALUE_BYTES) as u64 * u64::from(BATCHES);
    let (requests, start) = ((mebibytes << 20).div_ceil(request_bytes), Instant::now());
    in_threads(0..connections, |first| {
        for number in (first..requests as usize).step_by(connections) {
            let http = key.map_or(http.clone(), |key| http.with_header("idempotency-key", &format!("{key}-{number}")));
            let response = http.post(&format!("/v1/topics/{TOPIC}/records"), &bodies[number % bodies.len()]);
            assert_eq!(response.status, 200, "{}", response.body);
        }
    });
    Throughput { seconds: start.elapsed().as_secs_f64(), value_bytes: requests * request_bytes }
}
