//! Drives a run from reading the destination's newest ledger to committing the next, and retries when it is overtaken.

use std::sync::Arc;

use siltlog_manifest::Manifest;
use siltlog_metadata::{State, Topic, TopicId, TopicRef};
use siltlog_reader::{Progress, ReadError};
use siltlog_records::decode::SchemaCatalog;

use crate::destination::{Attempt, Destination};
use crate::erasure::ErasureMark;
use crate::history::LogHistory;
use crate::ledger::{ExportOrigin, LEDGER_FORMAT, Ledger, TableContents};
use crate::limits::ExportLimits;
use crate::plan::ExportPlan;
use crate::table::{Field, RowDecoding, TableEncoder, TableLayout, ValueMode, count_columns};
use crate::write::TableWriter;
use crate::{ExportError, ExportOptions, ExportSummary, RewriteNotice};

/// One invocation of the export. Its steps are in this file, `erase.rs`, `stage.rs` and `publish.rs`.
pub(crate) struct ExportRun<'a> {
    pub manifest: &'a Manifest,
    pub topic: TopicId,
    pub destination: Destination,
    pub options: &'a ExportOptions,
    pub limits: ExportLimits,
    pub catalog: SchemaCatalog,
    pub on_progress: &'a dyn Fn(Progress),
    pub on_rewrite: &'a dyn Fn(&RewriteNotice),
}

/// Another attempt that has written nothing for this long is presumed dead. If it is alive, it only has to start again.
pub const ABANDONED_AFTER_MS: i64 = 60 * 60 * 1000;
const MAX_ATTEMPTS: u32 = 20;

