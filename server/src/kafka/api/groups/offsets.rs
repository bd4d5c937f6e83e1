//! Committing, fetching and deleting a group's offsets, and deleting them all with the group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, GroupId, OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest,
    OffsetDeleteResponse, OffsetFetchRequest, OffsetFetchResponse, TopicName,
};
use siltlog_admin::AdminError;
use siltlog_groups::{Commit, GroupError};
use siltlog_manifest::state::State;
use siltlog_manifest::state::access::Operation::{Delete, Describe, Read};
use siltlog_manifest::state::access::{Resource, Rights};
use siltlog_manifest::state::groups::{Offset, Part};

use super::super::rights::allow;
use super::super::{Client, partition_index, text, topic_name};
use super::errand::Desk;
use super::members::identity;
use crate::kafka::codes::{self, Failure};

/// Kafka's `offset.metadata.max.bytes`, which counts Java's characters.
pub(in crate::kafka::api) const MAX_METADATA_BYTES: usize = 4096;

pub(in crate::kafka::api) fn find(state: &State, topic: &str, index: i32) -> Result<Part, Code> {
    let topic = state.topic_named(topic).filter(|topic| topic.partition(partition_index(index)).is_some());
    topic.map(|topic| Part { topic: topic.id, partition: partition_index(index) }).ok_or(Code::UnknownTopicOrPartition)
}

pub(in crate::kafka::api) fn number(outcome: Result<(), Code>) -> i16 {
    outcome.err().map_or(0, |code| code.code())
}

pub(in crate::kafka::api) fn checked_offset(
    part: Part,
    offset: i64,
    leader_epoch: i32,
    metadata: Option<&str>,
) -> Result<Offset, Code> {
    let metadata = metadata.unwrap_or_default();
    if metadata.encode_utf16().count() > MAX_METADATA_BYTES {
        return Err(Code::OffsetMetadataTooLarge);
    }
    Ok(Offset { part, offset, leader_epoch, metadata: metadata.into() })
}

/// That the committer is fenced matters more than that one offset's metadata is too long.
pub(in crate::kafka::api) fn commit_code(offset: Result<Offset, Code>, outcome: Result<(), Code>) -> i16 {
    number(match offset {
        Err(code @ Code::OffsetMetadataTooLarge) => outcome.and(Err(code)),
        offset => offset.and(outcome),
    })
}

