//! Tracks which rows of a table's data files are deleted, and writes the position delete files that say so.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use siltlog_export::limits::ExportLimits;
use siltlog_export::stored::StoredFile;
use siltlog_export::table::VALUE;

use crate::storage::DataFile;
use crate::sync::{Draft, Turn};
use crate::{TableError, TableStore};

/// The rows that are deleted: those in the files' delete files, and those that a draft adds.
#[derive(Default)]
pub(crate) struct DeletedRows {
    /// The draft's deletes, by the keys of their data files.
    new: BTreeMap<String, RoaringBitmap>,
    cache: DeleteCache,
    cache_bytes: usize,
}

/// The contents of some delete files, by their keys. Clones share them.
#[derive(Default, Clone)]
pub(super) struct DeleteCache(Arc<Mutex<CachedDeletes>>);

#[derive(Default)]
struct CachedDeletes {
    files: BTreeMap<String, Arc<RoaringBitmap>>,
    size_bytes: usize,
}

/// A cache outlasts its turn, so each table may keep only one part in this many of the memory for offsets.
const CACHE_SHARE: usize = 4;
const PARALLEL_FILES: usize = 16;

impl DeletedRows {
    pub(super) fn new(cache: DeleteCache, limits: ExportLimits) -> Self {
        Self { new: BTreeMap::new(), cache, cache_bytes: limits.latest_offsets_bytes / CACHE_SHARE }
    }

    pub(super) fn add(&mut self, file: &DataFile, position: u32) {
        match self.new.get_mut(&file.key) {
            Some(positions) => drop(positions.insert(position)),
            None => drop(self.new.insert(file.key.clone(), RoaringBitmap::from([position]))),
        }
    }

    /// The positions of a file's deleted rows.
    pub async fn of(&self, store: &TableStore, file: &DataFile) -> Result<Arc<RoaringBitmap>, TableError> {
        let mut stored = Arc::default();
        if let Some(deletes) = &file.deletes {
            let cached = self.cache.0.lock().files.get(&deletes.key).cloned();
            stored = match cached {
                Some(cached) => cached,
                None => self.remember(&deletes.key, store.read_deletes(deletes).await?.into()),
            };
        }
        Ok(self.new.get(&file.key).map_or_else(|| stored.clone(), |new| Arc::new(&*stored | new)))
    }

    /// Caches a delete file. The cache is emptied when it is full, which also rids it of files that have been replaced.
    fn remember(&self, key: &str, positions: Arc<RoaringBitmap>) -> Arc<RoaringBitmap> {
        let (mut cache, size_bytes) = (self.cache.0.lock(), key.len() + positions.serialized_size());
        if cache.size_bytes + size_bytes > self.cache_bytes {
            *cache = CachedDeletes::default();
        }
        cache.size_bytes += size_bytes;
        cache.files.insert(key.to_owned(), positions.clone());
        positions
    }
}

impl Turn<'_> {
    /// Gives each of `files` that has newly deleted rows a delete file with all of its deletes, or removes it if it has no
    /// row left. Files that the draft has rewritten need neither.
    pub(crate) async fn write_deletes(
        &self,
        files: &[&DataFile],
        deleted: &DeletedRows,
        draft: &mut Draft,
    ) -> Result<(), TableError> {
        let (attempt, columns) = (draft.attempt.clone(), &self.current().contents.columns);
        let write = async |file: &DataFile| {
            let positions = deleted.of(&self.store, file).await?;
            if positions.len() == file.rows {
                return Ok::<_, TableError>((file.key.clone(), None));
            }
            let mut raw_count = None;
            if columns.value_count(file, VALUE).is_some_and(|raw| (1..file.rows).contains(&raw)) {
                let raw = StoredFile::open_immutable(self.store.store(), &file.key).await?.raw_positions().await?;
                raw_count = Some(raw.intersection_len(&positions)).filter(|count| *count > 0);
            }
            let deletes = self.store.write_deletes(&attempt, file, &positions).await?;
            deleted.remember(&deletes.key, positions);
            Ok((file.key.clone(), Some((deletes, raw_count))))
        };
        let is_changed = |file: &&DataFile| deleted.new.contains_key(&file.key) && !draft.removed.contains(&file.key);
        let changed = Vec::from_iter(files.iter().copied().filter(is_changed));
        let mut writes = futures_util::stream::iter(changed).map(write).buffered(PARALLEL_FILES);
        while let Some((key, written)) = writes.try_next().await? {
            let Some((deletes, raw_count)) = written else {
                draft.removed.insert(key);
                continue;
            };
            let name = self.store.path(&key).to_owned();
            draft.contents.upsert.deleted_raw_rows.extend(raw_count.map(|count| (name, count)));
            draft.deletes.insert(key, deletes);
        }
        Ok(())
    }
}
