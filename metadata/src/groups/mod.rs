//! Consumer groups as the chain knows them: who belongs, how far they have read, and what retention owes them.

mod apply;
mod decide;
pub mod fact;
mod position;
pub mod request;
mod retention;
mod roster;

use std::hash::Hasher;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use siphasher::sip::SipHasher13;

pub(super) use self::apply::StoredGroup;
pub use self::position::{LostOffsets, OffsetAndMetadata, Position, TopicIdPartition};
pub use self::retention::{Cut, Holds, Overdue, Tally};
pub use self::roster::{
    AssignedPartition, CONSUMER, GroupMember, GroupMembership, GroupMetadata, GroupState, MemberIdentity, Protocol,
};
use super::{NodeInfo, State, Topic};
use crate::{NodeId, Slot, TopicId};

pub const MAX_GROUPS: usize = 100_000;
/// For the members and offsets of all groups, which every node keeps in memory.
pub const MAX_GROUPS_BYTES: u64 = 512 << 20;

#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Groups {
    by_name: OrdMap<Arc<str>, Arc<Group>>,
    /// The groups that have offsets in each topic.
    by_topic: OrdSet<(TopicId, Arc<str>)>,
    size_bytes: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Arc<str>,
    pub membership: GroupMembership,
    /// When the group was made, or its roster last changed.
    pub changed_ms: i64,
    /// How much longer retention waits for its unread records.
    pub hold_ms: Option<i64>,
    positions: OrdMap<TopicIdPartition, Arc<Position>>,
    /// The coordinator that last committed offsets for it, and the commit in which that was.
    moved_by: Option<NodeId>,
    moved_in: Option<Slot>,
    /// The last commit in which another one did.
    moved_before_in: Option<Slot>,
}

impl State {
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.by_name.get(name).map(Arc::as_ref)
    }

    /// By name.
    pub fn groups(&self) -> impl Iterator<Item = &Group> + Send {
        self.groups.by_name.values().map(Arc::as_ref)
    }

    /// Those that have an offset in `topic`.
    pub(crate) fn groups_of(&self, topic: TopicId) -> impl Iterator<Item = &Group> + Send {
        let entries = self.groups.by_topic.range((topic, Arc::from(""))..).take_while(move |entry| entry.0 == topic);
        entries.map(|(_, name)| self.groups.by_name[name].as_ref())
    }

    /// Those in which `group` has an offset, by name. Deleted ones are left out.
    pub fn topics_of<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Topic> + Send {
        self.topics().filter(|topic| group.positions_in(topic.id).next().is_some())
    }

    /// The one writer that may change the group's roster and commit for it. Few groups move when a writer comes or goes.
    pub fn coordinator(&self, group: &str) -> Option<&Arc<NodeInfo>> {
        self.writers().max_by_key(|writer| affinity(group, writer.id.into()))
    }
}

/// A group goes to the candidate for which this is greatest.
pub fn affinity(group: &str, candidate: u128) -> u64 {
    let mut hasher = SipHasher13::new_with_key(&candidate.to_be_bytes());
    hasher.write(group.as_bytes());
    hasher.finish()
}

impl Group {
    pub fn position(&self, part: TopicIdPartition) -> Option<&Position> {
        self.positions.get(&part).map(Arc::as_ref)
    }

    /// By topic id and partition. Those of a deleted topic stay until it is purged.
    pub fn positions(&self) -> impl Iterator<Item = &Position> + Send {
        self.positions.values().map(Arc::as_ref)
    }

    pub fn positions_in(&self, topic: TopicId) -> impl Iterator<Item = &Position> + Send {
        let parts = TopicIdPartition { topic, partition: 0 }..=TopicIdPartition { topic, partition: u32::MAX };
        self.positions.range(parts).map(|(_, position)| position.as_ref())
    }
}
