//! Rewrites sealed segments that hold dead records beside live ones, or are in the wrong storage class.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Sealed, StorageClass};
use siltlog_reader::Held;

use crate::feed::EXTENT_BYTES;
use crate::output::Purpose;
use crate::shape::{MIN_CLASS_BYTES, span_ms};
use crate::swap::Swap;
use crate::{CompactError, Compactor, DAY_MS, Part, PassMode, Progress};

/// What a segment's extents say of it.
#[derive(Default)]
struct Usage {
    extent_count: usize,
    batch_bytes: u64,
    stored_bytes: u64,
    /// About how much of its extents lies before their partitions' starts.
    trimmed_bytes: u64,
    has_trimmed: bool,
    /// Whether any extent will not soon be removed by its age.
    is_lasting: bool,
    is_limited_by_size: bool,
    /// How long retention may take to move through it.
    span_ms: i64,
    is_misclassed: bool,
    /// A wrong clock has dated the segment in the future, so it would never grow old.
    is_misdated: bool,
    is_damaged: bool,
}

/// Segments that are rewritten together.
#[derive(Default)]
struct Job {
    segments: Vec<Object>,
    usage: Usage,
    merges: u32,
}

impl Compactor {
    pub(crate) async fn scrub(&self, zeal: PassMode) -> Result<(), CompactError> {
        self.tell(Progress::Began { job: "surveying", total_bytes: None });
        let (state, now_ms) = (self.manifest.snapshot(), self.now_ms());
        let mut overgrown = BTreeSet::<Part>::new();
        let add = |usage: &mut Usage, sealed: &Sealed, held: &Held<'_>| {
            self.count(usage, sealed, held, zeal, now_ms);
            let top = held.partition.extents().next().filter(|_| held.ordinal == 0);
            if top.is_some_and(|top| top.is_page() && top.offsets.start < held.extent.offsets.start) {
                overgrown.insert((held.topic.id, held.index));
            }
        };
        let (segments, errors) = self.tally(&state, add).await;
        // Extents that could not be seen would be taken for dead bytes.
        if !errors.is_empty() {
            return errors.into_iter().try_for_each(|error| self.blame(error).map(drop));
        }
        let mut swap = Swap::new(self);
        overgrown.into_iter().for_each(|part| swap.prune(part));
        swap.commit().await?;

