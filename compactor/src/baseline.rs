//! The baseline is the checkpoint up to which the last sweep deleted all that was dead. An ordinary cycle looks only at
//! what has changed since then. A full scan, which goes through the whole index and lists every object, is rare.

use std::collections::BTreeSet;

use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{Baseline, FormatLevel, FullScan, Request, State, Sweep};
use siltlog_reader::ReadError;

use crate::{CompactError, Compactor, DAY_MS};

/// The baseline's checkpoint, read back.
pub(crate) struct BaselineState {
    pub state: State,
    /// The objects of earlier epochs that were committed after the checkpoint.
    late_objects: BTreeSet<Object>,
}

/// The least time between two full scans, while there is a baseline.
pub(crate) const FULL_SCAN_INTERVAL_MS: i64 = DAY_MS;
/// Each writer leaves a few late objects. With more than this no baseline is recorded, so that the state stays small.
const MAX_LATE_OBJECTS: usize = 4096;

impl BaselineState {
    /// Whether the object was committed after the baseline, if at all. No page of the baseline can refer to it then.
    pub fn predates(&self, object: Object) -> bool {
        object.epoch().is_some_and(|epoch| epoch >= self.state.epoch()) || self.late_objects.contains(&object)
    }
}

impl Compactor {
    /// Whether it is time for the full scan that applies the rules which go by age, and finds what was uploaded after
    /// its epoch had been swept. A store that has been idle since its last scan needs no more, and so stays unwritten.
    pub(crate) fn is_full_scan_due(&self, state: &State) -> bool {
        let now_ms = self.now_ms();
        let Some(last) = state.last_full_scan() else { return true };
        // The distance counts in either direction, so that a scan which a wrong clock dated ahead holds up no other.
        now_ms.abs_diff(last.time_ms) >= FULL_SCAN_INTERVAL_MS as u64
            && (last.slot != state.last_slot() || last.scan.reclaim_at_ms.is_some_and(|at_ms| at_ms <= now_ms))
    }

    /// Reads the baseline, unless `known` is that very checkpoint. Returns `None` if a full scan must be made instead.
    pub(crate) async fn read_baseline(&self, known: Option<&State>) -> Result<Option<BaselineState>, CompactError> {
        if self.grace().is_zero() || self.hints.lock().has_damaged_page() {
            return Ok(None);
        }
        self.load_baseline(known).await
    }

    /// Reads the baseline from which any collector might work, whether or not this one would.
    pub(crate) async fn load_baseline(&self, known: Option<&State>) -> Result<Option<BaselineState>, CompactError> {
        let Some(Baseline { volume, late_keys }) = self.manifest.snapshot().baseline().cloned() else {
            return Ok(None);
        };
        let chain = Chain::new(self.manifest.store().clone());
        let state = match known.filter(|known| known.next_slot().volume - 1 == volume) {
            Some(known) => Some(known.clone()),
            None => match chain.read_state(&keys::checkpoint(volume), volume).await {
                // Damage to the checkpoint is for other jobs to report.
                Err(ManifestError::Corrupt { .. }) => None,
                read => read?,
            },
        };
        let late_objects = late_keys.iter().filter_map(|key| Object::parse(key)).collect();
        Ok(state.filter(begins_epoch).map(|state| BaselineState { state, late_objects }))
    }

    /// Whether a sweep that begins now, for the epoch that began with `base`, will have something to record.
    pub(crate) fn should_record_sweep(&self, base: &State, is_full_scan: bool) -> bool {
        let state = self.manifest.snapshot();
        let is_recorded = state.baseline().map(|baseline| baseline.volume) == base.epoch_info().closed_volume;
        // Objects of earlier epochs could still be committed after the listing, unless the floor has passed them.
        state.format_level() >= FormatLevel::SECOND
            && begins_epoch(base)
            && state.floor() >= base.epoch()
            && (!is_recorded || (is_full_scan && self.is_full_scan_due(&state)))
    }

    /// Makes `base` the baseline. This comes after the deletions, so that the next collector makes up for a crash.
    pub(crate) async fn record_sweep(
        &self,
        base: &State,
        late_keys: Vec<String>,
        full_scan: Option<FullScan>,
    ) -> Result<(), CompactError> {
        let baseline = Baseline { volume: base.next_slot().volume - 1, late_keys };
        let baseline = Some(baseline).filter(|baseline| baseline.late_keys.len() <= MAX_LATE_OBJECTS);
        if baseline.is_some() || full_scan.is_some() {
            self.submit(Request::RecordSweep(Sweep { epoch: base.epoch().0, baseline, full_scan })).await?;
        }
        Ok(())
    }
}

/// Whether this is the checkpoint with which its epoch began, and so refers to no object of that epoch.
fn begins_epoch(checkpoint: &State) -> bool {
    checkpoint.epoch_info().closed_volume == Some(checkpoint.next_slot().volume - 1)
}

/// Turns an object that cannot be read into `None`, which calls for a full scan. Another collector may have deleted an
/// object of the baseline, and if it is damage, the full scan reports it.
pub(crate) fn unless_damaged<T>(read: Result<T, ReadError>) -> Result<Option<T>, CompactError> {
    match read {
        Err(error @ ReadError::Damaged { .. }) => {
            tracing::debug!("the compactor will go through the whole index: {error}");
            Ok(None)
        }
        read => Ok(Some(read?)),
    }
}
