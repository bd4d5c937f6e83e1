//! Answers questions about a table from its newest metadata. Nothing here writes.

use siltlog_metadata::tables::{Table, TableDefinition, TableProgress};
use siltlog_metadata::{Offset, TableId};
use siltlog_store::{Access, Store};

use crate::contents::TableContents;
use crate::identity::{Ownership, TableIdentity, TableKind, foreign_table, lost_files, open_location};
use crate::{StoredMetadata, TableError, TableStore};

/// What a table's newest metadata says.
#[derive(Debug, Default, Clone)]
pub struct TableReport {
    pub location: String,
    /// It is `None` before the table's first commit, and in a moved store until the table has been pointed there.
    pub metadata_location: Option<String>,
    pub progress: TableProgress,
    /// Each column's name and type.
    pub columns: Vec<(String, String)>,
    pub snapshots: usize,
    pub warnings: Vec<String>,
    pub keyless_records: u64,
    /// Where each partition started when the table began.
    pub first_offsets: Vec<Offset>,
}

pub async fn report(log: &Store, table: &Table, instance_credentials: bool) -> Result<TableReport, TableError> {
    let store = open_location(log, &table.definition, Access::Read, instance_credentials).await?;
    let location = store.url().to_owned();
    let Some(stored) = newest_of(&store, table).await? else {
        return Ok(TableReport { location, ..TableReport::default() });
    };
    let (contents, is_moved) = (TableContents::of(&stored)?, stored.is_moved(&store));
    let mut warnings = contents.warnings();
    warnings.extend(is_moved.then(|| MOVED.into()));
    Ok(TableReport {
        location,
        progress: contents.progress(stored.version, table.progress.erased_through),
        columns: contents.columns.published_schema(table.definition.is_upsert).columns(),
        snapshots: stored.metadata.listed_count(),
        warnings,
        keyless_records: contents.upsert.keyless_records,
        first_offsets: contents.first_offsets,
        metadata_location: (!is_moved).then_some(stored.url),
    })
}

const MOVED: &str = "the table has been moved or copied, and still points at its old place until it is next synced";

/// The metadata that a catalog hands out, or `None` before the table's first commit.
pub async fn published(
    log: &Store,
    table: &Table,
    instance_credentials: bool,
) -> Result<Option<StoredMetadata>, TableError> {
    let store = open_location(log, &table.definition, Access::Read, instance_credentials).await?;
    match newest_of(&store, table).await? {
        // A query would read the original's files.
        Some(stored) if stored.is_moved(&store) => Err(TableError::Refused(MOVED.into())),
        found => Ok(found),
    }
}

/// Checks that a new table may lie at its location. Returns the table whose files are there for it to adopt, if any.
pub async fn check_location(
    log: &Store,
    definition: &TableDefinition,
    instance_credentials: bool,
) -> Result<Option<TableId>, TableError> {
    let store = open_location(log, definition, Access::Create, instance_credentials).await?;
    let refuse = |what: &str| {
        let advice = "remove them, or choose another --name or --to";
        Err(TableError::Refused(format!("{} holds {what}; {advice}", store.url())))
    };
    let Some(stored) = store.newest(0).await? else {
        return if store.is_vacant().await? { Ok(None) } else { refuse("files that are no Siltlog table") };
    };
    let (found, wanted) = (TableIdentity::of(&stored)?, TableKind::of(definition));
    match found.kind {
        _ if found.is_dropped => Ok(None),
        kind if kind == wanted => Ok(Some(found.table.into())),
        kind if kind.topic != wanted.topic => refuse("the files of a table of another topic"),
        _ => refuse("the files of a table with another --upsert, --order-by or --partition-by"),
    }
}

async fn newest_of(store: &TableStore, table: &Table) -> Result<Option<StoredMetadata>, TableError> {
    let stored = store.newest(table.progress.version).await?;
    match stored.as_ref().map(TableIdentity::of).transpose()?.map(|identity| identity.ownership(&table.definition)) {
        Some(Ownership::Own | Ownership::Predecessor) => Ok(stored),
        Some(Ownership::Foreign) => Err(foreign_table(store, &table.definition)),
        // A preview would otherwise say that a rebuild loses nothing, on a host where the table's volume is not
        // mounted.
        Some(Ownership::Dropped) | None if table.progress.version > 0 => Err(lost_files(store, &table.definition)),
        Some(Ownership::Dropped) | None => Ok(None),
    }
}
