//! Deadlines for requests, and trying them again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::{Host, RequestKind, Store, StoreError, StoreErrorKind, Usage};

/// Growing, jittered pauses between attempts. The cap is low so that the end of an outage is noticed soon.
#[derive(Debug, Default)]
pub struct Backoff {
    attempts: u32,
}

/// A request gets this long, and a second more for each MiB; after timeouts, up to eight times that.
const DEADLINE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a start-up or a command keeps trying a store that is busy. No client would ask again for them.
pub(crate) const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

impl Backoff {
    /// How many pauses there have been.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    pub async fn pause(&mut self, host: &Host) {
        let full = (FIRST_PAUSE * (1 << self.attempts.min(10))).min(LONGEST_PAUSE);
        self.attempts = self.attempts.saturating_add(1);
        tokio::time::sleep(full / 2 + full * u32::from(host.random() as u8) / 512).await;
    }
}

impl Store {
    /// From now on, requests to a busy store fail as soon as any others, since clients wait for them and ask again.
    pub fn begin_serving(&self) {
        self.0.is_serving.store(true, Relaxed);
    }

    pub(crate) async fn persist<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        patience: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        self.retry(patience, |timeouts| self.attempt(kind, key, size_bytes, timeouts, request())).await
    }

    pub(crate) async fn persist_hedged<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        patience: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        self.retry(patience, |timeouts| self.attempt_hedged(kind, key, size_bytes, timeouts, &request)).await
    }

    /// `attempt` is told how many of its earlier tries timed out.
    async fn retry<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        patience: Duration,
        attempt: impl Fn(u32) -> F,
    ) -> Result<T, StoreError> {
        let began = Instant::now();
        let (mut backoff, mut timeouts) = (Backoff::default(), 0);
        loop {
            let error = match attempt(timeouts).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            timeouts += u32::from(error.trouble == StoreErrorKind::TimedOut);
            let waits_longer = error.trouble == StoreErrorKind::Busy && !self.0.is_serving.load(Relaxed);
            let patience = if waits_longer { patience.max(BUSY_TIMEOUT) } else { patience };
            let may_pass = error.trouble.may_pass() && began.elapsed() < patience;
            // One retry is always due: the first attempt may have used up the patience on a dead connection.
            if backoff.attempts() >= 1 && !may_pass {
                return Err(error);
            }
            tracing::debug!("{error}; trying again");
            backoff.pause(self.host()).await;
        }
    }

    pub(crate) async fn attempt<T>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        timeouts: u32,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, StoreError> {
        self.check_directory(kind, key)?;
        self.count(kind, Usage { requests: 1, ..Usage::default() });
        let deadline = (DEADLINE + Duration::from_secs(size_bytes >> 20)) * (1 << timeouts.min(3));
        let error = match tokio::time::timeout(deadline, request).await {
            Ok(Ok(answer)) => return self.check_directory(kind, key).map(|()| answer),
            Ok(Err(error)) => StoreError::new(kind, key, &error),
            Err(_) => {
                let cause = format!("no answer in {} s", deadline.as_secs());
                StoreError { kind, key: key.to_owned(), trouble: StoreErrorKind::TimedOut, cause }
            }
        };
        self.count(kind, Usage { failures: 1, ..Usage::default() });
        if let (Some(s3), StoreErrorKind::Denied | StoreErrorKind::Expired | StoreErrorKind::Unexplained) =
            (&self.0.s3, error.trouble)
        {
            s3.credentials().renew_after_refusal().await;
        }
        Err(error)
    }
}
