//! Why a pass of the compactor stopped early.

use siltlog_manifest::{ManifestError, SubmitError};
use siltlog_reader::ReadError;
use siltlog_store::StoreError;

/// A pass stopped early. What it had committed stands, and nothing has been lost.
#[derive(Debug, Clone, thiserror::Error)]
pub enum CompactError {
    #[error("other processes kept changing what the compactor was working on; run it again")]
    Conflict,
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error("a commit failed, and {0}")]
    Submit(#[from] SubmitError),
}
