//! HTTP: bulk's records as JSON Lines, beside the Kafka door of the same binary.

use std::time::Instant;

use rand::distr::Alphanumeric;
use rand::prelude::*;
use siltlog_rig::{Http, Store};

use crate::bulk::{self, Volume};
use crate::options::Options;
use crate::records::{BULK_RECORDS, BULK_VALUE_BYTES};
use crate::report::{Bound, GIB, MIB, Section, cell, median, ratio};
use crate::rounds::{alternate, in_threads, samples_of, settle_disk};
use crate::server::{PARTITIONS, observe};
use crate::subject::Subject;

const TOPIC: &str = "bulk";
/// As in one of the prebuilt requests.
const BATCHES: u32 = 4;
/// A connection has one request in flight, where a Kafka producer has five.
const CONNECTIONS_PER_PRODUCER: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Door {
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
    let doors = [Door::Kafka, Door::Text, Door::Base64, Door::Idempotent];
    let results = alternate(options.rounds, &doors, |door, _| run_once(options, door));
    let on = |door, figure: fn(&Sample) -> f64| median(samples_of(&results, door).iter().map(figure));
    let rate = |door| on(door, |one| one.mib_per_second);
    let row = |door| {
        let name = match door {
            Door::Kafka => "Kafka, prebuilt",
            Door::Text => "HTTP, text",
            Door::Base64 => "HTTP, base64",
            Door::Idempotent => "HTTP, text, with idempotency keys",
        };
        let share = ratio(rate(door), rate(Door::Kafka));
        let share = match door {
            Door::Kafka => String::new(),
            Door::Text => section.target("Rate over the Kafka door's", Bound::AtLeast(0.5), share, 2),
            _ => cell(share, 2),
        };
        let (cpu, memory) = (on(door, |one| one.cpu_seconds_per_gib), on(door, |one| one.peak_rss_mib));
        [name.to_owned(), cell(rate(door), 0), share, cell(cpu, 2), cell(memory, 0)]
    };
    section.table(["Door", "MiB/s", "Over Kafka's door", "Server CPU-s per GiB", "Peak RSS, MiB"], doors.map(row));
}

fn run_once(options: &Options, door: Door) -> Sample {
    let subject = Subject::new(options, Store::directory());
    subject.siltlog.create_topic(TOPIC, PARTITIONS);
    let node = subject.serve();
    settle_disk();
    let (volume, cpu_seconds) = if door == Door::Kafka {
        let seen = observe::<Volume>(bulk::prebuilt(options, node.address(), TOPIC), || node.usage(), None);
        (seen.figures, seen.usage.cpu_seconds)
    } else {
        let bodies = Vec::from_iter((0..PARTITIONS / BATCHES).map(|turn| body(door, turn * BATCHES)));
        let post = |label, mebibytes| {
            post_all(options, &node.http(), &bodies, (door == Door::Idempotent).then_some(label), mebibytes)
        };
        post("warm", bulk::warm_up_mib(options));
        let before = node.usage().cpu_seconds;
        (post("measured", bulk::mebibytes(options)), node.usage().cpu_seconds - before)
    };
    eprintln!("{:.0} MiB/s", volume.mib_per_second());
    Sample {
        mib_per_second: volume.mib_per_second(),
        cpu_seconds_per_gib: cpu_seconds / (volume.value_bytes as f64 / GIB),
        peak_rss_mib: node.usage().peak_rss_bytes as f64 / MIB,
    }
}

fn body(door: Door, first_partition: u32) -> String {
    let mut rng = StdRng::seed_from_u64(first_partition.into());
    let mut letters = |count| String::from_iter((&mut rng).sample_iter(Alphanumeric).take(count).map(char::from));
    let record = |index: usize| {
        let value = match door {
            // Four letters for each three bytes, and then the last byte.
            Door::Base64 => format!(r#""value_base64":"{}AA==""#, letters(BULK_VALUE_BYTES / 3 * 4)),
            _ => format!(r#""value":"{}""#, letters(BULK_VALUE_BYTES)),
        };
        format!("{{\"partition\":{},{value}}}\n", first_partition + index as u32 % BATCHES)
    };
    (0..BULK_RECORDS * BATCHES as usize).map(record).collect()
}

fn post_all(options: &Options, http: &Http, bodies: &[String], key: Option<&str>, mebibytes: u64) -> Volume {
    let connections = (options.producers * CONNECTIONS_PER_PRODUCER) as usize;
    let request_bytes = (BULK_RECORDS * BULK_VALUE_BYTES) as u64 * u64::from(BATCHES);
    let (requests, start) = ((mebibytes << 20).div_ceil(request_bytes), Instant::now());
    in_threads(0..connections, |first| {
        for number in (first..requests as usize).step_by(connections) {
            let http = key.map_or(http.clone(), |key| http.with("idempotency-key", &format!("{key}-{number}")));
            let answer = http.post(&format!("/v1/topics/{TOPIC}/records"), &bodies[number % bodies.len()]);
            assert_eq!(answer.status, 200, "{}", answer.body);
        }
    });
    Volume { seconds: start.elapsed().as_secs_f64(), value_bytes: requests * request_bytes }
}
