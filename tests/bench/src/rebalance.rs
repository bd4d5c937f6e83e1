//! Rebalance: how long a group of 100 Java consumers takes to form, to take in one more member, and to lose it again.

use serde::Deserialize;
use siltlog_rig::java;

use crate::options::Rig;
use crate::report::{Section, cell, median};
use crate::rounds::alternate;
use crate::testbed::Testbed;

const MEMBERS: u32 = 100;
const PARTITIONS: u32 = 300;
const PROTOCOLS: [&str; 3] = ["eager", "cooperative", "consumer"];

#[derive(Deserialize)]
struct Figures {
    form_ms: f64,
    join_ms: f64,
    leave_ms: f64,
}

pub fn run(testbed: &Testbed, section: &Section) {
    let run_once = |(protocol, rig): (&str, Rig), round| {
        let driver = |address: &str, topic: &str| {
            let mut driver = java(&[], "Rebalance");
            driver.args([address, topic, topic, &MEMBERS.to_string(), protocol]);
            driver
        };
        testbed.measure_on::<Figures>(PARTITIONS, rig, round, driver).figures
    };
    let rigs = testbed.options.rigs_among(&Rig::FOR_LATENCY);
    let cases = Vec::from_iter(PROTOCOLS.into_iter().flat_map(|protocol| rigs.iter().map(move |rig| (protocol, *rig))));
    // Kafka is warmed up first, because its first group also creates its offsets topic.
    for case in cases.iter().filter(|case| case.1 == Rig::Kafka && case.0 != "cooperative") {
        eprint!("warming Kafka up: ");
        run_once(*case, 0);
    }
    let rows = alternate(testbed.options.rounds, &cases, run_once).into_iter().map(|((protocol, rig), samples)| {
        let seconds =
            |figure: fn(&Figures) -> f64| cell(median(samples.iter().map(|sample| figure(sample) / 1000.0)), 1);
        [
            protocol.into(),
            rig.label().into(),
            seconds(|sample| sample.form_ms),
            seconds(|sample| sample.join_ms),
            seconds(|sample| sample.leave_ms),
        ]
    });
    section.table(["Protocol", "Rig", "All join", "One more joins", "It leaves"], rows);
}
