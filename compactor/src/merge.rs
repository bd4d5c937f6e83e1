//! Merges small sealed segments into larger ones, in size tiers. A segment that may be merged again has its extents in
//! the state, never in a page, so choosing the inputs costs no read.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::claims::Claim;
use siltlog_metadata::{Sealed, SegmentId, State};
use siltlog_reader::PartitionExtent;

use crate::job_queue::{JobQueue, PlannedJob};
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
            let (mut mergeable, rivals) = (self.mergeable_segments(&state), self.rival_claims(&state));
            let mut taken = BTreeSet::new();
            for segments in mergeable.values_mut() {
                let is_taken = |(id, _): &mut Candidate| rivals.iter().any(|claim| claim.job.segments.contains(id));
                taken.extend(segments.extract_if(.., is_taken).map(|(id, _)| id));
            }
            let jobs: Vec<_> =
                mergeable.values().filter_map(|segments| choose_segments(size_targets, segments)).collect();
            if jobs.is_empty() {
                // A command waits, since another's merge may fail, or make a further one due.
                let is_merge = |claim: &Claim| claim.job.segments.iter().any(|id| taken.contains(id));
                if matches!(mode, PassMode::Background { .. }) || !self.wait_for_rival(is_merge).await? {
                    return Ok(());
                }
                continue;
            }
            let total_bytes = jobs.iter().flatten().map(|(_, segment)| segment.batch_bytes).sum();
            self.report_progress(Progress::Began { job: "merging", total_bytes: Some(total_bytes) });
            let planned = jobs.iter().zip(inputs(&state, &jobs)).map(|(segments, inputs)| {
                let topics = Vec::from_iter(inputs.iter().map(|input| input.topic.id));
                PlannedJob::rewriting(segments.iter().map(|(id, _)| *id), topics, (segments, inputs))
            });
            let (mut queue, mut has_merged) = (JobQueue::new(self, state.next_slot(), total_bytes, planned), false);
            while let Some(((segments, inputs), claim)) = queue.next_free().await? {
                self.seal_if_urgent(mode).await?;
                claim.finish_with_next_swap();
                has_merged = true;
                let merges = segments.iter().map(|(_, segment)| {
                    segment.merges + u32::from(segment.size_bytes >= size_targets.small_segment_bytes)
                });
                let segment_options =
                    SegmentOptions { merges: merges.max().unwrap_or(0), is_final: mode == PassMode::Thorough };
                if self.rewrite(inputs, segment_options).await? {
                    self.summary.lock().merged_segments += segments.len() as u64;
                }
            }
            // Without a merge, the same plan may come out again until another compactor has finished.
            if self.hints.lock().needs_another_round
                || (!has_merged && queue.remaining() > 0 && !queue.wait(mode).await?)
            {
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
