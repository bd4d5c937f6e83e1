use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use siltlog_metadata::{NodeId, State};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::offsets::Commits;
use crate::steward::{self, Calls, Mailbox};
use crate::{Answer, Call, GroupError};

/// Serves the groups that the chain's list of writers gives to this node. Dropping the last clone stops its tasks.
#[derive(Clone)]
pub struct Coordinator {
    pub(crate) shared: Arc<Shared>,
    _stop: Arc<DropGuard>,
}

#[derive(Debug, Clone, Copy)]
pub struct GroupOptions {
    /// How long an empty classic group waits for more members, and again while they keep coming.
    pub initial_delay: Duration,
    /// For members of KIP-848's protocol. Classic ones choose their own.
    pub session_timeout: Duration,
    /// How long offsets outlast their last commit and their group's last member; `None` for ever.
    pub offsets_retention: Option<Duration>,
    /// How long a commit may take before its outcome is called unknown.
    pub patience: Duration,
    /// The least time between reads of the bucket on behalf of offsets that have not changed.
    pub confirm_spacing: Duration,
    pub max_members: usize,
}

pub(crate) struct Shared {
    pub manifest: Manifest,
    pub me: NodeId,
    pub options: GroupOptions,
    pub commits: Commits,
    /// What the stewards keep for newcomers that are in no roster yet.
    pub expected_bytes: AtomicUsize,
    stewards: Mutex<BTreeMap<Arc<str>, Mailbox>>,
    stop: CancellationToken,
}

const REVIEW_SPACING: Duration = Duration::from_secs(1);
/// The stewards are also reviewed this often when the writers have not changed, for any that could not start.
const FULL_REVIEW_ROUNDS: u32 = 10;

impl GroupOptions {
    /// Kafka's defaults, but that offsets do not expire.
    pub fn new(flush_interval: Duration) -> Self {
        Self {
            initial_delay: Duration::from_secs(3),
            session_timeout: Duration::from_secs(45),
            offsets_retention: None,
            patience: Duration::from_secs(10),
            max_members: crate::MAX_MEMBERS,
            confirm_spacing: (flush_interval * 6).min(Duration::from_millis(600)),
        }
    }

    /// For members of KIP-848's protocol; Kafka's `group.consumer.heartbeat.interval.ms`.
    pub fn heartbeat_interval(&self) -> Duration {
        Duration::from_secs(5).min(self.session_timeout / 3)
    }
}

impl Coordinator {
    /// On a node that is no writer, every call gets [`GroupError::NotCoordinator`].
    pub fn start(manifest: Manifest, me: NodeId, options: GroupOptions) -> Self {
        let (stop, commits) = (CancellationToken::new(), Commits::default());
        let (expected_bytes, stewards) = (AtomicUsize::new(0), Mutex::default());
        let shared = Arc::new(Shared { manifest, me, options, commits, expected_bytes, stewards, stop: stop.clone() });
        shared.spawn(shared.clone().review_for_ever());
        Self { shared, _stop: Arc::new(stop.drop_guard()) }
    }

    pub fn options(&self) -> GroupOptions {
        self.shared.options
    }

    /// A join or a sync may wait as long as the group's rebalance does.
    pub async fn call(&self, group: &str, call: Call) -> Result<Answer, GroupError> {
        if group.is_empty() {
            return Err(GroupError::InvalidGroupId);
        }
        let (shared, arrival) = (&self.shared, self.shared.manifest.arrival());
        if !shared.coordinates(&shared.manifest.snapshot(), group) {
            shared.check_role(&*shared.manifest.sync_since(arrival).await?, group)?;
        }
        let outcome = shared.send(group, call).await.unwrap_or(Err(GroupError::NotCoordinator));
        if outcome.as_ref().is_err_and(GroupError::is_verdict) {
            shared.check_role(&*shared.manifest.sync_since(arrival).await?, group)?;
        }
        outcome
    }
}

impl Shared {
    pub fn coordinates(&self, state: &State, group: &str) -> bool {
        state.coordinator(group).is_some_and(|coordinator| coordinator.id == self.me)
    }

    fn check_role(&self, head: &State, group: &str) -> Result<(), GroupError> {
        if self.coordinates(head, group) { Ok(()) } else { Err(GroupError::NotCoordinator) }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.manifest.host().spawn(async move { _ = stop.run_until_cancelled_owned(task).await });
    }

    pub fn send(self: &Arc<Self>, group: &str, call: Call) -> oneshot::Receiver<Result<Answer, GroupError>> {
        let (reply, outcome) = oneshot::channel();
        // Under the lock, so that the steward cannot be dismissed with this in its queue.
        let _ = self.steward(&mut self.stewards.lock(), group).send((call, reply));
        outcome
    }

    fn steward<'a>(self: &Arc<Self>, stewards: &'a mut BTreeMap<Arc<str>, Mailbox>, group: &str) -> &'a Mailbox {
        if stewards.get(group).is_none_or(|steward| steward.is_closed()) {
            let ((steward, calls), name) = (mpsc::unbounded_channel(), Arc::<str>::from(group));
            self.spawn(steward::run(self.clone(), name.clone(), calls));
            stewards.insert(name, steward);
        }
        &stewards[group]
    }

    /// Lets an idle steward go, unless it has a call waiting.
    pub fn dismiss(&self, group: &str, calls: &Calls) -> bool {
        let mut stewards = self.stewards.lock();
        // If its queue is closed, the entry is a successor's.
        if calls.is_empty() && !calls.is_closed() {
            stewards.remove(group);
        }
        calls.is_empty()
    }

    /// Gives up the groups that are no longer ours, and takes up those that are: their members may be dead, and never call.
    async fn review_for_ever(self: Arc<Self>) {
        let mut writers = Vec::new();
        for round in (0..FULL_REVIEW_ROUNDS).cycle() {
            {
                let state = self.manifest.snapshot();
                let before = std::mem::replace(&mut writers, state.writers().map(|writer| writer.id).collect());
                if round == 0 || before != writers {
                    self.review(&state);
                }
            }
            tokio::time::sleep(REVIEW_SPACING).await;
        }
    }

    fn review(self: &Arc<Self>, state: &State) {
        let mut stewards = self.stewards.lock();
        stewards.retain(|group, steward| !steward.is_closed() && self.coordinates(state, group));
        for group in state.groups().filter(|group| !group.membership.is_empty() && self.coordinates(state, &group.name))
        {
            self.steward(&mut stewards, &group.name);
        }
    }
}
