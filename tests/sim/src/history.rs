//! What clients were told and what they read, and what must hold of it. Each check runs as soon as it can.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use siltlog_metadata::TopicId;
use siltlog_writer::AppendError;

use crate::executor::Pid;

/// A topic's number and a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Part(pub u8, pub u32);

pub const PLAIN: [Part; 2] = [Part(1, 0), Part(1, 1)];
/// Compacted by key.
pub const KEYED: Part = Part(2, 0);
/// Trimmed, deleted and restored.
pub const FICKLE: Part = Part(3, 0);
/// Under a limit on its size.
pub const AGED: Part = Part(4, 0);
pub const PARTS: [Part; 5] = [PLAIN[0], PLAIN[1], KEYED, FICKLE, AGED];

/// One sending of a batch. Its records carry its number, so even an idempotent producer's resends can be told apart.
#[derive(Debug, Clone)]
pub struct Sending {
    pub part: Part,
    /// The first sending of the same batch.
    pub original: usize,
    /// Batches with the same line and partition must land in the order of their originals.
    pub line: u64,
    pub keys: Vec<u8>,
    pub size_bytes: usize,
    pub by: Pid,
}

/// A record: its sending, and its place in the batch.
pub type Mark = (usize, usize);

#[derive(Default)]
pub struct History {
    pub sendings: Vec<Sending>,
    unanswered: BTreeSet<usize>,
    /// Sendings of which the producer was told that nothing was stored.
    refused: BTreeSet<usize>,
    read: BTreeSet<usize>,
    /// Sendings of batches that were known by then to be stored.
    repeats: BTreeSet<usize>,
    /// Originals of which the producer was told that they are stored, and not where.
    vouched: BTreeSet<usize>,
    /// Each original's base offset, from an acknowledgement or a read.
    bases: BTreeMap<usize, i64>,
    /// The original and the place in it of each record that is known.
    offsets: BTreeMap<(Part, i64), Mark>,
    acknowledged_ends: BTreeMap<Part, i64>,
    /// Offsets of the compacted partition that a consumer passed without a record.
    gaps: BTreeSet<i64>,
    /// The furthest that anyone has asked to trim.
    pub trimmed_to: i64,
}

impl Part {
    pub fn topic(self) -> TopicId {
        u128::from(self.0).into()
    }
}

impl History {
    pub fn sent(&mut self, sending: Sending) -> usize {
        self.unanswered.insert(self.sendings.len());
        self.repeats.extend(self.bases.contains_key(&sending.original).then_some(self.sendings.len()));
        self.sendings.push(sending);
        self.sendings.len() - 1
    }

    pub fn answered(&mut self, id: usize, outcome: &Result<i64, AppendError>) {
        self.unanswered.remove(&id);
        let Sending { part, original, ref keys, .. } = self.sendings[id];
        match outcome {
            Ok(base_offset) => {
                let end = self.acknowledged_ends.entry(part).or_default();
                *end = (*end).max(base_offset + keys.len() as i64);
                self.lies_at(id, *base_offset);
            }
            Err(AppendError::OutcomeUnknown(_)) => {}
            Err(AppendError::OldDuplicate) => _ = self.vouched.insert(original),
            Err(error) => {
                let is_expected = match error {
                    AppendError::NoSuchTopic(_) => part == FICKLE,
                    AppendError::OutOfOrderSequence => original != id && !self.repeats.contains(&id),
                    error => matches!(error, AppendError::NotStored(_)),
                };
                assert!(is_expected, "batch {id} was refused for no good reason: {error}");
                assert!(!self.read.contains(&id), "a batch was refused and yet stored: {id}");
                self.refused.insert(id);
            }
        }
    }

    pub fn saw(&mut self, part: Part, offset: i64, (id, place): Mark) {
        assert_eq!(self.sendings[id].part, part, "a record is in another partition");
        assert!(!self.refused.contains(&id), "a batch was refused and yet stored: {id}");
        self.read.insert(id);
        self.lies_at(id, offset - place as i64);
    }

    pub fn passed_over(&mut self, part: Part, offsets: Range<i64>) {
        assert!(offsets.is_empty() || part == KEYED, "a consumer skipped offsets {offsets:?} of {part:?}");
        self.gaps.extend(offsets);
    }

    fn lies_at(&mut self, id: usize, base_offset: i64) {
        let Sending { part, original, ref keys, .. } = self.sendings[id];
        if let Some(known) = self.bases.insert(original, base_offset) {
            return assert_eq!(known, base_offset, "a batch is at two offsets: {original}");
        }
        for place in 0..keys.len() {
            let other = self.offsets.insert((part, base_offset + place as i64), (original, place));
            assert_eq!(other, None, "two records have one offset: {base_offset} of {part:?}");
        }
    }

    pub fn was_read(&self, id: usize) -> bool {
        self.read.contains(&id)
    }

    pub fn acknowledged_end(&self, part: Part) -> i64 {
        self.acknowledged_ends.get(&part).copied().unwrap_or(0)
    }

    /// Whether every sending has had its answer, but for those whose process has died.
    pub fn is_settled(&self) -> bool {
        self.unanswered.iter().all(|id| !self.sendings[*id].by.is_alive())
    }

    /// `stored` are the offsets that a reader with nothing but the bucket has just found in `part`.
    pub fn assert_complete(&self, part: Part, start_offset: i64, stored: &BTreeSet<i64>) {
        let trimmed_to = if part == FICKLE { self.trimmed_to } else { 0 };
        assert!(part == AGED || start_offset <= trimmed_to, "{part:?} was trimmed unasked");
        let is_lost = |original: &usize| self.sendings[*original].part == part && !self.bases.contains_key(original);
        assert!(!self.vouched.iter().any(is_lost), "a batch was taken for a repeat, and is not stored");
        let (mut lines, mut latest) = (BTreeMap::new(), BTreeMap::new());
        for (&(_, offset), &(original, place)) in self.offsets.range((part, 0)..(part, i64::MAX)) {
            let sending = &self.sendings[original];
            let before = lines.insert(sending.line, original);
            assert!(before <= Some(original), "a batch has overtaken another: {before:?} and {original}");
            latest.insert(sending.keys[place], offset);
            let is_due = part != KEYED && offset >= start_offset;
            assert!(!is_due || stored.contains(&offset), "a record is lost: {offset} of {part:?}");
        }
        for offset in latest.into_values().filter(|_| part == KEYED) {
            assert!(stored.contains(&offset), "a key's latest record is lost: {offset}");
            assert!(!self.gaps.contains(&offset), "a consumer skipped a key's latest record: {offset}");
        }
    }
}
