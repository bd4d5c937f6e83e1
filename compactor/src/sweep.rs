//! The deleting half of collection: lists the bucket, and deletes what lies below the bounds and is not referred to.

use std::collections::BTreeSet;

use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{Epoch, State};
use siltlog_store::{ListedObject, PROBES, UPLOADS, is_probe};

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

impl Compactor {
    /// Deletes the dead objects, except those that `base`, the checkpoint at the start of the epoch, refers to. Returns
    /// whether it met an orphan that the next cycle could delete.
    pub(crate) async fn sweep(&self, bounds: SweepBounds, base: Option<State>) -> Result<bool, CompactError> {
        let store = self.manifest.store();
        // Objects are deleted in this order. `first_unswept_volume` needs the checkpoints to outlast the commits.
        let prefixes =
            [keys::COMMITS, keys::SEGMENTS, keys::PAGES, keys::CHECKPOINTS, keys::SPARES, keys::INBOX, UPLOADS, PROBES];
        let commits_after = self.first_unswept_volume().await?.map(keys::volume).unwrap_or_default();
        let list = |prefix| store.list_objects_after(prefix, if prefix == keys::COMMITS { &commits_after } else { "" });
        let listed = futures_util::future::try_join_all(prefixes.map(list)).await?;
        // The floor and the references come from one state, in which nothing below the floor can gain a reference.
        let head = self.manifest.sync().await?;
        let bounds = SweepBounds { floor: head.floor(), ..bounds };
        let referenced = self.referenced_objects(&head).await;
        let is_complete = referenced.errors.is_empty();
        referenced.errors.into_iter().try_for_each(|error| self.note_unreadable(error).map(drop))?;
        // An object that has died since the epoch began has not had its grace period.
        let in_grace = match base {
            Some(base) => self.referenced_objects(&base).await.objects,
            None => BTreeSet::new(),
        };
        let store_now_ms = listed[0].iter().map(|commit| commit.modified_ms).max().unwrap_or(0);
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
            // A page that cannot be read may refer to any segment or page.
            let is_wanted = |target| {
                referenced.objects.contains(&target)
                    || in_grace.contains(&target)
                    || !(is_complete || matches!(target, Object::Commit(_)))
            };
            if target.is_some_and(is_wanted) {
                continue;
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
        let mut summary = self.summary.lock();
        summary.deleted_objects += count;
        summary.deleted_bytes += size_bytes + staged_bytes;
        Ok(has_orphans)
    }

    /// Where the listing of commits can begin, or `None` for the start. A bucket with versions keeps a marker for each
    /// deleted commit, and takes minutes to list past millions of them.
    ///
    /// The sweep that left the oldest checkpoint deleted every earlier commit that this checkpoint does not refer to.
    async fn first_unswept_volume(&self) -> Result<Option<u64>, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let lists_all = self.manifest.snapshot().epoch().0.is_multiple_of(EPOCHS_PER_FULL_LISTING);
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
