//! The handle through which the rest of a process reads the state and submits to the chain.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{ClusterId, Epoch, Request, SegmentInfo, State, SubmissionOutcome};
use siltlog_store::{Access, Host, OpenError, ProbeDepth, Store, StoreError};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::DropGuard;

use crate::chain::{Chain, keys};
use crate::error::{ManifestError, SubmitError};
use crate::node::AttachOptions;
use crate::node_handle::NodeHandle;
use crate::options::ManifestOptions;
use crate::pipeline::Pipeline;
use crate::submissions::activity::CommitCounts;
use crate::submissions::draft::total_bytes;
use crate::submissions::ordering::OrderingGroup;
use crate::submissions::pending::PendingOutcome;
use crate::submissions::queue::{MAX_INLINE_BYTES, Payload};
use crate::submissions::route::CommitRoute;
use crate::tasks::follower::{Follower, PollMark};
use crate::tasks::{committer, forwarder, inbox};

/// A process's handle on the log. Dropping the last clone stops its tasks.
#[derive(Clone)]
pub struct Manifest {
    pipeline: Arc<Pipeline>,
    follower: Follower,
    max_inline_bytes: usize,
    _stop: Arc<DropGuard>,
}

/// A segment that is forwarded is inlined only up to this fraction of the usual size. Above that, a PUT costs less than
/// sending it across zones.
const FORWARDED_INLINE_DIVISOR: usize = 8;
const CREATE_TIMEOUT: Duration = Duration::from_secs(60);

impl Manifest {
    /// Reads the chain to its head. Before any write, tests that the store has put-if-absent.
    pub async fn open(store: Store, options: ManifestOptions) -> Result<Self, ManifestError> {
        let chain = Chain::new(store.clone());
        let checkpoint = chain.newest_checkpoint(0).await.map_err(|error| match error {
            // This is the first request, so it is where a wrong URL, endpoint or key shows.
            ManifestError::Store(error) => {
                OpenError::Unusable { url: store.url().into(), cause: error.to_string() }.into()
            }
            error => error,
        })?;
        let pipeline = Pipeline::new(chain, checkpoint.unwrap_or_default());
        let stop = Arc::new(pipeline.background().stop_on_drop());
        let started = Follower::start(pipeline.clone()).await;
        if pipeline.snapshot().cluster().is_none() {
            check_is_meant_as_store(&store).await?;
        }
        let (follower, missing_checkpoint) = started?;
        let max_inline_bytes = options.inline_bytes.min(MAX_INLINE_BYTES);
        let manifest = Self { pipeline, follower, max_inline_bytes, _stop: stop };
        manifest.check_manifest_is_not_lost().await?;
        let is_new = manifest.snapshot().cluster().is_none();
        if is_new && options.access != Access::Create {
            return Err(ManifestError::NoStore { url: store.url().to_owned() });
        }
        if options.access == Access::Read {
            manifest.pipeline.refuse_submissions("this node only reads; send changes to a writer".into());
            return Ok(manifest);
        }
        let options = ManifestOptions { defers_probe: options.defers_probe && !is_new, ..options };
        if !options.defers_probe {
            store.probe(if is_new { ProbeDepth::Thorough } else { ProbeDepth::Brief }).await?;
        }
        committer::start(&manifest.pipeline, manifest.follower.clone(), options);
        forwarder::start(&manifest.pipeline);
        if let Some(state) = missing_checkpoint {
            manifest.pipeline.write_checkpoint(&state);
        }
        if is_new {
            let create = Request::CreateCluster(ClusterId::from_random(store.host().random()));
            let created = manifest.submit_within(CREATE_TIMEOUT, create).await;
            created.map_err(|error| ManifestError::Unusable(format!("cannot create the store: {error}")))?;
        }
        Ok(manifest)
    }

    /// A manifest that only reads, and always has `state`. It lets a reader work on objects that have no chain, such as
    /// those of a backup.
    pub fn frozen(store: Store, state: State) -> Self {
        let pipeline = Pipeline::new(Chain::new(store), state);
        pipeline.refuse_submissions("this state cannot be changed".into());
        let stop = Arc::new(pipeline.background().stop_on_drop());
        Self { follower: Follower::frozen(&pipeline), pipeline, max_inline_bytes: 0, _stop: stop }
    }

