//! Rewrites sealed segments that hold dead records beside live ones, to reclaim the space. It also rewrites those that
//! are in the wrong storage class, or dated in the future.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{FullScan, Sealed};

use crate::baseline::{FULL_SCAN_INTERVAL_MS, unless_damaged};
use crate::job_queue::{JobQueue, PlannedJob};
use crate::prefetch::EXTENT_OVERHEAD_BYTES;
use crate::segment_usage::{IndexUsage, SegmentUsage};
use crate::segment_writer::SegmentOptions;
use crate::swap::Swap;
use crate::{CompactError, Compactor, PassMode, Progress};

/// Segments that are rewritten together.
#[derive(Default)]
struct ReclaimJob {
    segments: Vec<(Object, Arc<Sealed>)>,
    usage: SegmentUsage,
    merges: u32,
}

impl Compactor {
    /// Drops trimmed extents from pages, and rewrites the segments that are due. Unless a full scan is due, it looks
    /// only at what has changed since the baseline.
    pub(crate) async fn reclaim(&self, mode: PassMode) -> Result<(), CompactError> {
        self.report_progress(Progress::Began { job: "scanning the index", total_bytes: None });
        self.hints.lock().full_scan = None;
        let (is_scheduled, is_first) = {
            let state = self.manifest.snapshot();
            // During a grace period there is no sweep to record the scan, so every run would repeat it.
            (self.is_full_scan_due(&state) && !self.is_in_grace_period(&state), state.last_full_scan().is_none())
        };
        let Some(IndexUsage { segments, to_prune }) = self.index_usage(mode, is_scheduled).await? else {
            return Ok(());
        };
        let mut swap = Swap::new(self);
        to_prune.into_iter().for_each(|partition_id| swap.prune(partition_id));
        swap.commit().await?;

        // A segment that comes of age before the next full scan goes now, or its dead records would stay too long.
        let until_ms = self.now_ms().saturating_add(if is_scheduled && !is_first { FULL_SCAN_INTERVAL_MS } else { 0 });
        let (mut due, waiting): (Vec<_>, Vec<_>) =
            segments.into_iter().partition(|(_, (sealed, usage))| usage.is_due(sealed, mode, until_ms));
        let reclaim_at_ms = waiting.into_iter().filter_map(|(_, (sealed, usage))| usage.due_at_ms(&sealed)).min();
        due.sort_by_key(|(_, (sealed, _))| sealed.born_ms);
        let mut jobs: Vec<ReclaimJob> = Vec::new();
        for (object, (sealed, usage)) in due {
            match jobs.last_mut().filter(|job| self.fits(job, &usage)) {
                Some(job) => job.add(object, &sealed, &usage),
                None => jobs.push_mut(ReclaimJob::default()).add(object, &sealed, &usage),
            }
        }
        if !jobs.is_empty() {
            let total_bytes = jobs.iter().map(|job| job.usage.batch_bytes).sum();
            self.report_progress(Progress::Began { job: "rewriting", total_bytes: Some(total_bytes) });
        }
        // Finding a job's extents takes a walk through its pages, so one walk serves as many jobs as memory allows.
        let mut remaining = &jobs[..];
        // A topic may be under key compaction all day, and its dead records must not stay for ever.
        let gives_way = mode != PassMode::Thorough && !is_scheduled;
        while !remaining.is_empty() {
            let mut size_bytes = 0;
            let overflows = |job: &ReclaimJob| {
                size_bytes += job.usage.extent_count * EXTENT_OVERHEAD_BYTES;
                size_bytes > self.window_bytes()
            };
            let count = remaining.iter().position(overflows).unwrap_or(remaining.len()).max(1);
            self.run_jobs(mode, gives_way, remaining.split_off(..count).expect("there are that many")).await?;
        }
        self.hints.lock().full_scan = is_scheduled.then_some(FullScan { reclaim_at_ms });
        Ok(())
    }

