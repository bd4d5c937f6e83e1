//! The chain of commits in the bucket, and one process's part in it.
//!
//! [`Manifest`] follows the chain, and brings the process's submissions into it. Any number of processes may do so on
//! one store. Writers forward their submissions to one of their number, the sequencer; a process that cannot do that
//! races for the next slot, or uses the inbox.
//!
//! - [`chain`] reads and writes commits and checkpoints.
//! - `submissions` holds what is waiting to be committed, and decides when and by which route it goes. Nothing in it
//!   reads the clock or awaits.
//! - `pipeline` keeps those parts in step with the confirmed state.
//! - `tasks` drives the pipeline against the bucket.
//!
//! This crate sends nothing to other nodes. The cluster crate does, through [`SequencerClient`] and [`NodeHandle`].
//!
//! Invariant: a submission lands at most once, in order, and its submitter learns the outcome only from the chain.

mod background;
pub mod chain;
mod error;
mod manifest;
mod node;
mod node_handle;
mod options;
mod pipeline;
mod recent_commits;
mod store_errors;
mod submissions;
mod tasks;
#[cfg(test)]
mod tests;

pub use error::{ManifestError, SubmitError};
pub use manifest::Manifest;
pub use node::{AttachOptions, ForwardOutcome, Reachability, SequencerClient, SequencerContact};
pub use node_handle::NodeHandle;
pub use options::ManifestOptions;
pub use submissions::activity::CommitCounts;
pub use submissions::ordering::OrderingGroup;
pub use submissions::pacing::producer_reaction_time;
pub use submissions::pending::PendingOutcome;
pub use submissions::queue::MAX_INLINE_BYTES;
pub use submissions::route::CommitRoute;
pub use tasks::follower::PollMark;
