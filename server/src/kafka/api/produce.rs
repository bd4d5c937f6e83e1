use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TransactionalId};
use siltlog_metadata::access::AclOperation::Write;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{NodeInfo, Partition, TopicRef, TxnVerification};
use siltlog_segment::{Batch, BatchError, Codec};
use siltlog_store::Budget;
use siltlog_writer::{AppendError, Appended, Incoming, Stream, TxnContext};
use tokio::time::Instant;

use super::rights::check_topic;
use super::{Call, Reply, by_id, by_name, partition_index, text};
use crate::Node;
use crate::kafka::codes::{self, Failure};
use crate::kafka::handover::{self, Tracker, Unanswered};
use crate::kafka::pulse::ArrivalBound;
use crate::metrics::Volume;

/// Kafka's timeout covers only replication, so clients may set it lower than any commit takes.
const LEAST_TIMEOUT: Duration = Duration::from_secs(5);
/// The client gives up at the same moment; answering a little earlier tells it why.
const ANSWER_EARLY: Duration = Duration::from_millis(500);
/// A client that waits for its answers does not give up on a request, and go on to another transaction, this soon after
/// its horizon.
const FRESH: Duration = Duration::from_secs(1);

/// About what each topic and partition of a request takes in memory, beside its records, until it is answered.
const ENTRY_BYTES: usize = 384;
/// Only so many refusals in one answer say why, since the messages could outweigh the request many times.
const MAX_MESSAGES: usize = 1000;
/// The least that the length field of a batch can say, in any of Kafka's formats.
const LEAST_LENGTH: i32 = 14;

struct Topic {
    topic: TopicRef,
    response: TopicProduceResponse,
    /// If so, the client is not told whether it exists.
    is_denied: bool,
    /// Each partition, with the reason if it never reached the writer.
    partitions: Vec<(i32, Option<Failure>)>,
}

/// A Produce request that has been read, and has yet to be queued with the writer.
pub(in crate::kafka) struct Produce {
    call: Call,
    request: ProduceRequest,
    /// The request's topics, in its order.
    named: Vec<TopicRef>,
    horizon: ArrivalBound,
    body_bytes: usize,
    unanswered: Unanswered,
}

impl Produce {
    /// Decodes the request, and notes its partitions, which other writers may ask about.
    pub fn read(mut call: Call, horizon: ArrivalBound, tracker: &Tracker) -> Result<Self> {
        let body_bytes = call.body.as_ref().map_or(0, Bytes::len);
        let request: ProduceRequest = call.request()?;
        let produces =
            if request.acks == 0 { &call.client.produces_without_acks } else { &call.client.produces_with_acks };
        produces.store(true, Relaxed);
        let name =
            |data: &TopicProduceData| if call.version >= 13 { by_id(data.topic_id) } else { by_name(&data.name) };
        let named = Vec::from_iter(request.topic_data.iter().map(name));
        let batches = named.iter().zip(&request.topic_data).flat_map(|(topic, data)| {
            data.partition_data
                .iter()
                .filter_map(move |one| Some((topic, partition_index(one.index), one.records.as_ref()?)))
        });
        let unanswered =
            handover::note(call.client.node(), tracker, call.client.caller(), &call.client_id, batches, horizon.at);
        Ok(Self { call, request, named, horizon, body_bytes, unanswered })
    }

    pub fn memory_bytes(&self) -> usize {
        self.body_bytes + bookkeeping_bytes(&self.request)
    }

