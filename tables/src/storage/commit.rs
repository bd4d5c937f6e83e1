//! Commits a change: writes its manifests and its manifest list, then the next metadata file, then the hint.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use siltlog_export::Partitioning;
use siltlog_store::Now;

use super::load::LoadedManifest;
use super::manifests::{ManifestChange, PlannedManifest};
use super::names::{MANIFESTS_FOLDER, Origin, metadata_path};
use super::{
    Attempt, DROPPED_PROPERTY, DataFile, DeleteFile, PARALLEL_REQUESTS, StoredMetadata, TableStore, TableVersion,
};
use crate::TableError;
use crate::iceberg::{
    EntryStatus, ManifestContent, ManifestEncoder, ManifestEntry, MetadataUpdate, Metrics, Operation, Schema, Snapshot,
    TableMetadata, encode_manifest_list,
};

/// How the next version differs from its base.
#[derive(Debug, Clone)]
pub struct TableChange {
    /// What the new snapshot does, or `None` if no file changes and there is no need for one.
    pub operation: Option<Operation>,
    /// If this is not the base's, the table starts afresh, without the base's schemas and snapshots. It keeps the files
    /// that are not removed.
    pub table_uuid: u128,
    pub partitioning: Partitioning,
    /// The columns that engines see.
    pub schema: Schema,
    pub last_column_id: i32,
    pub added: Vec<DataFile>,
    /// The keys of the data files that go, each with its delete file.
    pub removed: Vec<String>,
    /// New delete files, each with the key of its data file, whose earlier delete file goes.
    pub deletes: Vec<(String, DeleteFile)>,
    /// All the table's properties. None is carried over from the base.
    pub properties: BTreeMap<String, String>,
    /// What the snapshot's summary has beside its operation and its counts.
    pub summary: BTreeMap<String, String>,
    pub now: Now,
    pub snapshot_retention_ms: i64,
    /// Only the current snapshot is kept.
    pub forgets_snapshots: bool,
}

/// The property with the id of the attempt that committed a version. It also makes each attempt's JSON its own.
pub(super) const ATTEMPT_PROPERTY: &str = "siltlog.attempt";

impl TableStore {
    /// Commits `change` as the version after `base`. If `base` was committed at another location, the new version has
    /// all its manifests and delete files written again, with this location's paths, and no earlier snapshots.
    ///
    /// After an error the change may have been committed all the same, so its files are left to a sweep.
    pub async fn commit(
        &self,
        base: Option<&TableVersion>,
        attempt: &Attempt,
        mut change: TableChange,
    ) -> Result<TableVersion, TableError> {
        let version = attempt.version;
        assert_eq!(version, base.map_or(0, |base| base.stored.version) + 1, "about to commit on the wrong base");
        let table_uuid = uuid::Uuid::from_u128(change.table_uuid).to_string();
        let moved = base.filter(|base| base.stored.is_moved(self));
        let continued = base.filter(|TableVersion { stored: StoredMetadata { metadata, .. }, .. }| {
            moved.is_none() && metadata.table_uuid == table_uuid && metadata.partitioning() == change.partitioning
        });
        change.forgets_snapshots |= continued.is_none() || change.properties.contains_key(DROPPED_PROPERTY);
        if base.is_some_and(|base| base.is_unread) {
            assert!(change.operation.is_some(), "about to keep a snapshot whose files are unknown");
            change.forgets_snapshots = true;
        }
        if let Some(moved) = moved {
            self.relocate_deletes(moved, attempt, &mut change).await?;
        }

        let earlier = continued.map(|base| (&base.stored.metadata, base.stored.url.as_str()));
        let (manifests, files, snapshot) = match (change.operation, continued) {
            (None, Some(base)) => {
                let is_unchanged = change.added.is_empty() && change.removed.is_empty() && change.deletes.is_empty();
                assert!(is_unchanged, "about to change files without a snapshot");
                (base.manifests.clone(), base.files().cloned().collect(), None)
            }
            (operation, _) => {
                let schema_id = TableMetadata::schema_id_after(earlier.map(|(metadata, _)| metadata), &change.schema);
                let (manifests, list_path) = self.write_manifests(base, attempt, &change, schema_id).await?;
                let files = self.files_in(&manifests).expect("a change leaves each file once, with its own deletes");
                let mut summary = std::mem::take(&mut change.summary);
                if let (None, Some(base)) = (operation, base) {
                    let unchanged = base.stored.metadata.current_snapshot().summary.clone();
                    summary = unchanged.into_iter().filter(|(name, _)| name.contains('.')).chain(summary).collect();
                }
                summary.insert("operation".into(), operation.unwrap_or(Operation::Replace).name().into());
                summary.extend(counts(attempt, &manifests, &files));
                let snapshot = Snapshot {
                    snapshot_id: attempt.id,
                    parent_snapshot_id: None,
                    sequence_number: version,
                    timestamp_ms: change.now.stamp_ms,
                    manifest_list: self.url_of(&list_path),
                    summary,
                    schema_id,
                };
                (manifests, files, Some(snapshot))
            }
        };

        change.properties.insert(ATTEMPT_PROPERTY.into(), attempt.id.to_string());
        let metadata = TableMetadata::next(MetadataUpdate {
            base: earlier,
            version,
            table_uuid,
            location: &self.url,
            partitioning: change.partitioning,
            schema: change.schema,
            last_column_id: change.last_column_id,
            properties: change.properties,
            snapshot,
            now: change.now,
            snapshot_retention_ms: change.snapshot_retention_ms,
            forgets_snapshots: change.forgets_snapshots,
        });
        let json = Bytes::from(metadata.encode());
        // A version that Siltlog could not read back would stop the table for good.
        assert!(TableMetadata::decode(&json, version).is_ok(), "about to commit metadata that cannot be read");
        attempt.begin_commit();
        self.create_version(version, &json).await?;
        let stored = StoredMetadata { version, json, metadata, url: self.url_of(&metadata_path(version)) };
        if let Err(error) = self.move_hint(&stored).await {
            tracing::warn!("engines that read {} without a catalog do not see its last commit yet: {error}", self.url);
        }
        Ok(TableVersion::new(stored, manifests, files))
    }

