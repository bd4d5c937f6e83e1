//! The repack job: rewrites finished segments that have not been repacked, at a bounded rate.
//!
//! Most records never wait for it, because the merge that finishes their segment repacks them (`rewrite.rs`). It is for
//! segments that were finished when they were sealed or by growing old, and for history from before repacking was on.
//! Every extent counts its repacked bytes, so the search for work enters only the pages that have some.

mod payback;
mod sample;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Block, BlockLocation, Extent, Sealed, SegmentId, State, StorageClass, Topic, TopicId};
use siltlog_reader::PartitionExtent;
use tokio::time::Instant;

use self::payback::{has_served_minimum, outlasts_size_limit, pays_back};
use crate::job_queue::{JobQueue, PlannedJob};
use crate::segment_writer::{ExtentEdit, SegmentOptions};
use crate::swap::Swap;
use crate::{CompactError, Compactor, PassMode, Progress};

/// A node reads no more stored bytes than this in a second, on average, to repack them.
const MAX_BYTES_PER_SECOND: u64 = 16 << 20;
/// One pass begins no further segment once it has read this many stored bytes, so that a long history keeps neither a
/// scheduled command nor the deletion of dead records waiting.
const MAX_BYTES_PER_PASS: u64 = 4 << 30;
/// One search for work ends when it has found this many segments.
const MAX_SEGMENTS_PER_SEARCH: usize = 256;

impl Compactor {
    /// Repacks the segments that are due, as far as the limits on one pass allow.
    pub(crate) async fn repack(&self, mode: PassMode) -> Result<(), CompactError> {
        let began_at = Instant::now();
        if self.hints.lock().repack_paused_until.is_some_and(|until| began_at < until) {
            return Ok(());
        }
        let planned_at = self.manifest.snapshot().next_slot();
        let mut due = Vec::from_iter(self.segments_to_repack(mode).await?.into_values());
        if due.is_empty() {
            return Ok(());
        }
        // The newest go first. If there is more than the rate allows, the oldest would expire soon after their copy.
        due.sort_by_key(|(_, _, sealed)| Reverse(sealed.born_ms));
        let total_bytes = due.iter().map(|(_, _, sealed)| sealed.batch_bytes).sum();
        self.report_progress(Progress::Began { job: "repacking", total_bytes: Some(total_bytes) });
        let jobs = due
            .into_iter()
            .map(|(topic, extent, sealed)| PlannedJob::rewriting([extent.block.segment], [topic], (extent, sealed)));
        let mut queue = JobQueue::new(self, planned_at, total_bytes, jobs);
        loop {
            let read_bytes = self.hints.lock().repack_read_bytes;
            let is_spent = match mode {
                PassMode::Background { interval } => began_at.elapsed().max(time_for(read_bytes)) >= interval,
                PassMode::Due | PassMode::Thorough => read_bytes >= MAX_BYTES_PER_PASS,
            };
            if is_spent && read_bytes > 0 {
                break;
            }
            let Some(((extent, sealed), claim)) = queue.next(mode).await? else { break };
            self.seal_if_urgent(mode).await?;
            let read_bytes = read_bytes + sealed.size_bytes;
            {
                let mut hints = self.hints.lock();
                hints.repack_read_bytes = read_bytes;
                hints.repack_paused_until =
                    matches!(mode, PassMode::Background { .. }).then(|| began_at + time_for(read_bytes));
            }
            claim.finish_with_next_swap();
            self.repack_segment(&extent, &sealed).await?;
        }
        Ok(())
    }

    /// Finds segments that are due, each with one of its topics and extents.
    async fn segments_to_repack(
        &self,
        mode: PassMode,
    ) -> Result<BTreeMap<SegmentId, (TopicId, Extent, Sealed)>, CompactError> {
        let (state, now_ms, mut due) = (self.manifest.snapshot(), self.now_ms(), BTreeMap::new());
        for topic in state.topics().filter(|topic| state.repacks(topic)) {
            let class = self.usable_class(topic.config.storage_class);
            // Pages whose segments have to wait, as in a storage class, must not be read again in every pass.
            let skips_pages = self.hints.lock().nothing_to_repack.get(&topic.id) == Some(&topic.config);
            let mut has_found = false;
            let may_be_due = |extent: &Extent| {
                extent.totals.repacked_bytes < extent.totals.batch_bytes
                    && !self.is_damaged(extent)
                    && match extent.sealed() {
                        Some(sealed) => self.is_due_for_repacking(mode, topic, extent, sealed, now_ms),
                        None => {
                            extent.is_page()
                                && !skips_pages
                                && (is_asked_for(mode, class) || pays_back(extent, class, &topic.config, now_ms))
                        }
                    }
            };
            for (_, partition) in topic.partitions() {
                let mut walk = self.reader.walk_back(partition);
                while due.len() < MAX_SEGMENTS_PER_SEARCH {
                    match walk.next_where(1, may_be_due).await {
                        Ok(None) => break,
                        Ok(Some(extent)) => {
                            let sealed = extent.sealed().expect("only sealed extents are due").clone();
                            has_found = true;
                            due.insert(extent.block.segment, (topic.id, extent, sealed));
                        }
                        Err(error) => drop(self.note_unreadable(error)?),
                    }
                }
            }
            let nothing_to_repack = &mut self.hints.lock().nothing_to_repack;
            if !has_found && due.len() < MAX_SEGMENTS_PER_SEARCH {
                nothing_to_repack.insert(topic.id, topic.config.clone());
            } else {
                nothing_to_repack.remove(&topic.id);
            }
        }
        Ok(due)
    }

