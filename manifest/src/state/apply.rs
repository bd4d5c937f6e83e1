use std::sync::Arc;

use super::fact::{Appended, Fact, Span};
use super::producer::Producer;
use super::{
    Block, Commit, Extent, Home, MAX_PARTITIONS_PER_TOPIC, Partition, SessionState, State, Topic, TopicConfig,
};
use crate::{Slot, TopicId};

/// A commit or checkpoint says something that cannot be so. The state that it was applied to must be thrown away.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Contradiction(pub &'static str);

/// What facts take from the commit around them.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub slot: Slot,
    pub time_ms: i64,
    pub records_position: u64,
}

pub(super) fn require(holds: bool, otherwise: &'static str) -> Result<(), Contradiction> {
    if holds { Ok(()) } else { Err(Contradiction(otherwise)) }
}

const UNKNOWN_TOPIC: Contradiction = Contradiction("it names a topic that does not exist");

impl State {
    /// Moves on by one commit, whose riding records begin at `records_position` in its object.
    pub fn apply(&mut self, commit: &Commit, records_position: u64) -> Result<(), Contradiction> {
        require(commit.slot == self.next_slot, "it was written for another slot")?;
        require(commit.parent == self.last_commit, "its parent is not the commit before it")?;
        let stamp = Stamp { slot: commit.slot, time_ms: commit.time_ms, records_position };
        for stored in &commit.facts {
            self.apply_fact(stored.fact.as_ref().ok_or(Contradiction("it has an unknown fact"))?, stamp)?;
        }
        self.next_slot = commit.slot.next(commit.closes_volume);
        self.last_commit = commit.id;
        self.last_commit_ms = commit.time_ms;
        Ok(())
    }

    pub(super) fn apply_fact(&mut self, fact: &Fact, stamp: Stamp) -> Result<(), Contradiction> {
        match fact {
            Fact::ClusterCreated(id) => require(self.cluster.replace(*id).is_none(), "it creates the cluster again")?,
            // A submission that raises the floor over its own session leaves no trace of that session.
            Fact::Decided(decided) if decided.epoch < self.floor => {}
            Fact::Decided(decided) => {
                require(decided.number == self.next_number(decided.session), "it takes a submission out of turn")?;
                self.sessions
                    .insert(decided.session, SessionState { epoch: decided.epoch, next_number: decided.number + 1 });
            }
            Fact::Appended(appended) => self.append(appended, stamp)?,
            Fact::TopicCreated(created) => {
                let config = Arc::new(TopicConfig::new(created.config.clone()));
                let name = created.name.as_str().into();
                self.add_topic(Topic {
                    id: created.topic,
                    name,
                    config,
                    deleted_at_ms: None,
                    partitions: Default::default(),
                })?;
                self.grow(created.topic, created.partitions)?;
            }
            Fact::TopicGrown(grown) => self.grow(grown.topic, grown.partitions)?,
            Fact::TopicConfigured(configured) => {
                self.topic_mut(configured.topic)?.config = Arc::new(TopicConfig::new(configured.config.clone()));
            }
            Fact::Trimmed(trimmed) => {
                let partition = self.partition_mut(trimmed.topic, trimmed.partition)?;
                let held = partition.start_offset..=partition.end_offset;
                require(held.contains(&trimmed.start_offset), "it trims to an offset outside the partition")?;
                self.extent_count -= partition.trim(trimmed.start_offset);
            }
            Fact::TopicDeleted(id) => {
                let topic = self.topic_mut(*id)?;
                require(topic.deleted_at_ms.replace(stamp.time_ms).is_none(), "it deletes a deleted topic")?;
                let name = topic.name.clone();
                self.names.remove(&name);
            }
            Fact::TopicRestored(restored) => {
                let topic = self.remove_deleted_topic(restored.topic)?;
                self.add_topic(Topic { name: restored.name.as_str().into(), deleted_at_ms: None, ..topic })?;
            }
            Fact::TopicPurged(id) => drop(self.remove_deleted_topic(*id)?),
            Fact::EpochAdvanced(epoch) => {
                require(*epoch > self.epoch, "it lowers the epoch")?;
                self.epoch = *epoch;
            }
            Fact::FloorRaised(floor) => {
                require((self.floor..=self.epoch).contains(floor), "it moves the floor down, or past the epoch")?;
                self.floor = *floor;
                self.sessions = self
                    .sessions
                    .iter()
                    .filter(|(_, session)| session.epoch >= *floor)
                    .map(|(id, session)| (*id, *session))
                    .collect();
            }
            Fact::ProducersExpired(before_ms) => self.expire_producers(*before_ms, stamp.slot.volume)?,
        }
        Ok(())
    }

