//! Generates the requests that apply to a group of either protocol: those for its offsets, its description and its
//! deletion.

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use crate::wire::text;

/// The member that a request claims to come from, in Kafka's ids.
#[derive(Clone, PartialEq)]
pub struct Sender {
    pub id: String,
    pub instance: Option<StrBytes>,
    /// The generation id, or the member epoch under KIP-848.
    pub generation: i32,
}

impl Sender {
    /// A consumer that is not a member of the group.
    pub const NON_MEMBER: Self = Self { id: String::new(), instance: None, generation: -1 };

    /// Usually picks one of `members`. Occasionally its member id, instance id or generation is wrong.
    pub fn pick_from(g: &Generator<'_>, members: &[Self]) -> Self {
        let member = if members.is_empty() || g.one_in(8) { Self::NON_MEMBER } else { g.pick(members) };
        Self {
            id: g.usually(member.id, &["stranger".into(), String::new()]),
            instance: g.usually(member.instance, &[None, Some(text("i1")), Some(text("unknown"))]),
            generation: g
                .usually(member.generation, &[member.generation - 1, member.generation - 1, member.generation + 1, -1]),
        }
    }
}

/// Returns a group id, which is usually that of the scenario's group.
pub fn group(g: &Generator<'_>) -> GroupId {
    if g.one_in(16) { g.pick(&[g.prefixed("other"), g.prefixed("other"), text("")]) } else { g.prefixed("g") }.into()
}

/// Sends one random request that commits or fetches offsets, or lists or describes groups.
pub fn step(harness: &mut Harness<'_>, members: &[Sender]) -> ScenarioResult {
    match harness.rng.in_range(0..17) {
        0..6 => harness.call(|g| offset_commit(g, members)).map(drop),
        6..11 => harness.call(|g| offset_fetch(g, members)).map(drop),
        11..13 => harness.call(list_groups).map(drop),
        13..15 => harness.call(describe_groups).map(drop),
        _ => harness.call(consumer_group_describe).map(drop),
    }
}

/// Returns a generator of the metadata for each offset in a commit. The metadata stays within the size limit until one
/// offset is for a partition that exists. Otherwise Kafka would create a group although it stored no offset.
pub fn metadata<'a>(g: &'a Generator<'_>) -> impl FnMut(&str, i32) -> Option<StrBytes> + 'a {
    let mut has_group = false;
    move |topic, index| {
        let (letter, count) = g.usually(("m", g.in_range(0..3)), &[("m", 4096), ("m", 4097), ("é", 4096), ("𝄞", 2049)]);
        let count = if has_group { count } else { count.min(2048) };
        has_group |= g.namespace.topics.get(topic).is_some_and(|topic| (0..topic.partitions).contains(&index));
        g.usually(Some(text(&letter.repeat(count))), &[None])
    }
}

fn offset_commit(g: &Generator<'_>, members: &[Sender]) -> OffsetCommitRequest {
    let (sender, mut metadata) = (Sender::pick_from(g, members), metadata(g));
    let partition = |topic: &str, index| {
        message!(g, OffsetCommitRequestPartition {
            partition_index: index,
            committed_offset: g.usually(g.in_range(0..4), &[-1, -2, i64::MAX]),
            committed_leader_epoch[6..]: g.pick(&[-1, 0, 0, 7, -2]),
            committed_metadata: metadata(topic, index),
        })
    };
    let topic = |name, partitions| message!(g, OffsetCommitRequestTopic { name: name, partitions: partitions });
    message!(g, OffsetCommitRequest {
        group_id: group(g),
        generation_id_or_member_epoch: sender.generation,
        member_id: g.member(&sender.id),
        group_instance_id[7..]: sender.instance,
        retention_time_ms[..5]: g.pick(&[-1, 86_400_000]),
        topics: g.topics_with_partitions(partition, topic),
    })
}

pub fn offset_fetch(g: &Generator<'_>, members: &[Sender]) -> OffsetFetchRequest {
    let wants_all = g.version_in(2..) && g.one_in(3);
    let topics = (!wants_all).then(|| g.topics_with_partitions(|_, index| index, |name, indexes| (name, indexes)));
    let sender = if g.coin_flip() { Sender::pick_from(g, members) } else { Sender::NON_MEMBER };
    let has_id = sender != Sender::NON_MEMBER || g.one_in(8);
    let groups = g.distinct_or_repeated(2, || group(g)).into_iter().map(|group| {
        let topic = |(name, indexes)| message!(g, OffsetFetchRequestTopics { name: name, partition_indexes: indexes });
        message!(g, OffsetFetchRequestGroup {
            group_id: group,
            member_id[9..]: has_id.then(|| g.member(&sender.id)),
            member_epoch[9..]: sender.generation,
            topics: topics.clone().map(|topics| topics.into_iter().map(topic).collect()),
        })
    });
    let topic = |(name, indexes)| message!(g, OffsetFetchRequestTopic { name: name, partition_indexes: indexes });
    message!(g, OffsetFetchRequest {
        groups[8..]: groups.collect(),
        group_id[..8]: group(g),
        topics[..8]: topics.map(|topics| topics.into_iter().map(topic).collect()),
        require_stable[7..]: g.coin_flip(),
    })
}

pub fn offset_delete(g: &Generator<'_>) -> OffsetDeleteRequest {
    let partition = |_: &str, index| message!(g, OffsetDeleteRequestPartition { partition_index: index });
    let topics = g.topics_with_partitions(partition, |name, partitions| {
        message!(g, OffsetDeleteRequestTopic { name: name, partitions: partitions })
    });
    message!(g, OffsetDeleteRequest { group_id: group(g), topics: topics })
}

pub fn delete_groups(g: &Generator<'_>) -> DeleteGroupsRequest {
    message!(g, DeleteGroupsRequest { groups_names: g.distinct_or_repeated(3, || group(g)) })
}

fn list_groups(g: &Generator<'_>) -> ListGroupsRequest {
    let filter =
        |words: &[&str]| if g.coin_flip() { Vec::new() } else { g.distinct_or_repeated(3, || text(g.pick(words))) };
    let states = ["Stable", "empty", " EMPTY ", "PreparingRebalance", "CompletingRebalance", "Reconciling", "odd"];
    message!(g, ListGroupsRequest {
        states_filter[4..]: filter(&states),
        types_filter[5..]: filter(&["classic", "Consumer", " consumer", "share", "odd"]),
    })
}

fn describe_groups(g: &Generator<'_>) -> DescribeGroupsRequest {
    message!(g, DescribeGroupsRequest {
        groups: g.distinct_or_repeated(3, || group(g)),
        include_authorized_operations[3..]: g.coin_flip(),
    })
}

fn consumer_group_describe(g: &Generator<'_>) -> ConsumerGroupDescribeRequest {
    message!(
        g,
        ConsumerGroupDescribeRequest {
            group_ids: g.distinct_or_repeated(3, || group(g)),
            include_authorized_operations: g.coin_flip()
        }
    )
}

/// Creates the scenario's group by committing an offset.
pub fn create_group(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.call_in(6.., |g| crate::groups::commit(&g.prefixed("g"), None, &g.prefixed("a"), 0)).map(drop)
}
