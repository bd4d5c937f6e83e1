//! The schema registry, with the routes, bodies and errors of Confluent's REST API.
//!
//! Only a schema that is found by its id or its GUID is answered from this node's state as it is. Every other answer
//! could be wrong on a node that is behind, and comes from the head.

mod error;
mod request;
mod response;
mod schemas;
mod settings;
mod subjects;

use std::sync::Arc;

use axum::Router;
use axum::routing::{MethodRouter, any, get, post};

use self::error::RegistryError;
pub(super) use self::response::answer_as_confluent;
use super::HttpServer;

/// The routes under `prefix`. Clients call some with a final slash, so each is served with one and without.
pub(super) fn routes(prefix: &str) -> Router<Arc<HttpServer>> {
    let level = get(settings::level).put(settings::set_level).delete(settings::remove_level);
    let mode = get(settings::mode).put(settings::set_mode).delete(settings::remove_mode);
    let routes: [(&str, MethodRouter<_>); _] = [
        ("", get(async || "{}")),
        ("/compatibility/subjects/{subject}/versions", post(subjects::check)),
        ("/compatibility/subjects/{subject}/versions/{version}", post(subjects::check)),
        ("/config", level.clone()),
        ("/config/{subject}", level),
        ("/contexts", get(schemas::contexts)),
        ("/mode", mode.clone()),
        ("/mode/{subject}", mode),
        ("/schemas", get(schemas::list)),
        ("/schemas/guids/{guid}", get(schemas::schema)),
        ("/schemas/ids/{id}", get(schemas::schema)),
        ("/schemas/ids/{id}/schema", get(schemas::text)),
        ("/schemas/ids/{id}/subjects", get(schemas::subjects)),
        ("/schemas/ids/{id}/versions", get(schemas::versions)),
        ("/schemas/types", get(schemas::types)),
        ("/subjects", get(subjects::list)),
        ("/subjects/{subject}", post(subjects::look_up).delete(subjects::delete)),
        ("/subjects/{subject}/versions", get(subjects::versions).post(subjects::register)),
        ("/subjects/{subject}/versions/{version}", get(subjects::version).delete(subjects::delete)),
        ("/subjects/{subject}/versions/{version}/referencedby", get(subjects::referrers)),
        ("/subjects/{subject}/versions/{version}/schema", get(subjects::text)),
    ];
    // Serializers ask for routes that we lack, and go on after a 404 but not after a 403. So this needs no permission.
    let unknown = Router::new().route(&format!("{prefix}/{{*unknown}}"), any(async || RegistryError::no_such_route()));
    let paths =
        routes.iter().flat_map(|(path, methods)| ["", "/"].map(|end| (format!("{prefix}{path}{end}"), methods)));
    paths
        .filter(|(path, _)| !path.is_empty())
        .fold(unknown, |router, (path, methods)| router.route(&path, methods.clone()))
}
