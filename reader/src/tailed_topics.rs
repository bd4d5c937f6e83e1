//! Tracks the topics at whose end a consumer has recently waited. Their new blocks are cached as they are written.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_metadata::TopicId;
use tokio::time::Instant;

/// The topics that consumers are tailing.
#[derive(Clone, Default)]
pub(crate) struct TailedTopics(Arc<Mutex<TailTimes>>);

#[derive(Default)]
struct TailTimes {
    /// When a consumer last waited at the end of each topic.
    last_waited_at: BTreeMap<TopicId, Instant>,
    /// How many entries were left after the last pruning. The next pruning comes when that number has doubled.
    pruned_len: usize,
}

/// A topic counts as tailed for this long after a consumer has waited at its end.
const TAILED_FOR: Duration = Duration::from_secs(60);

impl TailedTopics {
    /// Records that a consumer is waiting at the end of these topics.
    pub fn touch(&self, topics: impl Iterator<Item = TopicId>) {
        let (mut times, now) = (self.0.lock(), Instant::now());
        times.last_waited_at.extend(topics.map(|topic| (topic, now)));
        if times.last_waited_at.len() > 2 * times.pruned_len {
            times.last_waited_at.retain(|_, at| now - *at < TAILED_FOR);
            times.pruned_len = times.last_waited_at.len();
        }
    }

    /// Whether any of these topics is being tailed.
    pub fn has_any(&self, mut topics: impl Iterator<Item = TopicId>) -> bool {
        let (times, now) = (self.0.lock(), Instant::now());
        topics.any(|topic| times.last_waited_at.get(&topic).is_some_and(|at| now - *at < TAILED_FOR))
    }
}
