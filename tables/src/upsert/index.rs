//! Finds the rows and the remembered deletes that a table has for some keys.
//!
//! The index has a part for each file, which is made by reading the file's keys, and is kept on the local disk. A
//! look-up scans four bytes of each key's hash, and reads a key's full entry only where those match.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use siltlog_export::ExportError;
use siltlog_export::latest::{KeyHash, KeyReading};
use siltlog_export::spill::{SpillWriter, SpilledChunk};
use siltlog_export::stored::{StoredFile, StoredRowGroup};
use siltlog_metadata::Offset;
use siltlog_records::decode::SchemaKey;
use siltlog_store::Host;

use super::deleted_keys::DeletedKeysFile;
use crate::TableError;
use crate::storage::DataFile;
use crate::sync::Turn;

/// A record of a key that the table has taken in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KeyRecord {
    pub hash: KeyHash,
    pub partition: u32,
    pub offset: Offset,
    pub timestamp_ms: i64,
}

/// Where a table has a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum KeyPlace {
    /// It is a row, which may have been deleted since. `file` is an index among the files that the look-up was given.
    Row { file: u32, position: u32 },
    /// It is among the deleted keys.
    Deleted,
}

pub(super) struct KeyIndex {
    /// What the hashes depend on: the seed, whether keys are plain bytes, and how many key schemas are known.
    hashing: (u128, bool, usize),
    /// The parts for data files, by key, and for files of deleted keys, by name.
    parts: BTreeMap<String, Arc<Vec<IndexRun>>>,
    spill: Arc<Mutex<SpillWriter>>,
    /// How many entries have been written, including those of files that have gone since.
    written_entries: u64,
}

/// Consecutive entries of one file.
struct IndexRun {
    fingerprints: SpilledChunk,
    /// Each has [`CHUNK_ENTRIES`] entries, apart from the last.
    entries: Vec<SpilledChunk>,
}

/// Collects entries, and spills them a run at a time.
struct RunBuilder {
    spill: Arc<Mutex<SpillWriter>>,
    fingerprints: Vec<u8>,
    entries: Vec<u8>,
    runs: Vec<IndexRun>,
}

/// The sorted hashes that a look-up is for.
struct WantedKeys {
    hashes: Vec<KeyHash>,
    /// A bit for the low part of each hash's fingerprint, which rules most other keys out with one read of memory.
    bits: Vec<u64>,
}

pub(super) const RECORD_BYTES: usize = 36;
/// An entry is a record and its position in its file.
const ENTRY_BYTES: usize = RECORD_BYTES + 4;
const FINGERPRINT_BYTES: usize = 4;
const CHUNK_ENTRIES: usize = 1024;
const RUN_ENTRIES: usize = 16 * CHUNK_ENTRIES;
const BITS_PER_WANTED_KEY: usize = 16;
/// A temporary file is freed only when all its parts have gone, so the index is made afresh once it has written this
/// many times as many entries as it needs.
const MAX_WRITTEN_RATIO: u64 = 4;
/// A small index is allowed this many entries of files that have gone.
const SPARE_ENTRIES: u64 = 1 << 20;

impl KeyIndex {
    pub fn new(reading: &KeyReading, schema_count: usize, temp_dir: &Path) -> Self {
        let (hashing, spill) = ((reading.seed, reading.has_plain_keys, schema_count), SpillWriter::new(temp_dir));
        Self { hashing, parts: BTreeMap::new(), spill: Arc::new(Mutex::new(spill)), written_entries: 0 }
    }

    /// Whether the index has the hashes that `reading` gives, and is still worth its space on the disk.
    pub fn serves(&self, reading: &KeyReading, schema_count: usize) -> bool {
        let runs = self.parts.values().flat_map(|runs| runs.iter());
        let entries: u64 = runs.map(IndexRun::entry_count).sum();
        self.hashing == (reading.seed, reading.has_plain_keys, schema_count)
            && self.written_entries <= MAX_WRITTEN_RATIO * entries + SPARE_ENTRIES
    }

