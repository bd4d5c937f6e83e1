//! The requests with which operators list and describe transactions and producers, and abort a transaction.

use std::collections::BTreeSet;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_producers_response::{self, PartitionResponse, TopicResponse};
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest, DescribeTransactionsResponse,
    ListTransactionsRequest, ListTransactionsResponse, ProducerId, TransactionalId, WriteTxnMarkersRequest,
    WriteTxnMarkersResponse, list_transactions_response,
};
use siltlog_admin::check_topic_name;
use siltlog_metadata::access::AclOperation::{Alter, ClusterAction, Describe, Read};
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::transactions::{ProducerIdAndEpoch, TransactionMetadata};
use siltlog_metadata::{Partition, ProducerEpoch, ProducerState, State};
use siltlog_node::abort_operation;

use super::producer::run_operation;
use crate::kafka::codes::of_transaction;
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{error_code, find_partition, partition_index, text, topic_name};
use crate::kafka::rights::{Head, allow};

/// Kafka's names for the states of a transaction. A filter may name any of them, though a transaction here is only ever
/// in one of the first four.
const KAFKA_STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "CompleteCommit",
    "CompleteAbort",
    "PrepareCommit",
    "PrepareAbort",
    "PrepareEpochFence",
    "Dead",
];

fn state_name(transaction: &TransactionMetadata) -> &'static str {
    KAFKA_STATES[transaction.status.state() as usize]
}

/// Clients ask every broker and join the lists, so each transactional id is listed by only one node.
pub(in crate::kafka) async fn list_transactions(
    context: &RequestContext,
    request: ListTransactionsRequest,
    head: Head,
) -> Result<ListTransactionsResponse> {
    let (response, manifest) = (ListTransactionsResponse::default(), &context.node().manifest);
    let Ok(state) = head.state else {
        return Ok(response.with_error_code(Code::CoordinatorLoadInProgress.code()));
    };
    let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.map(siltlog_groups::compile_pattern).transpose() else {
        return Ok(response.with_error_code(Code::InvalidRegularExpression.code()));
    };
    let state_filter = BTreeSet::from_iter(request.state_filters.iter().map(|name| name.as_str()));
    let producers = BTreeSet::from_iter(request.producer_id_filters.iter().map(|id| id.0));
    let (brokers, now_ms, authorizer) = (context.brokers(), manifest.host().now_ms(), head.authorizer);
    let is_listed = |transaction: &&TransactionMetadata| {
        brokers.is_listed_here(&state, &transaction.id)
            && authorizer.may(Describe, Resource::TransactionalId(&transaction.id))
            && (state_filter.is_empty() || state_filter.contains(state_name(transaction)))
            && (producers.is_empty() || producers.contains(&transaction.status.producer.producer_id))
            && (request.duration_filter < 0
                || now_ms - transaction.began.map_or(-1, |began| began.0) > request.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&transaction.id))
    };
    let listed = state.transactions().filter(is_listed).map(|transaction| {
        list_transactions_response::TransactionState::default()
            .with_transactional_id(TransactionalId(text(&transaction.id)))
            .with_producer_id(ProducerId(transaction.status.producer.producer_id))
            .with_transaction_state(text(state_name(transaction)))
    });
    let unknown = state_filter.iter().filter(|name| !KAFKA_STATES.contains(name)).map(|name| text(name));
    Ok(response.with_transaction_states(listed.collect()).with_unknown_state_filters(unknown.collect()))
}

pub(in crate::kafka) async fn describe_transactions(
    _: &RequestContext,
    request: DescribeTransactionsRequest,
    head: Head,
) -> Result<DescribeTransactionsResponse> {
    let describe = |id: &str| {
        let state = head.authorize(Code::CoordinatorLoadInProgress, Describe, Resource::TransactionalId(id))?;
        let missing = if id.is_empty() { Code::InvalidRequest } else { Code::TransactionalIdNotFound };
        let transaction = state.transaction(id).ok_or(missing)?;
        let partitions = Vec::from_iter(transaction.partitions());
        let topics = partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(|partitions| {
            let topic = state
                .topic(partitions[0].topic)
                .filter(|topic| head.authorizer.may(Describe, Resource::Topic(&topic.name)))?;
            let topic = TopicData::default().with_topic(topic_name(&topic.name));
            Some(topic.with_partitions(partitions.iter().map(|partition| partition.partition as i32).collect()))
        });
        Ok(TransactionState::default()
            .with_transaction_state(text(state_name(transaction)))
            .with_transaction_timeout_ms(transaction.status.timeout_ms)
            .with_transaction_start_time_ms(transaction.began.map_or(-1, |began| began.0))
            .with_producer_id(ProducerId(transaction.status.producer.producer_id))
            .with_producer_epoch(transaction.status.producer.epoch().to_wire())
            .with_topics(topics.collect()))
    };
    // An id is answered only once, since a few bytes of the request could otherwise bring a long list each time.
    let mut seen = BTreeSet::new();
    let states = request.transactional_ids.iter().filter(|id| seen.insert(*id)).map(|id| {
        let described =
            describe(id).unwrap_or_else(|code: Code| TransactionState::default().with_error_code(code.code()));
        described.with_transactional_id(id.clone())
    });
    Ok(DescribeTransactionsResponse::default().with_transaction_states(states.collect()))
}

