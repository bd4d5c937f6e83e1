//! The requests that a producer sends in the course of a transaction.

use std::sync::Arc;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::txn_offset_commit_request::TxnOffsetCommitRequestPartition;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse, ProducerId, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};
use siltlog_metadata::access::AclOperation::{IdempotentWrite, Read, Write};
use siltlog_metadata::access::{Authorizer, Resource, ResourceType};
use siltlog_metadata::transactions::{EndTxn, ProducerIdAndEpoch, TxnAction, TxnOffsetCommit};
use siltlog_metadata::{ProducerEpoch, State};
use siltlog_writer::{TransactionError, TxnOperation};

use super::wake;
use crate::kafka::api::groups::offset_commit::{checked_offset, commit_code};
use crate::kafka::codes::of_transaction;
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{by_name, error_code, find_partition, member_identity};
use crate::kafka::rights::{LazyAuthorizer, allow};

const NO_PRODUCER: ProducerIdAndEpoch = ProducerIdAndEpoch { producer_id: -1, epoch: -1 };

fn producer_of(producer_id: ProducerId, epoch: i16) -> Option<ProducerIdAndEpoch> {
    Some(ProducerIdAndEpoch::new(producer_id.0, ProducerEpoch::from_wire(epoch)))
}

/// Runs an operation for this connection, and returns the producer's id and epoch afterwards.
pub(super) async fn run_operation(
    context: &RequestContext,
    operation: TxnOperation<'_>,
) -> Result<ProducerIdAndEpoch, TransactionError> {
    let client = &context.client;
    // An EndTxn that its client has abandoned would end the producer's next transaction.
    client.transactions.run(client.node(), operation, || client.is_connected()).await
}

/// Returns the state that this node knows if that has all of `partitions`, and otherwise the head.
async fn state_with_partitions(context: &RequestContext, partitions: &[(&str, i32)]) -> Result<Arc<State>, Code> {
    let has_all = |state: &State| partitions.iter().all(|(topic, index)| find_partition(state, topic, *index).is_ok());
    context.node().state_or_head(has_all).await.map_err(|_| Code::CoordinatorNotAvailable)
}

async fn check_transactional_id(acls: LazyAuthorizer<'_>, id: &str) -> Result<(), Code> {
    acls.allow(Write, Resource::TransactionalId(id)).await
}

async fn check_id_and_group(acls: LazyAuthorizer<'_>, id: &str, group: &str) -> Result<(), Code> {
    check_transactional_id(acls, id).await?;
    acls.allow(Read, Resource::Group(group)).await
}

/// As in Kafka, a producer id needs either IdempotentWrite on the cluster or Write on some topic.
async fn check_idempotent_write(acls: LazyAuthorizer<'_>) -> Result<(), Code> {
    let is_allowed = |authorizer: &Authorizer| {
        authorizer.may(IdempotentWrite, Resource::Cluster) || authorizer.may_on_some(Write, ResourceType::Topic)
    };
    is_allowed(&acls.unless_enough(is_allowed).await).then_some(()).ok_or(Code::ClusterAuthorizationFailed)
}

