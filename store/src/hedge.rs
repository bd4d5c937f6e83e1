//! Sends a request a second time when it is far slower than others like it. A few of S3's answers take seconds, and a
//! second try on another connection usually does not.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;

use crate::RequestKind;

/// Decides when a request is slow enough to hedge, and limits how many are hedged.
pub(crate) struct Hedger(Mutex<HedgeState>);

struct HedgeState {
    /// How long the latest requests of each kind and size took.
    latencies: BTreeMap<RequestClass, VecDeque<Duration>>,
    /// Each answered request earns one credit, and a hedge spends [`CREDITS_PER_HEDGE`].
    credits: u32,
}

/// A kind of request, and the number of doublings of its size past 256 KiB.
type RequestClass = (u8, u32);

/// At this price, a store that is slow for everyone gets at most 5% more requests.
const CREDITS_PER_HEDGE: u32 = 20;
const MAX_CREDITS: u32 = 10 * CREDITS_PER_HEDGE;
const MAX_SAMPLES: usize = 64;
const MIN_SAMPLES: usize = 8;
const MIN_DELAY: Duration = Duration::from_millis(200);
/// The hedge delay until there are enough samples. Each MiB of the request adds a second.
const INITIAL_DELAY: Duration = Duration::from_secs(2);

fn class(kind: RequestKind, size_bytes: u64) -> RequestClass {
    (kind as u8, (size_bytes >> 18).checked_ilog2().map_or(0, |doublings| doublings + 1))
}

impl Hedger {
    pub fn new() -> Self {
        Self(Mutex::new(HedgeState { latencies: BTreeMap::new(), credits: 2 * CREDITS_PER_HEDGE }))
    }

    /// How long to wait before hedging: three times the 90th percentile of similar requests.
    pub fn delay(&self, kind: RequestKind, size_bytes: u64) -> Duration {
        let state = self.0.lock();
        let Some(latencies) =
            state.latencies.get(&class(kind, size_bytes)).filter(|latencies| latencies.len() >= MIN_SAMPLES)
        else {
            return INITIAL_DELAY + Duration::from_secs(size_bytes >> 20);
        };
        let mut latencies = Vec::from(latencies.clone());
        let rank = (latencies.len() - 1) * 9 / 10;
        (*latencies.select_nth_unstable(rank).1 * 3).max(MIN_DELAY)
    }

    /// Records the latency of an answered request, which also earns a credit.
    pub fn record_latency(&self, kind: RequestKind, size_bytes: u64, latency: Duration) {
        let mut state = self.0.lock();
        state.credits = (state.credits + 1).min(MAX_CREDITS);
        let latencies = state.latencies.entry(class(kind, size_bytes)).or_default();
        if latencies.len() == MAX_SAMPLES {
            latencies.pop_front();
        }
        latencies.push_back(latency);
    }

    /// Pays for one hedge. Returns false if there are too few credits.
    pub fn try_spend(&self) -> bool {
        let mut state = self.0.lock();
        state.credits.checked_sub(CREDITS_PER_HEDGE).inspect(|left| state.credits = *left).is_some()
    }
}

impl crate::Store {
    /// Like [`Self::attempt`], for a request that is safe to have in flight twice. The first successful answer is
    /// returned.
    pub(crate) async fn attempt_hedged<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        timeouts: u32,
        request: impl Fn() -> F,
    ) -> Result<T, crate::StoreError> {
        let attempt = || self.attempt(kind, key, size_bytes, timeouts, request());
        let Some(hedger) = self.0.hedger.get() else { return attempt().await };
        let began = tokio::time::Instant::now();
        let (mut first, delay) = (std::pin::pin!(attempt()), hedger.delay(kind, size_bytes));
        let answer = match tokio::time::timeout(delay, &mut first).await {
            Ok(answer) => answer?,
            Err(_) if hedger.try_spend() => match select(first, Box::pin(attempt())).await {
                Either::Left((Ok(answer), _)) | Either::Right((Ok(answer), _)) => answer,
                Either::Left((Err(_), second)) => second.await?,
                Either::Right((Err(_), first)) => first.await?,
            },
            Err(_) => first.await?,
        };
        hedger.record_latency(kind, size_bytes, began.elapsed());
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
        client.store.enable_hedging();
        for _ in 0..200 {
            client.store.upload("k", &["v".into()]).await.unwrap();
            client.store.get_range("k", 0..1).await.unwrap();
        }
        assert_eq!(client.store.meter().usage(RequestKind::Get).requests, 200, "a usual request was hedged");
        client
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_upload_or_read_is_overtaken_by_its_hedge() {
        let (client, began) = (warm_client().await, Instant::now());
        client.inject_once(RequestKind::Put, "", Fault::Delay(STALL));
        client.store.upload("new", &["bytes".into()]).await.unwrap();
        client.inject_once(RequestKind::Get, "", Fault::Delay(STALL));
        assert_eq!(client.store.get_range("new", 0..5).await.unwrap().unwrap(), "bytes");
        assert!(began.elapsed() < 3 * MIN_DELAY);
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
