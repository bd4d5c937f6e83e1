//! The messages with which a writer asks a reader for the records that its consumer has fetched.

use prost::Message;
use siltlog_metadata::{Abort, Slot, TopicId};

/// Asks for records that are known to exist, so the reader does not wait for any.
#[derive(Clone, PartialEq, Message)]
pub struct FetchRequest {
    /// The writer has applied every commit before this slot, and the reader must do so before it answers.
    #[prost(message, required, tag = "1")]
    pub next_slot: Slot,
    #[prost(uint64, tag = "2")]
    pub max_bytes: u64,
    #[prost(message, repeated, tag = "3")]
    pub partitions: Vec<PartitionRequest>,
    /// The consumer's isolation level is `read_committed`.
    #[prost(bool, tag = "4")]
    pub is_committed: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct PartitionRequest {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(int64, tag = "3")]
    pub offset: i64,
    #[prost(uint64, tag = "4")]
    pub max_bytes: u64,
}

/// The answer has one of these for each partition, with its length before it and `size_bytes` of batches after it.
/// Every field is zero if the reader met an error.
#[derive(Clone, PartialEq, Message)]
pub struct PartitionHeader {
    #[prost(int64, tag = "1")]
    pub start_offset: i64,
    #[prost(int64, tag = "2")]
    pub end_offset: i64,
    #[prost(int64, tag = "3")]
    pub next_offset: i64,
    #[prost(uint64, tag = "4")]
    pub size_bytes: u64,
    #[prost(int64, tag = "5")]
    pub stable_offset: i64,
    #[prost(message, repeated, tag = "6")]
    pub aborts: Vec<Abort>,
    #[prost(bool, tag = "7")]
    pub ends_in_gap: bool,
}
