//! Dates and times, within the years 1 to 9999 that every query engine can read.

use std::fmt;
use std::ops::RangeInclusive;

use chrono::{DateTime, NaiveDate, NaiveDateTime, SecondsFormat, Utc};

use super::number::scaled;

/// A date in UTC, as days since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Day(i32);

const DAY_MS: i64 = 86_400_000;
const READABLE_MS: RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

impl Day {
    pub fn of(timestamp_ms: i64) -> Self {
        Self(readable_ms(timestamp_ms).div_euclid(DAY_MS) as i32)
    }
}

impl fmt::Display for Day {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        NaiveDate::from_epoch_days(self.0).expect("a day lies in the years 1 to 9999").fmt(out)
    }
}

/// The nearest time that can be read.
pub(super) fn readable_ms(timestamp_ms: i64) -> i64 {
    timestamp_ms.clamp(*READABLE_MS.start(), *READABLE_MS.end())
}

/// Days since 1970, from `YYYY-MM-DD`.
pub(super) fn date(text: &str) -> Option<i32> {
    let day = Day::of(i64::from(text.parse::<NaiveDate>().ok()?.to_epoch_days()) * DAY_MS);
    (day.to_string() == text).then_some(day.0)
}

/// Microseconds since 1970, and whether `text` is how that is usually written.
pub(super) fn micros(text: &str) -> Option<(i64, bool)> {
    let (time, is_usual) = instant(text).filter(|(time, _)| time.timestamp_subsec_nanos() % 1000 == 0)?;
    Some((time.timestamp_micros(), is_usual))
}

pub(super) fn nanos(text: &str) -> Option<(i64, bool)> {
    let (time, is_usual) = instant(text)?;
    Some((time.timestamp_nanos_opt().filter(|nanos| nanos.unsigned_abs() < i64::MAX as u64)?, is_usual))
}

/// Microseconds, from a number of some unit that is ten to the `scale` of them.
pub(super) fn epoch_micros(number: &[u8], scale: u8) -> Option<i64> {
    i64::try_from(scaled(number, scale)?).ok().filter(|micros| READABLE_MS.contains(&micros.div_euclid(1000)))
}

pub(super) fn epoch_nanos(number: &[u8]) -> Option<i64> {
    // Engines take the two ends of the range for infinity, or for no time at all.
    i64::try_from(scaled(number, 0)?).ok().filter(|nanos| nanos.unsigned_abs() < i64::MAX as u64)
}

fn instant(text: &str) -> Option<(DateTime<Utc>, bool)> {
    let zoneless = || Some(text.replacen(' ', "T", 1).parse::<NaiveDateTime>().ok()?.and_utc());
    let time = DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc()).or_else(zoneless)?;
    let fraction_digits = text.bytes().skip_while(|byte| *byte != b'.').skip(1).take_while(u8::is_ascii_digit).count();
    let is_leap_second = time.timestamp_subsec_nanos() >= 1_000_000_000;
    let fits = fraction_digits <= 9 && !is_leap_second && READABLE_MS.contains(&time.timestamp_millis());
    fits.then(|| (time, time.to_rfc3339_opts(SecondsFormat::AutoSi, true) == text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_timestamp_has_a_date_that_engines_can_read() {
        let dates = [i64::MIN, -1, 0, DAY_MS - 1, i64::MAX].map(|timestamp_ms| Day::of(timestamp_ms).to_string());
        assert_eq!(dates, ["0001-01-01", "1969-12-31", "1970-01-01", "1970-01-01", "9999-12-31"]);
    }
}