    /// Adds up the segments that may be due. Returns `None` if a page cannot be read.
    async fn index_usage(&self, mode: PassMode, is_full_scan: bool) -> Result<Option<IndexUsage>, CompactError> {
        if !is_full_scan
            && mode != PassMode::Thorough
            && let Some(baseline) = self.read_baseline(None).await?
            && let Some(usage) = unless_damaged(self.usage_since(&baseline, &self.manifest.snapshot(), mode).await)?
        {
            return Ok(Some(usage));
        }
        match self.full_usage(&self.manifest.snapshot(), mode).await {
            Ok(usage) => Ok(Some(usage)),
            Err(errors) => {
                errors.into_iter().try_for_each(|error| self.note_unreadable(error).map(drop)).map(|()| None)
            }
        }
    }

    /// If the jobs give way, they are not run while another compactor compacts one of their topics by key.
    async fn run_jobs(&self, mode: PassMode, gives_way: bool, jobs: &[ReclaimJob]) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let owners = jobs
            .iter()
            .enumerate()
            .flat_map(|(job_index, job)| job.segments.iter().map(move |(object, _)| (*object, job_index)));
        let owners: BTreeMap<Object, usize> = owners.collect();
        let segments = jobs.iter().flat_map(|job| job.segments.iter().cloned()).collect();
        let extents = self.extents_of(&state, segments).await?;
        let mut inputs = vec![Vec::new(); jobs.len()];
        extents.into_iter().for_each(|located| inputs[owners[&Object::of(&located.extent.block)]].push(located));
        let total_bytes = jobs.iter().map(|job| job.usage.batch_bytes).sum();
        // A job has no inputs if another compactor has done it since the index was scanned.
        let planned = jobs.iter().zip(inputs).filter(|(_, inputs)| !inputs.is_empty()).map(|(job, inputs)| {
            let segments = BTreeSet::from_iter(inputs.iter().map(|input| input.extent.block.segment));
            let topics = BTreeSet::from_iter(inputs.iter().filter(|_| gives_way).map(|input| input.topic.id));
            PlannedJob::rewriting(segments, topics, (job, inputs))
        });
        let mut queue = JobQueue::new(self, state.next_slot(), total_bytes, planned);
        // Even a node waits for the others' rewrites. The sweep that follows moves the baseline, and a dead compactor's
        // segments would then not be looked at until the next full scan.
        while let Some(((job, inputs), claim)) = match mode {
            PassMode::Background { .. } => queue.next_after_rewrites().await?,
            PassMode::Due | PassMode::Thorough => queue.next(mode).await?,
        } {
            self.seal_if_urgent(mode).await?;
            claim.finish_with_next_swap();
            let segment_options = SegmentOptions {
                merges: job.merges,
                is_final: mode == PassMode::Thorough || job.usage.has_wrong_class,
            };
            if self.rewrite(inputs, segment_options).await? {
                self.summary.lock().rewritten_segments += job.segments.len() as u64;
            }
        }
        Ok(())
    }

    /// Whether the job can take one more segment. Segments that expire are rewritten one by one, since together they
    /// might span too much time.
    fn fits(&self, job: &ReclaimJob, usage: &SegmentUsage) -> bool {
        let SegmentUsage { stored_bytes, batch_bytes, extent_count, span_ms, .. } = job.usage;
        self.options.size_targets.fits_in_segment(stored_bytes + usage.stored_bytes, batch_bytes + usage.batch_bytes)
            && (extent_count + usage.extent_count) * EXTENT_OVERHEAD_BYTES <= self.window_bytes()
            && span_ms.max(usage.span_ms) == 0
    }
}

impl ReclaimJob {
    fn add(&mut self, object: Object, sealed: &Arc<Sealed>, usage: &SegmentUsage) {
        self.segments.push((object, sealed.clone()));
        self.merges = self.merges.max(sealed.merges);
        self.usage.extent_count += usage.extent_count;
        self.usage.batch_bytes += usage.batch_bytes;
        self.usage.stored_bytes += usage.stored_bytes;
        self.usage.span_ms = self.usage.span_ms.max(usage.span_ms);
        self.usage.has_wrong_class |= usage.has_wrong_class;
    }
}
