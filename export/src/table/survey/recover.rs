//! A ledger of format 1 has columns, but says neither which were pinned nor what their fields held. This works out both
//! from a survey of the destination's files, so that no pin and no column is lost when the columns are chosen again.

use serde_json::{Map, Value, json};
use siltlog_records::json::Parser;

use super::{Object, Seen, Survey};
use crate::table::number::MAX_PRECISION;
use crate::table::pins::{Pins, SchemaError};
use crate::table::schema::{Field, Type};

/// Gives the value that a column is to have in a document shaped like the records, if it is to have one.
type Leaf = fn(&Type, Option<&Seen>) -> Option<Value>;

impl Survey {
    /// Returns the pins that `fields` must have had. A column that the files have no value for is counted as having one.
    pub fn recover(&mut self, fields: &[Field]) -> Result<Pins, SchemaError> {
        let pins = Pins::try_from(document(fields, Some(&self.top), pin))?;
        let examples = Value::from(document(fields, Some(&self.top), example)).to_string();
        let (mut unseen, mut parser) = (Self::default(), Parser::default());
        parser.parse(examples.as_bytes()).into_iter().for_each(|object| unseen.add(0, i64::MAX, object));
        self.merge(unseen);
        Ok(pins)
    }
}

fn document(fields: &[Field], object: Option<&Object>, leaf: Leaf) -> Map<String, Value> {
    let member = |field: &Field| {
        Some((field.name.clone(), value(&field.kind, object.and_then(|object| object.member(&field.name)), leaf)?))
    };
    fields.iter().filter_map(member).collect()
}

fn value(kind: &Type, seen: Option<&Seen>, leaf: Leaf) -> Option<Value> {
    match kind {
        Type::List(element) => Some(json!([value(element, seen.and_then(|seen| seen.elements.as_deref()), leaf)?])),
        Type::Struct(fields) => {
            let members = document(fields, seen.and_then(|seen| seen.object.as_deref()), leaf);
            (!members.is_empty()).then_some(members.into())
        }
        plain => leaf(plain, seen.filter(|seen| seen.value_count() > 0)),
    }
}

/// A column was pinned if no values of its field could have led to its type.
fn pin(kind: &Type, seen: Option<&Seen>) -> Option<Value> {
    let is_inferred = match kind {
        Type::Boolean | Type::Int64 | Type::Double => true,
        Type::String => seen.is_none_or(|seen| seen.strings.count > 0),
        Type::Decimal { precision, .. } => {
            *precision == MAX_PRECISION && seen.is_some_and(|seen| seen.numbers.needs_decimal())
        }
        _ => false,
    };
    (!is_inferred).then(|| kind.to_string().into())
}

fn example(kind: &Type, seen: Option<&Seen>) -> Option<Value> {
    match kind {
        _ if seen.is_some() => None,
        Type::Boolean => Some(true.into()),
        Type::Int64 => Some(0.into()),
        Type::Double => Some(0.5.into()),
        Type::String => Some("".into()),
        _ => None,
    }
}
