//! Recovers what a ledger of format 1 lacks. It has columns, but says neither which were pinned nor what their fields
//! held. Both are worked out from the statistics of the destination's files, so that no pin and no column is lost when
//! the columns are chosen again.

use serde_json::{Map, Value, json};
use siltlog_metadata::Offset;
use siltlog_records::json::Parser;

use super::{FieldStats, ObjectStats, ValueStats};
use crate::table::number::MAX_PRECISION;
use crate::table::pins::{Pins, SchemaError};
use crate::table::schema::{ColumnType, Field};

/// Gives the value, if any, that stands for a column in a document that is shaped like the records.
type LeafValue = fn(&ColumnType, Option<&ValueStats>) -> Option<Value>;

impl FieldStats {
    pub fn has_field(&self, name: &str) -> bool {
        self.root.member(name).is_some()
    }

    /// Returns the pins that must have led to `fields`. A column for which the files have no value is counted as having
    /// one, so that it is chosen again.
    pub fn recover(&mut self, fields: &[Field]) -> Result<Pins, SchemaError> {
        let pins = Pins::try_from(document(fields, Some(&self.root), pin))?;
        let examples = Value::from(document(fields, Some(&self.root), example)).to_string();
        let (mut unseen, mut parser) = (Self::default(), Parser::default());
        parser.parse(examples.as_bytes()).into_iter().for_each(|object| unseen.add(0, Offset::MAX, object));
        self.merge(unseen);
        Ok(pins)
    }
}

fn document(fields: &[Field], object: Option<&ObjectStats>, leaf: LeafValue) -> Map<String, Value> {
    let member = |field: &Field| {
        Some((field.name.clone(), value(&field.kind, object.and_then(|object| object.member(&field.name)), leaf)?))
    };
    fields.iter().filter_map(member).collect()
}

fn value(kind: &ColumnType, stats: Option<&ValueStats>, leaf: LeafValue) -> Option<Value> {
    match kind {
        ColumnType::List(element) => {
            Some(json!([value(element, stats.and_then(|stats| stats.elements.as_deref()), leaf)?]))
        }
        ColumnType::Struct(fields) => {
            let members = document(fields, stats.and_then(|stats| stats.object.as_deref()), leaf);
            (!members.is_empty()).then_some(members.into())
        }
        plain => leaf(plain, stats.filter(|stats| stats.value_count() > 0)),
    }
}

/// Returns the column's type as a pin, if inference could not have chosen that type for the field's values.
fn pin(kind: &ColumnType, stats: Option<&ValueStats>) -> Option<Value> {
    let is_inferred = match kind {
        ColumnType::Boolean | ColumnType::Int64 | ColumnType::Double => true,
        ColumnType::String => stats.is_none_or(|stats| stats.strings.count > 0),
        ColumnType::Decimal { precision, .. } => {
            *precision == MAX_PRECISION && stats.is_some_and(|stats| stats.numbers.needs_decimal())
        }
        _ => false,
    };
    (!is_inferred).then(|| kind.to_string().into())
}

/// Returns a value that leads inference to `kind`, for a column that has no values in the files.
fn example(kind: &ColumnType, stats: Option<&ValueStats>) -> Option<Value> {
    match kind {
        _ if stats.is_some() => None,
        ColumnType::Boolean => Some(true.into()),
        ColumnType::Int64 => Some(0.into()),
        ColumnType::Double => Some(0.5.into()),
        ColumnType::String => Some("".into()),
        _ => None,
    }
}
