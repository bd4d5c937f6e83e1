//! Decides requests about mirrored topics. This is what makes a copy exactly-once.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_guards::Guard;

use super::{
    AppendMirrored, Mirror, MirrorOffsets, MirroredRun, PromoteMirror, RETENTION_SETTINGS, ReportMirror, UpdateMirror,
};
use crate::apply::CommitInfo;
use crate::groups::{MAX_GROUPS, MAX_GROUPS_BYTES, OffsetAndMetadata, OffsetsCommitted};
use crate::{
    AlterTopic, CommitContext, CreateTopic, Fact, Offset, PRODUCER_EXPIRY_MS, ProducerBatch, Refusal, State, Topic,
    TopicId, TopicIdPartition, check_name, topics,
};

impl State {
    /// Whether `run` begins where its partition ends, and the topic still takes the source's records.
    pub fn takes_run(&self, run: &MirroredRun) -> bool {
        let (topic, index) = (run.topic, run.position.partition);
        let Ok((found, mirror)) = self.mirrored_topic(topic) else { return false };
        let Some(partition) = found.partition(index) else { return false };
        !mirror.has_diverged()
            && run.from_offset() == partition.end_offset()
            && run.leader_epoch_before == self.mirror_position(topic, index).and_then(|position| position.leader_epoch)
            && run.open_before == partition.open_transactions()
            && run.start_offset.is_none() == self.has_mirror_begun(topic, index)
    }

    /// Whether the source's offset for a group may replace the one here. It may not if the group has members here, or
    /// if its offset here came from anyone but the mirror.
    pub fn takes_mirrored_offset(&self, group: &str, topic_partition: TopicIdPartition) -> bool {
        self.group(group).is_none_or(|group| {
            let position = group.position(topic_partition);
            group.membership.is_empty()
                && position.is_none_or(|position| position.offset().is_none() || position.is_mirrored)
        }) && !self.is_unstable(group, topic_partition)
    }

    /// Whether a topic that is no mirror may become one, because nothing has been done with it. A client that asks for
    /// a new topic of the source before the mirror has found it creates such a topic.
    pub fn is_unused(&self, topic: &Topic) -> bool {
        self.mirror(topic.id).is_none()
            && topic.config.overrides().is_empty()
            && topic.partitions().all(|(_, partition)| partition.end_offset() == Offset::ZERO)
            && self.open_transactions().flat_map(|open| open.partitions()).all(|added| added.topic != topic.id)
    }

    fn mirrored_topic(&self, id: TopicId) -> Result<(&Topic, &Mirror), Refusal> {
        let topic = self.topic(id).ok_or(Refusal::NoSuchTopic)?;
        Ok((topic, self.mirror(id).filter(|mirror| mirror.promoted_ms.is_none()).ok_or(Refusal::NotMirrored)?))
    }
}

