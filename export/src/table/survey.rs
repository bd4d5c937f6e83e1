//! Counts what the fields of JSON objects hold, and chooses their columns from that.

use std::cmp::Reverse;

use super::names::Names;
use super::number::{Decimal, MAX_EXACT_INTEGER, MAX_PRECISION};
use super::schema::{Field, MAX_COLUMNS, MAX_DEPTH, Type, can_name_a_column, count_columns, name_columns};
use siltlog_records::json::{Json, Kind};

#[derive(Default)]
pub(crate) struct Survey {
    top: Object,
    /// Of the `Seen`s, at all levels.
    size: usize,
}

/// What has been seen at one place in the records.
#[derive(Default)]
struct Seen {
    booleans: u64,
    numbers: Numbers,
    strings: u64,
    arrays: u64,
    elements: Option<Box<Seen>>,
    object: Option<Box<Object>>,
}

#[derive(Default)]
struct Object {
    count: u64,
    names: Names,
    members: Vec<Seen>,
    /// Whether it has had more fields than could be followed.
    is_crowded: bool,
}

#[derive(Default, Clone, Copy)]
struct Numbers {
    count: u64,
    /// How many each type would hold.
    integers: u64,
    doubles: u64,
    /// The most digits that any needs before the point, and after.
    places: [i32; 2],
}

/// Chooses among the fields that could have columns.
struct Chooser {
    /// Fields with fewer values get none.
    least_values: u64,
    /// How many columns there are for the fields with just that many.
    places_at_least: usize,
    /// How many values each column that was chosen has.
    chosen: Vec<u64>,
}

/// Keeps the memory bounded when field names are really data. It is checked as places are added, and when surveys merge.
const MAX_SIZE: usize = 5 * MAX_COLUMNS;
/// In an object with more names than there can be columns, a field must be in one of this many to get one.
const COMMON_SHARE: u64 = 100;

impl Survey {
    pub fn add(&mut self, value: Json<'_>) {
        if value.kind() == Kind::Object {
            self.top.add(value, 0, &mut self.size);
        }
    }

    /// Takes in the survey of later records.
    pub fn merge(&mut self, later: Self) {
        self.top.merge(later.top);
        let mut least_values = 0;
        loop {
            self.size = self.top.prune(least_values);
            if self.size <= 2 * MAX_SIZE {
                return;
            }
            least_values = (least_values * 2).max(2);
        }
    }

    /// `settled`, whose types stand, with columns for the most common of the other fields.
    pub fn fields(&self, settled: Vec<Field>) -> Vec<Field> {
        let mut all = Chooser { least_values: 0, places_at_least: usize::MAX, chosen: Vec::new() };
        let mut fields = all.fields(&self.top, settled.clone(), true);
        let room = MAX_COLUMNS.saturating_sub(count_columns(&settled));
        if all.chosen.len() > room {
            all.chosen.sort_unstable_by_key(|values| Reverse(*values));
            let least_values = all.chosen[room];
            let places_at_least = room - all.chosen.partition_point(|values| *values > least_values);
            fields = Chooser { least_values, places_at_least, chosen: Vec::new() }.fields(&self.top, settled, true);
        }
        name_columns(&mut fields);
        fields
    }
}

impl Object {
    fn add(&mut self, object: Json<'_>, depth: usize, size: &mut usize) {
        self.count += 1;
        let mut guess = 0;
        for member in object.parts() {
            if let Some(number) = self.names.find(member, guess).or_else(|| self.follow(member, size)) {
                self.members[number].add(member, depth, size);
                guess = number + 1;
            }
        }
    }

    #[cold]
    fn follow(&mut self, member: Json<'_>, size: &mut usize) -> Option<usize> {
        // One object whose names are ids must leave room for the fields that come after it.
        if self.members.len() >= 2 * MAX_COLUMNS || *size >= MAX_SIZE {
            self.is_crowded |= self.members.len() >= MAX_COLUMNS;
            return None;
        }
        let name = member.name().filter(|name| can_name_a_column(name))?;
        *size += 1;
        self.members.push(Seen::default());
        Some(self.names.add(&name))
    }

    fn merge(&mut self, later: Self) {
        self.count += later.count;
        for (number, seen) in later.members.into_iter().enumerate() {
            let name = later.names.name(number);
            match self.names.number(name) {
                Some(number) => self.members[number].merge(seen),
                None => {
                    self.names.add(name);
                    self.members.push(seen);
                }
            }
        }
        self.is_crowded |= later.is_crowded || self.members.len() > MAX_COLUMNS;
    }

    /// Forgets the fields with fewer than `least_values`. Returns how many are left, at all levels.
    fn prune(&mut self, least_values: u64) -> usize {
        if self.members.iter().any(|seen| seen.value_count() < least_values) {
            let (names, members) = (std::mem::take(&mut self.names), std::mem::take(&mut self.members));
            for (number, seen) in members.into_iter().enumerate().filter(|(_, seen)| seen.value_count() >= least_values)
            {
                self.names.add(names.name(number));
                self.members.push(seen);
            }
        }
        self.members.iter_mut().map(|seen| seen.prune(least_values)).sum()
    }
}

impl Seen {
    #[inline(always)]
    fn add(&mut self, value: Json<'_>, depth: usize, size: &mut usize) {
        match value.kind() {
            Kind::Null => {}
            Kind::Boolean => self.booleans += 1,
            Kind::Number => self.numbers.add(value),
            Kind::String => self.strings += 1,
            Kind::Array | Kind::Object if depth == MAX_DEPTH => {}
            Kind::Array => self.add_array(value, depth, size),
            Kind::Object => self.object.get_or_insert_default().add(value, depth + 1, size),
        }
    }

