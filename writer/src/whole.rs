//! Appends that land whole or not at all, across a topic's partitions.
//!
//! They share a segment, and so a submission. Having no sequences, they can be refused only for what holds for them all.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{BatchOutcome, FirstOffset, IdempotencyKey, Refusal, Topic, TopicRef};
use siltlog_segment::{CheckedBatch, MAX_DECOMPRESSED_BYTES};
use siltlog_store::Grant;

use crate::batcher::Admitted;
use crate::queued::{Origin, Queued};
use crate::{AppendError, Writer};

/// Batches that have been checked, for [`Writer::append_whole`].
pub struct AtomicAppend {
    topic: TopicRef,
    batches: Vec<Admitted>,
}

#[derive(Debug, Clone, Copy)]
pub struct Dated {
    pub ticket: IdempotencyKey,
    /// When the request began to arrive. Any pause of this node after that counts towards the ticket's life.
    pub made_ms: i64,
}

impl AtomicAppend {
    /// `batches` are uncompressed and have no sequence, and their records keep the topic's rules. Each comes with its
    /// partition.
    pub fn new(topic: &Topic, batches: Vec<(u32, Bytes)>, now_ms: i64) -> Result<Self, AppendError> {
        let admit = |(partition, bytes)| {
            topic.partition(partition).ok_or(AppendError::NoSuchPartition)?;
            let mut batch = CheckedBatch::check(bytes, MAX_DECOMPRESSED_BYTES)?;
            if topic.config.log_append_time {
                batch.set_log_append_time(now_ms);
            }
            Ok(Admitted { topic: topic.id, partition, batch, sequence: None })
        };
        let batches = batches.into_iter().map(admit).collect::<Result<_, AppendError>>()?;
        Ok(Self { topic: TopicRef::Name(topic.name.clone()), batches })
    }

    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(|one| one.batch.size_bytes()).sum()
    }
}

impl Writer {
    /// Says where the records begin in each partition. With [`AppendError::OldRepeat`], the ticket's stub is in the state.
    pub async fn append_whole(
        &self,
        whole: AtomicAppend,
        ticket: Option<Dated>,
        memory: Grant,
        give_up: impl Future,
    ) -> Result<Vec<FirstOffset>, AppendError> {
        if whole.batches.is_empty() {
            return Ok(Vec::new());
        }
        let mut give_up = std::pin::pin!(give_up);
        tokio::select! {
            biased;
            _ = &mut give_up => Err(AppendError::NotStored("the request waited too long for its turn".into())),
            room = self.backlog.room(&self.manifest, None) => room,
        }?;
        let partitions = Vec::from_iter(whole.batches.iter().map(|one| one.partition));
        let origin = Arc::<Origin>::default();
        let outcomes = self.batcher.push(whole.batches, ticket, &origin, memory);
        // It is withdrawn at `give_up`, or if its caller goes away during a stall.
        let outcomes = Queued::new(self.clone(), origin, outcomes, Some(Duration::MAX)).outcomes(give_up).await?;
        match outcomes.iter().find_map(BatchOutcome::refusal) {
            None => Ok(FirstOffset::gather(partitions.into_iter().zip(outcomes.iter().map(|one| one.base_offset)))),
            Some(Refusal::LateTicket) => Err(AppendError::NotStored(
                "this node was paused for longer than an idempotency key lasts, or its clock is that far behind".into(),
            )),
            Some(refusal) => Err(AppendError::refused(refusal, &whole.topic)),
        }
    }
}
