//! Waits out failures of the source and the store that may pass.

use std::time::Duration;

use siltlog_manifest::ManifestError;
use tokio::time::{Instant, sleep};

use crate::{Mirror, MirrorError, SourceError};

/// The attempts at one step. The report shows the last failure until this is dropped.
pub(crate) struct Retry<'a> {
    mirror: &'a Mirror,
    failing_since: Option<Instant>,
}

impl<'a> Retry<'a> {
    pub fn new(mirror: &'a Mirror) -> Self {
        Self { mirror, failing_since: None }
    }

    /// Waits before the next attempt, or returns the error if there is to be none.
    pub async fn pause(&mut self, error: MirrorError) -> Result<(), MirrorError> {
        let may_pass = matches!(
            error,
            MirrorError::Store(_)
                | MirrorError::Source(SourceError::Unavailable(_))
                | MirrorError::Manifest(ManifestError::Store(_))
        );
        let (options, is_first) = (&self.mirror.options, self.failing_since.is_none());
        let failed_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if !may_pass || (!options.follows && failed_for >= options.retry_timeout) {
            return Err(error);
        }
        if is_first {
            tracing::warn!("{error}; trying again");
        }
        self.mirror.report.lock().retrying = Some(error.to_string());
        sleep(retry_delay(failed_for)).await;
        Ok(())
    }
}

impl Drop for Retry<'_> {
    fn drop(&mut self) {
        if self.failing_since.is_some() {
            self.mirror.report.lock().retrying = None;
        }
    }
}

/// How long to wait before another attempt at something that has been failing for so long.
pub(crate) fn retry_delay(failed_for: Duration) -> Duration {
    (failed_for / 2).clamp(Duration::from_millis(100), Duration::from_secs(5))
}
