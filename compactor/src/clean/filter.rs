//! Kafka's rules for which records a compacted topic keeps. This file does no I/O.
//!
//! Aborted records supersede nothing, and are removed. A transaction marker is removed once nothing of its transaction
//! is left. A fetch's records and its list of aborts come from one state, so no consumer can need the marker after
//! that.

use std::collections::BTreeMap;

use siltlog_guards::LONGEST_SHUTDOWN_MS;
use siltlog_metadata::Offset;
use siltlog_reader::AbortedTransactions;
use siltlog_segment::{BatchError, FilterOutcome, PlacedBatch, RecordKey};
use siltlog_store::Now;

use super::offset_map::{LatestRecord, OffsetMap};

/// Decides which records one scan of a partition keeps.
pub(super) struct RecordFilter {
    pub offset_map: OffsetMap,
    /// The partition's start offset. Records before it are removed.
    pub start_offset: Offset,
    /// Every record before this offset is in `offset_map`, or was in an earlier one. Later records are not touched.
    pub until_offset: Offset,
    pub now: Now,
    pub delete_retention_ms: i64,
}

/// What the cleaner knows about transactions at the point that its scan has reached, like Kafka's
/// `CleanedTransactionMetadata`.
#[derive(Debug, Default, Clone)]
pub(super) struct CleanedTransactions {
    /// The aborted transactions that overlap the current batches.
    pub aborted: AbortedTransactions,
    /// For each producer with a batch since its last marker: the last offset of those batches, and whether any of them
    /// is kept.
    ongoing: BTreeMap<i64, (Offset, bool)>,
    /// Whether the scan has skipped records without reading them, so that any marker may still have some.
    pub has_skipped: bool,
}

/// What becomes of a record or a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Disposition {
    Kept,
    /// It may be removed, but keeping it a while longer misleads nobody.
    Superseded,
    /// It must be removed, as with an expired tombstone or a record that a tombstone deletes. If the cleaner left such
    /// a record, the key would come back when the tombstone went.
    Deleted,
}

/// What rewriting some batches would gain.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Savings {
    pub size_bytes: u64,
    /// Whether the batches are to be rewritten.
    pub needs_rewrite: bool,
}

impl CleanedTransactions {
    /// Counts every batch from `offset` on as kept, because those batches were examined but not rewritten.
    pub fn keep_from(&mut self, offset: Offset) {
        self.ongoing.values_mut().for_each(|(latest, is_kept)| *is_kept |= *latest >= offset);
    }

    /// Records that the scan has passed this batch, and whether any of it is kept.
    fn observe(&mut self, placed: &PlacedBatch, is_kept: bool) {
        match placed.batch.transactional_producer_id() {
            Some(producer_id) if placed.batch.is_marker() => drop(self.ongoing.remove(&producer_id)),
            Some(producer_id) => {
                let entry = self.ongoing.entry(producer_id).or_default();
                *entry = (placed.records_end_offset() - 1, entry.1 || is_kept);
            }
            None => {}
        }
    }
}

impl RecordFilter {
    /// Whether tombstones whose retention began at this time have outlasted `delete.retention.ms`.
    pub fn is_expired(&self, tombstones_since_ms: Option<i64>) -> bool {
        tombstones_since_ms
            .is_some_and(|since_ms| since_ms.saturating_add(self.delete_retention_ms) <= self.now.removal_ms)
    }

    /// Whether a wrong clock began the tombstones' retention, so that it has to begin again.
    pub fn is_future(&self, tombstones_since_ms: Option<i64>) -> bool {
        tombstones_since_ms.is_some_and(|since_ms| is_misdated(since_ms, self.now.stamp_ms))
    }

    /// Works out what [`Self::filter`] would gain on these batches, without rewriting them.
    pub fn estimate_savings(
        &self,
        batches: &[PlacedBatch],
        transactions: &mut CleanedTransactions,
    ) -> Result<Savings, BatchError> {
        let mut savings = Savings::default();
        for placed in batches.iter().filter(|placed| placed.base_offset < self.until_offset) {
            if let Some(disposition) = self.batch_disposition(placed, transactions) {
                savings.needs_rewrite |=
                    disposition == Disposition::Deleted && placed.records_end_offset() > self.start_offset;
                savings.size_bytes +=
                    if disposition == Disposition::Superseded { placed.batch.produced_bytes() as u64 } else { 0 };
                transactions.observe(placed, disposition == Disposition::Kept);
                continue;
            }
            let since_ms = placed.tombstones_since_ms();
            let must_start_retention =
                (since_ms.is_none() || self.is_future(since_ms)) && self.tombstone_retention_start_ms(placed).is_some();
            let (mut removed, mut is_kept) = (0, false);
            placed.for_each_key(|offset, record| match self.record_disposition(placed, offset, record) {
                _ if offset < self.start_offset => {}
                Disposition::Kept => {
                    savings.needs_rewrite |= must_start_retention && record.is_tombstone;
                    is_kept = true;
                }
                Disposition::Superseded => removed += 1,
                Disposition::Deleted => savings.needs_rewrite = true,
            })?;
            transactions.observe(placed, is_kept);
            let (size_bytes, count) = (placed.batch.produced_bytes() as u64, placed.batch.record_count().max(1) as u64);
            savings.size_bytes += (size_bytes * removed).div_ceil(count);
        }
        Ok(savings)
    }

