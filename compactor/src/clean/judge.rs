//! Kafka's rules for which records a compacted topic keeps. No I/O.
//!
//! Aborted records supersede nothing, and go. A marker goes once nothing of its transaction is left: an answer's records and
//! its list of aborts come from one state, so no consumer can need it after that.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use siltlog_guards::LONGEST_SHUTDOWN_MS;
use siltlog_reader::Aborted;
use siltlog_segment::{BatchError, Placed, RecordKey, Thinned};
use siltlog_store::Now;

use super::keys::{KeyMap, Latest};

pub(super) struct Judge {
    pub keys: KeyMap,
    pub start_offset: i64,
    /// Every record before this is in `keys`, or was in an earlier pass's. Later ones are not touched.
    pub until_offset: i64,
    pub now: Now,
    pub delete_retention_ms: i64,
}

/// What a pass knows of transactions at the place that it has come to.
#[derive(Debug, Default, Clone)]
pub(super) struct Trail {
    /// Those that overlap the batches in hand.
    pub aborted: Aborted,
    /// The producers with a batch since their last marker: the offset of the latest, and whether one of them stays.
    unmarked: BTreeMap<i64, (i64, bool)>,
    /// The pass has gone by records without reading them, so any marker may have some.
    pub has_skipped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Kept,
    /// Keeping it a while longer misleads nobody.
    Superseded,
    /// A tombstone that has had its time, or a record that one stands for. If a pass left such a record, the key would
    /// come back when the tombstone went.
    Deleted,
}

/// What rewriting some batches would gain.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Gain {
    pub size_bytes: u64,
    pub is_needed: bool,
}

/// A compressed batch can have millions of records, so their hashes go into the map this many at a time.
const MAX_HASHED_KEYS: usize = 4096;

impl Trail {
    /// For batches that were only weighed.
    pub fn keep_from(&mut self, offset: i64) {
        self.unmarked.values_mut().for_each(|(latest, stays)| *stays |= *latest >= offset);
    }

    fn note(&mut self, placed: &Placed, stays: bool) {
        match placed.batch.transactor() {
            Some(producer_id) if placed.batch.is_marker() => drop(self.unmarked.remove(&producer_id)),
            Some(producer_id) => {
                let entry = self.unmarked.entry(producer_id).or_default();
                *entry = (placed.records_end_offset() - 1, entry.1 || stays);
            }
            None => {}
        }
    }
}

impl KeyMap {
    /// Takes the committed records within `offsets`. Returns the offset of the first that there was no room for.
    pub fn fill(
        &mut self,
        batches: &[Placed],
        aborted: &Aborted,
        offsets: std::ops::Range<i64>,
    ) -> Result<Option<i64>, BatchError> {
        // Hashing first and then touching the table lets the processor wait for many cache misses at once.
        let mut found = Vec::new();
        let within = batches.iter().filter(|one| one.base_offset < offsets.end && one.end_offset() > offsets.start);
        for placed in within.filter(|placed| !aborted.hides(placed)) {
            let full_at = placed.batch.visit_keys(|delta, record| {
                let offset = placed.base_offset + i64::from(delta);
                if let Some(key) = record.key.filter(|_| offsets.contains(&offset)) {
                    found.push((
                        self.hash(key),
                        Latest { offset, is_tombstone: record.is_tombstone },
                        record.timestamp_ms,
                    ));
                }
                let full_at = if found.len() < MAX_HASHED_KEYS { None } else { self.insert_all(&mut found) };
                full_at.map_or(ControlFlow::Continue(()), ControlFlow::Break)
            })?;
            if let Some(offset) = full_at.or_else(|| self.insert_all(&mut found)) {
                return Ok(Some(offset));
            }
        }
        Ok(None)
    }

    /// Empties `found`. Returns the offset of the first key that there was no room for.
    fn insert_all(&mut self, found: &mut Vec<(u128, Latest, i64)>) -> Option<i64> {
        for (hash, latest, timestamp_ms) in found.drain(..) {
            if !self.insert(hash, latest) {
                return Some(latest.offset);
            }
            self.max_timestamp_ms = self.max_timestamp_ms.max(Some(timestamp_ms));
        }
        None
    }
}

impl Judge {
    pub fn is_expired(&self, tombstones_since_ms: Option<i64>) -> bool {
        tombstones_since_ms
            .is_some_and(|since_ms| since_ms.saturating_add(self.delete_retention_ms) <= self.now.removal_ms)
    }

    pub fn is_future(&self, tombstones_since_ms: Option<i64>) -> bool {
        tombstones_since_ms.is_some_and(|since_ms| is_misdated(since_ms, self.now.stamp_ms))
    }

