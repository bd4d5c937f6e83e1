//! Lets `--resume` learn from the topic itself what an earlier run stored.
//!
//! Each run is an idempotent producer whose id is derived from its input, and it places records by their contents
//! alone. So the nth record that the input has for a partition always gets sequence n, and the commit that stores a
//! record also records how far the run has come. If a killed run's commit lands late, the same sequences keep its
//! records from being stored twice.

mod history;
mod replay;

use std::hash::{Hash, Hasher};

use siltlog_metadata::Topic;
use siltlog_segment::{BatchSequence, Record};
use siltlog_store::Host;
use siphasher::sip::SipHasher13;

pub use self::history::RunHistory;
pub use self::replay::Replay;

/// Hashes that tell one input from another. They go into producer ids, so their bits are part of the stored format.
#[derive(Clone, Copy)]
pub struct Fingerprint {
    /// The hash of the first input's name, unless that input is a pipe.
    name: Option<i64>,
    first_value: i64,
}

/// The producer id and epoch of a run of the command, which the runs that resume it share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId {
    producer_id: i64,
    epoch: i16,
}

/// How well a run's id matches an input, from worst to best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum InputMatch {
    SameName,
    SameFirstValue,
    Same,
}

/// A producer id has these three parts, from its highest bits down, and is never negative.
const NAME_BITS: u32 = 22;
const VALUE_BITS: u32 = 23;
const RANDOM_BITS: u32 = 18;
/// A run's epoch is random and at least this. Kafka's clients count their epochs from 0, so they are not taken for
/// runs.
const MIN_EPOCH: i16 = 0x4000;
const MAX_DRAWS: usize = 100;

impl Fingerprint {
    /// The flags are left out, so that an earlier run with other flags is found and the mismatch is reported.
    pub fn new(name: Option<&str>, first_value: &[u8]) -> Self {
        let hash = |bytes: &[u8], bits: u32| (SipHasher13::new().hash(bytes) >> (64 - bits)) as i64;
        Self { name: name.map(|name| hash(name.as_bytes(), NAME_BITS)), first_value: hash(first_value, VALUE_BITS) }
    }

    /// Picks an id for a new run, which the topic does not know yet.
    pub fn new_run_id(self, topic: &Topic, host: &Host) -> RunId {
        let prefix = (self.name.unwrap_or(0) << VALUE_BITS | self.first_value) << RANDOM_BITS;
        let producers = topic.partitions().flat_map(|(_, partition)| partition.producers());
        let ids = producers.filter_map(|producer| Some(producer.recent.last()?.producer_id));
        let taken = std::collections::BTreeSet::from_iter(ids.filter(|id| id >> RANDOM_BITS == prefix >> RANDOM_BITS));
        let mut draws = (0..MAX_DRAWS).map(|_| prefix | host.random() as i64 & ((1 << RANDOM_BITS) - 1));
        // After hundreds of thousands of runs with this fingerprint in one day, a run is still stored, though it cannot
        // be resumed.
        let producer_id = draws.find(|id| !taken.contains(id)).unwrap_or_else(|| host.random() as i64 & i64::MAX);
        RunId { producer_id, epoch: MIN_EPOCH | host.random() as i16 & (MIN_EPOCH - 1) }
    }

    fn input_match(self, run: RunId) -> Option<InputMatch> {
        let name = run.producer_id >> (VALUE_BITS + RANDOM_BITS);
        let first_value = run.producer_id >> RANDOM_BITS & ((1 << VALUE_BITS) - 1);
        match (name == self.name.unwrap_or(0), first_value == self.first_value) {
            _ if run.epoch < MIN_EPOCH => None,
            (true, true) => Some(InputMatch::Same),
            (false, true) => Some(InputMatch::SameFirstValue),
            (true, false) => self.name.map(|_| InputMatch::SameName),
            (false, false) => None,
        }
    }
}

impl RunId {
    /// Returns the sequence for a batch that follows `record_count` records of this run in its partition.
    pub fn sequence(self, record_count: u64) -> BatchSequence {
        BatchSequence {
            producer_id: self.producer_id,
            producer_epoch: self.epoch,
            base_sequence: record_count as i32 & i32::MAX,
        }
    }

    /// The partition on which records without keys begin, before it is reduced to the topic's count.
    pub fn first_keyless_partition(self) -> u64 {
        self.producer_id as u64
    }
}

impl From<BatchSequence> for RunId {
    fn from(sequence: BatchSequence) -> Self {
        Self { producer_id: sequence.producer_id, epoch: sequence.producer_epoch }
    }
}

/// Returns a digest of a record and its sequence. The timestamp is left out, since for most inputs it is the time of
/// the run.
fn digest(sequence: u64, record: &Record<'_>) -> u64 {
    let mut hasher = SipHasher13::new();
    (sequence, record.key, record.value).hash(&mut hasher);
    record.headers.iter().for_each(|header| (header.key, header.value).hash(&mut hasher));
    hasher.finish()
}
