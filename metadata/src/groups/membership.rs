//! A group's members and their assignments.

use std::sync::Arc;

use imbl::OrdMap;
use prost::Message;

use super::{AssignedPartition, GroupMember, GroupMetadata, GroupState, GroupType, Protocol};
use crate::{Refusal, Topic, TopicIdPartition};

/// The protocol type of consumers, as opposed to Kafka Connect's workers and other users of groups.
pub const CONSUMER: &str = "consumer";

/// A group's generation, its members and their assignments.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct GroupMembership {
    pub metadata: GroupMetadata,
    members: OrdMap<Arc<str>, Arc<GroupMember>>,
    size_bytes: u64,
}

impl GroupType {
    /// The name that Kafka gives this type of group.
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
        }
    }
}

impl GroupMembership {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// About how much memory the members take.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn member(&self, id: &str) -> Option<&Arc<GroupMember>> {
        self.members.get(id)
    }

    /// The members, sorted by id.
    pub fn members(&self) -> impl Iterator<Item = &Arc<GroupMember>> + Send {
        self.members.values()
    }

    /// The static member that has this instance id.
    pub fn instance(&self, instance_id: &str) -> Option<&Arc<GroupMember>> {
        self.members().find(|member| member.instance_id.as_deref() == Some(instance_id))
    }

    /// Finds the member that a request names. It is refused as fenced if another member has taken over its instance id.
    pub fn identify(&self, id: &str, instance_id: Option<&str>) -> Result<&Arc<GroupMember>, Refusal> {
        let member =
            self.member(id).filter(|member| instance_id.is_none() || member.instance_id.as_deref() == instance_id);
        member.ok_or_else(|| match instance_id.and_then(|instance_id| self.instance(instance_id)) {
            Some(_) => Refusal::FencedInstance,
            None => Refusal::UnknownMember,
        })
    }

    /// The state that clients are told. For a group of type `Consumer`, it is worked out from the members.
    pub fn state(&self) -> GroupState {
        let is_reconciling = |member: &Arc<GroupMember>| !member.is_reconciled(self.metadata.generation);
        match self.metadata.group_type() {
            _ if self.is_empty() => GroupState::Empty,
            GroupType::Consumer if self.members().any(is_reconciling) => GroupState::Reconciling,
            GroupType::Consumer => GroupState::Stable,
            GroupType::Classic => self.metadata.state(),
        }
    }

    /// Whether a member may be reading `topic`. This is assumed for members that are not consumers, since what they
    /// read is not known.
    pub fn may_read(&self, topic: &Topic) -> bool {
        self.members().any(|member| {
            self.metadata.protocol_type != CONSUMER
                || member.topics.iter().any(|name| **name == *topic.name)
                || member
                    .assigned_partitions()
                    .chain(member.target.iter().copied())
                    .any(|topic_partition| topic_partition.topic == topic.id)
        })
    }

    /// Adds a member, or replaces the one with the same id.
    pub fn put(&mut self, member: Arc<GroupMember>) {
        self.size_bytes += member.size_bytes();
        let old = self.members.insert(member.id.as_str().into(), member);
        self.size_bytes -= old.map_or(0, |old| old.size_bytes());
    }

    pub fn remove(&mut self, id: &str) {
        self.size_bytes -= self.members.remove(id).map_or(0, |old| old.size_bytes());
    }
}

impl GroupMember {
    /// Whether the member speaks the classic protocol. It may do so in a group of either type.
    pub fn is_classic(&self) -> bool {
        !self.protocols.is_empty()
    }

    /// The metadata that the member offered with this protocol.
    pub fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        self.protocols.iter().find(|offered| offered.name == protocol).map(|offered| &offered.metadata[..])
    }

    pub fn assigned_partitions(&self) -> impl Iterator<Item = TopicIdPartition> + Send {
        self.assigned.iter().map(|owned| owned.topic_partition)
    }

    /// Finds the partition if it is assigned to the member, or the member is still giving it up.
    pub fn owned(&self, topic_partition: TopicIdPartition) -> Option<AssignedPartition> {
        [&self.assigned, &self.revoking].into_iter().find_map(|list| {
            list.binary_search_by_key(&topic_partition, |owned| owned.topic_partition).ok().map(|at| list[at])
        })
    }

    /// Whether the member has reached this generation, and has exactly its target partitions.
    pub fn is_reconciled(&self, generation: i32) -> bool {
        self.epoch == generation
            && self.revoking.is_empty()
            && self.assigned_partitions().eq(self.target.iter().copied())
    }

    /// About how much memory the member takes.
    pub fn size_bytes(&self) -> u64 {
        (size_of::<Self>() + self.encoded_len() + size_of::<Protocol>() * (self.topics.len() + self.protocols.len()))
            as u64
    }
}
