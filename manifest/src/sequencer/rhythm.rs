//! When commits have come, and when the next is due. No I/O.
//!
//! A sequencer with guests spaces its commits, and tells its followers the **beat**: the moment, just before the next
//! commit, at which every writer cuts its segment. So each has one segment in a commit, and loses no time by that.

use std::time::Duration;

use siltlog_metadata::{Request, Slot};
use tokio::time::Instant;

use super::riders;

pub(super) struct Rhythm {
    /// The sequencer's `--flush-interval`, or ours until it has told us.
    pub spacing: Duration,
    pub beat_at: Instant,
    /// The slot that was next when we last cut a segment.
    pub flushed_before: Option<Slot>,
    /// The latest time for the next commit, however long the spacing.
    pub hurried_to: Option<Instant>,
    /// When our last commit was sent.
    pub sent_at: Option<Instant>,
    /// When a commit of our own last proved that we were at the head.
    pub won_at: Option<Instant>,
    /// Since the inbox was last considered.
    pub wins: u32,
    /// Since the last win.
    pub losses: u32,
    pub guest_at: Option<Instant>,
    /// When the feed last brought commits.
    pub fed_at: Option<Instant>,
    pub sequencer_committed_at: Option<Instant>,
    pub sequencer_changed_at: Option<Instant>,
}

/// A sequencer that has had no guest for this long commits whenever its own writer cuts a segment.
const COMPANY: Duration = Duration::from_secs(2);
const HASTE: Duration = Duration::from_millis(250);
const MAX_ECHO: Duration = Duration::from_millis(4);
const MAX_LEAD: Duration = Duration::from_millis(8);

/// How long producers get to react to an acknowledgement. Those with a full window send their backlog then, and
/// cutting just before it would cost those records a whole extra commit.
pub fn echo(flush_interval: Duration) -> Duration {
    whole_millis(flush_interval / 25).min(MAX_ECHO)
}

/// Timers cannot tell apart less.
fn whole_millis(duration: Duration) -> Duration {
    Duration::from_millis(duration.as_millis() as u64)
}

impl Rhythm {
    pub fn new() -> Self {
        Self {
            spacing: Duration::ZERO,
            beat_at: Instant::now(),
            flushed_before: None,
            hurried_to: None,
            sent_at: None,
            won_at: None,
            wins: 0,
            losses: 0,
            guest_at: None,
            fed_at: None,
            sequencer_committed_at: None,
            sequencer_changed_at: None,
        }
    }

    pub fn has_company(&self) -> bool {
        self.guest_at.is_some_and(|at| at.elapsed() < COMPANY + self.spacing)
    }

    /// Notes that our own commit has been confirmed.
    pub fn set_beat(&mut self) {
        let due_at = self.sent_at.map_or_else(Instant::now, |at| at + (self.spacing - self.lead()));
        self.beat_at = due_at.max(Instant::now() + echo(self.spacing));
    }

    /// For a writer that is leaving.
    pub fn hurry(&mut self) {
        self.hurry_within(HASTE);
    }

    /// Only records wait out any spacing.
    pub fn hurry_for(&mut self, request: &Request) {
        match request {
            Request::Append(_) => {}
            _ if request.is_offset_commit() => self.hurry_within(riders::MAX_WAIT),
            _ => self.hurry(),
        }
    }

    fn hurry_within(&mut self, patience: Duration) {
        self.hurried_to = self.hurried_to.into_iter().chain([Instant::now() + patience]).min();
    }

    pub fn commit_at(&self) -> Instant {
        self.hurried_to.into_iter().fold(self.beat_at + self.lead(), Instant::min)
    }

    /// The time for a segment to reach the sequencer.
    fn lead(&self) -> Duration {
        whole_millis(self.spacing / 12).min(MAX_LEAD)
    }
}
