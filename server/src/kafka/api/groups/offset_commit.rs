//! OffsetCommit, and the checks on an offset that TxnOffsetCommit shares with it.

use std::time::Duration;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use siltlog_groups::{CommitOffsets, GroupError};
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Resource;
use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::{State, TopicIdPartition};

use crate::kafka::codes;
use crate::kafka::convert::{error_code, find_partition, member_identity};
use crate::kafka::coordinator::CoordinatorContext;
use crate::kafka::rights::allow;

/// Kafka's `offset.metadata.max.bytes`, which counts Java's characters.
pub(in crate::kafka::api) const MAX_METADATA_BYTES: usize = 4096;

/// Builds the offset to commit, unless its metadata is too long.
pub(in crate::kafka::api) fn checked_offset(
    topic_partition: TopicIdPartition,
    offset: i64,
    leader_epoch: i32,
    metadata: Option<&str>,
) -> Result<OffsetAndMetadata, Code> {
    let metadata = metadata.unwrap_or_default();
    if metadata.encode_utf16().count() > MAX_METADATA_BYTES {
        return Err(Code::OffsetMetadataTooLarge);
    }
    Ok(OffsetAndMetadata { topic_partition, offset, leader_epoch, metadata: metadata.into() })
}

/// The code for one partition, from the check of its offset and the outcome of the whole commit. An error of the
/// commit, such as a fenced member, is reported ahead of metadata that is too long.
pub(in crate::kafka::api) fn commit_code(offset: Result<OffsetAndMetadata, Code>, outcome: Result<(), Code>) -> i16 {
    error_code(match offset {
        Err(code @ Code::OffsetMetadataTooLarge) => outcome.and(Err(code)),
        offset => offset.and(outcome),
    })
}

/// Commits the offsets of several requests together. They are all for one group, and each comes with its version.
pub(in crate::kafka) async fn offset_commit(
    context: &CoordinatorContext<'_>,
    requests: Vec<(OffsetCommitRequest, i16)>,
) -> Vec<OffsetCommitResponse> {
    let allowed = context.check(Read, &requests[0].0.group_id).await;
    let topics = Vec::from_iter(requests.iter().flat_map(|(request, _)| &request.topics));
    let authorizer = context.for_topics(Read, &Vec::from_iter(topics.iter().map(|topic| topic.name.as_str()))).await;
    let has_all_partitions = |state: &State| {
        topics.iter().all(|topic| {
            topic
                .partitions
                .iter()
                .all(|partition| find_partition(state, &topic.name, partition.partition_index).is_ok())
        })
    };
    let state = match allowed {
        Ok(()) => context.node.state_or_head(has_all_partitions).await.map_err(GroupError::from),
        Err(error) => Err(error),
    };
    let offset = |topic: &str, partition: &OffsetCommitRequestPartition| {
        let state = state.as_ref().map_err(codes::of_group)?;
        let authorizer = authorizer.as_ref().map_err(codes::of_group)?;
        allow(authorizer, Read, Resource::Topic(topic))?;
        let found = find_partition(state, topic, partition.partition_index)?;
        let metadata = partition.committed_metadata.as_deref();
        checked_offset(found, partition.committed_offset, partition.committed_leader_epoch, metadata)
    };
    // A member that uses KIP-848 needs version 9, because an older one cannot tell it that its epoch is stale.
    let is_version_too_old = |(request, version): &(OffsetCommitRequest, i16)| {
        let group = state.as_ref().ok().and_then(|state| state.group(&request.group_id));
        *version < 9
            && group
                .and_then(|group| group.membership.member(&request.member_id))
                .is_some_and(|member| !member.is_classic())
    };
    let commit = |versioned @ (request, _): &(OffsetCommitRequest, i16)| {
        let offsets = request
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| offset(&topic.name, partition)));
        CommitOffsets {
            identity: member_identity(
                &request.member_id,
                &request.group_instance_id,
                request.generation_id_or_member_epoch,
            ),
            offsets: offsets.flatten().filter(|_| !is_version_too_old(versioned)).collect(),
            retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
        }
    };
    let commits: Vec<_> = requests.iter().map(commit).collect();
    let outcomes = match state {
        Ok(_) => {
            context
                .node
                .groups
                .commit_offsets(&requests[0].0.group_id, &commits, context.next_slot_before_arrival)
                .await
        }
        // Each partition reports the error, through `offset`.
        Err(_) => vec![Ok(()); commits.len()],
    };
    let respond = |(versioned @ (request, version), outcome): (&(OffsetCommitRequest, i16), Result<(), GroupError>)| {
        let outcome = outcome.map_err(|error| match error {
            GroupError::NoSuchGroup(_) if *version < 9 => Code::IllegalGeneration,
            GroupError::StoreFull => Code::InvalidCommitOffsetSize,
            error => codes::of_group(&error),
        });
        let outcome = if is_version_too_old(versioned) { Err(Code::UnsupportedVersion) } else { outcome };
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|partition| {
                let code = commit_code(offset(&topic.name, partition), outcome);
                OffsetCommitResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(code)
            });
            OffsetCommitResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    };
    requests.iter().zip(outcomes).map(respond).collect()
}
