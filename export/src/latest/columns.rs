//! Follows the columns of the source tables through the schemas of their change events.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_records::decode::change::{AFTER, ChangeEvent, SourcePosition};
use siltlog_records::decode::{Declaration, ValueType};

/// The schemas that each source table's events have had.
#[derive(Default)]
pub(super) struct SourceColumns(BTreeMap<String, Vec<SchemaUse>>);

/// One schema, and the first and last events that had it.
struct SchemaUse {
    declaration: Arc<Declaration>,
    first: SourcePosition,
    last: SourcePosition,
}

/// A column that a table had from some point on, and the default that its existing rows got then.
pub(super) struct AddedColumn {
    pub name: String,
    pub since: SourcePosition,
    pub default: Vec<u8>,
}

impl SourceColumns {
    pub fn add(&mut self, event: &ChangeEvent, declaration: &Arc<Declaration>) {
        let (first, last) = (event.position, event.position);
        let uses = match self.0.get_mut(&event.table) {
            Some(uses) => uses,
            None => self.0.entry(event.table.clone()).or_default(),
        };
        add_use(uses, SchemaUse { declaration: declaration.clone(), first, last });
    }

    pub fn merge(&mut self, other: Self) {
        for (table, theirs) in other.0 {
            let uses = self.0.entry(table).or_default();
            theirs.into_iter().for_each(|schema| add_use(uses, schema));
        }
    }

    /// The merged row type of each table's newest schema.
    pub fn newest(&self) -> ValueType {
        let mut merged = ValueType::Null;
        let newest = self.0.values().filter_map(|uses| uses.iter().max_by_key(|schema| schema.last));
        newest.for_each(|schema| merged.merge(schema.row_type()));
        merged
    }

    /// For each table, the columns that had a default in the first schema that has them.
    pub fn added_with_defaults(mut self) -> BTreeMap<String, Vec<AddedColumn>> {
        let added = |uses: &mut Vec<SchemaUse>| {
            uses.sort_by_key(|schema| schema.first);
            let mut added = Vec::new();
            for (at, schema) in uses.iter().enumerate().skip(1) {
                let is_new = |name: &str| uses[..at].iter().all(|earlier| earlier.row_type().field(name).is_none());
                for (name, default) in schema.declaration.column_defaults.iter().filter(|(name, _)| is_new(name)) {
                    added.push(AddedColumn { name: name.clone(), since: schema.first, default: default.clone() });
                }
            }
            added
        };
        self.0.iter_mut().map(|(table, uses)| (table.clone(), added(uses))).collect()
    }
}

/// Each worker compiles Connect's schemas for itself, so equal ones need not be the same object.
fn add_use(uses: &mut Vec<SchemaUse>, new: SchemaUse) {
    let is_same = |known: &&mut SchemaUse| {
        Arc::ptr_eq(&known.declaration, &new.declaration) || known.declaration == new.declaration
    };
    match uses.iter_mut().rfind(is_same) {
        Some(known) => (known.first, known.last) = (known.first.min(new.first), known.last.max(new.last)),
        None => uses.push(new),
    }
}

impl SchemaUse {
    fn row_type(&self) -> &ValueType {
        self.declaration.value_type.field(AFTER).unwrap_or(&ValueType::Null)
    }
}
