//! A server's dealings with the others. None of it is needed for safety: without it they still meet in the bucket.

mod contacts;
pub(super) mod feed;
pub(super) mod greeter;
mod message;
mod probes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_metadata::wire::SubmissionBatch;
use siltlog_metadata::{NodeInfo, State};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use self::contacts::Contacts;
pub(super) use self::contacts::Standing;
use self::message::{Forward, Mark, Speech, StoreMatch};
use self::probes::Probes;
use super::follower::Follower;
use super::head::Head;

/// The peer channel, as a caller sees it.
pub trait Network: Send + Sync {
    /// Brings `message` to that very node's [`crate::Manifest::answer`], and returns what that gives.
    fn call(&self, to: &NodeInfo, message: Bytes) -> BoxFuture<'static, Result<Bytes, PeerError>>;
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum PeerError {
    /// Nothing listens there, or another node does.
    #[error("{0}")]
    Gone(String),
    /// It is alive, and has another secret or version.
    #[error("{0}")]
    Refused(String),
    /// It belongs to another store, or lies where we may not call.
    #[error("{0}")]
    Foreign(String),
    /// The call may or may not have arrived.
    #[error("{0}")]
    Lost(String),
}

/// What makes a process a server.
pub struct Membership {
    pub me: NodeInfo,
    pub network: Arc<dyn Network>,
    /// The time between its commits when it is the sequencer for others.
    pub flush_interval: Duration,
    /// For the submissions that others send it.
    pub forwarded_bytes: usize,
}

pub(super) struct Peers {
    pub me: Arc<NodeInfo>,
    pub flush_interval: Duration,
    pub guest_bytes: usize,
    pub joined_at: Instant,
    pub contacts: Mutex<Contacts>,
    pub backlog: Mutex<feed::Backlog>,
    probes: Mutex<Probes>,
    /// Wakes the greeter.
    introduced: Notify,
    is_leaving: AtomicBool,
    is_joining: AtomicBool,
    is_closed: AtomicBool,
    network: Arc<dyn Network>,
    follower: Follower,
}

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a peer that is ahead of us is waited for, before the bucket is asked.
const FEED_TIMEOUT: Duration = Duration::from_millis(100);
const OTHER_BUCKET: &str = "one of the two has a copy of the other's store, or another store";
const NOT_UNDERSTOOD: &str = "a message was not understood; the two may be different versions of Siltlog";

impl Peers {
    pub fn new(membership: Membership, follower: Follower, state: &State) -> Self {
        let Membership { me, network, flush_interval, forwarded_bytes: guest_bytes } = membership;
        let me = Arc::new(me);
        Self {
            contacts: Mutex::new(Contacts::new(me.clone(), state)),
            probes: Mutex::default(),
            backlog: Mutex::default(),
            joined_at: Instant::now(),
            introduced: Notify::new(),
            is_leaving: AtomicBool::new(false),
            is_joining: AtomicBool::new(true),
            is_closed: AtomicBool::new(false),
            me,
            flush_interval,
            guest_bytes,
            network,
            follower,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(SeqCst)
    }

    async fn call(&self, to: &NodeInfo, speech: Speech, patience: Duration) -> Result<Speech, PeerError> {
        let message = speech.seal();
        let patience = patience + Duration::from_millis(message.len() as u64 >> 13);
        let answer = timeout(patience, self.network.call(to, message)).await;
        let answer = answer.map_err(|_| PeerError::Lost(format!("no answer in {} s", patience.as_secs())))??;
        match Speech::open(&answer).ok_or_else(not_understood)? {
            Speech::Refusal(why) => Err(PeerError::Refused(why)),
            Speech::Foreign(why) => Err(PeerError::Foreign(why)),
            Speech::Unable(why) => Err(PeerError::Lost(why)),
            speech => Ok(speech),
        }
    }

    fn missed(&self, head: &Head, peer: &NodeInfo, error: &PeerError) {
        self.contacts.lock().missed(peer.id, error);
        head.stir();
    }

    /// Checks that a peer's last commit is in our bucket. A copy of a store has the same cluster id and lists the same
    /// writers, and a server on it must not be mixed up with theirs.
    async fn vet(&self, head: &Head, mark: Mark) -> Result<(), PeerError> {
        let mut states = head.state.subscribe();
        if timeout(FEED_TIMEOUT, states.wait_for(|state| state.next_slot() > mark.slot)).await.is_err() {
            return self.vet_in_bucket(mark).await;
        }
        verdict(&head.snapshot(), mark)
    }

    async fn vet_in_bucket(&self, mark: Mark) -> Result<(), PeerError> {
        verdict(&*self.follower.sync().await.map_err(|error| PeerError::Lost(error.to_string()))?, mark)
    }
}

fn verdict(state: &State, mark: Mark) -> Result<(), PeerError> {
    let is_ours = state.has_commit(mark.slot, mark.commit) != Some(false);
    if is_ours { Ok(()) } else { Err(other_store()) }
}

fn other_store() -> PeerError {
    PeerError::Foreign(OTHER_BUCKET.into())
}

/// Waits, if the two have only just met, until `peer` is known to have our store.
pub(super) async fn confirm_same_store(head: &Head, peer: &NodeInfo) -> Result<(), PeerError> {
    let untested = || PeerError::Lost("it is not known yet to have this node's store".into());
    let (peers, mut stirred) = (head.peers.get().ok_or_else(untested)?, head.stirred.subscribe());
    let verdict = || {
        let contacts = peers.contacts.lock();
        match contacts.store_match(peer.id) {
            _ if contacts.is_foreign(peer.id) => Some(Err(other_store())),
            StoreMatch::Same => Some(Ok(())),
            _ => (contacts.standing(peer.id) != Standing::Answers).then(|| Err(untested())),
        }
    };
    let decided = async {
        loop {
            if let Some(verdict) = verdict() {
                return verdict;
            }
            let _ = stirred.changed().await;
        }
    };
    timeout(CALL_TIMEOUT, decided).await.unwrap_or_else(|_| Err(untested()))
}

fn not_understood() -> PeerError {
    PeerError::Refused(NOT_UNDERSTOOD.into())
}

/// Returns whether the sequencer took the parcel.
pub(super) async fn forward(head: &Head, sequencer: &NodeInfo, parcel: SubmissionBatch) -> bool {
    let Some(peers) = head.peers.get() else { return false };
    let speech = Speech::Forward(Forward { sender: peers.me.id, mark: Mark::of(&head.snapshot()), parcel });
    match head.unless_deposed(sequencer.id, peers.call(sequencer, speech, CALL_TIMEOUT)).await {
        Some(Ok(answer)) => answer == Speech::Taken(true),
        Some(Err(error)) => {
            peers.missed(head, sequencer, &error);
            false
        }
        None => false,
    }
}

pub(super) async fn answer(head: &Head, message: Bytes) -> Bytes {
    let answer = match (head.peers.get(), Speech::open(&message)) {
        (None, _) => Err(PeerError::Lost("it is starting".into())),
        (Some(peers), Some(Speech::Card(card))) => greeter::receive(head, peers, card).await.map(Speech::Card),
        (Some(peers), Some(Speech::Forward(forward))) => receive(head, peers, forward).await.map(Speech::Taken),
        (Some(peers), Some(Speech::Follow(from))) => Ok(Speech::Feed(feed::serve(head, peers, from).await)),
        _ => Err(not_understood()),
    };
    let excuse = |error| match error {
        PeerError::Refused(why) => Speech::Refusal(why),
        PeerError::Foreign(why) => Speech::Foreign(why),
        PeerError::Gone(why) | PeerError::Lost(why) => Speech::Unable(why),
    };
    answer.unwrap_or_else(excuse).seal()
}

async fn receive(head: &Head, peers: &Peers, forward: Forward) -> Result<bool, PeerError> {
    peers.vet(head, forward.mark).await?;
    let handed = forward.parcel.unpack().map_err(|_| not_understood())?;
    // A writer joins through the bucket, so being listed shows that its segments are in this one.
    Ok(head.snapshot().lists(forward.sender) && head.admit(handed))
}
