//! One process's part in the chain. Any number of processes may run this on one store. Writers send their submissions to
//! one of their number, the sequencer; whoever cannot, races for the next slot or uses the inbox.

mod audit;
mod committer;
mod courier;
mod follower;
mod guests;
mod head;
mod inbox;
mod peers;
mod queue;
mod rhythm;
mod riders;
mod route;
mod server;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{ClusterId, Decided, Request, SegmentInfo, State};
use siltlog_store::{Access, Host, OpenError, ProbeDepth, Store};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::DropGuard;

pub use self::follower::Arrival;
use self::follower::Follower;
use self::head::Head;
pub use self::peers::{Membership, Network, PeerError};
use self::queue::Cargo;
pub use self::queue::{MAX_INLINE_BYTES, OrderingGroup};
pub use self::rhythm::echo;
use self::route::Route;
use crate::chain::Chain;
use crate::{ManifestError, SubmitError};

/// A process's handle on the log. Dropping the last clone stops its tasks.
#[derive(Clone)]
pub struct Manifest {
    head: Arc<Head>,
    follower: Follower,
    ride_bytes: usize,
    _stop: Arc<DropGuard>,
}

#[derive(Debug, Clone, Copy)]
pub struct ManifestOptions {
    pub access: Access,
    /// The least number of commits between checkpoints.
    pub volume_commits: u64,
    /// Holds for the commits that this process makes.
    pub max_producers: u64,
    /// Puts the probe off until the first commit, for a process that may well find nothing to write.
    pub probes_late: bool,
    /// A larger segment is uploaded as an object. At most [`RIDE_BYTES`].
    pub inline_bytes: usize,
}

/// What became of the commits that a process has sent.
#[derive(Debug, Default, Clone, Copy)]
pub struct Commits {
    pub won: u64,
    /// Another process had taken their slots.
    pub lost: u64,
}

/// A submission's outcome, once the chain shows it. Dropping this does not withdraw the submission.
pub struct Pending(oneshot::Receiver<Result<Decided, SubmitError>>);

/// A segment that is forwarded rides only up to this fraction of the usual size: above that, a PUT costs less than
/// crossing zones.
const FORWARDED_RIDE_DIVISOR: usize = 8;
const CREATE_TIMEOUT: Duration = Duration::from_secs(60);

impl ManifestOptions {
    pub const VOLUME_COMMITS: u64 = 1000;

    pub fn new(access: Access) -> Self {
        Self {
            access,
            volume_commits: Self::VOLUME_COMMITS,
            max_producers: siltlog_metadata::MAX_PRODUCERS,
            probes_late: false,
            inline_bytes: MAX_INLINE_BYTES,
        }
    }
}

impl Manifest {
    /// Reads the chain to its head. Before any write, tests that the store has put-if-absent.
    pub async fn open(store: Store, options: ManifestOptions) -> Result<Self, ManifestError> {
        let chain = Chain::new(store.clone());
        let checkpoint = chain.newest_checkpoint(0).await.map_err(|error| match error {
            // This is the first request, and so where a wrong URL, endpoint or key shows.
            ManifestError::Store(error) => {
                OpenError::Unusable { url: store.url().into(), cause: error.to_string() }.into()
            }
            error => error,
        })?;
        let head = Head::new(chain, checkpoint.unwrap_or_default());
        let stop = Arc::new(head.stop.clone().drop_guard());
        let (follower, unsaved) = Follower::start(head.clone()).await?;
        let manifest = Self { head, follower, ride_bytes: options.inline_bytes.min(MAX_INLINE_BYTES), _stop: stop };
        // A new cluster would take the old one's segments for orphans, and delete them. A rival may have just made both.
        if manifest.snapshot().cluster().is_none()
            && let Some(segment) = manifest.head.chain.segment_from(0).await?
            && manifest.sync().await?.cluster().is_none()
        {
            return Err(ManifestError::Missing { key: "manifest/".into(), proof: format!("{segment} exists") });
        }
        let is_new = manifest.snapshot().cluster().is_none();
        if is_new && options.access != Access::Create {
            return Err(ManifestError::NoStore { url: store.url().to_owned() });
        }
        if options.access == Access::Read {
            manifest.head.queue.lock().stop("this node only reads; send changes to a writer".into());
            return Ok(manifest);
        }
        let options = ManifestOptions { probes_late: options.probes_late && !is_new, ..options };
        if !options.probes_late {
            store.probe(if is_new { ProbeDepth::Thorough } else { ProbeDepth::Brief }).await?;
        }
        committer::start(&manifest.head, manifest.follower.clone(), options);
        manifest.head.spawn(courier::run(manifest.head.clone()));
        if let Some(state) = unsaved {
            manifest.head.write_checkpoint(&state);
        }
        if is_new {
            let created = manifest.submit(Request::CreateCluster(ClusterId::from_random(store.host().random())));
            let created = manifest.within(CREATE_TIMEOUT, created).await;
            created.map_err(|error| ManifestError::Unusable(format!("cannot create the store: {error}")))?;
        }
        Ok(manifest)
    }

