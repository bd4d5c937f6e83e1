//! The newest confirmed state, and the submissions that wait to follow it.
//!
//! Every change that spans several of the parts in `submissions` is made here, and so is every change of the state.
//! This file reads the clock for those parts, and wakes the tasks that wait on them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use siltlog_metadata::{Commit, Fact, ForwardedSubmission, NodeId, NodeInfo, Request, Slot, State};
use siltlog_store::{Host, Store, StoreError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::background::BackgroundTasks;
use crate::chain::{Chain, StoredCommit};
use crate::error::ManifestError;
use crate::node::{AttachOptions, Reachability, SequencerClient, SequencerContact};
use crate::recent_commits::RecentCommits;
use crate::store_errors::StoreErrors;
use crate::submissions::activity::CommitActivity;
use crate::submissions::deferred::DeferredRequests;
use crate::submissions::draft::CommitDraft;
use crate::submissions::forwarded::ForwardedSubmissions;
use crate::submissions::inbox::InboxObjects;
use crate::submissions::ordering::OrderingGroup;
use crate::submissions::pacing::Pacing;
use crate::submissions::pending::{PendingOutcome, Reply};
use crate::submissions::queue::{Payload, SubmissionId, SubmissionQueue, Upload};
use crate::submissions::route::{CommitRoute, RouteInputs};

/// What the tasks of one manifest share. Its state is moved on by the committer, by the follower that polls the bucket,
/// and by the commits that the sequencer sends (the feed).
pub(crate) struct Pipeline {
    chain: Chain,
    state: watch::Sender<Arc<State>>,
    /// This lock is also held while `state` changes, so that each commit's outcomes are passed on exactly once. No
    /// other lock is held when it is taken.
    queue: Mutex<SubmissionQueue>,
    deferred: Mutex<DeferredRequests>,
    forwarded: Mutex<ForwardedSubmissions>,
    pacing: Pacing,
    activity: CommitActivity,
    inbox_objects: InboxObjects,
    store_errors: StoreErrors,
    /// It is set when the process joins the cluster, which a command never does.
    node: OnceLock<ClusterRole>,
    /// Wakes the committer, the forwarder, and whoever waits for the flush deadline.
    wake: watch::Sender<()>,
    /// Whether a new submission would go out at once.
    is_ready: watch::Sender<bool>,
    failure: watch::Sender<Option<ManifestError>>,
    background: BackgroundTasks,
}

/// What the pipeline has in addition once its process has joined the cluster.
struct ClusterRole {
    options: AttachOptions,
    joined_at: Instant,
    is_leaving: AtomicBool,
    recent_commits: Mutex<RecentCommits>,
}

/// How often the route is chosen again while time alone can change it.
const ROUTE_INTERVAL: Duration = Duration::from_millis(200);

impl Pipeline {
    pub fn new(chain: Chain, state: State) -> Arc<Self> {
        let now = Instant::now();
        Arc::new(Self {
            queue: Mutex::new(SubmissionQueue::new(now, chain.store().host().clone())),
            background: BackgroundTasks::new(chain.store().clone()),
            chain,
            state: watch::Sender::new(Arc::new(state)),
            deferred: Mutex::default(),
            forwarded: Mutex::default(),
            pacing: Pacing::new(now),
            activity: CommitActivity::default(),
            inbox_objects: InboxObjects::default(),
            store_errors: StoreErrors::default(),
            node: OnceLock::new(),
            wake: watch::Sender::new(()),
            is_ready: watch::Sender::new(true),
            failure: watch::Sender::new(None),
        })
    }

    pub fn chain(&self) -> &Chain {
        &self.chain
    }

    pub fn store(&self) -> &Store {
        self.chain.store()
    }

    pub fn host(&self) -> &Host {
        self.store().host()
    }

    pub fn pacing(&self) -> &Pacing {
        &self.pacing
    }

    pub fn activity(&self) -> &CommitActivity {
        &self.activity
    }

    pub fn inbox_objects(&self) -> &InboxObjects {
        &self.inbox_objects
    }

    pub fn background(&self) -> &BackgroundTasks {
        &self.background
    }

    pub fn snapshot(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<State>> {
        self.state.subscribe()
    }
}

/// Waking and waiting.
impl Pipeline {
    pub fn wake(&self) {
        self.wake.send_replace(());
    }

    pub fn wakeups(&self) -> watch::Receiver<()> {
        self.wake.subscribe()
    }

    /// Waits until there may be something new to do. That includes a route that has changed with time alone.
    pub async fn wait_for_work(&self, wakeups: &mut watch::Receiver<()>) {
        let sequencer = self.snapshot().sequencer().map(|sequencer| sequencer.id);
        let contact = self.sequencer_client().zip(sequencer).map(|(client, id)| client.contact(id));
        if contact.is_some_and(|contact| contact.reachability != Reachability::Answering) || self.has_queued() {
            let _ = timeout(ROUTE_INTERVAL, wakeups.changed()).await;
        } else {
            let _ = wakeups.changed().await;
        }
    }

    /// Notes that a new submission would go out at once.
    pub fn set_ready(&self) {
        self.is_ready.send_if_modified(|is_ready| !std::mem::replace(is_ready, true));
    }

    pub async fn wait_until_ready(&self) {
        let _ = self.is_ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    /// Runs `work`, but gives it up and returns `None` if `sequencer` loses the role.
    pub async fn while_sequencer_is<T>(&self, sequencer: NodeId, work: impl Future<Output = T>) -> Option<T> {
        let mut states = self.subscribe();
        let is_replaced = |state: &Arc<State>| state.sequencer().is_none_or(|current| current.id != sequencer);
        let replaced = async { drop(states.wait_for(is_replaced).await) };
        tokio::select! {
            biased;
            () = replaced => None,
            output = work => Some(output),
        }
    }
}

/// The process as a node of the cluster.
impl Pipeline {
    pub fn attach_node(&self, options: AttachOptions) {
        self.pacing.set_spacing(options.flush_interval);
        let (joined_at, is_leaving) = (Instant::now(), AtomicBool::new(false));
        let node = ClusterRole { options, joined_at, is_leaving, recent_commits: Mutex::default() };
        assert!(self.node.set(node).is_ok(), "a process joins once");
    }

    /// This node, or `None` in a process that has not joined the cluster.
    pub fn me(&self) -> Option<&NodeInfo> {
        self.node.get().map(|node| &*node.options.me)
    }

    pub fn sequencer_client(&self) -> Option<&dyn SequencerClient> {
        self.node.get().map(|node| &*node.options.client)
    }

    pub fn is_sequencer(&self, state: &State) -> bool {
        self.me().zip(state.sequencer()).is_some_and(|(me, sequencer)| me.id == sequencer.id)
    }

    pub fn begin_leaving(&self) {
        self.node.get().inspect(|node| node.is_leaving.store(true, SeqCst));
        self.pacing.expedite(Instant::now());
        self.wake();
    }

    pub fn is_leaving(&self) -> bool {
        self.node.get().is_some_and(|node| node.is_leaving.load(SeqCst))
    }

    pub fn route(&self, state: &State) -> CommitRoute {
        let Some(node) = self.node.get() else { return CommitRoute::Race };
        let ready_for = self.queue.lock().first_ready_for(Instant::now());
        let vacant = SequencerContact { reachability: Reachability::Gone, answered_at: None };
        let inputs = RouteInputs {
            me: &node.options.me,
            joined_at: node.joined_at,
            ready_for,
            contact: state.sequencer().map_or(vacant, |sequencer| node.options.client.contact(sequencer.id)),
            timing: self.pacing.sequencer_timing(),
            is_leaving: self.is_leaving(),
        };
        inputs.choose(Instant::now(), state)
    }

    /// Takes other processes' submissions. Returns false if this node is not the sequencer, or has no room.
    pub fn accept_forwarded(&self, submissions: Vec<ForwardedSubmission>) -> bool {
        let state = self.snapshot();
        let Some(node) = self.node.get().filter(|_| self.is_sequencer(&state)) else { return false };
        let requests = submissions.iter().map(|forwarded| &*forwarded.submission.request);
        self.pacing.record_forwarded(Instant::now(), requests);
        let is_accepted =
            self.forwarded.lock().accept(Instant::now(), submissions, &state, node.options.forwarded_bytes);
        self.wake();
        is_accepted
    }

    /// Returns the envelopes of the commits from `from` on, if that one is in memory, and the flush deadline.
    pub fn recent_commits(&self, from: Slot) -> (Option<Vec<Bytes>>, Instant) {
        // Both are brought up to date just after the state, under this lock. Without it, a caller that has just seen
        // the new state could miss its commit, or get the deadline before.
        let _queue = self.queue.lock();
        (self.node.get().and_then(|node| node.recent_commits.lock().since(from)), self.pacing.flush_deadline())
    }
}

/// The process's own submissions.
impl Pipeline {
    /// Queues a request that has no records.
    pub fn submit(self: &Arc<Self>, request: Request) -> PendingOutcome {
        self.submit_with(request, Payload::default())
    }

    pub fn submit_with(self: &Arc<Self>, request: Request, payload: Payload) -> PendingOutcome {
        let (reply, pending) = PendingOutcome::channel();
        self.enqueue(Some((request, payload, reply)));
        pending
    }

    /// Holds a request back until something else is queued, or until its timer runs out.
    pub fn defer(self: &Arc<Self>, request: Request) -> PendingOutcome {
        let (reply, pending) = PendingOutcome::channel();
        let mut deferred = self.deferred.lock();
        if let Some(timer) = deferred.push(request, reply) {
            let pipeline = self.clone();
            self.background.spawn(async move {
                sleep_until(timer.due_at(Instant::now())).await;
                if pipeline.deferred.lock().is_current(timer) {
                    pipeline.enqueue(None);
                }
            });
        }
        pending
    }

    /// Queues the deferred requests, and `new` with them. They go behind a segment, so as to wait for its upload and
    /// share its commit, but before any other request.
    fn enqueue(self: &Arc<Self>, mut new: Option<(Request, Payload, Reply)>) {
        let mut queue = self.queue.lock();
        let now = Instant::now();
        let segment = new.take_if(|(request, ..)| matches!(request, Request::AppendSegment(_)));
        let spacing = self.pacing.spacing();
        let deferred = self.deferred.lock().take(now, spacing, segment.is_some());
        let deferred = deferred.into_iter().map(|(request, reply)| (request, Payload::default(), reply));
        for (request, payload, reply) in segment.into_iter().chain(deferred).chain(new) {
            self.pacing.expedite_for(now, &request);
            if let Some(upload) = queue.push(now, &self.snapshot(), request, payload, reply) {
                self.start_upload(upload);
            }
        }
        if self.is_leaving() {
            self.pacing.expedite(now);
        }
        self.is_ready.send_replace(queue.is_stopped());
        self.wake();
    }

    fn start_upload(self: &Arc<Self>, upload: Upload) {
        let pipeline = self.clone();
        self.background.spawn(async move {
            let outcome = pipeline.store().upload(upload.key(), upload.body()).await;
            let outcome = outcome.inspect_err(|error| pipeline.report(error)).map_err(|error| error.to_string());
            pipeline.queue.lock().finish_upload(Instant::now(), &upload, outcome);
            pipeline.wake();
        });
    }

    /// See [`SubmissionQueue::withdraw`].
    pub fn withdraw(&self, group: &OrderingGroup, cause: &str) -> bool {
        let is_withdrawn = self.queue.lock().withdraw(group, cause);
        self.wake();
        is_withdrawn
    }

    pub fn has_queued(&self) -> bool {
        !self.queue.lock().is_empty()
    }

    /// See [`SubmissionQueue::first_queued_for`].
    pub fn first_queued_for(&self) -> Option<Duration> {
        self.queue.lock().first_queued_for(Instant::now())
    }

    /// Moves `tip` up to the confirmed state if it is behind, and gathers what can go into the commit after it.
    pub fn draft_commit(&self, tip: &mut Arc<State>) -> CommitDraft {
        let mut queue = self.queue.lock();
        let confirmed = self.snapshot();
        if confirmed.next_slot() >= tip.next_slot() {
            *tip = confirmed;
        }
        let mut draft = CommitDraft::default();
        let is_drained = queue.add_to_draft(tip, &mut draft);
        if is_drained && draft.is_empty() {
            self.set_ready();
        }
        self.forwarded.lock().add_to_draft(tip, &mut draft);
        draft
    }

    /// See [`SubmissionQueue::record_attempt`].
    pub fn record_attempt(&self, commit: &Commit) {
        self.queue.lock().record_attempt(commit);
    }

    /// Gathers what can be sent to the sequencer. `resume_from` is told for how long the first submission has been
    /// ready, and returns the first that has not been sent yet, or `None` to send them all.
    pub fn next_to_forward(
        &self,
        state: &State,
        resume_from: impl FnOnce(Duration) -> Option<SubmissionId>,
    ) -> Vec<ForwardedSubmission> {
        let mut queue = self.queue.lock();
        let from = resume_from(queue.first_ready_for(Instant::now()).unwrap_or_default());
        queue.next_to_forward(state, from)
    }
}

/// Moving the state on.
impl Pipeline {
    /// Makes confirmed commits visible, and passes on their outcomes. Those that are applied already are skipped.
    /// `after` is the state that they lead to, if the caller has it.
    pub fn publish(self: &Arc<Self>, commits: &[StoredCommit], after: Option<Arc<State>>) -> Result<(), ManifestError> {
        let mut queue = self.queue.lock();
        let mut state = self.snapshot();
        let new = &commits[commits.partition_point(|stored| stored.commit.slot < state.next_slot())..];
        let Some(first) = new.first() else { return Ok(()) };
        match after.filter(|_| first.commit.parent == state.last_commit()) {
            Some(after) => state = after,
            None => new.iter().try_for_each(|stored| stored.apply_to(Arc::make_mut(&mut state)))?,
        }
        // The state goes first: whoever hears an outcome must find its effects.
        let old = self.state.send_replace(state.clone());
        let now = Instant::now();
        for fact in new.iter().flat_map(|stored| stored.commit.known_facts()) {
            if let Fact::Decided(decided) = fact {
                queue.complete(now, decided);
            }
        }
        // A repair closes the volume with an empty commit when it cannot read an earlier one. This process still has
        // the state, so it writes the checkpoint that the repair cannot.
        if new.last().is_some_and(|last| last.commit.closes_volume && last.commit.facts.is_empty())
            && !queue.is_stopped()
        {
            self.write_checkpoint(&state);
        }
        self.record_commits(new, &state);
        self.after_state_change(&mut queue, &old, &state);
        // The old state may be slow to free, so the lock is released first.
        drop((queue, old));
        Ok(())
    }

    /// Keeps new commits for the feed, and notes whether the sequencer made any of them.
    fn record_commits(&self, new: &[StoredCommit], state: &State) {
        let Some(node) = self.node.get() else { return };
        if node.options.me.is_writer {
            let mut recent = node.recent_commits.lock();
            new.iter().for_each(|stored| recent.push(stored));
        }
        let Some(sequencer) = state.sequencer() else { return };
        if !new.iter().any(|stored| stored.commit.committer == Some(sequencer.id)) {
            return;
        }
        if sequencer.id == node.options.me.id {
            self.pacing.record_own_commit(Instant::now(), self.activity.last_sent_at());
        } else {
            self.pacing.record_sequencer_commit(Instant::now());
        }
    }

    /// Goes straight to a checkpoint's state, past commits that can no longer be read.
    pub fn skip_to(self: &Arc<Self>, state: State) {
        let mut queue = self.queue.lock();
        if state.next_slot() > self.snapshot().next_slot() {
            let state = Arc::new(state);
            let old = self.state.send_replace(state.clone());
            queue.skip_to(&state);
            self.node.get().inspect(|node| *node.recent_commits.lock() = RecentCommits::default());
            self.after_state_change(&mut queue, &old, &state);
        }
    }

    /// Renews or drops the submissions that `state` has passed, and starts afresh if it has another sequencer.
    fn after_state_change(self: &Arc<Self>, queue: &mut SubmissionQueue, old: &State, state: &State) {
        let now = Instant::now();
        queue.renew_session(now, state).into_iter().for_each(|upload| self.start_upload(upload));
        self.forwarded.lock().prune(now, state);
        if let Some(node) = self.node.get().filter(|_| old.sequencer() != state.sequencer()) {
            *self.forwarded.lock() = ForwardedSubmissions::default();
            self.pacing.record_sequencer_change(now, node.options.flush_interval);
            match state.sequencer() {
                Some(_) if self.is_sequencer(state) => tracing::info!("this node is now the sequencer"),
                Some(sequencer) => tracing::info!("the sequencer is now the node at {}", sequencer.peer_address),
                None => {}
            }
        }
        self.wake();
    }

    /// Writes `state` in the background. A checkpoint only shortens start-up, so a failure to write one stops nothing.
    pub fn write_checkpoint(&self, state: &State) {
        let (chain, state) = (self.chain.clone(), state.clone());
        self.background.spawn(self.background.track_write(async move {
            if let Err(error) = chain.write_checkpoint(state).await {
                tracing::warn!("a checkpoint was not written, so start-up reads more commits: {error}");
            }
        }));
    }
}

/// Errors.
impl Pipeline {
    /// Fails every submission, now and later, with `cause`. The chain is still followed.
    pub fn refuse_submissions(&self, cause: String) {
        self.queue.lock().stop(cause);
    }

    /// Stops for good, because going on past a commit that cannot be read would fork the log.
    pub fn fail(&self, error: ManifestError) {
        self.failure.send_modify(|failure| _ = failure.get_or_insert(error.clone()));
        self.refuse_submissions(error.to_string());
        self.is_ready.send_replace(true);
        self.background.stop();
    }

    /// The receiver holds the first error that was given to [`Self::fail`].
    pub fn subscribe_to_failure(&self) -> watch::Receiver<Option<ManifestError>> {
        self.failure.subscribe()
    }

    /// Notes an error of the store that does not stop the process.
    pub fn report(&self, error: &StoreError) {
        self.store_errors.record(Instant::now(), error);
    }

    pub fn recent_store_error(&self) -> Option<StoreError> {
        self.store_errors.recent(Instant::now())
    }
}
