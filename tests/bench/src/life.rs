//! Life: the bytes written to the bucket for each byte produced, as records are stored, sealed and merged.

use std::fs;

use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_rig::{RequestKind, Store, flights_json};
use siltlog_segment::Codec;

use crate::connection::{Connection, TopicBatches};
use crate::deployment::{Deployment, SEGMENTS};
use crate::flights::{Batching, Flights, PARTITIONS, Producer};
use crate::options::Options;
use crate::records::keyless_batch;
use crate::report::{Bound, MIB, Section, cell};

const TOPIC: &str = "life";
const VALUE_BYTES: usize = 1024;
/// This makes 2 MiB a cycle over all the partitions.
const RECORDS_PER_BATCH: usize = 85;
/// The grace period is short, so that collection is part of the run. With none at all, the floor would overtake the
/// writer between cycles, and the writer would upload its next flush twice.
const GC_GRACE: &str = "3s";

/// Counts the bytes that are produced and PUT while a workload alternates between producing and compacting.
struct ByteCounter<'a> {
    deployment: Deployment<'a>,
    produced_bytes: u64,
    put_by_writer_bytes: u64,
    put_by_compactor_bytes: u64,
}

type RunCycles = fn(&mut ByteCounter<'_>, usize);

pub fn run(options: &Options, section: &Section) {
    let mut rows = Vec::new();
    let cases: [(_, RunCycles); 3] = [
        ("Incompressible", produce_incompressible),
        ("Flights", produce_flights),
        ("Flights, zstd", produce_compressed_flights),
    ];
    for (name, run_cycles) in cases {
        eprintln!("{name}: {} cycles", options.life_cycles);
        let deployment = Deployment::new(options, Store::proxied());
        deployment.siltlog.create_topic(TOPIC, PARTITIONS);
        let mut counter =
            ByteCounter { deployment, produced_bytes: 0, put_by_writer_bytes: 0, put_by_compactor_bytes: 0 };
        run_cycles(&mut counter, options.life_cycles as usize);
        counter.deployment.compact_all();
        counter.put_by_compactor_bytes += counter.take_put_bytes();

        let ByteCounter { deployment, produced_bytes, put_by_writer_bytes, put_by_compactor_bytes } = counter;
        let ratio = Some((put_by_writer_bytes + put_by_compactor_bytes) as f64 / produced_bytes as f64);
        let mib = |bytes: u64| cell(Some(bytes as f64 / MIB), 1);
        rows.push([
            name.to_owned(),
            mib(produced_bytes),
            mib(put_by_writer_bytes),
            mib(put_by_compactor_bytes),
            section.target(&format!("{name}: bytes written over bytes produced"), Bound::AtMost(4.0), ratio, 2),
            mib(deployment.store.size_bytes("")),
            deployment.store.list(SEGMENTS).len().to_string(),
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

impl ByteCounter<'_> {
    fn end_cycle(&mut self, produced_bytes: usize) {
        self.produced_bytes += produced_bytes as u64;
        self.put_by_writer_bytes += self.take_put_bytes();
        self.deployment.compact(&["--gc-grace", GC_GRACE]);
        self.put_by_compactor_bytes += self.take_put_bytes();
    }

    fn take_put_bytes(&self) -> u64 {
        let proxy = self.deployment.store.proxy();
        let bytes = proxy.totals(RequestKind::Put).bytes;
        proxy.clear();
        bytes
    }
}

fn produce_incompressible(counter: &mut ByteCounter<'_>, cycles: usize) {
    let node = counter.deployment.serve();
    let (mut connection, mut rng) = (Connection::connect(node.address()), StdRng::seed_from_u64(1));
    for _ in 0..cycles {
        let batches = (0..PARTITIONS).map(|_| keyless_batch(RECORDS_PER_BATCH, VALUE_BYTES, &mut rng)).collect();
        connection.produce([vec![TopicBatches { topic: TOPIC, batches }]]);
        counter.end_cycle(PARTITIONS as usize * RECORDS_PER_BATCH * VALUE_BYTES);
    }
}

fn produce_flights(counter: &mut ByteCounter<'_>, cycles: usize) {
    let flights = fs::read_to_string(flights_json()).expect("read the flights");
    let lines: Vec<_> = flights.split_inclusive('\n').collect();
    for share in lines.chunks(lines.len().div_ceil(cycles)).map(<[_]>::concat) {
        counter.deployment.produce_flights(TOPIC, share.as_bytes());
        counter.end_cycle(share.len());
    }
}

fn produce_compressed_flights(counter: &mut ByteCounter<'_>, cycles: usize) {
    let (node, flights) = (counter.deployment.serve(), Flights::read());
    let (mut connection, mut producer) =
        (Connection::connect(node.address()), Producer::new(Batching::usual(Codec::Zstd)));
    for share in flights.records().chunks(flights.records().len().div_ceil(cycles)) {
        let load = producer.load(share);
        // This changes nothing, but makes the node read the compactor's commits. Otherwise the cycle's first commit,
        // which holds most of its records, would lose its slot and be sent twice.
        connection.set_config(TOPIC, "siltlog.repack", "true");
        load.send(&mut connection, TOPIC);
        counter.end_cycle(load.size_bytes() as usize);
    }
}
