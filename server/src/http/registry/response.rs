//! The bodies of the registry's responses, and their media types.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use siltlog_metadata::schemas::{Schema, SchemaReference, SchemaType, SubjectVersion};
use siltlog_metadata::{SchemaGuid, SchemaId, SchemaVersion, State};

use super::error::{ErrorCode, RegistryError};
use super::request::Call;
use crate::http::SMALL_WORK_BYTES;
use crate::http::problem::Problem;
use crate::http::response::{json, to_json};

pub(super) type Answer = Result<Response, RegistryError>;

/// A schema, or a subject's version with its schema.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SchemaReport<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<SchemaVersion>,
    id: SchemaId,
    guid: SchemaGuid,
    /// It is left out for Avro, because clients from before there were other types fail on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_type: Option<&'static str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    references: &'a [SchemaReference],
    schema: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    deleted: bool,
}

/// The media types that a client may ask for. The first is the default.
const MEDIA_TYPES: [&str; 3] =
    ["application/vnd.schemaregistry.v1+json", "application/vnd.schemaregistry+json", "application/json"];

impl<'a> SchemaReport<'a> {
    pub fn of_schema(schema: &'a Schema) -> Self {
        Self {
            subject: None,
            version: None,
            id: schema.id(),
            guid: schema.guid,
            schema_type: Some(schema.kind()).filter(|kind| *kind != SchemaType::Avro).map(SchemaType::name),
            references: &schema.references,
            schema: &schema.text,
            deleted: false,
        }
    }

    pub fn of_version(SubjectVersion { subject, version, is_deleted, schema }: SubjectVersion<'a>) -> Self {
        Self { subject: Some(subject), version: Some(version), deleted: is_deleted, ..Self::of_schema(schema) }
    }

    pub fn with_text(self, schema: &'a str) -> Self {
        Self { schema, ..self }
    }
}

impl Call {
    /// Answers with a value that takes little work to write, such as one schema.
    pub async fn answer(&self, value: impl Serialize) -> Answer {
        self.answer_with(to_json(&value)).await
    }

    pub async fn answer_with(&self, bytes: Vec<u8>) -> Answer {
        Ok(json(vec![self.server.responses.admit(bytes).await?]))
    }

    /// Runs `work`, which may go through the whole registry, where it holds up no other request.
    pub async fn scan<T: Send + 'static>(
        &self,
        state: Arc<State>,
        work: impl FnOnce(&State) -> T + Send + 'static,
    ) -> T {
        const SMALL_REGISTRY_VERSIONS: usize = 200;
        let is_small = state.schemas().version_count() < SMALL_REGISTRY_VERSIONS
            && state.schemas().size_bytes() < SMALL_WORK_BYTES;
        self.server.offload_if_large(if is_small { 0 } else { SMALL_WORK_BYTES }, move || work(&state)).await
    }

    /// The schema's text, or its descriptor if that was asked for and it has one.
    pub async fn text_of(
        &self,
        state: &Arc<State>,
        schema: &Arc<Schema>,
        serialized: bool,
    ) -> Result<String, RegistryError> {
        let descriptor = match serialized {
            true => self.server.node.admin.serialized_schema(state.clone(), schema.clone()).await?,
            false => None,
        };
        Ok(descriptor.unwrap_or_else(|| schema.text.clone()))
    }
}

/// Middleware that gives each response the media type that its client accepts, and gives Confluent's form to the errors
/// of the layers that the registry shares with the rest of the HTTP API.
pub(in crate::http) async fn answer_as_confluent(request: Request, next: Next) -> Response {
    let accepted =
        request.headers().get(header::ACCEPT).and_then(|accepted| accepted.to_str().ok()).unwrap_or_default();
    let media_type = MEDIA_TYPES.into_iter().find(|name| accepted.contains(name)).unwrap_or(MEDIA_TYPES[0]);
    let mut response = next.run(request).await;
    let error = match response.extensions_mut().remove::<Problem>() {
        Some(problem) => Some(RegistryError::from(problem)),
        None => (response.status() == StatusCode::METHOD_NOT_ALLOWED)
            .then(|| ErrorCode::MethodNotAllowed.because("the Allow header lists this route's methods")),
    };
    if let Some(error) = error {
        let mut headers = std::mem::take(response.headers_mut());
        headers.remove(header::CONTENT_LENGTH);
        response = (headers, error).into_response();
    }
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}
