//! Who is asking, and what they can do at this node.

use axum::Json;
use axum::extract::Query;
use serde::{Deserialize, Serialize};
use siltlog_metadata::access::{AclOperation, Resource, ResourceType};
use utoipa::{IntoParams, ToSchema};

use super::Shared;
use crate::http::login::AuthContext;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct UserQuery {
    /// The topic that `topic_operations` is about. It need not exist.
    topic: Option<String>,
    /// The group that `group_operations` is about. It need not exist.
    group: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct CallerReport {
    /// Null at a node without logins.
    name: Option<String>,
    /// Whether ACLs bind this caller, so that listings may leave things out.
    limited: bool,
    /// Only a writer changes anything, whatever the caller's rights.
    node_is_writer: bool,
    /// Whether there is a name under which the caller may create a topic.
    may_create_topics: bool,
    /// What the caller may do to the topic, in the words of `siltlog acl add`.
    topic_operations: Vec<&'static str>,
    /// What the caller may do to the group.
    group_operations: Vec<&'static str>,
}

/// Who has logged in
#[utoipa::path(
    get, path = "/v1/user", tag = "operations", params(UserQuery),
    responses((status = 200, description = "The caller.", body = CallerReport)),
)]
pub(super) async fn user(door: Shared, visitor: AuthContext, Query(query): Query<UserQuery>) -> Json<CallerReport> {
    let rights = visitor.rights();
    let operations = |resource: Resource<'_>| {
        let allowed = resource.parts().0.operations().iter().filter(|operation| rights.may(**operation, resource));
        Vec::from_iter(allowed.map(|operation| operation.name()))
    };
    Json(CallerReport {
        name: visitor.name().map(str::to_owned),
        limited: !rights.is_unlimited(),
        node_is_writer: door.node.me.is_writer,
        may_create_topics: rights.may(AclOperation::Create, Resource::Cluster)
            || rights.may_on_some(AclOperation::Create, ResourceType::Topic),
        topic_operations: query.topic.as_deref().map(Resource::Topic).map(operations).unwrap_or_default(),
        group_operations: query.group.as_deref().map(Resource::Group).map(operations).unwrap_or_default(),
    })
}
