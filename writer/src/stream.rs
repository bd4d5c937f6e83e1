//! One connection's appends: validates their batches, queues the valid ones, and keeps a later batch from overtaking
//! one that its producer has to send again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{ProducerEpoch, ProducerSequence, State, TopicId, TopicIdPartition, TopicRef, TxnVerification};
use siltlog_segment::{Batch, BatchError, BatchSequence, CheckedBatch, MAX_DECOMPRESSED_BYTES};
use siltlog_store::{Budget, Grant};
use tokio::time::Instant;

use crate::flush::AdmittedBatch;
use crate::pending::PendingBatch;
use crate::txn_bound::TxnBound;
use crate::validation::{list_invalid_records, validate_batch};
use crate::waiter::{AppendWaiter, StreamShared};
use crate::{AppendError, PendingAppend, Writer};

/// One connection's appends. They land in the order of the calls, without waiting for one another.
pub struct AppendStream {
    writer: Writer,
    shared: Arc<StreamShared>,
    /// How long an append may stay queued while the store is stalled.
    max_wait: Option<Duration>,
    /// The topic that each name stood for in the last idempotent batch that used it. A change shows that the topic was
    /// created again.
    topic_ids: BTreeMap<TopicRef, TopicId>,
    /// Whether an append failed before it was queued, in a way that makes the client send it again.
    has_failed: bool,
    /// See [`Self::set_in_flight_elsewhere`].
    may_overtake_across_nodes: bool,
    /// For each producer id and partition, the first batch that was rejected here and has not been sent again.
    rejected: BTreeMap<(i64, TopicRef, u32), BatchSequence>,
    /// The budget for lists of invalid records in errors that wait to be sent. When it is used up, an error names only
    /// one record.
    error_budget: Budget,
    /// Keeps delayed transactional batches out of a later transaction.
    txn_bound: TxnBound,
}

/// One batch for one partition, not yet checked.
#[derive(Debug, Clone)]
pub struct IncomingBatch {
    pub topic: TopicRef,
    pub partition: u32,
    pub batch: Bytes,
}

/// The transaction that an append's transactional batches belong to.
#[derive(Debug, Clone, Copy)]
pub struct TxnContext<'a> {
    /// The transactional id.
    pub id: &'a str,
    pub verification: TxnVerification,
    /// Until this moment the client is assumed to be still in the transaction that it sent the batches for, so
    /// whichever transaction is open is the right one.
    pub assume_current_until: Instant,
}

/// A batch that decompresses to at most this much is checked on the caller's thread.
const LIGHT_CHECK_BYTES: usize = 4 << 20;
const ERROR_BUDGET_BYTES: usize = 1 << 20;
/// What each list of invalid records is charged on top of its entries, so that one request cannot have very many
/// batches decompressed twice.
const ERROR_LIST_OVERHEAD_BYTES: usize = 8 << 10;
/// The most rejected batches that one stream remembers.
const MAX_REJECTED: usize = 10_000;

impl AppendStream {
    pub(crate) fn new(writer: Writer) -> Self {
        let (shared, topic_ids, rejected) = Default::default();
        Self {
            writer,
            shared,
            max_wait: None,
            topic_ids,
            has_failed: false,
            may_overtake_across_nodes: false,
            rejected,
            error_budget: Budget::new(ERROR_BUDGET_BYTES),
            txn_bound: TxnBound::default(),
        }
    }

    /// Says that the client may send a partition's batches here while earlier ones are still in flight at another node.
    /// A producer that the partition does not know must then start at sequence 0, or it could overtake itself.
    pub fn set_may_overtake_across_nodes(&mut self, may_overtake_across_nodes: bool) {
        self.may_overtake_across_nodes = may_overtake_across_nodes;
    }

