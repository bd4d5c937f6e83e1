//! The two group APIs that a consumer calls even when it assigns its own partitions.

use anyhow::Result;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    FindCoordinatorRequest, FindCoordinatorResponse, OffsetFetchRequest, OffsetFetchResponse,
};

use super::Client;

const NO_OFFSET: i64 = -1;

/// Names this node. A client that goes on to join a group then fails at once, as JoinGroup is not advertised;
/// "no coordinator" would have it try for ever.
pub(super) async fn find_coordinator(
    client: &Client,
    request: FindCoordinatorRequest,
    version: i16,
) -> Result<FindCoordinatorResponse> {
    let brokers = client.brokers();
    let (id, node) = brokers.nearest();
    let (host, port) = (node.host.clone(), node.port);
    let response = FindCoordinatorResponse::default();
    if version < 4 {
        return Ok(response.with_node_id(id).with_host(host).with_port(port).with_error_message(None));
    }
    let this = Coordinator::default().with_node_id(id).with_host(host).with_port(port).with_error_message(None);
    Ok(response.with_coordinators(request.coordinator_keys.into_iter().map(|key| this.clone().with_key(key)).collect()))
}

/// No group can commit, so none has an offset, and its consumers start where `auto.offset.reset` says. Without this
/// API librdkafka crashes when it is assigned a partition with no offset.
pub(super) async fn offset_fetch(_: &Client, request: OffsetFetchRequest, version: i16) -> Result<OffsetFetchResponse> {
    if version < 8 {
        let none = |index| {
            OffsetFetchResponsePartition::default().with_partition_index(index).with_committed_offset(NO_OFFSET)
        };
        let topics = request.topics.into_iter().flatten().map(|topic| {
            OffsetFetchResponseTopic::default()
                .with_name(topic.name)
                .with_partitions(topic.partition_indexes.into_iter().map(none).collect())
        });
        return Ok(OffsetFetchResponse::default().with_topics(topics.collect()));
    }
    let none =
        |index| OffsetFetchResponsePartitions::default().with_partition_index(index).with_committed_offset(NO_OFFSET);
    let groups = request.groups.into_iter().map(|group| {
        let topics = group.topics.into_iter().flatten().map(|topic| {
            OffsetFetchResponseTopics::default()
                .with_name(topic.name)
                .with_partitions(topic.partition_indexes.into_iter().map(none).collect())
        });
        OffsetFetchResponseGroup::default().with_group_id(group.group_id).with_topics(topics.collect())
    });
    Ok(OffsetFetchResponse::default().with_groups(groups.collect()))
}
