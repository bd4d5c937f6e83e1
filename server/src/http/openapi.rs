//! Serves the OpenAPI document. Each route declares its own responses, and the errors that all routes share are added
//! here.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use bytes::Bytes;
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use super::HttpServer;
use super::auth::OPEN_PATHS;
use super::problem::{MEDIA_TYPE, Problem};
use super::response::to_json;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Siltlog",
        description = "A Kafka-compatible log whose only state is a bucket. A body may be gzipped. Errors are RFC 9457 \
                       problem documents."
    ),
    components(schemas(Problem))
)]
struct Document;

const COMMON_ERRORS: [(&str, &str); 6] = [
    ("400", "The request is malformed."),
    ("401", "The node has `--auth`, and the login is missing or wrong."),
    (
        "403",
        "The user lacks a permission, the host or origin is foreign, or a change was sent to a node that is not a writer.",
    ),
    ("429", "The node is overloaded, and did nothing."),
    ("500", "An object in the store is damaged."),
    ("503", "The store cannot be reached. Nothing was changed."),
];
const BODY_ERRORS: [(&str, &str); 4] = [
    ("408", "The body stopped coming."),
    ("413", "The body or a record in it is too large."),
    ("415", "The body has an encoding other than gzip."),
    ("422", "The request is well formed, and cannot be done."),
];
const CHANGE_ERRORS: [(&str, &str); 1] =
    [("504", "The store did not answer in time. The change may or may not be made.")];

/// Builds the router for `routes`, with one more route that serves their document at `/openapi.json`.
pub(super) fn with_document(routes: OpenApiRouter<Arc<HttpServer>>, needs_login: bool) -> Router<Arc<HttpServer>> {
    let (router, document) = OpenApiRouter::with_openapi(Document::openapi()).merge(routes).split_for_parts();
    let mut document = json!(document);
    let paths = document["paths"].as_object_mut().into_iter().flatten();
    for (path, methods) in paths {
        for (method, operation) in methods.as_object_mut().into_iter().flatten() {
            add_problems(operation, method != "get" && !path.ends_with("/search") && !path.ends_with("/preview"));
            if needs_login && !OPEN_PATHS.contains(&path.as_str()) {
                operation["security"] = json!([{ "basic": [] }]);
            }
        }
    }
    if needs_login {
        document["components"]["securitySchemes"] = json!({ "basic": { "type": "http", "scheme": "basic" } });
    }
    let document = Bytes::from(to_json(&document));
    router.route("/openapi.json", get(async move || ([(header::CONTENT_TYPE, "application/json")], document.clone())))
}

/// Adds the shared errors that apply to `operation`, and gives each of its errors the schema of a problem document.
fn add_problems(operation: &mut Value, is_change: bool) {
    let body_errors = BODY_ERRORS.iter().filter(|_| operation.get("requestBody").is_some());
    for (status, description) in
        Vec::from_iter(COMMON_ERRORS.iter().chain(body_errors).chain(CHANGE_ERRORS.iter().filter(|_| is_change)))
    {
        let response = &mut operation["responses"][*status];
        if response.is_null() {
            *response = json!({ "description": description });
        }
    }
    let responses = operation["responses"].as_object_mut().into_iter().flatten();
    for (status, response) in responses.filter(|(status, _)| status.as_str() >= "400") {
        response["content"] = json!({ MEDIA_TYPE: { "schema": { "$ref": "#/components/schemas/Problem" } } });
        if ["429", "503"].contains(&status.as_str()) {
            response["headers"] =
                json!({ "Retry-After": { "description": "Seconds.", "schema": { "type": "integer" } } });
        }
    }
}
