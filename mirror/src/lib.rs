//! Copies topics from a Kafka cluster with the same offsets, and promotes the copies so that they take producers.
//!
//! Invariant: records are appended only if they follow their partition's end in the state. So the mirror keeps no
//! position of its own, and may be killed at any instant, or run twice at once.
//!
//! `engine.rs` runs the rounds. In each, `gather.rs` fetches into the partitions' cursors (`cursor.rs`), `run.rs`
//! checks the batches and follows their transactions, and `append.rs` writes and commits them. Now and then `topics.rs`
//! looks for new topics, partitions and settings, and `follow.rs` copies groups' offsets and start offsets.

mod append;
mod cursor;
mod engine;
mod error;
mod follow;
mod gather;
pub mod kafka;
#[cfg(any(test, feature = "model"))]
pub mod model;
mod options;
mod problem;
mod promote;
mod report;
mod retry;
mod run;
mod settings;
pub mod source;
mod status;
#[cfg(test)]
mod tests;
mod topics;

pub use engine::Mirror;
pub use error::MirrorError;
pub use options::{MirrorOptions, TopicPatterns};
pub use promote::{PromoteError, Promotion, mirrored_topic};
pub use report::{MirrorReport, PartitionProgress, TopicProgress, TopicStatus};
pub use source::{Source, SourceError};
