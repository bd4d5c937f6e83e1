//! Why a mirror stopped as a whole. A problem of one topic is in its report instead.

use siltlog_manifest::{ManifestError, SubmitError};
use siltlog_store::StoreError;

use crate::SourceError;

/// The mirror could not go on. What it had committed stands, and the next run continues from there.
#[derive(Debug, Clone, thiserror::Error)]
pub enum MirrorError {
    #[error("{pattern:?} is not a regular expression: {why}; to match any text, write .*")]
    InvalidPattern { pattern: String, why: String },
    #[error("{0}")]
    InvalidConfig(String),
    #[error("the source has no topic that matches {0:?}; a pattern is a regular expression for a whole name")]
    NoMatch(String),
    #[error("mirroring needs a newer format than the store has; run `siltlog upgrade`")]
    NeedsUpgrade,
    #[error("the source is this very store")]
    SourceIsStore,
    #[error("cannot read from the source: {0}")]
    Source(#[from] SourceError),
    #[error("cannot write to the store: {0}")]
    Store(String),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
}

impl From<StoreError> for MirrorError {
    fn from(error: StoreError) -> Self {
        Self::Store(error.to_string())
    }
}

impl From<SubmitError> for MirrorError {
    fn from(error: SubmitError) -> Self {
        Self::Store(error.to_string())
    }
}

impl MirrorError {
    pub(crate) fn outcome_unknown() -> Self {
        Self::Store("the outcome of a commit is unknown".into())
    }
}
