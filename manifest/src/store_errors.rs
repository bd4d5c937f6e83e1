//! Remembers the store's last error while requests are being retried, so that a delay can be explained.

use std::time::Duration;

use parking_lot::Mutex;
use siltlog_store::StoreError;
use tokio::time::Instant;

/// Keeps the last error, and keeps a run of errors from flooding the log.
#[derive(Default)]
pub(crate) struct StoreErrors(Mutex<Option<LastError>>);

struct LastError {
    error: StoreError,
    seen_at: Instant,
    /// When this error or an earlier one was last logged.
    logged_at: Instant,
}

const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// After this long an error is no longer offered as the cause of a delay.
const MAX_AGE: Duration = Duration::from_secs(60);

impl StoreErrors {
    /// Keeps `error`, and logs it unless another was logged a moment ago.
    pub fn record(&self, now: Instant, error: &StoreError) {
        let mut last = self.0.lock();
        let recently_logged_at = last.as_ref().map(|last| last.logged_at).filter(|at| now < *at + LOG_INTERVAL);
        if recently_logged_at.is_none() {
            tracing::warn!("{error}");
        }
        *last = Some(LastError { error: error.clone(), seen_at: now, logged_at: recently_logged_at.unwrap_or(now) });
    }

    pub fn recent(&self, now: Instant) -> Option<StoreError> {
        self.0.lock().as_ref().filter(|last| now - last.seen_at < MAX_AGE).map(|last| last.error.clone())
    }
}
