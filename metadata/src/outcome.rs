//! What became of a submission. Tags are part of the format.

use prost::{Enumeration, Message};
use serde::Serialize;

use super::transactions::ProducerIdAndEpoch;
use crate::SessionId;

/// A submission's outcome. Its effects are the facts before this one.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Decided {
    #[prost(message, required, tag = "1")]
    pub session: SessionId,
    #[prost(uint64, tag = "2")]
    pub epoch: u64,
    #[prost(uint64, tag = "3")]
    pub number: u64,
    #[prost(enumeration = "Refusal", optional, tag = "4")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "refusal_name")]
    pub refused: Option<i32>,
    /// For an append: one for each batch, in the segment's order.
    #[prost(message, repeated, tag = "5")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub batches: Vec<BatchOutcome>,
    /// For a swap: the places of the replacements that were left out, because their inputs had changed.
    #[prost(uint32, repeated, tag = "6")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<u32>,
    /// For a request about a transaction: who its producer is now.
    #[prost(message, optional, tag = "7")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer: Option<ProducerIdAndEpoch>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct BatchOutcome {
    #[prost(enumeration = "Refusal", optional, tag = "1")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "refusal_name")]
    pub refused: Option<i32>,
    #[prost(int64, tag = "2")]
    pub base_offset: i64,
    /// Set when the batch repeats a stored one: that one's greatest timestamp.
    #[prost(int64, optional, tag = "3")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_of_timestamp_ms: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Enumeration)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// Not done now, but it may have been done before. A code that this version does not know also reads as this.
    OutcomeUnknown = 0,
    NoSuchTopic = 1,
    NoSuchPartition = 2,
    TopicExists = 3,
    /// The topic already has at least that many partitions.
    PartitionsNotMore = 4,
    TooManyPartitions = 5,
    TooManyTopics = 6,
    /// What the request was worked out from has changed since.
    Changed = 7,
    OffsetOutOfRange = 8,
    OutOfOrderSequence = 9,
    StaleProducerEpoch = 10,
    /// The batch was stored before, so many batches ago that its offset is forgotten; or its ticket has a stub.
    OldRepeat = 11,
    NoSuchGroup = 12,
    NotCoordinator = 13,
    UnknownMember = 14,
    /// Another member has its instance id now.
    FencedInstance = 15,
    IllegalGeneration = 16,
    StaleMemberEpoch = 17,
    Rebalancing = 18,
    /// The group has members that this would disturb.
    GroupActive = 19,
    GroupsFull = 20,
    /// The transactional id does not exist, or has another producer id.
    UnknownProducer = 21,
    /// It has another epoch.
    ProducerFenced = 22,
    /// No transaction is open that this could be part of, or the last one ended the other way.
    NotInTransaction = 23,
    TransactionsFull = 24,
    /// The ticket is older than stubs are kept, so it cannot be told from a repeat.
    LateTicket = 25,
    TicketsFull = 26,
    /// Or the user lacks a verifier that was to be dropped.
    NoSuchUser = 27,
    UserExists = 28,
    AccessFull = 29,
    ProducersFull = 30,
    /// The request needs a higher format level than the store has.
    NeedsUpgrade = 31,
    /// A listed writer, or the process that decided, does not read the format level that was asked for.
    WriterBehind = 32,
    /// The request holds a user or an ACL that could not be used.
    Invalid = 33,
}

impl Refusal {
    fn from_code(code: i32) -> Self {
        Self::try_from(code).unwrap_or(Self::OutcomeUnknown)
    }
}

impl Decided {
    pub fn refusal(&self) -> Option<Refusal> {
        self.refused.map(Refusal::from_code)
    }
}

impl BatchOutcome {
    pub fn refusal(&self) -> Option<Refusal> {
        self.refused.map(Refusal::from_code)
    }
}

fn refusal_name<S: serde::Serializer>(code: &Option<i32>, serializer: S) -> Result<S::Ok, S::Error> {
    code.map(Refusal::from_code).serialize(serializer)
}
