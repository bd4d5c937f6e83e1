//! Detects a blocked producer: one that has as many requests in flight as it may, and more records waiting. Holding its
//! records back for the flush interval would gather nothing, and only lower its rate.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Counts one stream's appends that are in flight, as the client does for `max.in.flight.requests.per.connection`.
#[derive(Clone, Default)]
pub(crate) struct InFlightWindow(Arc<Mutex<WindowState>>);

/// How many appends a stream has in flight, and how they have been arriving.
#[derive(Default)]
struct WindowState {
    count: usize,
    /// The greatest count so far. A client that has gone past the usual limit has another one, which cannot be known,
    /// so it never counts as blocked.
    peak_count: usize,
    last_at: Option<Instant>,
    /// Whether the last append was large and came right behind another. A client that keeps up sends small or spaced
    /// ones.
    has_backlog: bool,
}

/// Counts one append as in flight until it is dropped.
pub(crate) struct InFlightGuard(InFlightWindow);

/// The default limit on requests in flight in most clients, and the greatest that idempotent ones allow.
const USUAL_LIMIT: usize = 5;
/// An append this large is taken for a full batch. The Java client's batches are full at 16 KiB.
const LARGE_BYTES: usize = 12 << 10;
/// Appends this close together were not held back by `linger.ms`, which is 5 ms in most clients.
const BACK_TO_BACK: Duration = Duration::from_millis(3);

impl InFlightWindow {
    /// Counts an append that has just arrived.
    pub fn enter(&self, size_bytes: usize) -> InFlightGuard {
        let (mut window, now) = (self.0.lock(), Instant::now());
        window.count += 1;
        window.peak_count = window.peak_count.max(window.count);
        let is_back_to_back = window.last_at.replace(now).is_some_and(|at| now - at <= BACK_TO_BACK);
        window.has_backlog = is_back_to_back && size_bytes >= LARGE_BYTES;
        InFlightGuard(self.clone())
    }
}

impl InFlightGuard {
    /// Whether this append's producer has a full window and more to send.
    pub fn is_producer_blocked(&self) -> bool {
        let window = self.0.0.lock();
        window.has_backlog && (window.count, window.peak_count) == (USUAL_LIMIT, USUAL_LIMIT)
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.0.lock().count -= 1;
    }
}
