//! The ways in which keeping or reading a table fails.

use std::fmt::Display;

use siltlog_export::ExportError;
use siltlog_manifest::{ManifestError, SubmitError};
use siltlog_store::StoreError;

/// Why an operation on a table failed. After any of these errors the table is whole, at some committed version.
#[derive(Debug, thiserror::Error)]
pub enum TableError {
    /// A request failed. If it was a commit, the version may have landed, or may land later.
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Export(#[from] ExportError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// The table has a newer version than the one that the work began from. The work starts again from that one.
    #[error("other processes kept committing to the table first")]
    LostRace,
    #[error(transparent)]
    Submit(#[from] SubmitError),
    /// The work is too long for a small lane, and is begun again in the large one. No caller sees this.
    #[error("the work needs more memory")]
    NeedsLargeLane,
    #[error("{key} is damaged: {why}; restore it from a backup or an earlier version of the object")]
    Damaged { key: String, why: String },
    /// A version refers to a file that is not there. That is damage only if the version is still the newest.
    #[error("{key} is missing; restore it from a backup or an earlier version of the object")]
    Missing { key: String },
    /// The table lies outside the store, in a directory that does not exist.
    #[error("the table's directory, {0}, does not exist")]
    NoDirectory(String),
    #[error("{0}")]
    Refused(String),
}

impl TableError {
    pub(crate) fn damaged(key: &str, why: impl Display) -> Self {
        Self::Damaged { key: key.to_owned(), why: why.to_string() }
    }
}
