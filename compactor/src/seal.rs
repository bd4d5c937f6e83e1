//! The seal job: rewrites fresh segments, which are many and hold a little of every partition, into a few that are
//! sorted by partition.

use std::collections::BTreeSet;

use siltlog_metadata::{Extent, State};
use siltlog_reader::{BlockKey, PartitionExtent};

use crate::prefetch::EXTENT_OVERHEAD_BYTES;
use crate::segment_writer::SegmentOptions;
use crate::{CompactError, Compactor, PassMode, Progress, millis};

/// With this many fresh extents, sealing waits neither for the interval nor for a long job to end.
pub(crate) const URGENT_FRESH_EXTENTS: u64 = 200_000;
/// A background pass waits for this many fresh bytes before it seals, but for no more than [`MAX_INTERVALS`].
const WORTHWHILE_BYTES: u64 = 1 << 20;
const MAX_INTERVALS: u32 = 10;

impl Compactor {
    /// Whether the fresh extents are large or old enough to be worth sealing.
    pub(crate) fn is_time_to_seal(&self, mode: PassMode) -> bool {
        let PassMode::Background { interval } = mode else { return true };
        let max_wait_ms = millis(interval.saturating_mul(MAX_INTERVALS).min(self.options.gc_grace)) as u64;
        let (state, now_ms, mut size_bytes) = (self.manifest.snapshot(), self.now_ms(), 0);
        let partitions = state.all_topics().flat_map(|topic| topic.partitions());
        partitions.flat_map(|(_, partition)| partition.extents()).filter(|extent| extent.is_fresh()).any(|extent| {
            size_bytes += extent.totals.batch_bytes;
            size_bytes >= WORTHWHILE_BYTES || now_ms.abs_diff(extent.written_ms) >= max_wait_ms
        })
    }

    /// Seals if fresh extents have piled up. A long job calls this between its steps, and may be using most of the
    /// memory, so the window is small.
    pub(crate) async fn seal_if_urgent(&self, mode: PassMode) -> Result<(), CompactError> {
        if self.manifest.snapshot().fresh_count() < URGENT_FRESH_EXTENTS {
            return Ok(());
        }
        self.seal(mode, self.window_bytes() / 4).await
    }

    /// Seals every fresh extent. Each rewrite takes the oldest window of fresh blocks, so that every block is read once
    /// however many topics share it.
    pub(crate) async fn seal(&self, mode: PassMode, window_bytes: usize) -> Result<(), CompactError> {
        self.seal_windows(mode, window_bytes, usize::MAX).await
    }

    /// As [`Self::seal`], but stops after `count` windows. The next window is read while the current one is written.
    pub(crate) async fn seal_windows(
        &self,
        mode: PassMode,
        window_bytes: usize,
        mut count: usize,
    ) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let mut fresh = self.fresh_extents(&state);
        if fresh.is_empty() {
            return Ok(());
        }
        fresh.sort_unstable_by_key(|entry| (entry.extent.written_ms, BlockKey::from(&*entry.extent.block)));
        let total_bytes = fresh.iter().map(|entry| entry.extent.totals.batch_bytes).sum();
        self.report_progress(Progress::Began { job: "sealing", total_bytes: Some(total_bytes) });
        let mut remaining = &fresh[..];
        let mut begin_next = async || {
            count = count.checked_sub(1)?;
            let inputs: Vec<PartitionExtent<'_>> =
                take_window(&mut remaining, window_bytes)?.iter().map(|entry| entry.locate(&state)).collect();
            let size_bytes: u64 = inputs.iter().map(|input| input.extent.totals.batch_bytes).sum();
            Some((self.begin_rewrite(inputs, window_bytes).await, size_bytes))
        };
        let mut next = begin_next().await;
        while let Some((job, size_bytes)) = next {
            next = begin_next().await;
            if self.finish_rewrite(job, SegmentOptions { merges: 0, is_final: mode == PassMode::Thorough }).await? {
                self.summary.lock().sealed_bytes += size_bytes;
            }
        }
        Ok(())
    }

    fn fresh_extents<'a>(&self, state: &'a State) -> Vec<FreshExtent<'a>> {
        let mut fresh = Vec::new();
        for topic in state.all_topics() {
            for (index, partition) in topic.partitions().filter(|(_, partition)| partition.has_fresh()) {
                let extents = partition.extents().zip(0..);
                let extents = extents.filter(|(extent, _)| extent.is_fresh() && !self.is_damaged(extent));
                fresh.extend(extents.map(|(extent, ordinal)| FreshExtent { topic: &topic.id, index, ordinal, extent }));
            }
        }
        fresh
    }
}

/// A fresh extent and its place in the state. It is as small as it can be, since there may be millions.
struct FreshExtent<'a> {
    topic: &'a siltlog_metadata::TopicId,
    index: u32,
    ordinal: u32,
    extent: Extent,
}

impl FreshExtent<'_> {
    fn locate<'a>(&self, state: &'a State) -> PartitionExtent<'a> {
        let topic = state.any_topic(*self.topic).expect("it was found in this state");
        let partition = topic.partition(self.index).expect("it was found in this state");
        PartitionExtent {
            topic,
            partition_index: self.index,
            partition,
            ordinal: self.ordinal.into(),
            extent: self.extent.clone(),
        }
    }
}

/// Takes the first extents whose blocks fit in `window_bytes`, and at least one block's.
fn take_window<'a, 'b>(remaining: &mut &'a [FreshExtent<'b>], window_bytes: usize) -> Option<&'a [FreshExtent<'b>]> {
    let (mut blocks, mut size_bytes) = (BTreeSet::new(), 0);
    let overflows = |entry: &FreshExtent<'_>| {
        let is_new = blocks.insert(BlockKey::from(&*entry.extent.block));
        size_bytes += EXTENT_OVERHEAD_BYTES + if is_new { entry.extent.block.plain_bytes() } else { 0 };
        is_new && size_bytes > window_bytes && blocks.len() > 1
    };
    let count = remaining.iter().position(overflows).unwrap_or(remaining.len());
    remaining.split_off(..count).filter(|window| !window.is_empty())
}
