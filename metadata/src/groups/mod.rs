//! Consumer groups as the chain knows them: who belongs, how far they have read, and which records retention keeps for
//! them.

mod apply;
mod decide;
mod membership;
mod position;
mod retention;

use std::hash::Hasher;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use siphasher::sip::SipHasher13;

pub(crate) use self::apply::{apply_deleted, apply_offsets_committed, apply_offsets_deleted};
pub(crate) use self::decide::decide;
pub use self::membership::{CONSUMER, GroupMembership};
pub use self::retention::Holds;
pub(crate) use self::retention::losses_from_cuts;
use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
use crate::log;
pub use crate::proto::groups::group_request::Operation as GroupOperation;
pub use crate::proto::groups::*;
use crate::{
    Checkpoint, Contradiction, Fact, NodeId, NodeInfo, Offset, Partition, Request, Salvage, Slot, State, Topic,
    TopicId, TopicIdPartition,
};

pub const MAX_GROUPS: usize = 100_000;
/// The limit on the memory that the members and offsets of all groups take, on every node.
pub const MAX_GROUPS_BYTES: u64 = 512 << 20;

/// The groups' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Groups {
    by_name: OrdMap<Arc<str>, Arc<Group>>,
    /// The groups that have offsets in each topic.
    by_topic: OrdSet<(TopicId, Arc<str>)>,
    size_bytes: u64,
}

/// One group: its members, its offsets and its hold.
#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Arc<str>,
    pub membership: GroupMembership,
    /// When the group was created, or its membership last changed.
    pub changed_ms: i64,
    /// How much longer retention waits for the records that the group has not read.
    pub hold_ms: Option<i64>,
    positions: OrdMap<TopicIdPartition, Arc<Position>>,
    /// The coordinator that last committed offsets for the group.
    last_committer: Option<NodeId>,
    /// The slot in which it did so.
    last_committed_in: Option<Slot>,
    /// The last slot in which a different coordinator committed offsets.
    other_committed_in: Option<Slot>,
}

impl State {
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.by_name.get(name).map(Arc::as_ref)
    }

    /// All groups, sorted by name.
    pub fn groups(&self) -> impl Iterator<Item = &Group> + Send {
        self.groups.by_name.values().map(Arc::as_ref)
    }

    /// The groups that have an offset in `topic`.
    pub(crate) fn groups_of(&self, topic: TopicId) -> impl Iterator<Item = &Group> + Send {
        let entries = self.groups.by_topic.range((topic, Arc::from(""))..).take_while(move |entry| entry.0 == topic);
        entries.map(|(_, name)| self.groups.by_name[name].as_ref())
    }

    /// The live topics in which `group` has an offset, sorted by name.
    pub fn topics_of<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Topic> + Send {
        self.topics().filter(|topic| group.positions_in(topic.id).next().is_some())
    }

    /// The one writer that may change the group's membership and commit its offsets. It is chosen by rendezvous
    /// hashing, so few groups move when a writer joins or leaves.
    pub fn coordinator(&self, group: &str) -> Option<&Arc<NodeInfo>> {
        self.writers().max_by_key(|writer| affinity(group, writer.id.into()))
    }
}

/// The rendezvous hash: a group goes to the candidate for which this is greatest.
pub fn affinity(group: &str, candidate: u128) -> u64 {
    let mut hasher = SipHasher13::new_with_key(&candidate.to_be_bytes());
    hasher.write(group.as_bytes());
    hasher.finish()
}

impl Group {
    pub fn position(&self, topic_partition: TopicIdPartition) -> Option<&Position> {
        self.positions.get(&topic_partition).map(Arc::as_ref)
    }

    /// The group's positions, sorted by topic id and partition. Those in a deleted topic stay until it is purged.
    pub fn positions(&self) -> impl Iterator<Item = &Position> + Send {
        self.positions.values().map(Arc::as_ref)
    }

    pub fn positions_in(&self, topic: TopicId) -> impl Iterator<Item = &Position> + Send {
        let partitions = TopicIdPartition { topic, partition: 0 }..=TopicIdPartition { topic, partition: u32::MAX };
        self.positions.range(partitions).map(|(_, position)| position.as_ref())
    }
}

impl GroupOperation {
    /// The request that asks for this operation on `group`.
    pub fn of(self, group: &str) -> Request {
        Request::Group(GroupRequest { group: group.to_owned(), operation: Some(self) })
    }
}

impl Request {
    pub fn is_offset_commit(&self) -> bool {
        matches!(self, Self::Group(GroupRequest { operation: Some(GroupOperation::Commit(_)), .. }))
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.groups = state.groups.store();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        checkpoint.groups.drain(..).for_each(|group| state.groups.restore(group));
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.other_bytes += state.groups.size_bytes;
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        match request {
            Request::Group(GroupRequest { operation: None, .. }) => Err(Contradiction::UNKNOWN_KIND),
            _ => Ok(()),
        }
    }

    fn purge_topic(&self, state: &mut State, topic: TopicId) {
        state.groups.purge(topic);
    }

    fn latest_time_ms(&self, state: &State, _: i64) -> Option<i64> {
        state.groups().flat_map(Group::times).max()
    }

    fn clamp_times(&self, state: &mut State, now_ms: i64) {
        state.groups.clamp_times(now_ms);
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        let Fact::OffsetsCommitted(committed) = fact else { return };
        // The group has read up to these offsets, and would skip new records that were given them again.
        for read in &committed.offsets {
            let (topic_partition, offset) = (read.topic_partition, read.offset());
            let partition = salvage.state.any_partition(topic_partition.topic, topic_partition.partition);
            let end_offset = partition.map_or(Offset::ZERO, Partition::end_offset);
            let is_plausible = offset <= end_offset.saturating_add(u32::MAX.into());
            log::extend_partition(salvage, topic_partition, if is_plausible { offset } else { Offset::ZERO }, commit);
        }
    }
}
