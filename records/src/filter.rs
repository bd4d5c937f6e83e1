//! Selects the records that a search or a tail returns, by key or by text.

use memchr::memmem::Finder;
use siltlog_segment::Record;

/// A condition on a record's key and contents. Bytes are compared as they are, so case matters.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    key: Option<String>,
    /// The JSON forms of a decoded key that also match: `key` as a string, and `key` without white space.
    json_keys: Vec<String>,
    text: Option<Finder<'static>>,
    /// The bytes that `key` spells in hex, if those match too.
    hex_key: Option<Vec<u8>>,
    /// The bytes that `text` spells in hex, if those match too.
    hex_text: Option<Finder<'static>>,
}

impl Filter {
    /// Matches a record that has exactly `key`, and has `text` anywhere in its key, value or headers, even if it is
    /// spelled there with JSON's escapes. With `reads_hex`, a `key` or `text` that is hex also matches the bytes that
    /// it spells, in a binary field.
    pub fn new(key: Option<String>, text: Option<&str>, reads_hex: bool) -> Self {
        let text = text.filter(|text| !text.is_empty());
        let hex = |text: Option<&str>| text.filter(|_| reads_hex).and_then(from_hex);
        // "41" must not find the key "A", but nobody means "41 42" as anything other than hex.
        let is_spaced = key.as_deref().is_some_and(|key| key.trim().contains(' '));
        Self {
            hex_key: hex(key.as_deref()).filter(|bytes| is_spaced || is_binary(bytes)),
            hex_text: hex(text).map(|bytes| Finder::new(&bytes).into_owned()),
            text: text.map(|text| Finder::new(text).into_owned()),
            json_keys: key.as_deref().map_or(Vec::new(), json_spellings),
            key,
        }
    }

    pub(crate) fn matches_all(&self) -> bool {
        self.key.is_none() && self.text.is_none()
    }

    /// The keys that match as they are stored.
    pub(crate) fn stored_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.key.as_deref().map(str::as_bytes).into_iter().chain(self.hex_key.as_deref())
    }

    /// The JSON forms of the decoded keys that match.
    pub(crate) fn json_keys(&self) -> impl Iterator<Item = &str> {
        self.json_keys.iter().map(String::as_str)
    }

    /// Whether the record's key is one that matches. `decoded` is that key's JSON form.
    pub(crate) fn matches_key(&self, record: &Record<'_>, decoded: Option<&str>) -> bool {
        self.key.is_none()
            || self.stored_keys().any(|key| Some(key) == record.key)
            || self.json_keys().any(|key| Some(key) == decoded)
    }

    /// `decoded` has the JSON forms of the record's key and value, which match as the stored bytes do.
    pub(crate) fn matches(&self, record: &Record<'_>, decoded: [Option<&str>; 2]) -> bool {
        let has_text = |text: &Finder<'_>| {
            let headers = record.headers.iter().flat_map(|header| [Some(header.key), header.value]);
            [record.key, record.value]
                .into_iter()
                .chain(headers)
                .chain(decoded.map(|json| json.map(str::as_bytes)))
                .flatten()
                .any(|field| {
                    text.find(field).is_some()
                        || unescape(field).is_some_and(|plain| text.find(&plain).is_some())
                        || self.hex_text.as_ref().is_some_and(|bytes| bytes.find(field).is_some() && is_binary(field))
                })
        };
        self.matches_key(record, decoded[0]) && self.text.as_ref().is_none_or(has_text)
    }
}

/// Spells a key that a user has typed as the JSON forms that they may mean by it.
pub(crate) fn json_spellings(key: &str) -> Vec<String> {
    let (mut is_in_string, mut is_escaped) = (false, false);
    let is_kept = |character: &char| {
        is_in_string ^= *character == '"' && !is_escaped;
        is_escaped = *character == '\\' && !is_escaped;
        is_in_string || !character.is_whitespace()
    };
    vec![serde_json::Value::from(key).to_string(), key.chars().filter(is_kept).collect()]
}

/// Decodes hex in which two digits make a byte, and white space may stand between bytes.
pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    let pairs = text.split_whitespace().flat_map(|word| word.as_bytes().chunks(2));
    let bytes = pairs.map(|pair| hex_number(pair).filter(|_| pair.len() == 2).map(|byte| byte as u8));
    bytes.collect::<Option<Vec<u8>>>().filter(|bytes| !bytes.is_empty())
}

