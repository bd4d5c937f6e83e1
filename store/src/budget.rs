use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

/// A number of bytes that may be in use at once. Waiters are served in order.
#[derive(Debug, Clone)]
pub struct Budget {
    free: Arc<Semaphore>,
    waiters: watch::Sender<usize>,
    total_bytes: usize,
}

/// Bytes taken from a [`Budget`]; dropping it gives them back.
#[derive(Debug)]
pub struct Grant {
    permit: OwnedSemaphorePermit,
    waiters: watch::Sender<usize>,
}

/// Counts as a waiter until it is dropped, which a cancelled wait also is.
struct Waiting<'a>(&'a watch::Sender<usize>);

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

    /// Waits for room. Something larger than the whole budget waits until it has it all, or 4 GiB of it.
    pub async fn take(&self, bytes: usize) -> Grant {
        if let Some(grant) = self.try_take(bytes) {
            return grant;
        }
        self.waiters.send_modify(|count| *count += 1);
        let _waiting = Waiting(&self.waiters);
        let permit = self.free.clone().acquire_many_owned(self.permits(bytes)).await;
        Grant { permit: permit.expect("the semaphore is never closed"), waiters: self.waiters.clone() }
    }

    pub fn try_take(&self, bytes: usize) -> Option<Grant> {
        let permit = self.free.clone().try_acquire_many_owned(self.permits(bytes)).ok()?;
        Some(Grant { permit, waiters: self.waiters.clone() })
    }

    /// Resolves when somebody is waiting for room.
    pub async fn wanted(&self) {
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

    /// Resolves when somebody is waiting who would gain by its release.
    pub async fn wanted(&self) {
        let _ = self.waiters.subscribe().wait_for(|count| *count > 0 && self.permit.num_permits() > 0).await;
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}
