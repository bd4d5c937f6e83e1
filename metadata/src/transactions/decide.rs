//! Decides requests about transactions. This is where a zombie producer is fenced.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_guards::Guard;

use super::apply::{ENTRY_BYTES, TRANSACTIONAL_ID_BYTES};
use super::{
    EndTxn, MAX_TRANSACTIONS_BYTES, MarkerOffset, MarkersWritten, ProducerIdAndEpoch, TransactionGrown,
    TransactionMetadata, TransactionRequest, TransactionState, TransactionStatus, TransactionStatusChanged, TxnAction,
    TxnOffsetCommit,
};
use crate::groups::{OffsetAndMetadata, OffsetsCommitted};
use crate::{Fact, ProducerEpoch, ProducerSequence, Refusal, State, TopicIdPartition, TxnVerification};

/// The facts that a request would give, which may be none, and the producer's id and epoch afterwards.
#[derive(Debug, Clone, PartialEq)]
pub struct TxnDecision {
    pub facts: Vec<Fact>,
    pub producer: ProducerIdAndEpoch,
}

impl State {
    /// Works out what `request` would do in this state. Nothing is committed.
    pub fn decide_transaction(&self, request: &TransactionRequest) -> Result<TxnDecision, Refusal> {
        let action = request.action.as_ref().ok_or(Refusal::OutcomeUnknown)?;
        if self.transactions.by_producer.contains_key(&request.spare_producer_id) {
            return Err(Refusal::Changed);
        }
        let Some(transaction) = self.transaction(&request.id) else {
            let &TxnAction::Init(timeout_ms) = action else { return Err(Refusal::UnknownProducer) };
            self.check_transaction_room(TRANSACTIONAL_ID_BYTES + request.id.len() as u64)?;
            let producer = ProducerIdAndEpoch::new(request.spare_producer_id, ProducerEpoch::ZERO);
            return Ok(with_status(
                request,
                Vec::new(),
                TransactionStatus { producer, timeout_ms, ..TransactionStatus::default() },
            ));
        };
        // The client may have given up, had the same thing done at another node, and gone on to its next transaction.
        let is_late = transaction.last_request_in >= request.seen && !matches!(action, TxnAction::Abort(_));
        if is_late && Guard::RefusesLateRequests.is_on() {
            return Err(Refusal::Changed);
        }
        let grown = TransactionGrown { id: request.id.clone(), ..TransactionGrown::default() };
        match action {
            &TxnAction::Init(timeout_ms) => self.decide_init(transaction, request, timeout_ms),
            TxnAction::AddPartitions(added) => {
                transaction.check_producer(request.producer)?;
                // The transaction's marker would take an offset that belongs to one of the source's records.
                if added.partitions.iter().any(|topic_partition| self.is_mirrored(topic_partition.topic)) {
                    return Err(Refusal::Mirrored);
                }
                let new = added
                    .partitions
                    .iter()
                    .copied()
                    .filter(|topic_partition| !transaction.partitions.contains(topic_partition));
                self.decide_growth(
                    transaction,
                    TransactionGrown { partitions: Vec::from_iter(BTreeSet::from_iter(new)), ..grown },
                )
            }
            TxnAction::AddGroup(group) => {
                transaction.check_producer(request.producer)?;
                let group = Some(group.clone()).filter(|group| !transaction.groups.contains(group.as_str()));
                self.decide_growth(transaction, TransactionGrown { group, ..grown })
            }
            TxnAction::CommitOffsets(TxnOffsetCommit { group, member, offsets, retention_ms, joins }) => {
                transaction.check_producer(request.producer)?;
                if !joins && !transaction.groups.contains(group.as_str()) {
                    return Err(Refusal::NotInTransaction);
                }
                let offsets = self.check_transactional_offsets(group, member, offsets)?;
                self.decide_growth(
                    transaction,
                    TransactionGrown { group: Some(group.clone()), offsets, retention_ms: *retention_ms, ..grown },
                )
            }
            &TxnAction::End(ending) => self.decide_end(transaction, request, ending),
            TxnAction::Abort(began_in) => {
                let is_same_transaction =
                    transaction.began.is_some_and(|(_, slot)| slot == *began_in) && transaction.is_open();
                if !is_same_transaction || request.producer != Some(transaction.status.producer) {
                    return Err(Refusal::NotInTransaction);
                }
                Ok(self.end_transaction(transaction, request, EndTxn { commits: false, bumps_epoch: true }))
            }
        }
    }

