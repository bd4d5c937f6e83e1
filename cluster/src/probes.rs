//! Tests whether two nodes have the same store.
//!
//! A copy has the original's cluster id, commits and list of writers, and one store can have many names. So nothing
//! that is stored or configured tells them apart. Instead a writer puts a new, empty object in its store, the
//! **probe**, and the other node looks for that in its own. Each pair does this once, when it meets.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::NodeHandle;
use siltlog_metadata::NodeId;
use siltlog_store::{PROBES, is_probe};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::protocol::membership::StoreMatch;

/// Writes this node's probes, and looks for those of its peers.
pub(crate) struct Probes {
    manifest: NodeHandle,
    me: NodeId,
    /// The probes that this writer has put in its store, by the node that asked for each.
    offered: Mutex<BTreeMap<NodeId, Probe>>,
}

struct Probe {
    key: String,
    /// The channel closes while this is false if the upload fails.
    is_written: watch::Receiver<bool>,
    asked_at: Instant,
}

/// A slow store must not make a node miss its heartbeats. After this timeout the test is taken up again in the next
/// round.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
/// A probe stays this long after it was last asked for, unless the asker says that it has looked.
const LIFETIME: Duration = Duration::from_secs(60);

impl Probes {
    pub fn new(manifest: NodeHandle, me: NodeId) -> Self {
        Self { manifest, me, offered: Mutex::default() }
    }

    /// Returns the key of this writer's probe for `asker`, once that is in the store, or `None` if the store is too
    /// slow.
    pub async fn offer(&self, asker: NodeId) -> Option<String> {
        let (key, mut is_written) = {
            let mut offered = self.offered.lock();
            let probe = offered.entry(asker).or_insert_with(|| self.start_upload());
            let has_failed = probe.is_written.has_changed().is_err() && !*probe.is_written.borrow();
            if has_failed {
                *probe = self.start_upload();
            }
            probe.asked_at = Instant::now();
            (probe.key.clone(), probe.is_written.clone())
        };
        let written = timeout(STORE_TIMEOUT, is_written.wait_for(|is_written| *is_written)).await;
        matches!(written, Ok(Ok(_))).then_some(key)
    }

    fn start_upload(&self) -> Probe {
        let (store, (written, is_written)) = (self.manifest.store().clone(), watch::channel(false));
        let probe = Probe { key: store.probe_key(), is_written, asked_at: Instant::now() };
        let key = probe.key.clone();
        self.manifest.spawn(async move {
            match store.upload(&key, &[]).await {
                Ok(()) => _ = written.send(true),
                Err(error) => tracing::warn!("cannot show another node that it has the same store: {error}"),
            }
        });
        probe
    }

    /// Looks for a probe that a writer has offered. `asked_at` is when this node sent the heartbeat whose answer named
    /// `key`.
    pub async fn look_for(&self, key: &str, asked_at: Instant) -> StoreMatch {
        match self.exists(key).await {
            Some(true) => StoreMatch::Same,
            // After a long pause its absence proves nothing, because the writer may have deleted it.
            Some(false) if asked_at.elapsed() < LIFETIME / 2 => StoreMatch::Different,
            _ => StoreMatch::Untested,
        }
    }

    /// Deletes the probe at `key`, for which its asker has looked.
    pub fn delete(&self, key: &str) {
        self.delete_where(|probe| probe.key == key);
    }

    /// Deletes the probes whose askers have gone.
    pub fn delete_expired(&self) {
        self.delete_where(|probe| probe.asked_at.elapsed() > LIFETIME);
    }

    fn delete_where(&self, is_done: impl Fn(&Probe) -> bool) {
        let keys = self.offered.lock().extract_if(.., |_, probe| is_done(probe)).map(|(_, probe)| probe.key).collect();
        self.manifest.delete_in_background(keys);
    }

    /// Leaves a probe for a writer that this one cannot talk to, under a key that both can work out, so that they can
    /// still send clients to each other. This one needs no test of its own, since it has seen the `later` one join in
    /// its store.
    pub fn leave_for(&self, later: NodeId) {
        let (store, key) = (self.manifest.store().clone(), agreed_key(self.me, later));
        self.manifest.spawn(async move {
            while store.upload(&key, &[]).await.is_err() {
                sleep(STORE_TIMEOUT).await;
            }
            sleep(LIFETIME).await;
            let _ = store.delete(&[key]).await;
        });
    }

    /// Whether the `earlier` writer's [`Self::leave_for`] has reached this store. It is `None` if the store does not
    /// answer.
    pub async fn was_left_by(&self, earlier: NodeId) -> Option<bool> {
        self.exists(&agreed_key(earlier, self.me)).await
    }

    /// Returns `None` if the store does not answer, or if a peer has named a key that is not a probe's.
    async fn exists(&self, key: &str) -> Option<bool> {
        let key = Some(key).filter(|key| is_probe(key))?;
        timeout(STORE_TIMEOUT, self.manifest.store().exists(key)).await.ok()?.ok()
    }
}

fn agreed_key(earlier: NodeId, later: NodeId) -> String {
    format!("{PROBES}/{:032x}", u128::from(earlier) ^ u128::from(later))
}
