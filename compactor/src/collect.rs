//! The collect job: garbage collection of objects that the manifest can never refer to again.
//!
//! A cycle has two steps. The first advances the epoch, which closes the volume and so leaves a checkpoint. The second
//! comes a grace period later. It raises the floor, retires the volumes up to that checkpoint, and deletes what neither
//! the head nor the checkpoint refers to (`sweep.rs`). The state says where the cycle stands, so any compactor can take
//! the next step.

use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{Epoch, Request, State};
use siltlog_store::Backoff;

use crate::erase::erasures_to_collect;
use crate::sweep::SweepBounds;
use crate::{CompactError, Compactor, PassMode, Progress, millis};

/// Even with no dead records, a cycle starts once commits have filled this many volumes.
const WORTHWHILE_VOLUMES: u64 = 2;
/// How often the collector looks for a checkpoint, while the process that closed the volume may still be writing it.
const CHECKPOINT_ATTEMPTS: u32 = 6;

impl Compactor {
    /// The grace period, which is zero while the store is full. It only spares readers and uploads a second try, and
    /// that matters less than a store that takes no writes.
    pub(crate) fn grace(&self) -> Duration {
        if self.hints.lock().is_full { Duration::ZERO } else { self.options.gc_grace }
    }

    /// Whether this round should look for dead bytes and orphans.
    pub(crate) fn is_time_to_reclaim(&self, mode: PassMode) -> bool {
        let state = self.manifest.snapshot();
        !matches!(mode, PassMode::Background { .. })
            || !self.hints.lock().has_scanned
            || self.will_sweep(&state)
            || self.is_erasure_sweep_due(&state)
    }

    /// Whether collection would end a cycle now.
    pub(crate) fn will_sweep(&self, state: &State) -> bool {
        self.is_cycle_due(state) || (self.grace().is_zero() && has_garbage(state) && !self.waits_for_backup(state))
    }

    /// When the cycle that is under way can end, or `None` if there is none.
    pub(crate) fn collect_at(&self, state: &State) -> Option<i64> {
        let began_ms = state.epoch_info().began_ms;
        (state.floor() < state.epoch()).then(|| began_ms.saturating_add(millis(self.grace())))
    }

    /// Whether a cycle is under way and its grace period is over. The distance counts in either direction, so that an
    /// epoch which a wrong clock dated far ahead does not hold up collection until that date.
    fn is_cycle_due(&self, state: &State) -> bool {
        let age_ms = self.now_ms().abs_diff(state.epoch_info().began_ms);
        state.floor() < state.epoch() && age_ms >= millis(self.grace()) as u64 && !self.waits_for_backup(state)
    }

    pub(crate) fn is_in_grace_period(&self, state: &State) -> bool {
        state.floor() < state.epoch() && !self.is_cycle_due(state)
    }

