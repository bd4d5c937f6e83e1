//! Appends that land whole or not at all, across a topic's partitions.
//!
//! The batches of such an append share a segment, and so a submission. They have no producer sequences, so `decide` can
//! refuse one only for a reason that applies to all of them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{BatchOutcome, FirstOffset, IdempotencyKey, Refusal, Topic, TopicRef};
use siltlog_segment::{CheckedBatch, MAX_DECOMPRESSED_BYTES};
use siltlog_store::Grant;

use crate::flush::AdmittedBatch;
use crate::waiter::AppendWaiter;
use crate::{AppendError, Writer};

/// Batches that have been checked, for [`Writer::append_atomic`].
pub struct AtomicAppend {
    topic: TopicRef,
    batches: Vec<AdmittedBatch>,
}

/// An idempotency key, with the time from which its lifetime is counted.
#[derive(Debug, Clone, Copy)]
pub struct DatedIdempotencyKey {
    pub key: IdempotencyKey,
    /// When the request began to arrive. Any pause of this node after that counts towards the key's lifetime.
    pub arrived_ms: i64,
}

impl AtomicAppend {
    /// Each batch comes with its partition. It must be uncompressed and have no sequence, and its records must have
    /// passed [`crate::check_record`] and the topic's validation of schemas.
    pub fn new(topic: &Topic, batches: Vec<(u32, Bytes)>, now_ms: i64) -> Result<Self, AppendError> {
        let admit = |(partition, bytes)| {
            topic.partition(partition).ok_or(AppendError::NoSuchPartition)?;
            let mut batch = CheckedBatch::check(bytes, MAX_DECOMPRESSED_BYTES)?;
            if topic.config.log_append_time {
                batch.set_log_append_time(now_ms);
            }
            Ok(AdmittedBatch { topic: topic.id, partition, batch, sequence: None })
        };
        let batches = batches.into_iter().map(admit).collect::<Result<_, AppendError>>()?;
        Ok(Self { topic: TopicRef::Name(topic.name.clone()), batches })
    }

    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(|admitted| admitted.batch.size_bytes()).sum()
    }
}

impl Writer {
    /// Stores all of the batches or none, and returns the first offset in each partition.
    /// [`AppendError::AlreadyStored`] means that the key has been used before, and its idempotency record is in the
    /// state.
    pub async fn append_atomic(
        &self,
        append: AtomicAppend,
        idempotency_key: Option<DatedIdempotencyKey>,
        memory: Grant,
        give_up: impl Future,
    ) -> Result<Vec<FirstOffset>, AppendError> {
        if append.batches.is_empty() {
            return Ok(Vec::new());
        }
        let mut give_up = std::pin::pin!(give_up);
        tokio::select! {
            biased;
            _ = &mut give_up => Err(AppendError::NotStored("the request waited too long to be queued".into())),
            room = self.unsealed_limit.wait_for_room(&self.manifest, None) => room,
        }?;
        let partitions = Vec::from_iter(append.batches.iter().map(|admitted| admitted.partition));
        // With an endless `max_wait`, the append is withdrawn only at `give_up`, or if its caller goes away during a
        // stall.
        let queued =
            AppendWaiter::enqueue(self, Arc::default(), append.batches, idempotency_key, memory, Some(Duration::MAX));
        let outcomes = queued.outcomes(give_up).await?;
        match outcomes.iter().find_map(BatchOutcome::refusal) {
            None => {
                let base_offsets = outcomes.iter().map(|outcome| outcome.base_offset());
                Ok(FirstOffset::gather(partitions.into_iter().zip(base_offsets)))
            }
            Some(Refusal::IdempotencyKeyTooOld) => Err(AppendError::NotStored(
                "this node was paused for longer than an idempotency key lasts, or its clock is that far behind".into(),
            )),
            Some(refusal) => Err(AppendError::from_refusal(refusal, &append.topic)),
        }
    }
}
