//! OffsetDelete, which deletes some of a group's offsets, and DeleteGroups, which deletes groups with all their
//! offsets.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, GroupId, OffsetDeleteRequest, OffsetDeleteResponse,
};
use siltlog_admin::{AdminError, GroupChange};
use siltlog_metadata::access::AclOperation::{Delete, Read};
use siltlog_metadata::access::Resource;
use siltlog_node::check_offset_deletion;

use crate::kafka::codes::{self, Failure};
use crate::kafka::convert::{error_code, find_partition};
use crate::kafka::coordinator::CoordinatorContext;
use crate::kafka::rights::allow;

/// A failure of the store is reported as an unavailable coordinator, because that makes the client try again.
fn admin_error_code(error: AdminError) -> Code {
    match error {
        AdminError::Unavailable(_) | AdminError::OutcomeUnknown(_) => Code::CoordinatorNotAvailable,
        error => Failure::from(error).code,
    }
}

pub(in crate::kafka) async fn offset_delete(
    context: &CoordinatorContext<'_>,
    request: OffsetDeleteRequest,
    _: i16,
) -> OffsetDeleteResponse {
    let deleting = async {
        context.check(Delete, &request.group_id).await.map_err(|error| codes::of_group(&error))?;
        let authorizer =
            context.for_topics(Read, &Vec::from_iter(request.topics.iter().map(|topic| topic.name.as_str()))).await;
        let authorizer = authorizer.map_err(|error| codes::of_group(&error))?;
        let state = context.node.manifest.sync().await.map_err(|_| Code::CoordinatorNotAvailable)?;
        let membership = check_offset_deletion(&state, &request.group_id).map_err(admin_error_code)?;
        let (mut to_delete, mut topics) = (Vec::new(), Vec::new());
        for topic in &request.topics {
            let is_subscribed = state.topic_named(&topic.name).is_some_and(|topic| membership.may_read(topic));
            let partitions = topic.partitions.iter().map(|requested| {
                let index = requested.partition_index;
                let allowed = allow(&authorizer, Read, Resource::Topic(&topic.name));
                let outcome = match allowed.and(find_partition(&state, &topic.name, index)) {
                    Ok(_) if is_subscribed => Err(Code::GroupSubscribedToTopic),
                    found => found.map(|partition| to_delete.push(partition)),
                };
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(outcome))
            });
            topics.push(
                OffsetDeleteResponseTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(partitions.collect()),
            );
        }
        let change = GroupChange::DeleteOffsets(to_delete);
        context.node.admin.change_group(&request.group_id, &change).await.map_err(admin_error_code).map(|()| topics)
    };
    match deleting.await {
        Ok(topics) => OffsetDeleteResponse::default().with_topics(topics),
        Err(code) => OffsetDeleteResponse::default().with_error_code(code.code()),
    }
}

pub(in crate::kafka) async fn delete_groups(
    context: &CoordinatorContext<'_>,
    request: DeleteGroupsRequest,
    _: i16,
) -> DeleteGroupsResponse {
    let delete = async |group: GroupId| {
        let outcome = match context.check(Delete, &group).await {
            Ok(()) => context
                .node
                .admin
                .change_group(&group, &GroupChange::Delete { evicts: false })
                .await
                .map_err(admin_error_code),
            Err(error) => Err(codes::of_group(&error)),
        };
        DeletableGroupResult::default().with_group_id(group).with_error_code(error_code(outcome))
    };
    let mut deletions = Vec::new();
    BTreeSet::from_iter(request.groups_names).into_iter().for_each(|group| deletions.push(delete(group)));
    DeleteGroupsResponse::default().with_results(join_all(deletions).await)
}
