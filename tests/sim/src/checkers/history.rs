//! Checks records outside transactions: what producers were told must agree with what consumers read. Each check runs
//! as soon as it can.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use siltlog_writer::AppendError;

use crate::executor::Pid;
use crate::topics::{COMPACTED, DELETABLE, Partition, SIZE_LIMITED};

/// One attempt to send a batch. Its records carry the attempt's id, so that even an idempotent producer's resends can
/// be told apart.
#[derive(Debug, Clone)]
pub struct SendAttempt {
    pub partition: Partition,
    /// The id of the first attempt to send the same batch. This is what identifies the batch.
    pub first_attempt: usize,
    /// Batches with the same ordering key and partition must be stored in the order of their first attempts.
    pub ordering_key: u64,
    /// The one-byte key of each record.
    pub keys: Vec<u8>,
    /// The number of bytes with which each record's value is padded.
    pub size_bytes: usize,
    /// The process that handles the attempt. If it dies, the attempt may never get a response.
    pub pid: Pid,
}

/// Identifies a record by the id of its attempt and its index in the batch.
pub type RecordId = (usize, usize);

/// Everything that producers have sent and been told, and everything that consumers have read.
#[derive(Default)]
pub struct History {
    /// Every attempt so far. An attempt's id is its index here.
    pub attempts: Vec<SendAttempt>,
    unanswered: BTreeSet<usize>,
    /// The attempts whose producer was told that nothing was stored.
    refused: BTreeSet<usize>,
    /// The attempts from which a consumer has read a record.
    read: BTreeSet<usize>,
    /// The attempts that were made when their batch was already known to be stored.
    repeats: BTreeSet<usize>,
    /// The batches whose producer was told that they are already stored, but not at which offset.
    reported_duplicates: BTreeSet<usize>,
    /// The base offset of each batch, as learnt from an acknowledgement or a read.
    base_offsets: BTreeMap<usize, i64>,
    /// The record at each known offset, identified by its batch's first attempt.
    offsets: BTreeMap<(Partition, i64), RecordId>,
    acknowledged_ends: BTreeMap<Partition, i64>,
    /// The offsets of the compacted partition that a consumer has passed without getting a record.
    gaps: BTreeSet<i64>,
    /// The greatest offset to which the operator has asked to trim `DELETABLE`.
    pub trimmed_to: i64,
}

impl History {
    /// Registers an attempt, and returns its id.
    pub fn on_send(&mut self, attempt: SendAttempt) -> usize {
        self.unanswered.insert(self.attempts.len());
        self.repeats.extend(self.base_offsets.contains_key(&attempt.first_attempt).then_some(self.attempts.len()));
        self.attempts.push(attempt);
        self.attempts.len() - 1
    }

    /// Checks the response to attempt `id`, which is a base offset or an error.
    pub fn on_response(&mut self, id: usize, outcome: &Result<i64, AppendError>) {
        self.unanswered.remove(&id);
        let SendAttempt { partition, first_attempt, ref keys, .. } = self.attempts[id];
        match outcome {
            Ok(base_offset) => {
                let end = self.acknowledged_ends.entry(partition).or_default();
                *end = (*end).max(base_offset + keys.len() as i64);
                self.note_stored_at(id, *base_offset);
            }
            Err(AppendError::OutcomeUnknown(_)) => {}
            Err(AppendError::AlreadyStored) => _ = self.reported_duplicates.insert(first_attempt),
            Err(error) => {
                let is_expected = match error {
                    AppendError::NoSuchTopic(_) => partition == DELETABLE,
                    AppendError::OutOfOrderSequence => first_attempt != id && !self.repeats.contains(&id),
                    error => matches!(error, AppendError::NotStored(_)),
                };
                assert!(is_expected, "batch {id} was refused for no good reason: {error}");
                assert!(!self.read.contains(&id), "a batch was refused and yet stored: {id}");
                self.refused.insert(id);
            }
        }
    }

