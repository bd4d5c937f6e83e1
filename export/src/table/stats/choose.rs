//! Chooses a table's columns from the statistics of its fields.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::{FieldStats, ObjectStats, RARE_SHARE, ValueStats};
use crate::table::layout::TableLayout;
use crate::table::schema::{ColumnType, Field, MAX_COLUMNS, count_columns};

/// Gives columns to the fields that have enough values, which keeps a table within [`MAX_COLUMNS`].
struct ColumnChooser {
    /// A field with fewer values than this gets no column.
    min_values: u64,
    /// How many columns are left for the fields that have exactly `min_values` values.
    ties_left: usize,
    /// The number of values in each column that has been chosen.
    chosen: Vec<u64>,
}

/// The kind of column that a field's values call for.
#[derive(PartialEq)]
enum ColumnChoice {
    Struct,
    List,
    Plain(ColumnType),
}

/// Placeholders such as "n/a" mean the same as null, so they count as rare up to one value in this many.
const PLACEHOLDER_SHARE: u64 = 10;

impl FieldStats {
    /// Returns the `fixed` fields with their types unchanged, plus columns for the most common of the other fields.
    pub fn choose_fields(&self, mut fixed: Vec<Field>, layout: &TableLayout) -> Vec<Field> {
        let mut from_decoder = Vec::from_iter(fixed.extract_if(.., |field| field.is_from_decoder));
        let mut all = ColumnChooser { min_values: 0, ties_left: usize::MAX, chosen: Vec::new() };
        let mut fields = all.fields(&self.root, fixed.clone(), true);
        let room = MAX_COLUMNS.saturating_sub(count_columns(&fixed));
        if all.chosen.len() > room {
            all.chosen.sort_unstable_by_key(|values| Reverse(*values));
            let min_values = all.chosen[room];
            let ties_left = room - all.chosen.partition_point(|values| *values > min_values);
            fields = ColumnChooser { min_values, ties_left, chosen: Vec::new() }.fields(&self.root, fixed, true);
        }
        let mut reserved = layout.reserved_names();
        let named = fields.iter().map(|field| field.column.clone());
        name_columns(&mut from_decoder, None, &Vec::from_iter(named.chain(reserved.clone())));
        reserved.extend(from_decoder.iter().map(|field| field.column.clone()));
        name_columns(&mut fields, Some(&self.root), &reserved);
        [fields, from_decoder].concat()
    }

    /// Returns the paths of the string columns that hold other kinds of values too, except those that are already
    /// strings in one of `known`.
    pub fn newly_mixed(&self, fields: &[Field], known: &[&[Field]]) -> Vec<String> {
        self.root.newly_mixed(fields, known)
    }
}

/// Names the column of each field that has none, at every level. Engines ignore case, so the names must differ in more.
fn name_columns(fields: &mut [Field], object: Option<&ObjectStats>, reserved: &[String]) {
    let stats = |field: &Field| object.and_then(|object| object.member(&field.name));
    let named = fields.iter().map(|field| &field.column).chain(reserved);
    let mut taken: HashSet<String> = named.map(|name| name.to_lowercase()).collect();
    let mut most_values = HashMap::new();
    for field in &*fields {
        let most = most_values.entry(field.name.to_lowercase()).or_insert(0);
        *most = stats(field).map_or(0, ValueStats::value_count).max(*most);
    }
    // Fields that can keep their own names come first, so that no altered name takes one of those. A rare spelling of a
    // name never keeps it; otherwise one stray record in a quiet partition could take the column from years of other
    // records.
    for field in fields.iter_mut().filter(|field| field.column.is_empty()) {
        let (values, most) = (stats(field).map_or(0, ValueStats::value_count), most_values[&field.name.to_lowercase()]);
        if (values == most || values > (most / RARE_SHARE).max(1)) && taken.insert(field.name.to_lowercase()) {
            field.column.clone_from(&field.name);
        }
    }
    for field in fields {
        if field.column.is_empty() {
            field.column = format!("{}_", field.name);
            while !taken.insert(field.column.to_lowercase()) {
                field.column.push('_');
            }
        }
        let (mut stats, mut kind) = (stats(field), &mut field.kind);
        while let ColumnType::List(element) | ColumnType::Map(element) = kind {
            (stats, kind) = (stats.and_then(|stats| stats.elements.as_deref()), element);
        }
        if let ColumnType::Struct(fields) = kind {
            name_columns(fields, stats.and_then(|stats| stats.object.as_deref()), &[]);
        }
    }
}

