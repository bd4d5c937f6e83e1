//! The other servers that this one knows of, and which of them answer. No I/O.
//!
//! It counts missed calls and not time, so that a process that wakes from a pause does not find everyone dead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{FormatLevel, NodeId, NodeInfo, State};
use tokio::time::Instant;

use super::message::{Card, StoreMatch};
use super::{OTHER_BUCKET, PeerError};

pub struct Contacts {
    me: Arc<NodeInfo>,
    all: BTreeMap<NodeId, Contact>,
    /// The writers that were listed when this node started. If its store is a copy, they are the original's.
    earlier_writers: BTreeSet<NodeId>,
    /// The writers that have been reachable and are not known to have stopped, each with the time when it was lost, if it was.
    running: BTreeMap<NodeId, (Arc<NodeInfo>, Option<Instant>)>,
}

struct Contact {
    member: Arc<NodeInfo>,
    standing: Standing,
    /// Since it last answered.
    misses: u32,
    /// Since it last gave any sign of life.
    absences: u32,
    answered_at: Option<Instant>,
    is_greeted: bool,
    is_reported: bool,
    /// Its last card says that it is staying, and, if both are writers, that its chain lists us.
    is_willing: bool,
    /// When it first said that it is closed. A card that says otherwise is an older one that was overtaken.
    closed_at: Option<Instant>,
    /// It has said that it is stopping, which it does before it closes.
    is_leaving: bool,
    /// It has said that every other node knows of it.
    has_joined: bool,
    store_match: StoreMatch,
    /// Its last call or answer showed that it has another store.
    is_foreign: bool,
    /// How often the store has been tested through the bucket alone, since the two cannot talk.
    bucket_tests: u32,
}

/// What a writer does to learn whether another, which it cannot talk to, has its store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BucketTest {
    LeaveProbe,
    LookForProbe,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Or has not yet failed to.
    Answers,
    Silent,
    /// Nothing listens at its address.
    Gone,
    /// It is alive, and we cannot talk to it.
    Refuses,
}

/// A call that times out counts as one, and any plainer failure as all of these.
const SILENT_MISSES: u32 = 2;
const DEAD_ABSENCES: u32 = 6;
/// How long a writer that may only be paused stays in Metadata. It is Kafka's `broker.session.timeout.ms`.
const SESSION_TIMEOUT: Duration = Duration::from_secs(9);
/// By this long after a writer has closed, the other nodes have heard so and its producers' connections have ended. It stays
/// listed for longer if a client is slow to read an answer.
const CLOSING_TIME: Duration = Duration::from_secs(1);
const MAX_CONTACTS: usize = 1000;
/// A live writer on our store has left its probe within this many rounds.
const PROBE_ROUNDS: u32 = 10;
/// After that its probe is looked for only once in this many misses, which is less than the time for which it stays.
const LATE_PROBE_MISSES: u32 = 20;

impl Contacts {
    pub fn new(me: Arc<NodeInfo>, state: &State) -> Self {
        let earlier_writers = state.writers().map(|writer| writer.id).collect();
        Self { me, all: BTreeMap::new(), earlier_writers, running: BTreeMap::new() }
    }

    /// Takes the list of writers from the chain, and forgets the readers that are gone.
    pub fn review(&mut self, state: &State) {
        self.all.retain(|id, contact| match contact.member.is_writer {
            true => state.lists(*id),
            false => contact.absences < DEAD_ABSENCES,
        });
        self.earlier_writers.retain(|id| state.lists(*id));
        state.writers().for_each(|writer| _ = self.entry(writer));
        let reachable = Vec::from_iter(self.reachable().map(|member| member.id));
        self.running.retain(|id, (_, lost_at)| {
            *lost_at = (!reachable.contains(id)).then(|| lost_at.unwrap_or_else(Instant::now));
            lost_at.is_none_or(|at| at.elapsed() < SESSION_TIMEOUT)
        });
    }

    fn entry(&mut self, member: &NodeInfo) -> Option<&mut Contact> {
        let is_ignored = member.id == self.me.id || !(member.is_writer || member.is_reader);
        if is_ignored || (self.all.len() >= MAX_CONTACTS && !self.all.contains_key(&member.id)) {
            return None;
        }
        Some(self.all.entry(member.id).or_insert_with(|| Contact {
            member: Arc::new(member.clone()),
            standing: Standing::Answers,
            misses: 0,
            absences: 0,
            answered_at: None,
            is_greeted: false,
            is_reported: false,
            is_willing: false,
            closed_at: None,
            is_leaving: false,
            has_joined: false,
            store_match: StoreMatch::Untested,
            is_foreign: false,
            bucket_tests: 0,
        }))
    }