    /// Adds to `change` a new delete file for each one that it would keep, since those have the old location's paths.
    async fn relocate_deletes(
        &self,
        base: &TableVersion,
        attempt: &Attempt,
        change: &mut TableChange,
    ) -> Result<(), TableError> {
        let replaced = BTreeSet::from_iter(change.removed.iter().chain(change.deletes.iter().map(|(key, _)| key)));
        let kept = base.files().filter(|file| !replaced.contains(&file.key));
        let copies = kept.filter_map(|file| Some((file, file.deletes.as_ref()?))).map(|(file, deletes)| async move {
            let positions = self.read_deletes(deletes).await?;
            Ok::<_, TableError>((file.key.clone(), self.write_deletes(attempt, file, &positions).await?))
        });
        let copies: Vec<_> = stream::iter(Vec::from_iter(copies)).buffered(PARALLEL_REQUESTS).try_collect().await?;
        change.deletes.extend(copies);
        Ok(())
    }

    /// Writes the new snapshot's manifests and their list. Returns all its manifests, and the list's path.
    async fn write_manifests(
        &self,
        base: Option<&TableVersion>,
        attempt: &Attempt,
        change: &TableChange,
        schema_id: i32,
    ) -> Result<(Vec<Arc<LoadedManifest>>, String), TableError> {
        let encoder = ManifestEncoder {
            location: &self.url,
            schema: &change.schema,
            schema_id,
            partitioning: change.partitioning,
            snapshot_id: attempt.id,
            sequence_number: attempt.version,
        };
        let (mut manifests, mut uploads) = (Vec::new(), Vec::new());
        for (content, planned) in self.plan_manifests(base, attempt, change) {
            manifests.push(match planned {
                PlannedManifest::Kept(manifest) => manifest,
                PlannedManifest::Written(mut entries) => {
                    let path = attempt.new_path(MANIFESTS_FOLDER, "manifest", "avro");
                    let (bytes, file) = encoder.encode(path.clone(), content, &entries);
                    uploads.push((path, bytes));
                    entries.retain(ManifestEntry::is_live);
                    Arc::new(LoadedManifest { file, entries })
                }
            });
        }
        let (list_path, listed) =
            (attempt.new_path(MANIFESTS_FOLDER, "list", "avro"), manifests.iter().map(|manifest| &manifest.file));
        uploads.push((list_path.clone(), encode_manifest_list(listed, &self.url, attempt.id, attempt.version)));
        let puts = uploads.into_iter().map(|(path, bytes)| async move { self.put(&path, bytes).await });
        stream::iter(Vec::from_iter(puts)).buffered(PARALLEL_REQUESTS).try_collect::<()>().await?;
        Ok((manifests, list_path))
    }

