//! Decodes keys and values that have a schema into typed values: Avro, Protobuf and JSON Schema behind a registry's
//! id, and Kafka Connect's JSON. `change` finds Debezium's envelope in any of them.
//!
//! Invariant: a value is decoded only if its schema accounts for every one of its bytes. Each record is decoded by
//! itself, so a bad one affects no other.
//!
//! Segments' key indexes have the hashes of keys' JSON forms. So a change to what is decoded, or to how it is spelled,
//! must raise [`crate::key_index::DECODER_VERSION`].

pub(crate) mod avro;
mod catalog;
pub mod change;
mod declaration;
mod frame;
mod input;
mod json;
pub(crate) mod logical;
mod numbering;
pub(crate) mod protobuf;
mod readable;
#[cfg(test)]
mod tests;
mod types;
mod value;
mod write;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use siltlog_segment::Record;

use self::catalog::{CompiledSchema, SchemaReader};
pub use self::catalog::{FoundSchema, SchemaCatalog, schema_language};
pub use self::declaration::Declaration;
use self::declaration::SchemaOrigin;
pub use self::frame::{Frame, Part, SchemaKey, may_be_long};
use self::json::JsonReader;
pub use self::readable::{ReadableJson, ReadablePair};
pub use self::types::{Digits, ValueType};
use self::value::ValueBudget;
pub use self::value::{Instant, MAX_DEPTH, MAX_VALUES, Member, Value};
pub use self::write::{JsonStyle, write_object};
use crate::json::{Document, Json, Kind, Parser};

/// Decodes one key or value at a time. Each thread has its own.
pub struct Decoder {
    catalog: SchemaCatalog,
    parser: Parser,
    max_values: usize,
    /// What the catalog has answered, so that it need not be locked for each record.
    readers: RecentSchemas<SchemaKey, Result<Arc<CompiledSchema>, DecodeError>>,
    /// Connect's schemas by their text. The reader is `None` for a text that is not such a schema.
    connect_readers: RecentSchemas<Vec<u8>, Option<JsonReader>>,
}

/// What a key or a value has turned out to be.
pub enum Decoded<'a> {
    Null,
    Typed(TypedValue<'a>),
    /// JSON that has no schema.
    Json(Document<'a>),
    /// Bytes that neither name a schema nor are JSON.
    Opaque,
    Failed(DecodeError),
}

/// A value, and the schema that gave it its types.
pub struct TypedValue<'a> {
    pub declaration: &'a Arc<Declaration>,
    /// The name of the value's own type. In an Avro union of records, that is one branch of the declaration.
    pub name: &'a str,
    /// The name under which such a branch's value goes in the JSON form.
    pub label: Option<&'a str>,
    pub value: Value<'a>,
    /// The value's bytes, if every version of its schema encodes an equal value alike. Protobuf does.
    pub stable_bytes: Option<&'a [u8]>,
}

/// Why a key or a value that names a schema was not decoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the registry has no schema {0}")]
    UnknownSchema(SchemaKey),
    #[error("schema {0} cannot be used: {1}")]
    InvalidSchema(SchemaKey, Arc<str>),
    /// The registry could not be asked, so the value may be sound.
    #[error("{0}")]
    Unavailable(Arc<str>),
    #[error("it is not a value of its schema: {0}")]
    Malformed(&'static str),
    #[error("it has too many levels or parts to be decoded")]
    TooLarge,
}

/// A small cache, which is quickest when the same schema is asked for again.
struct RecentSchemas<K, V> {
    entries: Vec<(K, V)>,
    indexes: HashMap<K, usize>,
    last: usize,
}

const MAX_RECENT_SCHEMAS: usize = 64;

impl Decoder {
    pub fn new(catalog: SchemaCatalog) -> Self {
        let (readers, connect_readers) = (RecentSchemas::new(), RecentSchemas::new());
        Self { catalog, parser: Parser::default(), max_values: MAX_VALUES, readers, connect_readers }
    }

