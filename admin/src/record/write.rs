use std::io::{self, Write};

use base64_simd::STANDARD;
use siltlog_segment::Record;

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
        Err(_) => write!(out, r#""{name}_base64":"{}""#, STANDARD.encode_to_string(bytes.unwrap_or_default())),
    }
}