    /// Adds the parts for those of these files that it lacks, and drops all others. `known_schemas` are the ids of the
    /// schemas that the table's keys have been decoded with.
    pub async fn update(
        &mut self,
        turn: &Turn<'_>,
        files: &[&DataFile],
        deleted_keys: &[DeletedKeysFile],
        reading: &KeyReading,
        known_schemas: Arc<BTreeSet<i32>>,
    ) -> Result<(), TableError> {
        let names = files.iter().map(|file| &file.key).chain(deleted_keys.iter().map(|file| &file.name));
        let names = BTreeSet::from_iter(names);
        self.parts.retain(|name, _| names.contains(name));
        let new_files = Vec::from_iter(files.iter().filter(|file| !self.parts.contains_key(&file.key)));
        turn.lane.admit_files(new_files.iter().map(|file| file.size_bytes).sum())?;

        let (spill, host, workers) = (self.spill.clone(), turn.host(), turn.lane.limits.workers);
        let group_workers = (workers / new_files.len().max(1)).max(1);
        let read = async |file: &&DataFile| {
            let stored = StoredFile::open_immutable(turn.store.store(), &file.key).await?;
            let read_group = async |index| {
                let (group, builder) = (stored.keys(index).await?, RunBuilder::new(&spill));
                let (reading, known_schemas) = (reading.clone(), known_schemas.clone());
                host.offload(move || builder.add_rows(group, &reading, &known_schemas)).await
            };
            let groups = futures_util::stream::iter(0..stored.metadata().num_row_groups()).map(read_group);
            Ok::<_, TableError>((file.key.clone(), groups.buffered(group_workers).try_concat().await?))
        };
        let mut parts = futures_util::stream::iter(new_files).map(read).buffered(workers);
        while let Some((key, runs)) = parts.try_next().await? {
            self.add(key, runs);
        }
        for file in Vec::from_iter(deleted_keys.iter().filter(|file| !self.parts.contains_key(&file.name))) {
            let (records, mut builder) = (file.read(&turn.store).await?, RunBuilder::new(&spill));
            let runs = host.offload(move || {
                records.into_iter().try_for_each(|key| builder.add(key.record, 0)).and_then(|()| builder.finish())
            });
            self.add(file.name.clone(), runs.await?);
        }
        Ok(reading
            .catalog
            .as_ref()
            .and_then(|catalog| catalog.failure())
            .map_or(Ok(()), |failure| Err(ExportError::Registry(failure.to_string())))?)
    }

    fn add(&mut self, name: String, runs: Vec<IndexRun>) {
        self.written_entries += runs.iter().map(IndexRun::entry_count).sum::<u64>();
        self.parts.insert(name, Arc::new(runs));
    }

    /// Returns all the records that these files have for `hashes`, which are sorted.
    pub async fn find(
        &self,
        host: &Host,
        hashes: Vec<KeyHash>,
        files: &[&DataFile],
        deleted_keys: &[DeletedKeysFile],
    ) -> Result<Vec<(KeyRecord, KeyPlace)>, ExportError> {
        let rows = (0..).zip(files).map(|(at, file)| (Some(at), self.parts[&file.key].clone()));
        let parts = Vec::from_iter(rows.chain(deleted_keys.iter().map(|file| (None, self.parts[&file.name].clone()))));
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let find = move || {
            let (wanted, mut found) = (WantedKeys::new(hashes), Vec::new());
            for (file, runs) in parts {
                let place = |position| file.map_or(KeyPlace::Deleted, |file| KeyPlace::Row { file, position });
                for run in runs.iter() {
                    run.find(&wanted, |record, position| found.push((record, place(position))))?;
                }
            }
            Ok(found)
        };
        host.offload(find).await
    }
}

impl IndexRun {
    fn entry_count(&self) -> u64 {
        u64::from(self.fingerprints.plain_bytes) / FINGERPRINT_BYTES as u64
    }

    /// Gives `visit` each wanted record and its position. This blocks.
    fn find(&self, wanted: &WantedKeys, mut visit: impl FnMut(KeyRecord, u32)) -> Result<(), ExportError> {
        let fingerprints = self.fingerprints.read()?;
        for (fingerprints, chunk) in fingerprints.chunks(CHUNK_ENTRIES * FINGERPRINT_BYTES).zip(&self.entries) {
            let mut entries = Vec::new();
            for (at, fingerprint) in fingerprints.as_chunks::<FINGERPRINT_BYTES>().0.iter().enumerate() {
                if wanted.may_have(u32::from_le_bytes(*fingerprint)) {
                    if entries.is_empty() {
                        entries = chunk.read()?;
                    }
                    let mut entry = &entries[at * ENTRY_BYTES..];
                    let record = KeyRecord::decode(&mut entry);
                    if wanted.hashes.binary_search(&record.hash).is_ok() {
                        visit(record, entry.get_u32_le());
                    }
                }
            }
        }
        Ok(())
    }
}

