//! Topics: their names, settings and number of partitions, and their deletion. What a partition holds is in `log`.

mod apply;
mod decide;
mod salvage;
pub mod settings;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use imbl::{OrdMap, Vector};
use siltlog_guards::LONGEST_SHUTDOWN_MS;

pub(crate) use self::apply::apply_purged;
pub(crate) use self::decide::{alteration, decide_alter, decide_create, decide_delete, decide_purge, decide_restore};
pub(crate) use self::salvage::{ensure_live, ensure_partition};
pub use self::settings::TopicConfig;
use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
use crate::log::PartitionCounts;
pub use crate::proto::topics::*;
use crate::submission::require_pair;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Partition, Request, Salvage, State, TopicId};

/// The limit on the name of a topic or a table.
pub const MAX_NAME_CHARS: usize = 249;
pub const MAX_TOPICS: usize = 100_000;
pub const MAX_PARTITIONS_PER_TOPIC: u32 = 100_000;
/// The limit on the partitions of all topics together.
pub const MAX_PARTITIONS: u64 = 1_000_000;

/// The topics' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Topics {
    /// Deleted topics stay here until they are purged.
    by_id: OrdMap<TopicId, Arc<Topic>>,
    /// Only live topics have a name here.
    by_name: OrdMap<Arc<str>, TopicId>,
    partition_count: u64,
    /// The sum of [`Partition::counts`] over all partitions.
    pub counts: PartitionCounts,
    revision: u64,
}

/// A topic that is live, or is deleted but not yet purged.
#[derive(Debug, Clone, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub config: Arc<TopicConfig>,
    pub deleted_at_ms: Option<i64>,
    pub(crate) partitions: Vector<Arc<Partition>>,
}

/// A topic as a client names it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum TopicRef {
    Name(Arc<str>),
    Id(TopicId),
}

impl std::fmt::Display for TopicRef {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            // The name is cut short because an error may repeat it for each partition of a request. No topic has a
            // longer one.
            Self::Name(name) => write!(out, "{:?}", &name[..name.floor_char_boundary(256)]),
            Self::Id(id) => write!(out, "with id {id}"),
        }
    }
}

impl State {
    /// A counter that changes whenever the live topics or their partition counts do.
    pub fn topics_revision(&self) -> u64 {
        self.topics.revision
    }

    /// The topic with this id, if it is live.
    pub fn topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.by_id.get(&id).map(Arc::as_ref).filter(|topic| topic.deleted_at_ms.is_none())
    }

    /// The live topic with this name.
    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topic(*self.topics.by_name.get(name)?)
    }

    /// The live topic that a client names.
    pub fn find(&self, topic: &TopicRef) -> Option<&Topic> {
        match topic {
            TopicRef::Name(name) => self.topic_named(name),
            TopicRef::Id(id) => self.topic(*id),
        }
    }

    /// The live topics, sorted by name.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.topics.by_name.values().map(|id| self.topics.by_id[id].as_ref())
    }

    /// The topic with this id, whether it is live or is deleted but not yet purged.
    pub fn any_topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.by_id.get(&id).map(Arc::as_ref)
    }

    /// A partition of [any topic](Self::any_topic).
    pub fn any_partition(&self, topic: TopicId, index: u32) -> Option<&Partition> {
        self.any_topic(topic)?.partition(index)
    }

    /// The live topics and the deleted ones, sorted by id.
    pub fn all_topics(&self) -> impl Iterator<Item = &Topic> + Send {
        self.topics.by_id.values().map(Arc::as_ref)
    }

    /// The topics that are deleted but can be restored.
    pub fn deleted_topics(&self) -> impl Iterator<Item = &Topic> {
        self.topics.by_id.values().map(Arc::as_ref).filter(|topic| topic.deleted_at_ms.is_some())
    }

    /// The topic that was last deleted under `name`, if it can be restored.
    pub fn last_deleted(&self, name: &str) -> Option<&Topic> {
        self.deleted_topics().filter(|topic| &*topic.name == name).max_by_key(|topic| topic.deleted_at_ms)
    }
}

impl Topic {
    pub fn partition_count(&self) -> u32 {
        self.partitions.len() as u32
    }

    pub fn partition(&self, index: u32) -> Option<&Partition> {
        self.partitions.get(index as usize).map(Arc::as_ref)
    }

