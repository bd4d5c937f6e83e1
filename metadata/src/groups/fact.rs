//! The facts about groups. Tags are part of the format. A fact about a group that does not exist makes it.

use prost::Message;
use serde::Serialize;

use super::{GroupMember, GroupMetadata, OffsetAndMetadata, TopicIdPartition};
use crate::NodeId;

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct MembershipChanged {
    #[prost(string, tag = "1")]
    pub group: String,
    #[prost(message, required, tag = "2")]
    #[serde(flatten)]
    pub change: MembershipChange,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct MembershipChange {
    #[prost(message, required, tag = "1")]
    pub charter: GroupMetadata,
    /// Those that are new or have changed.
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<GroupMember>,
    #[prost(string, repeated, tag = "3")]
    pub gone: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct OffsetsCommitted {
    #[prost(string, tag = "1")]
    pub group: String,
    /// With neither this nor a producer it is an operator's reset, which also clears these partitions' losses.
    #[prost(message, optional, tag = "2")]
    pub coordinator: Option<NodeId>,
    #[prost(int64, optional, tag = "3")]
    pub keep_ms: Option<i64>,
    #[prost(message, repeated, tag = "4")]
    pub offsets: Vec<OffsetAndMetadata>,
    /// With a member's first offset in a topic: the ends of the other partitions that have records.
    #[prost(message, repeated, tag = "5")]
    pub awaited: Vec<OffsetAndMetadata>,
    /// The one whose transaction has committed them.
    #[prost(sfixed64, optional, tag = "6")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer_id: Option<i64>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct GroupPartitions {
    #[prost(string, tag = "1")]
    pub group: String,
    #[prost(message, repeated, tag = "2")]
    pub parts: Vec<TopicIdPartition>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct OffsetsLost {
    #[prost(string, tag = "1")]
    pub group: String,
    #[prost(message, repeated, tag = "2")]
    pub runs: Vec<Run>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct Run {
    #[prost(message, required, tag = "1")]
    #[serde(flatten)]
    pub part: TopicIdPartition,
    #[prost(int64, tag = "2")]
    pub from_offset: i64,
    #[prost(int64, tag = "3")]
    pub until_offset: i64,
    #[prost(uint64, tag = "4")]
    pub records: u64,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct HoldChanged {
    #[prost(string, tag = "1")]
    pub group: String,
    #[prost(int64, optional, tag = "2")]
    pub hold_ms: Option<i64>,
}
