//! Writes a stored record in its JSON form.

use std::io::{self, Write};

use base64_simd::STANDARD;
use siltlog_metadata::Offset;
use siltlog_segment::Record;

use crate::decode::Part;

/// A multiple of three, so that only the last piece of base64 is padded.
const BASE64_PIECE_BYTES: usize = 48 << 10;

/// Writes the record as one JSON object, with no line break in or after it.
pub fn write(out: &mut impl Write, topic: &str, partition: u32, offset: Offset, record: &Record<'_>) -> io::Result<()> {
    write_decoded(out, topic, partition, offset, record, [None; 2])
}

/// Does what [`write`] does, but with the JSON in `decoded` in place of the key and the value.
pub fn write_decoded(
    out: &mut impl Write,
    topic: &str,
    partition: u32,
    offset: Offset,
    record: &Record<'_>,
    decoded: [Option<&str>; 2],
) -> io::Result<()> {
    write_with(out, topic, partition, offset, record, decoded, &mut |out, text| Ok(serde_json::to_writer(out, text)?))
}

/// Does what [`write_decoded`] does, but leaves it to `quote` to write each text as a JSON string.
pub(super) fn write_with<W: Write>(
    out: &mut W,
    topic: &str,
    partition: u32,
    offset: Offset,
    record: &Record<'_>,
    decoded: [Option<&str>; 2],
    quote: &mut impl FnMut(&mut W, &str) -> io::Result<()>,
) -> io::Result<()> {
    out.write_all(b"{")?;
    write_field(out, "topic", Some(topic.as_bytes()), quote)?;
    write!(out, r#","partition":{partition},"offset":{offset},"timestamp":{}"#, record.timestamp_ms)?;
    for ((name, stored), json) in [("key", record.key), ("value", record.value)].into_iter().zip(decoded) {
        out.write_all(b",")?;
        match json {
            Some(json) => write!(out, r#""{name}":{json}"#)?,
            None => write_field(out, name, stored, quote)?,
        }
    }
    out.write_all(br#","headers":["#)?;
    // JSON has taken the place of the encoding that such a header names.
    let is_outdated = |name: &[u8]| {
        [Part::Key, Part::Value].iter().zip(decoded).any(|(part, json)| json.is_some() && name == part.header_name())
    };
    for (index, header) in record.headers.iter().filter(|header| !is_outdated(header.key)).enumerate() {
        out.write_all(if index == 0 { b"{" } else { b",{" })?;
        write_field(out, "key", Some(header.key), quote)?;
        out.write_all(b",")?;
        write_field(out, "value", header.value, quote)?;
        out.write_all(b"}")?;
    }
    out.write_all(b"]}")
}

fn write_field<W: Write>(
    out: &mut W,
    name: &str,
    bytes: Option<&[u8]>,
    quote: &mut impl FnMut(&mut W, &str) -> io::Result<()>,
) -> io::Result<()> {
    let Some(bytes) = bytes else { return write!(out, r#""{name}":null"#) };
    if let Ok(text) = str::from_utf8(bytes) {
        write!(out, r#""{name}":"#)?;
        return quote(out, text);
    }
    write!(out, r#""{name}_base64":""#)?;
    for piece in bytes.chunks(BASE64_PIECE_BYTES) {
        out.write_all(STANDARD.encode_to_string(piece).as_bytes())?;
    }
    out.write_all(b"\"")
}
