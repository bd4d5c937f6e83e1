//! Seeded sequences of requests, valid and invalid, go to Siltlog and to a real Kafka broker, and the answers must be the
//! same but for what `intended.rs` lists.
//!
//! A seed plays each of the `scenes` once, on names of its own, so `SILTLOG_SEEDS=7..8` replays it alone.

/// A message with these fields set. One with a range, as in `reason[8..]`, is set only in those versions.
macro_rules! new {
    ($draw:expr, $kind:path { $($field:ident $([$versions:expr])?: $value:expr),* $(,)? }) => {{
        let mut message = <$kind>::default();
        $(if true $(&& $draw.is_in($versions))? {
            message.$field = $value;
        })*
        message
    }};
}

mod compare;
mod draw;
mod intended;
mod pair;
mod scenes;
mod stage;
pub mod tree;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use siltlog_rig::{Kafka, Siltlog, Store, Tool, heavy_turn, skipped_without};

use self::intended::INTENDED;
use self::pair::Pair;
use self::stage::{Stage, Tally};
use crate::BINARY;
use crate::wire::Wire;

const USUAL_SEEDS: std::ops::Range<u64> = 0..12;

/// Nothing may happen by the clock, since the two would do it at different moments.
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
fn siltlog_answers_as_kafka_does() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let seeds = std::env::var("SILTLOG_SEEDS").map_or(USUAL_SEEDS, |seeds| {
        let (first, end) = seeds.split_once("..").expect("SILTLOG_SEEDS reads like 100..900");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (_turn, store) = (heavy_turn(), Store::directory());
    let (kafka, node) = (Kafka::start(KAFKA_SETTINGS), Siltlog::new(BINARY, &store).serve(SILTLOG_FLAGS));
    let advertised = Wire::connect(node.address()).call(&ApiVersionsRequest::default(), 0).api_keys;
    let (mut pair, mut tally) = (Pair::new(kafka.address(), node.address(), &advertised), Tally::default());
    for seed in seeds.clone() {
        for (name, scene) in scenes::SEEDED.iter().chain(scenes::SCRIPTED.iter().filter(|_| seed == seeds.start)) {
            println!("seed {seed}, {name}");
            Stage::play(&mut pair, &mut tally, seed, name, *scene);
        }
    }
    println!("{} answers were compared", tally.sent.values().sum::<usize>());
    INTENDED.iter().for_each(|one| println!("{:6} × {}", tally.met.get(one.what).unwrap_or(&0), one.what));
    assert!(tally.faults.is_empty(), "the answers differ, as shown above: {:#?}", tally.faults);

    // A few seeds that are replayed cannot be expected to meet everything.
    if seeds.clone().count() >= USUAL_SEEDS.count() {
        let all = advertised.iter().flat_map(|api| (api.min_version..=api.max_version).map(|v| (api.api_key, v)));
        let unsent = all.filter(|one| !tally.sent.contains_key(one)).map(|(key, v)| (ApiKey::try_from(key), v));
        assert_eq!(Vec::from_iter(unsent), [], "these are advertised, so a scene must send them");
        let unmet = INTENDED.iter().map(|one| one.what).filter(|what| !tally.met.contains_key(what));
        assert_eq!(Vec::from_iter(unmet), [""; 0], "these are listed as intended, and were not met");
    }
}
