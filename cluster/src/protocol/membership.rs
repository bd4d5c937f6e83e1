//! The messages for heartbeats, forwarded submissions and the feed of commits. Each is in an envelope, as stored
//! metadata is.

use bytes::Bytes;
use prost::{Enumeration, Message, Oneof};
use siltlog_manifest::chain::envelope::{self, PEER_MAGIC, PEER_VERSION};
use siltlog_metadata::{CommitId, NodeId, NodeInfo, Slot, State, SubmissionBatch};

use crate::network::PeerError;

/// Protocol Buffers has a `oneof` only inside a message.
#[derive(Clone, PartialEq, Message)]
struct Frame {
    #[prost(oneof = "PeerMessage", tags = "1, 2, 3, 4, 5, 6, 7, 8")]
    message: Option<PeerMessage>,
}

/// A request to a peer, or the answer to one.
#[derive(Clone, PartialEq, Oneof)]
pub enum PeerMessage {
    /// A heartbeat is answered with the receiver's own.
    #[prost(message, tag = "1")]
    Heartbeat(Heartbeat),
    #[prost(message, tag = "2")]
    Forward(ForwardRequest),
    /// The answer to `Forward`: whether the sequencer took the submissions. It does not promise that they will land.
    #[prost(bool, tag = "3")]
    Accepted(bool),
    /// Asks for the commits from this slot on, as soon as there are any.
    #[prost(message, tag = "4")]
    Follow(Slot),
    /// The answer to `Follow`.
    #[prost(message, tag = "5")]
    Feed(FeedResponse),
    /// The receiver did not understand the request.
    #[prost(string, tag = "6")]
    Refused(String),
    /// The receiver has another store.
    #[prost(string, tag = "7")]
    Foreign(String),
    /// The receiver cannot serve the request at present, but may later.
    #[prost(string, tag = "8")]
    Unavailable(String),
}

/// What a node says about itself, and what it knows of the receiver.
#[derive(Clone, PartialEq, Message)]
pub struct Heartbeat {
    #[prost(message, required, tag = "1")]
    pub sender: NodeInfo,
    #[prost(message, required, tag = "2")]
    pub last_commit: LastCommit,
    /// No client is to be sent to the sender.
    #[prost(bool, tag = "3")]
    pub is_closed: bool,
    /// The sender's state lists the receiver as a writer.
    #[prost(bool, tag = "4")]
    pub lists_receiver: bool,
    /// The nodes without the writer role that the sender can reach. The chain does not list those.
    #[prost(message, repeated, tag = "5")]
    pub readers: Vec<NodeInfo>,
    /// The sender is stopping, so its last submissions are not to wait out the spacing of commits.
    #[prost(bool, tag = "6")]
    pub is_leaving: bool,
    /// What the sender knows of the receiver's store. A node of the first release leaves it out, and cannot be tested.
    #[prost(enumeration = "StoreMatch", optional, tag = "16")]
    pub store_match: Option<i32>,
    /// In an answer, this is the key of a probe to look for. In a request, it is that of one which has been looked for.
    #[prost(string, optional, tag = "17")]
    pub probe: Option<String>,
    /// The sender has not yet sent a heartbeat to every other node since the chain listed it.
    #[prost(bool, tag = "18")]
    pub is_joining: bool,
}

/// Whether two nodes have the same store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
pub enum StoreMatch {
    /// In a heartbeat to a writer, this asks for a probe.
    Untested = 0,
    Same = 1,
    Different = 2,
}

/// A node's last confirmed commit. A peer whose chain contradicts it has another store, and needs no probe to know
/// that.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct LastCommit {
    #[prost(message, required, tag = "1")]
    pub slot: Slot,
    #[prost(message, required, tag = "2")]
    pub id: CommitId,
}

/// A writer's submissions, for the sequencer to commit.
#[derive(Clone, PartialEq, Message)]
pub struct ForwardRequest {
    #[prost(message, required, tag = "1")]
    pub sender: NodeId,
    #[prost(message, required, tag = "2")]
    pub last_commit: LastCommit,
    #[prost(message, required, tag = "3")]
    pub batch: SubmissionBatch,
}

/// The sequencer's new commits, and its schedule for the next.
#[derive(Clone, PartialEq, Message)]
pub struct FeedResponse {
    /// The envelopes of confirmed commits.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub commits: Vec<Bytes>,
    /// The commits that were asked for are no longer in the sequencer's memory, so they must be read from the bucket.
    #[prost(bool, tag = "2")]
    pub is_behind: bool,
    /// The time between the sequencer's commits.
    #[prost(uint32, tag = "3")]
    pub spacing_ms: u32,
    /// The time that is left until the flush deadline.
    #[prost(uint32, tag = "4")]
    pub flush_in_us: u32,
}

impl PeerMessage {
    pub fn into_bytes(self) -> Bytes {
        envelope::encode(PEER_MAGIC, PEER_VERSION, &Frame { message: Some(self) })
    }

    /// Returns `None` for a message that is damaged, or of a version or kind that this binary does not know.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        envelope::decode::<Frame>("", PEER_MAGIC, bytes).ok()?.message
    }

    /// Turns an answer that reports a failure into its error.
    pub fn into_result(self) -> Result<Self, PeerError> {
        match self {
            Self::Refused(why) => Err(PeerError::Refused(why)),
            Self::Foreign(why) => Err(PeerError::Foreign(why)),
            Self::Unavailable(why) => Err(PeerError::Lost(why)),
            answer => Ok(answer),
        }
    }

    /// The answer that reports `error` to the caller.
    pub fn from_error(error: PeerError) -> Self {
        match error {
            PeerError::Refused(why) => Self::Refused(why),
            PeerError::Foreign(why) => Self::Foreign(why),
            PeerError::Gone(why) | PeerError::Lost(why) => Self::Unavailable(why),
        }
    }
}

impl Heartbeat {
    /// What the sender says of the two stores. A node that cannot be tested is judged by its last commit alone, so that
    /// a cluster can be upgraded node by node.
    pub fn reported_store_match(&self) -> StoreMatch {
        if self.store_match.is_some() { self.store_match() } else { StoreMatch::Same }
    }
}

impl LastCommit {
    pub fn of(state: &State) -> Self {
        Self { slot: state.last_slot(), id: state.last_commit() }
    }
}
