//! Parses the durations, numbers and places in a partition that people type, in flags and in HTTP requests. Each error
//! is a line of help.

use std::str::FromStr;
use std::time::Duration;

use siltlog_reader::OffsetSpec;

use crate::time::iso_time_ms;

/// Parses `start`, `end`, an offset, an ISO 8601 time, `@` and milliseconds since 1970, or a span back from now such as
/// `-2h`.
pub fn place(text: &str) -> Result<OffsetSpec, &'static str> {
    let text = text.trim();
    let place = match (text, text.strip_prefix('-')) {
        ("start", _) => Some(OffsetSpec::Start),
        ("end", _) => Some(OffsetSpec::End),
        (_, Some(span)) => duration(span).ok().map(OffsetSpec::Ago),
        _ if text.starts_with('@') => text[1..].parse().ok().filter(|time_ms| *time_ms >= 0).map(OffsetSpec::Time),
        (_, None) => {
            whole_number(text).ok().map(OffsetSpec::Offset).or_else(|| iso_time_ms(text).map(OffsetSpec::Time))
        }
    };
    place.ok_or("give start, end, an offset, a time (2026-01-31T08:00:00Z), a date, or a span back from now (-2h)")
}

/// Parses a duration with its units, such as `90m` or `1d 4h`.
pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&strip_thousands_commas(text))
        .map_err(|error| format!("{error}; durations read like 100ms, 90m or 14d"))
}

/// Parses a whole number such as `1485`, or `1,485` as the console prints it.
pub fn whole_number<T: FromStr>(text: &str) -> Result<T, &'static str> {
    strip_thousands_commas(text.trim()).parse().map_err(|_| "give a whole number, such as 12 or 1,200")
}

/// Drops the commas of the number with which `text` begins, if they group it in thousands as the console prints it. Any
/// other comma stays and is refused, since `1,5` may be meant as one and a half.
fn strip_thousands_commas(text: &str) -> String {
    let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != ',').unwrap_or(text.len()));
    let is_grouped = number.split_once(',').is_some_and(|(first, others)| {
        (1..=3).contains(&first.len()) && !first.starts_with('0') && others.split(',').all(|group| group.len() == 3)
    });
    if is_grouped { number.replace(',', "") + rest } else { text.to_owned() }
}

#[cfg(test)]
mod tests {
    use siltlog_metadata::Offset;

    use super::*;

    const NEW_YEAR_MS: i64 = 1_767_225_600_000;

    #[test]
    fn a_bare_number_is_an_offset_and_a_span_needs_its_unit() {
        assert_eq!(place("2026"), Ok(OffsetSpec::Offset(Offset(2026))));
        assert_eq!(place("-2h").unwrap().time_ms(NEW_YEAR_MS), Some(NEW_YEAR_MS - 7_200_000));
        assert!(place("-2").is_err());
        assert_eq!(place("@1767225600000000"), Ok(OffsetSpec::Time(1_767_225_600_000_000)));
    }

    #[test]
    fn numbers_are_read_as_the_console_prints_them() {
        assert_eq!(place("1,234,567"), Ok(OffsetSpec::Offset(Offset(1_234_567))));
        assert_eq!(duration("1,000d"), Ok(Duration::from_secs(86_400_000)));
        assert_eq!(whole_number(" 1,485 "), Ok(1485));
        assert_eq!(place("-1,000d 4h"), Ok(OffsetSpec::Ago(Duration::from_secs(86_414_400))));
        for time in ["2026-01-01 00:00:00.000", "2026-01-01 00:00:00 UTC", "2026-01-01 00:00 UTC", " 2026-01-01\t"] {
            assert_eq!(place(time), Ok(OffsetSpec::Time(NEW_YEAR_MS)), "{time}");
        }
        for unclear in ["5,00", "5000,000", ",500", "5,000,", "0,500", "-1,5h"] {
            assert!(place(unclear).is_err(), "{unclear}");
        }
    }
}
