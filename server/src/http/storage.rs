//! The bucket's storage cost, for the bill. It takes a listing, which S3 charges for, so a node makes one only when it is
//! asked and no node has made one lately.

use std::sync::Arc;
use std::time::Duration;

use siltlog_admin::{Cost, Prices, with_steady_index};
use siltlog_metadata::State;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::Node;
use crate::peer::Storage;

/// Holds the time before which no listing is tried, since the last one failed. It is locked while one is made.
#[derive(Default)]
pub(super) struct StorageWatch(Arc<Mutex<Option<Instant>>>);

/// A listing is made again after this long for each of its requests, so an open console costs about a dollar a month.
const LIFE_PER_REQUEST: Duration = Duration::from_secs(10);
const OBJECTS_PER_REQUEST: u64 = 1000;
/// It also lasts at least this many times as long as it took.
const LIFE_PER_WORK: u32 = 10;
const WAIT_TIMEOUT: Duration = Duration::from_secs(2);

impl StorageWatch {
    /// If a new listing takes long or fails, the last one stands in.
    pub async fn latest(&self, node: &Node) -> Option<Storage> {
        let is_current = || node.statuses.storage().is_some_and(|storage| storage.is_current());
        let renewal = async {
            let retry_at = self.0.clone().lock_owned().await;
            if !is_current() && retry_at.is_none_or(|at| at <= Instant::now()) {
                let (node, mut retry_at) = (node.clone(), retry_at);
                // In a task of its own, so that it goes on after the request that began it.
                let _ = tokio::spawn(async move { *retry_at = list(&node).await.err() }).await;
            }
        };
        if !is_current() {
            let _ = timeout(WAIT_TIMEOUT, renewal).await;
        }
        node.statuses.storage()
    }
}

/// On failure it returns the time at which to try again.
async fn list(node: &Node) -> Result<(), Instant> {
    let (began_at, listed_ms) = (Instant::now(), node.manifest.host().now_ms());
    let cost = |state: Arc<State>| async move {
        Cost::of_bucket(node.manifest.store(), &node.reader, &state, Prices::default()).await
    };
    let cost = with_steady_index(&node.manifest, cost).await;
    let requests = cost.as_ref().map_or(1, |cost| cost.objects.div_ceil(OBJECTS_PER_REQUEST).max(1));
    let life = (LIFE_PER_REQUEST * requests as u32).max(began_at.elapsed() * LIFE_PER_WORK);
    let cost = cost.map_err(|error| {
        tracing::warn!("cannot work out the bucket's storage cost for the bill: {error}");
        Instant::now() + life
    })?;
    node.statuses.note_storage(node, Storage::new(cost.dollars_per_month, listed_ms, life));
    Ok(())
}
