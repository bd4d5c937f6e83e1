//! The seal job: rewrites fresh segments, which are many and hold a little of every partition, into a few that are
//! sorted by partition.

use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::State;
use siltlog_metadata::claims::Job;
use siltlog_reader::ReadError;

use crate::claims::JobClaim;
use crate::fresh_windows::{Backlog, FreshExtent, take_blocks};
use crate::job_queue::{JobQueue, PlannedJob};
use crate::pass::SHORTEST_PAUSE_SHARE;
use crate::rewrite::Rewrite;
use crate::segment_writer::SegmentOptions;
use crate::{CompactError, Compactor, PassMode, Progress, millis};

/// Turns the windows of a plan into rewrites. A window takes several if one commit alone is too large for one.
struct Sealer<'a> {
    compactor: &'a Compactor,
    backlog: &'a Backlog,
    windows: JobQueue<'a, Range<i64>>,
    window_bytes: usize,
    /// What is left of the current window, the state that it is from, and its claim.
    rest: Option<(Vec<FreshExtent>, Arc<State>, JobClaim<'a>)>,
}

/// A rewrite of fresh extents whose input is being read.
struct BegunSeal<'a> {
    rewrite: Result<Rewrite, ReadError>,
    size_bytes: u64,
    /// The window's claim, if this is its last rewrite.
    claim: Option<JobClaim<'a>>,
}

/// With this many fresh extents, sealing waits neither for the interval nor for a long job to end.
pub(crate) const URGENT_FRESH_EXTENTS: u64 = 200_000;
/// A background pass waits for this many fresh bytes before it seals, but for no more than [`MAX_INTERVALS`].
const WORTHWHILE_BYTES: u64 = 1 << 20;
const MAX_INTERVALS: u32 = 10;
/// While a compactor seals its first window, it leaves this many to others that may be about to begin.
const WINDOWS_LEFT_AT_FIRST: usize = 8;

impl Compactor {
    /// Whether the fresh extents that no other compactor has taken are large or old enough to be worth sealing.
    pub(crate) fn is_time_to_seal(&self, mode: PassMode) -> bool {
        let PassMode::Background { interval } = mode else { return true };
        let max_wait_ms = millis(interval.saturating_mul(MAX_INTERVALS).min(self.options.gc_grace)) as u64;
        let pause_ms = millis(interval.mul_f64(SHORTEST_PAUSE_SHARE)) as u64;
        let (state, now_ms, window_bytes) = (self.manifest.snapshot(), self.now_ms(), self.window_bytes() as u64);
        let rivals = self.rival_claims(&state);
        let (mut size_bytes, mut longest_wait_ms, mut was_just_sealed) = (0, 0, false);
        let partitions = state.all_topics().flat_map(|topic| topic.partitions());
        for extent in partitions.flat_map(|(_, partition)| partition.extents()) {
            let age_ms = now_ms.abs_diff(extent.written_ms);
            if !extent.is_fresh() || rivals.iter().any(|claim| claim.job.fresh_ms().contains(&extent.written_ms)) {
                was_just_sealed |= age_ms < pause_ms;
                continue;
            }
            (size_bytes, longest_wait_ms) = (size_bytes + extent.totals.batch_bytes, longest_wait_ms.max(age_ms));
            if size_bytes >= window_bytes || age_ms >= max_wait_ms {
                return true;
            }
        }
        // If each compactor sealed whatever it found, four would write four times as many segments as one.
        let is_too_soon = was_just_sealed && longest_wait_ms < pause_ms && state.fresh_count() < URGENT_FRESH_EXTENTS;
        size_bytes >= WORTHWHILE_BYTES && !is_too_soon
    }

    /// Seals if fresh extents have piled up. A long job calls this between its steps, and may be using most of the
    /// memory, so the window is small.
    pub(crate) async fn seal_if_urgent(&self, mode: PassMode) -> Result<(), CompactError> {
        if self.manifest.snapshot().fresh_count() < URGENT_FRESH_EXTENTS {
            return Ok(());
        }
        self.seal(mode, self.window_bytes() / 4).await
    }

    /// Seals every fresh extent that no other compactor takes. Each rewrite takes the oldest window of fresh blocks, so
    /// that every block is read once however many topics share it.
    pub(crate) async fn seal(&self, mode: PassMode, window_bytes: usize) -> Result<(), CompactError> {
        self.seal_windows(mode, window_bytes, usize::MAX).await
    }

