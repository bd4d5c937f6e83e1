//! The other nodes that this one knows of, and which of them answer. Nothing here does I/O or reads the clock.
//!
//! A peer is judged by missed calls and not by time, so that a process that wakes from a pause does not find everyone
//! dead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::{Reachability, SequencerContact};
use siltlog_metadata::{FormatLevel, NodeId, NodeInfo, State};
use tokio::time::Instant;

use crate::network::PeerError;
use crate::protocol::membership::{Heartbeat, StoreMatch};

/// What this node knows of its peers.
pub(crate) struct Contacts {
    me: Arc<NodeInfo>,
    all: BTreeMap<NodeId, Contact>,
    /// The writers that were listed when this node started. If its store is a copy, they are the original's.
    earlier_writers: BTreeSet<NodeId>,
    /// The writers that have been reachable, and are not known to have stopped.
    running_writers: BTreeMap<NodeId, RunningWriter>,
}

struct Contact {
    node: Arc<NodeInfo>,
    reachability: Reachability,
    /// The calls that the peer has missed since it last answered one.
    misses_since_answer: u32,
    /// The calls that it has missed since it last gave any sign of life, such as a heartbeat of its own or a refusal.
    misses_since_alive: u32,
    answered_at: Option<Instant>,
    /// The peer has been in a round of this node's heartbeats.
    was_called: bool,
    /// A warning has been logged that the peer calls this node but cannot be called.
    was_warned_about: bool,
    /// The peer's last heartbeat says that it is not closed and, if both are writers, that its state lists this node.
    takes_clients: bool,
    /// When the peer first said that it is closed. A heartbeat that says otherwise is an older one that was overtaken.
    closed_at: Option<Instant>,
    /// The peer has said that it is stopping, which it does before it closes.
    is_leaving: bool,
    /// The peer has said that every other node knows of it.
    has_joined: bool,
    store_match: StoreMatch,
    /// The peer's last call or answer showed that it has another store.
    is_foreign: bool,
    /// How often the peer's store has been tested through the bucket alone, because the two cannot talk.
    bucket_tests: u32,
}

struct RunningWriter {
    node: Arc<NodeInfo>,
    /// Since when the writer has been out of reach, if it is.
    lost_at: Option<Instant>,
}

/// What a writer does to learn whether another, which it cannot talk to, has its store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BucketTest {
    LeaveProbe,
    LookForProbe,
}

/// After this many misses a peer no longer counts as answering. A call that times out is one miss, and any more
/// definite failure counts as all of them.
const SILENT_MISSES: u32 = 2;
/// After this many misses with no sign of life, a reader is forgotten and the sequencer takes a writer off the list.
const DEAD_MISSES: u32 = 6;
/// How long a writer that may only be paused stays in Metadata. It is Kafka's `broker.session.timeout.ms`.
const SESSION_TIMEOUT: Duration = Duration::from_secs(9);
/// By this long after a writer has closed, the other nodes have heard so and its producers' connections have ended. It
/// stays listed for longer if a client is slow to read an answer.
const CLOSING_TIME: Duration = Duration::from_secs(1);
const MAX_CONTACTS: usize = 1000;
/// A live writer on this node's store has left its probe within this many rounds.
const PROBE_ROUNDS: u32 = 10;
/// After those rounds, a probe is looked for only once in this many misses. That is still less than the probe's
/// lifetime.
const LATE_PROBE_MISSES: u32 = 20;

impl Contacts {
    pub fn new(me: Arc<NodeInfo>, state: &State) -> Self {
        let earlier_writers = state.writers().map(|writer| writer.id).collect();
        Self { me, all: BTreeMap::new(), earlier_writers, running_writers: BTreeMap::new() }
    }

