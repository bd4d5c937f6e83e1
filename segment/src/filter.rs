//! Removes records from a stored batch, for key compaction and erasure. The records that remain keep their offsets.

use siltlog_metadata::Offset;

use crate::batch::{at, finish_header, flag, set};
use crate::{Batch, BatchError, HEADER_BYTES, MAX_DECOMPRESSED_BYTES, PlacedBatch, RecordKey};

/// The result of [`PlacedBatch::filter_records`].
#[derive(Debug)]
pub enum FilterOutcome {
    /// Every record was kept, and the header needs no change.
    Unchanged,
    /// The batch must be replaced by this one.
    Changed(PlacedBatch),
    /// No record was kept.
    Emptied,
}

impl PlacedBatch {
    /// The batch without the records whose offset and key `is_erased` accepts, or `None` if none is left. A transaction
    /// marker always stays.
    pub fn without_erased(&self, is_erased: impl Fn(Offset, &[u8]) -> bool) -> Result<Option<Self>, BatchError> {
        if self.batch.is_marker() {
            return Ok(Some(self.clone()));
        }
        Ok(match self.filter_records(None, |offset, record| record.key.is_none_or(|key| !is_erased(offset, key)))? {
            FilterOutcome::Unchanged => Some(self.clone()),
            FilterOutcome::Changed(thinned) => Some(thinned),
            FilterOutcome::Emptied => None,
        })
    }

    /// Keeps the records that `keep` accepts, at their offsets and in the batch's own codec. If tombstones remain and
    /// the batch has no earlier [`Self::tombstones_since_ms`], that is set to `mark_ms`.
    pub fn filter_records(
        &self,
        mark_ms: Option<i64>,
        mut keep: impl FnMut(Offset, RecordKey<'_>) -> bool,
    ) -> Result<FilterOutcome, BatchError> {
        let old_base_ms = self.batch.base_timestamp_ms();
        // As in Kafka, the delete horizon replaces the base timestamp, and the records' deltas are shifted to
        // compensate.
        let marked_ms = self.tombstones_since_ms().into_iter().chain(mark_ms).min();
        let shift_ms = marked_ms.map_or(0, |marked_ms| old_base_ms.wrapping_sub(marked_ms));
        let (mut records, mut prefix) = (self.batch.records()?, Vec::new());
        let (mut kept_flags, mut kept_count, mut kept_bytes, mut shifted_bytes) = (BitVec::default(), 0, 0, 0);
        let (mut last_delta, mut max_timestamp_ms, mut has_tombstones) = (0, i64::MIN, false);
        while let Some(next) = records.peek()? {
            let record = records.peek_key(next)?;
            let is_kept = keep(self.base_offset + i64::from(next.offset_delta), record);
            if is_kept {
                (kept_count, kept_bytes, last_delta) =
                    (kept_count + 1, kept_bytes + next.size_bytes, next.offset_delta);
                shifted_bytes += next.size_bytes - next.prefix.shift(shift_ms, &mut prefix) + prefix.len();
                max_timestamp_ms = max_timestamp_ms.max(record.timestamp_ms);
                has_tombstones |= record.is_tombstone;
            }
            kept_flags.push(is_kept);
            records.skip(next)?;
        }
        // If longer deltas would make the batch too large to read back, it keeps the delete horizon that it has, or
        // gets none.
        let is_shifted = has_tombstones && shifted_bytes <= MAX_DECOMPRESSED_BYTES;
        let since_ms = if is_shifted { marked_ms } else { self.tombstones_since_ms().filter(|_| has_tombstones) };
        if kept_count == 0 {
            return Ok(FilterOutcome::Emptied);
        }
        if kept_count == self.batch.record_count() && since_ms == self.tombstones_since_ms() {
            return Ok(FilterOutcome::Unchanged);
        }

        let (shift_ms, size_bytes) = if is_shifted { (shift_ms, shifted_bytes) } else { (0, kept_bytes) };
        let (base_ms, mut bytes) = (since_ms.unwrap_or(old_base_ms), self.batch.bytes()[..HEADER_BYTES].to_vec());
        records.rewind()?;
        self.batch.codec()?.compress_stream(size_bytes, &mut bytes, |out| {
            for is_kept in kept_flags.iter() {
                let next = records.peek()?.expect("the records were counted");
                if is_kept {
                    let replaced_bytes = next.prefix.shift(shift_ms, &mut prefix);
                    out.write_all(&prefix)?;
                    records.copy(next, replaced_bytes, out)?;
                } else {
                    records.skip(next)?;
                }
            }
            Ok(())
        })?;
        let horizon_flag = if since_ms.is_some() { flag::DELETE_HORIZON } else { 0 };
        set(
            &mut bytes,
            at::ATTRIBUTES,
            &(self.batch.attributes() & !flag::DELETE_HORIZON | horizon_flag).to_be_bytes(),
        );
        set(&mut bytes, at::BASE_TIMESTAMP, &base_ms.to_be_bytes());
        if self.batch.attributes() & flag::LOG_APPEND_TIME == 0 {
            set(&mut bytes, at::MAX_TIMESTAMP, &max_timestamp_ms.to_be_bytes());
        }
        let trailing_gap = (self.batch.offset_count() - 1 - i64::from(last_delta)) as u32;
        set(&mut bytes, at::LEADER_EPOCH, &trailing_gap.to_be_bytes());
        let mut batch = finish(bytes, kept_count);
        batch.produced =
            self.batch.produced.map(|produced| produced.scaled(self.batch.bytes().len(), batch.bytes().len()));
        Ok(FilterOutcome::Changed(Self { base_offset: self.base_offset, batch }))
    }
}

/// One bit for each record of a batch, which can have tens of millions of records.
#[derive(Default)]
struct BitVec {
    words: Vec<u64>,
    len: usize,
}

impl BitVec {
    fn push(&mut self, bit: bool) {
        self.words.resize(self.len / 64 + 1, 0);
        self.words[self.len / 64] |= u64::from(bit) << (self.len % 64);
        self.len += 1;
    }

    fn iter(&self) -> impl Iterator<Item = bool> {
        (0..self.len).map(|at| self.words[at / 64] >> (at % 64) & 1 == 1)
    }
}

fn finish(mut bytes: Vec<u8>, record_count: i32) -> Batch {
    finish_header(&mut bytes, record_count);
    Batch::split_from(&mut bytes.into()).expect("it was framed just now")
}
