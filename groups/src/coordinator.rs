//! The group coordinator: routes each request to its group's task, and starts and stops those tasks as groups move
//! between nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use siltlog_metadata::{NodeId, State};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::group_task::{self, RequestReceiver, RequestSender};
use crate::offsets::OffsetCommitState;
use crate::{GroupError, MembershipRequest, MembershipResponse};

/// Coordinates the groups that belong to this node, which follows from the chain's list of writers. Dropping the last
/// clone stops its tasks.
#[derive(Clone)]
pub struct GroupCoordinator {
    pub(crate) shared: Arc<CoordinatorShared>,
    _stop: Arc<DropGuard>,
}

/// The coordinator's timeouts and limits.
#[derive(Debug, Clone, Copy)]
pub struct GroupOptions {
    /// How long an empty classic group waits for more members, and waits again while they keep coming. It is Kafka's
    /// `group.initial.rebalance.delay.ms`.
    pub initial_rebalance_delay: Duration,
    /// The session timeout of KIP-848 members. Classic members choose their own.
    pub session_timeout: Duration,
    /// How long offsets outlast their last commit and their group's last member. `None` keeps them forever.
    pub offsets_retention: Option<Duration>,
    /// How long a submission to the chain may take before its outcome is reported as unknown.
    pub submission_timeout: Duration,
    /// The least time between the reads of the bucket that confirm offset commits which change nothing.
    pub confirm_interval: Duration,
    pub max_members: usize,
}

/// What the coordinator shares with its group tasks.
pub(crate) struct CoordinatorShared {
    pub manifest: Manifest,
    pub node_id: NodeId,
    pub options: GroupOptions,
    pub offset_commits: OffsetCommitState,
    /// The memory that all group tasks hold for pending members, which have been given an id but have not joined with
    /// it.
    pub pending_member_bytes: AtomicUsize,
    /// The queue of each running group task, by group id.
    tasks: Mutex<BTreeMap<Arc<str>, RequestSender>>,
    stop: CancellationToken,
}

/// How often the coordinator checks whether the list of writers has changed.
const OWNERSHIP_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Once in this many checks, tasks are started and stopped even though the writers have not changed, in case one could
/// not start.
const CHECKS_PER_FULL_SYNC: u32 = 10;

impl GroupOptions {
    /// Kafka's defaults, except that offsets do not expire.
    pub fn new(flush_interval: Duration) -> Self {
        Self {
            initial_rebalance_delay: Duration::from_secs(3),
            session_timeout: Duration::from_secs(45),
            offsets_retention: None,
            submission_timeout: Duration::from_secs(10),
            max_members: crate::MAX_MEMBERS,
            confirm_interval: (flush_interval * 6).min(Duration::from_millis(600)),
        }
    }

    /// How often KIP-848 members send a heartbeat. It is Kafka's `group.consumer.heartbeat.interval.ms`.
    pub fn heartbeat_interval(&self) -> Duration {
        Duration::from_secs(5).min(self.session_timeout / 3)
    }
}

impl GroupCoordinator {
    /// On a node that is not a writer, every request gets [`GroupError::NotCoordinator`].
    pub fn start(manifest: Manifest, node_id: NodeId, options: GroupOptions) -> Self {
        let (stop, offset_commits) = (CancellationToken::new(), OffsetCommitState::default());
        let (pending_member_bytes, tasks) = (AtomicUsize::new(0), Mutex::default());
        let shared = Arc::new(CoordinatorShared {
            manifest,
            node_id,
            options,
            offset_commits,
            pending_member_bytes,
            tasks,
            stop: stop.clone(),
        });
        shared.spawn(shared.clone().follow_ownership_forever());
        Self { shared, _stop: Arc::new(stop.drop_guard()) }
    }

    pub fn options(&self) -> GroupOptions {
        self.shared.options
    }

