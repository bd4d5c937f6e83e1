//! Compares the input with what the earlier run stored, record by record, and makes sure that the two are the same.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, ensure};
use siltlog_segment::Record;

use super::history::{RunHistory, StoredRecords};
use super::{Fingerprint, InputMatch, RunId, digest};

/// The comparison of the input with the run that is being resumed.
pub struct Replay {
    history: RunHistory,
    pub run: RunId,
    has_same_name: bool,
    partitions: BTreeMap<u32, PartitionReplay>,
    /// How many of the stored records the input has not come to yet.
    unmatched_count: u64,
    /// How many of the input's records have been skipped because they were stored.
    pub skipped_count: u64,
    /// How many of those retention or key compaction has removed, so that they could not be compared.
    pub unverified_count: u64,
}

/// How far the comparison has come in one partition.
struct PartitionReplay {
    stored: StoredRecords,
    seen_count: u64,
    /// The sum of the digests so far in the range that is being compared.
    digest: u64,
}

const CHANGED_INPUT_HINT: &str = "only what had not been stored may change, and the flags and the topic's partitions may not. If \
                       this input has had no run, leave out --resume";

impl Replay {
    /// Finds the run to resume. Returns `None` if it is certain that no run of this input has stored anything.
    pub fn begin(history: RunHistory, fingerprint: Fingerprint) -> Result<Option<Self>> {
        let Some((run, stored)) = history.find(fingerprint)? else { return Ok(None) };
        let unmatched_count = stored.values().map(|stored| stored.record_count).sum();
        let partitions = stored.into_iter().map(|(index, stored)| (index, PartitionReplay::new(stored))).collect();
        let has_same_name = fingerprint.input_match(run) == Some(InputMatch::Same);
        Ok(Some(Self {
            history,
            run,
            has_same_name,
            partitions,
            unmatched_count,
            skipped_count: 0,
            unverified_count: 0,
        }))
    }

    /// Whether the input has had every stored record. Until then nothing may be sent, since it may yet prove to differ.
    pub fn is_complete(&self) -> bool {
        self.unmatched_count == 0
    }

    /// Takes the input's next record, and says whether it is stored already.
    pub fn is_stored(&mut self, partition: u32, record: &Record<'_>) -> Result<bool> {
        let progress = match self.partitions.entry(partition) {
            Entry::Occupied(progress) => progress.into_mut(),
            // The manifest may have forgotten this partition, if the run last wrote to it a day before the others.
            Entry::Vacant(vacant) => {
                let stored = self.history.stored(self.run, partition)?;
                self.unmatched_count += stored.record_count;
                vacant.insert(PartitionReplay::new(stored))
            }
        };
        let sequence = progress.seen_count;
        if sequence == progress.stored.record_count {
            return Ok(false);
        }
        progress.seen_count += 1;
        (self.unmatched_count, self.skipped_count) = (self.unmatched_count - 1, self.skipped_count + 1);
        let Some(range) = progress.stored.ranges.last().filter(|next| next.sequences.contains(&sequence)) else {
            // The stored record is gone, so only the input's name can identify it. Another file that begins with the
            // same value would have its records skipped, and so lost.
            ensure!(
                self.has_same_name,
                "a run that began with the same value read an input of another name, and the topic has lost the \
                 records that would tell whether it was this one; if it was, give it its old name"
            );
            self.unverified_count += 1;
            return Ok(true);
        };
        progress.digest = progress.digest.wrapping_add(digest(sequence, record));
        if range.sequences.end == progress.seen_count {
            let is_same = std::mem::take(&mut progress.digest) == range.digest;
            ensure!(is_same, "the records up to here are not those that the earlier run stored; {CHANGED_INPUT_HINT}");
            progress.stored.ranges.pop();
        }
        Ok(true)
    }

    /// Returns the error for an input that has ended, or has gone far past the stored records, without having them all.
    pub fn mismatch(&self) -> anyhow::Error {
        anyhow::anyhow!(
            "the input lacks {} of the records that the earlier run stored; {CHANGED_INPUT_HINT}",
            self.unmatched_count
        )
    }

    /// How many records the run has stored in each partition.
    pub fn record_counts(&self) -> impl Iterator<Item = (u32, u64)> {
        self.partitions.iter().map(|(index, progress)| (*index, progress.stored.record_count))
    }
}

impl PartitionReplay {
    fn new(stored: StoredRecords) -> Self {
        Self { stored, seen_count: 0, digest: 0 }
    }
}
