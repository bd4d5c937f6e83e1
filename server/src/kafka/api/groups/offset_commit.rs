//! Committing a group's offsets.

use std::sync::Arc;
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

pub(in crate::kafka::api) fn checked_offset(
    part: TopicIdPartition,
    offset: i64,
    leader_epoch: i32,
    metadata: Option<&str>,
) -> Result<OffsetAndMetadata, Code> {
    let metadata = metadata.unwrap_or_default();
    if metadata.encode_utf16().count() > MAX_METADATA_BYTES {
        return Err(Code::OffsetMetadataTooLarge);
    }
    Ok(OffsetAndMetadata { topic_partition: part, offset, leader_epoch, metadata: metadata.into() })
}

/// That the committer is fenced matters more than that one offset's metadata is too long.
pub(in crate::kafka::api) fn commit_code(offset: Result<OffsetAndMetadata, Code>, outcome: Result<(), Code>) -> i16 {
    error_code(match offset {
        Err(code @ Code::OffsetMetadataTooLarge) => outcome.and(Err(code)),
        offset => offset.and(outcome),
    })
}

/// The requests are one group's, each with its version.
pub(in crate::kafka) async fn offset_commit(
    context: &CoordinatorContext<'_>,
    requests: Vec<(OffsetCommitRequest, i16)>,
) -> Vec<OffsetCommitResponse> {
    let mut state = context.check(Read, &requests[0].0.group_id).await.map(|()| context.node.manifest.snapshot());
    let names = Vec::from_iter(requests.iter().flat_map(|(request, _)| &request.topics).map(|one| one.name.as_str()));
    let authorizer = context.for_topics(Read, &names).await;
    let mut topics = requests.iter().flat_map(|(request, _)| &request.topics);
    let lacks = |state: &Arc<State>| {
        topics.any(|topic| {
            topic.partitions.iter().any(|one| find_partition(state, &topic.name, one.partition_index).is_err())
        })
    };
    if state.as_ref().is_ok_and(lacks) {
        state = context.node.manifest.sync().await.map_err(GroupError::from);
    }
    let offset = |topic: &str, one: &OffsetCommitRequestPartition| {
        let state = state.as_ref().map_err(codes::of_group)?;
        let authorizer = authorizer.as_ref().map_err(codes::of_group)?;
        let part =
            allow(authorizer, Read, Resource::Topic(topic)).and(find_partition(state, topic, one.partition_index))?;
        checked_offset(part, one.committed_offset, one.committed_leader_epoch, one.committed_metadata.as_deref())
    };
    // An older version cannot tell such a member that its epoch is stale.
    let is_too_old = |(request, version): &(OffsetCommitRequest, i16)| {
        let group = state.as_ref().ok().and_then(|state| state.group(&request.group_id));
        *version < 9
            && group.and_then(|group| group.membership.member(&request.member_id)).is_some_and(|one| !one.is_classic())
    };
    let commit = |asked @ (request, _): &(OffsetCommitRequest, i16)| {
        let all = request.topics.iter().flat_map(|topic| topic.partitions.iter().map(|one| offset(&topic.name, one)));
        CommitOffsets {
            identity: member_identity(
                &request.member_id,
                &request.group_instance_id,
                request.generation_id_or_member_epoch,
            ),
            offsets: all.flatten().filter(|_| !is_too_old(asked)).collect(),
            retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
        }
    };
    let commits: Vec<_> = requests.iter().map(commit).collect();
    let outcomes = match state {
        Ok(_) => context.node.groups.commit_offsets(&requests[0].0.group_id, &commits, context.seen).await,
        Err(_) => vec![Ok(()); commits.len()],
    };
    let respond = |(asked @ (request, version), outcome): (&(OffsetCommitRequest, i16), Result<(), GroupError>)| {
        let outcome = outcome.map_err(|error| match error {
            GroupError::NoSuchGroup(_) if *version < 9 => Code::IllegalGeneration,
            GroupError::StoreFull => Code::InvalidCommitOffsetSize,
            error => codes::of_group(&error),
        });
        let outcome = if is_too_old(asked) { Err(Code::UnsupportedVersion) } else { outcome };
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|one| {
                let code = commit_code(offset(&topic.name, one), outcome);
                OffsetCommitResponsePartition::default().with_partition_index(one.partition_index).with_error_code(code)
            });
            OffsetCommitResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    };
    requests.iter().zip(outcomes).map(respond).collect()
}
