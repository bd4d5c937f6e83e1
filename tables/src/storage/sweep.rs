//! Deletes the files that no kept snapshot, running query or later commit can need. Only names decide that, never a
//! clock, and a name that Siltlog would not have given is left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use siltlog_guards::Guard;
use siltlog_store::ListedObject;

use super::commit::ATTEMPT_PROPERTY;
use super::names::{
    DATA_FOLDER, HINT_PATH, KEYS_FOLDER, MANIFESTS_FOLDER, METADATA_FOLDER, Origin, RETIRED_FOLDER, metadata_path,
    retired_path, version_of_metadata,
};
use super::{Attempt, PARALLEL_REQUESTS, TableStore, TableVersion};
use crate::TableError;

/// What a sweep did and found.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct SweepSummary {
    pub deleted_files: u64,
    pub deleted_bytes: u64,
    /// The last write of the stalest attempt at a later version. If that attempt is dead, its files can be swept only
    /// once the version has been committed.
    pub abandoned_ms: Option<i64>,
}

/// When each attempt at a later version last wrote.
#[derive(Default, Clone)]
struct LaterAttempts(Arc<Mutex<BTreeMap<Origin, i64>>>);

/// A volume is retired once it is below the floor, or once this many have followed it. Queries that have begun need no
/// metadata file, so a long retention of snapshots need not keep one for each commit.
const KEPT_VOLUMES: u64 = 2;
/// A staging file of the hint or of a marker has no version in its name, so it is dead only at this age.
const STAGING_TIMEOUT_MS: i64 = 24 * 3_600_000;

impl TableStore {
    /// Deletes what `current` shows to be garbage. It need not be the newest version. `live_side_files` has the keys of
    /// the side files that it refers to.
    pub async fn sweep(&self, current: &TableVersion, live_side_files: &[String]) -> Result<SweepSummary, TableError> {
        // An engine that followed a stale hint would find its files gone.
        self.repair_hint(current).await?;
        let (version, later) = (current.stored.version, LaterAttempts::default());
        let live_side_files = BTreeSet::from_iter(live_side_files);
        let (mut dead, mut below_floor) = (Vec::new(), BTreeMap::new());
        let floor = if Guard::TableSweepsBelowFloor.is_on() { current.floor() } else { u64::MAX };
        let winners = winners(current);
        let last_with_files = current.stored.metadata.current_snapshot().sequence_number;
        let deletes = current.files().filter_map(|file| Some(&file.deletes.as_ref()?.key));
        let mut unseen = BTreeSet::from_iter(current.files().map(|file| &file.key).chain(deletes));
        for folder in [DATA_FOLDER, MANIFESTS_FOLDER, KEYS_FOLDER] {
            for object in self.store.list_objects(&self.key(folder)).await? {
                unseen.remove(&object.key);
                let Some(origin) = Origin::of(self.path(&object.key)) else { continue };
                let has_lost = winners.get(&origin.version).is_some_and(|winner| *winner != origin.id);
                if origin.version > version.max(floor) {
                    later.note(origin, object.modified_ms);
                } else if folder == KEYS_FOLDER {
                    dead.extend((!live_side_files.contains(&object.key)).then_some(object));
                } else if has_lost || origin.version > last_with_files {
                    dead.push(object);
                } else if origin.version <= floor {
                    below_floor.insert(self.path(&object.key).to_owned(), object);
                }
            }
        }
        // If the folder was emptied or restored by hand, its numbers have started again, and these are another table's
        // files. Otherwise a sweep by a later version has been here.
        if self.store.get(&self.key(&metadata_path(version))).await?.as_ref() != Some(&current.stored.json) {
            return Ok(SweepSummary::default());
        }
        // Nothing else would notice that every query of the table fails.
        if let Some(key) = unseen.first()
            && !self.has_newer(current).await?
        {
            return Err(TableError::Missing { key: self.url_of(self.path(key)) });
        }
        match self.keep_files_of_floor(current, &mut below_floor).await {
            Ok(()) => dead.extend(below_floor.into_values()),
            // A sweep by a later version has taken this floor's manifests, and everything that lay below it.
            Err(TableError::Missing { .. }) if self.has_newer(current).await? => {}
            Err(error) => return Err(error),
        }
        let mut summary = SweepSummary::default();
        self.delete_counting(dead, &mut summary).await?;
        self.retire_volumes(current, &mut summary).await?;
        self.abandon_uploads(&later, |origin| origin.version <= version).await?;
        summary.deleted_bytes += self.clear_staging(current, &later).await?;
        summary.abandoned_ms = later.0.lock().values().copied().min();
        Ok(summary)
    }

    /// Deletes the files of an attempt that was given up. It does nothing if the attempt got as far as its commit.
    pub async fn discard(&self, attempt: &Attempt) -> Result<(), TableError> {
        let keys = Vec::from_iter(attempt.discardable_paths().iter().map(|path| self.key(path)));
        if !keys.is_empty() {
            self.abandon_uploads(&LaterAttempts::default(), |origin| origin == attempt.origin()).await?;
            self.store.delete(&keys).await?;
        }
        Ok(())
    }

