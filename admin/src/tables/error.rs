//! Why an operation on a table failed.

use siltlog_manifest::ManifestError;
use siltlog_reader::ReadError;
use siltlog_tables::TableError;

use crate::AdminError;

/// Why an operation on a table failed. With anything but [`AdminError::OutcomeUnknown`], nothing was changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TableAdminError {
    /// The request would be wrong in any store.
    #[error("{0}")]
    Invalid(String),
    #[error("there is no table {0:?}")]
    NoSuchTable(String),
    #[error("table {0:?} already exists")]
    TableExists(String),
    /// The request does not fit what the store or the table's location holds now.
    #[error("{0}")]
    Conflict(String),
    /// The topic's records or the table's files could not be read.
    #[error("{0}")]
    Unreadable(String),
    #[error(transparent)]
    Admin(#[from] AdminError),
}

impl From<ManifestError> for TableAdminError {
    fn from(error: ManifestError) -> Self {
        Self::Admin(error.into())
    }
}

impl From<ReadError> for TableAdminError {
    fn from(error: ReadError) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<TableError> for TableAdminError {
    fn from(error: TableError) -> Self {
        match error {
            TableError::Refused(why) => Self::Conflict(why),
            error => Self::Unreadable(error.to_string()),
        }
    }
}
