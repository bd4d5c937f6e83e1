//! Moves a committed run's files into place, and replaces files that are already there.

use siltlog_store::StoreError;

use super::keys::{self, PUBLISHED_FOLDER, ledger_key, run_of_file, staged_key};
use super::{Attempt, Destination};
use crate::ExportError;
use crate::ledger::Ledger;

/// The steps of publishing a run, in the order in which they are taken. Any number of processes may take them
/// concurrently, and may repeat them.
impl Destination {
    /// Stops any process that is still publishing an earlier run from replacing a file: see [`Self::replace`].
    pub(crate) async fn fence(&self, ledger: &Ledger) -> Result<(), StoreError> {
        self.store.ensure_durable(&ledger_key(ledger.run)).await?;
        let (run, own_prefix) = (ledger.run, Attempt { run: ledger.run, id: ledger.attempt.clone() }.prefix());
        self.delete_staged(move |key| {
            run_of_file(key).is_some_and(|staged| staged <= run) && !key.contains(&own_prefix)
        })
        .await?;
        // An engine that reads the previous run's published ledger first would take its columns for the table's.
        let mut earlier = self.store.list(PUBLISHED_FOLDER, "").await?;
        earlier.retain(|key| keys::run_of_published(key).is_some_and(|earlier| earlier < run));
        self.store.delete(&earlier).await
    }

    /// Moves the file that `attempt` has staged for `staged` to `key`, unless the attempt's run number has been
    /// committed.
    ///
    /// The run with that number deletes what was staged for it before it touches any file. So a process that pauses
    /// here cannot put an older file over that run's: either it sees the run's ledger, or it finds nothing left to
    /// move.
    pub(crate) async fn replace(&self, attempt: &Attempt, staged: &str, key: &str) -> Result<(), ExportError> {
        if self.store.exists(&ledger_key(attempt.run)).await? {
            return Err(ExportError::LostRace);
        }
        match self.store.rename_all(vec![(staged_key(staged), key.to_owned())]).await?.is_empty() {
            true => Ok(()),
            false => Err(ExportError::LostRace),
        }
    }

    /// Renames the run's staged files to their final keys, and deletes the files of a table that they replace. Returns
    /// the error that kept a table in a directory from being replaced atomically, if there was one.
    pub(crate) async fn put_in_place(&self, ledger: &Ledger) -> Result<Option<std::io::Error>, ExportError> {
        let moves = Vec::from_iter(ledger.files.iter().map(|key| (staged_key(key), key.clone())));
        let (run, partitioning) = (ledger.run, ledger.origin.layout.partitioning);
        let is_replaced = move |key: &str| keys::is_data_file(key, partitioning) && run_of_file(key) < Some(run);
        let mut swap_error = None;
        if let Some(directory) = self.directory.clone().filter(|_| ledger.is_replacement) {
            let moves = moves.clone();
            swap_error = self.store.host().offload(move || directory.replace_files(&moves, is_replaced)).await.err();
        }
        if let Some(lost) = self.store.rename_all(moves).await?.first() {
            return Err(self.refuse(format_args!("an unfinished export whose file {lost} has been deleted")));
        }
        if ledger.is_replacement {
            let mut replaced = self.store.list("", "").await?;
            replaced.retain(|key| is_replaced(key));
            self.store.delete(&replaced).await?;
            self.store.clear_staging("", move |key, _| partitioning.depth_of(key).is_some()).await?;
        }
        Ok(swap_error)
    }

    /// Copies the ledger into a Parquet file and empties its JSON. That leaves only Parquet files and empty files,
    /// which matters because Polars reads every other file under a folder as data. `next` is an attempt at the
    /// following run.
    pub(crate) async fn mark_published(&self, ledger: &mut Ledger, next: &Attempt) -> Result<(), ExportError> {
        ledger.is_published = true;
        ledger.rewrites.clear();
        ledger.erasures.clear();
        let partitioning = ledger.origin.layout.partitioning;
        let digests = [&mut ledger.contents.listing_digest, &mut ledger.contents.erased_listing];
        if digests.iter().any(|digest| digest.is_some()) {
            let listed = self.listing_digest(partitioning).await?;
            digests.into_iter().flatten().for_each(|digest| *digest = listed);
        }
        let staged = next.file_key(partitioning, partitioning.period(0), 0);
        self.store.upload(&staged_key(&staged), &[ledger.to_parquet()?]).await?;
        self.replace(next, &staged, &keys::published_key(ledger.run, partitioning)).await?;
        // The previous run may have been of format 1, which leaves its ledger as JSON.
        for run in (ledger.run - 1).max(1)..=ledger.run {
            self.store.upload(&ledger_key(run), &[]).await?;
        }
        Ok(())
    }
}
