//! Turns one entry of the input into a record.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use siltlog_records::json::{Json, Kind, Parser};
use siltlog_records::record::{Field, RecordForm, bytes_of};
use siltlog_records::time::{self, TimeUnit};
use siltlog_segment::{Header, Record};

use super::args::{Args, Unit};
use super::input::InputEntry;

/// A record as the input gives it, before it has a partition, a default timestamp and the headers from `-H`.
#[derive(Default)]
pub struct ParsedRecord<'a> {
    pub partition: Option<u32>,
    pub timestamp_ms: Option<i64>,
    key: Field<'a>,
    pub value: Field<'a>,
    /// The value's JSON, if a whole record gave it as a string.
    pub quoted_value: Option<&'a [u8]>,
    headers: Vec<(Cow<'a, [u8]>, Field<'a>)>,
    /// A key was to be taken from the entry, but it has no such separator or field.
    pub lacks_key: bool,
}

/// A JSON object whose fields are to be read.
enum JsonObject<'a> {
    /// Our own parser has read the object.
    Native(Json<'a>),
    /// serde_json has read the object, which is too deep or too large for our parser.
    Serde(BTreeMap<String, &'a RawValue>),
}

/// Parses one entry as the flags say. Returns `None` for a blank line, and for an entry that is not a record.
pub fn parse<'a>(args: &Args, parser: &'a mut Parser, entry: InputEntry<'a>) -> Result<Option<ParsedRecord<'a>>> {
    let text = match entry {
        InputEntry::Waiting => return Ok(None),
        InputEntry::Exported { partition, record, .. } => return Ok(Some(exported(args, partition, record))),
        InputEntry::Text(text) => text,
    };
    let is_json = args.reads_fields() || args.has_whole_records() || args.subject.is_some();
    // Files joined with cat have a byte order mark at the start of each.
    let text = if is_json { text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text) } else { text };
    if is_json && text.trim_ascii().is_empty() {
        return Ok(None);
    }
    if args.has_whole_records() {
        return whole_record(args, text).map(Some);
    }
    let mut parsed = ParsedRecord::default();
    let mut value = text;
    if let Some(separator) = args.key_separator.as_ref().map(String::as_bytes) {
        match memchr::memmem::find(text, separator) {
            Some(at) => (parsed.key, value) = (Some(text[..at].into()), &text[at + separator.len()..]),
            None => parsed.lacks_key = true,
        }
    }
    if args.reads_fields() {
        let object = match parser.parse(value).filter(|json| json.kind() == Kind::Object) {
            Some(json) => JsonObject::Native(json),
            None => JsonObject::Serde(json(value).context("it is not a JSON object")?),
        };
        if let Some(name) = &args.key_field {
            let key = object.field(name);
            parsed.lacks_key = key.is_none();
            parsed.key = key.map(key_of).transpose().with_context(|| format!("its field {name:?}"))?.flatten();
        }
        if let Some(name) = &args.timestamp_field {
            let time = object.field(name).with_context(|| format!("it has no field {name:?}"))?;
            let time =
                serde_json::from_slice(time).map_err(|_| anyhow!("{} is no time", String::from_utf8_lossy(time)));
            let time_ms = time.and_then(|time| timestamp_ms(time, args.timestamp_unit));
            parsed.timestamp_ms = Some(time_ms.with_context(|| format!("its field {name:?}"))?);
        }
    }
    Ok(Some(ParsedRecord { value: Some(value.into()), ..parsed }))
}

impl ParsedRecord<'_> {
    pub fn record<'a>(&'a self, more_headers: &'a [(String, String)], now_ms: i64) -> Record<'a> {
        let own = self.headers.iter().map(|(key, value)| Header { key, value: value.as_deref() });
        let more =
            more_headers.iter().map(|(key, value)| Header { key: key.as_bytes(), value: Some(value.as_bytes()) });
        let (key, value) = (self.key.as_deref(), self.value.as_deref());
        Record { timestamp_ms: self.timestamp_ms.unwrap_or(now_ms), key, value, headers: own.chain(more).collect() }
    }
}

