//! The route that erases keys from a topic. The keys are in the body, because URLs end up in logs.

use axum::extract::{Path, Query};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use siltlog_admin::{AdminOperation, KeysToErase, Preview};
use siltlog_metadata::access::AclOperation::{Delete, Read};
use siltlog_metadata::access::Resource;
use siltlog_records::decode::SchemaCatalog;
use utoipa::ToSchema;

use super::operation::preview;
use super::topics::find_same_topic;
use super::{NoQuery, ServerState, TopicPath};
use crate::http::auth::AuthContext;
use crate::http::body::JsonObject;
use crate::http::problem::{Code, Problem};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EraseForm {
    /// The keys, each as a search's `key` takes it. A key that has a schema is also found by its JSON.
    // The type is checked by hand, because serde's error would quote a key.
    #[schema(value_type = Vec<String>, min_items = 1, max_items = 100000, example = json!(["customer-42"]))]
    keys: Value,
    /// Every key is written in hex, and stands for those bytes.
    hex: Option<bool>,
    /// Go ahead only if the topic of this name still has this `id`.
    id: Option<String>,
    /// Give the preview, and change nothing.
    dry_run: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct EraseOutcome {
    /// It is false for a dry run.
    is_erased: bool,
    preview: Preview,
}

/// Erase keys
///
/// Removes all the records that the keys have in the topic, for good. Other records keep their offsets. The erased
/// records become unreadable at once, and the topic's `erasures` then say where their bytes remain. The answer comes
/// once the topic has been searched, which takes long if it is large.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/erase", tag = "topics", params(TopicPath), request_body = EraseForm,
    responses(
        (status = 200, description = "What was erased, or with `dry_run` what would be.", body = EraseOutcome),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The topic has another `id`, or the store has as many erased keys as it can."),
    ),
)]
pub(super) async fn erase_keys(
    server: ServerState,
    auth: AuthContext,
    Path(path): Path<TopicPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<EraseForm>,
) -> Result<Response, Problem> {
    auth.check(Delete, Resource::Topic(&path.topic)).await?;
    // The answer tells which keys the topic has.
    auth.check(Read, Resource::Topic(&path.topic)).await?;
    server.check_writer()?;
    let texts = form.keys.as_array().and_then(|keys| keys.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
    let texts = texts.ok_or_else(|| Code::Malformed.because("keys: it must be a list of strings"))?;
    let keys = KeysToErase::new(texts, form.hex.unwrap_or_default(), |index| format!("key {}", index + 1))?;
    let topic = find_same_topic(&*server.head().await?, &path.topic, form.id.as_deref())?.id;
    let (node, manifest) = (&server.node, server.node.manifest.clone());
    // With only the schemas that the user may read, the erasure would miss records and not say so.
    let catalog = SchemaCatalog::of_state(move || manifest.snapshot());
    let plan = node.admin.plan_erasure(&node.reader, topic, &keys, catalog, &|_| {}).await?;
    let operation = AdminOperation::EraseKeys(Box::new(plan));
    let (preview, is_erased) = (preview(&server, &auth, &operation).await?, form.dry_run != Some(true));
    if is_erased {
        node.admin.perform(&node.reader, &operation).await?;
    }
    server.report(EraseOutcome { is_erased, preview }).await
}
