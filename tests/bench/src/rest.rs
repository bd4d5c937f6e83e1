//! Rest: the bytes that records take up in the bucket, with repacking and without.

use std::fs;

use siltlog_rig::{Store, mdn_json};
use siltlog_segment::Codec;

use crate::deployment::Deployment;
use crate::flights::{Batching, Flights};
use crate::options::Options;
use crate::report::{Bound, MIB, Section, cell, count};

const BATCH_RECORDS: [usize; 3] = [3, Batching::USUAL_RECORDS, 1000];
/// Nested JSON is compared with its lines in blocks of this size, each compressed at this level of zstd.
const BLOCK_BYTES: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 3;

pub fn run(options: &Options, section: &Section) {
    measure_flights(options, section);
    measure_nested_json(options, section);
}

fn measure_flights(options: &Options, section: &Section) {
    let flights = Flights::read();
    let value_bytes = flights.value_bytes() as f64;
    let row = |batching: Batching| {
        eprintln!("{batching:?}");
        let load = flights.load(batching);
        let produced = load.size_bytes() as f64;
        let [sealed, repacked] = [false, true].map(|repacks| load.bytes_at_rest(options, repacks) as f64);
        let what = format!("Flights, {batching:?}: bytes at rest over the values' bytes");
        [
            batching.codec_name(),
            count(batching.records as u64),
            cell(produced / value_bytes, 3),
            cell(sealed / value_bytes, 3),
            section.target(&what, Bound::AtMost(0.09), Some(repacked / value_bytes), 3),
            cell(sealed / produced, 2),
            cell(repacked / produced, 2),
        ]
    };
    let cases = Codec::ALL.into_iter().flat_map(|codec| BATCH_RECORDS.map(|records| Batching { codec, records }));
    let headings = [
        "Codec",
        "Records a batch",
        "Produced over values",
        "Sealed over values",
        "Repacked over values",
        "Sealed over produced",
        "Repacked over produced",
    ];
    section.table(headings, cases.map(row));
}

fn measure_nested_json(options: &Options, section: &Section) {
    let lines = fs::read(mdn_json()).expect("read MDN's data");
    let compress = |block| zstd::bulk::compress(block, ZSTD_LEVEL).expect("compress a block").len();
    let zstd_bytes = lines.chunks(BLOCK_BYTES).map(compress).sum::<usize>() as f64;
    let [sealed, repacked] = [false, true].map(|repacks| {
        let deployment = Deployment::new(options, Store::directory());
        let setting = format!("siltlog.repack={repacks}");
        deployment.siltlog.run(&["topic", "create", "features", "-p", "1", "-c", &setting]).success();
        deployment.siltlog.run_with_input(&["produce", "features"], lines.clone()).success();
        deployment.compact_all();
        deployment.store.size_bytes("") as f64
    });
    let share = Some(repacked / zstd_bytes);
    let share = section.target("Nested JSON: bytes at rest over zstd's", Bound::AtMost(0.8), share, 2);
    let [lines, zstd, sealed, repacked] =
        [lines.len() as f64, zstd_bytes, sealed, repacked].map(|bytes| cell(bytes / MIB, 2));
    let headings = ["Nested JSON, MiB", "With zstd", "Sealed", "Repacked", "Repacked over zstd"];
    section.table(headings, [[lines, zstd, sealed, repacked, share]]);
}
