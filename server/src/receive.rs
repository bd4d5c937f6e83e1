//! Receives one request's bytes within the node's budget for arriving requests. Kafka frames and HTTP bodies both come
//! in this way.

use std::time::Duration;

use siltlog_store::{Budget, Grant};
use tokio::time::Instant;

use crate::stall::unless_stalled;

/// One request that is arriving.
pub(crate) struct RequestReceiver<'a> {
    budget: &'a Budget,
    /// When the request began to arrive, moved on by the time that it has waited for memory.
    began_at: Instant,
    /// The request may grow to this size before it needs more memory.
    capacity_bytes: usize,
    memory: Option<Grant>,
}

/// A request of up to this size is read without taking from the budget.
pub(crate) const SMALL_REQUEST_BYTES: usize = 64 << 10;
/// A larger request takes from the budget only once this much of it has come. So a client that announces a great size
/// and then sends nothing takes no memory from anyone.
const PREFIX_BYTES: usize = 8 << 10;
/// A client that sends nothing for this long in the middle of a request is given up on.
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// A request that arrives slower than this counts as stalled while others wait for its memory.
const MIN_BYTES_PER_SECOND: f64 = 64.0 * 1024.0;

impl<'a> RequestReceiver<'a> {
    /// `announced_bytes` is the size of the request, if the client has given one.
    pub fn new(budget: &'a Budget, announced_bytes: Option<usize>) -> Self {
        let is_large = announced_bytes.is_some_and(|size_bytes| size_bytes > SMALL_REQUEST_BYTES);
        let capacity_bytes = if is_large { PREFIX_BYTES } else { SMALL_REQUEST_BYTES };
        Self { budget, began_at: Instant::now(), capacity_bytes, memory: None }
    }

    pub fn capacity_bytes(&self) -> usize {
        self.capacity_bytes
    }

    /// Waits for `prerequisite`, and then until the request may grow to `size_bytes`. The wait does not count against
    /// the client's pace. However large a request is, it takes at most a quarter of the budget, which leaves room for
    /// others.
    pub async fn grow<T>(&mut self, size_bytes: usize, prerequisite: impl Future<Output = T>) -> T {
        let asked_at = Instant::now();
        let outcome = prerequisite.await;
        self.memory = Some(self.budget.take(size_bytes.min(self.budget.total_bytes() / 4)).await);
        self.capacity_bytes = size_bytes;
        self.began_at += asked_at.elapsed();
        outcome
    }

    /// Waits for one `read`, when `received_bytes` have come so far. Returns `None` if the client has stalled.
    pub async fn read<T>(&self, received_bytes: usize, read: impl Future<Output = T>) -> Option<T> {
        let due_at = self.began_at + Duration::from_secs_f64(received_bytes as f64 / MIN_BYTES_PER_SECOND);
        unless_stalled(read, READ_TIMEOUT, due_at.min(Instant::now()), self.memory.as_ref()).await
    }

    /// Returns the memory that the request holds. Keep it until another budget covers the request.
    pub fn into_memory(self) -> Option<Grant> {
        self.memory
    }
}
