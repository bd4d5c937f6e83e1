//! Gives each request a deadline, and retries it with backoff.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::{Host, RequestKind, RequestUsage, Store, StoreError, StoreErrorKind};

/// Growing, jittered pauses between attempts. The cap is low so that the end of an outage is noticed soon.
#[derive(Debug, Default)]
pub struct Backoff {
    attempts: u32,
}

/// An attempt's deadline is this long, plus a second for each MiB. It doubles after each timeout, up to eight times as
/// long.
const DEADLINE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a starting node or a command keeps retrying a busy store. They have no client that would retry for them.
pub(crate) const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

impl Backoff {
    /// How many pauses there have been.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// Sleeps for the next pause.
    pub async fn pause(&mut self, host: &Host) {
        let full = (FIRST_PAUSE * (1 << self.attempts.min(10))).min(LONGEST_PAUSE);
        self.attempts = self.attempts.saturating_add(1);
        tokio::time::sleep(full / 2 + full * u32::from(host.random() as u8) / 512).await;
    }
}

impl Store {
    /// From now on, requests to a busy store get no extra time for retries, because clients are waiting for them and
    /// will retry themselves.
    pub fn begin_serving(&self) {
        self.0.is_serving.store(true, Relaxed);
    }

    /// Makes `request`, and repeats it after retriable errors until `retry_timeout` has passed. `size_bytes` sets the
    /// deadline of each attempt.
    pub(crate) async fn request_with_retries<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        retry_timeout: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        self.retry(retry_timeout, |timeouts| self.attempt(kind, key, size_bytes, timeouts, request())).await
    }

    /// Like [`Self::request_with_retries`], for a request that is safe to have in flight twice.
    pub(crate) async fn hedged_request_with_retries<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        retry_timeout: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        self.retry(retry_timeout, |timeouts| self.attempt_hedged(kind, key, size_bytes, timeouts, &request)).await
    }

    /// The retry loop. `attempt` is given the number of earlier attempts that timed out.
    async fn retry<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        retry_timeout: Duration,
        attempt: impl Fn(u32) -> F,
    ) -> Result<T, StoreError> {
        let began = Instant::now();
        let (mut backoff, mut timeouts) = (Backoff::default(), 0);
        loop {
            let error = match attempt(timeouts).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            timeouts += u32::from(error.kind == StoreErrorKind::TimedOut);
            let waits_longer = error.kind == StoreErrorKind::Busy && !self.0.is_serving.load(Relaxed);
            let retry_timeout = if waits_longer { retry_timeout.max(BUSY_TIMEOUT) } else { retry_timeout };
            let may_retry = error.kind.is_retriable() && began.elapsed() < retry_timeout;
            // There is always one retry, because the first attempt may have spent the whole timeout on a dead
            // connection.
            if backoff.attempts() >= 1 && !may_retry {
                return Err(error);
            }
            tracing::debug!("{error}; trying again");
            backoff.pause(self.host()).await;
        }
    }

    /// Makes one metered attempt under a deadline, which is longer the more `timeouts` came before. If the store
    /// refuses the credentials, they are renewed for the next attempt.
    pub(crate) async fn attempt<T>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        timeouts: u32,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, StoreError> {
        self.check_directory(kind, key)?;
        self.count(kind, RequestUsage { requests: 1, ..RequestUsage::default() });
        let deadline = (DEADLINE + Duration::from_secs(size_bytes >> 20)) * (1 << timeouts.min(3));
        let error = match tokio::time::timeout(deadline, request).await {
            Ok(Ok(answer)) => return self.check_directory(kind, key).map(|()| answer),
            Ok(Err(error)) => StoreError::new(kind, key, &error),
            Err(_) => {
                let cause = format!("no answer in {} s", deadline.as_secs());
                StoreError { request: kind, key: key.to_owned(), kind: StoreErrorKind::TimedOut, cause }
            }
        };
        self.count(kind, RequestUsage { failures: 1, ..RequestUsage::default() });
        if let (Some(s3), StoreErrorKind::Denied | StoreErrorKind::Expired | StoreErrorKind::HeadRefused) =
            (&self.0.s3, error.kind)
        {
            s3.credentials().renew_after_refusal().await;
        }
        Err(error)
    }
}