impl RunBuilder {
    fn new(spill: &Arc<Mutex<SpillWriter>>) -> Self {
        Self { spill: spill.clone(), fingerprints: Vec::new(), entries: Vec::new(), runs: Vec::new() }
    }

    /// Returns the runs for a row group's keys. This blocks.
    fn add_rows(
        mut self,
        group: StoredRowGroup,
        reading: &KeyReading,
        known_schemas: &BTreeSet<i32>,
    ) -> Result<Vec<IndexRun>, TableError> {
        let (mut hasher, mut position, mut gone) = (reading.hasher(), group.first_position(), None);
        group.for_each_key(|row| {
            let (partition, offset, timestamp_ms) = (row.partition, row.offset, row.record.timestamp_ms);
            let hash = hasher.hash(row.record);
            if let Some(SchemaKey::Id(id)) = hasher.missing_schema.filter(|_| gone.is_none()) {
                gone = known_schemas.get(&id).copied();
            }
            position += 1;
            hash.map_or(Ok(()), |hash| self.add(KeyRecord { hash, partition, offset, timestamp_ms }, position - 1))
        })?;
        match gone {
            // Its rows would never be replaced, and the table would have their keys twice.
            Some(id) => Err(TableError::Refused(format!(
                "some of its keys have the schema {id}, which has been deleted from the registry. Import that schema \
                 again with the same id, or rebuild the table"
            ))),
            None => Ok(self.finish()?),
        }
    }

    fn add(&mut self, record: KeyRecord, position: u32) -> Result<(), ExportError> {
        self.fingerprints.put_u32_le(fingerprint(&record.hash));
        record.encode(&mut self.entries);
        self.entries.put_u32_le(position);
        if self.entries.len() == RUN_ENTRIES * ENTRY_BYTES { self.end_run() } else { Ok(()) }
    }

    fn end_run(&mut self) -> Result<(), ExportError> {
        let mut spill = self.spill.lock();
        let entries = self.entries.chunks(CHUNK_ENTRIES * ENTRY_BYTES).map(|chunk| spill.put(chunk));
        let entries = entries.collect::<Result<_, _>>()?;
        self.runs.push(IndexRun { fingerprints: spill.put(&self.fingerprints)?, entries });
        self.fingerprints.clear();
        self.entries.clear();
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<IndexRun>, ExportError> {
        if !self.entries.is_empty() {
            self.end_run()?;
        }
        Ok(self.runs)
    }
}

impl WantedKeys {
    fn new(hashes: Vec<KeyHash>) -> Self {
        let mut bits = vec![0u64; (hashes.len() * BITS_PER_WANTED_KEY).div_ceil(64).next_power_of_two()];
        let mask = bits.len() - 1;
        hashes.iter().map(fingerprint).for_each(|found| bits[(found as usize / 64) & mask] |= 1 << (found % 64));
        Self { hashes, bits }
    }

    #[inline]
    fn may_have(&self, found: u32) -> bool {
        self.bits[(found as usize / 64) & (self.bits.len() - 1)] & (1 << (found % 64)) != 0
            && self.hashes.binary_search_by_key(&found, fingerprint).is_ok()
    }
}

/// The top of a hash, so that sorted hashes have sorted fingerprints.
fn fingerprint(hash: &KeyHash) -> u32 {
    (hash[0] >> 32) as u32
}

impl KeyRecord {
    /// Files of deleted keys store records in this form, so it must never change.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.hash.iter().for_each(|half| out.put_u64_le(*half));
        out.put_u32_le(self.partition);
        out.put_i64_le(self.offset.0);
        out.put_i64_le(self.timestamp_ms);
    }

    pub fn decode(bytes: &mut &[u8]) -> Self {
        Self {
            hash: [bytes.get_u64_le(), bytes.get_u64_le()],
            partition: bytes.get_u32_le(),
            offset: Offset(bytes.get_i64_le()),
            timestamp_ms: bytes.get_i64_le(),
        }
    }
}
