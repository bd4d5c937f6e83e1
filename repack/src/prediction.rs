//! Predicts a batch's header from its records and from the batches before it. Only the difference from the prediction
//! is stored, and that is nearly always zero.

use std::ops::Range;

use foldhash::HashMap;

use crate::plain::{self, at};

/// The header fields that are stored as differences from a prediction, in the order of their columns.
const FIELDS: [Range<usize>; FIELD_COUNT] = [
    at::PRODUCER_ID,
    at::PRODUCER_EPOCH,
    at::BASE_SEQUENCE,
    at::BASE_OFFSET,
    at::LAST_OFFSET_DELTA,
    at::MAX_TIMESTAMP,
    at::LEADER_EPOCH,
    at::ATTRIBUTES,
    at::PRODUCED_CODEC,
    at::PRODUCED_BYTES,
];
pub const FIELD_COUNT: usize = 10;

/// What the batches so far say about the next. The arithmetic wraps, so that any header can be stored.
#[derive(Default)]
pub struct Predictor {
    next_offset: i64,
    /// The epoch and the next sequence number of each producer id.
    producers: HashMap<i64, (i64, i64)>,
    /// The previous batch's size as produced, and its size in the plain form.
    produced_bytes: i64,
    plain_bytes: i64,
}

impl Predictor {
    /// Returns how the header of `batch`, whose records have these timestamps, differs from the prediction.
    pub fn differences(&mut self, batch: &[u8], timestamps: &[i64]) -> [i64; FIELD_COUNT] {
        let predicted = self.predict(plain::get(batch, at::PRODUCER_ID), batch.len(), timestamps);
        self.learn(batch);
        std::array::from_fn(|index| plain::get(batch, FIELDS[index].clone()).wrapping_sub(predicted[index]))
    }

    /// The reverse of [`Self::differences`]: it fills in the header of `batch`, whose records have been written.
    pub fn restore(&mut self, batch: &mut [u8], timestamps: &[i64], differences: [i64; FIELD_COUNT]) {
        let [producer_id, ..] = differences;
        let predicted = self.predict(producer_id, batch.len(), timestamps);
        for (index, field) in FIELDS.into_iter().enumerate() {
            plain::set(batch, field, predicted[index].wrapping_add(differences[index]));
        }
        self.learn(batch);
    }

    fn predict(&self, producer_id: i64, plain_bytes: usize, timestamps: &[i64]) -> [i64; FIELD_COUNT] {
        let (epoch, sequence) = self.producers.get(&producer_id).copied().unwrap_or((-1, -1));
        let last_offset_delta = timestamps.len() as i64 - 1;
        let max_timestamp = timestamps.iter().copied().max().unwrap_or(0);
        // A batch is expected to have compressed as well as the one before it.
        let produced_bytes =
            (batch_bytes(plain_bytes) * self.produced_bytes).checked_div(self.plain_bytes).unwrap_or(0);
        [0, epoch, sequence, self.next_offset, last_offset_delta, max_timestamp, 0, 0, 0, produced_bytes]
    }

    fn learn(&mut self, batch: &[u8]) {
        let offset_count = plain::get(batch, at::LAST_OFFSET_DELTA) + 1;
        self.next_offset = plain::get(batch, at::BASE_OFFSET).wrapping_add(offset_count);
        (self.produced_bytes, self.plain_bytes) = (plain::get(batch, at::PRODUCED_BYTES), batch_bytes(batch.len()));
        // A marker has no sequence number, and neither has the batch of a producer that is not idempotent.
        let sequence = plain::get(batch, at::BASE_SEQUENCE);
        if sequence >= 0 {
            let next = (plain::get(batch, at::PRODUCER_EPOCH), sequence + offset_count);
            self.producers.insert(plain::get(batch, at::PRODUCER_ID), next);
        }
    }
}

/// The size of a Kafka batch that takes `plain_bytes` in the plain form.
fn batch_bytes(plain_bytes: usize) -> i64 {
    (plain_bytes - at::BASE_OFFSET.start) as i64
}