    pub fn partitions(&self) -> impl Iterator<Item = (u32, &Partition)> {
        (0..).zip(self.partitions.iter().map(Arc::as_ref))
    }

    /// The one partition `index`, or all partitions if that is `None`. Returns `None` if there is no such partition.
    pub fn partition_range(&self, index: Option<u32>) -> Option<Range<u32>> {
        index.map_or(Some(0..self.partition_count()), |index| self.partition(index).map(|_| index..index + 1))
    }

    /// The size of every batch that the topic has ever accepted.
    pub fn produced_bytes(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.produced_bytes()).sum()
    }

    /// The size of the batches that the topic still has, as they were produced.
    pub fn retained_bytes(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.totals().batch_bytes).sum()
    }

    /// The topic's share of the blocks in the bucket.
    pub fn stored_bytes(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.stored_bytes()).sum()
    }
}

/// Says why no topic or table can have this name.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    Err(if ["", ".", ".."].contains(&name) {
        "it must not be empty, \".\" or \"..\""
    } else if !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c)) {
        "it may have only ASCII letters, digits, '.', '_' and '-'"
    } else if name.len() > MAX_NAME_CHARS {
        "it is longer than 249 characters"
    } else {
        return Ok(());
    })
}

impl AlterTopic {
    /// `config` holds the settings that the change was based on, and the new ones.
    pub fn new(topic: TopicId, partitions: Option<u32>, config: Option<[BTreeMap<String, String>; 2]>) -> Self {
        let config = config.into_iter().flatten().map(|values| ConfigOverrides { values }).collect();
        Self { topic, partitions, config }
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn required_level(&self, request: &Request) -> FormatLevel {
        let config = match request {
            Request::CreateTopic(create) => Some(&create.config),
            Request::AlterTopic(alter) => alter.config.last().map(|new| &new.values),
            _ => None,
        };
        // A writer of level 1 would keep these settings, and store invalid records all the same.
        let is_on = |name: &str| config.and_then(|config| config.get(name)).is_some_and(|value| value == "true");
        let validates = is_on(settings::KEY_SCHEMA_VALIDATION) || is_on(settings::VALUE_SCHEMA_VALIDATION);
        if validates { FormatLevel::SECOND } else { FormatLevel::FIRST }
    }

    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        let store = |topic: &Topic| StoredTopic {
            id: topic.id,
            name: topic.name.to_string(),
            config: topic.config.overrides().clone(),
            deleted_at_ms: topic.deleted_at_ms,
            partitions: topic.partitions.iter().map(|partition| partition.store()).collect(),
        };
        checkpoint.topics = state.all_topics().map(store).collect();
        checkpoint.topics_revision = state.topics.revision;
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        for topic in checkpoint.topics.drain(..) {
            let partitions = topic.partitions.into_iter().map(|stored| Partition::restore(stored).map(Arc::new));
            state.topics.insert(Topic {
                id: topic.id,
                name: topic.name.into(),
                config: Arc::new(TopicConfig::new(topic.config)),
                deleted_at_ms: topic.deleted_at_ms,
                partitions: partitions.collect::<Result<_, _>>()?,
            })?;
        }
        state.topics.revision = checkpoint.topics_revision;
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.small_entries += state.topics.partition_count;
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        if let Request::AlterTopic(alter) = request { require_pair(&alter.config) } else { Ok(()) }
    }

    fn latest_time_ms(&self, state: &State, now_ms: i64) -> Option<i64> {
        state.all_topics().filter_map(|topic| misdated_deletion(topic, now_ms)).max()
    }

    fn clamp_times(&self, state: &mut State, now_ms: i64) {
        for topic in state.topics.by_id.clone().values().filter(|topic| misdated_deletion(topic, now_ms).is_some()) {
            Arc::make_mut(&mut state.topics.by_id[&topic.id]).deleted_at_ms = Some(now_ms);
        }
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        salvage::prepare(salvage, fact, commit);
    }
}

/// The time of the topic's deletion, if that is so far in the future that it is safe to bring back.
///
/// It may be the current clock that is behind, and then a deletion that is dated back would be purged early. Only a
/// clock that is this far behind is safe, since its correction is not believed for a day, even after a restart.
fn misdated_deletion(topic: &Topic, now_ms: i64) -> Option<i64> {
    topic.deleted_at_ms.filter(|deleted_at_ms| *deleted_at_ms > now_ms.saturating_add(LONGEST_SHUTDOWN_MS))
}