impl ExportRun<'_> {
    /// Exports, and then applies any erasure that has come meanwhile, since the new files may have its records.
    pub async fn run_with_retries(&self) -> Result<ExportSummary, ExportError> {
        let mut summary = ExportSummary::default();
        let applied = with_retries(async || self.attempt(&mut summary).await).await?;
        if !self.options.dry_run && ErasureMark::latest(&*self.manifest.sync().await?, self.topic) != applied {
            with_retries(async || self.catch_up(&mut summary).await).await?;
        }
        Ok(summary)
    }

    /// Finishes an interrupted run, and applies the topic's erasures. Returns the newest ledger, and the state.
    async fn catch_up(&self, summary: &mut ExportSummary) -> Result<(Option<Ledger>, Arc<State>), ExportError> {
        let newest = self.destination.newest_ledger().await?;
        // The state is read after the ledger, so that no other export's run can have gone beyond this state.
        let state = self.manifest.sync().await?;
        let Some(mut newest) = newest else { return Ok((None, state)) };
        let origin = self.origin(self.topic_in(&state)?, Some(&newest));
        if let Some(conflict) = newest.origin.conflict_with(&origin) {
            return Err(self.destination.refuse(conflict));
        }
        if !newest.is_published {
            self.finish_interrupted(&mut newest, summary).await?;
        }
        if newest.is_published {
            self.erase(&state, &mut newest, summary).await?;
        }
        Ok((Some(newest), state))
    }

    /// Makes one attempt at the next run, and returns the last erasure that it knew of. If it fails, `summary` has only
    /// what was done to catch up.
    async fn attempt(&self, summary: &mut ExportSummary) -> Result<ErasureMark, ExportError> {
        let (newest, state) = self.catch_up(summary).await?;
        let (topic, erased) = (self.topic_in(&state)?, ErasureMark::latest(&state, self.topic));
        if newest.as_ref().is_some_and(|newest| !newest.is_published) {
            // A dry run has left the last run unfinished, or else a later run has overtaken the one that this finished.
            return if self.options.dry_run { Ok(erased) } else { Err(ExportError::LostRace) };
        }
        let origin = self.origin(topic, newest.as_ref());
        let is_format_1 = newest.as_ref().is_some_and(|newest| newest.format < LEDGER_FORMAT);
        // Scans leave erased records out, so a new destination has nothing to remove.
        let empty = TableContents { erased, erased_listing: (erased.number > 0).then_some(0), ..Default::default() };
        let (last_run, before, history) =
            newest.map_or((0, empty, LogHistory::default()), |newest| (newest.run, newest.contents, newest.history));
        let staged_ms = if self.options.dry_run { None } else { self.destination.clean_up_staged(last_run).await? };
        let attempt = self.new_attempt(last_run + 1);
        // The ledger stores what a relative time meant, so a wrong clock would stay with the destination forever.
        let now = self.destination.host().now();
        let plan = ExportPlan::new(topic, self.options, &before, now.stamp_ms)?;
        let mut ledger = Ledger {
            format: LEDGER_FORMAT,
            run: attempt.run,
            attempt: attempt.id.clone(),
            origin,
            contents: before,
            history,
            files: Vec::new(),
            rewrites: Vec::new(),
            erasures: Vec::new(),
            is_replacement: false,
            is_published: false,
        };
        // Runs that are killed time after time must not fill the disk. Committing an empty run takes their number,
        // which lets their files be deleted.
        if staged_ms.is_some_and(|staged_ms| now.removal_ms.saturating_sub(staged_ms) > ABANDONED_AFTER_MS) {
            self.commit(&mut ledger, &attempt, summary).await?;
            return Err(ExportError::LostRace);
        }

        let mut added = summary.clone();
        let has_changed = match self.stage(state.clone(), plan, &mut ledger, &attempt, &mut added).await {
            Ok(has_changed) => has_changed,
            Err(error) => {
                self.discard(&attempt).await;
                return Err(self.attribute_to_race(error, last_run).await);
            }
        };
        // A run with nothing new still commits if files are staged, since taking the number is what makes it safe to
        // delete what a killed run staged for it.
        if (has_changed || staged_ms.is_some() || is_format_1) && !self.options.dry_run {
            self.commit(&mut ledger, &attempt, &mut added).await?;
        }
        added.columns = count_columns(ledger.contents.fields()) as u64;
        added.replaced = ledger.is_replacement && last_run > 0;
        *summary = added;
        Ok(erased)
    }

    fn topic_in<'s>(&self, state: &'s State) -> Result<&'s Topic, ReadError> {
        state.topic(self.topic).ok_or(ReadError::NoSuchTopic(TopicRef::Id(self.topic)))
    }

    pub fn new_attempt(&self, run: u64) -> Attempt {
        Attempt { run, id: format!("{:016x}", self.manifest.host().random() as u64) }
    }

    /// Makes the writer that stages files with these `fields` for `attempt`.
    pub fn table_writer(
        &self,
        origin: &ExportOrigin,
        attempt: &Attempt,
        fields: Vec<Field>,
        decoding: RowDecoding,
    ) -> Result<Arc<TableWriter>, ExportError> {
        let TableLayout { partitioning, ref prefix } = origin.layout;
        let target = Arc::new(self.destination.staging_area(attempt, partitioning));
        Ok(TableWriter::new(
            target,
            TableEncoder::new(origin.values, fields, prefix)?,
            decoding,
            partitioning,
            self.limits,
        ))
    }

    /// How records are decoded, before anything is known about change events.
    pub fn decoding(&self) -> RowDecoding {
        let catalog = (self.options.values == ValueMode::Auto).then(|| self.catalog.clone());
        RowDecoding { catalog, completion: None }
    }

    /// Describes the export that was requested. A layout option that was not given is taken from the newest ledger.
    fn origin(&self, topic: &Topic, newest: Option<&Ledger>) -> ExportOrigin {
        let ExportOptions { latest_per_key, values, partition, partitioning, ref prefix, .. } = *self.options;
        let (cluster, topic_id) = (self.manifest.cluster_id().to_string(), topic.id.to_string());
        let partition = partition.filter(|_| latest_per_key);
        let stored = newest.map(|newest| newest.origin.layout.clone()).unwrap_or_default();
        let layout = TableLayout {
            partitioning: partitioning.unwrap_or(stored.partitioning),
            prefix: prefix.clone().unwrap_or(stored.prefix),
        };
        ExportOrigin { cluster, topic_id, topic: topic.name.to_string(), latest_per_key, partition, values, layout }
    }
}

/// Makes attempts until one ends without being overtaken by key compaction or by another export.
async fn with_retries<T>(mut attempt: impl AsyncFnMut() -> Result<T, ExportError>) -> Result<T, ExportError> {
    for _ in 1..MAX_ATTEMPTS {
        match attempt().await {
            Err(ExportError::OvertakenByCompaction) => {
                tracing::info!("key compaction has passed this point; starting again")
            }
            Err(ExportError::LostRace | ExportError::FileReplaced) => {
                tracing::info!("the destination has moved on; starting again from there")
            }
            outcome => return outcome,
        }
    }
    attempt().await
}