    /// Says that the client gives up on an append after `timeout`, and sends it again. While the store is stalled, such
    /// an append is withdrawn before then, and so is one whose stream has been dropped.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        // The last third is left for the commit, in case the stall ends just before.
        self.max_wait = timeout.map(|timeout| timeout - timeout / 3);
    }

    /// Whether one of its appends may have to be sent again. All later ones then fail, since they might overtake a
    /// resend.
    pub fn is_broken(&self) -> bool {
        self.shared.ordering_group.has_failed() || self.has_failed
    }

    /// Validates the batches and queues the valid ones, without waiting for their commit. `memory` is held until they
    /// have an outcome.
    pub async fn append(&mut self, incoming: Vec<IncomingBatch>, memory: Grant) -> PendingAppend {
        self.append_with_txn(None, incoming, memory).await
    }

    /// As [`Self::append`], for a producer that may have a transactional id.
    pub async fn append_with_txn(
        &mut self,
        mut txn: Option<TxnContext<'_>>,
        incoming: Vec<IncomingBatch>,
        memory: Grant,
    ) -> PendingAppend {
        let manifest = self.writer.manifest.clone();
        let room = match self.is_broken() {
            true => Err(AppendError::NotStored("an earlier write failed".into())),
            false => self.writer.unsealed_limit.wait_for_room(&manifest, self.max_wait).await,
        };
        if let Err(error) = room {
            self.has_failed = true;
            let batches = incoming.iter().map(|_| Err(error.clone())).collect();
            return PendingAppend { batches, queued: None, _error_memory: Vec::new(), txn_bound: None };
        }
        let mut checked = Vec::with_capacity(incoming.len());
        for input in &incoming {
            checked.push(self.check_format(&input.batch).await);
            tokio::task::coop::consume_budget().await;
        }

        let now_ms = manifest.host().now_ms();
        let mut state = manifest.snapshot();
        let mut sync_error = None;
        let mut mismatches = self.writer.check_schemas(&state, &incoming, &checked).await;
        // Nothing is rejected on stale state. Another process may have created or changed the topic, the transaction or
        // a schema a moment ago.
        if !mismatches.is_empty()
            || incoming.iter().zip(&checked).any(|(input, batch)| would_reject(&state, input, batch, txn, now_ms))
        {
            match manifest.sync().await {
                Ok(head) if Arc::ptr_eq(&head, &state) => {}
                Ok(head) => (mismatches, state) = (self.writer.check_schemas(&head, &incoming, &checked).await, head),
                Err(error) => sync_error = Some(AppendError::NotStored(error.to_string())),
            }
        }
        let txn_bound = txn.as_mut().and_then(|txn| self.txn_bound.apply(txn, &state));

        let mut admitted = Vec::with_capacity(incoming.len());
        let (mut batches, mut error_memory) = (Vec::with_capacity(incoming.len()), Vec::new());
        for (position, (input, batch)) in incoming.into_iter().zip(checked).enumerate() {
            let validated = validate_batch(&state, &input.topic, input.partition, &batch, txn, now_ms);
            let result = match validated.and_then(|topic| mismatches.remove(&position).map_or(Ok(topic), Err)) {
                Ok(topic) if self.may_overtake(&input.topic, topic.id, &batch) => {
                    Err(AppendError::NotStored("the topic has been deleted and created again".into()))
                }
                Ok(topic) => {
                    let mut batch = batch.expect("only a checked batch is admitted");
                    let log_append_time_ms = topic.config.log_append_time.then_some(now_ms);
                    log_append_time_ms.inspect(|now_ms| batch.set_log_append_time(*now_ms));
                    let transaction = txn.filter(|_| batch.as_sent().is_transactional()).map(|txn| txn.verification);
                    let sequence = batch
                        .as_sent()
                        .sequence()
                        .map(|sequence| self.producer_sequence(&input, sequence, transaction));
                    admitted.push(AdmittedBatch { topic: topic.id, partition: input.partition, batch, sequence });
                    Ok(PendingBatch { topic: input.topic, log_append_time_ms })
                }
                Err(mut error) => {
                    if let AppendError::KeyRequired { .. } | AppendError::InvalidTimestamp { .. } = error
                        && let (Some(topic), Ok(batch)) = (state.find(&input.topic), &batch)
                        && let Some(grant) = self.reserve_error_list(batch)
                    {
                        error = list_invalid_records(&topic.config, batch, now_ms, LIGHT_CHECK_BYTES).unwrap_or(error);
                        error_memory.push(grant);
                    }
                    if let (AppendError::SchemaMismatch { records, .. }, Ok(batch)) = (&mut error, &batch) {
                        match self.reserve_error_list(batch) {
                            Some(grant) => error_memory.push(grant),
                            None => *records = Vec::from_iter(records.first().copied()),
                        }
                    }
                    self.note_rejected(input);
                    Err(sync_error.clone().unwrap_or(error))
                }
            };
            batches.push(result);
        }
        let queued = (!admitted.is_empty())
            .then(|| AppendWaiter::enqueue(&self.writer, self.shared.clone(), admitted, None, memory, self.max_wait));
        PendingAppend { batches, queued, _error_memory: error_memory, txn_bound }
    }

    /// Takes the memory for a list of `batch`'s invalid records, if the budget has that much.
    fn reserve_error_list(&self, batch: &CheckedBatch) -> Option<Grant> {
        self.error_budget
            .try_take(ERROR_LIST_OVERHEAD_BYTES + size_of::<i32>() * batch.as_sent().record_count() as usize)
    }

    /// Checks that the bytes are a well-formed batch. One that decompresses to a great size is checked on another
    /// thread.
    async fn check_format(&self, bytes: &Bytes) -> Result<CheckedBatch, AppendError> {
        Ok(match CheckedBatch::check(bytes.clone(), LIGHT_CHECK_BYTES) {
            Err(BatchError::TooLarge { .. }) => {
                let _permit = self.writer.heavy_check_permits.acquire().await;
                let bytes = bytes.clone();
                self.writer.manifest.host().offload(|| CheckedBatch::check(bytes, MAX_DECOMPRESSED_BYTES)).await?
            }
            result => result?,
        })
    }

    /// Whether `batch` must fail because it could overtake a resend.
    ///
    /// A new topic under an old name accepts any sequence, while the producer's earlier batches, refused for the old
    /// topic, are about to be sent again. Breaking the stream makes the producer send them all in order.
    fn may_overtake(&mut self, name: &TopicRef, topic: TopicId, batch: &Result<CheckedBatch, AppendError>) -> bool {
        let Some(sequence) = batch.as_ref().ok().and_then(|batch| batch.as_sent().sequence()) else { return false };
        let has_changed = self.topic_ids.insert(name.clone(), topic).is_some_and(|old| old != topic);
        self.has_failed |= has_changed && sequence.base_sequence != 0;
        self.has_failed
    }

    /// Remembers a rejected batch, so that its producer's later ones cannot land before it has been sent again.
    pub fn note_rejected(&mut self, mut input: IncomingBatch) {
        let Some(sequence) = Batch::split_from(&mut input.batch).ok().and_then(|batch| batch.sequence()) else {
            return;
        };
        if self.rejected.len() >= MAX_REJECTED {
            self.rejected.pop_first();
        }
        let first = self.rejected.entry((sequence.producer_id, input.topic, input.partition)).or_insert(sequence);
        if first.producer_epoch != sequence.producer_epoch {
            *first = sequence;
        }
    }

    /// The sequence that `decide` is to check for this batch. A partition normally accepts any first sequence from a
    /// producer that it does not know. That is ruled out where the batch could be overtaking an earlier one.
    fn producer_sequence(
        &mut self,
        input: &IncomingBatch,
        sequence: BatchSequence,
        transaction: Option<TxnVerification>,
    ) -> ProducerSequence {
        let BatchSequence { producer_id, producer_epoch, base_sequence: first } = sequence;
        let mut follows_failure = false;
        if !self.rejected.is_empty() {
            let key = (producer_id, input.topic.clone(), input.partition);
            let failed = self.rejected.get(&key);
            follows_failure =
                failed.is_some_and(|failed| failed.producer_epoch == producer_epoch && failed.base_sequence != first);
            if !follows_failure {
                self.rejected.remove(&key);
            }
        }
        // Under KIP-890 each transaction has an epoch of its own, so its sequences start at 0.
        let must_start_at_zero =
            follows_failure || self.may_overtake_across_nodes || transaction == Some(TxnVerification::Joins);
        let producer_epoch = ProducerEpoch::from_wire(producer_epoch);
        ProducerSequence { producer_id, producer_epoch, first_sequence: first, must_start_at_zero, transaction }
    }
}

impl Drop for AppendStream {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
    }
}

impl TxnContext<'_> {
    /// Whether the producer had to add the partition to its transaction, and has not done so as far as `state` knows.
    fn lacks_partition(self, state: &State, partition: TopicIdPartition) -> bool {
        self.verification != TxnVerification::Joins
            && state.transaction(self.id).is_some_and(|transaction| !transaction.has_partition(partition))
    }
}

/// Whether `state` gives any reason to reject the batch.
fn would_reject(
    state: &State,
    input: &IncomingBatch,
    batch: &Result<CheckedBatch, AppendError>,
    txn: Option<TxnContext<'_>>,
    now_ms: i64,
) -> bool {
    let Ok(topic) = validate_batch(state, &input.topic, input.partition, batch, txn, now_ms) else {
        return true;
    };
    txn.is_some_and(|txn| txn.lacks_partition(state, TopicIdPartition { topic: topic.id, partition: input.partition }))
}
