//! Requests that are too many and too small to be worth a commit each. They wait for one that is going anyway.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::Request;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Pending;
use super::head::Head;
use super::queue::Reply;

#[derive(Default)]
pub(super) struct Riders {
    waiting: Vec<(Request, Reply)>,
    /// When they go by themselves, if nothing has taken them along.
    due_at: Option<Instant>,
}

/// However long the flush interval.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(1);

impl Riders {
    /// Takes those that are waiting. A segment has half an interval's grace, since the next may be a little late.
    pub fn board(&mut self, spacing: Duration, is_segment: bool) -> Vec<(Request, Reply)> {
        if is_segment || !self.waiting.is_empty() {
            let wait = if is_segment { spacing * 3 / 2 } else { spacing };
            self.due_at = Some(Instant::now() + wait.min(MAX_WAIT));
        }
        std::mem::take(&mut self.waiting)
    }
}

pub(super) fn ride(head: &Arc<Head>, request: Request) -> Pending {
    let (reply, outcome) = oneshot::channel();
    let mut riders = head.riders.lock();
    riders.waiting.push((request, reply));
    if riders.waiting.len() == 1 {
        let (head, due_at) = (head.clone(), riders.due_at);
        head.clone().spawn(async move {
            tokio::time::sleep_until(due_at.unwrap_or_else(Instant::now)).await;
            if head.riders.lock().due_at == due_at {
                head.enqueue_all(None);
            }
        });
    }
    Pending(outcome)
}