    /// Takes the list of writers from the chain, and forgets the readers that are gone.
    pub fn refresh(&mut self, now: Instant, state: &State) {
        self.all.retain(|id, contact| match contact.node.is_writer {
            true => state.is_listed(*id),
            false => contact.misses_since_alive < DEAD_MISSES,
        });
        self.earlier_writers.retain(|id| state.is_listed(*id));
        state.writers().for_each(|writer| _ = self.get_or_add(writer));
        let reachable = Vec::from_iter(self.reachable().map(|node| node.id));
        self.running_writers.retain(|id, writer| {
            writer.lost_at = (!reachable.contains(id)).then(|| writer.lost_at.unwrap_or(now));
            writer.lost_at.is_none_or(|at| now - at < SESSION_TIMEOUT)
        });
    }

    /// Returns `None` for this node itself, for one that is only a compactor, and for a new one when there are too
    /// many.
    fn get_or_add(&mut self, node: &NodeInfo) -> Option<&mut Contact> {
        let is_ignored = node.id == self.me.id || !(node.is_writer || node.is_reader);
        if is_ignored || (self.all.len() >= MAX_CONTACTS && !self.all.contains_key(&node.id)) {
            return None;
        }
        Some(self.all.entry(node.id).or_insert_with(|| Contact {
            node: Arc::new(node.clone()),
            reachability: Reachability::Answering,
            misses_since_answer: 0,
            misses_since_alive: 0,
            answered_at: None,
            was_called: false,
            was_warned_about: false,
            takes_clients: false,
            closed_at: None,
            is_leaving: false,
            has_joined: false,
            store_match: StoreMatch::Untested,
            is_foreign: false,
            bucket_tests: 0,
        }))
    }

    /// Whether some peer has not been in a round of heartbeats yet.
    pub fn has_new_peer(&self) -> bool {
        self.all.values().any(|contact| !contact.was_called)
    }

    /// Returns the peers to send a heartbeat to, and counts them as called.
    pub fn begin_round(&mut self) -> Vec<Arc<NodeInfo>> {
        self.all.values_mut().for_each(|contact| contact.was_called = true);
        self.all.values().map(|contact| contact.node.clone()).collect()
    }

    /// Notes a heartbeat whose last commit has been checked. Returns what is known of its sender's store after that.
    pub fn record_heartbeat(&mut self, now: Instant, heartbeat: &Heartbeat, state: &State) -> StoreMatch {
        let sender = &heartbeat.sender;
        let are_writers = self.me.is_writer && sender.is_writer;
        let known = Some(self.store_match(sender.id)).filter(|known| *known != StoreMatch::Untested);
        let store_match = known.unwrap_or(heartbeat.reported_store_match());
        let belongs = if sender.is_writer { state.is_listed(sender.id) } else { store_match == StoreMatch::Same };
        if belongs && let Some(contact) = self.get_or_add(sender) {
            (contact.store_match, contact.is_foreign) = (store_match, store_match == StoreMatch::Different);
            if !contact.is_foreign {
                contact.misses_since_alive = 0;
                contact.closed_at = contact.closed_at.or(heartbeat.is_closed.then_some(now));
                contact.is_leaving |= heartbeat.is_leaving;
                contact.has_joined |= !heartbeat.is_joining;
                contact.takes_clients = contact.closed_at.is_none() && (heartbeat.lists_receiver || !are_writers);
            }
        }
        let takes_clients = self.all.get(&sender.id).is_some_and(|contact| contact.takes_clients);
        if heartbeat.is_closed {
            self.running_writers.remove(&sender.id);
        } else if sender.is_writer && takes_clients && store_match == StoreMatch::Same {
            self.running_writers.insert(sender.id, RunningWriter { node: Arc::new(sender.clone()), lost_at: None });
        }
        // Readers cannot write a probe, so they are trusted on the word of a node that is known to have this store.
        for reader in heartbeat.readers.iter().filter(|reader| store_match == StoreMatch::Same && !reader.is_writer) {
            self.get_or_add(reader);
            self.record_store_test(reader.id, StoreMatch::Same);
        }
        store_match
    }

