//! Runs the jobs in order, and decides when to run them again.
//!
//! A round runs each job once. A pass repeats the round if something cut it short. A one-off pass also repeats it while
//! that still changes something.

use std::time::Duration;

use siltlog_metadata::State;
use siltlog_metadata::claims::Job;
use siltlog_metadata::erasures::TopicErasures;
use siltlog_store::{Backoff, StoreErrorKind};

use crate::seal::URGENT_FRESH_EXTENTS;
use crate::{CompactError, Compactor, PassMode, PassSummary};

/// How many rounds of one pass may be cut short, as by another compactor, before the pass fails.
const MAX_RETRIES: u32 = 40;
/// The most complete rounds in one pass. One job can make another due, and with a short enough retention that never
/// ends.
const MAX_ROUNDS: u32 = 6;
/// The least time before a backlog of fresh extents starts another pass. It keeps a store that is down, or extents that
/// cannot be sealed, from making the loop spin.
const MIN_PAUSE: Duration = Duration::from_secs(5);
/// The pause between two passes is at least this share of the interval.
pub(crate) const SHORTEST_PAUSE_SHARE: f64 = 0.8;

impl Compactor {
    /// Makes one pass, which does everything that is due. With no grace period, it also leaves no dead record in the
    /// bucket.
    pub async fn run_once(&self) -> Result<PassSummary, CompactError> {
        *self.hints.lock() = Default::default();
        self.manifest.sync().await?;
        self.pass(if self.options.gc_grace.is_zero() { PassMode::Thorough } else { PassMode::Due }).await
    }

