//! Counts what the fields of JSON objects hold. The counts add up in any order, so the survey that a destination keeps
//! from run to run comes to the same as one survey of all its records.

mod choose;
mod numbers;
mod recover;

use serde::{Deserialize, Serialize};
use siltlog_records::json::{Json, Kind};

use self::numbers::Numbers;
use super::names::Names;
use super::schema::{MAX_COLUMNS, MAX_DEPTH, can_name_a_column};
use super::{cell, number};

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Survey {
    top: Object,
    /// Of the `Seen`s, at all levels.
    size: usize,
}

/// What has been seen at one place in the records. Null, `[]` and `{}` say nothing of a type, and are not counted.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Seen {
    #[serde(skip_serializing_if = "is_default")]
    booleans: u64,
    #[serde(skip_serializing_if = "is_default")]
    numbers: Numbers,
    #[serde(skip_serializing_if = "is_default")]
    strings: Strings,
    #[serde(skip_serializing_if = "is_default")]
    arrays: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    elements: Option<Box<Seen>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<Box<Object>>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct Object {
    count: u64,
    names: Names,
    members: Vec<(Position, Seen)>,
    /// Whether it has had more fields than could be followed.
    is_crowded: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Strings {
    count: u64,
    /// Those that spell a boolean, and those that spell a number.
    booleans: u64,
    numbers: Numbers,
    placeholders: u64,
    /// A bit for the hash of each of the others, until there are more than [`FEW_TEXTS`].
    texts: u64,
}

/// Where a field first comes: the record's offset and partition, and how many members of the record come before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Position(i64, u32, u32);

/// The state of the walk through one record.
struct Walk {
    position: Position,
    size: usize,
}

/// Keeps the memory bounded when field names are really data. It is checked as places are added, and when surveys merge.
const MAX_SIZE: usize = 5 * MAX_COLUMNS;
/// A value is rare if it is at most one of this many, and a field of a crowded object is common if it is in at least one.
const RARE_SHARE: u64 = 100;
/// Strays come in few spellings. More different strings than this are the field's real values.
const FEW_TEXTS: u32 = 10;

impl Survey {
    pub fn add(&mut self, partition: u32, offset: i64, object: Json<'_>) {
        let mut walk = Walk { position: Position(offset, partition, 0), size: self.size };
        self.top.add(object, 0, &mut walk);
        self.size = walk.size;
    }

    pub fn merge(&mut self, other: Self) {
        self.top.merge(other.top);
        self.size = self.top.prune(&|_| 0);
        // Names that are ids go first, so that a rare field elsewhere keeps its column.
        if self.size > 2 * MAX_SIZE {
            self.size = self.top.prune(&Object::least_values);
        }
        let mut least_values = 2;
        while self.size > 2 * MAX_SIZE {
            self.size = self.top.prune(&|_| least_values);
            least_values *= 2;
        }
    }
}

impl Object {
    fn add(&mut self, object: Json<'_>, depth: usize, walk: &mut Walk) {
        self.count += 1;
        let mut guess = 0;
        for member in object.parts() {
            walk.position.2 += 1;
            if let Some(number) = self.names.find(member, guess).or_else(|| self.follow(member, walk)) {
                let (first, seen) = &mut self.members[number];
                if walk.position < *first {
                    *first = walk.position;
                }
                seen.add(member, depth, walk);
                guess = number + 1;
            }
        }
    }

    #[cold]
    fn follow(&mut self, member: Json<'_>, walk: &mut Walk) -> Option<usize> {
        // One object whose names are ids must leave room for the fields that come after it.
        if self.members.len() >= 2 * MAX_COLUMNS || walk.size >= MAX_SIZE {
            self.is_crowded |= self.members.len() >= MAX_COLUMNS;
            return None;
        }
        let name = member.name().filter(|name| can_name_a_column(name))?;
        walk.size += 1;
        self.members.push((walk.position, Seen::default()));
        Some(self.names.add(&name))
    }

    fn member(&self, name: &str) -> Option<&Seen> {
        self.names.number(name).map(|number| &self.members[number].1)
    }

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        for (number, (position, seen)) in other.members.into_iter().enumerate() {
            let name = other.names.name(number);
            match self.names.number(name).map(|number| &mut self.members[number]) {
                Some((first, ours)) => {
                    *first = position.min(*first);
                    ours.merge(seen);
                }
                None => {
                    self.names.add(name);
                    self.members.push((position, seen));
                }
            }
        }
        self.is_crowded |= other.is_crowded || self.members.len() > MAX_COLUMNS;
    }

    /// How many values one of its fields needs to get a column.
    fn least_values(&self) -> u64 {
        if self.is_crowded { self.count.div_ceil(RARE_SHARE).max(2) } else { 0 }
    }

    /// Forgets each object's fields that have fewer than its `least_values`. Returns how many are left, at all levels.
    fn prune(&mut self, least_values: &dyn Fn(&Self) -> u64) -> usize {
        let least = least_values(self);
        let is_kept = |(_, seen): &(Position, Seen)| seen.value_count() >= least;
        if !self.members.iter().all(is_kept) {
            let (names, members) = (std::mem::take(&mut self.names), std::mem::take(&mut self.members));
            for (number, member) in members.into_iter().enumerate().filter(|(_, member)| is_kept(member)) {
                self.names.add(names.name(number));
                self.members.push(member);
            }
        }
        self.members.iter_mut().map(|(_, seen)| seen.prune(least_values)).sum()
    }
}

