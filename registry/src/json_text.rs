//! The JSON in which Avro and JSON schemas are written.

use serde_json::Value;

use crate::limits::MAX_JSON_NESTING;
use crate::{InvalidSchema, invalid};

/// Parses JSON, which may have comments as it may for Java's Avro.
pub(crate) fn parse(text: &str) -> Result<Value, InvalidSchema> {
    let bytes = without_comments(text)?;
    serde_json::from_slice(&bytes).map_err(|error| InvalidSchema::new(format_args!("the schema is not JSON: {error}")))
}

/// Returns valid JSON without its white space, if it has a number that parsing and printing would round.
pub(crate) fn compact_if_inexact(text: &str) -> Option<String> {
    let (mut compact, mut number_start, mut is_inexact) = (Vec::new(), None, false);
    let (mut in_string, mut is_escaped) = (false, false);
    for byte in without_comments(text).ok()? {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        match (byte, in_string) {
            (b'0'..=b'9', false) => _ = number_start.get_or_insert(compact.len()),
            (b'.' | b'e' | b'E' | b'+' | b'-', false) => {}
            _ => is_inexact |= number_start.take().is_some_and(|start| is_rounded(&compact[start..])),
        }
        compact.extend((in_string || !byte.is_ascii_whitespace()).then_some(byte));
    }
    String::from_utf8(compact).ok().filter(|_| is_inexact)
}

fn is_rounded(number: &[u8]) -> bool {
    let digits =
        |text: &str| text.split(['e', 'E']).next().unwrap_or(text).replace('.', "").trim_matches('0').to_owned();
    let printed = serde_json::from_slice::<Value>(number).unwrap_or_default().to_string();
    digits(&printed) != digits(&String::from_utf8_lossy(number))
}

/// Blanks the comments, and checks how deeply the text nests.
fn without_comments(text: &str) -> Result<Vec<u8>, InvalidSchema> {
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
    Ok(bytes)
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
