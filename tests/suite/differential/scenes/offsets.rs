//! What is asked about a group of either protocol: its offsets, its description, and its deletion.

use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use crate::wire::text;

/// Who a request says that it is from, in Kafka's ids.
#[derive(Clone, PartialEq)]
pub struct Caller {
    pub id: String,
    pub instance: Option<StrBytes>,
    /// Or its epoch.
    pub generation: i32,
}

impl Caller {
    /// A consumer that is no member.
    pub const NOBODY: Self = Self { id: String::new(), instance: None, generation: -1 };

    /// Most often one of `members`, and most often with its particulars right.
    pub fn among(d: &Draw<'_>, members: &[Self]) -> Self {
        let one = if members.is_empty() || d.one_in(8) { Self::NOBODY } else { d.pick(members) };
        Self {
            id: d.mostly(one.id, &["stranger".into(), String::new()]),
            instance: d.mostly(one.instance, &[None, Some(text("i1")), Some(text("unknown"))]),
            generation: d.mostly(one.generation, &[one.generation - 1, one.generation - 1, one.generation + 1, -1]),
        }
    }
}

/// Most often the scene's own.
pub fn group(d: &Draw<'_>) -> GroupId {
    if d.one_in(16) { d.pick(&[d.own("other"), d.own("other"), text("")]) } else { d.own("g") }.into()
}

pub fn step(stage: &mut Stage<'_>, members: &[Caller]) -> Played {
    match stage.dice.within(0..17) {
        0..6 => stage.ask(|d| offset_commit(d, members)).map(drop),
        6..11 => stage.ask(|d| offset_fetch(d, members)).map(drop),
        11..13 => stage.ask(list_groups).map(drop),
        13..15 => stage.ask(describe_groups).map(drop),
        _ => stage.ask(consumer_group_describe).map(drop),
    }
}

/// Draws the metadata of each offset in a commit. The first that is for a real partition is short enough, since Kafka would
/// otherwise make a group of nothing.
pub fn metadata<'a>(d: &'a Draw<'_>) -> impl FnMut(&str, i32) -> Option<StrBytes> + 'a {
    let mut has_group = false;
    move |topic, index| {
        let (letter, count) = d.mostly(("m", d.within(0..3)), &[("m", 4096), ("m", 4097), ("é", 4096), ("𝄞", 2049)]);
        let count = if has_group { count } else { count.min(2048) };
        has_group |= d.world.topics.get(topic).is_some_and(|topic| (0..topic.partitions).contains(&index));
        d.mostly(Some(text(&letter.repeat(count))), &[None])
    }
}

fn offset_commit(d: &Draw<'_>, members: &[Caller]) -> OffsetCommitRequest {
    let (by, mut metadata) = (Caller::among(d, members), metadata(d));
    let partition = |topic: &str, index| {
        new!(d, OffsetCommitRequestPartition {
            partition_index: index,
            committed_offset: d.mostly(d.within(0..4), &[-1, -2, i64::MAX]),
            committed_leader_epoch[6..]: d.pick(&[-1, 0, 0, 7, -2]),
            committed_metadata: metadata(topic, index),
        })
    };
    new!(d, OffsetCommitRequest {
        group_id: group(d),
        generation_id_or_member_epoch: by.generation,
        member_id: d.member(&by.id),
        group_instance_id[7..]: by.instance,
        retention_time_ms[..5]: d.pick(&[-1, 86_400_000]),
        topics: d.spread(partition, |name, all| new!(d, OffsetCommitRequestTopic { name: name, partitions: all })),
    })
}

pub fn offset_fetch(d: &Draw<'_>, members: &[Caller]) -> OffsetFetchRequest {
    let wants_all = d.is_in(2..) && d.one_in(3);
    let topics = (!wants_all).then(|| d.spread(|_, index| index, |name, indexes| (name, indexes)));
    let by = if d.flip() { Caller::among(d, members) } else { Caller::NOBODY };
    let has_id = by != Caller::NOBODY || d.one_in(8);
    let groups = d.some(2, || group(d)).into_iter().map(|group| {
        let topic = |(name, indexes)| new!(d, OffsetFetchRequestTopics { name: name, partition_indexes: indexes });
        new!(d, OffsetFetchRequestGroup {
            group_id: group,
            member_id[9..]: has_id.then(|| d.member(&by.id)),
            member_epoch[9..]: by.generation,
            topics: topics.clone().map(|topics| topics.into_iter().map(topic).collect()),
        })
    });
    let topic = |(name, indexes)| new!(d, OffsetFetchRequestTopic { name: name, partition_indexes: indexes });
    new!(d, OffsetFetchRequest {
        groups[8..]: groups.collect(),
        group_id[..8]: group(d),
        topics[..8]: topics.map(|topics| topics.into_iter().map(topic).collect()),
        require_stable[7..]: d.flip(),
    })
}

pub fn offset_delete(d: &Draw<'_>) -> OffsetDeleteRequest {
    let partition = |_: &str, index| new!(d, OffsetDeleteRequestPartition { partition_index: index });
    let topics = d.spread(partition, |name, all| new!(d, OffsetDeleteRequestTopic { name: name, partitions: all }));
    new!(d, OffsetDeleteRequest { group_id: group(d), topics: topics })
}

pub fn delete_groups(d: &Draw<'_>) -> DeleteGroupsRequest {
    new!(d, DeleteGroupsRequest { groups_names: d.some(3, || group(d)) })
}

fn list_groups(d: &Draw<'_>) -> ListGroupsRequest {
    let filter = |words: &[&str]| if d.flip() { Vec::new() } else { d.some(3, || text(d.pick(words))) };
    let states = ["Stable", "empty", " EMPTY ", "PreparingRebalance", "CompletingRebalance", "Reconciling", "odd"];
    new!(d, ListGroupsRequest {
        states_filter[4..]: filter(&states),
        types_filter[5..]: filter(&["classic", "Consumer", " consumer", "share", "odd"]),
    })
}

fn describe_groups(d: &Draw<'_>) -> DescribeGroupsRequest {
    new!(d, DescribeGroupsRequest { groups: d.some(3, || group(d)), include_authorized_operations[3..]: d.flip() })
}

fn consumer_group_describe(d: &Draw<'_>) -> ConsumerGroupDescribeRequest {
    new!(d, ConsumerGroupDescribeRequest { group_ids: d.some(3, || group(d)), include_authorized_operations: d.flip() })
}

/// Makes the scene's group exist.
pub fn found(stage: &mut Stage<'_>) -> Played {
    stage.ask_in(6.., |d| crate::groups::commit(&d.own("g"), None, &d.own("a"), 0)).map(drop)
}
