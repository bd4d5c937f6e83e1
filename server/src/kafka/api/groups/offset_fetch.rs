//! OffsetFetch, which any node answers from the head.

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
use crate::kafka::rights::{Head, allow};

pub(in crate::kafka) async fn offset_fetch(
    context: &RequestContext,
    request: OffsetFetchRequest,
    head: Head,
) -> Result<OffsetFetchResponse> {
    let (require_stable, authorizer) = (request.require_stable, &head.authorizer);
    let fetch = |requested: &OffsetFetchRequestGroup| {
        let state = head.authorize(Code::CoordinatorLoadInProgress, Describe, Resource::Group(&requested.group_id))?;
        fetch_group(state, authorizer, requested, require_stable, context.version)
    };
    if context.version >= 8 {
        let mut seen = BTreeSet::new();
        let groups = request.groups.iter().filter(|requested| seen.insert(&requested.group_id)).map(|requested| {
            let group = OffsetFetchResponseGroup::default().with_group_id(requested.group_id.clone());
            match fetch(requested) {
                Ok(topics) => group.with_topics(topics),
                Err(code) => group.with_error_code(code.code()),
            }
        });
        return Ok(OffsetFetchResponse::default().with_groups(groups.collect()));
    }
    // Earlier versions ask about one group. The request is converted to the newer form, and the response back.
    let topics = request.topics.map(|topics| {
        let new = OffsetFetchRequestTopics::default;
        topics
            .into_iter()
            .map(|topic| new().with_name(topic.name).with_partition_indexes(topic.partition_indexes))
            .collect()
    });
    let requested = OffsetFetchRequestGroup::default().with_group_id(request.group_id).with_topics(topics);
    let (topics, code) = match fetch(&requested) {
        Ok(topics) => (topics, 0),
        // Version 1 has error codes only for partitions, so the response lists them all, as an empty state would.
        Err(code) if context.version < 2 => (
            fetch_group(&State::default(), authorizer, &requested, false, context.version).unwrap_or_default(),
            code.code(),
        ),
        Err(code) => return Ok(OffsetFetchResponse::default().with_error_code(code.code())),
    };
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_metadata(partition.metadata)
                .with_error_code(if code == 0 { partition.error_code } else { code })
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    Ok(OffsetFetchResponse::default().with_topics(topics.collect()))
}

/// Returns one group's offsets for the requested partitions. If no topics are named, it returns those of every topic
/// that the client may describe.
fn fetch_group(
    state: &State,
    authorizer: &Authorizer,
    requested: &OffsetFetchRequestGroup,
    require_stable: bool,
    version: i16,
) -> Result<Vec<OffsetFetchResponseTopics>, Code> {
    let group = state.group(&requested.group_id);
    if version >= 9 {
        check_offset_fetch(state, &requested.group_id, requested.member_id.as_deref(), requested.member_epoch)
            .map_err(|error| codes::of_group(&error))?;
    }
    let partition = |index: i32, topic_partition: Option<TopicIdPartition>| {
        let is_unstable = require_stable
            && topic_partition.is_some_and(|topic_partition| state.is_unstable(&requested.group_id, topic_partition));
        let found = topic_partition
            .filter(|_| !is_unstable)
            .and_then(|topic_partition| Some(&group?.position(topic_partition)?.committed));
        OffsetFetchResponsePartitions::default()
            .with_error_code(if is_unstable { Code::UnstableOffsetCommit.code() } else { 0 })
            .with_partition_index(index)
            .with_committed_offset(found.map_or(-1, |found| found.offset))
            .with_committed_leader_epoch(found.filter(|_| version >= 5).map_or(-1, |found| found.leader_epoch))
            .with_metadata(Some(text(found.map_or("", |found| &found.metadata))))
    };
    let topic =
        |name: TopicName, partitions| OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions);
    let Some(topics) = &requested.topics else {
        let committed = group.iter().flat_map(|group| group.positions()).filter(|position| position.offset().is_some());
        let committed = Vec::from_iter(committed.map(|position| &position.committed));
        let topics =
            committed.chunk_by(|a, b| a.topic_partition.topic == b.topic_partition.topic).filter_map(|offsets| {
                let partitions = offsets
                    .iter()
                    .map(|found| partition(found.topic_partition.partition as i32, Some(found.topic_partition)));
                let name = &state.topic(offsets[0].topic_partition.topic)?.name;
                authorizer.may(Describe, Resource::Topic(name)).then(|| topic(topic_name(name), partitions.collect()))
            });
        return Ok(topics.collect());
    };
    // A partition is answered only once, since each four bytes of the request could otherwise bring 4 KiB of metadata.
    let mut seen = BTreeSet::new();
    let topics = topics.iter().map(|requested| {
        let indexes = requested.partition_indexes.iter().filter(|index| seen.insert((&requested.name, **index)));
        let allowed = allow(authorizer, Describe, Resource::Topic(&requested.name));
        let partitions = indexes.map(|index| match allowed {
            Ok(()) => partition(*index, find_partition(state, &requested.name, *index).ok()),
            Err(code) => partition(*index, None).with_error_code(code.code()),
        });
        topic(requested.name.clone(), partitions.collect())
    });
    Ok(topics.collect())
}
