//! Claims, by which a compactor tells the others which jobs it has taken.
//!
//! A claim only saves work. No swap, and no deletion, is accepted or refused because of one.

use std::ops::Range;
use std::sync::Arc;

use imbl::Vector;

use crate::apply::CommitInfo;
use crate::feature::Feature;
pub use crate::proto::claims::*;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Request, SegmentId, Slot, State, TopicIdPartition};

/// The state remembers this many finished jobs, so that a compactor whose plan is older does not repeat them.
const REMEMBERED_JOBS: usize = 64;

/// The claims' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Claims {
    open: Vector<Arc<Claim>>,
    /// The latest finished claims, oldest first.
    finished: Vector<Arc<Claim>>,
}

impl State {
    /// The claims whose jobs are under way, or whose compactors have died without anyone noticing yet.
    pub fn open_claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.open.iter().map(Arc::as_ref)
    }

    /// The latest claims whose jobs have been finished.
    pub fn finished_claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.finished.iter().map(Arc::as_ref)
    }

    /// Whether a compactor other than `me` has finished a job that overlaps `job`, in the slot `since` or later.
    pub fn has_other_finished(&self, job: &Job, me: u64, since: Slot) -> bool {
        let mut later = self.finished_claims().filter(|claim| claim.finished >= Some(since));
        later.any(|claim| claim.id.compactor != me && claim.job.overlaps(job))
    }
}

impl Job {
    /// Sealing the fresh extents that were committed within `written_ms`.
    pub fn sealing(written_ms: Range<i64>) -> Self {
        Self { fresh_from_ms: written_ms.start, fresh_until_ms: written_ms.end, ..Self::default() }
    }

    /// Merging, repacking or reclaiming these segments.
    pub fn rewriting(segments: impl IntoIterator<Item = SegmentId>) -> Self {
        Self { segments: sorted(segments), ..Self::default() }
    }

    /// Compacting these partitions by key.
    pub fn cleaning(partitions: impl IntoIterator<Item = TopicIdPartition>) -> Self {
        Self { partitions: sorted(partitions), ..Self::default() }
    }

    pub fn collection() -> Self {
        Self { is_collection: true, ..Self::default() }
    }

    pub fn erasure() -> Self {
        Self { is_erasure: true, ..Self::default() }
    }

    /// The commit times of the fresh extents that the job seals. The range is empty for any other job.
    pub fn fresh_ms(&self) -> Range<i64> {
        self.fresh_from_ms..self.fresh_until_ms
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.fresh_from_ms.max(other.fresh_from_ms) < self.fresh_until_ms.min(other.fresh_until_ms)
            || self.segments.iter().any(|segment| other.segments.binary_search(segment).is_ok())
            || self.partitions.iter().any(|partition| other.partitions.binary_search(partition).is_ok())
            || (self.is_collection && other.is_collection)
            || (self.is_erasure && other.is_erasure)
    }
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items
}

pub(crate) fn decide(state: &State, update: &UpdateClaims) -> Vec<Fact> {
    let [finished, released, renewed] = [&update.finished, &update.released, &update.renewed]
        .map(|ids| Vec::from_iter(state.open_claims().map(|claim| claim.id).filter(|id| ids.contains(id))));
    let me = update.id.compactor;
    let is_free = |job: &&Job| {
        let mut rivals = state.open_claims().filter(|claim| claim.id.compactor != me && !released.contains(&claim.id));
        !rivals.any(|claim| claim.job.overlaps(job)) && !state.has_other_finished(job, me, update.planned_at)
    };
    let granted = update.candidates.iter().find(is_free).map(|job| GrantedClaim { id: update.id, job: job.clone() });
    let updated = ClaimsUpdated { finished, released, renewed, granted };
    Vec::from_iter((updated != ClaimsUpdated::default()).then(|| Fact::ClaimsUpdated(updated.into())))
}

pub(crate) fn apply_updated(state: &mut State, updated: &ClaimsUpdated, commit: CommitInfo) {
    let (epoch, claims) = (state.epoch().0, &mut state.claims);
    for mut claim in std::mem::take(&mut claims.open) {
        if updated.finished.contains(&claim.id) {
            let edited = Arc::make_mut(&mut claim);
            (edited.renewed_ms, edited.finished) = (commit.time_ms, Some(commit.slot));
            claims.finished.push_back(claim);
        } else if !updated.released.contains(&claim.id) {
            if updated.renewed.contains(&claim.id) {
                Arc::make_mut(&mut claim).renewed_ms = commit.time_ms;
            }
            claims.open.push_back(claim);
        }
    }
    while claims.finished.len() > REMEMBERED_JOBS {
        claims.finished.pop_front();
    }
    if let Some(GrantedClaim { id, job }) = updated.granted.clone() {
        claims.open.push_back(Arc::new(Claim { id, job, epoch, renewed_ms: commit.time_ms, finished: None }));
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.claims = state.open_claims().chain(state.finished_claims()).cloned().collect();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        let (open, finished) = checkpoint.claims.drain(..).map(Arc::new).partition(|claim| claim.finished.is_none());
        state.claims = Claims { open, finished };
        Ok(())
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        if matches!(request, Request::UpdateClaims(_)) { FormatLevel::SECOND } else { FormatLevel::FIRST }
    }
}
