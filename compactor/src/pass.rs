//! The order of the jobs, and when they are run again.

use std::time::Duration;

use siltlog_metadata::State;
use siltlog_store::{Backoff, StoreErrorKind};

use crate::seal::PRESSING_EXTENTS;
use crate::{CompactError, Compactor, PassMode, Summary};

/// Of rounds that something else cut short.
const MAX_SETBACKS: u32 = 40;
/// One job can make another due; but with a short enough retention that never ends.
const MAX_ROUNDS: u32 = 6;
/// Keeps a store that is down, or fresh extents that cannot be sealed, from making the loop spin.
const LEAST_PAUSE: Duration = Duration::from_secs(5);

impl Compactor {
    /// Does everything that is due. With no grace, it also leaves no dead record in the bucket.
    pub async fn run_once(&self) -> Result<Summary, CompactError> {
        *self.notes.lock() = Default::default();
        self.manifest.sync().await?;
        self.pass(if self.options.gc_grace.is_zero() { PassMode::Thorough } else { PassMode::Due }).await
    }

    /// Makes a pass after each `interval`, or sooner when fresh extents pile up. Drop it to stop it.
    pub async fn run_for_ever(&self, interval: Duration) {
        let mut states = self.manifest.subscribe();
        let mut reported = Vec::new();
        loop {
            // Compactors that were started together would otherwise do every job twice.
            let pause = interval.mul_f64(0.8 + f64::from(self.manifest.host().random() as u8) / 1280.0);
            let pressed = async {
                tokio::time::sleep(LEAST_PAUSE).await;
                drop(states.wait_for(|state| state.fresh_count() >= PRESSING_EXTENTS).await);
            };
            let _ = tokio::time::timeout(pause, pressed).await;
            let outcome = self.pass(PassMode::Lazy { interval }).await;
            let is_success = outcome.as_ref().is_ok_and(|summary| summary.problems.is_empty());
            self.options.on_pass.iter().for_each(|on_pass| on_pass(is_success));
            match outcome {
                Ok(summary) => {
                    for problem in summary.problems.iter().filter(|problem| !reported.contains(*problem)) {
                        tracing::error!("the compactor is working around a fault: {problem}");
                    }
                    tracing::debug!("the compactor made a pass: {summary:?}");
                    reported = summary.problems;
                }
                Err(CompactError::Overtaken) => tracing::debug!("the compactor kept being overtaken"),
                Err(error) => tracing::warn!("the compactor will try again: {error}"),
            }
        }
    }

    pub(crate) async fn pass(&self, zeal: PassMode) -> Result<Summary, CompactError> {
        self.notes.lock().expire();
        *self.summary.lock() = Summary::default();
        let mut last_room_bytes = None::<u64>;
        let (mut setbacks, mut rounds) = (Backoff::default(), 0);
        let produced_bytes_before = produced_bytes(&self.manifest.snapshot());
        loop {
            // The state itself would keep every extent that the round replaces in memory.
            let (slot_before, epoch_before) = {
                let state = self.manifest.snapshot();
                (state.next_slot(), state.epoch())
            };
            let outcome = self.round(zeal).await;
            let needs_round = std::mem::take(&mut self.notes.lock().needs_round);
            let is_setback = match outcome {
                Ok(()) => needs_round,
                Err(CompactError::Overtaken) => true,
                // A rival may have replaced and deleted a page that a swap was going through.
                Err(CompactError::Read(error)) if !self.blame(error.clone())? => true,
                Err(CompactError::Store(error)) if error.trouble == StoreErrorKind::Full => {
                    self.make_room(zeal, error, &mut last_room_bytes).await?;
                    true
                }
                // A rival's collector takes away the uploads that the floor has passed, finished or not.
                Err(CompactError::Store(error)) => {
                    let is_ours = error.trouble == StoreErrorKind::NoSuchClass;
                    if !is_ours && self.manifest.sync().await?.floor() <= epoch_before {
                        return Err(error.into());
                    }
                    true
                }
                Err(error) => return Err(error),
            };
            if is_setback {
                if setbacks.attempts() >= MAX_SETBACKS {
                    return Err(CompactError::Overtaken);
                }
                setbacks.pause(self.manifest.host()).await;
                self.manifest.sync().await?;
                self.notes.lock().confirmed_head();
                continue;
            }
            rounds += 1;
            let after = self.manifest.snapshot();
            // Beside producers there is always more to do, and that is the next pass's.
            let is_quiet = produced_bytes(&after) <= produced_bytes_before;
            let has_changed = after.next_slot() != slot_before;
            if matches!(zeal, PassMode::Lazy { .. }) || !is_quiet || !has_changed || rounds == MAX_ROUNDS {
                let problems = self.notes.lock().problems.iter().cloned().collect();
                return Ok(Summary { problems, collect_at: self.collect_at(&after), ..self.summary.lock().clone() });
            }
        }
    }

    async fn round(&self, zeal: PassMode) -> Result<(), CompactError> {
        self.clamp_times().await?;
        self.purge().await?;
        self.expire_transactions(zeal).await?;
        self.expire_offsets().await?;
        self.retain(zeal).await?;
        self.check_shortage()?;
        let dirty = self.dirty_partitions(zeal).await?;
        if dirty.iter().any(|dirty| dirty.has_fresh) || self.is_time_to_seal(zeal) {
            self.seal(zeal, self.window_bytes()).await?;
        }
        self.clean(zeal, dirty).await?;
        self.merge(zeal).await?;
        let wants_survey = self.wants_survey(zeal);
        if wants_survey {
            self.scrub(zeal).await?;
        }
        self.page().await?;
        // Raising the floor undoes a rival's uploads. Two that did so after each refusal could undo each other for ever.
        if self.notes.lock().needs_round {
            return Ok(());
        }
        self.collect(wants_survey).await
    }
}

pub(crate) fn produced_bytes(state: &State) -> u64 {
    state.all_topics().map(|topic| topic.produced_bytes()).sum()
}
