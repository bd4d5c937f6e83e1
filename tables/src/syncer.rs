//! Brings a table up to date, one turn after another.

use serde::Serialize;
use siltlog_manifest::Manifest;
use siltlog_metadata::{Offset, TableId};
use siltlog_store::Backoff;

use crate::lanes::Lanes;
use crate::sync::{TableCache, TurnPlan, has_pending_erasure};
use crate::{SyncOptions, TableError};

/// Syncs the tables of one store.
pub struct TableSyncer {
    pub(crate) manifest: Manifest,
    pub(crate) options: SyncOptions,
    pub(crate) lanes: Lanes,
    /// The number by which the state names this node as a table's owner.
    pub(crate) id: u64,
}

/// What one process has committed to a table.
#[derive(Debug, Default, Clone, Serialize)]
pub struct SyncSummary {
    /// How many rows were written for new records.
    pub records: u64,
    pub commits: u64,
    /// The data and delete files that were written, for new records and for upkeep.
    pub written_files: u64,
    pub written_bytes: u64,
    /// The files that were replaced, to merge them, to fold in deletes, or to change their columns.
    pub rewritten_files: u64,
    pub expired_rows: u64,
    /// The rows of erased records that were removed, with those that had already been replaced.
    pub erased_rows: u64,
    /// The files that were deleted because no snapshot needs them.
    pub deleted_files: u64,
    /// The warnings that the table did not have before.
    pub warnings: Vec<String>,
}

/// How many turns in a row may be overtaken, while the table gets no further, before a sync gives up.
const MAX_LOST_TURNS: u32 = 20;
const MAX_LOST_UPKEEP_TURNS: u32 = 3;

impl TableSyncer {
    pub fn new(manifest: Manifest, options: SyncOptions) -> Self {
        let id = manifest.host().random() as u64;
        Self { lanes: Lanes::new(&options, manifest.store().is_directory()), manifest, options, id }
    }

    /// Adds the records that the topic has now, and does all the upkeep that is due. For a table that has been deleted,
    /// it removes the files. A failure is also reported to the log, as the table's problem.
    pub async fn sync(&self, id: TableId) -> Result<SyncSummary, TableError> {
        let mut cache = TableCache::default();
        let outcome = self.catch_up(id, &mut cache).await;
        if let Err(error) = &outcome
            && !matches!(error, TableError::LostRace)
            && let Err(error) = self.report_progress(id, &cache, Some(error.to_string())).await
        {
            tracing::debug!("cannot record the table's problem: {error}");
        }
        outcome?;
        let mut warnings = cache.current.map(|current| current.contents.warnings()).unwrap_or_default();
        warnings.retain(|warning| !cache.first_warnings.iter().flatten().any(|known| known == warning));
        Ok(SyncSummary { warnings, ..cache.summary })
    }

    fn has_pending_erasure(&self, id: TableId) -> bool {
        let state = self.manifest.snapshot();
        state.any_table(id).is_some_and(|table| has_pending_erasure(&state, table))
    }

    async fn catch_up(&self, id: TableId, cache: &mut TableCache) -> Result<(), TableError> {
        let state = self.manifest.sync().await?;
        let topic = state.any_table(id).and_then(|table| state.any_topic(table.definition.topic));
        let partitions = topic.into_iter().flat_map(|topic| topic.partitions());
        let ends: Vec<Offset> = partitions.map(|(_, partition)| partition.stable_offset()).collect();
        drop(state);
        let mut lost_turns = Backoff::default();
        loop {
            let read = cache.offsets().to_vec();
            let is_behind = (0..).zip(&ends).any(|(at, end)| read.get(at).copied().unwrap_or(Offset::ZERO) < *end);
            match self.take_turn(id, cache, TurnPlan { reads_records: is_behind }).await {
                Ok(outcome) if outcome.has_upkeep || outcome.has_backlog => lost_turns = Backoff::default(),
                Ok(_) => return Ok(()),
                Err(TableError::LostRace) if is_behind && cache.offsets() != read => lost_turns = Backoff::default(),
                // The records are there, and whoever keeps winning does the upkeep too.
                Err(TableError::LostRace)
                    if !is_behind
                        && cache.is_verified
                        && lost_turns.attempts() >= MAX_LOST_UPKEEP_TURNS
                        && !self.has_pending_erasure(id) =>
                {
                    return Ok(());
                }
                Err(TableError::LostRace) if lost_turns.attempts() < MAX_LOST_TURNS => {
                    lost_turns.pause(self.manifest.host()).await
                }
                Err(error) => return Err(error),
            }
        }
    }
}
