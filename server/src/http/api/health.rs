//! The routes for liveness and readiness probes, and for Prometheus.

use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::Resource;

use super::ServerState;
use crate::http::auth::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::{HttpServer, SMALL_WORK_BYTES};
use crate::metrics::scrape;

/// This is longer than a hedged read takes, and short enough for a probe.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// This is longer than any failover takes, so a commit that has waited this long is stuck.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether the process is alive
#[utoipa::path(get, path = "/healthz", tag = "operations", responses((status = 200, description = "The process is alive.", body = String)))]
pub(super) async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether the node can serve
///
/// The node is ready if it has just read the head of the manifest from the bucket, none of its writes is stuck, and its
/// store is not full.
#[utoipa::path(
    get, path = "/readyz", tag = "operations",
    responses((status = 200, description = "The node is ready.", body = String), (status = 503, description = "The node is not ready, and says why.")),
)]
pub(super) async fn readyz(server: ServerState) -> Result<&'static str, Problem> {
    check_readiness(&server).await.map(|()| "ready\n").map_err(|problem| {
        match server.frontend.authenticator.needs_login() {
            // The real cause may name the store and its objects, and this route needs no login.
            true => Code::Unavailable.because("the store fails or does not answer; this node's log says how"),
            false => problem,
        }
    })
}

async fn check_readiness(server: &HttpServer) -> Result<(), Problem> {
    let manifest = &server.node.manifest;
    let head = tokio::time::timeout(READ_TIMEOUT, server.head()).await;
    head.map_err(|_| Code::Unavailable.because("the store does not answer"))??;
    manifest.store().check_room(0).map_err(|error| Code::Unavailable.because(error.to_string()))?;
    // With nothing wrong, a submission may wait for two flush intervals.
    if manifest
        .oldest_submission_wait()
        .is_some_and(|waited| waited > COMMIT_TIMEOUT + 2 * server.options.flush_interval)
    {
        return Err(Code::Unavailable.because(format!("commits do not land: {}", manifest.explain_delay())));
    }
    Ok(())
}

/// Metrics, for Prometheus
#[utoipa::path(
    get, path = "/metrics", tag = "operations",
    responses((status = 200, description = "In Prometheus's text format.", body = String)),
)]
pub(super) async fn metrics(server: ServerState, auth: AuthContext) -> Result<Response, Problem> {
    auth.check(Describe, Resource::Cluster).await?;
    let (groups, tables) = tokio::join!(server.groups.reports(&server.node), server.tables.reports(&server.node));
    let (scraped, max_partitions) = (server.0.clone(), server.options.metrics_partitions);
    let page = move || {
        scrape(&scraped.frontend, auth.authorizer(), groups.as_deref().ok(), tables.as_deref().ok(), max_partitions)
    };
    let page =
        server.metrics_responses.admit(server.offload_if_large(SMALL_WORK_BYTES, page).await.into_bytes()).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response())
}
