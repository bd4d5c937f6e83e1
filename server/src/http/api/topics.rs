//! The routes that list, create, describe, alter, delete and restore topics.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use siltlog_admin::{
    AdminError, AdminOperation, ConfigEdit, EditOp, ExecutionMode, NewTopic, Preview, TopicChange, TopicReport,
};
use siltlog_metadata::access::AclOperation::{Alter, AlterConfigs, Delete, Describe, Read};
use siltlog_metadata::access::Resource;
use siltlog_metadata::settings::{SETTINGS, Setting};
use siltlog_metadata::{State, Topic, TopicConfig, TopicId, TopicRef};
use siltlog_records::record::whole_number;
use utoipa::{IntoParams, ToSchema};

use super::operation::{preview, preview_or_perform};
use super::{NoQuery, ServerState, TopicPath, find_topic};
use crate::http::auth::AuthContext;
use crate::http::body::{JsonObject, NoBody};
use crate::http::problem::{Code, Problem};
use crate::http::response::ResponsePermit;
use crate::http::{HttpServer, SMALL_WORK_BYTES, response};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewTopic)]
pub(super) struct CreateForm {
    #[schema(example = "orders", pattern = "^[A-Za-z0-9._-]{1,249}$")]
    name: String,
    /// The default is the node's `--default-partitions`.
    #[schema(minimum = 1, maximum = 100000)]
    #[serde(default, deserialize_with = "whole_number")]
    partitions: Option<u32>,
    /// The topic's settings, by Kafka's names.
    config: Option<Config>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = TopicChange)]
pub(super) struct AlterForm {
    /// The new number of partitions. It cannot go down, and when it goes up, keys move to other partitions.
    #[schema(minimum = 1, maximum = 100000)]
    #[serde(default, deserialize_with = "whole_number")]
    partitions: Option<u32>,
    /// The settings to change. Null puts one back to its default.
    config: Option<Config>,
    /// Go ahead only if the topic of this name still has this `id`.
    id: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(example = json!({"retention.ms": 1209600000}))]
struct Config(BTreeMap<String, SettingValue>);

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a setting must be a string, a number, true, false or null")]
enum SettingValue {
    Text(String),
    #[schema(value_type = f64)]
    Number(serde_json::Number),
    Flag(bool),
    Null,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RestoreForm {
    /// The name to restore the topic under. The default is its old name.
    #[serde(rename = "as")]
    new_name: Option<String>,
    /// Which of the topics that were deleted under this name to restore, by the `id` that `/v1/usage` gives. The
    /// default is the last.
    id: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DeleteQuery {
    /// Make the topic impossible to restore.
    purge: Option<bool>,
    /// Go ahead only if the topic of this name still has this `id`.
    id: Option<String>,
    /// Give the preview, and change nothing.
    dry_run: Option<bool>,
}

/// A setting that a topic can have.
#[derive(Serialize, ToSchema)]
pub(super) struct SettingReport {
    name: &'static str,
    /// The value that applies to a topic in which the setting is not set.
    default: &'static str,
    /// The value that this node gives a topic that is created without the setting.
    new_topic_default: String,
    meaning: &'static str,
}

/// The approximate size of one partition's report as JSON.
const PARTITION_REPORT_BYTES: usize = 128;

/// List the topics
///
/// Gives the same as `siltlog topic list --json`.
#[utoipa::path(
    get, path = "/v1/topics", tag = "topics",
    responses((status = 200, description = "The topics, in order of name.", body = Vec<TopicReport>)),
)]
pub(super) async fn list_topics(
    server: ServerState,
    auth: AuthContext,
    _: Query<NoQuery>,
) -> Result<Response, Problem> {
    let (head, authorizer) = (server.head().await?, auth.authorizer());
    let list = move || {
        let topics = head.topics().filter(|topic| authorizer.may(Describe, Resource::Topic(&topic.name)));
        Vec::from_iter(topics.map(|topic| TopicReport::visible_to(&head, topic, &authorizer)))
    };
    server.report(server.offload_if_large(SMALL_WORK_BYTES, list).await).await
}

