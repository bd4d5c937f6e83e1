//! Waiting for conditions, and keeping CPU-heavy tests from running at the same time.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Turns a hang into a failure. It is far beyond what anything needs, so that a slow machine fails no test.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls until `condition` holds; `what` finishes the sentence "gave up waiting until …".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Polls until `attempt` returns a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    wait_within(DEFAULT_TIMEOUT, what, attempt)
}

#[track_caller]
pub(crate) fn wait_within<T>(timeout: Duration, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < timeout, "gave up waiting until {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Returns a lock for a test that can keep every core busy, so that such tests run one at a time.
#[must_use = "the lock is released when this is dropped"]
pub fn heavy_test_lock() -> impl Drop {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock()
}
