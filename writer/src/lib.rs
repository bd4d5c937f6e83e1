//! Turns producers' batches into durable segments, and their transactions' steps into commits.
//!
//! Invariant: a producer hears `Ok` only after a confirmed commit names its records, and one [`Stream`]'s batches
//! never overtake each other.

mod backlog;
mod batcher;
mod error;
mod packing;
mod queued;
mod rules;
mod stream;
#[cfg(test)]
mod tests;
mod timeouts;
mod transaction;
mod whole;
mod window;

use std::sync::Arc;
use std::time::Duration;

pub use backlog::MAX_UNSEALED_EXTENTS;
pub use batcher::{BlockObserver, FreshBlock};
pub use error::AppendError;
pub use packing::{Packing, partition_of};
pub use rules::{check_record, check_size};
use siltlog_manifest::Manifest;
use siltlog_store::Budget;
pub use stream::{Appended, Incoming, Receipt, Stream, TxnContext};
pub use timeouts::abort_overdue_for_ever;
use tokio::sync::Semaphore;
pub use transaction::{TransactionError, TxnOperation};
pub use whole::{AtomicAppend, Dated};

use crate::backlog::Backlog;
use crate::batcher::Batcher;

#[derive(Clone)]
pub struct Writer {
    manifest: Manifest,
    backlog: Arc<Backlog>,
    batcher: Arc<Batcher>,
    budget: Budget,
    /// Limits how many batches that decompress to a great size are checked at once.
    heavy_checks: Arc<Semaphore>,
}

pub struct WriterOptions {
    /// The least time between flushes, unless a full segment is waiting. Half of it is enough when every producer has
    /// a backlog and a full window.
    pub flush_interval: Duration,
    /// For records that have been received but not yet acknowledged.
    pub memory_bytes: usize,
    /// Past this, producers wait for the compactor.
    pub max_unsealed_extents: u64,
    pub block_observer: Option<BlockObserver>,
}

impl WriterOptions {
    pub fn new(flush_interval: Duration, memory_bytes: usize) -> Self {
        Self { flush_interval, memory_bytes, max_unsealed_extents: MAX_UNSEALED_EXTENTS, block_observer: None }
    }
}

impl Writer {
    pub fn start(manifest: Manifest, options: WriterOptions) -> Self {
        let budget = Budget::new(options.memory_bytes);
        let backlog = Arc::new(Backlog::new(options.max_unsealed_extents));
        let batcher = Arc::new(Batcher::start(manifest.clone(), options));
        Self { manifest, backlog, batcher, budget, heavy_checks: Arc::new(Semaphore::new(2)) }
    }

    /// Callers take room from this before they hold records in memory. While the store is slow, that is where they wait.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Waits until every append has an outcome, those whose clients have left included.
    pub async fn drain(&self) {
        let (mut held, mut left_bytes) = (Vec::new(), self.budget.total_bytes());
        // One grant holds at most 4 GiB.
        while left_bytes > 0 {
            left_bytes -= held.push_mut(self.budget.take(left_bytes).await).size_bytes();
        }
    }

    pub fn stream(&self) -> Stream {
        Stream::new(self.clone())
    }
}
