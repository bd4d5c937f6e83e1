//! What is asked about a transactional id. These travel as they are, so their tags are part of the format.

use prost::{Message, Oneof};

use super::{ProducerIdAndEpoch, TransactionMetadata};
use crate::groups::request::PartitionList;
use crate::groups::{MemberIdentity, OffsetAndMetadata, TopicIdPartition};
use crate::{Request, Slot};

#[derive(Clone, PartialEq, Message)]
pub struct TransactionRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Who asks. A new instance has none.
    #[prost(message, optional, tag = "2")]
    pub producer: Option<ProducerIdAndEpoch>,
    /// Its client was still waiting for the answer when every commit before this one was in the chain.
    #[prost(message, required, tag = "3")]
    pub seen: Slot,
    /// Drawn at random, for a new transactional id or one whose epochs have run out.
    #[prost(sfixed64, tag = "4")]
    pub spare_producer_id: i64,
    /// Empty when it is of a kind that this version does not know.
    #[prost(oneof = "TxnAction", tags = "5, 6, 7, 8, 9, 10")]
    pub action: Option<TxnAction>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum TxnAction {
    /// Aborts what is open and fences every earlier epoch. With the timeout of its transactions, in milliseconds.
    #[prost(int32, tag = "5")]
    Init(i32),
    #[prost(message, tag = "6")]
    AddPartitions(PartitionList),
    #[prost(string, tag = "7")]
    AddGroup(String),
    #[prost(message, tag = "8")]
    CommitOffsets(TxnOffsetCommit),
    #[prost(message, tag = "9")]
    End(EndTxn),
    /// Not the producer's doing: aborts the transaction that began in this commit, and fences its epoch.
    #[prost(message, tag = "10")]
    Abort(Slot),
}

/// Offsets that a group gets if the transaction commits.
#[derive(Clone, PartialEq, Message)]
pub struct TxnOffsetCommit {
    #[prost(string, tag = "1")]
    pub group: String,
    #[prost(message, required, tag = "2")]
    pub by: MemberIdentity,
    #[prost(message, repeated, tag = "3")]
    pub offsets: Vec<OffsetAndMetadata>,
    #[prost(int64, optional, tag = "4")]
    pub keep_ms: Option<i64>,
    /// KIP-890: the group need not have been added.
    #[prost(bool, tag = "5")]
    pub joins: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct EndTxn {
    #[prost(bool, tag = "1")]
    pub commits: bool,
    /// KIP-890: the next transaction gets another epoch.
    #[prost(bool, tag = "2")]
    pub bumps_epoch: bool,
}

impl TxnAction {
    pub fn add_partitions(parts: impl IntoIterator<Item = TopicIdPartition>) -> Self {
        Self::AddPartitions(PartitionList { parts: parts.into_iter().collect() })
    }
}

impl From<TransactionRequest> for Request {
    fn from(request: TransactionRequest) -> Self {
        Self::Transaction(request)
    }
}

impl ProducerIdAndEpoch {
    /// A new producer id. It is one of 2^62, so that choosing it needs no commit.
    pub fn id_from_random(random: u128) -> i64 {
        (random >> 66) as i64
    }
}

impl TransactionMetadata {
    /// The request that aborts the transaction which is open now, and no later one.
    pub fn abort_request(&self, random: u128) -> Option<TransactionRequest> {
        let (_, began_in) = self.began.filter(|_| self.is_open())?;
        Some(TransactionRequest {
            id: self.id.to_string(),
            producer: Some(self.status.producer),
            seen: began_in,
            spare_producer_id: ProducerIdAndEpoch::id_from_random(random),
            action: Some(TxnAction::Abort(began_in)),
        })
    }
}