    /// As [`Self::seal`], but stops after `count` rewrites.
    pub(crate) async fn seal_windows(
        &self,
        mode: PassMode,
        window_bytes: usize,
        count: usize,
    ) -> Result<(), CompactError> {
        let mut backlog = Backlog::new(&self.manifest.snapshot());
        self.seal_backlog(mode, &mut backlog, window_bytes, count).await.map(drop)
    }

    /// As [`Self::seal`], but also waits for the windows that others have taken, and seals them if those die.
    pub(crate) async fn seal_and_wait(&self, mode: PassMode) -> Result<(), CompactError> {
        let mut backlog = Backlog::new(&self.manifest.snapshot());
        loop {
            let taken = self.seal_backlog(mode, &mut backlog, usize::MAX, usize::MAX).await?;
            if taken.is_empty() {
                return Ok(());
            }
            self.wait_for_rival(|claim| taken.contains(&claim.job.fresh_ms())).await?;
        }
    }

    /// Plans and seals until nothing is left but the windows that others have taken, and returns those.
    async fn seal_backlog(
        &self,
        mode: PassMode,
        backlog: &mut Backlog,
        max_window_bytes: usize,
        mut count: usize,
    ) -> Result<Vec<Range<i64>>, CompactError> {
        loop {
            let (state, window_bytes) = (self.manifest.snapshot(), max_window_bytes.min(self.window_bytes()));
            let plan = backlog.plan(self, &state, window_bytes);
            if plan.windows.is_empty() {
                return Ok(plan.taken);
            }
            self.report_progress(Progress::Began { job: "sealing", total_bytes: Some(plan.total_bytes) });
            let jobs = plan.windows.into_iter().map(|window| PlannedJob::new(Job::sealing(window.clone()), window));
            let windows = JobQueue::new(self, state.next_slot(), plan.total_bytes, jobs);
            // The state would keep every extent in memory that has been sealed since.
            drop(state);
            Sealer { compactor: self, backlog, windows, window_bytes, rest: None }.run(mode, &mut count).await?;
            if count == 0 || self.hints.lock().needs_another_round {
                return Ok(Vec::new());
            }
        }
    }
}

impl<'a> Sealer<'a> {
    /// Seals the windows that are free, in at most `count` rewrites. The next is read while the current one is written,
    /// unless that would leave another compactor with nothing to do.
    async fn run(mut self, mode: PassMode, count: &mut usize) -> Result<(), CompactError> {
        let (compactor, mut next, mut is_first) = (self.compactor, self.begin_next(count).await?, true);
        while let Some(BegunSeal { rewrite, size_bytes, claim }) = next.take() {
            let rivals = compactor.rival_claims(&compactor.manifest.snapshot()).len();
            let left_to_others = if std::mem::take(&mut is_first) { WINDOWS_LEFT_AT_FIRST } else { rivals };
            if self.rest.is_some() || self.windows.remaining() > left_to_others {
                next = self.begin_next(count).await?;
            }
            claim.iter().for_each(JobClaim::finish_with_next_swap);
            let segment_options = SegmentOptions { merges: 0, is_final: mode == PassMode::Thorough };
            if compactor.finish_rewrite(rewrite, segment_options).await? {
                compactor.summary.lock().sealed_bytes += size_bytes;
            }
            drop(claim);
            if next.is_none() {
                next = self.begin_next(count).await?;
            }
        }
        Ok(())
    }

    async fn begin_next(&mut self, count: &mut usize) -> Result<Option<BegunSeal<'a>>, CompactError> {
        if *count == 0 {
            return Ok(None);
        }
        let (mut extents, state, claim) = loop {
            if let Some(rest) = self.rest.take().filter(|(extents, ..)| !extents.is_empty()) {
                break rest;
            }
            let Some((window, claim)) = self.windows.next_free().await? else { return Ok(None) };
            let state = self.compactor.manifest.snapshot();
            self.rest = Some((self.backlog.extents_in(self.compactor, &state, &window), state, claim));
        };
        *count -= 1;
        let inputs = take_blocks(&mut extents, &state, self.window_bytes);
        let size_bytes = inputs.iter().map(|input| input.extent.totals.batch_bytes).sum();
        let rewrite = self.compactor.begin_rewrite(inputs, self.window_bytes).await;
        if extents.is_empty() {
            return Ok(Some(BegunSeal { rewrite, size_bytes, claim: Some(claim) }));
        }
        self.rest = Some((extents, state, claim));
        Ok(Some(BegunSeal { rewrite, size_bytes, claim: None }))
    }
}
