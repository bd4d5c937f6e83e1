//! The stored form of a commit. Tags are part of the format: never change or reuse one.
//!
//! Protocol Buffers drops fields that it does not know. So anything that an older node must not overlook is a new kind
//! of fact, or a new format version; both make that node stop.

use std::collections::BTreeMap;

use prost::{Enumeration, Message, Oneof};
use serde::Serialize;

use super::access::{Acls, Pepper, User};
use super::catalog::{Catalog, StoredExtent};
use super::groups::fact::{GroupParts, HoldChanged, OffsetsCommitted, OffsetsLost, RosterChanged};
use super::tickets::Stub;
use super::transactions::Incarnation;
use super::transactions::fact::{Marked, TransactionGrown, TransactorChanged};
use crate::{ClusterId, CommitId, NodeId, SegmentId, SessionId, Slot, TopicId};

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Commit {
    #[prost(message, required, tag = "1")]
    pub id: CommitId,
    #[prost(message, required, tag = "2")]
    pub parent: CommitId,
    #[prost(message, required, tag = "3")]
    pub slot: Slot,
    #[prost(int64, tag = "4")]
    pub time_ms: i64,
    #[prost(bool, tag = "5")]
    pub closes_volume: bool,
    #[prost(message, repeated, tag = "6")]
    pub facts: Vec<StoredFact>,
    /// The server that wrote it; absent for a one-off command.
    #[prost(message, optional, tag = "7")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub committer: Option<NodeId>,
}

/// Empty when the fact is of a kind that this version does not know.
#[derive(Clone, PartialEq, Serialize, Message)]
#[serde(transparent)]
pub struct StoredFact {
    #[prost(
        oneof = "Fact",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35"
    )]
    pub fact: Option<Fact>,
}

#[derive(Clone, PartialEq, Serialize, Oneof)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    #[prost(message, tag = "1")]
    ClusterCreated(ClusterId),
    #[prost(message, tag = "2")]
    Decided(Decided),
    #[prost(message, tag = "3")]
    Appended(Appended),
    #[prost(message, tag = "4")]
    TopicCreated(TopicCreated),
    #[prost(message, tag = "5")]
    TopicGrown(TopicGrown),
    #[prost(message, tag = "6")]
    TopicConfigured(TopicConfigured),
    #[prost(message, tag = "7")]
    Trimmed(Trimmed),
    #[prost(message, tag = "8")]
    TopicDeleted(TopicId),
    #[prost(message, tag = "9")]
    TopicRestored(TopicRestored),
    #[prost(message, tag = "10")]
    TopicPurged(TopicId),
    /// Its commit closes the volume.
    #[prost(uint64, tag = "11")]
    EpochAdvanced(u64),
    /// Sessions of earlier epochs are forgotten, and refused from now on.
    #[prost(uint64, tag = "12")]
    FloorRaised(u64),
    /// Producers that last wrote before this time, and before this volume, are forgotten.
    #[prost(int64, tag = "13")]
    ProducersExpired(i64),
    #[prost(message, tag = "14")]
    Swapped(Swapped),
    #[prost(message, tag = "15")]
    WriterJoined(Member),
    /// If it was the sequencer, there is none now.
    #[prost(message, tag = "16")]
    WriterLeft(NodeId),
    #[prost(message, tag = "17")]
    SequencerChanged(NodeId),
    #[prost(message, tag = "18")]
    RosterChanged(RosterChanged),
    #[prost(message, tag = "19")]
    OffsetsCommitted(OffsetsCommitted),
    #[prost(message, tag = "20")]
    OffsetsDeleted(GroupParts),
    #[prost(message, tag = "21")]
    OffsetsLost(OffsetsLost),
    #[prost(message, tag = "22")]
    LossesCleared(GroupParts),
    #[prost(message, tag = "23")]
    HoldChanged(HoldChanged),
    #[prost(string, tag = "24")]
    GroupDeleted(String),
    #[prost(message, tag = "25")]
    TransactorChanged(TransactorChanged),
    #[prost(message, tag = "26")]
    TransactionGrown(TransactionGrown),
    #[prost(message, tag = "27")]
    Marked(Marked),
    /// Transactional ids with nothing open that last changed before this time are forgotten.
    #[prost(int64, tag = "28")]
    TransactorsExpired(i64),
    #[prost(message, tag = "29")]
    TicketTaken(Stub),
    /// Stubs are forgotten, oldest first, up to the first from this time or later.
    #[prost(int64, tag = "30")]
    StubsExpired(i64),
    /// Comes before the first user.
    #[prost(message, tag = "31")]
    PepperChosen(Pepper),
    #[prost(message, tag = "32")]
    UserChanged(User),
    #[prost(string, tag = "33")]
    UserDeleted(String),
    #[prost(message, tag = "34")]
    AclsAdded(Acls),
    #[prost(message, tag = "35")]
    AclsRemoved(Acls),
}

