//! The routes under `/schemas`, which find schemas by id or by GUID, and list them.

use std::sync::Arc;

use serde_json::json;
use siltlog_metadata::access::{AclOperation, Authorizer, Resource};
use siltlog_metadata::schemas::{Schema, SchemaType, Schemas, SubjectVersion};
use siltlog_metadata::{SchemaGuid, SchemaId, State};

use super::error::{ErrorCode, RegistryError};
use super::request::Call;
use super::response::{Answer, SchemaReport};
use crate::http::response::{json, to_json};

/// About how many bytes a version takes in a list, beside its text.
const REPORT_BYTES: usize = 256;
/// A list repeats a schema for each subject that has it, so it could be far larger than the registry.
const MAX_LIST_BYTES: usize = 64 << 20;

pub(super) async fn types(call: Call) -> Answer {
    call.finish_query()?;
    call.answer(Vec::from_iter(SchemaType::ALL.iter().map(|kind| kind.name()))).await
}

/// There is only the default context.
pub(super) async fn contexts(mut call: Call) -> Answer {
    let page = call.page()?;
    call.finish_query()?;
    call.answer(page.of(["."].into_iter())).await
}

pub(super) async fn list(mut call: Call) -> Answer {
    let (prefix, page) = (call.subject_prefix(), call.page()?);
    let (with_deleted, latest_only) = (call.flag("deleted")?, call.flag("latestOnly")?);
    call.finish_query()?;
    let (head, authorizer) = call.head().await?;
    let choose = move |state: &State| {
        let schemas = state.schemas();
        let subjects =
            schemas.subjects().filter(|subject| subject.starts_with(&prefix) && may_read(&authorizer, subject));
        let chosen = page.of(subjects.flat_map(|subject| {
            let versions = Vec::from_iter(schemas.versions(subject).filter(|found| with_deleted || !found.is_deleted));
            let older = if latest_only { versions.len().saturating_sub(1) } else { 0 };
            versions.into_iter().skip(older)
        }));
        let size_bytes = chosen.iter().map(|found| REPORT_BYTES + found.schema.text.len()).sum();
        (Vec::from_iter(chosen.iter().map(|found| (found.subject.to_owned(), found.version))), size_bytes)
    };
    let (chosen, size_bytes) = call.scan(head.clone(), choose).await;
    if size_bytes > MAX_LIST_BYTES {
        return Err(ErrorCode::TooLarge.because("the list would take more than 64 MiB; page it with offset and limit"));
    }
    let permit = call.server.responses.reserve(size_bytes).await?;
    let write = move |state: &State| {
        let versions = chosen.iter().filter_map(|(subject, version)| state.schemas().version(subject, *version));
        to_json(&Vec::from_iter(versions.map(SchemaReport::of_version)))
    };
    Ok(json(vec![permit.fill(call.scan(head, write).await)]))
}

pub(super) async fn schema(mut call: Call) -> Answer {
    let (schema, text) = find_with_text(&mut call).await?;
    call.answer(SchemaReport::of_schema(&schema).with_text(&text)).await
}

pub(super) async fn text(mut call: Call) -> Answer {
    let (_, text) = find_with_text(&mut call).await?;
    call.answer_with(text.into_bytes()).await
}

pub(super) async fn subjects(mut call: Call) -> Answer {
    list_uses(&mut call, |versions| {
        let mut subjects = Vec::from_iter(versions.iter().map(|version| json!(version.subject)));
        subjects.dedup();
        subjects
    })
    .await
}

pub(super) async fn versions(mut call: Call) -> Answer {
    list_uses(&mut call, |versions| {
        versions.iter().map(|found| json!({"subject": found.subject, "version": found.version})).collect()
    })
    .await
}

/// Answers with what `report` makes of the versions that have the path's schema, as far as the user may read them.
async fn list_uses(call: &mut Call, report: fn(&[SubjectVersion<'_>]) -> Vec<serde_json::Value>) -> Answer {
    let (with_deleted, page, _context) = (call.flag("deleted")?, call.page()?, call.parameter("subject"));
    call.finish_query()?;
    let (head, authorizer) = call.head().await?;
    let id = find(call, head.schemas(), &authorizer)?.id();
    let write = move |state: &State| {
        let uses = state.schemas().uses(id).filter(|found| with_deleted || !found.is_deleted);
        let visible = Vec::from_iter(uses.filter(|found| may_read(&authorizer, found.subject)));
        to_json(&page.of(report(&visible).into_iter()))
    };
    call.answer_with(call.scan(head, write).await).await
}

async fn find_with_text(call: &mut Call) -> Result<(Arc<Schema>, String), RegistryError> {
    // Deserializers name a subject only to choose a context, and it need not have the schema.
    let (serialized, _context) = (call.wants_serialized()?, call.parameter("subject"));
    call.finish_query()?;
    // An id never changes its meaning, so a node that knows it can answer even while the store is down.
    let mut state = call.server.node.manifest.snapshot();
    if find(call, state.schemas(), &call.auth.authorizer_in(&state)).is_err() {
        state = call.server.head().await?;
    }
    let schema = find(call, state.schemas(), &call.auth.authorizer_in(&state))?;
    Ok((schema.clone(), call.text_of(&state, schema, serialized).await?))
}

/// The schema with the path's id or GUID. One that the user may not read gives the same error as one that is missing.
fn find<'a>(call: &Call, schemas: &'a Schemas, authorizer: &Authorizer) -> Result<&'a Arc<Schema>, RegistryError> {
    let (id, guid) = (call.segment("id"), call.segment("guid"));
    let with_id = id.and_then(|id| schemas.by_id(SchemaId(id.parse().ok()?)));
    let with_guid = guid.and_then(SchemaGuid::parse).into_iter().flat_map(|guid| schemas.with_guid(guid));
    let is_readable = |schema: &&Arc<Schema>| authorizer.may_read_schema(schemas, schema.id());
    with_id.into_iter().chain(with_guid).find(is_readable).ok_or_else(|| {
        let limit = if authorizer.is_unlimited() { "" } else { " in the subjects that this user may read" };
        ErrorCode::NoSuchSchema.because(format!("there is no schema {}{limit}", id.or(guid).unwrap_or_default()))
    })
}

pub(super) fn may_read(authorizer: &Authorizer, subject: &str) -> bool {
    authorizer.may(AclOperation::Read, Resource::Subject(subject))
}
