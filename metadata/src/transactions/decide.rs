//! Judges what is asked about a transaction. This is where a zombie producer is fenced.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_guards::Guard;

use super::apply::{ENTRY_BYTES, TRANSACTOR_BYTES};
use super::fact::{Marked, MarkerPlace, TransactionGrown, TransactorChanged};
use super::request::{EndTxn, TransactionRequest, TxnAction, TxnOffsetCommit};
use super::{MAX_TRANSACTIONS_BYTES, ProducerIdAndEpoch, TransactionMetadata, TransactionState, TransactionStatus};
use crate::fact::Fact;
use crate::groups::fact::OffsetsCommitted;
use crate::groups::{OffsetAndMetadata, TopicIdPartition};
use crate::{ProducerSequence, Refusal, State, TxnVerification};

/// What a request would change, which may be nothing, and who its producer is afterwards.
#[derive(Debug, Clone, PartialEq)]
pub struct TxnDecision {
    pub facts: Vec<Fact>,
    pub producer: ProducerIdAndEpoch,
}

/// The one after it is left for the marker that fences it.
const LAST_EPOCH: i32 = i16::MAX as i32 - 1;

impl State {
    pub fn decide_transaction(&self, request: &TransactionRequest) -> Result<TxnDecision, Refusal> {
        let step = request.action.as_ref().ok_or(Refusal::OutcomeUnknown)?;
        if self.transactions.by_producer.contains_key(&request.spare_producer_id) {
            return Err(Refusal::Changed);
        }
        let Some(transactor) = self.transaction(&request.id) else {
            let &TxnAction::Init(timeout_ms) = step else { return Err(Refusal::UnknownProducer) };
            self.check_transaction_room(TRANSACTOR_BYTES + request.id.len() as u64)?;
            let producer = ProducerIdAndEpoch { producer_id: request.spare_producer_id, epoch: 0 };
            return Ok(settle(
                request,
                Vec::new(),
                TransactionStatus { producer, timeout_ms, ..TransactionStatus::default() },
            ));
        };
        // Its client may have given up, got the same done elsewhere, and gone on to its next transaction.
        let is_late = transactor.steered_in >= request.seen && !matches!(step, TxnAction::Abort(_));
        if is_late && Guard::RefusesLateRequests.is_on() {
            return Err(Refusal::Changed);
        }
        let grown = TransactionGrown { id: request.id.clone(), ..TransactionGrown::default() };
        match step {
            &TxnAction::Init(timeout_ms) => self.init(transactor, request, timeout_ms),
            TxnAction::AddPartitions(added) => {
                transactor.check(request.producer)?;
                let new = added.parts.iter().copied().filter(|part| !transactor.parts.contains(part));
                self.grow_transaction(
                    transactor,
                    TransactionGrown { parts: Vec::from_iter(BTreeSet::from_iter(new)), ..grown },
                )
            }
            TxnAction::AddGroup(group) => {
                transactor.check(request.producer)?;
                let group = Some(group.clone()).filter(|group| !transactor.groups.contains(group.as_str()));
                self.grow_transaction(transactor, TransactionGrown { group, ..grown })
            }
            TxnAction::CommitOffsets(TxnOffsetCommit { group, by, offsets, keep_ms, joins }) => {
                transactor.check(request.producer)?;
                if !joins && !transactor.groups.contains(group.as_str()) {
                    return Err(Refusal::NotInTransaction);
                }
                let offsets = self.check_staging(group, by, offsets)?;
                self.grow_transaction(
                    transactor,
                    TransactionGrown { group: Some(group.clone()), offsets, keep_ms: *keep_ms, ..grown },
                )
            }
            &TxnAction::End(ending) => self.end(transactor, request, ending),
            TxnAction::Abort(began_in) => {
                let is_it = transactor.began.is_some_and(|(_, slot)| slot == *began_in) && transactor.is_open();
                if !is_it || request.producer != Some(transactor.status.producer) {
                    return Err(Refusal::NotInTransaction);
                }
                Ok(self.finish(transactor, request, EndTxn { commits: false, bumps_epoch: true }))
            }
        }
    }

