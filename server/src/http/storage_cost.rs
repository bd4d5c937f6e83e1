//! Works out the bucket's storage cost, for the bill. That takes a listing, which S3 charges for, so a node lists the
//! bucket only when it is asked and no node has a recent result.

use std::sync::Arc;
use std::time::Duration;

use siltlog_admin::{Cost, Prices, retry_if_collected};
use siltlog_cluster::protocol::status::StorageCost;
use siltlog_metadata::State;
use siltlog_node::Node;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

/// Lets one listing run at a time. After a failed listing, the lock holds the time before which no other is tried.
#[derive(Default)]
pub(super) struct StorageCostCache(Arc<Mutex<Option<Instant>>>);

/// A result is reused for this long for each request that its listing took, so an open console costs about a dollar a
/// month.
const TTL_PER_REQUEST: Duration = Duration::from_secs(10);
const OBJECTS_PER_REQUEST: u64 = 1000;
/// A result is also reused for at least this many times as long as its listing took.
const MIN_TTL_FACTOR: u32 = 10;
const WAIT_TIMEOUT: Duration = Duration::from_secs(2);

impl StorageCostCache {
    /// The latest storage cost that any node has worked out, renewed if it is too old. If the new listing takes long or
    /// fails, it returns the old result.
    pub async fn latest(&self, node: &Node) -> Option<StorageCost> {
        let is_current = || node.storage_cost().is_some_and(|storage| storage.is_current());
        let renewal = async {
            let retry_at = self.0.clone().lock_owned().await;
            if !is_current() && retry_at.is_none_or(|at| at <= Instant::now()) {
                let (node, mut retry_at) = (node.clone(), retry_at);
                // The listing runs in a task of its own, so that it goes on after the request that began it has ended.
                let _ = tokio::spawn(async move { *retry_at = list_bucket(&node).await.err() }).await;
            }
        };
        if !is_current() {
            let _ = timeout(WAIT_TIMEOUT, renewal).await;
        }
        node.storage_cost()
    }
}

/// Lists the bucket and shares its cost with the other nodes. On failure it returns the time at which to try again.
async fn list_bucket(node: &Node) -> Result<(), Instant> {
    let (began_at, listed_ms) = (Instant::now(), node.manifest.host().now_ms());
    let cost = |state: Arc<State>| async move {
        Cost::of_bucket(node.manifest.store(), &node.reader, &state, Prices::default()).await
    };
    let cost = retry_if_collected(&node.manifest, cost).await;
    let requests = cost.as_ref().map_or(1, |cost| cost.objects.div_ceil(OBJECTS_PER_REQUEST).max(1));
    let ttl = (TTL_PER_REQUEST * requests as u32).max(began_at.elapsed() * MIN_TTL_FACTOR);
    let cost = cost.map_err(|error| {
        tracing::warn!("cannot work out the bucket's storage cost for the bill: {error}");
        Instant::now() + ttl
    })?;
    node.set_storage_cost(StorageCost::new(cost.dollars_per_month, listed_ms, ttl));
    Ok(())
}
