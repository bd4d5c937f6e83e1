//! Fetching a group's offsets, which any node answers.

use std::collections::BTreeSet;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};
use siltlog_metadata::State;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::groups::TopicIdPartition;

use super::super::rights::allow;
use super::super::{Client, text, topic_name};
use super::offsets::find;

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
    rights: &Authorizer,
    asked: &OffsetFetchRequestGroup,
    needs_stable: bool,
    version: i16,
) -> Result<Vec<OffsetFetchResponseTopics>, Code> {
    let group = state.group(&asked.group_id);
    if let Some(roster) = group.map(|group| &group.membership).filter(|roster| roster.metadata.is_server_assigned)
        && version >= 9
        && (asked.member_id.is_some() || asked.member_epoch >= 0)
    {
        let member = roster.member(asked.member_id.as_deref().unwrap_or_default()).ok_or(Code::UnknownMemberId)?;
        if member.epoch != asked.member_epoch {
            return Err(if member.is_classic() { Code::IllegalGeneration } else { Code::StaleMemberEpoch });
        }
    }
    let partition = |index: i32, part: Option<TopicIdPartition>| {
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
