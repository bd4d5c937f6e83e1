//! Calls the other nodes, and holds the [`Contacts`] for the tasks that share them.
//!
//! A method that needs the newest state or the time reads it once it has the lock, so that a task that was held up
//! cannot undo what a newer state has brought.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::SequencerContact;
use siltlog_metadata::{NodeId, NodeInfo, State};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::contacts::{BucketTest, Contacts};
use crate::network::{Network, PeerError};
use crate::protocol::PeerApi;
use crate::protocol::membership::{Heartbeat, PeerMessage, StoreMatch};

/// This node's peers. The manifest holds this as its client, so this must hold no handle on the manifest.
pub(crate) struct Peers {
    me: Arc<NodeInfo>,
    network: Arc<dyn Network>,
    states: watch::Receiver<Arc<State>>,
    contacts: Mutex<Contacts>,
}

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A call gets a millisecond more for each this many bytes of its request.
const BYTES_PER_MS: u64 = 8 << 10;

impl Peers {
    pub fn new(me: Arc<NodeInfo>, network: Arc<dyn Network>, states: watch::Receiver<Arc<State>>) -> Self {
        let contacts = Mutex::new(Contacts::new(me.clone(), &states.borrow()));
        Self { me, network, states, contacts }
    }

    pub fn me(&self) -> &Arc<NodeInfo> {
        &self.me
    }

    fn snapshot(&self) -> Arc<State> {
        self.states.borrow().clone()
    }

    /// Sends a request and returns its answer, or the error that the answer reports. The caller records how it went.
    pub async fn call(&self, to: &NodeInfo, request: PeerMessage, limit: Duration) -> Result<PeerMessage, PeerError> {
        let request = request.into_bytes();
        let limit = limit + Duration::from_millis(request.len() as u64 / BYTES_PER_MS);
        let answer = timeout(limit, self.network.call(to, PeerApi::Membership, request)).await;
        let answer = answer.map_err(|_| PeerError::Lost(format!("no answer in {} s", limit.as_secs())))??;
        PeerMessage::parse(&answer).ok_or_else(PeerError::not_understood)?.into_result()
    }
}

/// Changes to the contacts. [`Contacts`] describes each.
impl Peers {
    pub fn refresh(&self) {
        self.contacts.lock().refresh(Instant::now(), &self.snapshot());
    }

    /// Refreshes the contacts from `state`, and returns whether one of them has not been sent a heartbeat yet.
    pub fn refresh_and_find_new_peer(&self, state: &State) -> bool {
        let mut contacts = self.contacts.lock();
        contacts.refresh(Instant::now(), state);
        contacts.has_new_peer()
    }

    /// Refreshes the contacts, and returns the peers to send a heartbeat to.
    pub fn begin_round(&self) -> Vec<Arc<NodeInfo>> {
        let mut contacts = self.contacts.lock();
        contacts.refresh(Instant::now(), &self.snapshot());
        contacts.begin_round()
    }

    pub fn record_heartbeat(&self, heartbeat: &Heartbeat) -> StoreMatch {
        self.contacts.lock().record_heartbeat(Instant::now(), heartbeat, &self.snapshot())
    }

    pub fn record_incoming_call(&self, id: NodeId) {
        self.contacts.lock().record_incoming_call(id);
    }

    pub fn record_answer(&self, id: NodeId) {
        self.contacts.lock().record_answer(Instant::now(), id);
    }

    /// The manifest must be woken after this, because its route may have changed.
    pub fn record_miss(&self, id: NodeId, error: &PeerError) {
        self.contacts.lock().record_miss(id, error);
    }

    pub fn record_store_test(&self, id: NodeId, result: StoreMatch) {
        self.contacts.lock().record_store_test(id, result);
    }

    pub fn next_bucket_test(&self, id: NodeId) -> Option<BucketTest> {
        self.contacts.lock().next_bucket_test(id, &self.snapshot())
    }

    pub fn record_bucket_test(&self, id: NodeId, is_found: bool) {
        self.contacts.lock().record_bucket_test(id, is_found);
    }
}

/// Questions about the contacts. [`Contacts`] describes each.
impl Peers {
    pub fn has_new_peer(&self) -> bool {
        self.contacts.lock().has_new_peer()
    }

    pub fn contact(&self, id: NodeId) -> SequencerContact {
        self.contacts.lock().contact(id)
    }

    pub fn store_match(&self, id: NodeId) -> StoreMatch {
        self.contacts.lock().store_match(id)
    }

    pub fn settled_store_match(&self, id: NodeId) -> Option<StoreMatch> {
        self.contacts.lock().settled_store_match(id)
    }

    pub fn is_foreign(&self, id: NodeId) -> bool {
        self.contacts.lock().is_foreign(id)
    }

    pub fn shares_store(&self, writer: &NodeInfo) -> bool {
        self.contacts.lock().shares_store(writer)
    }

    pub fn is_joining_or_leaving(&self, id: NodeId) -> bool {
        self.contacts.lock().is_joining_or_leaving(Instant::now(), id)
    }

    pub fn reachable(&self) -> Vec<Arc<NodeInfo>> {
        self.contacts.lock().reachable().cloned().collect()
    }

    /// What a heartbeat to `id` tells it: whether it has this node's store, and which readers this node can reach.
    pub fn store_match_and_readers(&self, id: NodeId) -> (StoreMatch, Vec<NodeInfo>) {
        let contacts = self.contacts.lock();
        let readers = contacts.reachable().filter(|node| !node.is_writer).map(|node| NodeInfo::clone(node));
        (contacts.store_match(id), readers.collect())
    }

    pub fn answering_writers(&self, state: &State) -> Vec<Arc<NodeInfo>> {
        self.contacts.lock().answering_writers(state)
    }

    pub fn running_writers(&self) -> Vec<Arc<NodeInfo>> {
        self.contacts.lock().running_writers().cloned().collect()
    }

    pub fn dead_writer(&self, state: &State) -> Option<NodeId> {
        self.contacts.lock().dead_writer(state)
    }
}
