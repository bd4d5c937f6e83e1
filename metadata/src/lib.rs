//! What the log holds, and the pure functions that move it on. Nothing here awaits, reads a clock or draws a number.

pub mod access;
mod append;
mod apply;
pub mod catalog;
mod checkpoint;
mod clamp;
mod class;
mod decide;
mod extent;
mod extents;
pub mod fact;
pub mod groups;
mod ids;
mod level;
mod marker;
mod member;
mod outcome;
mod partition;
mod producer;
mod request;
mod salvage;
pub mod settings;
mod swap;
#[cfg(test)]
mod tests;
mod tickets;
pub mod transactions;
pub mod wire;

use std::ops::Range;
use std::sync::Arc;

pub use apply::Contradiction;
pub use checkpoint::Checkpoint;
pub use class::StorageClass;
pub use decide::{
    Claim, CommitContext, Decision, MAX_PARTITIONS, MAX_PARTITIONS_PER_TOPIC, MAX_PRODUCERS, MAX_TOPICS,
    PRODUCER_EXPIRY_MS, decide,
};
pub use extent::{Block, BlockLocation, Extent, Sealed, Totals};
pub use fact::{Cleaning, Commit};
use imbl::{OrdMap, Vector};
pub use level::FormatLevel;
pub use marker::{Abort, Aborts, MARKER_BYTES, Marker};
pub use member::{NodeInfo, show_address};
pub use outcome::{BatchOutcome, Decided, Refusal};
pub use partition::{OpenTransaction, Partition};
pub use producer::Producer;
pub use request::{
    BatchInfo, BlockInfo, Expiry, ProducerSequence, Removal, Replacement, Request, SegmentInfo, Session, Submission,
    Swap, TxnVerification,
};
pub use salvage::{Salvage, Salvaged};
pub use settings::TopicConfig;
use siltlog_guards::Guard;
pub use tickets::{FirstOffset, IdempotencyKey, IdempotencyRecord, IdempotentAppend, MAX_IDEMPOTENCY_RECORDS_BYTES};

pub use ids::{ClusterId, CommitId, IdempotencyKeyId, NodeId, SegmentId, SessionId, Slot, TopicId};

/// The log as of one commit. Its maps are persistent, so a clone is cheap and a snapshot needs no lock.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct State {
    cluster: Option<ClusterId>,
    format_level: FormatLevel,
    next_slot: Slot,
    last_commit: CommitId,
    last_commit_ms: i64,
    /// Oldest first.
    recent_commits: Vector<(Slot, CommitId)>,
    epoch: Epoch,
    floor: u64,
    sessions: OrdMap<SessionId, SessionState>,
    writers: OrdMap<NodeId, Arc<NodeInfo>>,
    /// One of the writers.
    sequencer: Option<NodeId>,
    /// Deleted topics too, until they are purged.
    topics: OrdMap<TopicId, Arc<Topic>>,
    /// Live topics only.
    names: OrdMap<Arc<str>, TopicId>,
    partition_count: u64,
    extent_count: u64,
    fresh_count: u64,
    producer_count: u64,
    topics_revision: u64,
    groups: groups::Groups,
    transactions: transactions::Transactions,
    stubs: tickets::Stubs,
    access: access::Access,
}

/// The present epoch, and what the collector needs to know of it.
#[derive(Clone, Copy, PartialEq, serde::Serialize, prost::Message)]
pub struct Epoch {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(int64, tag = "2")]
    pub began_ms: i64,
    /// The volume that its beginning closed.
    #[prost(uint64, optional, tag = "3")]
    pub closed_volume: Option<u64>,
    /// Whether a commit since then has left bytes in the bucket that nothing needs.
    #[prost(bool, tag = "4")]
    pub has_garbage: bool,
}

/// Lets a process learn the fate of its commit even if the volume was retired before it could look.
pub const REMEMBERED_COMMITS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
struct SessionState {
    epoch: u64,
    next_number: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub config: Arc<TopicConfig>,
    pub deleted_at_ms: Option<i64>,
    partitions: Vector<Arc<Partition>>,
}

/// A topic as a client names it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum TopicRef {
    Name(Arc<str>),
    Id(TopicId),
}

impl std::fmt::Display for TopicRef {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            // No topic has a longer name, and an error may be repeated for each partition of a request.
            Self::Name(name) => write!(out, "{:?}", &name[..name.floor_char_boundary(256)]),
            Self::Id(id) => write!(out, "with id {id}"),
        }
    }
}