pub(in crate::kafka) async fn describe_producers(
    _: &RequestContext,
    request: DescribeProducersRequest,
    head: Head,
) -> Result<DescribeProducersResponse> {
    let describe = |topic: &str, index: i32| {
        check_topic_name(topic).map_err(|_| Code::InvalidTopicException)?;
        let state = head.authorize(Code::KafkaStorageError, Read, Resource::Topic(topic))?;
        let topic = state.topic_named(topic);
        let partition = topic.and_then(|topic| topic.partition(partition_index(index)));
        let partition = partition.ok_or(Code::UnknownTopicOrPartition)?;
        Ok(Vec::from_iter(partition.producers().filter_map(|producer| producer_state(partition, producer))))
    };
    let mut seen = BTreeSet::new();
    let topics = request.topics.iter().map(|topic| {
        let indexes = topic.partition_indexes.iter().filter(|index| seen.insert((&topic.name, **index)));
        let partitions = indexes.map(|index| {
            let response = PartitionResponse::default().with_partition_index(*index).with_error_message(None);
            match describe(&topic.name, *index) {
                Ok(producers) => response.with_active_producers(producers),
                Err(code) => response.with_error_code(Code::code(&code)),
            }
        });
        TopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    Ok(DescribeProducersResponse::default().with_topics(topics.collect()))
}

/// Describes a producer as of its last batch in the partition.
fn producer_state(
    partition: &Partition,
    producer: &ProducerState,
) -> Option<describe_producers_response::ProducerState> {
    let last = producer.recent.last()?;
    let open = partition.open_transaction(last.producer_id);
    Some(
        describe_producers_response::ProducerState::default()
            .with_producer_id(ProducerId(last.producer_id))
            .with_producer_epoch(last.producer_epoch)
            .with_last_sequence(last.first_sequence.wrapping_add_unsigned(last.record_count - 1) & i32::MAX)
            .with_last_timestamp(last.max_timestamp_ms)
            .with_coordinator_epoch(if last.is_transactional { 0 } else { -1 })
            .with_current_txn_start_offset(open.map_or(-1, |open| open.first_offset)),
    )
}

/// Kafka's tool sends this to abort a transaction in one partition. Here that aborts all of it, and fences its epoch.
pub(in crate::kafka) async fn write_txn_markers(
    context: &RequestContext,
    request: WriteTxnMarkersRequest,
    authorizer: Authorizer,
) -> Result<WriteTxnMarkersResponse> {
    let mut results = Vec::new();
    let allowed = match authorizer.may(ClusterAction, Resource::Cluster) {
        true => Ok(()),
        false => allow(&authorizer, Alter, Resource::Cluster),
    };
    for marker in &request.markers {
        let head = match allowed {
            Ok(()) => context.node().manifest.sync().await.map_err(|_| Code::KafkaStorageError),
            Err(code) => Err(code),
        };
        let outcome = match &head {
            Ok(state) => abort(context, state, marker).await,
            Err(code) => Err(*code),
        };
        let topics = marker.topics.iter().map(|topic| {
            let partitions = topic.partition_indexes.iter().map(|index| {
                let found =
                    head.as_ref().map_err(|code| *code).and_then(|state| find_partition(state, &topic.name, *index));
                WritableTxnMarkerPartitionResult::default()
                    .with_partition_index(*index)
                    .with_error_code(error_code(found.and(outcome)))
            });
            WritableTxnMarkerTopicResult::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        results.push(
            WritableTxnMarkerResult::default().with_producer_id(marker.producer_id).with_topics(topics.collect()),
        );
    }
    Ok(WriteTxnMarkersResponse::default().with_markers(results))
}

async fn abort(context: &RequestContext, state: &State, marker: &WritableTxnMarker) -> Result<(), Code> {
    if marker.transaction_result {
        // A commit is refused, because only the producer knows whether its transaction is complete.
        return Err(Code::InvalidRequest);
    }
    let producer = ProducerIdAndEpoch::new(marker.producer_id.0, ProducerEpoch::from_wire(marker.producer_epoch));
    let partitions = marker
        .topics
        .iter()
        .flat_map(|topic| topic.partition_indexes.iter().flat_map(|index| find_partition(state, &topic.name, *index)));
    let operation = abort_operation(state, producer, &partitions.collect());
    let aborted = async { run_operation(context, operation?).await };
    aborted.await.map(drop).map_err(|error| of_transaction(&error, false))
}
