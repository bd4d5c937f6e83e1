//! Keeps the mirrored topics in step with the source's: finds new ones, adds partitions and copies settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::mirrors::{MirrorSource, UpdateMirror};
use siltlog_metadata::{Refusal, Request, State, TopicConfig, TopicId, TopicIdPartition};
use tokio::time::Instant;

use crate::append::COMMIT_TIMEOUT;
use crate::cursor::Cursor;
use crate::engine::Work;
use crate::problem::Problem;
use crate::settings::SourceSettings;
use crate::source::{SourceCluster, SourcePartition, SourceTopic};
use crate::{Mirror, MirrorError, SourceError};

/// What a mirror does with one of the chosen topics.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum TopicPlan {
    Copy(TopicId),
    /// Something has failed since this moment that may pass. A topic that has a copy goes on being fetched meanwhile.
    Retry {
        since: Instant,
        why: String,
        topic: Option<TopicId>,
    },
    Stop {
        problem: Problem,
        topic: Option<TopicId>,
    },
    /// The state says why the topic can never go on.
    Diverged(TopicId),
    Promoted,
}

impl TopicPlan {
    /// The topic here, if there is one that is this source's mirror.
    pub fn topic(&self) -> Option<TopicId> {
        match *self {
            Self::Copy(topic) | Self::Diverged(topic) => Some(topic),
            Self::Retry { topic, .. } | Self::Stop { topic, .. } => topic,
            Self::Promoted => None,
        }
    }

    pub fn fetched_topic(&self) -> Option<TopicId> {
        self.topic().filter(|_| matches!(self, Self::Copy(_) | Self::Retry { .. }))
    }
}

impl Mirror {
    /// Lists the source's topics, brings the copies up to date, and gives each of their partitions a cursor.
    pub(crate) async fn refresh_topics(&self, work: &mut Work) -> Result<(), MirrorError> {
        let cluster = self.source.cluster().await?;
        if cluster.id == self.manifest.cluster_id().to_string() {
            return Err(MirrorError::SourceIsStore);
        }
        let state = self.manifest.sync().await?;
        let chosen = Vec::from_iter(cluster.topics.iter().filter(|topic| self.options.topics.chooses(topic)));
        let mut plans = self.plan_missing(&state, &cluster);
        if !std::mem::replace(&mut work.has_checked_patterns, true) {
            self.check_patterns(chosen.iter().map(|topic| &*topic.name).chain(plans.keys().map(|name| &**name)))?;
        }
        let mut copied = Vec::new();
        for topic in chosen.iter().copied() {
            match plan_without_copying(&state, &self.identify(&cluster, topic), topic.partitions) {
                Some(plan) => _ = plans.insert(topic.name.clone(), plan),
                None => copied.push(topic),
            }
        }
        let names = Vec::from_iter(copied.iter().map(|topic| topic.name.clone()));
        let settings = if names.is_empty() { Vec::new() } else { self.source.settings(&names).await };
        let mut updates = Vec::new();
        for (topic, settings) in copied.iter().copied().zip(settings) {
            let local = state.topic_named(&topic.name).map(|topic| topic.id).filter(|id| state.is_mirrored(*id));
            let stop = |problem| TopicPlan::Stop { problem, topic: local };
            let plan = match settings.map(|settings| SourceSettings::new(settings, &self.options.config)) {
                _ if topic.partitions == 0 => self.retry_topic(work, &topic.name, local, "the topic has no partitions"),
                Err(SourceError::Unavailable(why)) => self.retry_topic(work, &topic.name, local, &why),
                Err(SourceError::Refused(why)) => stop(Problem::Refused(why)),
                Ok(Err(problem)) => stop(problem),
                Ok(Ok(settings)) => {
                    let update = self.update(work, &state, self.identify(&cluster, topic), topic.partitions, settings);
                    let (id, request) = (update.topic, Request::UpdateMirror(update));
                    // All are submitted before any is awaited, so that they share commits.
                    let pending = state.effects(&request).map(|facts| !facts.is_empty());
                    let pending = pending.map(|is_change| is_change.then(|| self.manifest.submit(request)));
                    updates.push((&topic.name, local, id, pending));
                    continue;
                }
            };
            plans.insert(topic.name.clone(), plan);
        }
        for (name, local, id, pending) in updates {
            let refusal = match pending {
                Ok(Some(pending)) => self.manifest.outcome_within(COMMIT_TIMEOUT, pending).await?.refusal(),
                Ok(None) => None,
                Err(refusal) => Some(refusal),
            };
            let reject = |why| TopicPlan::Stop { problem: Problem::Rejected(why), topic: local };
            let plan = match refusal {
                None => TopicPlan::Copy(id),
                Some(Refusal::TooManyTopics) => reject("the store has as many topics as it can hold"),
                Some(Refusal::TooManyPartitions) => reject("the topic or the store would have too many partitions"),
                Some(Refusal::Invalid) => reject("no topic can have this name"),
                Some(_) => self.retry_topic(work, name, None, "someone else keeps changing the topic here"),
            };
            work.updated.extend(refusal.is_none().then_some(id));
            plans.insert(name.clone(), plan);
        }
        work.topics = plans;
        work.give_cursors(&self.manifest.snapshot(), &copied);
        self.report.lock().refreshed_at = Some(self.manifest.host().now_ms());
        Ok(())
    }

