//! Starts and stops the manifest's background tasks.

use siltlog_store::Store;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

/// The tasks of one manifest, which all stop together.
pub(crate) struct BackgroundTasks {
    store: Store,
    /// The writes to the bucket that should end before the process does.
    writes: TaskTracker,
    stop: CancellationToken,
}

impl BackgroundTasks {
    pub fn new(store: Store) -> Self {
        Self { store, writes: TaskTracker::new(), stop: CancellationToken::new() }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.store.host().spawn(async move { _ = stop.run_until_cancelled_owned(task).await });
    }

    /// Makes [`Self::wait_for_writes`] wait for `write`.
    pub fn track_write<W: Future>(&self, write: W) -> impl Future<Output = W::Output> + use<W> {
        self.writes.track_future(write)
    }

    /// Deletes `keys`. A failure is ignored, because the collector deletes what is left.
    pub fn delete(&self, keys: Vec<String>) {
        if !keys.is_empty() {
            let store = self.store.clone();
            self.spawn(self.track_write(async move { drop(store.delete(&keys).await) }));
        }
    }

    /// Waits until no tracked write is in flight. More may be started afterwards.
    pub async fn wait_for_writes(&self) {
        self.writes.close();
        self.writes.wait().await;
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn stop_on_drop(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }
}
