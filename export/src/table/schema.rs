//! The columns that JSON fields go to. An export's ledger and its files both store them.

use std::collections::HashSet;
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
    TimestampNs,
    EpochS,
    EpochMs,
    EpochUs,
    EpochNs,
    List(Box<Type>),
    Struct(Vec<Field>),
}

/// Counting each field of a struct, but not a row's own columns.
pub const MAX_COLUMNS: usize = 1000;
/// Of lists and structs around a column.
pub(super) const MAX_DEPTH: usize = 16;
pub(super) const MAX_NAME_BYTES: usize = 255;

pub(super) mod own {
    pub const PARTITION: &str = "_partition";
    pub const OFFSET: &str = "_offset";
    pub const TIMESTAMP: &str = "_timestamp";
    pub const KEY: &str = "_key";
    pub const REST: &str = "_rest";
    pub const VALUE: &str = "_value";
    pub const TOMBSTONE: &str = "_tombstone";
    pub const HEADERS: &str = "_headers";
    pub const FAR_TIMESTAMP: &str = "_far_timestamp";
}

/// A row's own columns, the one that engines make from the folders' names, and those that pyarrow adds while it reads.
const RESERVED: [&str; 14] = [
    own::PARTITION,
    own::OFFSET,
    own::TIMESTAMP,
    own::KEY,
    own::REST,
    own::VALUE,
    own::TOMBSTONE,
    own::HEADERS,
    own::FAR_TIMESTAMP,
    "date",
    "__batch_index",
    "__filename",
    "__fragment_index",
    "__last_in_fragment",
];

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
    ("timestamp_ns", Type::TimestampNs),
    ("epoch_s", Type::EpochS),
    ("epoch_ms", Type::EpochMs),
    ("epoch_us", Type::EpochUs),
    ("epoch_ns", Type::EpochNs),
];

pub(super) fn can_name_a_column(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.chars().any(char::is_control)
}

pub(crate) fn count_columns(fields: &[Field]) -> usize {
    fields.iter().map(|field| field.kind.column_count()).sum()
}

/// Gives a column to each field that has none, at every level. Engines ignore the case of names.
pub(super) fn name_columns(fields: &mut [Field]) {
    name_among(fields, &RESERVED);
}

fn name_among(fields: &mut [Field], reserved: &[&str]) {
    let named = fields.iter().map(|field| field.column.as_str()).chain(reserved.iter().copied());
    let mut taken: HashSet<String> = named.map(str::to_lowercase).collect();
    // Those that can have their own names come first, so that no altered name takes one.
    for field in fields.iter_mut().filter(|field| field.column.is_empty()) {
        if taken.insert(field.name.to_lowercase()) {
            field.column.clone_from(&field.name);
        }
    }
    for field in fields {
        if field.column.is_empty() {
            field.column = format!("{}_", field.name);
            while !taken.insert(field.column.to_lowercase()) {
                field.column.push('_');
            }
        }
        let mut kind = &mut field.kind;
        while let Type::List(element) = kind {
            kind = element;
        }
        if let Type::Struct(fields) = kind {
            name_among(fields, &[]);
        }
    }
}

impl Field {
    /// With no column yet.
    pub(super) fn new(name: &str, kind: Type) -> Self {
        Self { name: name.to_owned(), column: String::new(), kind }
    }
}

impl Type {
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
