//! Parses and formats dates and times, within the years 1 to 9999 that every query engine can read.

use std::ops::RangeInclusive;

use chrono::{DateTime, NaiveDate, SecondsFormat, Utc};

use super::number::scaled;

pub(super) const DAY_MS: i64 = 86_400_000;
const READABLE_MS: RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

/// Returns the nearest timestamp that engines can read.
pub(super) fn readable_ms(timestamp_ms: i64) -> i64 {
    timestamp_ms.clamp(*READABLE_MS.start(), *READABLE_MS.end())
}

/// Parses `YYYY-MM-DD` as days since 1970.
pub(super) fn date(text: &str) -> Option<i64> {
    let date = text.parse::<NaiveDate>().ok().filter(|date| date.to_string() == text)?;
    Some(i64::from(date.to_epoch_days())).filter(|days| READABLE_MS.contains(&(days * DAY_MS)))
}

/// Parses a time. Returns `None` if it has digits beyond nanoseconds, is a leap second, or is outside the readable
/// years.
pub(super) fn instant(text: &str) -> Option<DateTime<Utc>> {
    let time = siltlog_records::time::parse(text)?;
    let fraction = text.bytes().skip_while(|byte| !b".,".contains(byte)).skip(1).take_while(u8::is_ascii_digit);
    let is_leap_second = time.timestamp_subsec_nanos() >= 1_000_000_000;
    (fraction.count() <= 9 && !is_leap_second && READABLE_MS.contains(&time.timestamp_millis())).then_some(time)
}

/// Returns the one spelling of a time that needs no copy in `_rest`.
pub(super) fn canonical_text(time: DateTime<Utc>, has_zone: bool) -> String {
    let mut text = time.to_rfc3339_opts(SecondsFormat::AutoSi, true);
    text.truncate(text.len() - usize::from(!has_zone));
    text
}

/// Converts a count since 1970 to microseconds. Its unit is ten to the `scale` microseconds.
pub(super) fn epoch_micros(number: &[u8], scale: u8) -> Option<i64> {
    i64::try_from(scaled(number, scale)?).ok().filter(|micros| READABLE_MS.contains(&micros.div_euclid(1000)))
}

/// Returns `nanos` if a column can hold it. Engines take the two ends of the range for infinity, or for no time at all.
pub(super) fn readable_nanos(nanos: i128) -> Option<i64> {
    i64::try_from(nanos).ok().filter(|nanos| nanos.unsigned_abs() < i64::MAX as u64)
}
