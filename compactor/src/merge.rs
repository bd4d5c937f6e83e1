//! Merges small sealed segments into larger ones, in size tiers. A segment that may be merged again has its extents in
//! the state, never in a page, so choosing the inputs costs no read.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::{Sealed, SegmentId, State};
use siltlog_reader::PartitionExtent;

use crate::segment_writer::SegmentOptions;
use crate::sizing::{SegmentAffinity, SizeTargets};
use crate::{CompactError, Compactor, PassMode, Progress};

/// A segment that may be merged.
type Candidate = (SegmentId, Sealed);

impl Compactor {
    /// Merges until no merge is worthwhile, or the round has to start again.
    pub(crate) async fn merge(&self, mode: PassMode) -> Result<(), CompactError> {
        loop {
            let state = self.manifest.snapshot();
            let size_targets = &self.options.size_targets;
            let jobs: Vec<_> = self
                .mergeable_segments(&state)
                .values()
                .filter_map(|segments| choose_segments(size_targets, segments))
                .collect();
            if jobs.is_empty() {
                return Ok(());
            }
            let total_bytes = jobs.iter().flatten().map(|(_, segment)| segment.batch_bytes).sum();
            self.report_progress(Progress::Began { job: "merging", total_bytes: Some(total_bytes) });
            for (segments, inputs) in jobs.iter().zip(inputs(&state, &jobs)) {
                self.seal_if_urgent(mode).await?;
                let merges = segments.iter().map(|(_, segment)| {
                    segment.merges + u32::from(segment.size_bytes >= size_targets.small_segment_bytes)
                });
                let segment_options =
                    SegmentOptions { merges: merges.max().unwrap_or(0), is_final: mode == PassMode::Thorough };
                if self.rewrite(inputs, segment_options).await? {
                    self.summary.lock().merged_segments += segments.len() as u64;
                }
            }
            if self.hints.lock().needs_another_round {
                return Ok(());
            }
        }
    }

    /// The segments that may be merged again, by affinity and oldest first.
    fn mergeable_segments(&self, state: &State) -> BTreeMap<SegmentAffinity, Vec<Candidate>> {
        let (now_ms, mut seen, mut by_affinity) =
            (self.now_ms(), BTreeSet::new(), BTreeMap::<SegmentAffinity, Vec<_>>::new());
        for topic in state.all_topics() {
            for extent in topic.partitions().flat_map(|(_, partition)| partition.extents()) {
                if let Some(segment) = extent.sealed()
                    && self.options.size_targets.is_mergeable(segment, &topic.config, now_ms)
                    && seen.insert(extent.block.segment)
                    && !self.is_damaged(&extent)
                {
                    let affinity = SegmentAffinity::new(topic, segment.is_exclusive);
                    by_affinity.entry(affinity).or_default().push((extent.block.segment, segment.clone()));
                }
            }
        }
        by_affinity
            .values_mut()
            .for_each(|segments| segments.sort_by_key(|(_, segment)| (segment.born_ms, segment.made_ms)));
        by_affinity
    }
}

/// The extents of each job's segments.
fn inputs<'a>(state: &'a State, jobs: &[Vec<Candidate>]) -> Vec<Vec<PartitionExtent<'a>>> {
    let owners =
        jobs.iter().enumerate().flat_map(|(job_index, segments)| segments.iter().map(move |(id, _)| (*id, job_index)));
    let (owners, mut inputs) = (owners.collect::<BTreeMap<_, _>>(), vec![Vec::new(); jobs.len()]);
    for topic in state.all_topics() {
        for (index, partition) in topic.partitions() {
            for (extent, ordinal) in partition.extents().zip(0..) {
                if let Some(job_index) = owners.get(&extent.block.segment) {
                    inputs[*job_index].push(PartitionExtent {
                        topic,
                        partition_index: index,
                        partition,
                        ordinal,
                        extent,
                    });
                }
            }
        }
    }
    inputs
}

/// Chooses the segments to merge. If they do not all fit in one segment, it takes the oldest that do, and at least two.
/// Otherwise it takes the longest run of the newest in which each would grow enough to be worth the rewrite.
fn choose_segments(size_targets: &SizeTargets, segments: &[Candidate]) -> Option<Vec<Candidate>> {
    let (mut size_bytes, mut batch_bytes) = (0, 0);
    let overflows = |(_, segment): &Candidate| {
        (size_bytes, batch_bytes) = (size_bytes + segment.size_bytes, batch_bytes + segment.batch_bytes);
        !size_targets.fits_in_segment(size_bytes, batch_bytes)
    };
    if let Some(count) = segments.iter().position(overflows) {
        return Some(segments.get(..count.max(2))?.to_vec());
    }
    let (mut size_bytes, mut needed_bytes, mut chosen) = (0, 0, None);
    for (from, (_, segment)) in segments.iter().enumerate().rev() {
        size_bytes += segment.size_bytes;
        needed_bytes = needed_bytes.max(segment.size_bytes * size_targets.required_growth(segment));
        if segments.len() - from >= size_targets.merge_count && size_bytes >= needed_bytes {
            chosen = Some(from);
        }
    }
    chosen.map(|from| segments[from..].to_vec())
}
