//! The log's state, and the chain of commits that stores it.
//!
//! - [`state`] is pure: `decide` turns submissions into facts, and `apply` turns facts into the next state.
//! - [`chain`] reads and writes commits and checkpoints.
//! - [`Manifest`] drives both for one process: it follows the chain, and brings the process's submissions
//!   into it, by itself or through the sequencer.
//!
//! Invariant: a submission lands at most once, in order, and its submitter hears of it only from the chain.

pub mod chain;
mod error;
mod sequencer;

pub use error::{ManifestError, SubmitError};
pub use sequencer::{
    Arrival, Commits, MAX_INLINE_BYTES, Manifest, ManifestOptions, Membership, Network, OrderingGroup, PeerError,
    Pending, echo,
};
