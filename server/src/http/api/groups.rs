//! The routes that list, describe, reset, hold, release and delete groups.

use axum::extract::{Path, Query};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use siltlog_admin::{
    AdminError, AdminOperation, GroupChange, GroupReport, GroupReset, PlanError, Preview, ResetPlan, ResetTo,
    check_group_name, hold_ms,
};
use siltlog_metadata::access::AclOperation::{AlterConfigs, Delete, Describe, Read};
use siltlog_metadata::access::Resource;
use siltlog_records::parse;
use siltlog_records::record::whole_number;
use utoipa::{IntoParams, ToSchema};

use super::operation::{DryRunQuery, preview, preview_or_perform};
use super::{NoQuery, PlaceForm, ServerState, choose_partitions, find_topic, integer_text};
use crate::http::auth::AuthContext;
use crate::http::body::{JsonObject, NoBody};
use crate::http::problem::{Code, Problem};
use crate::http::response;

#[derive(Deserialize, IntoParams)]
pub(super) struct GroupPath {
    #[param(example = "billing", min_length = 1)]
    group: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    /// Leave `partitions` and `member_details` empty, as a dashboard would. The figures may then be some seconds old.
    brief: Option<bool>,
    /// List only the groups that have an offset or a member in this topic, with their figures for this topic alone.
    topic: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DeleteQuery {
    /// Evict the group's members.
    force: Option<bool>,
    /// Give the preview, and change nothing.
    dry_run: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"topic": "orders", "to": "start"}))]
pub(super) struct ResetForm {
    topic: String,
    to: ResetTarget,
    /// Reset only this partition.
    #[schema(maximum = 2147483647)]
    #[serde(default, deserialize_with = "whole_number")]
    partition: Option<u32>,
    /// Evict the group's members.
    force: Option<bool>,
    /// Whether to create the group if there is none. The default is true.
    create: Option<bool>,
    /// Give the answer with its preview, and change nothing.
    dry_run: Option<bool>,
}

/// The next record that the group is to read.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "a place must be an offset, a list of offsets, or a string such as \"start\", \"end\" or \"-2h\""
)]
enum ResetTarget {
    /// A place in every partition. `current` moves no offset and only clears the losses, so the group may have active
    /// members.
    Place(PlaceForm),
    /// One offset for each partition in order, such as a dry run has given.
    #[schema(value_type = Vec<i64>)]
    Offsets(Vec<serde_json::Number>),
}

/// Where a group's offsets were before a reset, and where they are after it.
#[derive(Serialize, ToSchema)]
pub(super) struct ResetReport {
    #[serde(flatten)]
    plan: ResetPlan,
    /// What the reset would make the group skip or lose. It is present only in a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    preview: Option<Preview>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HoldForm {
    /// How much longer than its topic's retention a record is kept, at most.
    #[schema(example = "30d")]
    max: String,
    /// Give the preview, and change nothing.
    dry_run: Option<bool>,
}

/// List the groups
///
/// Gives the same as `siltlog group list --json`.
#[utoipa::path(
    get, path = "/v1/groups", tag = "groups", params(ListQuery),
    responses((status = 200, description = "The groups, those most at risk of losing unread records first.", body = Vec<GroupReport>)),
)]
pub(super) async fn list_groups(
    server: ServerState,
    auth: AuthContext,
    Query(query): Query<ListQuery>,
) -> Result<Response, Problem> {
    let restrict = |reports: &[GroupReport]| query.topic.as_ref().map(|topic| GroupReport::in_topic(reports, topic));
    server.head().await?;
    if query.brief == Some(true) {
        let reports = server.groups.reports(&server.node).await?;
        let reports = GroupReport::visible_to(&reports, &auth.authorizer());
        let briefs = Vec::from_iter(restrict(&reports).as_deref().unwrap_or(&reports).iter().map(GroupReport::brief));
        return server.report(briefs).await;
    }
    let reports = GroupReport::visible_to(
        &GroupReport::all(&server.node.manifest, &server.node.reader).await?,
        &auth.authorizer(),
    )
    .into_owned();
    server.report(restrict(&reports).unwrap_or(reports)).await
}

/// Describe a group
///
/// Gives the same as `siltlog group describe --json`.
#[utoipa::path(
    get, path = "/v1/groups/{group}", tag = "groups", params(GroupPath),
    responses(
        (status = 200, description = "Its lag, margin and losses.", body = GroupReport),
        (status = 404, description = "There is no such group."),
    ),
)]
pub(super) async fn describe_group(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<GroupPath>,
    _: Query<NoQuery>,
) -> Result<Response, Problem> {
    auth.check(Describe, Resource::Group(&path.group)).await?;
    server.head().await?;
    let report = GroupReport::named(&server.node.manifest, &server.node.reader, &path.group).await?;
    let report = GroupReport::visible_to(report.as_slice(), &auth.authorizer()).into_owned().pop();
    server.report(report.ok_or(AdminError::NoSuchGroup(path.group))?).await
}

