//! Applies a topic's erasures to a destination.
//!
//! That takes a run number of its own, before any new records are planned, so it is done even if the export is then
//! refused for a gap. The ledger is committed first and names the files. Publishing replaces them as it does for new
//! columns, so a paused process cannot put an erased row back.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::State;
use siltlog_reader::Progress;

use crate::destination::Attempt;
use crate::erasure::{ErasedKeys, ErasedRows, ErasureMark};
use crate::history::{self, LogHistory};
use crate::ledger::{LEDGER_FORMAT, Ledger};
use crate::plan::check_store_has_offsets;
use crate::publish::REWRITE_ROUNDS;
use crate::run::ExportRun;
use crate::scan::TopicScanner;
use crate::table::RowDecoding;
use crate::{ExportError, ExportSummary, RewriteCause, RewriteNotice};

impl ExportRun<'_> {
    /// Removes the rows that the erasures of `state` cover, and makes `last` the ledger that says so.
    pub async fn erase(
        &self,
        state: &Arc<State>,
        last: &mut Ledger,
        summary: &mut ExportSummary,
    ) -> Result<(), ExportError> {
        let Some(keys) = self.erased_keys(state) else { return Ok(()) };
        let (latest, partitioning) = (ErasureMark::latest(state, self.topic), last.origin.layout.partitioning);
        let listing_digest = self.destination.listing_digest(partitioning).await?;
        if (last.contents.erased, last.contents.erased_listing) == (latest, Some(listing_digest)) {
            return Ok(());
        }
        let scanner = TopicScanner::new(self.manifest, self.topic, state.clone(), self.limits, self.on_progress);
        check_store_has_offsets(scanner.topic_in(state)?, &last.contents.exported)?;
        // Scans leave erased records out, so this history has no digest of them.
        let history = history::check(&scanner, &self.destination, last, &last.contents.exported).await?;
        self.decoding().check_registry(&last.contents.declared)?;
        let (files, rows) = self.find_erased(&keys, &self.destination.data_files(partitioning).await?).await?;
        self.announce_erasure(&files, &rows, summary);
        if self.options.dry_run {
            return Ok(());
        }

        let (attempt, mut contents) = (self.new_attempt(last.run + 1), last.contents.clone());
        let is_format_1 = last.history == LogHistory::default();
        let may_have_traces = rows.count > 0 || contents.has_moved_values || is_format_1;
        contents.is_outdated |= self.options.latest_per_key && may_have_traces;
        (contents.erased, contents.erased_listing) = (latest, Some(listing_digest));
        // Publishing renews this digest, which would hide a file with old columns that has been put back.
        contents.listing_digest.take_if(|digest| *digest != listing_digest);
        contents.field_stats.iter_mut().for_each(|stats| drop(stats.forget(&rows.field_stats)));
        let mut ledger = Ledger {
            format: LEDGER_FORMAT,
            run: attempt.run,
            attempt: attempt.id.clone(),
            origin: last.origin.clone(),
            contents,
            history,
            files: Vec::new(),
            rewrites: Vec::new(),
            erasures: files.into_iter().map(|(key, _)| key).collect(),
            is_replacement: false,
            is_published: false,
        };
        self.commit(&mut ledger, &attempt, summary).await?;
        summary.warnings.extend(rows.warning());
        *last = ledger;
        Ok(())
    }

    /// Tells the caller of the files that an interrupted run has left with erased rows.
    pub async fn announce_unfinished_erasure(
        &self,
        ledger: &Ledger,
        summary: &mut ExportSummary,
    ) -> Result<(), ExportError> {
        if let Some(keys) = self.erased_keys(&self.manifest.snapshot()).filter(|_| !ledger.erasures.is_empty()) {
            let (files, rows) = self.find_erased(&keys, &ledger.erasures).await?;
            self.announce_erasure(&files, &rows, summary);
        }
        Ok(())
    }

    /// Replaces the files that `ledger` names, until none has an erased row. Each replacement is staged under `next`.
    pub async fn remove_erased(
        &self,
        ledger: &mut Ledger,
        next: &Attempt,
        summary: &mut ExportSummary,
    ) -> Result<(), ExportError> {
        if ledger.erasures.is_empty() {
            return Ok(());
        }
        let keys = self.erased_keys(&self.manifest.snapshot());
        let Some(keys) = keys.filter(|keys| ledger.contents.erased.is_in(&keys.erasures)) else {
            ledger.contents.erased = ErasureMark::default();
            let warning = "an interrupted run was applying an erasure that this store does not have, as after a \
                           restore, so some of its rows may remain; erase those keys again";
            summary.warnings.push(warning.into());
            return Ok(());
        };
        // An earlier run may have been given another registry, and this one would then miss keys.
        self.decoding().check_registry(&ledger.contents.declared)?;
        let writer = self.table_writer(&ledger.origin, next, Vec::new(), RowDecoding::default())?;
        // The replacement takes the old file's key, so its own period does not matter.
        let period = writer.partitioning().period(0);
        let replace = async |key: &str| {
            let Some(file) = self.destination.open(key).await? else { return Ok(0) };
            let (positions, rows) = keys.find(self.destination.host(), &file).await?;
            if rows.count > 0 {
                let staged = writer.copy_without(&file, Arc::new(positions), period).await?;
                self.destination.replace(next, &staged, key).await?;
            }
            Ok::<_, ExportError>(rows.count)
        };
        (self.on_progress)(Progress::Began { job: "removing erased rows", total_bytes: None });
        let (mut remaining, mut counted) = (ledger.erasures.clone(), BTreeSet::new());
        // A file is done only once it has been read again, since a store may report a replacement that did not happen.
        for _ in 0..REWRITE_ROUNDS {
            for key in std::mem::take(&mut remaining) {
                match replace(&key).await {
                    Ok(0) => continue,
                    Ok(rows) if counted.insert(key.clone()) => summary.record_erased(rows),
                    Ok(_) => {}
                    Err(ExportError::FileReplaced) => self.discard(next).await,
                    Err(error) => return Err(error),
                }
                remaining.push(key);
            }
            if remaining.is_empty() {
                return Ok(());
            }
        }
        Err(ExportError::Refused(format!("{} still has erased rows after it was rewritten; run again", remaining[0])))
    }

    fn erased_keys(&self, state: &State) -> Option<ErasedKeys> {
        let erasures = state.erasures(self.topic)?.clone();
        Some(ErasedKeys { erasures, catalog: self.catalog.clone(), unbounded_after: None })
    }

    /// Returns the files among `names` that have erased rows, with their sizes.
    async fn find_erased(
        &self,
        keys: &ErasedKeys,
        names: &[String],
    ) -> Result<(Vec<(String, u64)>, ErasedRows), ExportError> {
        (self.on_progress)(Progress::Began { job: "looking for erased rows", total_bytes: None });
        let search = async |name: &String| {
            let Some(file) = self.destination.open(name).await? else { return Ok((None, ErasedRows::default())) };
            let (_, rows) = keys.find(self.destination.host(), &file).await?;
            Ok::<_, ExportError>(((rows.count > 0).then(|| (name.clone(), file.size_bytes())), rows))
        };
        let mut searches = futures_util::stream::iter(names).map(search).buffered(self.limits.workers);
        let (mut files, mut all) = (Vec::new(), ErasedRows::default());
        while let Some((file, rows)) = searches.try_next().await? {
            files.extend(file);
            all.merge(rows);
        }
        Ok((files, all))
    }

    fn announce_erasure(&self, files: &[(String, u64)], rows: &ErasedRows, summary: &mut ExportSummary) {
        if !files.is_empty() {
            (self.on_rewrite)(&RewriteNotice::new(files, RewriteCause::Erasure { rows: rows.count }));
        }
        if self.options.dry_run {
            (summary.erased_files, summary.erased_rows) = (files.len() as u64, rows.count);
        }
    }
}
