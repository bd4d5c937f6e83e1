//! Copies topics from a Kafka cluster with the same offsets, and promotes the copies so that they take producers.
//!
//! Invariant: records are appended only if they follow their partition's end in the state. So the mirror keeps no
//! position of its own, and may be killed at any instant, or run twice at once.

mod engine;
mod error;
pub mod kafka;
mod options;
mod report;
pub mod source;

pub use engine::Mirror;
pub use error::MirrorError;
pub use options::{MirrorOptions, TopicPatterns};
pub use report::{MirrorReport, PartitionProgress, TopicProgress, TopicStatus};
pub use source::{Source, SourceError};
