//! The columns that JSON fields go to. An export's ledger and its files both store them.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    /// JSON objects go to typed columns, and anything else to `_value`.
    Auto,
    Raw,
    /// As `Auto`, but JSON that is not an object goes to `_rest`.
    Json,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Field {
    /// In the JSON.
    pub name: String,
    /// The same, unless that would be taken for another column.
    pub column: String,
    #[serde(rename = "type")]
    pub kind: Type,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Type {
    Boolean,
    Int32,
    Int64,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    /// Any value, as it was written.
    Json,
    Date,
    Timestamp,
    EpochS,
    EpochMs,
    EpochUs,
    /// The column has microseconds, since Spark refuses a table that has nanoseconds. `_rest` keeps any further digits.
    TruncatedTimestamp,
    TruncatedEpochNs,
    /// The column has nanoseconds. Only exports that began with a ledger of format 1 have these two.
    TimestampNs,
    EpochNs,
    List(Box<Type>),
    Struct(Vec<Field>),
}

/// Counting each field of a struct, but not a row's own columns.
pub const MAX_COLUMNS: usize = 1000;
/// Of lists and structs around a column.
pub(super) const MAX_DEPTH: usize = 16;
pub(super) const MAX_NAME_BYTES: usize = 255;

/// The types that a word names.
pub(super) const PLAIN_TYPES: [(&str, Type); 13] = [
    ("boolean", Type::Boolean),
    ("int32", Type::Int32),
    ("int64", Type::Int64),
    ("double", Type::Double),
    ("string", Type::String),
    ("json", Type::Json),
    ("date", Type::Date),
    ("timestamp", Type::Timestamp),
    ("timestamp_ns", Type::TruncatedTimestamp),
    ("epoch_s", Type::EpochS),
    ("epoch_ms", Type::EpochMs),
    ("epoch_us", Type::EpochUs),
    ("epoch_ns", Type::TruncatedEpochNs),
];

pub(super) fn can_name_a_column(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.chars().any(char::is_control)
}

pub(crate) fn count_columns(fields: &[Field]) -> usize {
    fields.iter().map(|field| field.kind.column_count()).sum()
}

impl Field {
    /// With no column yet.
    pub(super) fn new(name: &str, kind: Type) -> Self {
        Self { name: name.to_owned(), column: String::new(), kind }
    }
}

impl Type {
    /// The fields of a struct, or of one inside lists.
    pub fn inner_fields(&self) -> Option<&[Field]> {
        match self {
            Self::List(element) => element.inner_fields(),
            Self::Struct(fields) => Some(fields),
            _ => None,
        }
    }

    /// The same, but for the fields of a struct.
    pub fn is_alike(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::List(ours), Self::List(its)) => ours.is_alike(its),
            (Self::Struct(_), Self::Struct(_)) => true,
            _ => self == other,
        }
    }

    fn column_count(&self) -> usize {
        match self {
            Self::List(element) => element.column_count(),
            Self::Struct(fields) => count_columns(fields),
            _ => 1,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(out, "decimal({precision},{scale})"),
            Self::List(element) => write!(out, "[{element}]"),
            Self::Struct(_) => out.write_str("an object"),
            Self::TimestampNs => Self::TruncatedTimestamp.fmt(out),
            Self::EpochNs => Self::TruncatedEpochNs.fmt(out),
            plain => out.write_str(PLAIN_TYPES.iter().find(|(_, kind)| kind == plain).map_or("", |(word, _)| word)),
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Auto => "auto",
            Self::Raw => "raw",
            Self::Json => "json",
        })
    }
}
