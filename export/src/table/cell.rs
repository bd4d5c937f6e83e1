//! Converts a JSON value for a column of a given type, if that does not change its meaning.

use std::borrow::Cow;

use base64_simd::STANDARD;
use siltlog_records::json::{Json, Kind};

use super::canonical::CanonicalWriter;
use super::schema::ColumnType;
use super::{number, time};

/// One value as a column stores it. Dates and timestamps are integers.
pub(super) enum Cell<'a> {
    Boolean(bool),
    Integer(i64),
    Double(f64),
    Decimal(i128),
    Text(Cow<'a, [u8]>),
}

/// Returns the cell, and whether the value can be rebuilt from the cell alone. Returns `None` if the column must stay
/// null.
pub(super) fn convert<'a>(kind: &ColumnType, value: Json<'a>) -> Option<(Cell<'a>, bool)> {
    let exact = |integer: i64| (Cell::Integer(integer), true);
    let is_number = value.kind() == Kind::Number;
    let number_text = || is_number.then(|| value.text());
    match kind {
        _ if value.kind() == Kind::Null => None,
        ColumnType::Boolean => Some((Cell::Boolean(boolean(value)?), value.kind() == Kind::Boolean)),
        ColumnType::Int32 | ColumnType::Int64 => {
            let whole = value.integer().or_else(|| number::scaled(number::text_of(value)?, 0)?.try_into().ok())?;
            (*kind == ColumnType::Int64 || i32::try_from(whole).is_ok()).then_some((Cell::Integer(whole), is_number))
        }
        ColumnType::Float => {
            let (double, is_same) = number::double(number::text_of(value)?)?;
            let float = f64::from(double as f32);
            let is_exact = is_same && is_number && (float == double || double.is_nan());
            (float.is_finite() == double.is_finite()).then_some((Cell::Double(float), is_exact))
        }
        ColumnType::Double => {
            let (double, is_same) = number::double(number::text_of(value)?)?;
            Some((Cell::Double(double), is_same && is_number))
        }
        ColumnType::Decimal { precision, scale } => {
            // Encoders write decimals as strings in more spellings than other numbers, such as Java's "0E-8".
            let found = number::scaled(&value.string().or(number_text().map(Cow::from))?, *scale)?;
            (found.abs() < 10i128.pow((*precision).into())).then_some((Cell::Decimal(found), is_number))
        }
        ColumnType::String if let Some(text) = value.string() => Some((Cell::Text(text), true)),
        // Some encoders write `[]` or `{}` for a missing value.
        ColumnType::String if value.is_null_or_empty() => None,
        ColumnType::String | ColumnType::Json => {
            let mut written = CanonicalWriter::default();
            written.value(value);
            Some((Cell::Text(written.text.into()), *kind == ColumnType::Json && !written.has_repeats))
        }
        ColumnType::Bytes => Some((Cell::Text(STANDARD.decode_to_vec(value.string()?).ok()?.into()), true)),
        ColumnType::Date => time::date(str::from_utf8(&value.string()?).ok()?).map(exact),
        ColumnType::Timestamp
        | ColumnType::TruncatedTimestamp
        | ColumnType::TimestampNs
        | ColumnType::LocalTimestamp => timestamp(kind, &value.string()?),
        ColumnType::EpochS => time::epoch_micros(number_text()?, 6).map(exact),
        ColumnType::EpochMs => time::epoch_micros(number_text()?, 3).map(exact),
        ColumnType::EpochUs => time::epoch_micros(number_text()?, 0).map(exact),
        ColumnType::EpochNs => time::readable_nanos(number::scaled(number_text()?, 0)?).map(exact),
        ColumnType::TruncatedEpochNs => {
            let nanos = time::readable_nanos(number::scaled(number_text()?, 0)?)?;
            Some((Cell::Integer(nanos.div_euclid(1000)), nanos % 1000 == 0))
        }
        ColumnType::List(_) | ColumnType::Map(_) | ColumnType::Struct(_) => None,
    }
}

/// Reads a boolean, or a string that spells one.
pub(super) fn boolean(value: Json<'_>) -> Option<bool> {
    match &*value.string().unwrap_or(value.text().into()) {
        b"true" => Some(true),
        b"false" => Some(false),
        _ => None,
    }
}

/// Whether the value is a string that people write for a missing value, such as "n/a".
pub(super) fn is_placeholder(value: Json<'_>) -> bool {
    const PLACEHOLDERS: [&[u8]; 6] = [b"", b"-", b"n/a", b"na", b"none", b"null"];
    matches!(value.text(), [b'"', text @ .., _] if PLACEHOLDERS.iter().any(|word| word.eq_ignore_ascii_case(text)))
}

fn timestamp(kind: &ColumnType, text: &[u8]) -> Option<(Cell<'static>, bool)> {
    let instant = time::instant(str::from_utf8(text).ok()?)?;
    let is_canonical = time::canonical_text(instant, *kind != ColumnType::LocalTimestamp).as_bytes() == text;
    let has_nanos = instant.timestamp_subsec_nanos() % 1000 != 0;
    match kind {
        ColumnType::TimestampNs => {
            Some((Cell::Integer(time::readable_nanos(instant.timestamp_nanos_opt()?.into())?), is_canonical))
        }
        ColumnType::Timestamp if has_nanos => None,
        _ => Some((Cell::Integer(instant.timestamp_micros()), is_canonical && !has_nanos)),
    }
}
