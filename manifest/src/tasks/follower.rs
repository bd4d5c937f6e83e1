//! Keeps the process at the head of the chain, by polling the bucket.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_metadata::{Slot, State};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::chain::keys;
use crate::error::ManifestError;
use crate::pipeline::Pipeline;

/// Each poll is two reads, so an idle process costs about $2 a month on S3.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// The longest interval after a commit that came by a quicker way. It is a little over a second, since one commit a
/// second is a common pace, and a poll that meets a commit on its way is wasted.
const UPDATED_INTERVAL: Duration = Duration::from_millis(1250);
/// The interval while other processes are committing and there is no feed. It doubles each time that nothing is new.
const BUSY_INTERVAL: Duration = Duration::from_millis(20);
/// The most slots that are read between two checks of the `retired` marker.
const MAX_SLOTS_PER_READ: u64 = 1024;

type Waiter = oneshot::Sender<Result<(), ManifestError>>;

/// Asks the follower's task to poll the bucket now.
#[derive(Clone)]
pub(crate) struct Follower {
    state: watch::Receiver<Arc<State>>,
    failure: watch::Receiver<Option<ManifestError>>,
    /// This queue holds one entry for each task that is waiting, so the limits on its callers bound it too.
    waiters: mpsc::UnboundedSender<Waiter>,
    polls: Arc<PollNumbers>,
}

/// The follower's polls of the bucket, numbered from 1.
#[derive(Default)]
struct PollNumbers {
    last_begun: AtomicU64,
    last_succeeded: AtomicU64,
}

/// When a request arrived, given as the last poll that had begun by then. Any later poll is fresh enough to answer it.
#[derive(Debug, Clone, Copy)]
pub struct PollMark(u64);

impl Follower {
    /// Reads the chain to its head, then keeps following it. Also returns the state at the end of the last volume
    /// that has no checkpoint.
    pub async fn start(pipeline: Arc<Pipeline>) -> Result<(Self, Option<Arc<State>>), ManifestError> {
        let listed = pipeline.chain().last_listed(pipeline.snapshot().next_slot().volume).await?;
        let volume_end = catch_up(&pipeline, listed).await?;
        // A listed commit was written after all those before it. So an empty slot at or below it is damage, not the
        // head.
        let next_slot = pipeline.snapshot().next_slot();
        if let Some(listed) = listed.filter(|listed| *listed >= next_slot) {
            return Err(ManifestError::Missing {
                key: keys::commit(next_slot),
                proof: format!("{} exists", keys::commit(listed)),
            });
        }
        let (waiters, requests) = mpsc::unbounded_channel();
        let polls = Arc::<PollNumbers>::default();
        pipeline.background().spawn(follow_forever(pipeline.clone(), polls.clone(), requests));
        Ok((Self { state: pipeline.subscribe(), failure: pipeline.subscribe_to_failure(), waiters, polls }, volume_end))
    }

    /// A follower that never reads the bucket, and takes the pipeline's state for the head.
    pub fn frozen(pipeline: &Pipeline) -> Self {
        let (waiters, mut requests) = mpsc::unbounded_channel::<Waiter>();
        pipeline.background().spawn(async move {
            while let Some(waiter) = requests.recv().await {
                drop(waiter.send(Ok(())));
            }
        });
        Self { state: pipeline.subscribe(), failure: pipeline.subscribe_to_failure(), waiters, polls: Arc::default() }
    }

    pub fn arrival(&self) -> PollMark {
        PollMark(self.polls.last_begun.load(SeqCst))
    }

    /// Returns the state if a poll that began after `arrival` has succeeded.
    pub fn confirmed_since(&self, arrival: PollMark) -> Option<Arc<State>> {
        (self.polls.last_succeeded.load(SeqCst) > arrival.0).then(|| self.state.borrow().clone())
    }

    pub async fn sync_since(&self, arrival: PollMark) -> Result<Arc<State>, ManifestError> {
        if let Some(state) = self.confirmed_since(arrival) { Ok(state) } else { self.sync().await }
    }

    /// Returns the state after a poll that begins after this call.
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

async fn follow_forever(
    pipeline: Arc<Pipeline>,
    polls: Arc<PollNumbers>,
    mut requests: mpsc::UnboundedReceiver<Waiter>,
) {
    let activity = pipeline.activity();
    let (mut interval, mut current_at) = (IDLE_INTERVAL, Instant::now());
    loop {
        // Only those who asked before the read begins may share it.
        let mut waiters = Vec::new();
        match timeout_at(current_at + interval, requests.recv_many(&mut waiters, usize::MAX)).await {
            Ok(0) => return,
            Ok(_) => {}
            Err(_) => {
                if let Some(updated_at) = activity.last_update_at().filter(|at| *at > current_at) {
                    (current_at, interval) = (updated_at, (interval * 2).min(UPDATED_INTERVAL));
                    continue;
                }
            }
        }
        let (slot_before, began_at) = (pipeline.snapshot().next_slot(), Instant::now());
        let poll = polls.last_begun.fetch_add(1, SeqCst) + 1;
        let outcome = catch_up(&pipeline, None).await.map(drop);
        current_at = Instant::now();
        let has_quicker_way = activity.was_fed_within(current_at, IDLE_INTERVAL / 2)
            || activity.last_update_at().is_some_and(|at| at > began_at);
        if pipeline.snapshot().next_slot() > slot_before && !has_quicker_way {
            interval = BUSY_INTERVAL;
        } else if waiters.is_empty() {
            interval = (interval * 2).min(IDLE_INTERVAL);
        }
        match &outcome {
            Ok(()) => polls.last_succeeded.store(poll, SeqCst),
            Err(ManifestError::Store(error)) => pipeline.report(error),
            Err(error) => pipeline.fail(error.clone()),
        }
        waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
    }
}

/// Reads on until a slot is empty; `expected` is a hint of how far that is. Returns the state at the last end of a
/// volume that it read through.
async fn catch_up(pipeline: &Arc<Pipeline>, expected: Option<Slot>) -> Result<Option<Arc<State>>, ManifestError> {
    let chain = pipeline.chain();
    let mut volume_end = None;
    let mut stride = 1;
    loop {
        let from = pipeline.snapshot().next_slot();
        let count = match expected.filter(|expected| *expected >= from) {
            Some(expected) if expected.volume == from.volume => expected.index - from.index + 2,
            Some(_) => MAX_SLOTS_PER_READ,
            None => stride,
        };
        let read = chain.read_consecutive(from, count.min(MAX_SLOTS_PER_READ)).await;
        // This check comes after the reads, never beside them. The marker is written before any commit is deleted, so
        // only its absence now shows that the slots held what they have always held.
        if chain.is_retired(from.volume).await? && Guard::FollowerChecksRetired.is_on() {
            pipeline.skip_to(chain.checkpoint_past(from.volume).await?);
            volume_end = None;
            continue;
        }
        if let Some(last) = read.commits.last() {
            // On a directory, a commit can be read before it is durable.
            chain.store().ensure_durable(&keys::commit(last.commit.slot)).await?;
            pipeline.publish(&read.commits, None)?;
            if last.commit.closes_volume {
                volume_end = Some(pipeline.snapshot()).filter(|state| state.last_commit() == last.commit.id);
            }
        }
        if read.reached_head? {
            return Ok(volume_end);
        }
        stride = (stride * 2).min(MAX_SLOTS_PER_READ);
    }
}
