//! Waits for an append's outcome, and withdraws the append when its producer is about to give up on it.
//!
//! A producer that hears nothing sends its batches again, and in the end reports them as failed. If every attempt
//! stayed queued through an outage, all of them would be stored afterwards. Only a batch that has gone into a commit,
//! or to the sequencer, cannot be withdrawn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use siltlog_manifest::{OrderingGroup, SubmitError};
use siltlog_metadata::BatchOutcome;
use siltlog_store::Grant;
use tokio::time::{Instant, sleep, timeout};

use crate::flush::{AdmittedBatch, OutcomeReceiver};
use crate::window::InFlightWindow;
use crate::{DatedIdempotencyKey, Writer};

/// An append that the cutter has taken, and that has no outcome yet.
pub(crate) struct AppendWaiter {
    writer: Writer,
    stream: Arc<StreamShared>,
    outcomes: OutcomeReceiver,
    queued_at: Instant,
    /// How long the append may stay queued while the writer is stalled. It is `None` if the producer would not send it
    /// again.
    max_wait: Option<Duration>,
}

/// What the appends of one stream share.
#[derive(Default)]
pub(crate) struct StreamShared {
    /// Keeps the stream's appends in order. Once one of them fails, the group is broken and all later ones fail too.
    pub ordering_group: OrderingGroup,
    pub window: InFlightWindow,
    /// Whether the stream has been dropped, as when its client has hung up.
    pub is_closed: AtomicBool,
}

/// Once a stall has lasted this long, appends no longer wait for its end. A producer's delivery timeout can pass while
/// a request is waiting, and the record must not be stored after the producer has reported it as failed.
const LONG_STALL: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl AppendWaiter {
    /// Adds `batches` to the writer's open segment. `memory` is held until they have an outcome.
    pub fn enqueue(
        writer: &Writer,
        stream: Arc<StreamShared>,
        batches: Vec<AdmittedBatch>,
        idempotency_key: Option<DatedIdempotencyKey>,
        memory: Grant,
        max_wait: Option<Duration>,
    ) -> Self {
        let outcomes = writer.cutter.push(batches, idempotency_key, &stream, memory);
        Self { writer: writer.clone(), stream, outcomes, queued_at: Instant::now(), max_wait }
    }

    /// Waits for the outcome of each batch. When `give_up` resolves, the append is withdrawn if it still can be, and
    /// otherwise its outcome is unknown.
    pub async fn outcomes(mut self, give_up: impl Future) -> Result<Vec<BatchOutcome>, SubmitError> {
        let mut give_up = std::pin::pin!(give_up);
        // In a long stall the producer may give up before the first check below, and the stall may end before it too.
        if self.is_overdue() {
            self.withdraw();
        }
        let decided = loop {
            tokio::select! {
                biased;
                decided = &mut self.outcomes => break Some(decided),
                _ = &mut give_up => match self.withdraw() {
                    // The failure of a withdrawn append arrives through another task. The wait is bounded, because it
                    // may be that only the appends behind this one were withdrawn.
                    true => break timeout(CHECK_INTERVAL, &mut self.outcomes).await.ok(),
                    false => break None,
                },
                () = sleep(CHECK_INTERVAL), if self.max_wait.is_some() => {
                    if self.is_overdue() {
                        self.withdraw();
                    }
                }
            }
        };
        // The wait is over, so dropping `self` must withdraw nothing more.
        self.max_wait = None;
        match decided {
            Some(decided) => {
                decided.unwrap_or_else(|_| Err(SubmitError::OutcomeUnknown("the node is stopping".into())))
            }
            None => Err(SubmitError::OutcomeUnknown(self.writer.manifest.explain_delay())),
        }
    }

    /// Whether the writer is stalled and the producer has given up on this append, or soon will.
    fn is_overdue(&self) -> bool {
        self.max_wait.zip(self.writer.cutter.stalled_for()).is_some_and(|(max_wait, stall)| {
            self.stream.is_closed.load(Relaxed)
                || self.queued_at.elapsed() >= max_wait
                || stall >= max_wait.max(LONG_STALL)
        })
    }

    /// Withdraws as many of the stream's appends as it can, since none may overtake a resend. Returns whether there
    /// were any.
    fn withdraw(&self) -> bool {
        let (ordering_group, cause) = (&self.stream.ordering_group, self.writer.manifest.explain_delay());
        self.writer.cutter.withdraw(ordering_group, &cause) | self.writer.manifest.withdraw(ordering_group, &cause)
    }
}

impl Drop for AppendWaiter {
    /// A producer that has hung up during a stall is going to send the append again, so this copy is withdrawn.
    fn drop(&mut self) {
        if self.max_wait.is_some() && self.writer.cutter.stalled_for().is_some() {
            self.withdraw();
        }
    }
}
