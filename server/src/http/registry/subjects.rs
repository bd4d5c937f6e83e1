//! The routes under `/subjects` and `/compatibility`.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::IntoResponse;
use serde_json::json;
use siltlog_admin::ExecutionMode;
use siltlog_admin::schemas::{Deletion, Registration, SchemaError, VersionSpec, find_subject, find_version};
use siltlog_metadata::State;
use siltlog_metadata::access::AclOperation::{AlterConfigs, Delete, Describe, Read, Write};
use siltlog_metadata::access::Resource;

use super::error::RegistryError;
use super::request::Call;
use super::response::{Answer, SchemaReport};
use super::schemas::may_read;
use crate::http::body::NoBody;
use crate::http::response::to_json;

/// Which subjects or versions a list has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listed {
    Live,
    All,
    Deleted,
}

impl Listed {
    fn requested(call: &mut Call) -> Result<Self, RegistryError> {
        // Python's client has its own spelling.
        Ok(match [call.flag("deleted")?, call.flag("deletedOnly")?, call.flag("deleted_only")?] {
            [false, false, false] => Self::Live,
            [true, false, false] => Self::All,
            _ => Self::Deleted,
        })
    }

    fn includes(self, is_deleted: bool) -> bool {
        self == Self::All || is_deleted == (self == Self::Deleted)
    }
}

pub(super) async fn list(mut call: Call) -> Answer {
    let (prefix, listed, page) = (call.subject_prefix(), Listed::requested(&mut call)?, call.page()?);
    call.finish_query()?;
    let (head, authorizer) = call.head().await?;
    let write = move |state: &State| {
        to_json(&page.of(state.schemas().subjects().filter(|subject| {
            subject.starts_with(&prefix)
                && listed.includes(state.schemas().latest(subject).is_none())
                && authorizer.may(Describe, Resource::Subject(subject))
        })))
    };
    call.answer_with(call.scan(head, write).await).await
}

pub(super) async fn versions(mut call: Call) -> Answer {
    let (subject, listed, page) = (call.subject(Describe).await?, Listed::requested(&mut call)?, call.page()?);
    call.finish_query()?;
    let head = call.server.head().await?;
    let versions = find_subject(head.schemas(), &subject, listed != Listed::Live)?;
    let numbers = page.of(versions.filter(|found| listed.includes(found.is_deleted)).map(|found| found.version));
    call.answer(numbers).await
}

pub(super) async fn version(mut call: Call) -> Answer {
    let (subject, spec, with_deleted, serialized) = read_version_request(&mut call).await?;
    answer_with_version(&call, &call.server.head().await?, &subject, spec, with_deleted, serialized).await
}

pub(super) async fn text(mut call: Call) -> Answer {
    let (subject, spec, with_deleted, serialized) = read_version_request(&mut call).await?;
    let head = call.server.head().await?;
    let found = find_version(head.schemas(), &subject, spec, with_deleted)?;
    call.answer_with(call.text_of(&head, found.schema, serialized).await?.into_bytes()).await
}

/// Returns the subject, the version, whether that may be soft-deleted, and whether a descriptor is wanted.
async fn read_version_request(call: &mut Call) -> Result<(String, VersionSpec, bool, bool), RegistryError> {
    let (subject, spec) = (call.subject(Read).await?, call.version()?.unwrap_or(VersionSpec::Latest));
    let (with_deleted, serialized) = (call.flag("deleted")?, call.wants_serialized()?);
    call.finish_query()?;
    Ok((subject, spec, with_deleted, serialized))
}

async fn answer_with_version(
    call: &Call,
    state: &Arc<State>,
    subject: &str,
    spec: VersionSpec,
    with_deleted: bool,
    serialized: bool,
) -> Answer {
    let found = find_version(state.schemas(), subject, spec, with_deleted)?;
    let text = call.text_of(state, found.schema, serialized).await?;
    call.answer(SchemaReport::of_version(found).with_text(&text)).await
}

