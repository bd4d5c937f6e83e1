//! Listing and describing groups.

use std::collections::BTreeSet;

use anyhow::Result;
use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::consumer_group_describe_response::{
    self as consumer_describe, Assignment, TopicPartitions,
};
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;
use siltlog_groups::GroupError;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::groups::{GroupMembership, GroupState, GroupType};
use siltlog_metadata::{State, TopicIdPartition};

use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{text, topic_name, uuid};
use crate::kafka::rights::{Head, authorized_operations};

fn state_name(membership: &GroupMembership) -> StrBytes {
    text(&format!("{:?}", membership.state()))
}

/// Clients ask every broker and join the lists, so each node lists only its own share of the groups.
pub(in crate::kafka) async fn list_groups(
    context: &RequestContext,
    request: ListGroupsRequest,
    head: Head,
) -> Result<ListGroupsResponse> {
    let Ok(state) = head.state else {
        return Ok(ListGroupsResponse::default().with_error_code(Code::CoordinatorLoadInProgress.code()));
    };
    let lower_case = |filter: &[StrBytes]| BTreeSet::from_iter(filter.iter().map(|word| word.to_ascii_lowercase()));
    let passes =
        |filter: &BTreeSet<String>, word: &str| filter.is_empty() || filter.contains(&word.to_ascii_lowercase());
    let state_filter = lower_case(&request.states_filter).iter().map(|word| word.trim().to_owned()).collect();
    let (brokers, type_filter) = (context.brokers(), lower_case(&request.types_filter));
    let authorizer = head.authorizer;
    let may_describe =
        |name: &str| authorizer.may(Describe, Resource::Cluster) || authorizer.may(Describe, Resource::Group(name));
    let groups = state
        .groups()
        .filter(|group| brokers.is_listed_here(&state, &group.name) && may_describe(&group.name))
        .filter_map(|group| {
            let (group_state, group_type) =
                (state_name(&group.membership), group.membership.metadata.group_type().name());
            (passes(&state_filter, &group_state) && passes(&type_filter, group_type)).then(|| {
                ListedGroup::default()
                    .with_group_id(text(&group.name).into())
                    .with_protocol_type(text(&group.membership.metadata.protocol_type))
                    .with_group_state(if context.version >= 4 { group_state } else { StrBytes::default() })
                    .with_group_type(if context.version >= 5 { group_type.into() } else { StrBytes::default() })
            })
        });
    Ok(ListGroupsResponse::default().with_groups(groups.collect()))
}

/// Looks up a group that the client may describe. A group of the other type is reported as missing, which makes the
/// client try the other API.
fn find_group<'a>(
    head: Option<&'a State>,
    authorizer: &Authorizer,
    name: &str,
    group_type: GroupType,
) -> Result<&'a GroupMembership, Failure> {
    let state = head.ok_or_else(|| Failure::new(Code::CoordinatorLoadInProgress, "the store cannot be read"))?;
    authorizer.check(Describe, Resource::Group(name))?;
    let missing = |why: String| Failure::new(Code::GroupIdNotFound, format!("Group {name} {why}."));
    let membership = &state.group(name).ok_or_else(|| missing("not found".into()))?.membership;
    let has_type = membership.metadata.group_type() == group_type;
    has_type.then_some(membership).ok_or_else(|| missing(format!("is not a {} group", group_type.name())))
}

/// Refuses a client that may not describe all the topics that are assigned in the group, since the response would name
/// them.
fn check_assigned_topics<'a>(
    head: Option<&State>,
    authorizer: &Authorizer,
    membership: &'a GroupMembership,
) -> Result<&'a GroupMembership, Failure> {
    let partitions = membership.members().flat_map(|member| {
        member
            .assigned_partitions()
            .chain(member.target.iter().copied())
            .chain(member.revoking.iter().map(|revoked| revoked.topic_partition))
    });
    let mut topics =
        BTreeSet::from_iter(partitions.map(|partition| partition.topic)).into_iter().filter_map(|id| head?.topic(id));
    let why = "the group has topics that the user may not describe";
    let may_describe_all = topics.all(|topic| authorizer.may(Describe, Resource::Topic(&topic.name)));
    may_describe_all.then_some(membership).ok_or_else(|| Failure::new(Code::TopicAuthorizationFailed, why))
}

fn distinct(groups: Vec<GroupId>) -> impl Iterator<Item = GroupId> {
    let mut seen = BTreeSet::new();
    groups.into_iter().filter(move |group| seen.insert(group.clone()))
}

