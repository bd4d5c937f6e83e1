//! Keeps a producer's records in order when a partition moves from one live writer to another.
//!
//! Most clients send to a partition's new node at once, while earlier batches are still at the old one. Any node takes
//! any partition, so the later batches could land first. Therefore, before a connection's first batch for a partition
//! is queued, the writers that the partition may have come from are asked to finish what they have received for it from
//! the same producer. That exchange is a handover.
//!
//! Having the old node refuse the batches, as Kafka does, would not be enough. Its refusals would wait behind answers
//! that each take a commit, and the client would go on at the new node meanwhile.

pub(crate) mod connections;
mod exchange;

pub use connections::{ProducerConnection, UnansweredRequest};
