//! A Kafka record batch: the layout of its header, and ways to visit its records.

use std::ops::ControlFlow;

use bytes::Bytes;
use siltlog_metadata::Offset;

use crate::decompressed::Produced;
use crate::record::{self, Record, RecordKey};
use crate::{BatchError, Codec, Rope};

/// A Kafka record batch (message format 2) whose magic and length are valid. Its CRC and records have not been checked.
#[derive(Debug, Clone)]
pub struct Batch {
    bytes: Bytes,
    /// It is set if the producer compressed the batch, and repacking has decompressed it.
    pub(crate) produced: Option<Produced>,
}

/// The header fields by which an idempotent producer's duplicate batches are detected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchSequence {
    pub producer_id: i64,
    pub producer_epoch: i16,
    /// The sequence number of the batch's first record.
    pub base_sequence: i32,
}

/// The size of a batch's header, which the records follow.
pub const HEADER_BYTES: usize = 61;
/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;
/// The leader epoch of every batch. No change of leader can truncate a partition, so the epoch never has to advance.
pub const LEADER_EPOCH: i32 = 0;

/// The byte position of each field in a batch's header.
pub(crate) mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

/// Bits of the attributes field.
pub(crate) mod flag {
    pub const CODEC: u16 = 0x07;
    pub const LOG_APPEND_TIME: u16 = 0x08;
    pub const TRANSACTIONAL: u16 = 0x10;
    pub const CONTROL: u16 = 0x20;
    pub const DELETE_HORIZON: u16 = 0x40;
}

