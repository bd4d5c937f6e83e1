//! What servers say to each other. Each message is in an envelope, as stored metadata is.

use bytes::Bytes;
use prost::{Enumeration, Message, Oneof};
use siltlog_metadata::wire::SubmissionBatch;
use siltlog_metadata::{CommitId, NodeId, NodeInfo, Slot, State};

use crate::chain::envelope::{self, PEER_MAGIC, PEER_VERSION};

#[derive(Clone, PartialEq, Message)]
struct Frame {
    #[prost(oneof = "Speech", tags = "1, 2, 3, 4, 5, 6, 7, 8")]
    speech: Option<Speech>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Speech {
    /// A greeting, and the answer to one.
    #[prost(message, tag = "1")]
    Card(Card),
    #[prost(message, tag = "2")]
    Forward(Forward),
    /// The answer to `Forward`: whether there was room. It promises nothing.
    #[prost(bool, tag = "3")]
    Taken(bool),
    /// Asks for the commits from this slot on, as soon as there are any.
    #[prost(message, tag = "4")]
    Follow(Slot),
    #[prost(message, tag = "5")]
    Feed(Feed),
    #[prost(string, tag = "6")]
    Refusal(String),
    #[prost(string, tag = "7")]
    Foreign(String),
    /// For now.
    #[prost(string, tag = "8")]
    Unable(String),
}

#[derive(Clone, PartialEq, Message)]
pub struct Card {
    #[prost(message, required, tag = "1")]
    pub member: NodeInfo,
    #[prost(message, required, tag = "2")]
    pub mark: Mark,
    /// No client is to be sent to it.
    #[prost(bool, tag = "3")]
    pub is_closed: bool,
    #[prost(bool, tag = "4")]
    pub lists_you: bool,
    /// Those without the writer role, which the chain does not list.
    #[prost(message, repeated, tag = "5")]
    pub readers: Vec<NodeInfo>,
    /// Its last submissions are not to wait out the spacing of commits.
    #[prost(bool, tag = "6")]
    pub is_leaving: bool,
    /// What the sender knows of the receiver's store. A node of the first release leaves it out, and cannot be tested.
    #[prost(enumeration = "StoreMatch", optional, tag = "16")]
    pub store_match: Option<i32>,
    /// In an answer, the key of a probe to look for. In a greeting, that of one which has been looked for.
    #[prost(string, optional, tag = "17")]
    pub probe: Option<String>,
    /// It has not yet greeted every other node since the chain listed it.
    #[prost(bool, tag = "18")]
    pub is_joining: bool,
}

/// Whether two nodes have the same store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
pub enum StoreMatch {
    /// In a greeting to a writer, this asks for a probe.
    Untested = 0,
    Same = 1,
    Different = 2,
}

/// A server's last confirmed commit. Another that does not find it has another store, and needs no probe to know that.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Mark {
    #[prost(message, required, tag = "1")]
    pub slot: Slot,
    #[prost(message, required, tag = "2")]
    pub commit: CommitId,
}

#[derive(Clone, PartialEq, Message)]
pub struct Forward {
    #[prost(message, required, tag = "1")]
    pub sender: NodeId,
    #[prost(message, required, tag = "2")]
    pub mark: Mark,
    #[prost(message, required, tag = "3")]
    pub parcel: SubmissionBatch,
}

#[derive(Clone, PartialEq, Message)]
pub struct Feed {
    /// The envelopes of confirmed commits.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub commits: Vec<Bytes>,
    /// Those that were asked for are only in the bucket by now.
    #[prost(bool, tag = "2")]
    pub is_behind: bool,
    #[prost(uint32, tag = "3")]
    pub spacing_ms: u32,
    #[prost(uint32, tag = "4")]
    pub beat_in_us: u32,
}

impl Speech {
    pub fn seal(self) -> Bytes {
        envelope::seal(PEER_MAGIC, PEER_VERSION, &Frame { speech: Some(self) })
    }

    pub fn open(bytes: &[u8]) -> Option<Self> {
        envelope::open::<Frame>("", PEER_MAGIC, bytes).ok()?.speech
    }
}

impl Card {
    /// A node that cannot be tested is judged by its mark alone, so that a cluster can be upgraded node by node.
    pub fn verdict(&self) -> StoreMatch {
        if self.store_match.is_some() { self.store_match() } else { StoreMatch::Same }
    }
}

impl Mark {
    pub fn of(state: &State) -> Self {
        Self { slot: state.last_slot(), commit: state.last_commit() }
    }
}
