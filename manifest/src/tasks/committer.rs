//! Commits the process's submissions, and as the sequencer those that were forwarded to it too.
//!
//! One task decides and sends commits, and a second confirms those that won, so the next PUT does not wait for that
//! check. Both outlive any request, so a caller that goes away cancels nothing.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_guards::Guard;
use siltlog_metadata::{Commit, CommitContext, CommitId, CommitPlan, SequencerClaim, State, Submission, decide};
use siltlog_store::{Backoff, Now, ProbeDepth, StoreError};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::audit::{self, NextSlot, OwnCommit};
use super::follower::Follower;
use crate::chain::{RaceOutcome, StoredCommit, keys};
use crate::error::ManifestError;
use crate::options::ManifestOptions;
use crate::pipeline::Pipeline;
use crate::submissions::route::CommitRoute;

/// The task that decides and sends commits.
struct Committer {
    pipeline: Arc<Pipeline>,
    follower: Follower,
    options: ManifestOptions,
    wakeups: watch::Receiver<()>,
    to_confirm: mpsc::Sender<UnconfirmedWin>,
    to_audit: mpsc::UnboundedSender<OwnCommit>,
    /// The state that the next commit builds on. It is ahead of the confirmed state while wins await their check.
    tip: Arc<State>,
    audited_at: Instant,
    needs_probe: bool,
    /// The last draft left a forwarded submission out, so the next commit does not wait out the spacing.
    was_full: bool,
    wins_in_a_row: u32,
}

/// A commit that won its slot, and the state that it leads to. Neither may be trusted until the volume is seen not to
/// be retired.
struct UnconfirmedWin {
    stored: StoredCommit,
    after: Arc<State>,
}

/// How many wins may await their check before the next PUT waits too.
const MAX_UNCONFIRMED_WINS: usize = 16;
/// The protocol cannot survive a commit that is deleted or overwritten, but that should not go unnoticed for long.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);
/// A process without the role that has won this many slots back to back leaves a gap, or it could starve the sequencer.
const WINS_BEFORE_GAP: u32 = 4;

pub(crate) fn start(pipeline: &Arc<Pipeline>, follower: Follower, options: ManifestOptions) {
    let (to_confirm, unconfirmed) = mpsc::channel(MAX_UNCONFIRMED_WINS);
    pipeline.background().spawn(commit_forever(pipeline.clone(), follower.clone(), to_confirm, options));
    pipeline.background().spawn(confirm_forever(pipeline.clone(), follower, unconfirmed));
}

async fn commit_forever(
    pipeline: Arc<Pipeline>,
    follower: Follower,
    to_confirm: mpsc::Sender<UnconfirmedWin>,
    options: ManifestOptions,
) {
    let mut committer = Committer {
        wakeups: pipeline.wakeups(),
        tip: pipeline.snapshot(),
        audited_at: Instant::now(),
        to_audit: audit::start(&pipeline),
        needs_probe: options.defers_probe,
        was_full: false,
        wins_in_a_row: 0,
        pipeline,
        follower,
        options,
        to_confirm,
    };
    while committer.step().await.is_continue() {}
}

impl Committer {
    /// Makes one attempt at a commit, or waits once for a reason to. Breaks when nothing more can be committed.
    async fn step(&mut self) -> ControlFlow<()> {
        let Some(route) = self.route_if_due().await else { return Continue(()) };
        self.pipeline.pacing().clear_expedited();
        let draft = self.pipeline.draft_commit(&mut self.tip);
        self.was_full = draft.is_full();
        let (submissions, records) = draft.into_parts();
        let Some((decision, time_ms)) = self.decide(&route, &submissions) else { return Continue(()) };
        if decision.facts.is_empty() {
            self.wins_in_a_row = 0;
            self.pipeline.wait_for_work(&mut self.wakeups).await;
            return Continue(());
        }
        self.probe_once().await?;
        if self.audit_if_due().await? == NextSlot::Taken {
            self.lose_slot(false).await;
            return Continue(());
        }
        let commit = Commit {
            id: CommitId::from_random(self.pipeline.host().random()),
            parent: self.tip.last_commit(),
            slot: self.tip.next_slot(),
            time_ms,
            closes_volume: decision.closes_volume,
            facts: decision.facts,
            committer: self.pipeline.me().map(|me| me.id),
        };
        self.send(&route, commit, records).await
    }

