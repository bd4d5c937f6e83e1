//! Logs refusals. Clients repeat what is refused many times a second, so a line is written only once a minute.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use siltlog_metadata::access::Denied;

/// When this minute began, and its lines. There is one for the process, as there is one log.
static WRITTEN: Mutex<Option<(Instant, BTreeSet<String>)>> = Mutex::new(None);
const MINUTE: Duration = Duration::from_secs(60);
const MAX_LINES: usize = 1000;

pub(crate) fn warn(line: String) {
    let mut written = WRITTEN.lock();
    written.take_if(|(since, _)| since.elapsed() >= MINUTE);
    let (_, lines) = written.get_or_insert_with(|| (Instant::now(), BTreeSet::new()));
    if lines.len() < MAX_LINES && !lines.contains(&line) {
        tracing::warn!("{line}");
        lines.insert(line);
    }
}

pub(crate) fn denial(denied: &Denied) {
    warn(format!("denied a request from {}: {denied}", denied.address));
}
