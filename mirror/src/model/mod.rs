//! A model of a Kafka cluster, for tests. It has transactions, a cleaner, trims and truncation, and it remembers every
//! record that it has ever had, so that it can check a copy.

mod check;
mod log;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rand::prelude::*;
use siltlog_metadata::Offset;

pub use self::check::read_committed;
pub use self::log::{ModelLog, ModelRecord, Producer};
use crate::source::{
    CommittedOffset, Fetched, SourceCluster, SourceFetch, SourceGroup, SourceOffsets, SourcePartition, SourceTopic,
};
use crate::{Source, SourceError};

/// A source whose contents a test controls.
pub struct ModelSource(Mutex<ModelCluster>);

/// All that a [`ModelSource`] has.
pub struct ModelCluster {
    pub id: String,
    pub topics: BTreeMap<Arc<str>, ModelTopic>,
    /// The committed offsets, by group, topic and partition.
    pub offsets: BTreeMap<String, BTreeMap<(Arc<str>, u32), Offset>>,
    /// The chance that an answer is an error, is empty or is cut short.
    pub fault_rate: f64,
    /// Every request about groups gets this error.
    pub groups_error: Option<SourceError>,
    pub rng: StdRng,
}

/// One topic of a [`ModelCluster`].
pub struct ModelTopic {
    pub id: u128,
    pub settings: BTreeMap<String, String>,
    pub partitions: Vec<ModelLog>,
}

