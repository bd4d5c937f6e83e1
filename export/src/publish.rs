//! Takes a run from its commit to its end. Whoever finds a run that was killed on the way takes the same steps.

use std::collections::BTreeSet;
use std::sync::Arc;

use siltlog_reader::Progress;

use crate::destination::Attempt;
use crate::ledger::Ledger;
use crate::run::Run;
use crate::write::Outlet;
use crate::{Cause, ExportError, Rewrite, Summary};

/// A file is rewritten again if another run replaced it meanwhile, or if the store only said that it had.
const REWRITE_ROUNDS: u32 = 30;

impl Run<'_> {
    /// Commits the run, and publishes it.
    pub async fn commit(
        &self,
        ledger: &mut Ledger,
        attempt: &Attempt,
        summary: &mut Summary,
    ) -> Result<(), ExportError> {
        // After any other error the ledger may be there, and its files must stay.
        if let Err(error) = self.destination.commit(ledger).await {
            if matches!(error, ExportError::Outrun) {
                self.discard(attempt).await;
            }
            return Err(error);
        }
        match self.publish(ledger, summary).await {
            // A later run is made only once this one has been published, by whoever that was.
            Err(ExportError::Outrun) if self.destination.last_run().await? > ledger.run => Ok(()),
            outcome => outcome,
        }
    }

    /// Publishes a run that was interrupted.
    pub async fn finish(&self, ledger: &mut Ledger, summary: &mut Summary) -> Result<(), ExportError> {
        let (left, file_count) = (self.files_to_rewrite(ledger).await?, ledger.files.len() as u64);
        if !left.is_empty() {
            (self.announce)(&Rewrite::new(&left, Cause::Unfinished));
        }
        if self.options.dry_run {
            summary.note_due(&left);
            return Ok(());
        }
        self.publish(ledger, summary).await?;
        summary.finished_files += file_count;
        Ok(())
    }

    async fn publish(&self, ledger: &mut Ledger, summary: &mut Summary) -> Result<(), ExportError> {
        let next = self.new_attempt(ledger.run + 1);
        let steps = async {
            self.destination.fence(ledger).await?;
            // Earlier files come first: DuckDB casts all files to the first one's types, and would round the new values.
            self.rewrite(ledger, &next, summary).await?;
            (self.tell)(Progress::Began { job: "putting the files in place", total_bytes: None });
            if let Some(error) = self.destination.put_in_place(ledger).await? {
                summary.warnings.push(format!(
                    "the table was replaced file by file, so a query may have seen old and new rows together. To replace \
                     it at once, the destination must be no mount point, in a folder that can be written to ({error})"
                ));
            }
            self.destination.mark_published(ledger, &next).await?;
            Ok(self.destination.tidy(ledger.run).await.map(drop)?)
        };
        let Err(error) = steps.await else { return Ok(()) };
        self.discard(&next).await;
        Err(self.unless_outrun(error, ledger.run).await)
    }

    async fn rewrite(&self, ledger: &Ledger, next: &Attempt, summary: &mut Summary) -> Result<(), ExportError> {
        let mut left = self.files_to_rewrite(ledger).await?;
        if left.is_empty() {
            return Ok(());
        }
        let outlet = Arc::new(Outlet::new(self, &ledger.origin, next.clone(), ledger.contents.fields().to_vec())?);
        let mut counted = BTreeSet::new();
        for _ in 0..REWRITE_ROUNDS {
            let total_bytes = Some(left.iter().map(|(_, bytes)| bytes).sum());
            (self.tell)(Progress::Began { job: "rewriting the earlier files", total_bytes });
            for (key, bytes) in left {
                if let Some(file) = self.destination.open(&key).await?
                    && file.is_stale(ledger.contents.fields(), &ledger.rewrites)?
                {
                    match outlet.rewrite(&file).await {
                        Ok(counts) if counted.insert(key) => summary.note_rewritten(bytes, counts),
                        Ok(_) => {}
                        Err(ExportError::Replaced) => self.discard(next).await,
                        Err(error) => return Err(error),
                    }
                }
                (self.tell)(Progress::Advanced { bytes });
            }
            left = self.files_to_rewrite(ledger).await?;
            if left.is_empty() {
                return Ok(());
            }
        }
        Err(ExportError::Refused(format!("{} still has its old columns after it was rewritten; run again", left[0].0)))
    }

    async fn files_to_rewrite(&self, ledger: &Ledger) -> Result<Vec<(String, u64)>, ExportError> {
        self.destination.stale_files(&ledger.rewrites, ledger.contents.fields(), &ledger.rewrites).await
    }

    pub async fn discard(&self, attempt: &Attempt) {
        if let Err(error) = self.destination.discard(attempt).await {
            tracing::debug!("the next run will clean up after this one: {error}");
        }
    }

    /// A rival that has made a later run deletes what we were working on.
    pub async fn unless_outrun(&self, error: ExportError, run: u64) -> ExportError {
        let may_be_outrun = matches!(error, ExportError::Destination(_) | ExportError::Refused(_));
        if may_be_outrun && self.destination.last_run().await.is_ok_and(|last| last > run) {
            ExportError::Outrun
        } else {
            error
        }
    }
}
