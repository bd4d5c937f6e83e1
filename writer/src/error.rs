//! Why an append failed, and whether its records may have been stored.

use siltlog_manifest::SubmitError;
use siltlog_metadata::{MAX_IDEMPOTENCY_RECORDS_BYTES, Refusal, TopicRef};
use siltlog_segment::BatchError;

use crate::TransactionError;

/// Why a batch was not acknowledged. Nothing was stored, except with [`Self::AlreadyStored`] and
/// [`Self::OutcomeUnknown`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("there is no topic {0}")]
    NoSuchTopic(TopicRef),
    #[error("the topic has no such partition")]
    NoSuchPartition,
    #[error("the topic is a mirror of another cluster's, and takes no records until `siltlog topic promote` opens it")]
    Mirrored,
    #[error("{size_bytes} bytes is more than the topic's max.message.bytes of {limit_bytes}")]
    TooLarge { size_bytes: usize, limit_bytes: usize },
    #[error("a record of {size_bytes} bytes is more than the topic's max.decompressed.message.bytes of {limit_bytes}")]
    RecordTooLarge { size_bytes: usize, limit_bytes: usize },
    /// `records` has the index of at least one invalid record. It may also list records whose timestamp is invalid.
    #[error("the topic is compacted, so every record needs a key")]
    KeyRequired { records: Vec<i32> },
    /// `records` has the index of at least one invalid record. It may also list records that lack a key.
    #[error("the timestamp {timestamp_ms} is further from now than the topic's {setting} of {limit_ms} allows")]
    InvalidTimestamp { records: Vec<i32>, timestamp_ms: i64, setting: &'static str, limit_ms: i64 },
    /// The topic validates schemas. `records` has the index of at least one invalid record, and `reason` is the
    /// first's.
    #[error("{reason}")]
    SchemaMismatch { records: Vec<i32>, reason: String },
    #[error("the batch is transactional, and its request has no transactional id")]
    NoTransactionalId,
    #[error("the transactional id does not have the batch's producer id")]
    UnknownProducer,
    #[error("the partition is not in the producer's open transaction, or it is and the batch is not transactional")]
    NotInTransaction,
    #[error("{}", TransactionError::Full)]
    TransactionsFull,
    #[error("the store remembers as many idempotency keys as it can, {} MiB of them", MAX_IDEMPOTENCY_RECORDS_BYTES >> 20)]
    IdempotencyRecordsFull,
    #[error("the store remembers as many idempotent producers as the writers' --max-producers allows")]
    ProducersFull,
    #[error("the batch's sequence number does not follow its producer's last")]
    OutOfOrderSequence,
    #[error("the producer has another epoch now: it has been replaced, or its transaction has timed out")]
    StaleProducerEpoch,
    /// The store failed, or the batch was withdrawn. Send it again, on a new [`crate::AppendStream`] if this one is
    /// broken.
    #[error("nothing was stored: {0}")]
    NotStored(String),
    /// The batch repeats one that is stored, but that was so many batches ago that its offset is no longer known. An
    /// atomic append gets this if its idempotency key has been used, and its caller then replays the earlier outcome.
    #[error("the batch is already stored, before its producer's last five")]
    AlreadyStored,
    /// The batch may be stored, now or later. A resend is safe only with the same producer sequence.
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
    /// The error for a batch that `decide` has refused.
    pub(crate) fn from_refusal(refusal: Refusal, topic: &TopicRef) -> Self {
        match refusal {
            Refusal::NoSuchTopic => Self::NoSuchTopic(topic.clone()),
            Refusal::NoSuchPartition => Self::NoSuchPartition,
            Refusal::Mirrored => Self::Mirrored,
            Refusal::OutOfOrderSequence => Self::OutOfOrderSequence,
            Refusal::NotInTransaction => Self::NotInTransaction,
            Refusal::TransactionsFull => Self::TransactionsFull,
            Refusal::IdempotencyRecordsFull => Self::IdempotencyRecordsFull,
            Refusal::ProducersFull => Self::ProducersFull,
            Refusal::Changed => Self::NotStored("the batch may have been sent for an earlier transaction".into()),
            Refusal::AlreadyStored => Self::AlreadyStored,
            Refusal::StaleProducerEpoch => Self::StaleProducerEpoch,
            _ => Self::OutcomeUnknown("this node fell so far behind that the commits which would tell are gone".into()),
        }
    }
}