        let mut due: Vec<_> =
            segments.into_iter().filter(|(_, (sealed, usage))| usage.is_due(sealed, zeal, now_ms)).collect();
        due.sort_by_key(|(_, (sealed, _))| sealed.born_ms);
        let mut jobs: Vec<Job> = Vec::new();
        for (object, (sealed, usage)) in due {
            match jobs.last_mut().filter(|job| self.fits(job, &usage)) {
                Some(job) => job.add(object, &sealed, &usage),
                None => jobs.push_mut(Job::default()).add(object, &sealed, &usage),
            }
        }
        if !jobs.is_empty() {
            let total_bytes = jobs.iter().map(|job| job.usage.batch_bytes).sum();
            self.tell(Progress::Began { job: "rewriting", total_bytes: Some(total_bytes) });
        }
        // Finding a job's extents takes a walk through every page, so one walk serves as many jobs as memory allows.
        let mut rest = &jobs[..];
        while !rest.is_empty() {
            let mut size_bytes = 0;
            let overflows = |job: &Job| {
                size_bytes += job.usage.extent_count * EXTENT_BYTES;
                size_bytes > self.window_bytes()
            };
            let count = rest.iter().position(overflows).unwrap_or(rest.len()).max(1);
            self.run_jobs(zeal, rest.split_off(..count).expect("there are that many")).await?;
        }
        Ok(())
    }

    async fn run_jobs(&self, zeal: PassMode, jobs: &[Job]) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let owners = jobs.iter().enumerate().flat_map(|(at, job)| job.segments.iter().map(move |object| (*object, at)));
        let owners: BTreeMap<Object, usize> = owners.collect();
        let (extents, _) = self.extents_in(&state, |object| owners.contains_key(&object)).await;
        let mut inputs = vec![Vec::new(); jobs.len()];
        extents.into_iter().for_each(|held| inputs[owners[&Object::of(&held.extent.block)]].push(held));
        for (job, inputs) in jobs.iter().zip(inputs) {
            self.seal_if_pressed(zeal).await?;
            let purpose =
                Purpose { merges: job.merges, is_final: zeal == PassMode::Thorough || job.usage.is_misclassed };
            if self.rewrite(inputs, purpose).await? {
                self.summary.lock().rewritten_segments += job.segments.len() as u64;
            }
        }
        Ok(())
    }

    fn count(&self, usage: &mut Usage, sealed: &Sealed, held: &Held<'_>, zeal: PassMode, now_ms: i64) {
        let (extent, config, start_offset) = (&held.extent, &held.topic.config, held.partition.start_offset());
        let batch_bytes = extent.totals.batch_bytes;
        usage.is_damaged |= usage.extent_count == 0 && self.is_damaged(extent);
        usage.extent_count += 1;
        usage.batch_bytes += batch_bytes;
        usage.stored_bytes += extent.totals.stored_bytes;
        usage.trimmed_bytes += batch_bytes - extent.share_from(start_offset, batch_bytes);
        usage.has_trimmed |= extent.offsets.start < start_offset;
        let span_ms = span_ms(config).unwrap_or(0);
        let expires_at_ms = config.retention_ms.map(|retention_ms| extent.latest_ms().saturating_add(retention_ms));
        usage.is_lasting |= expires_at_ms.is_none_or(|at_ms| at_ms > now_ms.saturating_add(2 * span_ms));
        usage.is_misdated |= usage.extent_count == 1 && self.is_future(sealed.made_ms);
        usage.is_limited_by_size |= config.retention_bytes.is_some();
        usage.span_ms = usage.span_ms.max(span_ms);
        usage.is_misclassed |= sealed.class != config.storage_class
            && !self.manifest.store().is_directory()
            && sealed.class != self.usable_class(config.storage_class)
            && (sealed.class != StorageClass::Standard
                || (sealed.size_bytes >= MIN_CLASS_BYTES
                    && (zeal == PassMode::Thorough || !self.options.shape.is_open(sealed, config, now_ms))));
    }

    /// Segments that expire are rewritten one by one, since together they might span too much time.
    fn fits(&self, job: &Job, usage: &Usage) -> bool {
        let Usage { stored_bytes, batch_bytes, extent_count, span_ms, .. } = job.usage;
        self.options.shape.holds(stored_bytes + usage.stored_bytes, batch_bytes + usage.batch_bytes)
            && (extent_count + usage.extent_count) * EXTENT_BYTES <= self.window_bytes()
            && span_ms.max(usage.span_ms) == 0
    }
}

impl Usage {
    fn is_due(&self, sealed: &Sealed, zeal: PassMode, now_ms: i64) -> bool {
        let dropped_bytes = sealed.batch_bytes.saturating_sub(self.batch_bytes);
        let has_dead = dropped_bytes > 0 || self.has_trimmed;
        // A limit in bytes goes on to empty it, so a copy would be wasted.
        let is_half_dead = (dropped_bytes + self.trimmed_bytes) * 2 >= sealed.batch_bytes && !self.is_limited_by_size;
        let patience_ms = if dropped_bytes > 0 { DAY_MS } else { self.span_ms.max(DAY_MS) };
        let is_old = now_ms.saturating_sub(sealed.made_ms) >= patience_ms;
        let is_worthwhile = zeal == PassMode::Thorough || (self.is_lasting && (is_half_dead || is_old));
        !self.is_damaged && (self.is_misclassed || self.is_misdated || (has_dead && is_worthwhile))
    }
}

impl Job {
    fn add(&mut self, object: Object, sealed: &Sealed, usage: &Usage) {
        self.segments.push(object);
        self.merges = self.merges.max(sealed.merges);
        self.usage.extent_count += usage.extent_count;
        self.usage.batch_bytes += usage.batch_bytes;
        self.usage.stored_bytes += usage.stored_bytes;
        self.usage.span_ms = self.usage.span_ms.max(usage.span_ms);
        self.usage.is_misclassed |= usage.is_misclassed;
    }
}
