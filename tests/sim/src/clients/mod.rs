//! The clients that use the cluster and report what they see to the checkers.

pub mod consumer;
pub mod group_member;
pub mod http;
pub mod operator;
pub mod producer;
pub mod schemas;
pub mod transactional;

use crate::checkers::history::RecordId;

/// Builds a record's value, from which a consumer can identify the record and tell that it is intact.
fn record_value((id, index): RecordId, size_bytes: usize) -> Vec<u8> {
    let mut value = format!("{id} {index} ").into_bytes();
    value.extend((0..size_bytes).map(|position| (position * 31 + id) as u8));
    value
}

/// Reads the record's id back from a value that `record_value` has built.
fn parse_record_id(value: &[u8]) -> Option<RecordId> {
    let mut numbers = value.split(|byte| *byte == b' ').map(|word| str::from_utf8(word).ok()?.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}
