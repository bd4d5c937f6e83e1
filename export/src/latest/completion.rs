//! Gives a row what the database has and the row's own change event lacks: the defaults of columns that were added
//! since, and large values that were not sent because they had not changed.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use siltlog_metadata::Offset;
use siltlog_records::decode::change::{self, ChangeEvent};
use siltlog_records::decode::{Member, Value, ValueType};

use super::columns::SourceTables;
use super::unavailable::LargeValues;
use crate::ExportError;

/// What is known of the source tables beyond their latest events.
pub struct RowCompletion {
    newest_columns: ValueType,
    source_tables: SourceTables,
    large_values: LargeValues,
    outcome: Mutex<Outcome>,
}

/// What there is to tell the user, by column.
#[derive(Default)]
struct Outcome {
    defaulted: BTreeSet<String>,
    unavailable: BTreeSet<String>,
    /// A large value could not be read back from its temporary file.
    failure: Option<ExportError>,
    has_failed: bool,
}

impl RowCompletion {
    pub fn new(newest_columns: ValueType, source_tables: SourceTables, large_values: LargeValues) -> Self {
        Self { newest_columns, source_tables, large_values, outcome: Mutex::default() }
    }

    pub fn newest_columns(&self) -> &ValueType {
        &self.newest_columns
    }

    /// Whether a row takes a large value from another key, which it had before.
    pub fn has_moved_values(&self) -> bool {
        self.large_values.has_moved
    }

    /// Completes the columns of the event that is at a partition and offset.
    pub fn complete<'a>(&'a self, columns: &mut Vec<Member<'a>>, event: &ChangeEvent, at: (u32, Offset)) {
        for (name, value) in columns.iter_mut().filter(|(_, value)| change::is_unavailable(value)) {
            match self.large_values.read(at, name) {
                Some(Ok(json)) => *value = Value::Json(json.into()),
                Some(Err(error)) => self.outcome.lock().failure = Some(error),
                None => drop(self.outcome.lock().unavailable.insert(name.to_string())),
            }
        }
        for added in self.source_tables.added_columns(&event.table) {
            if event.position.compare(added.since).is_le() && columns.iter().all(|(name, _)| *name != added.name) {
                columns.push((added.name.as_str().into(), Value::Json(added.default.as_bytes().into())));
                self.outcome.lock().defaulted.insert(added.name.clone());
            }
        }
    }

    /// Fails if a row was left incomplete because of a failure. Only the first caller gets its cause.
    pub fn check(&self) -> Result<(), ExportError> {
        let mut outcome = self.outcome.lock();
        outcome.has_failed |= outcome.failure.is_some();
        match outcome.failure.take() {
            Some(error) => Err(error),
            None if outcome.has_failed => Err(ExportError::Refused("a temporary file could not be read back".into())),
            None => Ok(()),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let outcome = self.outcome.lock();
        let defaulted = outcome
            .defaulted
            .iter()
            .map(|name| format!("rows that have not changed since the column {name:?} was added have its default"));
        let unavailable = outcome.unavailable.iter().map(|name| {
            format!(
                "some rows have Debezium's placeholder in {name:?}, because the topic no longer has the event with the \
                 value. Set REPLICA IDENTITY FULL on the source table, and take a new snapshot"
            )
        });
        defaulted.chain(unavailable).collect()
    }
}
