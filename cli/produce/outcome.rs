//! Works out which records were stored, from the receipts of their chunks.

use siltlog_writer::{AppendError, PendingAppend};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::chunks::InputSpan;
use super::input::InputPosition;
use crate::store::COMMAND_TIMEOUT;
use crate::terminal::count;

/// How much of the input was stored. Its `Display` is the report that the user gets after a failure.
#[derive(Default)]
pub struct ProduceOutcome {
    /// Every entry up to here is stored.
    pub stored: Option<InputSpan>,
    /// The entries after `stored`, up to here, may or may not be stored. No later entry is.
    maybe_stored: Option<InputPosition>,
    failure: Option<AppendError>,
    /// The command was resumed, so an earlier run may have stored records that are not counted here.
    pub is_resumed: bool,
}

/// Waits for each chunk's receipt in order, until the channel closes. It cancels `failed` at the first failure, and
/// gives up on the outstanding receipts when `stop_waiting` is cancelled.
pub async fn collect_receipts(
    mut receipts: mpsc::UnboundedReceiver<(InputSpan, PendingAppend)>,
    failed: &CancellationToken,
    stop_waiting: &CancellationToken,
) -> ProduceOutcome {
    let mut outcome = ProduceOutcome::default();
    let mut deadline = Instant::now();
    while let Some((span, receipt)) = receipts.recv().await {
        // After a failure the deadline stays, so that the remaining receipts share one timeout.
        if outcome.failure.is_none() {
            deadline = Instant::now() + COMMAND_TIMEOUT;
        }
        let results = receipt.outcomes(tokio::time::timeout_at(deadline, stop_waiting.cancelled())).await;
        outcome.failure = outcome.failure.or_else(|| results.iter().find_map(|result| result.clone().err()));
        if outcome.failure.is_none() {
            let earlier = outcome.stored.map_or(0, |stored| stored.record_count);
            outcome.stored = Some(InputSpan { record_count: earlier + span.record_count, ..span });
            continue;
        }
        failed.cancel();
        let may_be_stored =
            |error: &AppendError| matches!(error, AppendError::OutcomeUnknown(_)) || is_concurrent_run(error);
        if results.iter().any(|result| result.as_ref().err().is_none_or(may_be_stored)) {
            outcome.maybe_stored = Some(span.last);
        }
    }
    outcome
}

/// Whether the error means that another run of this input has stored some of the same records meanwhile, so that their
/// sequences were refused.
fn is_concurrent_run(error: &AppendError) -> bool {
    matches!(error, AppendError::AlreadyStored | AppendError::OutOfOrderSequence)
}

impl ProduceOutcome {
    pub fn error(&self) -> Option<anyhow::Error> {
        self.failure.clone().map(|error| match is_concurrent_run(&error) {
            true => anyhow::anyhow!("another run of this input is storing the same records"),
            false => error.into(),
        })
    }
}

impl std::fmt::Display for ProduceOutcome {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_resumed && self.stored.is_none() && self.maybe_stored.is_none() {
            return write!(out, "stored: 0 records\nnot stored: whatever was missing before");
        }
        match &self.stored {
            Some(InputSpan { record_count, last }) => write!(
                out,
                "stored: {}, which is everything up to and including {last}",
                count(record_count, "record")
            )?,
            None => write!(out, "stored: 0 records")?,
        }
        if let Some(last) = &self.maybe_stored {
            write!(out, "\nperhaps stored, in whole or in part: what follows, up to and including {last}")?;
        }
        let is_all = self.stored.is_none() && self.maybe_stored.is_none();
        write!(out, "\nnot stored: {}", if is_all { "all of the input" } else { "everything after that" })?;
        if !is_all {
            write!(out, "\nto store the rest and nothing twice, repeat the command with --resume and all its inputs")?;
        }
        Ok(())
    }
}
