//! One partition of the model, which stores and serves batches by Kafka's rules.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use siltlog_metadata::{Offset, ProducerEpoch};
use siltlog_segment::{
    Batch, BatchBuilder, BatchSequence, Codec, FilterOutcome, HEADER_BYTES, PlacedBatch, Record, checksum,
};

use crate::source::{AbortedTransaction, Fetched, SourceFetch, SourceOffsets, SourceRecords};

/// A record, as text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelRecord {
    pub key: String,
    pub value: Option<String>,
    pub timestamp_ms: i64,
}

/// Who writes a batch, with the producer's id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Producer {
    Plain,
    Idempotent(i64),
    Transactional(i64),
}

/// One partition.
#[derive(Debug, Default, Clone)]
pub struct ModelLog {
    start_offset: Offset,
    end_offset: Offset,
    batches: Vec<ModelBatch>,
    /// The offset at which each leader epoch after the first began.
    epoch_starts: Vec<Offset>,
    next_sequences: BTreeMap<i64, i32>,
    transactions: Vec<Transaction>,
    /// Every record that has been written and not truncated, with the index of its transaction.
    history: BTreeMap<Offset, (ModelRecord, Option<usize>)>,
    /// The committed records as they were just before each truncation.
    pub(super) earlier_histories: Vec<BTreeMap<Offset, ModelRecord>>,
}

#[derive(Debug, Clone)]
struct ModelBatch {
    placed: PlacedBatch,
    leader_epoch: i32,
    transaction: Option<usize>,
}

#[derive(Debug, Clone)]
struct Transaction {
    producer_id: i64,
    first_offset: Offset,
    /// The marker's offset, and whether it commits.
    end: Option<(Offset, bool)>,
    /// A cleaning has found none of its records, so fetches no longer list it, and the next cleaning takes its marker.
    is_emptied: bool,
}

const CODECS: [Codec; 4] = [Codec::None, Codec::Lz4, Codec::None, Codec::Snappy];

impl ModelLog {
    pub fn offsets(&self) -> SourceOffsets {
        let open = self.transactions.iter().find(|transaction| transaction.end.is_none());
        let stable_offset = open.map_or(self.end_offset, |open| open.first_offset.max(self.start_offset));
        SourceOffsets { start_offset: self.start_offset, stable_offset, end_offset: self.end_offset }
    }

    /// Appends a batch, and returns it as its producer sent it.
    pub fn append(&mut self, producer: Producer, records: Vec<ModelRecord>) -> Bytes {
        let mut builder = BatchBuilder::default();
        for ModelRecord { key, value, timestamp_ms } in &records {
            let (key, value) = (Some(key.as_bytes()), value.as_deref().map(str::as_bytes));
            builder.push(&Record { timestamp_ms: *timestamp_ms, key, value, headers: Vec::new() });
        }
        let mut sequence = |producer_id| {
            let next = self.next_sequences.entry(producer_id).or_default();
            let base_sequence = std::mem::replace(next, *next + records.len() as i32);
            BatchSequence { producer_id, producer_epoch: 0, base_sequence }
        };
        let codec = CODECS[self.batches.len() % CODECS.len()];
        let (bytes, transaction) = match producer {
            Producer::Plain => (builder.finish(codec, None), None),
            Producer::Idempotent(id) => (builder.finish(codec, Some(sequence(id))), None),
            Producer::Transactional(id) => (builder.finish_transactional(codec, sequence(id)), Some(self.begin(id))),
        };
        self.history
            .extend(Offset::each(self.end_offset..Offset::MAX).zip(records.into_iter().map(|it| (it, transaction))));
        self.push(bytes.clone(), transaction);
        bytes
    }

    fn open_transaction(&self, producer_id: i64) -> Option<usize> {
        self.transactions.iter().position(|it| it.producer_id == producer_id && it.end.is_none())
    }

