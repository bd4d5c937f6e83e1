//! Mirrored topics: copies of another cluster's topics, which take records at given offsets, and from the mirror alone,
//! until they are promoted. What such an append does to a partition is in `log/mirrored.rs`.

mod decide;
mod salvage;

use std::sync::Arc;

use imbl::OrdMap;

pub(crate) use self::decide::{decide_append, decide_offsets, decide_promote, decide_report, decide_update};
use crate::apply::{CommitInfo, require};
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
pub use crate::proto::mirrors::*;
use crate::{
    Checkpoint, Contradiction, Fact, FormatLevel, Offset, Request, Salvage, State, Topic, TopicConfig, TopicId,
    TopicIdPartition,
};

/// The settings that decide where a partition starts.
pub const RETENTION_SETTINGS: [&str; 3] = ["cleanup.policy", "retention.bytes", "retention.ms"];
const NOT_MIRRORED: Contradiction = Contradiction("it names a topic that is not mirrored");

/// The mirrors' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Mirrors {
    /// A promoted topic stays here, so that a mirror which is still running knows to leave it alone.
    by_topic: OrdMap<TopicId, Arc<Mirror>>,
    /// A partition has a position from its first run on.
    positions: OrdMap<TopicIdPartition, MirrorPosition>,
}

impl State {
    /// Where the topic's records come from, or came from before it was promoted.
    pub fn mirror(&self, topic: TopicId) -> Option<&Mirror> {
        self.mirrors.by_topic.get(&topic).map(Arc::as_ref)
    }

    /// Whether the topic is mirrored and not promoted, so that it refuses producers.
    pub fn is_mirrored(&self, topic: TopicId) -> bool {
        self.mirror(topic).is_some_and(|mirror| mirror.promoted_ms.is_none())
    }

    /// Whether the topic's start is the source's to move. Kafka drops whole segments, so retention here would be ahead
    /// of it, and would take records that a group has yet to read at the source.
    pub fn follows_source_start(&self, topic: &Topic) -> bool {
        self.is_mirrored(topic.id) && self.mirror(topic.id).is_some_and(|mirror| mirror.follows_start(&topic.config))
    }

    pub fn mirror_position(&self, topic: TopicId, partition: u32) -> Option<&MirrorPosition> {
        self.mirrors.positions.get(&TopicIdPartition { topic, partition })
    }

    /// The positions of the topic's partitions in which copying has begun.
    pub fn mirror_positions(&self, topic: TopicId) -> impl Iterator<Item = &MirrorPosition> {
        let partitions = TopicIdPartition { topic, partition: 0 }..=TopicIdPartition { topic, partition: u32::MAX };
        self.mirrors.positions.range(partitions).map(|(_, position)| position)
    }

    /// How many offsets the source had beyond the copy, when each partition last gained any.
    pub fn mirror_lag(&self, topic: TopicId) -> u64 {
        let lag = |position: &MirrorPosition| {
            Some(position.source_offset().count_since(self.any_partition(topic, position.partition)?.end_offset()))
        };
        self.mirror_positions(topic).filter_map(lag).sum()
    }

    /// Whole sentences on what a copy lacks, or may lack.
    pub fn mirror_warnings(&self, topic: TopicId) -> Vec<String> {
        let Some(mirror) = self.mirror(topic) else { return Vec::new() };
        let mut warnings = Vec::new();
        if !mirror.unkept_settings.is_empty() {
            warnings.push(format!("these settings of the source are not kept: {}", mirror.unkept_settings.join(", ")));
        }
        if let Some(config) = self.topic(topic).map(|topic| &topic.config).filter(|_| mirror.promoted_ms.is_none())
            && let (None, Some(limit_bytes)) = (config.retention_ms, config.retention_bytes)
            && let local = mirror.local_settings_in(config)
            && local.iter().any(|name| name == "retention.ms")
            && !local.iter().any(|name| name == "retention.bytes")
        {
            warnings.push(format!(
                "the source's retention.bytes of {limit_bytes} still drops records here; to keep them all, set it to -1"
            ));
        }
        let lost: u64 = self.mirror_positions(topic).map(|position| position.lost_offsets).sum();
        if lost > 0 {
            warnings.push(format!("the source removed {lost} offsets before they were copied, and they are gaps here"));
        }
        if self.mirror_positions(topic).any(|position| position.tombstones_missed_until() > Offset::ZERO) {
            warnings.push(
                "the copy was behind for longer than the source's delete.retention.ms, so it may still have keys that \
                 the source has deleted; to be sure that it has none, delete it and mirror it again"
                    .into(),
            );
        }
        warnings
    }

    /// Whether a mirrored partition has its start offset, so that it may only go on from its end.
    pub fn has_mirror_begun(&self, topic: TopicId, partition: u32) -> bool {
        self.mirror_position(topic, partition).is_some()
            || self.any_partition(topic, partition).is_some_and(|partition| partition.end_offset() > Offset::ZERO)
    }
}

