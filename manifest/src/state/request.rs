//! What processes ask for. Requests are never stored; only the facts that `decide` draws from them are.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{ClusterId, SegmentId, SessionId, TopicId};

#[derive(Debug, Clone)]
pub struct Submission {
    pub session: Session,
    pub number: u64,
    pub request: Arc<Request>,
    /// Where its segment begins among the commit's records; `None` if that is an object, or there is no segment.
    pub rides_at: Option<u64>,
    /// It may have landed before, in commits that are now retired. Only what can be told from a repeat may land now.
    pub in_doubt: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub id: SessionId,
    pub epoch: u64,
}

#[derive(Debug, Clone)]
pub enum Request {
    /// Does nothing if the cluster exists.
    CreateCluster(ClusterId),
    Append(SegmentInfo),
    CreateTopic {
        topic: TopicId,
        name: String,
        partitions: u32,
        config: BTreeMap<String, String>,
    },
    /// Grows a topic, replaces its settings, or both.
    AlterTopic {
        topic: TopicId,
        partitions: Option<u32>,
        /// The settings that the change was worked out from, and the new ones.
        config: Option<[BTreeMap<String, String>; 2]>,
    },
    /// Raises the start offsets of some partitions.
    Trim {
        topic: TopicId,
        before: Vec<(u32, i64)>,
    },
    DeleteTopic {
        topic: TopicId,
        purge: bool,
    },
    RestoreTopic {
        topic: TopicId,
        name: String,
    },
    AdvanceEpoch,
    RaiseFloor(u64),
}

/// A fresh segment's index. Blocks lie back to back, as do the batches in each.
#[derive(Debug, Clone)]
pub struct SegmentInfo {
    pub id: SegmentId,
    pub blocks: Vec<BlockInfo>,
}

#[derive(Debug, Clone)]
pub struct BlockInfo {
    pub crc32c: u32,
    pub batches: Vec<BatchInfo>,
}

#[derive(Debug, Clone)]
pub struct BatchInfo {
    pub topic: TopicId,
    pub partition: u32,
    pub size_bytes: u32,
    pub record_count: u32,
    pub min_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    pub sequence: Option<ProducerSequence>,
}

#[derive(Debug, Clone, Copy)]
pub struct ProducerSequence {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub first: i32,
    /// An earlier batch of this producer for this partition was turned away before it was submitted.
    pub follows_failure: bool,
}
