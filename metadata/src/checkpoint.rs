//! The stored form of a whole state. A new field here needs a new format level, or an older node would drop it.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;
use serde::Serialize;

use super::access::{Access, StoredAccess};
use super::apply::require;
use super::catalog::{BlockTable, BlockTableBuilder, Blocks, StoredExtent};
use super::groups::StoredGroup;
use super::producer::Producer;
use super::tickets::IdempotencyRecord;
use super::transactions::{StoredTransactions, Transactions};
use super::{
    Cleaning, Contradiction, Epoch, FormatLevel, NodeInfo, OpenTransaction, Partition, SessionState, State, Topic,
    TopicConfig,
};
use crate::{ClusterId, CommitId, NodeId, SessionId, Slot, TopicId};

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Checkpoint {
    #[prost(message, optional, tag = "1")]
    cluster: Option<ClusterId>,
    #[prost(message, required, tag = "2")]
    next_slot: Slot,
    #[prost(message, required, tag = "3")]
    last_commit: CommitId,
    #[prost(int64, tag = "4")]
    last_commit_ms: i64,
    #[prost(message, required, tag = "5")]
    epoch: Epoch,
    #[prost(uint64, tag = "6")]
    floor: u64,
    #[prost(message, repeated, tag = "7")]
    sessions: Vec<StoredSession>,
    #[prost(message, required, tag = "8")]
    catalog: BlockTable,
    #[prost(message, repeated, tag = "9")]
    topics: Vec<StoredTopic>,
    #[prost(message, repeated, tag = "10")]
    recent_commits: Vec<RecentCommit>,
    #[prost(message, repeated, tag = "11")]
    writers: Vec<NodeInfo>,
    #[prost(message, optional, tag = "12")]
    sequencer: Option<NodeId>,
    #[prost(uint64, tag = "13")]
    topics_revision: u64,
    #[prost(message, repeated, tag = "14")]
    groups: Vec<StoredGroup>,
    #[prost(message, required, tag = "15")]
    transactions: StoredTransactions,
    #[prost(message, repeated, tag = "16")]
    stubs: Vec<IdempotencyRecord>,
    #[prost(message, required, tag = "17")]
    access: StoredAccess,
    /// Absent at the first level.
    #[prost(uint32, optional, tag = "18")]
    format_level: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct RecentCommit {
    #[prost(message, required, tag = "1")]
    slot: Slot,
    #[prost(message, required, tag = "2")]
    id: CommitId,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct StoredSession {
    #[prost(message, required, tag = "1")]
    id: SessionId,
    #[prost(uint64, tag = "2")]
    epoch: u64,
    #[prost(uint64, tag = "3")]
    next_number: u64,
}

#[derive(Clone, PartialEq, Serialize, Message)]
struct StoredTopic {
    #[prost(message, required, tag = "1")]
    id: TopicId,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(btree_map = "string, string", tag = "3")]
    config: BTreeMap<String, String>,
    #[prost(int64, optional, tag = "4")]
    deleted_at_ms: Option<i64>,
    #[prost(message, repeated, tag = "5")]
    partitions: Vec<StoredPartition>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
struct StoredPartition {
    #[prost(int64, tag = "1")]
    start_offset: i64,
    #[prost(int64, tag = "2")]
    end_offset: i64,
    #[prost(message, repeated, tag = "3")]
    extents: Vec<StoredExtent>,
    #[prost(message, repeated, tag = "4")]
    producers: Vec<Producer>,
    #[prost(int64, tag = "5")]
    gaps_until: i64,
    #[prost(uint64, tag = "6")]
    produced_bytes: u64,
    #[prost(message, required, tag = "7")]
    cleaning: Cleaning,
    #[prost(int64, optional, tag = "8")]
    compacted_ms: Option<i64>,
    #[prost(message, repeated, tag = "9")]
    open: Vec<OpenTransaction>,
    #[prost(int64, tag = "10")]
    markers_until: i64,
    #[prost(int64, tag = "11")]
    longest_abort: i64,
}

impl From<&State> for Checkpoint {
    fn from(state: &State) -> Self {
        let mut cataloguer = BlockTableBuilder::default();
        let mut topics = Vec::new();
        for topic in state.topics.values() {
            let mut partitions = Vec::new();
            for partition in &topic.partitions {
                partitions.push(StoredPartition {
                    start_offset: partition.start_offset,
                    end_offset: partition.end_offset,
                    extents: partition.extents().map(|extent| cataloguer.extent(extent)).collect(),
                    gaps_until: partition.gaps_until,
                    compacted_ms: partition.compacted_ms,
                    produced_bytes: partition.produced_bytes,
                    cleaning: partition.cleaning,
                    open: partition.open.clone(),
                    markers_until: partition.markers_until,
                    longest_abort: partition.longest_abort,
                    producers: partition.producers.values().map(|producer| Producer::clone(producer)).collect(),
                });
            }
            let (name, config) = (topic.name.to_string(), topic.config.overrides().clone());
            topics.push(StoredTopic { id: topic.id, name, config, deleted_at_ms: topic.deleted_at_ms, partitions });
        }
        let session = |(&id, session): (&SessionId, &SessionState)| StoredSession {
            id,
            epoch: session.epoch,
            next_number: session.next_number,
        };
        Self {
            cluster: state.cluster,
            next_slot: state.next_slot,
            last_commit: state.last_commit,
            last_commit_ms: state.last_commit_ms,
            epoch: state.epoch,
            floor: state.floor,
            sessions: state.sessions.iter().map(session).collect(),
            catalog: cataloguer.finish(),
            topics,
            recent_commits: state.recent_commits.iter().map(|&(slot, id)| RecentCommit { slot, id }).collect(),
            writers: state.writers().map(|member| NodeInfo::clone(member)).collect(),
            sequencer: state.sequencer,
            topics_revision: state.topics_revision,
            groups: state.groups.store(),
            transactions: state.transactions.store(),
            stubs: state.stubs.store(),
            access: state.access.store(),
            format_level: (state.format_level > FormatLevel::FIRST).then_some(state.format_level.0),
        }
    }
}

impl TryFrom<Checkpoint> for State {
    type Error = Contradiction;

    fn try_from(stored: Checkpoint) -> Result<Self, Contradiction> {
        let session = |session: &StoredSession| {
            (session.id, SessionState { epoch: session.epoch, next_number: session.next_number })
        };
        let mut state = Self {
            cluster: stored.cluster,
            next_slot: stored.next_slot,
            last_commit: stored.last_commit,
            last_commit_ms: stored.last_commit_ms,
            epoch: stored.epoch,
            floor: stored.floor,
            sessions: stored.sessions.iter().map(session).collect(),
            recent_commits: stored.recent_commits.iter().map(|commit| (commit.slot, commit.id)).collect(),
            writers: stored.writers.into_iter().map(|member| (member.id, Arc::new(member))).collect(),
            sequencer: stored.sequencer,
            topics_revision: stored.topics_revision,
            transactions: Transactions::restore(stored.transactions)?,
            access: Access::restore(stored.access)?,
            ..Self::default()
        };
        stored.format_level.map_or(Ok(()), |level| state.raise_level(FormatLevel(level)))?;
        stored.groups.into_iter().for_each(|group| state.groups.restore(group));
        stored.stubs.into_iter().try_for_each(|stub| state.stubs.keep(stub))?;
        let blocks = stored.catalog.open(None)?;
        for topic in stored.topics {
            let partitions = topic.partitions.into_iter().map(|partition| partition.restore(&blocks).map(Arc::new));
            state.add_topic(Topic {
                id: topic.id,
                name: topic.name.into(),
                config: Arc::new(TopicConfig::new(topic.config)),
                deleted_at_ms: topic.deleted_at_ms,
                partitions: partitions.collect::<Result<_, _>>()?,
            })?;
        }
        Ok(state)
    }
}

impl StoredPartition {
    fn restore(self, blocks: &Blocks) -> Result<Partition, Contradiction> {
        let Self { start_offset, end_offset, gaps_until, compacted_ms, produced_bytes, cleaning, .. } = self;
        let mut partition = Partition {
            start_offset,
            end_offset,
            gaps_until,
            compacted_ms,
            produced_bytes,
            cleaning,
            open: self.open,
            markers_until: self.markers_until,
            longest_abort: self.longest_abort,
            ..Partition::default()
        };
        let extents = blocks.extents(&self.extents)?;
        require(partition.is_covered(0..end_offset, &extents), "a partition's extents do not cover its offsets")?;
        extents.into_iter().for_each(|extent| partition.insert(extent));
        for producer in self.producers {
            let id = producer.recent.first().ok_or(Contradiction("a producer has no batches"))?.producer_id;
            partition.producers.insert(id, Arc::new(producer));
        }
        Ok(partition)
    }
}
