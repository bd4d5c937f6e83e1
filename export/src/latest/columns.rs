//! Follows the columns of the source tables through the schemas of their change events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siltlog_records::decode::change::{AFTER, ChangeEvent, SourcePosition};
use siltlog_records::decode::{Declaration, ValueType};

/// The schemas that each source table's events have had in one pass.
#[derive(Default)]
pub struct SourceColumns(BTreeMap<String, Vec<SchemaUse>>);

/// One schema, and the first and last events that had it.
struct SchemaUse {
    declaration: Arc<Declaration>,
    first: SourcePosition,
    last: SourcePosition,
}

/// The columns that each source table has had so far. A table stores this, so its serialized names must never change.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceTables(BTreeMap<String, SourceTable>);

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct SourceTable {
    columns: BTreeSet<String>,
    /// The columns that had a default in the first schema that has them.
    added: Vec<AddedColumn>,
}

/// A column that a table had from some point on, and the default, as JSON, that its existing rows got then.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AddedColumn {
    pub name: String,
    pub since: SourcePosition,
    pub default: String,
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
}

impl SourceTables {
    /// Takes in the schemas of a pass. For each table that was known before, it returns the columns with defaults that
    /// are new, which the rows of earlier passes lack.
    pub fn add(&mut self, met: SourceColumns) -> BTreeMap<String, Vec<AddedColumn>> {
        let mut new = BTreeMap::new();
        for (name, mut uses) in met.0 {
            let table = self.0.entry(name.clone()).or_default();
            let (is_known, known_count) = (!table.columns.is_empty(), table.added.len());
            uses.sort_by_key(|schema| schema.first);
            for schema in uses {
                let defaults = schema.declaration.column_defaults.iter();
                let defaults = defaults.filter(|(name, _)| !table.columns.contains(name));
                table.added.extend(defaults.map(|(name, default)| AddedColumn {
                    name: name.clone(),
                    since: schema.first,
                    default: String::from_utf8_lossy(default).into(),
                }));
                table.columns.extend(schema.row_type().fields().iter().map(|(name, _)| name.clone()));
            }
            if is_known && table.added.len() > known_count {
                new.insert(name, table.added[known_count..].to_vec());
            }
        }
        new
    }

    pub fn added_columns(&self, table: &str) -> &[AddedColumn] {
        self.0.get(table).map_or(&[], |table| &table.added)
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
