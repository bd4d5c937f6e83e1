//! Runs a producer's transactional requests, and keeps a delayed request out of that producer's next transaction.
//!
//! The chain holds all of a transaction, so any node can take these requests. `decide` fences a producer whose epoch is
//! old. But before KIP-890 the epoch stays the same from one transaction to the next, and nothing in a request says
//! which transaction it belongs to. Only the node that holds the client's connection can tell, and it does so here.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use siltlog_cluster::protocol::PeerApi;
use siltlog_manifest::SubmitError;
use siltlog_metadata::transactions::{ProducerIdAndEpoch, TransactionRequest, TxnAction};
use siltlog_metadata::{Slot, State, SubmissionOutcome, TopicIdPartition, TxnVerification};
use siltlog_writer::{TransactionError, TxnContext, TxnOperation};

use crate::node::Node;
use crate::pause::ArrivalBound;

/// Remembers the transaction that one connection last added to, and has not ended.
#[derive(Default)]
pub struct TransactionTracker(Mutex<Option<OpenTransaction>>);

/// Tells one transaction from its producer's others.
#[derive(Clone, Copy)]
struct OpenTransaction {
    producer_id: i64,
    began_in: Slot,
}

/// How long an operation may take. It is well within the 30 s after which clients give up on a request.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that waits for its answers does not give up on a Produce request, and go on to another transaction, this
/// soon after the request's arrival bound.
const MIN_CLIENT_WAIT: Duration = Duration::from_secs(1);

impl OpenTransaction {
    fn find(state: &State, transactional_id: &str) -> Option<Self> {
        let transaction = state.transaction(transactional_id).filter(|transaction| transaction.is_open())?;
        Some(Self { producer_id: transaction.status.producer.producer_id, began_in: transaction.began?.1 })
    }
}

impl TransactionTracker {
    /// Runs an operation that came on this tracker's connection, and returns the producer's id and epoch afterwards.
    /// The operation is not submitted once `is_connected` is false, since its client may have gone on elsewhere.
    pub async fn run(
        &self,
        node: &Node,
        operation: TxnOperation<'_>,
        is_connected: impl Fn() -> bool,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let id = operation.id;
        let is_addition = matches!(operation.action, TxnAction::AddPartitions(_) | TxnAction::AddGroup(_));
        let ends_transaction = matches!(operation.action, TxnAction::End(_) | TxnAction::Init(_));
        let is_unfenced_end = matches!(operation.action, TxnAction::End(end) if !end.bumps_epoch);
        let added_to = self.0.lock().take_if(|_| ends_transaction).filter(|_| is_unfenced_end);
        // An EndTxn may have been slow to get here while its client went on over another connection. It is refused if a
        // later transaction is open than the one that this connection added to. If it was meant for that one after all,
        // the client sends it again.
        let is_for_earlier = |state: &State| {
            let both = added_to.zip(OpenTransaction::find(state, id));
            both.is_some_and(|(added_to, open)| {
                added_to.producer_id == open.producer_id && added_to.began_in != open.began_in
            })
        };
        let is_awaited = |state: &State| is_connected() && !is_for_earlier(state);
        let submit = |request| node.submit_transaction(request);
        let outcome = operation.run(&node.manifest, OPERATION_TIMEOUT, is_awaited, submit).await;
        if is_addition {
            *self.0.lock() = OpenTransaction::find(&node.manifest.snapshot(), id);
        }
        outcome
    }
}

impl ArrivalBound {
    /// Ties the batches of a Produce request that arrived after this bound to the transaction that was open then. With
    /// `adds_partitions` (KIP-890) a batch adds its own partition to the transaction, and its epoch says which that is.
    pub fn transaction_context(self, transactional_id: &str, adds_partitions: bool) -> TxnContext<'_> {
        let verification =
            if adds_partitions { TxnVerification::Joins } else { TxnVerification::Added { seen: self.next_slot } };
        TxnContext { id: transactional_id, verification, assume_current_until: self.at + MIN_CLIENT_WAIT }
    }
}

/// The operation with which an operator aborts `producer`'s open transaction. It is refused unless that transaction
/// includes one of `partitions`.
pub fn abort_operation<'a>(
    state: &'a State,
    producer: ProducerIdAndEpoch,
    partitions: &BTreeSet<TopicIdPartition>,
) -> Result<TxnOperation<'a>, TransactionError> {
    let transaction = state.transaction_of(producer.producer_id).ok_or(TransactionError::UnknownProducer)?;
    if transaction.status.producer.epoch() != producer.epoch() {
        return Err(TransactionError::Fenced);
    }
    let began = transaction.began.filter(|_| transaction.partitions().any(|partition| partitions.contains(&partition)));
    let (_, began_in) = began.ok_or(TransactionError::NotInTransaction)?;
    Ok(TxnOperation {
        id: &transaction.id,
        producer: Some(transaction.status.producer),
        action: TxnAction::Abort(began_in),
    })
}

impl Node {
    /// A reader cannot write to the bucket, so it has a writer submit the request.
    async fn submit_transaction(&self, request: TransactionRequest) -> Result<SubmissionOutcome, SubmitError> {
        if self.me.is_writer {
            return self.manifest.submit(request.into()).await;
        }
        let writer = self.manifest.snapshot().coordinator(&request.id).cloned();
        let writer = writer.ok_or_else(|| SubmitError::NotStored("no writer is up".into()))?;
        let answer = self.forward(&writer, PeerApi::Transactions, request.encode_to_vec().into()).await;
        let decided = answer.ok().and_then(|answer| SubmissionOutcome::decode(answer).ok());
        decided.ok_or_else(|| SubmitError::OutcomeUnknown("the writer did not answer".into()))
    }

    /// The writer's side of [`Self::submit_transaction`].
    pub(crate) async fn submit_forwarded_transaction(&self, message: Bytes) -> Result<Bytes, String> {
        let request = TransactionRequest::decode(message).map_err(|error| error.to_string())?;
        if request.action.is_none() {
            return Err("it sent an unknown kind of request".into());
        }
        let decided = self.manifest.submit(request.into()).await.map_err(|error| error.to_string())?;
        Ok(decided.encode_to_vec().into())
    }
}