    /// Notes the result of a test of a peer's store. The first result stands, since neither node changes its store.
    pub fn record_store_test(&mut self, id: NodeId, result: StoreMatch) {
        if let Some(contact) = self.all.get_mut(&id).filter(|contact| contact.store_match == StoreMatch::Untested) {
            (contact.store_match, contact.is_foreign) = (result, result == StoreMatch::Different);
        }
    }

    pub fn store_match(&self, id: NodeId) -> StoreMatch {
        self.all.get(&id).map_or(StoreMatch::Untested, |contact| contact.store_match)
    }

    pub fn is_foreign(&self, id: NodeId) -> bool {
        self.all.get(&id).is_some_and(|contact| contact.is_foreign)
    }

    /// Like [`Self::store_match`], but `None` while the test may still end soon, because the peer answers.
    pub fn settled_store_match(&self, id: NodeId) -> Option<StoreMatch> {
        match self.store_match(id) {
            _ if self.is_foreign(id) => Some(StoreMatch::Different),
            StoreMatch::Same => Some(StoreMatch::Same),
            _ => (self.reachability(id) != Reachability::Answering).then_some(StoreMatch::Untested),
        }
    }

    /// Whether clients may be sent to a listed writer, even if this node cannot reach it. One that joined after this
    /// node started needs no test, because it has written to this very store.
    pub fn shares_store(&self, writer: &NodeInfo) -> bool {
        let needs_test = self.earlier_writers.contains(&writer.id) && leaves_probes(writer);
        !self.is_foreign(writer.id) && (!needs_test || self.store_match(writer.id) == StoreMatch::Same)
    }

    /// Decides what to do in this round about a peer that has not answered its heartbeat.
    pub fn next_bucket_test(&mut self, id: NodeId, state: &State) -> Option<BucketTest> {
        let contact = self.all.get_mut(&id).filter(|contact| contact.store_match == StoreMatch::Untested)?;
        if !state.is_listed(self.me.id) || !leaves_probes(&contact.node) {
            None
        } else if self.earlier_writers.contains(&id) {
            let is_due =
                contact.bucket_tests < PROBE_ROUNDS || contact.misses_since_answer % LATE_PROBE_MISSES < SILENT_MISSES;
            is_due.then_some(BucketTest::LookForProbe)
        } else {
            (std::mem::replace(&mut contact.bucket_tests, 1) == 0).then_some(BucketTest::LeaveProbe)
        }
    }

    /// Notes whether the probe that an earlier writer would have left was found.
    pub fn record_bucket_test(&mut self, id: NodeId, is_found: bool) {
        if is_found {
            self.record_store_test(id, StoreMatch::Same);
        } else if let Some(contact) = self.all.get_mut(&id) {
            contact.bucket_tests = contact.bucket_tests.saturating_add(1);
        }
    }

    /// Notes that the peer has called this node, and warns once if no call in the other direction has ever succeeded.
    pub fn record_incoming_call(&mut self, id: NodeId) {
        let Some(contact) = self.all.get_mut(&id) else { return };
        let is_one_way = contact.reachability != Reachability::Answering && contact.answered_at.is_none();
        if is_one_way && !contact.was_warned_about {
            contact.was_warned_about = true;
            let address = &contact.node.peer_address;
            tracing::warn!("a node calls this one, but cannot be reached at {address}; check its --peer-advertise");
        }
    }

    /// Notes that the peer has answered a call.
    pub fn record_answer(&mut self, now: Instant, id: NodeId) {
        if let Some(contact) = self.all.get_mut(&id) {
            if std::mem::replace(&mut contact.reachability, Reachability::Answering) != Reachability::Answering {
                tracing::info!("the node at {} answers again", contact.node.peer_address);
            }
            (contact.misses_since_answer, contact.misses_since_alive, contact.answered_at) = (0, 0, Some(now));
        }
    }