    fn begin(&mut self, producer_id: i64) -> usize {
        self.open_transaction(producer_id).unwrap_or_else(|| {
            let first_offset = self.end_offset;
            self.transactions.push(Transaction { producer_id, first_offset, end: None, is_emptied: false });
            self.transactions.len() - 1
        })
    }

    /// Writes a marker, if the producer has a transaction open.
    pub fn end_transaction(&mut self, producer_id: i64, commits: bool, now_ms: i64) {
        let Some(index) = self.open_transaction(producer_id) else { return };
        self.transactions[index].end = Some((self.end_offset, commits));
        self.push(Batch::marker(producer_id, ProducerEpoch::ZERO, commits, now_ms), Some(index));
    }

    fn push(&mut self, mut bytes: Bytes, transaction: Option<usize>) {
        let placed =
            PlacedBatch { base_offset: self.end_offset, batch: Batch::split_from(&mut bytes).expect("a batch") };
        self.end_offset = placed.end_offset();
        self.batches.push(ModelBatch { placed, leader_epoch: self.epoch_starts.len() as i32, transaction });
    }

    /// Moves the start, as DeleteRecords does. It may come to lie inside a batch.
    pub fn trim(&mut self, before: Offset) {
        self.start_offset = before.clamp(self.start_offset, self.end_offset);
        self.batches.retain(|batch| batch.placed.end_offset() > self.start_offset);
    }

    pub fn change_leader(&mut self) {
        self.epoch_starts.push(self.end_offset);
    }

    /// Elects a leader that lacks the last `count` batches. The partition must have no transactions.
    pub fn truncate(&mut self, count: usize) {
        assert!(self.transactions.is_empty(), "the model cannot truncate transactions");
        self.earlier_histories.push(self.committed_history());
        let dropped = self.batches.split_off(self.batches.len().saturating_sub(count));
        self.end_offset = dropped.first().map_or(self.end_offset, |first| first.placed.base_offset);
        self.history.split_off(&self.end_offset);
        self.epoch_starts.iter_mut().for_each(|start| *start = self.end_offset.min(*start));
        self.change_leader();
    }

    /// Cleans the stable part as Kafka's cleaner does. A tombstone gets a delete horizon that is long past, and goes
    /// only if `drops_tombstones` is set.
    pub fn clean(&mut self, drops_tombstones: bool) {
        let (stable_offset, committed) = (self.offsets().stable_offset, self.committed_history());
        let latest = BTreeMap::from_iter(committed.range(..stable_offset).map(|(offset, it)| (&it.key, *offset)));
        let is_kept = |offset: Offset| {
            committed
                .get(&offset)
                .is_some_and(|it| latest[&it.key] == offset && (it.value.is_some() || !drops_tombstones))
        };
        let later = self.batches.split_off(self.batches.partition_point(|it| it.placed.end_offset() <= stable_offset));
        let (count, mut with_records) = (self.batches.len(), BTreeSet::new());
        for (index, mut batch) in std::mem::take(&mut self.batches).into_iter().enumerate() {
            let outcome = match batch.transaction.filter(|_| batch.placed.batch.is_marker()) {
                _ if batch.placed.batch.record_count() == 0 => FilterOutcome::Emptied,
                Some(index) if self.transactions[index].is_emptied => FilterOutcome::Emptied,
                Some(index) => {
                    self.transactions[index].is_emptied = !with_records.contains(&index);
                    FilterOutcome::Unchanged
                }
                None => {
                    with_records.extend(batch.transaction);
                    batch.placed.filter_records(Some(1), |offset, _| is_kept(offset)).expect("a valid batch")
                }
            };
            match outcome {
                FilterOutcome::Unchanged => {}
                FilterOutcome::Changed(thinned) => batch.placed = thinned,
                // The last batch stays as an empty one, so that consumers get past its offsets.
                FilterOutcome::Emptied if index + 1 == count => batch.placed.batch = emptied(&batch.placed.batch),
                FilterOutcome::Emptied => continue,
            }
            self.batches.push(batch);
        }
        self.batches.extend(later);
    }

