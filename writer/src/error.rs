use siltlog_manifest::SubmitError;
use siltlog_metadata::{MAX_IDEMPOTENCY_RECORDS_BYTES, Refusal, TopicRef};
use siltlog_segment::BatchError;

use crate::TransactionError;

/// Why a batch was not acknowledged. With every error but the last two, nothing was stored.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("there is no topic {0}")]
    NoSuchTopic(TopicRef),
    #[error("the topic has no such partition")]
    NoSuchPartition,
    #[error("{size_bytes} bytes is more than the topic's max.message.bytes of {limit_bytes}")]
    TooLarge { size_bytes: usize, limit_bytes: usize },
    #[error("a record of {size_bytes} bytes is more than the topic's max.decompressed.message.bytes of {limit_bytes}")]
    RecordTooLarge { size_bytes: usize, limit_bytes: usize },
    /// In this and the next, `records` are the indexes of those at fault in either way; at least one of them.
    #[error("the topic is compacted, so every record needs a key")]
    KeyNeeded { records: Vec<i32> },
    #[error("the timestamp {timestamp_ms} is further from now than the topic's {setting} of {limit_ms} allows")]
    Timestamp { records: Vec<i32>, timestamp_ms: i64, setting: &'static str, limit_ms: i64 },
    #[error("the batch is transactional, and its request has no transactional id")]
    NoTransactionalId,
    #[error("the transactional id does not have the batch's producer id")]
    UnknownProducer,
    #[error("the partition is not in the producer's open transaction, or it is and the batch is not transactional")]
    NotInTransaction,
    #[error("{}", TransactionError::Full)]
    TransactionsFull,
    #[error("the store remembers as many idempotency keys as it can, {} MiB of them", MAX_IDEMPOTENCY_RECORDS_BYTES >> 20)]
    TicketsFull,
    #[error("the store remembers as many idempotent producers as the writers' --max-producers allows")]
    ProducersFull,
    #[error("the batch's sequence number does not follow its producer's last")]
    OutOfOrderSequence,
    #[error("the producer has another epoch now: it has been replaced, or its transaction has timed out")]
    StaleProducerEpoch,
    /// The store failed. Send it again, on a new [`crate::Stream`] if this one is broken.
    #[error("nothing was stored: {0}")]
    NotStored(String),
    #[error("the batch is already stored, before its producer's last five")]
    OldRepeat,
    /// It may be stored, now or later; a safe resend needs the same producer sequence.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
}

impl From<SubmitError> for AppendError {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::NotStored(cause) => Self::NotStored(cause),
            SubmitError::OutcomeUnknown(cause) => Self::OutcomeUnknown(cause),
        }
    }
}

impl AppendError {
    pub(crate) fn refused(refusal: Refusal, topic: &TopicRef) -> Self {
        match refusal {
            Refusal::NoSuchTopic => Self::NoSuchTopic(topic.clone()),
            Refusal::NoSuchPartition => Self::NoSuchPartition,
            Refusal::OutOfOrderSequence => Self::OutOfOrderSequence,
            Refusal::NotInTransaction => Self::NotInTransaction,
            Refusal::TransactionsFull => Self::TransactionsFull,
            Refusal::TicketsFull => Self::TicketsFull,
            Refusal::ProducersFull => Self::ProducersFull,
            Refusal::Changed => Self::NotStored("the batch may have been sent for an earlier transaction".into()),
            Refusal::OldRepeat => Self::OldRepeat,
            Refusal::StaleProducerEpoch => Self::StaleProducerEpoch,
            _ => Self::OutcomeUnknown("this node fell so far behind that the commits which would tell are gone".into()),
        }
    }
}
