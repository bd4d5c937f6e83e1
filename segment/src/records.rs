//! Reads a batch's records one at a time. A batch can decompress to 256 MiB, so it is never held whole.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use crate::record::{self, CUT_SHORT, MAX_PREFIX_BYTES, Prefix, Record, RecordKey};
use crate::{Batch, BatchError, Codec, MAX_DECOMPRESSED_BYTES};

/// The records of a batch, in order. It holds about a megabyte of them, or one record if that is larger.
pub struct Records<'a> {
    batch: &'a Batch,
    /// What has not been decompressed yet. It is `None` at the end, and for a batch that is not compressed.
    stream: Option<Box<dyn Read + 'a>>,
    buffer: Cow<'a, [u8]>,
    /// Where the next record begins in the buffer.
    position: usize,
    /// How many decompressed bytes came before the buffer.
    dropped_bytes: usize,
    records_left: i32,
}

/// What can be told of a record without holding it.
#[derive(Debug, Clone, Copy)]
pub struct RecordSummary {
    pub offset_delta: i32,
    pub timestamp_ms: i64,
    /// After decompression.
    pub size_bytes: usize,
    pub(crate) prefix: Prefix,
}

/// Most batches fit, and are then decompressed only once even if they are read twice.
const BUFFER_BYTES: usize = 1 << 20;

impl Batch {
    pub fn records(&self) -> Result<Records<'_>, BatchError> {
        let (stream, buffer) = match self.codec()? {
            Codec::None => (None, self.body()),
            codec => (Some(codec.decoder(self.body(), MAX_DECOMPRESSED_BYTES)?), &[][..]),
        };
        let (buffer, records_left) = (buffer.into(), self.record_count());
        Ok(Records { batch: self, stream, buffer, position: 0, dropped_bytes: 0, records_left })
    }

    /// The memory that [`Self::records`] takes, beside that of a record which is larger than its buffer.
    pub fn decoder_bytes(&self) -> Result<usize, BatchError> {
        match self.codec()? {
            Codec::None => Ok(0),
            codec => Ok(BUFFER_BYTES + codec.decoder_bytes(self.body())?),
        }
    }
}

impl Records<'_> {
    /// Describes the next record, and stays before it.
    pub fn peek(&mut self) -> Result<Option<RecordSummary>, BatchError> {
        if self.records_left <= 0 {
            return Ok(None);
        }
        self.fill(MAX_PREFIX_BYTES)?;
        let prefix = Prefix::parse(&self.buffer[self.position..])?;
        let Prefix { size_bytes, timestamp_delta, offset_delta, .. } = prefix;
        if self.passed_bytes() + size_bytes > MAX_DECOMPRESSED_BYTES && self.stream.is_some() {
            return Err(BatchError::TooLarge { limit_bytes: MAX_DECOMPRESSED_BYTES });
        }
        let timestamp_ms = self.batch.as_read(self.batch.base_timestamp_ms().wrapping_add(timestamp_delta));
        Ok(Some(RecordSummary { offset_delta, timestamp_ms, size_bytes, prefix }))
    }

    /// Takes the record that [`Self::peek`] has just described.
    pub fn read(&mut self, next: RecordSummary) -> Result<Record<'_>, BatchError> {
        self.fill(next.size_bytes)?;
        let mut encoded = self.buffer.get(self.position..self.position + next.size_bytes).ok_or(CUT_SHORT)?;
        (self.position, self.records_left) = (self.position + next.size_bytes, self.records_left - 1);
        let mut record = Record::default();
        record::read(&mut encoded, 0, &mut record)?;
        record.timestamp_ms = next.timestamp_ms;
        Ok(record)
    }

    /// Passes over the record that [`Self::peek`] has just described, in constant memory.
    pub fn skip(&mut self, next: RecordSummary) -> Result<(), BatchError> {
        self.copy(next, 0, &mut io::sink())
    }

    /// The decompressed size of the records that have been read or skipped.
    pub fn passed_bytes(&self) -> usize {
        self.dropped_bytes + self.position
    }

    /// The key of the record that [`Self::peek`] has just described. It stays before the record, and does not hold a
    /// large value.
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

    /// As [`Self::skip`], but writes the record to `out`, less `omitted_bytes` of its prefix.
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
        let stream = self.stream.as_mut().ok_or(CUT_SHORT)?;
        if io::copy(&mut stream.take(beyond_bytes as u64), out)? < beyond_bytes as u64 {
            return Err(CUT_SHORT);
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
