//! The deleting half of collection: lists the bucket, and deletes what lies below the bounds and is not referred to.

use std::sync::Arc;

use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::erasures::Erasure;
use siltlog_metadata::{Epoch, State};
use siltlog_store::{ListedObject, PROBES, UPLOADS, is_probe};

use crate::liveness::Liveness;
use crate::{CompactError, Compactor};

/// An object that lies below these bounds, and is not referred to, is dead.
#[derive(Clone, Copy, Default)]
pub(crate) struct SweepBounds {
    /// The bound for the epochs of segments, pages and inbox objects.
    pub floor: Epoch,
    /// The bound for the volumes of commits.
    pub retired_volumes: u64,
    /// The bound for the volumes of checkpoints and their spares.
    pub oldest_checkpoint: u64,
}

/// A probe is in use for seconds, so one that is this old has been left behind.
const PROBE_LIFETIME_MS: i64 = 3_600_000;
/// A paused writer can fill a slot of any retired volume, so now and then all of them are listed.
const EPOCHS_PER_FULL_LISTING: u64 = 128;

/// What a sweep decides by.
struct Survey {
    /// The objects under each of [`PREFIXES`].
    listed: [Vec<ListedObject>; PREFIXES.len()],
    /// The floor and the references come from this one state, in which nothing below the floor can gain a reference.
    head: Arc<State>,
    liveness: Liveness,
}

/// Objects are deleted in this order. `first_unswept_volume` needs the checkpoints to outlast the commits.
const PREFIXES: [&str; 8] =
    [keys::COMMITS, keys::SEGMENTS, keys::PAGES, keys::CHECKPOINTS, keys::SPARES, keys::INBOX, UPLOADS, PROBES];

impl Compactor {
    /// Deletes the dead objects. `base` is the checkpoint at the start of the epoch. `erasures` are collected by
    /// this sweep, if it is complete. Returns whether it met an orphan that the next cycle could delete.
    pub(crate) async fn sweep(
        &self,
        bounds: SweepBounds,
        base: Option<State>,
        erasures: &[&Erasure],
    ) -> Result<bool, CompactError> {
        let (store, has_grace) = (self.manifest.store(), !self.grace().is_zero());
        let full_scan = self.hints.lock().full_scan.take();
        let to_record = base.as_ref().filter(|base| self.should_record_sweep(base, full_scan.is_some()));
        // Only a full listing finds an upload of erased records that arrived after its epoch had been swept.
        let survey = match base.as_ref().filter(|_| full_scan.is_none() && erasures.is_empty()) {
            Some(base) => self.survey_changes(base).await?,
            None => None,
        };
        let Survey { listed, head, mut liveness } = match survey {
            Some(survey) => survey,
            None => self.survey_all(base.as_ref(), has_grace || to_record.is_some()).await?,
        };
        let bounds = SweepBounds { floor: head.floor(), ..bounds };
        let store_now_ms = listed[0].iter().map(|commit| commit.modified_ms).max().unwrap_or(0);
        let mut late_keys = Vec::new();
        let (mut dead, mut has_orphans) = (Vec::<ListedObject>::new(), false);
        for object in listed.into_iter().flatten() {
            if let Some(key) = object.key.strip_prefix(UPLOADS).and_then(|key| key.strip_prefix('/')) {
                match bounds.has_passed(key) {
                    Some(true) => store.abandon_upload(UPLOADS, key).await?,
                    _ => has_orphans |= next_cycle_passes(&head, key),
                }
                continue;
            }
            let target = Object::parse(&object.key);
            if let Some(target) = target {
                // An object that has died since the epoch began has not had its grace period.
                let is_in_base = liveness.in_base.contains(&target);
                if !liveness.covers(target) || (is_in_base && has_grace) {
                    continue;
                }
                if liveness.in_head.contains(&target) {
                    let is_early = |base: &State| target.epoch().is_some_and(|epoch| epoch < base.epoch());
                    late_keys.extend((!is_in_base && to_record.is_some_and(is_early)).then_some(object.key));
                    continue;
                }
            }
            if bounds.has_passed(&object.key) == Some(true)
                || is_old_probe(&object.key, object.modified_ms, store_now_ms)
            {
                dead.push(object);
            } else if matches!(target, Some(Object::Segment { .. } | Object::Page { .. }))
                || keys::parse_inbox_object(&object.key).is_some()
            {
                has_orphans |= next_cycle_passes(&head, &object.key);
            }
        }
        self.spare_pinned(&mut dead, (&head, base.as_ref()), &mut liveness);
        has_orphans |= liveness.is_held_back;
        let (count, size_bytes) = (dead.len() as u64, dead.iter().map(|object| object.size_bytes).sum::<u64>());
        store.delete(&dead.into_iter().map(|object| object.key).collect::<Vec<_>>()).await?;
        let mut staged_bytes = 0;
        for prefix in [keys::MANIFEST, keys::SEGMENTS, PROBES] {
            let is_dead = move |key: &str, modified_ms: i64| {
                bounds.has_passed(key).unwrap_or_else(|| is_old_probe(key, modified_ms, store_now_ms))
            };
            let (spared, freed_bytes) = store.clear_staging(prefix, is_dead).await?;
            has_orphans |= spared.iter().any(|key| next_cycle_passes(&head, key));
            staged_bytes += freed_bytes;
        }
        {
            let mut summary = self.summary.lock();
            summary.deleted_objects += count;
            summary.deleted_bytes += size_bytes + staged_bytes;
        }
        if let Some(base) = to_record.filter(|_| liveness.is_complete()) {
            self.record_sweep(base, late_keys, full_scan).await?;
        }
        self.finish_erasures(erasures, liveness.is_complete()).await?;
        Ok(has_orphans)
    }

