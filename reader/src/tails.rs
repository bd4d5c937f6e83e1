//! The topics at whose end a consumer has lately been. Their new blocks are cached as they are written.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_metadata::TopicId;
use tokio::time::Instant;

#[derive(Clone, Default)]
pub(crate) struct Tails(Arc<Mutex<Visits>>);

#[derive(Default)]
struct Visits {
    last: BTreeMap<TopicId, Instant>,
    /// How many were left when the old ones were last dropped.
    kept: usize,
}

const MEMORY: Duration = Duration::from_secs(60);

impl Tails {
    pub fn note(&self, topics: impl Iterator<Item = TopicId>) {
        let (mut visits, now) = (self.0.lock(), Instant::now());
        visits.last.extend(topics.map(|topic| (topic, now)));
        if visits.last.len() > 2 * visits.kept {
            visits.last.retain(|_, at| now - *at < MEMORY);
            visits.kept = visits.last.len();
        }
    }

    pub fn has_any(&self, mut topics: impl Iterator<Item = TopicId>) -> bool {
        let (visits, now) = (self.0.lock(), Instant::now());
        topics.any(|topic| visits.last.get(&topic).is_some_and(|at| now - *at < MEMORY))
    }
}
