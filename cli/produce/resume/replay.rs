//! Goes through the input beside what the earlier run stored, and makes sure that the two are the same.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, ensure};
use siltlog_segment::Record;

use super::history::{History, Stored};
use super::{Fingerprint, Likeness, RunId, digest};

pub struct Replay {
    history: History,
    pub run: RunId,
    has_same_name: bool,
    partitions: BTreeMap<u32, Progress>,
    /// How many of the stored records the input has not come to yet.
    awaited_count: u64,
    /// How many records the input has had that were stored.
    pub skipped_count: u64,
    /// How many of those retention or key compaction has removed, so that they could not be compared.
    pub unverified_count: u64,
}

struct Progress {
    stored: Stored,
    seen_count: u64,
    /// The sum for the stretch that is being compared.
    digest: u64,
}

const CHANGED: &str = "only what had not been stored may change, and the flags and the topic's partitions may not. If \
                       this input has had no run, leave out --resume";

impl Replay {
    /// `None` if it is certain that no run of this input has stored anything.
    pub fn begin(history: History, fingerprint: Fingerprint) -> Result<Option<Self>> {
        let Some((run, stored)) = history.find(fingerprint)? else { return Ok(None) };
        let awaited_count = stored.values().map(|stored| stored.record_count).sum();
        let partitions = stored.into_iter().map(|(index, stored)| (index, Progress::new(stored))).collect();
        let has_same_name = fingerprint.likeness(run) == Some(Likeness::Same);
        Ok(Some(Self { history, run, has_same_name, partitions, awaited_count, skipped_count: 0, unverified_count: 0 }))
    }

    /// Whether the input has had every stored record. Until then nothing may be sent, since it may yet prove to differ.
    pub fn is_complete(&self) -> bool {
        self.awaited_count == 0
    }

    /// Takes the input's next record, and says whether it is stored already.
    pub fn is_stored(&mut self, partition: u32, record: &Record<'_>) -> Result<bool> {
        let progress = match self.partitions.entry(partition) {
            Entry::Occupied(progress) => progress.into_mut(),
            // The manifest may have forgotten this partition, if the run last wrote to it a day before the others.
            Entry::Vacant(place) => {
                let stored = self.history.stored(self.run, partition)?;
                self.awaited_count += stored.record_count;
                place.insert(Progress::new(stored))
            }
        };
        let sequence = progress.seen_count;
        if sequence == progress.stored.record_count {
            return Ok(false);
        }
        progress.seen_count += 1;
        (self.awaited_count, self.skipped_count) = (self.awaited_count - 1, self.skipped_count + 1);
        let Some(stretch) = progress.stored.stretches.last().filter(|next| next.sequences.contains(&sequence)) else {
            // Another file that begins with the same value would have its records passed over, and so lost.
            ensure!(
                self.has_same_name,
                "a run that began with the same value read an input of another name, and the topic has lost the \
                 records that would tell whether it was this one; if it was, give it its old name"
            );
            self.unverified_count += 1;
            return Ok(true);
        };
        progress.digest = progress.digest.wrapping_add(digest(sequence, record));
        if stretch.sequences.end == progress.seen_count {
            let is_same = std::mem::take(&mut progress.digest) == stretch.digest;
            ensure!(is_same, "the records up to here are not those that the earlier run stored; {CHANGED}");
            progress.stored.stretches.pop();
        }
        Ok(true)
    }

    /// For an input that has ended, or has gone far past the stored records without having them all.
    pub fn mismatch(&self) -> anyhow::Error {
        anyhow::anyhow!("the input lacks {} of the records that the earlier run stored; {CHANGED}", self.awaited_count)
    }

    /// How many records the run has stored in each partition.
    pub fn record_counts(&self) -> impl Iterator<Item = (u32, u64)> {
        self.partitions.iter().map(|(index, progress)| (*index, progress.stored.record_count))
    }
}

impl Progress {
    fn new(stored: Stored) -> Self {
        Self { stored, seen_count: 0, digest: 0 }
    }
}