impl Seen {
    #[inline(always)]
    fn add(&mut self, value: Json<'_>, depth: usize, walk: &mut Walk) {
        match value.kind() {
            Kind::Null => {}
            Kind::Boolean => self.booleans += 1,
            Kind::Number => self.numbers.add(value.text(), value.integer()),
            Kind::String => self.strings.add(value),
            Kind::Array | Kind::Object if depth == MAX_DEPTH || value.is_blank() => {}
            Kind::Array => self.add_array(value, depth, walk),
            Kind::Object => self.object.get_or_insert_default().add(value, depth + 1, walk),
        }
    }

    #[inline(never)]
    fn add_array(&mut self, array: Json<'_>, depth: usize, walk: &mut Walk) {
        self.arrays += 1;
        walk.size += usize::from(self.elements.is_none());
        let elements = self.elements.get_or_insert_default();
        array.parts().for_each(|element| elements.add(element, depth + 1, walk));
    }

    fn merge(&mut self, other: Self) {
        self.booleans += other.booleans;
        self.numbers.merge(other.numbers);
        self.strings.merge(other.strings);
        self.arrays += other.arrays;
        if let Some(elements) = other.elements {
            self.elements.get_or_insert_default().merge(*elements);
        }
        if let Some(object) = other.object {
            self.object.get_or_insert_default().merge(*object);
        }
    }

    fn prune(&mut self, least_values: &dyn Fn(&Object) -> u64) -> usize {
        let elements = self.elements.as_mut().map_or(0, |elements| elements.prune(least_values));
        1 + elements + self.object.as_mut().map_or(0, |object| object.prune(least_values))
    }

    fn object_count(&self) -> u64 {
        self.object.as_ref().map_or(0, |object| object.count)
    }

    fn value_count(&self) -> u64 {
        self.booleans + self.numbers.count + self.strings.count + self.arrays + self.object_count()
    }
}

impl Strings {
    #[inline]
    fn add(&mut self, string: Json<'_>) {
        self.count += 1;
        if let Some(text) = number::text_of(string) {
            self.numbers
                .add(text, str::from_utf8(text).ok().filter(|text| *text != "-0").and_then(|text| text.parse().ok()));
        } else if cell::boolean(string).is_some() {
            self.booleans += 1;
        } else if cell::is_placeholder(string) {
            self.placeholders += 1;
        } else if self.has_few_texts() {
            // FNV-1a, which must never change, since ledgers keep these bits. Ids differ most at their ends.
            let mix = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
            self.texts |= 1 << (string.text().iter().rev().take(40).fold(0x811c_9dc5, mix) >> 26);
        }
    }

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.booleans += other.booleans;
        self.numbers.merge(other.numbers);
        self.placeholders += other.placeholders;
        self.texts |= other.texts;
    }

    fn has_few_texts(&self) -> bool {
        self.texts.count_ones() <= FEW_TEXTS
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
