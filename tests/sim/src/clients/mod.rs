//! The clients that use the cluster and report what they see to the checkers.

pub mod backup;
pub mod consumer;
pub mod erasure;
pub mod group_member;
pub mod http;
pub mod key_lookup;
pub mod operator;
pub mod producer;
pub mod schemas;
pub mod transactional;

use siltlog_segment::Codec;

use crate::checkers::history::RecordId;

/// The codec of a client's batch number `number`. Neighbours mostly share one, so that repacked batches can be joined.
fn codec_of(number: usize) -> Codec {
    Codec::ALL[number / 8 % Codec::ALL.len()]
}

/// Builds a record's value, from which a consumer can identify the record and tell that it is intact. It is JSON if it
/// is small, and otherwise ends in binary bytes.
fn record_value((id, index): RecordId, size_bytes: usize) -> Vec<u8> {
    let mut value = format!(r#"{{"id":{id},"index":{index}}}"#).into_bytes();
    let padding = |position| if size_bytes < 100 { b' ' } else { (position * 31 + id) as u8 };
    value.extend((0..size_bytes).map(padding));
    value
}

/// Reads the record's id back from a value that `record_value` has built.
fn parse_record_id(value: &[u8]) -> Option<RecordId> {
    let words = value.split(|byte| !byte.is_ascii_digit()).filter(|word| !word.is_empty());
    let mut numbers = words.map(|word| str::from_utf8(word).ok()?.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}
