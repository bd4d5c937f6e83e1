//! Sequencer: how many batches a second one thread can decide, encode and apply, with no store and no network.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use siltlog_manifest::chain::StoredCommit;
use siltlog_metadata::{
    BatchInfo, BlockInfo, Commit, CommitContext, CreateTopic, Epoch, ProducerEpoch, ProducerSequence, Request,
    SegmentInfo, Session, State, Submission, TopicId, decide,
};

use crate::options::Options;
use crate::report::{Bound, Section, cell, count, median};
use crate::rounds::alternate;

/// What each commit contains. Each writer has its share of the partitions, and one segment in each commit.
#[derive(Debug, Clone, Copy)]
struct CommitLoad {
    writers: u32,
    partitions: u32,
    /// How many producers have a batch for each partition in each commit.
    producers: u32,
    is_idempotent: bool,
}

/// These have the partition counts of the other workloads. The first makes small commits, and the others about reach
/// the target rate at ten commits a second.
const LOADS: [CommitLoad; 3] = [
    CommitLoad { writers: 8, partitions: 24, producers: 10, is_idempotent: true },
    CommitLoad { writers: 8, partitions: 24, producers: 2000, is_idempotent: true },
    CommitLoad { writers: 8, partitions: 2400, producers: 20, is_idempotent: true },
];
/// In these, every batch is an extent of its own, in a partition that is no longer in the processor's cache.
const SCATTERED_LOADS: [CommitLoad; 2] = [
    CommitLoad { writers: 64, partitions: 10_000, producers: 1, is_idempotent: false },
    CommitLoad { writers: 64, partitions: 10_000, producers: 1, is_idempotent: true },
];
/// The number of batches in a round. They make at most twice as many extents as a compactor lets pile up.
const BATCHES: u32 = 400_000;
const RECORDS_PER_BATCH: u32 = 10;

pub fn run(options: &Options, section: &Section) {
    let results = alternate(options.rounds, &[&LOADS[..], &SCATTERED_LOADS].concat(), |load, _| run_once(load));
    let rows = results.iter().map(|(load, samples)| {
        let [writers, partitions, batches] =
            [load.writers, load.partitions, load.partitions * load.producers].map(count);
        let (idempotent, kind) = if load.is_idempotent { ("yes", "idempotent") } else { ("no", "plain") };
        let what = format!("Batches a second, {batches} {kind} ones a commit in {partitions} partitions");
        let rate = section.target(&what, Bound::AtLeast(500_000.0), median(samples.iter().map(|sample| sample.0)), 0);
        [writers, partitions, batches, idempotent.to_owned(), rate, cell(samples[0].1, 0)]
    });
    let headings = ["Writers", "Partitions", "Batches a commit", "Idempotent", "Batches a second", "Bytes a batch"];
    section.table(headings, rows);
}

/// Returns the batches a second, and the size of the commits for each batch.
fn run_once(load: CommitLoad) -> (f64, f64) {
    let topic = TopicId::from(1);
    let create = Request::CreateTopic(CreateTopic {
        topic,
        name: "t".into(),
        partitions: load.partitions,
        config: BTreeMap::new(),
    });
    let mut state = State::default();
    commit(&mut state, &[submission(u32::MAX, 0, create)]);
    let commits = BATCHES / (load.partitions * load.producers);
    let (mut time, mut size_bytes) = (Duration::ZERO, 0);
    for number in 0..commits {
        let append = |writer| submission(writer, number, Request::AppendSegment(segment(load, topic, writer, number)));
        let submissions: Vec<_> = (0..load.writers).map(append).collect();
        let start = Instant::now();
        size_bytes += commit(&mut state, &submissions);
        time += start.elapsed();
    }
    let batches = commits * load.partitions * load.producers;
    let records: i64 =
        state.topic(topic).expect("the topic").partitions().map(|(_, partition)| partition.end_offset().0).sum();
    assert_eq!(records, i64::from(batches * RECORDS_PER_BATCH), "some batches were refused");
    let rate = f64::from(batches) / time.as_secs_f64();
    eprintln!("{rate:.0} batches a second");
    (rate, size_bytes as f64 / f64::from(batches))
}

/// Decides, encodes and applies one commit, and returns its size. The state before it is kept, as a node's readers keep
/// it, so nothing can be changed in place.
fn commit(state: &mut State, submissions: &[Submission]) -> usize {
    let before = state.clone();
    let decision = decide(state, submissions, CommitContext::new(1_800_000_000_000, 1000));
    let commit = Commit {
        id: (u128::from(before.last_commit()) + 1).into(),
        parent: before.last_commit(),
        slot: before.next_slot(),
        time_ms: 1_800_000_000_000,
        closes_volume: decision.closes_volume,
        facts: decision.facts,
        committer: None,
    };
    let stored = StoredCommit::encode(commit, before.format_level());
    stored.apply_to(state).expect("the facts apply");
    stored.envelope.len()
}

fn submission(writer: u32, number: u32, request: Request) -> Submission {
    let session = Session { id: u128::from(writer).into(), epoch: Epoch::ZERO };
    Submission { session, number: number.into(), request: Arc::new(request), inline_at: None, in_doubt: false }
}

fn segment(load: CommitLoad, topic: TopicId, writer: u32, number: u32) -> SegmentInfo {
    let batch = |partition, producer: u32| BatchInfo {
        topic,
        partition,
        size_bytes: 4000,
        record_count: RECORDS_PER_BATCH,
        min_timestamp_ms: 1_800_000_000_000,
        max_timestamp_ms: 1_800_000_000_010,
        ..BatchInfo::with_sequence(load.is_idempotent.then_some(ProducerSequence {
            producer_id: producer.into(),
            producer_epoch: ProducerEpoch::ZERO,
            first_sequence: (number * RECORDS_PER_BATCH) as i32,
            must_start_at_zero: false,
            transaction: None,
        }))
    };
    let partitions = (writer..load.partitions).step_by(load.writers as usize);
    let batches = partitions.flat_map(|partition| (0..load.producers).map(move |producer| batch(partition, producer)));
    let id = (u128::from(writer) << 64 | u128::from(number)).into();
    SegmentInfo { id, blocks: vec![BlockInfo { crc32c: 0, batches: batches.collect() }], keyed_appends: Vec::new() }
}
