//! Keeps account of which records were stored, from the receipts of their chunks.

use siltlog_writer::{AppendError, Receipt};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::chunks::Span;
use super::input::Position;
use crate::store::PATIENCE;
use crate::terminal::count;

/// What became of the input.
#[derive(Default)]
pub struct Ledger {
    /// Every entry up to here is stored.
    pub stored: Option<Span>,
    /// Entries after those, up to here, may be stored. No later one is.
    doubtful: Option<Position>,
    failure: Option<AppendError>,
    /// An earlier run may have stored some of the input, which this does not count.
    pub is_resumed: bool,
}

pub async fn settle(
    mut receipts: mpsc::UnboundedReceiver<(Span, Receipt)>,
    failed: &CancellationToken,
    impatient: &CancellationToken,
) -> Ledger {
    let mut ledger = Ledger::default();
    let mut deadline = Instant::now();
    while let Some((span, receipt)) = receipts.recv().await {
        if ledger.failure.is_none() {
            deadline = Instant::now() + PATIENCE;
        }
        let outcomes = receipt.outcomes(tokio::time::timeout_at(deadline, impatient.cancelled())).await;
        ledger.failure = ledger.failure.or_else(|| outcomes.iter().find_map(|outcome| outcome.clone().err()));
        if ledger.failure.is_none() {
            let earlier = ledger.stored.map_or(0, |stored| stored.record_count);
            ledger.stored = Some(Span { record_count: earlier + span.record_count, ..span });
            continue;
        }
        failed.cancel();
        let may_be_stored =
            |error: &AppendError| matches!(error, AppendError::OutcomeUnknown(_)) || is_overtaken(error);
        if outcomes.iter().any(|outcome| outcome.as_ref().err().is_none_or(may_be_stored)) {
            ledger.doubtful = Some(span.last);
        }
    }
    ledger
}

/// A sequence is refused when another run of this input has stored some of the same records meanwhile.
fn is_overtaken(error: &AppendError) -> bool {
    matches!(error, AppendError::OldRepeat | AppendError::OutOfOrderSequence)
}

impl Ledger {
    pub fn error(&self) -> Option<anyhow::Error> {
        self.failure.clone().map(|error| match is_overtaken(&error) {
            true => anyhow::anyhow!("another run of this input is storing the same records"),
            false => error.into(),
        })
    }
}

impl std::fmt::Display for Ledger {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_resumed && self.stored.is_none() && self.doubtful.is_none() {
            return write!(out, "stored: 0 records\nnot stored: whatever was missing before");
        }
        match &self.stored {
            Some(Span { record_count, last }) => write!(
                out,
                "stored: {}, which is everything up to and including {last}",
                count(record_count, "record")
            )?,
            None => write!(out, "stored: 0 records")?,
        }
        if let Some(last) = &self.doubtful {
            write!(out, "\nperhaps stored, in whole or in part: what follows, up to and including {last}")?;
        }
        let is_all = self.stored.is_none() && self.doubtful.is_none();
        write!(out, "\nnot stored: {}", if is_all { "all of the input" } else { "everything after that" })?;
        if !is_all {
            write!(out, "\nto store the rest and nothing twice, repeat the command with --resume and all its inputs")?;
        }
        Ok(())
    }
}
