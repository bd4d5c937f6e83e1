//! Every record that was ever committed to a partition. Each is copied from the bucket as its commit lands, so this
//! depends neither on what a producer was told nor on what retention and key compaction have left.

use std::collections::BTreeMap;

use bytes::Bytes;
use siltlog_manifest::chain::keys;
use siltlog_metadata::{Offset, Partition};
use siltlog_reader::batches_in;

#[derive(Debug)]
pub struct TrueRecord {
    pub timestamp_ms: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// The number of the erasure that has removed it.
    pub erased_by: Option<u64>,
}

/// One partition's history.
#[derive(Default)]
pub struct TrueLog {
    /// The records by offset, without those of aborted and open transactions.
    pub records: BTreeMap<i64, TrueRecord>,
    /// The records of each open transaction, by its producer's id.
    open: BTreeMap<i64, Vec<(i64, TrueRecord)>>,
    end_offset: Offset,
}

impl TrueLog {
    /// Takes in what one commit has added to `partition`.
    pub fn extend(&mut self, partition: &Partition, objects: &BTreeMap<String, Bytes>) {
        for extent in partition.extents_in(self.end_offset..partition.end_offset()) {
            if let Some(marker) = extent.block.marker() {
                self.records
                    .extend(self.open.remove(&marker.producer_id).filter(|_| marker.commits).unwrap_or_default());
                continue;
            }
            let (key, range) = keys::block(&extent.block);
            let block = objects[&key].slice(range.start as usize..range.end as usize);
            for placed in
                batches_in(&extent, block.slice(extent.bytes.start as usize..extent.bytes.end as usize)).unwrap()
            {
                let add = |Offset(offset), record: &siltlog_segment::Record<'_>| {
                    let [key, value] = [record.key, record.value].map(|bytes| bytes.map(<[u8]>::to_vec));
                    let record = TrueRecord { timestamp_ms: record.timestamp_ms, key, value, erased_by: None };
                    match placed.batch.transactional_producer_id() {
                        Some(producer_id) => self.open.entry(producer_id).or_default().push((offset, record)),
                        None => _ = self.records.insert(offset, record),
                    }
                };
                placed.for_each(add).unwrap();
            }
        }
        self.end_offset = partition.end_offset();
    }

    /// The offset of the first record whose transaction is open, or else the end.
    pub fn stable_offset(&self) -> i64 {
        self.open.values().map(|records| records[0].0).fold(self.end_offset.0, i64::min)
    }

    /// Whether key compaction of the offsets before `until` may have removed the record at `offset`.
    pub fn is_compactable(&self, offset: i64, until: i64) -> bool {
        let TrueRecord { key, value, .. } = &self.records[&offset];
        offset < until && (value.is_none() || self.records.range(offset + 1..until).any(|(_, later)| later.key == *key))
    }
}