    /// Queues the request's batches, and returns its answer to come.
    pub async fn queue(
        self,
        stream: &mut Stream,
        owed: &Budget,
    ) -> Result<impl Future<Output = Result<Option<Reply>>> + use<>> {
        let Self { call, request, named, horizon, body_bytes, unanswered } = self;
        let bookkeeping_bytes = bookkeeping_bytes(&request);
        let ProduceRequest { transactional_id, acks, timeout_ms, topic_data, .. } = request;
        let may_transact = match &transactional_id {
            Some(id) => call.client.check(Write, Resource::TransactionalId(id)).await.map_err(Failure::from),
            None => Ok(()),
        };
        let rights = call.client.rights_on(Write, &named).await;
        call.client.check_sure()?;
        let answer_room = owed.take(bookkeeping_bytes).await;
        let patience = Duration::from_millis(timeout_ms.max(0) as u64).saturating_sub(ANSWER_EARLY).max(LEAST_TIMEOUT);
        let wrong_role = role_fault(call.client.node());
        let (mut incoming, mut refused) = (Vec::new(), 0);
        let mut topics = Vec::with_capacity(topic_data.len());
        for (data, topic) in topic_data.into_iter().zip(named) {
            let allowed = || check_topic(&rights, &call.client.node().manifest.snapshot(), Write, &topic);
            let denial = may_transact.clone().and_then(|()| allowed()).err();
            let partitions = data.partition_data.into_iter().map(|partition| {
                let batch = partition.records.unwrap_or_default();
                let mut failure = denial
                    .as_ref()
                    .or(wrong_role.as_ref())
                    .cloned()
                    .or_else(|| protocol_fault(acks, call.version, transactional_id.as_ref(), &batch));
                let one = Incoming { topic: topic.clone(), partition: partition_index(partition.index), batch };
                match &mut failure {
                    None => incoming.push(one),
                    Some(failure) => {
                        refused += 1;
                        if refused > MAX_MESSAGES {
                            failure.message = String::new();
                        }
                        // The client will send it again.
                        if failure.code == Code::UnknownTopicId {
                            stream.turn_away(one);
                        }
                    }
                }
                (partition.index, failure)
            });
            let partitions = partitions.collect();
            // The name is copied, or the answer would keep the whole request in memory.
            let response =
                TopicProduceResponse::default().with_name(text(&data.name).into()).with_topic_id(data.topic_id);
            topics.push(Topic { topic, response, is_denied: denial.is_some(), partitions });
        }
        if incoming.is_empty() {
            unanswered.skip_handover();
        }
        // A client that expects no answer never sends again, so a refusal would be a loss.
        if !handover::wait(call.client.node(), &unanswered, patience / 2).await && acks != 0 {
            // The close alone makes the client send everything again. An error first would cost it a second retry, on a
            // connection that starts nothing more, and sarama has only three.
            call.client.closing.cancel();
            return std::future::pending().await;
        }
        let memory = call.client.node().writer.budget().take(body_bytes + bookkeeping_bytes).await;
        // A client that expects no answer never sends again, so its batches wait for as long as the store takes.
        let deadline = (acks != 0).then(|| Instant::now() + patience);
        stream.set_timeout(deadline.and(Some(patience)));
        let is_roaming = call.client.is_roaming.load(Relaxed);
        stream.set_roaming(is_roaming);
        let enlistment =
            if call.version >= 12 { TxnVerification::Joins } else { TxnVerification::Added { seen: horizon.seen } };
        let within = transactional_id.as_ref().map(|id| TxnContext { id, enlistment, fresh_until: horizon.at + FRESH });
        let transactional_version = within.map(|_| call.version);
        let sizes = Vec::from_iter(incoming.iter().map(|one| Volume::of_batch(&one.batch)));
        let receipt = stream.append_within(within, incoming, memory).await;

        Ok(async move {
            let _held = answer_room;
            let give_up = async {
                match deadline {
                    Some(deadline) => tokio::time::sleep_until(deadline).await,
                    None => std::future::pending().await,
                }
            };
            let outcomes = receipt.outcomes(give_up).await;
            if outcomes.iter().any(|outcome| matches!(outcome, Err(AppendError::NotStored(_)))) {
                // On a new connection the client sends everything again, in order.
                call.client.closing.cancel();
            } else {
                unanswered.answer();
            }
            let (state, is_writer) = (call.client.node().manifest.snapshot(), call.client.node().me.is_writer);
            let stored =
                sizes.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(size, _)| *size).sum();
            let is_success = outcomes.iter().all(Result::is_ok)
                && topics.iter().flat_map(|topic| &topic.partitions).all(|(_, failure)| failure.is_none());
            call.client.node().meters.kafka.produced(call.read_at, stored, is_success);
            let mut outcomes = outcomes.into_iter();
            let mut responses = Vec::with_capacity(topics.len());
            for Topic { topic, mut response, is_denied, partitions } in topics {
                let found = state.find(&topic);
                for (index, failure) in partitions {
                    let partition = found.and_then(|topic| topic.partition(partition_index(index)));
                    response.partition_responses.push(match failure {
                        Some(failure) if is_denied => refusal(index, failure),
                        Some(_) if is_writer && found.is_none() => {
                            refusal(index, AppendError::NoSuchTopic(topic.clone()).into())
                        }
                        Some(_) if is_writer && partition.is_none() => {
                            refusal(index, AppendError::NoSuchPartition.into())
                        }
                        Some(failure) => refusal(index, failure),
                        None => answer(
                            index,
                            outcomes.next().expect("one for each batch"),
                            partition,
                            is_roaming,
                            transactional_version,
                        ),
                    });
                }
                responses.push(response);
            }
            if acks != 0 {
                return call.reply(ProduceResponse::default().with_responses(responses)).map(Some);
            }
            // With no answer to carry an error, closing is the only way to tell the client.
            match responses
                .iter()
                .flat_map(|topic| &topic.partition_responses)
                .find_map(|one| one.error_message.as_ref())
            {
                Some(message) => bail!("its produce with acks=0 failed: {}", message.as_str()),
                None => Ok(None),
            }
        })
    }
}

