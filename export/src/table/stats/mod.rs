//! Counts what kinds of values the fields of JSON objects hold. The counts add up in any order, so the statistics that
//! a destination keeps from run to run equal those of one pass over all its records.
//!
//! The ledger stores these types under the name `survey`. Their serialized names must never change.

mod choose;
mod forget;
mod numbers;
mod recover;

use serde::{Deserialize, Serialize};
use siltlog_metadata::Offset;
use siltlog_records::json::{Json, Kind};

use self::numbers::NumberStats;
use super::names::FieldNames;
use super::schema::{MAX_COLUMNS, MAX_DEPTH, can_name_a_column};
use super::{cell, number};

/// The statistics of all the fields in some records, as a tree that is shaped like the records.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct FieldStats {
    #[serde(rename = "top")]
    root: ObjectStats,
    /// How many [`ValueStats`] the tree has, at all levels.
    #[serde(rename = "size")]
    node_count: usize,
}

/// Counts the values at one path in the records. Null, `[]` and `{}` say nothing about a type, and are not counted.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct ValueStats {
    #[serde(skip_serializing_if = "is_default")]
    booleans: u64,
    #[serde(skip_serializing_if = "is_default")]
    numbers: NumberStats,
    #[serde(skip_serializing_if = "is_default")]
    strings: StringStats,
    #[serde(skip_serializing_if = "is_default")]
    arrays: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    elements: Option<Box<ValueStats>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<Box<ObjectStats>>,
    /// How many of the values that are counted above have been erased since.
    #[serde(skip_serializing_if = "is_default")]
    erased: u64,
}

/// The statistics of the objects at one path.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct ObjectStats {
    count: u64,
    names: FieldNames,
    /// For each of `names`, where the field first appears and what it has held.
    members: Vec<(FieldPosition, ValueStats)>,
    /// Whether the objects have had more distinct names than a table has columns, as a map keyed by ids does.
    is_crowded: bool,
}

/// Counts a field's strings by what they spell.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct StringStats {
    count: u64,
    /// How many of the strings spell a boolean.
    booleans: u64,
    /// The strings that spell a number.
    numbers: NumberStats,
    /// How many of the strings stand for a missing value, such as "n/a".
    placeholders: u64,
    /// Has a bit set for the hash of each other string, until more than [`FEW_TEXTS`] are set.
    texts: u64,
}

/// Where a field appears: the record's offset, its partition, and the member's ordinal within the record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct FieldPosition(i64, u32, u32);

/// The state of the walk through one record.
struct RecordWalk {
    position: FieldPosition,
    node_count: usize,
}

/// Limits the size of the tree, which bounds memory when field names are really data. It is checked as nodes are added;
/// a merged tree is pruned at twice this size.
const MAX_NODES: usize = 5 * MAX_COLUMNS;
/// A value is rare if it is at most one in this many. A field of a crowded object needs to be in one object in this
/// many to get a column.
const RARE_SHARE: u64 = 100;
/// Outliers come in few spellings. If a field has more distinct strings than this, they are its real values.
const FEW_TEXTS: u32 = 10;

impl FieldStats {
    pub fn add(&mut self, partition: u32, offset: Offset, object: Json<'_>) {
        let mut walk = RecordWalk { position: FieldPosition(offset.0, partition, 0), node_count: self.node_count };
        self.root.add(object, 0, &mut walk);
        self.node_count = walk.node_count;
    }

    /// Whether a column for the field at `path`, which leads through any lists, would have something for these records.
    /// A column that `is_nested` also holds `[]` or `{}`.
    pub fn may_fill(&self, path: &[&str], is_nested: bool) -> bool {
        // Beyond these limits, fields have gone uncounted.
        let (mut object, mut is_complete) = (Some(&self.root), self.node_count < MAX_NODES);
        let mut found = None;
        for name in path {
            is_complete &= object.is_none_or(|object| !object.is_crowded);
            found = object.and_then(|object| object.member(name));
            let mut inner = found;
            while let Some(elements) =
                inner.filter(|stats| stats.object.is_none()).and_then(|list| list.elements.as_ref())
            {
                inner = Some(elements);
            }
            object = inner.and_then(|stats| stats.object.as_deref());
        }
        !is_complete || found.is_some_and(|stats| is_nested || stats.value_count() > 0)
    }

    pub fn merge(&mut self, other: Self) {
        self.root.merge(other.root);
        self.node_count = self.root.prune(&|_| 0);
        // Names that are really ids are pruned first, so that a rare field elsewhere keeps its column.
        if self.node_count > 2 * MAX_NODES {
            self.node_count = self.root.prune(&ObjectStats::min_values);
        }
        let mut min_values = 2;
        while self.node_count > 2 * MAX_NODES {
            self.node_count = self.root.prune(&|_| min_values);
            min_values *= 2;
        }
    }
}

