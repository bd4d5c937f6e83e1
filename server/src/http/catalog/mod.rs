//! The Iceberg REST catalog. It is read-only, and has one namespace.
//!
//! Invariant: no answer is stale. The tables come from the head, and a table's metadata is the newest in the bucket,
//! which is found anew for each request.

mod error;
mod login;
mod tables;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodRouter, any, get, post};

use self::error::CatalogError;
pub(super) use self::error::answer_as_iceberg;
pub(super) use self::login::log_in;
use super::HttpServer;

/// What `/v1/config` says that this catalog can do. A client refuses by itself to try anything else.
const ENDPOINTS: [&str; 6] = [
    "GET /v1/{prefix}/namespaces",
    "GET /v1/{prefix}/namespaces/{namespace}",
    "HEAD /v1/{prefix}/namespaces/{namespace}",
    "GET /v1/{prefix}/namespaces/{namespace}/tables",
    "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "HEAD /v1/{prefix}/namespaces/{namespace}/tables/{table}",
];

/// Clients send parameters that only ask for less, such as `pageSize` and `snapshots`, so unknown ones are ignored.
pub(super) fn routes() -> Router<Arc<HttpServer>> {
    let routes: [(&str, MethodRouter<_>); _] = [
        ("/config", get(tables::config)),
        ("/namespaces", get(tables::list_namespaces)),
        ("/namespaces/{namespace}", get(tables::load_namespace).head(tables::namespace_exists)),
        ("/namespaces/{namespace}/tables", get(tables::list_tables)),
        ("/namespaces/{namespace}/tables/{table}", get(tables::load_table).head(tables::table_exists)),
        // Older Java clients report on every scan without being asked to, and log a warning if that fails.
        ("/namespaces/{namespace}/tables/{table}/metrics", post(async || StatusCode::NO_CONTENT)),
    ];
    let others = Router::new()
        .route(login::TOKENS_PATH, post(login::issue_token).fallback(async || CatalogError::no_such_route()))
        .route("/iceberg/{*unknown}", any(refuse));
    routes
        .into_iter()
        .fold(others, |router, (path, methods)| router.route(&format!("/iceberg/v1{path}"), methods.fallback(refuse)))
}

async fn refuse(method: Method) -> CatalogError {
    if method.is_safe() { CatalogError::no_such_route() } else { CatalogError::read_only() }
}