    /// Answers a fetch of committed records. If `is_first`, the first batch is whole whatever the limit.
    pub fn fetch(&self, fetch: &SourceFetch, limit_bytes: usize, is_first: bool) -> Fetched {
        let offsets = self.offsets();
        let epoch_end =
            fetch.last_epoch.map(|epoch| *self.epoch_starts.get(epoch as usize).unwrap_or(&self.end_offset));
        if epoch_end.is_some_and(|end_offset| end_offset < fetch.offset) {
            return Fetched::Diverged { end_offset: epoch_end };
        } else if !(offsets.start_offset..=offsets.end_offset).contains(&fetch.offset) {
            return Fetched::OutOfRange;
        }
        let (mut bytes, mut limit_bytes, mut until_offset) = (Vec::new(), limit_bytes, fetch.offset);
        let wanted = self.batches.iter().filter(|batch| batch.placed.end_offset() > fetch.offset);
        for ModelBatch { placed, leader_epoch, .. } in
            wanted.take_while(|it| it.placed.end_offset() <= offsets.stable_offset)
        {
            let start = bytes.len();
            bytes.extend_from_slice(placed.batch.bytes());
            bytes[start..][..8].copy_from_slice(&placed.base_offset.0.to_be_bytes());
            bytes[start..][12..16].copy_from_slice(&leader_epoch.to_be_bytes());
            limit_bytes = limit_bytes.max(if is_first && start == 0 { bytes.len() } else { 0 });
            until_offset = placed.end_offset();
            if bytes.len() >= limit_bytes {
                break;
            }
        }
        bytes.truncate(limit_bytes);
        let aborted = self.transactions.iter().filter(|it| {
            let is_aborted = it.end.is_some_and(|(marker_offset, commits)| !commits && marker_offset >= fetch.offset);
            is_aborted && !it.is_emptied && it.first_offset < until_offset
        });
        let aborted =
            aborted.map(|it| AbortedTransaction { producer_id: it.producer_id, first_offset: it.first_offset });
        Fetched::Records(SourceRecords { batches: bytes.into(), aborted: aborted.collect(), offsets })
    }

    /// Replaces the last batch's bytes, which need not be valid afterwards.
    pub fn edit_last_batch(&mut self, edit: impl FnOnce(&mut [u8])) {
        let batch = &mut self.batches.last_mut().expect("there is a batch").placed.batch;
        let mut bytes = batch.bytes().to_vec();
        edit(&mut bytes);
        *batch = Batch::split_from(&mut bytes.into()).expect("it is still framed");
    }

    /// Every record that was ever committed, and has not been truncated.
    pub(super) fn committed_history(&self) -> BTreeMap<Offset, ModelRecord> {
        let commits = |index: usize| self.transactions[index].end.is_some_and(|(_, commits)| commits);
        let committed = self.history.iter().filter(|(_, (_, transaction))| transaction.is_none_or(commits));
        committed.map(|(offset, (record, _))| (*offset, record.clone())).collect()
    }

    /// The committed records that the partition still has.
    pub fn committed(&self) -> BTreeMap<Offset, ModelRecord> {
        let (mut committed, mut present) = (self.committed_history(), BTreeSet::new());
        for batch in &self.batches {
            batch.placed.for_each_key(|offset, _| _ = present.insert(offset)).expect("a valid batch");
        }
        committed.retain(|offset, _| *offset >= self.start_offset && present.contains(offset));
        committed
    }
}

/// The batch without its records.
fn emptied(batch: &Batch) -> Batch {
    let mut bytes = batch.bytes()[..HEADER_BYTES].to_vec();
    bytes[8..12].copy_from_slice(&(HEADER_BYTES as u32 - 12).to_be_bytes());
    bytes[22] &= !0x07;
    bytes[57..].fill(0);
    let crc = checksum(&bytes[21..]);
    bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    Batch::split_from(&mut bytes.into()).expect("it was framed just now")
}
