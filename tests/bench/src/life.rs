//! Life: the bytes written to the bucket for each byte produced, as records are stored, sealed and merged.

use std::fs;

use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::{Kind, Store, flights_json};

use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{Bound, MIB, Section, cell};
use crate::subject::{SEGMENTS, Subject};
use crate::wire::{Load, Wire};

const TOPIC: &str = "life";
const PARTITIONS: u32 = 24;
const VALUE_BYTES: usize = 1024;
/// 2 MiB a cycle over all partitions.
const RECORDS_PER_BATCH: usize = 85;
/// Short, so that collection is part of the run. With none, the floor would overtake the writer between cycles, and it
/// would upload its next flush twice.
const GC_GRACE: &str = "3s";

/// Counts bytes as a workload produces and compacts by turns.
struct Ledger<'a> {
    subject: Subject<'a>,
    produced_bytes: u64,
    put_by_writer_bytes: u64,
    put_by_compactor_bytes: u64,
}

type Feed = fn(&mut Ledger<'_>, usize);

pub fn run(options: &Options, section: &Section) {
    let mut rows = Vec::new();
    for (name, feed) in [("Incompressible", feed_incompressible as Feed), ("Flights", feed_flights)] {
        eprintln!("{name}: {} cycles", options.life_cycles);
        let subject = Subject::new(options, Store::proxied());
        subject.siltlog.create_topic(TOPIC, PARTITIONS);
        let mut ledger = Ledger { subject, produced_bytes: 0, put_by_writer_bytes: 0, put_by_compactor_bytes: 0 };
        feed(&mut ledger, options.life_cycles as usize);
        ledger.subject.compact_all();
        ledger.put_by_compactor_bytes += ledger.take_put_bytes();

        let Ledger { subject, produced_bytes, put_by_writer_bytes, put_by_compactor_bytes } = ledger;
        let ratio = Some((put_by_writer_bytes + put_by_compactor_bytes) as f64 / produced_bytes as f64);
        let mib = |bytes: u64| cell(Some(bytes as f64 / MIB), 1);
        rows.push([
            name.to_owned(),
            mib(produced_bytes),
            mib(put_by_writer_bytes),
            mib(put_by_compactor_bytes),
            section.target(&format!("{name}: bytes written over bytes produced"), Bound::AtMost(4.0), ratio, 2),
            mib(subject.store.size_bytes("")),
            subject.store.list(SEGMENTS).len().to_string(),
        ]);
    }

    let headings = [
        "Records",
        "Produced, MiB",
        "Writer's PUTs, MiB",
        "Compactor's PUTs, MiB",
        "Written over produced",
        "At rest, MiB",
        "Segments left",
    ];
    section.table(headings, rows);
}

impl Ledger<'_> {
    fn end_cycle(&mut self, produced_bytes: usize) {
        self.produced_bytes += produced_bytes as u64;
        self.put_by_writer_bytes += self.take_put_bytes();
        self.subject.compact(&["--gc-grace", GC_GRACE]);
        self.put_by_compactor_bytes += self.take_put_bytes();
    }

    fn take_put_bytes(&self) -> u64 {
        let proxy = self.subject.store.proxy();
        let bytes = proxy.tally(Kind::Put).bytes;
        proxy.clear();
        bytes
    }
}

fn feed_incompressible(ledger: &mut Ledger<'_>, cycles: usize) {
    let node = ledger.subject.serve();
    let (mut wire, mut rng) = (Wire::connect(node.address()), StdRng::seed_from_u64(1));
    for _ in 0..cycles {
        let batches = (0..PARTITIONS).map(|_| keyless_batch(RECORDS_PER_BATCH, VALUE_BYTES, &mut rng)).collect();
        wire.produce([vec![Load { topic: TOPIC, batches }]]);
        ledger.end_cycle(PARTITIONS as usize * RECORDS_PER_BATCH * VALUE_BYTES);
    }
}

fn feed_flights(ledger: &mut Ledger<'_>, cycles: usize) {
    let flights = fs::read_to_string(flights_json()).expect("read the flights");
    let lines: Vec<_> = flights.split_inclusive('\n').collect();
    for share in lines.chunks(lines.len().div_ceil(cycles)).map(<[_]>::concat) {
        ledger.subject.produce_flights(TOPIC, share.as_bytes());
        ledger.end_cycle(share.len());
    }
}
