//! Parses times and record timestamps, in the forms in which people and programs write them.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use serde_json::value::RawValue;
use siltlog_segment::NO_TIMESTAMP;

use crate::record::{InvalidField, bytes_of};

/// The unit of a count since 1970. Each variant's value is its length in nanoseconds.
#[derive(Debug, Clone, Copy)]
pub enum TimeUnit {
    S = 1_000_000_000,
    Ms = 1_000_000,
    Us = 1_000,
    Ns = 1,
}

/// Parses an ISO 8601 time or date, to the nanosecond. A time without a zone is in UTC.
pub fn parse(text: &str) -> Option<DateTime<Utc>> {
    if let Ok(time) = DateTime::parse_from_rfc3339(text) {
        return Some(time.to_utc());
    }
    // chrono would take 01-02-03 for the year 1.
    if !text.get(..4)?.bytes().all(|c| c.is_ascii_digit()) {
        return None;
    }
    let text = text.strip_suffix(" UTC").unwrap_or(text).replacen(' ', "T", 1).replace(',', ".");
    let with_time = ["%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y%m%dT%H%M%S%.f"].into_iter().find_map(|format| {
        let zoned = DateTime::parse_from_str(&text, &format!("{format} %#z")).map(|time| time.naive_utc());
        zoned.or_else(|_| NaiveDateTime::parse_from_str(&text, format)).ok()
    });
    let date = || Some(NaiveDate::parse_from_str(&text, "%Y-%m-%d").ok()?.and_time(NaiveTime::MIN));
    with_time.or_else(date).map(|time| time.and_utc())
}

pub(crate) fn iso_time_ms(text: &str) -> Option<i64> {
    parse(text).map(|time| time.timestamp_millis())
}

/// Reads a record's timestamp from an ISO 8601 time or a count since 1970. Without a `unit`, the count's size decides
/// its unit.
pub fn timestamp_ms(json: &RawValue, unit: Option<TimeUnit>) -> Result<i64, InvalidField> {
    let bytes = bytes_of(json)?;
    let text = str::from_utf8(&bytes).unwrap_or_default().trim();
    let invalid = |why: &str| InvalidField(format!("{} {why}", String::from_iter(json.get().chars().take(60))));
    let time_ms = match text.parse::<f64>().ok().filter(|number| number.is_finite()) {
        Some(number) => {
            let Some(unit) = unit.or_else(|| guess_unit(number)) else {
                return Err(invalid("could be a date or a count since 1970; for a count, give --timestamp-unit"));
            };
            // Nanoseconds since 1970 have more digits than a float holds, and a fraction needs rounding.
            let micros = match text.parse::<i64>() {
                Ok(whole) => i128::from(whole) * unit as i128 / 1000,
                Err(_) => (number * (f64::from(unit as u32) / 1e3)).round() as i128,
            };
            i64::try_from(micros.div_euclid(1000)).map_err(|_| invalid("is too large for a time"))?
        }
        None => iso_time_ms(text).ok_or_else(|| invalid("is neither an ISO 8601 time nor a count since 1970"))?,
    };
    if time_ms < 0 && text.parse() != Ok(NO_TIMESTAMP) {
        return Err(invalid("is before 1970, which Kafka clients cannot read"));
    }
    Ok(time_ms.max(NO_TIMESTAMP))
}

/// Tells a count's unit by its size, which works for any time from March 1973 to the year 5138. It returns `None` for a
/// number that is more likely a date: a smaller one such as 20260131, or one such as 202601311200.
fn guess_unit(number: f64) -> Option<TimeUnit> {
    if (1900e8..2100e8).contains(&number) {
        return None;
    }
    [(1e17, TimeUnit::Ns), (1e14, TimeUnit::Us), (1e11, TimeUnit::Ms), (1e8, TimeUnit::S)]
        .into_iter()
        .find(|(least, _)| number >= *least)
        .map(|(_, unit)| unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iso_times_are_read_in_their_usual_spellings() {
        for text in [
            "2026-01-01",
            "2026-01-01T00:00:00Z",
            "2026-01-01 00:00:00",
            "2026-01-01T00:00",
            "2026-01-01T00:00Z",
            "2026-01-01T00:00:00.000123",
            "2026-01-01 00:00:00,000",
            "2026-01-01 00:00:00 UTC",
            "2025-12-31T19:00:00-05:00",
            "2025-12-31 19:00:00 -0500",
            "2026-01-01 01:00:00+01",
            "20260101T000000Z",
        ] {
            assert_eq!(parse(text).map(|time| time.timestamp_millis()), Some(1_767_225_600_000), "{text}");
        }
        for ambiguous in ["01/02/2026", "01-02-03", "2026-13-01", "2026-01-01 00:00:00 EST", "noon", "é"] {
            assert_eq!(parse(ambiguous), None, "{ambiguous}");
        }
    }
}