impl Mirror {
    /// Whether the copy has parted from its source for good.
    pub fn has_diverged(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.is_final)
    }

    /// The names of the settings that do not follow the source, sorted. `config` is the topic's.
    pub fn local_settings_in(&self, config: &TopicConfig) -> Vec<String> {
        let names = crate::settings::SETTINGS.iter().map(|setting| setting.name);
        // The mirror never sets a default, so one that is set was set here, even if the source has the same value.
        let is_local = |name: &&str| {
            config.overrides().get(*name) != self.source_config.get(*name)
                || self.local_settings.iter().any(|it| it == name)
        };
        names.filter(is_local).map(str::to_owned).collect()
    }

    /// Whether the copy drops what the source drops. It does not once its retention has been changed here.
    pub fn follows_start(&self, config: &TopicConfig) -> bool {
        !self.local_settings_in(config).iter().any(|name| RETENTION_SETTINGS.contains(&name.as_str()))
    }
}

impl MirrorSource {
    /// Whether the two name the same topic. Ids are compared only if both have one, since a source may be upgraded.
    pub fn is_same_topic(&self, other: &Self) -> bool {
        (&self.cluster_id, &self.topic_name) == (&other.cluster_id, &other.topic_name)
            && self.topic_id.zip(other.topic_id).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

pub(crate) fn apply_changed(state: &mut State, mirror: &Mirror) -> Result<(), Contradiction> {
    require(state.any_topic(mirror.topic).is_some(), "it mirrors a topic that does not exist")?;
    state.mirrors.by_topic.insert(mirror.topic, Arc::new(mirror.clone()));
    Ok(())
}

pub(crate) fn apply_mirrored(state: &mut State, mirrored: &Mirrored, commit: CommitInfo) -> Result<(), Contradiction> {
    let blocks = mirrored.block_table.open(None)?;
    for run in &mirrored.runs {
        require(state.is_mirrored(run.topic), NOT_MIRRORED.0)?;
        let (topic, partition, extents) = (run.topic, run.position.partition, blocks.extents(&run.extents)?);
        state.topics.edit_partition(topic, partition, |partition| partition.append_mirrored(run, extents, commit))?;
        state.mirrors.positions.insert(TopicIdPartition { topic, partition }, run.position);
    }
    Ok(())
}

pub(crate) fn apply_promoted(state: &mut State, topic: TopicId, commit: CommitInfo) -> Result<(), Contradiction> {
    let mirror = Arc::make_mut(state.mirrors.by_topic.get_mut(&topic).ok_or(NOT_MIRRORED)?);
    require(mirror.promoted_ms.replace(commit.time_ms).is_none(), NOT_MIRRORED.0)?;
    mirror.problem = None;
    // No marker will come from the source now, and readers of committed records would wait for one forever.
    let partitions = state.any_topic(topic).into_iter().flat_map(|topic| topic.partitions());
    let blocked = partitions.filter(|(_, partition)| !partition.open_transactions().is_empty());
    for index in Vec::from_iter(blocked.map(|(index, _)| index)) {
        state.topics.edit_partition(topic, index, |partition| {
            partition.abort_open_transactions(|_| true, commit.time_ms);
            Ok(())
        })?;
    }
    crate::erasures::end_at_partition_ends(state, topic)
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        let store = |mirror: &Arc<Mirror>| StoredMirror {
            mirror: Mirror::clone(mirror),
            positions: state.mirror_positions(mirror.topic).copied().collect(),
        };
        checkpoint.mirrors = state.mirrors.by_topic.values().map(store).collect();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        for StoredMirror { mirror, positions } in checkpoint.mirrors.drain(..) {
            for position in positions {
                let topic_partition = TopicIdPartition { topic: mirror.topic, partition: position.partition };
                state.mirrors.positions.insert(topic_partition, position);
            }
            state.mirrors.by_topic.insert(mirror.topic, Arc::new(mirror));
        }
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.small_entries += state.mirrors.positions.len() as u64;
        size.large_entries += state.mirrors.by_topic.len() as u64;
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        match request {
            Request::UpdateMirror(_)
            | Request::AppendMirrored(_)
            | Request::ReportMirror(_)
            | Request::MirrorOffsets(_)
            | Request::PromoteMirror(_) => FormatLevel::SECOND,
            _ => FormatLevel::FIRST,
        }
    }

    fn purge_topic(&self, state: &mut State, topic: TopicId) {
        for partition in Vec::from_iter(state.mirror_positions(topic).map(|position| position.partition)) {
            state.mirrors.positions.remove(&TopicIdPartition { topic, partition });
        }
        state.mirrors.by_topic.remove(&topic);
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        salvage::prepare(salvage, fact, commit);
    }

    fn split_for_salvage(&self, fact: &Fact) -> Option<Vec<Fact>> {
        let Fact::Mirrored(Mirrored { block_table, runs }) = fact else { return None };
        let alone = |run: &MirroredRun| Mirrored { block_table: block_table.clone(), runs: vec![run.clone()] };
        Some(runs.iter().map(alone).map(Fact::Mirrored).collect())
    }
}
