//! How much smaller a topic is at rest than it was produced, and how much of it has been repacked.

use serde::Serialize;
use siltlog_metadata::{State, Topic};
use utoipa::ToSchema;

/// A topic's compression at rest. A size as produced is that of the batches as their producers sent them, and so after
/// the producers' own compression. The field names are part of the product's interface.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub struct Compression {
    /// The stored bytes divided by the size of the same batches as produced, which is after the producers' own
    /// compression. It is null if the topic has no bytes.
    pub stored_ratio: Option<f64>,
    /// The size as produced of the batches that have been repacked.
    pub repacked_bytes: u64,
    /// The size as produced of the batches that are not repacked yet. It is 0 if repacking is off for the topic, or
    /// the topic is deleted.
    pub unrepacked_bytes: u64,
}

impl Compression {
    pub fn of(state: &State, topic: &Topic) -> Self {
        let retained_bytes = topic.retained_bytes();
        let repacked_bytes = topic.partitions().map(|(_, partition)| partition.totals().repacked_bytes).sum();
        Self {
            stored_ratio: (retained_bytes > 0).then(|| topic.stored_bytes() as f64 / retained_bytes as f64),
            repacked_bytes,
            unrepacked_bytes: if state.repacks(topic) && topic.deleted_at_ms.is_none() {
                retained_bytes.saturating_sub(repacked_bytes)
            } else {
                0
            },
        }
    }

    /// The stored bytes that repacking the rest would save, if it shrank like the part that is repacked. That part
    /// takes `repacked_stored_bytes` of the topic's `stored_bytes`. Returns `None` if there is no such part to go by.
    pub(crate) fn expected_saving_bytes(&self, stored_bytes: u64, repacked_stored_bytes: u64) -> Option<u64> {
        if self.unrepacked_bytes == 0 {
            return Some(0);
        }
        let ratio = (self.repacked_bytes > 0).then(|| repacked_stored_bytes as f64 / self.repacked_bytes as f64)?;
        let then_bytes = repacked_stored_bytes + (self.unrepacked_bytes as f64 * ratio) as u64;
        Some(stored_bytes.saturating_sub(then_bytes))
    }
}