    /// Notes that a call to the peer has failed, and logs it if the peer counted as answering until now.
    pub fn record_miss(&mut self, id: NodeId, error: &PeerError) {
        if !matches!(error, PeerError::Lost(_)) {
            self.running_writers.remove(&id);
        }
        let Some(contact) = self.all.get_mut(&id) else { return };
        contact.is_foreign |= error.is_other_store();
        // A refusal is no sign of life from a writer whose probe never came. Otherwise a copy that is served with
        // another secret would leave its groups to the original's writers forever.
        let left_no_probe = contact.store_match == StoreMatch::Untested && contact.bucket_tests >= PROBE_ROUNDS;
        let (misses, reachability) = match error {
            PeerError::Refused(_) if left_no_probe => (SILENT_MISSES, Reachability::Silent),
            PeerError::Lost(_) => (1, Reachability::Silent),
            PeerError::Foreign(_) => (SILENT_MISSES, Reachability::Silent),
            PeerError::Gone(_) => (SILENT_MISSES, Reachability::Gone),
            PeerError::Refused(_) => (SILENT_MISSES, Reachability::Refusing),
        };
        contact.misses_since_answer = contact.misses_since_answer.saturating_add(misses);
        contact.misses_since_alive = match reachability {
            Reachability::Refusing => 0,
            _ => contact.misses_since_alive.saturating_add(misses),
        };
        if contact.misses_since_answer < SILENT_MISSES
            || std::mem::replace(&mut contact.reachability, reachability) != Reachability::Answering
        {
            return;
        }
        let address = Some(contact.node.peer_address.clone()).filter(|address| !address.is_empty());
        let address = address.unwrap_or_else(|| contact.node.kafka_address());
        match error {
            PeerError::Refused(_) | PeerError::Foreign(_) => {
                tracing::warn!("cannot work with the node at {address}: {error}")
            }
            PeerError::Gone(_) | PeerError::Lost(_) => tracing::info!("the node at {address} is out of reach: {error}"),
        }
    }

    fn reachability(&self, id: NodeId) -> Reachability {
        self.all.get(&id).map_or(Reachability::Answering, |contact| contact.reachability)
    }

    /// How the calls to a peer have gone, in the form in which the manifest asks it of the sequencer.
    pub fn contact(&self, id: NodeId) -> SequencerContact {
        let answered_at = self.all.get(&id).and_then(|contact| contact.answered_at);
        SequencerContact { reachability: self.reachability(id), answered_at }
    }

    /// Whether the peer has yet to say that it has joined, has said that it is leaving, or has only just closed.
    pub fn is_joining_or_leaving(&self, now: Instant, id: NodeId) -> bool {
        self.all.get(&id).is_none_or(|contact| match contact.closed_at {
            Some(closed_at) => now - closed_at < CLOSING_TIME,
            None => !contact.has_joined || contact.is_leaving,
        })
    }

    /// The peers that clients may be sent to.
    pub fn reachable(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        let is_reachable = |contact: &&Contact| {
            contact.takes_clients
                && contact.reachability == Reachability::Answering
                && contact.store_match == StoreMatch::Same
        };
        self.all.values().filter(is_reachable).map(|contact| &contact.node)
    }

    /// The other writers in `state` that count as answering, and are not known to have another store.
    pub fn answering_writers(&self, state: &State) -> Vec<Arc<NodeInfo>> {
        let answers = |id| id != self.me.id && !self.is_foreign(id) && self.reachability(id) == Reachability::Answering;
        state.writers().filter(|writer| answers(writer.id)).cloned().collect()
    }

    /// The writers that are reachable, or were so until recently and may only be paused.
    pub fn running_writers(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.running_writers.values().map(|writer| &writer.node)
    }

    /// A writer that has long given no sign of life, and that `state` still lists.
    pub fn dead_writer(&self, state: &State) -> Option<NodeId> {
        let is_dead = |contact: &&Contact| contact.node.is_writer && contact.misses_since_alive >= DEAD_MISSES;
        self.all.values().filter(is_dead).map(|contact| contact.node.id).find(|id| state.is_listed(*id))
    }
}

/// Whether a node leaves probes in its store. Writers of the first release do not, and they announce no format level.
fn leaves_probes(node: &NodeInfo) -> bool {
    node.is_writer && node.id.format_level() > FormatLevel::FIRST
}
