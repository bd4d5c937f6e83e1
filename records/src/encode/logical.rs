//! Turns dates, times, decimals and the other logical types into the integers and bytes that store them.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use super::scalar::{self, Decimal};
use super::{EncodeError, Result, expected, members, unknown_field, within};
use crate::decode::logical::{LogicalType, SECONDS};
use crate::json::{Json, Kind};

/// The integer that a value stands for, if `logical` is a date or a time and the value is a string.
pub(super) fn time_count(logical: Option<LogicalType>, json: Json<'_>) -> Option<Result<i128>> {
    let (nanos, unit_nanos) = match logical.filter(|_| json.kind() == Kind::String)? {
        LogicalType::Date => return Some(date(json).map(|date| date.to_epoch_days().into())),
        LogicalType::Time { unit_nanos } => (time_nanos(json).map(i128::from), unit_nanos),
        LogicalType::Timestamp { unit_nanos } => (timestamp_nanos(json), unit_nanos),
        LogicalType::LocalTimestamp { unit_nanos } => (local_timestamp_nanos(json), unit_nanos),
        _ => return None,
    };
    let unit = if unit_nanos == 1000 { "microseconds" } else { "milliseconds" };
    Some(nanos.and_then(|nanos| match nanos % i128::from(unit_nanos) {
        0 => Ok(nanos / i128::from(unit_nanos)),
        _ => Err(expected(format_args!("a time in whole {unit}"), json)),
    }))
}

pub(super) fn date(json: Json<'_>) -> Result<NaiveDate> {
    let date = scalar::string(json).ok().filter(|text| has_full_year(text)).and_then(|text| text.parse().ok());
    date.ok_or_else(|| expected("a date such as \"2026-01-31\"", json))
}

pub(super) fn time_nanos(json: Json<'_>) -> Result<i64> {
    let nanos = time_text(json).and_then(|text| match text.parse::<NaiveTime>() {
        Ok(time) => Some(i64::from(time.num_seconds_from_midnight()) * SECONDS + subsecond_nanos(time)?),
        // PostgreSQL's time may be the very end of the day.
        Err(_) => (text == "24:00:00").then_some(86_400 * SECONDS),
    });
    nanos.ok_or_else(|| expected("a time such as \"12:34:56.789\"", json))
}

/// A time without a zone is taken as UTC, as it is for a record's timestamp.
pub(super) fn timestamp_nanos(json: Json<'_>) -> Result<i128> {
    let time = time_text(json).and_then(|text| crate::time::parse(&text)).map(|time| time.naive_utc());
    time.and_then(epoch_nanos).ok_or_else(|| expected("a time such as \"2026-01-31T12:34:56.789Z\"", json))
}

fn local_timestamp_nanos(json: Json<'_>) -> Result<i128> {
    let nanos = time_text(json)
        .filter(|text| has_full_year(text))
        .and_then(|text| epoch_nanos(text.replacen(' ', "T", 1).parse().ok()?));
    nanos.ok_or_else(|| expected("a time without a zone, such as \"2026-01-31T12:34:56.789\"", json))
}

/// chrono would take 26-01-05 for the year 26.
fn has_full_year(text: &str) -> bool {
    text.bytes().take_while(u8::is_ascii_digit).count() == 4
}

/// Returns `None` for a time with digits beyond nanoseconds, which chrono would drop.
fn time_text(json: Json<'_>) -> Option<String> {
    let text = scalar::string(json).ok()?;
    let fraction = text.split_once(['.', ',']).map_or("", |(_, fraction)| fraction);
    fraction.bytes().take_while(u8::is_ascii_digit).skip(9).all(|digit| digit == b'0').then(|| text.to_string())
}

fn epoch_nanos(time: NaiveDateTime) -> Option<i128> {
    Some(i128::from(time.and_utc().timestamp()) * i128::from(SECONDS) + i128::from(subsecond_nanos(time.time())?))
}

/// Returns `None` for a leap second, which no count of seconds can name.
fn subsecond_nanos(time: NaiveTime) -> Option<i64> {
    Some(i64::from(time.nanosecond())).filter(|nanos| *nanos < SECONDS)
}

/// The bytes that store a value. `size_bytes` is the size of a fixed type, which a decimal is extended to.
pub(super) fn stored_bytes(logical: Option<LogicalType>, size_bytes: usize, json: Json<'_>) -> Result<Vec<u8>> {
    match logical {
        Some(LogicalType::Decimal { precision, scale }) => {
            let unscaled = Decimal::read(json)?.unscaled_at(scale);
            let unscaled = unscaled.ok_or_else(|| expected(format_args!("at most {scale} decimal places"), json))?;
            if let Some(precision) = precision.filter(|most| unscaled.magnitude().to_string().len() > *most as usize) {
                return Err(expected(
                    format_args!("at most {precision} digits, {scale} of them after the point"),
                    json,
                ));
            }
            let bytes = unscaled.to_signed_bytes_be();
            let sign = if bytes[0] < 0x80 { 0 } else { 0xff };
            Ok(std::iter::repeat_n(sign, size_bytes.saturating_sub(bytes.len())).chain(bytes).collect())
        }
        Some(LogicalType::Uuid) => Ok(uuid(json)?.into_bytes().into()),
        Some(LogicalType::Duration) => duration(json),
        _ => scalar::bytes(json),
    }
}

pub(super) fn uuid(json: Json<'_>) -> Result<uuid::Uuid> {
    scalar::string(json).ok().and_then(|text| text.parse().ok()).ok_or_else(|| expected("a UUID", json))
}

fn duration(json: Json<'_>) -> Result<Vec<u8>> {
    let (mut members, mut bytes) = (members(json)?, Vec::new());
    for name in ["months", "days", "milliseconds"] {
        let read = |count: Json<'_>| scalar::integer(&String::from_utf8_lossy(count.text()), "32 bits without a sign");
        let count: Result<u32, EncodeError> = members.remove(name).map_or(Ok(0), read);
        bytes.extend(count.map_err(within(name))?.to_le_bytes());
    }
    members.keys().next().map_or(Ok(bytes), |name| Err(unknown_field(name)))
}

/// The JSON of the struct in which Debezium and Confluent store a decimal with its own scale.
pub(super) fn decimal_struct(json: Json<'_>, has_precision: bool) -> Result<serde_json::Value> {
    let Decimal { unscaled, scale } = Decimal::read(json)?;
    let value = base64_simd::STANDARD.encode_to_string(unscaled.to_signed_bytes_be());
    let mut members = serde_json::json!({"scale": scale, "value": value});
    if has_precision {
        members["precision"] = unscaled.magnitude().to_string().len().into();
    }
    Ok(members)
}

/// Gives `write` the JSON of the struct that stores a logical value.
pub(super) fn write_struct(members: &serde_json::Value, write: impl FnOnce(Json<'_>) -> Result<()>) -> Result<()> {
    write(crate::json::Parser::default().parse(members.to_string().as_bytes()).expect("serde_json writes JSON"))
}