impl ObjectStats {
    fn add(&mut self, object: Json<'_>, depth: usize, walk: &mut RecordWalk) {
        self.count += 1;
        let mut guess = 0;
        for member in object.children() {
            walk.position.2 += 1;
            if let Some(index) = self.names.find(member, guess).or_else(|| self.track(member, walk)) {
                let (first, stats) = &mut self.members[index];
                if walk.position < *first {
                    *first = walk.position;
                }
                stats.add(member, depth, walk);
                guess = index + 1;
            }
        }
    }

    /// Starts to track a new name, and returns its index. Returns `None` if there is no room, or if it cannot name a
    /// column.
    #[cold]
    fn track(&mut self, member: Json<'_>, walk: &mut RecordWalk) -> Option<usize> {
        // One object whose names are ids must leave room for the fields that come after it.
        if self.members.len() >= 2 * MAX_COLUMNS || walk.node_count >= MAX_NODES {
            self.is_crowded |= self.members.len() >= MAX_COLUMNS;
            return None;
        }
        let name = member.name().filter(|name| can_name_a_column(name))?;
        walk.node_count += 1;
        self.members.push((walk.position, ValueStats::default()));
        Some(self.names.add(&name))
    }

    fn member(&self, name: &str) -> Option<&ValueStats> {
        self.names.index_of(name).map(|index| &self.members[index].1)
    }

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        for (index, (position, stats)) in other.members.into_iter().enumerate() {
            let name = other.names.name(index);
            match self.names.index_of(name).map(|index| &mut self.members[index]) {
                Some((first, ours)) => {
                    *first = position.min(*first);
                    ours.merge(stats);
                }
                None => {
                    self.names.add(name);
                    self.members.push((position, stats));
                }
            }
        }
        self.is_crowded |= other.is_crowded || self.members.len() > MAX_COLUMNS;
    }

    /// Returns how many values one of the object's fields needs to get a column.
    fn min_values(&self) -> u64 {
        if self.is_crowded { self.count.div_ceil(RARE_SHARE).max(2) } else { 0 }
    }

    /// Forgets each object's fields that have fewer than its `min_values`. Returns how many nodes are left, at all
    /// levels.
    fn prune(&mut self, min_values: &dyn Fn(&Self) -> u64) -> usize {
        let min = min_values(self);
        let is_kept = |(_, stats): &(FieldPosition, ValueStats)| stats.value_count() >= min;
        if !self.members.iter().all(is_kept) {
            let (names, members) = (std::mem::take(&mut self.names), std::mem::take(&mut self.members));
            for (index, member) in members.into_iter().enumerate().filter(|(_, member)| is_kept(member)) {
                self.names.add(names.name(index));
                self.members.push(member);
            }
        }
        self.members.iter_mut().map(|(_, stats)| stats.prune(min_values)).sum()
    }
}

impl ValueStats {
    #[inline(always)]
    fn add(&mut self, value: Json<'_>, depth: usize, walk: &mut RecordWalk) {
        match value.kind() {
            Kind::Null => {}
            Kind::Boolean => self.booleans += 1,
            Kind::Number => self.numbers.add(value.text(), value.integer()),
            Kind::String => self.strings.add(value),
            Kind::Array | Kind::Object if depth == MAX_DEPTH || value.is_null_or_empty() => {}
            Kind::Array => self.add_array(value, depth, walk),
            Kind::Object => self.object.get_or_insert_default().add(value, depth + 1, walk),
        }
    }

    #[inline(never)]
    fn add_array(&mut self, array: Json<'_>, depth: usize, walk: &mut RecordWalk) {
        self.arrays += 1;
        walk.node_count += usize::from(self.elements.is_none());
        let elements = self.elements.get_or_insert_default();
        array.children().for_each(|element| elements.add(element, depth + 1, walk));
    }

    fn merge(&mut self, other: Self) {
        self.booleans += other.booleans;
        self.numbers.merge(other.numbers);
        self.strings.merge(other.strings);
        self.arrays += other.arrays;
        self.erased += other.erased;
        if let Some(elements) = other.elements {
            self.elements.get_or_insert_default().merge(*elements);
        }
        if let Some(object) = other.object {
            self.object.get_or_insert_default().merge(*object);
        }
    }

    fn prune(&mut self, min_values: &dyn Fn(&ObjectStats) -> u64) -> usize {
        let elements = self.elements.as_mut().map_or(0, |elements| elements.prune(min_values));
        1 + elements + self.object.as_mut().map_or(0, |object| object.prune(min_values))
    }

    fn object_count(&self) -> u64 {
        self.object.as_ref().map_or(0, |object| object.count)
    }

    fn value_count(&self) -> u64 {
        self.booleans + self.numbers.count + self.strings.count + self.arrays + self.object_count()
    }
}

impl StringStats {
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
            // This is FNV-1a, which must never change, since ledgers store these bits. It takes the end of the string,
            // where ids differ most.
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
