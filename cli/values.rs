//! Parses the durations, sizes, prices and addresses that people give as flags, and formats times and prices for them.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat};
pub use siltlog_records::parse::{duration, place};

/// Parses `--gc-grace`.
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

/// Formats dollars to the cent, or with four places if the amount is less than one dollar.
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

pub fn show_time(time_ms: i64) -> String {
    DateTime::from_timestamp_millis(time_ms)
        .map_or(format!("@{time_ms}"), |time| time.to_rfc3339_opts(SecondsFormat::Secs, true))
}

/// Formats a span of time in its two greatest units, such as `3d4h` or `12m5s`.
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

/// Parses `HOST` or `HOST:PORT`. An IPv6 address is given in brackets, and returned without them.
pub fn host_and_port(text: &str) -> Result<(String, Option<u16>), &'static str> {
    const HELP: &str = "write it as HOST or HOST:PORT, with an IPv6 address in brackets";
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().map_err(|_| HELP)?)),
        None => (text, None),
    };
    let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(v6) if v6.parse::<std::net::Ipv6Addr>().is_ok() => Ok((v6.to_owned(), port)),
        None if (1..=253).contains(&host.len()) && host.chars().all(is_name) => Ok((host.to_owned(), port)),
        _ => Err(HELP),
    }
}

/// Checks that `text` is `HOST:PORT`.
pub fn address(text: &str) -> Result<String, &'static str> {
    match host_and_port(text) {
        Ok((_, Some(_))) => Ok(text.to_owned()),
        _ => Err("write it as HOST:PORT, such as 127.0.0.1:9092"),
    }
}
