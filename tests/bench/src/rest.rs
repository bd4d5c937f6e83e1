//! Rest: the bytes that the flights, sent uncompressed, take up in the bucket once they are sealed.

use std::fs;

use siltlog_rig::{Store, flights_json};

use crate::options::Options;
use crate::report::{Bound, MIB, Targets, cell, print_table};
use crate::subject::Subject;

const TOPIC: &str = "flights";
const PARTITIONS: u32 = 24;

pub fn run(options: &Options) {
    let flights = fs::read(flights_json()).expect("read the flights");
    let subject = Subject::new(options, Store::directory());
    subject.siltlog.create_topic(TOPIC, PARTITIONS);
    subject.produce_flights(TOPIC, &flights);
    let fresh_bytes = subject.store.size_bytes("");
    subject.compact_all();
    let sealed_bytes = subject.store.size_bytes("");

    println!("\n### Rest\n\nThe flights over {PARTITIONS} partitions, sent uncompressed. Every object is counted.");
    let over_produced = |bytes: u64| Some(bytes as f64 / flights.len() as f64);
    let row = |(what, bytes): (&str, u64)| {
        [what.to_owned(), cell(Some(bytes as f64 / MIB), 1), cell(over_produced(bytes), 3)]
    };
    let sizes = [
        ("Produced, as JSON Lines", flights.len() as u64),
        ("In the bucket, fresh", fresh_bytes),
        ("In the bucket, sealed", sealed_bytes),
    ];
    print_table(["Bytes", "MiB", "Over produced"], sizes.map(row));
    let mut targets = Targets::default();
    targets.check("Bytes at rest over bytes produced", Bound::AtMost(0.2), over_produced(sealed_bytes), 3);
    targets.print();
}
