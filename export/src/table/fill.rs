//! Puts the members of a JSON object into their columns, and writes out what is left as `_rest`.

use std::collections::BTreeMap;

use siltlog_records::json::{Json, Kind};

use super::canonical::CanonicalWriter;
use super::cell::{Cell, convert};
use super::column::ColumnBuilder;
use super::names::FieldNames;
use super::schema::{ColumnType, Field, MAX_NAME_BYTES};

/// Fills the columns for the objects at one path in the records.
pub(super) struct ColumnFiller<'a> {
    /// The names of the fields that have columns, followed by a few names that have none.
    names: FieldNames,
    /// One target for each field that has a column.
    targets: Vec<FieldTarget<'a>>,
    /// For each name, how many of its values are only in `_rest`.
    rest_only_counts: Vec<u64>,
}

/// How one field's column is filled.
struct FieldTarget<'a> {
    target_type: TargetType<'a>,
    /// The position of the last object that had this field, which reveals a name that comes twice in one object.
    last_position: Option<u32>,
}

/// A column's type, with a filler for each struct in it.
enum TargetType<'a> {
    Plain(&'a ColumnType),
    List(Box<TargetType<'a>>),
    Map(Box<TargetType<'a>>),
    Struct(ColumnFiller<'a>),
}

/// How many values of each field, by path, are only in `_rest`. It tracks the first [`MAX_REST_FIELDS`] such fields.
#[derive(Debug, Default)]
pub struct RestCounts(pub BTreeMap<String, u64>);

/// How well a column holds a value, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    /// The column has the value, but not exactly enough to rebuild it, so `_rest` has it too.
    Inexact,
    /// The column has a null for the value, or for a part of it.
    Missing,
}

const MAX_REST_FIELDS: usize = 100;

impl<'a> ColumnFiller<'a> {
    pub fn new(fields: &'a [Field]) -> Self {
        let mut names = FieldNames::default();
        let targets = fields.iter().map(|field| {
            names.add(&field.name);
            FieldTarget { target_type: TargetType::new(&field.kind), last_position: None }
        });
        Self { targets: targets.collect(), names, rest_only_counts: vec![0; fields.len()] }
    }

    /// Puts the members of `object` into `columns` at `position`, and appends an object of those that did not fit
    /// exactly to `rest`. Returns false, having appended nothing, if they all did.
    pub fn fill(
        &mut self,
        columns: &mut [ColumnBuilder],
        position: u32,
        object: Json<'_>,
        rest: &mut CanonicalWriter,
    ) -> bool {
        let (start, mut guess) = (rest.savepoint(), 0);
        for member in object.children() {
            let index = self.names.find(member, guess);
            let mut fit = Fit::Missing;
            if let Some(index) = index.filter(|index| *index < self.targets.len()) {
                let (target, column) = (&mut self.targets[index], &mut columns[index]);
                guess = index + 1;
                if target.last_position.replace(position) == Some(position) {
                    rest.has_repeats = true;
                    continue;
                }
                fit = match &mut target.target_type {
                    TargetType::Plain(kind) => put(kind, column, position, member),
                    TargetType::Struct(filler) if member.kind() == Kind::Object => {
                        let savepoint = rest.savepoint();
                        rest.name(start, member);
                        if !filler.fill(column.push_struct(position), position, member, rest) {
                            rest.rewind(savepoint);
                        }
                        continue;
                    }
                    target_type => target_type.put(column, position, member, rest),
                };
            }
            if fit != Fit::Exact {
                rest.name(start, member);
                rest.value(member);
                if fit == Fit::Missing && !member.is_null_or_empty() {
                    self.count_rest_only(index, member);
                }
            }
        }
        rest.close(start)
    }

    fn count_rest_only(&mut self, index: Option<usize>, member: Json<'_>) {
        if let Some(index) = index {
            self.rest_only_counts[index] += 1;
        } else if self.names.len() < self.targets.len() + MAX_REST_FIELDS
            && let Some(name) = member.name().filter(|name| name.len() <= MAX_NAME_BYTES)
        {
            self.names.add(&name);
            self.rest_only_counts.push(1);
        }
    }

    /// Adds to `rest_counts` how many values of each field, nested ones included, are only in `_rest`.
    pub fn report(&self, prefix: &str, rest_counts: &mut RestCounts) {
        for (index, count) in self.rest_only_counts.iter().enumerate() {
            let path = || format!("{prefix}{}", self.names.name(index));
            if *count > 0 {
                rest_counts.add(path(), *count);
            }
            let mut target_type = self.targets.get(index).map(|target| &target.target_type);
            while let Some(TargetType::List(element) | TargetType::Map(element)) = target_type {
                target_type = Some(element);
            }
            if let Some(TargetType::Struct(filler)) = target_type {
                filler.report(&format!("{}.", path()), rest_counts);
            }
        }
    }
}

impl<'a> TargetType<'a> {
    fn new(kind: &'a ColumnType) -> Self {
        match kind {
            ColumnType::List(element) => Self::List(Self::new(element).into()),
            ColumnType::Map(value) => Self::Map(Self::new(value).into()),
            ColumnType::Struct(fields) => Self::Struct(ColumnFiller::new(fields)),
            plain => Self::Plain(plain),
        }
    }

    /// Puts `value` into `column`. It leaves the text of `rest` unchanged, since a list or a map goes to `_rest` whole
    /// or not at all.
    fn put(&mut self, column: &mut ColumnBuilder, position: u32, value: Json<'_>, rest: &mut CanonicalWriter) -> Fit {
        match (self, value.kind()) {
            (Self::Plain(kind), _) => put(kind, column, position, value),
            (Self::List(target_type), Kind::Array) => {
                let (elements, first_position) = column.push_list(position, value.children().count());
                target_type.put_all(elements, first_position, value.children(), rest)
            }
            (Self::Map(target_type), Kind::Object) => {
                let mut entries =
                    Vec::from_iter(value.children().map(|entry| (entry.name().unwrap_or_default(), entry)));
                entries.sort_by(|a, b| a.0.cmp(&b.0));
                rest.has_repeats |= entries.windows(2).any(|pair| pair[0].0 == pair[1].0);
                entries.dedup_by(|a, b| a.0 == b.0);
                let (values, first_position) =
                    column.push_map(position, entries.iter().map(|(name, _)| name.as_bytes()));
                target_type.put_all(values, first_position, entries.iter().map(|(_, entry)| *entry), rest)
            }
            (Self::Struct(filler), Kind::Object) => {
                let savepoint = rest.savepoint();
                let has_rest = filler.fill(column.push_struct(position), position, value, rest);
                rest.rewind(savepoint);
                // The struct's own filler has counted what did not fit, so this must not be counted again.
                if has_rest { Fit::Inexact } else { Fit::Exact }
            }
            _ => Fit::Missing,
        }
    }

    /// Puts the elements of a list, or the values of a map, at consecutive positions. Returns the worst fit.
    fn put_all<'j>(
        &mut self,
        column: &mut ColumnBuilder,
        first_position: u32,
        values: impl Iterator<Item = Json<'j>>,
        rest: &mut CanonicalWriter,
    ) -> Fit {
        let fits = values.zip(first_position..).map(|(value, position)| match value.kind() {
            Kind::Null => Fit::Exact,
            _ => self.put(column, position, value, rest),
        });
        fits.max().unwrap_or(Fit::Exact)
    }
}

/// Puts a scalar into its column. The two most common cases are handled inline.
#[inline(always)]
fn put(kind: &ColumnType, column: &mut ColumnBuilder, position: u32, value: Json<'_>) -> Fit {
    match (kind, value.integer(), value.kind()) {
        (ColumnType::Int64, Some(integer), _) => column.push_integer(position, integer),
        (ColumnType::String, _, Kind::String) if let Some(text) = value.string() => column.push_bytes(position, &text),
        _ => return put_converted(kind, column, position, value),
    }
    Fit::Exact
}

fn put_converted(kind: &ColumnType, column: &mut ColumnBuilder, position: u32, value: Json<'_>) -> Fit {
    let Some((cell, is_exact)) = convert(kind, value) else { return Fit::Missing };
    match cell {
        Cell::Boolean(value) => column.push_boolean(position, value),
        Cell::Integer(value) => column.push_integer(position, value),
        Cell::Double(value) => column.push_double(position, value),
        Cell::Decimal(value) => column.push_decimal(position, value),
        Cell::Text(value) => column.push_bytes(position, &value),
    }
    if is_exact { Fit::Exact } else { Fit::Inexact }
}

impl RestCounts {
    fn add(&mut self, path: String, count: u64) {
        if self.0.len() < MAX_REST_FIELDS || self.0.contains_key(&path) {
            *self.0.entry(path).or_default() += count;
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(path, count)| self.add(path, count));
    }
}
