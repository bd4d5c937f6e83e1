//! Stores the hashes of an upsert table's deleted keys, each with the record that deleted it. They lie in files beside
//! the table that no engine reads.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use siltlog_export::LatestOrder;

use super::index::{KeyRecord, RECORD_BYTES};
use crate::storage::Attempt;
use crate::sync::Turn;
use crate::{TableError, TableStore};

/// A file of records in their encoded form, followed by their CRC-32C.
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
    pending: Vec<KeyRecord>,
}

const FILE_RECORDS: usize = 64 << 10;
/// In the order of offsets, a deleted key matters only until the key's other partitions have been read as far.
const OFFSET_ORDER_RETENTION_MS: i64 = 7 * 24 * 60 * 60 * 1000;

impl DeletedKeysFile {
    pub(super) async fn read(&self, store: &TableStore) -> Result<Vec<KeyRecord>, TableError> {
        let key = store.key(&self.name);
        let damaged = |why: &str| TableError::Damaged { key: key.clone(), why: why.into() };
        let bytes = store.store().get(&key).await?.ok_or_else(|| damaged("it is missing"))?;
        let (mut records, mut checksum) = bytes.split_at((self.count * RECORD_BYTES).min(bytes.len()));
        if checksum.len() != size_of::<u32>() || checksum.get_u32_le() != siltlog_segment::checksum(records) {
            return Err(damaged("it fails its checksum"));
        }
        Ok((0..self.count).map(|_| KeyRecord::decode(&mut records)).collect())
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

    pub async fn add(&mut self, records: Vec<KeyRecord>) -> Result<(), TableError> {
        self.pending.extend(records);
        while self.pending.len() >= FILE_RECORDS {
            let records = self.pending.split_off(self.pending.len() - FILE_RECORDS);
            self.write(&records).await?;
        }
        Ok(())
    }

    /// Returns all the table's files of deleted keys. The last file takes in those before it that are not much larger, so
    /// there are few small ones.
    pub async fn finish(mut self) -> Result<Vec<DeletedKeysFile>, TableError> {
        let (mut records, order) = (std::mem::take(&mut self.pending), self.order);
        self.files.retain(|file| file.written_ms >= self.cutoff_ms);
        while let Some(last) =
            self.files.pop_if(|last| last.count <= 2 * records.len() && last.count < FILE_RECORDS / 2)
        {
            records.extend(last.read(self.store).await?);
        }
        let rank = |record: &KeyRecord| std::cmp::Reverse(order.arrange([record.offset.0, record.timestamp_ms]));
        records.sort_unstable_by_key(|record| (record.hash, record.partition, rank(record)));
        records.dedup_by_key(|record| (record.hash, record.partition));
        if !records.is_empty() {
            self.write(&records).await?;
        }
        Ok(self.files)
    }

    async fn write(&mut self, records: &[KeyRecord]) -> Result<(), TableError> {
        let (key, mut bytes) =
            (self.store.side_key(&self.attempt), Vec::with_capacity(records.len() * RECORD_BYTES + 4));
        records.iter().for_each(|record| record.encode(&mut bytes));
        bytes.put_u32_le(siltlog_segment::checksum(&bytes));
        self.store.store().upload(&key, &[bytes.into()]).await?;
        let name = self.store.path(&key).to_owned();
        self.files.push(DeletedKeysFile { name, count: records.len(), written_ms: self.now_ms });
        Ok(())
    }
}