/// Create a topic
#[utoipa::path(
    post, path = "/v1/topics", tag = "topics", request_body = CreateForm,
    responses(
        (status = 201, description = "The new topic.", body = TopicReport),
        (status = 409, description = "It exists, or the store has as many topics as it can."),
    ),
)]
pub(super) async fn create_topic(
    server: ServerState,
    auth: AuthContext,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<CreateForm>,
) -> Result<Response, Problem> {
    auth.check_create(&form.name).await?;
    server.check_writer()?;
    let new =
        NewTopic { name: form.name, partitions: form.partitions, config: form.config.unwrap_or_default().edits() };
    let permit = reserve_report(&server, new.partitions.unwrap_or(server.node.admin.defaults().partitions)).await?;
    let (id, ..) = server.node.admin.create_topic(&new, ExecutionMode::Commit).await?;
    let location = [(header::LOCATION, format!("/v1/topics/{}", new.name))];
    Ok((StatusCode::CREATED, location, report_changed_topic(&server, &auth, id, permit)?).into_response())
}

/// Describe a topic
///
/// Gives the same as `siltlog topic describe --json`.
#[utoipa::path(
    get, path = "/v1/topics/{topic}", tag = "topics", params(TopicPath),
    responses(
        (status = 200, description = "The topic.", body = TopicReport),
        (status = 404, description = "There is no such topic."),
    ),
)]
pub(super) async fn describe_topic(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
) -> Result<Response, Problem> {
    auth.check(Describe, Resource::Topic(&path.topic)).await?;
    let head = server.head().await?;
    let mut report = TopicReport::visible_to(&head, find_topic(&head, &path.topic)?, &auth.authorizer());
    if let Some(erasures) = report.erasures.as_mut().filter(|_| server.node.manifest.store().is_directory()) {
        erasures.set_unversioned();
    }
    server.report(report).await
}

/// Add partitions or change settings
///
/// Stricter retention or key compaction takes effect at the compactor's next pass, without asking for confirmation. The
/// preview shows what would be removed.
#[utoipa::path(
    patch, path = "/v1/topics/{topic}", tag = "topics", params(TopicPath), request_body = AlterForm,
    responses(
        (status = 200, description = "The topic as it is now.", body = TopicReport),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`, or keeps being changed by someone else."),
    ),
)]
pub(super) async fn alter_topic(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<AlterForm>,
) -> Result<Response, Problem> {
    form.authorize(&auth, &path.topic).await?;
    server.check_writer()?;
    let (id, change) = form.alteration(&server, &path.topic).await?;
    let count = server.node.manifest.snapshot().topic(id).map_or(0, Topic::partition_count);
    let permit = reserve_report(&server, change.partitions.unwrap_or(count)).await?;
    server.node.admin.alter_topic(&TopicRef::Id(id), &change, ExecutionMode::Commit).await?;
    report_changed_topic(&server, &auth, id, permit)
}

/// Preview a change
///
/// Checks the change, and says what the compactor would then remove from the topic and what each group would lose. It
/// changes nothing.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/preview", tag = "topics", params(TopicPath), request_body = AlterForm,
    responses(
        (status = 200, description = "What would be removed.", body = Preview),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`."),
    ),
)]
pub(super) async fn preview_topic(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<AlterForm>,
) -> Result<Response, Problem> {
    form.authorize(&auth, &path.topic).await?;
    let (id, change) = form.alteration(&server, &path.topic).await?;
    server.report(preview(&server, &auth, &AdminOperation::AlterTopic { topic: id, change }).await?).await
}