    /// Judges a batch of a transaction, but for its sequence.
    pub(crate) fn check_enlisted(&self, claim: &ProducerSequence, part: TopicIdPartition) -> Result<(), Refusal> {
        let transactor = self.transaction_of(claim.producer_id).ok_or(Refusal::StaleProducerEpoch)?;
        if transactor.status.producer.epoch != i32::from(claim.producer_epoch) && Guard::FencesProducers.is_on() {
            return Err(Refusal::StaleProducerEpoch);
        }
        match (claim.transaction, transactor.has(part)) {
            (Some(TxnVerification::Added { .. }), false) => Err(Refusal::NotInTransaction),
            (Some(TxnVerification::Added { seen }), true) if transactor.began.is_some_and(|(_, slot)| slot >= seen) => {
                Err(Refusal::Changed)
            }
            (_, false) => self.check_transaction_room(ENTRY_BYTES),
            (_, true) => Ok(()),
        }
    }

    /// Forgets the transactional ids that have had nothing open since `before_ms`.
    pub(crate) fn forget_transactors(&self, before_ms: i64) -> Option<Fact> {
        self.transactions().any(|one| one.is_idle_since(before_ms)).then_some(Fact::TransactorsExpired(before_ms))
    }

    fn check_transaction_room(&self, size_bytes: u64) -> Result<(), Refusal> {
        let has_room = self.transactions.size_bytes + size_bytes <= MAX_TRANSACTIONS_BYTES;
        if has_room { Ok(()) } else { Err(Refusal::TransactionsFull) }
    }

    fn init(
        &self,
        transactor: &TransactionMetadata,
        request: &TransactionRequest,
        timeout_ms: i32,
    ) -> Result<TxnDecision, Refusal> {
        let TransactionStatus { producer: present, previous, .. } = transactor.status;
        let empty = |producer, previous| TransactionStatus {
            producer,
            previous,
            timeout_ms,
            stage: TransactionState::Empty.into(),
        };
        if request.producer.is_some_and(|asker| asker != present) {
            if request.producer != previous {
                return Err(Refusal::ProducerFenced);
            }
            // It has not heard of its last change of epoch.
            return Ok(match transactor.is_open() || transactor.status == empty(present, previous) {
                true => TxnDecision { facts: Vec::new(), producer: present },
                false => settle(request, Vec::new(), empty(present, previous)),
            });
        }
        let markers = self.markers(transactor, false, present.epoch + 1);
        // As in Kafka, a new instance does not share an epoch with the marker that fences the old one.
        let steps = 1 + i32::from(transactor.is_open() && request.producer.is_none());
        Ok(settle(request, Vec::from_iter(markers), empty(present.after(steps, request), request.producer)))
    }

    fn grow_transaction(
        &self,
        transactor: &TransactionMetadata,
        grown: TransactionGrown,
    ) -> Result<TxnDecision, Refusal> {
        let producer = transactor.status.producer;
        if transactor.is_open() && grown.parts.is_empty() && grown.group.is_none() {
            return Ok(TxnDecision { facts: Vec::new(), producer });
        }
        let group_bytes = grown.group.as_ref().map_or(0, |group| ENTRY_BYTES + group.len() as u64);
        let offset_bytes: u64 = grown.offsets.iter().map(OffsetAndMetadata::size_bytes).sum();
        self.check_transaction_room(ENTRY_BYTES * grown.parts.len() as u64 + group_bytes + offset_bytes)?;
        Ok(TxnDecision { facts: vec![Fact::TransactionGrown(grown)], producer })
    }

