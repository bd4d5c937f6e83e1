//! The log's state, and the chain of commits that stores it.
//!
//! - [`state`] is pure: `decide` turns submissions into facts, and `apply` turns facts into the next state.
//! - [`chain`] reads and writes commits and checkpoints.
//! - [`Manifest`] drives both for one process: it follows the chain, and brings the process's submissions
//!   into it, by itself or through the sequencer.
//!
//! Invariant: a submission lands at most once, in order, and its submitter hears of it only from the chain.

pub mod chain;
mod draws;
mod error;
mod ids;
mod sequencer;
pub mod state;

pub use error::{ManifestError, SubmitError};
pub use ids::{ClusterId, CommitId, NodeId, SegmentId, SessionId, Slot, TicketId, TopicId};
pub use sequencer::{
    Arrival, Commits, Line, Manifest, ManifestOptions, Membership, Network, PeerError, Pending, RIDE_BYTES, echo,
};
