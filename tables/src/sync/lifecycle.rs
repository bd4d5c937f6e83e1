//! Begins, adopts, relocates, sweeps and removes a table.

use siltlog_export::erasure::ErasureMark;
use siltlog_export::{ABANDONED_AFTER_MS, Pins};
use siltlog_metadata::tables::PurgeTable;
use siltlog_metadata::{Request, TableId};
use tokio::time::Instant;

use super::{Draft, Turn};
use crate::columns::TableColumns;
use crate::contents::TableContents;
use crate::iceberg::Operation;
use crate::identity::{Ownership, TableIdentity, foreign_table, lost_files};
use crate::upsert::UpsertContents;
use crate::{TableError, TableSyncer};

impl Turn<'_> {
    /// Makes sure that the newest version is this table's, and points at this location.
    pub(super) async fn take_possession(&mut self) -> Result<(), TableError> {
        let (definition, generation) = (&self.table.definition, self.table.generation);
        let mut draft = self.draft(Some(Operation::Append));
        match self.ownership() {
            Ownership::Foreign => return Err(foreign_table(&self.store, definition)),
            // Beginning again would hide the loss of the rows whose records have left the topic.
            Ownership::Dropped if self.cache.reported_version > 0 && !self.table.progress.offsets.is_empty() => {
                return Err(lost_files(&self.store, definition));
            }
            Ownership::Dropped => {
                draft.identity = TableIdentity::new(definition, generation);
                draft.contents = self.first_contents(TableColumns::default())?;
            }
            Ownership::Predecessor => (draft.identity.table, draft.identity.generation) = (definition.id.into(), 0),
            // The log has been restored from a backup. A later rebuild must not be taken for one that has been done.
            Ownership::Own if draft.identity.generation > generation => draft.identity.generation = generation,
            // A rebuild keeps none of the files, which may be damaged.
            Ownership::Own if draft.identity.generation < generation => return Ok(()),
            Ownership::Own if self.current().version.stored.is_moved(&self.store) => {}
            Ownership::Own => return Ok(()),
        }
        self.commit(draft).await
    }

    /// The contents of a table that has read nothing, and begins where the topic now starts. Those of its columns that
    /// `earlier` has too keep their ids.
    pub(super) fn first_contents(&self, earlier: TableColumns) -> Result<TableContents, TableError> {
        let partitions =
            self.state.any_topic(self.table.definition.topic).into_iter().flat_map(|topic| topic.partitions());
        let offsets = Vec::from_iter(partitions.map(|(_, partition)| partition.start_offset()));
        Ok(TableContents {
            first_offsets: offsets.clone(),
            offsets,
            columns: TableColumns::first(self.pins()?, earlier),
            upsert: UpsertContents::new(self.host().random()),
            // Scans leave erased records out.
            erased: ErasureMark::latest(&self.state, self.table.definition.topic),
            ..TableContents::default()
        })
    }

    pub(super) fn pins(&self) -> Result<Pins, TableError> {
        match &self.table.definition.settings.pins[..] {
            "" => Ok(Pins::default()),
            pins => pins.parse().map_err(|error| TableError::Refused(format!("its --schema is invalid: {error}"))),
        }
    }

    /// Removes the files of a table that has been deleted, and then has the log forget it.
    pub(super) async fn remove(&mut self) -> Result<(), TableError> {
        let (definition, ownership) = (&self.table.definition, self.ownership());
        let is_dropped =
            self.cache.current.as_ref().is_some_and(|current| {
                current.identity.is_dropped && current.identity.table == u128::from(definition.id)
            });
        // A version is committed even where there is none, so that a paused process cannot begin the table afterwards.
        if ownership != Ownership::Foreign && !is_dropped {
            let mut draft = self.draft(Some(Operation::Delete));
            draft.identity =
                TableIdentity { is_dropped: true, ..TableIdentity::new(definition, self.table.generation) };
            self.remove_all_files(&mut draft);
            let columns = TableColumns::first(Pins::default(), draft.contents.columns);
            draft.contents = TableContents { columns, ..TableContents::default() };
            self.commit(draft).await?;
        }
        if ownership != Ownership::Foreign {
            self.cache.summary.deleted_files += self.store.sweep(&self.current().version, &[]).await?.deleted_files;
        }
        self.syncer.purge(self.table.definition.id).await
    }

    pub(super) fn remove_all_files(&self, draft: &mut Draft) {
        let files = self.cache.current.iter().flat_map(|current| current.version.files());
        draft.removed.extend(files.map(|file| file.key.clone()));
    }

    /// Deletes the files that no snapshot needs.
    pub(super) async fn sweep(&mut self) -> Result<(), TableError> {
        let (abandoned_ms, removal_ms) = (self.sweep_once().await?, self.host().now().removal_ms);
        // Taking the number that the dead attempts wrote for lets their files be deleted.
        if abandoned_ms.is_some_and(|ms| removal_ms.saturating_sub(ms) > ABANDONED_AFTER_MS) {
            self.commit(self.draft(Some(Operation::Append))).await?;
            self.sweep_once().await?;
        }
        Ok(())
    }

    async fn sweep_once(&mut self) -> Result<Option<i64>, TableError> {
        let current = self.current();
        let side_files = current.contents.upsert.deleted_keys.iter().map(|file| self.store.key(&file.name));
        let swept = self.store.sweep(&current.version, &Vec::from_iter(side_files)).await?;
        self.cache.summary.deleted_files += swept.deleted_files;
        self.cache.last_sweep = Some((Instant::now(), current.version.stored.version));
        self.cache.sweeps_again = false;
        Ok(swept.abandoned_ms)
    }

    pub(super) fn is_sweep_due(&self) -> bool {
        let (options, settings) = (&self.syncer.options, &self.table.definition.settings);
        self.cache.last_sweep.is_none_or(|(at, version)| {
            let elapsed = at.elapsed();
            let has_waited = elapsed >= options.sizes.sweep_interval
                || elapsed.as_millis() >= settings.snapshot_retention_ms.max(settings.every_ms) as u128;
            (self.cache.sweeps_again || version != self.current().version.stored.version)
                && (has_waited || !options.is_node)
        })
    }

    fn ownership(&self) -> Ownership {
        let current = self.cache.current.as_ref();
        current.map_or(Ownership::Dropped, |current| current.identity.ownership(&self.table.definition))
    }
}

impl TableSyncer {
    pub(super) async fn purge(&self, table: TableId) -> Result<(), TableError> {
        self.submit(Request::PurgeTable(PurgeTable { table })).await
    }
}
