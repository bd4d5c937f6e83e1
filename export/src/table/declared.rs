//! Gives columns to the types that the records' schemas declare. A field with a declared type is never subject to
//! inference.

use serde::{Deserialize, Serialize};
use siltlog_records::decode::{Digits, SchemaKey, ValueType};

use super::number::MAX_PRECISION;
use super::schema::{ColumnType, Field, MAX_COLUMNS, MAX_DEPTH, can_name_a_column, count_columns};
use super::schemas_met::SchemasMet;

/// What the schemas of some records declare. The ledger stores it, so its serialized names must never change.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct DeclaredTypes {
    pub row: SchemasMet,
    pub key: SchemasMet,
}

pub const MIXED_KINDS: &str = "has values of several kinds";
pub const SCHEMA_ID: &str = "_schema_id";
pub const SCHEMA_NAME: &str = "_schema_name";
pub const DECODED_KEY: &str = "_key_decoded";
pub const CHANGE: &str = "_change";

impl DeclaredTypes {
    pub fn merge(&mut self, other: &Self) {
        self.row.merge(&other.row);
        self.key.merge(&other.key);
    }

    pub fn parts(&mut self) -> [&mut SchemasMet; 2] {
        [&mut self.row, &mut self.key]
    }

    pub fn missing_schemas(&self) -> impl Iterator<Item = SchemaKey> {
        self.row.missing.iter().chain(&self.key.missing).copied()
    }

    /// Each schema that has been used, by its id, with its fingerprint.
    pub fn fingerprints(&self) -> impl Iterator<Item = (&i32, &u64)> {
        [&self.row, &self.key].into_iter().filter(|part| !part.is_empty()).flat_map(|part| &part.fingerprints)
    }

    /// Returns `fixed`, and the declared fields that it lacks for as long as the table has room.
    pub fn add_to(&self, mut fixed: Vec<Field>) -> Vec<Field> {
        let mut from_decoder = Vec::from_iter(fixed.extract_if(.., |field| field.is_from_decoder));
        let mut missing = self.decoder_fields();
        missing.retain(|field| from_decoder.iter().all(|known| known.name != field.name));
        from_decoder.extend(missing);
        let mut room = MAX_COLUMNS.saturating_sub(count_columns(&fixed));
        [add_fields(fixed, self.row.declared_type().fields(), 0, &mut room), from_decoder].concat()
    }

    /// The columns that say which schema a row has, and that hold its key. A table has them only if it needs them.
    fn decoder_fields(&self) -> Vec<Field> {
        let schema = [(SCHEMA_ID, ColumnType::Int32), (SCHEMA_NAME, ColumnType::String)];
        let schema = schema.into_iter().filter(|_| !self.row.is_empty());
        let key = (!self.key.is_empty()).then(|| {
            (DECODED_KEY, column_type(self.key.declared_type(), 0, &mut { MAX_COLUMNS }).unwrap_or(ColumnType::Json))
        });
        schema.chain(key).map(|(name, kind)| Field { is_from_decoder: true, ..Field::new(name, kind) }).collect()
    }

    /// The paths of the fields whose columns are text although their values are not, each with the reason.
    pub fn text_paths(&self) -> Vec<(String, &'static str)> {
        text_paths(self.row.declared_type())
    }
}

fn text_paths(declared: &ValueType) -> Vec<(String, &'static str)> {
    let mut paths = Vec::new();
    for (name, field) in declared.fields() {
        let mut field = field;
        while let ValueType::List(inner) | ValueType::Map(inner) = field {
            field = inner;
        }
        match field {
            ValueType::Mixed => paths.push((name.clone(), MIXED_KINDS)),
            ValueType::Decimal(digits) if decimal(*digits) == ColumnType::Json => {
                paths.push((name.clone(), "needs more digits than a decimal column has"));
            }
            _ => paths.extend(text_paths(field).into_iter().map(|(inner, why)| (format!("{name}.{inner}"), why))),
        }
    }
    paths
}

