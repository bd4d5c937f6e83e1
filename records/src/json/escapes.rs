//! Decodes the JSON strings that have escapes.

use serde::de::{Deserializer, Error, Visitor};

/// A string with its escapes decoded.
pub(super) struct Unescaped {
    pub text: String,
    /// Whether the string has half a surrogate pair. Each such half becomes U+FFFD in `text`.
    pub has_half_pair: bool,
}

/// A visitor that asks for a string as bytes. Only then does serde_json accept half a surrogate pair, which it gives as
/// WTF-8.
struct Wtf8;

/// The first of the three bytes that WTF-8 has for half a pair.
const SURROGATE_LEAD: u8 = 0xed;

/// Decodes a string that still has its quotes, or returns `None` if an escape is not valid JSON. The caller checks that
/// the rest is UTF-8.
#[cold]
pub(super) fn unescape(quoted: &[u8]) -> Option<Unescaped> {
    serde_json::Deserializer::from_slice(quoted).deserialize_bytes(Wtf8).ok()
}

impl Visitor<'_> for Wtf8 {
    type Value = Unescaped;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("a string")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Unescaped, E> {
        let mut string = Unescaped { text: String::with_capacity(bytes.len()), has_half_pair: false };
        for chunk in bytes.utf8_chunks() {
            string.text.push_str(chunk.valid());
            if chunk.invalid().first() == Some(&SURROGATE_LEAD) {
                string.text.push(char::REPLACEMENT_CHARACTER);
                string.has_half_pair = true;
            }
        }
        Ok(string)
    }
}
