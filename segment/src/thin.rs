//! Batches that have their offsets, and the removal of records from them.

use std::ops::ControlFlow;

use crate::batch::{at, field, flag, frame, set};
use crate::record::{Record, RecordKey};
use crate::{Batch, BatchError, HEADER_BYTES, MAX_DECOMPRESSED_BYTES};

/// A stored batch and its place in its partition.
#[derive(Debug, Clone)]
pub struct Placed {
    pub base_offset: i64,
    pub batch: Batch,
}

#[derive(Debug)]
pub enum Thinned {
    Unchanged,
    Changed(Placed),
    Emptied,
}

impl Placed {
    /// Where a consumer goes on from. Removing records never changes it.
    pub fn end_offset(&self) -> i64 {
        self.base_offset + self.batch.offset_count()
    }

    /// The offset after the last record that is still in the batch.
    pub fn records_end_offset(&self) -> i64 {
        self.end_offset() - i64::from(self.vacant_tail())
    }

    /// A thinned batch keeps this where the leader epoch goes, outside the CRC, so that a reader can tell without
    /// decompressing whether the batch has anything for a consumer.
    fn vacant_tail(&self) -> u32 {
        let is_thinned = i64::from(self.batch.record_count()) < self.batch.offset_count();
        if is_thinned { u32::from_be_bytes(field(self.batch.bytes(), at::LEADER_EPOCH)) } else { 0 }
    }

    /// Since when the batch's tombstones have been the only trace of their keys.
    pub fn tombstones_since_ms(&self) -> Option<i64> {
        (self.batch.attributes() & flag::DELETE_HORIZON != 0).then(|| self.batch.base_timestamp_ms())
    }

    /// Writes the batch as a sealed segment holds it.
    pub fn seal_into(&self, block: &mut Vec<u8>) {
        let start = block.len();
        block.extend_from_slice(self.batch.bytes());
        set(&mut block[start..], at::BASE_OFFSET, &self.base_offset.to_be_bytes());
        set(&mut block[start..], at::LEADER_EPOCH, &self.vacant_tail().to_be_bytes());
    }

    /// Shows `visit` each record with its offset.
    pub fn for_each(&self, mut visit: impl FnMut(i64, &Record<'_>)) -> Result<(), BatchError> {
        let show = |delta, record: &Record<'_>| {
            visit(self.base_offset + i64::from(delta), record);
            ControlFlow::<()>::Continue(())
        };
        self.batch.visit(show).map(drop)
    }

    /// As [`Self::for_each`], but shows only keys, and holds no large value.
    pub fn for_each_key(&self, mut visit: impl FnMut(i64, RecordKey<'_>)) -> Result<(), BatchError> {
        let show = |delta, record: RecordKey<'_>| {
            visit(self.base_offset + i64::from(delta), record);
            ControlFlow::<()>::Continue(())
        };
        self.batch.visit_keys(show).map(drop)
    }

    /// Keeps the records that `keep` wants, at their offsets and in the batch's own codec. If tombstones remain and the
    /// batch has no earlier [`Self::tombstones_since_ms`], it gets `mark_ms`.
    pub fn thin(
        &self,
        mark_ms: Option<i64>,
        mut keep: impl FnMut(i64, RecordKey<'_>) -> bool,
    ) -> Result<Thinned, BatchError> {
        let old_base_ms = self.batch.base_timestamp_ms();
        // As in Kafka, the mark takes the place of the base timestamp, and the records' deltas make up for it.
        let marked_ms = self.tombstones_since_ms().into_iter().chain(mark_ms).min();
        let shift_ms = marked_ms.map_or(0, |marked_ms| old_base_ms.wrapping_sub(marked_ms));
        let (mut records, mut prefix) = (self.batch.records()?, Vec::new());
        let (mut stays, mut kept_count, mut kept_bytes, mut shifted_bytes) = (Bits::default(), 0, 0, 0);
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
            stays.push(is_kept);
            records.skip(next)?;
        }
        // If longer deltas would make the batch too large to read back, it keeps the mark that it has, or goes unmarked.
        let is_shifted = has_tombstones && shifted_bytes <= MAX_DECOMPRESSED_BYTES;
        let since_ms = if is_shifted { marked_ms } else { self.tombstones_since_ms().filter(|_| has_tombstones) };
        if kept_count == 0 {
            return Ok(Thinned::Emptied);
        }
        if kept_count == self.batch.record_count() && since_ms == self.tombstones_since_ms() {
            return Ok(Thinned::Unchanged);
        }

        let (shift_ms, size_bytes) = if is_shifted { (shift_ms, shifted_bytes) } else { (0, kept_bytes) };
        let (base_ms, mut bytes) = (since_ms.unwrap_or(old_base_ms), self.batch.bytes()[..HEADER_BYTES].to_vec());
        records.rewind()?;
        self.batch.codec()?.compress_stream(size_bytes, &mut bytes, |out| {
            for stays in stays.iter() {
                let next = records.peek()?.expect("the records were counted");
                if stays {
                    let replaced_bytes = next.prefix.shift(shift_ms, &mut prefix);
                    out.write_all(&prefix)?;
                    records.copy(next, replaced_bytes, out)?;
                } else {
                    records.skip(next)?;
                }
            }
            Ok(())
        })?;
        let mark = if since_ms.is_some() { flag::DELETE_HORIZON } else { 0 };
        set(&mut bytes, at::ATTRIBUTES, &(self.batch.attributes() & !flag::DELETE_HORIZON | mark).to_be_bytes());
        set(&mut bytes, at::BASE_TIMESTAMP, &base_ms.to_be_bytes());
        if self.batch.attributes() & flag::LOG_APPEND_TIME == 0 {
            set(&mut bytes, at::MAX_TIMESTAMP, &max_timestamp_ms.to_be_bytes());
        }
        let vacant_tail = (self.batch.offset_count() - 1 - i64::from(last_delta)) as u32;
        set(&mut bytes, at::LEADER_EPOCH, &vacant_tail.to_be_bytes());
        Ok(Thinned::Changed(Self { base_offset: self.base_offset, batch: finish(bytes, kept_count) }))
    }
}

/// A flag for each record of a batch, which can have tens of millions.
#[derive(Default)]
struct Bits {
    words: Vec<u64>,
    len: usize,
}

impl Bits {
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
    frame(&mut bytes, record_count);
    Batch::split_from(&mut bytes.into()).expect("it was framed just now")
}
