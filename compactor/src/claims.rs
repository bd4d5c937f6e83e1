//! Tells the other compactors which jobs this one has taken, and finds out which they have.
//!
//! A compactor renews its claims while it works. One that stays silent is taken for dead, and its jobs are free again.
//! Swaps make it safe for two compactors to do one job, so all of this only saves work, and may rest on timers.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use siltlog_metadata::claims::{Claim, ClaimId, Job, UpdateClaims};
use siltlog_metadata::{Epoch, FormatLevel, Request, Slot, State};
use tokio::time::{Instant, sleep};

use crate::{CompactError, Compactor, Progress, millis};

/// A compactor's own claims, and what it has seen of the others'.
pub(crate) struct Claims {
    /// The number by which the state knows this compactor.
    me: u64,
    next_number: u64,
    /// The claims that are still needed, and whether each one ends with the next swap.
    held: BTreeMap<ClaimId, bool>,
    renewed_at: Instant,
    /// For each claim of another compactor, its last renewal and when that was first seen here.
    renewals: BTreeMap<ClaimId, (i64, Instant)>,
}

/// A job that this compactor may do. If it is dropped unfinished, the compactor's next update releases it.
pub(crate) struct JobClaim<'a> {
    compactor: &'a Compactor,
    id: ClaimId,
}

/// Releases a compactor's claims if its round is cancelled, so that the others need not wait for the timeout.
struct ReleaseOnCancel<'a>(&'a Compactor);

const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// A claim that has not been renewed for this long is taken to be a dead compactor's.
pub(crate) const CLAIM_TIMEOUT: Duration = Duration::from_secs(30);
/// The shortest time between two looks at the claims, while a compactor waits for others.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// The collector waits no longer than this for others' uploads. Key compaction may hold a claim for hours, but it
/// commits every minute.
const MAX_UPLOAD_WAIT: Duration = Duration::from_secs(90);
/// Another compactor is expected to be running for this long after its last claim.
const RIVAL_MEMORY: Duration = Duration::from_secs(3600);

impl Claims {
    pub fn new(me: u64) -> Self {
        Self { me, next_number: 0, held: BTreeMap::new(), renewed_at: Instant::now(), renewals: BTreeMap::new() }
    }
}

impl JobClaim<'_> {
    /// Says that the compactor's next swap finishes the job. The two share a commit, which saves a request.
    pub fn finish_with_next_swap(&self) {
        self.compactor.claims.lock().held.entry(self.id).and_modify(|is_finishing| *is_finishing = true);
    }
}

impl Drop for JobClaim<'_> {
    fn drop(&mut self) {
        self.compactor.claims.lock().held.remove(&self.id);
    }
}

impl Drop for ReleaseOnCancel<'_> {
    fn drop(&mut self) {
        if let Some(release) = self.0.pending_release() {
            drop(self.0.manifest.submit(release));
        }
    }
}

impl Compactor {
    /// Runs a round, renews the claims that it holds meanwhile, and releases those that it leaves.
    pub(crate) async fn with_claims(
        &self,
        round: impl Future<Output = Result<(), CompactError>>,
    ) -> Result<(), CompactError> {
        let on_cancel = ReleaseOnCancel(self);
        let outcome = tokio::select! {
            biased;
            outcome = round => outcome,
            never = self.renew_forever() => match never {},
        };
        std::mem::forget(on_cancel);
        outcome.and(self.release_claims().await)
    }