pub(in crate::kafka) async fn init_producer_id(
    context: &RequestContext,
    request: InitProducerIdRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<InitProducerIdResponse> {
    let producer = producer_of(request.producer_id, request.producer_epoch).filter(|producer| *producer != NO_PRODUCER);
    let allowed = match &request.transactional_id {
        Some(id) => check_transactional_id(acls, id).await,
        None => check_idempotent_write(acls).await,
    };
    let outcome = match &request.transactional_id {
        _ if allowed.is_err() => allowed.map(|()| NO_PRODUCER),
        _ if (request.producer_id == -1) != (request.producer_epoch == -1) => Err(Code::InvalidRequest),
        None => {
            let producer_id = ProducerIdAndEpoch::id_from_random(context.node().manifest.host().random());
            Ok(ProducerIdAndEpoch::new(producer_id, ProducerEpoch::ZERO))
        }
        Some(id) => {
            let action = TxnAction::Init(request.transaction_timeout_ms);
            let outcome = run_operation(context, TxnOperation { id, producer, action }).await;
            // The response has no room for a message, so the reason is logged.
            if let Err(error @ TransactionError::Full) = &outcome {
                tracing::warn!("refused a transactional producer: {error}");
            }
            outcome.map_err(|error| of_transaction(&error, context.version >= 4))
        }
    };
    let producer = outcome.unwrap_or(NO_PRODUCER);
    Ok(InitProducerIdResponse::default()
        .with_error_code(error_code(outcome.map(drop)))
        .with_producer_id(ProducerId(producer.producer_id))
        .with_producer_epoch(producer.epoch().to_wire()))
}

/// Adds all of the request's partitions to the transaction, or none of them.
pub(in crate::kafka) async fn add_partitions(
    context: &RequestContext,
    request: AddPartitionsToTxnRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<AddPartitionsToTxnResponse> {
    let topics = &request.v3_and_below_topics;
    let requested = Vec::from_iter(
        topics.iter().flat_map(|topic| topic.partitions.iter().map(|index| (topic.name.as_str(), *index))),
    );
    let allowed = check_transactional_id(acls, &request.v3_and_below_transactional_id).await;
    let authorizer = acls.for_topics(Write, &Vec::from_iter(topics.iter().map(|topic| by_name(&topic.name)))).await;
    let state = allowed.and(state_with_partitions(context, &requested).await);
    let check_partition = |topic: &str, index: i32| {
        let state = state.as_ref().map_err(|code| *code)?;
        allow(&authorizer, Write, Resource::Topic(topic)).and(find_partition(state, topic, index))
    };
    let partitions = allowed
        .and(requested.iter().map(|(topic, index)| check_partition(topic, *index)).collect::<Result<Vec<_>, _>>());
    let outcome = match partitions {
        Ok(partitions) => {
            let producer = producer_of(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
            let (id, action) = (&request.v3_and_below_transactional_id, TxnAction::add_partitions(partitions));
            let outcome = run_operation(context, TxnOperation { id, producer, action }).await;
            outcome.map(drop).map_err(|error| of_transaction(&error, context.version >= 2))
        }
        Err(_) => Err(Code::OperationNotAttempted),
    };
    let results = topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|index| {
            let code = error_code(check_partition(&topic.name, *index).and(outcome));
            AddPartitionsToTxnPartitionResult::default().with_partition_index(*index).with_partition_error_code(code)
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(partitions.collect())
    });
    Ok(AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect()))
}

pub(in crate::kafka) async fn add_offsets(
    context: &RequestContext,
    request: AddOffsetsToTxnRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<AddOffsetsToTxnResponse> {
    if let Err(code) = check_id_and_group(acls, &request.transactional_id, &request.group_id).await {
        return Ok(AddOffsetsToTxnResponse::default().with_error_code(code.code()));
    }
    let producer = producer_of(request.producer_id, request.producer_epoch);
    let action = TxnAction::AddGroup(request.group_id.to_string());
    let outcome = run_operation(context, TxnOperation { id: &request.transactional_id, producer, action }).await;
    if outcome.is_ok() {
        wake::expect_offsets(context, &request.transactional_id).await;
    }
    let code = error_code(outcome.map(drop).map_err(|error| of_transaction(&error, context.version >= 2)));
    Ok(AddOffsetsToTxnResponse::default().with_error_code(code))
}

pub(in crate::kafka) async fn txn_offset_commit(
    context: &RequestContext,
    request: TxnOffsetCommitRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<TxnOffsetCommitResponse> {
    let requested = Vec::from_iter(
        request
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| (topic.name.as_str(), partition))),
    );
    let partitions = Vec::from_iter(requested.iter().map(|(topic, partition)| (*topic, partition.partition_index)));
    let allowed = check_id_and_group(acls, &request.transactional_id, &request.group_id).await;
    let authorizer =
        acls.for_topics(Read, &Vec::from_iter(request.topics.iter().map(|topic| by_name(&topic.name)))).await;
    let state = allowed.and(state_with_partitions(context, &partitions).await);
    let offset = |topic: &str, partition: &TxnOffsetCommitRequestPartition| {
        let state = state.as_ref().map_err(|code| *code)?;
        allow(&authorizer, Read, Resource::Topic(topic))?;
        let found = find_partition(state, topic, partition.partition_index)?;
        let metadata = partition.committed_metadata.as_deref();
        checked_offset(found, partition.committed_offset, partition.committed_leader_epoch, metadata)
    };
    let retention = context.node().groups.options().offsets_retention;
    let commit = TxnOffsetCommit {
        group: request.group_id.to_string(),
        member: member_identity(&request.member_id, &request.group_instance_id, request.generation_id_or_member_epoch),
        offsets: requested.iter().flat_map(|(topic, partition)| offset(topic, partition)).collect(),
        retention_ms: retention.map(|retention| retention.as_millis().try_into().unwrap_or(i64::MAX)),
        joins: context.version >= 5,
    };
    let outcome = if request.group_id.is_empty() {
        Err(Code::InvalidGroupId)
    } else if commit.offsets.is_empty() {
        Ok(())
    } else {
        let producer = producer_of(request.producer_id, request.producer_epoch);
        let action = TxnAction::CommitOffsets(commit);
        let outcome = run_operation(context, TxnOperation { id: &request.transactional_id, producer, action }).await;
        outcome.map(drop).map_err(|error| match error {
            TransactionError::NotInTransaction if context.version >= 4 => Code::TransactionAbortable,
            error => of_transaction(&error, false),
        })
    };
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            let code = commit_code(offset(&topic.name, partition), outcome);
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code)
        });
        TxnOffsetCommitResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    Ok(TxnOffsetCommitResponse::default().with_topics(topics.collect()))
}

pub(in crate::kafka) async fn end_txn(
    context: &RequestContext,
    request: EndTxnRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<EndTxnResponse> {
    let producer = producer_of(request.producer_id, request.producer_epoch);
    let action = TxnAction::End(EndTxn { commits: request.committed, bumps_epoch: context.version >= 5 });
    let response = EndTxnResponse::default();
    if let Err(code) = check_transactional_id(acls, &request.transactional_id).await {
        return Ok(response.with_error_code(code.code()));
    }
    Ok(match run_operation(context, TxnOperation { id: &request.transactional_id, producer, action }).await {
        Ok(next) if context.version >= 5 => {
            response.with_producer_id(ProducerId(next.producer_id)).with_producer_epoch(next.epoch().to_wire())
        }
        Ok(_) => response,
        Err(error) => response.with_error_code(of_transaction(&error, context.version >= 2).code()),
    })
}