    /// Lists every object, and walks the whole index. It walks that of `base` only for `needs_base` or for a pin.
    async fn survey_all(&self, base: Option<&State>, needs_base: bool) -> Result<Survey, CompactError> {
        let (listed, head) = (self.list_from(Epoch::ZERO).await?, self.manifest.sync().await?);
        let base = base.filter(|_| needs_base || head.backup_destinations().any(|backup| backup.pin.is_some()));
        Ok(Survey { liveness: self.full_liveness(&head, base).await?, listed, head })
    }

    /// Looks only at what has been written or has died since the baseline. Returns `None` if that is not enough.
    async fn survey_changes(&self, base: &State) -> Result<Option<Survey>, CompactError> {
        let Some(baseline) = self.read_baseline(Some(base)).await? else { return Ok(None) };
        let Some(changes) = self.index_changes(&baseline, base).await? else { return Ok(None) };
        let mut listed = self.list_from(changes.first_epoch(&baseline)).await?;
        let head = self.manifest.sync().await?;
        let [_, segments, pages, ..] = &mut listed;
        segments.append(pages);
        let liveness = self.liveness_since((baseline, changes), [&head, base], segments).await?;
        Ok(liveness.map(|liveness| Survey { listed, head, liveness }))
    }

    /// Lists the objects under each of [`PREFIXES`], leaving out the segments and pages of epochs before `epoch`.
    async fn list_from(&self, epoch: Epoch) -> Result<[Vec<ListedObject>; PREFIXES.len()], CompactError> {
        let commits_after = self.first_unswept_volume().await?.map(keys::volume).unwrap_or_default();
        let list = async |prefix| {
            let after = match prefix {
                keys::COMMITS => commits_after.clone(),
                keys::SEGMENTS | keys::PAGES if epoch > Epoch::ZERO => keys::epoch_start(prefix, epoch),
                _ => String::new(),
            };
            self.manifest.store().list_objects_after(prefix, &after).await
        };
        let listed = futures_util::future::try_join_all(PREFIXES.map(list)).await?;
        Ok(listed.try_into().expect("there is a listing for each prefix"))
    }

    /// Where the listing of commits can begin, or `None` for the start. A bucket with versions keeps a marker for each
    /// deleted commit, and takes minutes to list past millions of them.
    ///
    /// The sweep that left the oldest checkpoint deleted every earlier commit that this checkpoint does not refer to.
    async fn first_unswept_volume(&self) -> Result<Option<u64>, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let head = self.manifest.snapshot();
        let lists_all = head.epoch().0.is_multiple_of(EPOCHS_PER_FULL_LISTING)
            || head.all_erasures().any(|erasures| erasures.uncollected().next().is_some());
        drop(head);
        if !chain.store().is_versioned() || lists_all || self.options.gc_grace.is_zero() {
            return Ok(None);
        }
        let listed = chain.store().list(keys::CHECKPOINTS, "").await?;
        let Some(volume) = listed.iter().find_map(|key| keys::parse_checkpoint(key)) else { return Ok(None) };
        // Damage to the checkpoint is for other jobs to report.
        let Ok(Some(state)) = chain.read_state(&keys::checkpoint(volume), volume).await else { return Ok(None) };
        // Only top-level extents need checking, since an extent that points into a commit is fresh, and so never in a
        // page.
        let extents =
            state.all_topics().flat_map(|topic| topic.partitions()).flat_map(|(_, partition)| partition.extents());
        let volumes = extents.filter_map(|extent| match Object::of(&extent.block) {
            Object::Commit(slot) => Some(slot.volume),
            _ => None,
        });
        Ok(Some(volumes.fold(volume, u64::min)))
    }
}

impl SweepBounds {
    /// Whether `key` lies below the bounds, so that nothing written under it from now on can matter. It is `None` for a
    /// key that no bound applies to.
    fn has_passed(self, key: &str) -> Option<bool> {
        match Object::parse(key) {
            Some(Object::Segment { epoch, .. } | Object::Page { epoch, .. }) => {
                Some(epoch < self.floor || !Guard::CollectsBelowFloor.is_on())
            }
            Some(Object::Commit(slot)) => Some(slot.volume < self.retired_volumes),
            Some(Object::TransactionMarker) | None => {
                let volume = keys::parse_volume_folder(key).or(keys::parse_retired(key));
                let checkpoint = keys::parse_checkpoint(key).or(keys::parse_spare(key));
                let is_retired = volume.map(|volume| volume < self.retired_volumes);
                let is_below_floor = keys::parse_inbox_object(key).map(|epoch| epoch < self.floor);
                is_retired.or(checkpoint.map(|volume| volume < self.oldest_checkpoint)).or(is_below_floor)
            }
        }
    }
}

/// Whether the next cycle's bounds would pass `key`. A key that none would pass must not cause cycles forever.
fn next_cycle_passes(head: &State, key: &str) -> bool {
    let volume = head.next_slot().volume;
    SweepBounds { floor: head.epoch().next(), retired_volumes: volume + 1, oldest_checkpoint: volume }.has_passed(key)
        == Some(true)
}

/// Whether `key` is a probe that has been left behind, by the store's own clock as its newest commit shows it.
fn is_old_probe(key: &str, modified_ms: i64, store_now_ms: i64) -> bool {
    is_probe(key) && store_now_ms.saturating_sub(modified_ms) > PROBE_LIFETIME_MS
}
