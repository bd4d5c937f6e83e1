//! Aborts transactions that have outlived their timeout. Every server that can write does this, so it happens whichever of
//! them are alive.
//!
//! Each times a transaction from when it first saw it open, so one node whose clock is ahead cannot abort them all. Only
//! those that were open before it started go by the clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use siltlog_manifest::Manifest;
use siltlog_metadata::transactions::request::TransactionRequest;
use siltlog_metadata::{NodeId, Slot, State};
use tokio::time::Instant;

/// When each open transaction runs out, by its id and the commit in which it began.
type Deadlines = BTreeMap<(Arc<str>, Slot), Instant>;

/// The others give the sequencer this long to do it.
const DEFERENCE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(250);
const ABORTS_AT_ONCE: usize = 1024;

pub async fn abort_overdue_for_ever(manifest: Manifest, me: NodeId) {
    let (mut states, host) = (manifest.subscribe(), manifest.host());
    let mut deadlines = review(&manifest.snapshot(), &Deadlines::new(), Some(host.now().removal_ms));
    loop {
        tokio::time::sleep(TICK).await;
        drop(states.wait_for(|state| state.open_transactions().next().is_some()).await);
        let requests = {
            let state = manifest.snapshot();
            deadlines = review(&state, &deadlines, None);
            let delay = if state.sequencer().is_none_or(|one| one.id == me) { Duration::ZERO } else { DEFERENCE };
            let overdue = deadlines.iter().filter(|(_, at)| **at + delay <= Instant::now()).take(ABORTS_AT_ONCE);
            Vec::from_iter(overdue.filter_map(|((id, _), _)| state.transaction(id)?.abort_request(host.random())))
        };
        join_all(Vec::from_iter(requests.into_iter().map(|request| abort(&manifest, request)))).await;
    }
}

/// With `now_ms`, the time that transactions have already had counts.
fn review(state: &State, known: &Deadlines, now_ms: Option<i64>) -> Deadlines {
    let deadlines = state.open_transactions().filter_map(|transactor| {
        let ((began_ms, began_in), timeout_ms) = (transactor.began?, i64::from(transactor.status.timeout_ms));
        let had_ms = now_ms.map_or(0, |now_ms| now_ms.saturating_sub(began_ms).clamp(0, timeout_ms));
        let key = (transactor.id.clone(), began_in);
        let at = known.get(&key).copied();
        Some((key, at.unwrap_or_else(|| Instant::now() + Duration::from_millis((timeout_ms - had_ms) as u64))))
    });
    deadlines.collect()
}

async fn abort(manifest: &Manifest, request: TransactionRequest) {
    let id = request.id.clone();
    if manifest.submit(request.into()).await.is_ok_and(|decided| decided.refusal().is_none()) {
        tracing::info!("aborted the transaction of {id:?}, which had timed out");
    }
}
