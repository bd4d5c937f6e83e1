//! Tells when a producer has sent all that it may, and has more waiting. Holding its records back for the flush
//! interval would then gather nothing, and only lower its rate.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// One stream's appends that await their outcome.
#[derive(Clone, Default)]
pub(crate) struct Window(Arc<Mutex<Appends>>);

#[derive(Default)]
struct Appends {
    count: usize,
    /// The greatest count so far. A client that has passed the usual limit has another, which cannot be told.
    most: usize,
    last_at: Option<Instant>,
    /// Whether the last was large and came right behind another. A client that keeps up sends small or spaced ones.
    has_backlog: bool,
}

/// One append's place in its window, until it is dropped.
pub(crate) struct Place(Window);

/// The default of most clients, and the most for idempotent ones.
const USUAL_LIMIT: usize = 5;
/// Most of the 16 KiB at which Java's batches are full.
const LARGE_BYTES: usize = 12 << 10;
/// Less than the 5 ms for which most clients linger.
const PROMPT: Duration = Duration::from_millis(3);

impl Window {
    pub fn enter(&self, size_bytes: usize) -> Place {
        let (mut appends, now) = (self.0.lock(), Instant::now());
        appends.count += 1;
        appends.most = appends.most.max(appends.count);
        let is_prompt = appends.last_at.replace(now).is_some_and(|at| now - at <= PROMPT);
        appends.has_backlog = is_prompt && size_bytes >= LARGE_BYTES;
        Place(self.clone())
    }
}

impl Place {
    pub fn is_in_full_window(&self) -> bool {
        let appends = self.0.0.lock();
        appends.has_backlog && (appends.count, appends.most) == (USUAL_LIMIT, USUAL_LIMIT)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.0.lock().count -= 1;
    }
}
