//! What a server asks of the manifest, beyond what a one-off command does.

use std::sync::Arc;

use bytes::Bytes;
use siltlog_metadata::NodeInfo;
use tokio::sync::oneshot;

use super::peers::{self, Membership, PeerError, Peers, Standing, feed, greeter};
use super::{Manifest, inbox};
use crate::SubmitError;

impl Manifest {
    /// Makes this process one of the cluster's servers. What it returns resolves once the others know of it; it works
    /// before that, and whether or not that is awaited.
    pub fn join(&self, membership: Membership) -> impl Future<Output = ()> + use<> {
        let (head, peers) = (&self.head, Arc::new(Peers::new(membership, self.follower.clone(), &self.snapshot())));
        head.rhythm.lock().spacing = peers.flush_interval;
        assert!(head.peers.set(peers.clone()).is_ok(), "a process joins once");
        let (settled, is_settled) = oneshot::channel();
        head.spawn(feed::follow_for_ever(head.clone(), peers.clone()));
        if peers.me.is_writer {
            head.spawn(inbox::empty_for_ever(head.clone()));
        }
        head.spawn(greeter::run(head.clone(), peers, settled));
        head.stir();
        async { _ = is_settled.await }
    }

    /// Answers what another server has sent through its [`crate::Network`].
    pub async fn answer(&self, message: Bytes) -> Bytes {
        peers::answer(&self.head, message).await
    }

    /// The servers that clients may be sent to: those that this one can reach, and itself unless it is closed
    /// or is only a compactor.
    pub fn servers(&self) -> Vec<Arc<NodeInfo>> {
        let Some(peers) = self.head.peers.get() else { return Vec::new() };
        let (state, contacts) = (self.snapshot(), peers.contacts.lock());
        let others = contacts.reachable().filter(|member| !member.is_writer || state.lists(member.id));
        let takes_clients = !peers.is_closed() && (peers.me.is_writer || peers.me.is_reader);
        Some(&peers.me).filter(|_| takes_clients).into_iter().chain(others).cloned().collect()
    }

    /// The listed writers, without those that are known to have another store. A copy of a store lists the original's.
    pub fn writers(&self) -> Vec<Arc<NodeInfo>> {
        let is_foreign = |id| self.head.peers.get().is_some_and(|peers| peers.contacts.lock().is_foreign(id));
        self.snapshot().writers().filter(|writer| !is_foreign(writer.id)).cloned().collect()
    }

    /// The other listed writers that answer this node. One that is joining or has closed is among them, though no client is
    /// sent to it from here.
    pub fn answering_writers(&self) -> Vec<Arc<NodeInfo>> {
        let Some(peers) = self.head.peers.get() else { return Vec::new() };
        let (state, contacts) = (self.snapshot(), peers.contacts.lock());
        let answers = |id| id != peers.me.id && !contacts.is_foreign(id) && contacts.standing(id) == Standing::Answers;
        state.writers().filter(|writer| answers(writer.id)).cloned().collect()
    }

    /// Whether one of [`Self::answering_writers`] is joining or leaving. Until that is over, [`Self::servers`] may differ
    /// from node to node.
    pub fn are_writers_changing(&self) -> bool {
        let Some(peers) = self.head.peers.get() else { return false };
        self.answering_writers().iter().any(|writer| peers.contacts.lock().is_joining_or_leaving(writer.id))
    }

    /// Whether a listed writer is known to have this store, so that clients may be sent to it.
    pub fn shares_store_with(&self, writer: &NodeInfo) -> bool {
        self.head.peers.get().is_some_and(|peers| peers.contacts.lock().shares_store(writer))
    }

    /// Succeeds if `peer` has this store, so that a client's request may be relayed to it. It waits for the test if the
    /// two have only just met.
    pub async fn confirm_same_store(&self, peer: &NodeInfo) -> Result<(), PeerError> {
        peers::confirm_same_store(&self.head, peer).await
    }

    /// The writers that have dropped out of [`Self::servers`] in the last few seconds, and are not known to have stopped.
    pub fn recently_lost_writers(&self) -> Vec<Arc<NodeInfo>> {
        let Some(peers) = self.head.peers.get() else { return Vec::new() };
        let servers = self.servers();
        let is_lost = |writer: &&Arc<NodeInfo>| servers.iter().all(|server| server.id != writer.id);
        peers.contacts.lock().running_writers().filter(is_lost).cloned().collect()
    }

    /// Tells the other servers to stop sending clients here. Submissions still land.
    pub async fn announce_closed(&self) {
        if let Some(peers) = self.head.peers.get() {
            greeter::announce_closed(&self.head, peers).await;
        }
    }

    /// Hurries what is in flight, here and at the sequencer. Clients are still sent here.
    pub async fn announce_leaving(&self) {
        if let Some(peers) = self.head.peers.get() {
            greeter::announce_leaving(&self.head, peers).await;
        }
    }

    /// Takes this writer off the chain's list. If it is the sequencer, one that it can reach becomes that.
    pub async fn leave(&self) -> Result<(), SubmitError> {
        match self.head.peers.get().and_then(|peers| greeter::departure(&self.head, peers)) {
            Some(request) => self.submit(request).await.map(drop),
            None => Ok(()),
        }
    }
}
