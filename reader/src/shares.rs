//! A fetch whose bytes other nodes read: what to ask them for, and how their answers make one.

use std::sync::Arc;

use siltlog_metadata::{Partition, State, TopicId};
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::time::Instant;

use crate::fetch::{MAX_ANSWER_BYTES, resolve};
use crate::{Aborted, Fetch, Fetched, FetchedPartition, Reader};

/// What one of a fetch's wants needs.
pub enum Share {
    /// There are no records for it, or there is no room for them in this answer.
    Nothing(FetchedPartition),
    /// About this much is to be read.
    Bytes { topic: TopicId, size_bytes: usize },
}

/// A share for each want, and the memory for them all.
pub struct Shares {
    pub state: Arc<State>,
    pub shares: Vec<Share>,
    pub memory: Grant,
}

impl Reader {
    /// Waits as [`Self::fetch`] does, and reads nothing. `None` if a want may be an error, which takes a real fetch to tell.
    pub async fn apportion(&self, fetch: &Fetch, give_up: impl Future<Output = ()>) -> Option<Shares> {
        let (state, _) = self.wait(fetch, give_up, false).await;
        let mut bytes_left = fetch.max_bytes.min(MAX_ANSWER_BYTES).min(self.answers.free_bytes() / 12).max(1);
        let (mut shares, mut total_bytes) = (Vec::with_capacity(fetch.partitions.len()), 0);
        for want in &fetch.partitions {
            let (topic, partition) = resolve(&state, want).ok()?;
            if want.offset >= fetch.isolation.end_of(partition) || bytes_left == 0 {
                shares.push(Share::Nothing(FetchedPartition::empty(partition, want.offset)));
                continue;
            }
            let size_bytes = estimate(partition, want.offset, want.max_bytes.min(bytes_left));
            (bytes_left, total_bytes) = (bytes_left.saturating_sub(size_bytes), total_bytes + size_bytes);
            shares.push(Share::Bytes { topic: topic.id, size_bytes });
        }
        Some(Shares { memory: self.answers.take(total_bytes).await, state, shares })
    }
}

/// How much a node would send from `offset`. It sends the first batch whole, whatever the limit.
fn estimate(partition: &Partition, offset: i64, limit_bytes: usize) -> usize {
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
    /// One answer from several nodes' parts. Each has sent its first batch whole, but only one may pass the limits.
    pub fn join(fetch: &Fetch, parts: Vec<FetchedPartition>, memory: Grant, began_at: Instant) -> Self {
        let (mut bytes_left, mut is_first) = (fetch.max_bytes.min(MAX_ANSWER_BYTES), true);
        let parts = fetch.partitions.iter().zip(parts).map(|(want, mut part)| {
            if !is_first && part.batches.len() > want.max_bytes.min(bytes_left) {
                (part.batches, part.aborted) = (Rope::default(), Aborted::default());
                (part.next_offset, part.ends_vacant) = (want.offset, false);
            }
            is_first &= part.batches.is_empty();
            bytes_left = bytes_left.saturating_sub(part.batches.len());
            Ok(part)
        });
        Self { partitions: parts.collect(), memory, began_at }
    }
}
