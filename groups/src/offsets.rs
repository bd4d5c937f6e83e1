//! Commits offsets. `decide` judges them; this only keeps those that would change nothing from costing a write.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use siltlog_manifest::state::Request;
use siltlog_manifest::state::groups::request::{Action, OffsetCommit};
use siltlog_manifest::state::groups::{Identity, Offset};
use siltlog_manifest::{Arrival, Slot, SubmitError};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use crate::coordinator::Shared;
use crate::{Call, Coordinator, GroupError};

#[derive(Debug, Clone)]
pub struct Commit {
    pub by: Identity,
    pub offsets: Vec<Offset>,
    /// If the client asks for its offsets to expire.
    pub retention: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Commits {
    /// For each group, how many batches have no outcome yet. The state cannot speak for such a group.
    in_flight: Mutex<BTreeMap<String, usize>>,
    /// When the head was last confirmed for commits that change nothing.
    confirmed_at: tokio::sync::Mutex<Option<Instant>>,
}

type Outcomes = Vec<Result<(), GroupError>>;

enum Plan {
    /// What the state says of them, none changing it.
    Verdicts(Outcomes),
    Submitted(oneshot::Receiver<Outcomes>),
}

impl Coordinator {
    /// They land in order. So do those of later calls, if each waits for the one before.
    pub async fn commit(&self, group: &str, commits: &[Commit]) -> Outcomes {
        let (shared, arrival) = (&self.shared, self.shared.manifest.arrival());
        let seen = shared.manifest.snapshot().next_slot();
        let committing = async {
            let mut plan = shared.plan(group, commits, seen);
            if matches!(plan, Plan::Verdicts(_)) {
                shared.confirm(arrival).await?;
                plan = shared.plan(group, commits, seen);
            }
            match plan {
                Plan::Verdicts(outcomes) => Ok(outcomes),
                Plan::Submitted(outcomes) => outcomes.await.map_err(|_| unknown("the node is stopping".into())),
            }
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
    fn plan(self: &Arc<Self>, group: &str, commits: &[Commit], seen: Slot) -> Plan {
        let mut in_flight = self.commits.in_flight.lock();
        let state = self.manifest.snapshot();
        let requests: Vec<_> = commits.iter().map(|commit| self.request(group, commit, seen)).collect();
        let verdict = |request| match state.effects(request) {
            Ok(facts) => facts.is_empty().then_some(Ok(())),
            Err(refusal) => Some(Err(refusal.into())),
        };
        if (!in_flight.contains_key(group) || !self.coordinates(&state, group))
            && let Some(verdicts) = requests.iter().map(verdict).collect()
        {
            return Plan::Verdicts(verdicts);
        }
        *in_flight.entry(group.to_owned()).or_default() += 1;
        let pending = join_all(requests.into_iter().map(|request| self.manifest.ride(request)));
        let ((reply, outcomes), shared, group) = (oneshot::channel(), self.clone(), group.to_owned());
        // It outlives the caller, since they may land after it has given up.
        self.spawn(async move {
            let outcomes =
                pending.await.into_iter().map(|decided| decided?.refusal().map_or(Ok(()), |no| Err(no.into())));
            let mut in_flight = shared.commits.in_flight.lock();
            if let Some(count @ 2..) = in_flight.remove(&group) {
                in_flight.insert(group, count - 1);
            }
            let _ = reply.send(outcomes.collect());
        });
        Plan::Submitted(outcomes)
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
        Action::Commit(commit).of(group)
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
