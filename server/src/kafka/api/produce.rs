use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use siltlog_manifest::state::{Enlistment, Member, Partition, TopicRef};
use siltlog_segment::{Batch, Codec};
use siltlog_store::Budget;
use siltlog_writer::{AppendError, Appended, Incoming, Stream, Within};
use tokio::time::Instant;

use super::{Call, Reply, by_id, by_name, partition_index, text};
use crate::Node;
use crate::kafka::codes::{self, Failure};

/// Kafka's timeout covers only replication, so clients may set it lower than any commit takes.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// The client gives up at the same moment; answering a little earlier tells it why.
const ANSWER_EARLY: Duration = Duration::from_millis(500);

/// About what each topic and partition of a request takes in memory, beside its records, until it is answered.
const ENTRY_BYTES: usize = 384;
/// The message is repeated for each partition.
const NAMED_WRITERS: usize = 8;

struct Topic {
    topic: TopicRef,
    response: TopicProduceResponse,
    /// Each partition, with the reason if it never reached the writer.
    partitions: Vec<(i32, Option<Failure>)>,
}

/// Queues the request's batches, and returns its answer to come.
pub(in crate::kafka) async fn produce(
    mut call: Call,
    stream: &mut Stream,
    owed: &Budget,
) -> Result<impl Future<Output = Result<Option<Reply>>> + use<>> {
    let body_bytes = call.body.as_ref().map_or(0, Bytes::len);
    let ProduceRequest { transactional_id, acks, timeout_ms, topic_data, .. } = call.request()?;
    let entries: usize = topic_data.iter().map(|topic| 1 + topic.partition_data.len()).sum();
    let bookkeeping_bytes = (1 + entries) * ENTRY_BYTES;
    let answer_room = owed.take(bookkeeping_bytes).await;
    let memory = call.client.node().writer.budget().take(body_bytes + bookkeeping_bytes).await;
    let patience = Duration::from_millis(timeout_ms.max(0) as u64).saturating_sub(ANSWER_EARLY).max(LEAST_PATIENCE);
    let deadline = Instant::now() + patience;
    let wrong_role = role_fault(call.client.node());
    let mut incoming = Vec::new();
    let mut topics = Vec::with_capacity(topic_data.len());
    for data in topic_data {
        let topic = if call.version >= 13 { by_id(data.topic_id) } else { by_name(&data.name) };
        let partitions = data.partition_data.into_iter().map(|partition| {
            let batch = partition.records.unwrap_or_default();
            let failure = wrong_role.clone().or_else(|| protocol_fault(acks, call.version, &batch));
            if failure.is_none() {
                incoming.push(Incoming { topic: topic.clone(), partition: partition_index(partition.index), batch });
            }
            (partition.index, failure)
        });
        let partitions = partitions.collect();
        // The name is copied, or the answer would keep the whole request in memory.
        let response = TopicProduceResponse::default().with_name(text(&data.name).into()).with_topic_id(data.topic_id);
        topics.push(Topic { topic, response, partitions });
    }
    let is_roaming = call.client.is_roaming.load(Relaxed);
    stream.set_roaming(is_roaming);
    let enlistment = if call.version >= 12 { Enlistment::Joins } else { Enlistment::Added };
    let within = transactional_id.as_ref().map(|id| Within { id, enlistment });
    let receipt = stream.append_within(within, incoming, memory).await;

    Ok(async move {
        let _answer_room = answer_room;
        let outcomes = receipt.outcomes(tokio::time::sleep_until(deadline)).await;
        if outcomes.iter().any(|outcome| matches!(outcome, Err(AppendError::NotStored(_)))) {
            // On a new connection the client sends everything again, in order.
            call.client.closing.cancel();
        }
        let state = call.client.node().manifest.snapshot();
        let mut outcomes = outcomes.into_iter();
        let mut responses = Vec::with_capacity(topics.len());
        for Topic { topic, mut response, partitions } in topics {
            let topic = state.find(&topic);
            for (index, failure) in partitions {
                let partition = topic.and_then(|topic| topic.partition(partition_index(index)));
                response.partition_responses.push(match failure {
                    Some(failure) => refusal(index, failure),
                    None => answer(index, outcomes.next().expect("one for each batch"), partition, is_roaming),
                });
            }
            responses.push(response);
        }
        if acks != 0 {
            return call.reply(ProduceResponse::default().with_responses(responses)).map(Some);
        }
        // With no answer to carry an error, closing is the only way to tell the client.
        match responses.iter().flat_map(|topic| &topic.partition_responses).find_map(|one| one.error_message.as_ref()) {
            Some(message) => bail!("its produce with acks=0 failed: {}", message.as_str()),
            None => Ok(None),
        }
    })
}

fn role_fault(node: &Node) -> Option<Failure> {
    if node.me.is_writer {
        return None;
    }
    let name = |writers: Vec<&Arc<Member>>| {
        Vec::from_iter(writers.iter().take(NAMED_WRITERS).map(|writer| writer.kafka_address())).join(" or ")
    };
    let reachable = name(node.manifest.servers().iter().filter(|server| server.is_writer).collect());
    let advice = match (reachable.as_str(), name(node.manifest.snapshot().writers().collect()).as_str()) {
        ("", "") => "none is running, so start one with --roles writer".to_owned(),
        ("", listed) => format!("none answers it, so try {listed}, or start one with --roles writer"),
        (reachable, _) => format!("produce to {reachable}"),
    };
    Some(Failure::new(Code::PolicyViolation, format!("this node is not a writer; {advice}")))
}

fn protocol_fault(acks: i16, version: i16, batch: &Bytes) -> Option<Failure> {
    let is_zstd = || Batch::split_from(&mut batch.clone()).and_then(|batch| batch.codec()) == Ok(Codec::Zstd);
    if !(-1..=1).contains(&acks) {
        Some(Failure::new(Code::InvalidRequiredAcks, "acks must be 0, 1 or -1"))
    } else if version < 7 && is_zstd() {
        Some(Failure::new(Code::UnsupportedCompressionType, "zstd needs version 7 of Produce"))
    } else {
        None
    }
}

fn answer(
    index: i32,
    outcome: Result<Appended, AppendError>,
    partition: Option<&Partition>,
    is_roaming: bool,
) -> PartitionProduceResponse {
    let response = match outcome {
        Ok(appended) => PartitionProduceResponse::default()
            .with_index(index)
            .with_base_offset(appended.base_offset)
            .with_log_append_time_ms(appended.log_append_time_ms.unwrap_or(-1)),
        Err(error @ AppendError::KeyNeeded { record }) => {
            let message = Some(text(&error.to_string()));
            let culprit =
                BatchIndexAndErrorMessage::default().with_batch_index(record).with_batch_index_error_message(message);
            refusal(index, error.into()).with_record_errors(vec![culprit])
        }
        // It takes this for success. Told "out of order", it would renumber the batch and store it again.
        Err(error @ AppendError::OldRepeat) if is_roaming => {
            refusal(index, Failure::new(Code::DuplicateSequenceNumber, error))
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
