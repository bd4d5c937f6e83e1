//! What members ask of their group, and what they are told.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::access::Login;
use siltlog_metadata::groups::{GroupMember, MemberIdentity, Protocol, TopicIdPartition};

use crate::GroupError;

#[derive(Debug, Clone)]
pub enum Call {
    Join(Join),
    Sync(Sync),
    Heartbeat(MemberIdentity),
    /// A sign of life from the member with this id, and no more.
    Touch(String),
    /// Their generations do not count. An instance id alone will do.
    Leave(Vec<MemberIdentity>),
    /// KIP-848's heartbeat, which is all of that protocol.
    Beat(ConsumerHeartbeat),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Joined(Joined),
    Synced(Synced),
    Alive,
    Left(Vec<Result<(), GroupError>>),
    Beaten(ConsumerHeartbeatResult),
}

#[derive(Debug, Default, Clone)]
pub struct Origin {
    pub client_id: String,
    pub client_host: String,
    pub login: Option<Login>,
}

#[derive(Debug, Default, Clone)]
pub struct Join {
    pub origin: Origin,
    /// Empty for a newcomer.
    pub member_id: String,
    pub instance_id: Option<String>,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub protocol_type: String,
    pub protocols: Vec<Protocol>,
    /// The client can come back with an id, so that one that gives up leaves no member behind.
    pub takes_id_first: bool,
    /// As the leader, the client can be told not to assign.
    pub can_skip_assignment: bool,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Joined {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member_id: String,
    /// For the leader only.
    pub members: Vec<Arc<GroupMember>>,
    pub skips_assignment: bool,
}

#[derive(Debug, Default, Clone)]
pub struct Sync {
    pub by: MemberIdentity,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// From the leader, by member id.
    pub assignments: Vec<(String, Vec<u8>)>,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Synced {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Vec<u8>,
}

/// What is `None` has not changed since the member's last.
#[derive(Debug, Default, Clone)]
pub struct ConsumerHeartbeat {
    pub origin: Origin,
    /// With epoch 0 it joins, with -1 it leaves, and with -2 a static member leaves for a while.
    pub by: MemberIdentity,
    /// Whether the coordinator may choose the member's id.
    pub may_lack_id: bool,
    pub rack_id: Option<String>,
    pub rebalance_timeout_ms: Option<u32>,
    pub topics: Option<Vec<String>>,
    /// Empty for none.
    pub regex: Option<String>,
    pub assignor: Option<String>,
    pub owned: Option<BTreeSet<TopicIdPartition>>,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct ConsumerHeartbeatResult {
    pub member_id: String,
    pub epoch: i32,
    /// Until the next.
    pub interval: Duration,
    /// Sorted; absent if the member knows it.
    pub assignment: Option<Vec<TopicIdPartition>>,
}
