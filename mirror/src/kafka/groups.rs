//! Reads the offsets that a cluster's groups have committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::try_join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{GroupId, ListGroupsRequest, OffsetFetchRequest};
use siltlog_metadata::Offset;

use super::brokers::Brokers;
use super::codes;
use super::topology::Topology;
use crate::SourceError;
use crate::source::{CommittedOffset, SourceGroup};

/// The first version of OffsetFetch that asks about several groups.
const BATCHED_VERSION: i16 = 8;
const GROUPS_PER_REQUEST: usize = 100;

/// Each broker lists the groups that it coordinates, so it is also the one to ask for their offsets. If a group moves
/// in between, the call fails and is repeated.
pub(super) async fn committed_offsets(
    brokers: &Brokers,
    topology: &Topology,
    topics: &[Arc<str>],
) -> Result<Vec<SourceGroup>, SourceError> {
    // No broker would list the groups of such a partition, and they would seem to have no offsets.
    if topology.has_offline_partition("__consumer_offsets") {
        return Err(SourceError::Unavailable("some of the source's groups have no coordinator".into()));
    }
    let topics = BTreeSet::from_iter(topics.iter().cloned());
    let lists = try_join_all(topology.brokers.values().map(|address| of_broker(brokers, address, &topics))).await?;
    // Some servers list every group at every broker.
    let groups = lists.into_iter().flatten().filter(|group| !group.offsets.is_empty());
    Ok(BTreeMap::from_iter(groups.map(|group| (group.name.clone(), group))).into_values().collect())
}

/// Makes a group from its part of an OffsetFetch response, which has the same fields in two different types.
macro_rules! read_group {
    ($answer:expr, $name:expr, $address:expr, $topics:expr) => {{
        let (name, mut offsets) = ($name.to_string(), Vec::new());
        let check = |code| codes::check(code, $address, format_args!("read the offsets of the group {name:?}"));
        // The group has been deleted since it was listed.
        if $answer.error_code != Code::GroupIdNotFound.code() {
            check($answer.error_code)?;
        }
        for answer in &$answer.topics {
            let Some(topic) = $topics.get(answer.name.as_str()) else { continue };
            for partition in &answer.partitions {
                check(partition.error_code)?;
                offsets.extend(Offset(partition.committed_offset).non_negative().map(|offset| CommittedOffset {
                    topic: topic.clone(),
                    partition: partition.partition_index as u32,
                    offset,
                    metadata: partition.metadata.as_deref().unwrap_or_default().into(),
                }));
            }
        }
        SourceGroup { name, offsets }
    }};
}

async fn of_broker(
    brokers: &Brokers,
    address: &str,
    topics: &BTreeSet<Arc<str>>,
) -> Result<Vec<SourceGroup>, SourceError> {
    let listing = brokers.send(address, 0..=4, |_| ListGroupsRequest::default()).await?;
    codes::check(listing.error_code, address, "list the groups")?;
    // A share group keeps its progress elsewhere, and has no committed offsets.
    let listed = listing.groups.into_iter().filter(|group| group.protocol_type.as_str() != "share");
    let names = Vec::from_iter(listed.map(|group| group.group_id));
    let (mut rest, mut groups) = (&names[..], Vec::new());
    while !rest.is_empty() {
        let asked = &rest[..rest.len().min(GROUPS_PER_REQUEST)];
        let response = brokers.send(address, 2..=BATCHED_VERSION, |version| request(asked, version)).await?;
        if response.groups.is_empty() {
            groups.push(read_group!(response, asked[0], address, topics));
            rest = &rest[1..];
            continue;
        }
        for name in asked {
            let answer = response.groups.iter().find(|answer| answer.group_id == *name);
            let answer =
                answer.ok_or_else(|| codes::left_out(address, format_args!("the group {:?}", name.as_str())))?;
            groups.push(read_group!(answer, name, address, topics));
        }
        rest = &rest[asked.len()..];
    }
    Ok(groups)
}

/// Asks for all the offsets of `names`, or of the first of them in an older version. An offset in an open transaction
/// is not waited for, since a busy application nearly always has one, and the offset before it is the one that counts.
fn request(names: &[GroupId], version: i16) -> OffsetFetchRequest {
    let group = |name: &GroupId| OffsetFetchRequestGroup::default().with_group_id(name.clone()).with_topics(None);
    match version {
        BATCHED_VERSION.. => OffsetFetchRequest::default().with_groups(names.iter().map(group).collect()),
        _ => OffsetFetchRequest::default().with_group_id(names[0].clone()).with_topics(None),
    }
}
