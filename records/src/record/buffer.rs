//! Holds records as JSON in memory, at little more than their own size.
//!
//! JSON takes six bytes for a zero byte, and zeros are what compresses best, so a small batch can become a huge
//! response. A string that escaping would enlarge much is therefore kept as it is, and is escaped a piece at a time
//! while it is sent.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::ops::Range;

use serde_json::json;
use siltlog_metadata::Offset;
use siltlog_segment::Record;

use super::write::write_with;
use crate::decode::ReadablePair;

/// JSON that is being gathered for a response, in which some strings may not have been escaped yet.
#[derive(Debug, Default, Clone)]
pub struct JsonBuffer {
    bytes: Vec<u8>,
    deferred: DeferredEscapes,
}

/// What is left to do to the bytes of a [`JsonBuffer`] before they are JSON.
#[derive(Debug, Default, Clone)]
pub struct DeferredEscapes {
    /// The positions of the strings that have not been escaped, in order and without their quotes.
    texts: VecDeque<Range<usize>>,
    /// How many bytes escaping those strings adds.
    growth_bytes: usize,
}

/// Counts the bytes that are written to it.
struct ByteCounter(usize);

/// A string of this size or more is never escaped into memory, not even to see how much it grows.
const LARGE_BYTES: usize = 256 << 10;
/// A string shorter than this is always escaped at once, because deferring it would save too little.
const SMALL_BYTES: usize = 64;
/// How many bytes of the buffer are sent as one piece, when some strings still have to be escaped.
const PIECE_BYTES: usize = 32 << 10;