    pub fn weigh(&self, batches: &[Placed], trail: &mut Trail) -> Result<Gain, BatchError> {
        let mut gain = Gain::default();
        for placed in batches.iter().filter(|placed| placed.base_offset < self.until_offset) {
            if let Some(fate) = self.batch_fate(placed, trail) {
                gain.is_needed |= fate == Fate::Deleted && placed.records_end_offset() > self.start_offset;
                gain.size_bytes += if fate == Fate::Superseded { placed.batch.bytes().len() as u64 } else { 0 };
                trail.note(placed, fate == Fate::Kept);
                continue;
            }
            let since_ms = placed.tombstones_since_ms();
            let needs_mark = (since_ms.is_none() || self.is_future(since_ms)) && self.mark_ms(placed).is_some();
            let (mut removed, mut stays) = (0, false);
            placed.for_each_key(|offset, record| match self.fate(placed, offset, record) {
                _ if offset < self.start_offset => {}
                Fate::Kept => {
                    gain.is_needed |= needs_mark && record.is_tombstone;
                    stays = true;
                }
                Fate::Superseded => removed += 1,
                Fate::Deleted => gain.is_needed = true,
            })?;
            trail.note(placed, stays);
            let (size_bytes, count) = (placed.batch.bytes().len() as u64, placed.batch.record_count().max(1) as u64);
            gain.size_bytes += (size_bytes * removed).div_ceil(count);
        }
        Ok(gain)
    }

    pub fn thin(&self, batches: Vec<Placed>, trail: &mut Trail) -> Result<Vec<Placed>, BatchError> {
        let mut kept = Vec::with_capacity(batches.len());
        for placed in batches {
            let keep = |offset, record: RecordKey<'_>| self.fate(&placed, offset, record) == Fate::Kept;
            let thinned = match self.batch_fate(&placed, trail) {
                Some(Fate::Kept) if placed.base_offset < self.start_offset => {
                    placed.thin(None, |at, _| at >= self.start_offset)?
                }
                Some(Fate::Kept) => Thinned::Unchanged,
                Some(Fate::Superseded | Fate::Deleted) => Thinned::Emptied,
                None => placed.thin(self.mark_ms(&placed), keep)?,
            };
            trail.note(&placed, !matches!(thinned, Thinned::Emptied));
            match thinned {
                Thinned::Unchanged => kept.push(placed),
                Thinned::Changed(thinned) => kept.push(thinned),
                Thinned::Emptied => {}
            }
        }
        Ok(kept)
    }

    /// For markers and aborted batches, whose keys do not matter.
    fn batch_fate(&self, placed: &Placed, trail: &Trail) -> Option<Fate> {
        let (producer_id, abort) = (placed.batch.transactor()?, trail.aborted.of(placed));
        if !placed.batch.is_marker() {
            // They go in one pass with their marker, whose count of them would otherwise be wrong.
            let is_due = |marker_offset| marker_offset < self.until_offset && !trail.has_skipped;
            return abort.map(|abort| if is_due(abort.marker_offset) { Fate::Deleted } else { Fate::Kept });
        }
        let is_alone = !trail.has_skipped && trail.unmarked.get(&producer_id).is_none_or(|(_, stays)| !stays);
        Some(match is_alone && placed.base_offset < self.until_offset {
            false => Fate::Kept,
            true if abort.is_some() => Fate::Deleted,
            true => Fate::Superseded,
        })
    }

    /// A tombstone's time begins only when all that it deletes is gone, which a pass can say of whole batches alone.
    fn mark_ms(&self, placed: &Placed) -> Option<i64> {
        let since_ms = placed.tombstones_since_ms().filter(|since_ms| !is_misdated(*since_ms, self.now.stamp_ms));
        (placed.records_end_offset() <= self.until_offset).then_some(since_ms.unwrap_or(self.now.stamp_ms))
    }

    fn fate(&self, placed: &Placed, offset: i64, record: RecordKey<'_>) -> Fate {
        let is_expired = || self.is_expired(placed.tombstones_since_ms().or(self.mark_ms(placed)));
        if offset < self.start_offset || (record.is_tombstone && is_expired()) {
            return Fate::Deleted;
        }
        if offset >= self.until_offset {
            return Fate::Kept;
        }
        // A record with no key was written before the topic was compacted. Kafka drops those.
        let Some(key) = record.key else { return Fate::Superseded };
        match self.keys.get(self.keys.hash(key)).filter(|latest| latest.offset > offset) {
            None => Fate::Kept,
            Some(Latest { is_tombstone: true, .. }) => Fate::Deleted,
            Some(_) => Fate::Superseded,
        }
    }
}

/// Whether a wrong clock began a tombstone's wait, which then begins again. Within this margin it may be the present clock
/// that is behind, and whose correction would be believed at once.
pub(super) fn is_misdated(since_ms: i64, now_ms: i64) -> bool {
    since_ms > now_ms.saturating_add(LONGEST_SHUTDOWN_MS)
}
