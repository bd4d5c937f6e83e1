//! Produce. A request's batches are queued with the writer without waiting for earlier responses, and its response is
//! built when their commit is confirmed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::TopicProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TransactionalId};
use siltlog_metadata::access::AclOperation::Write;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{NodeInfo, TopicRef};
use siltlog_node::{ArrivalBound, ProducerConnection, UnansweredRequest};
use siltlog_segment::{Batch, BatchError, Codec};
use siltlog_store::{Budget, Grant};
use siltlog_writer::{AppendError, AppendStream, IncomingBatch, PendingAppend};
use tokio::time::Instant;

use super::produce_response::{ErrorDialect, PendingTopic};
use crate::kafka::codes::Failure;
use crate::kafka::context::{Reply, RequestContext};
use crate::kafka::convert::{by_id, by_name, partition_index, text};
use crate::kafka::rights::{PerResource, check_topic};
use crate::metrics::RecordTotals;

/// The least timeout that a request gets. Kafka's timeout covers only replication, so clients may set it lower than any
/// commit takes.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The client gives up when its timeout ends. Answering this much earlier tells it why.
const ANSWER_EARLY: Duration = Duration::from_millis(500);
/// About what each topic and partition of a request takes in memory, beside its records, until it is answered.
const ENTRY_BYTES: usize = 384;
/// Only this many refusals in one response say why, since the messages could outweigh the request many times.
const MAX_ERROR_MESSAGES: usize = 1000;
/// The least that the length field of a batch can say, in any of Kafka's formats.
const MIN_BATCH_LENGTH: i32 = 14;

/// A Produce request that has been read, and has yet to be queued with the writer.
pub(in crate::kafka) struct Produce {
    context: RequestContext,
    request: ProduceRequest,
    /// The request's topics, in its order.
    topics: Vec<TopicRef>,
    arrival: ArrivalBound,
    body_bytes: usize,
    unanswered: UnansweredRequest,
}

/// A Produce request whose batches are with the writer.
pub(in crate::kafka) struct QueuedProduce {
    context: RequestContext,
    topics: Vec<PendingTopic>,
    append: PendingAppend,
    /// The record count and the size of each batch that was queued.
    batch_totals: Vec<RecordTotals>,
    /// This is `None` with `acks=0`. Such a client never sends again, so its batches wait for as long as the store
    /// takes.
    deadline: Option<Instant>,
    dialect: ErrorDialect,
    unanswered: UnansweredRequest,
    _response_memory: Grant,
}

impl Produce {
    /// Decodes the request, and records its partitions, since other writers may ask about them in a handover.
    pub fn read(mut context: RequestContext, arrival: ArrivalBound, connection: &ProducerConnection) -> Result<Self> {
        let body_bytes = context.body.as_ref().map_or(0, Bytes::len);
        let request: ProduceRequest = context.decode()?;
        let client = &context.client;
        let produces = if request.acks == 0 { &client.produces_without_acks } else { &client.produces_with_acks };
        produces.store(true, Relaxed);
        let topic =
            |data: &TopicProduceData| if context.version >= 13 { by_id(data.topic_id) } else { by_name(&data.name) };
        let topics = Vec::from_iter(request.topic_data.iter().map(topic));
        let batches = topics.iter().zip(&request.topic_data).flat_map(|(topic, data)| {
            let partitions = data.partition_data.iter();
            partitions.filter_map(move |data| Some((topic, partition_index(data.index), data.records.as_ref()?)))
        });
        let unanswered =
            context.node().record_produce(connection, client.principal(), &context.client_id, batches, arrival);
        Ok(Self { context, request, topics, arrival, body_bytes, unanswered })
    }

    /// About how much memory the request holds while it waits to be queued.
    pub fn memory_bytes(&self) -> usize {
        self.body_bytes + bookkeeping_bytes(&self.request)
    }

    /// Queues the request's batches on the connection's `stream`. `unanswered_budget` limits the connection's responses
    /// that are still to be sent.
    ///
    /// Returns `None` if the batches could overtake earlier ones at another writer. The connection must then be closed,
    /// which makes the client send everything again in order. An error before the close would cost the client a second
    /// retry, and sarama has only three.
    pub async fn queue(self, stream: &mut AppendStream, unanswered_budget: &Budget) -> Result<Option<QueuedProduce>> {
        let Self { context, mut request, topics, arrival, body_bytes, unanswered } = self;
        let bookkeeping_bytes = bookkeeping_bytes(&request);
        let denials = authorize(&context, request.transactional_id.as_ref(), &topics).await?;
        let _response_memory = unanswered_budget.take(bookkeeping_bytes).await;
        let (topics, batches) = split(&context, &mut request, topics.into_iter().zip(denials), stream);
        if batches.is_empty() {
            unanswered.skip_handover();
        }
        let (node, expects_answer) = (context.node(), request.acks != 0);
        let timeout = Duration::from_millis(request.timeout_ms.max(0) as u64);
        let timeout = timeout.saturating_sub(ANSWER_EARLY).max(MIN_TIMEOUT);
        // A client that expects no answer never sends again, so refusing its batches would lose them.
        if !node.wait_for_handover(&unanswered, timeout / 2).await && expects_answer {
            return Ok(None);
        }
        let memory = node.writer.budget().take(body_bytes + bookkeeping_bytes).await;
        let deadline = expects_answer.then(|| Instant::now() + timeout);
        let is_java = context.client.is_java.load(Relaxed);
        stream.set_timeout(expects_answer.then_some(timeout));
        stream.set_may_overtake_across_nodes(is_java);
        let transaction =
            request.transactional_id.as_ref().map(|id| arrival.transaction_context(id, context.version >= 12));
        let dialect = ErrorDialect { is_java, transactional_version: transaction.map(|_| context.version) };
        let batch_totals = Vec::from_iter(batches.iter().map(|incoming| RecordTotals::of_batch(&incoming.batch)));
        let append = stream.append_with_txn(transaction, batches, memory).await;
        Ok(Some(QueuedProduce {
            context,
            topics,
            append,
            batch_totals,
            deadline,
            dialect,
            unanswered,
            _response_memory,
        }))
    }
}

