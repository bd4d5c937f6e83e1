//! Resolves members' subscriptions, by name or by regular expression, to the topics that exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Principal, Resource};
use siltlog_metadata::groups::GroupMember;
use siltlog_metadata::{State, TopicId};

use super::{SubscribedTopic, compile};

/// Resolves one group's subscriptions, and caches what each regular expression matched until the topics change.
#[derive(Default)]
pub(crate) struct Subscriptions {
    revision: Option<u64>,
    access_revision: u64,
    matches: BTreeMap<String, Vec<TopicId>>,
}

impl Subscriptions {
    /// Whether neither the topics nor the permissions have changed since the last [`Self::resolve`].
    pub fn is_current(&self, state: &State) -> bool {
        self.revision == Some(state.topics_revision()) && self.access_revision == state.access().revision()
    }

    /// Returns the subscribed topics with their subscribers. A regular expression gives a member only the topics that
    /// it may describe.
    pub fn resolve(&mut self, members: &[Arc<GroupMember>], state: &State) -> BTreeMap<TopicId, SubscribedTopic> {
        let mut cached = std::mem::take(&mut self.matches);
        if self.revision.replace(state.topics_revision()) != self.revision {
            cached.clear();
        }
        self.access_revision = state.access().revision();
        let mut topics = BTreeMap::<TopicId, SubscribedTopic>::new();
        for (index, member) in members.iter().enumerate() {
            let matched = member.regex.as_ref().map(|regex| {
                let find = || cached.remove(regex).unwrap_or_else(|| matching_topics(regex, state));
                &*self.matches.entry(regex.clone()).or_insert_with(find)
            });
            let named = member.topics.iter().filter_map(|name| state.topic_named(name));
            let authorizer = Principal::from_stored(member.login.clone(), &member.client_host).authorizer(state);
            let matched = matched.into_iter().flatten().filter_map(|id| state.topic(*id));
            for topic in named.chain(matched.filter(|topic| authorizer.may(Describe, Resource::Topic(&topic.name)))) {
                let unsubscribed =
                    || SubscribedTopic { partition_count: topic.partition_count(), subscribers: Vec::new() };
                let subscribers = &mut topics.entry(topic.id).or_insert_with(unsubscribed).subscribers;
                subscribers.extend((subscribers.last() != Some(&index)).then_some(index));
            }
        }
        topics
    }
}

fn matching_topics(regex: &str, state: &State) -> Vec<TopicId> {
    let Ok(regex) = compile(regex) else { return Vec::new() };
    state.topics().filter(|topic| regex.is_match(&topic.name)).map(|topic| topic.id).collect()
}
