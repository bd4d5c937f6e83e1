//! Durations, sizes, times and places in a partition, as people write them.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat};
use siltlog_reader::Place;

pub fn place(text: &str) -> Result<Place, &'static str> {
    let place = match (text, text.strip_prefix('-')) {
        ("start", _) => Some(Place::Start),
        ("end", _) => Some(Place::End),
        (_, Some(span)) => duration(span).ok().map(Place::Ago),
        (_, None) => text.parse().ok().map(Place::Offset).or_else(|| iso_time_ms(text).map(Place::Time)),
    };
    place.ok_or("give start, end, an offset, a time (2026-01-31T08:00:00Z), a date, or a span back from now (-2h)")
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error}; durations read like 100ms, 90m or 14d"))
}

pub fn grace(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|grace| grace.as_secs() <= 366 * 24 * 60 * 60)
        .ok_or("it must be at most a year".into())
}

pub fn flush_interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|interval| *interval <= Duration::from_secs(20))
        .ok_or("it must be at most 20s, or producers would time out".into())
}

pub fn dollars(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|dollars| (0.0..=1e6).contains(dollars)).ok_or("give a price in dollars, such as 0.023")
}

/// Cents, or enough places to tell small amounts apart.
pub fn show_dollars(dollars: f64) -> String {
    format!("{dollars:.*}", if dollars < 1.0 { 4 } else { 2 })
}

pub fn size_of_at_least(text: &str, least_bytes: u64) -> Result<u64, String> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) if size.0 > 1 << 50 => Err("that is more than any machine has".into()),
        Ok(size) if size.0 >= least_bytes => Ok(size.0),
        Ok(_) => Err(format!("it must be at least {}", crate::terminal::size(least_bytes))),
        Err(_) => Err("sizes read like 512MiB or 10GiB".into()),
    }
}

pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as key=value")
}

/// An ISO 8601 time or date. Without a zone it is UTC.
pub fn iso_time_ms(text: &str) -> Option<i64> {
    if let Ok(time) = DateTime::parse_from_rfc3339(text) {
        return Some(time.timestamp_millis());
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
    with_time.or_else(date).map(|time| time.and_utc().timestamp_millis())
}

pub fn show_time(time_ms: i64) -> String {
    DateTime::from_timestamp_millis(time_ms)
        .map_or(time_ms.to_string(), |time| time.to_rfc3339_opts(SecondsFormat::Secs, true))
}

/// In its two greatest units: 3d4h, 12m5s.
pub fn show_span(seconds: f64) -> String {
    let whole = seconds as u64;
    let counts = [(whole / 86_400, 'd'), (whole / 3600 % 24, 'h'), (whole / 60 % 60, 'm'), (whole % 60, 's')];
    let greatest = counts.into_iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    let shown: String = greatest.map(|(count, unit)| format!("{count}{unit}")).collect();
    match (seconds * 1000.0) as u64 {
        0 => "0s".into(),
        millis @ ..1000 => format!("{millis}ms"),
        _ => shown,
    }
}

pub fn host_and_port(text: &str) -> Result<(String, Option<u16>), &'static str> {
    const FORM: &str = "write it as HOST or HOST:PORT, with an IPv6 address in brackets";
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().map_err(|_| FORM)?)),
        None => (text, None),
    };
    let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(v6) if v6.parse::<std::net::Ipv6Addr>().is_ok() => Ok((v6.to_owned(), port)),
        None if (1..=253).contains(&host.len()) && host.chars().all(is_name) => Ok((host.to_owned(), port)),
        _ => Err(FORM),
    }
}

pub fn address(text: &str) -> Result<String, &'static str> {
    match host_and_port(text) {
        Ok((_, Some(_))) => Ok(text.to_owned()),
        _ => Err("write it as HOST:PORT, such as 127.0.0.1:9092"),
    }
}

pub fn show_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW_YEAR_MS: i64 = 1_767_225_600_000;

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
            assert_eq!(iso_time_ms(text), Some(NEW_YEAR_MS), "{text}");
        }
        for ambiguous in ["01/02/2026", "01-02-03", "2026-13-01", "2026-01-01 00:00:00 EST", "noon", "é"] {
            assert_eq!(iso_time_ms(ambiguous), None, "{ambiguous}");
        }
    }

    #[test]
    fn a_bare_number_is_an_offset_and_a_span_needs_its_unit() {
        assert_eq!(place("2026"), Ok(Place::Offset(2026)));
        assert_eq!(place("-2h").unwrap().time_ms(NEW_YEAR_MS), Some(NEW_YEAR_MS - 7_200_000));
        assert!(place("-2").is_err());
    }
}
