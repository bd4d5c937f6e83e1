//! The handle through which a node joins the cluster, asks about its peers, answers them, and leaves.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_manifest::{AttachOptions, Manifest, SubmitError};
use siltlog_metadata::NodeInfo;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::context::NodeContext;
use crate::membership::Membership;
use crate::network::{Network, PeerError};
use crate::peers::{CALL_TIMEOUT, Peers};
use crate::protocol::membership::{PeerMessage, StoreMatch};
use crate::{feed, forwarding};

/// A node's handle on the cluster. It is cheap to clone.
///
/// It holds a [`Manifest`]. The cluster's tasks stop with the manifest's: when that fails, or when its last handle is
/// dropped.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    manifest: Manifest,
    context: NodeContext,
    membership: Arc<Membership>,
    flush_interval: Duration,
}

/// What a process needs in order to join the cluster as a node.
pub struct ClusterOptions {
    pub me: NodeInfo,
    pub network: Arc<dyn Network>,
    /// The time between this node's commits while it is the sequencer for other writers.
    pub flush_interval: Duration,
    /// The memory budget for the submissions that other processes forward to this node.
    pub forwarded_bytes: usize,
}

impl Cluster {
    /// Makes this process a node of the cluster. The future resolves once the other nodes know of it. The node works
    /// before that, and whether or not the future is awaited.
    ///
    /// # Panics
    ///
    /// If `manifest`, or a clone of it, has joined before.
    pub fn join(manifest: Manifest, options: ClusterOptions) -> (Self, impl Future<Output = ()>) {
        let ClusterOptions { me, network, flush_interval, forwarded_bytes } = options;
        let me = Arc::new(me);
        let peers = Arc::new(Peers::new(me.clone(), network, manifest.subscribe()));
        let handle = manifest.attach_node(AttachOptions { me, flush_interval, forwarded_bytes, client: peers.clone() });
        let context = NodeContext::new(handle.clone(), peers);
        let membership = Arc::new(Membership::new(context.clone()));
        let (joined, has_joined) = oneshot::channel();
        handle.spawn(feed::follow_forever(context.clone()));
        if context.me().is_writer {
            handle.start_polling_inbox();
        }
        handle.spawn(membership.clone().run(joined));
        handle.wake();
        (Self(Arc::new(Shared { manifest, context, membership, flush_interval })), async { _ = has_joined.await })
    }

    pub fn me(&self) -> &Arc<NodeInfo> {
        self.0.context.me()
    }

    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    fn peers(&self) -> &Peers {
        self.0.context.peers()
    }

    /// Answers what another node has sent through its [`Network`].
    pub async fn answer(&self, message: Bytes) -> Bytes {
        let Shared { context, membership, flush_interval, .. } = &*self.0;
        let answer = match PeerMessage::parse(&message) {
            Some(PeerMessage::Heartbeat(theirs)) => membership.answer(theirs).await.map(PeerMessage::Heartbeat),
            Some(PeerMessage::Forward(request)) => {
                forwarding::answer(context, request).await.map(PeerMessage::Accepted)
            }
            Some(PeerMessage::Follow(from)) => {
                Ok(PeerMessage::Feed(feed::answer(context.manifest(), from, *flush_interval).await))
            }
            _ => Err(PeerError::not_understood()),
        };
        answer.unwrap_or_else(PeerMessage::from_error).into_bytes()
    }

    /// The nodes that clients may be sent to: this one, unless it is closed or is only a compactor, and then those that
    /// it can reach.
    pub fn nodes(&self) -> Vec<Arc<NodeInfo>> {
        let (state, me) = (self.manifest().snapshot(), self.me());
        let others = self.peers().reachable().into_iter().filter(|node| !node.is_writer || state.is_listed(node.id));
        let takes_clients = !self.0.membership.is_closed() && (me.is_writer || me.is_reader);
        takes_clients.then(|| me.clone()).into_iter().chain(others).collect()
    }

    /// The listed writers, without those that are known to have another store. A copy of a store lists the original's.
    pub fn writers(&self) -> Vec<Arc<NodeInfo>> {
        self.manifest().snapshot().writers().filter(|writer| !self.peers().is_foreign(writer.id)).cloned().collect()
    }

    /// The other listed writers that answer this node. One that is joining or has closed is among them, though no
    /// client is sent to it from here.
    pub fn answering_writers(&self) -> Vec<Arc<NodeInfo>> {
        self.peers().answering_writers(&self.manifest().snapshot())
    }

    /// Whether one of [`Self::answering_writers`] is joining or leaving. Until that is over, [`Self::nodes`] may differ
    /// from node to node.
    pub fn are_writers_changing(&self) -> bool {
        self.answering_writers().iter().any(|writer| self.peers().is_joining_or_leaving(writer.id))
    }

    /// Whether a listed writer is known to have this store, so that clients may be sent to it.
    pub fn shares_store_with(&self, writer: &NodeInfo) -> bool {
        self.peers().shares_store(writer)
    }

    /// Succeeds if `peer` has this store, so that a client's request may be relayed to it. It waits for the test if the
    /// two have only just met.
    pub async fn confirm_same_store(&self, peer: &NodeInfo) -> Result<(), PeerError> {
        let mut wakeups = self.0.context.manifest().wakeups();
        let settled = async {
            loop {
                if let Some(store_match) = self.peers().settled_store_match(peer.id) {
                    return store_match;
                }
                let _ = wakeups.changed().await;
            }
        };
        match timeout(CALL_TIMEOUT, settled).await.unwrap_or(StoreMatch::Untested) {
            StoreMatch::Same => Ok(()),
            StoreMatch::Different => Err(PeerError::other_store()),
            StoreMatch::Untested => Err(PeerError::Lost("it is not known yet to have this node's store".into())),
        }
    }

    /// The writers that have dropped out of [`Self::nodes`] in the last few seconds, and are not known to have stopped.
    pub fn recently_lost_writers(&self) -> Vec<Arc<NodeInfo>> {
        let nodes = self.nodes();
        let is_lost = |writer: &Arc<NodeInfo>| nodes.iter().all(|node| node.id != writer.id);
        self.peers().running_writers().into_iter().filter(is_lost).collect()
    }

    /// Tells the other nodes to stop sending clients here. Submissions still land.
    pub async fn announce_closed(&self) {
        self.0.membership.announce_closed().await;
    }

    /// Has what is in flight committed without waiting out the spacing, here and at the sequencer. Clients are still
    /// sent here.
    pub async fn announce_leaving(&self) {
        self.0.membership.announce_leaving().await;
    }

    /// Takes this writer off the chain's list. If it is the sequencer, the role passes to a writer that it can reach.
    pub async fn leave(&self) -> Result<(), SubmitError> {
        match self.0.membership.leave_request() {
            Some(request) => self.manifest().submit(request).await.map(drop),
            None => Ok(()),
        }
    }
}