impl Batch {
    /// Takes the first batch off `bytes`.
    pub fn split_from(bytes: &mut Bytes) -> Result<Self, BatchError> {
        match bytes.get(at::MAGIC) {
            None => return Err(BatchError::Truncated),
            Some(2) => {}
            Some(&magic) => return Err(BatchError::Magic(magic)),
        }
        let size = at::LEADER_EPOCH + u32::from_be_bytes(field(bytes, at::LENGTH)) as usize;
        if size < HEADER_BYTES || size > bytes.len() {
            return Err(BatchError::Truncated);
        }
        Ok(Self { bytes: bytes.split_to(size), produced: None })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn base_offset(&self) -> Offset {
        Offset(i64::from_be_bytes(field(&self.bytes, at::BASE_OFFSET)))
    }

    /// How many offsets the batch takes up.
    pub fn offset_count(&self) -> i64 {
        i64::from(i32::from_be_bytes(field(&self.bytes, at::LAST_OFFSET_DELTA))) + 1
    }

    pub fn record_count(&self) -> i32 {
        i32::from_be_bytes(field(&self.bytes, at::RECORD_COUNT))
    }

    pub fn max_timestamp_ms(&self) -> i64 {
        i64::from_be_bytes(field(&self.bytes, at::MAX_TIMESTAMP))
    }

    pub fn codec(&self) -> Result<Codec, BatchError> {
        Codec::from_id((self.attributes() & flag::CODEC) as u8)
    }

    /// Whether the batch's bytes match the CRC in its header.
    pub fn passes_crc(&self) -> bool {
        crate::checksum(&self.bytes[at::ATTRIBUTES..]) == u32::from_be_bytes(field(&self.bytes, at::CRC))
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes() & flag::TRANSACTIONAL != 0
    }

    /// Returns `None` if the producer is not idempotent.
    pub fn sequence(&self) -> Option<BatchSequence> {
        let producer_id = i64::from_be_bytes(field(&self.bytes, at::PRODUCER_ID));
        (producer_id >= 0).then(|| BatchSequence {
            producer_id,
            producer_epoch: i16::from_be_bytes(field(&self.bytes, at::PRODUCER_EPOCH)),
            base_sequence: i32::from_be_bytes(field(&self.bytes, at::BASE_SEQUENCE)),
        })
    }

    /// Writes the batch as a consumer must see it, with its base offset and leader epoch filled in. Both fields lie
    /// outside the CRC, which therefore stays valid.
    pub fn stamp_into(&self, base_offset: Offset, out: &mut Rope) {
        let mut prefix: [u8; at::MAGIC] = field(&self.bytes, 0);
        set(&mut prefix, at::BASE_OFFSET, &base_offset.0.to_be_bytes());
        set(&mut prefix, at::LEADER_EPOCH, &LEADER_EPOCH.to_be_bytes());
        out.push_slice(&prefix);
        out.push(self.bytes.slice(at::MAGIC..));
    }

    /// Calls `visit` with each record and its offset delta, in order. If `visit` breaks, its value is returned.
    pub fn visit<T>(&self, mut visit: impl FnMut(i32, &Record<'_>) -> ControlFlow<T>) -> Result<Option<T>, BatchError> {
        if self.codec()? != Codec::None {
            let mut records = self.records()?;
            while let Some(next) = records.peek()? {
                if let ControlFlow::Break(found) = visit(next.offset_delta, &records.read(next)?) {
                    return Ok(Some(found));
                }
            }
            return Ok(None);
        }
        // These records all borrow from the batch, so one list of headers serves for all of them.
        let (mut remaining, mut record) = (self.body(), Record::default());
        for _ in 0..self.record_count() {
            let offset_delta = record::read(&mut remaining, self.base_timestamp_ms(), &mut record)?;
            record.timestamp_ms = self.effective_timestamp_ms(record.timestamp_ms);
            if let ControlFlow::Break(found) = visit(offset_delta, &record) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Like [`Self::visit`], but passes only offset deltas and timestamps, so no large record is held in memory.
    pub fn visit_times<T>(&self, mut visit: impl FnMut(i32, i64) -> ControlFlow<T>) -> Result<Option<T>, BatchError> {
        let mut records = self.records()?;
        while let Some(next) = records.peek()? {
            if let ControlFlow::Break(found) = visit(next.offset_delta, next.timestamp_ms) {
                return Ok(Some(found));
            }
            records.skip(next)?;
        }
        Ok(None)
    }

    /// Like [`Self::visit`], but passes only keys, so no large value is held in memory.
    pub fn visit_keys<T>(
        &self,
        mut visit: impl FnMut(i32, RecordKey<'_>) -> ControlFlow<T>,
    ) -> Result<Option<T>, BatchError> {
        let mut records = self.records()?;
        while let Some(next) = records.peek()? {
            if let ControlFlow::Break(found) = visit(next.offset_delta, records.peek_key(next)?) {
                return Ok(Some(found));
            }
            records.skip(next)?;
        }
        Ok(None)
    }

    /// A record's timestamp as a consumer sees it. Under LogAppendTime, the batch's timestamp overrides the record's.
    pub(crate) fn effective_timestamp_ms(&self, timestamp_ms: i64) -> i64 {
        if self.attributes() & flag::LOG_APPEND_TIME != 0 { self.max_timestamp_ms() } else { timestamp_ms }
    }

    pub(crate) fn attributes(&self) -> u16 {
        u16::from_be_bytes(field(&self.bytes, at::ATTRIBUTES))
    }

    pub(crate) fn base_timestamp_ms(&self) -> i64 {
        i64::from_be_bytes(field(&self.bytes, at::BASE_TIMESTAMP))
    }

    /// The bytes after the header: the records, which may be compressed.
    pub(crate) fn body(&self) -> &[u8] {
        &self.bytes[HEADER_BYTES..]
    }
}

/// Iterates over batches that are stored back to back. It ends after the first error.
pub struct Batches(pub Bytes);

impl Iterator for Batches {
    type Item = Result<Batch, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.0.is_empty()).then(|| Batch::split_from(&mut self.0).inspect_err(|_| self.0.clear()))
    }
}

impl Batch {
    /// Iterates over the batches in some bytes of a block, which `is_repacked` or not. It ends after the first error.
    pub fn all_in(mut bytes: Bytes, is_repacked: bool) -> impl Iterator<Item = Result<Self, BatchError>> {
        let split = if is_repacked { Self::split_from_repacked } else { Self::split_from };
        std::iter::from_fn(move || (!bytes.is_empty()).then(|| split(&mut bytes).inspect_err(|_| bytes.clear())))
    }
}

/// Reads the `N` bytes of the header field that begins at `at`.
pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}

/// Overwrites the header field that begins at `at`.
pub(crate) fn set(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

/// Sets the length, the record count and the CRC. Call it last, because a later change would invalidate the CRC.
pub(crate) fn finish_header(bytes: &mut [u8], record_count: i32) {
    let length = (bytes.len() - at::LEADER_EPOCH) as u32;
    set(bytes, at::LENGTH, &length.to_be_bytes());
    set(bytes, at::RECORD_COUNT, &record_count.to_be_bytes());
    let crc = crate::checksum(&bytes[at::ATTRIBUTES..]);
    set(bytes, at::CRC, &crc.to_be_bytes());
}