impl State {
    /// `None` until the first commit.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster
    }

    pub fn next_slot(&self) -> Slot {
        self.next_slot
    }

    pub fn last_commit(&self) -> CommitId {
        self.last_commit
    }

    pub fn last_slot(&self) -> Slot {
        self.recent_commits.back().map(|(slot, _)| *slot).unwrap_or_default()
    }

    pub fn last_commit_ms(&self) -> i64 {
        self.last_commit_ms
    }

    /// Whether the commit `id`, which was sent for `slot`, is in the chain; `None` if that is too long ago to tell.
    pub fn has_commit(&self, slot: Slot, id: CommitId) -> Option<bool> {
        (slot >= self.recent_commits.front()?.0).then(|| self.recent_commits.contains(&(slot, id)))
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.number
    }

    pub fn present_epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// Those that the state itself holds, and so not those in pages.
    pub fn extent_count(&self) -> u64 {
        self.extent_count
    }

    /// The extents that have not been sealed.
    pub fn fresh_count(&self) -> u64 {
        self.fresh_count
    }

    /// The idempotent producers that are remembered, each once for every partition that it has written to.
    pub fn producer_count(&self) -> u64 {
        self.producer_count
    }

    /// The number that `decide` takes next from `session`.
    pub fn next_number(&self, session: SessionId) -> u64 {
        self.sessions.get(&session).map_or(0, |session| session.next_number)
    }

    /// Whether `session` is below the floor, so that its objects may have been collected.
    pub fn has_forgotten(&self, session: Session) -> bool {
        session.epoch < self.floor && Guard::RefusesBelowFloor.is_on()
    }

    /// Whether the submission has been decided, or never can be.
    pub fn has_passed(&self, session: Session, number: u64) -> bool {
        self.has_forgotten(session) || number < self.next_number(session.id)
    }

    /// Those that have joined, and have neither left nor been found dead.
    pub fn writers(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.writers.values()
    }

    pub fn lists(&self, writer: NodeId) -> bool {
        self.writers.contains_key(&writer)
    }

    pub fn sequencer(&self) -> Option<&Arc<NodeInfo>> {
        self.writers.get(&self.sequencer?)
    }

    /// Changes whenever the live topics or their partition counts do.
    pub fn topics_revision(&self) -> u64 {
        self.topics_revision
    }

    /// A live topic.
    pub fn topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.get(&id).map(Arc::as_ref).filter(|topic| topic.deleted_at_ms.is_none())
    }

    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topic(*self.names.get(name)?)
    }

    pub fn find(&self, topic: &TopicRef) -> Option<&Topic> {
        match topic {
            TopicRef::Name(name) => self.topic_named(name),
            TopicRef::Id(id) => self.topic(*id),
        }
    }

    /// The live topics, by name.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.names.values().map(|id| self.topics[id].as_ref())
    }

    /// A topic that is live, or deleted but not purged.
    pub fn any_topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.get(&id).map(Arc::as_ref)
    }

    pub fn any_partition(&self, topic: TopicId, index: u32) -> Option<&Partition> {
        self.any_topic(topic)?.partition(index)
    }

    /// The live topics and the deleted ones, by id.
    pub fn all_topics(&self) -> impl Iterator<Item = &Topic> + Send {
        self.topics.values().map(Arc::as_ref)
    }

    /// The topics that are deleted but can be restored.
    pub fn deleted_topics(&self) -> impl Iterator<Item = &Topic> {
        self.topics.values().map(Arc::as_ref).filter(|topic| topic.deleted_at_ms.is_some())
    }

    /// The topic that was last deleted under `name`, if it can be restored.
    pub fn last_deleted(&self, name: &str) -> Option<&Topic> {
        self.deleted_topics().filter(|topic| &*topic.name == name).max_by_key(|topic| topic.deleted_at_ms)
    }
}

impl Topic {
    pub fn partition_count(&self) -> u32 {
        self.partitions.len() as u32
    }

    pub fn partition(&self, index: u32) -> Option<&Partition> {
        self.partitions.get(index as usize).map(Arc::as_ref)
    }

    pub fn partitions(&self) -> impl Iterator<Item = (u32, &Partition)> {
        (0..).zip(self.partitions.iter().map(Arc::as_ref))
    }

    /// The partition that was asked for, or all of them; `None` if there is no such partition.
    pub fn choose(&self, asked: Option<u32>) -> Option<Range<u32>> {
        asked.map_or(Some(0..self.partition_count()), |index| self.partition(index).map(|_| index..index + 1))
    }

    /// Of every batch that it has ever taken.
    pub fn produced_bytes(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.produced_bytes()).sum()
    }

    /// Of the batches that it still has, as consumers get them.
    pub fn retained_bytes(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.totals().batch_bytes).sum()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.stored_bytes()).sum()
    }
}
