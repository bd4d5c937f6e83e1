//! A group's members and their assignments. These are stored, so their tags are part of the format.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use imbl::OrdMap;
use prost::{Enumeration, Message};
use serde::{Serialize, Serializer};

use super::TopicIdPartition;
use crate::access::Login;
use crate::{Refusal, Topic};

/// The protocol type of consumers, as against Kafka Connect's workers and the like.
pub const CONSUMER: &str = "consumer";

#[derive(Debug, Default, Clone, PartialEq)]
pub struct GroupMembership {
    pub metadata: GroupMetadata,
    members: OrdMap<Arc<str>, Arc<GroupMember>>,
    size_bytes: u64,
}

/// What holds for the whole group.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct GroupMetadata {
    /// Drawn anew for each change of the roster, which names the one that it replaces.
    #[prost(fixed64, tag = "1")]
    pub stamp: u64,
    /// KIP-848's protocol. In the classic one a member, the leader, assigns.
    #[prost(bool, tag = "2")]
    pub is_server_assigned: bool,
    #[prost(enumeration = "GroupState", tag = "3")]
    pub phase: i32,
    /// KIP-848 calls it the group's epoch.
    #[prost(int32, tag = "4")]
    pub generation: i32,
    #[prost(string, tag = "5")]
    pub protocol_type: String,
    /// The assignor.
    #[prost(string, tag = "6")]
    pub protocol: String,
    #[prost(string, tag = "7")]
    pub leader: String,
    /// Of the topics that the server last assigned.
    #[prost(fixed64, tag = "8")]
    pub topics_hash: u64,
}

/// Named as in Kafka.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Enumeration)]
pub enum GroupState {
    Empty = 0,
    /// Waiting for the members to join.
    PreparingRebalance = 1,
    /// Waiting for the leader to assign.
    CompletingRebalance = 2,
    Stable = 3,
    /// Some member does not yet have what the server has assigned it. Never stored.
    Reconciling = 4,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct GroupMember {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, optional, tag = "2")]
    pub instance_id: Option<String>,
    #[prost(string, tag = "3")]
    pub client_id: String,
    #[prost(string, tag = "4")]
    pub client_host: String,
    #[prost(string, optional, tag = "5")]
    pub rack_id: Option<String>,
    #[prost(uint32, tag = "6")]
    pub session_timeout_ms: u32,
    #[prost(uint32, tag = "7")]
    pub rebalance_timeout_ms: u32,
    /// Sorted.
    #[prost(string, repeated, tag = "8")]
    pub topics: Vec<String>,
    #[prost(string, optional, tag = "9")]
    pub regex: Option<String>,
    #[prost(string, optional, tag = "10")]
    pub assignor: Option<String>,
    /// Favourite first. A member has these if and only if it speaks the classic protocol.
    #[prost(message, repeated, tag = "11")]
    pub protocols: Vec<Protocol>,
    /// As the leader gave it.
    #[prost(bytes = "vec", tag = "12")]
    #[serde(serialize_with = "base64")]
    pub assignment: Vec<u8>,
    /// Sorted.
    #[prost(message, repeated, tag = "13")]
    pub assigned: Vec<AssignedPartition>,
    // The rest is for groups that the server assigns.
    #[prost(sint32, tag = "14")]
    pub epoch: i32,
    #[prost(sint32, tag = "15")]
    pub previous_epoch: i32,
    /// What it has been told to give up, and nobody else gets until it has. Sorted.
    #[prost(message, repeated, tag = "16")]
    pub revoking: Vec<AssignedPartition>,
    /// What it is to have in the end. Sorted.
    #[prost(message, repeated, tag = "17")]
    pub target: Vec<TopicIdPartition>,
    /// Its expression matches only the topics that this user may describe.
    #[prost(message, optional, tag = "18")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<Login>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Protocol {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes = "vec", tag = "2")]
    #[serde(serialize_with = "base64")]
    pub metadata: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Message)]
pub struct AssignedPartition {
    #[prost(message, required, tag = "1")]
    #[serde(flatten)]
    pub part: TopicIdPartition,
    /// The member's epoch when it got the partition.
    #[prost(int32, tag = "2")]
    pub since_epoch: i32,
}

/// Who a request says that it is from.
#[derive(Clone, PartialEq, Message)]
pub struct MemberIdentity {
    #[prost(string, tag = "1")]
    pub member_id: String,
    #[prost(string, optional, tag = "2")]
    pub instance_id: Option<String>,
    /// Or the member's epoch. Negative from a consumer that is no member.
    #[prost(sint32, tag = "3")]
    pub generation: i32,
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(bytes))
}

impl GroupMembership {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn member(&self, id: &str) -> Option<&Arc<GroupMember>> {
        self.members.get(id)
    }

    /// By id.
    pub fn members(&self) -> impl Iterator<Item = &Arc<GroupMember>> + Send {
        self.members.values()
    }

    pub fn instance(&self, instance_id: &str) -> Option<&Arc<GroupMember>> {
        self.members().find(|member| member.instance_id.as_deref() == Some(instance_id))
    }

    /// The member with this id, unless another has taken over its instance.
    pub fn identify(&self, id: &str, instance_id: Option<&str>) -> Result<&Arc<GroupMember>, Refusal> {
        let member = self.member(id).filter(|one| instance_id.is_none() || one.instance_id.as_deref() == instance_id);
        member.ok_or_else(|| match instance_id.and_then(|instance_id| self.instance(instance_id)) {
            Some(_) => Refusal::FencedInstance,
            None => Refusal::UnknownMember,
        })
    }

    pub fn phase(&self) -> GroupState {
        let is_behind = |member: &Arc<GroupMember>| !member.has_settled_in(self.metadata.generation);
        match self.metadata.is_server_assigned {
            _ if self.is_empty() => GroupState::Empty,
            true if self.members().any(is_behind) => GroupState::Reconciling,
            true => GroupState::Stable,
            false => self.metadata.phase(),
        }
    }

    /// Whether a member may be reading `topic`. What those of another protocol than the consumers' read is not known.
    pub fn may_read(&self, topic: &Topic) -> bool {
        self.members().any(|member| {
            self.metadata.protocol_type != CONSUMER
                || member.topics.iter().any(|name| **name == *topic.name)
                || member.parts().chain(member.target.iter().copied()).any(|part| part.topic == topic.id)
        })
    }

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
    pub fn is_classic(&self) -> bool {
        !self.protocols.is_empty()
    }

    pub fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        self.protocols.iter().find(|one| one.name == protocol).map(|one| &one.metadata[..])
    }

    /// What it is assigned.
    pub fn parts(&self) -> impl Iterator<Item = TopicIdPartition> + Send {
        self.assigned.iter().map(|holding| holding.part)
    }

    /// Whether it is assigned `part`, or is still giving it up.
    pub fn holding(&self, part: TopicIdPartition) -> Option<AssignedPartition> {
        [&self.assigned, &self.revoking]
            .into_iter()
            .find_map(|list| list.binary_search_by_key(&part, |holding| holding.part).ok().map(|at| list[at]))
    }

    pub fn has_settled_in(&self, generation: i32) -> bool {
        self.epoch == generation && self.revoking.is_empty() && self.parts().eq(self.target.iter().copied())
    }

    /// About what it takes in memory.
    pub fn size_bytes(&self) -> u64 {
        (size_of::<Self>() + self.encoded_len() + size_of::<Protocol>() * (self.topics.len() + self.protocols.len()))
            as u64
    }
}
