//! What a producer waits on after an append: the result of each batch, whether validation or the commit decided it.

use siltlog_metadata::{Offset, TopicRef};
use siltlog_store::Grant;

use crate::AppendError;
use crate::txn_bound::TxnBoundGuard;
use crate::waiter::AppendWaiter;

/// An append whose outcomes are still to come. Dropping it withdraws nothing, unless its stream has a timeout and the
/// store is stalled.
pub struct PendingAppend {
    /// One entry for each batch, in order. A batch that was rejected before it was queued has its error already.
    pub(crate) batches: Vec<Result<PendingBatch, AppendError>>,
    /// The batches that were queued, if there were any.
    pub(crate) queued: Option<AppendWaiter>,
    /// Accounts for the lists of invalid records in the errors of `batches`.
    pub(crate) _error_memory: Vec<Grant>,
    /// Present if the batches may be refused as late for their transaction.
    pub(crate) txn_bound: Option<TxnBoundGuard>,
}

/// What is needed to turn a queued batch's outcome into its result.
pub(crate) struct PendingBatch {
    pub topic: TopicRef,
    pub log_append_time_ms: Option<i64>,
}

/// The acknowledgement of a batch that is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchAck {
    pub base_offset: Offset,
    /// The records' timestamp, if the topic uses LogAppendTime.
    pub log_append_time_ms: Option<i64>,
}

impl PendingAppend {
    /// Waits for the outcome of each batch, in order. When `give_up` resolves, the batches are withdrawn, with the
    /// stream's later ones. If it is too late for that, their outcome is unknown and they may yet land.
    pub async fn outcomes(self, give_up: impl Future) -> Vec<Result<BatchAck, AppendError>> {
        let mut decided = match self.queued {
            None => Ok(Vec::new()),
            Some(queued) => queued.outcomes(give_up).await,
        }
        .map(Vec::into_iter);
        let outcome = |batch: Result<PendingBatch, AppendError>| {
            let batch = batch?;
            let outcome = decided.as_mut().map_err(|error| error.clone())?.next().expect("one for each admitted batch");
            if let Some(refusal) = outcome.refusal() {
                return Err(AppendError::from_refusal(refusal, &batch.topic));
            }
            // A duplicate is acknowledged with the timestamp of the copy that was stored.
            let log_append_time_ms =
                batch.log_append_time_ms.map(|now_ms| outcome.repeat_of_timestamp_ms.unwrap_or(now_ms));
            Ok(BatchAck { base_offset: outcome.base_offset(), log_append_time_ms })
        };
        let outcomes = Vec::from_iter(self.batches.into_iter().map(outcome));
        let may_be_late = |outcome| matches!(outcome, &Err(AppendError::NotStored(_) | AppendError::OutcomeUnknown(_)));
        if let Some(txn_bound) = self.txn_bound.filter(|_| outcomes.iter().any(may_be_late)) {
            txn_bound.freeze();
        }
        outcomes
    }
}
