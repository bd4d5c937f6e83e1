//! Life: the bytes written to the bucket for each byte produced, as records are stored, sealed and merged.

use std::fs;

use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::{Kind, Store, flights_json};

use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{Bound, MIB, Targets, cell, print_table};
use crate::subject::{SEGMENTS, Subject};
use crate::wire::{Load, Wire};

const TOPIC: &str = "life";
const PARTITIONS: u32 = 24;
const VALUE_BYTES: usize = 1024;
/// 2 MiB a cycle over all partitions.
const RECORDS_PER_BATCH: usize = 85;

/// Produces and compacts by turns, and returns the bytes produced.
type Feed = fn(&Subject<'_>, usize) -> usize;

pub fn run(options: &Options) {
    let (mut rows, mut targets) = (Vec::new(), Targets::default());
    for (name, feed) in [("Incompressible", feed_incompressible as Feed), ("Flights", feed_flights)] {
        eprintln!("{name}: {} cycles", options.life_cycles);
        let subject = Subject::new(options, Store::proxied());
        subject.siltlog.create_topic(TOPIC, PARTITIONS);
        let produced_bytes = feed(&subject, options.life_cycles as usize) as f64;

        let written_bytes = subject.store.proxy().tally(Kind::Put).bytes as f64;
        let ratio = Some(written_bytes / produced_bytes);
        rows.push([
            name.to_owned(),
            cell(Some(produced_bytes / MIB), 1),
            cell(Some(written_bytes / MIB), 1),
            cell(ratio, 2),
            cell(Some(subject.store.size_bytes("") as f64 / MIB), 1),
            subject.store.list(SEGMENTS).len().to_string(),
        ]);
        targets.check(&format!("{name}: bytes written over bytes produced"), Bound::AtMost(4.0), ratio, 2);
    }

    let cycles = options.life_cycles;
    println!("\n### Life\n\n{cycles} cycles over {PARTITIONS} partitions, each ending in `compact --gc-grace 0s`.");
    let headings =
        ["Records", "Produced, MiB", "Written, MiB", "Written over produced", "At rest, MiB", "Segments left"];
    print_table(headings, rows);
    targets.print();
}

fn feed_incompressible(subject: &Subject<'_>, cycles: usize) -> usize {
    let node = subject.serve();
    let (mut wire, mut rng) = (Wire::connect(node.address()), StdRng::seed_from_u64(1));
    for _ in 0..cycles {
        let batches = (0..PARTITIONS).map(|_| keyless_batch(RECORDS_PER_BATCH, VALUE_BYTES, &mut rng)).collect();
        wire.produce([vec![Load { topic: TOPIC, batches }]]);
        subject.compact_all();
    }
    cycles * PARTITIONS as usize * RECORDS_PER_BATCH * VALUE_BYTES
}

fn feed_flights(subject: &Subject<'_>, cycles: usize) -> usize {
    let flights = fs::read_to_string(flights_json()).expect("read the flights");
    let lines: Vec<_> = flights.split_inclusive('\n').collect();
    for share in lines.chunks(lines.len().div_ceil(cycles)) {
        subject.produce_flights(TOPIC, share.concat().as_bytes());
        subject.compact_all();
    }
    flights.len()
}