impl ObjectStats {
    fn newly_mixed(&self, fields: &[Field], known: &[&[Field]]) -> Vec<String> {
        let mut paths = Vec::new();
        for (field, mut stats) in fields.iter().filter_map(|field| Some((field, self.member(&field.name)?))) {
            let known = known.iter().copied().flatten().filter(|other| other.name == field.name);
            let mut kind = &field.kind;
            while let (ColumnType::List(element), Some(elements)) = (kind, &stats.elements) {
                (kind, stats) = (element, elements);
            }
            if let (ColumnType::Struct(fields), Some(object)) = (kind, &stats.object) {
                let known = Vec::from_iter(known.filter_map(|other| other.kind.inner_fields()));
                paths.extend(object.newly_mixed(fields, &known).iter().map(|inner| format!("{}.{inner}", field.name)));
            } else if *kind == ColumnType::String
                && stats.strings.count < stats.value_count()
                && known.into_iter().all(|other| other.kind != field.kind)
            {
                paths.push(field.name.clone());
            }
        }
        paths
    }
}

impl ValueStats {
    /// Returns the narrowest column that holds all the values except for rare outliers. A string column holds any
    /// value.
    fn choice(&self) -> Option<ColumnChoice> {
        let total = self.value_count();
        // One number among many strings of digits, such as postal codes, does not make them all numbers.
        let unless_rare = |own: u64, held: u64| if own > total / RARE_SHARE { held } else { 0 };
        let mut numbers = self.numbers;
        numbers.merge(self.strings.numbers);
        let (number, held_numbers) = numbers.best();
        let candidates = [
            (ColumnChoice::Struct, self.object_count()),
            (ColumnChoice::List, self.arrays),
            (ColumnChoice::Plain(number), unless_rare(self.numbers.count, held_numbers)),
            (
                ColumnChoice::Plain(ColumnType::Boolean),
                unless_rare(self.booleans, self.booleans + self.strings.booleans),
            ),
        ];
        let leaves_only_outliers = |held: u64| {
            let outliers = total - held;
            let most = (total / RARE_SHARE + self.strings.placeholders.min(total / PLACEHOLDER_SHARE)).max(1);
            outliers < held && outliers <= most && self.strings.has_few_texts()
        };
        let found = candidates.into_iter().find(|(_, held)| leaves_only_outliers(*held));
        (total > 0).then(|| found.map_or(ColumnChoice::Plain(ColumnType::String), |(choice, _)| choice))
    }
}

impl ColumnChooser {
    /// Returns the fields of one object in the order in which they first appear, except that existing columns keep
    /// their places.
    fn fields(&mut self, object: &ObjectStats, fixed: Vec<Field>, is_root: bool) -> Vec<Field> {
        let (mut fields, mut pinned): (Vec<_>, Vec<_>) = fixed.into_iter().partition(|field| !field.column.is_empty());
        // DuckDB fails on a set of files in which a struct has gained a struct.
        let takes_structs = is_root || fields.is_empty();
        let mut members = Vec::from_iter(object.members.iter().enumerate());
        members.sort_by_key(|(_, (first, _))| *first);
        for (index, (_, stats)) in members {
            let name = object.names.name(index);
            if let Some(at) = pinned.iter().position(|field| field.name == name) {
                fields.push(pinned.remove(at));
            }
            if let Some(field) = fields.iter_mut().find(|field| field.name == name) {
                self.extend(&mut field.kind, stats);
            } else if (takes_structs || stats.choice() != Some(ColumnChoice::Struct))
                && stats.value_count() >= object.min_values()
            {
                fields.extend(self.kind(stats).map(|kind| Field::new(name, kind)));
            }
        }
        fields.extend(pinned);
        fields
    }

    /// Adds columns for new fields to the structs within `kind`.
    fn extend(&mut self, kind: &mut ColumnType, stats: &ValueStats) {
        match (kind, &stats.elements, &stats.object) {
            (ColumnType::List(element), Some(elements), _) => self.extend(element, elements),
            (ColumnType::Struct(fields), _, Some(object)) => {
                *fields = self.fields(object, std::mem::take(fields), false)
            }
            _ => {}
        }
    }

    /// Returns the type for a new field, or `None` if it gets no column.
    fn kind(&mut self, stats: &ValueStats) -> Option<ColumnType> {
        let kind = match stats.choice()? {
            ColumnChoice::Struct => {
                let fields = self.fields(stats.object.as_ref()?, Vec::new(), false);
                return (!fields.is_empty()).then_some(ColumnType::Struct(fields));
            }
            ColumnChoice::List => return Some(ColumnType::List(self.kind(stats.elements.as_ref()?)?.into())),
            ColumnChoice::Plain(kind) => kind,
        };
        let values = stats.value_count();
        if values <= self.min_values {
            self.ties_left = self.ties_left.checked_sub(1).filter(|_| values == self.min_values)?;
        }
        self.chosen.push(values);
        Some(kind)
    }
}
