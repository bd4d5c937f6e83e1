//! Aborts transactions that have outlived their timeout. Every node that can write does this, so it happens whichever
//! of them are alive.
//!
//! Each node times a transaction from when it first saw it open, so one node whose clock is ahead cannot abort them
//! all. Only transactions that were open before the node started are timed by the wall clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use siltlog_manifest::Manifest;
use siltlog_metadata::transactions::TransactionRequest;
use siltlog_metadata::{NodeId, Slot, State};
use tokio::time::Instant;

/// When each open transaction times out, by its transactional id and the commit in which it began.
type Deadlines = BTreeMap<(Arc<str>, Slot), Instant>;

/// Other nodes give the sequencer this long to abort a transaction before they try too.
const SEQUENCER_HEAD_START: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_ABORTS: usize = 1024;

/// Watches the open transactions, and aborts each one that times out. Drop the future to stop it.
pub async fn abort_timed_out_transactions_forever(manifest: Manifest, node_id: NodeId) {
    let (mut states, host) = (manifest.subscribe(), manifest.host());
    let mut deadlines = update_deadlines(&manifest.snapshot(), &Deadlines::new(), Some(host.now().removal_ms));
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        drop(states.wait_for(|state| state.open_transactions().next().is_some()).await);
        let requests = {
            let state = manifest.snapshot();
            deadlines = update_deadlines(&state, &deadlines, None);
            let delay = if state.sequencer().is_none_or(|sequencer| sequencer.id == node_id) {
                Duration::ZERO
            } else {
                SEQUENCER_HEAD_START
            };
            let overdue = deadlines
                .iter()
                .filter(|(_, deadline)| **deadline + delay <= Instant::now())
                .take(MAX_CONCURRENT_ABORTS);
            Vec::from_iter(overdue.filter_map(|((id, _), _)| state.transaction(id)?.abort_request(host.random())))
        };
        join_all(Vec::from_iter(requests.into_iter().map(|request| abort(&manifest, request)))).await;
    }
}

/// Returns a deadline for each open transaction, keeping those that are `known`. A new one gets its whole timeout,
/// unless `now_ms` is given: then the time since it began is taken off.
fn update_deadlines(state: &State, known: &Deadlines, now_ms: Option<i64>) -> Deadlines {
    let deadlines = state.open_transactions().filter_map(|transaction| {
        let ((began_ms, began_in), timeout_ms) = (transaction.began?, i64::from(transaction.status.timeout_ms));
        let elapsed_ms = now_ms.map_or(0, |now_ms| now_ms.saturating_sub(began_ms).clamp(0, timeout_ms));
        let key = (transaction.id.clone(), began_in);
        let deadline = known.get(&key).copied();
        Some((
            key,
            deadline.unwrap_or_else(|| Instant::now() + Duration::from_millis((timeout_ms - elapsed_ms) as u64)),
        ))
    });
    deadlines.collect()
}

async fn abort(manifest: &Manifest, request: TransactionRequest) {
    let id = request.id.clone();
    if manifest.submit(request.into()).await.is_ok_and(|decided| decided.refusal().is_none()) {
        tracing::info!("aborted the transaction of {id:?}, which had timed out");
    }
}
