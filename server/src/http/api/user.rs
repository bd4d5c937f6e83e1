//! Who is asking.

use axum::Json;
use axum::extract::Query;
use serde::Serialize;
use utoipa::ToSchema;

use super::NoQuery;
use crate::http::login::Visitor;

#[derive(Serialize, ToSchema)]
pub(super) struct CallerReport {
    /// Null at a node without logins.
    name: Option<String>,
    /// Whether ACLs bind this caller, so that listings may leave things out.
    limited: bool,
}

/// Who has logged in
#[utoipa::path(
    get, path = "/v1/user", tag = "operations",
    responses((status = 200, description = "The caller.", body = CallerReport)),
)]
pub(super) async fn user(visitor: Visitor, _: Query<NoQuery>) -> Json<CallerReport> {
    Json(CallerReport { name: visitor.name().map(str::to_owned), limited: !visitor.rights().is_unlimited() })
}
