//! Adds a table's next records to it, and brings its files along if its columns change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_export::analysis::{self, Analysis};
use siltlog_export::coverage::Area;
use siltlog_export::scan::{PartitionScope, TopicScanner};
use siltlog_export::stored::StoredFile;
use siltlog_export::table::{PinCheck, REST, RowCounts, RowDecoding};
use siltlog_export::{ExportError, Period};
use siltlog_reader::Progress;

use super::plan::IngestPlan;
use super::{CurrentVersion, Draft, RewriteJob, Turn};
use crate::TableError;
use crate::columns::StaleFiles;
use crate::contents::TableContents;
use crate::iceberg::Operation;
use crate::storage::DataFile;
use crate::upsert::{UpsertChanges, UpsertStep};

/// How many digests of records a table keeps, by which it notices that the log has been restored from a backup.
pub(super) const HISTORY_DIGESTS: usize = 256;

impl Turn<'_> {
    /// Commits the next records, if `reads_records`, and any rebuild or change of pins. Returns whether records are
    /// left that were too many for one commit.
    pub(super) async fn ingest(&mut self, reads_records: bool) -> Result<bool, TableError> {
        loop {
            match self.ingest_step(reads_records).await {
                // How much memory a step's keys and large values take shows only once they have been read.
                Err(TableError::Export(ExportError::TooManyKeys | ExportError::TooManyIncompleteRows))
                    if self.step_offsets > 1 =>
                {
                    self.lane.admit_batches(u64::MAX)?;
                    self.cache.max_step_offsets = Some(self.step_offsets / 2);
                }
                Ok(false) => {
                    self.cache.max_step_offsets = None;
                    return Ok(false);
                }
                outcome => return outcome,
            }
        }
    }

    async fn ingest_step(&mut self, reads_records: bool) -> Result<bool, TableError> {
        let (base, state, syncer) = (self.current(), self.state.clone(), self.syncer);
        let on_progress = |progress: Progress| syncer.options.watcher.iter().for_each(|watcher| watcher(progress));
        let topic_id = self.table.definition.topic;
        let mut scanner = TopicScanner::new(&syncer.manifest, topic_id, state.clone(), self.lane.limits, &on_progress);
        let (topic, decoding) = (state.any_topic(topic_id), self.decoding()?);
        let mut draft = self.draft(None);
        let mut plan = self.plan(&scanner, topic, &decoding, &mut draft).await?;
        if !reads_records && !plan.is_rebuild {
            plan.areas.clear();
        }
        let has_backlog = self.cut_to_step(&mut scanner, &mut plan).await?;
        let is_unchanged = (0..).zip(&plan.areas).all(|(at, area)| area.offsets.end == base.contents.next_offset(at));
        if is_unchanged && !plan.is_rebuild && !plan.has_new_schema && self.pins()? == base.contents.columns.pins {
            return Ok(false);
        }
        let staged = self.stage(&scanner, &plan, decoding, &mut draft).await;
        self.discard_on_error(&draft, staged).await?;
        self.commit(draft).await?;
        self.cache.is_verified = true;
        Ok(has_backlog)
    }

    /// Writes the plan's files, and turns `draft` into the version that has them.
    async fn stage(
        &mut self,
        scanner: &TopicScanner<'_>,
        plan: &IngestPlan,
        plain: RowDecoding,
        draft: &mut Draft,
    ) -> Result<(), TableError> {
        let base = self.current();
        let files = Vec::from_iter(base.version.files().filter(|_| !plan.is_rebuild));
        let (declared, registry) = (draft.contents.columns.declared.clone(), plain.clone());
        self.host().offload(move || registry.check_registry(&declared)).await?;

        let mut changes = UpsertChanges { decoding: plain.clone(), ..UpsertChanges::default() };
        let mut scope = plan.scope();
        if let Some(order) = draft.identity.kind.order.filter(|_| !scope.is_empty()) {
            let step = UpsertStep { turn: self, scanner, files: &files, areas: &plan.areas, order };
            changes = step.run(&mut scope, &plain, draft).await?;
        }
        self.skip_expired(&mut scope);
        let scope: Arc<[PartitionScope]> = scope.into();
        let outdated = match plan.has_new_schema {
            true => self.decode_again(scanner, &files, &plain, &mut draft.contents).await?,
            false => BTreeSet::new(),
        };
        let (row_counts, stale) = self.choose_columns(scanner, &scope, &changes.decoding, &mut draft.contents).await?;

        let is_stale = |file: &&DataFile| match stale {
            _ if changes.edit.is_some() || outdated.contains(&file.key) => true,
            StaleFiles::All => true,
            StaleFiles::WithRest => base.contents.columns.value_count(file, REST) != Some(0),
            StaleFiles::None => false,
        };
        let stale_files = Vec::from_iter(files.iter().copied().filter(is_stale));
        self.lane.admit_files(stale_files.iter().map(|file| file.size_bytes).sum())?;
        let mut counts = self.rewrite_stale(scanner, &stale_files, &changes, plain, draft).await?;
        // Unless the columns have changed, these values have been counted before.
        counts.rest_counts.0.retain(|_, _| stale != StaleFiles::None);
        draft.contents.columns.add_counts(counts);
        self.write_deletes(&files, &changes.deleted, draft).await?;
        if !scope.is_empty() {
            let writer = self.file_writer(draft, changes.decoding.clone())?;
            let temp_dir = &self.syncer.options.temp_dir;
            let written = writer.writer.write(scanner, &scope, &mut |_, _| Ok(()), row_counts, temp_dir).await?;
            draft.added.extend(writer.finish());
            (draft.new_rows, draft.contents.last_ingest_version) = (written.counts.rows, draft.attempt.version);
            draft.contents.columns.add_counts(written.counts);
        }
        draft
            .contents
            .upsert
            .add_warnings(changes.decoding.completion.iter().flat_map(|completion| completion.warnings()));
        let only_appends = draft.removed.is_empty() && draft.deletes.is_empty();
        draft.operation = Some(if only_appends { Operation::Append } else { Operation::Overwrite });
        advance(scanner, plan, &base, &mut draft.contents).await
    }

    /// Leaves out the records that the table's own retention would remove at once. In an upsert table, such a
    /// record may only seem to be its key's latest, because a later one has expired.
    fn skip_expired(&self, scope: &mut [PartitionScope]) {
        let Some(cutoff_ms) = self.retention_cutoff_ms().filter(|cutoff_ms| *cutoff_ms > 0) else { return };
        for wanted in scope {
            let offsets = wanted.areas[0].offsets.clone();
            wanted.areas =
                [i64::MIN..0, cutoff_ms..i64::MAX].map(|times_ms| Area { offsets: offsets.clone(), times_ms }).into();
        }
    }

    /// Learns the types of the rows that stayed raw and can now be decoded, and returns the files that have any.
    async fn decode_again(
        &self,
        scanner: &TopicScanner<'_>,
        files: &[&DataFile],
        decoding: &RowDecoding,
        contents: &mut TableContents,
    ) -> Result<BTreeSet<String>, TableError> {
        self.lane.admit_files(files.iter().map(|file| file.size_bytes).sum())?;
        let mut stored = Analysis::new(PinCheck::default(), decoding.clone());
        stored.skips_plain_json = true;
        let open = async |key: &str| StoredFile::open_immutable(self.store.store(), key).await.map(Some);
        let keys = Vec::from_iter(files.iter().map(|file| file.key.clone()));
        let outdated = analysis::analyze_files(scanner, &keys, open, &mut stored).await?;
        contents.columns.add_stored(stored);
        Ok(outdated.into_iter().collect())
    }

    /// Gives the table the columns that it needs for the records of `scope`. Returns how many rows each period gets,
    /// and which of the earlier files do not fit the columns.
    async fn choose_columns(
        &self,
        scanner: &TopicScanner<'_>,
        scope: &Arc<[PartitionScope]>,
        decoding: &RowDecoding,
        contents: &mut TableContents,
    ) -> Result<(BTreeMap<Period, u64>, StaleFiles), TableError> {
        let (mut new, mut row_counts) = (Analysis::new(PinCheck::default(), decoding.clone()), BTreeMap::new());
        if !scope.is_empty() {
            let partitioning = self.current().identity.kind.partitioning;
            row_counts = analysis::analyze_log(scanner, scope, partitioning, Some(&mut new)).await?;
        }
        let stale =
            contents.columns.evolve(new, row_counts.values().sum(), self.pins()?, decoding.completion.as_deref());
        Ok((row_counts, stale))
    }

    async fn rewrite_stale(
        &self,
        scanner: &TopicScanner<'_>,
        files: &[&DataFile],
        changes: &UpsertChanges,
        decoding: RowDecoding,
        draft: &mut Draft,
    ) -> Result<RowCounts, TableError> {
        if files.is_empty() {
            return Ok(RowCounts::default());
        }
        (scanner.on_progress)(Progress::Began { job: "rewriting the earlier files", total_bytes: None });
        let job = |file: &&DataFile| RewriteJob { files: vec![DataFile::clone(file)], edit: changes.edit.clone() };
        let writer = self.file_writer(draft, decoding)?;
        let counts = writer.rewrite(&Vec::from_iter(files.iter().map(job)), &changes.deleted, false).await?;
        draft.added.extend(writer.finish());
        draft.removed.extend(files.iter().map(|file| file.key.clone()));
        draft.rewritten_files += files.len() as u64;
        Ok(counts)
    }
}

