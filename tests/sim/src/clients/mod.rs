//! Those who use the cluster, and tell the history what they see.

pub mod consumer;
pub mod member;
pub mod operator;
pub mod poster;
pub mod producer;
pub mod transactor;

use crate::history::Mark;

/// A record's value, by which a consumer knows it and can tell that it is whole.
fn value((id, place): Mark, size_bytes: usize) -> Vec<u8> {
    let mut value = format!("{id} {place} ").into_bytes();
    value.extend((0..size_bytes).map(|at| (at * 31 + id) as u8));
    value
}

fn mark(value: &[u8]) -> Option<Mark> {
    let mut numbers = value.split(|byte| *byte == b' ').map(|word| str::from_utf8(word).ok()?.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}
