//! Reads a batch's records one at a time. A batch can decompress to 256 MiB, so it is never held whole.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use crate::record::{self, MAX_PREFIX_BYTES, Record, RecordKey, RecordPrefix, TRUNCATED_RECORD};
use crate::{Batch, BatchError, Codec, MAX_DECOMPRESSED_BYTES};

/// A cursor over the records of a batch. It buffers about a megabyte of them, or one record if that is larger.
pub struct Records<'a> {
    batch: &'a Batch,
    /// The decoder for the bytes after the buffer. It is `None` once it has ended, and for a batch that is not
    /// compressed.
    stream: Option<Box<dyn Read + 'a>>,
    buffer: Cow<'a, [u8]>,
    /// Where the next record begins in the buffer.
    position: usize,
    /// How many decompressed bytes came before the buffer.
    dropped_bytes: usize,
    records_left: i32,
}

/// What is known about a record from its prefix alone, without holding its key or value.
#[derive(Debug, Clone, Copy)]
pub struct RecordSummary {
    pub offset_delta: i32,
    pub timestamp_ms: i64,
    /// The record's size after decompression.
    pub size_bytes: usize,
    pub(crate) prefix: RecordPrefix,
}

/// Most batches fit in a buffer of this size, and are then decompressed only once even if they are read twice.
const BUFFER_BYTES: usize = 1 << 20;

impl Batch {
    /// Returns a cursor that stands before the first record.
    pub fn records(&self) -> Result<Records<'_>, BatchError> {
        let (stream, buffer) = match self.codec()? {
            Codec::None => (None, self.body()),
            codec => (Some(codec.decoder(self.body(), MAX_DECOMPRESSED_BYTES)?), &[][..]),
        };
        let (buffer, records_left) = (buffer.into(), self.record_count());
        Ok(Records { batch: self, stream, buffer, position: 0, dropped_bytes: 0, records_left })
    }

    /// The memory that [`Self::records`] takes. Reading a record that is larger than the buffer takes more.
    pub fn decoder_bytes(&self) -> Result<usize, BatchError> {
        match self.codec()? {
            Codec::None => Ok(0),
            codec => Ok(BUFFER_BYTES + codec.decoder_bytes(self.body())?),
        }
    }
}

impl Records<'_> {
    /// Describes the next record without moving past it.
    pub fn peek(&mut self) -> Result<Option<RecordSummary>, BatchError> {
        if self.records_left <= 0 {
            return Ok(None);
        }
        self.fill(MAX_PREFIX_BYTES)?;
        let prefix = RecordPrefix::parse(&self.buffer[self.position..])?;
        let RecordPrefix { size_bytes, timestamp_delta, offset_delta, .. } = prefix;
        if self.passed_bytes() + size_bytes > MAX_DECOMPRESSED_BYTES && self.stream.is_some() {
            return Err(BatchError::TooLarge { limit_bytes: MAX_DECOMPRESSED_BYTES });
        }
        let timestamp_ms =
            self.batch.effective_timestamp_ms(self.batch.base_timestamp_ms().wrapping_add(timestamp_delta));
        Ok(Some(RecordSummary { offset_delta, timestamp_ms, size_bytes, prefix }))
    }

    /// Reads the record that [`Self::peek`] has just described.
    pub fn read(&mut self, next: RecordSummary) -> Result<Record<'_>, BatchError> {
        self.fill(next.size_bytes)?;
        let mut encoded = self.buffer.get(self.position..self.position + next.size_bytes).ok_or(TRUNCATED_RECORD)?;
        (self.position, self.records_left) = (self.position + next.size_bytes, self.records_left - 1);
        let mut record = Record::default();
        record::read(&mut encoded, 0, &mut record)?;
        record.timestamp_ms = next.timestamp_ms;
        Ok(record)
    }

    /// Skips the record that [`Self::peek`] has just described, in constant memory.
    pub fn skip(&mut self, next: RecordSummary) -> Result<(), BatchError> {
        self.copy(next, 0, &mut io::sink())
    }

    /// The decompressed size of the records that have been read or skipped.
    pub fn passed_bytes(&self) -> usize {
        self.dropped_bytes + self.position
    }

    /// Returns the key of the record that [`Self::peek`] has just described, without moving past the record or holding
    /// a large value.
    pub(crate) fn peek_key(&mut self, next: RecordSummary) -> Result<RecordKey<'_>, BatchError> {
        let mut wanted_bytes = next.size_bytes.min(BUFFER_BYTES);
        let (key, is_tombstone) = loop {
            self.fill(wanted_bytes)?;
            match next.prefix.find_key(self.buffered(next)) {
                Err(_) if wanted_bytes < next.size_bytes => wanted_bytes = next.size_bytes.min(2 * wanted_bytes),
                found => break found?,
            }
        };
        Ok(RecordKey { timestamp_ms: next.timestamp_ms, key: key.map(|key| &self.buffered(next)[key]), is_tombstone })
    }

    /// Like [`Self::skip`], but writes the record to `out`, leaving out its first `omitted_bytes`.
    pub(crate) fn copy(
        &mut self,
        next: RecordSummary,
        omitted_bytes: usize,
        out: &mut (impl Write + ?Sized),
    ) -> Result<(), BatchError> {
        let buffered = self.buffered(next);
        out.write_all(&buffered[omitted_bytes..])?;
        let beyond_bytes = next.size_bytes - buffered.len();
        self.records_left -= 1;
        if beyond_bytes == 0 {
            self.position += next.size_bytes;
            return Ok(());
        }
        let stream = self.stream.as_mut().ok_or(TRUNCATED_RECORD)?;
        if io::copy(&mut stream.take(beyond_bytes as u64), out)? < beyond_bytes as u64 {
            return Err(TRUNCATED_RECORD);
        }
        (self.dropped_bytes, self.position) = (self.dropped_bytes + self.buffer.len() + beyond_bytes, 0);
        self.buffer.to_mut().clear();
        Ok(())
    }

    /// As much of the next record as the buffer has.
    fn buffered(&self, next: RecordSummary) -> &[u8] {
        &self.buffer[self.position..self.buffer.len().min(self.position + next.size_bytes)]
    }

    /// Goes back to the first record.
    pub(crate) fn rewind(&mut self) -> Result<(), BatchError> {
        match self.dropped_bytes {
            0 => (self.position, self.records_left) = (0, self.batch.record_count()),
            _ => *self = self.batch.records()?,
        }
        Ok(())
    }

    /// Decompresses until the buffer has `size_bytes` from the next record's start, or the batch ends.
    fn fill(&mut self, size_bytes: usize) -> Result<(), BatchError> {
        let is_short = self.buffer.len() - self.position < size_bytes;
        let Some(stream) = self.stream.as_mut().filter(|_| is_short) else { return Ok(()) };
        let buffer = self.buffer.to_mut();
        buffer.drain(..self.position);
        self.dropped_bytes += std::mem::take(&mut self.position);
        let wanted_bytes = size_bytes.max(BUFFER_BYTES) - buffer.len();
        if size_bytes > BUFFER_BYTES {
            // Growing by steps would copy a large record, and so hold it twice.
            buffer.reserve_exact(wanted_bytes);
        }
        if stream.take(wanted_bytes as u64).read_to_end(buffer)? < wanted_bytes {
            self.stream = None;
        }
        Ok(())
    }
}
