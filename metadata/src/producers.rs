//! Idempotent producers: each partition remembers their latest batches, so that a retry is not stored twice.

use std::sync::Arc;

use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
pub use crate::proto::producers::*;
use crate::{BatchInfo, Checkpoint, Contradiction, Fact, Partition, ProducerEpoch, Refusal, Slot, State, Topic};

/// The default of [`CommitContext::max_producers`](crate::CommitContext::max_producers).
pub const MAX_PRODUCERS: u64 = 2_000_000;
/// Kafka's `producer.id.expiration.ms`.
pub const PRODUCER_EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;

/// Which producer a batch is from, and where it stands in that producer's sequence.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ProducerSequence {
    pub producer_id: i64,
    pub producer_epoch: ProducerEpoch,
    pub first_sequence: i32,
    /// If the partition does not know the producer, the batch must have sequence 0. This is set when the producer may
    /// have an earlier batch that was turned away, or is at another node.
    pub must_start_at_zero: bool,
    /// It is present if the batch is transactional.
    pub transaction: Option<TxnVerification>,
}

/// How a batch's partition comes to be in its producer's transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TxnVerification {
    /// The producer must have added the partition. Nothing in such a batch says which transaction it is for, so it is
    /// refused unless the open one began before `seen`, the next slot at a moment when the client was known to be
    /// waiting.
    Added { seen: Slot },
    /// The batch itself adds the partition, as in KIP-890.
    Joins,
}

impl State {
    /// The number of idempotent producers that are remembered. Each counts once for every partition that it has written
    /// to.
    pub fn producer_count(&self) -> u64 {
        self.topics.counts.producers
    }
}

impl Partition {
    /// Whether an idempotent producer's batch has been stored already, so that sending it again stores nothing.
    pub fn has_batch(&self, sequence: &ProducerSequence, record_count: u32) -> bool {
        let check = self.producers.get(&sequence.producer_id).map(|known| known.check_sequence(sequence, record_count));
        matches!(check, Some(Ok(SequenceCheck::Repeat(_)) | Err(Refusal::AlreadyStored)))
    }
}

impl BatchInfo {
    /// A batch with only its producer's fields set, for use as the base of a struct expression.
    pub fn with_sequence(sequence: Option<ProducerSequence>) -> Self {
        let Some(sequence) = sequence else { return Self::default() };
        Self {
            producer_id: Some(sequence.producer_id),
            producer_epoch: sequence.producer_epoch.0,
            first_sequence: sequence.first_sequence,
            must_start_at_zero: sequence.must_start_at_zero,
            joins: sequence.transaction == Some(TxnVerification::Joins),
            seen: if let Some(TxnVerification::Added { seen }) = sequence.transaction { Some(seen) } else { None },
            ..Self::default()
        }
    }

    /// Returns `None` unless the batch is from an idempotent producer.
    pub fn sequence(&self) -> Option<ProducerSequence> {
        let added = self.seen.map(|seen| TxnVerification::Added { seen });
        Some(ProducerSequence {
            producer_id: self.producer_id?,
            producer_epoch: ProducerEpoch::from_wire(self.producer_epoch as i16),
            first_sequence: self.first_sequence,
            must_start_at_zero: self.must_start_at_zero,
            transaction: added.or(self.joins.then_some(TxnVerification::Joins)),
        })
    }
}

/// A partition remembers as many of a producer's batches as a client may have in flight on one connection.
pub const REMEMBERED_BATCHES: usize = 5;
/// Sequence numbers wrap, so one that is further behind than this is taken to be ahead.
const MAX_SEQUENCES_BEHIND: u64 = 1 << 30;

/// What a batch's sequence number says about it.
pub(crate) enum SequenceCheck {
    New,
    /// The batch repeats this stored one.
    Repeat(ProducerBatch),
}