    /// Takes the first of `candidates` that no other compactor has taken, or has finished since the slot `planned_at`.
    /// Returns its index. Unless the job `is_large`, the others are not told, since that would cost more than it saves.
    pub(crate) async fn claim_first(
        &self,
        candidates: Vec<Job>,
        planned_at: Slot,
        is_large: bool,
    ) -> Result<Option<(usize, JobClaim<'_>)>, CompactError> {
        let id = {
            let mut claims = self.claims.lock();
            claims.next_number += 1;
            ClaimId { compactor: claims.me, number: claims.next_number }
        };
        let claim = JobClaim { compactor: self, id };
        // An idle store with a damaged object would otherwise be written to whenever that object is tried again.
        let rechecks_damage = self.hints.lock().rechecks_damage;
        if !is_large || rechecks_damage || !self.shares_work(&self.manifest.snapshot()) {
            return Ok(Some((0, claim)));
        }
        self.claims.lock().held.insert(id, false);
        let update = UpdateClaims { id, candidates: candidates.clone(), planned_at, ..self.renewal() };
        self.submit(Request::UpdateClaims(update)).await?;
        let state = self.manifest.snapshot();
        let granted = state.open_claims().find(|claim| claim.id == id);
        Ok(granted.and_then(|granted| candidates.iter().position(|job| *job == granted.job)).map(|at| (at, claim)))
    }

    /// Has the claims that end with the next swap take part in its commit.
    pub(crate) fn finish_claims(&self) {
        let finished: Vec<ClaimId> =
            self.claims.lock().held.extract_if(.., |_, is_finishing| *is_finishing).map(|(id, _)| id).collect();
        if !finished.is_empty() {
            drop(self.manifest.submit_deferred(Request::UpdateClaims(UpdateClaims { finished, ..self.renewal() })));
        }
    }

