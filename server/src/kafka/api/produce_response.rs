//! Builds a Produce response from the outcomes of its batches.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use siltlog_metadata::{Offset, Partition, State, TopicRef};
use siltlog_segment::BatchError;
use siltlog_writer::{AppendError, BatchAck};

use crate::kafka::codes::{self, Failure};
use crate::kafka::convert::partition_index;

/// One topic of a request whose batches are with the writer.
pub(super) struct PendingTopic {
    pub topic: TopicRef,
    /// The topic's response, which has no partitions yet.
    pub response: TopicProduceResponse,
    /// A client that may not write to the topic is not told whether it exists.
    pub is_denied: bool,
    /// Each partition's index, with the refusal if its batch never reached the writer.
    pub partitions: Vec<(i32, Option<Failure>)>,
}

/// What decides which of Kafka's codes a client understands an error by.
#[derive(Clone, Copy)]
pub(super) struct ErrorDialect {
    pub is_java: bool,
    /// The request's version, if it has a transactional id.
    pub transactional_version: Option<i16>,
}

impl PendingTopic {
    pub fn has_refusals(&self) -> bool {
        self.partitions.iter().any(|(_, refusal)| refusal.is_some())
    }

    /// Takes one of `outcomes` for each batch that reached the writer. As in Kafka, a missing topic or partition is
    /// reported ahead of whatever else is wrong with a batch.
    pub fn into_response(
        self,
        state: &State,
        is_writer: bool,
        dialect: ErrorDialect,
        outcomes: &mut impl Iterator<Item = Result<BatchAck, AppendError>>,
    ) -> TopicProduceResponse {
        let Self { topic, response, is_denied, partitions } = self;
        let found = state.find(&topic);
        let respond = |(index, failure): (i32, Option<Failure>)| {
            let partition = found.and_then(|topic| topic.partition(partition_index(index)));
            match failure {
                Some(failure) if is_denied || !is_writer => refusal(index, failure),
                Some(_) if found.is_none() => refusal(index, AppendError::NoSuchTopic(topic.clone()).into()),
                Some(_) if partition.is_none() => refusal(index, AppendError::NoSuchPartition.into()),
                Some(failure) => refusal(index, failure),
                None => of_outcome(index, outcomes.next().expect("each batch has an outcome"), partition, dialect),
            }
        };
        response.with_partition_responses(partitions.into_iter().map(respond).collect())
    }
}

/// The response for a partition whose batch reached the writer.
fn of_outcome(
    index: i32,
    outcome: Result<BatchAck, AppendError>,
    partition: Option<&Partition>,
    dialect: ErrorDialect,
) -> PartitionProduceResponse {
    let response = match outcome {
        Ok(appended) => PartitionProduceResponse::default()
            .with_index(index)
            .with_base_offset(appended.base_offset.0)
            .with_log_append_time_ms(appended.log_append_time_ms.unwrap_or(-1)),
        Err(
            ref error @ (AppendError::KeyRequired { ref records }
            | AppendError::InvalidTimestamp { ref records, .. }
            | AppendError::SchemaMismatch { ref records, .. }),
        ) => {
            // The records get no messages of their own, since the partition's message applies to them all.
            let record_error = |index: &i32| {
                BatchIndexAndErrorMessage::default().with_batch_index(*index).with_batch_index_error_message(None)
            };
            refusal(index, error.clone().into()).with_record_errors(records.iter().map(record_error).collect())
        }
        // Java's producer takes this for success. Told "out of order", it would renumber the batch and store it again.
        Err(error @ AppendError::AlreadyStored) if dialect.is_java => {
            refusal(index, Failure::new(Code::DuplicateSequenceNumber, error))
        }
        // Kafka refuses these before it has looked at the log.
        Err(
            error @ (AppendError::TooLarge { .. }
            | AppendError::Batch(BatchError::BadCrc)
            | AppendError::UnknownProducer),
        ) => {
            return refusal(index, error.into());
        }
        Err(error @ AppendError::NotInTransaction) if dialect.transactional_version >= Some(11) => {
            return refusal(index, Failure::new(Code::TransactionAbortable, error));
        }
        Err(error @ (AppendError::StaleProducerEpoch | AppendError::NotInTransaction))
            if dialect.transactional_version.is_some() =>
        {
            return refusal(index, error.into());
        }
        Err(error) => refusal(index, error.into()),
    };
    response.with_log_start_offset(partition.map_or(Offset::NONE, Partition::start_offset).0)
}

/// The response for a partition whose batch failed. Its offset is -1, because a client could report the default of 0 as
/// a success.
fn refusal(index: i32, failure: Failure) -> PartitionProduceResponse {
    let (code, message) = codes::code_and_message::<()>(&Err(failure));
    PartitionProduceResponse::default()
        .with_index(index)
        .with_base_offset(-1)
        .with_error_code(code)
        .with_error_message(message)
}