    pub fn has_newcomer(&self) -> bool {
        self.all.values().any(|contact| !contact.is_greeted)
    }

    pub fn begin_round(&mut self) -> Vec<Arc<NodeInfo>> {
        self.all.values_mut().for_each(|contact| contact.is_greeted = true);
        self.all.values().map(|contact| contact.member.clone()).collect()
    }

    /// Notes a card whose mark is in our bucket. Returns what is known of its sender's store after that.
    pub fn met(&mut self, card: &Card, state: &State) -> StoreMatch {
        let (id, are_writers) = (card.member.id, self.me.is_writer && card.member.is_writer);
        let known = Some(self.store_match(id)).filter(|known| *known != StoreMatch::Untested);
        let store_match = known.unwrap_or(card.verdict());
        let is_member = if card.member.is_writer { state.lists(id) } else { store_match == StoreMatch::Same };
        if is_member && let Some(contact) = self.entry(&card.member) {
            (contact.store_match, contact.is_foreign) = (store_match, store_match == StoreMatch::Different);
            if !contact.is_foreign {
                contact.absences = 0;
                contact.closed_at = contact.closed_at.or(card.is_closed.then(Instant::now));
                contact.is_leaving |= card.is_leaving;
                contact.has_joined |= !card.is_joining;
                contact.is_willing = contact.closed_at.is_none() && (card.lists_you || !are_writers);
            }
        }
        let is_willing = self.all.get(&id).is_some_and(|contact| contact.is_willing);
        if card.is_closed {
            self.running.remove(&id);
        } else if card.member.is_writer && is_willing && store_match == StoreMatch::Same {
            self.running.insert(id, (Arc::new(card.member.clone()), None));
        }
        // Readers cannot write a probe, so they take the word of a node that is known to have their store.
        for reader in card.readers.iter().filter(|reader| store_match == StoreMatch::Same && !reader.is_writer) {
            self.entry(reader);
            self.tested(reader.id, StoreMatch::Same);
        }
        store_match
    }

    /// The first verdict stands, since neither node changes its store.
    pub fn tested(&mut self, id: NodeId, verdict: StoreMatch) {
        if let Some(contact) = self.all.get_mut(&id).filter(|contact| contact.store_match == StoreMatch::Untested) {
            (contact.store_match, contact.is_foreign) = (verdict, verdict == StoreMatch::Different);
        }
    }

    pub fn store_match(&self, id: NodeId) -> StoreMatch {
        self.all.get(&id).map_or(StoreMatch::Untested, |contact| contact.store_match)
    }

    pub fn is_foreign(&self, id: NodeId) -> bool {
        self.all.get(&id).is_some_and(|contact| contact.is_foreign)
    }

    /// Whether clients may be sent to a listed writer, even if this node cannot reach it. One that joined after this node
    /// started has written to this very store.
    pub fn shares_store(&self, writer: &NodeInfo) -> bool {
        let needs_test = self.earlier_writers.contains(&writer.id) && leaves_probes(writer);
        !self.is_foreign(writer.id) && (!needs_test || self.store_match(writer.id) == StoreMatch::Same)
    }

    /// What to do in this round about a peer that has not answered its greeting.
    pub fn due_bucket_test(&mut self, id: NodeId, state: &State) -> Option<BucketTest> {
        let contact = self.all.get_mut(&id).filter(|contact| contact.store_match == StoreMatch::Untested)?;
        if !state.lists(self.me.id) || !leaves_probes(&contact.member) {
            None
        } else if self.earlier_writers.contains(&id) {
            let is_due = contact.bucket_tests < PROBE_ROUNDS || contact.misses % LATE_PROBE_MISSES < SILENT_MISSES;
            is_due.then_some(BucketTest::LookForProbe)
        } else {
            (std::mem::replace(&mut contact.bucket_tests, 1) == 0).then_some(BucketTest::LeaveProbe)
        }
    }

    /// Notes a look for the probe that an earlier writer would have left.
    pub fn looked_for_probe(&mut self, id: NodeId, is_found: bool) {
        if is_found {
            self.tested(id, StoreMatch::Same);
        } else if let Some(contact) = self.all.get_mut(&id) {
            contact.bucket_tests = contact.bucket_tests.saturating_add(1);
        }
    }

