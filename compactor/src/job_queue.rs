//! Hands out the jobs of one plan, leaving out those that other compactors take.
//!
//! Every compactor plans all the work that is due, and takes the next free job whenever it has finished one. So each
//! does as much as its speed allows, and none needs to know how many there are.

use siltlog_metadata::claims::{Claim, Job};
use siltlog_metadata::{SegmentId, Slot, TopicId};

use crate::claims::JobClaim;
use crate::{CompactError, Compactor, PassMode};

/// The jobs that are left of a plan.
pub(crate) struct JobQueue<'a, T> {
    compactor: &'a Compactor,
    jobs: Vec<PlannedJob<T>>,
    /// The next slot of the state that the plan was made from.
    planned_at: Slot,
    /// Whether the jobs come to enough bytes to be worth a commit each.
    is_large: bool,
}

/// A job, and what its caller needs to run it.
pub(crate) struct PlannedJob<T> {
    job: Job,
    /// The job gives way while one of these topics is being compacted by key, which replaces the same extents.
    topics: Vec<TopicId>,
    work: T,
}

/// A request offers this many jobs, so that compactors which ask at the same moment each get one at the first attempt.
const MAX_CANDIDATES: usize = 16;

impl<T> PlannedJob<T> {
    pub fn new(job: Job, work: T) -> Self {
        Self { job, topics: Vec::new(), work }
    }

    /// A job that rewrites `segments`, which hold records of `topics`.
    pub fn rewriting(
        segments: impl IntoIterator<Item = SegmentId>,
        topics: impl IntoIterator<Item = TopicId>,
        work: T,
    ) -> Self {
        let mut topics = Vec::from_iter(topics);
        topics.dedup();
        Self { job: Job::rewriting(segments), topics, work }
    }

    fn conflicts_with(&self, claim: &Claim) -> bool {
        self.job.overlaps(&claim.job) || claim.job.partitions.iter().any(|cleaned| self.topics.contains(&cleaned.topic))
    }
}

impl<'a, T> JobQueue<'a, T> {
    pub fn new(
        compactor: &'a Compactor,
        planned_at: Slot,
        total_bytes: u64,
        jobs: impl IntoIterator<Item = PlannedJob<T>>,
    ) -> Self {
        let is_large = total_bytes >= compactor.options.size_targets.exclusive_bytes;
        Self { compactor, jobs: jobs.into_iter().collect(), planned_at, is_large }
    }

    pub fn remaining(&self) -> usize {
        self.jobs.len()
    }

    /// Takes the next job. A background pass leaves the others' jobs to them, while a command waits for those, and
    /// takes them if their compactors die.
    pub async fn next(&mut self, mode: PassMode) -> Result<Option<(T, JobClaim<'a>)>, CompactError> {
        loop {
            let next = self.next_free().await?;
            if next.is_some() || !self.wait(mode).await? {
                return Ok(next);
            }
        }
    }

    /// Takes the next job, and waits for others only while they rewrite the same segments. Key compaction can take
    /// hours, so the jobs that give way to it are left out.
    pub async fn next_after_rewrites(&mut self) -> Result<Option<(T, JobClaim<'a>)>, CompactError> {
        loop {
            let next = self.next_free().await?;
            let overlaps = |claim: &Claim| self.jobs.iter().any(|job| job.job.overlaps(&claim.job));
            if next.is_some() || !self.compactor.wait_for_rival(overlaps).await? {
                return Ok(next);
            }
        }
    }

    /// Takes the next job that no other compactor has, and never waits for one.
    pub async fn next_free(&mut self) -> Result<Option<(T, JobClaim<'a>)>, CompactError> {
        loop {
            let free = self.free_jobs();
            if free.is_empty() {
                return Ok(None);
            }
            let candidates = free.iter().map(|index| self.jobs[*index].job.clone()).collect();
            if let Some((at, claim)) = self.compactor.claim_first(candidates, self.planned_at, self.is_large).await? {
                return Ok(Some((self.jobs.remove(free[at]).work, claim)));
            }
        }
    }

    /// In a command, waits until one of the remaining jobs may be free. Returns false if there is nothing to wait for.
    pub async fn wait(&self, mode: PassMode) -> Result<bool, CompactError> {
        if self.jobs.is_empty() || matches!(mode, PassMode::Background { .. }) {
            return Ok(false);
        }
        self.compactor.wait_for_rival(|claim| self.jobs.iter().any(|job| job.conflicts_with(claim))).await?;
        Ok(true)
    }

    /// Forgets the jobs that others have finished, and returns the indexes of the first that nobody has taken.
    fn free_jobs(&mut self) -> Vec<usize> {
        let (compactor, state, count) = (self.compactor, self.compactor.manifest.snapshot(), self.jobs.len());
        let finished = compactor.finished_by_rivals(&state, self.planned_at);
        self.jobs.retain(|job| !finished.iter().any(|claim| job.conflicts_with(claim)));
        // The other's job may have covered only a part of this one, or its swap may have been refused.
        compactor.hints.lock().has_skipped_jobs |= self.jobs.len() < count;
        let rivals = compactor.rival_claims(&state);
        let is_free = |index: &usize| !rivals.iter().any(|claim| self.jobs[*index].conflicts_with(claim));
        (0..self.jobs.len()).filter(is_free).take(MAX_CANDIDATES).collect()
    }
}
