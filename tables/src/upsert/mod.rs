//! Keeps one row for each key.
//!
//! A step sorts the keys of its new records, as an export of latest values does. It then looks those keys up in an
//! index of the table's rows (`index`), decides for each whether the old row or the new record stands (`resolve`), and
//! deletes the old rows by their positions (`deletes`). Keys that have been deleted are remembered (`deleted_keys`), so
//! that an older record which comes later cannot bring one back. `debezium` and
//! `large_values` have what change events need beyond that.

mod debezium;
mod deleted_keys;
mod deletes;
mod index;
mod large_values;
mod resolve;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siltlog_export::LatestOrder;
use siltlog_export::coverage::Area;
use siltlog_export::erasure::ErasedKeys;
use siltlog_export::latest::{KeyReading, KeySchemas, LatestSearch, RowCompletion, SourceTables, Truncates};
use siltlog_export::scan::{PartitionScope, TopicScanner};
use siltlog_export::table::RowDecoding;
use siltlog_export::write::RowEdit;

use self::deleted_keys::DeletedKeysFile;
use self::deletes::DeleteCache;
pub(crate) use self::deletes::DeletedRows;
use self::index::KeyIndex;
use crate::storage::{Attempt, DataFile};
use crate::sync::{Draft, Turn};
use crate::{TableError, TableStore};

/// What an upsert table remembers beside its rows.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UpsertContents {
    /// The key of the function that hashes the table's keys.
    seed: u128,
    pub deleted_keys: Vec<DeletedKeysFile>,
    /// How many of a data file's deleted rows have a `_value`, by the file's name, if only some of its rows have one.
    pub deleted_raw_rows: BTreeMap<String, u64>,
    pub keyless_records: u64,
    key_schemas: KeySchemas,
    truncates: Truncates,
    source_tables: SourceTables,
    /// A schema turned up after records that need it, and the topic no longer had all its records to start again from.
    pub has_late_schema: bool,
    /// Key compaction had acted on the topic before the table read it.
    was_compacted: bool,
    /// Some row has taken a large value from another key, which it had before.
    #[serde(default)]
    has_moved_values: bool,
    warnings: BTreeSet<String>,
}

/// What a process keeps of an upsert table's files. Files never change, so none of it can be out of date.
#[derive(Default)]
pub(crate) struct UpsertCache {
    index: Option<KeyIndex>,
    deletes: DeleteCache,
}

/// What new records do to an upsert table.
#[derive(Default)]
pub(crate) struct UpsertChanges {
    /// How the records that make rows are to be decoded.
    pub decoding: RowDecoding,
    pub deleted: DeletedRows,
    /// What must be done to every earlier row.
    pub edit: Option<Arc<RowEdit>>,
}

/// One commit's worth of records, on their way into an upsert table.
pub(crate) struct UpsertStep<'s, 't> {
    pub turn: &'s mut Turn<'t>,
    pub scanner: &'s TopicScanner<'s>,
    /// The table's data files before the step.
    pub files: &'s [&'s DataFile],
    /// The step's records, by partition.
    pub areas: &'s [Area],
    pub order: LatestOrder,
}

const MAX_WARNINGS: usize = 20;

