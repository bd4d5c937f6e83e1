//! Encodes JSON with a registry's schema, in the form that the registry's deserializers read. It takes back the JSON
//! that `decode` writes.
//!
//! Invariant: nothing is rounded or dropped. A value that its schema cannot hold exactly is an error that names the
//! field. The same text always gives the same bytes, which `produce --resume` relies on.

mod avro;
mod logical;
mod protobuf;
mod scalar;
#[cfg(test)]
mod tests;
mod well_known;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use siltlog_registry::ParsedSchema;

use self::avro::AvroWriter;
use self::protobuf::ProtobufWriter;
use crate::decode::MAX_DEPTH;
use crate::json::{Json, Kind, Parser};

/// Encodes one value at a time with one schema.
pub struct Encoder {
    schema_id: i32,
    writer: SchemaWriter,
    parser: Parser,
    encoded: Vec<u8>,
}

enum SchemaWriter {
    Avro(AvroWriter),
    Protobuf(ProtobufWriter),
    Json(Arc<siltlog_registry::json::Schema>),
}

/// Why a value does not fit its schema, or why a schema cannot be encoded with.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct EncodeError {
    /// The way to the field, innermost first.
    path: Vec<String>,
    reason: String,
}

type Result<T, E = EncodeError> = std::result::Result<T, E>;

/// An Avro schema's defaults can make a value far larger than its JSON.
const MAX_ENCODED_BYTES: usize = 100 << 20;

impl Encoder {
    /// `message` names a Protobuf schema's message, with or without the package. The default is the first.
    pub fn new(schema_id: i32, schema: ParsedSchema, message: Option<&str>) -> Result<Self> {
        let writer = match schema {
            ParsedSchema::Protobuf(schema) => SchemaWriter::Protobuf(ProtobufWriter::new(&schema, message)?),
            _ if message.is_some() => {
                return Err(EncodeError::new("only a Protobuf schema has messages to choose from"));
            }
            ParsedSchema::Avro(schema) => SchemaWriter::Avro(AvroWriter::new(schema)),
            ParsedSchema::Json(schema) => SchemaWriter::Json(schema),
        };
        Ok(Self { schema_id, writer, parser: Parser::default(), encoded: Vec::new() })
    }

    /// Returns the bytes to store, which begin with the schema's id.
    pub fn encode(&mut self, text: &[u8]) -> Result<&[u8]> {
        let Some(json) = self.parser.parse(text) else {
            return Err(read_json(text)
                .err()
                .unwrap_or_else(|| EncodeError::new("it has too many parts to be encoded")));
        };
        let out = &mut self.encoded;
        out.clear();
        out.push(0);
        out.extend(self.schema_id.to_be_bytes());
        match &self.writer {
            SchemaWriter::Avro(writer) => writer.write(json, out)?,
            SchemaWriter::Protobuf(writer) => writer.write(json, out)?,
            SchemaWriter::Json(schema) => {
                check_names(json)?;
                schema.validate(&read_json(text)?).map_err(EncodeError::new)?;
                out.extend_from_slice(json.text());
            }
        }
        Ok(out)
    }
}

fn read_json(text: &[u8]) -> Result<serde_json::Value> {
    // serde's own "line 1" would contradict the line number that the caller gives.
    let explain = |error: serde_json::Error| error.to_string().replace(" at line 1 column ", " at column ");
    serde_json::from_slice(text).map_err(|error| EncodeError::new(format_args!("it is not JSON: {}", explain(error))))
}

fn check_names(json: Json<'_>) -> Result<()> {
    match json.kind() {
        Kind::Object => members(json)?.iter().try_for_each(|(name, member)| check_names(*member).map_err(within(name))),
        _ => json.children().enumerate().try_for_each(|(at, item)| check_names(item).map_err(within(at))),
    }
}

/// An object's members by name. Of two with one name, one would be lost.
fn members(object: Json<'_>) -> Result<BTreeMap<Cow<'_, str>, Json<'_>>> {
    if object.kind() != Kind::Object {
        return Err(expected("an object", object));
    }
    let mut members = BTreeMap::new();
    for member in object.children() {
        let name = member.name().ok_or_else(|| EncodeError::new("a name has half of a surrogate pair"))?;
        if members.insert(name.clone(), member).is_some() {
            return Err(within(name)(EncodeError::new("it is given twice")));
        }
    }
    Ok(members)
}

fn items(array: Json<'_>) -> Result<impl Iterator<Item = (usize, Json<'_>)>> {
    if array.kind() == Kind::Array { Ok(array.children().enumerate()) } else { Err(expected("an array", array)) }
}

/// Nothing is stored that is too deep to be decoded.
fn deeper(depth: usize) -> Result<usize> {
    let too_deep = || EncodeError::new(format_args!("it nests more than {MAX_DEPTH} levels deep"));
    if depth < MAX_DEPTH { Ok(depth + 1) } else { Err(too_deep()) }
}

fn put_varint(mut number: u64, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

fn put_zigzag(number: i64, out: &mut Vec<u8>) {
    put_varint((number << 1 ^ number >> 63) as u64, out);
}

fn expected(what: impl Display, found: Json<'_>) -> EncodeError {
    EncodeError::new(format_args!("expected {what}, but found {}", shortened(found.text())))
}

fn unknown_field(name: &str) -> EncodeError {
    within(name)(EncodeError::new("the schema has no such field"))
}

fn shortened(text: &[u8]) -> String {
    const MAX_BYTES: usize = 80;
    let shown = String::from_utf8_lossy(&text[..text.len().min(MAX_BYTES)]);
    if text.len() > MAX_BYTES { format!("{shown}...") } else { shown.into_owned() }
}

/// Adds a field's name or an item's position to an error's path.
fn within(step: impl Display) -> impl FnOnce(EncodeError) -> EncodeError {
    move |mut error| {
        error.path.push(shortened(step.to_string().as_bytes()));
        error
    }
}

impl EncodeError {
    fn new(reason: impl Display) -> Self {
        Self { path: Vec::new(), reason: reason.to_string() }
    }
}

impl Display for EncodeError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, step) in self.path.iter().enumerate().rev() {
            write!(out, "{}{}", step.escape_debug(), if at == 0 { ": " } else { "." })?;
        }
        out.write_str(&self.reason)
    }
}
