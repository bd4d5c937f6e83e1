//! Logs refused logins and requests. Clients repeat them many times a second, so each line is written only once a
//! minute.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use siltlog_metadata::access::Denied;

/// When the current minute began, and the lines written in it. It is a static because the whole process has one log.
static RECENT_LINES: Mutex<Option<(Instant, BTreeSet<String>)>> = Mutex::new(None);
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
/// Once a minute has this many different lines, further ones are dropped.
const MAX_LINES: usize = 1000;

/// Logs `line` as a warning, unless it has been logged in the current minute.
pub(crate) fn warn(line: String) {
    let mut recent = RECENT_LINES.lock();
    recent.take_if(|(since, _)| since.elapsed() >= REPEAT_INTERVAL);
    let (_, lines) = recent.get_or_insert_with(|| (Instant::now(), BTreeSet::new()));
    if lines.len() < MAX_LINES && !lines.contains(&line) {
        tracing::warn!("{line}");
        lines.insert(line);
    }
}

pub(crate) fn denial(denied: &Denied) {
    warn(format!("denied a request from {}: {denied}", denied.address));
}
