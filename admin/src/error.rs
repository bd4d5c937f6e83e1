//! Why an administrative operation failed, and whether it changed anything.

use siltlog_manifest::{ManifestError, SubmitError};
use siltlog_metadata::access::{MAX_ACLS, MAX_USERS};
use siltlog_metadata::erasures::MAX_ERASURES_BYTES;
use siltlog_metadata::groups::{MAX_GROUPS, MAX_GROUPS_BYTES};
use siltlog_metadata::{FormatLevel, MAX_PARTITIONS, MAX_PARTITIONS_PER_TOPIC, MAX_TOPICS, Refusal, TopicRef};

/// Why an operation failed. With every variant but [`Self::OutcomeUnknown`], nothing was changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AdminError {
    #[error("{name:?} cannot be a topic's name: {why}")]
    InvalidName { name: String, why: &'static str },
    #[error("{0}")]
    InvalidConfig(String),
    #[error("{0}")]
    InvalidPartitions(String),
    #[error("{0}")]
    InvalidErasure(String),
    #[error("a store holds at most {} MiB of hashes of erased keys, and is full", MAX_ERASURES_BYTES >> 20)]
    ErasuresFull,
    #[error("there is no topic {0}")]
    NoSuchTopic(TopicRef),
    #[error("there is no deleted topic {name:?}{}", id.as_ref().map(|id| format!(" with the id {id:?}")).unwrap_or_default())]
    NoSuchDeletedTopic { name: String, id: Option<String> },
    #[error("the topic has no such partition")]
    NoSuchPartition,
    #[error("topic {0} already exists")]
    TopicExists(TopicRef),
    #[error("the offset is outside the partition")]
    OffsetOutOfRange,
    #[error("the topic cannot be trimmed, because its cleanup.policy does not include delete")]
    NotTrimmable,
    #[error("a store holds at most {MAX_TOPICS} topics, deleted ones that are not yet purged included")]
    TooManyTopics,
    #[error("a group's name must be from 1 to 32,767 bytes long")]
    InvalidGroupName,
    #[error("there is no group {0:?}")]
    NoSuchGroup(String),
    #[error("group {0:?} has active members")]
    GroupActive(String),
    #[error("a store holds at most {MAX_GROUPS} groups, with {} MiB of members and offsets", MAX_GROUPS_BYTES >> 20)]
    TooManyGroups,
    #[error("the transaction of {0:?} is not open: it has ended, or never began")]
    NoOpenTransaction(String),
    /// A user name, a password or an ACL is not valid.
    #[error("{0}")]
    InvalidAccess(&'static str),
    #[error("there is no user {0:?}")]
    NoSuchUser(String),
    #[error("user {0:?} already exists")]
    UserExists(String),
    #[error("a store holds at most {MAX_USERS} users and {MAX_ACLS} ACLs")]
    AccessFull,
    #[error("this needs a newer format than the store has; run `siltlog upgrade`")]
    NeedsUpgrade,
    #[error(
        "the store stays as it is, because these writers do not read format level {level}: {}. Restart them with this \
         version first. One that was killed stays listed until another writer is running",
        addresses.join(", ")
    )]
    WritersBehind { level: FormatLevel, addresses: Vec<String> },
    #[error("the topic keeps being changed by someone else; try again")]
    Changed,
    #[error("nothing was changed: {0}")]
    Unavailable(String),
    #[error("the change may or may not have been made: {0}")]
    OutcomeUnknown(String),
}

impl AdminError {
    /// The error for [`Refusal::OutcomeUnknown`], and for any refusal that the operation does not expect.
    pub(crate) fn outcome_unknown() -> Self {
        Self::OutcomeUnknown("the commits that would tell are gone".into())
    }

    pub(crate) fn too_many_partitions() -> Self {
        Self::InvalidPartitions(format!(
            "a topic has at most {MAX_PARTITIONS_PER_TOPIC} partitions, and a store at most {MAX_PARTITIONS}; those of \
             deleted topics count until they are purged, which `siltlog topic delete --purge` does at once"
        ))
    }

    /// The error for a refused operation on `topic`.
    pub(crate) fn from_topic_refusal(refusal: Refusal, topic: &TopicRef) -> Self {
        match refusal {
            Refusal::NoSuchTopic => Self::NoSuchTopic(topic.clone()),
            Refusal::NoSuchPartition => Self::NoSuchPartition,
            Refusal::TopicExists => Self::TopicExists(topic.clone()),
            Refusal::PartitionsNotMore => {
                Self::InvalidPartitions("the topic already has at least that many partitions".into())
            }
            Refusal::Mirrored => Self::InvalidPartitions(
                "the topic is mirrored, so it has its source's partitions; add them there, or promote it first".into(),
            ),
            Refusal::TooManyPartitions => Self::too_many_partitions(),
            Refusal::TooManyTopics => Self::TooManyTopics,
            Refusal::Changed => Self::Changed,
            Refusal::OffsetOutOfRange => Self::OffsetOutOfRange,
            Refusal::ErasuresFull => Self::ErasuresFull,
            Refusal::NeedsUpgrade => Self::NeedsUpgrade,
            _ => Self::outcome_unknown(),
        }
    }
}

impl From<ManifestError> for AdminError {
    fn from(error: ManifestError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<SubmitError> for AdminError {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::NotStored(cause) => Self::Unavailable(cause),
            SubmitError::OutcomeUnknown(cause) => Self::OutcomeUnknown(cause),
        }
    }
}
