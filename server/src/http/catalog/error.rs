//! Gives every error the body that Iceberg's clients expect, whose `type` names an exception of the Java library.

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::http::problem::{Code, Problem};

pub(super) struct CatalogError {
    kind: &'static str,
    problem: Box<Problem>,
}

impl CatalogError {
    pub fn no_such_namespace(detail: String) -> Self {
        Self { kind: "NoSuchNamespaceException", problem: Code::NoSuchRoute.because(detail).into() }
    }

    pub fn no_such_route() -> Self {
        Code::NoSuchRoute.because("this catalog has no such route; its URI ends in /iceberg").into()
    }

    /// The status is 403, because after a 5xx a client would not know whether its commit had been made.
    pub fn read_only() -> Self {
        let why = "this catalog is read-only; produce to a table's topic, or change the table with `siltlog table`";
        Code::Denied.because(why).into()
    }
}

impl From<Problem> for CatalogError {
    fn from(problem: Problem) -> Self {
        let kind = match problem.code.status() {
            StatusCode::UNAUTHORIZED => "NotAuthorizedException",
            StatusCode::FORBIDDEN => "ForbiddenException",
            StatusCode::NOT_FOUND if problem.code == Code::NoSuchTable => "NoSuchTableException",
            StatusCode::NOT_FOUND => "NotFoundException",
            StatusCode::TOO_MANY_REQUESTS => "SlowDownException",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableException",
            status if status.is_client_error() => "BadRequestException",
            _ => "ServiceFailureException",
        };
        Self { kind, problem: problem.into() }
    }
}

impl IntoResponse for CatalogError {
    fn into_response(self) -> Response {
        let Self { kind, problem } = self;
        let status = problem.code.status();
        let body = json!({"error": {"message": problem.detail, "type": kind, "code": status.as_u16()}});
        let mut headers = problem.into_response().into_parts().0.headers;
        headers.remove(header::CONTENT_TYPE);
        (status, headers, Json(body)).into_response()
    }
}

/// Middleware that gives Iceberg's form to the errors of axum's extractors, and of the layers that the catalog shares
/// with the rest of the HTTP API.
pub(in crate::http) async fn answer_as_iceberg(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    let problem = match response.extensions_mut().remove::<Problem>() {
        Some(problem) => problem,
        None if response.status() == StatusCode::BAD_REQUEST && !is_json => {
            Code::Malformed.because("the path or the query cannot be read")
        }
        None => return response,
    };
    CatalogError::from(problem).into_response()
}
