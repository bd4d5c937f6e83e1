use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::groups::TopicIdPartition;
use siltlog_metadata::{ProducerSequence, Slot, State, TopicId, TopicRef, TxnVerification};
use siltlog_segment::{Batch, BatchError, CheckedBatch, MAX_DECOMPRESSED_BYTES, Sequence};
use siltlog_store::{Budget, Grant};
use tokio::time::Instant;

use crate::batcher::Admitted;
use crate::queued::{Origin, Queued};
use crate::{AppendError, Writer, rules};

/// One client's way in. Its appends land in the order of the calls, without waiting for one another.
pub struct Stream {
    writer: Writer,
    origin: Arc<Origin>,
    /// How long an append may stay queued while the store is stalled.
    max_wait: Option<Duration>,
    /// The topic that each name last stood for, in an idempotent batch.
    named: BTreeMap<TopicRef, TopicId>,
    /// An append was turned away here that the client will send again.
    has_failed: bool,
    is_roaming: bool,
    /// For each producer and partition, the first batch that was turned away here and has not come again.
    turned_away: BTreeMap<(i64, TopicRef, u32), Sequence>,
    /// For the lists of records at fault in refusals that wait to be sent. Without room, a refusal names only one.
    blame: Budget,
    /// What [`Enlistment::Added`] said for the batches that still await their outcome. Later ones say the same, so that none
    /// is stored after an earlier one is refused as late.
    seen: Weak<Slot>,
    /// Holds `seen` for good, once a batch may have been refused as late.
    kept: Kept,
}

type Kept = Arc<OnceLock<Arc<Slot>>>;

/// One batch for one partition, not yet checked.
#[derive(Debug, Clone)]
pub struct Incoming {
    pub topic: TopicRef,
    pub partition: u32,
    pub batch: Bytes,
}

/// The transaction that an append's transactional batches are part of.
#[derive(Debug, Clone, Copy)]
pub struct TxnContext<'a> {
    pub id: &'a str,
    pub enlistment: TxnVerification,
    /// Until then its client is taken to be still in the transaction that it sent the batches for, so whichever is open is
    /// that one.
    pub fresh_until: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: i64,
    /// The records' timestamp, if the topic uses LogAppendTime.
    pub log_append_time_ms: Option<i64>,
}

/// The outcomes to come of one append. Dropping it withdraws nothing, unless its stream has a timeout and the store is stalled.
pub struct Receipt {
    slips: Vec<Result<Slip, AppendError>>,
    queued: Option<Queued>,
    _blamed: Vec<Grant>,
    /// For batches that may be refused as late: their stream's `kept` and `seen`.
    pinned: Option<(Kept, Arc<Slot>)>,
}

struct Slip {
    topic: TopicRef,
    log_append_time_ms: Option<i64>,
}

/// Up to this much is decompressed on the caller's thread.
const LIGHT_CHECK_BYTES: usize = 4 << 20;
const MAX_BLAME_BYTES: usize = 1 << 20;
/// Charged for each list beside its entries, so that one request cannot have very many batches decompressed twice.
const BLAME_BYTES: usize = 8 << 10;
const MAX_TURNED_AWAY: usize = 10_000;

impl Stream {
    pub(crate) fn new(writer: Writer) -> Self {
        let (origin, named, turned_away) = Default::default();
        Self {
            writer,
            origin,
            max_wait: None,
            named,
            has_failed: false,
            is_roaming: false,
            turned_away,
            blame: Budget::new(MAX_BLAME_BYTES),
            seen: Weak::new(),
            kept: Kept::default(),
        }
    }

    /// For a client that sends a partition's batches here while earlier ones are still at another node. A producer that
    /// the partition does not know must then start at sequence 0, or it could overtake itself.
    pub fn set_roaming(&mut self, is_roaming: bool) {
        self.is_roaming = is_roaming;
    }

