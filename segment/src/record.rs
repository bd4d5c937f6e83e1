//! The encoding of one record. A single parser serves both validation, which streams and keeps nothing, and reading.

use std::io::BufRead;
use std::ops::Range;

use crate::BatchError;

/// One record, borrowing its bytes from a batch or from the caller.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Record<'a> {
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The headers keep their order, and a key may repeat.
    pub headers: Vec<Header<'a>>,
}

/// One of a record's headers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

/// What key compaction needs to know of a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordKey<'a> {
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    /// Whether its value is null.
    pub is_tombstone: bool,
}

pub(crate) const TRUNCATED_RECORD: BatchError = BatchError::Invalid("it holds fewer bytes than its records need");
const WRONG_LENGTH: BatchError = BatchError::Invalid("a record's length disagrees with its contents");

/// The bytes that the parser reads: a slice, whose fields are borrowed, or a stream, whose fields are skipped.
pub(crate) trait RecordSource {
    /// What reading a key or a value yields.
    type Field;
    fn byte(&mut self) -> Result<u8, BatchError>;
    fn field(&mut self, len: usize) -> Result<Self::Field, BatchError>;
    /// Grows by one with each byte read. Only the difference between two positions has a meaning.
    fn position(&self) -> usize;
    fn at_end(&mut self) -> Result<bool, BatchError>;
}

impl<'a> RecordSource for &'a [u8] {
    type Field = &'a [u8];

    fn byte(&mut self) -> Result<u8, BatchError> {
        self.split_off_first().copied().ok_or(TRUNCATED_RECORD)
    }

    fn field(&mut self, len: usize) -> Result<&'a [u8], BatchError> {
        self.split_off(..len).ok_or(TRUNCATED_RECORD)
    }

    fn position(&self) -> usize {
        usize::MAX - self.len()
    }

    fn at_end(&mut self) -> Result<bool, BatchError> {
        Ok(self.is_empty())
    }
}

/// Reads a decompressing stream in constant memory by skipping keys and values. It fails once it has read
/// `limit_bytes`.
pub(crate) struct SkippingSource<R> {
    stream: R,
    taken_bytes: usize,
    limit_bytes: usize,
}

impl<R: BufRead> SkippingSource<R> {
    pub fn new(stream: R, limit_bytes: usize) -> Self {
        Self { stream, taken_bytes: 0, limit_bytes }
    }

    /// Counts `len` more bytes against the limit.
    fn charge(&mut self, len: usize) -> Result<(), BatchError> {
        self.taken_bytes += len;
        if self.taken_bytes > self.limit_bytes {
            return Err(BatchError::TooLarge { limit_bytes: self.limit_bytes });
        }
        Ok(())
    }
}

impl<R: BufRead> RecordSource for SkippingSource<R> {
    type Field = ();

    fn byte(&mut self) -> Result<u8, BatchError> {
        self.charge(1)?;
        let byte = *self.stream.fill_buf()?.first().ok_or(TRUNCATED_RECORD)?;
        self.stream.consume(1);
        Ok(byte)
    }

    fn field(&mut self, mut len: usize) -> Result<(), BatchError> {
        self.charge(len)?;
        while len > 0 {
            let step = self.stream.fill_buf()?.len().min(len);
            if step == 0 {
                return Err(TRUNCATED_RECORD);
            }
            self.stream.consume(step);
            len -= step;
        }
        Ok(())
    }

    fn position(&self) -> usize {
        self.taken_bytes
    }

    fn at_end(&mut self) -> Result<bool, BatchError> {
        Ok(self.stream.fill_buf()?.is_empty())
    }
}

/// The fields with which a record begins.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RecordPrefix {
    /// The size of the whole record, including its length field.
    pub size_bytes: usize,
    pub timestamp_delta: i64,
    pub offset_delta: i32,
    /// Where the offset delta begins. Nothing from there on depends on the batch's base timestamp.
    pub offset_delta_at: usize,
    /// Where the prefix ends, and the key begins.
    key_at: usize,
}

