//! The HTTP server: the API, the console, metrics and health checks.

mod api;
mod auth;
mod body;
mod connection;
mod console;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod group_reports;
mod history;
mod openapi;
mod origin;
mod problem;
mod record_body;
mod response;
mod startup;
mod storage_cost;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::{Router, middleware};
use futures_util::FutureExt;
use siltlog_manifest::ManifestError;
use siltlog_metadata::{self, NodeInfo};
use siltlog_node::Node;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::group_reports::GroupReportCache;
use self::history::CounterHistory;
use self::problem::{Code, Problem};
use self::response::ResponseBudget;
pub use self::startup::answer_while_waiting;
use self::storage_cost::StorageCostCache;
use crate::acceptor::Acceptor;
use crate::frontend::Frontend;

#[derive(Debug, Clone)]
pub struct HttpOptions {
    /// Names that the node answers to, and whose pages it trusts. `*` answers to any, and trusts no more.
    pub hosts: Vec<String>,
    pub advertised_host: Option<String>,
    pub auto_create: bool,
    /// For answers that are on their way out.
    pub leaving_bytes: usize,
    pub metrics_partitions: usize,
    pub flush_interval: Duration,
}

struct HttpServer {
    frontend: Frontend,
    node: Node,
    options: HttpOptions,
    responses: ResponseBudget,
    /// For metrics alone, since an overloaded node is the one to look at.
    metrics_responses: ResponseBudget,
    /// Turns at the cores, so that JSON does not take every thread from the store's files.
    working: Arc<Semaphore>,
    starters: Semaphore,
    large_unauthenticated: Semaphore,
    /// Turns at holding what has been unzipped, until it has room in a budget.
    unzipping: Arc<Semaphore>,
    /// Turns at searching. They bound the matches and pages that searches hold outside the reader's budgets.
    searching: Semaphore,
    groups: GroupReportCache,
    history: CounterHistory,
    storage: StorageCostCache,
    stop: CancellationToken,
}

/// For memory or a turn, after which a request is told to come again.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections past a limit that are being told so. Any more are only closed.
const MAX_REFUSING: usize = 64;
/// Work on less than this is done sooner than it is handed to another thread.
const LIGHT_BYTES: usize = 64 << 10;

/// Serves until the node shuts down, and then answers the requests that it has already read.
pub async fn serve(listener: TcpListener, frontend: Frontend, options: HttpOptions) {
    let stop = frontend.node.shutdown.token();
    let server = HttpServer::new(frontend, options, stop.clone());
    let (router, tasks, sampled) = (router(server.clone()), TaskTracker::new(), server.clone());
    tasks.spawn(
        stop.clone().run_until_cancelled_owned(async move { sampled.history.keep_sampling(&sampled.frontend).await }),
    );
    let (mut acceptor, refusing) =
        (Acceptor::new(listener, "HTTP", &server.frontend), Arc::new(Semaphore::new(MAX_REFUSING)));
    while let Some((socket, from, permit)) = stop.run_until_cancelled(acceptor.next()).await {
        let (server, router) = (server.clone(), router.clone());
        match (permit, refusing.clone().try_acquire_owned()) {
            (Ok(permit), _) => {
                drop(tasks.spawn(connection::serve(server, socket, from, router).map(|()| drop(permit))))
            }
            (Err(why), Ok(turn)) => drop(tasks.spawn(connection::refuse(server, socket, why).map(|()| drop(turn)))),
            (Err(_), Err(_)) => {}
        }
    }
    drop(acceptor);
    tasks.close();
    tasks.wait().await;
}

fn router(server: Arc<HttpServer>) -> Router {
    openapi::with_document(api::routes(), server.frontend.authenticator.needs_login())
        .merge(console::routes())
        .layer(middleware::map_response(problem::rejection_to_problem))
        .layer(from_fn_with_state(server.clone(), auth::log_in))
        .layer(from_fn_with_state(server.clone(), origin::guard))
        .layer(from_fn_with_state(server.clone(), count))
        .with_state(server)
}

async fn count(State(server): State<Arc<HttpServer>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let status = response.status();
    let labels = [route.as_ref().map_or("other", MatchedPath::as_str), status.as_str()];
    server.frontend.meters.http_requests.with_label_values(&labels).inc();
    response
}

impl HttpServer {
    fn new(frontend: Frontend, options: HttpOptions, stop: CancellationToken) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Arc::new(Self {
            responses: ResponseBudget::new(options.leaving_bytes),
            metrics_responses: ResponseBudget::new(options.leaving_bytes / 4),
            working: Arc::new(Semaphore::new(cores)),
            starters: Semaphore::new(body::STARTERS),
            large_unauthenticated: Semaphore::new(connection::MAX_LARGE_UNAUTHENTICATED),
            unzipping: Arc::new(Semaphore::new(2)),
            searching: Semaphore::new(2),
            groups: GroupReportCache::default(),
            history: CounterHistory::new(&frontend),
            storage: StorageCostCache::default(),
            stop,
            node: frontend.node.clone(),
            frontend,
            options,
        })
    }

    /// A state that holds everything committed before this call.
    async fn head(&self) -> Result<Arc<siltlog_metadata::State>, Problem> {
        within_sync_timeout(self.node.manifest.sync()).await
    }

    fn now_ms(&self) -> i64 {
        self.node.manifest.host().now_ms()
    }

    fn check_writer(&self) -> Result<(), Problem> {
        match self.node.me.is_writer {
            true => Ok(()),
            false => Err(Code::NotAWriter.because(self.frontend.not_a_writer("send this to", NodeInfo::http_address))),
        }
    }

    /// Does work on about `size_bytes` where it holds up no other request.
    async fn work<T: Send + 'static>(&self, size_bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
        if size_bytes < LIGHT_BYTES {
            return work();
        }
        let turn = self.working.clone().acquire_owned().await;
        self.node.manifest.host().offload(move || (work(), turn).0).await
    }
}

/// Waits for memory or a turn.
async fn room<T>(wait: impl Future<Output = T>) -> Result<T, Problem> {
    let room = tokio::time::timeout(ROOM_TIMEOUT, wait).await;
    room.map_err(|_| Code::Overloaded.because("this node has as much in hand as its memory allows, and did nothing"))
}

/// Waits for something that may read the head, but not for as long as the store can take.
async fn within_sync_timeout<T>(reading: impl Future<Output = Result<T, ManifestError>>) -> Result<T, Problem> {
    let outcome = tokio::time::timeout(SYNC_TIMEOUT, reading).await;
    let outcome = outcome.map_err(|_| Code::Unavailable.because("the store does not answer"))?;
    outcome.map_err(|error| Code::Unavailable.because(error))
}