/// The requests are one group's, each with its version.
pub(super) async fn offset_commit(
    desk: &Desk<'_>,
    requests: Vec<(OffsetCommitRequest, i16)>,
) -> Vec<OffsetCommitResponse> {
    let mut state = desk.check(Read, &requests[0].0.group_id).await.map(|()| desk.node.manifest.snapshot());
    let names = Vec::from_iter(requests.iter().flat_map(|(request, _)| &request.topics).map(|one| one.name.as_str()));
    let rights = desk.rights_on(Read, &names).await;
    let mut topics = requests.iter().flat_map(|(request, _)| &request.topics);
    let lacks = |state: &Arc<State>| {
        topics.any(|topic| topic.partitions.iter().any(|one| find(state, &topic.name, one.partition_index).is_err()))
    };
    if state.as_ref().is_ok_and(lacks) {
        state = desk.node.manifest.sync().await.map_err(GroupError::from);
    }
    let offset = |topic: &str, one: &OffsetCommitRequestPartition| {
        let state = state.as_ref().map_err(codes::of_group)?;
        let rights = rights.as_ref().map_err(codes::of_group)?;
        let part = allow(rights, Read, Resource::Topic(topic)).and(find(state, topic, one.partition_index))?;
        checked_offset(part, one.committed_offset, one.committed_leader_epoch, one.committed_metadata.as_deref())
    };
    // An older version cannot tell such a member that its epoch is stale.
    let is_too_old = |(request, version): &(OffsetCommitRequest, i16)| {
        let group = state.as_ref().ok().and_then(|state| state.group(&request.group_id));
        *version < 9
            && group.and_then(|group| group.roster.member(&request.member_id)).is_some_and(|one| !one.is_classic())
    };
    let commit = |asked @ (request, _): &(OffsetCommitRequest, i16)| {
        let all = request.topics.iter().flat_map(|topic| topic.partitions.iter().map(|one| offset(&topic.name, one)));
        Commit {
            by: identity(&request.member_id, &request.group_instance_id, request.generation_id_or_member_epoch),
            offsets: all.flatten().filter(|_| !is_too_old(asked)).collect(),
            retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
        }
    };
    let commits: Vec<_> = requests.iter().map(commit).collect();
    let outcomes = match state {
        Ok(_) => desk.node.groups.commit(&requests[0].0.group_id, &commits, desk.seen).await,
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

pub(in crate::kafka::api) async fn offset_fetch(
    client: &Client,
    request: OffsetFetchRequest,
    version: i16,
) -> Result<OffsetFetchResponse> {
    // A read from before its turn could miss a commit that was ahead of it on the connection, and was relayed.
    let head = client.node().manifest.sync().await.map_err(|_| Code::CoordinatorLoadInProgress);
    let (needs_stable, rights) = (request.require_stable, client.known_rights());
    let fetch = |asked: &OffsetFetchRequestGroup| {
        let state = head.clone()?;
        allow(&rights, Describe, Resource::Group(&asked.group_id))?;
        fetch(&state, &rights, asked, needs_stable, version)
    };
    if version >= 8 {
        let mut seen = BTreeSet::new();
        let groups = request.groups.iter().filter(|asked| seen.insert(&asked.group_id)).map(|asked| {
            let group = OffsetFetchResponseGroup::default().with_group_id(asked.group_id.clone());
            match fetch(asked) {
                Ok(topics) => group.with_topics(topics),
                Err(code) => group.with_error_code(code.code()),
            }
        });
        return Ok(OffsetFetchResponse::default().with_groups(groups.collect()));
    }
    let topics = request.topics.map(|topics| {
        let new = OffsetFetchRequestTopics::default;
        topics.into_iter().map(|one| new().with_name(one.name).with_partition_indexes(one.partition_indexes)).collect()
    });
    let asked = OffsetFetchRequestGroup::default().with_group_id(request.group_id).with_topics(topics);
    let (topics, code) = match fetch(&asked) {
        Ok(topics) => (topics, 0),
        // Version 1 has errors only for partitions.
        Err(code) if version < 2 => {
            (self::fetch(&State::default(), &rights, &asked, false, version).unwrap_or_default(), code.code())
        }
        Err(code) => return Ok(OffsetFetchResponse::default().with_error_code(code.code())),
    };
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|one| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_committed_offset(one.committed_offset)
                .with_committed_leader_epoch(one.committed_leader_epoch)
                .with_metadata(one.metadata)
                .with_error_code(if code == 0 { one.error_code } else { code })
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    Ok(OffsetFetchResponse::default().with_topics(topics.collect()))
}

fn fetch(
    state: &State,
    rights: &Rights,
    asked: &OffsetFetchRequestGroup,
    needs_stable: bool,
    version: i16,
) -> Result<Vec<OffsetFetchResponseTopics>, Code> {
    let group = state.group(&asked.group_id);
    if let Some(roster) = group.map(|group| &group.roster).filter(|roster| roster.charter.is_server_assigned)
        && version >= 9
        && (asked.member_id.is_some() || asked.member_epoch >= 0)
    {
        let member = roster.member(asked.member_id.as_deref().unwrap_or_default()).ok_or(Code::UnknownMemberId)?;
        if member.epoch != asked.member_epoch {
            return Err(if member.is_classic() { Code::IllegalGeneration } else { Code::StaleMemberEpoch });
        }
    }
    let partition = |index: i32, part: Option<Part>| {
        let is_unstable = needs_stable && part.is_some_and(|part| state.is_unstable(&asked.group_id, part));
        let found = part.filter(|_| !is_unstable).and_then(|part| Some(&group?.position(part)?.committed));
        OffsetFetchResponsePartitions::default()
            .with_error_code(if is_unstable { Code::UnstableOffsetCommit.code() } else { 0 })
            .with_partition_index(index)
            .with_committed_offset(found.map_or(-1, |found| found.offset))
            .with_committed_leader_epoch(found.filter(|_| version >= 5).map_or(-1, |found| found.leader_epoch))
            .with_metadata(Some(text(found.map_or("", |found| &found.metadata))))
    };
    let topic =
        |name: TopicName, partitions| OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions);
    let Some(topics) = &asked.topics else {
        let all = group.iter().flat_map(|group| group.positions()).filter(|position| position.offset().is_some());
        let all = Vec::from_iter(all.map(|position| &position.committed));
        let topics = all.chunk_by(|a, b| a.part.topic == b.part.topic).filter_map(|offsets| {
            let partitions = offsets.iter().map(|found| partition(found.part.partition as i32, Some(found.part)));
            let name = &state.topic(offsets[0].part.topic)?.name;
            rights.may(Describe, Resource::Topic(name)).then(|| topic(topic_name(name), partitions.collect()))
        });
        return Ok(topics.collect());
    };
    // Each may bring 4 KiB of metadata for four bytes.
    let mut seen = BTreeSet::new();
    let topics = topics.iter().map(|asked| {
        let indexes = asked.partition_indexes.iter().filter(|index| seen.insert((&asked.name, **index)));
        let allowed = allow(rights, Describe, Resource::Topic(&asked.name));
        let partitions = indexes.map(|index| match allowed {
            Ok(()) => partition(*index, find(state, &asked.name, *index).ok()),
            Err(code) => partition(*index, None).with_error_code(code.code()),
        });
        topic(asked.name.clone(), partitions.collect())
    });
    Ok(topics.collect())
}

/// A client that hears of the store's trouble in the coordinator's terms tries again.
fn of_admin(error: AdminError) -> Code {
    match error {
        AdminError::Unavailable(_) | AdminError::OutcomeUnknown(_) => Code::CoordinatorNotAvailable,
        error => Failure::from(error).code,
    }
}

pub(super) async fn offset_delete(desk: &Desk<'_>, request: OffsetDeleteRequest, _: i16) -> OffsetDeleteResponse {
    let deleting = async {
        desk.check(Delete, &request.group_id).await.map_err(|error| codes::of_group(&error))?;
        let rights = desk.rights_on(Read, &Vec::from_iter(request.topics.iter().map(|one| one.name.as_str()))).await;
        let rights = rights.map_err(|error| codes::of_group(&error))?;
        let state = desk.node.manifest.sync().await.map_err(|_| Code::CoordinatorNotAvailable)?;
        if request.group_id.is_empty() {
            return Err(Code::InvalidGroupId);
        }
        let roster = &state.group(&request.group_id).ok_or(Code::GroupIdNotFound)?.roster;
        if !roster.is_empty() && roster.charter.protocol_type != "consumer" {
            return Err(Code::NonEmptyGroup);
        }
        let (mut doomed, mut topics) = (Vec::new(), Vec::new());
        for topic in &request.topics {
            let is_read = state.topic_named(&topic.name).is_some_and(|topic| roster.may_read(topic));
            let partitions = topic.partitions.iter().map(|one| {
                let part = allow(&rights, Read, Resource::Topic(&topic.name)).and(find(
                    &state,
                    &topic.name,
                    one.partition_index,
                ));
                let part = part.and_then(|part| if is_read { Err(Code::GroupSubscribedToTopic) } else { Ok(part) });
                let code = number(part.map(|part| doomed.push(part)));
                OffsetDeleteResponsePartition::default().with_partition_index(one.partition_index).with_error_code(code)
            });
            topics.push(
                OffsetDeleteResponseTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(partitions.collect()),
            );
        }
        desk.node.admin.delete_offsets(&request.group_id, doomed).await.map_err(of_admin).map(|()| topics)
    };
    match deleting.await {
        Ok(topics) => OffsetDeleteResponse::default().with_topics(topics),
        Err(code) => OffsetDeleteResponse::default().with_error_code(code.code()),
    }
}

pub(super) async fn delete_groups(desk: &Desk<'_>, request: DeleteGroupsRequest, _: i16) -> DeleteGroupsResponse {
    let delete = async |group: GroupId| {
        let outcome = match desk.check(Delete, &group).await {
            Ok(()) => desk.node.admin.delete_group(&group, false).await.map_err(of_admin),
            Err(error) => Err(codes::of_group(&error)),
        };
        DeletableGroupResult::default().with_group_id(group).with_error_code(number(outcome))
    };
    let mut deletions = Vec::new();
    BTreeSet::from_iter(request.groups_names).into_iter().for_each(|group| deletions.push(delete(group)));
    DeleteGroupsResponse::default().with_results(join_all(deletions).await)
}
