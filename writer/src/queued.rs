//! Waits for an append's outcome, and withdraws the append when its producer is about to give up on it.
//!
//! A producer that hears nothing sends its batches again, and in the end reports them as failed. If every attempt stayed
//! queued through an outage, all of them would be stored afterwards. Only a batch that has gone into a commit, or to
//! the sequencer, cannot be withdrawn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use siltlog_manifest::{OrderingGroup, SubmitError};
use siltlog_metadata::BatchOutcome;
use tokio::time::{Instant, sleep, timeout};

use crate::Writer;
use crate::batcher::Outcomes;
use crate::window::Window;

/// An append that the batcher has taken.
pub(crate) struct Queued {
    writer: Writer,
    origin: Arc<Origin>,
    outcomes: Outcomes,
    queued_at: Instant,
    /// How long it may stay queued while the writer is stalled. It is `None` if its producer would not send it again.
    max_wait: Option<Duration>,
}

/// What the appends of one stream share.
#[derive(Default)]
pub(crate) struct Origin {
    pub line: OrderingGroup,
    pub window: Window,
    /// The stream has been dropped, as when its client has hung up.
    pub is_closed: AtomicBool,
}

/// Once a stall has lasted this long, appends no longer wait for its end. A producer's delivery timeout can pass while
/// a request is waiting, and the record must not be stored after the producer has reported it as failed.
const LONG_STALL: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl Queued {
    pub fn new(writer: Writer, origin: Arc<Origin>, outcomes: Outcomes, max_wait: Option<Duration>) -> Self {
        Self { writer, origin, outcomes, queued_at: Instant::now(), max_wait }
    }

    /// When `give_up` resolves, the append is withdrawn if it still can be, and otherwise its outcome is unknown.
    pub async fn outcomes(mut self, give_up: impl Future) -> Result<Vec<BatchOutcome>, SubmitError> {
        let mut give_up = std::pin::pin!(give_up);
        let decided = loop {
            tokio::select! {
                biased;
                decided = &mut self.outcomes => break Some(decided),
                _ = &mut give_up => match self.withdraw() {
                    // The refusal comes through another task, and only the appends behind this one may have got one.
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
        self.max_wait = None;
        match decided {
            Some(decided) => {
                decided.unwrap_or_else(|_| Err(SubmitError::OutcomeUnknown("the node is stopping".into())))
            }
            None => Err(SubmitError::OutcomeUnknown(self.writer.manifest.explain_delay())),
        }
    }

    fn is_overdue(&self) -> bool {
        self.max_wait.zip(self.writer.batcher.stalled_for()).is_some_and(|(max_wait, stall)| {
            self.origin.is_closed.load(Relaxed)
                || self.queued_at.elapsed() >= max_wait
                || stall >= max_wait.max(LONG_STALL)
        })
    }

    /// Withdraws all that it can of the stream's appends, since none may overtake a resend. Returns whether there was any.
    fn withdraw(&self) -> bool {
        let (line, cause) = (&self.origin.line, self.writer.manifest.explain_delay());
        self.writer.batcher.withdraw(line, &cause) | self.writer.manifest.withdraw(line, &cause)
    }
}

impl Drop for Queued {
    /// A producer that has hung up during a stall is going to send the append again.
    fn drop(&mut self) {
        if self.max_wait.is_some() && self.writer.batcher.stalled_for().is_some() {
            self.withdraw();
        }
    }
}