fn bookkeeping_bytes(request: &ProduceRequest) -> usize {
    let entries: usize = request.topic_data.iter().map(|topic| 1 + topic.partition_data.len()).sum();
    (1 + entries) * ENTRY_BYTES
}

fn role_fault(node: &Node) -> Option<Failure> {
    let advice = || node.not_a_writer("produce to", NodeInfo::kafka_address);
    (!node.me.is_writer).then(|| Failure::new(Code::PolicyViolation, advice()))
}

/// What is wrong with a partition's bytes, as far as their framing shows, or with the request.
fn protocol_fault(
    acks: i16,
    version: i16,
    transactional_id: Option<&TransactionalId>,
    bytes: &Bytes,
) -> Option<Failure> {
    let mut rest = bytes.clone();
    let (code, why) = match Batch::split_from(&mut rest) {
        Err(error) => {
            let length = bytes.get(8..12).map(|mut length| length.get_i32());
            let is_garbled =
                length.is_some_and(|length| length < LEAST_LENGTH) || matches!(error, BatchError::Magic(3..));
            return Some(Failure::new(if is_garbled { Code::CorruptMessage } else { Code::InvalidRecord }, error));
        }
        Ok(batch) if batch.is_transactional() && transactional_id.is_none() => {
            return Some(AppendError::NoTransactionalId.into());
        }
        Ok(batch) if version < 7 && batch.codec() == Ok(Codec::Zstd) => {
            (Code::UnsupportedCompressionType, "zstd needs version 7 of Produce")
        }
        Ok(_) if !rest.is_empty() => {
            (Code::InvalidRecord, "a produce request may hold only one batch for each partition")
        }
        Ok(_) if !(-1..=1).contains(&acks) => (Code::InvalidRequiredAcks, "acks must be 0, 1 or -1"),
        Ok(batch) if batch.is_transactional() && transactional_id.is_some_and(|id| id.is_empty()) => {
            (Code::InvalidRequest, "the transactional id is empty")
        }
        Ok(_) => return None,
    };
    Some(Failure::new(code, why))
}

/// `transactional_version` is the request's version, if it has a transactional id.
fn answer(
    index: i32,
    outcome: Result<Appended, AppendError>,
    partition: Option<&Partition>,
    is_roaming: bool,
    transactional_version: Option<i16>,
) -> PartitionProduceResponse {
    let response = match outcome {
        Ok(appended) => PartitionProduceResponse::default()
            .with_index(index)
            .with_base_offset(appended.base_offset)
            .with_log_append_time_ms(appended.log_append_time_ms.unwrap_or(-1)),
        Err(ref error @ (AppendError::KeyNeeded { ref records } | AppendError::Timestamp { ref records, .. })) => {
            // The partition's message serves for all.
            let culprit = |index: &i32| {
                BatchIndexAndErrorMessage::default().with_batch_index(*index).with_batch_index_error_message(None)
            };
            refusal(index, error.clone().into()).with_record_errors(records.iter().map(culprit).collect())
        }
        // It takes this for success. Told "out of order", it would renumber the batch and store it again.
        Err(error @ AppendError::OldRepeat) if is_roaming => {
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
        Err(error @ AppendError::NotInTransaction) if transactional_version >= Some(11) => {
            return refusal(index, Failure::new(Code::TransactionAbortable, error));
        }
        Err(error @ (AppendError::StaleProducerEpoch | AppendError::NotInTransaction))
            if transactional_version.is_some() =>
        {
            return refusal(index, error.into());
        }
        Err(error) => refusal(index, error.into()),
    };
    response.with_log_start_offset(partition.map_or(-1, Partition::start_offset))
}

/// The offset is -1, never the default of 0, which a client could report as a success.
fn refusal(index: i32, failure: Failure) -> PartitionProduceResponse {
    let (code, message) = codes::fields::<()>(&Err(failure));
    PartitionProduceResponse::default()
        .with_index(index)
        .with_base_offset(-1)
        .with_error_code(code)
        .with_error_message(message)
}
