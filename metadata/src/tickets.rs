//! Idempotency keys. A request's batches come with a ticket, and when they land the state keeps its stub, by which any
//! writer knows a repeat. Tags are part of the format.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, Vector};
use prost::Message;
use serde::Serialize;

use super::apply::require;
use super::fact::Fact;
use super::{BatchInfo, BatchOutcome, Contradiction, Refusal, SegmentInfo, State};
use crate::IdempotencyKeyId;

/// The least time for which a stub is kept.
pub(crate) const TICKET_LIFE_MS: i64 = 30 * 60 * 1000;
/// Stubs go this much at a time, so that few commits have to say so.
const EXPIRY_STEP_MS: i64 = 60 * 1000;
pub const MAX_IDEMPOTENCY_RECORDS_BYTES: u64 = 128 << 20;
/// About what a stub takes in memory, beside its starts.
const STUB_BYTES: u64 = 160;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Message)]
pub struct IdempotencyKey {
    /// Drawn from the topic's id and the client's key.
    #[prost(message, required, tag = "1")]
    pub id: IdempotencyKeyId,
    /// Of the request, to tell a repeat from a key that is used again.
    #[prost(fixed64, tag = "2")]
    pub digest: u64,
    /// How many the records were spread over.
    #[prost(uint32, tag = "3")]
    pub partitions: u32,
}

/// A ticket, and the batches of a segment that land only with it. They are of one topic, and have no sequence.
#[derive(Clone, PartialEq, Message)]
pub struct IdempotentAppend {
    #[prost(message, required, tag = "1")]
    pub key: IdempotencyKey,
    #[prost(int64, tag = "2")]
    pub made_ms: i64,
    /// Among all the segment's batches, ascending.
    #[prost(uint32, repeated, tag = "3")]
    pub places: Vec<u32>,
}

/// What became of a ticket's records.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct IdempotencyRecord {
    #[prost(message, required, tag = "1")]
    #[serde(flatten)]
    pub key: IdempotencyKey,
    #[prost(int64, tag = "2")]
    pub time_ms: i64,
    /// By partition. In each, the records lie one after another.
    #[prost(message, repeated, tag = "3")]
    pub starts: Vec<FirstOffset>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Message)]
pub struct FirstOffset {
    #[prost(uint32, tag = "1")]
    pub partition: u32,
    #[prost(int64, tag = "2")]
    pub offset: i64,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Stubs {
    by_id: OrdMap<IdempotencyKeyId, Arc<IdempotencyRecord>>,
    /// In the order of their commits.
    queue: Vector<Arc<IdempotencyRecord>>,
    size_bytes: u64,
}

impl State {
    pub fn idempotency_record(&self, id: IdempotencyKeyId) -> Option<&IdempotencyRecord> {
        self.stubs.by_id.get(&id).map(Arc::as_ref)
    }
}

impl FirstOffset {
    /// Each partition's first, from the partitions and base offsets of a request's batches.
    pub fn gather(batches: impl IntoIterator<Item = (u32, i64)>) -> Vec<Self> {
        let mut starts = Vec::from_iter(batches.into_iter().map(|(partition, offset)| Self { partition, offset }));
        starts.sort_unstable_by_key(|start| (start.partition, start.offset));
        starts.dedup_by_key(|start| start.partition);
        starts
    }
}

impl Stubs {
    /// The places of the segment's batches that their tickets keep out, and why.
    pub fn refusals(&self, segment: &SegmentInfo, now_ms: i64) -> BTreeMap<u32, Refusal> {
        let (mut refusals, mut taken, mut size_bytes) = (BTreeMap::new(), BTreeSet::new(), self.size_bytes);
        for IdempotentAppend { key: ticket, made_ms, places } in &segment.idempotent_appends {
            let refusal = if self.by_id.contains_key(&ticket.id) || taken.contains(&ticket.id) {
                Refusal::OldRepeat
            } else if now_ms.saturating_sub(*made_ms) > TICKET_LIFE_MS {
                // Its writer was paused. The client's retry may have landed elsewhere, and been forgotten since.
                Refusal::LateTicket
            } else if size_bytes >= MAX_IDEMPOTENCY_RECORDS_BYTES {
                Refusal::TicketsFull
            } else {
                taken.insert(ticket.id);
                size_bytes += weight(places.len());
                continue;
            };
            refusals.extend(places.iter().map(|place| (*place, refusal)));
        }
        refusals
    }