    /// Passes a member's request to its group, and waits for the response. A join or a sync may wait as long as the
    /// group's rebalance lasts.
    pub async fn handle(&self, group: &str, request: MembershipRequest) -> Result<MembershipResponse, GroupError> {
        if group.is_empty() {
            return Err(GroupError::InvalidGroupId);
        }
        let (shared, arrival) = (&self.shared, self.shared.manifest.poll_mark());
        if !shared.coordinates(&shared.manifest.snapshot(), group) {
            shared.require_coordinator(&*shared.manifest.sync_since(arrival).await?, group)?;
        }
        let result = shared.send(group, request).await.unwrap_or(Err(GroupError::NotCoordinator));
        // A node that has been replaced as the coordinator must not fence a member on the strength of its stale state.
        if result.as_ref().is_err_and(GroupError::depends_on_membership) {
            shared.require_coordinator(&*shared.manifest.sync_since(arrival).await?, group)?;
        }
        result
    }
}

impl CoordinatorShared {
    /// Whether this node is the group's coordinator in `state`.
    pub fn coordinates(&self, state: &State, group: &str) -> bool {
        state.coordinator(group).is_some_and(|coordinator| coordinator.id == self.node_id)
    }

    fn require_coordinator(&self, head: &State, group: &str) -> Result<(), GroupError> {
        if self.coordinates(head, group) { Ok(()) } else { Err(GroupError::NotCoordinator) }
    }

    /// Spawns a task that ends when the coordinator is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.manifest.host().spawn(async move { _ = stop.run_until_cancelled_owned(task).await });
    }

    /// Queues a request for the group's task.
    pub fn send(
        self: &Arc<Self>,
        group: &str,
        request: MembershipRequest,
    ) -> oneshot::Receiver<Result<MembershipResponse, GroupError>> {
        let (reply, result) = oneshot::channel();
        // The request is sent under the lock, so that the task cannot be removed as idle with this request in its
        // queue.
        let _ = self.ensure_task(&mut self.tasks.lock(), group).send((request, reply));
        result
    }

    /// Returns the queue of the group's task, and starts the task if it is not running.
    fn ensure_task<'a>(
        self: &Arc<Self>,
        tasks: &'a mut BTreeMap<Arc<str>, RequestSender>,
        group: &str,
    ) -> &'a RequestSender {
        if tasks.get(group).is_none_or(|sender| sender.is_closed()) {
            let ((sender, requests), name) = (mpsc::unbounded_channel(), Arc::<str>::from(group));
            self.spawn(group_task::run(self.clone(), name.clone(), requests));
            tasks.insert(name, sender);
        }
        &tasks[group]
    }

    /// Forgets an idle group task, unless a request is waiting for it. Returns whether the task may end.
    pub fn try_remove_task(&self, group: &str, requests: &RequestReceiver) -> bool {
        let mut tasks = self.tasks.lock();
        // If the task's queue is closed, the entry in the map belongs to a newer task.
        if requests.is_empty() && !requests.is_closed() {
            tasks.remove(group);
        }
        requests.is_empty()
    }

    /// Follows the list of writers, which decides the groups that this node coordinates.
    async fn follow_ownership_forever(self: Arc<Self>) {
        let mut writers = Vec::new();
        for round in (0..CHECKS_PER_FULL_SYNC).cycle() {
            {
                let state = self.manifest.snapshot();
                let before = std::mem::replace(&mut writers, state.writers().map(|writer| writer.id).collect());
                if round == 0 || before != writers {
                    self.start_and_stop_tasks(&state);
                }
            }
            tokio::time::sleep(OWNERSHIP_CHECK_INTERVAL).await;
        }
    }

    /// Stops the tasks of groups that have moved away, and starts one for each of this node's groups that has members.
    /// That cannot wait for a request: the members may be dead, and then only a running task times them out.
    fn start_and_stop_tasks(self: &Arc<Self>, state: &State) {
        let mut tasks = self.tasks.lock();
        tasks.retain(|group, sender| !sender.is_closed() && self.coordinates(state, group));
        for group in state.groups().filter(|group| !group.membership.is_empty() && self.coordinates(state, &group.name))
        {
            self.ensure_task(&mut tasks, &group.name);
        }
    }
}
