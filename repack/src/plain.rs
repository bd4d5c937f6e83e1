//! The plain form of a block: how its batches and their records are laid out.

use std::ops::Range;

use crate::{checksum, varint};

/// Where each field lies in a batch's header, counted from the two fields that the plain form puts before Kafka's.
pub mod at {
    use std::ops::Range;

    pub const PRODUCED_CODEC: Range<usize> = 0..1;
    pub const PRODUCED_BYTES: Range<usize> = 1..5;
    pub const BASE_OFFSET: Range<usize> = 5..13;
    pub const LENGTH: Range<usize> = 13..17;
    pub const LEADER_EPOCH: Range<usize> = 17..21;
    pub const MAGIC: Range<usize> = 21..22;
    pub const CRC: Range<usize> = 22..26;
    pub const ATTRIBUTES: Range<usize> = 26..28;
    pub const LAST_OFFSET_DELTA: Range<usize> = 28..32;
    pub const BASE_TIMESTAMP: Range<usize> = 32..40;
    pub const MAX_TIMESTAMP: Range<usize> = 40..48;
    pub const PRODUCER_ID: Range<usize> = 48..56;
    pub const PRODUCER_EPOCH: Range<usize> = 56..58;
    pub const BASE_SEQUENCE: Range<usize> = 58..62;
    pub const RECORD_COUNT: Range<usize> = 62..66;
}

pub const HEADER_BYTES: usize = at::RECORD_COUNT.end;
const MAGIC: i64 = 2;
const CODECS: Range<i64> = 0..5;
const CODEC_ATTRIBUTE: i64 = 0x07;

/// Divides a block into its batches. Returns `None` unless each is an uncompressed batch that passes its CRC.
pub fn batches(mut plain: &[u8]) -> Option<Vec<&[u8]>> {
    let mut batches = Vec::new();
    while !plain.is_empty() {
        let length = usize::try_from(get(plain.get(..HEADER_BYTES)?, at::LENGTH)).ok()?;
        let batch = plain.split_off(..at::LENGTH.end + length)?;
        let is_valid = batch.len() >= HEADER_BYTES
            && CODECS.contains(&get(batch, at::PRODUCED_CODEC))
            && get(batch, at::MAGIC) == MAGIC
            && get(batch, at::ATTRIBUTES) & CODEC_ATTRIBUTE == 0
            && get(batch, at::CRC) as u32 == checksum(&batch[at::CRC.end..]);
        batches.push(is_valid.then_some(batch)?);
    }
    Some(batches)
}

/// Reads a header field as a signed number.
#[inline]
pub fn get(batch: &[u8], field: Range<usize>) -> i64 {
    let (mut bytes, width) = ([0; 8], field.len());
    bytes[..width].copy_from_slice(&batch[field]);
    i64::from_be_bytes(bytes) >> (64 - 8 * width)
}

/// Overwrites a header field with the low bytes of `value`.
#[inline]
pub fn set(batch: &mut [u8], field: Range<usize>, value: i64) {
    let width = field.len();
    batch[field].copy_from_slice(&value.to_be_bytes()[8 - width..]);
}

/// Fills in the fields that follow from the rest of the batch. Call it last, since a later change would fail the CRC.
pub fn finish(batch: &mut [u8]) {
    set(batch, at::LENGTH, (batch.len() - at::LENGTH.end) as i64);
    set(batch, at::MAGIC, MAGIC);
    set(batch, at::CRC, checksum(&batch[at::CRC.end..]).into());
}

/// One record of a batch.
pub struct Record<'a> {
    pub attributes: u8,
    pub timestamp_delta: i64,
    pub offset_delta: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// All that follows the value: the number of headers, and the headers.
    pub headers: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes a record off the front of `records`. Returns `None` unless [`Self::put`] would write the same bytes.
    pub fn take(records: &mut &'a [u8]) -> Option<Self> {
        let mut rest = varint::take_nullable(records)??;
        Some(Self {
            attributes: *rest.split_off_first()?,
            timestamp_delta: varint::take_signed(&mut rest)?,
            offset_delta: varint::take_signed(&mut rest)?,
            key: varint::take_nullable(&mut rest)?,
            value: varint::take_nullable(&mut rest)?,
            headers: rest,
        })
    }

    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        let [key_len, value_len] = [self.key, self.value].map(|bytes| bytes.map_or(-1, |bytes| bytes.len() as i64));
        let [key, value] = [self.key, self.value].map(Option::unwrap_or_default);
        let varints = [self.timestamp_delta, self.offset_delta, key_len, value_len].map(varint::signed_bytes);
        let length = 1 + varints.iter().sum::<usize>() + key.len() + value.len() + self.headers.len();
        varint::put_signed(length as i64, out);
        out.push(self.attributes);
        varint::put_signed(self.timestamp_delta, out);
        varint::put_signed(self.offset_delta, out);
        varint::put_signed(key_len, out);
        out.extend_from_slice(key);
        varint::put_signed(value_len, out);
        out.extend_from_slice(value);
        out.extend_from_slice(self.headers);
    }
}
