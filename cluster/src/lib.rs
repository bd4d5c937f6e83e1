//! How nodes find each other, and what they say to each other.
//!
//! A [`Cluster`] exchanges heartbeats with the other nodes, tests that they have the same store, forwards submissions
//! to the sequencer and follows its feed of commits. [`protocol`] has every message between nodes, and [`placement`]
//! spreads partitions over them.
//!
//! Invariant: no record's safety rests on any of this. Nodes that cannot reach each other still meet in the bucket.

mod cluster;
mod contacts;
mod context;
mod feed;
mod forwarding;
mod membership;
mod network;
mod peers;
pub mod placement;
mod probes;
pub mod protocol;
#[cfg(test)]
mod tests;

pub use cluster::{Cluster, ClusterOptions};
pub use network::{Network, PeerError};
