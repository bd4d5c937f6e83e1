use serde::Serialize;

/// One line of the report.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Verdict,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&'static str")]
pub enum Verdict {
    Ok,
    Changed,
    /// The store has no such feature.
    Unsupported,
    /// It costs money, or could not be checked or set.
    Warning,
    /// Records would be lost or laid open, or the log cannot run.
    Danger,
}

impl Verdict {
    pub(crate) fn of(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check, status: self, detail: detail.into() }
    }
}

impl From<Verdict> for &'static str {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Ok => "ok",
            Verdict::Changed => "changed",
            Verdict::Unsupported => "unsupported",
            Verdict::Warning => "warning",
            Verdict::Danger => "danger",
        }
    }
}
