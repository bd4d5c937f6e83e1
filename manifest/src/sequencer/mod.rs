//! One process's part in the chain. Any number of processes may run this on one store; they race for each slot.

mod committer;
mod follower;
mod head;
mod queue;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use siltlog_store::{Access, Host, OpenError, ProbeDepth, Store};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::DropGuard;

pub use self::follower::Arrival;
use self::follower::Follower;
use self::head::Head;
pub use self::queue::{Line, RIDE_BYTES};
use crate::chain::Chain;
use crate::state::fact::Decided;
use crate::state::{Request, SegmentInfo, State};
use crate::{ClusterId, ManifestError, SubmitError};

/// A process's handle on the log. Dropping the last clone stops its tasks.
#[derive(Clone)]
pub struct Manifest {
    head: Arc<Head>,
    follower: Follower,
    _stop: Arc<DropGuard>,
}

#[derive(Debug, Clone, Copy)]
pub struct ManifestOptions {
    pub access: Access,
    /// The least number of commits between checkpoints.
    pub volume_commits: u64,
    /// Puts the probe off until the first commit, for a process that may well find nothing to write.
    pub probes_late: bool,
}

/// A submission's outcome, once the chain shows it. Dropping this does not withdraw the submission.
pub struct Pending(oneshot::Receiver<Result<Decided, SubmitError>>);

const CREATE_PATIENCE: Duration = Duration::from_secs(60);

impl ManifestOptions {
    pub const VOLUME_COMMITS: u64 = 1000;

    pub fn new(access: Access) -> Self {
        Self { access, volume_commits: Self::VOLUME_COMMITS, probes_late: false }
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
        let manifest = Self { head, follower, _stop: stop };
        // A new cluster would take the old one's segments for orphans, and delete them. A rival may have just made both.
        if manifest.snapshot().cluster().is_none()
            && let Some(segment) = manifest.head.chain.segment_from(0).await?
            && manifest.sync().await?.cluster().is_none()
        {
            return Err(ManifestError::Missing { key: "manifest/".into(), proof: format!("{segment} exists") });
        }
        let is_new = manifest.snapshot().cluster().is_none();
        if is_new && options.access != Access::Create {
            return Err(OpenError::NoStore(store.url().to_owned()).into());
        }
        if options.access == Access::Read {
            manifest.head.queue.lock().stop("the store was opened for reading only".into());
            return Ok(manifest);
        }
        let options = ManifestOptions { probes_late: options.probes_late && !is_new, ..options };
        if !options.probes_late {
            store.probe(if is_new { ProbeDepth::Thorough } else { ProbeDepth::Brief }).await?;
        }
        committer::start(&manifest.head, manifest.follower.clone(), options);
        if let Some(state) = unsaved {
            manifest.head.write_checkpoint(&state);
        }
        if is_new {
            let created = manifest.submit(Request::CreateCluster(ClusterId::random(store.host())));
            let created = manifest.within(CREATE_PATIENCE, created).await;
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

    /// Queues a request that has no records. Submissions land in the order of these calls.
    pub fn submit(&self, request: Request) -> Pending {
        self.enqueue(request, Vec::new(), Vec::new())
    }

    /// Queues a fresh segment, whose bytes are `body`, on behalf of `lines`.
    pub fn append(&self, segment: SegmentInfo, body: Vec<Bytes>, lines: Vec<Line>) -> Pending {
        self.enqueue(Request::Append(segment), body, lines)
    }

    fn enqueue(&self, request: Request, body: Vec<Bytes>, lines: Vec<Line>) -> Pending {
        let (reply, outcome) = oneshot::channel();
        let mut queue = self.head.queue.lock();
        if let Some(upload) = queue.push(&self.snapshot(), request, body, lines, reply) {
            self.head.upload(upload);
        }
        self.head.is_free.send_replace(queue.is_stopped());
        self.head.work.notify_one();
        Pending(outcome)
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

    /// Lets checkpoints that are being written finish. The manifest can still be used.
    pub async fn close(&self) {
        self.head.checkpoints.close();
        self.head.checkpoints.wait().await;
    }
}

impl Future for Pending {
    type Output = Result<Decided, SubmitError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(SubmitError::OutcomeUnknown("the node is stopping".into()));
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}
