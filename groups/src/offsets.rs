//! Commits offsets. `decide` judges them; this only keeps those that would change nothing from costing a write.

use std::time::Duration;

use futures_util::future::join_all;
use siltlog_manifest::{Arrival, SubmitError};
use siltlog_metadata::groups::request::{GroupOperation, OffsetCommit};
use siltlog_metadata::groups::{MemberIdentity, OffsetAndMetadata};
use siltlog_metadata::{Request, Slot};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use crate::coordinator::Shared;
use crate::traffic::{Batch, Traffic};
use crate::{Call, Coordinator, GroupError};

#[derive(Debug, Clone)]
pub struct Commit {
    pub by: MemberIdentity,
    pub offsets: Vec<OffsetAndMetadata>,
    /// If the client asks for its offsets to expire.
    pub retention: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Commits {
    traffic: Traffic,
    /// When the head was last confirmed for commits that change nothing.
    confirmed_at: Mutex<Option<Instant>>,
}

type Outcomes = Vec<Result<(), GroupError>>;

impl Coordinator {
    /// They land in order. So do those of later calls, if each waits for the one before. Every commit before `seen` was in
    /// the chain before they reached the cluster.
    pub async fn commit(&self, group: &str, commits: &[Commit], seen: Slot) -> Outcomes {
        let (shared, arrival) = (&self.shared, self.shared.manifest.arrival());
        let requests: Vec<_> = commits.iter().map(|commit| shared.request(group, commit, seen)).collect();
        let offsets = commits.iter().flat_map(|commit| commit.offsets.iter().cloned()).collect();
        let batch = shared.commits.traffic.admit(group, offsets);
        let committing = async {
            if shared.verdicts(&requests, &batch).is_some() {
                shared.confirm(arrival).await?;
                if let Some(verdicts) = shared.verdicts(&requests, &batch) {
                    return Ok(verdicts);
                }
            }
            shared.submit(requests, batch)?.await.map_err(|_| unknown("the node is stopping".into()))
        };
        let outcomes = timeout(shared.options.patience, committing).await;
        let outcomes = outcomes.unwrap_or_else(|_| Err(unknown(shared.manifest.explain_delay())));
        let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); commits.len()]);
        // As in Kafka, a commit is a sign of life.
        if let Some((last, Ok(()))) =
            commits.iter().zip(&outcomes).next_back().filter(|(last, _)| last.by.generation >= 0)
        {
            drop(shared.send(group, Call::Touch(last.by.member_id.clone())));
        }
        outcomes
    }
}

fn unknown(cause: String) -> GroupError {
    SubmitError::OutcomeUnknown(cause).into()
}

impl Shared {
    /// What the state says of the requests, if none would change it.
    fn verdicts(&self, requests: &[Request], batch: &Batch) -> Option<Outcomes> {
        // In this order, since a rival is in the state before it leaves the traffic.
        let (is_contested, state) = (batch.is_contested(), self.manifest.snapshot());
        let verdict = |request| match state.effects(request) {
            Ok(facts) => (facts.is_empty() && !is_contested).then_some(Ok(())),
            Err(refusal) => Some(Err(refusal.into())),
        };
        requests.iter().map(verdict).collect()
    }

    fn submit(&self, requests: Vec<Request>, mut batch: Batch) -> Result<oneshot::Receiver<Outcomes>, GroupError> {
        let pending =
            batch.submit(|| join_all(requests.into_iter().map(|request| self.manifest.submit_deferred(request))))?;
        let (reply, outcomes) = oneshot::channel();
        // It outlives the caller, since they may land after it has given up.
        self.spawn(async move {
            let outcomes =
                pending.await.into_iter().map(|decided| decided?.refusal().map_or(Ok(()), |no| Err(no.into())));
            drop(batch);
            let _ = reply.send(outcomes.collect());
        });
        Ok(outcomes)
    }

    fn request(&self, group: &str, commit: &Commit, seen: Slot) -> Request {
        let keep = commit.retention.or(self.options.offsets_retention);
        let commit = OffsetCommit {
            coordinator: self.me,
            seen,
            by: commit.by.clone(),
            keep_ms: keep.map(|keep| keep.as_millis().try_into().unwrap_or(i64::MAX)),
            now_ms: self.manifest.host().now_ms(),
            offsets: commit.offsets.clone(),
        };
        GroupOperation::Commit(commit).of(group)
    }

    /// Idle consumers commit the same offsets for ever, and must not keep the node reading the bucket.
    async fn confirm(&self, arrival: Arrival) -> Result<(), GroupError> {
        let mut confirmed_at = self.commits.confirmed_at.lock().await;
        if self.manifest.confirmed_since(arrival).is_none() {
            sleep_until(confirmed_at.map_or_else(Instant::now, |at| at + self.options.confirm_spacing)).await;
            let head = self.manifest.sync_since(arrival).await;
            *confirmed_at = Some(Instant::now());
            head?;
        }
        Ok(())
    }
}
