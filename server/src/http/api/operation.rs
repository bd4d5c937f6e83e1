//! Dry runs of the operations that can make records go.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use siltlog_admin::{AdminOperation, Preview};
use utoipa::IntoParams;

use crate::http::Door;
use crate::http::login::AuthContext;
use crate::http::problem::Problem;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DryRunQuery {
    /// Give the preview, and change nothing.
    pub dry_run: Option<bool>,
}

/// The operation's preview, as far as the visitor may see it.
pub(super) async fn preview(
    door: &Door,
    visitor: &AuthContext,
    operation: &AdminOperation,
) -> Result<Preview, Problem> {
    door.head().await?;
    Ok(door.node.admin.preview(&door.node.reader, operation, &visitor.rights()).await?)
}

/// Answers a dry run with the preview, and anything else with no content once it is done.
pub(super) async fn preview_or_perform(
    door: &Door,
    visitor: &AuthContext,
    operation: &AdminOperation,
    dry_run: Option<bool>,
) -> Result<Response, Problem> {
    door.check_writer()?;
    if dry_run == Some(true) {
        return door.report(preview(door, visitor, operation).await?).await;
    }
    door.node.admin.perform(&door.node.reader, operation).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
