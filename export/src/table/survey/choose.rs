//! Chooses a table's columns from a survey.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::{Object, RARE_SHARE, Seen, Survey};
use crate::table::layout::Layout;
use crate::table::schema::{Field, MAX_COLUMNS, Type, count_columns};

/// Chooses among the fields that could have columns.
struct Chooser {
    /// Fields with fewer values get none.
    least_values: u64,
    /// How many columns there are for the fields with just that many.
    places_at_least: usize,
    /// How many values each column that was chosen has.
    chosen: Vec<u64>,
}

/// The kind of column that a field's values call for.
#[derive(PartialEq)]
enum Choice {
    Struct,
    List,
    Plain(Type),
}

/// Placeholders such as "n/a" mean what null does, so they are rare up to one value in this many.
const PLACEHOLDER_SHARE: u64 = 10;

impl Survey {
    /// `settled`, whose types stand, with columns for the most common of the other fields.
    pub fn fields(&self, settled: Vec<Field>, layout: &Layout) -> Vec<Field> {
        let mut all = Chooser { least_values: 0, places_at_least: usize::MAX, chosen: Vec::new() };
        let mut fields = all.fields(&self.top, settled.clone(), true);
        let room = MAX_COLUMNS.saturating_sub(count_columns(&settled));
        if all.chosen.len() > room {
            all.chosen.sort_unstable_by_key(|values| Reverse(*values));
            let least_values = all.chosen[room];
            let places_at_least = room - all.chosen.partition_point(|values| *values > least_values);
            fields = Chooser { least_values, places_at_least, chosen: Vec::new() }.fields(&self.top, settled, true);
        }
        name_columns(&mut fields, Some(&self.top), &layout.reserved_names());
        fields
    }

    /// The paths of the string columns that hold other kinds of values too, unless one of `known` has them as strings.
    pub fn newly_mixed(&self, fields: &[Field], known: &[&[Field]]) -> Vec<String> {
        self.top.newly_mixed(fields, known)
    }
}

/// Gives a column to each field that has none, at every level. Engines ignore the case of names.
fn name_columns(fields: &mut [Field], object: Option<&Object>, reserved: &[String]) {
    let seen = |field: &Field| object.and_then(|object| object.member(&field.name));
    let named = fields.iter().map(|field| &field.column).chain(reserved);
    let mut taken: HashSet<String> = named.map(|name| name.to_lowercase()).collect();
    let mut most_values = HashMap::new();
    for field in &*fields {
        let most = most_values.entry(field.name.to_lowercase()).or_insert(0);
        *most = seen(field).map_or(0, Seen::value_count).max(*most);
    }
    // Those that can have their own names come first, so that no altered name takes one. A rare spelling of a name never
    // has it, or one stray record in a quiet partition could take the column of years of others.
    for field in fields.iter_mut().filter(|field| field.column.is_empty()) {
        let (values, most) = (seen(field).map_or(0, Seen::value_count), most_values[&field.name.to_lowercase()]);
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
        let (mut seen, mut kind) = (seen(field), &mut field.kind);
        while let Type::List(element) = kind {
            (seen, kind) = (seen.and_then(|seen| seen.elements.as_deref()), element);
        }
        if let Type::Struct(fields) = kind {
            name_columns(fields, seen.and_then(|seen| seen.object.as_deref()), &[]);
        }
    }
}

impl Object {
    fn newly_mixed(&self, fields: &[Field], known: &[&[Field]]) -> Vec<String> {
        let mut paths = Vec::new();
        for (field, mut seen) in fields.iter().filter_map(|field| Some((field, self.member(&field.name)?))) {
            let known = known.iter().copied().flatten().filter(|other| other.name == field.name);
            let mut kind = &field.kind;
            while let (Type::List(element), Some(elements)) = (kind, &seen.elements) {
                (kind, seen) = (element, elements);
            }
            if let (Type::Struct(fields), Some(object)) = (kind, &seen.object) {
                let known = Vec::from_iter(known.filter_map(|other| other.kind.inner_fields()));
                paths.extend(object.newly_mixed(fields, &known).iter().map(|inner| format!("{}.{inner}", field.name)));
            } else if *kind == Type::String
                && seen.strings.count < seen.value_count()
                && known.into_iter().all(|other| other.kind != field.kind)
            {
                paths.push(field.name.clone());
            }
        }
        paths
    }
}

impl Seen {
    /// The narrowest column that holds all the values but for rare strays. A string column holds any.
    fn choice(&self) -> Option<Choice> {
        let total = self.value_count();
        // One number among many strings of digits, such as postal codes, does not make them all numbers.
        let unless_rare = |own: u64, held: u64| if own > total / RARE_SHARE { held } else { 0 };
        let mut numbers = self.numbers;
        numbers.merge(self.strings.numbers);
        let (number, held_numbers) = numbers.best();
        let candidates = [
            (Choice::Struct, self.object_count()),
            (Choice::List, self.arrays),
            (Choice::Plain(number), unless_rare(self.numbers.count, held_numbers)),
            (Choice::Plain(Type::Boolean), unless_rare(self.booleans, self.booleans + self.strings.booleans)),
        ];
        let leaves_only_strays = |held: u64| {
            let strays = total - held;
            let most = (total / RARE_SHARE + self.strings.placeholders.min(total / PLACEHOLDER_SHARE)).max(1);
            strays < held && strays <= most && self.strings.has_few_texts()
        };
        let found = candidates.into_iter().find(|(_, held)| leaves_only_strays(*held));
        (total > 0).then(|| found.map_or(Choice::Plain(Type::String), |(choice, _)| choice))
    }
}

impl Chooser {
    /// In the order in which they first come; but columns that exist keep their places.
    fn fields(&mut self, object: &Object, settled: Vec<Field>, is_top: bool) -> Vec<Field> {
        let (mut fields, mut pinned): (Vec<_>, Vec<_>) =
            settled.into_iter().partition(|field| !field.column.is_empty());
        // DuckDB fails on a set of files in which a struct has gained a struct.
        let takes_structs = is_top || fields.is_empty();
        let mut members = Vec::from_iter(object.members.iter().enumerate());
        members.sort_by_key(|(_, (first, _))| *first);
        for (number, (_, seen)) in members {
            let name = object.names.name(number);
            if let Some(at) = pinned.iter().position(|field| field.name == name) {
                fields.push(pinned.remove(at));
            }
            if let Some(field) = fields.iter_mut().find(|field| field.name == name) {
                self.extend(&mut field.kind, seen);
            } else if (takes_structs || seen.choice() != Some(Choice::Struct))
                && seen.value_count() >= object.least_values()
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
        let kind = match seen.choice()? {
            Choice::Struct => {
                let fields = self.fields(seen.object.as_ref()?, Vec::new(), false);
                return (!fields.is_empty()).then_some(Type::Struct(fields));
            }
            Choice::List => return Some(Type::List(self.kind(seen.elements.as_ref()?)?.into())),
            Choice::Plain(kind) => kind,
        };
        let values = seen.value_count();
        if values <= self.least_values {
            self.places_at_least = self.places_at_least.checked_sub(1).filter(|_| values == self.least_values)?;
        }
        self.chosen.push(values);
        Some(kind)
    }
}
