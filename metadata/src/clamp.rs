//! Brings back the times that a wrong clock has put in the future. Until then, whatever has such a time cannot expire.

use siltlog_guards::CLOCK_TOLERANCE_MS;

use crate::feature::FEATURES;
use crate::{CommitContext, Fact, State};

impl State {
    /// Whether something that expires, such as a deleted topic, a producer or a group, is dated well after `now_ms`.
    pub fn has_future_times(&self, now_ms: i64) -> bool {
        let limit_ms = now_ms.saturating_add(CLOCK_TOLERANCE_MS);
        FEATURES.iter().any(|feature| feature.latest_time_ms(self, now_ms).is_some_and(|time_ms| time_ms > limit_ms))
    }

    /// Sets every future time to `now_ms`. That is no earlier than the true time, so nothing expires early.
    pub(crate) fn clamp_times(&mut self, now_ms: i64) {
        FEATURES.iter().for_each(|feature| feature.clamp_times(self, now_ms));
    }
}

pub(crate) fn decide(state: &State, context: CommitContext<'_>) -> Vec<Fact> {
    // This uses the committer's time, because the submitter's may date from long before the times that it would change.
    Vec::from_iter(state.has_future_times(context.now_ms).then_some(Fact::TimesClamped(context.now_ms)))
}
