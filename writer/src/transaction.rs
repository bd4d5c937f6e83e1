//! Takes a producer's transaction a step on. `decide` judges it, so any node may do this, and none holds anything.

use std::time::Duration;

use siltlog_manifest::{Manifest, ManifestError, SubmitError};
use siltlog_metadata::transactions::request::{TransactionRequest, TxnAction};
use siltlog_metadata::transactions::{MAX_TIMEOUT_MS, MAX_TRANSACTIONS_BYTES, ProducerIdAndEpoch, TxnDecision};
use siltlog_metadata::{Decided, Refusal, State};

/// What a producer asks.
#[derive(Debug, Clone)]
pub struct TxnOperation<'a> {
    pub id: &'a str,
    /// A new instance has none.
    pub producer: Option<ProducerIdAndEpoch>,
    pub step: TxnAction,
}

/// With every error but the last, nothing was changed.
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
    /// Of a member whose offsets these were to be.
    #[error("the group refuses the offsets: {0:?}")]
    Group(Refusal),
    /// A client that is still there asks again.
    #[error("the transaction may have moved on since this was sent")]
    Overtaken,
    #[error("the store cannot be reached: {0}")]
    Unavailable(String),
    /// Asking again is safe.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
}

/// What every version of Kafka's requests can carry.
const MAX_ID_BYTES: usize = i16::MAX as usize;
/// A producer has a request or two in flight, and only those can overtake each other.
const ATTEMPTS: usize = 8;

impl TxnOperation<'_> {
    /// Returns who the producer is afterwards.
    ///
    /// `is_awaited` is asked, with the state that the request is about to be judged against, whether its client may still
    /// want it. If another request about this id lands first, it is asked again. So one that was held up, here or on its way,
    /// cannot land in the next transaction.
    pub async fn run<F: Future<Output = Result<Decided, SubmitError>>>(
        self,
        manifest: &Manifest,
        patience: Duration,
        is_awaited: impl Fn(&State) -> bool,
        submit: impl Fn(TransactionRequest) -> F,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        if !(1..=MAX_ID_BYTES).contains(&self.id.len()) {
            return Err(TransactionError::InvalidId);
        }
        if matches!(self.step, TxnAction::Init(timeout_ms) if !(1..=MAX_TIMEOUT_MS).contains(&timeout_ms)) {
            return Err(TransactionError::InvalidTimeout);
        }
        let running = async {
            let mut state = manifest.snapshot();
            for attempt in 0..ATTEMPTS {
                let request = TransactionRequest {
                    id: self.id.to_owned(),
                    producer: self.producer,
                    seen: state.next_slot(),
                    spare_producer_id: ProducerIdAndEpoch::id_from_random(manifest.host().random()),
                    action: Some(self.step.clone()),
                };
                match state.decide_transaction(&request) {
                    Ok(TxnDecision { facts, .. }) if !facts.is_empty() => {
                        if !is_awaited(&state) {
                            break;
                        }
                        let decided = submit(request).await?;
                        if decided.refusal() != Some(Refusal::Changed) {
                            return decided.producer.ok_or(decided.refusal().unwrap_or(Refusal::OutcomeUnknown).into());
                        }
                    }
                    // A refusal, or that it is done already, is told only from the head.
                    verdict if attempt > 0 => return Ok(verdict?.producer),
                    _ => {}
                }
                state = manifest.sync().await?;
            }
            Err(TransactionError::Overtaken)
        };
        let outcome = tokio::time::timeout(patience, running).await;
        outcome.unwrap_or_else(|_| Err(TransactionError::OutcomeUnknown(manifest.explain_delay())))
    }
}

impl From<Refusal> for TransactionError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnknownProducer => Self::UnknownProducer,
            Refusal::ProducerFenced => Self::Fenced,
            Refusal::NotInTransaction => Self::NotInTransaction,
            Refusal::TransactionsFull => Self::Full,
            Refusal::Changed => Self::Overtaken,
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
