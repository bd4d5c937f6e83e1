//! Bulk: 1 KiB incompressible records over 24 partitions, in large batches, as fast as they go.

use serde::Deserialize;
use siltlog_rig::java;

use crate::options::{BulkClient, Rig};
use crate::report::{Bound, Targets, cell, median, print_table};
use crate::rounds::alternate;
use crate::server::{Lab, Sample};

/// Batches just under Kafka's default limit, in requests as large as the prebuilt ones.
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

#[derive(Deserialize)]
struct Figures {
    seconds: f64,
    value_bytes: u64,
}

struct Medians {
    mib_per_second: Option<f64>,
    cpu_seconds_per_gib: Option<f64>,
    peak_rss_mib: Option<f64>,
    puts_per_gib: Option<f64>,
    dollars_per_gib: Option<f64>,
}

pub fn run(lab: &Lab) {
    let options = lab.options;
    let mebibytes = ((options.gib * 1024.0) as u64).max(1);
    let (client, settings, description) = match options.bulk_client {
        BulkClient::Prebuilt => ("prebuilt", &[][..], "prebuilt 4 MB requests, five in flight, `acks=all`".to_owned()),
        BulkClient::Java => ("java", &JAVA_SETTINGS[..], format!("the Java client, `{}`", JAVA_SETTINGS.join(" "))),
    };
    let round = |rig, round| {
        lab.measure::<Figures>(rig, round, |address, topic| {
            let numbers = [WARM_UP_MIB.min(mebibytes / 4), mebibytes, options.producers.into()];
            let mut driver = java(&["-Xms1g", "-Xmx4g", "-XX:+UseParallelGC"], "Bulk");
            driver.args([address, topic, client]).args(numbers.map(|number| number.to_string())).args(settings);
            driver
        })
    };
    if options.rigs.contains(&Rig::Kafka) {
        eprint!("warming Kafka up: ");
        round(Rig::Kafka, 0);
    }
    let results = alternate(options.rounds, &options.rigs, round);
    let results: Vec<_> = results.iter().map(|(rig, samples)| (*rig, Medians::of(samples))).collect();

    println!("\n### Bulk\n\n{} GiB a round. Producers: {}, with {description}.", options.gib, options.producers);
    print_results(&results);
    print_targets(&results);
}

impl Medians {
    fn of(samples: &[Sample<Figures>]) -> Self {
        let gib = |sample: &Sample<Figures>| sample.figures.value_bytes as f64 / f64::from(1 << 30);
        let over = |figure: &dyn Fn(&Sample<Figures>) -> Option<f64>| median(samples.iter().filter_map(figure));
        Self {
            mib_per_second: over(&|sample| Some(gib(sample) * 1024.0 / sample.figures.seconds)),
            cpu_seconds_per_gib: over(&|sample| Some(sample.usage.cpu_seconds / gib(sample))),
            peak_rss_mib: over(&|sample| Some((sample.usage.peak_rss_bytes >> 20) as f64)),
            puts_per_gib: over(&|sample| Some(sample.requests?.puts as f64 / gib(sample))),
            dollars_per_gib: over(&|sample| Some(sample.requests?.dollars / gib(sample))),
        }
    }
}

fn print_results(results: &[(Rig, Medians)]) {
    let row = |(rig, medians): &(Rig, Medians)| {
        [
            rig.label().to_owned(),
            cell(medians.mib_per_second, 0),
            cell(medians.cpu_seconds_per_gib, 2),
            cell(medians.peak_rss_mib, 0),
            cell(medians.puts_per_gib, 0),
            cell(medians.dollars_per_gib, 5),
        ]
    };
    let headings = ["Rig", "MiB/s", "Server CPU-s per GiB", "Peak RSS, MiB", "PUTs per GiB", "Requests, $ per GiB"];
    print_table(headings, results.iter().map(row));
}

fn print_targets(results: &[(Rig, Medians)]) {
    type Figure = fn(&Medians) -> Option<f64>;
    let on = |rig, figure: Figure| figure(&results.iter().find(|result| result.0 == rig)?.1);
    let over_kafka = |figure| Some(on(Rig::Directory, figure)? / on(Rig::Kafka, figure)?);

    let mut targets = Targets::default();
    targets.check("Directory: rate over Kafka's", Bound::AtLeast(1.0), over_kafka(|m| m.mib_per_second), 2);
    targets.check("Directory: CPU over Kafka's", Bound::AtMost(0.75), over_kafka(|m| m.cpu_seconds_per_gib), 2);
    targets.check("Directory: memory over Kafka's", Bound::AtMost(0.25), over_kafka(|m| m.peak_rss_mib), 2);
    let cpu_seconds_per_gb = on(Rig::Minio, |m| Some(m.cpu_seconds_per_gib? * 1e9 / f64::from(1 << 30)));
    targets.check("MinIO: CPU-s per GB", Bound::AtMost(1.2), cpu_seconds_per_gb, 2);
    let dollars = on(Rig::S3Model, |m| m.dollars_per_gib);
    targets.check("S3 model: $ per GiB ingested, before sealing and replay", Bound::AtMost(0.002), dollars, 5);
    targets.print();
}
