//! A record as one line of JSON. Bytes that are not UTF-8 go under a `_base64` name; null is not empty.

use std::borrow::Cow;
use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::value::RawValue;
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
        Err(_) => write!(out, r#""{name}_base64":"{}""#, STANDARD.encode(bytes.unwrap_or_default())),
    }
}

/// Unknown fields are refused: a line of plain JSON would otherwise be stored as a record with no value.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a record such as {\"key\":\"k\",\"value\":\"v\"}")]
pub struct RecordForm<'a> {
    pub partition: Option<u32>,
    #[serde(borrow)]
    pub timestamp: Option<&'a RawValue>,
    key: Option<&'a RawValue>,
    key_base64: Option<String>,
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
    headers: Option<Vec<HeaderForm<'a>>>,
    #[serde(rename = "topic")]
    _topic: Option<serde::de::IgnoredAny>,
    #[serde(rename = "offset")]
    _offset: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a header such as {\"key\":\"k\",\"value\":\"v\"}")]
struct HeaderForm<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    key_base64: Option<String>,
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
}

pub type Field<'a> = Option<Cow<'a, [u8]>>;

impl<'a> RecordForm<'a> {
    pub fn key(&self) -> Result<Field<'a>> {
        either("key", self.key, &self.key_base64)
    }

    pub fn value(&self) -> Result<Field<'a>> {
        either("value", self.value, &self.value_base64)
    }

    pub fn headers(&self) -> Result<Vec<(Cow<'a, [u8]>, Field<'a>)>> {
        let header = |header: &HeaderForm<'a>| {
            let key = either("key", header.key, &header.key_base64)?.context("a header has no key")?;
            Ok((key, either("value", header.value, &header.value_base64)?))
        };
        self.headers.iter().flatten().map(header).collect()
    }
}

fn either<'a>(name: &str, plain: Option<&'a RawValue>, base64: &Option<String>) -> Result<Field<'a>> {
    match (plain, base64) {
        (Some(_), Some(_)) => bail!("it has both {name} and {name}_base64"),
        (_, Some(base64)) => {
            Ok(Some(STANDARD.decode(base64).with_context(|| format!("{name}_base64 is not base64"))?.into()))
        }
        (plain, None) => plain.map(bytes_of).transpose(),
    }
}

/// A string's text; any other JSON as it was written.
pub fn bytes_of(json: &RawValue) -> Result<Cow<'_, [u8]>> {
    let json = json.get();
    Ok(match json.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
        Some(text) if text.contains('\\') => serde_json::from_str::<String>(json)?.into_bytes().into(),
        text => text.unwrap_or(json).as_bytes().into(),
    })
}
