//! The JSON form of a record, for reading and writing. Bytes that are not UTF-8 go under a name that ends in `_base64`,
//! and a null field is distinct from an empty one.

mod buffer;
mod write;

use std::borrow::Cow;

use base64_simd::STANDARD;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use siltlog_segment::MAX_HEADERS;
use utoipa::ToSchema;

pub use self::buffer::{DeferredEscapes, JsonBuffer};
pub use self::write::{write, write_decoded};

/// Why a field of a record's JSON form cannot be stored.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidField(pub String);

/// The deepest nesting of a key or a value that is given as JSON. The programs that read it back have limits too, and
/// few have a higher one.
const MAX_DEPTH: usize = 1000;

type Result<T> = std::result::Result<T, InvalidField>;

/// A record to store. Unknown fields are refused: plain JSON would otherwise be stored as a record with no value.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a record such as {\"key\":\"k\",\"value\":\"v\"}")]
#[schema(as = NewRecord)]
pub struct RecordForm<'a> {
    /// The partition to store it in. By default, it is the one that the Java client would choose for the key.
    #[schema(maximum = 2147483647)]
    #[serde(default, deserialize_with = "whole_number")]
    pub partition: Option<u32>,
    /// Milliseconds since 1970, or an ISO 8601 time. The default is now.
    #[serde(borrow)]
    #[schema(value_type = Option<Value>)]
    pub timestamp: Option<&'a RawValue>,
    /// A string is stored as its text. Any other JSON except null is stored exactly as it is written.
    #[schema(value_type = Option<Value>)]
    key: Option<&'a RawValue>,
    #[schema(value_type = Option<String>)]
    key_base64: Option<Base64<'a>>,
    /// It is read in the same way as `key`.
    #[schema(value_type = Option<Value>)]
    value: Option<&'a RawValue>,
    #[schema(value_type = Option<String>)]
    value_base64: Option<Base64<'a>>,
    #[serde(default, deserialize_with = "header_objects")]
    #[schema(value_type = Option<Vec<HeaderForm>>)]
    headers: Vec<HeaderForm<'a>>,
    /// It is ignored, so that a record can be sent as it was read.
    #[serde(rename = "topic")]
    #[schema(value_type = Option<Value>)]
    _topic: Option<serde::de::IgnoredAny>,
    /// It is ignored, like `topic`.
    #[serde(rename = "offset")]
    #[schema(value_type = Option<Value>)]
    _offset: Option<serde::de::IgnoredAny>,
}

/// A record's header. Its fields are read in the same way as a record's, and it must have a key.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewHeader)]
pub struct HeaderForm<'a> {
    #[serde(borrow)]
    #[schema(value_type = Option<Value>)]
    key: Option<&'a RawValue>,
    #[schema(value_type = Option<String>)]
    key_base64: Option<Base64<'a>>,
    #[schema(value_type = Option<Value>)]
    value: Option<&'a RawValue>,
    #[schema(value_type = Option<String>)]
    value_base64: Option<Base64<'a>>,
}

/// Base64 text, which is borrowed from the input unless it has escapes.
#[derive(Deserialize)]
struct Base64<'a>(#[serde(borrow)] Cow<'a, str>);

/// Deserializes an optional whole number, even if it is written `3.0`, as pandas does in a column that has gaps.
pub fn whole_number<'a, D: Deserializer<'a>>(input: D) -> std::result::Result<Option<u32>, D::Error> {
    let whole = |number: f64| match f64::from(number as u32) == number {
        true => Ok(number as u32),
        false => Err(Error::custom(format_args!("{number:?} is not a whole number from 0 to {}", u32::MAX))),
    };
    Option::<f64>::deserialize(input)?.map(whole).transpose()
}

