//! Remembers how far garbage collection has come, so that the next collector looks only at what has changed since.

use std::sync::Arc;

use crate::apply::CommitInfo;
use crate::feature::Feature;
pub use crate::proto::collection::*;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Refusal, Request, State};

/// The collector's part of the state. It is empty until a sweep has been recorded.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Sweeps(Option<Arc<Collection>>);

impl State {
    /// The checkpoint up to which the last sweep deleted all that was dead.
    pub fn baseline(&self) -> Option<&Baseline> {
        self.collection.0.as_ref()?.baseline.as_ref()
    }

    pub fn last_full_scan(&self) -> Option<&RecordedScan> {
        self.collection.0.as_ref()?.last_scan.as_ref()
    }
}

pub(crate) fn decide_sweep(state: &State, sweep: &Sweep) -> Result<Vec<Fact>, Refusal> {
    // A slow collector must not put an older baseline in place, least of all one from before a salvage.
    if sweep.epoch() != state.epoch() {
        return Err(Refusal::Changed);
    }
    Ok(vec![Fact::Swept(sweep.clone())])
}

impl Sweeps {
    pub fn record(&mut self, sweep: &Sweep, commit: CommitInfo) {
        let collection = Arc::make_mut(self.0.get_or_insert_default());
        collection.baseline.clone_from(&sweep.baseline);
        if let Some(scan) = sweep.full_scan {
            collection.last_scan = Some(RecordedScan { scan, slot: commit.slot, time_ms: commit.time_ms });
        }
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.collection = state.collection.0.as_deref().cloned();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        state.collection = Sweeps(checkpoint.collection.take().map(Arc::new));
        Ok(())
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        if matches!(request, Request::RecordSweep(_)) { FormatLevel::SECOND } else { FormatLevel::FIRST }
    }
}
