//! A stored batch at its offsets: what a reader gets from a block, and what the compactor seals.

use std::ops::ControlFlow;

use siltlog_metadata::Offset;

use crate::batch::{at, field, flag, set};
use crate::{Batch, BatchError, Record, RecordKey};

/// A stored batch together with its base offset in its partition.
#[derive(Debug, Clone)]
pub struct PlacedBatch {
    pub base_offset: Offset,
    pub batch: Batch,
}

impl PlacedBatch {
    /// The offset from which a consumer continues after this batch. Removing records never changes it.
    pub fn end_offset(&self) -> Offset {
        self.base_offset + self.batch.offset_count()
    }

    /// The offset after the last record that is still in the batch.
    pub fn records_end_offset(&self) -> Offset {
        self.end_offset() - i64::from(self.trailing_gap())
    }

    /// How many offsets at the end of the batch have lost their records. A filtered batch stores this in the leader
    /// epoch field, outside the CRC, so that a reader can tell without decompressing whether the batch has anything for
    /// a consumer.
    fn trailing_gap(&self) -> u32 {
        let is_thinned = i64::from(self.batch.record_count()) < self.batch.offset_count();
        if is_thinned { u32::from_be_bytes(field(self.batch.bytes(), at::LEADER_EPOCH)) } else { 0 }
    }

    /// The time since which the batch's tombstones have been the only trace of their keys, if compaction has recorded
    /// one. It is stored where Kafka stores a batch's delete horizon.
    pub fn tombstones_since_ms(&self) -> Option<i64> {
        (self.batch.attributes() & flag::DELETE_HORIZON != 0).then(|| self.batch.base_timestamp_ms())
    }

    /// Appends the batch to `block` in the form that a sealed segment stores, which includes its base offset.
    pub fn seal_into(&self, block: &mut Vec<u8>) {
        let start = block.len();
        block.extend_from_slice(self.batch.bytes());
        set(&mut block[start..], at::BASE_OFFSET, &self.base_offset.0.to_be_bytes());
        set(&mut block[start..], at::LEADER_EPOCH, &self.trailing_gap().to_be_bytes());
    }

    /// Calls `visit` with each record and its offset.
    pub fn for_each(&self, mut visit: impl FnMut(Offset, &Record<'_>)) -> Result<(), BatchError> {
        let visit_at_offset = |delta, record: &Record<'_>| {
            visit(self.base_offset + i64::from(delta), record);
            ControlFlow::<()>::Continue(())
        };
        self.batch.visit(visit_at_offset).map(drop)
    }

    /// Like [`Self::for_each`], but passes only keys, so no large value is held in memory.
    pub fn for_each_key(&self, mut visit: impl FnMut(Offset, RecordKey<'_>)) -> Result<(), BatchError> {
        let visit_at_offset = |delta, record: RecordKey<'_>| {
            visit(self.base_offset + i64::from(delta), record);
            ControlFlow::<()>::Continue(())
        };
        self.batch.visit_keys(visit_at_offset).map(drop)
    }
}