    /// Returns the route if this process should commit now. Otherwise it waits until that may have changed.
    async fn route_if_due(&mut self) -> Option<CommitRoute> {
        self.wakeups.mark_unchanged();
        let confirmed = self.pipeline.snapshot();
        let is_tip_confirmed = confirmed.next_slot() >= self.tip.next_slot();
        if is_tip_confirmed {
            self.tip = confirmed;
        }
        let route = self.pipeline.route(&self.tip);
        if !route.commits_here() {
            self.pipeline.set_ready();
            self.pipeline.wait_for_work(&mut self.wakeups).await;
            return None;
        }
        if route == CommitRoute::Sequence && !self.was_full && self.pipeline.pacing().is_shared(Instant::now()) {
            let commit_at = self.pipeline.pacing().next_commit_at();
            if !is_tip_confirmed {
                // The other writers cut their segments only once they have the last commit's outcome.
                self.pipeline.wait_for_work(&mut self.wakeups).await;
                return None;
            } else if Instant::now() < commit_at {
                let _ = timeout_at(commit_at, self.wakeups.changed()).await;
                return None;
            }
        }
        Some(route)
    }

    /// Returns the facts of the commit after the tip and their time, or `None` if the route must be chosen again.
    fn decide(&self, route: &CommitRoute, submissions: &[Submission]) -> Option<(CommitPlan, i64)> {
        let Now { stamp_ms: now_ms, removal_ms } = self.pipeline.host().now();
        let claim = match *route {
            CommitRoute::Claim { evicts } => self.pipeline.me().map(|claimant| SequencerClaim { claimant, evicts }),
            _ => None,
        };
        // The state may have moved on since the route was chosen, and with it the reasons for a claim.
        if claim.is_some() && self.pipeline.route(&self.tip) != *route {
            return None;
        }
        let ManifestOptions { volume_commits, max_producers, .. } = self.options;
        let context = CommitContext { now_ms, removal_ms, volume_commits, max_producers, claim };
        Some((decide(&self.tip, submissions, context), now_ms))
    }

    /// Tests that the store has put-if-absent, if that was put off until the first commit.
    async fn probe_once(&mut self) -> ControlFlow<()> {
        if std::mem::take(&mut self.needs_probe)
            && let Err(error) = self.pipeline.store().probe(ProbeDepth::Brief).await
        {
            self.pipeline.fail(error.into());
            return Break(());
        }
        Continue(())
    }

    async fn audit_if_due(&mut self) -> ControlFlow<(), NextSlot> {
        let now = Instant::now();
        if now - self.audited_at <= AUDIT_INTERVAL {
            return Continue(NextSlot::MayBeFree);
        }
        self.audited_at = now;
        // A process that keeps winning cannot have missed a commit, so its acknowledgements need not wait.
        if self.pipeline.activity().has_won_within(now, AUDIT_INTERVAL) {
            self.pipeline.background().spawn(audit::beside_commit(self.pipeline.clone(), self.tip.clone()));
            return Continue(NextSlot::MayBeFree);
        }
        audit::before_commit(&self.pipeline, &self.tip).await.map_or(Break(()), Continue)
    }