impl JsonBuffer {
    /// The size that the JSON will have when it is sent, with every string escaped.
    pub fn sent_bytes(&self) -> usize {
        self.bytes.len() + self.deferred.growth_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds bytes that need no escape.
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Adds a record in its JSON form.
    pub fn push_record(&mut self, topic: &str, partition: u32, offset: Offset, record: &Record<'_>) {
        // A vector that grows is held twice for a moment, so the room is reserved once. It allows for base64, and for
        // what the caller adds.
        let size_bytes = record.max_encoded_bytes();
        if size_bytes >= LARGE_BYTES {
            self.bytes.reserve(size_bytes / 2 * 3 + LARGE_BYTES);
        }
        let mut quote = |out: &mut Vec<u8>, text: &str| self.deferred.quote(out, text);
        write_with(&mut self.bytes, topic, partition, offset, record, [None; 2], &mut quote)
            .expect("memory takes any write");
    }

    /// Adds the fields `key_decoded` and `value_decoded` to the last record, for the parts that have a schema.
    pub fn add_decoded(&mut self, decoded: &ReadablePair) {
        for (name, part) in [("key", &decoded.key), ("value", &decoded.value)] {
            let fields = match part {
                Some(Ok(found)) => {
                    json!({"json": found.json, "schema_id": found.schema_id, "schema_name": found.schema_name})
                }
                Some(Err(error)) => json!({"error": error.to_string()}),
                None => continue,
            };
            assert_eq!(self.bytes.pop(), Some(b'}'), "a record has just been added");
            write!(self.bytes, r#","{name}_decoded":{fields}}}"#).expect("memory takes any write");
        }
    }

    pub fn append(&mut self, other: Self) {
        // A record that is alone may be very large, so it is not copied.
        if self.is_empty() {
            *self = other;
            return;
        }
        let start = self.bytes.len();
        self.deferred.texts.extend(other.deferred.texts.iter().map(|text| start + text.start..start + text.end));
        self.deferred.growth_bytes += other.deferred.growth_bytes;
        self.push(&other.bytes);
    }

    /// Returns the bytes, and the escapes that must be applied to them before they are JSON.
    pub fn into_parts(self) -> (Vec<u8>, DeferredEscapes) {
        (self.bytes, self.deferred)
    }
}

impl DeferredEscapes {
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Yields the finished JSON in small pieces. `bytes` must be those that came with these escapes.
    pub fn apply(mut self, bytes: impl AsRef<[u8]>) -> impl Iterator<Item = Vec<u8>> {
        let mut position = 0;
        std::iter::from_fn(move || {
            let (bytes, mut piece) = (bytes.as_ref(), Vec::new());
            let piece_end = bytes.len().min(position + PIECE_BYTES);
            while position < piece_end {
                let text = self.texts.front().cloned().unwrap_or(bytes.len()..bytes.len());
                if position < text.start {
                    piece.extend_from_slice(&bytes[position..text.start.min(piece_end)]);
                    position = text.start.min(piece_end);
                    continue;
                }
                let is_boundary = |at: &usize| bytes[*at] & 0xc0 != 0x80;
                let end = (piece_end..text.end).find(is_boundary).unwrap_or(text.end);
                let text_piece =
                    str::from_utf8(&bytes[position..end]).expect("it was text, and is cut between characters");
                let quoted = serde_json::to_vec(text_piece).expect("any text can be JSON");
                piece.extend_from_slice(&quoted[1..quoted.len() - 1]);
                position = end;
                if end == text.end {
                    self.texts.pop_front();
                }
            }
            (!piece.is_empty()).then_some(piece)
        })
    }

    /// Writes `text` in quotes, either escaped or with its escaping deferred.
    fn quote(&mut self, out: &mut Vec<u8>, text: &str) -> io::Result<()> {
        let start = out.len();
        let quoted_bytes = if text.len() >= LARGE_BYTES {
            let mut counter = ByteCounter(0);
            serde_json::to_writer(&mut counter, text)?;
            counter.0
        } else {
            serde_json::to_writer(&mut *out, text)?;
            let quoted_bytes = out.len() - start;
            if text.len() < SMALL_BYTES || quoted_bytes <= text.len() / 2 * 3 {
                return Ok(());
            }
            out.truncate(start);
            quoted_bytes
        };
        write!(out, "\"{text}\"")?;
        let growth_bytes = quoted_bytes - (text.len() + 2);
        if growth_bytes > 0 {
            self.texts.push_back(start + 1..out.len() - 1);
            self.growth_bytes += growth_bytes;
        }
        Ok(())
    }
}

impl Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use siltlog_segment::Header;

    use super::*;

    #[test]
    fn a_buffer_sends_the_same_json_as_is_written_directly_and_stays_near_the_size_of_its_records() {
        let mut rng = StdRng::seed_from_u64(1);
        let (mut buffer, mut written, mut record_bytes) = (JsonBuffer::default(), Vec::new(), 0);
        for offset in 0..40 {
            let [key, value, header] = [(); 3].map(|()| {
                let units: [&[u8]; 5] = [b"\0", b"a", "\0😀\u{1}\"ü".as_bytes(), b"\xff", b"\\\n"];
                let unit = units.choose(&mut rng).unwrap();
                let size_bytes = *[0, 10, SMALL_BYTES, 999, PIECE_BYTES + 9, LARGE_BYTES + 9].choose(&mut rng).unwrap();
                unit.repeat(size_bytes / unit.len())
            });
            let headers = vec![Header { key: &header, value: None }];
            let record = Record { timestamp_ms: 1, key: Some(&key), value: Some(&value), headers };
            let mut single = JsonBuffer::default();
            single.push_record("t", 0, Offset(offset), &record);
            buffer.append(single);
            crate::record::write(&mut written, "t", 0, Offset(offset), &record).unwrap();
            record_bytes += record.max_encoded_bytes();
        }
        assert_eq!(buffer.sent_bytes(), written.len());
        let (bytes, escapes) = buffer.into_parts();
        assert!(bytes.len() < record_bytes / 2 * 3 && written.len() > 2 * record_bytes);
        assert!(escapes.apply(bytes).flatten().eq(written));
    }
}