    pub fn due_expiry(&self, now_ms: i64) -> Option<Fact> {
        let before_ms = now_ms - TICKET_LIFE_MS;
        (self.queue.front()?.time_ms < before_ms - EXPIRY_STEP_MS).then_some(Fact::StubsExpired(before_ms))
    }

    pub fn keep(&mut self, stub: IdempotencyRecord) -> Result<(), Contradiction> {
        self.size_bytes += weight(stub.starts.len());
        let stub = Arc::new(stub);
        self.queue.push_back(stub.clone());
        require(self.by_id.insert(stub.key.id, stub).is_none(), "it takes a ticket twice")
    }

    pub fn expire(&mut self, before_ms: i64) {
        while let Some(stub) = self.queue.front().filter(|stub| stub.time_ms < before_ms) {
            self.size_bytes -= weight(stub.starts.len());
            self.by_id.remove(&stub.key.id);
            self.queue.pop_front();
        }
    }

    pub fn times(&self) -> impl Iterator<Item = i64> {
        self.queue.iter().map(|stub| stub.time_ms)
    }

    pub fn clamp_times(&mut self, now_ms: i64) {
        for stub in self.queue.iter_mut().filter(|stub| stub.time_ms > now_ms) {
            Arc::make_mut(stub).time_ms = now_ms;
            self.by_id.insert(stub.key.id, stub.clone());
        }
    }

    pub fn count(&self) -> u64 {
        self.queue.len() as u64
    }

    pub fn store(&self) -> Vec<IdempotencyRecord> {
        self.queue.iter().map(|stub| IdempotencyRecord::clone(stub)).collect()
    }
}

/// A copy that was kept out for another in its segment is no repeat if that one was refused, and shares its refusal.
pub(super) fn share_refusals(segment: &SegmentInfo, outcomes: &mut [BatchOutcome]) {
    let mut refusals = BTreeMap::new();
    for IdempotentAppend { key: ticket, places, .. } in &segment.idempotent_appends {
        let Some(outcome) = places.first().map(|place| outcomes[*place as usize]) else { continue };
        if outcome.refusal() != Some(Refusal::OldRepeat) {
            refusals.insert(ticket.id, outcome.refused);
        } else if let Some(refused @ Some(_)) = refusals.get(&ticket.id) {
            places.iter().for_each(|place| outcomes[*place as usize].refused = *refused);
        }
    }
}

/// The stubs of the tickets whose batches have landed.
pub(super) fn stubs(segment: &SegmentInfo, outcomes: &[BatchOutcome], now_ms: i64) -> Vec<Fact> {
    if segment.idempotent_appends.is_empty() {
        return Vec::new();
    }
    let batches: Vec<&BatchInfo> = segment.blocks.iter().flat_map(|block| &block.batches).collect();
    let stub = |ticketed: &IdempotentAppend| {
        let landed = ticketed.places.iter().map(|at| *at as usize).filter(|at| outcomes[*at].refused.is_none());
        let starts = FirstOffset::gather(landed.map(|at| (batches[at].partition, outcomes[at].base_offset)));
        (!starts.is_empty()).then_some(Fact::TicketTaken(IdempotencyRecord {
            key: ticketed.key,
            time_ms: now_ms,
            starts,
        }))
    };
    segment.idempotent_appends.iter().filter_map(stub).collect()
}

fn weight(starts: usize) -> u64 {
    STUB_BYTES + (starts * size_of::<FirstOffset>()) as u64
}