    /// Ends the current cycle if it is due, and starts another if there is garbage. With no grace period it ends that
    /// one too. `has_reclaimed` is whether this round has looked for dead bytes.
    pub(crate) async fn collect(&self, has_reclaimed: bool) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let (has_no_grace, mut has_orphans) = (self.grace().is_zero(), false);
        if self.is_in_grace_period(&state) {
            // The bucket is not listed now, because the end of the cycle lists it soon enough.
            self.hints.lock().has_scanned = true;
            return Ok(());
        }
        // A cycle that has come due since this round began ends in the next. Its sweep moves the baseline, and the
        // reclaimer must have seen the changes before that.
        if !(has_reclaimed || (has_garbage(&state) && !self.is_cycle_due(&state)))
            || self.is_manifest_outdated(&state).await?
        {
            return Ok(());
        }
        // The next cycle would wait for a backup that is running, so this one must not be left to it.
        if has_reclaimed && !(has_no_grace && has_garbage(&state) && self.pins(&state).is_empty()) {
            has_orphans = self.end_cycle(&state).await?;
        }
        let latest = self.manifest.snapshot();
        if latest.epoch() == state.epoch() && (has_orphans || has_garbage(&latest)) {
            self.submit(Request::AdvanceEpoch(())).await?;
        }
        let latest = self.manifest.snapshot();
        if has_no_grace && latest.epoch() > state.epoch() && !self.waits_for_backup(&latest) {
            self.end_cycle(&latest).await?;
        }
        Ok(())
    }

    /// Whether the bucket has segments from a later epoch than the manifest knows. Nothing may be collected then: a
    /// manifest that was restored from an old backup would take all newer segments for orphans.
    async fn is_manifest_outdated(&self, state: &State) -> Result<bool, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let Some(key) = chain.find_segment_from_epoch(state.epoch().next()).await? else { return Ok(false) };
        let head = self.manifest.sync().await?;
        let is_outdated = matches!(Object::parse(&key), Some(Object::Segment { epoch, .. }) if epoch > head.epoch());
        let mut hints = self.hints.lock();
        hints.has_scanned |= is_outdated;
        hints.problems.extend(is_outdated.then(|| {
            format!(
                "nothing is deleted, because {key} is newer than the manifest; restore the manifest that goes with \
                 it, or move the segments of epochs after {} out of the bucket",
                head.epoch()
            )
        }));
        Ok(is_outdated)
    }

    /// Ends the cycle that `state` is in, or repeats its deletions if it has ended. Returns whether something is left
    /// for another cycle.
    async fn end_cycle(&self, state: &State) -> Result<bool, CompactError> {
        self.report_progress(Progress::Began { job: "collecting", total_bytes: None });
        if state.floor() < state.epoch() {
            self.wait_for_uploads(state.epoch()).await?;
            self.submit(Request::raise_floor(state.epoch())).await?;
        }
        let (bounds, base) = match state.epoch_info().closed_volume {
            None => (SweepBounds::default(), None),
            Some(volume) => match self.retire(volume).await? {
                Some((bounds, base)) => (bounds, Some(base)),
                // No checkpoint is intact, so nothing can be deleted. A new cycle writes a new checkpoint.
                None => {
                    self.hints.lock().needs_another_round |= self.grace().is_zero();
                    return Ok(true);
                }
            },
        };
        let has_orphans = self.sweep(bounds, base, &erasures_to_collect(state)).await?;
        self.hints.lock().has_scanned = true;
        Ok(has_orphans)
    }

    /// Retires the volumes up to `volume`, if a checkpoint can take their place. Returns what may now be deleted, and
    /// that checkpoint's state.
    async fn retire(&self, volume: u64) -> Result<Option<(SweepBounds, State)>, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let Some((checkpoint_volume, state)) = self.intact_checkpoint(&chain, volume).await? else {
            if !Guard::CheckpointsBeforeRetiring.is_on() {
                mark_retired(&chain, volume).await?;
            }
            return Ok(None);
        };
        write_spare(&chain, &state).await?;
        // The markers go before any commit is deleted. A deleted commit's name is free again, so a paused writer could
        // fill it and believe that it had committed.
        if Guard::RetiresBeforeDeleting.is_on() {
            mark_retired(&chain, volume).await?;
        }
        Ok(Some((
            SweepBounds { floor: Epoch::ZERO, retired_volumes: volume + 1, oldest_checkpoint: checkpoint_volume },
            state,
        )))
    }

    /// The oldest checkpoint of `volume` or later, with its volume. It is `None` if none appears in time, or that one
    /// is corrupt.
    async fn intact_checkpoint(&self, chain: &Chain, volume: u64) -> Result<Option<(u64, State)>, CompactError> {
        let mut backoff = Backoff::default();
        while backoff.attempts() < CHECKPOINT_ATTEMPTS {
            self.manifest.finish_background_writes().await;
            let listed = chain.store().list(keys::CHECKPOINTS, "").await?;
            for found in listed.iter().filter_map(|key| keys::parse_checkpoint(key)).filter(|found| *found >= volume) {
                match chain.read_state(&keys::checkpoint(found), found).await {
                    Ok(Some(state)) => return Ok(Some((found, state))),
                    Ok(None) => {}
                    Err(error @ ManifestError::Corrupt { .. }) => {
                        tracing::warn!("a new checkpoint will take the place of a damaged one: {error}");
                        return Ok(None);
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            backoff.pause(self.manifest.host()).await;
        }
        Ok(None)
    }
}

/// Makes the checkpoint that holds `state` durable and gives it a second copy, before the commits that led to it go.
pub(crate) async fn write_spare(chain: &Chain, state: &State) -> Result<(), CompactError> {
    let volume = state.next_slot().volume - 1;
    chain.store().ensure_durable(&keys::checkpoint(volume)).await?;
    if !chain.store().exists(&keys::spare(volume)).await? {
        chain.write_state(&keys::spare(volume), state.clone()).await?;
    }
    Ok(())
}

/// Writes the `retired` marker of every volume up to `last`. They go in order, since a process that finds its own
/// volume unmarked trusts all later ones.
pub(crate) async fn mark_retired(chain: &Chain, last: u64) -> Result<(), CompactError> {
    let first = if Guard::RetiresInOrder.is_on() { chain.retired_count(last + 1).await? } else { last };
    for volume in first..=last {
        chain.store().upload(&keys::retired(volume), &[]).await?;
    }
    Ok(chain.store().ensure_durable(&keys::retired(last)).await?)
}

/// Whether the current epoch has left enough behind to be worth a cycle.
fn has_garbage(state: &State) -> bool {
    let epoch = state.epoch_info();
    let first_volume = epoch.closed_volume.map_or(0, |volume| volume + 1);
    epoch.has_garbage || state.next_slot().volume >= first_volume + WORTHWHILE_VOLUMES
}