    fn end(
        &self,
        transactor: &TransactionMetadata,
        request: &TransactionRequest,
        ending: EndTxn,
    ) -> Result<TxnDecision, Refusal> {
        let TransactionStatus { producer, previous, .. } = transactor.status;
        let stage = transactor.status.stage();
        let repeat = || match stage == ending.stage() {
            true => Ok(TxnDecision { facts: Vec::new(), producer }),
            false => Err(Refusal::NotInTransaction),
        };
        let has_ended = matches!(stage, TransactionState::CompleteCommit | TransactionState::CompleteAbort);
        if ending.bumps_epoch && has_ended && previous.is_some() && request.producer == previous {
            return repeat();
        }
        transactor.check(request.producer)?;
        match stage {
            TransactionState::Ongoing => Ok(self.finish(transactor, request, ending)),
            // Its records may be on their way yet, and only a new epoch keeps them out of the next transaction.
            _ if ending.bumps_epoch && !ending.commits => Ok(self.finish(transactor, request, ending)),
            _ if ending.bumps_epoch => Err(Refusal::NotInTransaction),
            _ => repeat(),
        }
    }

    fn finish(&self, transactor: &TransactionMetadata, request: &TransactionRequest, ending: EndTxn) -> TxnDecision {
        let mut standing = TransactionStatus { stage: ending.stage().into(), ..transactor.status };
        let epoch = standing.producer.epoch + i32::from(ending.bumps_epoch);
        if ending.bumps_epoch {
            (standing.previous, standing.producer) = (Some(standing.producer), standing.producer.after(1, request));
        }
        let mut facts = Vec::from_iter(self.markers(transactor, ending.commits, epoch));
        if ending.commits {
            facts.extend(self.staged_offsets(transactor));
        }
        settle(request, facts, standing)
    }

    /// A deleted topic gets them too, since it may be restored.
    fn markers(&self, transactor: &TransactionMetadata, commits: bool, epoch: i32) -> Option<Fact> {
        let place = |part: TopicIdPartition| {
            Some(MarkerPlace { part, offset: self.any_partition(part.topic, part.partition)?.end_offset() })
        };
        let places: Vec<_> = transactor.partitions().filter_map(place).collect();
        let producer = ProducerIdAndEpoch { epoch, ..transactor.status.producer };
        (!places.is_empty()).then_some(Fact::Marked(Marked { producer, commits, places }))
    }

    fn staged_offsets(&self, transactor: &TransactionMetadata) -> Vec<Fact> {
        let producer_id = transactor.status.producer.producer_id;
        let mut commits = BTreeMap::<&str, OffsetsCommitted>::new();
        for key in &transactor.staged {
            for staged in self.transactions.staged[key].iter().filter(|staged| staged.producer_id == producer_id) {
                let commit = commits.entry(&key.0).or_default();
                commit.keep_ms = staged.keep_ms;
                commit.offsets.push(staged.offset.clone());
            }
        }
        let facts = |(group, commit): (&str, _)| {
            self.offset_facts(OffsetsCommitted { group: group.to_owned(), producer_id: Some(producer_id), ..commit })
        };
        commits.into_iter().flat_map(facts).collect()
    }
}

fn settle(request: &TransactionRequest, mut facts: Vec<Fact>, standing: TransactionStatus) -> TxnDecision {
    facts.push(Fact::TransactorChanged(TransactorChanged { id: request.id.clone(), standing }));
    TxnDecision { facts, producer: standing.producer }
}

impl TransactionMetadata {
    fn check(&self, asker: Option<ProducerIdAndEpoch>) -> Result<(), Refusal> {
        let asker = asker.filter(|asker| self.knows(asker.producer_id)).ok_or(Refusal::UnknownProducer)?;
        let is_present = asker == self.status.producer || !Guard::FencesProducers.is_on();
        if is_present { Ok(()) } else { Err(Refusal::ProducerFenced) }
    }

    pub(super) fn is_idle_since(&self, time_ms: i64) -> bool {
        !self.is_open() && self.changed_ms < time_ms
    }
}

impl ProducerIdAndEpoch {
    fn after(self, steps: i32, request: &TransactionRequest) -> Self {
        match self.epoch + steps {
            epoch @ ..=LAST_EPOCH => Self { epoch, ..self },
            _ => Self { producer_id: request.spare_producer_id, epoch: 0 },
        }
    }
}

impl EndTxn {
    fn stage(self) -> TransactionState {
        if self.commits { TransactionState::CompleteCommit } else { TransactionState::CompleteAbort }
    }
}
