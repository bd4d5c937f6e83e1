//! From what members name, or match, to the topics that exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Principal, Resource};
use siltlog_metadata::groups::GroupMember;
use siltlog_metadata::{State, TopicId};

use super::{Wanted, compile};

/// Remembers what each expression matched, until the topics change. A member gets those that it may describe.
#[derive(Default)]
pub(crate) struct Subscriptions {
    revision: Option<u64>,
    access_revision: u64,
    matches: BTreeMap<String, Vec<TopicId>>,
}

impl Subscriptions {
    pub fn is_current(&self, state: &State) -> bool {
        self.revision == Some(state.topics_revision()) && self.access_revision == state.access().revision()
    }

    pub fn resolve(&mut self, members: &[Arc<GroupMember>], state: &State) -> BTreeMap<TopicId, Wanted> {
        let mut known = std::mem::take(&mut self.matches);
        if self.revision.replace(state.topics_revision()) != self.revision {
            known.clear();
        }
        self.access_revision = state.access().revision();
        let mut topics = BTreeMap::<TopicId, Wanted>::new();
        for (place, member) in members.iter().enumerate() {
            let matched = member.regex.as_ref().map(|regex| {
                let find = || known.remove(regex).unwrap_or_else(|| matching(regex, state));
                &*self.matches.entry(regex.clone()).or_insert_with(find)
            });
            let named = member.topics.iter().filter_map(|name| state.topic_named(name));
            let rights = Principal::recall(member.login.clone(), &member.client_host).authorizer(state);
            let matched = matched.into_iter().flatten().filter_map(|id| state.topic(*id));
            for topic in named.chain(matched.filter(|topic| rights.may(Describe, Resource::Topic(&topic.name)))) {
                let none = || Wanted { partition_count: topic.partition_count(), subscribers: Vec::new() };
                let subscribers = &mut topics.entry(topic.id).or_insert_with(none).subscribers;
                subscribers.extend((subscribers.last() != Some(&place)).then_some(place));
            }
        }
        topics
    }
}

fn matching(regex: &str, state: &State) -> Vec<TopicId> {
    let Ok(regex) = compile(regex) else { return Vec::new() };
    state.topics().filter(|topic| regex.is_match(&topic.name)).map(|topic| topic.id).collect()
}
