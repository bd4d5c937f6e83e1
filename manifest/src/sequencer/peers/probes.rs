//! Tests whether two nodes have the same store.
//!
//! A copy has the original's cluster id, commits and list of writers, and one store can have many names. So nothing that
//! is stored or configured tells them apart. Instead a writer puts a new, empty object in its store, and the other node
//! looks for that in its own. Each pair does this once, when it meets.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_metadata::NodeId;
use siltlog_store::{PROBES, is_probe};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Peers;
use super::message::StoreMatch;
use crate::sequencer::head::Head;

/// The probes that this writer has put in its store, by the node that asked for each.
#[derive(Default)]
pub(super) struct Probes(BTreeMap<NodeId, Probe>);

struct Probe {
    key: String,
    is_written: watch::Receiver<bool>,
    asked_at: Instant,
}

/// A slow store must not make a node miss its greetings. The test is taken up again in the next round.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
/// A probe stays this long after it was last asked for, unless the asker says that it has looked.
const LIFETIME: Duration = Duration::from_secs(60);

/// The writer's side. Returns the key of the probe for `asker`, once that is in the store.
pub(super) async fn offer(head: &Head, peers: &Peers, asker: NodeId) -> Option<String> {
    let (key, mut is_written) = {
        let mut probes = peers.probes.lock();
        let probe = probes.0.entry(asker).or_insert_with(|| begin(head));
        if probe.is_written.has_changed().is_err() && !*probe.is_written.borrow() {
            // The upload failed.
            *probe = begin(head);
        }
        probe.asked_at = Instant::now();
        (probe.key.clone(), probe.is_written.clone())
    };
    let written = timeout(STORE_TIMEOUT, is_written.wait_for(|is_written| *is_written)).await;
    matches!(written, Ok(Ok(_))).then_some(key)
}

fn begin(head: &Head) -> Probe {
    let (store, (written, is_written)) = (head.chain.store().clone(), watch::channel(false));
    let probe = Probe { key: store.probe_key(), is_written, asked_at: Instant::now() };
    let key = probe.key.clone();
    head.spawn(async move {
        match store.upload(&key, &[]).await {
            Ok(()) => _ = written.send(true),
            Err(error) => tracing::warn!("cannot show another node that it has the same store: {error}"),
        }
    });
    probe
}

/// The asker's side. `asked_at` is when it sent the greeting whose answer named `key`.
pub(super) async fn look_for(head: &Head, key: &str, asked_at: Instant) -> StoreMatch {
    match exists(head, key).await {
        Some(true) => StoreMatch::Same,
        // After a long pause, the writer may have deleted it.
        Some(false) if asked_at.elapsed() < LIFETIME / 2 => StoreMatch::Different,
        _ => StoreMatch::Untested,
    }
}

/// Deletes the probe at `key`, for which its asker has looked.
pub(super) fn withdraw(head: &Head, peers: &Peers, key: &str) {
    delete_where(head, peers, |probe| probe.key == key);
}

/// Deletes the probes whose askers have gone.
pub(super) fn expire(head: &Head, peers: &Peers) {
    delete_where(head, peers, |probe| probe.asked_at.elapsed() > LIFETIME);
}

fn delete_where(head: &Head, peers: &Peers, is_done: impl Fn(&Probe) -> bool) {
    let keys = Vec::from_iter(peers.probes.lock().0.extract_if(.., |_, probe| is_done(probe)).map(|(_, one)| one.key));
    if !keys.is_empty() {
        let store = head.chain.store().clone();
        // The collector deletes them if this fails.
        head.spawn(head.chores.track_future(async move { drop(store.delete(&keys).await) }));
    }
}

/// For two writers that cannot talk, and still send clients to each other. The earlier one has seen the later one join in
/// its own store, and leaves it a probe under a key that both can work out.
pub(super) fn leave_for(head: &Head, peers: &Peers, later: NodeId) {
    let (store, key) = (head.chain.store().clone(), agreed_key(peers.me.id, later));
    head.spawn(async move {
        while store.upload(&key, &[]).await.is_err() {
            sleep(STORE_TIMEOUT).await;
        }
        sleep(LIFETIME).await;
        let _ = store.delete(&[key]).await;
    });
}

/// The later writer's side of [`leave_for`]; `None` if the store does not answer.
pub(super) async fn was_left_by(head: &Head, peers: &Peers, earlier: NodeId) -> Option<bool> {
    exists(head, &agreed_key(earlier, peers.me.id)).await
}

fn agreed_key(earlier: NodeId, later: NodeId) -> String {
    format!("{PROBES}/{:032x}", u128::from(earlier) ^ u128::from(later))
}

async fn exists(head: &Head, key: &str) -> Option<bool> {
    let key = Some(key).filter(|key| is_probe(key))?;
    timeout(STORE_TIMEOUT, head.chain.store().exists(key)).await.ok()?.ok()
}
