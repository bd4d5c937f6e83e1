//! Reports on every group, for those who ask again and again. A report reads a block for each partition that lags, so
//! these are shared, and remade no more often than a tenth of the time allows.

use std::sync::Arc;
use std::time::Duration;

use siltlog_admin::GroupReport;
use siltlog_metadata::Slot;
use siltlog_reader::ReadError;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::Node;

#[derive(Default)]
pub(super) struct GroupWatch {
    latest: watch::Sender<Option<Made>>,
    making: Arc<Mutex<()>>,
}

#[derive(Clone)]
struct Made {
    reports: Result<Arc<[GroupReport]>, ReadError>,
    next_slot: Slot,
    at: Instant,
    took: Duration,
}

/// If nothing has been committed, only the times in a report have moved.
const UNCHANGED_LIFE: Duration = Duration::from_secs(5);
/// Well within the 10 s that Prometheus gives a scrape.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_REST: Duration = Duration::from_secs(60);

impl GroupWatch {
    /// The most endangered first. If new ones take long, the last ones stand in.
    pub async fn reports(&self, node: &Node) -> Result<Arc<[GroupReport]>, ReadError> {
        let (mut latest, next_slot) = (self.latest.subscribe(), node.manifest.snapshot().next_slot());
        let is_fresh = |made: &Made| {
            let life = if made.next_slot == next_slot { UNCHANGED_LIFE } else { Duration::ZERO };
            made.at.elapsed() < life.max(made.took * 10).min(MAX_REST)
        };
        if !latest.borrow_and_update().as_ref().is_some_and(is_fresh) {
            if let Ok(turn) = self.making.clone().try_lock_owned() {
                let (node, sender) = (node.clone(), self.latest.clone());
                tokio::spawn(async move {
                    let began = Instant::now();
                    let reports = GroupReport::all(&node.manifest, &node.reader).await.map(Arc::from);
                    drop(turn);
                    sender.send_replace(Some(Made { reports, next_slot, at: Instant::now(), took: began.elapsed() }));
                });
            }
            let _ = tokio::time::timeout(PATIENCE, latest.changed()).await;
        }
        let made = latest.borrow().clone();
        made.map_or_else(
            || Err(ReadError::Unavailable("the groups are still being looked at".into())),
            |made| made.reports,
        )
    }
}
