//! Sends a request a second time when it is far slower than others like it. A few of S3's answers take seconds, and a
//! second try on another connection usually does not.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;

use crate::RequestKind;

pub(crate) struct Hedges(Mutex<Ledger>);

struct Ledger {
    /// How long the latest requests of each kind and size took.
    times: BTreeMap<Class, VecDeque<Duration>>,
    /// Each answered request earns one.
    credits: u32,
}

/// A kind of request, and the number of doublings of its size past 256 KiB.
type Class = (u8, u32);

/// So a store that is slow for everyone gets at most 5% more requests.
const CREDITS_PER_HEDGE: u32 = 20;
const MAX_CREDITS: u32 = 10 * CREDITS_PER_HEDGE;
const SAMPLES: usize = 64;
const LEAST_SAMPLES: usize = 8;
const LEAST_DELAY: Duration = Duration::from_millis(200);
/// Stands for "far slower than usual" until there are samples, with a second more for each MiB.
const FIRST_DELAY: Duration = Duration::from_secs(2);

fn class(kind: RequestKind, size_bytes: u64) -> Class {
    (kind as u8, (size_bytes >> 18).checked_ilog2().map_or(0, |doublings| doublings + 1))
}

impl Hedges {
    pub fn new() -> Self {
        Self(Mutex::new(Ledger { times: BTreeMap::new(), credits: 2 * CREDITS_PER_HEDGE }))
    }

    /// Three times what nine in ten such requests have taken.
    pub fn delay(&self, kind: RequestKind, size_bytes: u64) -> Duration {
        let ledger = self.0.lock();
        let Some(times) = ledger.times.get(&class(kind, size_bytes)).filter(|times| times.len() >= LEAST_SAMPLES)
        else {
            return FIRST_DELAY + Duration::from_secs(size_bytes >> 20);
        };
        let mut times = Vec::from(times.clone());
        let rank = (times.len() - 1) * 9 / 10;
        (*times.select_nth_unstable(rank).1 * 3).max(LEAST_DELAY)
    }

    pub fn note(&self, kind: RequestKind, size_bytes: u64, time: Duration) {
        let mut ledger = self.0.lock();
        ledger.credits = (ledger.credits + 1).min(MAX_CREDITS);
        let times = ledger.times.entry(class(kind, size_bytes)).or_default();
        if times.len() == SAMPLES {
            times.pop_front();
        }
        times.push_back(time);
    }

    pub fn try_spend(&self) -> bool {
        let mut ledger = self.0.lock();
        ledger.credits.checked_sub(CREDITS_PER_HEDGE).inspect(|left| ledger.credits = *left).is_some()
    }
}

impl crate::Store {
    /// As [`Self::attempt`], for a request that may be in flight twice. The first good answer counts.
    pub(crate) async fn attempt_hedged<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        timeouts: u32,
        request: impl Fn() -> F,
    ) -> Result<T, crate::StoreError> {
        let attempt = || self.attempt(kind, key, size_bytes, timeouts, request());
        let Some(hedges) = self.0.hedges.get() else { return attempt().await };
        let began = tokio::time::Instant::now();
        let (mut first, delay) = (std::pin::pin!(attempt()), hedges.delay(kind, size_bytes));
        let answer = match tokio::time::timeout(delay, &mut first).await {
            Ok(answer) => answer?,
            Err(_) if hedges.try_spend() => match select(first, Box::pin(attempt())).await {
                Either::Left((Ok(answer), _)) | Either::Right((Ok(answer), _)) => answer,
                Either::Left((Err(_), second)) => second.await?,
                Either::Right((Err(_), first)) => first.await?,
            },
            Err(_) => first.await?,
        };
        hedges.note(kind, size_bytes, began.elapsed());
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::faulty::{Bucket, Client, Fault};

    const STALL: Duration = Duration::from_secs(8);

    async fn warm_client() -> Client {
        let client = Bucket::default().client(1);
        client.store.hedge();
        for _ in 0..200 {
            client.store.upload("k", &["v".into()]).await.unwrap();
            client.store.get_range("k", 0..1).await.unwrap();
        }
        assert_eq!(client.store.meter().usage(RequestKind::Get).requests, 200, "a usual request was hedged");
        client
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_upload_or_read_is_overtaken_by_its_twin() {
        let (client, began) = (warm_client().await, Instant::now());
        client.inject_once(RequestKind::Put, "", Fault::Delay(STALL));
        client.store.upload("new", &["bytes".into()]).await.unwrap();
        client.inject_once(RequestKind::Get, "", Fault::Delay(STALL));
        assert_eq!(client.store.get_range("new", 0..5).await.unwrap().unwrap(), "bytes");
        assert!(began.elapsed() < 3 * LEAST_DELAY);
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_is_slow_for_everyone_gets_few_more_requests() {
        let client = warm_client().await;
        client.inject(|_, _| Some(Fault::Delay(STALL)));
        let reads = (0..1000).map(|_| client.store.get_range("k", 0..1));
        futures_util::future::try_join_all(reads).await.unwrap();
        assert_eq!(client.store.meter().usage(RequestKind::Get).requests, 200 + 1000 + 10);
    }
}
