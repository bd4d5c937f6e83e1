//! The requests with which a member joins a group, stays in it and leaves it, in the classic protocol and in that of
//! KIP-848.

use bytes::Bytes;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest, HeartbeatResponse,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use siltlog_groups::{ConsumerHeartbeat, GroupError, JoinGroup, MembershipRequest, MembershipResponse, SyncGroup};
use siltlog_metadata::TopicIdPartition;
use siltlog_metadata::groups::Protocol;

use crate::kafka::codes::{self, Failure};
use crate::kafka::convert::{member_identity, owned, partition_index, text, uuid};
use crate::kafka::coordinator::CoordinatorContext;

/// The number that a response carries for this outcome, which is 0 for success.
fn group_error_code<T>(outcome: &Result<T, GroupError>) -> i16 {
    outcome.as_ref().err().map_or(0, |error| codes::of_group(error).code())
}

pub(in crate::kafka) async fn join_group(
    context: &CoordinatorContext<'_>,
    request: JoinGroupRequest,
    version: i16,
) -> JoinGroupResponse {
    let protocols = request
        .protocols
        .iter()
        .map(|protocol| Protocol { name: protocol.name.to_string(), metadata: protocol.metadata.to_vec() });
    let join = JoinGroup {
        client: context.client.clone(),
        member_id: request.member_id.to_string(),
        instance_id: owned(&request.group_instance_id),
        session_timeout_ms: request.session_timeout_ms,
        rebalance_timeout_ms: request.rebalance_timeout_ms,
        protocol_type: request.protocol_type.to_string(),
        protocols: protocols.collect(),
        requires_known_member_id: version >= 4,
        can_skip_assignment: version >= 9,
    };
    let outcome = context.call(&request.group_id, MembershipRequest::Join(join)).await;
    let response = JoinGroupResponse::default().with_error_code(group_error_code(&outcome));
    let Ok(MembershipResponse::Joined(joined)) = outcome else {
        let member_id = if let Err(GroupError::MemberIdRequired(id)) = outcome { text(&id) } else { request.member_id };
        return response.with_member_id(member_id).with_protocol_name((version < 7).then(StrBytes::default));
    };
    let members = joined.members.iter().map(|member| {
        JoinGroupResponseMember::default()
            .with_member_id(text(&member.id))
            .with_group_instance_id(member.instance_id.as_deref().filter(|_| version >= 5).map(text))
            .with_metadata(Bytes::copy_from_slice(member.metadata(&joined.protocol).unwrap_or_default()))
    });
    response
        .with_generation_id(joined.generation)
        .with_protocol_type((version >= 7).then(|| text(&joined.protocol_type)))
        .with_protocol_name(Some(text(&joined.protocol)))
        .with_leader(text(&joined.leader))
        .with_skip_assignment(joined.skips_assignment)
        .with_member_id(text(&joined.member_id))
        .with_members(members.collect())
}

pub(in crate::kafka) async fn sync_group(
    context: &CoordinatorContext<'_>,
    request: SyncGroupRequest,
    version: i16,
) -> SyncGroupResponse {
    if version >= 5 && (request.protocol_type.is_none() || request.protocol_name.is_none()) {
        return SyncGroupResponse::default().with_error_code(codes::of_group(&GroupError::InconsistentProtocol).code());
    }
    let sync = SyncGroup {
        identity: member_identity(&request.member_id, &request.group_instance_id, request.generation_id),
        protocol_type: owned(&request.protocol_type),
        protocol: owned(&request.protocol_name),
        assignments: request
            .assignments
            .iter()
            .map(|member| (member.member_id.to_string(), member.assignment.to_vec()))
            .collect(),
    };
    let outcome = context.call(&request.group_id, MembershipRequest::Sync(sync)).await;
    let response = SyncGroupResponse::default().with_error_code(group_error_code(&outcome));
    let Ok(MembershipResponse::Synced(synced)) = outcome else { return response };
    response
        .with_protocol_type((version >= 5).then(|| text(&synced.protocol_type)))
        .with_protocol_name((version >= 5).then(|| text(&synced.protocol)))
        .with_assignment(synced.assignment.into())
}

