//! Previews or performs the operations that can remove records, as a request's `dry_run` asks.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use siltlog_admin::{AdminOperation, Preview};
use utoipa::IntoParams;

use crate::http::HttpServer;
use crate::http::auth::AuthContext;
use crate::http::problem::Problem;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DryRunQuery {
    /// Give the preview, and change nothing.
    pub dry_run: Option<bool>,
}

/// The operation's preview, limited to what the request's principal may see.
pub(super) async fn preview(
    server: &HttpServer,
    auth: &AuthContext,
    operation: &AdminOperation,
) -> Result<Preview, Problem> {
    server.head().await?;
    Ok(server.node.admin.preview(&server.node.reader, operation, &auth.authorizer()).await?)
}

/// Answers a dry run with the preview. Otherwise it performs the operation, and answers with no content.
pub(super) async fn preview_or_perform(
    server: &HttpServer,
    auth: &AuthContext,
    operation: &AdminOperation,
    dry_run: Option<bool>,
) -> Result<Response, Problem> {
    server.check_writer()?;
    if dry_run == Some(true) {
        return server.report(preview(server, auth, operation).await?).await;
    }
    server.node.admin.perform(&server.node.reader, operation).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
