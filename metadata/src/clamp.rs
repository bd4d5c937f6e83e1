//! Brings back the times that a wrong clock has put in the future. Until then, whatever has such a time cannot expire.

use std::sync::Arc;

use siltlog_guards::{CLOCK_TOLERANCE_MS, LONGEST_SHUTDOWN_MS};

use super::{Producer, State, Topic};

impl State {
    /// Whether a deleted topic, a producer, an idempotency key, a transactional id or a group is dated after `now_ms`.
    pub fn has_future_times(&self, now_ms: i64) -> bool {
        let topics =
            self.all_topics().flat_map(|topic| misdated_deletion(topic, now_ms).into_iter().chain(write_times(topic)));
        let transactors =
            self.transactions().flat_map(|one| one.began.map(|(at, _)| at).into_iter().chain([one.changed_ms]));
        let groups = self.groups().flat_map(|group| group.times());
        let mut times = topics.chain(self.stubs.times()).chain(transactors).chain(groups);
        times.any(|time_ms| time_ms > now_ms.saturating_add(CLOCK_TOLERANCE_MS))
    }

    /// They count from `now_ms`, which is no earlier than their true times, so nothing expires early.
    pub(super) fn clamp_times(&mut self, now_ms: i64) {
        for topic in self.topics.clone().values() {
            if misdated_deletion(topic, now_ms).into_iter().chain(write_times(topic)).any(|time_ms| time_ms > now_ms) {
                clamp_topic(Arc::make_mut(&mut self.topics[&topic.id]), now_ms);
            }
        }
        self.stubs.clamp_times(now_ms);
        self.transactions.clamp_times(now_ms);
        self.groups.clamp_times(now_ms);
    }
}

/// It may be the present clock that is behind, and then a deletion that is dated back would be purged early. Only a clock
/// that is this far behind is safe, since its correction is not believed for a day, even after a restart.
fn misdated_deletion(topic: &Topic, now_ms: i64) -> Option<i64> {
    topic.deleted_at_ms.filter(|deleted_at_ms| *deleted_at_ms > now_ms.saturating_add(LONGEST_SHUTDOWN_MS))
}

fn write_times(topic: &Topic) -> impl Iterator<Item = i64> {
    topic.partitions().flat_map(|(_, partition)| partition.producers()).map(|producer| producer.last_write_ms)
}

fn clamp_topic(topic: &mut Topic, now_ms: i64) {
    topic.deleted_at_ms = misdated_deletion(topic, now_ms).map(|_| now_ms).or(topic.deleted_at_ms);
    for partition in topic.partitions.iter_mut() {
        for (id, producer) in partition.producers.clone().iter().filter(|(_, one)| one.last_write_ms > now_ms) {
            let clamped = Producer { last_write_ms: now_ms, ..Producer::clone(producer) };
            Arc::make_mut(partition).producers.insert(*id, Arc::new(clamped));
        }
    }
}
