//! The changes to a table that exists. Each can remove rows, so each has a [preview](super::TablePreview).

use siltlog_metadata::tables::{AlterTable, DeleteTable, MAX_TABLES, MAX_TABLES_BYTES, RebuildTable, Table};
use siltlog_metadata::{Refusal, Request, State, TableId};

use super::{SettingsChange, TableAdminError};
use crate::{Admin, AdminError, ExecutionMode};

/// A change to a table. A caller previews it and then performs the same value. It names the table by its id, so that it
/// cannot fall on another table that has taken the name in between.
#[derive(Debug, Clone)]
pub enum TableOperation {
    Alter {
        table: TableId,
        change: SettingsChange,
    },
    /// Has the next sync replace all rows with what the topic still holds.
    Rebuild {
        table: TableId,
    },
    /// Deletes a table. The next sync removes its files, unless they are to be kept.
    Delete {
        table: TableId,
        keep_files: bool,
    },
}

impl TableOperation {
    /// The table in `state`, and the request that performs the operation on it.
    pub(super) fn plan<'a>(&self, state: &'a State) -> Result<(&'a Table, Request), TableAdminError> {
        let (Self::Alter { table: id, .. } | Self::Rebuild { table: id } | Self::Delete { table: id, .. }) = *self;
        let table = state.any_table(id).ok_or_else(|| TableAdminError::NoSuchTable(id.to_string()))?;
        let definition = &table.definition;
        let no_such_table = || TableAdminError::NoSuchTable(definition.name.clone());
        let request = match *self {
            // Keeping the files is the way out for a deleted table whose files cannot be removed.
            Self::Delete { keep_files, .. } if keep_files || !table.is_deleted => {
                Request::DeleteTable(DeleteTable { table: id, keep_files })
            }
            Self::Delete { .. } => return Err(no_such_table()),
            _ if table.is_deleted => return Err(no_such_table()),
            Self::Alter { ref change, .. } => {
                let based_on = definition.settings.clone();
                Request::AlterTable(AlterTable { table: id, settings: change.apply_to(&based_on)?, based_on })
            }
            Self::Rebuild { .. } if state.topic(definition.topic).is_none() => {
                return Err(TableAdminError::Conflict(format!(
                    "table {:?} cannot be rebuilt, because its topic was deleted",
                    definition.name
                )));
            }
            Self::Rebuild { .. } => Request::RebuildTable(RebuildTable { table: id }),
        };
        Ok((table, request))
    }
}

impl Admin {
    /// Records the operation in the state. The table's files change at its next sync.
    pub async fn perform_on_table(&self, operation: &TableOperation) -> Result<(), TableAdminError> {
        let head = self.manifest.sync().await?;
        let (table, request) = operation.plan(&head)?;
        self.run_on_table(&head, &table.definition.name, request).await
    }

    pub(super) async fn run_on_table(&self, head: &State, name: &str, request: Request) -> Result<(), TableAdminError> {
        let to_error = |refusal| match refusal {
            Refusal::NoSuchTable => TableAdminError::NoSuchTable(name.to_owned()),
            Refusal::TableExists => TableAdminError::TableExists(name.to_owned()),
            Refusal::TablesFull => TableAdminError::Conflict(format!(
                "a store holds at most {MAX_TABLES} tables, with {} MiB of definitions and offsets",
                MAX_TABLES_BYTES >> 20
            )),
            Refusal::TableLocationTaken => TableAdminError::Conflict("another table has taken the location".into()),
            Refusal::NoSuchTopic => TableAdminError::Conflict("the table's topic has been deleted".into()),
            Refusal::Changed => TableAdminError::Conflict("the table was altered meanwhile; try again".into()),
            Refusal::NeedsUpgrade => AdminError::NeedsUpgrade.into(),
            _ => AdminError::outcome_unknown().into(),
        };
        self.run(head, request, ExecutionMode::Commit, to_error).await
    }
}