    /// Makes a pass after each `interval`, or sooner when fresh extents pile up. Drop the future to stop it.
    pub async fn run_forever(&self, interval: Duration) {
        let mut states = self.manifest.subscribe();
        let mut reported = Vec::new();
        loop {
            // The pause has a jitter, or compactors that were started together would do every job twice.
            let pause =
                interval.mul_f64(SHORTEST_PAUSE_SHARE + f64::from(self.manifest.host().random() as u8) / 1280.0);
            let backlog_is_urgent = async {
                tokio::time::sleep(MIN_PAUSE).await;
                drop(states.wait_for(|state| state.fresh_count() >= URGENT_FRESH_EXTENTS).await);
            };
            let _ = tokio::time::timeout(pause, backlog_is_urgent).await;
            let outcome = self.pass(PassMode::Background { interval }).await;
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
                Err(CompactError::Conflict) => tracing::debug!("the compactor kept conflicting with other processes"),
                Err(error) => tracing::warn!("the compactor will try again: {error}"),
            }
        }
    }

    /// Runs rounds until the work that `mode` calls for is done.
    pub(crate) async fn pass(&self, mode: PassMode) -> Result<PassSummary, CompactError> {
        self.hints.lock().begin_pass();
        *self.summary.lock() = PassSummary::default();
        let mut last_room_bytes = None::<u64>;
        let (mut retries, mut rounds) = (Backoff::default(), 0);
        let produced_bytes_before = produced_bytes(&self.manifest.snapshot());
        loop {
            // Holding on to the state itself would keep every extent that the round replaces in memory.
            let (slot_before, epoch_before) = {
                let state = self.manifest.snapshot();
                (state.next_slot(), state.epoch())
            };
            // A round's future is large, and every caller would have copies of it on its stack.
            let outcome = self.with_claims(Box::pin(self.round(mode))).await;
            let has_skipped_jobs = std::mem::take(&mut self.hints.lock().has_skipped_jobs);
            let needs_another_round = std::mem::take(&mut self.hints.lock().needs_another_round);
            let must_retry = match outcome {
                Ok(()) => needs_another_round,
                Err(CompactError::Conflict) => true,
                // Another compactor may have replaced and deleted a page that a swap was going through.
                Err(CompactError::Read(error)) if !self.note_unreadable(error.clone())? => true,
                Err(CompactError::Store(error)) if error.kind == StoreErrorKind::Full => {
                    self.make_room(mode, error, &mut last_room_bytes).await?;
                    true
                }
                // Another compactor's collector deletes the uploads that the floor has passed, finished or not. So an
                // error is worth a retry if the floor has passed this round's epoch.
                Err(CompactError::Store(error)) => {
                    let is_missing_class = error.kind == StoreErrorKind::NoSuchClass;
                    if !is_missing_class && self.manifest.sync().await?.floor() <= epoch_before {
                        return Err(error.into());
                    }
                    true
                }
                Err(error) => return Err(error),
            };
            if must_retry {
                if retries.attempts() >= MAX_RETRIES {
                    return Err(CompactError::Conflict);
                }
                retries.pause(self.manifest.host()).await;
                self.manifest.sync().await?;
                self.hints.lock().note_confirmed_head();
                continue;
            }
            rounds += 1;
            let after = self.manifest.snapshot();
            // While producers are writing there is always more to do, and that is left to the next pass.
            let is_quiet = produced_bytes(&after) <= produced_bytes_before;
            let has_changed = after.next_slot() != slot_before;
            let is_done = !has_skipped_jobs && (!is_quiet || !has_changed);
            if matches!(mode, PassMode::Background { .. }) || is_done || rounds == MAX_ROUNDS {
                let mut problems = Vec::from_iter(self.hints.lock().problems.iter().cloned());
                problems.extend(self.erasure_problems(mode, &after));
                return Ok(PassSummary {
                    problems,
                    unfinished_erasures: after.all_erasures().flat_map(TopicErasures::uncollected).count() as u64,
                    collect_at: self.collect_at(&after),
                    waits_for_backup: self.waits_for_backup(&after),
                    ..self.summary.lock().clone()
                });
            }
        }
    }

    /// Runs each job once.
    async fn round(&self, mode: PassMode) -> Result<(), CompactError> {
        self.begin_planning();
        self.clamp_times().await?;
        self.purge().await?;
        self.expire_transactions(mode).await?;
        self.expire_offsets().await?;
        self.retain(mode).await?;
        self.check_shortage()?;
        self.erase(mode).await?;
        let planned_at = self.manifest.snapshot().next_slot();
        let dirty = self.dirty_partitions(mode).await?;
        // Cleaning stops at the first fresh extent, and a command must not end before others have sealed their share.
        if dirty.iter().any(|dirty| dirty.has_fresh) || !matches!(mode, PassMode::Background { .. }) {
            self.seal_and_wait(mode).await?;
        } else if self.is_time_to_seal(mode) {
            self.seal(mode, self.window_bytes()).await?;
        }
        self.clean(mode, dirty, planned_at).await?;
        self.merge(mode).await?;
        let reclaims = self.is_time_to_reclaim(mode);
        if reclaims {
            self.reclaim(mode).await?;
        }
        self.repack(mode).await?;
        if self.is_time_to_page(mode) {
            self.page().await?;
        }
        // Raising the floor undoes another compactor's uploads. Two compactors that did so after each refused swap
        // could undo each other forever.
        if self.hints.lock().needs_another_round {
            return Ok(());
        }
        self.collect_alone(mode, reclaims).await
    }

    /// Collects, unless another compactor is doing so. A command then waits for its turn.
    async fn collect_alone(&self, mode: PassMode, has_reclaimed: bool) -> Result<(), CompactError> {
        loop {
            let state = self.manifest.snapshot();
            if self.rival_claims(&state).iter().all(|claim| !claim.job.is_collection) {
                // A compactor that is alone pays for no claim, and neither does a look at an idle store.
                let (is_large, planned_at) = (self.will_sweep(&state) && self.has_rivals(&state), state.next_slot());
                drop(state);
                if let Some(_claim) = self.claim_first(vec![Job::collection()], planned_at, is_large).await? {
                    return self.collect(has_reclaimed).await;
                }
            } else if matches!(mode, PassMode::Background { .. }) {
                return Ok(());
            } else {
                self.wait_for_rival(|claim| claim.job.is_collection).await?;
            }
        }
    }
}

/// How many bytes have been produced to all topics. A rise shows that producers are writing.
pub(crate) fn produced_bytes(state: &State) -> u64 {
    state.all_topics().map(|topic| topic.produced_bytes()).sum()
}
