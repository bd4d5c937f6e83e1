//! What operators ask: which transactions and producers there are, and that one be aborted.

use std::collections::BTreeSet;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_producers_response::{PartitionResponse, ProducerState, TopicResponse};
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
use siltlog_manifest::Arrival;
use siltlog_metadata::access::AclOperation::{Alter, ClusterAction, Describe, Read};
use siltlog_metadata::access::Resource;
use siltlog_metadata::transactions::TransactionMetadata;
use siltlog_metadata::transactions::request::TxnAction;
use siltlog_metadata::{Partition, Producer, State};
use siltlog_writer::TxnOperation;

use super::super::groups::offsets::{find, number};
use super::super::rights::allow;
use super::super::{Client, partition_index, text, topic_name};
use super::run;
use crate::kafka::codes::of_transaction;

/// A filter may name any of them, though a transaction here is only ever in one of the first four.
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

fn stage(transactor: &TransactionMetadata) -> &'static str {
    KAFKA_STATES[transactor.status.stage() as usize]
}

/// Clients ask every node that they are shown, so each id is listed by one.
pub(in crate::kafka::api) async fn list_transactions(
    client: &Client,
    request: ListTransactionsRequest,
    _: i16,
    arrival: Arrival,
) -> Result<ListTransactionsResponse> {
    let (response, manifest) = (ListTransactionsResponse::default(), &client.node().manifest);
    let Ok(state) = manifest.sync_since(arrival).await else {
        return Ok(response.with_error_code(Code::CoordinatorLoadInProgress.code()));
    };
    let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.map(siltlog_groups::compile_pattern).transpose() else {
        return Ok(response.with_error_code(Code::InvalidRegularExpression.code()));
    };
    let stages = BTreeSet::from_iter(request.state_filters.iter().map(|name| name.as_str()));
    let producers = BTreeSet::from_iter(request.producer_id_filters.iter().map(|id| id.0));
    let (brokers, now_ms, rights) = (client.brokers(), manifest.host().now_ms(), client.known_rights());
    let is_wanted = |one: &&TransactionMetadata| {
        brokers.lists_group(&state, &one.id)
            && rights.may(Describe, Resource::TransactionalId(&one.id))
            && (stages.is_empty() || stages.contains(stage(one)))
            && (producers.is_empty() || producers.contains(&one.status.producer.producer_id))
            && (request.duration_filter < 0 || now_ms - one.began.map_or(-1, |began| began.0) > request.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&one.id))
    };
    let listed = state.transactions().filter(is_wanted).map(|one| {
        list_transactions_response::TransactionState::default()
            .with_transactional_id(TransactionalId(text(&one.id)))
            .with_producer_id(ProducerId(one.status.producer.producer_id))
            .with_transaction_state(text(stage(one)))
    });
    let unknown = stages.iter().filter(|name| !KAFKA_STATES.contains(name)).map(|name| text(name));
    Ok(response.with_transaction_states(listed.collect()).with_unknown_state_filters(unknown.collect()))
}

pub(in crate::kafka::api) async fn describe_transactions(
    client: &Client,
    request: DescribeTransactionsRequest,
    _: i16,
    arrival: Arrival,
) -> Result<DescribeTransactionsResponse> {
    let head = client.node().manifest.sync_since(arrival).await.map_err(|_| Code::CoordinatorLoadInProgress);
    let rights = client.known_rights();
    let describe = |id: &str| {
        let state = head.as_ref().map_err(|code| *code)?;
        allow(&rights, Describe, Resource::TransactionalId(id))?;
        let missing = if id.is_empty() { Code::InvalidRequest } else { Code::TransactionalIdNotFound };
        let transactor = state.transaction(id).ok_or(missing)?;
        let parts = Vec::from_iter(transactor.partitions());
        let topics = parts.chunk_by(|a, b| a.topic == b.topic).filter_map(|parts| {
            let topic =
                state.topic(parts[0].topic).filter(|topic| rights.may(Describe, Resource::Topic(&topic.name)))?;
            let topic = TopicData::default().with_topic(topic_name(&topic.name));
            Some(topic.with_partitions(parts.iter().map(|part| part.partition as i32).collect()))
        });
        Ok(TransactionState::default()
            .with_transaction_state(text(stage(transactor)))
            .with_transaction_timeout_ms(transactor.status.timeout_ms)
            .with_transaction_start_time_ms(transactor.began.map_or(-1, |began| began.0))
            .with_producer_id(ProducerId(transactor.status.producer.producer_id))
            .with_producer_epoch(transactor.status.producer.epoch as i16)
            .with_topics(topics.collect()))
    };
    // Each may bring a long list for a few bytes.
    let mut seen = BTreeSet::new();
    let states = request.transactional_ids.iter().filter(|id| seen.insert(*id)).map(|id| {
        let described =
            describe(id).unwrap_or_else(|code: Code| TransactionState::default().with_error_code(code.code()));
        described.with_transactional_id(id.clone())
    });
    Ok(DescribeTransactionsResponse::default().with_transaction_states(states.collect()))
}