    /// Lowers the limit on how many values one key or value is decoded into.
    pub fn set_max_values(&mut self, max_values: usize) {
        self.max_values = max_values;
    }

    pub fn decode<'a>(&'a mut self, part: Part, record: &Record<'a>) -> Decoded<'a> {
        let Some(bytes) = part.bytes(record) else { return Decoded::Null };
        let typed = match Frame::of(part, record) {
            Some(frame) if may_be_long(bytes) && self.catalog.is_not_worth_asking(frame.schema) => {
                return Decoded::Opaque;
            }
            Some(frame) => match self.readers.get(&frame.schema, || self.catalog.compiled(frame.schema)) {
                Ok(compiled) => read_framed(&compiled.reader, frame, &mut self.parser, self.max_values),
                // No registry gives this id, which is how every small big-endian number begins.
                Err(DecodeError::UnknownSchema(SchemaKey::Id(..=0))) => return Decoded::Opaque,
                Err(error) => Err(error.clone()),
            },
            None => {
                let Some(document) = self.parser.parse_document(bytes) else { return Decoded::Opaque };
                let Some((schema, payload)) = json::split_envelope(document.root) else {
                    return Decoded::Json(document);
                };
                match self.connect_readers.get(schema.text(), || JsonReader::compile_connect(schema.text())) {
                    Some(reader) => exact(document, self.max_values).and_then(|_| reader.read(payload)),
                    None => return Decoded::Json(document),
                }
            }
        };
        typed.map_or_else(Decoded::Failed, Decoded::Typed)
    }
}

fn read_framed<'a>(
    reader: &'a SchemaReader,
    frame: Frame<'a>,
    parser: &'a mut Parser,
    max_values: usize,
) -> Result<TypedValue<'a>, DecodeError> {
    match reader {
        SchemaReader::Avro(reader) => reader.read(frame.payload, ValueBudget::new(max_values)),
        SchemaReader::Protobuf(reader) => reader.read(frame, ValueBudget::new(max_values)),
        SchemaReader::Json(reader) => {
            reader.read(exact(parser.parse_document(frame.payload).ok_or(json::NOT_JSON)?, max_values)?)
        }
    }
}

/// Refuses a document that typed values cannot hold exactly.
fn exact(document: Document<'_>, max_values: usize) -> Result<Json<'_>, DecodeError> {
    match document {
        Document { has_half_pair: true, .. } => Err(DecodeError::Malformed("a string has half of a surrogate pair")),
        Document { root, .. } if root.value_count() > max_values => Err(DecodeError::TooLarge),
        Document { root, .. } => Ok(root),
    }
}

impl Decoded<'_> {
    /// Whether this is null in any of its spellings: a tombstone, the text `null`, or a null with a schema.
    pub fn is_null(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Typed(typed) => typed.value == Value::Null,
            Self::Json(document) => {
                json::split_envelope(document.root).map_or(document.root, |(_, payload)| payload).kind() == Kind::Null
            }
            Self::Opaque | Self::Failed(_) => false,
        }
    }
}

impl<K: Clone + Eq + Hash, V> RecentSchemas<K, V> {
    fn new() -> Self {
        Self { entries: Vec::new(), indexes: HashMap::new(), last: 0 }
    }

    fn get<Q>(&mut self, key: &Q, make: impl FnOnce() -> V) -> &V
    where
        Q: ToOwned<Owned = K> + Eq + Hash + ?Sized,
        K: std::borrow::Borrow<Q>,
    {
        if self.entries.get(self.last).is_none_or(|(last, _)| last.borrow() != key) {
            self.last = self.indexes.get(key).copied().unwrap_or_else(|| {
                if self.entries.len() == MAX_RECENT_SCHEMAS {
                    *self = Self::new();
                }
                self.indexes.insert(key.to_owned(), self.entries.len());
                self.entries.push((key.to_owned(), make()));
                self.entries.len() - 1
            });
        }
        &self.entries[self.last].1
    }
}
