//! Lays the columns that a fresh export would choose over those that a table already has.

use std::collections::HashSet;

use siltlog_export::MAX_COLUMNS;
use siltlog_export::table::{ColumnType, Field, count_columns};

/// The state of one merge, which walks both trees of fields together.
pub(super) struct ColumnMerge<'a, 'f> {
    /// Whether the text column at a path may get a narrower type.
    may_narrow: &'f dyn Fn(&str) -> bool,
    path: Vec<&'a str>,
    /// How many more columns the table may have.
    room: usize,
    changes: ColumnChanges<'a>,
}

/// What a merge has changed.
#[derive(Default)]
pub(super) struct ColumnChanges<'a> {
    /// The path of each new column, and whether it is a list, a map or a struct.
    pub added: Vec<(Vec<&'a str>, bool)>,
    pub is_retyped: bool,
    /// The paths of the columns that have become text.
    pub widened: Vec<String>,
}

impl<'a, 'f> ColumnMerge<'a, 'f> {
    /// Gives `existing` the types of `chosen`, and the fields that it lacks. Its columns keep their names and order.
    pub fn run(
        existing: &mut Vec<Field>,
        chosen: &'a [Field],
        reserved: &[String],
        may_narrow: &'f dyn Fn(&str) -> bool,
    ) -> ColumnChanges<'a> {
        let room = MAX_COLUMNS.saturating_sub(count_columns(existing));
        let mut merge = Self { may_narrow, path: Vec::new(), room, changes: ColumnChanges::default() };
        merge.fields(existing, chosen);
        existing.sort_by_key(|field| field.is_from_decoder);
        existing
            .iter_mut()
            .filter(|field| field.is_from_decoder)
            .for_each(|field| field.column.clone_from(&field.name));
        name_columns(existing, chosen, reserved);
        merge.changes
    }

    fn fields(&mut self, existing: &mut Vec<Field>, chosen: &'a [Field]) {
        for new in chosen {
            self.path.push(&new.name);
            let column_count = count_columns(std::slice::from_ref(new));
            match existing.iter_mut().find(|old| is_same_field(old, new)) {
                Some(old) => self.kind(&mut old.kind, &new.kind),
                None if column_count > self.room => {}
                None => {
                    self.room -= column_count;
                    let is_nested =
                        matches!(new.kind, ColumnType::List(_) | ColumnType::Map(_) | ColumnType::Struct(_));
                    self.changes.added.extend((!new.is_from_decoder).then(|| (self.path.clone(), is_nested)));
                    existing.push(Field { column: String::new(), kind: unnamed(&new.kind), ..new.clone() });
                }
            }
            self.path.pop();
        }
    }

    fn kind(&mut self, existing: &mut ColumnType, chosen: &'a ColumnType) {
        match (existing, chosen) {
            (ColumnType::List(existing), ColumnType::List(chosen))
            | (ColumnType::Map(existing), ColumnType::Map(chosen)) => self.kind(existing, chosen),
            (ColumnType::Struct(existing), ColumnType::Struct(chosen)) => self.fields(existing, chosen),
            (existing, _) if existing == chosen => {}
            (ColumnType::String, _) if !(self.may_narrow)(&self.path.join(".")) => {}
            (existing, _) => {
                *existing = unnamed(chosen);
                self.changes.is_retyped = true;
                self.changes.widened.extend((*chosen == ColumnType::String).then(|| self.path.join(".")));
            }
        }
    }
}

/// Those of `existing`, at every level, that `chosen` has too. The decoders' columns all stay.
pub(super) fn only_chosen(existing: &[Field], chosen: &[Field]) -> Vec<Field> {
    fn kept_kind(existing: &ColumnType, chosen: &ColumnType) -> Option<ColumnType> {
        Some(match (existing, chosen) {
            (ColumnType::List(existing), ColumnType::List(chosen)) => {
                ColumnType::List(kept_kind(existing, chosen)?.into())
            }
            (ColumnType::Map(existing), ColumnType::Map(chosen)) => {
                ColumnType::Map(kept_kind(existing, chosen)?.into())
            }
            (ColumnType::Struct(existing), ColumnType::Struct(chosen)) => {
                ColumnType::Struct(Some(only_chosen(existing, chosen)).filter(|fields| !fields.is_empty())?)
            }
            _ => existing.clone(),
        })
    }
    let keep = |old: &Field| match chosen.iter().find(|new| is_same_field(old, new)) {
        _ if old.is_from_decoder => Some(old.clone()),
        new => Some(Field { kind: kept_kind(&old.kind, &new?.kind)?, ..old.clone() }),
    };
    existing.iter().filter_map(keep).collect()
}

fn is_same_field(a: &Field, b: &Field) -> bool {
    (&a.name, a.is_from_decoder) == (&b.name, b.is_from_decoder)
}

/// The same type, in which no column has a name yet.
fn unnamed(kind: &ColumnType) -> ColumnType {
    let field = |field: &Field| Field { column: String::new(), kind: unnamed(&field.kind), ..field.clone() };
    match kind {
        ColumnType::List(element) => ColumnType::List(unnamed(element).into()),
        ColumnType::Map(value) => ColumnType::Map(unnamed(value).into()),
        ColumnType::Struct(fields) => ColumnType::Struct(fields.iter().map(field).collect()),
        plain => plain.clone(),
    }
}

/// Names the column of each field that has none, at every level. Engines ignore case, so the names must differ in more.
fn name_columns(fields: &mut [Field], chosen: &[Field], reserved: &[String]) {
    let counterpart = |field: &Field| chosen.iter().find(|other| is_same_field(field, other));
    let named = fields.iter().map(|field| &field.column).chain(reserved);
    let mut taken: HashSet<String> = named.map(|name| name.to_lowercase()).collect();
    // Fields that an export would leave their own names come first, so that no altered name takes one of those.
    for field in fields.iter_mut().filter(|field| field.column.is_empty() && !field.name.contains('.')) {
        if counterpart(field).is_some_and(|other| other.column == field.name) && taken.insert(field.name.to_lowercase())
        {
            field.column.clone_from(&field.name);
        }
    }
    for field in fields {
        if field.column.is_empty() {
            // Iceberg joins nested names with dots, and refuses a table in which two columns then have the same name.
            field.column = field.name.replace('.', "_");
            while !taken.insert(field.column.to_lowercase()) {
                field.column.push('_');
            }
        }
        if field.kind.inner_fields().is_some() {
            let inner_chosen = counterpart(field).and_then(|other| other.kind.inner_fields()).unwrap_or_default();
            let mut kind = &mut field.kind;
            while let ColumnType::List(element) | ColumnType::Map(element) = kind {
                kind = element;
            }
            if let ColumnType::Struct(inner) = kind {
                name_columns(inner, inner_chosen, &[]);
            }
        }
    }
}
