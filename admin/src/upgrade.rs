//! Raises the store's format level.

use serde::Serialize;
use siltlog_metadata::{FormatLevel, Refusal, Request, State};

use crate::{Admin, AdminError, ExecutionMode};

/// The store's format level before and after an upgrade. The field names are part of the product's interface.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct UpgradeReport {
    pub from_level: FormatLevel,
    pub to_level: FormatLevel,
}

impl Admin {
    /// Raises the store to the newest level that this binary reads.
    pub async fn upgrade(&self, mode: ExecutionMode) -> Result<UpgradeReport, AdminError> {
        let (head, to_level) = (self.manifest.sync().await?, FormatLevel::NEWEST);
        let to_error = |refusal| match refusal {
            Refusal::WriterBehind => writers_behind(&self.manifest.snapshot(), to_level),
            _ => AdminError::outcome_unknown(),
        };
        self.run(&head, Request::RaiseFormatLevel(to_level.0), mode, to_error).await?;
        Ok(UpgradeReport { from_level: head.format_level(), to_level })
    }
}

fn writers_behind(state: &State, level: FormatLevel) -> AdminError {
    let addresses = state.writers_below(level).map(|writer| writer.kafka_address()).collect();
    AdminError::WritersBehind { level, addresses }
}
