//! Keeps a table quick to query and no larger than it has to be: it removes expired rows, merges small files, folds in
//! deletes and expires snapshots.

mod merge;
mod retention;

use self::merge::MergePolicy;
use crate::TableError;
use crate::iceberg::Operation;
use crate::storage::DataFile;
use crate::sync::{Draft, RewriteJob, Turn};
use crate::upsert::DeletedRows;

/// One commit of upkeep reads files of about one part in this many of a step's size, since they are compressed.
const STEP_SHARE: u64 = 8;

impl Turn<'_> {
    /// Makes one commit of whichever upkeep is most pressing. Returns false if none is due. While `has_backlog`, a
    /// command merges no more eagerly than a node does.
    pub(crate) async fn do_upkeep(&mut self, has_backlog: bool) -> Result<bool, TableError> {
        let (current, options) = (self.current(), &self.syncer.options);
        let (files, columns) = (Vec::from_iter(current.version.files()), &current.contents.columns);
        let settings = &self.table.definition.settings;
        let (mut dropped, mut jobs, mut operation) = (Vec::new(), Vec::new(), Operation::Overwrite);
        if let Some((retention_ms, cutoff_ms)) = settings.retention_ms.zip(self.retention_cutoff_ms()) {
            (dropped, jobs) = retention::plan(&files, columns, retention_ms, cutoff_ms);
        }
        if dropped.is_empty() && jobs.is_empty() {
            // Rows without a timestamp never expire, so they must not share files with rows that do.
            let is_exempt = |file: &DataFile| settings.retention_ms.is_some() && retention::is_undated(file, columns);
            let policy = MergePolicy {
                sizes: options.sizes,
                last_ingest_version: current.contents.last_ingest_version,
                expects_more: options.is_node || has_backlog,
            };
            (jobs, operation) = (policy.plan(&files, is_exempt), Operation::Replace);
        }
        let operation = match (dropped.is_empty(), jobs.is_empty()) {
            (_, false) => Some(operation),
            (false, true) => Some(Operation::Delete),
            _ if current
                .version
                .has_expired_snapshots(self.host().now().removal_ms, settings.snapshot_retention_ms) =>
            {
                None
            }
            _ => return Ok(false),
        };
        if self.lane.admit_files(keep_first(&mut jobs, options.sizes.step_bytes / STEP_SHARE)).is_err() {
            // Waiting for the lane would hold up the table's new records, so the upkeep is left to a later turn.
            let Some(lane) = self.syncer.lanes.try_large() else { return Ok(false) };
            self.lane = lane;
        }
        let mut draft = self.draft(operation);
        let staged = self.stage_upkeep(&dropped, &jobs, &mut draft).await;
        self.discard_on_error(&draft, staged).await?;
        self.commit(draft).await.map(|()| true)
    }

    /// The time before which rows have expired, if the table has a retention.
    pub(crate) fn retention_cutoff_ms(&self) -> Option<i64> {
        Some(self.host().now().removal_ms.saturating_sub(self.table.definition.settings.retention_ms?))
    }

    async fn stage_upkeep(
        &self,
        dropped: &[&DataFile],
        jobs: &[RewriteJob],
        draft: &mut Draft,
    ) -> Result<(), TableError> {
        if !jobs.is_empty() {
            let writer = self.file_writer(draft, self.decoding()?)?;
            writer.rewrite(jobs, &DeletedRows::default(), true).await?;
            draft.added = writer.finish();
        }
        let inputs = dropped.iter().copied().chain(jobs.iter().flat_map(|job| &job.files));
        let rows_before: u64 = inputs.filter(|file| draft.removed.insert(file.key.clone())).map(live_rows).sum();
        draft.expired_rows = rows_before - draft.added.iter().map(live_rows).sum::<u64>();
        assert!(draft.expired_rows == 0 || draft.operation != Some(Operation::Replace), "about to merge rows away");
        draft.rewritten_files = (draft.removed.len() - dropped.len()) as u64;
        Ok(())
    }
}

/// Keeps the first jobs, until they read `max_bytes`, and returns how much they read. Jobs that share a file stay
/// together, or the rows of the later ones would be lost.
fn keep_first(jobs: &mut Vec<RewriteJob>, max_bytes: u64) -> u64 {
    let (mut count, mut size_bytes) = (0, 0);
    for together in jobs.chunk_by(|a, b| a.files[0].key == b.files[0].key) {
        if size_bytes >= max_bytes.max(1) {
            break;
        }
        count += together.len();
        size_bytes += together.iter().flat_map(|job| &job.files).map(|file| file.size_bytes).sum::<u64>();
    }
    jobs.truncate(count);
    size_bytes
}

fn live_rows(file: &DataFile) -> u64 {
    file.rows - file.deletes.as_ref().map_or(0, |deletes| deletes.rows)
}
