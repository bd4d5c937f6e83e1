//! The routes under `/config` and `/mode`. Without a subject, they are about the whole registry.

use axum::body::Body;
use serde::Deserialize;
use serde_json::json;
use siltlog_metadata::access::{AclOperation, Resource};
use siltlog_metadata::schemas::{CompatibilityLevel, RegistryMode, WHOLE_REGISTRY};

use super::error::{ErrorCode, RegistryError};
use super::request::{Call, OtherMembers, refuse_others};
use super::response::Answer;
use crate::http::body::NoBody;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LevelBody {
    compatibility: Option<String>,
    /// This is the name in responses, which some clients send back.
    compatibility_level: Option<String>,
    #[serde(flatten)]
    others: OtherMembers,
}

#[derive(Deserialize)]
struct ModeBody {
    mode: Option<String>,
    #[serde(flatten)]
    others: OtherMembers,
}

pub(super) async fn level(mut call: Call) -> Answer {
    let (subject, inherits) = begin_reading(&mut call).await?;
    let head = call.server.head().await?;
    let level = if inherits { Some(head.schemas().level(&subject)) } else { head.schemas().own_level(&subject) };
    let level = level.ok_or_else(|| ErrorCode::NoOwnLevel.because(has_none(&subject, "compatibility level")))?;
    call.answer(json!({"compatibilityLevel": level.name()})).await
}

pub(super) async fn set_level(call: Call, body: Body) -> Answer {
    let subject = begin_changing(&call).await?;
    let (body, _) = call.object::<LevelBody>(body).await?;
    refuse_others(&body.others)?;
    let level = body.compatibility.or(body.compatibility_level).and_then(|name| CompatibilityLevel::from_name(&name));
    let level = level.ok_or_else(|| {
        let names = Vec::from_iter(CompatibilityLevel::ALL.iter().map(|level| level.name()));
        ErrorCode::InvalidLevel.because(format!("compatibility must be one of {}", names.join(", ")))
    })?;
    call.server.node.admin.set_compatibility_level(subject.as_deref(), Some(level)).await?;
    call.answer(json!({"compatibility": level.name()})).await
}

/// Answers with the level that was removed.
pub(super) async fn remove_level(call: Call, _: NoBody) -> Answer {
    let subject = begin_changing(&call).await?;
    let removed = call.server.node.admin.set_compatibility_level(subject.as_deref(), None).await?;
    call.answer(json!({"compatibilityLevel": or_default(removed, subject, "compatibility level")?.name()})).await
}

pub(super) async fn mode(mut call: Call) -> Answer {
    let (subject, inherits) = begin_reading(&mut call).await?;
    let head = call.server.head().await?;
    let mode = if inherits { Some(head.schemas().mode(&subject)) } else { head.schemas().own_mode(&subject) };
    let mode = mode.ok_or_else(|| ErrorCode::NoOwnMode.because(has_none(&subject, "mode")))?;
    call.answer(json!({"mode": mode.name()})).await
}

pub(super) async fn set_mode(mut call: Call, body: Body) -> Answer {
    let force = call.flag("force")?;
    let subject = begin_changing(&call).await?;
    let (body, _) = call.object::<ModeBody>(body).await?;
    refuse_others(&body.others)?;
    let mode = body.mode.and_then(|name| RegistryMode::from_name(&name));
    let mode = mode.ok_or_else(|| ErrorCode::InvalidMode.because("mode must be READWRITE, READONLY or IMPORT"))?;
    call.server.node.admin.set_registry_mode(subject.as_deref(), Some(mode), force).await?;
    call.answer(json!({"mode": mode.name()})).await
}

/// Answers with the mode that was removed.
pub(super) async fn remove_mode(call: Call, _: NoBody) -> Answer {
    let subject = begin_changing(&call).await?;
    let removed = call.server.node.admin.set_registry_mode(subject.as_deref(), None, false).await?;
    call.answer(json!({"mode": or_default(removed, subject, "mode")?.name()})).await
}

/// Returns whose setting is asked for, and whether an inherited one will do. Every user may see the registry's own
/// settings, since they apply to each user's subjects.
async fn begin_reading(call: &mut Call) -> Result<(String, bool), RegistryError> {
    let inherits = call.flag("defaultToGlobal")?;
    call.finish_query()?;
    match call.segment("subject") {
        Some(_) => Ok((call.subject(AclOperation::Describe).await?, inherits)),
        None => Ok((WHOLE_REGISTRY.to_owned(), true)),
    }
}

/// Checks that this user may make the change at this node, and returns the path's subject if it has one.
async fn begin_changing(call: &Call) -> Result<Option<String>, RegistryError> {
    let subject = match call.segment("subject") {
        Some(_) => Some(call.subject(AclOperation::AlterConfigs).await?),
        None => call.auth.check(AclOperation::AlterConfigs, Resource::Cluster).await.map(|()| None)?,
    };
    call.finish_query()?;
    call.server.check_writer()?;
    Ok(subject)
}

/// The setting that was removed. The registry always had one, if only the default.
fn or_default<T: Default>(removed: Option<T>, subject: Option<String>, noun: &str) -> Result<T, RegistryError> {
    match (removed, subject) {
        (None, Some(subject)) => Err(ErrorCode::NoSuchSubject.because(has_none(&subject, noun))),
        (removed, _) => Ok(removed.unwrap_or_default()),
    }
}

fn has_none(subject: &str, noun: &str) -> String {
    format!("subject {subject:?} has no {noun} of its own")
}
