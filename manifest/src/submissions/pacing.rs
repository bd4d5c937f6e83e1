//! When the sequencer has committed, and when its next commit is due.
//!
//! A sequencer that commits for other writers spaces its commits out, and tells its followers the **flush deadline**:
//! the moment, just before the next commit, at which every writer cuts its segment. So each writer has one segment in a
//! commit, and loses no time by that.

use std::time::Duration;

use parking_lot::Mutex;
use siltlog_metadata::{Request, Slot};
use tokio::time::Instant;

use super::deferred::MAX_DEFERRAL;

/// The schedule of commits. The sequencer works it out, and the other nodes take it from the feed.
pub(crate) struct Pacing(Mutex<Schedule>);

struct Schedule {
    sequencer: SequencerTiming,
    flush_deadline: Instant,
    /// The slot that was next when this process last cut a segment.
    flushed_before: Option<Slot>,
    /// The latest time for the next commit, however long the spacing.
    expedited_to: Option<Instant>,
    /// When another process last forwarded submissions to this one.
    forwarded_at: Option<Instant>,
}

/// What this node has seen of the sequencer's commits since it joined.
#[derive(Default, Clone, Copy)]
pub(crate) struct SequencerTiming {
    /// The time between commits. It is the sequencer's `--flush-interval`, or this node's until the feed has told it.
    pub spacing: Duration,
    /// When the sequencer last committed, or took the role.
    pub committed_at: Option<Instant>,
    /// When the role last changed hands.
    pub changed_at: Option<Instant>,
}

/// A sequencer to which nothing has been forwarded for this long, beyond the spacing, commits whenever its own writer
/// cuts a segment.
const SHARING_TIMEOUT: Duration = Duration::from_secs(2);
/// An expedited commit is due within this time.
const EXPEDITED_DELAY: Duration = Duration::from_millis(250);
const MAX_REACTION_TIME: Duration = Duration::from_millis(4);
const MAX_FORWARDING_TIME: Duration = Duration::from_millis(8);

/// How long producers get to react to an acknowledgement. Those with a full window send their backlog then, and cutting
/// a segment just before it would cost those records a whole extra commit.
pub fn producer_reaction_time(flush_interval: Duration) -> Duration {
    whole_millis(flush_interval / 25).min(MAX_REACTION_TIME)
}

/// Rounds down to milliseconds, because timers have no finer resolution.
fn whole_millis(duration: Duration) -> Duration {
    Duration::from_millis(duration.as_millis() as u64)
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        Self(Mutex::new(Schedule {
            sequencer: SequencerTiming::default(),
            flush_deadline: now,
            flushed_before: None,
            expedited_to: None,
            forwarded_at: None,
        }))
    }

    pub fn spacing(&self) -> Duration {
        self.0.lock().sequencer.spacing
    }

    pub fn set_spacing(&self, spacing: Duration) {
        self.0.lock().sequencer.spacing = spacing;
    }

    pub fn sequencer_timing(&self) -> SequencerTiming {
        self.0.lock().sequencer
    }

    /// Notes that the role has changed hands. `spacing` holds until the new sequencer tells its own.
    pub fn record_sequencer_change(&self, now: Instant, spacing: Duration) {
        self.0.lock().sequencer = SequencerTiming { spacing, committed_at: Some(now), changed_at: Some(now) };
    }

    /// Notes a commit by another node that is the sequencer.
    pub fn record_sequencer_commit(&self, now: Instant) {
        self.0.lock().sequencer.committed_at = Some(now);
    }

    /// Notes that a commit by this node, as the sequencer, has been confirmed, and sets the next flush deadline.
    /// `sent_at` is when it last sent one.
    pub fn record_own_commit(&self, now: Instant, sent_at: Option<Instant>) {
        let mut schedule = self.0.lock();
        let spacing = schedule.sequencer.spacing;
        let due_at = sent_at.map_or(now, |at| at + (spacing - schedule.forwarding_time()));
        schedule.sequencer.committed_at = Some(now);
        schedule.flush_deadline = due_at.max(now + producer_reaction_time(spacing));
    }

    /// Takes on the schedule that the feed has brought.
    pub fn follow_sequencer(&self, flush_deadline: Instant, spacing: Duration) {
        let mut schedule = self.0.lock();
        (schedule.flush_deadline, schedule.sequencer.spacing) = (flush_deadline, spacing);
    }

    pub fn flush_deadline(&self) -> Instant {
        self.0.lock().flush_deadline
    }

    /// Notes that this process has cut a segment while `next_slot` was next.
    pub fn record_flush(&self, next_slot: Slot) {
        self.0.lock().flushed_before = Some(next_slot);
    }

    /// When to cut the next segment. It is `None` while the one that was cut for `next_slot` may still be queued, since
    /// only the next commit brings a new deadline.
    pub fn next_flush_at(&self, next_slot: Slot, has_queued: bool) -> Option<Instant> {
        let schedule = self.0.lock();
        (!has_queued || schedule.flushed_before != Some(next_slot)).then_some(schedule.flush_deadline)
    }

    /// Notes that another process has forwarded `requests` to this one.
    pub fn record_forwarded<'a>(&self, now: Instant, requests: impl Iterator<Item = &'a Request>) {
        let mut schedule = self.0.lock();
        schedule.forwarded_at = Some(now);
        requests.filter_map(max_delay).for_each(|delay| schedule.commit_by(now + delay));
    }

    /// Whether other processes have recently forwarded to this one, so that it spaces its commits.
    pub fn is_shared(&self, now: Instant) -> bool {
        let schedule = self.0.lock();
        schedule.forwarded_at.is_some_and(|at| now - at < SHARING_TIMEOUT + schedule.sequencer.spacing)
    }

    /// When a sequencer that spaces its commits makes the next one.
    pub fn next_commit_at(&self) -> Instant {
        let schedule = self.0.lock();
        schedule.expedited_to.into_iter().fold(schedule.flush_deadline + schedule.forwarding_time(), Instant::min)
    }

    /// Brings the next commit forward, for a writer that is leaving.
    pub fn expedite(&self, now: Instant) {
        self.0.lock().commit_by(now + EXPEDITED_DELAY);
    }

    /// Brings the next commit forward as far as `request` needs.
    pub fn expedite_for(&self, now: Instant, request: &Request) {
        if let Some(delay) = max_delay(request) {
            self.0.lock().commit_by(now + delay);
        }
    }

    /// Notes that a commit is being drafted, which takes whatever it was expedited for.
    pub fn clear_expedited(&self) {
        self.0.lock().expedited_to = None;
    }
}

impl Schedule {
    fn commit_by(&mut self, at: Instant) {
        self.expedited_to = Some(self.expedited_to.map_or(at, |earlier| earlier.min(at)));
    }

    /// The time that a segment is given to reach the sequencer.
    fn forwarding_time(&self) -> Duration {
        whole_millis(self.sequencer.spacing / 12).min(MAX_FORWARDING_TIME)
    }
}

/// How long `request` may wait for a commit. Only records wait out the spacing, however long that is.
fn max_delay(request: &Request) -> Option<Duration> {
    match request {
        Request::AppendSegment(_) => None,
        _ if request.is_offset_commit() => Some(MAX_DEFERRAL),
        _ => Some(EXPEDITED_DELAY),
    }
}
