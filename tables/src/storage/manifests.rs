//! Chooses which manifests a commit keeps, and which it writes.
//!
//! New files go into a new manifest at the end. A manifest is merged with the one before it unless that is at least
//! twice its size. So a snapshot has few manifests, and each entry is rewritten only a few times on its way into a full
//! one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::load::LoadedManifest;
use crate::iceberg::{EntryStatus, ManifestEntry};

/// One manifest of the next snapshot.
pub(super) enum PlannedManifest {
    Kept(Arc<LoadedManifest>),
    Written(Vec<ManifestEntry>),
}

/// What a commit does to the data files, or to the delete files.
pub(super) struct ManifestChange<'a> {
    pub snapshot_id: i64,
    pub added: Vec<ManifestEntry>,
    /// The paths of the data files whose entries go, or whose delete files' entries go.
    pub removed: &'a BTreeSet<&'a str>,
    /// No earlier snapshot is kept, so there is no need to record what was removed since.
    pub is_first: bool,
    /// The table has been moved, so every manifest has wrong paths.
    pub rewrites_all: bool,
}

/// Removing a file rewrites its manifest, so this limit bounds the cost of that.
const MAX_MANIFEST_BYTES: usize = 1 << 20;
/// Two manifests that must be written anyway are merged up to this size, which saves a PUT.
const SMALL_MANIFEST_BYTES: usize = 32 << 10;

impl ManifestChange<'_> {
    pub fn plan<'m>(mut self, earlier: impl Iterator<Item = &'m Arc<LoadedManifest>>) -> Vec<PlannedManifest> {
        let mut planned = Vec::new();
        for manifest in earlier {
            push_merging(&mut planned, self.carry_over(manifest));
        }
        // Each manifest of a large commit then covers few partitions, and engines skip the others.
        self.added.sort_by(|a, b| (a.period, &a.path).cmp(&(b.period, &b.path)));
        let (mut entries, mut weight_bytes) = (Vec::new(), 0);
        for entry in self.added {
            weight_bytes += entry.weight_bytes();
            if weight_bytes > MAX_MANIFEST_BYTES {
                push_merging(&mut planned, PlannedManifest::Written(std::mem::take(&mut entries)));
                weight_bytes = entry.weight_bytes();
            }
            entries.push(entry);
        }
        push_merging(&mut planned, PlannedManifest::Written(entries));
        planned.into_iter().map(|(manifest, _)| manifest).collect()
    }

    fn carry_over(&self, manifest: &Arc<LoadedManifest>) -> PlannedManifest {
        let is_removed = |entry: &ManifestEntry| {
            self.removed.contains(entry.referenced_path.as_ref().unwrap_or(&entry.path).as_str())
        };
        let kept = PlannedManifest::Kept(manifest.clone());
        // The entry of a file that was removed earlier has its columns' bounds, which may be an erased record's values.
        let has_stale_entries = self.is_first && manifest.file.files[EntryStatus::Deleted as usize] > 0;
        if !self.rewrites_all && !has_stale_entries && !manifest.entries.iter().any(is_removed) {
            return kept;
        }
        let mut entries = kept.into_entries();
        for entry in entries.iter_mut().filter(|entry| is_removed(entry)) {
            (entry.status, entry.snapshot_id) = (EntryStatus::Deleted, self.snapshot_id);
        }
        entries.retain(|entry| entry.is_live() || !self.is_first);
        PlannedManifest::Written(entries)
    }
}

impl PlannedManifest {
    fn entries(&self) -> &[ManifestEntry] {
        match self {
            Self::Kept(manifest) => &manifest.entries,
            Self::Written(entries) => entries,
        }
    }

    fn into_entries(self) -> Vec<ManifestEntry> {
        let existing = |entry: &ManifestEntry| ManifestEntry { status: EntryStatus::Existing, ..entry.clone() };
        match self {
            Self::Kept(manifest) => manifest.entries.iter().map(existing).collect(),
            Self::Written(entries) => entries,
        }
    }
}

/// Adds `next` to `planned`, which has each manifest with its weight.
fn push_merging(planned: &mut Vec<(PlannedManifest, usize)>, mut next: PlannedManifest) {
    let mut next_bytes: usize = next.entries().iter().map(ManifestEntry::weight_bytes).sum();
    if next_bytes == 0 {
        return;
    }
    while let Some((last, last_bytes)) = planned.pop_if(|(last, last_bytes)| {
        let are_both_written = matches!((&*last, &next), (PlannedManifest::Written(_), PlannedManifest::Written(_)));
        let merged_bytes = *last_bytes + next_bytes;
        *last_bytes < 2 * next_bytes && merged_bytes <= MAX_MANIFEST_BYTES
            || are_both_written && merged_bytes <= SMALL_MANIFEST_BYTES
    }) {
        let mut entries = last.into_entries();
        entries.extend(next.into_entries());
        (next, next_bytes) = (PlannedManifest::Written(entries), last_bytes + next_bytes);
    }
    planned.push((next, next_bytes));
}
