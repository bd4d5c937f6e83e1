//! Byte budgets, which bound the memory of queues and buffers by making their users wait.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

/// A number of bytes that may be in use at once. Waiters are served in order.
#[derive(Debug, Clone)]
pub struct Budget {
    free: Arc<Semaphore>,
    /// How many calls of [`Self::take`] are waiting.
    waiters: watch::Sender<usize>,
    total_bytes: usize,
}

/// Bytes taken from a [`Budget`]; dropping it gives them back.
#[derive(Debug)]
pub struct Grant {
    permit: OwnedSemaphorePermit,
    waiters: watch::Sender<usize>,
}

/// Counts as one waiter until it is dropped, so a cancelled wait stops being counted too.
struct WaiterGuard<'a>(&'a watch::Sender<usize>);

impl Budget {
    pub fn new(total_bytes: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(total_bytes)), waiters: watch::Sender::new(0), total_bytes }
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    pub fn free_bytes(&self) -> usize {
        self.free.available_permits()
    }

    /// Waits until `bytes` are free, and takes them. A request for more than the whole budget takes all of it. No grant
    /// is larger than 4 GiB.
    pub async fn take(&self, bytes: usize) -> Grant {
        if let Some(grant) = self.try_take(bytes) {
            return grant;
        }
        self.waiters.send_modify(|count| *count += 1);
        let _waiting = WaiterGuard(&self.waiters);
        let permit = self.free.clone().acquire_many_owned(self.permits(bytes)).await;
        Grant { permit: permit.expect("the semaphore is never closed"), waiters: self.waiters.clone() }
    }

    /// Like [`Self::take`], but returns `None` instead of waiting.
    pub fn try_take(&self, bytes: usize) -> Option<Grant> {
        let permit = self.free.clone().try_acquire_many_owned(self.permits(bytes)).ok()?;
        Some(Grant { permit, waiters: self.waiters.clone() })
    }

    /// Resolves when some task is waiting for room in this budget.
    pub async fn contended(&self) {
        let _ = self.waiters.subscribe().wait_for(|count| *count > 0).await;
    }

    fn permits(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.min(self.total_bytes)).unwrap_or(u32::MAX)
    }
}

impl Grant {
    pub fn size_bytes(&self) -> usize {
        self.permit.num_permits()
    }

    /// Resolves when some task is waiting for room that dropping this grant would free. Unlike [`Budget::contended`],
    /// it never resolves for an empty grant, whose holder is in nobody's way.
    pub async fn contended(&self) {
        let _ = self.waiters.subscribe().wait_for(|count| *count > 0 && self.permit.num_permits() > 0).await;
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}
