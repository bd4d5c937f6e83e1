//! The form in which submissions travel to the sequencer, over the peer channel or through the inbox. Tags are part of
//! the format.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use prost::{Message, Oneof};

use super::access::AccessRequest;
use super::apply::require;
use super::catalog::{BlockTable, BlockTableBuilder, Blocks, StoredExtent};
use super::fact::{TopicCreated, TopicRestored};
use super::groups::Cut;
use super::groups::request::GroupRequest;
use super::transactions::request::TransactionRequest;
use super::{
    BatchInfo, BlockInfo, Cleaning, Contradiction, Expiry, FormatLevel, IdempotentAppend, NodeInfo, ProducerSequence,
    Removal, Replacement, Request, SegmentInfo, Session, Submission, Swap, TopicConfig, TxnVerification,
};
use crate::{ClusterId, NodeId, SegmentId, SessionId, Slot, TopicId};

/// Submissions of one session, numbered one after another.
#[derive(Clone, PartialEq, Message)]
pub struct SubmissionBatch {
    #[prost(message, required, tag = "1")]
    session: SessionId,
    #[prost(uint64, tag = "2")]
    epoch: u64,
    #[prost(uint64, tag = "3")]
    first_number: u64,
    #[prost(message, repeated, tag = "4")]
    items: Vec<Item>,
}

/// A submission, and its segment if that is to ride in the commit.
#[derive(Debug, Clone, PartialEq)]
pub struct ForwardedSubmission {
    pub submission: Submission,
    pub records: Bytes,
}

