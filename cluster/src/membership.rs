//! Heartbeats, and keeping the chain's list of writers true.
//!
//! Every writer and reader sends a heartbeat to every other once a second. A compactor that runs alone sends them too,
//! to learn which nodes have its store. It has no port, so it receives none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use siltlog_manifest::{CommitRoute, PendingOutcome, Reachability};
use siltlog_metadata::{Leave, NodeInfo, Request, State};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::contacts::BucketTest;
use crate::context::NodeContext;
use crate::network::PeerError;
use crate::peers::CALL_TIMEOUT;
use crate::probes::Probes;
use crate::protocol::membership::{Heartbeat, LastCommit, PeerMessage, StoreMatch};

/// Sends and answers this node's heartbeats, and knows whether it is joining or has closed.
pub(crate) struct Membership {
    context: NodeContext,
    probes: Probes,
    /// Wakes the heartbeat task when a heartbeat has come in, since that may have brought a new peer.
    heartbeat_received: Notify,
    is_joining: AtomicBool,
    is_closed: AtomicBool,
}

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

impl Membership {
    pub fn new(context: NodeContext) -> Self {
        Self {
            probes: Probes::new(context.manifest().clone(), context.me().id),
            context,
            heartbeat_received: Notify::new(),
            is_joining: AtomicBool::new(true),
            is_closed: AtomicBool::new(false),
        }
    }

    /// Sends rounds of heartbeats forever. `joined` is told when the others know of this node, and it of them.
    pub async fn run(self: Arc<Self>, joined: oneshot::Sender<()>) {
        let (manifest, peers, me) = (self.context.manifest(), self.context.peers(), self.context.me());
        let is_listed = |state: &State| !me.is_writer || state.is_listed(me.id);
        let (mut states, mut joined) = (manifest.subscribe(), Some(joined));
        let mut list_change = None::<PendingOutcome>;
        loop {
            let (began_at, was_listed) = (Instant::now(), is_listed(&manifest.snapshot()));
            self.send_round().await;
            self.probes.delete_expired();
            let is_known = was_listed && !peers.has_new_peer();
            // The others hold their Metadata answers until they hear this, so the next round begins at once.
            let has_just_joined = is_known && self.is_joining.swap(false, SeqCst) && me.is_writer;
            self.is_joining.fetch_or(!was_listed, SeqCst);
            if is_known && let Some(joined) = joined.take() {
                let _ = joined.send(());
            }
            if list_change.as_mut().is_none_or(|pending| pending.now_or_never().is_some()) {
                list_change = self.next_list_change(joined.is_some()).map(|request| manifest.submit(request));
            }
            loop {
                let is_round_due = {
                    let state = states.borrow_and_update().clone();
                    let has_new_peer = peers.refresh_and_find_new_peer(&state);
                    has_just_joined || has_new_peer || (is_listed(&state) && !was_listed)
                };
                tokio::select! {
                    biased;
                    () = std::future::ready(()), if is_round_due => break,
                    () = sleep_until(began_at + HEARTBEAT_INTERVAL) => break,
                    () = self.heartbeat_received.notified() => {}
                    _ = states.changed() => {}
                }
            }
        }
    }

    /// The change that this node should make to the list of writers: the sequencer drops a dead writer, and any other
    /// writer adds itself. `is_first_join` says that this node has never finished joining.
    fn next_list_change(&self, is_first_join: bool) -> Option<Request> {
        let (manifest, peers, me) = (self.context.manifest(), self.context.peers(), self.context.me());
        let state = manifest.snapshot();
        let route = manifest.route(&state);
        if route == CommitRoute::Sequence {
            return peers.dead_writer(&state).map(|writer| Request::Leave(Leave { writer, successor: None }));
        }
        let is_missing = me.is_writer && !manifest.is_leaving() && !state.is_listed(me.id);
        // A writer that the sequencer cannot hear would only be found dead again, and an idle cluster would write
        // forever.
        let contact = state.sequencer().map(|sequencer| peers.contact(sequencer.id));
        let sequencer_answers = contact
            .is_some_and(|contact| contact.answered_at.is_some() && contact.reachability == Reachability::Answering);
        let joins = is_missing && (is_first_join || sequencer_answers) && !matches!(route, CommitRoute::Claim { .. });
        joins.then(|| Request::Join(NodeInfo::clone(me)))
    }

    /// Sends a heartbeat to every peer, and waits until each has answered or failed to.
    async fn send_round(&self) {
        let peers = self.context.peers().begin_round();
        join_all(peers.iter().map(|peer| self.send_heartbeat(peer))).await;
    }

    async fn send_heartbeat(&self, peer: &NodeInfo) {
        match self.exchange_and_test_store(peer).await {
            Ok(()) => {
                self.context.peers().record_answer(peer.id);
                self.context.manifest().wake();
            }
            Err(error) => {
                self.context.record_miss(peer, &error);
                self.test_store_through_bucket(peer).await;
            }
        }
    }