    fn is_due_for_repacking(
        &self,
        mode: PassMode,
        topic: &Topic,
        extent: &Extent,
        sealed: &Sealed,
        now_ms: i64,
    ) -> bool {
        let size_targets = &self.options.size_targets;
        // A segment gets its class only once it is repacked, and one of this size is not to wait for a merge.
        let is_ready_for_class = self.lacks_class(topic, sealed) && sealed.size_bytes >= size_targets.exclusive_bytes;
        (mode == PassMode::Thorough || is_ready_for_class || !size_targets.is_mergeable(sealed, &topic.config, now_ms))
            // Records that a wrong clock has dated age from when their segment was made, and a copy would restart that.
            && !self.is_future(extent.written_ms)
            && has_served_minimum(sealed, now_ms)
            && (is_asked_for(mode, sealed.class)
                || (outlasts_size_limit(sealed, &topic.config, now_ms)
                    && pays_back(extent, sealed.class, &topic.config, now_ms)))
    }

    fn lacks_class(&self, topic: &Topic, sealed: &Sealed) -> bool {
        sealed.class != self.usable_class(topic.config.storage_class)
    }

    /// Repacks what is live of the segment that `extent` points into.
    async fn repack_segment(&self, extent: &Extent, sealed: &Sealed) -> Result<(), CompactError> {
        let (state, object) = (self.manifest.snapshot(), Object::of(&extent.block));
        let mut inputs = self.extents_of(&state, [(object, Arc::new(sealed.clone()))].into()).await?;
        // Another compactor may have got there first.
        inputs.retain(|input| input.extent.sealed().is_some_and(|sealed| !sealed.is_repacked));
        if inputs.is_empty() {
            return Ok(());
        }
        // A key index alone is worth a copy only where the copy costs nothing but its requests.
        let wants_key_index = sealed.class == StorageClass::Standard;
        if !self.lacks_class(inputs[0].topic, sealed) && self.gains_nothing(&inputs, wants_key_index).await {
            return self.mark_repacked(&state, inputs, sealed).await;
        }
        let merges = sealed.merges + u32::from(sealed.size_bytes >= self.options.size_targets.small_segment_bytes);
        self.rewrite(inputs, SegmentOptions { merges, is_final: true }).await.map(drop)
    }

    /// Records that the segment needs no repacking, and leaves its bytes where they are.
    async fn mark_repacked(
        &self,
        state: &State,
        inputs: Vec<PartitionExtent<'_>>,
        sealed: &Sealed,
    ) -> Result<(), CompactError> {
        let location = BlockLocation::Sealed(Arc::new(Sealed { is_repacked: true, ..sealed.clone() }));
        let mut swap = Swap::new(self);
        for PartitionExtent { topic, partition_index, extent, .. } in inputs {
            if state.repacks(topic) {
                let block = Arc::new(Block { location: location.clone(), ..Block::clone(&extent.block) });
                let mut marked = Extent { block, ..extent.clone() };
                marked.totals.repacked_bytes = marked.totals.batch_bytes;
                swap.add(ExtentEdit {
                    partition_id: (topic.id, partition_index),
                    old: vec![extent],
                    new: vec![marked],
                });
            }
        }
        self.report_progress(Progress::Advanced { bytes: sealed.batch_bytes });
        swap.commit().await.map(drop)
    }
}

/// A pass with no grace period repacks whatever costs only requests, since people use it to see what repacking gains.
fn is_asked_for(mode: PassMode, class: StorageClass) -> bool {
    mode == PassMode::Thorough && class == StorageClass::Standard
}

/// How long reading this many stored bytes takes at the greatest rate.
fn time_for(size_bytes: u64) -> Duration {
    Duration::from_millis(size_bytes * 1000 / MAX_BYTES_PER_SECOND)
}
