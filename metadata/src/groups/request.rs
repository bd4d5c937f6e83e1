//! What is asked about a group. These travel as they are, so their tags are part of the format.

use prost::{Message, Oneof};

use super::fact::MembershipChange;
use super::{MemberIdentity, OffsetAndMetadata, TopicIdPartition};
use crate::{NodeId, Request, Slot, TopicId};

#[derive(Clone, PartialEq, Message)]
pub struct GroupRequest {
    #[prost(string, tag = "1")]
    pub group: String,
    /// Empty when it is of a kind that this version does not know.
    #[prost(oneof = "GroupOperation", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10")]
    pub action: Option<GroupOperation>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum GroupOperation {
    #[prost(message, tag = "2")]
    UpdateMembership(MembershipUpdate),
    #[prost(message, tag = "3")]
    Commit(OffsetCommit),
    #[prost(message, tag = "4")]
    Reset(Reset),
    /// Clears the losses in a topic, and moves no offset.
    #[prost(message, tag = "5")]
    ClearLosses(ClearLosses),
    #[prost(message, tag = "6")]
    DeleteOffsets(PartitionList),
    /// For this many milliseconds.
    #[prost(int64, tag = "7")]
    Hold(i64),
    #[prost(message, tag = "8")]
    Release(()),
    /// Whether to do so even if it has members.
    #[prost(bool, tag = "9")]
    Delete(bool),
    /// Deletes the offsets that have run out by this time, and the group if it has long had nothing.
    #[prost(int64, tag = "10")]
    Expire(i64),
}

#[derive(Clone, PartialEq, Message)]
pub struct MembershipUpdate {
    #[prost(message, required, tag = "1")]
    pub coordinator: NodeId,
    /// The stamp of the roster that it was worked out from.
    #[prost(fixed64, tag = "2")]
    pub replaces: u64,
    #[prost(message, required, tag = "3")]
    pub change: MembershipChange,
}

#[derive(Clone, PartialEq, Message)]
pub struct OffsetCommit {
    #[prost(message, required, tag = "1")]
    pub coordinator: NodeId,
    /// Every commit before this one was in the chain before the client's request came.
    #[prost(message, required, tag = "2")]
    pub seen: Slot,
    #[prost(message, required, tag = "3")]
    pub by: MemberIdentity,
    #[prost(int64, optional, tag = "4")]
    pub keep_ms: Option<i64>,
    /// The coordinator's.
    #[prost(int64, tag = "5")]
    pub now_ms: i64,
    #[prost(message, repeated, tag = "6")]
    pub offsets: Vec<OffsetAndMetadata>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Reset {
    /// One that retention has passed meanwhile becomes its partition's start.
    #[prost(message, repeated, tag = "1")]
    pub offsets: Vec<OffsetAndMetadata>,
    /// Whether members are put out of the group. Otherwise they make it a refusal.
    #[prost(bool, tag = "2")]
    pub evicts: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ClearLosses {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, optional, tag = "2")]
    pub partition: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PartitionList {
    #[prost(message, repeated, tag = "1")]
    pub parts: Vec<TopicIdPartition>,
}

impl GroupOperation {
    pub fn of(self, group: &str) -> Request {
        Request::Group(GroupRequest { group: group.to_owned(), action: Some(self) })
    }
}