    fn append(&mut self, appended: &Appended, stamp: Stamp) -> Result<(), Contradiction> {
        let home = match appended.rides_at {
            Some(position) => {
                Home::Commit { slot: stamp.slot, position: stamp.records_position.saturating_add(position) }
            }
            None => Home::Object { epoch: appended.epoch },
        };
        for stored in &appended.blocks {
            let (position, size_bytes, crc32c) = (stored.position, stored.size_bytes, stored.crc32c);
            let block = Arc::new(Block { segment: appended.segment, position, size_bytes, crc32c, home });
            for extent in &stored.extents {
                let partition = self.partition_mut(extent.topic, extent.partition)?;
                require(
                    extent.span.base_offset == partition.end_offset,
                    "it leaves a gap or an overlap in a partition's offsets",
                )?;
                partition.push(Extent::new(&extent.span, block.clone())?);
                for batch in &extent.sequenced {
                    let producer = Arc::make_mut(partition.producers.entry(batch.producer_id).or_default());
                    producer.remember(*batch);
                    (producer.last_write_ms, producer.last_write_volume) = (stamp.time_ms, stamp.slot.volume);
                }
                self.extent_count += 1;
            }
        }
        Ok(())
    }

    /// The volume is a second opinion: one node's clock running a day ahead must not make us forget busy producers.
    fn expire_producers(&mut self, before_ms: i64, volume: u64) -> Result<(), Contradiction> {
        let is_idle = |producer: &Producer| producer.last_write_ms < before_ms && producer.last_write_volume < volume;
        for topic in self.topics.clone().values() {
            for (index, partition) in topic.partitions() {
                for (id, _) in partition.producers.iter().filter(|(_, producer)| is_idle(producer)) {
                    self.partition_mut(topic.id, index)?.producers.remove(id);
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_topic(&mut self, topic: Topic) -> Result<(), Contradiction> {
        if topic.deleted_at_ms.is_none() {
            require(self.names.insert(topic.name.clone(), topic.id).is_none(), "it gives two topics one name")?;
        }
        self.partition_count += u64::from(topic.partition_count());
        self.extent_count += extent_count(&topic);
        require(self.topics.insert(topic.id, Arc::new(topic)).is_none(), "it gives two topics one id")
    }

    fn remove_deleted_topic(&mut self, id: TopicId) -> Result<Topic, Contradiction> {
        let topic = self.topics.remove(&id).ok_or(UNKNOWN_TOPIC)?;
        require(topic.deleted_at_ms.is_some(), "it restores or purges a live topic")?;
        self.partition_count -= u64::from(topic.partition_count());
        self.extent_count -= extent_count(&topic);
        Ok(Arc::unwrap_or_clone(topic))
    }

    fn grow(&mut self, id: TopicId, partitions: u32) -> Result<(), Contradiction> {
        let topic = self.topic_mut(id)?;
        let had = topic.partition_count();
        require(
            (had + 1..=MAX_PARTITIONS_PER_TOPIC).contains(&partitions),
            "it gives a topic too few or too many partitions",
        )?;
        topic.partitions.extend(std::iter::repeat_n(Arc::default(), (partitions - had) as usize));
        self.partition_count += u64::from(partitions - had);
        Ok(())
    }

    fn topic_mut(&mut self, id: TopicId) -> Result<&mut Topic, Contradiction> {
        self.topics.get_mut(&id).map(Arc::make_mut).ok_or(UNKNOWN_TOPIC)
    }

    fn partition_mut(&mut self, topic: TopicId, index: u32) -> Result<&mut Partition, Contradiction> {
        let partition = self.topic_mut(topic)?.partitions.get_mut(index as usize);
        partition.map(Arc::make_mut).ok_or(Contradiction("it names a partition that does not exist"))
    }
}

fn extent_count(topic: &Topic) -> u64 {
    topic.partitions.iter().map(|partition| partition.extents.len() as u64).sum()
}

impl Extent {
    pub(super) fn new(span: &Span, block: Arc<Block>) -> Result<Self, Contradiction> {
        let end = span.position.checked_add(span.size_bytes).filter(|end| *end <= block.size_bytes);
        let end_offset = span.base_offset.checked_add(span.offset_count.into()).filter(|end| *end > span.base_offset);
        Ok(Self {
            offsets: span.base_offset..end_offset.ok_or(Contradiction("it has an extent with no offsets"))?,
            min_timestamp_ms: span.min_timestamp_ms,
            max_timestamp_ms: span.max_timestamp_ms,
            bytes: span.position..end.ok_or(Contradiction("it has an extent outside its block"))?,
            block,
        })
    }

    pub(super) fn span(&self) -> Span {
        Span {
            base_offset: self.offsets.start,
            offset_count: (self.offsets.end - self.offsets.start) as u32,
            position: self.bytes.start,
            size_bytes: self.bytes.len() as u32,
            min_timestamp_ms: self.min_timestamp_ms,
            max_timestamp_ms: self.max_timestamp_ms,
        }
    }
}
