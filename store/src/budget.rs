use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes that may be in use at once. Waiters are served in order.
#[derive(Debug, Clone)]
pub struct Budget {
    free: Arc<Semaphore>,
    total_bytes: usize,
}

/// Bytes taken from a [`Budget`]; dropping it gives them back.
#[derive(Debug)]
pub struct Grant {
    _permit: OwnedSemaphorePermit,
}

impl Budget {
    pub fn new(total_bytes: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(total_bytes)), total_bytes }
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// Waits for room. Something larger than the whole budget waits until it has it all.
    pub async fn take(&self, bytes: usize) -> Grant {
        let permit = self.free.clone().acquire_many_owned(self.permits(bytes)).await;
        Grant { _permit: permit.expect("the semaphore is never closed") }
    }

    pub fn try_take(&self, bytes: usize) -> Option<Grant> {
        self.free.clone().try_acquire_many_owned(self.permits(bytes)).ok().map(|permit| Grant { _permit: permit })
    }

    fn permits(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.min(self.total_bytes)).unwrap_or(u32::MAX)
    }
}