/// Delete a group
///
/// The group's offsets and its hold are deleted with it.
#[utoipa::path(
    delete, path = "/v1/groups/{group}", tag = "groups", params(GroupPath, DeleteQuery),
    responses(
        (status = 200, description = "With `dry_run`, what would be removed.", body = Preview),
        (status = 204, description = "It is deleted."),
        (status = 404, description = "There is no such group."),
        (status = 409, description = "It has members."),
    ),
)]
pub(super) async fn delete_group(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<GroupPath>,
    Query(query): Query<DeleteQuery>,
    _: NoBody,
) -> Result<Response, Problem> {
    auth.check(Delete, Resource::Group(&path.group)).await?;
    let change = GroupChange::Delete { evicts: query.force.unwrap_or(false) };
    preview_or_perform(&server, &auth, &path.operation(change), query.dry_run).await
}

/// Reset a group's offsets
///
/// Moves the offsets in one topic, and clears the group's losses there. It creates the group if there is none.
#[utoipa::path(
    post, path = "/v1/groups/{group}/offsets", tag = "groups", params(GroupPath), request_body = ResetForm,
    responses(
        (status = 200, description = "Where the offsets were, and are.", body = ResetReport),
        (status = 404, description = "There is no such topic or partition; or with `current` or without `create`, no such group."),
        (status = 409, description = "The group has members, or the store has as many groups as it can."),
    ),
)]
pub(super) async fn reset_group(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<GroupPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<ResetForm>,
) -> Result<Response, Problem> {
    auth.check(Read, Resource::Group(&path.group)).await?;
    auth.check(Read, Resource::Topic(&form.topic)).await?;
    server.check_writer()?;
    check_group_name(&path.group)?;
    let to = form.to.parse()?;
    let (head, node) = (server.head().await?, &server.node);
    let topic = find_topic(&head, &form.topic)?;
    choose_partitions(topic, form.partition)?;
    let (force, may_create) = (form.force.unwrap_or(false), form.create.unwrap_or(true));
    let reset = GroupReset { group: &path.group, topic, partition: form.partition, to, force, may_create };
    let (plan, operation) = reset.plan(&node.reader, &head, server.now_ms()).await.map_err(reset_problem)?;
    if form.dry_run == Some(true) {
        return server.report(ResetReport { plan, preview: Some(preview(&server, &auth, &operation).await?) }).await;
    }
    // The response gets its memory first, so that a reset which has been committed is never answered with a refusal.
    let body = server.responses.admit(response::to_json(&ResetReport { plan, preview: None })).await?;
    node.admin.perform(&node.reader, &operation).await?;
    Ok(response::json(vec![body]))
}

/// Make retention wait for a group
///
/// A hold that is shorter than before can let the compactor's next pass remove records.
#[utoipa::path(
    put, path = "/v1/groups/{group}/hold", tag = "groups", params(GroupPath), request_body = HoldForm,
    responses(
        (status = 200, description = "With `dry_run`, what would be removed.", body = Preview),
        (status = 204, description = "Retention waits, in the topics where the group has an offset."),
        (status = 404, description = "There is no such group."),
    ),
)]
pub(super) async fn hold_group(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<GroupPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<HoldForm>,
) -> Result<Response, Problem> {
    auth.check(AlterConfigs, Resource::Group(&path.group)).await?;
    let hold_ms = parse::duration(&form.max).and_then(|max| Ok(hold_ms(max)?));
    let hold_ms = hold_ms.map_err(|help| Code::Invalid.because(format!("max: {help}")))?;
    preview_or_perform(&server, &auth, &path.operation(GroupChange::Hold { hold_ms }), form.dry_run).await
}

/// End a group's hold
#[utoipa::path(
    delete, path = "/v1/groups/{group}/hold", tag = "groups", params(GroupPath, DryRunQuery),
    responses(
        (status = 200, description = "With `dry_run`, what would be removed.", body = Preview),
        (status = 204, description = "It has no hold now."),
        (status = 404, description = "There is no such group."),
    ),
)]
pub(super) async fn release_group(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<GroupPath>,
    Query(query): Query<DryRunQuery>,
    _: NoBody,
) -> Result<Response, Problem> {
    auth.check(AlterConfigs, Resource::Group(&path.group)).await?;
    preview_or_perform(&server, &auth, &path.operation(GroupChange::Release), query.dry_run).await
}

impl GroupPath {
    fn operation(self, change: GroupChange) -> AdminOperation {
        AdminOperation::ChangeGroup { group: self.group, change }
    }
}

impl ResetTarget {
    fn parse(&self) -> Result<ResetTo, Problem> {
        let offset = |number| {
            let text = integer_text(number);
            text.parse().map_err(|_| Code::Invalid.because(format!("to: {number} is not an offset")))
        };
        match self {
            Self::Place(PlaceForm::Text(text)) if text == "current" => Ok(ResetTo::Current),
            Self::Place(place) => place.place("to").map(ResetTo::Place),
            Self::Offsets(numbers) => numbers.iter().map(offset).collect::<Result<_, _>>().map(ResetTo::Offsets),
        }
    }
}

fn reset_problem(error: PlanError) -> Problem {
    match error {
        PlanError::Refused(error) => error.into(),
        PlanError::Unreadable(error) => error.into(),
        PlanError::PastEnd { .. } => Code::Invalid.because(format!("to: {error}; to skip everything, say end")),
        PlanError::InvalidOffsets(_) => Code::Invalid.because(format!("to: {error}")),
    }
}
