use std::io::{self, Write};

use base64_simd::STANDARD;
use siltlog_segment::Record;

/// Counts the bytes that are written to it.
struct Counter(usize);

/// From this size a record is measured before it is appended.
const LARGE_BYTES: usize = 1 << 20;
/// A multiple of three, so that only the last piece of base64 is padded.
const BASE64_PIECE_BYTES: usize = 48 << 10;

/// As [`write`], into memory. A large record gets its room at once, with some to spare for what the caller adds, because
/// a vector that grows is held twice for a moment.
pub fn append(out: &mut Vec<u8>, topic: &str, partition: u32, offset: i64, record: &Record<'_>) {
    if record.max_encoded_bytes() >= LARGE_BYTES {
        let mut counter = Counter(0);
        write(&mut counter, topic, partition, offset, record).expect("counting cannot fail");
        out.reserve(counter.0 + LARGE_BYTES / 2);
    }
    write(out, topic, partition, offset, record).expect("memory takes any write");
}

pub fn write(out: &mut impl Write, topic: &str, partition: u32, offset: i64, record: &Record<'_>) -> io::Result<()> {
    out.write_all(b"{")?;
    write_field(out, "topic", Some(topic.as_bytes()))?;
    write!(out, r#","partition":{partition},"offset":{offset},"timestamp":{},"#, record.timestamp_ms)?;
    write_pair(out, record.key, record.value)?;
    out.write_all(br#","headers":["#)?;
    for (index, header) in record.headers.iter().enumerate() {
        out.write_all(if index == 0 { b"{" } else { b",{" })?;
        write_pair(out, Some(header.key), header.value)?;
        out.write_all(b"}")?;
    }
    out.write_all(b"]}")
}

fn write_pair(out: &mut impl Write, key: Option<&[u8]>, value: Option<&[u8]>) -> io::Result<()> {
    write_field(out, "key", key)?;
    out.write_all(b",")?;
    write_field(out, "value", value)
}

fn write_field(out: &mut impl Write, name: &str, bytes: Option<&[u8]>) -> io::Result<()> {
    match bytes.map(str::from_utf8).transpose() {
        Ok(text) => {
            write!(out, r#""{name}":"#)?;
            Ok(serde_json::to_writer(out, &text)?)
        }
        Err(_) => {
            write!(out, r#""{name}_base64":""#)?;
            for piece in bytes.unwrap_or_default().chunks(BASE64_PIECE_BYTES) {
                out.write_all(STANDARD.encode_to_string(piece).as_bytes())?;
            }
            out.write_all(b"\"")
        }
    }
}

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