pub(in crate::kafka) async fn describe_groups(
    context: &RequestContext,
    request: DescribeGroupsRequest,
    head: Head,
) -> Result<DescribeGroupsResponse> {
    let (head, authorizer) = (head.state.ok(), head.authorizer);
    let describe = |name: GroupId| {
        let found = find_group(head.as_deref(), &authorizer, &name, GroupType::Classic);
        let operations =
            authorized_operations(request.include_authorized_operations, &authorizer, Resource::Group(&name));
        let (code, message) = codes::code_and_message(&found);
        let group =
            DescribedGroup::default().with_group_id(name).with_error_message(message.filter(|_| context.version >= 6));
        let Ok(membership) = found else {
            // Before version 6, Kafka describes a missing group as dead, with no error.
            let is_no_error = context.version < 6 && code == Code::GroupIdNotFound.code();
            let group_state = if code == Code::GroupAuthorizationFailed.code() { "" } else { "Dead" };
            let operations = if is_no_error { operations } else { i32::MIN };
            let group = group.with_group_state(group_state.into()).with_authorized_operations(operations);
            return group.with_error_code(if is_no_error { 0 } else { code });
        };
        let protocol = Some(&*membership.metadata.protocol).filter(|_| membership.state() == GroupState::Stable);
        let members = membership.members().map(|member| {
            let metadata = protocol.and_then(|protocol| member.metadata(protocol));
            DescribedGroupMember::default()
                .with_member_id(text(&member.id))
                .with_group_instance_id(member.instance_id.as_deref().filter(|_| context.version >= 4).map(text))
                .with_client_id(text(&member.client_id))
                .with_client_host(text(&format!("/{}", member.client_host)))
                .with_member_metadata(Bytes::copy_from_slice(metadata.unwrap_or_default()))
                .with_member_assignment(member.assignment.clone().into())
        });
        group
            .with_group_state(state_name(membership))
            .with_protocol_type(text(&membership.metadata.protocol_type))
            .with_protocol_data(text(protocol.unwrap_or_default()))
            .with_members(members.collect())
            .with_authorized_operations(operations)
    };
    Ok(DescribeGroupsResponse::default().with_groups(distinct(request.groups).map(describe).collect()))
}

pub(in crate::kafka) async fn consumer_group_describe(
    context: &RequestContext,
    request: ConsumerGroupDescribeRequest,
    head: Head,
) -> Result<ConsumerGroupDescribeResponse> {
    let (head, authorizer) = (head.state.ok(), head.authorizer);
    let assignment = |partitions: &[TopicIdPartition]| {
        let topics = partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(|partitions| {
            let topic = head.as_ref()?.topic(partitions[0].topic)?;
            let named =
                TopicPartitions::default().with_topic_id(uuid(topic.id)).with_topic_name(topic_name(&topic.name));
            Some(named.with_partitions(partitions.iter().map(|partition| partition.partition as i32).collect()))
        });
        Assignment::default().with_topic_partitions(topics.collect())
    };
    let describe = |name: GroupId| {
        let found = match find_group(head.as_deref(), &authorizer, &name, GroupType::Consumer) {
            Err(failure) if failure.code == Code::GroupAuthorizationFailed => Err(failure),
            _ if name.is_empty() => Err(GroupError::InvalidGroupId.into()),
            found => found.and_then(|membership| check_assigned_topics(head.as_deref(), &authorizer, membership)),
        };
        let operations =
            authorized_operations(request.include_authorized_operations, &authorizer, Resource::Group(&name));
        let (code, message) = codes::code_and_message(&found);
        let group = consumer_describe::DescribedGroup::default()
            .with_group_id(name)
            .with_error_code(code)
            .with_error_message(message);
        let Ok(membership) = found else { return group };
        let members = membership.members().map(|member| {
            // The partitions that a member is still giving up count as its own.
            let owned = BTreeSet::from_iter(
                member.assigned_partitions().chain(member.revoking.iter().map(|revoked| revoked.topic_partition)),
            );
            consumer_describe::Member::default()
                .with_member_id(text(&member.id))
                .with_instance_id(member.instance_id.as_deref().map(text))
                .with_rack_id(member.rack_id.as_deref().map(text))
                .with_member_epoch(member.epoch)
                .with_client_id(text(&member.client_id))
                .with_client_host(text(&format!("/{}", member.client_host)))
                .with_subscribed_topic_names(member.topics.iter().map(|name| topic_name(name)).collect())
                .with_subscribed_topic_regex(Some(text(member.regex.as_deref().unwrap_or_default())))
                .with_assignment(assignment(&Vec::from_iter(owned)))
                .with_target_assignment(assignment(&member.target))
                .with_member_type(if context.version >= 1 { i8::from(!member.is_classic()) } else { -1 })
        });
        group
            .with_group_state(state_name(membership))
            .with_group_epoch(membership.metadata.generation)
            .with_assignment_epoch(membership.metadata.generation)
            .with_assignor_name(text(&membership.metadata.protocol))
            .with_members(members.collect())
            .with_authorized_operations(operations)
    };
    Ok(ConsumerGroupDescribeResponse::default().with_groups(distinct(request.group_ids).map(describe).collect()))
}
