//! Keeps the process at the head of the chain.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_metadata::{Slot, State};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use super::head::Head;
use crate::ManifestError;
use crate::chain::keys;

/// Two reads each time: about $2 a month on S3.
const IDLE_POLL: Duration = Duration::from_secs(1);
/// After a commit that came by a quicker way. A little longer, since one commit a second is a common pace, and a look
/// that meets a commit on its way is wasted.
const HEARD_POLL: Duration = Duration::from_millis(1250);
/// While other processes are committing, and there is no feed. The pause doubles each time that nothing is new.
const BUSY_POLL: Duration = Duration::from_millis(20);
const LONGEST_RUN: u64 = 1024;

type Waiter = oneshot::Sender<Result<(), ManifestError>>;

/// Asks the follower to look at the bucket now. A server's head holds one, so it must not hold the head.
#[derive(Clone)]
pub(super) struct Follower {
    state: watch::Receiver<Arc<State>>,
    failure: watch::Receiver<Option<ManifestError>>,
    /// Holds one entry for each task that is waiting, so its callers' limits are its own.
    waiters: mpsc::UnboundedSender<Waiter>,
    looks: Arc<Looks>,
}

/// The follower's looks at the bucket, numbered from 1.
#[derive(Default)]
struct Looks {
    last_begun: AtomicU64,
    last_succeeded: AtomicU64,
}

/// When a request arrived, as the last look that had begun by then. Any later look is fresh enough to answer it.
#[derive(Debug, Clone, Copy)]
pub struct Arrival(u64);

impl Follower {
    /// Reads the chain to its head, then keeps following it. Also returns the state at the end of the last volume
    /// that has no checkpoint.
    pub async fn start(head: Arc<Head>) -> Result<(Self, Option<Arc<State>>), ManifestError> {
        let listed = head.chain.last_listed(head.snapshot().next_slot().volume).await?;
        let closed = catch_up(&head, listed).await?;
        // Whatever was listed came after everything before it, so a slot that was empty later is no head.
        let next_slot = head.snapshot().next_slot();
        if let Some(listed) = listed.filter(|listed| *listed >= next_slot) {
            return Err(ManifestError::Missing {
                key: keys::commit(next_slot),
                proof: format!("{} exists", keys::commit(listed)),
            });
        }
        let (waiters, requests) = mpsc::unbounded_channel();
        let looks = Arc::<Looks>::default();
        head.spawn(follow(head.clone(), looks.clone(), requests));
        Ok((Self { state: head.state.subscribe(), failure: head.failure.subscribe(), waiters, looks }, closed))
    }

    pub fn arrival(&self) -> Arrival {
        Arrival(self.looks.last_begun.load(SeqCst))
    }

    pub fn confirmed_since(&self, arrival: Arrival) -> Option<Arc<State>> {
        (self.looks.last_succeeded.load(SeqCst) > arrival.0).then(|| self.state.borrow().clone())
    }

    pub async fn sync_since(&self, arrival: Arrival) -> Result<Arc<State>, ManifestError> {
        if let Some(state) = self.confirmed_since(arrival) { Ok(state) } else { self.sync().await }
    }

    pub async fn sync(&self) -> Result<Arc<State>, ManifestError> {
        let (waiter, answer) = oneshot::channel();
        // If the follower has stopped, the waiter is dropped, which is handled below.
        let _ = self.waiters.send(waiter);
        let stopped =
            || self.failure.borrow().clone().unwrap_or(ManifestError::Unusable("the node is stopping".into()));
        answer.await.unwrap_or_else(|_| Err(stopped()))?;
        Ok(self.state.borrow().clone())
    }
}

async fn follow(head: Arc<Head>, looks: Arc<Looks>, mut requests: mpsc::UnboundedReceiver<Waiter>) {
    let mut pause = IDLE_POLL;
    let mut looked_at = Instant::now();
    loop {
        // Only those who asked before the read begins may share it.
        let mut waiters = Vec::new();
        match tokio::time::timeout_at(looked_at + pause, requests.recv_many(&mut waiters, usize::MAX)).await {
            Ok(0) => return,
            Ok(_) => {}
            Err(_) => {
                if let Some(heard_at) = heard_at(&head).filter(|heard_at| *heard_at > looked_at) {
                    (looked_at, pause) = (heard_at, (pause * 2).min(HEARD_POLL));
                    continue;
                }
            }
        }
        let (before, began_at) = (head.snapshot().next_slot(), Instant::now());
        let look = looks.last_begun.fetch_add(1, SeqCst) + 1;
        let outcome = catch_up(&head, None).await.map(drop);
        looked_at = Instant::now();
        let is_fed = head.rhythm.lock().fed_at.is_some_and(|at| at.elapsed() < IDLE_POLL / 2);
        let has_heard = is_fed || heard_at(&head).is_some_and(|at| at > began_at);
        if head.snapshot().next_slot() > before && !has_heard {
            pause = BUSY_POLL;
        } else if waiters.is_empty() {
            pause = (pause * 2).min(IDLE_POLL);
        }
        match &outcome {
            Ok(()) => looks.last_succeeded.store(look, SeqCst),
            Err(ManifestError::Store(error)) => head.report(error),
            Err(error) => head.fail(error.clone()),
        }
        waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
    }
}

/// When a commit last came by a quicker way than a look at the bucket. Sending one counts: losing its race brings a look.
fn heard_at(head: &Head) -> Option<Instant> {
    let rhythm = head.rhythm.lock();
    rhythm.won_at.max(rhythm.fed_at).max(rhythm.sent_at)
}

/// Reads on until a slot is empty; `expected` is a hint of how far that is. Returns the state at the last end of a
/// volume that it read through.
async fn catch_up(head: &Arc<Head>, expected: Option<Slot>) -> Result<Option<Arc<State>>, ManifestError> {
    let mut closed = None;
    let mut stride = 1;
    loop {
        let from = head.snapshot().next_slot();
        let count = match expected.filter(|expected| *expected >= from) {
            Some(expected) if expected.volume == from.volume => expected.index - from.index + 2,
            Some(_) => LONGEST_RUN,
            None => stride,
        };
        let run = head.chain.read_run(from, count.min(LONGEST_RUN)).await;
        // After the reads, never beside them: the marker is written before any commit is deleted, so only its absence
        // now shows that the slots held what they have always held.
        if head.chain.is_retired(from.volume).await? && Guard::FollowerChecksMarker.is_on() {
            head.skip_to(head.chain.checkpoint_past(from.volume).await?);
            closed = None;
            continue;
        }
        if let Some(last) = run.links.last() {
            head.chain.store().settle(&keys::commit(last.commit.slot)).await?;
            head.publish(&run.links, None)?;
            if last.commit.closes_volume {
                closed = Some(head.snapshot()).filter(|state| state.last_commit() == last.commit.id);
            }
        }
        if run.reached_head? {
            return Ok(closed);
        }
        stride = (stride * 2).min(LONGEST_RUN);
    }
}