    /// Exchanges heartbeats. If the answer offers a probe, looks for it and tells the peer the result in a second
    /// exchange.
    async fn exchange_and_test_store(&self, peer: &NodeInfo) -> Result<(), PeerError> {
        if self.context.peers().store_match(peer.id) == StoreMatch::Different {
            return Err(PeerError::other_store());
        }
        let asked_at = Instant::now();
        let Some(probe) = self.exchange(peer, None).await?.probe else { return Ok(()) };
        let result = self.probes.look_for(&probe, asked_at).await;
        if result != StoreMatch::Untested {
            self.context.peers().record_store_test(peer.id, result);
            self.exchange(peer, Some(probe)).await?;
        }
        Ok(())
    }

    /// Sends this node's heartbeat, and records and returns the peer's.
    async fn exchange(&self, peer: &NodeInfo, probe: Option<String>) -> Result<Heartbeat, PeerError> {
        let request = PeerMessage::Heartbeat(self.heartbeat_for(peer, probe));
        let PeerMessage::Heartbeat(theirs) = self.context.peers().call(peer, request, CALL_TIMEOUT).await? else {
            return Err(PeerError::not_understood());
        };
        self.check_and_record(&theirs).await.map(|_| theirs)
    }

    /// Records a peer's heartbeat. Fails if its sender has another store.
    async fn check_and_record(&self, theirs: &Heartbeat) -> Result<StoreMatch, PeerError> {
        self.context.check_last_commit(theirs.last_commit).await?;
        let store_match = self.context.peers().record_heartbeat(theirs);
        if store_match == StoreMatch::Different { Err(PeerError::other_store()) } else { Ok(store_match) }
    }

    /// Takes the next step of the test for two writers that cannot talk to each other.
    async fn test_store_through_bucket(&self, peer: &NodeInfo) {
        match self.context.peers().next_bucket_test(peer.id) {
            Some(BucketTest::LeaveProbe) => self.probes.leave_for(peer.id),
            Some(BucketTest::LookForProbe) => {
                if let Some(is_found) = self.probes.was_left_by(peer.id).await {
                    self.context.peers().record_bucket_test(peer.id, is_found);
                }
            }
            None => {}
        }
    }

    /// Records a peer's heartbeat, and answers it with this node's.
    pub async fn answer(&self, theirs: Heartbeat) -> Result<Heartbeat, PeerError> {
        let (manifest, sender) = (self.context.manifest(), &theirs.sender);
        if let Some(probe) = &theirs.probe {
            self.probes.delete(probe);
            if theirs.reported_store_match() == StoreMatch::Different {
                tracing::warn!("cannot work with the node at {}: {}", sender.kafka_address(), PeerError::other_store());
            }
        }
        let store_match = self.check_and_record(&theirs).await?;
        self.context.peers().record_incoming_call(sender.id);
        self.heartbeat_received.notify_one();
        if theirs.is_leaving {
            manifest.expedite_commit();
        }
        // The result of a probe also wakes whoever waits in `Cluster::confirm_same_store`.
        if theirs.is_leaving || theirs.probe.is_some() {
            manifest.wake();
        }
        let needs_probe = store_match == StoreMatch::Untested && self.context.me().is_writer;
        let probe = if needs_probe { self.probes.offer(sender.id).await } else { None };
        Ok(self.heartbeat_for(sender, probe))
    }

    fn heartbeat_for(&self, receiver: &NodeInfo, probe: Option<String>) -> Heartbeat {
        let state = self.context.manifest().snapshot();
        let (store_match, readers) = self.context.peers().store_match_and_readers(receiver.id);
        Heartbeat {
            sender: NodeInfo::clone(self.context.me()),
            last_commit: LastCommit::of(&state),
            is_closed: self.is_closed(),
            is_leaving: self.context.manifest().is_leaving(),
            is_joining: self.is_joining.load(SeqCst),
            lists_receiver: state.is_listed(receiver.id),
            store_match: Some(store_match.into()),
            probe,
            readers,
        }
    }

    /// Whether this node has told the others to send it no more clients.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub async fn announce_closed(&self) {
        self.is_closed.store(true, SeqCst);
        self.announce_leaving().await;
    }

    pub async fn announce_leaving(&self) {
        self.context.manifest().begin_leaving();
        self.send_round().await;
    }

    /// The request that takes this node off the list of writers, and passes the sequencer's role on if it has it. There
    /// is none if it is not listed.
    pub fn leave_request(&self) -> Option<Request> {
        let (state, me) = (self.context.manifest().snapshot(), self.context.me().id);
        let successor = self.context.peers().reachable().iter().map(|node| node.id).find(|id| state.is_listed(*id));
        state.is_listed(me).then_some(Request::Leave(Leave { writer: me, successor }))
    }
}
