//! How this process's commits have fared, and when it last learned of a commit without polling the bucket.
//!
//! The follower, the forwarder, the audit and the inbox use this to leave out requests that would be wasted.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// What became of the commits that a process has sent.
#[derive(Debug, Default, Clone, Copy)]
pub struct CommitCounts {
    pub won: u64,
    /// The commits whose slots another process had taken.
    pub lost: u64,
}

/// The recent history of commits, as this process has seen it.
#[derive(Default)]
pub(crate) struct CommitActivity(Mutex<History>);

#[derive(Default)]
struct History {
    counts: CommitCounts,
    /// When this process last sent a commit.
    sent_at: Option<Instant>,
    /// When a commit of its own last proved that it was at the head.
    won_at: Option<Instant>,
    /// When the feed last brought commits.
    fed_at: Option<Instant>,
    /// The wins since [`CommitActivity::take_recent_wins`] was last called.
    recent_wins: u32,
    losses_since_win: u32,
}

impl CommitActivity {
    pub fn record_sent(&self, now: Instant) {
        self.0.lock().sent_at = Some(now);
    }

    /// Notes that `count` commits have won their slots and been confirmed.
    pub fn record_wins(&self, now: Instant, count: usize) {
        let mut history = self.0.lock();
        history.counts.won += count as u64;
        (history.won_at, history.losses_since_win) = (Some(now), 0);
        history.recent_wins = history.recent_wins.saturating_add(count as u32);
    }

    /// Notes that another process has taken the next slot, and whether this one had sent a commit for it.
    pub fn record_loss(&self, was_sent: bool) {
        let mut history = self.0.lock();
        history.counts.lost += u64::from(was_sent);
        history.losses_since_win += 1;
    }

    pub fn record_feed(&self, now: Instant) {
        self.0.lock().fed_at = Some(now);
    }

    pub fn counts(&self) -> CommitCounts {
        self.0.lock().counts
    }

    pub fn losses_since_win(&self) -> u32 {
        self.0.lock().losses_since_win
    }

    /// Returns the number of wins since the last call.
    pub fn take_recent_wins(&self) -> u32 {
        std::mem::take(&mut self.0.lock().recent_wins)
    }

    pub fn has_won_within(&self, now: Instant, period: Duration) -> bool {
        self.0.lock().won_at.is_some_and(|at| now - at < period)
    }

    pub fn was_fed_within(&self, now: Instant, period: Duration) -> bool {
        self.0.lock().fed_at.is_some_and(|at| now - at < period)
    }

    pub fn last_sent_at(&self) -> Option<Instant> {
        self.0.lock().sent_at
    }

    /// When a commit last came by a quicker way than a poll of the bucket. Sending one counts, because a process that
    /// loses the race reads the bucket anyway.
    pub fn last_update_at(&self) -> Option<Instant> {
        let history = self.0.lock();
        history.won_at.max(history.fed_at).max(history.sent_at)
    }
}