    /// Notes that it has called us.
    pub fn heard(&mut self, id: NodeId) {
        if let Some(contact) = self.all.get_mut(&id).filter(|contact| {
            contact.standing != Standing::Answers && contact.answered_at.is_none() && !contact.is_reported
        }) {
            contact.is_reported = true;
            let address = &contact.member.peer_address;
            tracing::warn!("a node calls this one, but cannot be reached at {address}; check its --peer-advertise");
        }
    }

    pub fn answered(&mut self, id: NodeId) {
        if let Some(contact) = self.all.get_mut(&id) {
            if std::mem::replace(&mut contact.standing, Standing::Answers) != Standing::Answers {
                tracing::info!("the node at {} answers again", contact.member.peer_address);
            }
            (contact.misses, contact.absences, contact.answered_at) = (0, 0, Some(Instant::now()));
        }
    }

    pub fn missed(&mut self, id: NodeId, error: &PeerError) {
        if !matches!(error, PeerError::Lost(_)) {
            self.running.remove(&id);
        }
        let Some(contact) = self.all.get_mut(&id) else { return };
        contact.is_foreign |= matches!(error, PeerError::Foreign(why) if why == OTHER_BUCKET);
        // Otherwise a copy that is served with another secret would leave its groups to the original's writers for ever.
        let is_absent = contact.store_match == StoreMatch::Untested && contact.bucket_tests >= PROBE_ROUNDS;
        let (count, standing) = match error {
            PeerError::Refused(_) if is_absent => (SILENT_MISSES, Standing::Silent),
            PeerError::Lost(_) => (1, Standing::Silent),
            PeerError::Foreign(_) => (SILENT_MISSES, Standing::Silent),
            PeerError::Gone(_) => (SILENT_MISSES, Standing::Gone),
            PeerError::Refused(_) => (SILENT_MISSES, Standing::Refuses),
        };
        contact.misses = contact.misses.saturating_add(count);
        contact.absences = if standing == Standing::Refuses { 0 } else { contact.absences.saturating_add(count) };
        if contact.misses < SILENT_MISSES || std::mem::replace(&mut contact.standing, standing) != Standing::Answers {
            return;
        }
        let address = Some(contact.member.peer_address.clone()).filter(|address| !address.is_empty());
        let address = address.unwrap_or_else(|| contact.member.kafka_address());
        match error {
            PeerError::Refused(_) | PeerError::Foreign(_) => {
                tracing::warn!("cannot work with the node at {address}: {error}")
            }
            PeerError::Gone(_) | PeerError::Lost(_) => tracing::info!("the node at {address} is out of reach: {error}"),
        }
    }

    pub fn standing(&self, id: NodeId) -> Standing {
        self.all.get(&id).map_or(Standing::Answers, |contact| contact.standing)
    }

    pub fn is_joining_or_leaving(&self, id: NodeId) -> bool {
        self.all.get(&id).is_none_or(|contact| match contact.closed_at {
            Some(closed_at) => closed_at.elapsed() < CLOSING_TIME,
            None => !contact.has_joined || contact.is_leaving,
        })
    }

    /// Whether it has answered, and not failed to since.
    pub fn answers(&self, id: NodeId) -> bool {
        self.answered_at(id).is_some() && self.standing(id) == Standing::Answers
    }

    pub fn answered_at(&self, id: NodeId) -> Option<Instant> {
        self.all.get(&id)?.answered_at
    }

    /// Those that clients may be sent to.
    pub fn reachable(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        let is_reachable = |contact: &&Contact| {
            contact.is_willing && contact.standing == Standing::Answers && contact.store_match == StoreMatch::Same
        };
        self.all.values().filter(is_reachable).map(|contact| &contact.member)
    }

    /// The writers that are reachable, or were so until lately and may only be paused.
    pub fn running_writers(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.running.values().map(|(member, _)| member)
    }

    pub fn dead_writers(&self) -> impl Iterator<Item = NodeId> {
        let is_dead = |contact: &&Contact| contact.member.is_writer && contact.absences >= DEAD_ABSENCES;
        self.all.values().filter(is_dead).map(|contact| contact.member.id)
    }
}

/// Writers of the first release do not, and announce no format level.
fn leaves_probes(member: &NodeInfo) -> bool {
    member.is_writer && member.id.format_level() > FormatLevel::FIRST
}
