//! Puts the members of a JSON object into their columns, and writes out what is left as `_rest`.

use std::collections::BTreeMap;

use super::column::Column;
use super::names::Names;
use super::schema::{Field, MAX_NAME_BYTES, Type};
use super::{number, time};
use siltlog_records::json::{Json, Kind};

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

/// What the columns do not hold of one record.
#[derive(Default)]
pub(super) struct Rest {
    pub json: Vec<u8>,
    /// An object has two members of one name, which no row can show.
    pub has_repeats: bool,
}

/// How many values of each field its column could not take, for the first fields that had any.
#[derive(Debug, Default)]
pub(crate) struct Leftovers(pub BTreeMap<String, u64>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Whole,
    /// The column has the value, but not how it was written.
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
    pub fn fill(&mut self, columns: &mut [Column], place: u32, object: Json<'_>, rest: &mut Rest) -> bool {
        let (start, mut guess) = (rest.json.len(), 0);
        let begin = |member: Json<'_>, json: &mut Vec<u8>| {
            let opening = if json.len() == start { b"{\"" } else { b",\"" };
            [opening, member.written_name(), b"\":"].iter().for_each(|part| json.extend_from_slice(part));
        };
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
                        let mark = rest.json.len();
                        begin(member, &mut rest.json);
                        if !filler.fill(column.push_struct(place), place, member, rest) {
                            rest.json.truncate(mark);
                        }
                        continue;
                    }
                    shape => shape.put(column, place, member, rest),
                };
            }
            if fit != Fit::Whole {
                begin(member, &mut rest.json);
                rest.json.extend_from_slice(member.text());
                if fit == Fit::Not && !member.is_blank() {
                    self.count_left(number, member);
                }
            }
        }
        let has_rest = rest.json.len() > start;
        rest.json.extend(has_rest.then_some(b'}'));
        has_rest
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

    /// Leaves `rest.json` as it was: a list goes there whole or not at all.
    fn put(&mut self, column: &mut Column, place: u32, value: Json<'_>, rest: &mut Rest) -> Fit {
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
                let mark = rest.json.len();
                let has_rest = filler.fill(column.push_struct(place), place, value, rest);
                rest.json.truncate(mark);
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
        _ => return convert(kind, column, place, value),
    }
    Fit::Whole
}

fn convert(kind: &Type, column: &mut Column, place: u32, value: Json<'_>) -> Fit {
    let text = value.text();
    let mut integer = |found: Option<i64>| found.map(|integer| column.push_integer(place, integer)).map(|()| true);
    let whole = || value.integer().or_else(|| number::scaled(text, 0)?.try_into().ok());
    let is_as_written = match (kind, value.kind()) {
        (_, Kind::Null) => None,
        (Type::Int64, Kind::Number) => integer(whole()),
        (Type::Int32, Kind::Number) => integer(whole().filter(|whole| i32::try_from(*whole).is_ok())),
        (Type::EpochS, Kind::Number) => integer(time::epoch_micros(text, 6)),
        (Type::EpochMs, Kind::Number) => integer(time::epoch_micros(text, 3)),
        (Type::EpochUs, Kind::Number) => integer(time::epoch_micros(text, 0)),
        (Type::EpochNs, Kind::Number) => integer(time::epoch_nanos(text)),
        (Type::Date, _) => {
            integer(value.string().and_then(|text| time::date(str::from_utf8(&text).ok()?)).map(i64::from))
        }
        (Type::Timestamp | Type::TimestampNs, _) => {
            let read = if *kind == Type::Timestamp { time::micros } else { time::nanos };
            let found = value.string().and_then(|text| read(str::from_utf8(&text).ok()?));
            found.and_then(|(time, is_usual)| integer(Some(time)).and(Some(is_usual)))
        }
        (Type::Double, Kind::Number) => number::double(text).map(|(double, is_same)| {
            column.push_double(place, double);
            is_same
        }),
        (Type::Decimal { precision, scale }, Kind::Number | Kind::String) => {
            let digits = if value.kind() == Kind::String { &text[1..text.len() - 1] } else { text };
            let found = number::scaled(digits, *scale).filter(|found| found.abs() < 10i128.pow((*precision).into()));
            found.map(|found| column.push_decimal(place, found)).map(|()| value.kind() == Kind::Number)
        }
        (Type::Boolean, Kind::Boolean) => {
            column.push_boolean(place, text == b"true");
            Some(true)
        }
        (Type::Json, _) => {
            column.push_bytes(place, text);
            Some(true)
        }
        _ => None,
    };
    is_as_written.map_or(Fit::Not, |is_as_written| if is_as_written { Fit::Whole } else { Fit::Respelled })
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
