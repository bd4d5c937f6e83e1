//! Submits a producer's transaction operations. `decide` checks each of them against the state, so any node may submit
//! one, and no node keeps anything about a transaction in memory.

use std::time::Duration;

use siltlog_manifest::{Manifest, ManifestError, SubmitError};
use siltlog_metadata::transactions::{
    MAX_TIMEOUT_MS, MAX_TRANSACTIONS_BYTES, ProducerIdAndEpoch, TransactionRequest, TxnAction, TxnDecision,
};
use siltlog_metadata::{Refusal, State, SubmissionOutcome};

/// One request of a transactional producer, such as InitProducerId, AddPartitionsToTxn or EndTxn.
#[derive(Debug, Clone)]
pub struct TxnOperation<'a> {
    /// The transactional id.
    pub id: &'a str,
    /// The producer's id and epoch. A new instance of the producer has none yet.
    pub producer: Option<ProducerIdAndEpoch>,
    pub action: TxnAction,
}

/// Why a transaction operation failed. Nothing was changed, except perhaps with [`Self::OutcomeUnknown`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("a transactional id must have from 1 to {MAX_ID_BYTES} bytes")]
    InvalidId,
    #[error("a transaction's timeout must be from 1 ms to {} minutes", MAX_TIMEOUT_MS / 60_000)]
    InvalidTimeout,
    #[error("the transactional id does not exist, or has another producer id")]
    UnknownProducer,
    #[error("the producer has another epoch now: it has been replaced, or its transaction has timed out")]
    Fenced,
    #[error("no transaction is open that this could be part of, or the last one ended the other way")]
    NotInTransaction,
    #[error("a store has at most {} MiB of transactional ids and open transactions", MAX_TRANSACTIONS_BYTES >> 20)]
    Full,
    #[error("{}", crate::AppendError::Mirrored)]
    Mirrored,
    /// The consumer group has refused the member whose offsets the transaction was to commit.
    #[error("the group refuses the offsets: {0:?}")]
    Group(Refusal),
    /// The request may belong to an earlier transaction. A client that is still connected sends it again.
    #[error("the transaction may have moved on since this was sent")]
    PossiblyStale,
    #[error("the store cannot be reached: {0}")]
    Unavailable(String),
    /// The operation may have taken effect. Sending it again is safe.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
}

/// The longest string that every version of Kafka's requests can carry.
const MAX_ID_BYTES: usize = i16::MAX as usize;
/// How often an operation is tried while others for the same id land first. A producer has only a request or two in
/// flight, so a few attempts are enough.
const MAX_ATTEMPTS: usize = 8;

impl TxnOperation<'_> {
    /// Carries the operation out within `timeout`, and returns the producer's id and epoch afterwards.
    ///
    /// `is_client_waiting` is given the state that the request is about to be checked against, and says whether the
    /// client may still want it. If another request for this id lands first, it is asked again. So a request that was
    /// delayed, here or on its way, cannot land in the next transaction.
    pub async fn run<F: Future<Output = Result<SubmissionOutcome, SubmitError>>>(
        self,
        manifest: &Manifest,
        timeout: Duration,
        is_client_waiting: impl Fn(&State) -> bool,
        submit: impl Fn(TransactionRequest) -> F,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        if !(1..=MAX_ID_BYTES).contains(&self.id.len()) {
            return Err(TransactionError::InvalidId);
        }
        if matches!(self.action, TxnAction::Init(timeout_ms) if !(1..=MAX_TIMEOUT_MS).contains(&timeout_ms)) {
            return Err(TransactionError::InvalidTimeout);
        }
        let running = async {
            let mut state = manifest.snapshot();
            for attempt in 0..MAX_ATTEMPTS {
                let request = TransactionRequest {
                    id: self.id.to_owned(),
                    producer: self.producer,
                    seen: state.next_slot(),
                    spare_producer_id: ProducerIdAndEpoch::id_from_random(manifest.host().random()),
                    action: Some(self.action.clone()),
                };
                match state.decide_transaction(&request) {
                    Ok(TxnDecision { facts, .. }) if !facts.is_empty() => {
                        if !is_client_waiting(&state) {
                            break;
                        }
                        let decided = submit(request).await?;
                        if decided.refusal() != Some(Refusal::Changed) {
                            return decided.producer.ok_or(decided.refusal().unwrap_or(Refusal::OutcomeUnknown).into());
                        }
                    }
                    // The operation is refused, or has been done already. The first attempt's state may be stale, so
                    // only a later attempt, which has the head, may say so.
                    decision if attempt > 0 => return Ok(decision?.producer),
                    _ => {}
                }
                state = manifest.sync().await?;
            }
            Err(TransactionError::PossiblyStale)
        };
        manifest.outcome_within(timeout, running).await
    }
}

impl From<Refusal> for TransactionError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnknownProducer => Self::UnknownProducer,
            Refusal::ProducerFenced => Self::Fenced,
            Refusal::NotInTransaction => Self::NotInTransaction,
            Refusal::TransactionsFull => Self::Full,
            Refusal::Mirrored => Self::Mirrored,
            Refusal::Changed => Self::PossiblyStale,
            Refusal::OutcomeUnknown => Self::OutcomeUnknown("the commits that would tell are gone".into()),
            refusal => Self::Group(refusal),
        }
    }
}

impl From<ManifestError> for TransactionError {
    fn from(error: ManifestError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<SubmitError> for TransactionError {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::NotStored(cause) => Self::Unavailable(cause),
            SubmitError::OutcomeUnknown(cause) => Self::OutcomeUnknown(cause),
        }
    }
}