    /// Checks everything about a transactional batch except its sequence number.
    pub(crate) fn check_transactional_batch(
        &self,
        sequence: &ProducerSequence,
        topic_partition: TopicIdPartition,
    ) -> Result<(), Refusal> {
        let transaction = self.transaction_of(sequence.producer_id).ok_or(Refusal::StaleProducerEpoch)?;
        if transaction.status.producer.epoch() != sequence.producer_epoch && Guard::FencesProducers.is_on() {
            return Err(Refusal::StaleProducerEpoch);
        }
        match (sequence.transaction, transaction.has_partition(topic_partition)) {
            (Some(TxnVerification::Added { .. }), false) => Err(Refusal::NotInTransaction),
            (Some(TxnVerification::Added { seen }), true)
                if transaction.began.is_some_and(|(_, slot)| slot >= seen) =>
            {
                Err(Refusal::Changed)
            }
            (_, false) => self.check_transaction_room(ENTRY_BYTES),
            (_, true) => Ok(()),
        }
    }

    fn check_transaction_room(&self, size_bytes: u64) -> Result<(), Refusal> {
        let has_room = self.transactions.size_bytes + size_bytes <= MAX_TRANSACTIONS_BYTES;
        if has_room { Ok(()) } else { Err(Refusal::TransactionsFull) }
    }

    fn decide_init(
        &self,
        transaction: &TransactionMetadata,
        request: &TransactionRequest,
        timeout_ms: i32,
    ) -> Result<TxnDecision, Refusal> {
        let TransactionStatus { producer: current, previous, .. } = transaction.status;
        let empty = |producer, previous| TransactionStatus {
            producer,
            previous,
            timeout_ms,
            state: TransactionState::Empty.into(),
        };
        if request.producer.is_some_and(|sender| sender != current) {
            if request.producer != previous {
                return Err(Refusal::ProducerFenced);
            }
            // The producer has not heard of its last change of epoch, so it is told the current one.
            return Ok(match transaction.is_open() || transaction.status == empty(current, previous) {
                true => TxnDecision { facts: Vec::new(), producer: current },
                false => with_status(request, Vec::new(), empty(current, previous)),
            });
        }
        let marker_epoch = current.epoch().next();
        let markers = self.markers(transaction, false, marker_epoch);
        // As in Kafka, a new instance does not share an epoch with the marker that fences the old one.
        let skips_marker_epoch = transaction.is_open() && request.producer.is_none();
        let epoch = if skips_marker_epoch { marker_epoch.next() } else { marker_epoch };
        Ok(with_status(request, Vec::from_iter(markers), empty(current.bumped_to(epoch, request), request.producer)))
    }

    fn decide_growth(
        &self,
        transaction: &TransactionMetadata,
        grown: TransactionGrown,
    ) -> Result<TxnDecision, Refusal> {
        let producer = transaction.status.producer;
        if transaction.is_open() && grown.partitions.is_empty() && grown.group.is_none() {
            return Ok(TxnDecision { facts: Vec::new(), producer });
        }
        let group_bytes = grown.group.as_ref().map_or(0, |group| ENTRY_BYTES + group.len() as u64);
        let offset_bytes: u64 = grown.offsets.iter().map(OffsetAndMetadata::size_bytes).sum();
        self.check_transaction_room(ENTRY_BYTES * grown.partitions.len() as u64 + group_bytes + offset_bytes)?;
        Ok(TxnDecision { facts: vec![Fact::TransactionGrown(grown)], producer })
    }

    fn decide_end(
        &self,
        transaction: &TransactionMetadata,
        request: &TransactionRequest,
        ending: EndTxn,
    ) -> Result<TxnDecision, Refusal> {
        let TransactionStatus { producer, previous, .. } = transaction.status;
        let state = transaction.status.state();
        let repeat = || match state == ending.state() {
            true => Ok(TxnDecision { facts: Vec::new(), producer }),
            false => Err(Refusal::NotInTransaction),
        };
        let has_ended = matches!(state, TransactionState::CompleteCommit | TransactionState::CompleteAbort);
        if ending.bumps_epoch && has_ended && previous.is_some() && request.producer == previous {
            return repeat();
        }
        transaction.check_producer(request.producer)?;
        match state {
            TransactionState::Ongoing => Ok(self.end_transaction(transaction, request, ending)),
            // The aborted records may still be on their way, and only a new epoch keeps them out of the next
            // transaction.
            _ if ending.bumps_epoch && !ending.commits => Ok(self.end_transaction(transaction, request, ending)),
            _ if ending.bumps_epoch => Err(Refusal::NotInTransaction),
            _ => repeat(),
        }
    }

