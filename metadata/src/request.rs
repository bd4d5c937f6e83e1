//! What processes ask for. The chain never holds requests, only the facts that `decide` draws from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::access::AccessRequest;
use super::fact::Cleaning;
use super::groups::Cut;
use super::groups::request::{GroupOperation, GroupRequest};
use super::transactions::request::TransactionRequest;
use super::{Extent, FormatLevel, IdempotentAppend, NodeInfo, TopicConfig};
use crate::{ClusterId, NodeId, SegmentId, SessionId, Slot, TopicId};

#[derive(Debug, Clone, PartialEq)]
pub struct Submission {
    pub session: Session,
    pub number: u64,
    pub request: Arc<Request>,
    /// Where its segment begins among the commit's records; `None` if that is an object, or there is no segment.
    pub inline_at: Option<u64>,
    /// It may have landed before, in commits that are now retired. Only what can be told from a repeat may land now.
    pub in_doubt: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub id: SessionId,
    pub epoch: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    /// Makes a cluster at the newest format level. Does nothing if the cluster exists.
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
        before: Vec<Cut>,
    },
    DeleteTopic {
        topic: TopicId,
        purge: bool,
    },
    RestoreTopic {
        topic: TopicId,
        name: String,
    },
    /// Purges a topic if it has stayed deleted since this time.
    PurgeTopic {
        topic: TopicId,
        deleted_at_ms: i64,
    },
    /// Trims for retention, as far as holds allow. A topic that has gone, or whose settings have changed, is passed over.
    Expire(Vec<Expiry>),
    Swap(Swap),
    AdvanceEpoch,
    RaiseFloor(u64),
    /// Does nothing if the writer is listed.
    Join(NodeInfo),
    /// Takes a writer off the list. If it is the sequencer, the role goes to `successor`, provided that one is listed.
    Leave {
        writer: NodeId,
        successor: Option<NodeId>,
    },
    Group(GroupRequest),
    Transaction(TransactionRequest),
    /// Forgets the transactional ids that have been idle since before this time.
    ExpireTransactionalIds(i64),
    Access(AccessRequest),
    /// Does nothing if the store is at that level or a higher one.
    RaiseFormatLevel(FormatLevel),
    /// Brings the state's times back from the future, to that of the commit.
    ClampTimes,
}

impl Request {
    pub fn is_offset_commit(&self) -> bool {
        matches!(self, Self::Group(GroupRequest { action: Some(GroupOperation::Commit(_)), .. }))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Expiry {
    pub topic: TopicId,
    /// What the offsets were worked out from.
    pub config: Arc<TopicConfig>,
    pub before: Vec<Cut>,
}

/// A compactor's output. Each replacement is taken or left out on its own, so that one busy topic cannot starve the
/// others in a shared segment.
#[derive(Debug, Clone, PartialEq)]
pub struct Swap {
    /// The earliest in which any of its new objects was uploaded.
    pub epoch: u64,
    /// At most one for a partition.
    pub replacements: Vec<Replacement>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Replacement {
    pub topic: TopicId,
    pub partition: u32,
    /// A run of the extents that the state holds. Those that have been trimmed away since do not count.
    pub old: Vec<Extent>,
    pub new: Vec<Extent>,
    /// Without this, `new` must hold every record that `old` does.
    pub removal: Option<Removal>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Removal {
    /// The settings under which records were removed.
    pub config: Arc<TopicConfig>,
    /// Every removed record, and every record that was the cause, lies before this offset.
    pub gaps_until: i64,
    /// The greatest timestamp among the records that may have been the cause.
    pub compacted_ms: Option<i64>,
    /// The progress that the removal began from, and what it is now.
    pub cleaning: Option<[Cleaning; 2]>,
}

/// A fresh segment's index. Blocks lie back to back, as do the batches in each.
#[derive(Debug, Clone, PartialEq)]
pub struct SegmentInfo {
    pub id: SegmentId,
    pub blocks: Vec<BlockInfo>,
    pub idempotent_appends: Vec<IdempotentAppend>,
}

impl SegmentInfo {
    pub fn size_bytes(&self) -> u64 {
        self.blocks.iter().flat_map(|block| &block.batches).map(|batch| u64::from(batch.size_bytes)).sum()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct BlockInfo {
    pub crc32c: u32,
    pub batches: Vec<BatchInfo>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct BatchInfo {
    pub topic: TopicId,
    pub partition: u32,
    pub size_bytes: u32,
    pub record_count: u32,
    pub min_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    pub sequence: Option<ProducerSequence>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ProducerSequence {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub first: i32,
    /// If the producer is not known here. It may have an earlier batch that was turned away, or is at another node.
    pub must_start_at_zero: bool,
    pub transaction: Option<TxnVerification>,
}

/// How a batch's partition comes to be in its producer's transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TxnVerification {
    /// The producer must have added it. Nothing in such a batch says which transaction it is for, so it is refused unless the
    /// open one began before `seen`.
    Added { seen: Slot },
    /// KIP-890: by the batch itself.
    Joins,
}