#[derive(Clone, PartialEq, Message)]
struct Item {
    #[prost(bool, tag = "1")]
    in_doubt: bool,
    #[prost(bytes = "bytes", tag = "2")]
    records: Bytes,
    #[prost(oneof = "Asked", tags = "3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22")]
    request: Option<Asked>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Asked {
    #[prost(message, tag = "3")]
    CreateCluster(ClusterId),
    #[prost(message, tag = "4")]
    Append(Segment),
    #[prost(message, tag = "5")]
    CreateTopic(TopicCreated),
    #[prost(message, tag = "6")]
    AlterTopic(Alteration),
    #[prost(message, tag = "7")]
    Trim(Trim),
    #[prost(message, tag = "8")]
    DeleteTopic(Deletion),
    #[prost(message, tag = "9")]
    RestoreTopic(TopicRestored),
    #[prost(message, tag = "10")]
    PurgeTopic(Purge),
    #[prost(message, tag = "11")]
    Expire(Expiries),
    #[prost(message, tag = "12")]
    Swap(Swaps),
    #[prost(message, tag = "13")]
    AdvanceEpoch(()),
    #[prost(uint64, tag = "14")]
    RaiseFloor(u64),
    #[prost(message, tag = "15")]
    Join(NodeInfo),
    #[prost(message, tag = "16")]
    Leave(Departure),
    #[prost(message, tag = "17")]
    Group(GroupRequest),
    #[prost(message, tag = "18")]
    Transaction(TransactionRequest),
    #[prost(int64, tag = "19")]
    ExpireTransactors(i64),
    #[prost(message, tag = "20")]
    Access(AccessRequest),
    #[prost(uint32, tag = "21")]
    RaiseFormatLevel(u32),
    #[prost(message, tag = "22")]
    ClampTimes(()),
}

#[derive(Clone, PartialEq, Message)]
struct Segment {
    #[prost(message, required, tag = "1")]
    id: SegmentId,
    #[prost(message, repeated, tag = "2")]
    blocks: Vec<Block>,
    #[prost(message, repeated, tag = "3")]
    tickets: Vec<IdempotentAppend>,
}

#[derive(Clone, PartialEq, Message)]
struct Block {
    #[prost(fixed32, tag = "1")]
    crc32c: u32,
    #[prost(message, repeated, tag = "2")]
    batches: Vec<Batch>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Batch {
    #[prost(message, required, tag = "1")]
    topic: TopicId,
    #[prost(uint32, tag = "2")]
    partition: u32,
    #[prost(uint32, tag = "3")]
    size_bytes: u32,
    #[prost(uint32, tag = "4")]
    record_count: u32,
    #[prost(int64, tag = "5")]
    min_timestamp_ms: i64,
    #[prost(int64, tag = "6")]
    max_timestamp_ms: i64,
    #[prost(sfixed64, optional, tag = "7")]
    producer_id: Option<i64>,
    #[prost(int32, tag = "8")]
    producer_epoch: i32,
    #[prost(int32, tag = "9")]
    first_sequence: i32,
    #[prost(bool, tag = "10")]
    must_start_at_zero: bool,
    /// A batch of a transaction has this or the next.
    #[prost(bool, tag = "11")]
    joins: bool,
    #[prost(message, optional, tag = "12")]
    seen: Option<Slot>,
}

#[derive(Clone, PartialEq, Message)]
struct Settings {
    #[prost(btree_map = "string, string", tag = "1")]
    values: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
struct Alteration {
    #[prost(message, required, tag = "1")]
    topic: TopicId,
    #[prost(uint32, optional, tag = "2")]
    partitions: Option<u32>,
    /// None, or the old and the new.
    #[prost(message, repeated, tag = "3")]
    config: Vec<Settings>,
}

#[derive(Clone, PartialEq, Message)]
struct Trim {
    #[prost(message, required, tag = "1")]
    topic: TopicId,
    /// For an expiry.
    #[prost(btree_map = "string, string", tag = "4")]
    config: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "5")]
    before: Vec<Cut>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Deletion {
    #[prost(message, required, tag = "1")]
    topic: TopicId,
    #[prost(bool, tag = "2")]
    purge: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Purge {
    #[prost(message, required, tag = "1")]
    topic: TopicId,
    #[prost(int64, tag = "2")]
    deleted_at_ms: i64,
}

#[derive(Clone, PartialEq, Message)]
struct Expiries {
    #[prost(message, repeated, tag = "1")]
    trims: Vec<Trim>,
}

#[derive(Clone, PartialEq, Message)]
struct Swaps {
    #[prost(uint64, tag = "1")]
    epoch: u64,
    #[prost(message, required, tag = "2")]
    catalog: BlockTable,
    #[prost(message, repeated, tag = "3")]
    replacements: Vec<Exchange>,
}

#[derive(Clone, PartialEq, Message)]
struct Exchange {
    #[prost(message, required, tag = "1")]
    topic: TopicId,
    #[prost(uint32, tag = "2")]
    partition: u32,
    #[prost(message, repeated, tag = "3")]
    old: Vec<StoredExtent>,
    #[prost(message, repeated, tag = "4")]
    new: Vec<StoredExtent>,
    #[prost(message, optional, tag = "5")]
    removal: Option<Thinning>,
}

#[derive(Clone, PartialEq, Message)]
struct Thinning {
    #[prost(btree_map = "string, string", tag = "1")]
    config: BTreeMap<String, String>,
    #[prost(int64, tag = "2")]
    gaps_until: i64,
    #[prost(int64, optional, tag = "3")]
    compacted_ms: Option<i64>,
    /// None, or the old and the new.
    #[prost(message, repeated, tag = "4")]
    cleaning: Vec<Cleaning>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Departure {
    #[prost(message, required, tag = "1")]
    writer: NodeId,
    #[prost(message, optional, tag = "2")]
    successor: Option<NodeId>,
}

impl SubmissionBatch {
    /// `handed` is not empty.
    pub fn pack(handed: &[ForwardedSubmission]) -> Self {
        let Submission { session, number, .. } = handed[0].submission;
        let item = |ForwardedSubmission { submission, records }: &ForwardedSubmission| Item {
            in_doubt: submission.in_doubt,
            records: records.clone(),
            request: Some(Asked::from(&*submission.request)),
        };
        let items = handed.iter().map(item).collect();
        Self { session: session.id, epoch: session.epoch, first_number: number, items }
    }

    pub fn unpack(self) -> Result<Vec<ForwardedSubmission>, Contradiction> {
        let session = Session { id: self.session, epoch: self.epoch };
        let unpack = |(item, place): (Item, u64)| {
            let request = item.request.ok_or(Contradiction::UNKNOWN_KIND)?.open()?;
            let size_bytes = if let Request::Append(segment) = &request { segment.size_bytes() } else { 0 };
            require([0, size_bytes].contains(&(item.records.len() as u64)), "its records are not its segment's")?;
            let (number, request) = (self.first_number.saturating_add(place), Arc::new(request));
            let submission = Submission { session, number, request, inline_at: None, in_doubt: item.in_doubt };
            Ok(ForwardedSubmission { submission, records: item.records })
        };
        self.items.into_iter().zip(0..).map(unpack).collect()
    }
}

impl From<&Request> for Asked {
    fn from(request: &Request) -> Self {
        match *request {
            Request::CreateCluster(id) => Self::CreateCluster(id),
            Request::Append(ref segment) => {
                let block = |block: &BlockInfo| Block {
                    crc32c: block.crc32c,
                    batches: block.batches.iter().map(Batch::from).collect(),
                };
                let blocks = segment.blocks.iter().map(block).collect();
                Self::Append(Segment { id: segment.id, blocks, tickets: segment.idempotent_appends.clone() })
            }
            Request::CreateTopic { topic, ref name, partitions, ref config } => {
                Self::CreateTopic(TopicCreated { topic, name: name.clone(), partitions, config: config.clone() })
            }
            Request::AlterTopic { topic, partitions, ref config } => {
                let config = config.iter().flatten().map(|values| Settings { values: values.clone() }).collect();
                Self::AlterTopic(Alteration { topic, partitions, config })
            }
            Request::Trim { topic, ref before } => {
                Self::Trim(Trim { topic, config: BTreeMap::new(), before: before.clone() })
            }
            Request::DeleteTopic { topic, purge } => Self::DeleteTopic(Deletion { topic, purge }),
            Request::RestoreTopic { topic, ref name } => {
                Self::RestoreTopic(TopicRestored { topic, name: name.clone() })
            }
            Request::PurgeTopic { topic, deleted_at_ms } => Self::PurgeTopic(Purge { topic, deleted_at_ms }),
            Request::Expire(ref expiries) => {
                let trim = |expiry: &Expiry| Trim {
                    topic: expiry.topic,
                    config: expiry.config.overrides().clone(),
                    before: expiry.before.clone(),
                };
                Self::Expire(Expiries { trims: expiries.iter().map(trim).collect() })
            }
            Request::Swap(ref swap) => {
                let mut cataloguer = BlockTableBuilder::default();
                let replacements = swap.replacements.iter().map(|one| Exchange::new(one, &mut cataloguer)).collect();
                Self::Swap(Swaps { epoch: swap.epoch, catalog: cataloguer.finish(), replacements })
            }
            Request::AdvanceEpoch => Self::AdvanceEpoch(()),
            Request::RaiseFloor(floor) => Self::RaiseFloor(floor),
            Request::Join(ref member) => Self::Join(member.clone()),
            Request::Leave { writer, successor } => Self::Leave(Departure { writer, successor }),
            Request::Group(ref request) => Self::Group(request.clone()),
            Request::Transaction(ref request) => Self::Transaction(request.clone()),
            Request::ExpireTransactionalIds(before_ms) => Self::ExpireTransactors(before_ms),
            Request::Access(ref request) => Self::Access(request.clone()),
            Request::RaiseFormatLevel(level) => Self::RaiseFormatLevel(level.0),
            Request::ClampTimes => Self::ClampTimes(()),
        }
    }
}

impl Asked {
    fn open(self) -> Result<Request, Contradiction> {
        Ok(match self {
            Self::CreateCluster(id) => Request::CreateCluster(id),
            Self::Append(Segment { id, blocks, tickets }) => {
                let count: usize = blocks.iter().map(|block| block.batches.len()).sum();
                let mut places = tickets.iter().flat_map(|ticketed| &ticketed.places);
                require(places.all(|place| (*place as usize) < count), "it has a ticket for a batch that it lacks")?;
                let blocks = blocks.iter().map(Block::open).collect::<Result<_, _>>()?;
                Request::Append(SegmentInfo { id, blocks, idempotent_appends: tickets })
            }
            Self::CreateTopic(TopicCreated { topic, name, partitions, config }) => {
                Request::CreateTopic { topic, name, partitions, config }
            }
            Self::AlterTopic(Alteration { topic, partitions, config }) => {
                Request::AlterTopic { topic, partitions, config: pair(config)?.map(|two| two.map(|one| one.values)) }
            }
            Self::Trim(trim) => Request::Trim { topic: trim.topic, before: trim.before },
            Self::DeleteTopic(Deletion { topic, purge }) => Request::DeleteTopic { topic, purge },
            Self::RestoreTopic(TopicRestored { topic, name }) => Request::RestoreTopic { topic, name },
            Self::PurgeTopic(Purge { topic, deleted_at_ms }) => Request::PurgeTopic { topic, deleted_at_ms },
            Self::Expire(Expiries { trims }) => {
                let expiry = |trim: Trim| Expiry {
                    topic: trim.topic,
                    before: trim.before,
                    config: Arc::new(TopicConfig::new(trim.config)),
                };
                Request::Expire(trims.into_iter().map(expiry).collect())
            }
            Self::Swap(Swaps { epoch, catalog, replacements }) => {
                let blocks = catalog.open(None)?;
                let replacements = replacements.into_iter().map(|one| one.open(&blocks)).collect::<Result<_, _>>()?;
                Request::Swap(Swap { epoch, replacements })
            }
            Self::AdvanceEpoch(()) => Request::AdvanceEpoch,
            Self::RaiseFloor(floor) => Request::RaiseFloor(floor),
            Self::Join(member) => Request::Join(member),
            Self::Leave(Departure { writer, successor }) => Request::Leave { writer, successor },
            Self::Group(request) if request.action.is_none() => return Err(Contradiction::UNKNOWN_KIND),
            Self::Group(request) => Request::Group(request),
            Self::Transaction(request) if request.action.is_none() => return Err(Contradiction::UNKNOWN_KIND),
            Self::Transaction(request) => Request::Transaction(request),
            Self::ExpireTransactors(before_ms) => Request::ExpireTransactionalIds(before_ms),
            Self::Access(request) if request.change.is_none() => return Err(Contradiction::UNKNOWN_KIND),
            Self::Access(request) => Request::Access(request),
            Self::RaiseFormatLevel(level) => Request::RaiseFormatLevel(FormatLevel(level)),
            Self::ClampTimes(()) => Request::ClampTimes,
        })
    }
}

fn pair<T>(items: Vec<T>) -> Result<Option<[T; 2]>, Contradiction> {
    (!items.is_empty()).then(|| items.try_into().map_err(|_| Contradiction("it has half of a pair"))).transpose()
}

impl From<&BatchInfo> for Batch {
    fn from(batch: &BatchInfo) -> Self {
        let BatchInfo { topic, partition, size_bytes, record_count, min_timestamp_ms, max_timestamp_ms, sequence } =
            *batch;
        let (joins, seen) = match sequence.and_then(|sequence| sequence.transaction) {
            Some(TxnVerification::Added { seen }) => (false, Some(seen)),
            other => (other.is_some(), None),
        };
        Self {
            topic,
            partition,
            size_bytes,
            record_count,
            min_timestamp_ms,
            max_timestamp_ms,
            producer_id: sequence.map(|sequence| sequence.producer_id),
            producer_epoch: sequence.map_or(0, |sequence| sequence.producer_epoch.into()),
            first_sequence: sequence.map_or(0, |sequence| sequence.first),
            must_start_at_zero: sequence.is_some_and(|sequence| sequence.must_start_at_zero),
            joins,
            seen,
        }
    }
}

impl Block {
    fn open(&self) -> Result<BlockInfo, Contradiction> {
        let size_bytes: u64 = self.batches.iter().map(|batch| u64::from(batch.size_bytes)).sum();
        require(size_bytes <= u32::MAX.into(), "it has a block that is too large")?;
        require(self.batches.iter().all(|batch| batch.record_count > 0), "it has a batch with no records")?;
        let batch = |batch: &Batch| {
            let Batch { topic, partition, size_bytes, record_count, min_timestamp_ms, max_timestamp_ms, .. } = *batch;
            let sequence = batch.producer_id.map(|producer_id| ProducerSequence {
                producer_id,
                producer_epoch: batch.producer_epoch as i16,
                first: batch.first_sequence,
                must_start_at_zero: batch.must_start_at_zero,
                transaction: batch
                    .seen
                    .map(|seen| TxnVerification::Added { seen })
                    .or(batch.joins.then_some(TxnVerification::Joins)),
            });
            BatchInfo { topic, partition, size_bytes, record_count, min_timestamp_ms, max_timestamp_ms, sequence }
        };
        Ok(BlockInfo { crc32c: self.crc32c, batches: self.batches.iter().map(batch).collect() })
    }
}

impl Exchange {
    fn new(replacement: &Replacement, cataloguer: &mut BlockTableBuilder) -> Self {
        let Replacement { topic, partition, ref old, ref new, ref removal } = *replacement;
        let [old, new] = [old, new].map(|extents| extents.iter().map(|extent| cataloguer.extent(extent)).collect());
        let removal = removal.as_ref().map(|removal| Thinning {
            config: removal.config.overrides().clone(),
            gaps_until: removal.gaps_until,
            compacted_ms: removal.compacted_ms,
            cleaning: removal.cleaning.into_iter().flatten().collect(),
        });
        Self { topic, partition, old, new, removal }
    }

    fn open(self, blocks: &Blocks) -> Result<Replacement, Contradiction> {
        let removal = |Thinning { config, gaps_until, compacted_ms, cleaning }| {
            let config = Arc::new(TopicConfig::new(config));
            Ok(Removal { config, gaps_until, compacted_ms, cleaning: pair(cleaning)? })
        };
        Ok(Replacement {
            topic: self.topic,
            partition: self.partition,
            old: blocks.extents(&self.old)?,
            new: blocks.extents(&self.new)?,
            removal: self.removal.map(removal).transpose()?,
        })
    }
}