    /// The claims of the other compactors that seem to be alive.
    pub(crate) fn rival_claims<'a>(&self, state: &'a State) -> Vec<&'a Claim> {
        if !self.shares_work(state) {
            return Vec::new();
        }
        let (now_ms, mut claims) = (self.now_ms(), self.claims.lock());
        let (me, earlier) = (claims.me, std::mem::take(&mut claims.renewals));
        let is_alive = |claim: &&Claim| {
            let known = earlier.get(&claim.id).filter(|(renewed_ms, _)| *renewed_ms == claim.renewed_ms);
            let seen_at = known.map_or_else(Instant::now, |(_, seen_at)| *seen_at);
            claims.renewals.insert(claim.id, (claim.renewed_ms, seen_at));
            // The date spares a new process the wait, and the timer bounds the wait whatever the clocks say.
            now_ms.abs_diff(claim.renewed_ms) < millis(CLAIM_TIMEOUT) as u64 && seen_at.elapsed() < CLAIM_TIMEOUT
        };
        state.open_claims().filter(|claim| claim.id.compactor != me).filter(is_alive).collect()
    }

    /// Whether another compactor has lately done a large job.
    pub(crate) fn has_rivals(&self, state: &State) -> bool {
        let (me, now_ms) = (self.claims.lock().me, self.now_ms());
        let mut others = state.open_claims().chain(state.finished_claims()).filter(|claim| claim.id.compactor != me);
        others.any(|claim| now_ms.abs_diff(claim.renewed_ms) < millis(RIVAL_MEMORY) as u64)
    }

    /// The claims that other compactors have finished in the slot `since` or later.
    pub(crate) fn finished_by_rivals<'a>(&self, state: &'a State, since: Slot) -> Vec<&'a Claim> {
        let me = self.claims.lock().me;
        state.finished_claims().filter(|claim| claim.id.compactor != me && claim.finished >= Some(since)).collect()
    }

    /// Waits until one of the others' claims that `matters` has ended or gone silent. Returns false if there is none.
    /// Two compactors must never wait for each other. So only cleaning and collection wait while they hold a claim:
    /// cleaning for rewrites, and collection for anything.
    pub(crate) async fn wait_for_rival(&self, matters: impl Fn(&Claim) -> bool) -> Result<bool, CompactError> {
        let before = self.rival_ids(&self.manifest.snapshot(), &matters);
        if before.is_empty() {
            return Ok(false);
        }
        self.report_progress(Progress::Began { job: "waiting for another compactor", total_bytes: None });
        tracing::info!("waiting for another compactor's job, which is taken over after {CLAIM_TIMEOUT:?} of silence");
        self.release_claims().await?;
        loop {
            // The jitter keeps those who wait for one job from racing for the next slot.
            sleep(POLL_INTERVAL.mul_f64(1.0 + f64::from(self.manifest.host().random() as u8) / 128.0)).await;
            if !self.rival_ids(&*self.manifest.sync().await?, &matters).is_superset(&before) {
                return Ok(true);
            }
        }
    }

    /// Waits for those of the others' present claims that `matter`, but not for any that they take meanwhile.
    pub(crate) async fn wait_for_rivals(&self, matter: impl Fn(&Claim) -> bool) -> Result<(), CompactError> {
        let ids = self.rival_ids(&self.manifest.snapshot(), matter);
        while self.wait_for_rival(|claim| ids.contains(&claim.id)).await? {}
        Ok(())
    }

    /// Waits for the jobs that others took before `floor`, since raising the floor would undo their uploads.
    pub(crate) async fn wait_for_uploads(&self, floor: Epoch) -> Result<(), CompactError> {
        // Key compaction commits every minute, so after a longer grace period it has no upload from before the floor.
        let outlasts_cleaning = self.grace() > MAX_UPLOAD_WAIT;
        let waiting = self.wait_for_rivals(|claim| {
            claim.epoch() < floor && !claim.job.is_collection && (claim.job.partitions.is_empty() || !outlasts_cleaning)
        });
        tokio::time::timeout(MAX_UPLOAD_WAIT, waiting).await.unwrap_or(Ok(()))
    }

    fn rival_ids(&self, state: &State, matters: impl Fn(&Claim) -> bool) -> BTreeSet<ClaimId> {
        self.rival_claims(state).into_iter().filter(|claim| matters(claim)).map(|claim| claim.id).collect()
    }

    /// A store at the first level cannot hold claims, and freeing space in a full one must wait for nobody.
    fn shares_work(&self, state: &State) -> bool {
        state.format_level() >= FormatLevel::SECOND && !self.hints.lock().is_full
    }

    async fn renew_forever(&self) -> Infallible {
        loop {
            sleep(RENEWAL_INTERVAL / 5).await;
            let is_due = {
                let claims = self.claims.lock();
                !claims.held.is_empty() && claims.renewed_at.elapsed() >= RENEWAL_INTERVAL
            };
            if is_due && let Err(error) = self.submit(Request::UpdateClaims(self.renewal())).await {
                tracing::debug!("another compactor may repeat this one's job: {error}");
            }
        }
    }

    async fn release_claims(&self) -> Result<(), CompactError> {
        match self.pending_release() {
            Some(release) => self.submit(release).await.map(drop),
            None => Ok(()),
        }
    }

    /// The request that releases the claims which this compactor no longer needs, if there are any.
    fn pending_release(&self) -> Option<Request> {
        let (state, claims) = (self.manifest.snapshot(), self.claims.lock());
        let is_unneeded = |claim: &Claim| claim.id.compactor == claims.me && !claims.held.contains_key(&claim.id);
        let has_unneeded = state.open_claims().any(is_unneeded);
        drop(claims);
        has_unneeded.then(|| Request::UpdateClaims(self.renewal()))
    }

    /// An update that renews the claims which are held, and releases all others that no living compactor holds.
    fn renewal(&self) -> UpdateClaims {
        let state = self.manifest.snapshot();
        let (rivals, shares_work) = (self.rival_claims(&state), self.shares_work(&state));
        let mut claims = self.claims.lock();
        claims.renewed_at = Instant::now();
        let is_unneeded = |id: &ClaimId| match id.compactor == claims.me {
            true => !claims.held.contains_key(id),
            false => shares_work && rivals.iter().all(|rival| rival.id != *id),
        };
        let released = state.open_claims().map(|claim| claim.id).filter(is_unneeded).collect();
        UpdateClaims { released, renewed: claims.held.keys().copied().collect(), ..UpdateClaims::default() }
    }
}