pub(crate) fn decide_update(state: &State, update: &UpdateMirror) -> Result<Vec<Fact>, Refusal> {
    let UpdateMirror { topic: id, source, partitions, source_config, given_config, unkept_settings } = update.clone();
    check_name(&source.topic_name).map_err(|_| Refusal::Invalid)?;
    let unused = state.topic(id).filter(|topic| state.is_unused(topic) && topic.partition_count() <= partitions);
    let Some(topic) = state.topic(id).filter(|_| unused.is_none()) else {
        let config = source_config.clone().into_iter().chain(given_config.clone()).collect();
        let facts = match unused {
            Some(topic) => {
                let partitions = Some(partitions).filter(|count| *count > topic.partition_count());
                topics::alteration(state, &AlterTopic::new(id, partitions, Some([BTreeMap::new(), config])))?
            }
            None => {
                let name = source.topic_name.clone();
                topics::decide_create(state, &CreateTopic { topic: id, name, partitions, config })?
            }
        };
        let local_settings = given_config.keys().cloned().collect();
        let mirror = Mirror {
            topic: id,
            source,
            source_config,
            local_settings,
            given_config,
            unkept_settings,
            ..Mirror::default()
        };
        return Ok(facts.into_iter().chain([Fact::MirrorChanged(Box::new(mirror))]).collect());
    };
    let (_, old) = state.mirrored_topic(id)?;
    if !old.source.is_same_topic(&source) || old.has_diverged() {
        return Err(Refusal::Changed);
    }
    let mut local_settings = BTreeSet::from_iter(old.local_settings_in(&topic.config));
    // An archive must not lose its history because the source begins to compact the topic, or to limit its size.
    let is_own = |name: &&str| local_settings.contains(*name) || given_config.contains_key(*name);
    if RETENTION_SETTINGS.iter().any(is_own) {
        let is_changed = |name: &&str| old.source_config.get(*name) != source_config.get(*name);
        local_settings.extend(RETENTION_SETTINGS.into_iter().filter(is_changed).map(str::to_owned));
    }
    let mut config = topic.config.overrides().clone();
    for name in old.source_config.keys().chain(source_config.keys()).filter(|name| !local_settings.contains(*name)) {
        match source_config.get(name) {
            Some(value) => config.insert(name.clone(), value.clone()),
            None => config.remove(name),
        };
    }
    let mut new = Mirror { source_config, unkept_settings, ..old.clone() };
    for (name, value) in given_config.into_iter().filter(|(name, value)| old.given_config.get(name) != Some(value)) {
        config.insert(name.clone(), value.clone());
        local_settings.insert(name.clone());
        new.given_config.insert(name, value);
    }
    new.local_settings = local_settings.into_iter().collect();
    new.source.topic_id = old.source.topic_id.or(source.topic_id);
    new.source.address = source.address;
    let partitions = Some(partitions).filter(|count| *count > topic.partition_count());
    let alter = AlterTopic::new(id, partitions, Some([topic.config.overrides().clone(), config]));
    let mut facts = topics::alteration(state, &alter)?;
    facts.extend((new != *old).then(|| Fact::MirrorChanged(Box::new(new))));
    Ok(facts)
}

/// The append is all or nothing, so no segment that the state refers to ever holds records that were turned away.
pub(crate) fn decide_append(
    state: &State,
    append: &AppendMirrored,
    context: CommitContext<'_>,
) -> Result<Vec<Fact>, Refusal> {
    // The session may be newer than the segments, which may have been collected.
    if append.epoch() < state.floor() && Guard::MirrorsAboveFloor.is_on() {
        return Err(Refusal::Changed);
    }
    let (mut mirrored, mut seen) = (append.mirrored.clone(), BTreeSet::new());
    let mut room = context.max_producers.saturating_sub(state.producer_count());
    for run in &mut mirrored.runs {
        if !state.takes_run(run) || !seen.insert((run.topic, run.position.partition)) {
            return Err(Refusal::Changed);
        }
        // Years of history would fill the state with producers that the source has long forgotten. One that is known
        // must be kept up, though, or its next batch after promotion would seem to be out of order.
        let partition = state.any_partition(run.topic, run.position.partition).ok_or(Refusal::NoSuchPartition)?;
        // Timestamps may be those of old events, so whoever wrote near the source's end counts as recent too.
        let is_at_end = run.until_offset() >= run.position.source_offset();
        let is_kept = |batches: &&[ProducerBatch]| {
            let since_ms = context.removal_ms.saturating_sub(PRODUCER_EXPIRY_MS);
            let is_known = partition.producers.contains_key(&batches[0].producer_id);
            let is_recent = is_at_end || batches.iter().any(|batch| batch.max_timestamp_ms >= since_ms);
            let is_added = !is_known && room > 0 && is_recent;
            room -= u64::from(is_added);
            is_known || is_added
        };
        let producers = run.producer_batches.chunk_by(|a, b| a.producer_id == b.producer_id);
        run.producer_batches = producers.filter(is_kept).flatten().copied().collect();
    }
    // A fact that does not apply would stop every node, so extents that do not fit their run are refused here.
    let commit = CommitInfo { slot: state.next_slot, time_ms: context.now_ms, records_position: 0 };
    super::apply_mirrored(&mut state.clone(), &mirrored, commit).map_err(|_| Refusal::Invalid)?;
    Ok(vec![Fact::Mirrored(mirrored)])
}