    /// Takes out of `files`, which are listed by path, all that the floor's snapshot refers to.
    async fn keep_files_of_floor(
        &self,
        current: &TableVersion,
        files: &mut BTreeMap<String, ListedObject>,
    ) -> Result<(), TableError> {
        let metadata = &current.stored.metadata;
        let floor =
            if Guard::TableSweepsBelowFloor.is_on() { &metadata.snapshots[0] } else { metadata.current_snapshot() };
        let (list_path, manifests) = self.read_manifest_list(metadata, floor).await?;
        files.remove(&list_path);
        for manifest in manifests {
            let manifest = self.read_manifest(metadata, manifest, &current.manifests).await?;
            for path in manifest.entries.iter().map(|entry| &entry.path).chain([&manifest.file.path]) {
                files.remove(path);
            }
        }
        let is_doomed = |key: &str| files.contains_key(self.path(key));
        let deletes = current.files().filter_map(|file| Some(&file.deletes.as_ref()?.key));
        let mut live = current.files().map(|file| &file.key).chain(deletes);
        assert!(!live.any(|key| is_doomed(key)), "about to delete a file of the current snapshot");
        Ok(())
    }

    /// Deletes the metadata files of old volumes, among them any that a paused process has written again.
    async fn retire_volumes(&self, current: &TableVersion, summary: &mut SweepSummary) -> Result<(), TableError> {
        let version = current.stored.version;
        let first_kept = self.volume(current.floor()).max(self.volume(version).saturating_sub(KEPT_VOLUMES));
        let (mut old_volumes, mut to_empty) = (BTreeMap::<u64, Vec<_>>::new(), Vec::new());
        for object in self.store.list_objects(&self.key(METADATA_FOLDER)).await? {
            match version_of_metadata(self.path(&object.key)) {
                Some(old) if self.volume(old) < first_kept => {
                    old_volumes.entry(self.volume(old)).or_default().push(object)
                }
                // The volume has not been retired, so its numbers must stay taken.
                Some(old) if old < current.stored.first_kept_version() && object.size_bytes > 0 => {
                    summary.deleted_bytes += object.size_bytes;
                    to_empty.push(async move { self.put(self.path(&object.key), Vec::new()).await });
                }
                _ => {}
            }
        }
        for (volume, objects) in old_volumes {
            // The marker goes first: a deleted file's name is free again, so a paused process could take it and believe
            // that it had committed.
            self.put(&retired_path(volume), Vec::new()).await?;
            self.delete_counting(objects, summary).await?;
        }
        stream::iter(to_empty).buffered(PARALLEL_REQUESTS).try_collect().await
    }

    /// Aborts the multipart uploads of the attempts that `is_dead` accepts.
    async fn abandon_uploads(&self, later: &LaterAttempts, is_dead: impl Fn(Origin) -> bool) -> Result<(), TableError> {
        let notes = self.uploads_folder();
        for note in self.store.list_objects(&notes).await? {
            let key = &note.key[notes.len() + 1..];
            match key.strip_prefix(&self.prefix).and_then(Origin::of) {
                Some(origin) if is_dead(origin) => self.store.abandon_upload(&notes, key).await?,
                Some(origin) => later.note(origin, note.modified_ms),
                None => {}
            }
        }
        Ok(())
    }

    /// Deletes a directory's half-written files and, if the table has been deleted, its empty folders. Returns the
    /// bytes freed.
    async fn clear_staging(&self, current: &TableVersion, later: &LaterAttempts) -> Result<u64, TableError> {
        let (version, is_dropped) = (current.stored.version, current.stored.is_dropped());
        let (prefix, later, removal_ms) = (self.prefix.clone(), later.clone(), self.store.host().now().removal_ms);
        let is_dead = move |key: &str, modified_ms: i64| {
            let path = key.strip_prefix(&prefix).unwrap_or_default();
            if let Some(origin) = Origin::of(path) {
                if origin.version > version {
                    later.note(origin, modified_ms);
                }
                origin.version <= version
            } else if path == HINT_PATH || path.split_once('/').is_some_and(|(folder, _)| folder == RETIRED_FOLDER) {
                modified_ms < removal_ms - STAGING_TIMEOUT_MS
            } else {
                version_of_metadata(path).is_some_and(|staged| staged <= version)
                    || is_dropped && [DATA_FOLDER, MANIFESTS_FOLDER, KEYS_FOLDER].contains(&path)
            }
        };
        Ok(self.store.clear_staging(self.prefix.trim_end_matches('/'), is_dead).await?.1)
    }

    async fn delete_counting(&self, objects: Vec<ListedObject>, summary: &mut SweepSummary) -> Result<(), TableError> {
        summary.deleted_files += objects.len() as u64;
        summary.deleted_bytes += objects.iter().map(|object| object.size_bytes).sum::<u64>();
        Ok(self.store.delete(&Vec::from_iter(objects.into_iter().map(|object| object.key))).await?)
    }
}

impl LaterAttempts {
    fn note(&self, origin: Origin, written_ms: i64) {
        let mut attempts = self.0.lock();
        let last_ms = attempts.entry(origin).or_insert(written_ms);
        *last_ms = written_ms.max(*last_ms);
    }
}

/// Returns the attempt that committed each version, where `current` still says so.
fn winners(current: &TableVersion) -> BTreeMap<u64, i64> {
    let own = current.stored.property(ATTEMPT_PROPERTY).and_then(|id| Some((current.stored.version, id.parse().ok()?)));
    let snapshots = current.stored.metadata.snapshots.iter();
    snapshots.map(|snapshot| (snapshot.sequence_number, snapshot.snapshot_id)).chain(own).collect()
}
