//! A record's key and value as JSON text, for people to read and to search.

use siltlog_segment::Record;

use super::{DecodeError, Decoded, Decoder, Frame, JsonStyle, Part, TypedValue, Value};

/// A key or a value that has a schema, in its JSON form.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReadableJson {
    pub json: String,
    pub schema_id: Option<i32>,
    pub schema_name: String,
}

/// A record's key and value. Each is `None` if it has no schema.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct ReadablePair {
    pub key: Option<Result<ReadableJson, DecodeError>>,
    pub value: Option<Result<ReadableJson, DecodeError>>,
}

/// Connect's JSON begins with one of its two names, within this many bytes.
const ENVELOPE_START_BYTES: usize = 64;

impl Decoder {
    pub fn readable(&mut self, part: Part, record: &Record<'_>) -> Option<Result<ReadableJson, DecodeError>> {
        let bytes = part.bytes(record)?;
        let start = &bytes[..bytes.len().min(ENVELOPE_START_BYTES)];
        let is_envelope = || [&br#""schema""#[..], br#""payload""#].iter().any(|name| contains(start, name));
        // Most JSON has no schema, and need not be parsed to find that out.
        match (Frame::of(part, record).is_some() || is_envelope()).then(|| self.decode(part, record))? {
            Decoded::Typed(typed) => Some(Ok(typed.into())),
            Decoded::Failed(error) => Some(Err(error)),
            Decoded::Null | Decoded::Json(_) | Decoded::Opaque => None,
        }
    }

    pub fn readable_pair(&mut self, record: &Record<'_>) -> ReadablePair {
        ReadablePair { key: self.readable(Part::Key, record), value: self.readable(Part::Value, record) }
    }
}

fn contains(bytes: &[u8], word: &[u8]) -> bool {
    memchr::memchr_iter(word[0], bytes).any(|at| bytes[at..].starts_with(word))
}

impl From<TypedValue<'_>> for ReadableJson {
    fn from(TypedValue { declaration, name, label, value, .. }: TypedValue<'_>) -> Self {
        let value = if let Some(label) = label { Value::Struct(vec![(label.into(), value)]) } else { value };
        let json = String::from_utf8(value.to_json(JsonStyle::Display)).expect("JSON is text");
        Self { json, schema_id: declaration.id, schema_name: name.to_owned() }
    }
}

impl ReadablePair {
    /// The JSON of the key and of the value, where they were decoded.
    pub fn json(&self) -> [Option<&str>; 2] {
        [&self.key, &self.value].map(|part| Some(&part.as_ref()?.as_ref().ok()?.json[..]))
    }

    pub fn size_bytes(&self) -> usize {
        self.json().into_iter().flatten().map(str::len).sum()
    }
}
