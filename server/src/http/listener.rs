//! Accepts HTTP connections until the node shuts down, and builds the router that serves their requests.

use std::sync::Arc;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::{self, Next, from_fn_with_state};
use axum::response::Response;
use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::server::{HttpOptions, HttpServer};
use super::{api, auth, catalog, connection, console, openapi, origin, problem, registry};
use crate::acceptor::Acceptor;
use crate::frontend::Frontend;

/// How many connections at once may be told why they are refused. Any more are closed without a response.
const MAX_REFUSALS: usize = 64;

/// Serves until the node shuts down, and then answers the requests that it has already read. `registry_listener`, if
/// there is one, serves only the schema registry, at its root.
pub async fn serve(
    listener: TcpListener,
    registry_listener: Option<TcpListener>,
    frontend: Frontend,
    options: HttpOptions,
) {
    let server = HttpServer::new(frontend, options, connection::MAX_LARGE_UNAUTHENTICATED);
    let sampling = server.stop.run_until_cancelled(server.history.keep_sampling(&server.frontend));
    // The router that is merged last answers for unknown paths.
    let everything = registry_router(&server, "/registry").merge(catalog_router(&server)).merge(api_router(&server));
    let only_registry = async {
        if let Some(listener) = registry_listener {
            accept(&server, listener, "registry", registry_router(&server, "")).await;
        }
    };
    tokio::join!(sampling, accept(&server, listener, "HTTP", everything), only_registry);
}

async fn accept(server: &Arc<HttpServer>, listener: TcpListener, name: &'static str, router: Router) {
    let (stop, tasks) = (&server.stop, TaskTracker::new());
    let mut acceptor = Acceptor::new(listener, name, &server.frontend);
    let refusal_permits = Arc::new(Semaphore::new(MAX_REFUSALS));
    while let Some((socket, from, admission)) = stop.run_until_cancelled(acceptor.next()).await {
        match admission {
            Ok(permit) => {
                tasks.spawn(connection::serve(server.clone(), socket, from, router.clone()).map(|()| drop(permit)));
            }
            Err(why) => {
                if let Ok(permit) = refusal_permits.clone().try_acquire_owned() {
                    tasks.spawn(connection::refuse(server.clone(), socket, why).map(|()| drop(permit)));
                }
            }
        }
    }
    drop(acceptor);
    tasks.close();
    tasks.wait().await;
}

/// A request passes through the layers from the last to the first, so even one that is refused is counted.
fn api_router(server: &Arc<HttpServer>) -> Router {
    let routes = openapi::with_document(api::routes(), server.frontend.authenticator.needs_login())
        .merge(console::routes())
        .layer(middleware::map_response(problem::rejection_to_problem));
    guarded(server, routes).layer(from_fn_with_state(server.clone(), count_response)).with_state(server.clone())
}

fn registry_router(server: &Arc<HttpServer>, prefix: &str) -> Router {
    guarded(server, registry::routes(prefix))
        .layer(middleware::from_fn(registry::answer_as_confluent))
        .layer(from_fn_with_state(server.clone(), count_response))
        .with_state(server.clone())
}

/// The catalog has a login of its own, because it alone takes tokens.
fn catalog_router(server: &Arc<HttpServer>) -> Router {
    catalog::routes()
        .layer(from_fn_with_state(server.clone(), catalog::log_in))
        .layer(from_fn_with_state(server.clone(), origin::guard))
        .layer(middleware::from_fn(catalog::answer_as_iceberg))
        .layer(from_fn_with_state(server.clone(), count_response))
        .with_state(server.clone())
}

/// Lets a request reach `routes` only from our own origin, and with a login if the node needs one.
fn guarded(server: &Arc<HttpServer>, routes: Router<Arc<HttpServer>>) -> Router<Arc<HttpServer>> {
    routes
        .layer(from_fn_with_state(server.clone(), auth::log_in))
        .layer(from_fn_with_state(server.clone(), origin::guard))
}

/// Middleware that counts each response by its route and its status.
async fn count_response(State(server): State<Arc<HttpServer>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let status = response.status();
    let labels = [route.as_ref().map_or("other", MatchedPath::as_str), status.as_str()];
    server.frontend.metrics.http_requests.with_label_values(&labels).inc();
    response
}