    /// Returns the batches without the records that are to be removed.
    pub fn filter(
        &self,
        batches: Vec<PlacedBatch>,
        transactions: &mut CleanedTransactions,
    ) -> Result<Vec<PlacedBatch>, BatchError> {
        let mut kept = Vec::with_capacity(batches.len());
        for placed in batches {
            let keep =
                |offset, record: RecordKey<'_>| self.record_disposition(&placed, offset, record) == Disposition::Kept;
            let thinned = match self.batch_disposition(&placed, transactions) {
                Some(Disposition::Kept) if placed.base_offset < self.start_offset => {
                    placed.filter_records(None, |at, _| at >= self.start_offset)?
                }
                Some(Disposition::Kept) => FilterOutcome::Unchanged,
                Some(Disposition::Superseded | Disposition::Deleted) => FilterOutcome::Emptied,
                None => placed.filter_records(self.tombstone_retention_start_ms(&placed), keep)?,
            };
            transactions.observe(&placed, !matches!(thinned, FilterOutcome::Emptied));
            match thinned {
                FilterOutcome::Unchanged => kept.push(placed),
                FilterOutcome::Changed(thinned) => kept.push(thinned),
                FilterOutcome::Emptied => {}
            }
        }
        Ok(kept)
    }

    /// Decides a whole batch if it is a marker or aborted, since its keys do not matter then. Returns `None` for any
    /// other.
    fn batch_disposition(&self, placed: &PlacedBatch, transactions: &CleanedTransactions) -> Option<Disposition> {
        let (producer_id, abort) = (placed.batch.transactional_producer_id()?, transactions.aborted.abort_of(placed));
        if !placed.batch.is_marker() {
            // Aborted batches are removed in the same scan as their marker, whose count of them would otherwise be
            // wrong.
            let is_due = |marker_offset| marker_offset < self.until_offset && !transactions.has_skipped;
            return abort
                .map(|abort| if is_due(abort.marker_offset()) { Disposition::Deleted } else { Disposition::Kept });
        }
        let has_no_records_left =
            !transactions.has_skipped && transactions.ongoing.get(&producer_id).is_none_or(|(_, is_kept)| !is_kept);
        Some(match has_no_records_left && placed.base_offset < self.until_offset {
            false => Disposition::Kept,
            true if abort.is_some() => Disposition::Deleted,
            true => Disposition::Superseded,
        })
    }

    /// The time from which this batch's tombstones are retained, or `None` if that cannot begin yet. It begins only
    /// when all that they delete is gone, which a scan can say only of a batch that it has mapped completely.
    fn tombstone_retention_start_ms(&self, placed: &PlacedBatch) -> Option<i64> {
        let since_ms = placed.tombstones_since_ms().filter(|since_ms| !is_misdated(*since_ms, self.now.stamp_ms));
        (placed.records_end_offset() <= self.until_offset).then_some(since_ms.unwrap_or(self.now.stamp_ms))
    }

    /// Decides one record.
    fn record_disposition(&self, placed: &PlacedBatch, offset: Offset, record: RecordKey<'_>) -> Disposition {
        let is_expired = || self.is_expired(placed.tombstones_since_ms().or(self.tombstone_retention_start_ms(placed)));
        if offset < self.start_offset || (record.is_tombstone && is_expired()) {
            return Disposition::Deleted;
        }
        if offset >= self.until_offset {
            return Disposition::Kept;
        }
        // A record with no key was written before the topic was compacted. Kafka drops those.
        let Some(key) = record.key else { return Disposition::Superseded };
        match self.offset_map.get(self.offset_map.hash(key)).filter(|latest| latest.offset > offset) {
            None => Disposition::Kept,
            Some(LatestRecord { is_tombstone: true, .. }) => Disposition::Deleted,
            Some(_) => Disposition::Superseded,
        }
    }
}

/// Whether a wrong clock began a tombstone's retention, which then begins again. A smaller lead is left alone: it may
/// be the current clock that is behind, and its correction would be believed at once, cutting the retention short.
pub(super) fn is_misdated(since_ms: i64, now_ms: i64) -> bool {
    since_ms > now_ms.saturating_add(LONGEST_SHUTDOWN_MS)
}
