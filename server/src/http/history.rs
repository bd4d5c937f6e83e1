//! Keeps the last quarter of an hour of a node's counters, for the console's charts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_metadata::{Slot, State, Topic, TopicId};
use siltlog_reader::CacheCounts;

use crate::frontend::Frontend;

/// The most recent samples, oldest first.
pub(super) struct CounterHistory(Mutex<VecDeque<Sample>>);

/// A node's counters at one time. Each counter is cumulative, so only the difference between two samples has a meaning.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub time_ms: i64,
    pub produced: Produced,
    pub fetched_bytes: u64,
    pub cache: CacheCounts,
}

/// What has been produced through every writer and command.
#[derive(Default, Clone, Copy)]
pub(super) struct Produced {
    pub size_bytes: u64,
    pub offsets: u64,
}

/// Sums what each topic has gained between updates. A plain total over the topics would fall when one is purged.
#[derive(Default)]
struct ProducedCounter {
    next_slot: Slot,
    topics: BTreeMap<TopicId, Produced>,
    gained: Produced,
}

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 181;

impl CounterHistory {
    pub fn new(frontend: &Frontend) -> Self {
        Self(Mutex::new([Sample::take(frontend, Produced::default())].into()))
    }

    /// Takes a sample every few seconds, until the future is dropped.
    pub async fn keep_sampling(&self, frontend: &Frontend) {
        let mut counter = ProducedCounter::default();
        counter.update(&frontend.node.manifest.snapshot());
        counter.gained = Produced::default();
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            counter.update(&frontend.node.manifest.snapshot());
            let sample = Sample::take(frontend, counter.gained);
            let mut samples = self.0.lock();
            if samples.len() == MAX_SAMPLES {
                samples.pop_front();
            }
            samples.push_back(sample);
        }
    }

    /// The samples, oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        self.0.lock().iter().copied().collect()
    }
}

impl ProducedCounter {
    fn update(&mut self, state: &State) {
        if std::mem::replace(&mut self.next_slot, state.next_slot()) == state.next_slot() {
            return;
        }
        let sum = |topic: &Topic| Produced {
            size_bytes: topic.produced_bytes(),
            offsets: topic.partitions().map(|(_, partition)| partition.end_offset().0 as u64).sum(),
        };
        let before =
            std::mem::replace(&mut self.topics, state.all_topics().map(|topic| (topic.id, sum(topic))).collect());
        for (id, now) in &self.topics {
            let then = before.get(id).copied().unwrap_or_default();
            self.gained.size_bytes += now.size_bytes.saturating_sub(then.size_bytes);
            self.gained.offsets += now.offsets.saturating_sub(then.offsets);
        }
    }
}

impl Sample {
    pub fn take(frontend: &Frontend, produced: Produced) -> Self {
        Self {
            time_ms: frontend.node.manifest.host().now_ms(),
            produced,
            fetched_bytes: frontend.metrics.fetched_bytes(),
            cache: frontend.node.reader.cache_counts(),
        }
    }
}
