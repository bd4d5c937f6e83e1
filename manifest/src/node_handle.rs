//! What the cluster's tasks may do with the manifest.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{ForwardedSubmission, NodeId, Request, Slot, State};
use siltlog_store::Store;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::chain::StoredCommit;
use crate::error::ManifestError;
use crate::pipeline::Pipeline;
use crate::submissions::pending::PendingOutcome;
use crate::submissions::route::CommitRoute;
use crate::tasks::follower::Follower;
use crate::tasks::inbox;

/// The cluster's handle on the manifest. Unlike a [`crate::Manifest`] it does not keep the background tasks running, so
/// those tasks may hold it.
#[derive(Clone)]
pub struct NodeHandle {
    pipeline: Arc<Pipeline>,
    follower: Follower,
}

impl NodeHandle {
    pub(crate) fn new(pipeline: Arc<Pipeline>, follower: Follower) -> Self {
        Self { pipeline, follower }
    }

    pub fn store(&self) -> &Store {
        self.pipeline.store()
    }

    /// See [`crate::Manifest::snapshot`].
    pub fn snapshot(&self) -> Arc<State> {
        self.pipeline.snapshot()
    }

    /// See [`crate::Manifest::subscribe`].
    pub fn subscribe(&self) -> watch::Receiver<Arc<State>> {
        self.pipeline.subscribe()
    }

    /// See [`crate::Manifest::sync`].
    pub async fn sync(&self) -> Result<Arc<State>, ManifestError> {
        self.follower.sync().await
    }

    /// See [`crate::Manifest::submit`].
    pub fn submit(&self, request: Request) -> PendingOutcome {
        self.pipeline.submit(request)
    }

    /// Runs `task` until the last [`crate::Manifest`] is dropped, or the manifest fails.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.pipeline.background().spawn(task);
    }

    /// Deletes objects that the collector would otherwise delete later.
    pub fn delete_in_background(&self, keys: Vec<String>) {
        self.pipeline.background().delete(keys);
    }

    /// Starts the task that takes submissions from the inbox whenever this node is a busy sequencer.
    pub fn start_polling_inbox(&self) {
        self.spawn(inbox::poll_forever(self.pipeline.clone()));
    }

    /// Makes the manifest choose its route again. Call it after a change in what is known of a peer.
    pub fn wake(&self) {
        self.pipeline.wake();
    }

    /// The receiver sees a change at every [`Self::wake`], and whenever the manifest wakes its own tasks.
    pub fn wakeups(&self) -> watch::Receiver<()> {
        self.pipeline.wakeups()
    }

    /// The route that this node's submissions take at present.
    pub fn route(&self, state: &State) -> CommitRoute {
        self.pipeline.route(state)
    }

    /// Runs `work`, but gives it up and returns `None` if `sequencer` loses the role.
    pub async fn while_sequencer_is<T>(&self, sequencer: NodeId, work: impl Future<Output = T>) -> Option<T> {
        self.pipeline.while_sequencer_is(sequencer, work).await
    }

    /// Takes another writer's submissions. Returns false if this node is not the sequencer, or has no room.
    pub fn accept_forwarded(&self, submissions: Vec<ForwardedSubmission>) -> bool {
        self.pipeline.accept_forwarded(submissions)
    }

    /// Returns the envelopes of the confirmed commits from `from` on, if that one is in memory, and the flush deadline
    /// that follows the last of them.
    pub fn recent_commits(&self, from: Slot) -> (Option<Vec<Bytes>>, Instant) {
        self.pipeline.recent_commits(from)
    }

    /// Applies commits that the sequencer has confirmed and sent, and takes on its flush deadline and its spacing.
    pub fn apply_feed(
        &self,
        commits: &[StoredCommit],
        flush_deadline: Instant,
        spacing: Duration,
    ) -> Result<(), ManifestError> {
        self.pipeline.activity().record_feed(Instant::now());
        self.pipeline.pacing().follow_sequencer(flush_deadline, spacing);
        self.pipeline.publish(commits, None)
    }

    /// Brings the next commit forward, however long the spacing. It takes effect at the next [`Self::wake`].
    pub fn expedite_commit(&self) {
        self.pipeline.pacing().expedite(Instant::now());
    }

    /// From now on this node does not claim the sequencer's role, and its submissions do not wait out the spacing.
    pub fn begin_leaving(&self) {
        self.pipeline.begin_leaving();
    }

    pub fn is_leaving(&self) -> bool {
        self.pipeline.is_leaving()
    }
}
