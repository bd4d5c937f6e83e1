//! The stored form of a whole state. A new field here needs a new format version, or an older node would overlook it.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;
use serde::Serialize;

use super::apply::require;
use super::fact::Span;
use super::producer::Producer;
use super::{Block, Contradiction, Extent, Home, Partition, SessionState, State, Topic, TopicConfig};
use crate::{ClusterId, CommitId, SegmentId, SessionId, Slot, TopicId};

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
    #[prost(uint64, tag = "5")]
    epoch: u64,
    #[prost(uint64, tag = "6")]
    floor: u64,
    #[prost(message, repeated, tag = "7")]
    sessions: Vec<StoredSession>,
    #[prost(message, repeated, tag = "8")]
    blocks: Vec<StoredBlock>,
    #[prost(message, repeated, tag = "9")]
    topics: Vec<StoredTopic>,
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

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct StoredBlock {
    #[prost(message, required, tag = "1")]
    segment: SegmentId,
    #[prost(uint64, tag = "2")]
    position: u64,
    #[prost(uint32, tag = "3")]
    size_bytes: u32,
    #[prost(fixed32, tag = "4")]
    crc32c: u32,
    /// Of a segment that is an object.
    #[prost(uint64, tag = "5")]
    epoch: u64,
    /// The commit that the segment rides in, if any, and where in that object it begins.
    #[prost(message, optional, tag = "6")]
    commit: Option<Slot>,
    #[prost(uint64, tag = "7")]
    commit_position: u64,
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
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct StoredExtent {
    /// An index into the checkpoint's blocks.
    #[prost(uint32, tag = "1")]
    block: u32,
    #[prost(message, required, tag = "2")]
    #[serde(flatten)]
    span: Span,
}

impl From<&State> for Checkpoint {
    fn from(state: &State) -> Self {
        let mut blocks = Vec::new();
        let mut indexes = BTreeMap::<&Block, u32>::new();
        let mut topics = Vec::new();
        for topic in state.topics.values() {
            let mut partitions = Vec::new();
            for partition in &topic.partitions {
                let extents = partition.extents.values().map(|extent| {
                    let block = *indexes.entry(&extent.block).or_insert_with(|| {
                        blocks.push(StoredBlock::from(&*extent.block));
                        blocks.len() as u32 - 1
                    });
                    StoredExtent { block, span: extent.span() }
                });
                partitions.push(StoredPartition {
                    start_offset: partition.start_offset,
                    end_offset: partition.end_offset,
                    extents: extents.collect(),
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
            blocks,
            topics,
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
            ..Self::default()
        };
        let blocks: Vec<Arc<Block>> = stored.blocks.into_iter().map(|block| Arc::new(block.into())).collect();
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
    fn restore(self, blocks: &[Arc<Block>]) -> Result<Partition, Contradiction> {
        const GAP: &str = "a partition's extents do not cover its offsets";
        let first_offset = self.extents.first().map_or(self.start_offset, |extent| extent.span.base_offset);
        let mut partition =
            Partition { start_offset: self.start_offset, end_offset: first_offset, ..Partition::default() };
        for extent in self.extents {
            let block = blocks.get(extent.block as usize).ok_or(Contradiction("an extent names no block"))?;
            require(extent.span.base_offset == partition.end_offset, GAP)?;
            partition.push(Extent::new(&extent.span, block.clone())?);
        }
        require(first_offset <= self.start_offset && partition.end_offset == self.end_offset, GAP)?;
        for producer in self.producers {
            let id = producer.recent.first().ok_or(Contradiction("a producer has no batches"))?.producer_id;
            partition.producers.insert(id, Arc::new(producer));
        }
        Ok(partition)
    }
}

impl From<&Block> for StoredBlock {
    fn from(&Block { segment, position, size_bytes, crc32c, home }: &Block) -> Self {
        let (epoch, commit, commit_position) = match home {
            Home::Object { epoch } => (epoch, None, 0),
            Home::Commit { slot, position } => (0, Some(slot), position),
        };
        Self { segment, position, size_bytes, crc32c, epoch, commit, commit_position }
    }
}

impl From<StoredBlock> for Block {
    fn from(stored: StoredBlock) -> Self {
        let home = match stored.commit {
            Some(slot) => Home::Commit { slot, position: stored.commit_position },
            None => Home::Object { epoch: stored.epoch },
        };
        Self {
            segment: stored.segment,
            position: stored.position,
            size_bytes: stored.size_bytes,
            crc32c: stored.crc32c,
            home,
        }
    }
}
