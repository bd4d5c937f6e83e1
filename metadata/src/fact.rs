//! The stored form of a commit. Tags are part of the format: never change or reuse one.
//!
//! Protocol Buffers drops fields that it does not know. So a new kind of fact, or a field that an older node must not
//! overlook, is stored only from a new [`super::FormatLevel`] on.

use std::collections::BTreeMap;

use prost::{Message, Oneof};
use serde::Serialize;

use super::access::{Acls, Pepper, User};
use super::catalog::{BlockTable, StoredExtent};
use super::groups::fact::{GroupPartitions, HoldChanged, MembershipChanged, OffsetsCommitted, OffsetsLost};
use super::tickets::IdempotencyRecord;
use super::transactions::fact::{Marked, TransactionGrown, TransactorChanged};
use super::{Decided, NodeInfo};
use crate::{ClusterId, CommitId, NodeId, SegmentId, Slot, TopicId};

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
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37"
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
    WriterJoined(NodeInfo),
    /// If it was the sequencer, there is none now.
    #[prost(message, tag = "16")]
    WriterLeft(NodeId),
    #[prost(message, tag = "17")]
    SequencerChanged(NodeId),
    #[prost(message, tag = "18")]
    RosterChanged(MembershipChanged),
    #[prost(message, tag = "19")]
    OffsetsCommitted(OffsetsCommitted),
    #[prost(message, tag = "20")]
    OffsetsDeleted(GroupPartitions),
    #[prost(message, tag = "21")]
    OffsetsLost(OffsetsLost),
    #[prost(message, tag = "22")]
    LossesCleared(GroupPartitions),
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
    TicketTaken(IdempotencyRecord),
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
    /// Its own commit is stamped with the new level.
    #[prost(uint32, tag = "36")]
    FormatLevelRaised(u32),
    /// Whatever expires from a later time than this one expires from this one. From level 2.
    #[prost(int64, tag = "37")]
    TimesClamped(i64),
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
    pub catalog: BlockTable,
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
