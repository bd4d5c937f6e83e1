//! Holds producers back while the compactor is too far behind.
//!
//! Every process keeps every unsealed extent in memory, so their number has a budget like any other queue.

use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use tokio::time::Instant;

use crate::AppendError;

/// The default limit on extents that the compactor has not yet sealed.
pub const MAX_UNSEALED_EXTENTS: u64 = 2_000_000;
/// The longest that an append waits for room. It is shorter than the 30 s after which Kafka's producers give up on a
/// request, so that they are told the reason.
const MAX_WAIT: Duration = Duration::from_secs(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const ADVICE: &str = "run `siltlog compact`, or a node with the compactor role";

/// The limit on the number of unsealed extents in the whole store.
pub(crate) struct UnsealedLimit {
    max_extents: u64,
    warned_at: Mutex<Option<Instant>>,
}

impl UnsealedLimit {
    pub fn new(max_extents: u64) -> Self {
        Self { max_extents, warned_at: Mutex::new(None) }
    }

    /// Waits until the store is below the limit, and logs a warning from a quarter of the limit on. `max_wait` shortens
    /// the wait for a producer that would give up first.
    pub async fn wait_for_room(&self, manifest: &Manifest, max_wait: Option<Duration>) -> Result<(), AppendError> {
        let (count, max) = (manifest.snapshot().fresh_count(), self.max_extents);
        if count < max / 4 {
            return Ok(());
        }
        if self.is_time_to_warn() {
            tracing::warn!("{count} extents are not sealed, and at {max} producers will wait; {ADVICE}");
        }
        let mut states = manifest.subscribe();
        let timeout = max_wait.unwrap_or(MAX_WAIT).min(MAX_WAIT);
        let has_room = tokio::time::timeout(timeout, states.wait_for(|state| state.fresh_count() < max)).await.is_ok();
        let cause = || format!("the store has reached its limit of {max} extents that are not sealed; {ADVICE}");
        if has_room { Ok(()) } else { Err(AppendError::NotStored(cause())) }
    }

    fn is_time_to_warn(&self) -> bool {
        let mut warned_at = self.warned_at.lock();
        let is_time = warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL);
        *warned_at = if is_time { Some(Instant::now()) } else { *warned_at };
        is_time
    }
}
