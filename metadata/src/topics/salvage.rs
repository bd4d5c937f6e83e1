//! Infers what a lost commit did to the topics.

use std::collections::BTreeMap;

use crate::apply::CommitInfo;
use crate::{Fact, Salvage, TopicConfigured, TopicCreated, TopicGrown, TopicId, TopicRestored};

pub(super) fn prepare(salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
    match fact {
        Fact::TopicCreated(created) => free_name(salvage, &created.name, commit),
        Fact::TopicRestored(restored) => {
            ensure_topic(salvage, restored.topic, commit);
            salvage.assume(Fact::TopicDeleted(restored.topic), commit);
            free_name(salvage, &restored.name, commit);
        }
        Fact::TopicPurged(topic) => salvage.assume(Fact::TopicDeleted(*topic), commit),
        Fact::TopicGrown(TopicGrown { topic, .. })
        | Fact::TopicConfigured(TopicConfigured { topic, .. })
        | Fact::TopicDeleted(topic) => ensure_topic(salvage, *topic, commit),
        _ => {}
    }
}

/// Makes the partition exist, and its topic too.
pub(crate) fn ensure_partition(salvage: &mut Salvage, topic: TopicId, index: u32, commit: CommitInfo) {
    ensure_topic(salvage, topic, commit);
    if salvage.state.any_partition(topic, index).is_none() {
        salvage.assume(Fact::TopicGrown(TopicGrown { topic, partitions: index.saturating_add(1) }), commit);
    }
}

/// Restores the topic if it is deleted.
pub(crate) fn ensure_live(salvage: &mut Salvage, topic: TopicId, commit: CommitInfo) {
    if salvage.state.topic(topic).is_none() {
        let name = recovered_name(topic);
        salvage.notes.push(format!("a topic was restored in the lost commit, and is now named {name:?}"));
        salvage.assume(Fact::TopicRestored(TopicRestored { topic, name }), commit);
    }
}

fn ensure_topic(salvage: &mut Salvage, topic: TopicId, commit: CommitInfo) {
    if salvage.state.any_topic(topic).is_none() {
        let name = recovered_name(topic);
        salvage.notes.push(format!(
            "a topic's name and settings were in the lost commit, so it is now named {name:?}; `siltlog topic delete` \
             and `siltlog topic restore --as` rename it"
        ));
        let created = TopicCreated { topic, name, partitions: 1, config: BTreeMap::new() };
        salvage.assume(Fact::TopicCreated(created), commit);
    }
}

/// Deletes the topic that has this name. Since another is about to take the name, a lost commit must have done that.
fn free_name(salvage: &mut Salvage, name: &str, commit: CommitInfo) {
    if let Some(topic) = salvage.state.topic_named(name) {
        salvage.assume(Fact::TopicDeleted(topic.id), commit);
    }
}

fn recovered_name(topic: TopicId) -> String {
    format!("recovered-{:032x}", u128::from(topic))
}
