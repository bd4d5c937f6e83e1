//! What the mirror needs from the cluster that it copies. The Kafka client implements it, and so do the tests' models.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use siltlog_metadata::Offset;

/// A cluster to copy from. Calls may run at the same time, and may be cancelled.
///
/// An implementation finds leaders and coordinators itself, and gives every request a deadline. It need not retry,
/// because the mirror repeats whatever fails with [`SourceError::Unavailable`]. Each list of results has one item for
/// each item that was asked for, in the same order.
#[async_trait]
pub trait Source: Send + Sync {
    /// The bootstrap addresses as the user gave them. They are stored with each topic, so they must hold no secret.
    fn address(&self) -> &str;

    /// The cluster's id and all the topics that may be described. It must never create a topic.
    async fn cluster(&self) -> Result<SourceCluster, SourceError>;

    /// Every setting that is in force for each topic, with the broker's defaults.
    async fn settings(&self, topics: &[Arc<str>]) -> Vec<Result<BTreeMap<String, String>, SourceError>>;

    async fn offsets(&self, partitions: &[SourcePartition]) -> Vec<Result<SourceOffsets, SourceError>>;

    /// Fetches with `read_committed`, and does not wait for records. `max_bytes` limits all the answers together, apart
    /// from one batch for each broker.
    async fn fetch(&self, fetches: &[SourceFetch], max_bytes: usize) -> Vec<Result<Fetched, SourceError>>;

    /// The offsets that consumer groups have committed in these topics. A group that has none there may be left out.
    async fn groups(&self, topics: &[Arc<str>]) -> Result<Vec<SourceGroup>, SourceError>;
}

/// Why the source gave no answer. The text is shown to the user, and should name the broker and the cause.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SourceError {
    /// Asking again may help, as after a lost connection or a change of leader. An unknown topic or topic id is
    /// reported like this too, because only [`Source::cluster`] says whether a topic is gone.
    #[error("{0}")]
    Unavailable(String),
    /// Someone must act first, as after a failed login, a missing ACL or a broker that is too old.
    #[error("{0}")]
    Refused(String),
}

/// A cluster's identity and topics.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceCluster {
    pub id: String,
    pub topics: Vec<SourceTopic>,
}

/// One topic of the source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceTopic {
    pub name: Arc<str>,
    /// It is `None` if the source has no topic ids, as before Kafka 2.8.
    pub id: Option<u128>,
    /// It is 0 if the source lists the topic but cannot describe it at present.
    pub partitions: u32,
    pub is_internal: bool,
}

/// Names one partition of the source.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourcePartition {
    pub topic: Arc<str>,
    /// A fetch must go by this id where the source allows that, or it could read a new topic of the same name.
    pub topic_id: Option<u128>,
    pub index: u32,
}

/// Where a partition of the source begins and ends.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct SourceOffsets {
    pub start_offset: Offset,
    /// The last stable offset.
    pub stable_offset: Offset,
    /// The high watermark.
    pub end_offset: Offset,
}

/// What a fetch asks of one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceFetch {
    pub partition: SourcePartition,
    pub offset: Offset,
    /// The leader epoch of the batch that ends at `offset`, if that is known. The source must answer
    /// [`Fetched::Diverged`] if that epoch now ends before `offset`, or if the partition has not reached that epoch.
    /// Fetch's `last_fetched_epoch` and OffsetForLeaderEpoch both tell.
    pub last_epoch: Option<i32>,
    pub max_bytes: usize,
}

/// The answer for one partition of a fetch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fetched {
    Records(SourceRecords),
    /// The offset is before the partition's start or after its end. The mirror asks [`Source::offsets`] which it is.
    OutOfRange,
    /// The records before the offset are no longer those that were copied. The two logs agree at most up to
    /// `end_offset`, if the source says so much.
    Diverged {
        end_offset: Option<Offset>,
    },
}

/// Some batches of one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceRecords {
    /// The batches exactly as the broker sent them. The last may be cut short, and there may be none.
    pub batches: Bytes,
    /// The aborted transactions that the broker listed with these batches.
    pub aborted: Vec<AbortedTransaction>,
    pub offsets: SourceOffsets,
}

/// A transaction that a fetch lists as aborted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: Offset,
}

/// One consumer group's committed offsets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceGroup {
    pub name: String,
    pub offsets: Vec<CommittedOffset>,
}

/// What a group has committed for one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CommittedOffset {
    pub topic: Arc<str>,
    pub partition: u32,
    pub offset: Offset,
    pub metadata: String,
}