fn exported<'a>(args: &Args, partition: u32, record: &Record<'a>) -> ParsedRecord<'a> {
    ParsedRecord {
        partition: Some(partition).filter(|_| !args.repartition),
        timestamp_ms: Some(record.timestamp_ms),
        key: record.key.map(Cow::from),
        value: record.value.map(Cow::from),
        quoted_value: None,
        headers: record.headers.iter().map(|header| (header.key.into(), header.value.map(Cow::from))).collect(),
        lacks_key: false,
    }
}

fn whole_record<'a>(args: &Args, text: &'a [u8]) -> Result<ParsedRecord<'a>> {
    let form: RecordForm<'_> =
        json(text).context("it is not a record; to store JSON lines as values, leave out --format json")?;
    let unit = args.timestamp_unit.or(Some(Unit::Ms));
    Ok(ParsedRecord {
        partition: form.partition.filter(|_| !args.repartition),
        timestamp_ms: form.timestamp.map(|time| timestamp_ms(time, unit)).transpose()?,
        key: form.key()?,
        value: form.value()?,
        quoted_value: form.quoted_value(),
        headers: form.headers()?,
        lacks_key: false,
    })
}

/// Deserializes a JSON object, with an error that suits one line of a longer input.
fn json<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    // serde would also fill a struct from an array.
    ensure!(text.trim_ascii_start().starts_with(b"{"), "each line must hold one object, in braces");
    // serde's own "line 1" would contradict the line number that the caller gives.
    serde_json::from_slice(text)
        .map_err(|error| anyhow!(error.to_string().replace(" at line 1 column ", " at column ")))
}

impl<'a> JsonObject<'a> {
    /// Returns the JSON text of the field with exactly this name. If there is none, dots in the name lead into nested
    /// objects.
    fn field(&self, name: &str) -> Option<&'a [u8]> {
        let nested = || {
            let (outer, inner) = name.split_once('.')?;
            let outer = match self {
                Self::Native(json) => Self::Native(member(*json, outer).filter(|json| json.kind() == Kind::Object)?),
                Self::Serde(members) => Self::Serde(serde_json::from_str(members.get(outer).copied()?.get()).ok()?),
            };
            outer.field(inner)
        };
        let own = match self {
            Self::Native(json) => member(*json, name).map(Json::text),
            Self::Serde(members) => members.get(name).copied().map(|json| json.get().as_bytes()),
        };
        own.or_else(nested)
    }
}

/// Finds a member by name. Of several with the same name it takes the last, as most parsers do.
fn member<'a>(object: Json<'a>, name: &str) -> Option<Json<'a>> {
    let is_named = |member: &Json<'_>| match member.written_name() {
        written if written.contains(&b'\\') => member.name().is_some_and(|own| own == name),
        written => written == name.as_bytes(),
    };
    object.children().filter(is_named).last()
}

/// Makes a key of a JSON value: a string's text, a null key for null, and any other value as it was written.
fn key_of(json: &[u8]) -> Result<Field<'_>> {
    /// Takes a JSON string as WTF-8, which is UTF-8 that may also have halves of surrogate pairs.
    struct Wtf8Bytes;

    impl serde::de::Visitor<'_> for Wtf8Bytes {
        type Value = Vec<u8>;

        fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str("a string")
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
            Ok(bytes.into())
        }
    }

    Ok(match json {
        b"null" => None,
        [b'"', text @ .., b'"'] if !text.contains(&b'\\') => Some(text.into()),
        // The string is unescaped to bytes, so that half a surrogate pair keeps its own three bytes. If each half
        // became U+FFFD, different keys would become one.
        [b'"', ..] => Some(
            serde::Deserializer::deserialize_bytes(&mut serde_json::Deserializer::from_slice(json), Wtf8Bytes)?.into(),
        ),
        // This refuses a value that is nested too deeply for a key. serde does not take NaN for JSON, so that is kept
        // as it was written.
        _ => Some(serde_json::from_slice(json).map_or(Ok(json.into()), bytes_of)?),
    })
}

fn timestamp_ms(json: &RawValue, unit: Option<Unit>) -> Result<i64> {
    let unit = unit.map(|unit| match unit {
        Unit::S => TimeUnit::S,
        Unit::Ms => TimeUnit::Ms,
        Unit::Us => TimeUnit::Us,
        Unit::Ns => TimeUnit::Ns,
    });
    Ok(time::timestamp_ms(json, unit)?)
}
