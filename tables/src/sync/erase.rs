//! Applies a topic's erasures to its table.
//!
//! One commit rewrites the files that have erased rows, and keeps no earlier snapshot. A sweep then deletes what those
//! snapshots had, and only then is the log told.
//!
//! Invariant: a turn adds records only to a table that has applied all the erasures in the turn's state. So no new row
//! takes a value from an erased one, and no erased tombstone keeps a later record from making a row.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_export::ExportError;
use siltlog_export::erasure::{ErasedKeys, ErasedRows, ErasureMark};
use siltlog_export::history::LogHistory;
use siltlog_export::scan::TopicScanner;
use siltlog_export::stored::StoredFile;
use siltlog_export::table::RowDecoding;
use siltlog_metadata::State;
use siltlog_metadata::tables::Table;
use siltlog_reader::{Progress, ReadError};
use siltlog_records::decode::SchemaCatalog;

use super::ingest::HISTORY_DIGESTS;
use super::{Draft, Turn};
use crate::TableError;
use crate::iceberg::Operation;
use crate::storage::DataFile;
use crate::upsert::DeletedRows;

/// Whether the table's topic has an erasure that the table has not reported.
pub(crate) fn has_pending_erasure(state: &State, table: &Table) -> bool {
    ErasureMark::latest(state, table.definition.topic).number > table.progress.erased_through
}

impl Turn<'_> {
    /// Removes all that the table has of erased records, and tells the log.
    pub(super) async fn erase(&mut self) -> Result<(), TableError> {
        let current = self.current();
        if current.version.is_unread() {
            return Ok(());
        }
        match self.apply_erasures().await {
            Err(error @ (TableError::LostRace | TableError::NeedsLargeLane)) => Err(error),
            // A rebuild keeps none of the files, so it is the way out if one of them is damaged.
            Err(error) if current.identity.generation < self.table.generation => {
                tracing::debug!("the erasure is left to the rebuild: {error}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn apply_erasures(&mut self) -> Result<(), TableError> {
        let latest = ErasureMark::latest(&self.state, self.table.definition.topic);
        if latest.number > 0 && self.current().contents.erased != latest {
            self.lane.admit_files(self.current().version.files().map(|file| file.size_bytes).sum())?;
            let mut draft = self.draft(None);
            let staged = self.stage_erasure(&mut draft).await;
            self.discard_on_error(&draft, staged).await?;
            self.commit(draft).await?;
        }
        self.finish_erasure().await
    }

    /// Deletes what the snapshots from before the last erasure had, and then tells the log. Each process does so once,
    /// since it may have written files with erased rows for a version that it lost.
    pub(super) async fn finish_erasure(&mut self) -> Result<(), TableError> {
        let latest = ErasureMark::latest(&self.state, self.table.definition.topic);
        if latest.number == 0 || self.current().contents.erased != latest || self.cache.swept_erasure == latest {
            return Ok(());
        }
        self.cache.upsert.clear();
        self.sweep().await?;
        if !has_pending_erasure(&self.state, &self.table) {
            self.cache.swept_erasure = latest;
            return Ok(());
        }
        // A sweep that has been overtaken leaves files to the later one, which may not have finished.
        if self.store.has_newer(&self.current().version).await? {
            return Err(TableError::LostRace);
        }
        self.cache.swept_erasure = latest;
        self.cache.sweeps_again = self.syncer.options.is_node;
        // The rest of the turn may be long, or may fail for a reason that has nothing to do with the erasure.
        self.syncer.report_progress(self.table.definition.id, self.cache, self.table.problem.clone()).await
    }

    async fn stage_erasure(&self, draft: &mut Draft) -> Result<(), TableError> {
        let (base, topic) = (self.current(), self.table.definition.topic);
        let on_progress = |progress: Progress| self.syncer.options.watcher.iter().for_each(|watcher| watcher(progress));
        let scanner =
            TopicScanner::new(&self.syncer.manifest, topic, self.state.clone(), self.lane.limits, &on_progress);
        let has_diverged = self.renew_history(&scanner, draft).await?;
        let keys = ErasedKeys {
            erasures: self.state.erasures(topic).expect("the topic has an erasure").clone(),
            catalog: self.catalog_of_keys().await,
            unbounded_after: has_diverged.then_some(base.contents.erased),
        };

        on_progress(Progress::Began { job: "removing erased rows", total_bytes: None });
        let (writer, deleted) = (self.file_writer(draft, RowDecoding::default())?, DeletedRows::default());
        // Rows that position deletes hide are found too, since their bytes are still in the file.
        let rewrite = async |file: &DataFile| {
            let stored = StoredFile::open_immutable(self.store.store(), &file.key).await?;
            let (erased, rows) = keys.find(self.host(), &stored).await?;
            if rows.count == 0 {
                return Ok::<_, TableError>((None, rows));
            }
            let removed = erased | &*deleted.of(&self.store, file).await?;
            if removed.len() < file.rows {
                writer.writer.copy_without(&stored, Arc::new(removed), file.period).await?;
            }
            Ok((Some(file.key.clone()), rows))
        };
        let (files, mut all) = (Vec::from_iter(base.version.files()), ErasedRows::default());
        let mut rewrites = futures_util::stream::iter(files).map(rewrite).buffered(self.lane.limits.workers);
        while let Some((key, rows)) = rewrites.try_next().await? {
            draft.removed.extend(key);
            all.merge(rows);
        }
        drop(rewrites);
        draft.added = writer.finish();
        (draft.erased_rows, draft.rewritten_files) = (all.count, draft.added.len() as u64);
        // Even if no file changes, there must be a new snapshot, whose manifests list no file that has been removed.
        draft.operation = Some(if all.count > 0 { Operation::Overwrite } else { Operation::Replace });
        draft.contents.erased = ErasureMark::latest(&self.state, topic);
        draft.contents.columns.forget(&all.field_stats);
        draft.contents.upsert.add_warnings(all.warning());
        draft.contents.upsert.erase(&self.store, &draft.attempt, &keys).await
    }

    /// Replaces the digests of the last records, which may be of erased ones. Returns whether the table has rows that
    /// the log lacks. Its digests then stay, or it would go on as if nothing were wrong.
    async fn renew_history(&self, scanner: &TopicScanner<'_>, draft: &mut Draft) -> Result<bool, TableError> {
        let checked = match self.state.any_topic(self.table.definition.topic) {
            Some(topic) => self.check_history(scanner, topic, &draft.contents).await,
            None => Ok(LogHistory::default()),
        };
        draft.contents.history = match checked {
            Ok(history) => history,
            Err(ExportError::HistoryDiverged { .. }) => return Ok(true),
            Err(ExportError::Read(ReadError::Damaged { .. })) => LogHistory::default(),
            Err(error) => return Err(error.into()),
        };
        draft.contents.history.truncate(HISTORY_DIGESTS);
        Ok(false)
    }

    /// The table's registry. If that cannot be used, this is one that always fails, and the erasure goes by the keys
    /// that the rows have decoded.
    async fn catalog_of_keys(&self) -> SchemaCatalog {
        let checked = async {
            let (decoding, declared) = (self.decoding()?, self.current().contents.columns.declared.clone());
            let catalog = decoding.catalog.clone().expect("a table decodes its records");
            self.host().offload(move || decoding.check_registry(&declared)).await?;
            Ok::<_, TableError>(catalog)
        };
        checked.await.unwrap_or_else(|error| {
            let why = error.to_string();
            SchemaCatalog::new(move |_| Err(why.clone()))
        })
    }
}