    pub fn store(&self) -> &Store {
        self.head.chain.store()
    }

    pub fn host(&self) -> &Host {
        self.store().host()
    }

    pub fn cluster(&self) -> ClusterId {
        self.snapshot().cluster().expect("an open manifest has a cluster")
    }

    /// The newest state known here. It may be a second behind the bucket: good for what exists, not for what does not.
    pub fn snapshot(&self) -> Arc<State> {
        self.head.snapshot()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<State>> {
        self.head.state.subscribe()
    }

    /// A state that holds everything committed, by anyone, before this call. Concurrent calls share their reads.
    pub async fn sync(&self) -> Result<Arc<State>, ManifestError> {
        self.follower.sync().await
    }

    /// Marks the present moment, for a request that will have to wait its turn.
    pub fn arrival(&self) -> Arrival {
        self.follower.arrival()
    }

    /// A state that holds everything committed before `arrival`. Requests that queue on one connection so share a read.
    pub async fn sync_since(&self, arrival: Arrival) -> Result<Arc<State>, ManifestError> {
        self.follower.sync_since(arrival).await
    }

    /// What [`Self::sync_since`] gives, if that needs no read.
    pub fn confirmed_since(&self, arrival: Arrival) -> Option<Arc<State>> {
        self.follower.confirmed_since(arrival)
    }

    /// Queues a request that has no records. Submissions land in the order of these calls.
    pub fn submit(&self, request: Request) -> Pending {
        self.head.submit(request)
    }

    /// As [`Self::submit`], but it waits up to about a flush interval to share a commit. Whatever is submitted next takes
    /// it along.
    pub fn submit_deferred(&self, request: Request) -> Pending {
        match self.store().check_reserve() {
            Ok(()) => riders::ride(&self.head, request),
            Err(error) => self.refuse(&error),
        }
    }

    /// The outcome of a request that is not queued, because the store is full.
    fn refuse(&self, error: &siltlog_store::StoreError) -> Pending {
        self.head.report(error);
        let (reply, outcome) = oneshot::channel();
        let _ = reply.send(Err(SubmitError::NotStored(error.to_string())));
        Pending(outcome)
    }

    /// Queues a fresh segment, whose bytes are `body`, on behalf of `lines`.
    pub fn append(&self, segment: SegmentInfo, body: Vec<Bytes>, lines: Vec<OrderingGroup>) -> Pending {
        // A commit is tried until it lands, so one whose records do not fit would hold up those that free space.
        if let Err(error) = self.store().check_room(queue::size_bytes(&body) as u64) {
            lines.iter().for_each(OrderingGroup::break_off);
            return self.refuse(&error);
        }
        let state = self.snapshot();
        let rides = queue::size_bytes(&body) <= self.ride_bytes_by(&self.head.route(&state));
        self.head.rhythm.lock().flushed_before = Some(state.next_slot());
        self.head.enqueue(Request::Append(segment), Cargo { body, rides, lines })
    }

    /// Fails the segments on `line` that have not left this process, and all that is queued behind them. Returns whether
    /// there were any.
    pub fn withdraw(&self, line: &OrderingGroup, cause: &str) -> bool {
        let is_withdrawn = self.head.queue.lock().withdraw(line, cause);
        self.head.stir();
        is_withdrawn
    }

    /// The size up to which a segment rides inside its commit.
    pub fn inline_bytes(&self) -> usize {
        self.ride_bytes_by(&self.head.route(&self.snapshot()))
    }

    fn ride_bytes_by(&self, route: &Route) -> usize {
        if matches!(route, Route::Forward(_)) { self.ride_bytes / FORWARDED_RIDE_DIVISOR } else { self.ride_bytes }
    }

    /// Whether commits are shared with other writers, so that segments are best cut on the [`Self::beat`].
    pub fn shares_commits(&self) -> bool {
        match self.head.route(&self.snapshot()) {
            Route::Forward(_) => true,
            Route::Sequence => self.head.rhythm.lock().has_company(),
            _ => false,
        }
    }

    /// Waits for the last moment at which a segment still makes the sequencer's next commit.
    pub async fn flush_deadline(&self) {
        let mut stirred = self.head.stirred.subscribe();
        while !self.head.is_leaving() {
            let (is_idle, next_slot) = (self.head.queue.lock().is_empty(), self.snapshot().next_slot());
            let beat_at = {
                let rhythm = self.head.rhythm.lock();
                (is_idle || rhythm.flushed_before != Some(next_slot)).then_some(rhythm.beat_at)
            };
            match beat_at {
                Some(beat_at) if beat_at <= tokio::time::Instant::now() => return,
                Some(beat_at) => _ = tokio::time::timeout_at(beat_at, stirred.changed()).await,
                None => _ = stirred.changed().await,
            }
        }
    }

    /// Waits until a new submission would go out at once. Until then, a small segment gains nothing by being cut.
    pub async fn free(&self) {
        let _ = self.head.is_free.subscribe().wait_for(|is_free| *is_free).await;
    }

    /// Waits for an outcome, but no longer than `patience`.
    pub async fn within(&self, patience: Duration, pending: Pending) -> Result<Decided, SubmitError> {
        let outcome = tokio::time::timeout(patience, pending).await;
        outcome.unwrap_or_else(|_| Err(SubmitError::OutcomeUnknown(self.explain_delay())))
    }

    pub fn commits(&self) -> Commits {
        *self.head.commits.lock()
    }

    /// How long the oldest of this process's submissions has been next to land, if there is one.
    pub fn waited(&self) -> Option<Duration> {
        self.head.queue.lock().stood()
    }

    /// Why an outcome is slow to come, as far as is known.
    pub fn explain_delay(&self) -> String {
        match self.head.trouble() {
            Some(error) => format!("the store has not confirmed the commit in time; {error}"),
            None => "the store has not confirmed the commit in time".into(),
        }
    }

    /// Resolves if the chain turns out to be corrupt or too new. Nothing is committed after that.
    pub async fn failed(&self) -> ManifestError {
        let mut failure = self.head.failure.subscribe();
        let failure = failure.wait_for(Option::is_some).await.expect("we hold the sender");
        failure.clone().expect("it was waited for")
    }

    /// Lets checkpoints that are being written finish, and tidies the inbox. The manifest can still be used.
    pub async fn close(&self) {
        self.head.chores.close();
        self.head.chores.wait().await;
        inbox::withdraw(&self.head);
        self.head.chores.wait().await;
    }
}

impl Future for Pending {
    type Output = Result<Decided, SubmitError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(SubmitError::OutcomeUnknown("the node is stopping".into()));
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}
