//! Applies the facts about topics, and lets other features change a partition.

use std::sync::Arc;

use imbl::Vector;

use super::Topics;
use crate::apply::{CommitInfo, require};
use crate::feature::FEATURES;
use crate::{
    Contradiction, MAX_PARTITIONS_PER_TOPIC, Partition, State, Topic, TopicConfig, TopicConfigured, TopicCreated,
    TopicGrown, TopicId, TopicRestored,
};

const UNKNOWN_TOPIC: Contradiction = Contradiction("it names a topic that does not exist");

pub(crate) fn apply_purged(state: &mut State, id: TopicId) -> Result<(), Contradiction> {
    state.topics.remove_deleted(id)?;
    state.sessions.note_garbage();
    FEATURES.iter().for_each(|feature| feature.purge_topic(state, id));
    Ok(())
}

impl Topics {
    pub fn create(&mut self, created: &TopicCreated) -> Result<(), Contradiction> {
        self.insert(Topic {
            id: created.topic,
            name: created.name.as_str().into(),
            config: Arc::new(TopicConfig::new(created.config.clone())),
            deleted_at_ms: None,
            partitions: Vector::new(),
        })?;
        self.grow(&TopicGrown { topic: created.topic, partitions: created.partitions })
    }

    pub fn grow(&mut self, grown: &TopicGrown) -> Result<(), Contradiction> {
        let topic = self.topic_mut(grown.topic)?;
        let allowed = topic.partition_count() + 1..=MAX_PARTITIONS_PER_TOPIC;
        require(allowed.contains(&grown.partitions), "it gives a topic too few or too many partitions")?;
        let added = grown.partitions - topic.partition_count();
        topic.partitions.extend(std::iter::repeat_n(Arc::default(), added as usize));
        self.partition_count += u64::from(added);
        self.revision += 1;
        Ok(())
    }

    pub fn configure(&mut self, configured: &TopicConfigured) -> Result<(), Contradiction> {
        self.topic_mut(configured.topic)?.config = Arc::new(TopicConfig::new(configured.config.clone()));
        Ok(())
    }

    pub fn delete(&mut self, id: TopicId, commit: CommitInfo) -> Result<(), Contradiction> {
        let topic = self.topic_mut(id)?;
        require(topic.deleted_at_ms.replace(commit.time_ms).is_none(), "it deletes a deleted topic")?;
        let name = topic.name.clone();
        self.by_name.remove(&name);
        self.revision += 1;
        Ok(())
    }

    pub fn undelete(&mut self, restored: &TopicRestored) -> Result<(), Contradiction> {
        let topic = self.remove_deleted(restored.topic)?;
        self.revision += 1;
        self.insert(Topic { name: restored.name.as_str().into(), deleted_at_ms: None, ..topic })
    }

    /// Changes a partition, and keeps the state's counts of extents and producers in step with it.
    pub fn edit_partition(
        &mut self,
        topic: TopicId,
        index: u32,
        edit: impl FnOnce(&mut Partition) -> Result<(), Contradiction>,
    ) -> Result<(), Contradiction> {
        let partition = self.topic_mut(topic)?.partitions.get_mut(index as usize);
        let partition = Arc::make_mut(partition.ok_or(Contradiction("it names a partition that does not exist"))?);
        let before = partition.counts();
        edit(partition)?;
        let after = partition.counts();
        self.counts += after;
        self.counts -= before;
        Ok(())
    }

    pub(super) fn insert(&mut self, topic: Topic) -> Result<(), Contradiction> {
        if topic.deleted_at_ms.is_none() {
            require(self.by_name.insert(topic.name.clone(), topic.id).is_none(), "it gives two topics one name")?;
        }
        self.partition_count += u64::from(topic.partition_count());
        topic.partitions.iter().for_each(|partition| self.counts += partition.counts());
        require(self.by_id.insert(topic.id, Arc::new(topic)).is_none(), "it gives two topics one id")
    }

    fn remove_deleted(&mut self, id: TopicId) -> Result<Topic, Contradiction> {
        let topic = self.by_id.remove(&id).ok_or(UNKNOWN_TOPIC)?;
        require(topic.deleted_at_ms.is_some(), "it restores or purges a live topic")?;
        self.partition_count -= u64::from(topic.partition_count());
        topic.partitions.iter().for_each(|partition| self.counts -= partition.counts());
        Ok(Arc::unwrap_or_clone(topic))
    }

    fn topic_mut(&mut self, id: TopicId) -> Result<&mut Topic, Contradiction> {
        self.by_id.get_mut(&id).map(Arc::make_mut).ok_or(UNKNOWN_TOPIC)
    }
}