    /// Fails if the store has segments but no cluster. A new cluster would take the old one's segments for orphans, and
    /// delete them.
    async fn check_manifest_is_not_lost(&self) -> Result<(), ManifestError> {
        // The chain is read again, because a rival may have just made both the cluster and the segment.
        if self.snapshot().cluster().is_none()
            && let Some(segment) = self.pipeline.chain().find_segment_from_epoch(Epoch::ZERO).await?
            && self.sync().await?.cluster().is_none()
        {
            return Err(ManifestError::Missing { key: "manifest/".into(), proof: format!("{segment} exists") });
        }
        Ok(())
    }

    /// Lets this process take the sequencer's role and forward to the sequencer. `Cluster::join` calls this.
    ///
    /// # Panics
    ///
    /// If it has been called before, on any clone.
    pub fn attach_node(&self, options: AttachOptions) -> NodeHandle {
        self.pipeline.attach_node(options);
        NodeHandle::new(self.pipeline.clone(), self.follower.clone())
    }

    pub fn store(&self) -> &Store {
        self.pipeline.store()
    }

    pub fn host(&self) -> &Host {
        self.pipeline.host()
    }

    pub fn cluster_id(&self) -> ClusterId {
        self.snapshot().cluster().expect("an open manifest has a cluster")
    }

    /// The newest state known here. It may be a second behind the bucket, so it can show that something exists, but not
    /// that something does not.
    pub fn snapshot(&self) -> Arc<State> {
        self.pipeline.snapshot()
    }

    /// The receiver always holds what [`Self::snapshot`] returns.
    pub fn subscribe(&self) -> watch::Receiver<Arc<State>> {
        self.pipeline.subscribe()
    }

    /// Returns a state that holds everything committed, by anyone, before this call. Concurrent calls share their
    /// reads.
    pub async fn sync(&self) -> Result<Arc<State>, ManifestError> {
        self.follower.sync().await
    }

    /// Marks the present moment, for a request that will have to wait behind others.
    pub fn poll_mark(&self) -> PollMark {
        self.follower.arrival()
    }

    /// Returns a state that holds everything committed before `arrival`. This lets the requests that queue on one
    /// connection share a read.
    pub async fn sync_since(&self, arrival: PollMark) -> Result<Arc<State>, ManifestError> {
        self.follower.sync_since(arrival).await
    }

    /// Returns what [`Self::sync_since`] would, if that needs no read.
    pub fn confirmed_since(&self, arrival: PollMark) -> Option<Arc<State>> {
        self.follower.confirmed_since(arrival)
    }

    /// Queues a request that has no records. Submissions land in the order of these calls.
    pub fn submit(&self, request: Request) -> PendingOutcome {
        self.pipeline.submit(request)
    }

    /// Like [`Self::submit`], but the request waits up to about a flush interval to share a commit. Whatever is
    /// submitted next takes it along.
    pub fn submit_deferred(&self, request: Request) -> PendingOutcome {
        match self.store().check_reserve() {
            Ok(()) => self.pipeline.defer(request),
            Err(error) => self.refuse(&error),
        }
    }

    /// Queues a fresh segment, whose bytes are `body`. It keeps its place in each of `groups`.
    pub fn append(&self, segment: SegmentInfo, body: Vec<Bytes>, groups: Vec<OrderingGroup>) -> PendingOutcome {
        let size_bytes = total_bytes(&body);
        // A commit is tried until it lands, so one whose records do not fit would hold up those that free space.
        if let Err(error) = self.store().check_room(size_bytes as u64) {
            groups.iter().for_each(OrderingGroup::mark_failed);
            return self.refuse(&error);
        }
        let state = self.snapshot();
        let is_inline = size_bytes <= self.inline_bytes_on(&self.pipeline.route(&state));
        self.pipeline.pacing().record_flush(state.next_slot());
        self.pipeline.submit_with(Request::AppendSegment(segment), Payload { body, is_inline, ordering_groups: groups })
    }

    /// Fails a request without queueing it, because the store is full.
    fn refuse(&self, error: &StoreError) -> PendingOutcome {
        self.pipeline.report(error);
        PendingOutcome::failed(SubmitError::NotStored(error.to_string()))
    }

    /// Fails the segments in `group` that have not left this process, and all that is queued behind them. Returns
    /// whether there were any.
    pub fn withdraw(&self, group: &OrderingGroup, cause: &str) -> bool {
        self.pipeline.withdraw(group, cause)
    }

