//! Commits a run and publishes it, which means rewriting earlier files and moving the new ones into place. A process
//! that finds a run which was killed after its commit takes the same steps.

use std::collections::BTreeSet;
use std::sync::Arc;

use siltlog_reader::Progress;

use crate::destination::Attempt;
use crate::ledger::Ledger;
use crate::run::ExportRun;
use crate::stored::StoredFile;
use crate::table::RowCounts;
use crate::write::{RewriteInput, RewriteOptions, TableWriter};
use crate::{ExportError, ExportSummary, RewriteCause, RewriteNotice};

/// How often the files are checked and rewritten before the run gives up. A file needs another round if another run
/// replaced it meanwhile, or if the store reported a replacement that did not happen.
pub(crate) const REWRITE_ROUNDS: u32 = 30;

impl ExportRun<'_> {
    /// Commits the run, and publishes it.
    pub async fn commit(
        &self,
        ledger: &mut Ledger,
        attempt: &Attempt,
        summary: &mut ExportSummary,
    ) -> Result<(), ExportError> {
        // The staged files are deleted only if another attempt won. After any other error the ledger may exist, and its
        // files must stay.
        if let Err(error) = self.destination.commit(ledger).await {
            if matches!(error, ExportError::LostRace) {
                self.discard(attempt).await;
            }
            return Err(error);
        }
        match self.publish(ledger, summary).await {
            // A later run is committed only after this one has been published, so another process has done that.
            Err(ExportError::LostRace) if self.destination.last_run().await? > ledger.run => Ok(()),
            outcome => outcome,
        }
    }

    /// Publishes a run that was committed and then interrupted. A dry run only reports the rewrites that are left.
    pub async fn finish_interrupted(
        &self,
        ledger: &mut Ledger,
        summary: &mut ExportSummary,
    ) -> Result<(), ExportError> {
        let (remaining, file_count) = (self.files_to_rewrite(ledger).await?, ledger.files.len() as u64);
        let rewrite = RewriteNotice::new(&remaining, RewriteCause::Unfinished);
        if !remaining.is_empty() {
            (self.on_rewrite)(&rewrite);
        }
        self.announce_unfinished_erasure(ledger, summary).await?;
        if self.options.dry_run {
            summary.record_dry_run(&rewrite);
            return Ok(());
        }
        self.publish(ledger, summary).await?;
        summary.finished_files += file_count;
        Ok(())
    }

    async fn publish(&self, ledger: &mut Ledger, summary: &mut ExportSummary) -> Result<(), ExportError> {
        let next = self.new_attempt(ledger.run + 1);
        let steps = async {
            self.destination.fence(ledger).await?;
            self.remove_erased(ledger, &next, summary).await?;
            // Earlier files are rewritten first: DuckDB casts all files to the first file's types, and would round the
            // new values.
            self.rewrite(ledger, &next, summary).await?;
            (self.on_progress)(Progress::Began { job: "putting the files in place", total_bytes: None });
            if let Some(error) = self.destination.put_in_place(ledger).await? {
                summary.warnings.push(format!(
                    "the table was replaced file by file, so a query may have seen old and new rows together. To replace \
                     it at once, the destination must be no mount point, in a folder that can be written to ({error})"
                ));
            }
            self.destination.mark_published(ledger, &next).await?;
            Ok(self.destination.clean_up_staged(ledger.run).await.map(drop)?)
        };
        let Err(error) = steps.await else { return Ok(()) };
        self.discard(&next).await;
        Err(self.attribute_to_race(error, ledger.run).await)
    }

    /// Rewrites the files that `ledger` names, until all have its columns. Each replacement is staged under `next`.
    async fn rewrite(&self, ledger: &Ledger, next: &Attempt, summary: &mut ExportSummary) -> Result<(), ExportError> {
        let mut remaining = self.files_to_rewrite(ledger).await?;
        if remaining.is_empty() {
            return Ok(());
        }
        let table = self.table_writer(&ledger.origin, next, ledger.contents.fields().to_vec(), self.decoding())?;
        let mut counted = BTreeSet::new();
        for _ in 0..REWRITE_ROUNDS {
            let total_bytes = Some(remaining.iter().map(|(_, bytes)| bytes).sum());
            (self.on_progress)(Progress::Began { job: "rewriting the earlier files", total_bytes });
            for (key, bytes) in remaining {
                if let Some(file) = self.destination.open(&key).await?
                    && file.is_stale(ledger.contents.fields(), &ledger.rewrites, ledger.run)?
                {
                    match self.replace(&table, file, next).await {
                        Ok(counts) if counted.insert(key) => summary.record_rewritten(bytes, counts),
                        Ok(_) => {}
                        Err(ExportError::FileReplaced) => self.discard(next).await,
                        Err(error) => return Err(error),
                    }
                }
                (self.on_progress)(Progress::Advanced { bytes });
            }
            remaining = self.files_to_rewrite(ledger).await?;
            if remaining.is_empty() {
                return Ok(());
            }
        }
        Err(ExportError::Refused(format!(
            "{} still has its old columns after it was rewritten; run again",
            remaining[0].0
        )))
    }

    /// Replaces `file` atomically with one that has the same records in the same order, and the writer's columns.
    async fn replace(
        &self,
        writer: &Arc<TableWriter>,
        file: StoredFile,
        attempt: &Attempt,
    ) -> Result<RowCounts, ExportError> {
        // The replacement takes the old file's key, so its own period does not matter.
        let (key, period, workers) = (file.key.clone(), writer.partitioning().period(0), self.limits.workers);
        let options = RewriteOptions { period, edit: None, copies_row_groups: false, workers };
        let written = writer.rewrite(&[RewriteInput { file, skipped: Arc::default() }], &options).await?;
        self.destination.replace(attempt, &written.files[0], &key).await?;
        Ok(written.counts)
    }

    async fn files_to_rewrite(&self, ledger: &Ledger) -> Result<Vec<(String, u64)>, ExportError> {
        self.destination.stale_files(&ledger.rewrites, ledger.contents.fields(), &ledger.rewrites, ledger.run).await
    }

    /// Deletes what `attempt` has staged. A failure is only logged, since the next run cleans up too.
    pub async fn discard(&self, attempt: &Attempt) {
        if let Err(error) = self.destination.discard(attempt).await {
            tracing::debug!("the next run will clean up after this one: {error}");
        }
    }

    /// Turns `error` into [`ExportError::LostRace`] if a run after `run` has been committed. That run deletes the files
    /// that we were working on, which explains the error.
    pub async fn attribute_to_race(&self, error: ExportError, run: u64) -> ExportError {
        let may_have_lost_race = matches!(error, ExportError::Destination(_) | ExportError::Refused(_));
        if may_have_lost_race && self.destination.last_run().await.is_ok_and(|last| last > run) {
            ExportError::LostRace
        } else {
            error
        }
    }
}
