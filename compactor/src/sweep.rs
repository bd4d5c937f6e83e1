//! Sweep: lists the bucket, and deletes what lies below the fences and is not referred to.

use std::collections::BTreeSet;

use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::State;
use siltlog_store::{Listed, PROBES, UPLOADS, is_probe};

use crate::{CompactError, Compactor};

/// Whatever lies below these, and is not referred to, is dead.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fences {
    pub floor: u64,
    pub retired_volumes: u64,
    pub oldest_checkpoint: u64,
}

/// A probe takes seconds.
const PROBE_LIFETIME_MS: i64 = 3_600_000;
/// A paused writer can fill a slot of any retired volume, so now and then all of them are listed.
const EPOCHS_PER_FULL_LISTING: u64 = 128;

impl Compactor {
    /// Returns whether it met an orphan that is not yet below the fences.
    pub(crate) async fn sweep(&self, fences: Fences, base: Option<State>) -> Result<bool, CompactError> {
        let store = self.manifest.store();
        // They are deleted in this order. `first_unswept_volume` needs the checkpoints to outlast the commits.
        let prefixes =
            [keys::COMMITS, keys::SEGMENTS, keys::PAGES, keys::CHECKPOINTS, keys::SPARES, keys::INBOX, UPLOADS, PROBES];
        let commits_after = self.first_unswept_volume().await?.map(keys::volume).unwrap_or_default();
        let list = |prefix| store.inventory_after(prefix, if prefix == keys::COMMITS { &commits_after } else { "" });
        let listed = futures_util::future::try_join_all(prefixes.map(list)).await?;
        // The floor and the references come from one state, in which nothing below the floor can gain a reference.
        let head = self.manifest.sync().await?;
        let fences = Fences { floor: head.floor(), ..fences };
        let census = self.census(&head).await;
        let is_whole = census.errors.is_empty();
        census.errors.into_iter().try_for_each(|error| self.blame(error).map(drop))?;
        // What died since the epoch began has not had its grace.
        let lately = match base {
            Some(base) => self.census(&base).await.objects,
            None => BTreeSet::new(),
        };
        let store_now_ms = listed[0].iter().map(|commit| commit.modified_ms).max().unwrap_or(0);
        let (mut dead, mut has_strays) = (Vec::<Listed>::new(), false);
        for object in listed.into_iter().flatten() {
            if let Some(key) = object.key.strip_prefix(UPLOADS).and_then(|key| key.strip_prefix('/')) {
                match fences.has_passed(key) {
                    Some(true) => store.abandon_upload(UPLOADS, key).await?,
                    _ => has_strays |= can_pass(&head, key),
                }
                continue;
            }
            let target = Object::parse(&object.key);
            // A page that cannot be read may refer to any segment or page.
            let is_wanted = |target| {
                census.objects.contains(&target)
                    || lately.contains(&target)
                    || !(is_whole || matches!(target, Object::Commit(_)))
            };
            if target.is_some_and(is_wanted) {
                continue;
            }
            if fences.has_passed(&object.key) == Some(true)
                || is_old_probe(&object.key, object.modified_ms, store_now_ms)
            {
                dead.push(object);
            } else if matches!(target, Some(Object::Segment { .. } | Object::Page { .. }))
                || keys::parse_letter(&object.key).is_some()
            {
                has_strays |= can_pass(&head, &object.key);
            }
        }
        let (count, size_bytes) = (dead.len() as u64, dead.iter().map(|object| object.size_bytes).sum::<u64>());
        store.delete(&dead.into_iter().map(|object| object.key).collect::<Vec<_>>()).await?;
        let mut staged_bytes = 0;
        for prefix in [keys::MANIFEST, keys::SEGMENTS, PROBES] {
            let is_dead = move |key: &str, modified_ms: i64| {
                fences.has_passed(key).unwrap_or_else(|| is_old_probe(key, modified_ms, store_now_ms))
            };
            let (spared, freed_bytes) = store.clear_staging(prefix, is_dead).await?;
            has_strays |= spared.iter().any(|key| can_pass(&head, key));
            staged_bytes += freed_bytes;
        }
        let mut summary = self.summary.lock();
        summary.deleted_objects += count;
        summary.deleted_bytes += size_bytes + staged_bytes;
        Ok(has_strays)
    }

    /// Where the listing of commits can begin, or `None` for the start. A bucket with versions keeps a marker for each
    /// deleted commit, and takes minutes to list past millions of them.
    ///
    /// The sweep that left the oldest checkpoint deleted every earlier commit that this checkpoint does not refer to.
    async fn first_unswept_volume(&self) -> Result<Option<u64>, CompactError> {
        let chain = Chain::new(self.manifest.store().clone());
        let lists_all = self.manifest.snapshot().epoch().is_multiple_of(EPOCHS_PER_FULL_LISTING);
        if !chain.store().is_versioned() || lists_all || self.options.gc_grace.is_zero() {
            return Ok(None);
        }
        let listed = chain.store().list(keys::CHECKPOINTS, "").await?;
        let Some(volume) = listed.iter().find_map(|key| keys::parse_checkpoint(key)) else { return Ok(None) };
        // Damage to the checkpoint is for other jobs to report.
        let Ok(Some(state)) = chain.read_state(&keys::checkpoint(volume), volume).await else { return Ok(None) };
        // Extents in commits are fresh, and so never in a page.
        let extents = state.all_topics().flat_map(|topic| topic.partitions()).flat_map(|(_, one)| one.extents());
        let volumes = extents.filter_map(|extent| match Object::of(&extent.block) {
            Object::Commit(slot) => Some(slot.volume),
            _ => None,
        });
        Ok(Some(volumes.fold(volume, u64::min)))
    }
}

impl Fences {
    /// Whether nothing that is written under `key` from now on can matter; `None` for a key that no fence is for.
    fn has_passed(self, key: &str) -> Option<bool> {
        match Object::parse(key) {
            Some(Object::Segment { epoch, .. } | Object::Page { epoch, .. }) => {
                Some(epoch < self.floor || !Guard::CollectsBelowFloor.is_on())
            }
            Some(Object::Commit(slot)) => Some(slot.volume < self.retired_volumes),
            Some(Object::Nowhere) | None => {
                let volume = keys::parse_volume_folder(key).or(keys::parse_retired(key));
                let checkpoint = keys::parse_checkpoint(key).or(keys::parse_spare(key));
                let is_retired = volume.map(|volume| volume < self.retired_volumes);
                let is_void = keys::parse_letter(key).map(|epoch| epoch < self.floor);
                is_retired.or(checkpoint.map(|volume| volume < self.oldest_checkpoint)).or(is_void)
            }
        }
    }
}

/// Whether the next cycle would pass `key`. A name that none would pass must not cause cycles for ever.
fn can_pass(head: &State, key: &str) -> bool {
    let volume = head.next_slot().volume;
    Fences { floor: head.epoch() + 1, retired_volumes: volume + 1, oldest_checkpoint: volume }.has_passed(key)
        == Some(true)
}

/// By the store's own clock, as its newest commit shows it.
fn is_old_probe(key: &str, modified_ms: i64, store_now_ms: i64) -> bool {
    is_probe(key) && store_now_ms.saturating_sub(modified_ms) > PROBE_LIFETIME_MS
}
