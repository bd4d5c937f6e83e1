//! The idempotency keys of HTTP requests; `producers.rs` has Kafka's idempotent producers. When the batches of a
//! request with a key land, the state keeps a record of it, by which any writer recognises a retry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, Vector};

use crate::apply::require;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
pub use crate::proto::idempotency_keys::*;
use crate::{
    BatchInfo, BatchOutcome, Checkpoint, Contradiction, Fact, IdempotencyKeyId, Offset, Refusal, Request, SegmentInfo,
    State,
};

/// The least time for which an idempotency record is kept.
pub(crate) const IDEMPOTENCY_RETENTION_MS: i64 = 30 * 60 * 1000;
/// Records expire only once the oldest is this much overdue, so that few commits need a fact for it.
const EXPIRY_STEP_MS: i64 = 60 * 1000;
/// The limit on the memory that all idempotency records take.
pub const MAX_IDEMPOTENCY_RECORDS_BYTES: u64 = 128 << 20;
/// About how much memory a record takes, without its first offsets.
const RECORD_BYTES: u64 = 160;

/// The idempotency keys' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct IdempotencyRecords {
    by_id: OrdMap<IdempotencyKeyId, Arc<IdempotencyRecord>>,
    /// The same records in the order of their commits.
    queue: Vector<Arc<IdempotencyRecord>>,
    size_bytes: u64,
}

impl State {
    pub fn idempotency_record(&self, id: IdempotencyKeyId) -> Option<&IdempotencyRecord> {
        self.idempotency.by_id.get(&id).map(Arc::as_ref)
    }
}

impl FirstOffset {
    /// Finds the first offset in each partition, given the partition and base offset of each of a request's batches.
    pub fn gather(batches: impl IntoIterator<Item = (u32, Offset)>) -> Vec<Self> {
        let mut starts =
            Vec::from_iter(batches.into_iter().map(|(partition, Offset(offset))| Self { partition, offset }));
        starts.sort_unstable_by_key(|start| (start.partition, start.offset));
        starts.dedup_by_key(|start| start.partition);
        starts
    }
}

impl IdempotencyRecords {
    /// The indexes of the segment's batches that are refused because of their idempotency keys, and why.
    pub fn refusals(&self, segment: &SegmentInfo, now_ms: i64) -> BTreeMap<u32, Refusal> {
        let (mut refusals, mut used, mut size_bytes) = (BTreeMap::new(), BTreeSet::new(), self.size_bytes);
        for KeyedAppend { key, arrived_ms, batch_indexes } in &segment.keyed_appends {
            let refusal = if self.by_id.contains_key(&key.id) || used.contains(&key.id) {
                Refusal::AlreadyStored
            } else if now_ms.saturating_sub(*arrived_ms) > IDEMPOTENCY_RETENTION_MS {
                // The writer was paused. The client's retry may have landed elsewhere, and its record may have expired
                // since.
                Refusal::IdempotencyKeyTooOld
            } else if size_bytes >= MAX_IDEMPOTENCY_RECORDS_BYTES {
                Refusal::IdempotencyRecordsFull
            } else {
                used.insert(key.id);
                size_bytes += record_bytes(batch_indexes.len());
                continue;
            };
            refusals.extend(batch_indexes.iter().map(|index| (*index, refusal)));
        }
        refusals
    }

    pub fn insert(&mut self, record: IdempotencyRecord) -> Result<(), Contradiction> {
        self.size_bytes += record_bytes(record.starts.len());
        let record = Arc::new(record);
        self.queue.push_back(record.clone());
        require(self.by_id.insert(record.key.id, record).is_none(), "it uses an idempotency key twice")
    }

    pub fn expire(&mut self, before_ms: i64) {
        while let Some(record) = self.queue.front().filter(|record| record.time_ms < before_ms) {
            self.size_bytes -= record_bytes(record.starts.len());
            self.by_id.remove(&record.key.id);
            self.queue.pop_front();
        }
    }
}

/// Corrects the outcomes of requests that were refused as repeats of another in the same segment. If that other request
/// was itself refused, nothing was stored, so they get its refusal.
pub(crate) fn share_refusals(segment: &SegmentInfo, outcomes: &mut [BatchOutcome]) {
    let mut refusals = BTreeMap::new();
    for KeyedAppend { key, batch_indexes, .. } in &segment.keyed_appends {
        let Some(outcome) = batch_indexes.first().map(|index| outcomes[*index as usize]) else { continue };
        if outcome.refusal() != Some(Refusal::AlreadyStored) {
            refusals.insert(key.id, outcome.refused);
        } else if let Some(refused @ Some(_)) = refusals.get(&key.id) {
            batch_indexes.iter().for_each(|index| outcomes[*index as usize].refused = *refused);
        }
    }
}

/// A fact for each idempotency key whose batches have landed.
pub(crate) fn used_keys(segment: &SegmentInfo, outcomes: &[BatchOutcome], now_ms: i64) -> Vec<Fact> {
    if segment.keyed_appends.is_empty() {
        return Vec::new();
    }
    let batches: Vec<&BatchInfo> = segment.blocks.iter().flat_map(|block| &block.batches).collect();
    let fact = |append: &KeyedAppend| {
        let landed =
            append.batch_indexes.iter().map(|index| *index as usize).filter(|index| outcomes[*index].refused.is_none());
        let starts = FirstOffset::gather(landed.map(|index| (batches[index].partition, outcomes[index].base_offset())));
        (!starts.is_empty()).then_some(Fact::IdempotencyKeyUsed(IdempotencyRecord {
            key: append.key,
            time_ms: now_ms,
            starts,
        }))
    };
    segment.keyed_appends.iter().filter_map(fact).collect()
}

fn record_bytes(start_count: usize) -> u64 {
    RECORD_BYTES + (start_count * size_of::<FirstOffset>()) as u64
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.idempotency_records =
            state.idempotency.queue.iter().map(|record| IdempotencyRecord::clone(record)).collect();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        checkpoint.idempotency_records.drain(..).try_for_each(|record| state.idempotency.insert(record))
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.small_entries += state.idempotency.queue.len() as u64;
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        let Request::AppendSegment(segment) = request else { return Ok(()) };
        let batch_count: usize = segment.blocks.iter().map(|block| block.batches.len()).sum();
        let mut indexes = segment.keyed_appends.iter().flat_map(|append| &append.batch_indexes);
        require(
            indexes.all(|index| (*index as usize) < batch_count),
            "it has an idempotency key for a batch that it lacks",
        )
    }

    fn housekeep(&self, state: &State, removal_ms: i64, _: bool, facts: &mut Vec<Fact>) {
        let before_ms = removal_ms - IDEMPOTENCY_RETENTION_MS;
        if state.idempotency.queue.front().is_some_and(|oldest| oldest.time_ms < before_ms - EXPIRY_STEP_MS) {
            facts.push(Fact::IdempotencyRecordsExpired(before_ms));
        }
    }

    fn latest_time_ms(&self, state: &State, _: i64) -> Option<i64> {
        state.idempotency.queue.iter().map(|record| record.time_ms).max()
    }

    fn clamp_times(&self, state: &mut State, now_ms: i64) {
        let IdempotencyRecords { by_id, queue, .. } = &mut state.idempotency;
        for record in queue.iter_mut().filter(|record| record.time_ms > now_ms) {
            Arc::make_mut(record).time_ms = now_ms;
            by_id.insert(record.key.id, record.clone());
        }
    }
}
