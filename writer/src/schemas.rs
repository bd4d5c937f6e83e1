//! Checks the records of topics that validate schemas. The writer knows no schema formats, so the check is passed in.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{ProducerEpoch, ProducerSequence, State, Topic};
use siltlog_segment::{Batch, CheckedBatch, RefusedRecords};
use tokio::sync::OwnedSemaphorePermit;

use crate::{AppendError, IncomingBatch, Writer};

/// Checks a batch's records against its topic's subjects, and may take long.
pub type SchemaCheck = Arc<dyn Fn(&State, &Topic, &Batch) -> Result<(), RefusedRecords> + Send + Sync>;

/// Decoded values take memory that no budget counts, so only this many batches or requests are validated at once.
pub(crate) const PARALLEL_SCHEMA_CHECKS: usize = 2;

impl Writer {
    /// Waits for a turn to validate records. The turn lasts until the permit is dropped.
    pub async fn schema_check_permit(&self) -> OwnedSemaphorePermit {
        self.schema_check_permits.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Returns the error for each batch that schema validation refuses, by the batch's position in `incoming`.
    pub(crate) async fn check_schemas(
        &self,
        state: &Arc<State>,
        incoming: &[IncomingBatch],
        checked: &[Result<CheckedBatch, AppendError>],
    ) -> BTreeMap<usize, AppendError> {
        let mut refused = BTreeMap::new();
        for (position, (input, batch)) in incoming.iter().zip(checked).enumerate() {
            let topic = state.find(&input.topic).filter(|topic| topic.config.validates_schemas());
            if let (Some(topic), Ok(batch)) = (topic, batch)
                && !is_stored(topic, input.partition, batch.as_sent())
                && let Err(RefusedRecords { records, reason }) = self.check_schemas_of(state, topic, batch).await
            {
                refused.insert(position, AppendError::SchemaMismatch { records, reason });
            }
        }
        refused
    }

    async fn check_schemas_of(
        &self,
        state: &Arc<State>,
        topic: &Topic,
        batch: &CheckedBatch,
    ) -> Result<(), RefusedRecords> {
        let Some(check) = self.schema_check.clone() else {
            let reason = "the topic validates schemas, which this writer cannot do".into();
            return Err(RefusedRecords { records: vec![0], reason });
        };
        let permit = self.schema_check_permit().await;
        let (state, topic, batch) = (state.clone(), topic.clone(), batch.as_sent().clone());
        self.manifest.host().offload(move || (check(&state, &topic, &batch), permit)).await.0
    }
}

/// A retry of a stored batch must not be refused, as it would be if its schema had been deleted since. A refusal tells
/// the producer that nothing was stored.
fn is_stored(topic: &Topic, partition: u32, batch: &Batch) -> bool {
    batch.sequence().zip(topic.partition(partition)).is_some_and(|(sequence, partition)| {
        let sequence = ProducerSequence {
            producer_id: sequence.producer_id,
            producer_epoch: ProducerEpoch::from_wire(sequence.producer_epoch),
            first_sequence: sequence.base_sequence,
            must_start_at_zero: false,
            transaction: None,
        };
        partition.has_batch(&sequence, batch.record_count() as u32)
    })
}
