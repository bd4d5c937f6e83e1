//! The route that tells a client which user it is, and what it may do at this node.

use axum::Json;
use axum::extract::Query;
use serde::{Deserialize, Serialize};
use siltlog_metadata::access::{AclOperation, Resource, ResourceType};
use utoipa::{IntoParams, ToSchema};

use super::ServerState;
use crate::http::auth::AuthContext;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct UserQuery {
    /// The topic that `topic_operations` is about. It need not exist.
    topic: Option<String>,
    /// The group that `group_operations` is about. It need not exist.
    group: Option<String>,
}

/// The user who made the request, and their permissions.
#[derive(Serialize, ToSchema)]
#[schema(as = CallerReport)]
pub(super) struct PrincipalReport {
    /// The user's name. It is null at a node without logins.
    name: Option<String>,
    /// Whether ACLs apply to this user, so that listings may leave things out.
    limited: bool,
    /// Whether this node is a writer. Only a writer changes anything, whatever the user's permissions.
    node_is_writer: bool,
    /// Whether there is any name under which the user may create a topic.
    may_create_topics: bool,
    /// What the user may do to the topic, in the words of `siltlog acl add`.
    topic_operations: Vec<&'static str>,
    /// What the user may do to the group.
    group_operations: Vec<&'static str>,
}

/// Who has logged in
#[utoipa::path(
    get, path = "/v1/user", tag = "operations", params(UserQuery),
    responses((status = 200, description = "The user and their permissions.", body = PrincipalReport)),
)]
pub(super) async fn user(
    server: ServerState,
    auth: AuthContext,
    Query(query): Query<UserQuery>,
) -> Json<PrincipalReport> {
    let authorizer = auth.authorizer();
    let operations = |resource: Resource<'_>| {
        let allowed =
            resource.type_and_name().0.operations().iter().filter(|operation| authorizer.may(**operation, resource));
        Vec::from_iter(allowed.map(|operation| operation.name()))
    };
    Json(PrincipalReport {
        name: auth.name().map(str::to_owned),
        limited: !authorizer.is_unlimited(),
        node_is_writer: server.node.me.is_writer,
        may_create_topics: authorizer.may(AclOperation::Create, Resource::Cluster)
            || authorizer.may_on_some(AclOperation::Create, ResourceType::Topic),
        topic_operations: query.topic.as_deref().map(Resource::Topic).map(operations).unwrap_or_default(),
        group_operations: query.group.as_deref().map(Resource::Group).map(operations).unwrap_or_default(),
    })
}