/// Existing columns keep their places. A pinned field takes the place that its schema gives it.
fn add_fields(fixed: Vec<Field>, declared: &[(String, ValueType)], depth: usize, room: &mut usize) -> Vec<Field> {
    let (mut fields, mut pinned): (Vec<_>, Vec<_>) = fixed.into_iter().partition(|field| !field.column.is_empty());
    // DuckDB fails on a set of files in which a struct has gained a struct.
    let takes_structs = depth == 0 || fields.is_empty();
    for (name, declared) in declared.iter().filter(|(name, _)| can_name_a_column(name)) {
        fields.extend(pinned.extract_if(.., |field| field.name == *name));
        match fields.iter_mut().find(|field| field.name == *name) {
            Some(field) => extend(&mut field.kind, declared, depth, room),
            None if !takes_structs && matches!(declared, ValueType::Struct(_)) => {}
            None => fields.extend(column_type(declared, depth, room).map(|kind| Field::new(name, kind))),
        }
    }
    fields.extend(pinned);
    fields
}

/// Adds the declared fields to the structs within `kind`.
fn extend(kind: &mut ColumnType, declared: &ValueType, depth: usize, room: &mut usize) {
    match (kind, declared) {
        (ColumnType::List(kind), ValueType::List(declared)) | (ColumnType::Map(kind), ValueType::Map(declared)) => {
            extend(kind, declared, depth + 1, room);
        }
        (ColumnType::Struct(fields), ValueType::Struct(declared)) => {
            *fields = add_fields(std::mem::take(fields), declared, depth + 1, room);
        }
        _ => {}
    }
}

/// Returns `None` if the type calls for no column, if it is left to inference, or if there is no room.
fn column_type(declared: &ValueType, depth: usize, room: &mut usize) -> Option<ColumnType> {
    let leaf = match declared {
        _ if *room == 0 => return None,
        ValueType::Null | ValueType::Undeclared => return None,
        ValueType::Boolean => ColumnType::Boolean,
        ValueType::Int32 => ColumnType::Int32,
        ValueType::Int64 => ColumnType::Int64,
        ValueType::Float => ColumnType::Float,
        ValueType::Double => ColumnType::Double,
        ValueType::Decimal(digits) => decimal(*digits),
        ValueType::String | ValueType::Mixed => ColumnType::String,
        ValueType::Bytes => ColumnType::Bytes,
        ValueType::Date => ColumnType::Date,
        ValueType::Timestamp => ColumnType::Timestamp,
        ValueType::TimestampNanos => ColumnType::TruncatedTimestamp,
        ValueType::LocalTimestamp => ColumnType::LocalTimestamp,
        ValueType::Json => ColumnType::Json,
        _ if depth == MAX_DEPTH => ColumnType::Json,
        ValueType::Map(entry) => {
            return Some(ColumnType::Map(column_type(entry, depth + 1, room).or_else(|| json(room))?.into()));
        }
        ValueType::List(element) => {
            let list = column_type(element, depth + 1, room).map(|kind| ColumnType::List(kind.into()));
            return list.or_else(|| without_columns(declared, room));
        }
        ValueType::Struct(fields) => {
            let fields = Some(add_fields(Vec::new(), fields, depth + 1, room)).filter(|fields| !fields.is_empty());
            return fields.map(ColumnType::Struct).or_else(|| without_columns(declared, room));
        }
    };
    *room -= 1;
    Some(leaf)
}

/// The type for a list or a struct within which nothing has a column. Parquet has no struct without fields, and engines
/// differ on a column of nulls.
fn without_columns(declared: &ValueType, room: &mut usize) -> Option<ColumnType> {
    if declared.contains(&|inner| *inner == ValueType::Undeclared) { None } else { json(room) }
}

fn json(room: &mut usize) -> Option<ColumnType> {
    column_type(&ValueType::Json, 0, room)
}

/// A number with more digits than any engine's decimal is kept exactly, as text.
fn decimal(digits: Digits) -> ColumnType {
    match u8::try_from(digits.whole.saturating_add(digits.scale)) {
        Ok(precision) if precision <= MAX_PRECISION => {
            let precision = if digits.is_unbounded { MAX_PRECISION } else { precision.max(1) };
            ColumnType::Decimal { precision, scale: digits.scale as u8 }
        }
        _ => ColumnType::Json,
    }
}
