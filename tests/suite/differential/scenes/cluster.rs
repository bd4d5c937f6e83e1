//! Questions about the cluster and its topics.

use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use siltlog_rig::wait_until;
use uuid::Uuid;

use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use super::admin::new_name;
use crate::wire::{self, text};

pub fn step(stage: &mut Stage<'_>) -> Played {
    match stage.dice.within(0..13) {
        0..5 => ask_for_metadata(stage),
        5..7 => stage.ask(describe_topic_partitions).map(drop),
        7..9 => stage.ask(find_coordinator).map(drop),
        9 => stage.ask(describe_log_dirs).map(drop),
        10 => stage.ask(describe_cluster).map(drop),
        _ => stage.ask(api_versions).map(drop),
    }
}

fn ask_for_metadata(stage: &mut Stage<'_>) -> Played {
    let (request, answer) = stage.ask(metadata)?;
    let is_new = |topic: &&metadata_response::MetadataResponseTopic| [3, 5].contains(&topic.error_code);
    let new = Vec::from_iter(answer.topics.iter().filter(is_new).filter_map(|topic| topic.name.clone()));
    if !request.allow_auto_topic_creation || new.is_empty() {
        return Ok(());
    }
    // Kafka creates them after it has answered.
    for name in &new {
        let request = wire::metadata(name).with_allow_auto_topic_creation(false);
        wait_until("Kafka has the topic", || stage.pair.asides[0].call(&request, 12).topics[0].error_code == 0);
    }
    stage.settle()
}

fn metadata(d: &Draw<'_>) -> MetadataRequest {
    let are_by_id = d.is_in(10..) && d.one_in(3);
    // Kafka keeps to itself that it could not create a name which collides. And the missing topic must stay so.
    let is_plain = |name: &TopicName| !name.ends_with('g') && !name.ends_with("missing") || are_by_id;
    let names = d.some(3, || if d.one_in(6) { new_name(d) } else { d.topic() });
    let may_create = d.is_in(..4) || d.flip();
    let topics = names.into_iter().filter(|name| is_plain(name) || !may_create).map(|name| {
        let is_by_id = d.is_in(10..) && d.mostly(are_by_id, &[!are_by_id]);
        let topic_id = if is_by_id { d.id_of(&name) } else { Uuid::nil() };
        let name = if is_by_id { d.pick(&[None, Some(TopicName::default())]) } else { Some(name) };
        new!(d, MetadataRequestTopic { name: name, topic_id: topic_id })
    });
    new!(d, MetadataRequest {
        topics: d.mostly(Some(topics.collect()), &[d.is_in(..1).then(Vec::new), Some(Vec::new())]),
        allow_auto_topic_creation: may_create,
        include_cluster_authorized_operations[8..=10]: d.flip(),
        include_topic_authorized_operations[8..]: d.flip(),
    })
}

fn describe_topic_partitions(d: &Draw<'_>) -> DescribeTopicPartitionsRequest {
    // A page of all topics would count Kafka's own.
    if d.one_in(6) {
        return DescribeTopicPartitionsRequest::default();
    }
    let names = d.some(4, || d.topic());
    let from = d.mostly(d.pick(&names), &[d.topic()]);
    new!(
        d,
        DescribeTopicPartitionsRequest {
            topics: names.into_iter().map(|name| new!(d, TopicRequest { name: name })).collect(),
            response_partition_limit: d.mostly(d.pick(&[1, 2, 3, 4, 2000]), &[0, -1, i32::MAX]),
            cursor: d.flip().then(|| new!(d, Cursor { partition_index: d.partition(&from), topic_name: from })),
        }
    )
}

fn find_coordinator(d: &Draw<'_>) -> FindCoordinatorRequest {
    let key = || d.mostly(d.own(d.pick(&["g", "h"])), &[text("")]);
    new!(d, FindCoordinatorRequest {
        key[..4]: key(),
        key_type[1..]: if d.one_in(6) { d.pick(&[2, 9, -1]) } else { d.within(0..2) },
        coordinator_keys[4..]: d.mostly(d.some(3, key), &[Vec::new()]),
    })
}

pub fn describe_log_dirs(d: &Draw<'_>) -> DescribeLogDirsRequest {
    let topics =
        d.spread(|_, index| index, |name, all| new!(d, DescribableLogDirTopic { topic: name, partitions: all }));
    new!(d, DescribeLogDirsRequest { topics: d.pick(&[None, Some(Vec::new()), Some(topics.clone()), Some(topics)]) })
}

fn describe_cluster(d: &Draw<'_>) -> DescribeClusterRequest {
    new!(d, DescribeClusterRequest {
        include_cluster_authorized_operations: d.flip(),
        endpoint_type[1..]: d.pick(&[1, 1, 1, 2, 0, 3]),
        include_fenced_brokers[2..]: d.flip(),
    })
}

fn api_versions(d: &Draw<'_>) -> ApiVersionsRequest {
    let word =
        || text(if d.one_in(5) { d.pick(&["", "two words", "-a", "a.", "a_b"]) } else { d.pick(&["a", "B-1.0"]) });
    new!(d, ApiVersionsRequest { client_software_name[3..]: word(), client_software_version[3..]: word() })
}