    /// A pattern that matches nothing is most likely a typing error, but a mirror that follows may be early.
    fn check_patterns<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Result<(), MirrorError> {
        for error in self.options.topics.unmatched(names).into_iter().map(MirrorError::NoMatch) {
            if !self.options.follows {
                return Err(error);
            }
            tracing::warn!("{error}");
        }
        Ok(())
    }

    fn identify(&self, cluster: &SourceCluster, topic: &SourceTopic) -> MirrorSource {
        MirrorSource {
            cluster_id: cluster.id.clone(),
            topic_name: topic.name.to_string(),
            topic_id: topic.id.map(TopicId::from),
            address: self.source.address().to_owned(),
        }
    }

    /// The plans for the chosen copies whose topics the source does not list.
    fn plan_missing(&self, state: &State, cluster: &SourceCluster) -> BTreeMap<Arc<str>, TopicPlan> {
        let mut plans = BTreeMap::new();
        for topic in state.topics().filter(|it| state.is_mirrored(it.id) && self.options.topics.matches(&it.name)) {
            let Some(mirror) = state.mirror(topic.id).filter(|it| *it.source.topic_name == *topic.name) else {
                continue;
            };
            let plan = if mirror.source.cluster_id == cluster.id {
                TopicPlan::Stop { problem: Problem::Gone, topic: Some(topic.id) }
            } else if mirror.source.address == self.source.address() {
                let problem = Problem::OtherSource { ours: mirror.source.clone(), cluster_id: cluster.id.clone() };
                TopicPlan::Stop { problem, topic: None }
            } else {
                continue;
            };
            plans.insert(topic.name.clone(), plan);
        }
        cluster.topics.iter().for_each(|topic| _ = plans.remove(&topic.name));
        plans
    }

    fn retry_topic(&self, work: &Work, name: &str, topic: Option<TopicId>, why: &str) -> TopicPlan {
        let since = match work.topics.get(name) {
            Some(TopicPlan::Retry { since, .. }) => *since,
            Some(given_up @ TopicPlan::Stop { problem: Problem::GaveUp(_), .. }) => return given_up.clone(),
            _ => Instant::now(),
        };
        if !self.options.follows && since.elapsed() >= self.options.retry_timeout {
            return TopicPlan::Stop { problem: Problem::GaveUp(why.into()), topic };
        }
        TopicPlan::Retry { since, why: why.into(), topic }
    }