impl QueuedProduce {
    /// Waits for the outcomes of the batches. A request with `acks=0` gets no reply.
    pub async fn respond(self) -> Result<Option<Reply>> {
        let Self { context, topics, append, batch_totals, deadline, dialect, unanswered, _response_memory } = self;
        let give_up = async {
            match deadline {
                Some(deadline) => tokio::time::sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        };
        let outcomes = append.outcomes(give_up).await;
        if outcomes.iter().any(|outcome| matches!(outcome, Err(AppendError::NotStored(_)))) {
            // On a new connection the client sends everything again, in order.
            context.client.closing.cancel();
        } else {
            unanswered.mark_answered();
        }
        let stored =
            batch_totals.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(totals, _)| *totals);
        let is_success = outcomes.iter().all(Result::is_ok) && !topics.iter().any(PendingTopic::has_refusals);
        context.frontend().metrics.kafka.record_produce(context.read_at, stored.sum(), is_success);

        let (node, mut outcomes) = (context.node(), outcomes.into_iter());
        let state = node.manifest.snapshot();
        let respond = |topic: PendingTopic| topic.into_response(&state, node.me.is_writer, dialect, &mut outcomes);
        let responses = Vec::from_iter(topics.into_iter().map(respond));
        let expects_answer = deadline.is_some();
        if expects_answer {
            return context.reply(ProduceResponse::default().with_responses(responses)).map(Some);
        }
        // With no response to carry an error, closing the connection is the only way to tell the client.
        let mut partitions = responses.iter().flat_map(|topic| &topic.partition_responses);
        match partitions.find_map(|partition| partition.error_message.as_ref()) {
            Some(message) => bail!("its produce with acks=0 failed: {}", message.as_str()),
            None => Ok(None),
        }
    }
}

fn bookkeeping_bytes(request: &ProduceRequest) -> usize {
    let entries: usize = request.topic_data.iter().map(|topic| 1 + topic.partition_data.len()).sum();
    (1 + entries) * ENTRY_BYTES
}

/// Returns, for each topic, why the client may not write to it.
async fn authorize(
    context: &RequestContext,
    transactional_id: Option<&TransactionalId>,
    topics: &[TopicRef],
) -> Result<Vec<Option<Failure>>> {
    let acls = PerResource.resolve(context).await;
    let may_transact = match transactional_id {
        Some(id) => acls.check(Write, Resource::TransactionalId(id)).await.map_err(Failure::from),
        None => Ok(()),
    };
    let authorizer = acls.for_topics(Write, topics).await;
    context.check_rights_confirmed()?;
    let state = context.node().manifest.snapshot();
    let denial = |topic| may_transact.clone().and_then(|()| check_topic(&authorizer, &state, Write, topic)).err();
    Ok(topics.iter().map(denial).collect())
}

/// Takes the batches out of the request. Returns the skeleton of the response, which has the refusals that need no
/// writer, and the batches that go on to the writer. Each of `topics` comes with its denial.
fn split(
    context: &RequestContext,
    request: &mut ProduceRequest,
    topics: impl Iterator<Item = (TopicRef, Option<Failure>)>,
    stream: &mut AppendStream,
) -> (Vec<PendingTopic>, Vec<IncomingBatch>) {
    let advice = || context.frontend().not_a_writer("produce to", NodeInfo::kafka_address);
    let wrong_role = (!context.node().me.is_writer).then(|| Failure::new(Code::PolicyViolation, advice()));
    let (mut pending, mut batches, mut refusal_count) = (Vec::with_capacity(request.topic_data.len()), Vec::new(), 0);
    for (data, (topic, denial)) in std::mem::take(&mut request.topic_data).into_iter().zip(topics) {
        let mut partitions = Vec::with_capacity(data.partition_data.len());
        for partition in data.partition_data {
            let batch = partition.records.unwrap_or_default();
            let malformed = || protocol_error(request.acks, context.version, request.transactional_id.as_ref(), &batch);
            let mut refusal = denial.as_ref().or(wrong_role.as_ref()).cloned().or_else(malformed);
            let incoming = IncomingBatch { topic: topic.clone(), partition: partition_index(partition.index), batch };
            match &mut refusal {
                None => batches.push(incoming),
                Some(refusal) => {
                    refusal_count += 1;
                    if refusal_count > MAX_ERROR_MESSAGES {
                        refusal.message = String::new();
                    }
                    // The client will send this batch again, so its later ones must not be stored ahead of it.
                    if refusal.code == Code::UnknownTopicId {
                        stream.note_rejected(incoming);
                    }
                }
            }
            partitions.push((partition.index, refusal));
        }
        // The name is copied, or the response would keep the whole request in memory.
        let response = TopicProduceResponse::default().with_name(text(&data.name).into()).with_topic_id(data.topic_id);
        pending.push(PendingTopic { topic, response, is_denied: denial.is_some(), partitions });
    }
    (pending, batches)
}

/// What is wrong with a partition's bytes, as far as their framing shows, or with the request.
fn protocol_error(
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
                length.is_some_and(|length| length < MIN_BATCH_LENGTH) || matches!(error, BatchError::Magic(3..));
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
