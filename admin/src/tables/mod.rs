//! Creates, describes, alters, rebuilds and deletes Iceberg tables.
//!
//! Invariant: nothing here writes a table's files. An operation only changes the table's definition in the state, and
//! the next sync, by a command or a compactor, carries it out.

mod create;
mod describe;
mod error;
mod lag;
mod location;
mod operation;
mod preview;
mod queries;
mod settings;

pub use create::{NewTable, TableOrder, TablePeriod};
pub use describe::{ColumnReport, TableDescription, TablePartitionReport, TableSummary};
pub use error::TableAdminError;
pub use operation::TableOperation;
pub use preview::TablePreview;
pub use queries::{QueryExample, TableAccess, query_examples};
pub use settings::SettingsChange;
use siltlog_metadata::State;
use siltlog_metadata::tables::Table;

/// Finds a table that has not been deleted.
pub fn find_table<'a>(state: &'a State, name: &str) -> Result<&'a Table, TableAdminError> {
    state.table(name).ok_or_else(|| TableAdminError::NoSuchTable(name.to_owned()))
}
