//! Describes the columns that JSON fields go to. An export's ledger and its files both store these types, so their
//! serialized names must never change.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How records' values are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueMode {
    /// JSON objects and values that have a schema go to typed columns, and anything else to `_value`.
    Auto,
    /// Every value goes to `_value`, as bytes.
    Raw,
    /// JSON objects go to typed columns as they are written, other JSON to `_rest`, and anything else to `_value`.
    Json,
}

/// A JSON field and the column that holds it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    /// The field's name in the JSON.
    pub name: String,
    /// The column's name. It is the field's name, unless engines would confuse that with another column.
    pub column: String,
    #[serde(rename = "type")]
    pub kind: ColumnType,
    /// The column is not for a field of the value, but for the row's schema or its decoded key. Such columns come last.
    #[serde(rename = "decoder", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_decoder: bool,
}

/// The type of a field's column, which also says how the JSON value is converted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    Boolean,
    Int32,
    Int64,
    /// Only a schema gives a column this type, `Bytes`, `LocalTimestamp` or `Map`.
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    /// Bytes, which JSON spells in base64.
    Bytes,
    /// Any value, as canonical JSON text.
    Json,
    Date,
    Timestamp,
    /// Microseconds in no zone. `_rest` keeps any further digits.
    LocalTimestamp,
    EpochS,
    EpochMs,
    EpochUs,
    /// The pin `timestamp_ns`. The column has microseconds, since Spark refuses a table that has nanoseconds, and
    /// `_rest` keeps any further digits.
    TruncatedTimestamp,
    /// The pin `epoch_ns`, which is truncated to microseconds in the same way.
    TruncatedEpochNs,
    /// This and `EpochNs` are columns of nanoseconds, which only exports that began in format 1 have.
    TimestampNs,
    EpochNs,
    List(Box<ColumnType>),
    /// An object whose names are data. Its entries are sorted by name.
    Map(Box<ColumnType>),
    Struct(Vec<Field>),
}

/// The most columns that a table has for JSON fields, counting each field of a struct.
pub const MAX_COLUMNS: usize = 1000;
/// The most lists and structs that may be nested around a column.
pub(super) const MAX_DEPTH: usize = 16;
pub(super) const MAX_NAME_BYTES: usize = 255;

/// The types that a `--schema` file names with a single word.
pub(super) const PLAIN_TYPES: [(&str, ColumnType); 13] = [
    ("boolean", ColumnType::Boolean),
    ("int32", ColumnType::Int32),
    ("int64", ColumnType::Int64),
    ("double", ColumnType::Double),
    ("string", ColumnType::String),
    ("json", ColumnType::Json),
    ("date", ColumnType::Date),
    ("timestamp", ColumnType::Timestamp),
    ("timestamp_ns", ColumnType::TruncatedTimestamp),
    ("epoch_s", ColumnType::EpochS),
    ("epoch_ms", ColumnType::EpochMs),
    ("epoch_us", ColumnType::EpochUs),
    ("epoch_ns", ColumnType::TruncatedEpochNs),
];

pub(super) fn can_name_a_column(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.chars().any(char::is_control)
}

pub fn count_columns(fields: &[Field]) -> usize {
    fields.iter().filter(|field| !field.is_from_decoder).map(|field| field.kind.column_count()).sum()
}

/// Splits a table's fields into those of the values, and those that come from the decoder.
pub(super) fn split_fields(fields: &[Field]) -> (&[Field], &[Field]) {
    fields.split_at(fields.partition_point(|field| !field.is_from_decoder))
}

impl Field {
    /// Makes a field whose column has not been named yet.
    pub(super) fn new(name: &str, kind: ColumnType) -> Self {
        Self { name: name.to_owned(), column: String::new(), kind, is_from_decoder: false }
    }
}

impl ColumnType {
    /// Returns the fields of a struct, or of a struct inside lists and maps.
    pub fn inner_fields(&self) -> Option<&[Field]> {
        match self {
            Self::List(element) | Self::Map(element) => element.inner_fields(),
            Self::Struct(fields) => Some(fields),
            _ => None,
        }
    }

    /// Whether the two types are equal, if the fields of structs are ignored.
    pub fn is_alike(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::List(ours), Self::List(theirs)) | (Self::Map(ours), Self::Map(theirs)) => ours.is_alike(theirs),
            (Self::Struct(_), Self::Struct(_)) => true,
            _ => self == other,
        }
    }

    fn column_count(&self) -> usize {
        match self {
            Self::List(element) | Self::Map(element) => element.column_count(),
            Self::Struct(fields) => count_columns(fields),
            _ => 1,
        }
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(out, "decimal({precision},{scale})"),
            Self::List(element) => write!(out, "[{element}]"),
            Self::Map(value) => write!(out, "a map of {value}"),
            Self::Struct(_) => out.write_str("an object"),
            Self::Float => out.write_str("float"),
            Self::Bytes => out.write_str("bytes"),
            Self::LocalTimestamp => out.write_str("a timestamp without a zone"),
            Self::TimestampNs => Self::TruncatedTimestamp.fmt(out),
            Self::EpochNs => Self::TruncatedEpochNs.fmt(out),
            plain => out.write_str(PLAIN_TYPES.iter().find(|(_, kind)| kind == plain).map_or("", |(word, _)| word)),
        }
    }
}

impl fmt::Display for ValueMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Auto => "auto",
            Self::Raw => "raw",
            Self::Json => "json",
        })
    }
}
