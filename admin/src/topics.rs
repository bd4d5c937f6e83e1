//! Creating, altering, trimming, deleting and restoring topics, and the rules for their names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::settings::REPLICATION_FACTOR_KEY;
use siltlog_metadata::{
    AlterTopic, CreateTopic, DeleteTopic, MAX_NAME_CHARS, MAX_PARTITIONS_PER_TOPIC, Offset, Request, RestoreTopic,
    State, Topic, TopicConfig, TopicId, TopicIdPartition, TopicRef, Trim, check_name,
};
use siltlog_reader::Reader;

use crate::{Admin, AdminError, ConfigEdit, ExecutionMode, config};

/// What a topic gets if it is created without a partition count or a retention.
#[derive(Debug, Clone, Copy)]
pub struct TopicDefaults {
    pub partitions: u32,
    /// The retention is written into the topic's settings, so that it means the same to every process.
    pub retention: Option<Duration>,
}

/// A topic to create. Without `partitions`, it gets the default count.
#[derive(Debug, Clone)]
pub struct NewTopic {
    pub name: String,
    pub partitions: Option<u32>,
    pub config: Vec<ConfigEdit>,
}

/// A change to a topic's partition count, its settings, or both.
#[derive(Debug, Clone, Default)]
pub struct TopicChange {
    /// The new number of partitions, which must be greater than the present one.
    pub partitions: Option<u32>,
    pub edits: Vec<ConfigEdit>,
    /// Whether the edits start from the defaults instead of the present settings.
    pub replaces_config: bool,
}

/// For a name with up to this many dots and underscores, looking up every spelling is quicker than going through every
/// topic.
const MAX_TRIED_SEPARATORS: usize = 8;
/// How many times a change of settings is tried while others keep changing the topic first.
const ALTER_ATTEMPTS: usize = 8;

impl Default for TopicDefaults {
    fn default() -> Self {
        Self { partitions: 1, retention: None }
    }
}

impl TopicDefaults {
    /// The settings that a new topic is given before its own.
    pub fn config(self) -> BTreeMap<String, String> {
        let retention_ms = self.retention.map(|retention| retention.as_millis().min(i64::MAX as u128));
        BTreeMap::from_iter(retention_ms.map(|retention_ms| ("retention.ms".into(), retention_ms.to_string())))
    }
}

impl Admin {
    /// Creates a topic, and returns its id, partition count and settings.
    pub async fn create_topic(
        &self,
        new: &NewTopic,
        mode: ExecutionMode,
    ) -> Result<(TopicId, u32, TopicConfig), AdminError> {
        self.create_with_replication_factor(new, None, mode).await
    }

    /// As [`Self::create`], for a Kafka client that may have chosen the topic's [`TopicConfig::replication_factor`].
    pub async fn create_with_replication_factor(
        &self,
        new: &NewTopic,
        factor: Option<u16>,
        mode: ExecutionMode,
    ) -> Result<(TopicId, u32, TopicConfig), AdminError> {
        check_topic_name(&new.name)?;
        let (head, name) = (self.manifest.sync().await?, TopicRef::Name(new.name.as_str().into()));
        // This comes before the other refusals, because clients that create a topic at every start ignore only this
        // one.
        if head.find(&name).is_some() {
            return Err(AdminError::TopicExists(name));
        }
        check_no_collision(&head, &new.name)?;
        let defaults = self.defaults.config().into_iter().chain(factor.map(stored_factor));
        let config = config::edit(defaults.collect(), &new.config)?;
        let partitions = new.partitions.unwrap_or(self.defaults.partitions);
        check_partition_count(partitions)?;
        let topic = TopicId::from_random(self.manifest.host().random());
        let request =
            Request::CreateTopic(CreateTopic { topic, name: new.name.clone(), partitions, config: config.clone() });
        self.run_on_topic(&head, &name, request, mode).await?;
        Ok((topic, partitions, TopicConfig::new(config)))
    }

    /// Creates the topic with the defaults unless it exists. Returns a state that has it.
    pub async fn ensure_topic(&self, name: &str) -> Result<Arc<State>, AdminError> {
        match self
            .create_topic(&NewTopic { name: name.into(), partitions: None, config: Vec::new() }, ExecutionMode::Commit)
            .await
        {
            Ok(_) | Err(AdminError::TopicExists(_)) => Ok(self.manifest.snapshot()),
            Err(error) => Err(error),
        }
    }

