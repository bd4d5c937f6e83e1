//! Tells how long a request can have lain unread, though this process may have been paused meanwhile.

use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use siltlog_metadata::Slot;
use tokio::time::Instant;

/// A moment before a request came.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ArrivalBound {
    pub at: Instant,
    /// Every commit before this one was in the chain by then.
    pub seen: Slot,
}

/// A moment before whatever is now waking a task that waits on a socket.
pub(super) struct PauseDetector(Mutex<ArrivalBound>);

const BEAT: Duration = Duration::from_millis(200);

impl ArrivalBound {
    fn now(manifest: &Manifest) -> Self {
        Self { at: Instant::now(), seen: manifest.snapshot().next_slot() }
    }
}

impl PauseDetector {
    pub fn new(manifest: &Manifest) -> Self {
        Self(Mutex::new(ArrivalBound::now(manifest)))
    }

    pub fn horizon(&self) -> ArrivalBound {
        *self.0.lock()
    }

    /// It stays a beat behind, since after a pause it may run before the tasks whose requests have been waiting.
    pub async fn beat(&self, manifest: &Manifest) {
        loop {
            let horizon = ArrivalBound::now(manifest);
            tokio::time::sleep(BEAT).await;
            *self.0.lock() = horizon;
        }
    }
}
