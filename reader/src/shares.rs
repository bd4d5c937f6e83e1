//! Splits a fetch whose bytes other nodes will read into shares, and merges their answers into one.

use std::sync::Arc;

use siltlog_metadata::{Offset, Partition, State, TopicId};
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::time::Instant;

use crate::fetch::{MAX_ANSWER_BYTES, resolve};
use crate::{AbortedTransactions, Fetch, Fetched, FetchedPartition, Reader};

/// What one requested partition gets of a fetch.
pub enum PartitionShare {
    /// The partition has no records to return, or the answer has no room for them. This is its final, empty answer.
    Nothing(FetchedPartition),
    /// About `size_bytes` are to be read from the partition.
    Bytes { topic: TopicId, size_bytes: usize },
}

/// One share for each requested partition, the state that they were planned from, and the memory for them all.
pub struct FetchShares {
    pub state: Arc<State>,
    pub shares: Vec<PartitionShare>,
    pub memory: Grant,
}

impl Reader {
    /// Waits as [`Self::fetch`] does, then divides the answer's size among the partitions without reading anything.
    /// Returns `None` if some partition may have an error, which only a real fetch can confirm.
    pub async fn plan_shares(&self, fetch: &Fetch, give_up: impl Future<Output = ()>) -> Option<FetchShares> {
        let (state, _) = self.wait_for_records(fetch, give_up, false).await;
        let mut bytes_left = fetch.max_bytes.min(MAX_ANSWER_BYTES).min(self.answer_budget.free_bytes() / 12).max(1);
        let (mut shares, mut total_bytes) = (Vec::with_capacity(fetch.partitions.len()), 0);
        for request in &fetch.partitions {
            let (topic, partition) = resolve(&state, request).ok()?;
            if request.offset >= fetch.isolation.end_of(partition) || bytes_left == 0 {
                shares.push(PartitionShare::Nothing(FetchedPartition::empty(partition, request.offset)));
                continue;
            }
            let size_bytes = estimate(partition, request.offset, request.max_bytes.min(bytes_left));
            (bytes_left, total_bytes) = (bytes_left.saturating_sub(size_bytes), total_bytes + size_bytes);
            shares.push(PartitionShare::Bytes { topic: topic.id, size_bytes });
        }
        Some(FetchShares { memory: self.answer_budget.take(total_bytes).await, state, shares })
    }
}

/// Estimates how much a node would send from `offset`. A node sends the first batch whole, whatever the limit.
fn estimate(partition: &Partition, offset: Offset, limit_bytes: usize) -> usize {
    let mut size_bytes = 0;
    for extent in partition.extents_from(offset) {
        size_bytes += extent.totals.batch_bytes as usize;
        if size_bytes >= limit_bytes {
            break;
        }
    }
    let first_bytes = partition.extents_from(offset).next().map_or(0, |extent| {
        extent.totals.batch_bytes / if extent.height == 0 { 1 } else { extent.totals.records.max(1) }
    });
    size_bytes.min(limit_bytes).max(first_bytes as usize).max(1)
}

impl Fetched {
    /// Merges the results from several nodes into one answer. Each node has sent its first batch whole, but only the
    /// first batch of the merged answer may exceed the limits.
    pub fn merge(fetch: &Fetch, results: Vec<FetchedPartition>, memory: Grant, began_at: Instant) -> Self {
        let (mut bytes_left, mut is_first) = (fetch.max_bytes.min(MAX_ANSWER_BYTES), true);
        let results = fetch.partitions.iter().zip(results).map(|(request, mut fetched)| {
            if !is_first && fetched.batches.len() > request.max_bytes.min(bytes_left) {
                (fetched.batches, fetched.aborted) = (Rope::default(), AbortedTransactions::default());
                (fetched.next_offset, fetched.ends_in_gap) = (request.offset, false);
            }
            is_first &= fetched.batches.is_empty();
            bytes_left = bytes_left.saturating_sub(fetched.batches.len());
            Ok(fetched)
        });
        Self { partitions: results.collect(), memory, began_at }
    }
}
