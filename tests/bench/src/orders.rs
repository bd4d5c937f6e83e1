//! Orders: 3,000 keyed records a second of 1.5 KB over 24 partitions, timed from when each was due to its
//! acknowledgement.

use serde::Deserialize;
use siltlog_rig::{java, python};

use crate::options::{OrdersClient, Rig};
use crate::report::{Bound, Chart, Section, cell, median};
use crate::rounds::alternate;
use crate::testbed::{Sample, Testbed};

const SETTINGS: [&str; 2] = ["acks=all", "linger.ms=10"];

/// How long each round runs before it is measured.
const WARM_UP_SECONDS: u32 = 2;

/// How long each client runs on Kafka before the first round.
const KAFKA_WARM_UP_SECONDS: u32 = 6;

#[derive(Deserialize)]
struct Figures {
    p50_ms: f64,
    p99_ms: f64,
}

type Case = (OrdersClient, Rig);

pub fn run(testbed: &Testbed, section: &Section) {
    let options = testbed.options;
    let seconds_on = |rig| options.seconds.unwrap_or(if rig == Rig::S3Model { 15 } else { 5 });
    let rigs = options.rigs_among(&Rig::FOR_LATENCY);
    let cases: Vec<Case> = options.clients.iter().flat_map(|client| rigs.iter().map(|rig| (*client, *rig))).collect();
    for case in cases.iter().filter(|case| case.1 == Rig::Kafka) {
        eprint!("warming Kafka up: ");
        run_once(testbed, *case, 0, KAFKA_WARM_UP_SECONDS);
    }
    let results = alternate(options.rounds, &cases, |case, round| run_once(testbed, case, round, seconds_on(case.1)));

    let (mut rows, mut bars) = (Vec::new(), Vec::new());
    for ((client, rig), samples) in results {
        let (name, seconds) = (client.label(), f64::from(seconds_on(rig)));
        let p50_ms = median(samples.iter().map(|sample| sample.figures.p50_ms));
        let p99_ms = median(samples.iter().map(|sample| sample.figures.p99_ms));
        let puts = median(samples.iter().filter_map(|sample| Some(sample.requests?.puts as f64 / seconds)));
        let cpu = median(samples.iter().map(|sample| 100.0 * sample.usage.cpu_seconds / seconds));
        let target = |what, max, result, decimals| {
            section.target(&format!("S3 model, {name}: {what}"), Bound::AtMost(max), result, decimals)
        };
        let latencies =
            |max_p50, max_p99| [target("ack p50, ms", max_p50, p50_ms, 0), target("ack p99, ms", max_p99, p99_ms, 0)];
        let ([p50, p99], puts) = match (rig, client) {
            (Rig::S3Model, OrdersClient::Librdkafka) => {
                (latencies(175.0, 350.0), target("PUTs a second", 12.0, puts, 1))
            }
            (Rig::S3Model, _) => (latencies(250.0, 500.0), cell(puts, 1)),
            _ => ([cell(p50_ms, 0), cell(p99_ms, 0)], cell(puts, 1)),
        };
        rows.push([name.to_owned(), rig.label().to_owned(), p50, p99, puts, cell(cpu, 0)]);
        if rig == Rig::S3Model {
            bars.extend([(format!("{name}, p50"), p50_ms, true), (format!("{name}, p99"), p99_ms, true)]);
        }
    }
    section.table(["Client", "Rig", "Ack p50, ms", "Ack p99, ms", "PUTs a second", "Server, % of a core"], rows);
    section.chart(Chart::bars("orders", "Milliseconds to an acknowledgement, on the S3 model", bars));
}

fn run_once(testbed: &Testbed, (client, rig): Case, round: u32, seconds: u32) -> Sample<Figures> {
    testbed.measure(rig, round, |address, topic| {
        let mut driver = match client {
            // At this rate the optimising compiler would only take a core from the server.
            OrdersClient::Java => java(&["-Xms512m", "-Xmx512m", "-XX:TieredStopAtLevel=1"], "Orders"),
            OrdersClient::Librdkafka | OrdersClient::LibrdkafkaIdempotent => python("orders.py"),
        };
        driver.args([address, topic, &WARM_UP_SECONDS.to_string(), &seconds.to_string()]).args(SETTINGS);
        driver.arg(format!("enable.idempotence={}", client != OrdersClient::Librdkafka));
        driver
    })
}
