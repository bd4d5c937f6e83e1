//! Builds record batches from single records.

use bytes::Bytes;

use crate::batch::{at, finish_header, flag, set};
use crate::{Batch, BatchSequence, Codec, HEADER_BYTES, NO_TIMESTAMP, Record};

/// Encodes records as a batch, for the APIs and commands that do not receive ready-made batches.
#[derive(Debug)]
pub struct BatchBuilder {
    /// The first [`HEADER_BYTES`] are reserved for the header, and the records follow.
    bytes: Vec<u8>,
    record_count: i32,
    base_timestamp_ms: i64,
    max_timestamp_ms: i64,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self { bytes: vec![0; HEADER_BYTES], record_count: 0, base_timestamp_ms: 0, max_timestamp_ms: i64::MIN }
    }
}

impl BatchBuilder {
    pub fn push(&mut self, record: &Record<'_>) {
        if self.is_empty() {
            self.base_timestamp_ms = record.timestamp_ms;
        }
        record.write(self.base_timestamp_ms, self.record_count, &mut self.bytes);
        self.record_count += 1;
        self.max_timestamp_ms = self.max_timestamp_ms.max(record.timestamp_ms);
    }

    pub fn is_empty(&self) -> bool {
        self.record_count == 0
    }

    pub fn record_count(&self) -> i32 {
        self.record_count
    }

    /// The batch's size before compression.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Compresses the records and returns the whole batch. An idempotent producer gives a `sequence`.
    pub fn finish(self, codec: Codec, sequence: Option<BatchSequence>) -> Bytes {
        self.finish_with_flags(codec, sequence, 0)
    }

    /// Like [`Self::finish`], but marks the batch as part of its producer's transaction.
    pub fn finish_transactional(self, codec: Codec, sequence: BatchSequence) -> Bytes {
        self.finish_with_flags(codec, Some(sequence), flag::TRANSACTIONAL)
    }

    pub(crate) fn finish_with_flags(self, codec: Codec, sequence: Option<BatchSequence>, flags: u16) -> Bytes {
        let mut bytes = self.bytes;
        if codec != Codec::None {
            let mut compressed = vec![0; HEADER_BYTES];
            codec.compress(&bytes[HEADER_BYTES..], &mut compressed).expect("compressing into memory cannot fail");
            bytes = compressed;
        }
        let sequence = sequence.unwrap_or(BatchSequence { producer_id: -1, producer_epoch: -1, base_sequence: -1 });
        bytes[at::MAGIC] = 2;
        set(&mut bytes, at::ATTRIBUTES, &(codec as u16 | flags).to_be_bytes());
        set(&mut bytes, at::LAST_OFFSET_DELTA, &(self.record_count - 1).to_be_bytes());
        set(&mut bytes, at::BASE_TIMESTAMP, &self.base_timestamp_ms.to_be_bytes());
        set(&mut bytes, at::MAX_TIMESTAMP, &self.max_timestamp_ms.to_be_bytes());
        set(&mut bytes, at::PRODUCER_ID, &sequence.producer_id.to_be_bytes());
        set(&mut bytes, at::PRODUCER_EPOCH, &sequence.producer_epoch.to_be_bytes());
        set(&mut bytes, at::BASE_SEQUENCE, &sequence.base_sequence.to_be_bytes());
        finish_header(&mut bytes, self.record_count);
        bytes.into()
    }
}

impl Batch {
    /// A batch that takes up one offset and has no records, like the one that Kafka's cleaner leaves at the end of a
    /// log.
    pub fn empty() -> Self {
        let builder =
            BatchBuilder { base_timestamp_ms: NO_TIMESTAMP, max_timestamp_ms: NO_TIMESTAMP, ..Default::default() };
        let mut bytes = builder.finish(Codec::None, None).to_vec();
        set(&mut bytes, at::LAST_OFFSET_DELTA, &0i32.to_be_bytes());
        finish_header(&mut bytes, 0);
        Self::split_from(&mut bytes.into()).expect("it was framed just now")
    }
}
