//! Bounds how long a request can have waited unread in its socket.
//!
//! The time at which a request is read is no such bound, because this process may have been paused while the request
//! waited. By then its client may have given up and gone on through another node.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use siltlog_metadata::Slot;
use tokio::time::Instant;

/// A moment before a request arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ArrivalBound {
    pub at: Instant,
    /// Every commit before this slot was in the chain by then.
    pub next_slot: Slot,
}

/// Keeps a recent moment at which this process was running. A request that wakes an idle connection arrived after it.
pub(crate) struct PauseDetector(Mutex<ArrivalBound>);

const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);

impl ArrivalBound {
    fn now(manifest: &Manifest) -> Self {
        Self { at: Instant::now(), next_slot: manifest.snapshot().next_slot() }
    }
}

impl PauseDetector {
    pub fn new(manifest: &Manifest) -> Self {
        Self(Mutex::new(ArrivalBound::now(manifest)))
    }

    pub fn arrival_bound(&self) -> ArrivalBound {
        *self.0.lock()
    }

    /// Each sample is published one interval late, because after a pause this task may run before the tasks whose
    /// requests have been waiting.
    pub async fn run(self: Arc<Self>, manifest: Manifest) {
        loop {
            let sample = ArrivalBound::now(&manifest);
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            *self.0.lock() = sample;
        }
    }
}