    fn update(
        &self,
        work: &Work,
        state: &State,
        mut source: MirrorSource,
        partitions: u32,
        settings: SourceSettings,
    ) -> UpdateMirror {
        let found = state.topic_named(&source.topic_name).map(|topic| topic.id);
        let topic = found.unwrap_or_else(|| TopicId::from_random(self.manifest.host().random()));
        let mut given_config = self.options.config.clone();
        // Each process gives these once, or two with different flags would keep undoing each other's commits.
        if let Some(mirror) = state.mirror(topic).filter(|_| work.updated.contains(&topic)) {
            source.address.clone_from(&mirror.source.address);
            given_config.clear();
        }
        let SourceSettings { kept: source_config, unkept: unkept_settings } = settings;
        UpdateMirror { topic, source, partitions, source_config, given_config, unkept_settings }
    }
}

/// The plan for a topic of the source, unless that is to create its copy or go on with it.
fn plan_without_copying(state: &State, source: &MirrorSource, partitions: u32) -> Option<TopicPlan> {
    let topic = state.topic_named(&source.topic_name);
    // A promoted topic has left the source behind. Deleting it, or creating it afresh, must not bring the source's
    // records back.
    let mut deleted = state.deleted_topics().filter_map(|topic| state.mirror(topic.id));
    if topic.is_none_or(|topic| state.mirror(topic.id).is_none())
        && deleted.any(|mirror| mirror.promoted_ms.is_some() && mirror.source.is_same_topic(source))
    {
        return Some(TopicPlan::Promoted);
    }
    let topic = topic?;
    if state.is_unused(topic) && topic.partition_count() <= partitions {
        return None;
    }
    let stop = |problem, topic| Some(TopicPlan::Stop { problem, topic });
    let Some(mirror) = state.mirror(topic.id) else { return stop(Problem::NotAMirror, None) };
    if (&mirror.source.cluster_id, &mirror.source.topic_name) != (&source.cluster_id, &source.topic_name) {
        stop(Problem::OtherSource { ours: mirror.source.clone(), cluster_id: source.cluster_id.clone() }, None)
    } else if mirror.promoted_ms.is_some() {
        // The source may have a new topic of that name, and it must not seem to be taken care of.
        if mirror.source.is_same_topic(source) { Some(TopicPlan::Promoted) } else { stop(Problem::NotAMirror, None) }
    } else if mirror.has_diverged() {
        Some(TopicPlan::Diverged(topic.id))
    } else if !mirror.source.is_same_topic(source) {
        stop(Problem::Recreated, Some(topic.id))
    } else {
        // A broker with old metadata may list too few partitions, so only a source without ids is judged by that.
        let has_shrunk = source.topic_id.is_none() && (1..topic.partition_count()).contains(&partitions);
        stop(Problem::Recreated, Some(topic.id)).filter(|_| has_shrunk)
    }
}

impl Work {
    /// Keeps a cursor for each partition that is to be fetched, and for no other.
    fn give_cursors(&mut self, state: &State, sources: &[&SourceTopic]) {
        let mut old = std::mem::take(&mut self.cursors);
        for source in sources {
            let topic = self.topics.get(&source.name).and_then(TopicPlan::fetched_topic);
            let Some((topic, mirror)) = topic.and_then(|id| state.topic(id).zip(state.mirror(id))) else { continue };
            let config = TopicConfig::new(mirror.source_config.clone());
            let topic_id = mirror.source.topic_id.map(u128::from);
            for index in 0..topic.partition_count() {
                let id = TopicIdPartition { topic: topic.id, partition: index };
                let source = SourcePartition { topic: source.name.clone(), topic_id, index };
                let mut cursor = old.remove(&id).unwrap_or_else(|| Cursor::new(state, id, source.clone()));
                cursor.source = source;
                cursor.tombstone_retention_ms = config.compacts.then(|| config.number("delete.retention.ms"));
                self.cursors.insert(id, cursor);
            }
        }
    }
}