/// A server, and where it is found.
#[derive(Clone, PartialEq, Eq, Serialize, Message)]
pub struct Member {
    #[prost(message, required, tag = "1")]
    pub id: NodeId,
    /// `host:port` of its peer channel; empty if it has none.
    #[prost(string, tag = "2")]
    pub peer_address: String,
    /// Empty if it listens on every address of a machine that it shares with all its peers.
    #[prost(string, tag = "3")]
    pub kafka_host: String,
    #[prost(uint32, tag = "4")]
    pub kafka_port: u32,
    #[prost(int32, tag = "5")]
    pub broker_id: i32,
    #[prost(uint32, tag = "6")]
    pub lanes: u32,
    #[prost(bool, tag = "7")]
    pub is_writer: bool,
    #[prost(bool, tag = "8")]
    pub is_reader: bool,
    #[prost(uint32, tag = "9")]
    pub http_port: u32,
    /// On all its ports.
    #[prost(bool, tag = "10")]
    pub has_tls: bool,
}

impl Member {
    /// As `host:port`.
    pub fn kafka_address(&self) -> String {
        self.address(self.kafka_port)
    }

    /// Its HTTP port, at the host that Kafka clients are told.
    pub fn http_address(&self) -> String {
        self.address(self.http_port)
    }

    fn address(&self, port: u32) -> String {
        match self.kafka_host.as_str() {
            "" => format!("0.0.0.0:{port}"),
            host if host.contains(':') => format!("[{host}]:{port}"),
            host => format!("{host}:{port}"),
        }
    }
}

/// A submission's outcome. Its effects are the facts before this one.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Decided {
    #[prost(message, required, tag = "1")]
    pub session: SessionId,
    #[prost(uint64, tag = "2")]
    pub epoch: u64,
    #[prost(uint64, tag = "3")]
    pub number: u64,
    #[prost(enumeration = "Refusal", optional, tag = "4")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "refusal_name")]
    pub refused: Option<i32>,
    /// For an append: one for each batch, in the segment's order.
    #[prost(message, repeated, tag = "5")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub batches: Vec<BatchOutcome>,
    /// For a swap: the places of the replacements that were left out, because their inputs had changed.
    #[prost(uint32, repeated, tag = "6")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<u32>,
    /// For a request about a transaction: who its producer is now.
    #[prost(message, optional, tag = "7")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer: Option<Incarnation>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct BatchOutcome {
    #[prost(enumeration = "Refusal", optional, tag = "1")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "refusal_name")]
    pub refused: Option<i32>,
    #[prost(int64, tag = "2")]
    pub base_offset: i64,
    /// Set when the batch repeats a stored one: that one's greatest timestamp.
    #[prost(int64, optional, tag = "3")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_of_timestamp_ms: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Enumeration)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// Not done now, but it may have been done before. A code that this version does not know also reads as this.
    OutcomeUnknown = 0,
    NoSuchTopic = 1,
    NoSuchPartition = 2,
    TopicExists = 3,
    /// The topic already has at least that many partitions.
    PartitionsNotMore = 4,
    TooManyPartitions = 5,
    TooManyTopics = 6,
    /// What the request was worked out from has changed since.
    Changed = 7,
    OffsetOutOfRange = 8,
    OutOfOrderSequence = 9,
    StaleProducerEpoch = 10,
    /// The batch was stored before, so many batches ago that its offset is forgotten; or its ticket has a stub.
    OldRepeat = 11,
    NoSuchGroup = 12,
    NotCoordinator = 13,
    UnknownMember = 14,
    /// Another member has its instance id now.
    FencedInstance = 15,
    IllegalGeneration = 16,
    StaleMemberEpoch = 17,
    Rebalancing = 18,
    /// The group has members that this would disturb.
    GroupActive = 19,
    GroupsFull = 20,
    /// The transactional id does not exist, or has another producer id.
    UnknownProducer = 21,
    /// It has another epoch.
    ProducerFenced = 22,
    /// No transaction is open that this could be part of, or the last one ended the other way.
    NotInTransaction = 23,
    TransactionsFull = 24,
    /// The ticket is older than stubs are kept, so it cannot be told from a repeat.
    LateTicket = 25,
    TicketsFull = 26,
    /// Or the user lacks a verifier that was to be dropped.
    NoSuchUser = 27,
    UserExists = 28,
    AccessFull = 29,
    ProducersFull = 30,
}

impl Refusal {
    fn from_code(code: i32) -> Self {
        Self::try_from(code).unwrap_or(Self::OutcomeUnknown)
    }
}

impl Decided {
    pub fn refusal(&self) -> Option<Refusal> {
        self.refused.map(Refusal::from_code)
    }
}