/// The longest that a prefix can be: a length, the attributes, a timestamp delta and an offset delta.
pub(crate) const MAX_PREFIX_BYTES: usize = 5 + 1 + 10 + 5;

impl RecordPrefix {
    pub fn parse(encoded: &[u8]) -> Result<Self, BatchError> {
        let mut remaining = encoded;
        let length = usize::try_from(varint(&mut remaining)?).map_err(|_| WRONG_LENGTH)?;
        let size_bytes = encoded.len() - remaining.len() + length;
        remaining.byte()?;
        let timestamp_delta = zigzag(&mut remaining, 10)?;
        let offset_delta_at = encoded.len() - remaining.len();
        let offset_delta = varint(&mut remaining)?;
        let key_at = encoded.len() - remaining.len();
        if size_bytes < key_at {
            return Err(WRONG_LENGTH);
        }
        Ok(Self { size_bytes, timestamp_delta, offset_delta, offset_delta_at, key_at })
    }

    /// Returns where the key lies in `encoded`, and whether the value is null. `encoded` may end after the value's
    /// length.
    pub fn find_key(&self, encoded: &[u8]) -> Result<(Option<Range<usize>>, bool), BatchError> {
        let mut remaining = encoded.get(self.key_at..).ok_or(TRUNCATED_RECORD)?;
        let key = nullable(&mut remaining)?;
        let key_end = encoded.len() - remaining.len();
        Ok((key.map(|key| key_end - key.len()..key_end), varint(&mut remaining)? == -1))
    }

    /// Fills `out` with the bytes that the record must begin with if its batch's base timestamp moves `shift_ms`
    /// earlier. Returns how many of the record's bytes they replace.
    pub fn shift(&self, shift_ms: i64, out: &mut Vec<u8>) -> usize {
        out.clear();
        if shift_ms == 0 {
            return 0;
        }
        let timestamp_delta = self.timestamp_delta.wrapping_add(shift_ms);
        put_zigzag((1 + zigzag_bytes(timestamp_delta) + self.size_bytes - self.offset_delta_at) as i64, out);
        out.push(0);
        put_zigzag(timestamp_delta, out);
        self.offset_delta_at
    }

    /// Appends `encoded`, the whole record, to a batch that begins `shift_ms` and `shift_offsets` before its own.
    pub fn write_moved(&self, encoded: &[u8], shift_ms: i64, shift_offsets: i32, out: &mut Vec<u8>) {
        let deltas = [self.timestamp_delta.wrapping_add(shift_ms), i64::from(self.offset_delta + shift_offsets)];
        let rest = &encoded[self.key_at..];
        put_zigzag((1 + zigzag_bytes(deltas[0]) + zigzag_bytes(deltas[1]) + rest.len()) as i64, out);
        out.push(0);
        deltas.into_iter().for_each(|delta| put_zigzag(delta, out));
        out.extend_from_slice(rest);
    }
}

/// A record without its headers. `F` is its source's [`RecordSource::Field`].
pub(crate) struct ParsedRecord<F> {
    pub size_bytes: usize,
    pub timestamp_ms: i64,
    pub offset_delta: i32,
    pub key: Option<F>,
    pub value: Option<F>,
}

/// Parses the next record, and calls `header` with the key and value of each header.
pub(crate) fn parse<S: RecordSource>(
    source: &mut S,
    base_timestamp_ms: i64,
    mut header: impl FnMut(S::Field, Option<S::Field>),
) -> Result<ParsedRecord<S::Field>, BatchError> {
    let size = varint(source)?;
    let start = source.position();
    source.byte()?;
    let timestamp_ms = base_timestamp_ms.wrapping_add(zigzag(source, 10)?);
    let offset_delta = varint(source)?;
    let key = nullable(source)?;
    let value = nullable(source)?;
    let headers = u32::try_from(varint(source)?).map_err(|_| BatchError::Invalid("a header count is negative"))?;
    for _ in 0..headers {
        let key = nullable(source)?.ok_or(BatchError::Invalid("a header key is null"))?;
        header(key, nullable(source)?);
    }
    let size_bytes = source.position() - start;
    if usize::try_from(size) != Ok(size_bytes) {
        return Err(WRONG_LENGTH);
    }
    Ok(ParsedRecord { size_bytes, timestamp_ms, offset_delta, key, value })
}