impl ProducerState {
    /// Checks a batch by Kafka's rules. A default `ProducerState` stands for an unknown producer.
    pub(crate) fn check_sequence(
        &self,
        sequence: &ProducerSequence,
        record_count: u32,
    ) -> Result<SequenceCheck, Refusal> {
        let Some(last) = self.recent.last() else {
            // An unknown producer may start anywhere, but not by overtaking a batch that it is going to send again.
            return if sequence.must_start_at_zero && sequence.first_sequence != 0 {
                Err(Refusal::OutOfOrderSequence)
            } else {
                Ok(SequenceCheck::New)
            };
        };
        if sequence.producer_epoch < last.producer_epoch() {
            return Err(Refusal::StaleProducerEpoch);
        }
        let mut expected = 0;
        if sequence.producer_epoch == last.producer_epoch() {
            let is_same = |stored: &&ProducerBatch| {
                stored.first_sequence == sequence.first_sequence && stored.record_count == record_count
            };
            if let Some(seen) = self.recent.iter().find(is_same) {
                return Ok(SequenceCheck::Repeat(*seen));
            }
            expected = last.first_sequence.wrapping_add_unsigned(last.record_count) & i32::MAX;
            let behind = (expected.wrapping_sub(sequence.first_sequence) & i32::MAX) as u64;
            if (u64::from(record_count)..=self.record_count.min(MAX_SEQUENCES_BEHIND)).contains(&behind) {
                return Err(Refusal::AlreadyStored);
            }
        }
        if sequence.first_sequence == expected { Ok(SequenceCheck::New) } else { Err(Refusal::OutOfOrderSequence) }
    }

    /// Makes a copy that [`Self::remember`] need not reallocate.
    pub(crate) fn clone_with_room(&self) -> Self {
        let mut recent = Vec::with_capacity((self.recent.len() + 1).min(REMEMBERED_BATCHES));
        recent.extend_from_slice(&self.recent);
        Self { recent, ..*self }
    }

    /// Records a batch that has been accepted.
    pub(crate) fn remember(&mut self, batch: ProducerBatch) {
        self.recent.retain(|seen| seen.producer_epoch() == batch.producer_epoch());
        self.record_count = if self.recent.is_empty() { 0 } else { self.record_count } + u64::from(batch.record_count);
        if self.recent.len() >= REMEMBERED_BATCHES {
            self.recent.remove(0);
        }
        self.recent.push(batch);
    }
}

/// Forgets the producers that have been idle since before `before_ms` and have no open transaction.
pub(crate) fn apply_expired(state: &mut State, before_ms: i64, commit: CommitInfo) -> Result<(), Contradiction> {
    // The volume is a second opinion: one node's clock running a day ahead must not make us forget busy producers.
    let is_idle = |producer: &ProducerState| {
        producer.last_write_ms < before_ms && producer.last_write_volume < commit.slot.volume
    };
    edit_producers(
        state,
        |partition, id, producer| is_idle(producer) && partition.open_transaction(id).is_none(),
        |partition, id| _ = partition.producers.remove(&id),
    )
}

/// Calls `edit` with the partition and the id of each producer that `select` chooses. Other partitions stay shared with
/// earlier snapshots.
fn edit_producers(
    state: &mut State,
    select: impl Fn(&Partition, i64, &ProducerState) -> bool,
    edit: impl Fn(&mut Partition, i64),
) -> Result<(), Contradiction> {
    for topic in state.clone().all_topics() {
        for (index, partition) in topic.partitions() {
            for (&id, _) in partition.producers.iter().filter(|(id, producer)| select(partition, **id, producer)) {
                state.topics.edit_partition(topic.id, index, |partition| {
                    edit(partition, id);
                    Ok(())
                })?;
            }
        }
    }
    Ok(())
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    // Producers are checkpointed inside their partitions.
    fn store(&self, _: &State, _: &mut Checkpoint) {}

    fn restore(&self, _: &mut State, _: &mut Checkpoint) -> Result<(), Contradiction> {
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.large_entries += state.producer_count();
    }

    fn housekeep(&self, _: &State, removal_ms: i64, closes_volume: bool, facts: &mut Vec<Fact>) {
        facts.extend(closes_volume.then_some(Fact::ProducersExpired(removal_ms - PRODUCER_EXPIRY_MS)));
    }

    fn latest_time_ms(&self, state: &State, _: i64) -> Option<i64> {
        let partitions = state.all_topics().flat_map(Topic::partitions);
        partitions.flat_map(|(_, partition)| partition.producers()).map(|producer| producer.last_write_ms).max()
    }

    fn clamp_times(&self, state: &mut State, now_ms: i64) {
        edit_producers(
            state,
            |_, _, producer| producer.last_write_ms > now_ms,
            |partition, id| Arc::make_mut(&mut partition.producers[&id]).last_write_ms = now_ms,
        )
        .expect("the partitions were found in this state");
    }
}