/// Moves `contents` to the ends of the plan, once its records have been read.
async fn advance(
    scanner: &TopicScanner<'_>,
    plan: &IngestPlan,
    base: &CurrentVersion,
    contents: &mut TableContents,
) -> Result<(), TableError> {
    if plan.areas.is_empty() {
        return Ok(());
    }
    // A trim during the passes may have taken records that one of them saw and another did not.
    let state = scanner.state.borrow().clone();
    let mut partitions = scanner.topic_in(&state).map_err(ExportError::from)?.partitions().zip(&plan.areas);
    if partitions.any(|((_, partition), area)| !area.is_empty() && partition.start_offset() > area.offsets.start) {
        return Err(TableError::LostRace);
    }
    // A rebuild for a late schema holds nothing back, so key compaction may have done the same.
    if plan.is_rebuild && !plan.was_compacted && scanner.is_compacted().map_err(ExportError::from)? {
        return Err(TableError::LostRace);
    }
    let missed = (0..).zip(&plan.areas).map(|(at, area)| area.offsets.start.count_since(contents.next_offset(at)));
    contents.missed_offsets += missed.sum::<u64>();
    contents.offsets = plan.areas.iter().map(|area| area.offsets.end).collect();
    let before = if plan.is_rebuild { &[][..] } else { &base.contents.offsets };
    contents.history = std::mem::take(&mut contents.history).advance(scanner, before, &contents.offsets).await?;
    contents.history.truncate(HISTORY_DIGESTS);
    Ok(())
}
