//! Writes runs into sealed segments, and commits them.

use std::time::Duration;

use siltlog_compactor::{ImportedRun, ImportedSegments};
use siltlog_metadata::mirrors::{AppendMirrored, Mirrored, MirroredRun};
use siltlog_metadata::{BlockTableBuilder, Refusal, Request, State};

use crate::retry::Retry;
use crate::run::Run;
use crate::{Mirror, MirrorError};

pub(crate) const COMMIT_TIMEOUT: Duration = Duration::from_secs(120);

impl Mirror {
    /// Returns once each run is in the state, or no longer follows its partition. Trying again is safe whatever became
    /// of the last attempt, because a run that has landed does not follow its partition either.
    pub(crate) async fn append(&self, mut runs: Vec<Run>) -> Result<(), MirrorError> {
        let mut retry = Retry::new(self);
        loop {
            let state = self.manifest.snapshot();
            runs.retain(|run| state.takes_run(&run.stored));
            if runs.is_empty() {
                return Ok(());
            }
            match self.try_append(&state, &runs).await {
                Ok(()) => break,
                // Losing to another mirror is no failure, and the other runs go again at once.
                Err(_) if runs.iter().any(|run| !self.manifest.snapshot().takes_run(&run.stored)) => {}
                Err(error) => retry.pause(error).await?,
            }
        }
        let mut report = self.report.lock();
        for batch in runs.iter().flat_map(|run| &run.batches).map(|imported| &imported.placed.batch) {
            report.copied_records += batch.record_count() as u64;
            report.copied_bytes += batch.bytes().len() as u64;
        }
        Ok(())
    }

    async fn try_append(&self, state: &State, runs: &[Run]) -> Result<(), MirrorError> {
        let mut inputs = Vec::new();
        for Run { stored, batches, .. } in runs {
            let topic = state.topic(stored.topic).expect("the state takes the run");
            inputs.push(ImportedRun { topic, partition: stored.position.partition, batches });
        }
        let ImportedSegments { keys, extents } = self.compactor.import(state.epoch(), &inputs).await?;
        let mut table = BlockTableBuilder::default();
        let store = |run: &Run| {
            let extents = extents.get(&(run.stored.topic, run.stored.position.partition)).into_iter().flatten();
            let extents = extents.map(|extent| table.extent(extent)).collect();
            MirroredRun { extents, producer_batches: run.producer_batches(), ..run.stored.clone() }
        };
        let runs = runs.iter().map(store).collect();
        let append =
            AppendMirrored { epoch: state.epoch().0, mirrored: Mirrored { block_table: table.finish(), runs } };
        let decided = self.manifest.submit_within(COMMIT_TIMEOUT, Request::AppendMirrored(append)).await?;
        let why = match decided.refusal() {
            None => return Ok(()),
            // The append may have landed, so its segments are left to the collector.
            Some(Refusal::OutcomeUnknown) => return Err(MirrorError::outcome_unknown()),
            Some(Refusal::Changed) => "an upload took longer than the compactor's --gc-grace".to_owned(),
            Some(refusal) => format!("the append was refused as {}", refusal.as_str_name()),
        };
        self.manifest.store().delete(&keys).await?;
        Err(MirrorError::Store(why))
    }
}