    /// For a client that gives up on an append after `timeout`, and sends it again. While the store is stalled, such an
    /// append is withdrawn in time, and so is one whose stream has been dropped.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        // The last third is left for the commit, in case the stall ends just before.
        self.max_wait = timeout.map(|timeout| timeout - timeout / 3);
    }

    /// Whether one of its appends may have to be sent again. All later ones then fail, since they might overtake a resend.
    pub fn is_broken(&self) -> bool {
        self.origin.line.is_broken() || self.has_failed
    }

    /// Checks the batches and queues the good ones. `memory` is held until they have an outcome.
    pub async fn append(&mut self, incoming: Vec<Incoming>, memory: Grant) -> Receipt {
        self.append_within(None, incoming, memory).await
    }

    /// As [`Self::append`], for a producer that may have a transactional id.
    pub async fn append_within(
        &mut self,
        mut within: Option<TxnContext<'_>>,
        incoming: Vec<Incoming>,
        memory: Grant,
    ) -> Receipt {
        let manifest = self.writer.manifest.clone();
        let room = match self.is_broken() {
            true => Err(AppendError::NotStored("an earlier write failed".into())),
            false => self.writer.backlog.room(&manifest, self.max_wait).await,
        };
        if let Err(error) = room {
            self.has_failed = true;
            let slips = incoming.iter().map(|_| Err(error.clone())).collect();
            return Receipt { slips, queued: None, _blamed: Vec::new(), pinned: None };
        }
        let mut checked = Vec::with_capacity(incoming.len());
        for one in &incoming {
            checked.push(self.check(&one.batch).await);
            tokio::task::coop::consume_budget().await;
        }
        let now_ms = manifest.host().now_ms();
        let is_refused = |state: &State, one: &Incoming, batch| {
            let topic = rules::admit(state, &one.topic, one.partition, batch, within, now_ms);
            topic.map_or(true, |topic| {
                within.is_some_and(|within| {
                    within.lacks(state, TopicIdPartition { topic: topic.id, partition: one.partition })
                })
            })
        };
        let mut state = manifest.snapshot();
        let mut unconfirmed = None;
        // The topic or the transaction may have been made or changed a moment ago, by another process.
        if incoming.iter().zip(&checked).any(|(one, batch)| is_refused(&state, one, batch)) {
            match manifest.sync().await {
                Ok(head) => state = head,
                Err(error) => unconfirmed = Some(AppendError::NotStored(error.to_string())),
            }
        }
        let pinned = within.as_mut().and_then(|within| self.pin(within, &state));
        let mut admitted = Vec::with_capacity(incoming.len());
        let (mut slips, mut blamed) = (Vec::with_capacity(incoming.len()), Vec::new());
        for (one, batch) in incoming.into_iter().zip(checked) {
            slips.push(match rules::admit(&state, &one.topic, one.partition, &batch, within, now_ms) {
                Ok(topic) if self.may_overtake(&one.topic, topic.id, &batch) => {
                    Err(AppendError::NotStored("the topic has been deleted and created again".into()))
                }
                Ok(topic) => {
                    let mut batch = batch.expect("only a checked batch is admitted");
                    let log_append_time_ms = topic.config.log_append_time.then_some(now_ms);
                    log_append_time_ms.inspect(|now_ms| batch.set_log_append_time(*now_ms));
                    let transaction = within.filter(|_| batch.as_sent().is_transactional()).map(|one| one.enlistment);
                    let sequence = batch.as_sent().sequence().map(|sequence| self.claim(&one, sequence, transaction));
                    admitted.push(Admitted { topic: topic.id, partition: one.partition, batch, sequence });
                    Ok(Slip { topic: one.topic, log_append_time_ms })
                }
                Err(mut error) => {
                    if let AppendError::KeyNeeded { .. } | AppendError::Timestamp { .. } = error
                        && let (Some(topic), Ok(batch)) = (state.find(&one.topic), &batch)
                        && let Some(room) = self
                            .blame
                            .try_take(BLAME_BYTES + size_of::<i32>() * batch.as_sent().record_count() as usize)
                    {
                        error = rules::blame(&topic.config, batch, now_ms, LIGHT_CHECK_BYTES).unwrap_or(error);
                        blamed.push(room);
                    }
                    self.turn_away(one);
                    Err(unconfirmed.clone().unwrap_or(error))
                }
            });
        }
        let queued = (!admitted.is_empty()).then(|| {
            let outcomes = self.writer.batcher.push(admitted, None, &self.origin, memory);
            Queued::new(self.writer.clone(), self.origin.clone(), outcomes, self.max_wait)
        });
        Receipt { slips, queued, _blamed: blamed, pinned }
    }

    /// Settles which transactions the batches may land in, where they do not say.
    fn pin(&mut self, within: &mut TxnContext<'_>, state: &State) -> Option<(Kept, Arc<Slot>)> {
        let TxnVerification::Added { seen } = &mut within.enlistment else { return None };
        let own = if Instant::now() < within.fresh_until { state.next_slot() } else { *seen };
        let pin = self.seen.upgrade().unwrap_or_else(|| Arc::new(own));
        (*seen, self.seen) = (*pin, Arc::downgrade(&pin));
        Some((self.kept.clone(), pin))
    }

    async fn check(&self, bytes: &Bytes) -> Result<CheckedBatch, AppendError> {
        Ok(match CheckedBatch::check(bytes.clone(), LIGHT_CHECK_BYTES) {
            Err(BatchError::TooLarge { .. }) => {
                let _turn = self.writer.heavy_checks.acquire().await;
                let bytes = bytes.clone();
                self.writer.manifest.host().offload(|| CheckedBatch::check(bytes, MAX_DECOMPRESSED_BYTES)).await?
            }
            light => light?,
        })
    }

    /// A new topic under an old name takes any sequence, while the producer's earlier batches, refused for the old
    /// topic, are about to be sent again. Breaking the stream makes it send them all in order.
    fn may_overtake(&mut self, name: &TopicRef, topic: TopicId, batch: &Result<CheckedBatch, AppendError>) -> bool {
        let Some(sequence) = batch.as_ref().ok().and_then(|batch| batch.as_sent().sequence()) else { return false };
        let has_changed = self.named.insert(name.clone(), topic).is_some_and(|old| old != topic);
        self.has_failed |= has_changed && sequence.first != 0;
        self.has_failed
    }

    /// Notes a refused batch, so that its producer's later ones cannot land before it has been sent again.
    pub fn turn_away(&mut self, mut one: Incoming) {
        let Some(sequence) = Batch::split_from(&mut one.batch).ok().and_then(|batch| batch.sequence()) else { return };
        if self.turned_away.len() >= MAX_TURNED_AWAY {
            self.turned_away.pop_first();
        }
        let first = self.turned_away.entry((sequence.producer_id, one.topic, one.partition)).or_insert(sequence);
        if first.producer_epoch != sequence.producer_epoch {
            *first = sequence;
        }
    }

    fn claim(&mut self, one: &Incoming, sequence: Sequence, transaction: Option<TxnVerification>) -> ProducerSequence {
        let Sequence { producer_id, producer_epoch, first } = sequence;
        let mut follows_failure = false;
        if !self.turned_away.is_empty() {
            let key = (producer_id, one.topic.clone(), one.partition);
            let failed = self.turned_away.get(&key);
            follows_failure =
                failed.is_some_and(|failed| failed.producer_epoch == producer_epoch && failed.first != first);
            if !follows_failure {
                self.turned_away.remove(&key);
            }
        }
        // Under KIP-890 each transaction has an epoch of its own, and so starts there.
        let must_start_at_zero = follows_failure || self.is_roaming || transaction == Some(TxnVerification::Joins);
        ProducerSequence { producer_id, producer_epoch, first, must_start_at_zero, transaction }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.origin.is_closed.store(true, Relaxed);
    }
}

