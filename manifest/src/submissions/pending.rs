//! The channel by which a submitter learns its submission's outcome.

use std::pin::Pin;
use std::task::{Context, Poll};

use siltlog_metadata::SubmissionOutcome;
use tokio::sync::oneshot;

use crate::error::SubmitError;

/// Resolves to a submission's outcome, once the chain shows it. Dropping this does not withdraw the submission.
pub struct PendingOutcome(oneshot::Receiver<Result<SubmissionOutcome, SubmitError>>);

/// The end of the channel that stays with the submission.
pub(crate) type Reply = oneshot::Sender<Result<SubmissionOutcome, SubmitError>>;

impl PendingOutcome {
    pub(crate) fn channel() -> (Reply, Self) {
        let (reply, outcome) = oneshot::channel();
        (reply, Self(outcome))
    }

    pub(crate) fn failed(error: SubmitError) -> Self {
        let (reply, pending) = Self::channel();
        let _ = reply.send(Err(error));
        pending
    }
}

impl Future for PendingOutcome {
    type Output = Result<SubmissionOutcome, SubmitError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(SubmitError::OutcomeUnknown("the node is stopping".into()));
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}