    /// The size up to which a segment is inlined in its commit at present.
    pub fn inline_bytes(&self) -> usize {
        self.inline_bytes_on(&self.pipeline.route(&self.snapshot()))
    }

    fn inline_bytes_on(&self, route: &CommitRoute) -> usize {
        match route {
            CommitRoute::Forward(_) => self.max_inline_bytes / FORWARDED_INLINE_DIVISOR,
            _ => self.max_inline_bytes,
        }
    }

    /// Whether commits are shared with other writers, so that segments are best cut at the flush deadline.
    pub fn shares_commits(&self) -> bool {
        match self.pipeline.route(&self.snapshot()) {
            CommitRoute::Forward(_) => true,
            CommitRoute::Sequence => self.pipeline.pacing().is_shared(Instant::now()),
            _ => false,
        }
    }

    /// Waits for the last moment at which a segment still makes the sequencer's next commit. A node that is leaving
    /// does not wait.
    pub async fn wait_for_flush_deadline(&self) {
        let mut wakeups = self.pipeline.wakeups();
        while !self.pipeline.is_leaving() {
            let (has_queued, next_slot) = (self.pipeline.has_queued(), self.snapshot().next_slot());
            match self.pipeline.pacing().next_flush_at(next_slot, has_queued) {
                Some(deadline) if deadline <= Instant::now() => return,
                Some(deadline) => _ = timeout_at(deadline, wakeups.changed()).await,
                None => _ = wakeups.changed().await,
            }
        }
    }

    /// Waits until a new submission would go out at once. Until then, a small segment gains nothing by being cut.
    pub async fn wait_until_ready(&self) {
        self.pipeline.wait_until_ready().await;
    }

    /// Submits a request and waits for its outcome, but no longer than `limit`.
    pub async fn submit_within(&self, limit: Duration, request: Request) -> Result<SubmissionOutcome, SubmitError> {
        self.outcome_within(limit, self.submit(request)).await
    }

    /// Waits for work that needs one or more commits, but no longer than `limit`. After that its outcome is unknown,
    /// since what it has submitted may still land.
    pub async fn outcome_within<T, E: From<SubmitError>>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        timeout(limit, work).await.unwrap_or_else(|_| Err(SubmitError::OutcomeUnknown(self.explain_delay()).into()))
    }

    pub fn commit_counts(&self) -> CommitCounts {
        self.pipeline.activity().counts()
    }

    /// How long the oldest of this process's submissions has been next to land, if there is one.
    pub fn oldest_submission_wait(&self) -> Option<Duration> {
        self.pipeline.first_queued_for()
    }

    /// Says why an outcome is slow to come, as far as is known.
    pub fn explain_delay(&self) -> String {
        match self.pipeline.recent_store_error() {
            Some(error) => format!("the store has not confirmed the commit in time; {error}"),
            None => "the store has not confirmed the commit in time".into(),
        }
    }

    /// Resolves if the chain turns out to be corrupt or too new. Nothing is committed after that.
    pub async fn failed(&self) -> ManifestError {
        let mut failure = self.pipeline.subscribe_to_failure();
        let failure = failure.wait_for(Option::is_some).await.expect("we hold the sender");
        failure.clone().expect("it was waited for")
    }

    /// Lets the checkpoints that are being written finish, and deletes this process's settled inbox objects. The
    /// manifest can still be used.
    pub async fn finish_background_writes(&self) {
        self.pipeline.background().wait_for_writes().await;
        inbox::delete_settled(&self.pipeline);
        self.pipeline.background().wait_for_writes().await;
    }
}

/// Fails if a location without a cluster is a backup or an unfinished restore, so that no log is created in it.
async fn check_is_meant_as_store(store: &Store) -> Result<(), ManifestError> {
    let url = store.url();
    if store.exists(keys::BACKUP_MARKER).await? {
        return Err(ManifestError::Unusable(format!(
            "{url} is a backup, not a store; make a store from it with `siltlog restore --from {url} --store NEW`"
        )));
    }
    if store.exists(keys::RESTORE_MARKER).await? {
        return Err(ManifestError::Unusable(format!(
            "a restore to {url} has not finished; run `siltlog restore` again, which goes on where it stopped"
        )));
    }
    Ok(())
}
