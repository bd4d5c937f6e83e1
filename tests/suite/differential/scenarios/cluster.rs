//! Generates the requests that describe the cluster and its topics.

use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use siltlog_rig::wait_until;
use uuid::Uuid;

use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use super::admin::new_name;
use crate::wire::{self, text};

/// Sends one random request about the cluster.
pub fn step(harness: &mut Harness<'_>) -> ScenarioResult {
    match harness.rng.in_range(0..13) {
        0..5 => call_metadata(harness),
        5..7 => harness.call(describe_topic_partitions).map(drop),
        7..9 => harness.call(find_coordinator).map(drop),
        9 => harness.call(describe_log_dirs).map(drop),
        10 => harness.call(describe_cluster).map(drop),
        _ => harness.call(api_versions).map(drop),
    }
}

fn call_metadata(harness: &mut Harness<'_>) -> ScenarioResult {
    let (request, response) = harness.call(metadata)?;
    let is_new = |topic: &&metadata_response::MetadataResponseTopic| [3, 5].contains(&topic.error_code);
    let new = Vec::from_iter(response.topics.iter().filter(is_new).filter_map(|topic| topic.name.clone()));
    if !request.allow_auto_topic_creation || new.is_empty() {
        return Ok(());
    }
    // Kafka auto-creates topics only after it has responded.
    for name in &new {
        let request = wire::metadata(name).with_allow_auto_topic_creation(false);
        wait_until("Kafka has the topic", || harness.brokers.control[0].call(&request, 12).topics[0].error_code == 0);
    }
    harness.await_topics()
}

fn metadata(g: &Generator<'_>) -> MetadataRequest {
    let are_by_id = g.version_in(10..) && g.one_in(3);
    // Kafka does not report that it could not auto-create a topic whose name collides with another. And the topic
    // `missing` must stay missing.
    let is_safe_to_create = |name: &TopicName| !name.ends_with('g') && !name.ends_with("missing") || are_by_id;
    let names = g.distinct_or_repeated(3, || if g.one_in(6) { new_name(g) } else { g.topic() });
    let may_create = g.version_in(..4) || g.coin_flip();
    let topics = names.into_iter().filter(|name| is_safe_to_create(name) || !may_create).map(|name| {
        let is_by_id = g.version_in(10..) && g.usually(are_by_id, &[!are_by_id]);
        let topic_id = if is_by_id { g.id_of(&name) } else { Uuid::nil() };
        let name = if is_by_id { g.pick(&[None, Some(TopicName::default())]) } else { Some(name) };
        message!(g, MetadataRequestTopic { name: name, topic_id: topic_id })
    });
    message!(g, MetadataRequest {
        topics: g.usually(Some(topics.collect()), &[g.version_in(..1).then(Vec::new), Some(Vec::new())]),
        allow_auto_topic_creation: may_create,
        include_cluster_authorized_operations[8..=10]: g.coin_flip(),
        include_topic_authorized_operations[8..]: g.coin_flip(),
    })
}

fn describe_topic_partitions(g: &Generator<'_>) -> DescribeTopicPartitionsRequest {
    // A page of a listing of all topics would count Kafka's internal topics, so that listing is never paged.
    if g.one_in(6) {
        return DescribeTopicPartitionsRequest::default();
    }
    let names = g.distinct_or_repeated(4, || g.topic());
    let from = g.usually(g.pick(&names), &[g.topic()]);
    message!(
        g,
        DescribeTopicPartitionsRequest {
            topics: names.into_iter().map(|name| message!(g, TopicRequest { name: name })).collect(),
            response_partition_limit: g.usually(g.pick(&[1, 2, 3, 4, 2000]), &[0, -1, i32::MAX]),
            cursor: g
                .coin_flip()
                .then(|| message!(g, Cursor { partition_index: g.partition(&from), topic_name: from })),
        }
    )
}

fn find_coordinator(g: &Generator<'_>) -> FindCoordinatorRequest {
    let key = || g.usually(g.prefixed(g.pick(&["g", "h"])), &[text("")]);
    message!(g, FindCoordinatorRequest {
        key[..4]: key(),
        key_type[1..]: if g.one_in(6) { g.pick(&[2, 9, -1]) } else { g.in_range(0..2) },
        coordinator_keys[4..]: g.usually(g.distinct_or_repeated(3, key), &[Vec::new()]),
    })
}

pub fn describe_log_dirs(g: &Generator<'_>) -> DescribeLogDirsRequest {
    let topics = g.topics_with_partitions(
        |_, index| index,
        |name, partitions| message!(g, DescribableLogDirTopic { topic: name, partitions: partitions }),
    );
    message!(
        g,
        DescribeLogDirsRequest { topics: g.pick(&[None, Some(Vec::new()), Some(topics.clone()), Some(topics)]) }
    )
}

fn describe_cluster(g: &Generator<'_>) -> DescribeClusterRequest {
    message!(g, DescribeClusterRequest {
        include_cluster_authorized_operations: g.coin_flip(),
        endpoint_type[1..]: g.pick(&[1, 1, 1, 2, 0, 3]),
        include_fenced_brokers[2..]: g.coin_flip(),
    })
}

fn api_versions(g: &Generator<'_>) -> ApiVersionsRequest {
    let word =
        || text(if g.one_in(5) { g.pick(&["", "two words", "-a", "a.", "a_b"]) } else { g.pick(&["a", "B-1.0"]) });
    message!(g, ApiVersionsRequest { client_software_name[3..]: word(), client_software_version[3..]: word() })
}
