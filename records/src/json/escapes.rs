//! Strings that have escapes.

use serde::de::{Deserializer, Error, Visitor};

pub(super) struct Unescaped {
    pub text: String,
    /// Each such half is U+FFFD in the text.
    pub has_half_pair: bool,
}

/// serde_json takes half a surrogate pair only when it is asked for bytes, which it then gives as WTF-8.
struct Wtf8;

/// The first of the three bytes that WTF-8 has for half a pair.
const SURROGATE_LEAD: u8 = 0xed;

/// `None` if an escape is not JSON's. The caller checks that the rest is UTF-8.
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
