//! The catalog's routes that read: its configuration, its namespace and its tables.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use siltlog_metadata::access::AclOperation::{Describe, Read};
use siltlog_tables::StoredMetadata;

use super::ENDPOINTS;
use super::error::CatalogError;
use crate::http::HttpServer;
use crate::http::auth::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::response;

type ServerState = axum::extract::State<Arc<HttpServer>>;

const NAMESPACE: &str = "siltlog";

#[derive(Deserialize)]
pub(super) struct NamespacesQuery {
    parent: Option<String>,
}

/// Tells clients where the bucket is, if it is not at AWS. These are only defaults, because a client may know the same
/// endpoint by another address than this node does. A table's `config` would override the client's own settings.
pub(super) async fn config(server: ServerState) -> Json<Value> {
    let store = server.node.manifest.store();
    let defaults = match store.endpoint().zip(store.region()) {
        Some((endpoint, region)) => json!({
            "s3.endpoint": endpoint,
            "s3.path-style-access": "true",
            "s3.region": region,
            "client.region": region,
        }),
        None => json!({}),
    };
    Json(json!({"defaults": defaults, "overrides": {}, "endpoints": ENDPOINTS}))
}

pub(super) async fn list_namespaces(Query(query): Query<NamespacesQuery>) -> Result<Json<Value>, CatalogError> {
    let namespaces = match query.parent.as_deref() {
        None | Some("") => json!([[NAMESPACE]]),
        Some(parent) => check_namespace(parent).map(|()| json!([]))?,
    };
    Ok(Json(json!({"namespaces": namespaces})))
}

pub(super) async fn load_namespace(Path(namespace): Path<String>) -> Result<Json<Value>, CatalogError> {
    check_namespace(&namespace).map(|()| Json(json!({"namespace": [NAMESPACE], "properties": {}})))
}

pub(super) async fn namespace_exists(Path(namespace): Path<String>) -> Result<StatusCode, CatalogError> {
    check_namespace(&namespace).map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn list_tables(
    server: ServerState,
    auth: AuthContext,
    Path(namespace): Path<String>,
) -> Result<Response, CatalogError> {
    check_namespace(&namespace)?;
    let head = server.head().await?;
    let authorizer = auth.authorizer_in(&head);
    let visible = head.tables().filter(|table| authorizer.check_table(Describe, &head, table).is_ok());
    let identifiers = visible.map(|table| json!({"namespace": [NAMESPACE], "name": table.definition.name}));
    Ok(server.report(json!({"identifiers": Vec::from_iter(identifiers)})).await?)
}

/// The metadata is passed on as it is stored, so a client reads what it would read at the table's location.
pub(super) async fn load_table(
    server: ServerState,
    auth: AuthContext,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Response, CatalogError> {
    let stored = published(&server, &auth, &namespace, &name).await?;
    let opening = format!(r#"{{"metadata-location":{},"config":{{}},"metadata":"#, json!(stored.url));
    let metadata = server.responses.admit(stored.json.into()).await?;
    Ok(response::json(vec![opening.into(), metadata, Bytes::from_static(b"}")]))
}

pub(super) async fn table_exists(
    server: ServerState,
    auth: AuthContext,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<StatusCode, CatalogError> {
    published(&server, &auth, &namespace, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Reads the newest metadata of a table that the principal may read.
async fn published(
    server: &HttpServer,
    auth: &AuthContext,
    namespace: &str,
    name: &str,
) -> Result<StoredMetadata, Problem> {
    // Spark first asks for `siltlog.orders.snapshots` as a table in the namespace `siltlog.orders`. It goes on to
    // `orders` only if it is told that the table is missing, and not the namespace.
    check_namespace(namespace).map_err(|_| Code::NoSuchTable.because(unknown_namespace(namespace)))?;
    let head = server.head().await?;
    let table = auth.find_table(&head, name, Read)?;
    let reading = siltlog_tables::published(server.node.manifest.store(), table, server.options.instance_credentials);
    server.read_table(reading).await?.ok_or_else(|| {
        Code::NoSuchTable.because(format!(
            "the table {name:?} has not had its first sync yet; a compactor or `siltlog table sync` makes that"
        ))
    })
}

fn check_namespace(name: &str) -> Result<(), CatalogError> {
    (name == NAMESPACE).then_some(()).ok_or_else(|| CatalogError::no_such_namespace(unknown_namespace(name)))
}

fn unknown_namespace(name: &str) -> String {
    format!("there is no namespace {name:?}; every table is in {NAMESPACE:?}")
}