    /// Checks a record that a consumer has read.
    pub fn on_read(&mut self, partition: Partition, offset: i64, (id, index): RecordId) {
        assert_eq!(self.attempts[id].partition, partition, "a record is in another partition");
        assert!(!self.refused.contains(&id), "a batch was refused and yet stored: {id}");
        self.read.insert(id);
        self.note_stored_at(id, offset - index as i64);
    }

    /// Checks that a consumer may skip these offsets, which only key compaction allows.
    pub fn on_skip(&mut self, partition: Partition, offsets: Range<i64>) {
        assert!(
            offsets.is_empty() || partition == COMPACTED,
            "a consumer skipped offsets {offsets:?} of {partition:?}"
        );
        self.gaps.extend(offsets);
    }

    /// Notes where an attempt's batch is stored. No batch may be in two places, and no two records in one.
    fn note_stored_at(&mut self, id: usize, base_offset: i64) {
        let SendAttempt { partition, first_attempt, ref keys, .. } = self.attempts[id];
        if let Some(known) = self.base_offsets.insert(first_attempt, base_offset) {
            return assert_eq!(known, base_offset, "a batch is at two offsets: {first_attempt}");
        }
        for index in 0..keys.len() {
            let other = self.offsets.insert((partition, base_offset + index as i64), (first_attempt, index));
            assert_eq!(other, None, "two records have one offset: {base_offset} of {partition:?}");
        }
    }

    /// The offsets before `end_offset` that are known to hold `key`.
    pub fn offsets_of_key(&self, partition: Partition, key: u8, end_offset: i64) -> BTreeSet<i64> {
        let known = self.offsets.range((partition, 0)..(partition, end_offset));
        known
            .filter(|(_, (id, index))| self.attempts[*id].keys[*index] == key)
            .map(|((_, offset), _)| *offset)
            .collect()
    }

    pub fn was_read(&self, id: usize) -> bool {
        self.read.contains(&id)
    }

    pub fn acknowledged_end(&self, partition: Partition) -> i64 {
        self.acknowledged_ends.get(&partition).copied().unwrap_or(0)
    }

    /// Whether every attempt has had a response, except for those whose process has died.
    pub fn all_answered(&self) -> bool {
        self.unanswered.iter().all(|id| !self.attempts[*id].pid.is_alive())
    }

    /// Asserts that no record of `partition` is lost or out of order. `stored` has the offsets that a process with
    /// nothing but the bucket has just read there.
    pub fn assert_complete(&self, partition: Partition, start_offset: i64, stored: &BTreeSet<i64>) {
        let trimmed_to = if partition == DELETABLE { self.trimmed_to } else { 0 };
        assert!(partition == SIZE_LIMITED || start_offset <= trimmed_to, "{partition:?} was trimmed unasked");
        let is_lost = |first_attempt: &usize| {
            self.attempts[*first_attempt].partition == partition && !self.base_offsets.contains_key(first_attempt)
        };
        assert!(!self.reported_duplicates.iter().any(is_lost), "a batch was taken for a repeat, and is not stored");
        let (mut last_by_ordering_key, mut latest_by_key) = (BTreeMap::new(), BTreeMap::new());
        for (&(_, offset), &(first_attempt, index)) in self.offsets.range((partition, 0)..(partition, i64::MAX)) {
            let attempt = &self.attempts[first_attempt];
            let before = last_by_ordering_key.insert(attempt.ordering_key, first_attempt);
            assert!(before <= Some(first_attempt), "a batch has overtaken another: {before:?} and {first_attempt}");
            latest_by_key.insert(attempt.keys[index], offset);
            let must_be_stored = partition != COMPACTED && offset >= start_offset;
            assert!(!must_be_stored || stored.contains(&offset), "a record is lost: {offset} of {partition:?}");
        }
        for offset in latest_by_key.into_values().filter(|_| partition == COMPACTED) {
            assert!(stored.contains(&offset), "a key's latest record is lost: {offset}");
            assert!(!self.gaps.contains(&offset), "a consumer skipped a key's latest record: {offset}");
        }
    }
}
