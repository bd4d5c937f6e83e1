//! Requests that are too many and too small to be worth a commit each. They wait to share one that is made anyway.

use std::time::Duration;

use siltlog_metadata::Request;
use tokio::time::Instant;

use super::pending::Reply;

/// The requests that are held back from the queue.
#[derive(Default)]
pub(crate) struct DeferredRequests {
    waiting: Vec<(Request, Reply)>,
    /// When they are queued by themselves, if nothing has taken them along. `None` means at once.
    due_at: Option<Instant>,
}

/// Tells the caller when to queue the waiting requests, unless they have been taken by then.
#[derive(Clone, Copy)]
pub(crate) struct DeferralTimer(Option<Instant>);

/// No request is deferred for longer than this, however long the flush interval.
pub(crate) const MAX_DEFERRAL: Duration = Duration::from_secs(1);

impl DeferredRequests {
    /// Adds a request. The first one to wait returns a timer, which serves those that follow it too.
    pub fn push(&mut self, request: Request, reply: Reply) -> Option<DeferralTimer> {
        self.waiting.push((request, reply));
        (self.waiting.len() == 1).then_some(DeferralTimer(self.due_at))
    }

    /// Whether `timer` is still the one for the requests that are waiting.
    pub fn is_current(&self, timer: DeferralTimer) -> bool {
        self.due_at == timer.0
    }

    /// Takes the waiting requests, and sets when the next ones are due. After a segment those wait half an interval
    /// longer, since the next segment may be a little late.
    pub fn take(&mut self, now: Instant, spacing: Duration, with_segment: bool) -> Vec<(Request, Reply)> {
        if with_segment || !self.waiting.is_empty() {
            let wait = if with_segment { spacing * 3 / 2 } else { spacing };
            self.due_at = Some(now + wait.min(MAX_DEFERRAL));
        }
        std::mem::take(&mut self.waiting)
    }
}

impl DeferralTimer {
    pub fn due_at(self, now: Instant) -> Instant {
        self.0.unwrap_or(now)
    }
}
