use siltlog_manifest::state::{MAX_PARTITIONS, MAX_PARTITIONS_PER_TOPIC, MAX_TOPICS, Refusal, TopicRef};
use siltlog_manifest::{ManifestError, SubmitError};

/// With every error but the last, nothing was changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AdminError {
    #[error("{name:?} cannot be a topic's name: {why}")]
    InvalidName { name: String, why: &'static str },
    #[error("{0}")]
    InvalidConfig(String),
    #[error("{0}")]
    InvalidPartitions(String),
    #[error("there is no topic {0}")]
    NoSuchTopic(TopicRef),
    #[error("there is no deleted topic {0:?} to restore")]
    NothingToRestore(String),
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
    #[error("the topic keeps being changed by someone else; try again")]
    Changed,
    #[error("nothing was changed: {0}")]
    Unavailable(String),
    #[error("the change may or may not have been made: {0}")]
    OutcomeUnknown(String),
}

impl AdminError {
    pub(crate) fn refused(refusal: Refusal, topic: &TopicRef) -> Self {
        match refusal {
            Refusal::NoSuchTopic => Self::NoSuchTopic(topic.clone()),
            Refusal::NoSuchPartition => Self::NoSuchPartition,
            Refusal::TopicExists => Self::TopicExists(topic.clone()),
            Refusal::PartitionsNotMore => {
                Self::InvalidPartitions("the topic already has at least that many partitions".into())
            }
            Refusal::TooManyPartitions => Self::InvalidPartitions(format!(
                "a topic has at most {MAX_PARTITIONS_PER_TOPIC} partitions, and a store at most {MAX_PARTITIONS}"
            )),
            Refusal::TooManyTopics => Self::TooManyTopics,
            Refusal::Changed => Self::Changed,
            Refusal::OffsetOutOfRange => Self::OffsetOutOfRange,
            Refusal::OutcomeUnknown
            | Refusal::OldRepeat
            | Refusal::OutOfOrderSequence
            | Refusal::StaleProducerEpoch => Self::OutcomeUnknown("the commits that would tell are gone".into()),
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
