//! Commits consumers' offsets. `decide` checks them against the group's membership, so this file only submits them in
//! order, and keeps a commit that would change nothing from costing a write.

use std::time::Duration;

use futures_util::future::join_all;
use siltlog_manifest::PollMark;
use siltlog_metadata::groups::{GroupOperation, MemberIdentity, OffsetAndMetadata, OffsetCommit};
use siltlog_metadata::{Request, Slot};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::coordinator::CoordinatorShared;
use crate::error::require_accepted;
use crate::in_flight::{InFlightOffsetCommits, OffsetCommitSet};
use crate::{GroupCoordinator, GroupError, MembershipRequest};

/// One OffsetCommit request.
#[derive(Debug, Clone)]
pub struct CommitOffsets {
    pub identity: MemberIdentity,
    pub offsets: Vec<OffsetAndMetadata>,
    /// How long the offsets are kept, if the client asks for them to expire.
    pub retention: Option<Duration>,
}

/// What the coordinator keeps between offset commits.
#[derive(Default)]
pub(crate) struct OffsetCommitState {
    in_flight: InFlightOffsetCommits,
    /// When the head was last confirmed for commits that change nothing.
    confirmed_at: Mutex<Option<Instant>>,
}

/// The result of each commit, in order.
type CommitResults = Vec<Result<(), GroupError>>;

impl GroupCoordinator {
    /// Commits offsets, and returns the result of each commit. They land in order. So do those of later calls, if each
    /// call waits for the one before.
    ///
    /// Every slot before `seen` was in the chain before these requests reached the cluster. `decide` uses that to
    /// refuse offsets that were sent before another coordinator's last commit.
    pub async fn commit_offsets(&self, group: &str, commits: &[CommitOffsets], seen: Slot) -> CommitResults {
        let (shared, arrival) = (&self.shared, self.shared.manifest.poll_mark());
        let requests: Vec<_> = commits.iter().map(|commit| shared.commit_request(group, commit, seen)).collect();
        let offsets = commits.iter().flat_map(|commit| commit.offsets.iter().cloned()).collect();
        let batch = shared.offset_commits.in_flight.register(group, offsets);
        let committing = async {
            // Commits that would change nothing are answered without a write, but only from a state that is confirmed
            // as the head.
            if shared.results_without_write(&requests, &batch).is_some() {
                shared.confirm_head(arrival).await?;
                if let Some(results) = shared.results_without_write(&requests, &batch) {
                    return Ok(results);
                }
            }
            shared.submit(requests, batch)?.await.map_err(|_| GroupError::OutcomeUnknown("the node is stopping".into()))
        };
        let results = shared.manifest.outcome_within(shared.options.submission_timeout, committing).await;
        let results = results.unwrap_or_else(|error| vec![Err(error); commits.len()]);
        // As in Kafka, a commit restarts its member's session.
        if let Some((last, Ok(()))) =
            commits.iter().zip(&results).next_back().filter(|(last, _)| last.identity.generation_or_member_epoch >= 0)
        {
            drop(shared.send(group, MembershipRequest::KeepAlive(last.identity.member_id.clone())));
        }
        results
    }
}

impl CoordinatorShared {
    /// The requests' results according to the current state, or `None` if any of them has to be submitted.
    fn results_without_write(&self, requests: &[Request], batch: &OffsetCommitSet) -> Option<CommitResults> {
        // The commits in flight are checked before the snapshot is taken. A conflicting commit enters the state before
        // it stops being in flight, so in this order it cannot be missed.
        let (has_conflict, state) = (batch.has_conflict(), self.manifest.snapshot());
        let result_of = |request| match state.effects(request) {
            Ok(facts) => (facts.is_empty() && !has_conflict).then_some(Ok(())),
            Err(refusal) => Some(Err(refusal.into())),
        };
        requests.iter().map(result_of).collect()
    }

    /// Submits the requests, deferred so that they can share a commit with other submissions.
    fn submit(
        &self,
        requests: Vec<Request>,
        mut batch: OffsetCommitSet,
    ) -> Result<oneshot::Receiver<CommitResults>, GroupError> {
        let pending =
            batch.submit(|| join_all(requests.into_iter().map(|request| self.manifest.submit_deferred(request))))?;
        let (reply, results) = oneshot::channel();
        // This task outlives the caller, because the offsets may land after the caller has given up, and must count as
        // in flight until then.
        self.spawn(async move {
            let results = pending.await.into_iter().map(require_accepted);
            drop(batch);
            let _ = reply.send(results.collect());
        });
        Ok(results)
    }

    fn commit_request(&self, group: &str, commit: &CommitOffsets, seen: Slot) -> Request {
        let retention = commit.retention.or(self.options.offsets_retention);
        let commit = OffsetCommit {
            coordinator: self.node_id,
            seen,
            member: commit.identity.clone(),
            retention_ms: retention.map(|retention| retention.as_millis().try_into().unwrap_or(i64::MAX)),
            now_ms: self.manifest.host().now_ms(),
            offsets: commit.offsets.clone(),
        };
        GroupOperation::Commit(commit).of(group)
    }

    /// Confirms that this node's state was the head at some time after `arrival`. The reads are spaced out, because
    /// idle consumers commit the same offsets forever, and must not keep the node reading the bucket.
    async fn confirm_head(&self, arrival: PollMark) -> Result<(), GroupError> {
        let mut confirmed_at = self.offset_commits.confirmed_at.lock().await;
        if self.manifest.confirmed_since(arrival).is_none() {
            sleep_until(confirmed_at.map_or_else(Instant::now, |at| at + self.options.confirm_interval)).await;
            let head = self.manifest.sync_since(arrival).await;
            *confirmed_at = Some(Instant::now());
            head?;
        }
        Ok(())
    }
}
