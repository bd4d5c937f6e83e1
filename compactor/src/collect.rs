//! Collect: deletes what the manifest can never refer to again.
//!
//! A cycle has two steps. The first advances the epoch, which closes the volume and so leaves a checkpoint. The second,
//! a grace later, raises the floor, retires the volumes up to that checkpoint, and deletes what is wanted neither now
//! nor by the checkpoint. The state says where the cycle stands, so any compactor can take the next step.

use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{Request, State};
use siltlog_store::Backoff;

use crate::sweep::Fences;
use crate::{CompactError, Compactor, PassMode, Progress, millis};

/// Commits without records are worth a cycle once they fill this many volumes.
const WORTHWHILE_VOLUMES: u64 = 2;
/// For the process that closed the volume to write its checkpoint.
const CHECKPOINT_LOOKS: u32 = 6;

impl Compactor {
    /// The grace only spares readers and uploads a second try, which matters less than a store that takes no writes.
    fn grace(&self) -> Duration {
        if self.notes.lock().is_full { Duration::ZERO } else { self.options.gc_grace }
    }

    /// Whether this round should go through the whole index and list the bucket.
    pub(crate) fn wants_survey(&self, zeal: PassMode) -> bool {
        let state = self.manifest.snapshot();
        !matches!(zeal, PassMode::Lazy { .. })
            || !self.notes.lock().has_surveyed
            || self.is_ripe(&state)
            || (self.grace().is_zero() && has_garbage(&state))
    }

    /// When the cycle that is under way can end.
    pub(crate) fn collect_at(&self, state: &State) -> Option<i64> {
        let began_ms = state.present_epoch().began_ms;
        (state.floor() < state.epoch()).then(|| began_ms.saturating_add(millis(self.grace())))
    }

    /// An epoch that a clock dated far ahead must not hold up collection until that date.
    fn is_ripe(&self, state: &State) -> bool {
        let age_ms = self.now_ms().abs_diff(state.present_epoch().began_ms);
        state.floor() < state.epoch() && age_ms >= millis(self.grace()) as u64
    }

    pub(crate) async fn collect(&self, wants_survey: bool) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let (is_hasty, mut has_strays) = (self.grace().is_zero(), false);
        if state.floor() < state.epoch() && !self.is_ripe(&state) {
            // The end of the cycle lists the bucket soon enough.
            self.notes.lock().has_surveyed = true;
            return Ok(());
        }
        if !(wants_survey || self.is_ripe(&state) || has_garbage(&state)) || self.is_outdated(&state).await? {
            return Ok(());
        }
        if (wants_survey || self.is_ripe(&state)) && !(is_hasty && has_garbage(&state)) {
            has_strays = self.end_cycle(&state).await?;
        }
        let now = self.manifest.snapshot();
        if now.epoch() == state.epoch() && (has_strays || has_garbage(&now)) {
            self.submit(Request::AdvanceEpoch).await?;
        }
        let now = self.manifest.snapshot();
        if is_hasty && now.epoch() > state.epoch() {
            self.end_cycle(&now).await?;
        }
        Ok(())
    }

    /// A manifest that was restored from an old backup would take all newer segments for orphans.
    async fn is_outdated(&self, state: &State) -> Result<bool, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let Some(key) = chain.segment_from(state.epoch() + 1).await? else { return Ok(false) };
        let head = self.manifest.sync().await?;
        let is_outdated = matches!(Object::parse(&key), Some(Object::Segment { epoch, .. }) if epoch > head.epoch());
        let mut notes = self.notes.lock();
        notes.has_surveyed |= is_outdated;
        notes.problems.extend(is_outdated.then(|| {
            format!(
                "nothing is deleted, because {key} is newer than the manifest; restore the manifest that goes with \
                 it, or move the segments of epochs after {} out of the bucket",
                head.epoch()
            )
        }));
        Ok(is_outdated)
    }

    /// Ends the cycle that `ripe` is in, or goes over it again. Returns whether something is left for another.
    async fn end_cycle(&self, ripe: &State) -> Result<bool, CompactError> {
        self.tell(Progress::Began { job: "collecting", total_bytes: None });
        if ripe.floor() < ripe.epoch() {
            self.submit(Request::RaiseFloor(ripe.epoch())).await?;
        }
        let (fences, base) = match ripe.present_epoch().closed_volume {
            None => (Fences::default(), None),
            Some(volume) => match self.retire(volume).await? {
                Some((fences, base)) => (fences, Some(base).filter(|_| !self.grace().is_zero())),
                // A new cycle brings a new checkpoint.
                None => {
                    self.notes.lock().needs_round |= self.grace().is_zero();
                    return Ok(true);
                }
            },
        };
        let has_strays = self.sweep(fences, base).await?;
        self.notes.lock().has_surveyed = true;
        Ok(has_strays)
    }

    /// Retires the volumes up to `volume`, if a checkpoint can take their place. Returns that checkpoint's state.
    async fn retire(&self, volume: u64) -> Result<Option<(Fences, State)>, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let Some((kept, state)) = self.whole_checkpoint(&chain, volume).await? else {
            if !Guard::CheckpointBeforeMarker.is_on() {
                mark_retired(&chain, volume).await?;
            }
            return Ok(None);
        };
        write_spare(&chain, &state).await?;
        // Before any commit is deleted, since its name is then free for a paused writer to fill and believe in.
        if Guard::MarkerBeforeDelete.is_on() {
            mark_retired(&chain, volume).await?;
        }
        Ok(Some((Fences { floor: 0, retired_volumes: volume + 1, oldest_checkpoint: kept }, state)))
    }

    /// The oldest checkpoint of `volume` or later that reads back whole.
    async fn whole_checkpoint(&self, chain: &Chain, volume: u64) -> Result<Option<(u64, State)>, CompactError> {
        let mut backoff = Backoff::default();
        while backoff.attempts() < CHECKPOINT_LOOKS {
            self.manifest.close().await;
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
    chain.store().settle(&keys::checkpoint(volume)).await?;
    if !chain.store().exists(&keys::spare(volume)).await? {
        chain.write_state(&keys::spare(volume), state.clone()).await?;
    }
    Ok(())
}

/// Marks every volume up to `last`. In order, since a process that finds its own volume unmarked trusts all later ones.
pub(crate) async fn mark_retired(chain: &Chain, last: u64) -> Result<(), CompactError> {
    let first = if Guard::MarkersInOrder.is_on() { chain.retired_count(last + 1).await? } else { last };
    for volume in first..=last {
        chain.store().upload(&keys::retired(volume), &[]).await?;
    }
    Ok(chain.store().settle(&keys::retired(last)).await?)
}

fn has_garbage(state: &State) -> bool {
    let epoch = state.present_epoch();
    let first_volume = epoch.closed_volume.map_or(0, |volume| volume + 1);
    epoch.has_garbage || state.next_slot().volume >= first_volume + WORTHWHILE_VOLUMES
}
