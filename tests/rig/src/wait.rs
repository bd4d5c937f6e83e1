//! Waiting on conditions, and for a turn at the machine.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Turns a hang into a failure. It is far beyond what anything needs, so that a slow machine fails no test.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls until `condition` holds; `what` finishes the sentence "gave up waiting until …".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, attempt)
}

#[track_caller]
pub(crate) fn wait_within<T>(patience: Duration, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < patience, "gave up waiting until {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Held by a test that can keep every core busy, so that such tests run one at a time.
#[must_use = "the turn ends when this is dropped"]
pub fn heavy_turn() -> impl Drop {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock()
}
