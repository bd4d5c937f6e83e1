//! The report of `init`: one finding for each check.

use serde::Serialize;

/// One line of the report.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The name of the check.
    pub check: &'static str,
    pub status: CheckStatus,
    pub detail: String,
}

/// The outcome of one check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&'static str")]
pub enum CheckStatus {
    /// Nothing needs to change.
    Ok,
    /// `init` has made a change.
    Changed,
    /// The store has no such feature.
    Unsupported,
    /// The setting costs money, or could not be checked or set.
    Warning,
    /// Records would be lost or exposed, or the log cannot run.
    Danger,
}

impl CheckStatus {
    pub(crate) fn finding(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check, status: self, detail: detail.into() }
    }
}

impl From<CheckStatus> for &'static str {
    fn from(status: CheckStatus) -> Self {
        match status {
            CheckStatus::Ok => "ok",
            CheckStatus::Changed => "changed",
            CheckStatus::Unsupported => "unsupported",
            CheckStatus::Warning => "warning",
            CheckStatus::Danger => "danger",
        }
    }
}
