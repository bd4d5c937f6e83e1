//! The JSON in which Avro and JSON schemas are written.

use serde_json::Value;

use crate::limits::MAX_JSON_NESTING;
use crate::{InvalidSchema, invalid};

/// Parses JSON, which may have comments as it may for Java's Avro.
pub(crate) fn parse(text: &str) -> Result<Value, InvalidSchema> {
    let mut bytes = text.trim_start_matches('\u{feff}').as_bytes().to_vec();
    let (mut at, mut depth, mut in_string) = (0, 0_usize, false);
    while at < bytes.len() {
        match (bytes[at], in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => at += 1,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b'/', false) => match comment_length(&bytes[at..]) {
                Some(length) => blank(&mut bytes[at..at + length]),
                None => break,
            },
            _ => {}
        }
        if depth > MAX_JSON_NESTING {
            invalid!("the schema nests more than {MAX_JSON_NESTING} levels deep");
        }
        at += 1;
    }
    serde_json::from_slice(&bytes).map_err(|error| InvalidSchema::new(format_args!("the schema is not JSON: {error}")))
}

/// The length of the `//` or `/* */` comment that `text` begins with.
pub(crate) fn comment_length(text: &[u8]) -> Option<usize> {
    match text {
        [b'/', b'/', ..] => Some(text.iter().position(|&byte| byte == b'\n').unwrap_or(text.len())),
        [b'/', b'*', rest @ ..] => rest.windows(2).position(|pair| pair == b"*/").map(|end| end + 4),
        _ => None,
    }
}

/// Replaces a comment with spaces, so that errors still give the right line and column.
pub(crate) fn blank(comment: &mut [u8]) {
    comment.iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
}

pub(crate) fn sorted(value: &Value) -> Value {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    sorted
}