impl BatchOutcome {
    pub fn refusal(&self) -> Option<Refusal> {
        self.refused.map(Refusal::from_code)
    }
}

fn refusal_name<S: serde::Serializer>(code: &Option<i32>, serializer: S) -> Result<S::Ok, S::Error> {
    code.map(Refusal::from_code).serialize(serializer)
}

/// Parts of a fresh segment have joined their partitions.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Appended {
    #[prost(message, required, tag = "1")]
    pub segment: SegmentId,
    #[prost(uint64, tag = "2")]
    pub epoch: u64,
    /// Where the segment begins among this commit's records; absent if it is an object.
    #[prost(uint64, optional, tag = "3")]
    pub rides_at: Option<u64>,
    #[prost(message, repeated, tag = "4")]
    pub blocks: Vec<AppendedBlock>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct AppendedBlock {
    #[prost(uint64, tag = "1")]
    pub position: u64,
    #[prost(uint32, tag = "2")]
    pub size_bytes: u32,
    #[prost(fixed32, tag = "3")]
    pub crc32c: u32,
    #[prost(message, repeated, tag = "4")]
    pub extents: Vec<AppendedExtent>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct AppendedExtent {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(message, required, tag = "3")]
    #[serde(flatten)]
    pub span: Span,
    #[prost(message, repeated, tag = "4")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sequenced: Vec<Sequenced>,
}

/// An extent's offsets and times, and its place in its block.
#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct Span {
    #[prost(int64, tag = "1")]
    pub base_offset: i64,
    #[prost(uint32, tag = "2")]
    pub offset_count: u32,
    #[prost(uint32, tag = "3")]
    pub position: u32,
    #[prost(uint32, tag = "4")]
    pub size_bytes: u32,
    #[prost(int64, tag = "5")]
    pub min_timestamp_ms: i64,
    #[prost(int64, tag = "6")]
    pub max_timestamp_ms: i64,
}

/// A stored batch of an idempotent producer.
#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct Sequenced {
    #[prost(sfixed64, tag = "1")]
    pub producer_id: i64,
    #[prost(int32, tag = "2")]
    pub producer_epoch: i32,
    #[prost(int32, tag = "3")]
    pub first_sequence: i32,
    #[prost(uint32, tag = "4")]
    pub record_count: u32,
    #[prost(int64, tag = "5")]
    pub base_offset: i64,
    #[prost(int64, tag = "6")]
    pub max_timestamp_ms: i64,
    /// It is part of its producer's transaction, which begins with it if none is open.
    #[prost(bool, tag = "7")]
    pub is_transactional: bool,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct TopicCreated {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(uint32, tag = "3")]
    pub partitions: u32,
    #[prost(btree_map = "string, string", tag = "4")]
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct TopicGrown {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partitions: u32,
}

/// The topic's settings are now exactly these.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct TopicConfigured {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(btree_map = "string, string", tag = "2")]
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct Trimmed {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(int64, tag = "3")]
    pub start_offset: i64,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct TopicRestored {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(string, tag = "2")]
    pub name: String,
}

/// A compactor's extents have taken the place of others.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Swapped {
    #[prost(message, required, tag = "1")]
    pub catalog: Catalog,
    #[prost(message, repeated, tag = "2")]
    pub replaced: Vec<Replaced>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Replaced {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    /// The extents between these two offsets are gone.
    #[prost(int64, tag = "3")]
    pub from_offset: i64,
    #[prost(int64, tag = "4")]
    pub until_offset: i64,
    #[prost(message, repeated, tag = "5")]
    pub extents: Vec<StoredExtent>,
    /// Offsets before this one may now be vacant.
    #[prost(int64, tag = "6")]
    pub gaps_until: i64,
    #[prost(message, optional, tag = "7")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cleaning: Option<Cleaning>,
    /// Records with timestamps up to this one may have superseded others.
    #[prost(int64, optional, tag = "8")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compacted_ms: Option<i64>,
}

/// How far key compaction has come in a partition.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Message)]
pub struct Cleaning {
    /// Every record before this offset has had its turn at superseding older ones.
    #[prost(int64, tag = "1")]
    pub until_offset: i64,
    /// How many of the partition's produced bytes came before that offset.
    #[prost(uint64, tag = "2")]
    pub produced_bytes: u64,
    /// Every record before this offset has also had all that it supersedes removed.
    #[prost(int64, tag = "3")]
    pub exact_until_offset: i64,
    /// About how much was superseded, and left in extents that would barely have changed.
    #[prost(uint64, tag = "4")]
    pub stale_bytes: u64,
}

impl Commit {
    /// The facts, but for unknown ones; a commit that has any is never applied.
    pub fn known_facts(&self) -> impl Iterator<Item = &Fact> {
        self.facts.iter().filter_map(|stored| stored.fact.as_ref())
    }
}
