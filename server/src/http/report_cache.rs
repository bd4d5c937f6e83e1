//! Caches the reports on all groups or all tables, for dashboards and scrapes that ask again and again. A report reads
//! a block for each partition that lags, so requests share the reports, and making them takes about a tenth of the time
//! at most.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use siltlog_admin::GroupReport;
use siltlog_admin::tables::TableSummary;
use siltlog_metadata::Slot;
use siltlog_node::Node;
use siltlog_reader::ReadError;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

/// The latest reports of one kind. Only one task at a time makes new ones.
pub(super) struct ReportCache<T> {
    make: MakeReports<T>,
    latest: watch::Sender<Option<CachedReports<T>>>,
    refresh_lock: Arc<Mutex<()>>,
}

type MakeReports<T> = fn(&Node) -> BoxFuture<'_, Result<Vec<T>, ReadError>>;

struct CachedReports<T> {
    reports: Result<Arc<[T]>, ReadError>,
    /// The chain's next slot when the reports were begun, which shows whether anything has been committed since.
    next_slot: Slot,
    made_at: Instant,
    took: Duration,
}

/// How long reports are reused at least while nothing is committed, since only the times in them move.
const UNCHANGED_TTL: Duration = Duration::from_secs(5);
/// How long a request waits for new reports. It is well within the 10 s that Prometheus gives a scrape.
const REFRESH_WAIT: Duration = Duration::from_secs(3);
const MAX_TTL: Duration = Duration::from_secs(60);

impl ReportCache<GroupReport> {
    /// The groups most at risk come first.
    pub fn of_groups() -> Self {
        Self::new(|node| GroupReport::all(&node.manifest, &node.reader).boxed())
    }
}

impl ReportCache<TableSummary> {
    pub fn of_tables() -> Self {
        Self::new(|node| TableSummary::all(&node.manifest, &node.reader).boxed())
    }
}

impl<T: Send + Sync + 'static> ReportCache<T> {
    fn new(make: MakeReports<T>) -> Self {
        Self { make, latest: watch::Sender::new(None), refresh_lock: Arc::default() }
    }

    /// The reports. If new ones take long, it returns the last ones instead.
    pub async fn reports(&self, node: &Node) -> Result<Arc<[T]>, ReadError> {
        let (mut latest, next_slot) = (self.latest.subscribe(), node.manifest.snapshot().next_slot());
        let is_fresh = |cached: &CachedReports<T>| {
            let ttl = if cached.next_slot == next_slot { UNCHANGED_TTL } else { Duration::ZERO };
            cached.made_at.elapsed() < ttl.max(cached.took * 10).min(MAX_TTL)
        };
        if !latest.borrow_and_update().as_ref().is_some_and(is_fresh) {
            if let Ok(guard) = self.refresh_lock.clone().try_lock_owned() {
                let (node, sender, make) = (node.clone(), self.latest.clone(), self.make);
                tokio::spawn(async move {
                    let began = Instant::now();
                    let reports = make(&node).await.map(Arc::from);
                    drop(guard);
                    sender.send_replace(Some(CachedReports {
                        reports,
                        next_slot,
                        made_at: Instant::now(),
                        took: began.elapsed(),
                    }));
                });
            }
            let _ = tokio::time::timeout(REFRESH_WAIT, latest.changed()).await;
        }
        let reports = latest.borrow().as_ref().map(|cached| cached.reports.clone());
        reports.unwrap_or_else(|| Err(ReadError::Unavailable("the reports on lag are not ready yet".into())))
    }
}
