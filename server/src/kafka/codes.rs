//! Maps Siltlog's errors to Kafka's codes. A client decides from the code whether to try again, and whether that is
//! safe.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;
use siltlog_admin::AdminError;
use siltlog_groups::GroupError;
use siltlog_metadata::TopicRef;
use siltlog_metadata::access::{Denied, ResourceType};
use siltlog_reader::ReadError;
use siltlog_segment::{BatchError, LEADER_EPOCH};
use siltlog_writer::{AppendError, TransactionError};

/// An error as a response carries it.
#[derive(Debug, Clone)]
pub(super) struct Failure {
    pub code: Code,
    pub message: String,
}

/// The code for records that the store could not write or read. KAFKA_STORAGE_ERROR would fit, but sarama before 2024
/// and aiokafka before 2025 do not retry it. Kafka itself sends this code instead to clients that are too old to know
/// that one.
pub(super) const STORE_UNAVAILABLE: Code = Code::NotLeaderOrFollower;

/// Messages are cut to this length, so that one which quotes the client's input still fits in a response.
const MAX_MESSAGE_CHARS: usize = 2000;

impl Failure {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string().chars().take(MAX_MESSAGE_CHARS).collect() }
    }

    pub fn invalid_request(message: impl ToString) -> Self {
        Self::new(Code::InvalidRequest, message)
    }
}

/// The error code and message of a response.
pub(super) fn code_and_message<T>(result: &Result<T, Failure>) -> (i16, Option<StrBytes>) {
    match result {
        Ok(_) => (0, None),
        Err(failure) => (failure.code.code(), Some(StrBytes::from_string(failure.message.clone()))),
    }
}

/// Checks the leader epoch that a client has sent against the only one there is. A client sends -1 if it knows none.
pub(super) fn check_leader_epoch(epoch: i32) -> Result<(), Code> {
    match epoch {
        -1 | LEADER_EPOCH => Ok(()),
        _ if epoch > LEADER_EPOCH => Err(Code::UnknownLeaderEpoch),
        _ => Err(Code::FencedLeaderEpoch),
    }
}

pub(super) fn no_such_topic(topic: &TopicRef) -> Code {
    match topic {
        TopicRef::Name(_) => Code::UnknownTopicOrPartition,
        TopicRef::Id(_) => Code::UnknownTopicId,
    }
}

pub(super) fn of_read(error: &ReadError) -> Code {
    match error {
        ReadError::NoSuchTopic(topic) => no_such_topic(topic),
        ReadError::NoSuchPartition => Code::UnknownTopicOrPartition,
        ReadError::OutOfRange { .. } => Code::OffsetOutOfRange,
        ReadError::Damaged { .. } => Code::CorruptMessage,
        ReadError::Unavailable(_) => STORE_UNAVAILABLE,
    }
}

/// Returns the code for a denial, and also logs it, since few of Kafka's responses have room to say which right is
/// missing.
pub(super) fn of_denial(denied: &Denied) -> Code {
    crate::auth::audit::denial(denied);
    match denied.kind {
        ResourceType::Topic => Code::TopicAuthorizationFailed,
        ResourceType::Group => Code::GroupAuthorizationFailed,
        // No Kafka request is about a subject.
        ResourceType::Cluster | ResourceType::Subject => Code::ClusterAuthorizationFailed,
        ResourceType::TransactionalId => Code::TransactionalIdAuthorizationFailed,
    }
}

pub(super) fn of_group(error: &GroupError) -> Code {
    match error {
        GroupError::Denied(denied) => of_denial(denied),
        GroupError::InvalidGroupId => Code::InvalidGroupId,
        GroupError::InvalidRequest(_) => Code::InvalidRequest,
        GroupError::InvalidSessionTimeout => Code::InvalidSessionTimeout,
        GroupError::InconsistentProtocol => Code::InconsistentGroupProtocol,
        GroupError::UnknownAssignor(_) => Code::UnsupportedAssignor,
        GroupError::InvalidRegex(_) => Code::InvalidRegularExpression,
        GroupError::MemberIdRequired(_) => Code::MemberIdRequired,
        GroupError::NoSuchGroup(_) => Code::GroupIdNotFound,
        GroupError::UnknownMember => Code::UnknownMemberId,
        GroupError::FencedInstance => Code::FencedInstanceId,
        GroupError::UnreleasedInstance(..) => Code::UnreleasedInstanceId,
        GroupError::IllegalGeneration => Code::IllegalGeneration,
        GroupError::FencedEpoch => Code::FencedMemberEpoch,
        GroupError::StaleEpoch => Code::StaleMemberEpoch,
        GroupError::Rebalancing => Code::RebalanceInProgress,
        GroupError::GroupFull | GroupError::StoreFull => Code::GroupMaxSizeReached,
        GroupError::Busy | GroupError::Superseded => Code::CoordinatorLoadInProgress,
        GroupError::NotCoordinator => Code::NotCoordinator,
        GroupError::Unavailable(_) | GroupError::OutcomeUnknown(_) => Code::CoordinatorNotAvailable,
    }
}

