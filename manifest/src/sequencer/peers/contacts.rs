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
    /// Since it last answered.
    misses: u32,
    /// Since it last answered or called.
    absences: u32,
    answered_at: Option<Instant>,
    is_greeted: bool,
    /// Its last card says that it is staying, and, if both are writers, that its chain lists us.
    is_willing: bool,
}

const SILENT_MISSES: u32 = 2;
const DEAD_ABSENCES: u32 = 6;
/// A call that finds nobody there says more than one that times out.
const GONE_MISSES: u32 = 2;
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
            misses: 0,
            absences: 0,
            answered_at: None,
            is_greeted: false,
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
            contact.is_willing = !card.is_leaving && (card.lists_you || !are_writers);
        }
        card.readers.iter().filter(|reader| !reader.is_writer).for_each(|reader| _ = self.entry(reader));
    }

    pub fn answered(&mut self, id: NodeId) {
        if let Some(contact) = self.all.get_mut(&id) {
            if contact.misses >= SILENT_MISSES {
                tracing::info!("the node at {} answers again", contact.member.peer_address);
            }
            (contact.misses, contact.absences, contact.answered_at) = (0, 0, Some(Instant::now()));
        }
    }

    pub fn missed(&mut self, id: NodeId, error: &PeerError) {
        let Some(contact) = self.all.get_mut(&id) else { return };
        let (count, was_silent) =
            (if matches!(error, PeerError::Lost(_)) { 1 } else { GONE_MISSES }, contact.misses >= SILENT_MISSES);
        contact.misses = contact.misses.saturating_add(count);
        contact.absences = contact.absences.saturating_add(count);
        let address = &contact.member.peer_address;
        match error {
            _ if was_silent || contact.misses < SILENT_MISSES => {}
            PeerError::Refused(_) => tracing::warn!("cannot work with the node at {address}: {error}"),
            PeerError::Gone(_) | PeerError::Lost(_) => tracing::info!("the node at {address} is out of reach: {error}"),
        }
    }

    pub fn is_silent(&self, id: NodeId) -> bool {
        self.all.get(&id).is_some_and(|contact| contact.misses >= SILENT_MISSES)
    }

    /// Unless it has fallen silent since.
    pub fn answers(&self, id: NodeId) -> bool {
        self.answered_at(id).is_some() && !self.is_silent(id)
    }

    pub fn answered_at(&self, id: NodeId) -> Option<Instant> {
        self.all.get(&id)?.answered_at
    }

    /// Those that clients may be sent to.
    pub fn reachable(&self) -> impl Iterator<Item = &Arc<Member>> {
        let is_reachable = |contact: &&Contact| contact.is_willing && contact.misses < SILENT_MISSES;
        self.all.values().filter(is_reachable).map(|contact| &contact.member)
    }

    pub fn dead_writers(&self) -> impl Iterator<Item = NodeId> {
        let is_dead = |contact: &&Contact| contact.member.is_writer && contact.absences >= DEAD_ABSENCES;
        self.all.values().filter(is_dead).map(|contact| contact.member.id)
    }
}