/// Delete a topic
///
/// The topic's name is free at once, and the topic can be restored for a day.
#[utoipa::path(
    delete, path = "/v1/topics/{topic}", tag = "topics", params(TopicPath, DeleteQuery),
    responses(
        (status = 200, description = "With `dry_run`, what would be removed.", body = Preview),
        (status = 204, description = "It is deleted."),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`."),
    ),
)]
pub(super) async fn delete_topic(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<TopicPath>,
    Query(query): Query<DeleteQuery>,
    _: NoBody,
) -> Result<Response, Problem> {
    auth.check(Delete, Resource::Topic(&path.topic)).await?;
    server.check_writer()?;
    let topic = find_same_topic(&*server.head().await?, &path.topic, query.id.as_deref())?.id;
    let operation = AdminOperation::DeleteTopic { topic, purge: query.purge.unwrap_or(false) };
    preview_or_perform(&server, &auth, &operation, query.dry_run).await
}

/// Restore a topic
///
/// Brings back a topic that was deleted under this name.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/restore", tag = "topics", params(TopicPath), request_body = RestoreForm,
    responses(
        (status = 204, description = "It is restored."),
        (status = 404, description = "There is none to restore."),
        (status = 409, description = "It is not deleted, or another topic has the name."),
    ),
)]
pub(super) async fn restore_topic(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<RestoreForm>,
) -> Result<StatusCode, Problem> {
    let new_name = form.new_name.as_ref().unwrap_or(&path.topic);
    auth.check(Delete, Resource::Topic(&path.topic)).await?;
    auth.check_create(new_name).await?;
    if *new_name != path.topic {
        // Under another name, the topic's records can be read by whoever may read that name.
        auth.check(Read, Resource::Topic(&path.topic)).await?;
    }
    server.check_writer()?;
    match server.node.admin.restore_topic(&path.topic, form.id.as_deref(), new_name).await {
        Err(AdminError::NoSuchDeletedTopic { name, id: None })
            if server.node.manifest.snapshot().topic_named(&name).is_some() =>
        {
            Err(Code::TopicExists.because(format!("the topic {name:?} has not been deleted")))
        }
        restored => Ok(restored.map(|()| StatusCode::NO_CONTENT)?),
    }
}

/// List the settings that a topic can have
#[utoipa::path(
    get, path = "/v1/settings", tag = "topics",
    responses((status = 200, description = "The settings, in order of name.", body = Vec<SettingReport>)),
)]
pub(super) async fn list_settings(server: ServerState, _: Query<NoQuery>) -> Json<Vec<SettingReport>> {
    let new_topic = TopicConfig::new(server.node.admin.defaults().config());
    let report = |&Setting { name, default, meaning, .. }| SettingReport {
        name,
        default,
        new_topic_default: new_topic.value(name).to_owned(),
        meaning,
    };
    Json(SETTINGS.iter().map(report).collect())
}

/// Finds the topic with this name, and fails if it has taken the place of the one with `id`.
pub(super) fn find_same_topic<'a>(head: &'a State, name: &str, id: Option<&str>) -> Result<&'a Topic, Problem> {
    let topic = Some(find_topic(head, name)?).filter(|topic| id.is_none_or(|id| topic.id.to_string() == id));
    topic.ok_or_else(|| {
        Code::Changed.because(format!("the topic {name:?} is no longer the same one: another has taken its name"))
    })
}

/// Reserves memory for the report of a topic with this many partitions, before the change that it will report.
async fn reserve_report(server: &HttpServer, partitions: u32) -> Result<ResponsePermit, Problem> {
    server.responses.reserve(partitions as usize * PARTITION_REPORT_BYTES).await
}

/// Answers with the topic as it is after a change that has been committed.
fn report_changed_topic(
    server: &HttpServer,
    auth: &AuthContext,
    id: TopicId,
    permit: ResponsePermit,
) -> Result<Response, Problem> {
    let state = server.node.manifest.snapshot();
    let report = state.any_topic(id).map(|topic| TopicReport::visible_to(&state, topic, &auth.authorizer()));
    let report = report.ok_or_else(|| Code::NoSuchTopic.because("the topic has been purged meanwhile"))?;
    Ok(response::json(vec![permit.fill(response::to_json(&report))]))
}

impl AlterForm {
    async fn authorize(&self, auth: &AuthContext, topic: &str) -> Result<(), Problem> {
        let needed = [self.partitions.map(|_| Alter), self.config.as_ref().map(|_| AlterConfigs), Some(Describe)];
        for operation in needed.into_iter().flatten() {
            auth.check(operation, Resource::Topic(topic)).await?;
        }
        Ok(())
    }

    /// The topic's id and the change to make. Asking for the partition count that the topic already has is not an
    /// error, so that a request can be sent twice.
    async fn alteration(self, server: &HttpServer, name: &str) -> Result<(TopicId, TopicChange), Problem> {
        let head = server.head().await?;
        let topic = find_same_topic(&head, name, self.id.as_deref())?;
        let partitions = self.partitions.filter(|count| *count != topic.partition_count());
        Ok((
            topic.id,
            TopicChange { partitions, edits: self.config.unwrap_or_default().edits(), replaces_config: false },
        ))
    }
}

impl Config {
    fn edits(self) -> Vec<ConfigEdit> {
        let op = |value: SettingValue| match value {
            SettingValue::Text(text) => EditOp::Set(text),
            SettingValue::Number(number) => EditOp::Set(number.to_string()),
            SettingValue::Flag(is_on) => EditOp::Set(is_on.to_string()),
            SettingValue::Null => EditOp::Unset,
        };
        self.0.into_iter().map(|(name, value)| ConfigEdit { name, op: op(value) }).collect()
    }
}