impl TxnContext<'_> {
    /// Whether the producer had to add the partition, and has not as far as `state` knows.
    fn lacks(self, state: &State, part: TopicIdPartition) -> bool {
        self.enlistment != TxnVerification::Joins && state.transaction(self.id).is_some_and(|one| !one.has(part))
    }
}

impl Receipt {
    /// One outcome for each batch, in order. When `give_up` resolves, the batches are withdrawn, with the stream's later
    /// ones. If it is too late for that, their outcome is unknown and they may yet land.
    pub async fn outcomes(self, give_up: impl Future) -> Vec<Result<Appended, AppendError>> {
        let mut decided = match self.queued {
            None => Ok(Vec::new()),
            Some(queued) => queued.outcomes(give_up).await,
        }
        .map(Vec::into_iter);
        let outcome = |slip: Result<Slip, AppendError>| {
            let slip = slip?;
            let outcome = decided.as_mut().map_err(|error| error.clone())?.next().expect("one for each admitted batch");
            if let Some(refusal) = outcome.refusal() {
                return Err(AppendError::refused(refusal, &slip.topic));
            }
            let log_append_time_ms =
                slip.log_append_time_ms.map(|now_ms| outcome.repeat_of_timestamp_ms.unwrap_or(now_ms));
            Ok(Appended { base_offset: outcome.base_offset, log_append_time_ms })
        };
        let outcomes = Vec::from_iter(self.slips.into_iter().map(outcome));
        let may_be_late = |outcome| matches!(outcome, &Err(AppendError::NotStored(_) | AppendError::OutcomeUnknown(_)));
        // Breaking the line instead would fail the other clients' batches in a segment that has one of this stream's.
        if let Some((kept, seen)) = self.pinned.filter(|_| outcomes.iter().any(may_be_late)) {
            kept.get_or_init(|| seen);
        }
        outcomes
    }
}
