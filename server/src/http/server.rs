//! What all of a node's HTTP requests share: its options, its caches, and the limits on their memory and CPU time.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use serde::Serialize;
use siltlog_admin::GroupReport;
use siltlog_admin::tables::TableSummary;
use siltlog_manifest::ManifestError;
use siltlog_metadata::{NodeInfo, State};
use siltlog_node::Node;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::history::CounterHistory;
use super::problem::{Code, Problem};
use super::report_cache::ReportCache;
use super::response::{ResponseBudget, json, to_json};
use super::storage_cost::StorageCostCache;
use crate::frontend::Frontend;

/// The settings of a node's HTTP listener.
#[derive(Debug, Clone)]
pub struct HttpOptions {
    /// The host names that the node answers to, and whose web pages may call it. `*` makes it answer to any name, but
    /// lets no further page call it.
    pub hosts: Vec<String>,
    /// The host of `--advertise`, which the node also answers to.
    pub advertised_host: Option<String>,
    /// Whether producing to a missing topic creates it.
    pub auto_create: bool,
    /// The memory for responses that their clients have not read yet.
    pub response_bytes: usize,
    /// The most partitions that get series of their own in `/metrics`.
    pub metrics_partitions: usize,
    pub flush_interval: Duration,
    /// Whether the instance's credentials may be used to read a table that lies outside the store.
    pub instance_credentials: bool,
}

/// The state that every handler is given.
pub(super) struct HttpServer {
    pub frontend: Frontend,
    pub node: Node,
    pub options: HttpOptions,
    pub responses: ResponseBudget,
    /// Metrics have a budget of their own, because an overloaded node is the one whose metrics are needed most.
    pub metrics_responses: ResponseBudget,
    /// There is one permit for each core, so that work on JSON does not take every thread from the store's file I/O.
    cpu_permits: Arc<Semaphore>,
    /// A body of unknown size holds one of these while it has only its first grant of memory.
    pub first_grant_permits: Semaphore,
    /// A connection holds one of these if it has sent many bytes without logging in.
    pub large_unauthenticated_permits: Semaphore,
    /// An unzipped body holds one of these until a budget covers it.
    pub unzip_permits: Arc<Semaphore>,
    /// A search holds one of these. They bound the matches and pages that searches keep outside the reader's budgets.
    pub search_permits: Semaphore,
    /// A request holds one of these while it reads a table's metadata, which no budget covers.
    table_permits: Semaphore,
    pub groups: ReportCache<GroupReport>,
    pub tables: ReportCache<TableSummary>,
    pub history: CounterHistory,
    pub storage: StorageCostCache,
    /// This is cancelled when the node begins to shut down.
    pub stop: CancellationToken,
}

/// A body of unknown size first gets a small grant of memory, and keeps it while it waits for more. Only this many
/// bodies may hold such a grant. Together they take half of the budget, so they cannot all be waiting for each other.
pub(super) const MAX_FIRST_GRANTS: usize = 32;
/// Work on fewer bytes than this takes less time than handing it to another thread would.
pub(super) const SMALL_WORK_BYTES: usize = 64 << 10;
/// How long a request waits for memory or a permit before its client is told to try again.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for the head to be read.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);

impl HttpServer {
    pub fn new(frontend: Frontend, options: HttpOptions, max_large_unauthenticated: usize) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Arc::new(Self {
            responses: ResponseBudget::new(options.response_bytes),
            metrics_responses: ResponseBudget::new(options.response_bytes / 4),
            cpu_permits: Arc::new(Semaphore::new(cores)),
            first_grant_permits: Semaphore::new(MAX_FIRST_GRANTS),
            large_unauthenticated_permits: Semaphore::new(max_large_unauthenticated),
            unzip_permits: Arc::new(Semaphore::new(2)),
            search_permits: Semaphore::new(2),
            table_permits: Semaphore::new(8),
            groups: ReportCache::of_groups(),
            tables: ReportCache::of_tables(),
            history: CounterHistory::new(&frontend),
            storage: StorageCostCache::default(),
            stop: frontend.node.shutdown.token(),
            node: frontend.node.clone(),
            frontend,
            options,
        })
    }

    /// Returns a state that holds everything committed before this call.
    pub async fn head(&self) -> Result<Arc<State>, Problem> {
        within_sync_timeout(self.node.manifest.sync()).await
    }

    /// Waits for something that reads a table's metadata. It gives up sooner than the store's own retries would.
    pub async fn read_table<T, E>(&self, reading: impl Future<Output = Result<T, E>>) -> Result<T, Problem>
    where
        Problem: From<E>,
    {
        let _permit = wait_for_capacity(self.table_permits.acquire()).await?;
        let outcome = tokio::time::timeout(SYNC_TIMEOUT, reading).await;
        Ok(outcome.map_err(|_| Code::Unavailable.because("the table's bucket does not answer"))??)
    }

    pub fn now_ms(&self) -> i64 {
        self.node.manifest.host().now_ms()
    }

    /// Fails unless this node is a writer. The error tells the client where the writers are.
    pub fn check_writer(&self) -> Result<(), Problem> {
        match self.node.me.is_writer {
            true => Ok(()),
            false => Err(Code::NotAWriter.because(self.frontend.not_a_writer("send this to", NodeInfo::http_address))),
        }
    }

    /// Runs `work`, which reads about `size_bytes`. If that is much, it runs on another thread, so that it holds up no
    /// other request.
    pub async fn offload_if_large<T: Send + 'static>(
        &self,
        size_bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if size_bytes < SMALL_WORK_BYTES {
            return work();
        }
        let permit = self.cpu_permits.clone().acquire_owned().await;
        self.node.manifest.host().offload(move || (work(), permit).0).await
    }

    /// Answers with `report` as JSON. It may be of any size, so it is serialized on another thread.
    pub async fn report(&self, report: impl Serialize + Send + 'static) -> Result<Response, Problem> {
        let bytes = self.offload_if_large(SMALL_WORK_BYTES, move || to_json(&report)).await;
        Ok(json(vec![self.responses.admit(bytes).await?]))
    }
}

/// Waits for memory or a permit, and fails as overloaded if that takes too long.
pub(super) async fn wait_for_capacity<T>(acquire: impl Future<Output = T>) -> Result<T, Problem> {
    let acquired = tokio::time::timeout(CAPACITY_TIMEOUT, acquire).await;
    acquired
        .map_err(|_| Code::Overloaded.because("this node has as much in hand as its memory allows, and did nothing"))
}

/// Waits for something that may read the head. It gives up sooner than the store's own retries would.
pub(super) async fn within_sync_timeout<T>(
    reading: impl Future<Output = Result<T, ManifestError>>,
) -> Result<T, Problem> {
    let outcome = tokio::time::timeout(SYNC_TIMEOUT, reading).await;
    let outcome = outcome.map_err(|_| Code::Unavailable.because("the store does not answer"))?;
    outcome.map_err(|error| Code::Unavailable.because(error))
}
