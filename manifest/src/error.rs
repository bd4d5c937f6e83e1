//! The errors of reading the chain and of submitting to it.

use siltlog_store::{OpenError, ProbeError, StoreError};

use crate::chain::keys;

/// The chain could not be read. Only a `Store` error may go away by itself.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ManifestError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{key} is corrupt: {why}; {}", remedy(key))]
    Corrupt { key: String, why: String },
    #[error("{key} is missing, though {proof}; {}", remedy(key))]
    Missing { key: String, proof: String },
    #[error("{key} was written by a newer Siltlog (it has {what}); upgrade this one")]
    Upgrade { key: String, what: String },
    #[error("{}", OpenError::NoStore(url.clone()))]
    NoStore { url: String },
    #[error("{0}")]
    Unusable(String),
}

/// Tells an operator what to do about the damaged or missing object at `key`.
fn remedy(key: &str) -> String {
    const RESTORE: &str = "restore it from a backup or an earlier version of the object";
    if keys::parse_checkpoint(key).or(keys::parse_spare(key)).is_some() {
        format!(
            "`siltlog verify --repair` writes it again from its other copy or from the commits; failing that, {RESTORE}"
        )
    } else if keys::parse_commit(key).is_some() {
        format!("{RESTORE}, or see what `siltlog verify --repair` can fix")
    } else if keys::parse_retired(key).is_some() {
        "create an empty object of that name".into()
    } else if key.ends_with('/') {
        "restore it from a backup, or use another --store for a new log".into()
    } else {
        RESTORE.into()
    }
}

impl From<OpenError> for ManifestError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::NoStore(url) => Self::NoStore { url },
            error => Self::Unusable(error.to_string()),
        }
    }
}

impl From<ProbeError> for ManifestError {
    fn from(error: ProbeError) -> Self {
        Self::Unusable(error.to_string())
    }
}

/// A submission got no outcome from the chain.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    /// The submission did not land and never will.
    #[error("nothing was stored: {0}")]
    NotStored(String),
    /// The submission may have landed, or may yet.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
}
