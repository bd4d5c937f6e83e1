//! Finds the schema that a registry's serializer has named for a key or a value: in a prefix, or in a header.

use std::fmt;

use serde::{Deserialize, Serialize};
use siltlog_segment::Record;

/// A record's key or its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Key,
    Value,
}

/// How a record names a schema of a registry. An export's ledger stores it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaKey {
    Id(i32),
    Guid([u8; 16]),
}

/// A key or a value that names its schema.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub schema: SchemaKey,
    /// What follows the schema's name, if that is in a header. Protobuf's message indexes are then there, and
    /// otherwise at the start of the payload.
    pub header_rest: Option<&'a [u8]>,
    pub payload: &'a [u8],
}

/// Whether these could be the bytes of a plain long, from Kafka's `LongSerializer`. A large one looks framed.
pub fn may_be_long(bytes: &[u8]) -> bool {
    bytes.len() == size_of::<i64>()
}

impl Part {
    pub fn bytes<'a>(self, record: &Record<'a>) -> Option<&'a [u8]> {
        if self == Self::Key { record.key } else { record.value }
    }

    /// The name of the header that can name this part's schema.
    pub fn header_name(self) -> &'static [u8] {
        if self == Self::Key { b"__key_schema_id" } else { b"__value_schema_id" }
    }
}

impl<'a> Frame<'a> {
    /// Returns `None` if the part is null or names no schema. As in the registry's deserializers, the last header of
    /// the name wins over a prefix.
    pub fn of(part: Part, record: &Record<'a>) -> Option<Self> {
        let bytes = part.bytes(record)?;
        let header = record.headers.iter().rfind(|header| header.key == part.header_name());
        if let Some((schema, rest)) = header.and_then(|header| SchemaKey::split(header.value?)) {
            return Some(Self { schema, header_rest: Some(rest), payload: bytes });
        }
        let (schema, payload) = SchemaKey::split(bytes).filter(|(schema, _)| matches!(schema, SchemaKey::Id(_)))?;
        Some(Self { schema, header_rest: None, payload })
    }
}

impl SchemaKey {
    /// Splits a magic byte and the id or GUID that it announces from the bytes that follow.
    pub(crate) fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes.split_first()? {
            (0, rest) => rest.split_first_chunk().map(|(id, rest)| (Self::Id(i32::from_be_bytes(*id)), rest)),
            (1, rest) => rest.split_first_chunk().map(|(guid, rest)| (Self::Guid(*guid), rest)),
            _ => None,
        }
    }

    /// The magic byte and the id or GUID, as [`Self::split`] reads them.
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Id(id) => [&[0][..], &id.to_be_bytes()].concat(),
            Self::Guid(guid) => [&[1][..], &guid].concat(),
        }
    }
}

impl fmt::Display for SchemaKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(out),
            Self::Guid(guid) => uuid::Uuid::from_bytes(*guid).fmt(out),
        }
    }
}
