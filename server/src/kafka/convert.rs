//! Small conversions between kafka-protocol's types and Siltlog's, which many handlers need.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::StrBytes;
use siltlog_metadata::groups::MemberIdentity;
use siltlog_metadata::{State, TopicId, TopicIdPartition, TopicRef};
use siltlog_reader::Isolation;
use uuid::Uuid;

pub(super) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub(super) fn owned(text: &Option<StrBytes>) -> Option<String> {
    text.as_ref().map(StrBytes::to_string)
}

pub(super) fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

pub(super) fn by_name(name: &str) -> TopicRef {
    TopicRef::Name(name.into())
}

pub(super) fn by_id(id: Uuid) -> TopicRef {
    TopicRef::Id(id.as_u128().into())
}

pub(super) fn uuid(id: TopicId) -> Uuid {
    Uuid::from_u128(id.into())
}

/// A negative partition becomes one that no topic has.
pub(super) fn partition_index(index: i32) -> u32 {
    index as u32
}

/// Looks up a partition by its topic's name and its index.
pub(super) fn find_partition(state: &State, topic: &str, index: i32) -> Result<TopicIdPartition, Code> {
    let partition = partition_index(index);
    let topic = state.topic_named(topic).filter(|topic| topic.partition(partition).is_some());
    topic.map(|topic| TopicIdPartition { topic: topic.id, partition }).ok_or(Code::UnknownTopicOrPartition)
}

pub(super) fn isolation(level: i8) -> Isolation {
    if level == 1 { Isolation::Committed } else { Isolation::Uncommitted }
}

pub(super) fn member_identity(member_id: &StrBytes, instance_id: &Option<StrBytes>, generation: i32) -> MemberIdentity {
    MemberIdentity {
        member_id: member_id.to_string(),
        instance_id: owned(instance_id),
        generation_or_member_epoch: generation,
    }
}

/// The number that a response carries, which is 0 for success.
pub(super) fn error_code(outcome: Result<(), Code>) -> i16 {
    outcome.err().map_or(0, |code| code.code())
}

/// The items that occur more than once.
pub(super) fn repeated<T: Ord + Clone>(items: impl IntoIterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    items.into_iter().filter(|item| !seen.insert(item.clone())).collect()
}