    fn end_transaction(
        &self,
        transaction: &TransactionMetadata,
        request: &TransactionRequest,
        ending: EndTxn,
    ) -> TxnDecision {
        let mut status = TransactionStatus { state: ending.state().into(), ..transaction.status };
        let mut marker_epoch = status.producer.epoch();
        if ending.bumps_epoch {
            marker_epoch = marker_epoch.next();
            (status.previous, status.producer) =
                (Some(status.producer), status.producer.bumped_to(marker_epoch, request));
        }
        let mut facts = Vec::from_iter(self.markers(transaction, ending.commits, marker_epoch));
        if ending.commits {
            facts.extend(self.staged_offsets(transaction));
        }
        with_status(request, facts, status)
    }

    /// The fact that writes the transaction's markers, unless it has no partitions.
    fn markers(&self, transaction: &TransactionMetadata, commits: bool, epoch: ProducerEpoch) -> Option<Fact> {
        let markers = self.marker_offsets(transaction);
        let producer = ProducerIdAndEpoch::new(transaction.status.producer.producer_id, epoch);
        (!markers.is_empty()).then_some(Fact::MarkersWritten(MarkersWritten { producer, commits, markers }))
    }

    /// Where the transaction's markers would go now. A deleted topic gets them too, since it may be restored.
    pub(super) fn marker_offsets(&self, transaction: &TransactionMetadata) -> Vec<MarkerOffset> {
        let at_end = |topic_partition: TopicIdPartition| {
            let partition = self.any_partition(topic_partition.topic, topic_partition.partition)?;
            Some(MarkerOffset { topic_partition, offset: partition.end_offset().0 })
        };
        transaction.partitions().filter_map(at_end).collect()
    }

    /// The facts that commit the offsets which the transaction has staged.
    fn staged_offsets(&self, transaction: &TransactionMetadata) -> Vec<Fact> {
        let producer_id = transaction.status.producer.producer_id;
        let mut commits = BTreeMap::<&str, OffsetsCommitted>::new();
        for key in &transaction.staged {
            for staged in self.transactions.staged[key].iter().filter(|staged| staged.producer_id == producer_id) {
                let commit = commits.entry(&key.0).or_default();
                commit.retention_ms = staged.retention_ms;
                commit.offsets.push(staged.offset.clone());
            }
        }
        let facts = |(group, commit): (&str, _)| {
            self.offset_facts(OffsetsCommitted { group: group.to_owned(), producer_id: Some(producer_id), ..commit })
        };
        commits.into_iter().flat_map(facts).collect()
    }
}

/// Completes a decision with the fact that gives the transactional id its new status.
fn with_status(request: &TransactionRequest, mut facts: Vec<Fact>, status: TransactionStatus) -> TxnDecision {
    facts.push(Fact::TransactionStatusChanged(TransactionStatusChanged { id: request.id.clone(), status }));
    TxnDecision { facts, producer: status.producer }
}

impl TransactionMetadata {
    /// Checks that `sender` is the current instance of the producer.
    fn check_producer(&self, sender: Option<ProducerIdAndEpoch>) -> Result<(), Refusal> {
        let sender =
            sender.filter(|sender| self.has_producer_id(sender.producer_id)).ok_or(Refusal::UnknownProducer)?;
        let is_current = sender == self.status.producer || !Guard::FencesProducers.is_on();
        if is_current { Ok(()) } else { Err(Refusal::ProducerFenced) }
    }

    pub(super) fn is_idle_since(&self, time_ms: i64) -> bool {
        !self.is_open() && self.changed_ms < time_ms
    }
}

impl ProducerIdAndEpoch {
    /// Raises the epoch, or moves to the request's spare producer id if the epochs have run out.
    fn bumped_to(self, epoch: ProducerEpoch, request: &TransactionRequest) -> Self {
        if epoch <= ProducerEpoch::LAST {
            Self::new(self.producer_id, epoch)
        } else {
            Self::new(request.spare_producer_id, ProducerEpoch::ZERO)
        }
    }
}

impl EndTxn {
    fn state(self) -> TransactionState {
        if self.commits { TransactionState::CompleteCommit } else { TransactionState::CompleteAbort }
    }
}

/// Forgets the transactional ids that have been idle since before `before_ms`, if there are any.
pub(crate) fn decide_expiry(state: &State, before_ms: i64) -> Vec<Fact> {
    let has_idle = state.transactions().any(|transaction| transaction.is_idle_since(before_ms));
    Vec::from_iter(has_idle.then_some(Fact::TransactionalIdsExpired(before_ms)))
}
