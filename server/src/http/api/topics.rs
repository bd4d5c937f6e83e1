use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use siltlog_admin::{AdminError, AdminOperation, Alteration, ConfigEdit, EditOp, Mode, NewTopic, Preview, TopicReport};
use siltlog_metadata::access::AclOperation::{Alter, AlterConfigs, Delete, Describe, Read};
use siltlog_metadata::access::Resource;
use siltlog_metadata::settings::{SETTINGS, Setting};
use siltlog_metadata::{State, Topic, TopicConfig, TopicId, TopicRef};
use siltlog_records::record::whole_number;
use utoipa::{IntoParams, ToSchema};

use super::operation::{preview, preview_or_perform};
use super::{NoQuery, Shared, TopicPath, find_topic};
use crate::http::answer::ResponsePermit;
use crate::http::body::{NoBody, Object};
use crate::http::login::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::{Door, LIGHT_BYTES, answer};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewTopic)]
pub(super) struct CreateForm {
    #[schema(example = "orders", pattern = "^[A-Za-z0-9._-]{1,249}$")]
    name: String,
    /// By default, the node's `--default-partitions`.
    #[schema(minimum = 1, maximum = 100000)]
    #[serde(default, deserialize_with = "whole_number")]
    partitions: Option<u32>,
    /// Settings, by Kafka's names.
    config: Option<Config>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = TopicChange)]
pub(super) struct AlterForm {
    /// The new total. It cannot go down, and when it goes up, keys move to other partitions.
    #[schema(minimum = 1, maximum = 100000)]
    #[serde(default, deserialize_with = "whole_number")]
    partitions: Option<u32>,
    /// The settings to change. Null puts one back to its default.
    config: Option<Config>,
    /// Only if the topic of this name still has this `id`.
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
    /// Another name for it.
    #[serde(rename = "as")]
    new_name: Option<String>,
    /// Which of the topics that were deleted under this name, by the `id` that `/v1/usage` gives. By default, the last.
    id: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DeleteQuery {
    /// Make it impossible to restore.
    purge: Option<bool>,
    /// Only if the topic of this name still has this `id`.
    id: Option<String>,
    /// Give the preview, and change nothing.
    dry_run: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct SettingReport {
    name: &'static str,
    /// What a topic has where the setting is not set.
    default: &'static str,
    /// What this node gives a topic that is created without the setting.
    new_topic_default: String,
    meaning: &'static str,
}

/// About, as JSON.
const PARTITION_REPORT_BYTES: usize = 128;

/// List the topics
///
/// As `siltlog topic list --json`.
#[utoipa::path(
    get, path = "/v1/topics", tag = "topics",
    responses((status = 200, description = "By name.", body = Vec<TopicReport>)),
)]
pub(super) async fn list_topics(door: Shared, visitor: AuthContext, _: Query<NoQuery>) -> Result<Response, Problem> {
    let (head, rights) = (door.head().await?, visitor.rights());
    let list = move || {
        let topics = head.topics().filter(|topic| rights.may(Describe, Resource::Topic(&topic.name)));
        Vec::from_iter(topics.map(|topic| TopicReport::seen_with(topic, &rights)))
    };
    door.report(door.work(LIGHT_BYTES, list).await).await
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
    door: Shared,
    visitor: AuthContext,
    _: Query<NoQuery>,
    Object(form): Object<CreateForm>,
) -> Result<Response, Problem> {
    visitor.check_create(&form.name).await?;
    door.check_writer()?;
    let new =
        NewTopic { name: form.name, partitions: form.partitions, config: form.config.unwrap_or_default().edits() };
    let berth = berth_for(&door, new.partitions.unwrap_or(door.node.admin.defaults().partitions)).await?;
    let (id, ..) = door.node.admin.create(&new, Mode::Commit).await?;
    let location = [(header::LOCATION, format!("/v1/topics/{}", new.name))];
    Ok((StatusCode::CREATED, location, changed(&door, &visitor, id, berth)?).into_response())
}

/// Describe a topic
///
/// As `siltlog topic describe --json`.
#[utoipa::path(
    get, path = "/v1/topics/{topic}", tag = "topics", params(TopicPath),
    responses(
        (status = 200, description = "The topic.", body = TopicReport),
        (status = 404, description = "There is no such topic."),
    ),
)]
pub(super) async fn describe_topic(
    door: Shared,
    visitor: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
) -> Result<Response, Problem> {
    visitor.check(Describe, Resource::Topic(&path.topic)).await?;
    let report = TopicReport::seen_with(find_topic(&*door.head().await?, &path.topic)?, &visitor.rights());
    door.report(report).await
}

/// Add partitions or change settings
///
/// Stricter retention or key compaction takes effect at the compactor's next pass, with no question; the preview shows what would go.
#[utoipa::path(
    patch, path = "/v1/topics/{topic}", tag = "topics", params(TopicPath), request_body = AlterForm,
    responses(
        (status = 200, description = "The topic as it is now.", body = TopicReport),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`, or keeps being changed by someone else."),
    ),
)]
pub(super) async fn alter_topic(
    door: Shared,
    visitor: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    Object(form): Object<AlterForm>,
) -> Result<Response, Problem> {
    form.check_rights(&visitor, &path.topic).await?;
    door.check_writer()?;
    let (id, change) = form.alteration(&door, &path.topic).await?;
    let count = door.node.manifest.snapshot().topic(id).map_or(0, Topic::partition_count);
    let berth = berth_for(&door, change.partitions.unwrap_or(count)).await?;
    door.node.admin.alter(&TopicRef::Id(id), &change, Mode::Commit).await?;
    changed(&door, &visitor, id, berth)
}

/// Preview a change
///
/// Checks it, and says what the compactor would then take, from the topic and from each group. It changes nothing.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/preview", tag = "topics", params(TopicPath), request_body = AlterForm,
    responses(
        (status = 200, description = "What would go.", body = Preview),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`."),
    ),
)]
pub(super) async fn preview_topic(
    door: Shared,
    visitor: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    Object(form): Object<AlterForm>,
) -> Result<Response, Problem> {
    form.check_rights(&visitor, &path.topic).await?;
    let (id, change) = form.alteration(&door, &path.topic).await?;
    door.report(preview(&door, &visitor, &AdminOperation::AlterTopic { topic: id, change }).await?).await
}

