//! The last stage of an erasure, which the collector's sweep brings about.

use siltlog_metadata::State;
use siltlog_metadata::erasures::{Erasure, ErasureStage};

use crate::{CompactError, Compactor};

impl Compactor {
    /// Whether erasures wait for a sweep that no cycle will bring, because its collector has died.
    pub(crate) fn is_erasure_sweep_due(&self, state: &State) -> bool {
        state.floor() >= state.epoch()
            && self.hints.lock().erasures.incomplete_sweep != Some(state.epoch())
            && !erasures_to_collect(state).is_empty()
    }

    /// Records the end of a sweep that listed every object after [`erasures_to_collect`] had returned `erasures`.
    pub(crate) async fn finish_erasures(&self, erasures: &[&Erasure], is_complete: bool) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        if !is_complete {
            self.hints.lock().erasures.incomplete_sweep = Some(state.epoch());
            return Ok(());
        }
        self.submit_all(erasures.iter().map(|erasure| erasure.advance_request(ErasureStage::Collected))).await?;
        let reached = |topic| state.erasures(topic).map_or(0, |erasures| erasures.reached(ErasureStage::Collected));
        let finished = erasures.iter().map(|erasure| erasure.number.saturating_sub(reached(erasure.topic)));
        self.summary.lock().finished_erasures += finished.sum::<u64>();
        Ok(())
    }
}

/// For each topic, the last erasure that was rewritten before the epoch of `state` began. Every object that has its
/// records is from an earlier epoch or volume, so the sweep that ends this epoch's cycle may delete them all.
pub(crate) fn erasures_to_collect(state: &State) -> Vec<&Erasure> {
    let is_due =
        |erasure: &&Erasure| erasure.stage() == ErasureStage::Rewritten && erasure.stage_epoch() < state.epoch();
    state.all_erasures().filter_map(|erasures| erasures.uncollected().find(is_due)).collect()
}