    /// Races for the commit's slot, and passes a win on to be confirmed.
    async fn send(&mut self, route: &CommitRoute, commit: Commit, records: Vec<Bytes>) -> ControlFlow<()> {
        self.pipeline.record_attempt(&commit);
        let stored = StoredCommit::encode(commit, self.tip.format_level());
        let mut after = self.tip.clone();
        stored.apply_to(Arc::make_mut(&mut after)).expect("about to commit facts that contradict the state");
        let body: Vec<_> = [stored.envelope.clone()].into_iter().chain(records).collect();
        let sent_at = Instant::now();
        self.pipeline.activity().record_sent(sent_at);
        let outcome =
            self.pipeline.chain().write_slot(&stored.commit, &body, |error| self.pipeline.report(error)).await;
        let RaceOutcome::Won(e_tag) = outcome else {
            self.lose_slot(true).await;
            return Continue(());
        };
        let Commit { slot, id, closes_volume, .. } = stored.commit;
        let _ = self.to_audit.send(OwnCommit { slot, id, e_tag, won_at: Instant::now() });
        self.tip = after.clone();
        if self.to_confirm.send(UnconfirmedWin { stored, after }).await.is_err() {
            return Break(());
        }
        if closes_volume {
            // Wait until this commit is confirmed. If its volume has been retired it does not count, and the next
            // commit would lie in another volume, whose marker would not show that.
            let _ = self.pipeline.subscribe().wait_for(|state| state.next_slot() >= self.tip.next_slot()).await;
        }
        self.wins_in_a_row += 1;
        if *route == CommitRoute::Race
            && self.tip.sequencer().is_some()
            && self.wins_in_a_row.is_multiple_of(WINS_BEFORE_GAP)
        {
            sleep(sent_at.elapsed().min(AUDIT_INTERVAL) * 2).await;
        }
        Continue(())
    }

    /// Catches up after another process has taken the next slot. `was_sent` tells whether this one had raced for it.
    async fn lose_slot(&mut self, was_sent: bool) {
        self.wins_in_a_row = 0;
        self.pipeline.activity().record_loss(was_sent);
        self.pipeline.wake();
        catch_up(&self.pipeline, &self.follower).await;
    }
}

/// Checks that wins are real, and then publishes them. Those that have queued up share one check.
async fn confirm_forever(pipeline: Arc<Pipeline>, follower: Follower, mut unconfirmed: mpsc::Receiver<UnconfirmedWin>) {
    let mut wins = Vec::new();
    while unconfirmed.recv_many(&mut wins, MAX_UNCONFIRMED_WINS).await > 0 {
        let after = wins[wins.len() - 1].after.clone();
        let commits: Vec<StoredCommit> = wins.drain(..).map(|win| win.stored).collect();
        let mut backoff = Backoff::default();
        let are_real = loop {
            match are_wins_real(&pipeline, &commits).await {
                Ok(are_real) => break are_real,
                Err(error) => pipeline.report(&error),
            }
            backoff.pause(pipeline.host()).await;
        };
        if !are_real {
            catch_up(&pipeline, &follower).await;
            continue;
        }
        if after.next_slot().index == 0 {
            pipeline.write_checkpoint(&after);
        }
        pipeline.activity().record_wins(Instant::now(), commits.len());
        if let Err(error) = pipeline.publish(&commits, Some(after)) {
            return pipeline.fail(error);
        }
    }
}

/// A paused process can win a slot whose real commit has been deleted. The volume's `retired` marker, read afterwards,
/// shows whether that can have happened.
async fn are_wins_real(pipeline: &Pipeline, commits: &[StoredCommit]) -> Result<bool, StoreError> {
    for stored in commits.iter().filter(|stored| stored.commit.slot.index == 0) {
        // A rival may have made the volume's folder, and not synced it yet.
        pipeline.store().ensure_durable(&keys::commit(stored.commit.slot)).await?;
    }
    Ok(!pipeline.chain().is_retired(commits[0].commit.slot.volume).await? || !Guard::WinnerChecksRetired.is_on())
}

/// Reads the chain to its head, and tries again for as long as the store fails.
async fn catch_up(pipeline: &Pipeline, follower: &Follower) {
    let mut backoff = Backoff::default();
    while let Err(ManifestError::Store(_)) = follower.sync().await {
        backoff.pause(pipeline.host()).await;
    }
}
