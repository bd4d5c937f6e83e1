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
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::{State, TopicIdPartition};
use siltlog_node::check_offset_fetch;

use crate::kafka::codes;
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{find_partition, text, topic_name};
use crate::kafka::rights::Head;
use crate::kafka::rights::allow;

pub(in crate::kafka) async fn offset_fetch(
    context: &RequestContext,
    request: OffsetFetchRequest,
    head: Head,
) -> Result<OffsetFetchResponse> {
    let (needs_stable, authorizer) = (request.require_stable, &head.authorizer);
    let fetch = |asked: &OffsetFetchRequestGroup| {
        let state = head.authorize(Code::CoordinatorLoadInProgress, Describe, Resource::Group(&asked.group_id))?;
        fetch(state, authorizer, asked, needs_stable, context.version)
    };
    if context.version >= 8 {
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
        Err(code) if context.version < 2 => (
            self::fetch(&State::default(), authorizer, &asked, false, context.version).unwrap_or_default(),
            code.code(),
        ),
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
    authorizer: &Authorizer,
    asked: &OffsetFetchRequestGroup,
    needs_stable: bool,
    version: i16,
) -> Result<Vec<OffsetFetchResponseTopics>, Code> {
    let group = state.group(&asked.group_id);
    if version >= 9 {
        check_offset_fetch(state, &asked.group_id, asked.member_id.as_deref(), asked.member_epoch)
            .map_err(|error| codes::of_group(&error))?;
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
        let topics = all.chunk_by(|a, b| a.topic_partition.topic == b.topic_partition.topic).filter_map(|offsets| {
            let partitions = offsets
                .iter()
                .map(|found| partition(found.topic_partition.partition as i32, Some(found.topic_partition)));
            let name = &state.topic(offsets[0].topic_partition.topic)?.name;
            authorizer.may(Describe, Resource::Topic(name)).then(|| topic(topic_name(name), partitions.collect()))
        });
        return Ok(topics.collect());
    };
    // Each may bring 4 KiB of metadata for four bytes.
    let mut seen = BTreeSet::new();
    let topics = topics.iter().map(|asked| {
        let indexes = asked.partition_indexes.iter().filter(|index| seen.insert((&asked.name, **index)));
        let allowed = allow(authorizer, Describe, Resource::Topic(&asked.name));
        let partitions = indexes.map(|index| match allowed {
            Ok(()) => partition(*index, find_partition(state, &asked.name, *index).ok()),
            Err(code) => partition(*index, None).with_error_code(code.code()),
        });
        topic(asked.name.clone(), partitions.collect())
    });
    Ok(topics.collect())
}
