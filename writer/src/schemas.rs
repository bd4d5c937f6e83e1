//! Checks the records of topics that validate schemas. The writer knows no schema formats, so the check is passed in.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{State, Topic};
use siltlog_segment::{Batch, CheckedBatch};

use crate::{AppendError, IncomingBatch, Writer};

/// Checks a batch's records against its topic's subjects, and may take long. The error has the index of every record
/// that is refused, and the reason for the first.
pub type SchemaCheck = Arc<dyn Fn(&State, &Topic, &Batch) -> Result<(), (Vec<i32>, String)> + Send + Sync>;

impl Writer {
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
                && let Err((records, reason)) = self.check_schemas_of(state, topic, batch).await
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
    ) -> Result<(), (Vec<i32>, String)> {
        let Some(check) = self.schema_check.clone() else {
            return Err((vec![0], "the topic validates schemas, which this writer cannot do".into()));
        };
        // Decoded values take memory that no budget counts, so only a few batches are decoded at once.
        let _permit = self.schema_check_permits.acquire().await;
        let (state, topic, batch) = (state.clone(), topic.clone(), batch.as_sent().clone());
        self.manifest.host().offload(move || check(&state, &topic, &batch)).await
    }
}
