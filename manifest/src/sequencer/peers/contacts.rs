//! The other servers that this one knows of, and which of them answer. No I/O.
//!
//! It counts missed calls and not time, so that a process that wakes from a pause does not find everyone dead.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::PeerError;
use super::message::Card;
use crate::NodeId;
use crate::state::{Member, State};

pub struct Contacts {
    me: Arc<Member>,
    all: BTreeMap<NodeId, Contact>,
}

struct Contact {
    member: Arc<Member>,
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
const MAX_CONTACTS: usize = 1000;

impl Contacts {
    pub fn new(me: Arc<Member>) -> Self {
        Self { me, all: BTreeMap::new() }
    }

    /// Takes the list of writers from the chain, and forgets the readers that are gone.
    pub fn review(&mut self, state: &State) {
        self.all.retain(|id, contact| match contact.member.is_writer {
            true => state.lists(*id),
            false => contact.absences < DEAD_ABSENCES,
        });
        state.writers().for_each(|writer| _ = self.entry(writer));
    }

    fn entry(&mut self, member: &Member) -> Option<&mut Contact> {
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
        }))
    }

    pub fn has_newcomer(&self) -> bool {
        self.all.values().any(|contact| !contact.is_greeted)
    }

    pub fn begin_round(&mut self) -> Vec<Arc<Member>> {
        self.all.values_mut().for_each(|contact| contact.is_greeted = true);
        self.all.values().map(|contact| contact.member.clone()).collect()
    }

    /// Notes a card from a server that has our bucket.
    pub fn met(&mut self, card: &Card, state: &State) {
        let are_writers = self.me.is_writer && card.member.is_writer;
        if (!card.member.is_writer || state.lists(card.member.id))
            && let Some(contact) = self.entry(&card.member)
        {
            contact.absences = 0;
            contact.is_willing = !card.is_closed && (card.lists_you || !are_writers);
        }
        card.readers.iter().filter(|reader| !reader.is_writer).for_each(|reader| _ = self.entry(reader));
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
        let Some(contact) = self.all.get_mut(&id) else { return };
        let (count, standing) = match error {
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

    /// Whether it has answered, and not failed to since.
    pub fn answers(&self, id: NodeId) -> bool {
        self.answered_at(id).is_some() && self.standing(id) == Standing::Answers
    }

    pub fn answered_at(&self, id: NodeId) -> Option<Instant> {
        self.all.get(&id)?.answered_at
    }

    /// Those that clients may be sent to.
    pub fn reachable(&self) -> impl Iterator<Item = &Arc<Member>> {
        let is_reachable = |contact: &&Contact| contact.is_willing && contact.standing == Standing::Answers;
        self.all.values().filter(is_reachable).map(|contact| &contact.member)
    }

    pub fn dead_writers(&self) -> impl Iterator<Item = NodeId> {
        let is_dead = |contact: &&Contact| contact.member.is_writer && contact.absences >= DEAD_ABSENCES;
        self.all.values().filter(is_dead).map(|contact| contact.member.id)
    }
}
