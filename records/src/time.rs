//! Times, as people and programs write them.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};

/// An ISO 8601 time or date, to the nanosecond. Without a zone it is UTC.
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
