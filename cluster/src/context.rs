//! What the heartbeats, the feed and the forwarding all work with: this node's manifest and its peers.

use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::NodeHandle;
use siltlog_metadata::{NodeInfo, State};
use tokio::time::timeout;

use crate::network::PeerError;
use crate::peers::Peers;
use crate::protocol::membership::LastCommit;

/// The handles that the cluster's tasks hold. Neither keeps those tasks running.
#[derive(Clone)]
pub(crate) struct NodeContext {
    manifest: NodeHandle,
    peers: Arc<Peers>,
}

/// How long the feed gets to bring a commit that a peer already has, before the bucket is asked.
const FEED_TIMEOUT: Duration = Duration::from_millis(100);

impl NodeContext {
    pub fn new(manifest: NodeHandle, peers: Arc<Peers>) -> Self {
        Self { manifest, peers }
    }

    pub fn manifest(&self) -> &NodeHandle {
        &self.manifest
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    pub fn me(&self) -> &Arc<NodeInfo> {
        self.peers.me()
    }

    /// Notes a failed call, and has the manifest choose its route again.
    pub fn record_miss(&self, peer: &NodeInfo, error: &PeerError) {
        self.peers.record_miss(peer.id, error);
        self.manifest.wake();
    }

    /// Checks that a peer's last commit is in this node's chain. A copy of a store has the same cluster id and lists
    /// the same writers, and a node on it must not be mixed up with the original's.
    pub async fn check_last_commit(&self, last: LastCommit) -> Result<(), PeerError> {
        let mut states = self.manifest.subscribe();
        if timeout(FEED_TIMEOUT, states.wait_for(|state| state.next_slot() > last.slot)).await.is_err() {
            return self.check_last_commit_in_bucket(last).await;
        }
        check_in_state(&self.manifest.snapshot(), last)
    }

    /// Like [`Self::check_last_commit`], but it always reads the bucket first.
    pub async fn check_last_commit_in_bucket(&self, last: LastCommit) -> Result<(), PeerError> {
        check_in_state(&*self.sync().await?, last)
    }

    /// Reads the chain to its head. A failure is not the peer's fault, so it counts only as a lost call.
    pub async fn sync(&self) -> Result<Arc<State>, PeerError> {
        self.manifest.sync().await.map_err(|error| PeerError::Lost(error.to_string()))
    }
}

/// A commit that is too old for `state` to remember passes.
fn check_in_state(state: &State, last: LastCommit) -> Result<(), PeerError> {
    if state.has_commit(last.slot, last.id) == Some(false) { Err(PeerError::other_store()) } else { Ok(()) }
}
