//! Fuzzes an HTTP body of records. Each record that is accepted must be unchanged after it is written as JSON and
//! parsed again.

use siltlog_metadata::Offset;
use siltlog_records::record::{self, RecordForm};
use siltlog_records::time::{TimeUnit, timestamp_ms};
use siltlog_segment::{Header, Record};
use siltlog_server::http::fuzz::read_records;

pub fn run(input: &[u8]) -> bool {
    read_records(input.to_vec(), |form| {
        let Some(written) = rewrite(&form) else { return };
        let again = serde_json::from_slice(&written).expect("what was written is not a record");
        assert_eq!(rewrite(&again).map(String::from_utf8), Some(String::from_utf8(written.clone())));
    })
}

/// Writes a parsed record as JSON, as a consumer would get it. Returns `None` if one of its fields is invalid.
fn rewrite(form: &RecordForm<'_>) -> Option<Vec<u8>> {
    let (key, value, headers) = (form.key().ok()?, form.value().ok()?, form.headers().ok()?);
    let timestamp_ms = form.timestamp.map_or(Ok(0), |time| timestamp_ms(time, Some(TimeUnit::Ms))).ok()?;
    let headers = headers.iter().map(|(key, value)| Header { key, value: value.as_deref() }).collect();
    let (record, mut written) =
        (Record { timestamp_ms, key: key.as_deref(), value: value.as_deref(), headers }, Vec::new());
    record::write(&mut written, "t", form.partition.unwrap_or(0), Offset::ZERO, &record).expect("memory does not fail");
    Some(written)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let utf16 = "\u{feff}{\"value\":\"é\"}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        r#"[{"key":"k","value":{"a":[1,"\u00e9\n"]},"partition":3.0,"timestamp":1767225600000},{"value":null}]"#,
        "\u{feff}{\"key_base64\":\"/wA=\",\"timestamp\":\"2026-01-01T00:00:00+02:00\"}\r\n\r\n{\"timestamp\":\"2026-01-01\"}",
        r#"{"topic":"t","offset":1,"timestamp":1.5e3,"headers":[{"key":"h","value_base64":"AA=="},{"key":7}]}"#,
    ];
    texts.map(Vec::from).into_iter().chain([utf16]).collect()
}
