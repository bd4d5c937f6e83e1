//! The write path: turns producers' batches into durable segments, and their transaction operations into commits.
//!
//! Invariant: a producer hears `Ok` only after a confirmed commit names its records, and the batches of one
//! [`AppendStream`] never overtake each other.
//!
//! A batch takes these steps:
//!
//! 1. Its connection takes memory from [`Writer::budget`] and hands the batch to its [`AppendStream`] (`stream.rs`).
//!    The stream waits if the compactor is too far behind (`unsealed.rs`), and checks the batch against its topic's
//!    settings (`validation.rs`) and schemas (`schemas.rs`). An HTTP request enters through `atomic.rs` instead.
//! 2. The batch joins the open segment, which all streams and partitions share. A background task cuts that segment
//!    when it is full or the flush interval has passed (`cutter.rs`), or sooner if no producer can send more
//!    (`window.rs`).
//! 3. `flush.rs` sorts the segment by partition and submits it to the manifest. The manifest stores it and writes a
//!    commit, in which `decide` checks producer sequences and assigns offsets. The writer itself knows no offsets.
//! 4. The commit's outcome for each batch goes back to the producer, who waits on a [`PendingAppend`] (`pending.rs`).
//!    If the store stalls, the batch is withdrawn before its producer times out and sends it again (`waiter.rs`).
//!
//! Transactions need no coordinator. `transaction.rs` submits a producer's operations, `timeouts.rs` aborts
//! transactions that run too long, and `txn_bound.rs` keeps a delayed batch out of a later transaction.

mod atomic;
mod cutter;
mod error;
mod flush;
mod packing;
mod pending;
mod schemas;
mod stream;
#[cfg(test)]
mod tests;
mod timeouts;
mod transaction;
mod txn_bound;
mod unsealed;
mod validation;
mod waiter;
mod window;

use std::sync::Arc;
use std::time::Duration;

pub use atomic::{AtomicAppend, DatedIdempotencyKey};
pub use error::AppendError;
pub use flush::{BlockObserver, FreshBlock};
pub use packing::{BatchPacker, partition_of};
pub use pending::{BatchAck, PendingAppend};
pub use schemas::SchemaCheck;
use siltlog_manifest::Manifest;
use siltlog_store::Budget;
pub use stream::{AppendStream, IncomingBatch, TxnContext};
pub use timeouts::abort_timed_out_transactions_forever;
use tokio::sync::Semaphore;
pub use transaction::{TransactionError, TxnOperation};
pub use unsealed::MAX_UNSEALED_EXTENTS;
pub use validation::{check_record, check_size};

use crate::cutter::SegmentCutter;
use crate::schemas::PARALLEL_SCHEMA_CHECKS;
use crate::unsealed::UnsealedLimit;

/// A process's entry to the write path. Clones share one open segment and one memory budget.
#[derive(Clone)]
pub struct Writer {
    manifest: Manifest,
    unsealed_limit: Arc<UnsealedLimit>,
    cutter: Arc<SegmentCutter>,
    budget: Budget,
    /// Limits how many batches that decompress to a great size are checked at once.
    heavy_check_permits: Arc<Semaphore>,
    schema_check: Option<SchemaCheck>,
    schema_check_permits: Arc<Semaphore>,
}

/// How a [`Writer`] trades latency against requests, and how much it may hold.
pub struct WriterOptions {
    /// The least time between flushes, unless a full segment is waiting. Half of it is enough when every producer has
    /// a backlog and a full window.
    pub flush_interval: Duration,
    /// The budget for records that have been received but not yet acknowledged.
    pub memory_bytes: usize,
    /// With this many unsealed extents in the store, producers wait for the compactor.
    pub max_unsealed_extents: u64,
    pub block_observer: Option<BlockObserver>,
    /// Without it, every batch for a topic that validates schemas is refused.
    pub schema_check: Option<SchemaCheck>,
}

impl WriterOptions {
    pub fn new(flush_interval: Duration, memory_bytes: usize) -> Self {
        Self {
            flush_interval,
            memory_bytes,
            max_unsealed_extents: MAX_UNSEALED_EXTENTS,
            block_observer: None,
            schema_check: None,
        }
    }
}

impl Writer {
    /// Starts the flush task, which runs until the last clone of the writer is dropped.
    pub fn start(manifest: Manifest, options: WriterOptions) -> Self {
        let budget = Budget::new(options.memory_bytes);
        let unsealed_limit = Arc::new(UnsealedLimit::new(options.max_unsealed_extents));
        let (schema_check, schema_check_permits) =
            (options.schema_check.clone(), Arc::new(Semaphore::new(PARALLEL_SCHEMA_CHECKS)));
        let cutter = Arc::new(SegmentCutter::start(manifest.clone(), options));
        Self {
            manifest,
            unsealed_limit,
            cutter,
            budget,
            heavy_check_permits: Arc::new(Semaphore::new(2)),
            schema_check,
            schema_check_permits,
        }
    }

    /// Callers take memory from this budget before they hold records. While the store is slow, that is where they wait.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Waits until every append has an outcome, those whose clients have left included.
    pub async fn drain(&self) {
        let (mut held, mut left_bytes) = (Vec::new(), self.budget.total_bytes());
        // No append holds memory any more once the whole budget can be taken. That may need several grants, since one
        // holds at most 4 GiB.
        while left_bytes > 0 {
            left_bytes -= held.push_mut(self.budget.take(left_bytes).await).size_bytes();
        }
    }

    /// Opens a stream for one connection's appends.
    pub fn stream(&self) -> AppendStream {
        AppendStream::new(self.clone())
    }
}
