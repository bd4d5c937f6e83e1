//! Seal: rewrites fresh segments, which are many and hold a little of every partition, into few that are sorted.

use std::collections::BTreeSet;

use siltlog_metadata::{Extent, State};
use siltlog_reader::{BlockKey, Held};

use crate::feed::EXTENT_BYTES;
use crate::output::Purpose;
use crate::{CompactError, Compactor, PassMode, Progress, millis};

/// With this many fresh extents, sealing waits neither for the interval nor for a long job to end.
pub(crate) const PRESSING_EXTENTS: u64 = 200_000;
/// A server lets less than this wait for more, but only for so many intervals.
const WORTHWHILE_BYTES: u64 = 1 << 20;
const MAX_INTERVALS: u32 = 10;

impl Compactor {
    pub(crate) fn is_time_to_seal(&self, zeal: PassMode) -> bool {
        let PassMode::Lazy { interval } = zeal else { return true };
        let patience_ms = millis(interval.saturating_mul(MAX_INTERVALS).min(self.options.gc_grace)) as u64;
        let (state, now_ms, mut size_bytes) = (self.manifest.snapshot(), self.now_ms(), 0);
        let partitions = state.all_topics().flat_map(|topic| topic.partitions());
        partitions.flat_map(|(_, partition)| partition.extents()).filter(|extent| extent.is_fresh()).any(|extent| {
            size_bytes += extent.totals.batch_bytes;
            size_bytes >= WORTHWHILE_BYTES || now_ms.abs_diff(extent.written_ms) >= patience_ms
        })
    }

    /// For the pauses of a long job, which may be using most of the memory.
    pub(crate) async fn seal_if_pressed(&self, zeal: PassMode) -> Result<(), CompactError> {
        if self.manifest.snapshot().fresh_count() < PRESSING_EXTENTS {
            return Ok(());
        }
        self.seal(zeal, self.window_bytes() / 4).await
    }

    /// Each job takes the oldest window of fresh blocks, so that every block is read once however many topics share it.
    pub(crate) async fn seal(&self, zeal: PassMode, window_bytes: usize) -> Result<(), CompactError> {
        self.seal_windows(zeal, window_bytes, usize::MAX).await
    }

    /// Stops after `count` jobs.
    pub(crate) async fn seal_windows(
        &self,
        zeal: PassMode,
        window_bytes: usize,
        mut count: usize,
    ) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let mut fresh = self.fresh(&state);
        if fresh.is_empty() {
            return Ok(());
        }
        fresh.sort_unstable_by_key(|one| (one.extent.written_ms, BlockKey::from(&*one.extent.block)));
        let total_bytes = fresh.iter().map(|one| one.extent.totals.batch_bytes).sum();
        self.tell(Progress::Began { job: "sealing", total_bytes: Some(total_bytes) });
        let mut rest = &fresh[..];
        let mut begin_next = async || {
            count = count.checked_sub(1)?;
            let inputs: Vec<Held<'_>> =
                take_window(&mut rest, window_bytes)?.iter().map(|one| one.held(&state)).collect();
            let size_bytes: u64 = inputs.iter().map(|input| input.extent.totals.batch_bytes).sum();
            Some((self.begin_rewrite(inputs, window_bytes).await, size_bytes))
        };
        let mut next = begin_next().await;
        while let Some((job, size_bytes)) = next {
            next = begin_next().await;
            if self.finish_rewrite(job, Purpose { merges: 0, is_final: zeal == PassMode::Thorough }).await? {
                self.summary.lock().sealed_bytes += size_bytes;
            }
        }
        Ok(())
    }

    fn fresh<'a>(&self, state: &'a State) -> Vec<Fresh<'a>> {
        let mut fresh = Vec::new();
        for topic in state.all_topics() {
            for (index, partition) in topic.partitions().filter(|(_, partition)| partition.has_fresh()) {
                let extents = partition.extents().zip(0..);
                let extents = extents.filter(|(extent, _)| extent.is_fresh() && !self.is_damaged(extent));
                fresh.extend(extents.map(|(extent, ordinal)| Fresh { topic: &topic.id, index, ordinal, extent }));
            }
        }
        fresh
    }
}

/// As small as it can be, since there may be millions.
struct Fresh<'a> {
    topic: &'a siltlog_metadata::TopicId,
    index: u32,
    ordinal: u32,
    extent: &'a Extent,
}

impl Fresh<'_> {
    fn held<'a>(&self, state: &'a State) -> Held<'a> {
        let topic = state.any_topic(*self.topic).expect("it was found in this state");
        let partition = topic.partition(self.index).expect("it was found in this state");
        Held { topic, index: self.index, partition, ordinal: self.ordinal.into(), extent: self.extent.clone() }
    }
}

fn take_window<'a, 'b>(rest: &mut &'a [Fresh<'b>], window_bytes: usize) -> Option<&'a [Fresh<'b>]> {
    let (mut blocks, mut size_bytes) = (BTreeSet::new(), 0);
    let overflows = |one: &Fresh<'_>| {
        let is_new = blocks.insert(BlockKey::from(&*one.extent.block));
        size_bytes += EXTENT_BYTES + if is_new { one.extent.block.plain_bytes() } else { 0 };
        is_new && size_bytes > window_bytes && blocks.len() > 1
    };
    let count = rest.iter().position(overflows).unwrap_or(rest.len());
    rest.split_off(..count).filter(|window| !window.is_empty())
}