/// Reads the next record into `record`, and returns its offset delta.
pub(crate) fn read<'a>(
    remaining: &mut &'a [u8],
    base_timestamp_ms: i64,
    record: &mut Record<'a>,
) -> Result<i32, BatchError> {
    record.headers.clear();
    let parsed = parse(remaining, base_timestamp_ms, |key, value| record.headers.push(Header { key, value }))?;
    (record.timestamp_ms, record.key, record.value) = (parsed.timestamp_ms, parsed.key, parsed.value);
    Ok(parsed.offset_delta)
}

fn nullable<S: RecordSource>(source: &mut S) -> Result<Option<S::Field>, BatchError> {
    match varint(source)? {
        -1 => Ok(None),
        len if len >= 0 => source.field(len as usize).map(Some),
        _ => Err(BatchError::Invalid("a field's length is negative")),
    }
}

fn varint(source: &mut impl RecordSource) -> Result<i32, BatchError> {
    i32::try_from(zigzag(source, 5)?).map_err(|_| BatchError::Invalid("a varint overflows"))
}

/// Reads a zigzag-encoded varint of at most `max_bytes`.
fn zigzag(source: &mut impl RecordSource, max_bytes: u32) -> Result<i64, BatchError> {
    let mut raw = 0u64;
    for index in 0..max_bytes {
        let byte = source.byte()?;
        raw |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Ok((raw >> 1) as i64 ^ -((raw & 1) as i64));
        }
    }
    Err(BatchError::Invalid("a varint overflows"))
}

impl Record<'_> {
    /// The most bytes that this record can take in a batch.
    pub fn max_encoded_bytes(&self) -> usize {
        self.size(i64::MIN, i32::MAX) + 5
    }

    pub(crate) fn write(&self, base_timestamp_ms: i64, offset_delta: i32, out: &mut Vec<u8>) {
        let timestamp_delta = self.timestamp_ms.wrapping_sub(base_timestamp_ms);
        put_zigzag(self.size(timestamp_delta, offset_delta) as i64, out);
        out.push(0);
        put_zigzag(timestamp_delta, out);
        put_zigzag(offset_delta.into(), out);
        put_nullable(self.key, out);
        put_nullable(self.value, out);
        put_zigzag(self.headers.len() as i64, out);
        for header in &self.headers {
            put_nullable(Some(header.key), out);
            put_nullable(header.value, out);
        }
    }

    /// The record's encoded size, without its length field.
    fn size(&self, timestamp_delta: i64, offset_delta: i32) -> usize {
        let field = |field: Option<&[u8]>| field.map_or(1, |bytes| zigzag_bytes(bytes.len() as i64) + bytes.len());
        let headers: usize = self.headers.iter().map(|header| field(Some(header.key)) + field(header.value)).sum();
        let numbers = [timestamp_delta, offset_delta.into(), self.headers.len() as i64].map(zigzag_bytes);
        1 + numbers.iter().sum::<usize>() + field(self.key) + field(self.value) + headers
    }
}

fn put_nullable(field: Option<&[u8]>, out: &mut Vec<u8>) {
    put_zigzag(field.map_or(-1, |bytes| bytes.len() as i64), out);
    out.extend_from_slice(field.unwrap_or_default());
}

fn put_zigzag(value: i64, out: &mut Vec<u8>) {
    let mut raw = ((value << 1) ^ (value >> 63)) as u64;
    while raw >= 0x80 {
        out.push(raw as u8 | 0x80);
        raw >>= 7;
    }
    out.push(raw as u8);
}

fn zigzag_bytes(value: i64) -> usize {
    let raw = ((value << 1) ^ (value >> 63)) as u64;
    (raw | 1).ilog2() as usize / 7 + 1
}