    /// Adds partitions or changes settings, and returns the settings that the topic has afterwards.
    pub async fn alter_topic(
        &self,
        topic: &TopicRef,
        change: &TopicChange,
        mode: ExecutionMode,
    ) -> Result<TopicConfig, AdminError> {
        let edit = |mut config: BTreeMap<String, String>| {
            config.retain(|name, _| !change.replaces_config || name == REPLICATION_FACTOR_KEY);
            config::edit(config, &change.edits)
        };
        self.alter_with(topic, change.partitions, edit, mode).await
    }

    /// Changes the topic's [`TopicConfig::replication_factor`]. No record is moved or copied.
    pub async fn set_replication_factor(&self, topic: &TopicRef, factor: u16) -> Result<(), AdminError> {
        let edit = |config: BTreeMap<_, _>| Ok(config.into_iter().chain([stored_factor(factor)]).collect());
        self.alter_with(topic, None, edit, ExecutionMode::Commit).await.map(drop)
    }

    /// Applies `edit` to the topic's present settings, and starts again if someone else changes them before the commit.
    async fn alter_with(
        &self,
        topic: &TopicRef,
        partitions: Option<u32>,
        edit: impl Fn(BTreeMap<String, String>) -> Result<BTreeMap<String, String>, AdminError>,
        mode: ExecutionMode,
    ) -> Result<TopicConfig, AdminError> {
        for _ in 0..ALTER_ATTEMPTS {
            let state = self.manifest.sync().await?;
            let found = find(&state, topic)?;
            let count = found.partition_count();
            if let Some(wanted) = partitions.filter(|wanted| *wanted <= count) {
                let message = format!(
                    "the topic has {count} partitions; {wanted} is no increase, and partitions cannot be removed"
                );
                return Err(AdminError::InvalidPartitions(message));
            }
            let old = found.config.overrides().clone();
            let new = edit(old.clone())?;
            let request = Request::AlterTopic(AlterTopic::new(found.id, partitions, Some([old, new.clone()])));
            match self.run_on_topic(&state, topic, request, mode).await {
                Err(AdminError::Changed) => {}
                done => return done.map(|()| TopicConfig::new(new)),
            }
        }
        Err(AdminError::Changed)
    }

    /// Drops the records before the given offset in each partition; `None` stands for the end. Returns each one's
    /// start offset afterwards.
    pub async fn trim_topic(
        &self,
        reader: &Reader,
        topic: &TopicRef,
        cuts: &[(u32, Option<Offset>)],
    ) -> Result<Vec<Result<Offset, AdminError>>, AdminError> {
        let state = self.manifest.sync().await?;
        let found = find(&state, topic)?;
        check_trimmable(found)?;
        let start_after = |&(index, before): &(u32, Option<Offset>)| {
            let partition = found.partition(index).ok_or(AdminError::NoSuchPartition)?;
            let before = before.unwrap_or(partition.end_offset());
            if !(Offset::ZERO..=partition.end_offset()).contains(&before) {
                return Err(AdminError::OffsetOutOfRange);
            }
            Ok(before.max(partition.start_offset()))
        };
        let starts: Vec<_> = cuts.iter().map(start_after).collect();
        let mut before = Vec::new();
        for (&(index, _), start) in cuts.iter().zip(&starts) {
            if let (Ok(start), Some(partition)) = (start, found.partition(index)) {
                let topic_partition = TopicIdPartition { topic: found.id, partition: index };
                before.push(reader.count_losses((index, *start).into(), &state, topic_partition, partition).await);
            }
        }
        self.run_on_topic(&state, topic, Request::Trim(Trim { topic: found.id, cuts: before }), ExecutionMode::Commit)
            .await?;
        Ok(starts)
    }

    /// Frees the topic's name. Without `purge` its records are kept, so that it can be restored; with it, a topic that
    /// is already deleted can be named by id. Returns its id and name.
    pub async fn delete_topic(&self, topic: &TopicRef, purge: bool) -> Result<(TopicId, Arc<str>), AdminError> {
        let state = self.manifest.sync().await?;
        let deleted = || state.deleted_topics().find(|deleted| purge && *topic == TopicRef::Id(deleted.id));
        let found = find(&state, topic).or_else(|error| deleted().ok_or(error))?;
        self.run_on_topic(
            &state,
            topic,
            Request::DeleteTopic(DeleteTopic { topic: found.id, purge }),
            ExecutionMode::Commit,
        )
        .await?;
        Ok((found.id, found.name.clone()))
    }