fn hex_number(digits: &[u8]) -> Option<u16> {
    digits.iter().try_fold(0, |number, digit| Some(number << 4 | char::from(*digit).to_digit(16)? as u16))
}

/// Whether the console shows the field as hex. This must agree with its `payload.js`.
fn is_binary(field: &[u8]) -> bool {
    field.iter().any(|byte| byte.is_ascii_control() && !b"\t\n\r".contains(byte)) || str::from_utf8(field).is_err()
}

/// The field with each of JSON's escapes replaced by its character, or `None` if it has no backslash. The field need
/// not be JSON, since a line of a log often has some inside it, so a backslash that begins no escape stays.
fn unescape(field: &[u8]) -> Option<Vec<u8>> {
    memchr::memchr(b'\\', field)?;
    let (mut plain, mut rest) = (Vec::with_capacity(field.len()), field);
    while let Some(at) = memchr::memchr(b'\\', rest) {
        let (character, length) = read_escape(&rest[at..]).unwrap_or(('\\', 1));
        plain.extend_from_slice(&rest[..at]);
        plain.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        rest = &rest[at + length..];
    }
    plain.extend_from_slice(rest);
    Some(plain)
}

/// The character of the escape with which `text` begins, and the length of that escape.
fn read_escape(text: &[u8]) -> Option<(char, usize)> {
    let character = match text.get(1)? {
        b'u' => {
            let unit = |at: usize| hex_number(text.get(at..at + 6)?.strip_prefix(b"\\u")?);
            let character = char::decode_utf16([0, 6].into_iter().map_while(unit)).next()?.ok()?;
            return Some((character, 6 * character.len_utf16()));
        }
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        byte @ (b'"' | b'\\' | b'/') => char::from(*byte),
        _ => return None,
    };
    Some((character, 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyed(key: &[u8]) -> Record<'_> {
        Record { key: Some(key), ..Record::default() }
    }

    #[test]
    fn text_is_found_however_json_spells_it() {
        for (text, field, is_found) in [
            ("Müller", r#"{"name":"M\u00fcller"}"#, true),
            ("Müller", r#"seen: "M\u00FCller" in C:\x"#, true),
            (r"M\u00fcller", r#""M\u00fcller""#, true),
            ("a😀b", r#""a\ud83d\ude00b""#, true),
            (r#"say "a/b""#, r#""say \"a\/b\"""#, true),
            ("ü", r#""\ud83d\u00fc""#, true),
            ("ü", r#""\\u00fc""#, false),
            ("ü", r#""\u00f"#, false),
            ("müller", r#""M\u00fcller""#, false),
        ] {
            assert_eq!(
                Filter::new(None, Some(text), false).matches(&keyed(field.as_bytes()), [None; 2]),
                is_found,
                "{field}"
            );
        }
    }

    #[test]
    fn hex_finds_bytes_only_when_it_is_asked_to_and_never_by_accident() {
        for (typed, key, by_key, by_text) in [
            ("ff 00 41", &b"\xff\0A"[..], true, true),
            ("FF0041", b"\xff\0A", true, true),
            ("00 41", b"\xff\0A", false, true),
            ("ff 00 41", b"ff 00 41", true, true),
            ("41 42", b"AB", true, false),
            ("41", b"A", false, false),
            ("f f", b"\xff", false, false),
        ] {
            assert_eq!(Filter::new(Some(typed.into()), None, true).matches(&keyed(key), [None; 2]), by_key, "{typed}");
            assert_eq!(Filter::new(None, Some(typed), true).matches(&keyed(key), [None; 2]), by_text, "{typed}");
        }
        assert!(!Filter::new(Some("ff".into()), None, false).matches(&keyed(b"\xff"), [None; 2]));
    }

    #[test]
    fn a_decoded_key_is_found_by_its_json_or_by_the_text_of_a_string() {
        for (typed, json, is_found) in [
            (r#"{ "id": 7, "in": "a \" b" }"#, r#"{"id":7,"in":"a \" b"}"#, true),
            (r#"{"id":7,"in":"ab"}"#, r#"{"id":7,"in":"a b"}"#, false),
            ("New York", r#""New York""#, true),
            ("42", "42", true),
            ("4", "42", false),
        ] {
            assert_eq!(
                Filter::new(Some(typed.into()), None, false).matches(&keyed(b"\0"), [Some(json), None]),
                is_found
            );
        }
    }
}
