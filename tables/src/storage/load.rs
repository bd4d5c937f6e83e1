//! Reads a version's manifests, to learn its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use super::names::Origin;
use super::{DataFile, DeleteFile, PARALLEL_REQUESTS, StoredMetadata, TableStore};
use crate::TableError;
use crate::iceberg::{ManifestEntry, ManifestFile, Snapshot, TableMetadata, decode_manifest, decode_manifest_list};

/// A committed version, with the files of its current snapshot.
#[derive(Debug, Clone)]
pub struct TableVersion {
    pub stored: StoredMetadata,
    pub(super) manifests: Vec<Arc<LoadedManifest>>,
    /// The data files, sorted by key.
    files: Arc<[DataFile]>,
    /// The manifests were not read, so the version seems to have no files.
    pub(super) is_unread: bool,
}

/// A manifest, and the entries in it that are not marked as deleted.
#[derive(Debug)]
pub(super) struct LoadedManifest {
    pub file: ManifestFile,
    pub entries: Vec<ManifestEntry>,
}

impl TableVersion {
    pub(super) fn new(stored: StoredMetadata, manifests: Vec<Arc<LoadedManifest>>, files: Vec<DataFile>) -> Self {
        Self { stored, manifests, files: files.into(), is_unread: false }
    }

    /// A base for a commit that replaces or removes every file, even if the manifests of `stored` cannot be read. That
    /// commit keeps no file and no earlier snapshot.
    pub fn without_files(stored: StoredMetadata) -> Self {
        Self { is_unread: true, ..Self::new(stored, Vec::new(), Vec::new()) }
    }

    pub fn is_unread(&self) -> bool {
        self.is_unread
    }

    /// The data files, in the order of their keys.
    pub fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.files.iter()
    }

    pub fn file(&self, key: &str) -> Option<&DataFile> {
        self.files.binary_search_by(|file| file.key.as_str().cmp(key)).ok().map(|at| &self.files[at])
    }

    /// Whether a commit would raise the floor.
    pub fn has_expired_snapshots(&self, removal_ms: i64, snapshot_retention_ms: i64) -> bool {
        self.stored.metadata.has_expired_snapshots(removal_ms, snapshot_retention_ms)
    }

    /// The version of the oldest snapshot that is kept.
    pub fn floor(&self) -> u64 {
        self.stored.metadata.snapshots[0].sequence_number
    }
}

impl TableStore {
    /// Reads the manifests of `stored` that `cached` lacks. Even if the table has been moved, every key that it returns
    /// lies under this location.
    pub async fn load(&self, stored: StoredMetadata, cached: Option<TableVersion>) -> Result<TableVersion, TableError> {
        let snapshot = stored.metadata.current_snapshot();
        let known = match cached {
            Some(cached) if !cached.is_unread && cached.stored.metadata.current_snapshot() == snapshot => {
                return Ok(TableVersion { stored, ..cached });
            }
            cached => cached.map(|cached| cached.manifests).unwrap_or_default(),
        };
        match self.read_snapshot(&stored.metadata, snapshot, known).await {
            Ok((manifests, files)) => Ok(TableVersion::new(stored, manifests, files)),
            Err(TableError::Missing { .. }) if self.is_superseded(&stored).await? => Err(TableError::LostRace),
            Err(error) => Err(error),
        }
    }

    /// Returns the data files of any one of the snapshots of `stored`, in the order of their keys.
    pub async fn files_of(&self, stored: &StoredMetadata, snapshot: &Snapshot) -> Result<Vec<DataFile>, TableError> {
        Ok(self.read_snapshot(&stored.metadata, snapshot, Vec::new()).await?.1)
    }

    async fn read_snapshot(
        &self,
        metadata: &TableMetadata,
        snapshot: &Snapshot,
        known: Vec<Arc<LoadedManifest>>,
    ) -> Result<(Vec<Arc<LoadedManifest>>, Vec<DataFile>), TableError> {
        let (list_path, listed) = self.read_manifest_list(metadata, snapshot).await?;
        let reads = Vec::from_iter(listed.into_iter().map(|file| self.read_manifest(metadata, file, &known).boxed()));
        let manifests: Vec<_> = stream::iter(reads).buffered(PARALLEL_REQUESTS).try_collect().await?;
        let files = self.files_in(&manifests).map_err(|why| TableError::damaged(&self.url_of(&list_path), why))?;
        Ok((manifests, files))
    }

    /// Returns the path of a snapshot's manifest list, and the manifests in it.
    pub(super) async fn read_manifest_list(
        &self,
        metadata: &TableMetadata,
        snapshot: &Snapshot,
    ) -> Result<(String, Vec<ManifestFile>), TableError> {
        let path = snapshot.manifest_list.strip_prefix(&metadata.location).and_then(|path| path.strip_prefix('/'));
        let path = path.ok_or_else(|| TableError::damaged(&self.url, "a manifest list lies outside the table"))?;
        let listed = decode_manifest_list(&self.get(path).await?, &metadata.location);
        Ok((path.to_owned(), listed.map_err(|why| TableError::damaged(&self.url_of(path), why))?))
    }

    /// Reads a manifest, unless it is among `known`.
    pub(super) async fn read_manifest(
        &self,
        metadata: &TableMetadata,
        file: ManifestFile,
        known: &[Arc<LoadedManifest>],
    ) -> Result<Arc<LoadedManifest>, TableError> {
        if let Some(known) = known.iter().find(|known| known.file == file) {
            return Ok(known.clone());
        }
        let damaged = |why| TableError::damaged(&self.url_of(&file.path), why);
        let bytes = self.get(&file.path).await?;
        let mut entries = decode_manifest(&bytes, &metadata.location, metadata.partitioning()).map_err(damaged)?;
        entries.retain(ManifestEntry::is_live);
        let [added, existing, _] = file.files;
        if bytes.len() as u64 != file.size_bytes || entries.len() as u64 != added + existing {
            return Err(damaged("it is not the manifest that the snapshot lists"));
        }
        if entries.iter().any(|entry| Origin::of(&entry.path).is_none()) {
            return Err(damaged("it names a file that Siltlog did not write"));
        }
        Ok(Arc::new(LoadedManifest { file, entries }))
    }

    /// Joins each data file in `manifests` with its delete file.
    pub(super) fn files_in(&self, manifests: &[Arc<LoadedManifest>]) -> Result<Vec<DataFile>, &'static str> {
        let entries = || manifests.iter().flat_map(|manifest| &manifest.entries);
        let mut files = BTreeMap::new();
        for entry in entries().filter(|entry| entry.referenced_path.is_none()) {
            let ManifestEntry { period, rows, size_bytes, sequence_number: version, .. } = *entry;
            let (key, metrics) = (self.key(&entry.path), entry.metrics.clone());
            let file = DataFile { key, period, rows, size_bytes, version, deletes: None, metrics };
            if files.insert(&entry.path, file).is_some() {
                return Err("it has a data file twice");
            }
        }
        for (entry, data_path) in entries().filter_map(|entry| Some((entry, entry.referenced_path.as_ref()?))) {
            let file = files.get_mut(data_path).ok_or("it has a delete file for a data file that it lacks")?;
            let deletes = DeleteFile { key: self.key(&entry.path), rows: entry.rows, size_bytes: entry.size_bytes };
            if file.deletes.replace(deletes).is_some() {
                return Err("it has two delete files for one data file");
            }
        }
        Ok(files.into_values().collect())
    }
}