pub(in crate::kafka::api) async fn describe_producers(
    client: &Client,
    request: DescribeProducersRequest,
    _: i16,
    arrival: Arrival,
) -> Result<DescribeProducersResponse> {
    let head = client.node().manifest.sync_since(arrival).await.map_err(|_| Code::KafkaStorageError);
    let rights = client.known_rights();
    let describe = |topic: &str, index: i32| {
        check_topic_name(topic).map_err(|_| Code::InvalidTopicException)?;
        let state = head.as_ref().map_err(|code| *code)?;
        allow(&rights, Read, Resource::Topic(topic))?;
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

/// As of its last batch.
fn producer_state(partition: &Partition, producer: &Producer) -> Option<ProducerState> {
    let last = producer.recent.last()?;
    let open = partition.open_transaction(last.producer_id);
    Some(
        ProducerState::default()
            .with_producer_id(ProducerId(last.producer_id))
            .with_producer_epoch(last.producer_epoch)
            .with_last_sequence(last.first_sequence.wrapping_add_unsigned(last.record_count - 1) & i32::MAX)
            .with_last_timestamp(last.max_timestamp_ms)
            .with_coordinator_epoch(if last.is_transactional { 0 } else { -1 })
            .with_current_txn_start_offset(open.map_or(-1, |open| open.first_offset)),
    )
}

/// Kafka's tool sends this to abort a transaction in one partition. Here that aborts all of it, and fences its epoch.
pub(in crate::kafka::api) async fn write_txn_markers(
    client: &Client,
    request: WriteTxnMarkersRequest,
    _: i16,
) -> Result<WriteTxnMarkersResponse> {
    let (mut results, rights) = (Vec::new(), client.head_rights().await);
    let allowed = allow(&rights, Alter, Resource::Cluster).or(allow(&rights, ClusterAction, Resource::Cluster));
    for marker in &request.markers {
        let head = match allowed {
            Ok(()) => client.node().manifest.sync().await.map_err(|_| Code::KafkaStorageError),
            Err(code) => Err(code),
        };
        let outcome = match &head {
            Ok(state) => abort(client, state, marker).await,
            Err(code) => Err(*code),
        };
        let topics = marker.topics.iter().map(|topic| {
            let partitions = topic.partition_indexes.iter().map(|index| {
                let part = head.as_ref().map_err(|code| *code).and_then(|state| find(state, &topic.name, *index));
                WritableTxnMarkerPartitionResult::default()
                    .with_partition_index(*index)
                    .with_error_code(number(part.and(outcome)))
            });
            WritableTxnMarkerTopicResult::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        results.push(
            WritableTxnMarkerResult::default().with_producer_id(marker.producer_id).with_topics(topics.collect()),
        );
    }
    Ok(WriteTxnMarkersResponse::default().with_markers(results))
}

async fn abort(client: &Client, state: &State, marker: &WritableTxnMarker) -> Result<(), Code> {
    if marker.transaction_result {
        // Only its producer knows whether a transaction is complete.
        return Err(Code::InvalidRequest);
    }
    let transactor = state.transaction_of(marker.producer_id.0).ok_or(Code::InvalidProducerIdMapping)?;
    let producer = transactor.status.producer;
    if producer.epoch != i32::from(marker.producer_epoch) {
        return Err(Code::InvalidProducerEpoch);
    }
    let named = marker
        .topics
        .iter()
        .flat_map(|topic| topic.partition_indexes.iter().flat_map(|index| find(state, &topic.name, *index)));
    let named = BTreeSet::from_iter(named);
    let began = transactor.began.filter(|_| transactor.partitions().any(|part| named.contains(&part)));
    let (_, began_in) = began.ok_or(Code::InvalidTxnState)?;
    let petition = TxnOperation { id: &transactor.id, producer: Some(producer), step: TxnAction::Abort(began_in) };
    run(client, petition).await.map(drop).map_err(|error| of_transaction(&error, false))
}