/// Lists the ids of the schemas that refer to a version and are not deleted.
pub(super) async fn referrers(mut call: Call) -> Answer {
    let (subject, spec, page) =
        (call.subject(Read).await?, call.version()?.unwrap_or(VersionSpec::Latest), call.page()?);
    call.finish_query()?;
    let (head, authorizer) = call.head().await?;
    let version = find_version(head.schemas(), &subject, spec, spec != VersionSpec::Latest)?.version;
    let write = move |state: &State| {
        let referrers = state.schemas().referrers(&subject, version);
        let visible = referrers.filter(|found| !found.is_deleted && may_read(&authorizer, found.subject));
        to_json(&page.of(BTreeSet::from_iter(visible.map(|found| found.id())).into_iter()))
    };
    call.answer_with(call.scan(head, write).await).await
}

pub(super) async fn look_up(mut call: Call, body: Body) -> Answer {
    let (subject, with_deleted, serialized) =
        (call.subject(Read).await?, call.flag("deleted")?, call.wants_serialized()?);
    let (new, _, _memory) = call.schema(body).await?;
    let (head, authorizer) = call.head().await?;
    let version = call.server.node.admin.look_up_schema(head.clone(), &subject, new, with_deleted, &authorizer).await?;
    answer_with_version(&call, &head, &subject, VersionSpec::Number(version), with_deleted, serialized).await
}

/// The response has no schema, because Python's client would cache that text in place of the descriptor that it sent.
pub(super) async fn register(mut call: Call, body: Body) -> Answer {
    let subject = call.subject(Write).await?;
    let (new, given, _memory) = call.schema(body).await?;
    let mut authorizer = call.auth.authorizer();
    if !authorizer.is_unlimited() && !new.references.is_empty() {
        // The right to read a referenced subject may just have been granted.
        authorizer = call.head().await?.1;
    }
    if given.id.is_some() {
        // All subjects share the ids, so whoever chooses one could take the last that there is.
        call.auth.check(AlterConfigs, Resource::Cluster).await?;
    }
    let writer = call.server.check_writer();
    let mode = if writer.is_ok() { ExecutionMode::Commit } else { ExecutionMode::DryRun };
    let registered = call.server.node.admin.register_schema(&subject, new, given, &authorizer, mode).await?;
    let Some(Registration { id, version, guid, .. }) = registered else {
        return Err(writer.map_or_else(RegistryError::from, |()| SchemaError::Contended.into()));
    };
    call.answer(json!({"id": id, "version": version, "guid": guid})).await
}

pub(super) async fn check(mut call: Call, body: Body) -> Answer {
    let (subject, spec, is_verbose) = (call.subject(Read).await?, call.version()?, call.flag("verbose")?);
    let (new, _, _memory) = call.schema(body).await?;
    let (head, authorizer) = call.head().await?;
    let messages = call.server.node.admin.check_compatibility(head, &subject, spec, new, &authorizer).await?.messages;
    let mut report = json!({"is_compatible": messages.is_empty()});
    if is_verbose {
        report["messages"] = json!(messages);
    }
    call.answer(report).await
}

/// Deletes a subject and answers with its versions' numbers, or deletes one version and answers with its number.
pub(super) async fn delete(mut call: Call, _: NoBody) -> Answer {
    let (subject, spec) = (call.subject(Delete).await?, call.version()?);
    let deletion = if call.flag("permanent")? { Deletion::Permanent } else { Deletion::Soft };
    call.finish_query()?;
    call.server.check_writer()?;
    let deleted = call.server.node.admin.delete_schemas(&subject, spec, deletion, &call.auth.authorizer()).await?;
    let numbers = Vec::from_iter(deleted.versions().iter().map(|deleted| deleted.version));
    // This takes nothing from the budget, since the client could not be told to try again.
    Ok(Json(if spec.is_some() { json!(numbers[0]) } else { json!(numbers) }).into_response())
}