impl UpsertStep<'_, '_> {
    /// Narrows `scope` to the records that make rows, and finds the earlier rows that go.
    pub async fn run(
        mut self,
        scope: &mut Vec<PartitionScope>,
        plain: &RowDecoding,
        draft: &mut Draft,
    ) -> Result<UpsertChanges, TableError> {
        let (syncer, all) = (self.turn.syncer, Arc::<[PartitionScope]>::from(&scope[..]));
        let (scanner, requested, order, catalog) = (self.scanner, self.areas, self.order, plain.catalog.clone());
        let search = LatestSearch { scanner, requested, order, catalog, temp_dir: &syncer.options.temp_dir };
        let known = &draft.contents.upsert;
        let (sorter, mut findings, reading) =
            search.read_keys(&all, known.seed, known.key_schemas.longs, &known.truncates).await?;
        let mut changes = UpsertChanges { decoding: plain.clone(), ..UpsertChanges::default() };
        changes.deleted = DeletedRows::new(self.turn.cache.upsert.deletes.clone(), self.turn.lane.limits);
        if findings.truncates != known.truncates {
            self.apply_truncates(&findings.truncates, &mut changes.deleted).await?;
        }
        self.update_index(&reading, draft).await?;
        let mut rows = self.resolve(sorter, &mut changes.deleted, draft).await?;
        for (partition, keyless) in std::mem::take(&mut findings.keyless_rows) {
            *rows.entry(partition).or_default() |= keyless;
        }
        scope.iter_mut().for_each(|wanted| wanted.only_offsets = rows.remove(&wanted.partition));
        scope.retain(|wanted| wanted.only_offsets.as_ref().is_some_and(|offsets| !offsets.is_empty()));

        let known = &mut draft.contents.upsert;
        known.add_warnings(findings.placeholder_warning());
        if findings.has_events {
            let large_values = match findings.has_unavailable_values && !scope.is_empty() {
                true => self.find_large_values(&search, scope, &all, &reading).await?,
                false => Default::default(),
            };
            let newest_columns = findings.columns.newest();
            changes.edit = debezium::add_defaults(known.source_tables.add(findings.columns));
            let completion = RowCompletion::new(newest_columns, known.source_tables.clone(), large_values);
            known.has_moved_values |= completion.has_moved_values();
            changes.decoding.completion = Some(Arc::new(completion));
        }
        let is_first = draft.contents.offsets == draft.contents.first_offsets;
        known.was_compacted |= is_first && scanner.is_compacted().map_err(siltlog_export::ExportError::from)?;
        known.keyless_records += findings.keyless_count;
        known.key_schemas.merge(findings.key_schemas);
        known.truncates = findings.truncates;
        // A tombstone makes no row, so nothing else would notice that its schema has turned up.
        if !known.key_schemas.longs.are_plain() {
            draft.contents.columns.declared.key.missing.extend(findings.missing_key_schemas);
        }
        plain.check()?;
        Ok(changes)
    }

    fn index(&self) -> &KeyIndex {
        self.turn.cache.upsert.index.as_ref().expect("a step updates the index before it looks anything up")
    }

    /// Makes the index cover exactly the table's files.
    async fn update_index(&mut self, reading: &KeyReading, draft: &Draft) -> Result<(), TableError> {
        let (turn, key_schemas) = (&mut *self.turn, &draft.contents.columns.declared.key.fingerprints);
        let index = turn.cache.upsert.index.take().filter(|index| index.serves(reading, key_schemas.len()));
        let mut index =
            index.unwrap_or_else(|| KeyIndex::new(reading, key_schemas.len(), &turn.syncer.options.temp_dir));
        let known_schemas = Arc::new(key_schemas.keys().copied().collect());
        let updated = index.update(turn, self.files, &draft.contents.upsert.deleted_keys, reading, known_schemas).await;
        turn.cache.upsert.index = Some(index);
        updated
    }
}

impl UpsertContents {
    pub fn new(seed: u128) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Forgets the deleted keys that have been erased.
    pub async fn erase(&mut self, store: &TableStore, attempt: &Attempt, keys: &ErasedKeys) -> Result<(), TableError> {
        // Nothing says which row that was, and the value is that row's own in the database.
        let warning = "some rows have kept a large value through a change of their primary key, and an erasure of the \
                       old key leaves it there. Erase the new key too";
        self.warnings.extend(self.has_moved_values.then(|| warning.into()));
        let mut kept = Vec::new();
        for file in &self.deleted_keys {
            kept.extend(file.without_erased(store, attempt, keys).await?);
        }
        self.deleted_keys = kept;
        Ok(())
    }

    pub fn add_warnings(&mut self, warnings: impl IntoIterator<Item = String>) {
        let room = MAX_WARNINGS.saturating_sub(self.warnings.len());
        self.warnings.extend(warnings.into_iter().take(room));
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.key_schemas.warnings();
        warnings.extend(self.key_schemas.compaction_warnings().filter(|_| self.was_compacted));
        if self.keyless_records > 0 {
            warnings.push(format!("{} of the records had no key, so they replace no row", self.keyless_records));
        }
        if self.has_late_schema {
            let warning = "some records came before their schema, and were taken as they were. If they were deletes or \
                           change events, or had a schema in their key, the table may have rows that it should not";
            warnings.push(warning.into());
        }
        warnings.extend(self.warnings.iter().cloned());
        warnings
    }
}

impl UpsertCache {
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
