//! Writes a decoded value as JSON.

use std::io::Write;

use base64_simd::STANDARD;
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, Utc};

use super::{Instant, Member, Value};

/// What a value's JSON is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JsonStyle {
    /// For people and their tools. It is standard JSON, so NaN and the infinities are strings.
    Display,
    /// For a table, which cannot tell a struct's null field from a missing one, and so leaves both out. NaN and the
    /// infinities are bare words, and a float is written as the double that equals it.
    Table,
}

/// A decimal whose scale is beyond this is written with an exponent, and not with that many zeros.
const MAX_PLAIN_SCALE: i32 = 1000;
const NANOS_PER_SECOND: i64 = 1_000_000_000;

impl Value<'_> {
    pub fn write_json(&self, style: JsonStyle, out: &mut Vec<u8>) {
        match self {
            Self::Null => out.extend_from_slice(b"null"),
            Self::Boolean(value) => serialize(value, out),
            Self::Integer(value) => serialize(value, out),
            Self::Float(value) if style == JsonStyle::Display && value.is_finite() => serialize(value, out),
            Self::Float(value) => write_double((*value).into(), style, out),
            Self::Double(value) => write_double(*value, style, out),
            Self::Decimal { unscaled, scale } => write_decimal(&unscaled.to_string(), *scale, out),
            Self::String(text) => serialize(text, out),
            Self::Bytes(bytes) => {
                out.push(b'"');
                STANDARD.encode_append(bytes, out);
                out.push(b'"');
            }
            Self::Date(days) => serialize(&NaiveDate::from_epoch_days(*days).expect("it is in range").to_string(), out),
            Self::Time(nanos) => serialize(&time_text(*nanos), out),
            Self::Timestamp(instant) => serialize(&instant.text(), out),
            Self::LocalTimestamp(instant) => serialize(instant.text().trim_end_matches('Z'), out),
            Self::List(elements) => {
                out.push(b'[');
                for (at, element) in elements.iter().enumerate() {
                    out.extend((at > 0).then_some(b','));
                    element.write_json(style, out);
                }
                out.push(b']');
            }
            Self::Struct(fields) if style == JsonStyle::Table => {
                write_object(fields.iter().filter(|(_, value)| !matches!(value, Self::Null)), style, out);
            }
            Self::Struct(members) | Self::Map(members) => write_object(members, style, out),
            // A line break can only be white space here, and would split a line of output in two.
            Self::Json(text) => out.extend(text.iter().filter(|byte| !matches!(byte, b'\n' | b'\r'))),
        }
    }

    pub fn to_json(&self, style: JsonStyle) -> Vec<u8> {
        let mut json = Vec::new();
        self.write_json(style, &mut json);
        json
    }
}

pub fn write_object<'v, 'a: 'v>(
    members: impl IntoIterator<Item = &'v Member<'a>>,
    style: JsonStyle,
    out: &mut Vec<u8>,
) {
    out.push(b'{');
    for (at, (name, value)) in members.into_iter().enumerate() {
        out.extend((at > 0).then_some(b','));
        serialize(name, out);
        out.push(b':');
        value.write_json(style, out);
    }
    out.push(b'}');
}

impl Instant {
    fn text(self) -> String {
        let time = DateTime::<Utc>::from_timestamp_micros(self.micros).expect("it is in range");
        (time + chrono::Duration::nanoseconds(self.nanos.into())).to_rfc3339_opts(SecondsFormat::AutoSi, true)
    }
}

/// Spells a time of day. PostgreSQL's may be the very end of the day.
fn time_text(nanos: i64) -> String {
    NaiveTime::from_num_seconds_from_midnight_opt((nanos / NANOS_PER_SECOND) as u32, (nanos % NANOS_PER_SECOND) as u32)
        .map_or("24:00:00".into(), |time| time.to_string())
}

/// Writes the integer that `unscaled` spells, divided by ten to the `scale`.
pub(super) fn write_decimal(unscaled: &str, scale: i32, out: &mut Vec<u8>) {
    let digits = unscaled.trim_start_matches('-');
    let sign = &unscaled[..unscaled.len() - digits.len()];
    let written = match scale {
        0 => write!(out, "{unscaled}"),
        1..=MAX_PLAIN_SCALE => {
            let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale as usize));
            write!(out, "{sign}{whole:0>1}.{fraction:0>0$}", scale as usize)
        }
        _ => write!(out, "{unscaled}e{}", -i64::from(scale)),
    };
    written.expect("a vector takes any write");
}

fn write_double(value: f64, style: JsonStyle, out: &mut Vec<u8>) {
    let word = match value {
        _ if value.is_finite() => return serialize(&value, out),
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => "NaN",
    };
    match style {
        JsonStyle::Display => serialize(word, out),
        JsonStyle::Table => out.extend_from_slice(word.as_bytes()),
    }
}

fn serialize(value: &(impl serde::Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a vector takes any write");
}
