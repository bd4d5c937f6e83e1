use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::Shared;
use crate::http::LIGHT_BYTES;
use crate::http::problem::{Code, Problem};
use crate::metrics::scrape;

/// Longer than a read that is hedged takes, and short enough for a probe.
const READ_PATIENCE: Duration = Duration::from_secs(3);
/// Longer than any failover.
const COMMIT_PATIENCE: Duration = Duration::from_secs(10);

/// Whether the process is alive
#[utoipa::path(get, path = "/healthz", tag = "operations", responses((status = 200, description = "It is.", body = String)))]
pub(super) async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether the node can serve
///
/// It has just read the head of the manifest from the bucket, and none of its writes is stuck.
#[utoipa::path(
    get, path = "/readyz", tag = "operations",
    responses((status = 200, description = "It can.", body = String), (status = 503, description = "It cannot, and says why.")),
)]
pub(super) async fn readyz(door: Shared) -> Result<&'static str, Problem> {
    let manifest = &door.node.manifest;
    let head = tokio::time::timeout(READ_PATIENCE, door.head()).await;
    head.map_err(|_| Code::Unavailable.because("the store does not answer"))??;
    // With nothing wrong, a submission may wait for two flush intervals.
    if manifest.waited().is_some_and(|waited| waited > COMMIT_PATIENCE + 2 * door.options.flush_interval) {
        return Err(Code::Unavailable.because(format!("commits do not land: {}", manifest.explain_delay())));
    }
    Ok("ready\n")
}

/// Metrics, for Prometheus
#[utoipa::path(
    get, path = "/metrics", tag = "operations",
    responses((status = 200, description = "In Prometheus's text format.", body = String)),
)]
pub(super) async fn metrics(door: Shared) -> Result<Response, Problem> {
    let (groups, scraped) = (door.groups.reports(&door.node).await.ok(), door.0.clone());
    let page = move || scrape(&scraped.node, groups.as_deref(), scraped.options.metrics_partitions);
    let page = door.scraped.lodge(door.work(LIGHT_BYTES, page).await.into_bytes()).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response())
}
