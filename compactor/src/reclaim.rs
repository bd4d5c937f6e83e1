//! Rewrites sealed segments that hold dead records beside live ones, to reclaim the space. It also rewrites those that
//! are in the wrong storage class, or dated in the future.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Sealed, StorageClass};
use siltlog_reader::PartitionExtent;

use crate::prefetch::EXTENT_OVERHEAD_BYTES;
use crate::segment_writer::SegmentOptions;
use crate::sizing::{MIN_CLASS_BYTES, span_ms};
use crate::swap::Swap;
use crate::{CompactError, Compactor, DAY_MS, PartitionId, PassMode, Progress};

/// How much of a sealed segment is still in use, added up from the extents that point into it.
#[derive(Default)]
struct SegmentUsage {
    extent_count: usize,
    batch_bytes: u64,
    stored_bytes: u64,
    /// About how many bytes of its extents lie before their partitions' start offsets.
    trimmed_bytes: u64,
    has_trimmed: bool,
    /// Whether any extent will not soon be removed by its age.
    is_long_lived: bool,
    is_limited_by_size: bool,
    /// How much time the segment may cover, and so how long retention may take to move through it.
    span_ms: i64,
    has_wrong_class: bool,
    /// Whether a wrong clock has dated the segment in the future, so that it would never grow old.
    is_misdated: bool,
    is_damaged: bool,
}

/// Segments that are rewritten together.
#[derive(Default)]
struct ReclaimJob {
    segments: Vec<Object>,
    usage: SegmentUsage,
    merges: u32,
}

impl Compactor {
    /// Walks the whole index, drops trimmed extents from pages, and rewrites the segments that are due.
    pub(crate) async fn reclaim(&self, mode: PassMode) -> Result<(), CompactError> {
        self.report_progress(Progress::Began { job: "scanning the index", total_bytes: None });
        let (state, now_ms) = (self.manifest.snapshot(), self.now_ms());
        let mut to_prune = BTreeSet::<PartitionId>::new();
        let add = |usage: &mut SegmentUsage, sealed: &Sealed, located: &PartitionExtent<'_>| {
            self.add_usage(usage, sealed, located, mode, now_ms);
            let top = located.partition.extents().next().filter(|_| located.ordinal == 0);
            if top.is_some_and(|top| top.is_page() && top.offsets.start < located.extent.offsets.start) {
                to_prune.insert((located.topic.id, located.partition_index));
            }
        };
        let (segments, errors) = self.fold_sealed_segments(&state, add).await;
        // The extents in a page that cannot be read would be taken for dead bytes.
        if !errors.is_empty() {
            return errors.into_iter().try_for_each(|error| self.note_unreadable(error).map(drop));
        }
        let mut swap = Swap::new(self);
        to_prune.into_iter().for_each(|partition_id| swap.prune(partition_id));
        swap.commit().await?;

        let mut due: Vec<_> =
            segments.into_iter().filter(|(_, (sealed, usage))| usage.is_due(sealed, mode, now_ms)).collect();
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
        // Finding a job's extents takes a walk through every page, so one walk serves as many jobs as memory allows.
        let mut remaining = &jobs[..];
        while !remaining.is_empty() {
            let mut size_bytes = 0;
            let overflows = |job: &ReclaimJob| {
                size_bytes += job.usage.extent_count * EXTENT_OVERHEAD_BYTES;
                size_bytes > self.window_bytes()
            };
            let count = remaining.iter().position(overflows).unwrap_or(remaining.len()).max(1);
            self.run_jobs(mode, remaining.split_off(..count).expect("there are that many")).await?;
        }
        Ok(())
    }

    async fn run_jobs(&self, mode: PassMode, jobs: &[ReclaimJob]) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let owners = jobs
            .iter()
            .enumerate()
            .flat_map(|(job_index, job)| job.segments.iter().map(move |object| (*object, job_index)));
        let owners: BTreeMap<Object, usize> = owners.collect();
        let (extents, _) = self.extents_in(&state, |object| owners.contains_key(&object)).await;
        let mut inputs = vec![Vec::new(); jobs.len()];
        extents.into_iter().for_each(|located| inputs[owners[&Object::of(&located.extent.block)]].push(located));
        for (job, inputs) in jobs.iter().zip(inputs) {
            self.seal_if_urgent(mode).await?;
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

    /// Adds one extent to the usage of its segment.
    fn add_usage(
        &self,
        usage: &mut SegmentUsage,
        sealed: &Sealed,
        located: &PartitionExtent<'_>,
        mode: PassMode,
        now_ms: i64,
    ) {
        let (extent, config, start_offset) = (&located.extent, &located.topic.config, located.partition.start_offset());
        let batch_bytes = extent.totals.batch_bytes;
        usage.is_damaged |= usage.extent_count == 0 && self.is_damaged(extent);
        usage.extent_count += 1;
        usage.batch_bytes += batch_bytes;
        usage.stored_bytes += extent.totals.stored_bytes;
        usage.trimmed_bytes += batch_bytes - extent.share_from(start_offset, batch_bytes);
        usage.has_trimmed |= extent.offsets.start < start_offset;
        let span_ms = span_ms(config).unwrap_or(0);
        let expires_at_ms = config.retention_ms.map(|retention_ms| extent.latest_ms().saturating_add(retention_ms));
        usage.is_long_lived |= expires_at_ms.is_none_or(|at_ms| at_ms > now_ms.saturating_add(2 * span_ms));
        usage.is_misdated |= usage.extent_count == 1 && self.is_future(sealed.made_ms);
        usage.is_limited_by_size |= config.retention_bytes.is_some();
        usage.span_ms = usage.span_ms.max(span_ms);
        usage.has_wrong_class |= sealed.class != config.storage_class
            && !self.manifest.store().is_directory()
            && sealed.class != self.usable_class(config.storage_class)
            && (sealed.class != StorageClass::Standard
                || (sealed.size_bytes >= MIN_CLASS_BYTES
                    && (mode == PassMode::Thorough
                        || !self.options.size_targets.is_mergeable(sealed, config, now_ms))));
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

impl SegmentUsage {
    /// Whether the segment should be rewritten now.
    fn is_due(&self, sealed: &Sealed, mode: PassMode, now_ms: i64) -> bool {
        let dropped_bytes = sealed.batch_bytes.saturating_sub(self.batch_bytes);
        let has_dead = dropped_bytes > 0 || self.has_trimmed;
        // If `retention.bytes` applies, it will go on to empty the segment, so a copy would be wasted.
        let is_half_dead = (dropped_bytes + self.trimmed_bytes) * 2 >= sealed.batch_bytes && !self.is_limited_by_size;
        let max_age_ms = if dropped_bytes > 0 { DAY_MS } else { self.span_ms.max(DAY_MS) };
        let is_old = now_ms.saturating_sub(sealed.made_ms) >= max_age_ms;
        let is_worthwhile = mode == PassMode::Thorough || (self.is_long_lived && (is_half_dead || is_old));
        !self.is_damaged && (self.has_wrong_class || self.is_misdated || (has_dead && is_worthwhile))
    }
}

impl ReclaimJob {
    fn add(&mut self, object: Object, sealed: &Sealed, usage: &SegmentUsage) {
        self.segments.push(object);
        self.merges = self.merges.max(sealed.merges);
        self.usage.extent_count += usage.extent_count;
        self.usage.batch_bytes += usage.batch_bytes;
        self.usage.stored_bytes += usage.stored_bytes;
        self.usage.span_ms = self.usage.span_ms.max(usage.span_ms);
        self.usage.has_wrong_class |= usage.has_wrong_class;
    }
}