/// Delete a topic
///
/// Its name is free at once, and it can be restored for a day.
#[utoipa::path(
    delete, path = "/v1/topics/{topic}", tag = "topics", params(TopicPath, DeleteQuery),
    responses(
        (status = 200, description = "With `dry_run`, what would go.", body = Preview),
        (status = 204, description = "It is deleted."),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`."),
    ),
)]
pub(super) async fn delete_topic(
    door: Shared,
    visitor: AuthContext,
    Path(path): Path<TopicPath>,
    Query(query): Query<DeleteQuery>,
    _: NoBody,
) -> Result<Response, Problem> {
    visitor.check(Delete, Resource::Topic(&path.topic)).await?;
    door.check_writer()?;
    let topic = find_same_topic(&*door.head().await?, &path.topic, query.id.as_deref())?.id;
    let operation = AdminOperation::DeleteTopic { topic, purge: query.purge.unwrap_or(false) };
    preview_or_perform(&door, &visitor, &operation, query.dry_run).await
}

/// Restore a topic
///
/// Brings back one that was deleted under this name.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/restore", tag = "topics", params(TopicPath), request_body = RestoreForm,
    responses(
        (status = 204, description = "It is restored."),
        (status = 404, description = "There is none to restore."),
        (status = 409, description = "It is not deleted, or another topic has the name."),
    ),
)]
pub(super) async fn restore_topic(
    door: Shared,
    visitor: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    Object(form): Object<RestoreForm>,
) -> Result<StatusCode, Problem> {
    let new_name = form.new_name.as_ref().unwrap_or(&path.topic);
    visitor.check(Delete, Resource::Topic(&path.topic)).await?;
    visitor.check_create(new_name).await?;
    if *new_name != path.topic {
        // Under another name, its records are open to that name's readers.
        visitor.check(Read, Resource::Topic(&path.topic)).await?;
    }
    door.check_writer()?;
    match door.node.admin.restore(&path.topic, form.id.as_deref(), new_name).await {
        Err(AdminError::NoSuchDeletedTopic { name, id: None })
            if door.node.manifest.snapshot().topic_named(&name).is_some() =>
        {
            Err(Code::TopicExists.because(format!("the topic {name:?} has not been deleted")))
        }
        restored => Ok(restored.map(|()| StatusCode::NO_CONTENT)?),
    }
}

/// List the settings that a topic can have
#[utoipa::path(
    get, path = "/v1/settings", tag = "topics",
    responses((status = 200, description = "By name.", body = Vec<SettingReport>)),
)]
pub(super) async fn list_settings(door: Shared, _: Query<NoQuery>) -> Json<Vec<SettingReport>> {
    let new_topic = TopicConfig::new(door.node.admin.defaults().config());
    let report = |&Setting { name, default, meaning, .. }| SettingReport {
        name,
        default,
        new_topic_default: new_topic.value(name).to_owned(),
        meaning,
    };
    Json(SETTINGS.iter().map(report).collect())
}

/// The topic with this name, unless it has taken the place of the one with `id`.
fn find_same_topic<'a>(head: &'a State, name: &str, id: Option<&str>) -> Result<&'a Topic, Problem> {
    let topic = Some(find_topic(head, name)?).filter(|topic| id.is_none_or(|id| topic.id.to_string() == id));
    topic.ok_or_else(|| {
        Code::Changed.because(format!("the topic {name:?} is no longer the same one: another has taken its name"))
    })
}

async fn berth_for(door: &Door, partitions: u32) -> Result<ResponsePermit, Problem> {
    door.leaving.reserve(partitions as usize * PARTITION_REPORT_BYTES).await
}

/// The topic after a change that has landed.
fn changed(door: &Door, visitor: &AuthContext, id: TopicId, berth: ResponsePermit) -> Result<Response, Problem> {
    let report =
        door.node.manifest.snapshot().any_topic(id).map(|topic| TopicReport::seen_with(topic, &visitor.rights()));
    let report = report.ok_or_else(|| Code::NoSuchTopic.because("the topic has been purged meanwhile"))?;
    Ok(answer::json(vec![berth.fill(answer::to_json(&report))]))
}

impl AlterForm {
    async fn check_rights(&self, visitor: &AuthContext, topic: &str) -> Result<(), Problem> {
        let needed = [self.partitions.map(|_| Alter), self.config.as_ref().map(|_| AlterConfigs), Some(Describe)];
        for operation in needed.into_iter().flatten() {
            visitor.check(operation, Resource::Topic(topic)).await?;
        }
        Ok(())
    }

    /// Asking for the partitions that it has is no error, so that a request can be sent twice.
    async fn alteration(self, door: &Door, name: &str) -> Result<(TopicId, Alteration), Problem> {
        let head = door.head().await?;
        let topic = find_same_topic(&head, name, self.id.as_deref())?;
        let partitions = self.partitions.filter(|count| *count != topic.partition_count());
        Ok((topic.id, Alteration { partitions, edits: self.config.unwrap_or_default().edits(), replaces: false }))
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