impl ModelSource {
    pub fn new(seed: u64) -> Arc<Self> {
        Arc::new(Self(Mutex::new(ModelCluster {
            id: "model".into(),
            topics: BTreeMap::new(),
            offsets: BTreeMap::new(),
            fault_rate: 0.0,
            groups_error: None,
            rng: StdRng::seed_from_u64(seed),
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, ModelCluster> {
        self.0.lock()
    }

    pub fn log(&self, topic: &str, partition: u32) -> MappedMutexGuard<'_, ModelLog> {
        MutexGuard::map(self.lock(), |cluster| &mut cluster.topic(topic).partitions[partition as usize])
    }

    /// Takes a moment, as a request does.
    async fn travel(&self) {
        let delay_ms = self.lock().rng.random_range(1..20);
        tokio::time::sleep(Duration::from_millis(delay_ms)).await;
    }
}

impl ModelCluster {
    /// Creates a topic, in place of any that has the name.
    pub fn create(&mut self, name: &str, partitions: usize, settings: &[(&str, &str)]) {
        let settings = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let topic = ModelTopic { id: self.rng.random(), settings, partitions: vec![ModelLog::default(); partitions] };
        self.topics.insert(name.into(), topic);
    }

    pub fn topic(&mut self, name: &str) -> &mut ModelTopic {
        self.topics.get_mut(name).expect("the model has the topic")
    }

    pub fn commit(&mut self, group: &str, topic: &str, partition: u32, offset: Offset) {
        self.offsets.entry(group.into()).or_default().insert((topic.into(), partition), offset);
    }

    /// Does one thing at random to a partition of `name`: a batch, the end of a transaction, or a group's commit.
    pub fn step(&mut self, name: &str, now_ms: i64) {
        let (rng, topic) = (&mut self.rng, self.topics.get_mut(name).expect("the model has the topic"));
        let index = rng.random_range(0..topic.partitions.len());
        let (log, producer_id) = (&mut topic.partitions[index], rng.random_range(1..4));
        let producer = match rng.random_range(0..10) {
            0 | 1 => return log.end_transaction(producer_id, rng.random(), now_ms),
            2 => {
                let offsets = log.offsets();
                let offset = Offset(rng.random_range(offsets.start_offset.0..=offsets.stable_offset.0));
                return self.commit(["a", "b"][producer_id as usize % 2], name, index as u32, offset);
            }
            3 | 4 => Producer::Plain,
            5 => Producer::Idempotent(10 + producer_id),
            _ => Producer::Transactional(producer_id),
        };
        let record = |_| {
            let value = rng.random_bool(0.85).then(|| format!("{:x}", rng.random::<u64>()));
            let timestamp_ms = now_ms - rng.random_range(0..1000);
            ModelRecord { key: format!("k{}", rng.random_range(0..12)), value, timestamp_ms }
        };
        let count = 1 + (log.offsets().end_offset.0 + producer_id) % 4;
        log.append(producer, (0..count).map(record).collect());
    }

    /// Ends every open transaction, so that a copy can catch up.
    pub fn end_transactions(&mut self, now_ms: i64) {
        for log in self.topics.values_mut().flat_map(|topic| &mut topic.partitions) {
            (1..4).for_each(|producer_id| log.end_transaction(producer_id, self.rng.random(), now_ms));
        }
    }

    fn has_fault(&mut self) -> bool {
        self.rng.random_bool(self.fault_rate)
    }

    fn maybe_fail(&mut self) -> Result<(), SourceError> {
        if self.has_fault() { Err(SourceError::Unavailable("the model's broker is down".into())) } else { Ok(()) }
    }

    fn find(&mut self, partition: &SourcePartition) -> Result<&ModelLog, SourceError> {
        self.maybe_fail()?;
        let topic = self.topics.get(&partition.topic).filter(|topic| Some(topic.id) == partition.topic_id);
        let log = topic.and_then(|topic| topic.partitions.get(partition.index as usize));
        log.ok_or_else(|| SourceError::Unavailable("the model has no such partition".into()))
    }
}

#[async_trait]
impl Source for ModelSource {
    fn address(&self) -> &str {
        "model:9092"
    }

    async fn cluster(&self) -> Result<SourceCluster, SourceError> {
        self.travel().await;
        let mut cluster = self.lock();
        cluster.maybe_fail()?;
        let topics = cluster.topics.iter().map(|(name, topic)| SourceTopic {
            name: name.clone(),
            id: Some(topic.id),
            partitions: topic.partitions.len() as u32,
            is_internal: false,
        });
        Ok(SourceCluster { id: cluster.id.clone(), topics: topics.collect() })
    }

    async fn settings(&self, topics: &[Arc<str>]) -> Vec<Result<BTreeMap<String, String>, SourceError>> {
        self.travel().await;
        let mut cluster = self.lock();
        let settings = |name| {
            cluster.maybe_fail()?;
            let settings = cluster.topics.get(name).map(|topic| topic.settings.clone());
            settings.ok_or_else(|| SourceError::Unavailable("the model has no such topic".into()))
        };
        topics.iter().map(settings).collect()
    }

    async fn offsets(&self, partitions: &[SourcePartition]) -> Vec<Result<SourceOffsets, SourceError>> {
        self.travel().await;
        let mut cluster = self.lock();
        partitions.iter().map(|partition| cluster.find(partition).map(ModelLog::offsets)).collect()
    }

    async fn fetch(&self, fetches: &[SourceFetch], max_bytes: usize) -> Vec<Result<Fetched, SourceError>> {
        self.travel().await;
        let (mut cluster, mut used_bytes) = (self.lock(), 0);
        let answer = |fetch: &SourceFetch| {
            let mut limit_bytes = fetch.max_bytes.min(max_bytes.saturating_sub(used_bytes));
            let is_cut_short = cluster.has_fault();
            if is_cut_short {
                limit_bytes = limit_bytes.min(cluster.rng.random_range(0..400));
            }
            let fetched = cluster.find(&fetch.partition)?.fetch(fetch, limit_bytes, used_bytes == 0 && !is_cut_short);
            used_bytes += if let Fetched::Records(records) = &fetched { records.batches.len() } else { 0 };
            Ok(fetched)
        };
        fetches.iter().map(answer).collect()
    }

    async fn groups(&self, topics: &[Arc<str>]) -> Result<Vec<SourceGroup>, SourceError> {
        self.travel().await;
        let mut cluster = self.lock();
        cluster.maybe_fail()?;
        cluster.groups_error.clone().map_or(Ok(()), Err)?;
        let groups = cluster.offsets.iter().map(|(name, offsets)| {
            let offsets = offsets.iter().filter(|((topic, _), _)| topics.contains(topic));
            let offsets = offsets.map(|((topic, partition), offset)| CommittedOffset {
                topic: topic.clone(),
                partition: *partition,
                offset: *offset,
                metadata: format!("of {name}"),
            });
            SourceGroup { name: name.clone(), offsets: offsets.collect() }
        });
        Ok(groups.collect())
    }
}
