//! Why a backup or a restore stopped.

use siltlog_manifest::ManifestError;
use siltlog_reader::ReadError;
use siltlog_store::{Store, StoreError};

/// A run stopped. The backup's points are as they were, and a store that was being restored does not open.
#[derive(Debug, Clone, thiserror::Error)]
pub enum BackupError {
    /// A location cannot be used as it was asked to be.
    #[error("{0}")]
    Refused(String),
    /// An object of the store, or of the backup, is missing or fails its checksums.
    #[error("{key} in {url} is damaged: {why}")]
    Damaged { url: String, key: String, why: String },
    #[error("other processes kept changing the store or the backup; run the command again")]
    Conflict,
    #[error(transparent)]
    Read(ReadError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
}

impl BackupError {
    /// The error for the object that `store` reads as `key`.
    pub fn damaged(store: &Store, key: &str, why: impl ToString) -> Self {
        Self::Damaged { url: store.url().to_owned(), key: store.stored_key(key).into_owned(), why: why.to_string() }
    }

    pub(crate) fn missing(store: &Store, key: &str) -> Self {
        Self::damaged(store, key, "it is missing")
    }

    /// Converts a reader's error, whose advice is meant for a store and may not suit a backup.
    pub fn of_read(store: &Store, error: ReadError) -> Self {
        match error {
            ReadError::Damaged { key, why } => Self::damaged(store, &key, why),
            error => Self::Read(error),
        }
    }

    /// Converts the error from decoding one of a backup's envelopes.
    pub(crate) fn of_envelope(store: &Store, error: ManifestError) -> Self {
        match error {
            ManifestError::Corrupt { key, why } => Self::damaged(store, &key, why),
            error => error.into(),
        }
    }
}
