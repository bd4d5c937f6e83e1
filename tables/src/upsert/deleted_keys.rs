//! Stores the hashes of an upsert table's deleted keys, each with the record that deleted it. They lie in files beside
//! the table that no engine reads.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use siltlog_export::LatestOrder;
use siltlog_export::erasure::ErasedKeys;
use siltlog_export::latest::ErasureHashes;

use super::index::{KeyRecord, RECORD_BYTES};
use crate::storage::Attempt;
use crate::sync::Turn;
use crate::{TableError, TableStore};

/// The record that deleted a key.
#[derive(Debug, Clone, Copy)]
pub(super) struct DeletedKey {
    pub record: KeyRecord,
    pub erasure_hashes: ErasureHashes,
}

/// A file of deleted keys in their encoded form, followed by their CRC-32C.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeletedKeysFile {
    /// Its key, relative to the table's location.
    pub name: String,
    count: usize,
    written_ms: i64,
}

/// Adds a draft's deleted keys to the table's.
pub(super) struct DeletedKeysWriter<'a> {
    store: &'a TableStore,
    attempt: Attempt,
    order: LatestOrder,
    now_ms: i64,
    /// Files that were written before this are forgotten.
    cutoff_ms: i64,
    files: Vec<DeletedKeysFile>,
    pending: Vec<DeletedKey>,
}

const ENTRY_BYTES: usize = RECORD_BYTES + size_of::<ErasureHashes>();
const FILE_RECORDS: usize = 64 << 10;
/// In the order of offsets, a deleted key matters only until the key's other partitions have been read as far.
const OFFSET_ORDER_RETENTION_MS: i64 = 7 * 24 * 60 * 60 * 1000;

impl DeletedKeysFile {
    pub(super) async fn read(&self, store: &TableStore) -> Result<Vec<DeletedKey>, TableError> {
        let key = store.key(&self.name);
        let damaged = |why: &str| TableError::Damaged { key: key.clone(), why: why.into() };
        let bytes = store.store().get(&key).await?.ok_or_else(|| damaged("it is missing"))?;
        let (mut entries, mut checksum) = bytes.split_at((self.count * ENTRY_BYTES).min(bytes.len()));
        if checksum.len() != size_of::<u32>() || checksum.get_u32_le() != siltlog_segment::checksum(entries) {
            return Err(damaged("it fails its checksum"));
        }
        let decode = |_| DeletedKey {
            record: KeyRecord::decode(&mut entries),
            erasure_hashes: [entries.get_u64_le(), entries.get_u64_le()],
        };
        Ok((0..self.count).map(decode).collect())
    }

    /// Returns this file if it has no erased record, and otherwise one with its other records, if there are any.
    pub(super) async fn without_erased(
        &self,
        store: &TableStore,
        attempt: &Attempt,
        keys: &ErasedKeys,
    ) -> Result<Option<Self>, TableError> {
        let mut entries = self.read(store).await?;
        entries.retain(|DeletedKey { record, erasure_hashes }| {
            let mut erasures = erasure_hashes.iter().filter_map(|hash| keys.erasures.last_of_prefix(*hash));
            !erasures.any(|erasure| keys.covers(erasure, record.partition, record.offset))
        });
        match entries.len() {
            0 => Ok(None),
            count if count == self.count => Ok(Some(self.clone())),
            _ => Self::write(store, attempt, &entries, self.written_ms).await.map(Some),
        }
    }

    async fn write(
        store: &TableStore,
        attempt: &Attempt,
        entries: &[DeletedKey],
        written_ms: i64,
    ) -> Result<Self, TableError> {
        let (key, mut bytes) = (store.side_key(attempt), Vec::with_capacity(entries.len() * ENTRY_BYTES + 4));
        for DeletedKey { record, erasure_hashes } in entries {
            record.encode(&mut bytes);
            erasure_hashes.iter().for_each(|hash| bytes.put_u64_le(*hash));
        }
        bytes.put_u32_le(siltlog_segment::checksum(&bytes));
        store.store().upload(&key, &[bytes.into()]).await?;
        Ok(Self { name: store.path(&key).to_owned(), count: entries.len(), written_ms })
    }
}

impl<'a> DeletedKeysWriter<'a> {
    pub fn new(turn: &'a Turn<'_>, attempt: &Attempt, files: Vec<DeletedKeysFile>, order: LatestOrder) -> Self {
        let now = turn.host().now();
        let cutoff_ms = match order {
            LatestOrder::Offset => now.removal_ms.saturating_sub(OFFSET_ORDER_RETENTION_MS),
            LatestOrder::Time => i64::MIN,
        };
        let (store, attempt) = (&turn.store, attempt.clone());
        Self { store, attempt, order, now_ms: now.stamp_ms, cutoff_ms, files, pending: Vec::new() }
    }

    pub async fn add(&mut self, records: Vec<DeletedKey>) -> Result<(), TableError> {
        self.pending.extend(records);
        while self.pending.len() >= FILE_RECORDS {
            let records = self.pending.split_off(self.pending.len() - FILE_RECORDS);
            self.write(&records).await?;
        }
        Ok(())
    }

    /// Returns all the table's files of deleted keys. The last file takes in those before it that are not much larger,
    /// so there are few small ones.
    pub async fn finish(mut self) -> Result<Vec<DeletedKeysFile>, TableError> {
        let (mut records, order) = (std::mem::take(&mut self.pending), self.order);
        self.files.retain(|file| file.written_ms >= self.cutoff_ms);
        while let Some(last) =
            self.files.pop_if(|last| last.count <= 2 * records.len() && last.count < FILE_RECORDS / 2)
        {
            records.extend(last.read(self.store).await?);
        }
        let rank = |record: &KeyRecord| std::cmp::Reverse(order.arrange([record.offset.0, record.timestamp_ms]));
        records.sort_unstable_by_key(|DeletedKey { record, .. }| (record.hash, record.partition, rank(record)));
        records.dedup_by_key(|DeletedKey { record, .. }| (record.hash, record.partition));
        if !records.is_empty() {
            self.write(&records).await?;
        }
        Ok(self.files)
    }

    async fn write(&mut self, records: &[DeletedKey]) -> Result<(), TableError> {
        self.files.push(DeletedKeysFile::write(self.store, &self.attempt, records, self.now_ms).await?);
        Ok(())
    }
}
