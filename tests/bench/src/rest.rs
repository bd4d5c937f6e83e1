//! Rest: the bytes that the flights, sent uncompressed, take up in the bucket once they are sealed.

use std::fs;

use siltlog_rig::{Store, flights_json};

use crate::deployment::Deployment;
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell};

const TOPIC: &str = "flights";
const PARTITIONS: u32 = 24;

pub fn run(options: &Options, section: &Section) {
    let flights = fs::read(flights_json()).expect("read the flights");
    let deployment = Deployment::new(options, Store::directory());
    deployment.siltlog.create_topic(TOPIC, PARTITIONS);
    deployment.produce_flights(TOPIC, &flights);
    let fresh_bytes = deployment.store.size_bytes("");
    deployment.compact_all();
    let sealed_bytes = deployment.store.size_bytes("");

    let [produced, fresh, sealed] = [flights.len() as u64, fresh_bytes, sealed_bytes].map(|bytes| bytes as f64 / MIB);
    let share = section.target("Bytes at rest over bytes produced", Bound::AtMost(0.2), Some(sealed / produced), 3);
    let row = [cell(produced, 1), cell(fresh, 1), cell(sealed, 1), share];
    section.table(["Produced, MiB", "In the bucket, fresh", "Sealed", "Sealed over produced"], [row]);
}