pub(in crate::kafka) async fn heartbeat(
    context: &CoordinatorContext<'_>,
    request: HeartbeatRequest,
    _: i16,
) -> HeartbeatResponse {
    let identity = member_identity(&request.member_id, &request.group_instance_id, request.generation_id);
    let outcome = context.call(&request.group_id, MembershipRequest::Heartbeat(identity)).await;
    HeartbeatResponse::default().with_error_code(group_error_code(&outcome))
}

pub(in crate::kafka) async fn leave_group(
    context: &CoordinatorContext<'_>,
    request: LeaveGroupRequest,
    version: i16,
) -> LeaveGroupResponse {
    let leaving = match version {
        ..3 => vec![member_identity(&request.member_id, &None, -1)],
        _ => request
            .members
            .iter()
            .map(|member| member_identity(&member.member_id, &member.group_instance_id, -1))
            .collect(),
    };
    let outcome = context.call(&request.group_id, MembershipRequest::Leave(leaving)).await;
    let response = LeaveGroupResponse::default().with_error_code(group_error_code(&outcome));
    let Ok(MembershipResponse::Left(outcomes)) = outcome else { return response };
    let mut codes = outcomes.iter().map(group_error_code);
    if version < 3 {
        return response.with_error_code(codes.next().unwrap_or(0));
    }
    let members = request.members.into_iter().zip(codes).map(|(member, code)| {
        MemberResponse::default()
            .with_member_id(member.member_id)
            .with_group_instance_id(member.group_instance_id)
            .with_error_code(code)
    });
    response.with_members(members.collect())
}

pub(in crate::kafka) async fn consumer_group_heartbeat(
    context: &CoordinatorContext<'_>,
    request: ConsumerGroupHeartbeatRequest,
    version: i16,
) -> ConsumerGroupHeartbeatResponse {
    let owned_partitions = request.topic_partitions.as_ref().map(|topics| {
        let partitions = topics.iter().flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_id, *index)));
        partitions
            .map(|(id, index)| TopicIdPartition { topic: id.as_u128().into(), partition: partition_index(index) })
            .collect()
    });
    let heartbeat = ConsumerHeartbeat {
        client: context.client.clone(),
        identity: member_identity(&request.member_id, &request.instance_id, request.member_epoch),
        may_lack_id: version == 0,
        rack_id: owned(&request.rack_id),
        rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().ok(),
        topics: request.subscribed_topic_names.map(|names| names.iter().map(|name| name.to_string()).collect()),
        regex: owned(&request.subscribed_topic_regex),
        assignor: owned(&request.server_assignor),
        owned: owned_partitions,
    };
    let outcome = context.call(&request.group_id, MembershipRequest::ConsumerHeartbeat(heartbeat)).await;
    let outcome = outcome.map_err(|error| match error {
        GroupError::InvalidGroupId => Failure::invalid_request(error),
        error => error.into(),
    });
    let (code, message) = codes::code_and_message(&outcome);
    let response = ConsumerGroupHeartbeatResponse::default().with_error_code(code).with_error_message(message);
    let Ok(MembershipResponse::ConsumerHeartbeat(answer)) = outcome else { return response.with_member_id(None) };
    let assignment = answer.assignment.map(|partitions| {
        let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|partitions| {
            let indexes = partitions.iter().map(|partition| partition.partition as i32).collect();
            TopicPartitions::default().with_topic_id(uuid(partitions[0].topic)).with_partitions(indexes)
        });
        Assignment::default().with_topic_partitions(topics.collect())
    });
    response
        .with_member_id(Some(text(&answer.member_id)))
        .with_member_epoch(answer.epoch)
        .with_heartbeat_interval_ms(answer.interval.as_millis() as i32)
        .with_assignment(assignment)
}
