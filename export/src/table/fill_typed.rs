//! Puts decoded values into their columns.
//!
//! A value whose type is its column's goes straight in. Any other is written as JSON and takes the way of all JSON,
//! which is also how a file's rows get into other columns later. Both ways must give the same row.

use siltlog_records::decode::{JsonStyle, Member, Value, write_object};
use siltlog_records::json::Parser;

use super::canonical::CanonicalWriter;
use super::column::ColumnBuilder;
use super::fill::{ColumnFiller, RestCounts};
use super::schema::{ColumnType, Field};

/// Fills some of a row group's columns from the members of decoded values.
pub(super) struct TypedFiller<'a> {
    fields: &'a [Field],
    pub json: ColumnFiller<'a>,
    misfits: Vec<u8>,
    parser: Parser,
    /// How many values have been put in, where text counts as several. A few bytes can decode to very many.
    pub value_count: usize,
}

/// How many bytes of text count as one value.
const VALUE_BYTES: usize = 16;

impl<'a> TypedFiller<'a> {
    pub fn new(fields: &'a [Field]) -> Self {
        Self { fields, json: ColumnFiller::new(fields), misfits: Vec::new(), parser: Parser::default(), value_count: 0 }
    }

    /// Does for `members` what [`ColumnFiller::fill`] does for an object. Returns `None` if those that did not go
    /// straight in are too many to be handled as JSON.
    pub fn fill(
        &mut self,
        columns: &mut [ColumnBuilder],
        position: u32,
        members: &[Member<'_>],
        rest: &mut CanonicalWriter,
    ) -> Option<bool> {
        let mut misfits = Vec::new();
        for (member, index) in locate(self.fields, members) {
            match index.filter(|index| fits(&self.fields[*index].kind, &member.1)) {
                Some(index) => {
                    self.value_count += put(&self.fields[index].kind, &mut columns[index], position, &member.1)
                }
                None => misfits.push(member),
            }
        }
        if misfits.is_empty() {
            return Some(false);
        }
        self.misfits.clear();
        write_object(misfits, JsonStyle::Table, &mut self.misfits);
        let object = self.parser.parse(&self.misfits)?;
        self.value_count += object.value_count() + self.misfits.len() / VALUE_BYTES;
        Some(self.json.fill(columns, position, object, rest))
    }

    pub fn report(&self, rest_counts: &mut RestCounts) {
        self.json.report("", rest_counts);
    }
}

/// Yields each member that is not null, with the index of its field. Members mostly come in the order of the fields.
#[inline(always)]
fn locate<'m, 'v>(
    fields: &[Field],
    members: &'m [Member<'v>],
) -> impl Iterator<Item = (&'m Member<'v>, Option<usize>)> {
    let mut guess = 0;
    members.iter().filter_map(move |member @ (name, value)| {
        let is_at = |index: &usize| fields.get(*index).is_some_and(|field| field.name == *name);
        let is_null = matches!(value, Value::Null);
        let index = Some(guess).filter(is_at).or_else(|| (0..fields.len()).take_while(|_| !is_null).find(is_at));
        guess = index.map_or(guess, |index| index + 1);
        (!is_null).then_some((member, index))
    })
}

/// Whether the column holds the value exactly, and with no conversion.
#[inline(always)]
fn fits(kind: &ColumnType, value: &Value<'_>) -> bool {
    match (kind, value) {
        (ColumnType::Int64, Value::Integer(_)) | (ColumnType::String, Value::String(_)) => true,
        (ColumnType::Int32, Value::Integer(integer)) => i32::try_from(*integer).is_ok(),
        _ => fits_other(kind, value),
    }
}

fn fits_other(kind: &ColumnType, value: &Value<'_>) -> bool {
    match (kind, value) {
        (_, Value::Null)
        | (ColumnType::Boolean, Value::Boolean(_))
        | (ColumnType::Float | ColumnType::Double, Value::Float(_))
        | (ColumnType::Double, Value::Double(_))
        | (ColumnType::Bytes, Value::Bytes(_))
        | (ColumnType::Date, Value::Date(_)) => true,
        (ColumnType::Decimal { precision, scale }, Value::Decimal { unscaled, scale: found }) => {
            i32::from(*scale) == *found && unscaled.unsigned_abs() < 10u128.pow((*precision).into())
        }
        (ColumnType::Timestamp | ColumnType::TruncatedTimestamp, Value::Timestamp(instant))
        | (ColumnType::LocalTimestamp, Value::LocalTimestamp(instant)) => instant.nanos == 0,
        (ColumnType::List(kind), Value::List(elements)) => elements.iter().all(|element| fits(kind, element)),
        (ColumnType::Map(kind), Value::Map(entries)) => {
            entries.is_sorted_by(|a, b| a.0 < b.0) && entries.iter().all(|(_, entry)| fits(kind, entry))
        }
        (ColumnType::Struct(fields), Value::Struct(members)) => {
            locate(fields, members).all(|((_, member), index)| index.is_some_and(|at| fits(&fields[at].kind, member)))
        }
        _ => false,
    }
}

/// Puts in a value that [`fits`], and returns how many values that counts as.
#[inline(always)]
fn put(kind: &ColumnType, column: &mut ColumnBuilder, position: u32, value: &Value<'_>) -> usize {
    match value {
        Value::Integer(integer) => column.push_integer(position, *integer),
        Value::String(text) => {
            column.push_bytes(position, text.as_bytes());
            return 1 + text.len() / VALUE_BYTES;
        }
        _ => return 1 + put_other(kind, column, position, value),
    }
    1
}

/// Returns how many values are within the one that it has put in.
fn put_other(kind: &ColumnType, column: &mut ColumnBuilder, position: u32, value: &Value<'_>) -> usize {
    match (kind, value) {
        (_, Value::Null) => {}
        (_, Value::Boolean(boolean)) => column.push_boolean(position, *boolean),
        (_, Value::Float(float)) => column.push_double(position, (*float).into()),
        (_, Value::Double(double)) => column.push_double(position, *double),
        (_, Value::Decimal { unscaled, .. }) => column.push_decimal(position, *unscaled),
        (_, Value::Bytes(bytes)) => column.push_bytes(position, bytes),
        (_, Value::Date(days)) => column.push_integer(position, (*days).into()),
        (_, Value::Timestamp(instant) | Value::LocalTimestamp(instant)) => {
            column.push_integer(position, instant.micros)
        }
        (ColumnType::List(kind), Value::List(elements)) => {
            let (column, first) = column.push_list(position, elements.len());
            return elements.iter().zip(first..).map(|(element, at)| put(kind, column, at, element)).sum();
        }
        (ColumnType::Map(kind), Value::Map(entries)) => {
            let (column, first) = column.push_map(position, entries.iter().map(|(name, _)| name.as_bytes()));
            return entries.iter().zip(first..).map(|((_, entry), at)| put(kind, column, at, entry)).sum();
        }
        (ColumnType::Struct(fields), Value::Struct(members)) => {
            let columns = column.push_struct(position);
            let found = locate(fields, members).filter_map(|((_, member), index)| Some((member, index?)));
            return found.map(|(member, at)| put(&fields[at].kind, &mut columns[at], position, member)).sum();
        }
        _ => unreachable!("the value was checked to fit"),
    }
    0
}
