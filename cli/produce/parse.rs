//! Turns one line into a record.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use siltlog_admin::record::{Field, RecordForm, bytes_of};
use siltlog_admin::when::{self, TimeUnit};
use siltlog_segment::{Header, Record};

use super::lines::UTF8_BOM;
use super::{Args, Format, Unit};

#[derive(Default)]
pub struct Parsed<'a> {
    pub partition: Option<u32>,
    timestamp_ms: Option<i64>,
    key: Field<'a>,
    value: Field<'a>,
    headers: Vec<(Cow<'a, [u8]>, Field<'a>)>,
    /// A key was to be taken from the line, but it has no such separator or field.
    pub lacks_key: bool,
}

/// Borrowed from the line unless it has escapes.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

type Object<'a> = BTreeMap<Name<'a>, &'a RawValue>;

/// `None` for a blank line.
pub fn parse<'a>(args: &Args, line: &'a [u8]) -> Result<Option<Parsed<'a>>> {
    let reads_fields = args.key_field.is_some() || args.timestamp_field.is_some();
    let is_json = reads_fields || args.format == Format::Json;
    // Files joined with cat have a mark at the start of each.
    let line = if is_json { line.strip_prefix(UTF8_BOM).unwrap_or(line) } else { line };
    if line.is_empty() || (is_json && line.trim_ascii().is_empty()) {
        return Ok(None);
    }
    if args.format == Format::Json {
        let form: RecordForm<'_> =
            json(line).context("it is not a record; to store JSON lines as values, leave out --format json")?;
        return Ok(Some(Parsed {
            partition: form.partition.filter(|_| !args.repartition),
            timestamp_ms: form
                .timestamp
                .map(|time| timestamp_ms(time, args.timestamp_unit.or(Some(Unit::Ms))))
                .transpose()?,
            key: form.key()?,
            value: form.value()?,
            headers: form.headers()?,
            lacks_key: false,
        }));
    }
    let mut parsed = Parsed::default();
    let mut value = line;
    if let Some(separator) = args.key_separator.as_ref().map(String::as_bytes) {
        match line.windows(separator.len()).position(|window| window == separator) {
            Some(at) => (parsed.key, value) = (Some(line[..at].into()), &line[at + separator.len()..]),
            None => parsed.lacks_key = true,
        }
    }
    if reads_fields {
        let object: Object<'_> = json(value).context("it is not a JSON object")?;
        if let Some(name) = &args.key_field {
            let key = field(&object, name);
            parsed.lacks_key = key.is_none();
            parsed.key = key.filter(|key| key.get() != "null").map(bytes_of).transpose()?;
        }
        if let Some(name) = &args.timestamp_field {
            let time = field(&object, name).with_context(|| format!("it has no field {name:?}"))?;
            parsed.timestamp_ms =
                Some(timestamp_ms(time, args.timestamp_unit).with_context(|| format!("its field {name:?}"))?);
        }
    }
    Ok(Some(Parsed { value: Some(value.into()), ..parsed }))
}

impl Parsed<'_> {
    pub fn record<'a>(&'a self, more_headers: &'a [(String, String)], now_ms: i64) -> Record<'a> {
        let own = self.headers.iter().map(|(key, value)| Header { key, value: value.as_deref() });
        let more =
            more_headers.iter().map(|(key, value)| Header { key: key.as_bytes(), value: Some(value.as_bytes()) });
        let (key, value) = (self.key.as_deref(), self.value.as_deref());
        Record { timestamp_ms: self.timestamp_ms.unwrap_or(now_ms), key, value, headers: own.chain(more).collect() }
    }
}

fn json<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Result<T> {
    // serde would also fill a struct from an array.
    ensure!(line.trim_ascii_start().starts_with(b"{"), "each line must hold one object, in braces");
    // Its own "line 1" would contradict the line number that the caller gives.
    serde_json::from_slice(line)
        .map_err(|error| anyhow!(error.to_string().replace(" at line 1 column ", " at column ")))
}

/// The field of that name; failing that, dots lead into nested objects.
fn field<'a>(object: &Object<'a>, name: &str) -> Option<&'a RawValue> {
    let get = |name: &str| object.iter().find(|(Name(seen), _)| seen == name).map(|(_, value)| *value);
    get(name).or_else(|| {
        let (outer, inner) = name.split_once('.')?;
        field(&serde_json::from_str(get(outer)?.get()).ok()?, inner)
    })
}

fn timestamp_ms(json: &RawValue, unit: Option<Unit>) -> Result<i64> {
    let unit = unit.map(|unit| match unit {
        Unit::S => TimeUnit::S,
        Unit::Ms => TimeUnit::Ms,
        Unit::Us => TimeUnit::Us,
        Unit::Ns => TimeUnit::Ns,
    });
    Ok(when::timestamp_ms(json, unit)?)
}