    fn plan_manifests(
        &self,
        base: Option<&TableVersion>,
        attempt: &Attempt,
        change: &TableChange,
    ) -> Vec<(ManifestContent, PlannedManifest)> {
        let in_base = |key: &str| base.and_then(|base| base.file(key));
        assert!(change.removed.iter().all(|key| in_base(key).is_some()), "about to remove a file that the table lacks");
        let removed = BTreeSet::from_iter(change.removed.iter().map(|key| self.path(key)));
        if let Some(base) = base.filter(|base| base.stored.metadata.partitioning() != change.partitioning) {
            assert_eq!(removed.len(), base.files().count(), "about to keep files of another partitioning");
        }
        let new_entry = |key: &str, file: &DataFile| {
            // A sweep may already have deleted a file that was written for any other attempt.
            assert_eq!(Origin::of(self.path(key)), Some(attempt.origin()), "about to commit another attempt's file");
            ManifestEntry {
                status: EntryStatus::Added,
                snapshot_id: attempt.id,
                sequence_number: attempt.version,
                path: self.path(key).to_owned(),
                period: file.period,
                rows: file.rows,
                size_bytes: file.size_bytes,
                metrics: file.metrics.clone(),
                referenced_path: None,
            }
        };
        let added = BTreeMap::from_iter(change.added.iter().map(|file| (file.key.as_str(), file)));
        let attached = change.added.iter().filter_map(|file| Some((&file.key, file.deletes.as_ref()?)));
        let deletes = BTreeMap::from_iter(attached.chain(change.deletes.iter().map(|(key, deletes)| (key, deletes))));
        let (mut delete_entries, mut with_new_deletes) = (Vec::new(), removed.clone());
        for (key, deletes) in deletes.into_iter().filter(|(key, _)| !removed.contains(self.path(key))) {
            let file = added.get(key.as_str()).copied().or_else(|| in_base(key));
            let (file, path) = (file.expect("a delete file's data file is in the table"), self.path(key));
            with_new_deletes.insert(path);
            delete_entries.extend((deletes.rows > 0).then(|| ManifestEntry {
                rows: deletes.rows,
                size_bytes: deletes.size_bytes,
                metrics: Metrics::of_delete_file(&self.url_of(path), deletes.rows),
                referenced_path: Some(path.to_owned()),
                ..new_entry(&deletes.key, file)
            }));
        }
        let data_entries = change.added.iter().map(|file| new_entry(&file.key, file)).collect();

        let (is_first, rewrites_all) = (change.forgets_snapshots, base.is_some_and(|base| base.stored.is_moved(self)));
        let mut planned = Vec::new();
        for (content, added, removed) in [
            (ManifestContent::Data, data_entries, &removed),
            (ManifestContent::Deletes, delete_entries, &with_new_deletes),
        ] {
            let earlier =
                base.iter().flat_map(|base| &base.manifests).filter(|earlier| earlier.file.content == content);
            let change = ManifestChange { snapshot_id: attempt.id, added, removed, is_first, rewrites_all };
            planned.extend(change.plan(earlier).into_iter().map(|manifest| (content, manifest)));
        }
        planned
    }
}

/// Returns the counts in a snapshot's summary, by which engines plan their queries.
fn counts(attempt: &Attempt, manifests: &[Arc<LoadedManifest>], files: &[DataFile]) -> Vec<(String, String)> {
    let deletes = || files.iter().filter_map(|file| file.deletes.as_ref());
    let sizes = files.iter().map(|file| file.size_bytes).chain(deletes().map(|file| file.size_bytes));
    let mut counts = BTreeMap::from([
        ("total-records", files.iter().map(|file| file.rows).sum()),
        ("total-data-files", files.len() as u64),
        ("total-delete-files", deletes().count() as u64),
        ("total-position-deletes", deletes().map(|file| file.rows).sum()),
        ("total-equality-deletes", 0),
        ("total-files-size", sizes.sum()),
    ]);
    for file in manifests.iter().map(|manifest| &manifest.file).filter(|file| file.snapshot_id == attempt.id) {
        let names = match file.content {
            ManifestContent::Data => ["added-data-files", "added-records", "deleted-data-files", "deleted-records"],
            ManifestContent::Deletes => {
                ["added-delete-files", "added-position-deletes", "removed-delete-files", "removed-position-deletes"]
            }
        };
        let changes = names.into_iter().zip([file.files[0], file.rows[0], file.files[2], file.rows[2]]);
        changes.filter(|(_, count)| *count > 0).for_each(|(name, count)| *counts.entry(name).or_default() += count);
    }
    counts.into_iter().map(|(name, count)| (name.to_owned(), count.to_string())).collect()
}