/// Deserializes a list of headers, each of which must be an object. Left to itself, serde would also fill a header from
/// an array, and so take its value for base64.
fn header_objects<'a, D: Deserializer<'a>>(input: D) -> std::result::Result<Vec<HeaderForm<'a>>, D::Error> {
    struct HeaderObject<'a>(HeaderForm<'a>);
    struct HeaderVisitor;
    struct HeaderList<'a>(Vec<HeaderForm<'a>>);
    struct ListVisitor;

    impl<'a> Visitor<'a> for HeaderVisitor {
        type Value = HeaderObject<'a>;

        fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str(r#"a header such as {"key":"k","value":"v"}"#)
        }

        fn visit_map<M: MapAccess<'a>>(self, map: M) -> std::result::Result<HeaderObject<'a>, M::Error> {
            HeaderForm::deserialize(MapAccessDeserializer::new(map)).map(HeaderObject)
        }
    }

    impl<'a> Deserialize<'a> for HeaderObject<'a> {
        fn deserialize<D: Deserializer<'a>>(input: D) -> std::result::Result<Self, D::Error> {
            input.deserialize_map(HeaderVisitor)
        }
    }

    impl<'a> Visitor<'a> for ListVisitor {
        type Value = HeaderList<'a>;

        fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str("a sequence")
        }

        fn visit_seq<S: SeqAccess<'a>>(self, mut items: S) -> std::result::Result<HeaderList<'a>, S::Error> {
            let mut headers = Vec::new();
            while let Some(HeaderObject(header)) = items.next_element()? {
                if headers.len() == MAX_HEADERS {
                    return Err(Error::custom(format_args!("a record has at most {MAX_HEADERS} headers")));
                }
                headers.push(header);
            }
            Ok(HeaderList(headers))
        }
    }

    impl<'a> Deserialize<'a> for HeaderList<'a> {
        fn deserialize<D: Deserializer<'a>>(input: D) -> std::result::Result<Self, D::Error> {
            input.deserialize_seq(ListVisitor)
        }
    }

    Ok(Option::<HeaderList<'a>>::deserialize(input)?.map_or(Vec::new(), |list| list.0))
}

/// The bytes of a key or a value, or `None` for null.
pub type Field<'a> = Option<Cow<'a, [u8]>>;

impl<'a> RecordForm<'a> {
    pub fn key(&self) -> Result<Field<'a>> {
        decode_field("key", self.key, &self.key_base64)
    }

    pub fn value(&self) -> Result<Field<'a>> {
        decode_field("value", self.value, &self.value_base64)
    }

    /// The value's JSON with its quotes, if it is a string.
    pub fn quoted_value(&self) -> Option<&'a [u8]> {
        self.value.map(|json| json.get().as_bytes()).filter(|json| json.starts_with(b"\""))
    }

    pub fn headers(&self) -> Result<Vec<(Cow<'a, [u8]>, Field<'a>)>> {
        let header = |header: &HeaderForm<'a>| {
            let key = decode_field("key", header.key, &header.key_base64)?
                .ok_or_else(|| InvalidField("a header has no key".into()))?;
            Ok((key, decode_field("value", header.value, &header.value_base64)?))
        };
        self.headers.iter().map(header).collect()
    }
}

/// The bytes of a field that may be given either as `name` or as `name_base64`.
fn decode_field<'a>(name: &str, plain: Option<&'a RawValue>, base64: &Option<Base64<'_>>) -> Result<Field<'a>> {
    match (plain, base64) {
        (Some(_), Some(_)) => Err(InvalidField(format!("it has both {name} and {name}_base64"))),
        (_, Some(Base64(text))) => match STANDARD.decode_to_vec(text.as_bytes()) {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(_) => Err(InvalidField(format!("{name}_base64 is not base64, with + and / and padded with ="))),
        },
        (plain, None) => plain.map(bytes_of).transpose(),
    }
}

/// The bytes to store for a JSON value: a string's text, or any other JSON as it was written.
pub fn bytes_of(json: &RawValue) -> Result<Cow<'_, [u8]>> {
    let json = json.get();
    Ok(match json.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
        Some(text) if memchr::memchr(b'\\', text.as_bytes()).is_some() => {
            let text = serde_json::from_str::<String>(json);
            text.map_err(|_| InvalidField("a string has half of a surrogate pair, which is not text".into()))?
                .into_bytes()
                .into()
        }
        None if is_too_deep(json.as_bytes()) => {
            return Err(InvalidField(format!("its JSON is nested deeper than the limit of {MAX_DEPTH} levels")));
        }
        text => text.unwrap_or(json).as_bytes().into(),
    })
}

fn is_too_deep(json: &[u8]) -> bool {
    if json.len() <= 2 * MAX_DEPTH || memchr::memchr2_iter(b'[', b'{', json).nth(MAX_DEPTH).is_none() {
        return false;
    }
    let (mut bytes, mut depth, mut is_in_string) = (json.iter(), 0, false);
    while let Some(byte) = bytes.next().filter(|_| depth <= MAX_DEPTH) {
        match (byte, is_in_string) {
            (b'\\', true) => _ = bytes.next(),
            (b'"', _) => is_in_string = !is_in_string,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
    }
    depth > MAX_DEPTH
}
