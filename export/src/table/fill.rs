//! Puts the members of a JSON object into their columns, and writes out what is left as `_rest`.

use std::collections::BTreeMap;

use siltlog_records::json::{Json, Kind};

use super::canonical::Canonical;
use super::cell::{Cell, convert};
use super::column::Column;
use super::names::Names;
use super::schema::{Field, MAX_NAME_BYTES, Type};

/// Fills the columns of one kind of object.
pub(super) struct Filler<'a> {
    /// The fields with columns, then a few that have none.
    names: Names,
    targets: Vec<Target<'a>>,
    /// For each name, how many values went to `_rest` alone.
    left_counts: Vec<u64>,
}

struct Target<'a> {
    shape: Shape<'a>,
    /// The place of the last object that had this field.
    last_place: Option<u32>,
}

enum Shape<'a> {
    Plain(&'a Type),
    List(Box<Shape<'a>>),
    Struct(Filler<'a>),
}

/// How many values of each field its column could not take, for the first fields that had any.
#[derive(Debug, Default)]
pub(crate) struct Leftovers(pub BTreeMap<String, u64>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Whole,
    /// The column has the value, but not enough to rebuild it from.
    Respelled,
    /// The column has a null for it, or for a part of it.
    Not,
}

const MAX_LEFTOVERS: usize = 100;

impl<'a> Filler<'a> {
    pub fn new(fields: &'a [Field]) -> Self {
        let mut names = Names::default();
        let targets = fields.iter().map(|field| {
            names.add(&field.name);
            Target { shape: Shape::new(&field.kind), last_place: None }
        });
        Self { targets: targets.collect(), names, left_counts: vec![0; fields.len()] }
    }

    /// Adds an object to `rest`, unless it would be empty. Returns whether it did.
    pub fn fill(&mut self, columns: &mut [Column], place: u32, object: Json<'_>, rest: &mut Canonical) -> bool {
        let (start, mut guess) = (rest.mark(), 0);
        for member in object.parts() {
            let number = self.names.find(member, guess);
            let mut fit = Fit::Not;
            if let Some(number) = number.filter(|number| *number < self.targets.len()) {
                let (target, column) = (&mut self.targets[number], &mut columns[number]);
                guess = number + 1;
                if target.last_place.replace(place) == Some(place) {
                    rest.has_repeats = true;
                    continue;
                }
                fit = match &mut target.shape {
                    Shape::Plain(kind) => put(kind, column, place, member),
                    Shape::Struct(filler) if member.kind() == Kind::Object => {
                        let mark = rest.mark();
                        rest.name(start, member);
                        if !filler.fill(column.push_struct(place), place, member, rest) {
                            rest.rewind(mark);
                        }
                        continue;
                    }
                    shape => shape.put(column, place, member, rest),
                };
            }
            if fit != Fit::Whole {
                rest.name(start, member);
                rest.value(member);
                if fit == Fit::Not && !member.is_blank() {
                    self.count_left(number, member);
                }
            }
        }
        rest.close(start)
    }

    fn count_left(&mut self, number: Option<usize>, member: Json<'_>) {
        if let Some(number) = number {
            self.left_counts[number] += 1;
        } else if self.names.len() < self.targets.len() + MAX_LEFTOVERS
            && let Some(name) = member.name().filter(|name| name.len() <= MAX_NAME_BYTES)
        {
            self.names.add(&name);
            self.left_counts.push(1);
        }
    }

    pub fn report(&self, prefix: &str, leftovers: &mut Leftovers) {
        for (number, count) in self.left_counts.iter().enumerate() {
            let path = || format!("{prefix}{}", self.names.name(number));
            if *count > 0 {
                leftovers.add(path(), *count);
            }
            let mut shape = self.targets.get(number).map(|target| &target.shape);
            while let Some(Shape::List(element)) = shape {
                shape = Some(element);
            }
            if let Some(Shape::Struct(filler)) = shape {
                filler.report(&format!("{}.", path()), leftovers);
            }
        }
    }
}

impl<'a> Shape<'a> {
    fn new(kind: &'a Type) -> Self {
        match kind {
            Type::List(element) => Self::List(Self::new(element).into()),
            Type::Struct(fields) => Self::Struct(Filler::new(fields)),
            plain => Self::Plain(plain),
        }
    }

    /// Leaves the text of `rest` as it was: a list goes there whole or not at all.
    fn put(&mut self, column: &mut Column, place: u32, value: Json<'_>, rest: &mut Canonical) -> Fit {
        match (self, value.kind()) {
            (Self::Plain(kind), _) => put(kind, column, place, value),
            (Self::List(shape), Kind::Array) => {
                let (elements, first_place) = column.push_list(place, value.parts().count());
                let fits = value.parts().zip(first_place..).map(|(element, place)| match element.kind() {
                    Kind::Null => Fit::Whole,
                    _ => shape.put(elements, place, element, rest),
                });
                fits.max().unwrap_or(Fit::Whole)
            }
            (Self::Struct(filler), Kind::Object) => {
                let mark = rest.mark();
                let has_rest = filler.fill(column.push_struct(place), place, value, rest);
                rest.rewind(mark);
                // Its own filler has counted what did not fit.
                if has_rest { Fit::Respelled } else { Fit::Whole }
            }
            _ => Fit::Not,
        }
    }
}

#[inline(always)]
fn put(kind: &Type, column: &mut Column, place: u32, value: Json<'_>) -> Fit {
    match (kind, value.integer(), value.kind()) {
        (Type::Int64, Some(integer), _) => column.push_integer(place, integer),
        (Type::String, _, Kind::String) if let Some(text) = value.string() => column.push_bytes(place, &text),
        _ => return put_converted(kind, column, place, value),
    }
    Fit::Whole
}

fn put_converted(kind: &Type, column: &mut Column, place: u32, value: Json<'_>) -> Fit {
    let Some((cell, is_exact)) = convert(kind, value) else { return Fit::Not };
    match cell {
        Cell::Boolean(value) => column.push_boolean(place, value),
        Cell::Integer(value) => column.push_integer(place, value),
        Cell::Double(value) => column.push_double(place, value),
        Cell::Decimal(value) => column.push_decimal(place, value),
        Cell::Text(value) => column.push_bytes(place, &value),
    }
    if is_exact { Fit::Whole } else { Fit::Respelled }
}

impl Leftovers {
    fn add(&mut self, path: String, count: u64) {
        if self.0.len() < MAX_LEFTOVERS || self.0.contains_key(&path) {
            *self.0.entry(path).or_default() += count;
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(path, count)| self.add(path, count));
    }
}