/// `has_producer_fenced` says whether the request's version has the code PRODUCER_FENCED.
pub(super) fn of_transaction(error: &TransactionError, has_producer_fenced: bool) -> Code {
    match error {
        TransactionError::InvalidId => Code::InvalidRequest,
        TransactionError::InvalidTimeout => Code::InvalidTransactionTimeout,
        TransactionError::UnknownProducer => Code::InvalidProducerIdMapping,
        TransactionError::Fenced if has_producer_fenced => Code::ProducerFenced,
        TransactionError::Fenced => Code::InvalidProducerEpoch,
        TransactionError::NotInTransaction => Code::InvalidTxnState,
        TransactionError::Full | TransactionError::Mirrored => Code::PolicyViolation,
        TransactionError::Group(refusal) => match GroupError::from(*refusal) {
            GroupError::NoSuchGroup(_) | GroupError::StaleEpoch => Code::IllegalGeneration,
            GroupError::StoreFull => Code::InvalidCommitOffsetSize,
            error => of_group(&error),
        },
        TransactionError::PossiblyStale => Code::CoordinatorLoadInProgress,
        TransactionError::Unavailable(_) | TransactionError::OutcomeUnknown(_) => Code::CoordinatorNotAvailable,
    }
}

impl From<Denied> for Failure {
    fn from(denied: Denied) -> Self {
        Self::new(of_denial(&denied), denied)
    }
}

impl From<GroupError> for Failure {
    fn from(error: GroupError) -> Self {
        Self::new(of_group(&error), error)
    }
}

impl From<AppendError> for Failure {
    fn from(error: AppendError) -> Self {
        let code = match &error {
            AppendError::Batch(BatchError::Truncated | BatchError::BadCrc) => Code::CorruptMessage,
            AppendError::Batch(BatchError::UnknownCodec(_)) => Code::UnsupportedCompressionType,
            AppendError::Batch(BatchError::TooLarge { .. } | BatchError::TooManyHeaders)
            | AppendError::TooLarge { .. } => Code::MessageTooLarge,
            AppendError::Batch(BatchError::ClaimsLogAppendTime) | AppendError::InvalidTimestamp { .. } => {
                Code::InvalidTimestamp
            }
            // The batch's CRC is right, so sending the same bytes again would not help.
            AppendError::Batch(BatchError::Magic(_) | BatchError::Decompress(_) | BatchError::Invalid(_))
            | AppendError::RecordTooLarge { .. }
            | AppendError::KeyRequired { .. }
            | AppendError::SchemaMismatch { .. } => Code::InvalidRecord,
            AppendError::NoSuchTopic(topic) => no_such_topic(topic),
            AppendError::NoSuchPartition => Code::UnknownTopicOrPartition,
            AppendError::Mirrored => Code::PolicyViolation,
            AppendError::NoTransactionalId => Code::TransactionalIdAuthorizationFailed,
            AppendError::UnknownProducer => Code::InvalidProducerIdMapping,
            AppendError::NotInTransaction => Code::InvalidTxnState,
            AppendError::TransactionsFull | AppendError::IdempotencyRecordsFull | AppendError::ProducersFull => {
                Code::PolicyViolation
            }
            AppendError::OutOfOrderSequence | AppendError::AlreadyStored => Code::OutOfOrderSequenceNumber,
            AppendError::StaleProducerEpoch => Code::InvalidProducerEpoch,
            AppendError::NotStored(_) => STORE_UNAVAILABLE,
            AppendError::OutcomeUnknown(_) => Code::RequestTimedOut,
        };
        Self::new(code, error)
    }
}

impl From<AdminError> for Failure {
    fn from(error: AdminError) -> Self {
        let code = match &error {
            AdminError::InvalidName { .. } => Code::InvalidTopicException,
            AdminError::InvalidConfig(_) => Code::InvalidConfig,
            AdminError::InvalidPartitions(_) => Code::InvalidPartitions,
            AdminError::NoSuchTopic(topic) => no_such_topic(topic),
            AdminError::NoSuchDeletedTopic { .. } | AdminError::NoSuchPartition => Code::UnknownTopicOrPartition,
            AdminError::TopicExists(_) => Code::TopicAlreadyExists,
            AdminError::OffsetOutOfRange => Code::OffsetOutOfRange,
            AdminError::NotTrimmable
            | AdminError::TooManyTopics
            | AdminError::TooManyGroups
            | AdminError::ErasuresFull
            | AdminError::NeedsUpgrade
            | AdminError::WritersBehind { .. }
            | AdminError::AccessFull => Code::PolicyViolation,
            AdminError::InvalidAccess(_) | AdminError::InvalidErasure(_) => Code::InvalidRequest,
            AdminError::NoSuchUser(_) => Code::ResourceNotFound,
            AdminError::UserExists(_) => Code::DuplicateResource,
            AdminError::InvalidGroupName => Code::InvalidGroupId,
            AdminError::NoSuchGroup(_) => Code::GroupIdNotFound,
            AdminError::GroupActive(_) => Code::NonEmptyGroup,
            AdminError::NoOpenTransaction(_) => Code::InvalidTxnState,
            AdminError::Unavailable(_) => Code::KafkaStorageError,
            AdminError::Changed | AdminError::OutcomeUnknown(_) => Code::RequestTimedOut,
        };
        Self::new(code, error)
    }
}
