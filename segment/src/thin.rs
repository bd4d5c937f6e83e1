//! Batches that have their offsets, and the removal of records from them.

use std::ops::ControlFlow;

use crate::batch::{at, field, flag, frame, set};
use crate::record::{self, Record};
use crate::{Batch, BatchError, HEADER_BYTES, MAX_DECOMPRESSED_BYTES, NO_TIMESTAMP};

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

    /// Keeps the records that `keep` wants, at their offsets and in the batch's own codec. If tombstones remain and the
    /// batch has no earlier [`Self::tombstones_since_ms`], it gets `mark_ms`.
    pub fn thin(
        &self,
        mark_ms: Option<i64>,
        mut keep: impl FnMut(i64, &Record<'_>) -> bool,
    ) -> Result<Thinned, BatchError> {
        let (codec, old_base_ms) = (self.batch.codec()?, self.batch.base_timestamp_ms());
        let body = codec.decompress(self.batch.body(), MAX_DECOMPRESSED_BYTES)?;
        let (mut rest, mut record) = (&body[..], Record::default());
        let mut kept = Vec::new();
        let (mut last_delta, mut max_timestamp_ms, mut has_tombstones) = (0, NO_TIMESTAMP, false);
        for _ in 0..self.batch.record_count() {
            let before = rest;
            let delta = record::read(&mut rest, old_base_ms, &mut record)?;
            if keep(self.base_offset + i64::from(delta), &record) {
                max_timestamp_ms =
                    if kept.is_empty() { record.timestamp_ms } else { max_timestamp_ms.max(record.timestamp_ms) };
                kept.push(&before[..before.len() - rest.len()]);
                has_tombstones |= record.value.is_none();
                last_delta = delta;
            }
        }
        let since_ms = self.tombstones_since_ms().into_iter().chain(mark_ms).min().filter(|_| has_tombstones);
        if kept.is_empty() {
            return Ok(Thinned::Emptied);
        }
        if kept.len() == self.batch.record_count() as usize && since_ms == self.tombstones_since_ms() {
            return Ok(Thinned::Unchanged);
        }

        // As in Kafka, the mark takes the place of the base timestamp, and the records' deltas make up for it.
        let base_ms = since_ms.unwrap_or(old_base_ms);
        let mut records = Vec::with_capacity(kept.iter().map(|raw| raw.len()).sum());
        for mut raw in kept.iter().copied() {
            if base_ms == old_base_ms {
                records.extend_from_slice(raw);
            } else {
                let delta = record::read(&mut raw, old_base_ms, &mut record)?;
                record.write(base_ms, delta, &mut records);
            }
        }
        if records.len() > MAX_DECOMPRESSED_BYTES {
            // Longer deltas would make it too large to read back, so it goes unmarked.
            return self.thin(None, keep);
        }
        let mut bytes = self.batch.bytes()[..HEADER_BYTES].to_vec();
        codec.compress(&records, &mut bytes)?;
        let mark = if since_ms.is_some() { flag::DELETE_HORIZON } else { 0 };
        set(&mut bytes, at::ATTRIBUTES, &(self.batch.attributes() & !flag::DELETE_HORIZON | mark).to_be_bytes());
        set(&mut bytes, at::BASE_TIMESTAMP, &base_ms.to_be_bytes());
        if self.batch.attributes() & flag::LOG_APPEND_TIME == 0 {
            set(&mut bytes, at::MAX_TIMESTAMP, &max_timestamp_ms.to_be_bytes());
        }
        let vacant_tail = (self.batch.offset_count() - 1 - i64::from(last_delta)) as u32;
        set(&mut bytes, at::LEADER_EPOCH, &vacant_tail.to_be_bytes());
        Ok(Thinned::Changed(Self { base_offset: self.base_offset, batch: finish(bytes, kept.len() as i32) }))
    }
}

fn finish(mut bytes: Vec<u8>, record_count: i32) -> Batch {
    frame(&mut bytes, record_count);
    Batch::split_from(&mut bytes.into()).expect("it was framed just now")
}
