//! Builds the next version of a table, and commits it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_export::table::VALUE;
use siltlog_guards::Guard;

use super::{CurrentVersion, Turn};
use crate::TableError;
use crate::contents::{CONTENTS_PROPERTY, TableContents, TableTotals};
use crate::iceberg::Operation;
use crate::identity::{IDENTITY_PROPERTY, TableIdentity};
use crate::storage::{Attempt, DROPPED_PROPERTY, DataFile, DeleteFile, ERASED_PROPERTY, TableChange};

/// A version that has not been committed yet.
pub(crate) struct Draft {
    pub attempt: Attempt,
    /// It is `None` if the version has no new snapshot.
    pub operation: Option<Operation>,
    pub identity: TableIdentity,
    pub contents: TableContents,
    pub added: Vec<DataFile>,
    /// The keys of the data files that go, together with their delete files.
    pub removed: BTreeSet<String>,
    /// The new delete files, by the keys of their data files.
    pub deletes: BTreeMap<String, DeleteFile>,
    /// How many rows are for new records, how many files were rewritten, and how many rows have expired or
    /// have been erased.
    pub new_rows: u64,
    pub rewritten_files: u64,
    pub expired_rows: u64,
    pub erased_rows: u64,
}

impl Turn<'_> {
    /// Begins a version that has what the current one has.
    pub fn draft(&self, operation: Option<Operation>) -> Draft {
        let current = self.cache.current.as_ref();
        Draft {
            attempt: Attempt::new(current.map(|current| &current.version), self.host()),
            operation,
            identity: match current {
                Some(current) => current.identity.clone(),
                None => TableIdentity::new(&self.table.definition, self.table.generation),
            },
            contents: current.map(|current| current.contents.clone()).unwrap_or_default(),
            added: Vec::new(),
            removed: BTreeSet::new(),
            deletes: BTreeMap::new(),
            new_rows: 0,
            rewritten_files: 0,
            expired_rows: 0,
            erased_rows: 0,
        }
    }

    /// Passes on the outcome of writing a draft's files. After a failure it deletes them, since they can now never be
    /// committed.
    pub async fn discard_on_error<T>(&self, draft: &Draft, outcome: Result<T, TableError>) -> Result<T, TableError> {
        if outcome.is_err()
            && let Err(error) = self.store.discard(&draft.attempt).await
        {
            tracing::debug!("a later sweep will clean up after this attempt: {error}");
        }
        outcome
    }

    /// Commits the draft, which becomes the current version.
    pub async fn commit(&mut self, mut draft: Draft) -> Result<(), TableError> {
        let (base, now) = (self.cache.current.clone(), self.host().now());
        draft.contents.upsert.deleted_raw_rows.retain(|name, _| !draft.removed.contains(&self.store.key(name)));
        let kept = base.iter().flat_map(|base| base.version.files()).filter(|file| !draft.removed.contains(&file.key));
        draft.contents.totals = self.totals(&draft, kept.chain(&draft.added));
        if draft.operation.is_some() {
            draft.contents.totals.committed_ms = now.stamp_ms;
        }
        let Draft { attempt, operation, identity, contents, added, removed, deletes, .. } = draft;
        let sizes = added.iter().map(|file| file.size_bytes).chain(deletes.values().map(|file| file.size_bytes));
        let (written_files, written_bytes) = (sizes.clone().count() as u64, sizes.sum::<u64>());
        let properties = [(IDENTITY_PROPERTY, to_json(&identity)), (CONTENTS_PROPERTY, to_json(&contents))];
        let dropped = identity.is_dropped.then(|| (DROPPED_PROPERTY, true.to_string()));
        // Any earlier snapshot may have rows of the erased keys, even if the current one had none.
        let erases = contents.erased != base.as_ref().map(|base| base.contents.erased).unwrap_or_default();
        let last_erased = base.as_ref().and_then(|base| base.version.stored.property(ERASED_PROPERTY));
        let erased = if erases { Some(attempt.version.to_string()) } else { last_erased.map(String::from) };
        let properties = properties.into_iter().chain(dropped).chain(erased.map(|version| (ERASED_PROPERTY, version)));
        let summary =
            [("siltlog.offsets", to_json(&contents.offsets)), ("siltlog.generation", to_json(&identity.generation))];
        let change = TableChange {
            operation,
            table_uuid: identity.uuid,
            partitioning: identity.kind.partitioning,
            schema: contents.columns.published_schema(identity.kind.order.is_some()),
            last_column_id: contents.columns.last_column_id,
            added,
            removed: removed.into_iter().collect(),
            deletes: deletes.into_iter().collect(),
            properties: properties.map(|(name, value)| (name.to_owned(), value)).collect(),
            summary: summary.map(|(name, value)| (name.to_owned(), value)).into(),
            now,
            snapshot_retention_ms: self.table.definition.settings.snapshot_retention_ms,
            forgets_snapshots: identity.is_dropped || erases && Guard::TableErasesSnapshots.is_on(),
        };
        let version = self.store.commit(base.as_ref().map(|base| &base.version), &attempt, change).await?;
        self.cache.current = Some(Arc::new(CurrentVersion { version, identity, contents }));
        let summary = &mut self.cache.summary;
        summary.commits += 1;
        summary.records += draft.new_rows;
        summary.written_files += written_files;
        summary.written_bytes += written_bytes;
        summary.rewritten_files += draft.rewritten_files;
        summary.expired_rows += draft.expired_rows;
        summary.erased_rows += draft.erased_rows;
        Ok(())
    }

    fn totals<'f>(&self, draft: &Draft, files: impl Iterator<Item = &'f DataFile>) -> TableTotals {
        let contents = &draft.contents;
        let mut totals = TableTotals { committed_ms: contents.totals.committed_ms, ..TableTotals::default() };
        for file in files {
            let deletes = draft.deletes.get(&file.key).or(file.deletes.as_ref());
            let rows = file.rows - deletes.map_or(0, |deletes| deletes.rows);
            let deleted_raw = contents.upsert.deleted_raw_rows.get(self.store.path(&file.key));
            let raw = contents.columns.value_count(file, VALUE).unwrap_or(0).saturating_sub(*deleted_raw.unwrap_or(&0));
            totals.rows += rows;
            totals.raw_records += raw.min(rows);
            totals.data_files += 1;
            totals.delete_files += u64::from(deletes.is_some());
            totals.bytes += file.size_bytes + deletes.map_or(0, |deletes| deletes.size_bytes);
        }
        totals
    }
}

fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("a table's properties are plain data")
}