    #[inline(never)]
    fn add_array(&mut self, array: Json<'_>, depth: usize, size: &mut usize) {
        self.arrays += 1;
        *size += usize::from(self.elements.is_none());
        let elements = self.elements.get_or_insert_default();
        array.parts().for_each(|element| elements.add(element, depth + 1, size));
    }

    fn merge(&mut self, later: Self) {
        self.booleans += later.booleans;
        self.numbers.merge(later.numbers);
        self.strings += later.strings;
        self.arrays += later.arrays;
        if let Some(elements) = later.elements {
            self.elements.get_or_insert_default().merge(*elements);
        }
        if let Some(object) = later.object {
            self.object.get_or_insert_default().merge(*object);
        }
    }

    fn prune(&mut self, least_values: u64) -> usize {
        let elements = self.elements.as_mut().map_or(0, |elements| elements.prune(least_values));
        1 + elements + self.object.as_mut().map_or(0, |object| object.prune(least_values))
    }

    /// In the order in which they win a tie.
    fn kinds(&self) -> [(Kind, u64); 5] {
        [
            (Kind::Object, self.object.as_ref().map_or(0, |object| object.count)),
            (Kind::Array, self.arrays),
            (Kind::Number, self.numbers.count),
            (Kind::String, self.strings),
            (Kind::Boolean, self.booleans),
        ]
    }

    fn commonest(&self) -> (Kind, u64) {
        self.kinds().into_iter().min_by_key(|(_, count)| Reverse(*count)).expect("there are five kinds")
    }

    fn value_count(&self) -> u64 {
        self.kinds().iter().map(|(_, count)| count).sum()
    }
}

impl Numbers {
    #[inline]
    fn add(&mut self, number: Json<'_>) {
        let text = number.text();
        let (integers, is_double, places) = match number.integer() {
            Some(value) => (1, value.unsigned_abs() <= MAX_EXACT_INTEGER, [text.len() as i32, 0]),
            None => match Decimal::parse(text) {
                Some(decimal) => (0, decimal.may_be_double(text), decimal.places()),
                None => (0, false, [i32::from(MAX_PRECISION) + 1, 0]),
            },
        };
        self.merge(Self { count: 1, integers, doubles: is_double.into(), places });
    }

    #[inline]
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.integers += other.integers;
        self.doubles += other.doubles;
        self.places = [self.places[0].max(other.places[0]), self.places[1].max(other.places[1])];
    }

    /// The first of int64, double and decimal that holds them all, or else the one of the first two that holds more.
    fn kind(&self) -> Option<Type> {
        let [whole_places, scale] = self.places;
        match self.integers.max(self.doubles) {
            held if held < self.count && whole_places + scale <= MAX_PRECISION.into() => {
                Some(Type::Decimal { precision: MAX_PRECISION, scale: scale as u8 })
            }
            0 => None,
            held if held == self.integers => Some(Type::Int64),
            _ => Some(Type::Double),
        }
    }
}

impl Chooser {
    /// In the order in which they were first seen; but columns that exist keep their places.
    fn fields(&mut self, object: &Object, settled: Vec<Field>, is_top: bool) -> Vec<Field> {
        let (mut fields, mut pinned): (Vec<_>, Vec<_>) =
            settled.into_iter().partition(|field| !field.column.is_empty());
        // DuckDB fails on a set of files in which a struct has gained a struct.
        let takes_structs = is_top || fields.is_empty();
        for (number, seen) in object.members.iter().enumerate() {
            let name = object.names.name(number);
            if let Some(at) = pinned.iter().position(|field| field.name == name) {
                fields.push(pinned.remove(at));
            }
            if let Some(field) = fields.iter_mut().find(|field| field.name == name) {
                self.extend(&mut field.kind, seen);
            } else if (takes_structs || seen.commonest().0 != Kind::Object)
                && (!object.is_crowded || seen.value_count() >= object.count.div_ceil(COMMON_SHARE).max(2))
            {
                fields.extend(self.kind(seen).map(|kind| Field::new(name, kind)));
            }
        }
        fields.extend(pinned);
        fields
    }

    fn extend(&mut self, kind: &mut Type, seen: &Seen) {
        match (kind, &seen.elements, &seen.object) {
            (Type::List(element), Some(elements), _) => self.extend(element, elements),
            (Type::Struct(fields), _, Some(object)) => *fields = self.fields(object, std::mem::take(fields), false),
            _ => {}
        }
    }

    fn kind(&mut self, seen: &Seen) -> Option<Type> {
        let (kind, values) = seen.commonest();
        let kind = match kind {
            _ if values == 0 => return None,
            Kind::Object => {
                let fields = self.fields(seen.object.as_ref()?, Vec::new(), false);
                return (!fields.is_empty()).then_some(Type::Struct(fields));
            }
            Kind::Array => return Some(Type::List(self.kind(seen.elements.as_ref()?)?.into())),
            Kind::Number => seen.numbers.kind()?,
            Kind::String => Type::String,
            Kind::Boolean | Kind::Null => Type::Boolean,
        };
        if values <= self.least_values {
            self.places_at_least = self.places_at_least.checked_sub(1).filter(|_| values == self.least_values)?;
        }
        self.chosen.push(values);
        Some(kind)
    }
}
