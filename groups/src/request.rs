//! The requests that members send to their group's coordinator, and the responses, free of Kafka's wire format.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::TopicIdPartition;
use siltlog_metadata::access::Login;
use siltlog_metadata::groups::{GroupMember, MemberIdentity, Protocol};

use crate::GroupError;

/// A request that concerns a group's membership. Offset commits take another path, in `offsets.rs`.
#[derive(Debug, Clone)]
pub enum MembershipRequest {
    Join(JoinGroup),
    Sync(SyncGroup),
    /// The classic protocol's Heartbeat.
    Heartbeat(MemberIdentity),
    /// Restarts the session of the member with this id, and does nothing else.
    KeepAlive(String),
    /// LeaveGroup, for these members. Their generations are not checked, and an instance id alone identifies a static
    /// member.
    Leave(Vec<MemberIdentity>),
    /// ConsumerGroupHeartbeat, which is the only membership request of KIP-848's protocol.
    ConsumerHeartbeat(ConsumerHeartbeat),
}

/// The successful response to a [`MembershipRequest`].
#[derive(Debug, Clone, PartialEq)]
pub enum MembershipResponse {
    Joined(JoinGroupResult),
    Synced(SyncGroupResult),
    Heartbeat,
    /// The result for each member that was named, in order.
    Left(Vec<Result<(), GroupError>>),
    ConsumerHeartbeat(ConsumerHeartbeatResult),
}

/// The client that sent a request.
#[derive(Debug, Default, Clone)]
pub struct ClientInfo {
    pub client_id: String,
    pub client_host: String,
    pub login: Option<Login>,
}

/// The classic protocol's JoinGroup.
#[derive(Debug, Default, Clone)]
pub struct JoinGroup {
    pub client: ClientInfo,
    /// The id is empty if the member is new.
    pub member_id: String,
    pub instance_id: Option<String>,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    pub protocol_type: String,
    pub protocols: Vec<Protocol>,
    /// Whether a new member is first given an id and has to join again with it (KIP-394), so that a client which gives
    /// up leaves no member behind.
    pub requires_known_member_id: bool,
    /// Whether the client, as the leader, can be told not to compute an assignment (KIP-814).
    pub can_skip_assignment: bool,
}

/// The response to a [`JoinGroup`].
#[derive(Debug, Default, Clone, PartialEq)]
pub struct JoinGroupResult {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member_id: String,
    /// The group's members. Only the leader gets them, to compute the assignment.
    pub members: Vec<Arc<GroupMember>>,
    pub skips_assignment: bool,
}

/// The classic protocol's SyncGroup.
#[derive(Debug, Default, Clone)]
pub struct SyncGroup {
    pub identity: MemberIdentity,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// Each member's assignment, by member id. Only the leader sends these.
    pub assignments: Vec<(String, Vec<u8>)>,
}

/// The response to a [`SyncGroup`].
#[derive(Debug, Default, Clone, PartialEq)]
pub struct SyncGroupResult {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Vec<u8>,
}

/// KIP-848's ConsumerGroupHeartbeat. A field that is `None` has not changed since the member's last heartbeat.
#[derive(Debug, Default, Clone)]
pub struct ConsumerHeartbeat {
    pub client: ClientInfo,
    /// Its generation is the member epoch: 0 joins, -1 leaves, and -2 is a static member that leaves temporarily.
    pub identity: MemberIdentity,
    /// Whether the coordinator may choose the member's id.
    pub may_lack_id: bool,
    pub rack_id: Option<String>,
    pub rebalance_timeout_ms: Option<u32>,
    pub topics: Option<Vec<String>>,
    /// An empty string removes the subscription by regular expression.
    pub regex: Option<String>,
    pub assignor: Option<String>,
    /// The partitions that the member says it owns.
    pub owned: Option<BTreeSet<TopicIdPartition>>,
}

/// The response to a [`ConsumerHeartbeat`].
#[derive(Debug, Default, Clone, PartialEq)]
pub struct ConsumerHeartbeatResult {
    pub member_id: String,
    pub epoch: i32,
    /// How long the member should wait before its next heartbeat.
    pub interval: Duration,
    /// The member's partitions, sorted. It is `None` if the member knows them already.
    pub assignment: Option<Vec<TopicIdPartition>>,
}
