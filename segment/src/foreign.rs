//! Turns a batch that another broker has stored into one that a sealed segment can hold.

use std::ops::ControlFlow;

use siltlog_metadata::Offset;

use crate::batch::{at, field, finish_header, flag, set};
use crate::{Batch, BatchBuilder, BatchError, BatchSequence, PlacedBatch};

impl Batch {
    /// The epoch of the leader that stored the batch, if it is from another broker and has one.
    pub fn leader_epoch(&self) -> Option<i32> {
        Some(i32::from_be_bytes(field(self.bytes(), at::LEADER_EPOCH))).filter(|epoch| *epoch >= 0)
    }

    /// Whether this control batch commits or aborts. It is `None` for one that has nothing to do with transactions.
    pub fn marker_commits(&self) -> Result<Option<bool>, BatchError> {
        let outcome = self.visit_keys(|_, record| {
            ControlFlow::Break(match record.key {
                Some([_, _, 0, kind @ (0 | 1), ..]) => Some(*kind == 1),
                _ => None,
            })
        })?;
        Ok(outcome.flatten().filter(|_| self.transactional_producer_id().is_some()))
    }

    /// Checks the offsets of the records, of which there must be some. Returns the batch as it is to be sealed, and its
    /// least timestamp. The CRC must have been checked.
    pub fn adopt(self) -> Result<(PlacedBatch, i64), BatchError> {
        let (mut last_delta, mut min_ms, mut max_ms) = (-1, i64::MAX, i64::MIN);
        let disorder = self.visit_times(|delta, timestamp_ms| {
            (min_ms, max_ms) = (min_ms.min(timestamp_ms), max_ms.max(timestamp_ms));
            if std::mem::replace(&mut last_delta, delta) < delta {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        let trailing_gap = u32::try_from(self.offset_count() - 1 - i64::from(last_delta));
        let (None, Ok(trailing_gap), 1..) = (disorder, trailing_gap, self.record_count()) else {
            return Err(BatchError::Invalid("its records' offsets are out of order, or outside the batch"));
        };
        let base_offset = self.base_offset();
        let is_thinned = i64::from(self.record_count()) < self.offset_count();
        if !is_thinned && self.attributes() & flag::DELETE_HORIZON == 0 && self.max_timestamp_ms() == max_ms {
            return Ok((PlacedBatch { base_offset, batch: self }, min_ms));
        }
        let mut bytes = self.bytes().to_vec();
        set(&mut bytes, at::LEADER_EPOCH, &trailing_gap.to_be_bytes());
        // A delete horizon would let the cleaner drop these tombstones, though the values that they delete may have
        // been copied and still be here. The base timestamp stays, since the records' deltas count from it.
        set(&mut bytes, at::ATTRIBUTES, &(self.attributes() & !flag::DELETE_HORIZON).to_be_bytes());
        // The index takes the greatest timestamp from the header, where some clients leave -1.
        set(&mut bytes, at::MAX_TIMESTAMP, &max_ms.to_be_bytes());
        finish_header(&mut bytes, self.record_count());
        Ok((PlacedBatch { base_offset, batch: Self::split_from(&mut bytes.into())? }, min_ms))
    }

    /// The records from `offset` on, as new batches that begin no earlier than that.
    pub fn records_from(&self, offset: Offset) -> Result<Vec<Self>, BatchError> {
        // Each gap begins another batch, because a builder numbers its records one after another.
        let mut builders = Vec::<(i32, BatchBuilder)>::new();
        self.visit(|delta, record| {
            if self.base_offset() + i64::from(delta) >= offset {
                match builders.last_mut().filter(|(first, builder)| first + builder.record_count() == delta) {
                    Some((_, builder)) => builder.push(record),
                    None => builders.push_mut((delta, BatchBuilder::default())).1.push(record),
                }
            }
            ControlFlow::<()>::Continue(())
        })?;
        let (codec, flags) = (self.codec()?, self.attributes() & (flag::TRANSACTIONAL | flag::LOG_APPEND_TIME));
        let finish = |(delta, builder): (i32, BatchBuilder)| {
            let advance = |first: BatchSequence| BatchSequence {
                base_sequence: first.base_sequence.wrapping_add(delta) & i32::MAX,
                ..first
            };
            let mut bytes = Vec::from(builder.finish_with_flags(codec, self.sequence().map(advance), flags));
            set(&mut bytes, at::BASE_OFFSET, &(self.base_offset() + i64::from(delta)).0.to_be_bytes());
            Self::split_from(&mut bytes.into())
        };
        builders.into_iter().map(finish).collect()
    }
}