    /// Brings back a topic that was deleted under `name`, as `new_name`; see [`find_deleted`].
    pub async fn restore_topic(&self, name: &str, id: Option<&str>, new_name: &str) -> Result<(), AdminError> {
        check_topic_name(new_name)?;
        let state = self.manifest.sync().await?;
        let topic = find_deleted(&state, name, id)?.id;
        if state.topic_named(new_name).is_none() {
            check_no_collision(&state, new_name)?;
        }
        let request = Request::RestoreTopic(RestoreTopic { topic, name: new_name.into() });
        self.run_on_topic(&state, &TopicRef::Name(new_name.into()), request, ExecutionMode::Commit).await
    }

    async fn run_on_topic(
        &self,
        head: &State,
        topic: &TopicRef,
        request: Request,
        mode: ExecutionMode,
    ) -> Result<(), AdminError> {
        self.run(head, request, mode, |refusal| AdminError::from_topic_refusal(refusal, topic)).await
    }
}

fn stored_factor(factor: u16) -> (String, String) {
    (REPLICATION_FACTOR_KEY.into(), factor.to_string())
}

fn find<'a>(state: &'a State, topic: &TopicRef) -> Result<&'a Topic, AdminError> {
    state.find(topic).ok_or_else(|| AdminError::NoSuchTopic(topic.clone()))
}

/// Finds, among the topics that were deleted under `name`, the one with this id, or without an id the one that was
/// deleted last.
pub fn find_deleted<'a>(state: &'a State, name: &str, id: Option<&str>) -> Result<&'a Topic, AdminError> {
    let found = match id {
        Some(id) => state.deleted_topics().find(|topic| *topic.name == *name && topic.id.to_string() == id),
        None => state.last_deleted(name),
    };
    found.ok_or_else(|| AdminError::NoSuchDeletedTopic { name: name.into(), id: id.map(str::to_owned) })
}

/// Refuses a name that differs from another topic's only in dots and underscores. No topic may have `name` itself.
fn check_no_collision(state: &State, name: &str) -> Result<(), AdminError> {
    let why = "another topic's name differs from it only in '.' and '_', which Kafka takes for the same";
    if has_collision(state, name) { Err(AdminError::InvalidName { name: name.into(), why }) } else { Ok(()) }
}

fn has_collision(state: &State, name: &str) -> bool {
    let separators = Vec::from_iter(name.match_indices(['.', '_']).map(|(at, _)| at));
    if separators.len() > MAX_TRIED_SEPARATORS {
        let normalised = name.replace('.', "_");
        return state
            .topics()
            .any(|other| other.name.len() == name.len() && other.name.replace('.', "_") == normalised);
    }
    (0..1u32 << separators.len()).any(|dots| {
        let mut other = name.to_owned();
        for (bit, &at) in separators.iter().enumerate() {
            other.replace_range(at..=at, if dots >> bit & 1 == 1 { "." } else { "_" });
        }
        state.topic_named(&other).is_some()
    })
}

/// Checks a topic's name by Kafka's rule.
pub fn check_topic_name(name: &str) -> Result<(), AdminError> {
    check_name(name)
        .map_err(|why| AdminError::InvalidName { name: name.chars().take(MAX_NAME_CHARS + 1).collect(), why })
}

pub fn check_partition_count(count: u32) -> Result<(), AdminError> {
    match count {
        0 => Err(AdminError::InvalidPartitions("a topic needs at least one partition".into())),
        1..=MAX_PARTITIONS_PER_TOPIC => Ok(()),
        _ => Err(AdminError::too_many_partitions()),
    }
}

/// Refuses a topic whose `cleanup.policy` is `compact` alone, as Kafka does.
pub fn check_trimmable(topic: &Topic) -> Result<(), AdminError> {
    if topic.config.compacts && !topic.config.deletes { Err(AdminError::NotTrimmable) } else { Ok(()) }
}
