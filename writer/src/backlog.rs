//! Every process keeps every unsealed extent in memory, so their number has a budget like any other queue.

use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use tokio::time::Instant;

use crate::AppendError;

pub const MAX_UNSEALED_EXTENTS: u64 = 2_000_000;
/// Shorter than the 30 s after which Kafka's producers give up on a request, so that they hear the reason.
const PATIENCE: Duration = Duration::from_secs(20);
const WARNING_SPACING: Duration = Duration::from_secs(60);
const ADVICE: &str = "run `siltlog compact`, or a node with the compactor role";

pub(crate) struct Backlog {
    max_extents: u64,
    warned_at: Mutex<Option<Instant>>,
}

impl Backlog {
    pub fn new(max_extents: u64) -> Self {
        Self { max_extents, warned_at: Mutex::new(None) }
    }

    /// Waits until the store has room for more, and warns from a quarter of the way there. `max_wait` shortens the wait for a
    /// producer that would give up first.
    pub async fn room(&self, manifest: &Manifest, max_wait: Option<Duration>) -> Result<(), AppendError> {
        let (count, max) = (manifest.snapshot().fresh_count(), self.max_extents);
        if count < max / 4 {
            return Ok(());
        }
        if self.is_time_to_warn() {
            tracing::warn!("{count} extents are not sealed, and at {max} producers will wait; {ADVICE}");
        }
        let mut states = manifest.subscribe();
        let patience = max_wait.unwrap_or(PATIENCE).min(PATIENCE);
        let has_room = tokio::time::timeout(patience, states.wait_for(|state| state.fresh_count() < max)).await.is_ok();
        let cause = || format!("the store has reached its limit of {max} extents that are not sealed; {ADVICE}");
        if has_room { Ok(()) } else { Err(AppendError::NotStored(cause())) }
    }

    fn is_time_to_warn(&self) -> bool {
        let mut warned_at = self.warned_at.lock();
        let is_time = warned_at.is_none_or(|at| at.elapsed() >= WARNING_SPACING);
        *warned_at = if is_time { Some(Instant::now()) } else { *warned_at };
        is_time
    }
}
