//! The facts about transactions. Tags are part of the format.

use prost::Message;
use serde::Serialize;

use super::{ProducerIdAndEpoch, TransactionStatus};
use crate::groups::{OffsetAndMetadata, TopicIdPartition};

/// It has been initialised, or its transaction has ended. Either way it has none open.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct TransactorChanged {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    #[serde(flatten)]
    pub standing: TransactionStatus,
}

/// Its transaction has more in it, and begins if none is open.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct TransactionGrown {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, repeated, tag = "2")]
    pub parts: Vec<TopicIdPartition>,
    #[prost(string, optional, tag = "3")]
    pub group: Option<String>,
    /// The group's, if the transaction commits.
    #[prost(message, repeated, tag = "4")]
    pub offsets: Vec<OffsetAndMetadata>,
    #[prost(int64, optional, tag = "5")]
    pub keep_ms: Option<i64>,
}

/// A transaction's markers have joined their partitions.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Marked {
    #[prost(message, required, tag = "1")]
    pub producer: ProducerIdAndEpoch,
    #[prost(bool, tag = "2")]
    pub commits: bool,
    #[prost(message, repeated, tag = "3")]
    pub places: Vec<MarkerPlace>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct MarkerPlace {
    #[prost(message, required, tag = "1")]
    #[serde(flatten)]
    pub part: TopicIdPartition,
    #[prost(int64, tag = "2")]
    pub offset: i64,
}