pub(crate) fn decide_report(state: &State, report: &ReportMirror) -> Result<Vec<Fact>, Refusal> {
    let (_, mirror) = state.mirrored_topic(report.topic)?;
    let changed = || Fact::MirrorChanged(Box::new(Mirror { problem: report.problem.clone(), ..mirror.clone() }));
    Ok(Vec::from_iter((mirror.problem != report.problem && !mirror.has_diverged()).then(changed)))
}

pub(crate) fn decide_offsets(state: &State, request: &MirrorOffsets) -> Result<Vec<Fact>, Refusal> {
    let (mut facts, mut seen) = (Vec::new(), BTreeSet::new());
    let (mut group_count, mut size_bytes) = state.groups.usage();
    for source in request.groups.iter().filter(|group| !group.name.is_empty() && seen.insert(&group.name)) {
        let group = state.group(&source.name);
        let mut offsets = BTreeMap::new();
        for offset in source.offsets.iter().filter(|offset| offset.offset() >= Offset::ZERO) {
            let topic_partition @ TopicIdPartition { topic, partition: index } = offset.topic_partition;
            let mirrored = state.mirrored_topic(topic).ok().filter(|(_, mirror)| !mirror.has_diverged());
            let Some(partition) = mirrored.and_then(|(topic, _)| topic.partition(index)) else { continue };
            if !state.has_mirror_begun(topic, index) || !state.takes_mirrored_offset(&source.name, topic_partition) {
                continue;
            }
            // A consumer resets an offset that is past the end, and waits forever if it has a leader epoch above ours.
            let arrived = OffsetAndMetadata::new(topic_partition, offset.offset().min(partition.end_offset()));
            let new = OffsetAndMetadata { metadata: offset.metadata.clone(), ..arrived };
            let old = group.and_then(|group| group.position(topic_partition)).map(|old| &old.committed);
            if old != Some(&new) {
                let growth = new.size_bytes().saturating_sub(old.map_or(0, OffsetAndMetadata::size_bytes));
                offsets.insert(topic_partition, (new, growth));
            }
        }
        if offsets.is_empty() {
            continue;
        }
        let growth: u64 = offsets.values().map(|(_, growth)| growth).sum();
        (group_count, size_bytes) = (group_count + usize::from(group.is_none()), size_bytes + growth);
        if group_count > MAX_GROUPS || (growth > 0 && size_bytes > MAX_GROUPS_BYTES) {
            return Err(Refusal::GroupsFull);
        }
        facts.push(Fact::OffsetsCommitted(OffsetsCommitted {
            group: source.name.clone(),
            offsets: offsets.into_values().map(|(offset, _)| offset).collect(),
            is_mirrored: true,
            ..OffsetsCommitted::default()
        }));
    }
    Ok(facts)
}

pub(crate) fn decide_promote(state: &State, promote: &PromoteMirror) -> Result<Vec<Fact>, Refusal> {
    let (topic, _) = state.mirrored_topic(promote.topic)?;
    let end_offsets = topic.partitions().map(|(_, partition)| partition.end_offset().0);
    if !promote.end_offsets.is_empty() && !end_offsets.eq(promote.end_offsets.iter().copied()) {
        return Err(Refusal::Changed);
    }
    // The offsets are in the same commit, so that a mirror with older ones cannot come between.
    Ok(decide_offsets(state, &promote.offsets)?.into_iter().chain([Fact::MirrorPromoted(topic.id)]).collect())
}
