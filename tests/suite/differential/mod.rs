//! The differential test. It sends seeded sequences of valid and invalid requests to Siltlog and to a real Kafka
//! broker. The responses must be the same, except for the differences that `intended.rs` lists.
//!
//! Each seed runs every seeded scenario once, in a namespace of its own, so `SILTLOG_SEEDS=7..8` replays one seed
//! alone.

/// Builds a message with the given fields set. A field with a range, as in `reason[8..]`, is set only in those versions
/// of the API. The generator is evaluated only for such fields.
macro_rules! message {
    ($generator:expr, $kind:path { $($field:ident $([$versions:expr])?: $value:expr),* $(,)? }) => {{
        let mut message = <$kind>::default();
        $(if true $(&& $generator.version_in($versions))? {
            message.$field = $value;
        })*
        message
    }};
}

mod brokers;
mod compare;
mod generator;
mod harness;
mod intended;
mod scenarios;
pub mod tree;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use siltlog_rig::{Kafka, Siltlog, Store, Tool, heavy_test_lock, skipped_without};

use self::brokers::Brokers;
use self::harness::{Harness, Stats};
use self::intended::INTENDED;
use crate::BINARY;
use crate::wire::Wire;

const DEFAULT_SEEDS: std::ops::Range<u64> = 0..12;

/// These settings turn off or postpone whatever Kafka does on a timer, because the two brokers would do it at different
/// moments.
const KAFKA_SETTINGS: &[&str] = &[
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
    "controller.quorum.append.linger.ms=0",
    "group.coordinator.append.linger.ms=0",
    "group.initial.rebalance.delay.ms=0",
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.assignor.offload.enable=false",
    "group.consumer.session.timeout.ms=600000",
    "group.consumer.max.session.timeout.ms=600000",
    "log.initial.task.delay.ms=86400000",
    "log.cleaner.enable=false",
];
const SILTLOG_FLAGS: &[&str] =
    &["--roles", "writer,reader", "--group-initial-delay", "0s", "--group-session-timeout", "10m"];

#[test]
fn siltlog_responds_as_kafka_does() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let seeds = std::env::var("SILTLOG_SEEDS").map_or(DEFAULT_SEEDS, |seeds| {
        let (first, end) = seeds.split_once("..").expect("SILTLOG_SEEDS reads like 100..900");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let (kafka, node) = (Kafka::start(KAFKA_SETTINGS), Siltlog::new(BINARY, &store).serve(SILTLOG_FLAGS));
    let advertised = Wire::connect(node.address()).call(&ApiVersionsRequest::default(), 0).api_keys;
    let (mut brokers, mut stats) = (Brokers::new(kafka.address(), node.address(), &advertised), Stats::default());
    for seed in seeds.clone() {
        for (name, scenario) in
            scenarios::SEEDED.iter().chain(scenarios::SCRIPTED.iter().filter(|_| seed == seeds.start))
        {
            println!("seed {seed}, {name}");
            Harness::run(&mut brokers, &mut stats, seed, name, *scenario);
        }
    }
    println!("{} responses were compared", stats.sent.values().sum::<usize>());
    INTENDED.iter().for_each(|intended| {
        println!("{:6} × {}", stats.occurrences.get(intended.description).unwrap_or(&0), intended.description)
    });
    assert!(stats.unintended.is_empty(), "the responses differ, as shown above: {:#?}", stats.unintended);

    // A replay of a few seeds cannot be expected to cover every API version and every intended difference.
    if seeds.clone().count() >= DEFAULT_SEEDS.count() {
        let api_versions =
            advertised.iter().flat_map(|api| (api.min_version..=api.max_version).map(|v| (api.api_key, v)));
        let unsent = api_versions
            .filter(|api_version| !stats.sent.contains_key(api_version))
            .map(|(key, v)| (ApiKey::try_from(key), v));
        assert_eq!(Vec::from_iter(unsent), [], "these are advertised, so a scenario must send them");
        let unseen = INTENDED
            .iter()
            .map(|intended| intended.description)
            .filter(|description| !stats.occurrences.contains_key(description));
        assert_eq!(Vec::from_iter(unseen), [""; 0], "these are listed as intended, and never occurred");
    }
}
