//! What a column of each type can hold of a JSON value without changing its meaning.

use std::borrow::Cow;

use siltlog_records::json::{Json, Kind};

use super::canonical::Canonical;
use super::schema::Type;
use super::{number, time};

pub(super) enum Cell<'a> {
    Boolean(bool),
    Integer(i64),
    Double(f64),
    Decimal(i128),
    Text(Cow<'a, [u8]>),
}

/// The cell, and whether the value can be rebuilt from it alone. `None` if the column must stay null.
pub(super) fn convert<'a>(kind: &Type, value: Json<'a>) -> Option<(Cell<'a>, bool)> {
    let exact = |integer: i64| (Cell::Integer(integer), true);
    let is_number = value.kind() == Kind::Number;
    let count = || is_number.then(|| value.text());
    match kind {
        _ if value.kind() == Kind::Null => None,
        Type::Boolean => Some((Cell::Boolean(boolean(value)?), value.kind() == Kind::Boolean)),
        Type::Int32 | Type::Int64 => {
            let whole = value.integer().or_else(|| number::scaled(number::text_of(value)?, 0)?.try_into().ok())?;
            (*kind == Type::Int64 || i32::try_from(whole).is_ok()).then_some((Cell::Integer(whole), is_number))
        }
        Type::Double => {
            let (double, is_same) = number::double(number::text_of(value)?)?;
            Some((Cell::Double(double), is_same && is_number))
        }
        Type::Decimal { precision, scale } => {
            // Encoders write decimals as strings in more spellings than other numbers, such as Java's "0E-8".
            let found = number::scaled(&value.string().or(count().map(Cow::from))?, *scale)?;
            (found.abs() < 10i128.pow((*precision).into())).then_some((Cell::Decimal(found), is_number))
        }
        Type::String if let Some(text) = value.string() => Some((Cell::Text(text), true)),
        // Some encoders write `[]` or `{}` for a missing value.
        Type::String if value.is_blank() => None,
        Type::String | Type::Json => {
            let mut written = Canonical::default();
            written.value(value);
            Some((Cell::Text(written.text.into()), *kind == Type::Json && !written.has_repeats))
        }
        Type::Date => time::date(str::from_utf8(&value.string()?).ok()?).map(exact),
        Type::Timestamp | Type::TruncatedTimestamp | Type::TimestampNs => timestamp(kind, &value.string()?),
        Type::EpochS => time::epoch_micros(count()?, 6).map(exact),
        Type::EpochMs => time::epoch_micros(count()?, 3).map(exact),
        Type::EpochUs => time::epoch_micros(count()?, 0).map(exact),
        Type::EpochNs => time::readable_nanos(number::scaled(count()?, 0)?).map(exact),
        Type::TruncatedEpochNs => {
            let nanos = time::readable_nanos(number::scaled(count()?, 0)?)?;
            Some((Cell::Integer(nanos.div_euclid(1000)), nanos % 1000 == 0))
        }
        Type::List(_) | Type::Struct(_) => None,
    }
}

/// A boolean, or a string that spells one.
pub(super) fn boolean(value: Json<'_>) -> Option<bool> {
    match &*value.string().unwrap_or(value.text().into()) {
        b"true" => Some(true),
        b"false" => Some(false),
        _ => None,
    }
}

/// A string that people write for a missing value.
pub(super) fn is_placeholder(value: Json<'_>) -> bool {
    const PLACEHOLDERS: [&[u8]; 6] = [b"", b"-", b"n/a", b"na", b"none", b"null"];
    matches!(value.text(), [b'"', text @ .., _] if PLACEHOLDERS.iter().any(|one| one.eq_ignore_ascii_case(text)))
}

fn timestamp(kind: &Type, text: &[u8]) -> Option<(Cell<'static>, bool)> {
    let instant = time::instant(str::from_utf8(text).ok()?)?;
    let is_usual = time::usual_text(instant).as_bytes() == text;
    let has_nanos = instant.timestamp_subsec_nanos() % 1000 != 0;
    match kind {
        Type::TimestampNs => {
            Some((Cell::Integer(time::readable_nanos(instant.timestamp_nanos_opt()?.into())?), is_usual))
        }
        Type::Timestamp if has_nanos => None,
        _ => Some((Cell::Integer(instant.timestamp_micros()), is_usual && !has_nanos)),
    }
}
