//! What is asked about a transactional id. These travel as they are, so their tags are part of the format.

use prost::{Message, Oneof};

use super::Incarnation;
use crate::Slot;
use crate::state::Request;
use crate::state::groups::request::Parts;
use crate::state::groups::{Identity, Offset, Part};

#[derive(Clone, PartialEq, Message)]
pub struct TransactionRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Who asks. A new instance has none.
    #[prost(message, optional, tag = "2")]
    pub producer: Option<Incarnation>,
    /// Its client was still waiting for the answer when every commit before this one was in the chain.
    #[prost(message, required, tag = "3")]
    pub seen: Slot,
    /// Drawn at random, for a new transactional id or one whose epochs have run out.
    #[prost(sfixed64, tag = "4")]
    pub spare_producer_id: i64,
    /// Empty when it is of a kind that this version does not know.
    #[prost(oneof = "Step", tags = "5, 6, 7, 8, 9, 10")]
    pub step: Option<Step>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Step {
    /// Aborts what is open and fences every earlier epoch. With the timeout of its transactions, in milliseconds.
    #[prost(int32, tag = "5")]
    Init(i32),
    #[prost(message, tag = "6")]
    AddParts(Parts),
    #[prost(string, tag = "7")]
    AddGroup(String),
    #[prost(message, tag = "8")]
    Stage(Staging),
    #[prost(message, tag = "9")]
    End(Ending),
    /// Not the producer's doing: aborts the transaction that began in this commit, and fences its epoch.
    #[prost(message, tag = "10")]
    Abort(Slot),
}

/// Offsets that a group gets if the transaction commits.
#[derive(Clone, PartialEq, Message)]
pub struct Staging {
    #[prost(string, tag = "1")]
    pub group: String,
    #[prost(message, required, tag = "2")]
    pub by: Identity,
    #[prost(message, repeated, tag = "3")]
    pub offsets: Vec<Offset>,
    #[prost(int64, optional, tag = "4")]
    pub keep_ms: Option<i64>,
    /// KIP-890: the group need not have been added.
    #[prost(bool, tag = "5")]
    pub joins: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Ending {
    #[prost(bool, tag = "1")]
    pub commits: bool,
    /// KIP-890: the next transaction gets another epoch.
    #[prost(bool, tag = "2")]
    pub bumps_epoch: bool,
}

impl Step {
    pub fn add_parts(parts: impl IntoIterator<Item = Part>) -> Self {
        Self::AddParts(Parts { parts: parts.into_iter().collect() })
    }
}

impl From<TransactionRequest> for Request {
    fn from(request: TransactionRequest) -> Self {
        Self::Transaction(request)
    }
}
