//! Decides requests about topics.

use super::Topics;
use crate::{
    AlterTopic, CreateTopic, DeleteTopic, Fact, MAX_PARTITIONS, MAX_PARTITIONS_PER_TOPIC, MAX_TOPICS, PurgeTopic,
    Refusal, RestoreTopic, State, TopicConfigured, TopicCreated, TopicGrown, TopicRestored,
};

pub(crate) fn decide_create(state: &State, create: &CreateTopic) -> Result<Vec<Fact>, Refusal> {
    let (topics, CreateTopic { topic, name, partitions, config }) = (&state.topics, create.clone());
    if topics.by_name.contains_key(name.as_str()) || topics.by_id.contains_key(&topic) {
        return Err(Refusal::TopicExists);
    }
    if topics.by_id.len() >= MAX_TOPICS {
        return Err(Refusal::TooManyTopics);
    }
    check_growth(topics, 0, partitions)?;
    Ok(vec![Fact::TopicCreated(TopicCreated { topic, name, partitions, config })])
}

pub(crate) fn decide_alter(state: &State, alter: &AlterTopic) -> Result<Vec<Fact>, Refusal> {
    // A partition that the source lacks would stay empty, and would move keys once the topic is promoted.
    if alter.partitions.is_some() && state.topic(alter.topic).is_some() && state.is_mirrored(alter.topic) {
        return Err(Refusal::Mirrored);
    }
    alteration(state, alter)
}

/// The facts that alter a topic, whether or not it is mirrored.
pub(crate) fn alteration(state: &State, alter: &AlterTopic) -> Result<Vec<Fact>, Refusal> {
    let topic = state.topic(alter.topic).ok_or(Refusal::NoSuchTopic)?;
    let mut facts = Vec::new();
    if let Some(partitions) = alter.partitions {
        check_growth(&state.topics, topic.partition_count(), partitions)?;
        facts.push(Fact::TopicGrown(TopicGrown { topic: topic.id, partitions }));
    }
    if let [old, new] = &alter.config[..] {
        if old.values != *topic.config.overrides() {
            return Err(Refusal::Changed);
        }
        if old != new {
            facts.push(Fact::TopicConfigured(TopicConfigured { topic: topic.id, config: new.values.clone() }));
        }
    }
    Ok(facts)
}

/// A request that purges also works on a topic that is already deleted.
pub(crate) fn decide_delete(state: &State, &DeleteTopic { topic, purge }: &DeleteTopic) -> Result<Vec<Fact>, Refusal> {
    let mut facts = Vec::new();
    if state.topic(topic).is_some() {
        facts.push(Fact::TopicDeleted(topic));
    } else if !(purge && state.any_topic(topic).is_some()) {
        return Err(Refusal::NoSuchTopic);
    }
    facts.extend(purge.then_some(Fact::TopicPurged(topic)));
    Ok(facts)
}

pub(crate) fn decide_restore(state: &State, restore: &RestoreTopic) -> Result<Vec<Fact>, Refusal> {
    if state.any_topic(restore.topic).is_none_or(|topic| topic.deleted_at_ms.is_none()) {
        return Err(Refusal::NoSuchTopic);
    }
    if state.topics.by_name.contains_key(restore.name.as_str()) {
        return Err(Refusal::TopicExists);
    }
    Ok(vec![Fact::TopicRestored(TopicRestored { topic: restore.topic, name: restore.name.clone() })])
}

pub(crate) fn decide_purge(state: &State, purge: &PurgeTopic) -> Result<Vec<Fact>, Refusal> {
    if state.any_topic(purge.topic).is_none_or(|topic| topic.deleted_at_ms != Some(purge.deleted_at_ms)) {
        return Err(Refusal::Changed);
    }
    Ok(vec![Fact::TopicPurged(purge.topic)])
}

/// Checks that a topic may go from `from` partitions to `to`.
fn check_growth(topics: &Topics, from: u32, to: u32) -> Result<(), Refusal> {
    if to <= from {
        Err(Refusal::PartitionsNotMore)
    } else if to > MAX_PARTITIONS_PER_TOPIC || topics.partition_count + u64::from(to - from) > MAX_PARTITIONS {
        Err(Refusal::TooManyPartitions)
    } else {
        Ok(())
    }
}
