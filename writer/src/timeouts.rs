//! Aborts transactions that have outlived their timeout. Every server that can write does this, so it happens whichever of
//! them are alive. A wrong clock can make an abort early or late, but never partial.

use std::time::Duration;

use futures_util::future::join_all;
use siltlog_manifest::state::State;
use siltlog_manifest::{Manifest, NodeId};

/// The others give the sequencer this long to do it.
const DEFERENCE_MS: i64 = 2000;
/// The clock may be set meanwhile.
const MAX_SLEEP: Duration = Duration::from_secs(5);
const LEAST_PAUSE: Duration = Duration::from_millis(50);
const ABORTS_AT_ONCE: usize = 1024;

pub async fn abort_overdue_for_ever(manifest: Manifest, me: NodeId) {
    let (mut states, host) = (manifest.subscribe(), manifest.host());
    let delay_ms = |state: &State| if state.sequencer().is_none_or(|one| one.id == me) { 0 } else { DEFERENCE_MS };
    let next_ms = |state: &State| state.deadlines().next().map_or(i64::MAX, |(at_ms, _)| at_ms + delay_ms(state));
    loop {
        let (state, now_ms) = (manifest.snapshot(), host.now_ms());
        let due_ms = next_ms(&state);
        if due_ms > now_ms {
            drop(state);
            let sooner = async { drop(states.wait_for(|state| next_ms(state) < due_ms).await) };
            let _ = tokio::time::timeout(Duration::from_millis(due_ms.abs_diff(now_ms)).min(MAX_SLEEP), sooner).await;
            continue;
        }
        let overdue = state.deadlines().take_while(|(at_ms, _)| at_ms + delay_ms(&state) <= now_ms);
        let requests = Vec::from_iter(overdue.take(ABORTS_AT_ONCE).filter_map(|(_, one)| one.abort_request(host)));
        drop(state);
        let aborts = requests.into_iter().map(|request| {
            let (id, pending) = (request.id.clone(), manifest.submit(request.into()));
            async move {
                if pending.await.is_ok_and(|decided| decided.refusal().is_none()) {
                    tracing::info!("aborted the transaction of {id:?}, which had timed out");
                }
            }
        });
        join_all(Vec::from_iter(aborts)).await;
        tokio::time::sleep(LEAST_PAUSE).await;
    }
}
