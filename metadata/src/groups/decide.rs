//! Decides requests about groups. This is where a zombie member or coordinator is fenced.

use std::collections::BTreeMap;

use siltlog_guards::Guard;

use super::retention::loss_fact;
use super::{
    ClearLosses, Group, GroupMembership, GroupMetadata, GroupOperation, GroupPartitions, GroupRequest, GroupState,
    GroupType, HoldChanged, LostRange, MAX_GROUPS, MAX_GROUPS_BYTES, MemberIdentity, MembershipChange,
    MembershipChanged, MembershipUpdate, OffsetAndMetadata, OffsetCommit, OffsetReset, OffsetsCommitted, Position,
};
use crate::{Fact, NodeId, Offset, Partition, Refusal, Slot, State, TopicIdPartition};

/// How long a group with no members, offsets or hold is kept.
const EMPTY_GROUP_RETENTION_MS: i64 = 10 * 60 * 1000;

pub(crate) fn decide(state: &State, request: &GroupRequest) -> Result<Vec<Fact>, Refusal> {
    let (name, group) = (&request.group, state.group(&request.group));
    let existing = group.ok_or(Refusal::NoSuchGroup);
    let hold = |hold_ms| {
        let is_change = existing?.hold_ms != hold_ms;
        Ok(Vec::from_iter(is_change.then(|| Fact::HoldChanged(HoldChanged { group: name.clone(), hold_ms }))))
    };
    match request.operation.as_ref().ok_or(Refusal::OutcomeUnknown)? {
        GroupOperation::UpdateMembership(update) => state.decide_membership(name, update),
        GroupOperation::Commit(commit) => state.decide_offset_commit(name, commit),
        GroupOperation::Reset(reset) => state.decide_reset(name, reset),
        &GroupOperation::ClearLosses(ClearLosses { topic, partition }) => {
            let lossy = existing?.positions_in(topic).filter(|position| position.lost_records > 0).map(partition_of);
            let partitions = lossy
                .filter(|topic_partition| partition.is_none_or(|partition| partition == topic_partition.partition));
            Ok(partitions_fact(name, partitions, Fact::LossesCleared))
        }
        GroupOperation::DeleteOffsets(deleted) => {
            let group = existing?;
            let mut topics =
                deleted.partitions.chunk_by(|a, b| a.topic == b.topic).map(|partitions| partitions[0].topic);
            if topics.any(|id| state.topic(id).is_some_and(|topic| group.membership.may_read(topic))) {
                return Err(Refusal::GroupActive);
            }
            let partitions = deleted.partitions.iter().copied().filter(|topic_partition| {
                group.position(*topic_partition).is_some() || state.is_unstable(name, *topic_partition)
            });
            Ok(partitions_fact(name, partitions, Fact::OffsetsDeleted))
        }
        GroupOperation::Hold(hold_ms) => hold(Some(*hold_ms)),
        GroupOperation::Release(()) => hold(None),
        GroupOperation::Delete(evicts) if !existing?.membership.is_empty() && !evicts => Err(Refusal::GroupActive),
        GroupOperation::Delete(_) => Ok(vec![Fact::GroupDeleted(name.clone())]),
        GroupOperation::Expire(_) if state.has_staged_offsets(name) => Ok(Vec::new()),
        GroupOperation::Expire(now_ms) => Ok(group.map(|group| group.expire(*now_ms)).unwrap_or_default()),
    }
}

impl State {
    fn check_coordinator(&self, name: &str, node: NodeId) -> Result<(), Refusal> {
        self.coordinator(name).filter(|coordinator| coordinator.id == node).map(drop).ok_or(Refusal::NotCoordinator)
    }

    /// Checks the limits on groups. Each item of `growth` is the bytes that are added, and the bytes that they replace.
    fn check_room(&self, name: &str, growth: impl Iterator<Item = (u64, u64)>) -> Result<(), Refusal> {
        let (added, freed) = growth.fold((0, 0), |sums, (added, freed)| (sums.0 + added, sums.1 + freed));
        let is_full = added > freed && self.groups.size_bytes + added - freed > MAX_GROUPS_BYTES;
        let is_one_too_many = self.group(name).is_none() && self.groups.by_name.len() >= MAX_GROUPS;
        if is_full || is_one_too_many { Err(Refusal::GroupsFull) } else { Ok(()) }
    }

    fn decide_membership(&self, name: &str, update: &MembershipUpdate) -> Result<Vec<Fact>, Refusal> {
        let MembershipUpdate { coordinator, replaces, change } = update;
        let membership = self.group(name).map(|group| group.membership.clone()).unwrap_or_default();
        self.check_coordinator(name, *coordinator)?;
        if membership.metadata.stamp != *replaces {
            return Err(Refusal::Changed);
        }
        let size_of = |id: &str| membership.member(id).map_or(0, |member| member.size_bytes());
        let changed = change.members.iter().map(|member| (member.size_bytes(), size_of(&member.id)));
        self.check_room(name, changed.chain(change.removed.iter().map(|id| (0, size_of(id)))))?;
        Ok(vec![Fact::MembershipChanged(MembershipChanged { group: name.to_owned(), change: change.clone() })])
    }

    fn decide_offset_commit(&self, name: &str, commit: &OffsetCommit) -> Result<Vec<Fact>, Refusal> {
        let OffsetCommit { coordinator, seen, member: ref sender, retention_ms, now_ms, ref offsets } = *commit;
        let group = self.group(name);
        if Guard::FencesCoordinators.is_on() {
            self.check_coordinator(name, coordinator)?;
            // The role may have moved away and come back while this request was on its way, so later offsets may
            // already be in.
            if group.and_then(|group| group.last_offset_commit_by_another(coordinator)) >= Some(seen) {
                return Err(Refusal::NotCoordinator);
            }
        }
        match group {
            Some(group) if Guard::FencesMembers.is_on() => group.membership.check_committer(sender, offsets)?,
            None if sender.generation_or_member_epoch >= 0 => return Err(Refusal::NoSuchGroup),
            _ => {}
        }
        let is_unchanged = |offset: &OffsetAndMetadata| {
            // An offset that can expire is written again in good time, or it would expire while its consumer is alive.
            let is_recent =
                |old: &Position| retention_ms.is_none_or(|retention_ms| now_ms - old.committed_ms < retention_ms / 2);
            let old = group.and_then(|group| group.position(offset.topic_partition)).filter(|old| !old.is_mirrored);
            old.is_some_and(|old| old.committed == *offset && old.retention_ms == retention_ms && is_recent(old))
                // Even an unchanged offset must be written if it has to supersede one that a transaction has staged.
                && !self.is_unstable(name, offset.topic_partition)
        };
        let offsets: Vec<_> = self
            .last_per_partition(offsets)
            .map(|(offset, _)| offset)
            .filter(|offset| !is_unchanged(offset))
            .cloned()
            .collect();
        self.check_offsets_room(name, &offsets)?;
        let (group, coordinator) = (name.to_owned(), Some(coordinator));
        Ok(self.offset_facts(OffsetsCommitted {
            group,
            coordinator,
            retention_ms,
            offsets,
            ..OffsetsCommitted::default()
        }))
    }

    /// Checks offsets that a transaction is to commit. Returns the last one for each partition that exists.
    pub(crate) fn check_transactional_offsets(
        &self,
        name: &str,
        sender: &MemberIdentity,
        offsets: &[OffsetAndMetadata],
    ) -> Result<Vec<OffsetAndMetadata>, Refusal> {
        // Older producers do not say which member the offsets are from, and are fenced by their transactional id alone.
        let is_anonymous =
            sender.generation_or_member_epoch < 0 && sender.member_id.is_empty() && sender.instance_id.is_none();
        match self.group(name) {
            Some(group) if !is_anonymous && Guard::FencesMembers.is_on() => {
                match group.membership.check_committer(sender, offsets) {
                    // Whoever gets these partitions next waits for the transaction to end.
                    Err(Refusal::Rebalancing) => {}
                    result => result?,
                }
            }
            None if sender.generation_or_member_epoch >= 0 => return Err(Refusal::NoSuchGroup),
            _ => {}
        }
        let offsets: Vec<_> = self.last_per_partition(offsets).map(|(offset, _)| offset.clone()).collect();
        self.check_offsets_room(name, &offsets).map(|()| offsets)
    }

    /// The facts for a consumer's offsets, including the records that these show it to have lost or to be waiting for.
    pub(crate) fn offset_facts(&self, committed: OffsetsCommitted) -> Vec<Fact> {
        let (name, group) = (&committed.group, self.group(&committed.group));
        let offsets: Vec<_> = self.last_per_partition(&committed.offsets).collect();
        let losses = offsets.iter().filter_map(|(offset, partition)| revealed_loss(group, offset, partition));
        let losses = loss_fact(name, losses.collect());
        let offsets: Vec<_> = offsets.into_iter().map(|(offset, _)| offset.clone()).collect();
        let awaited = group.map(|group| self.awaited(group, &offsets)).unwrap_or_default();
        let committed = (!offsets.is_empty()).then_some(OffsetsCommitted { offsets, awaited, ..committed });
        committed.map(Fact::OffsetsCommitted).into_iter().chain(losses).collect()
    }

    /// For each topic in which a subscribing group commits for the first time, the ends of its other partitions that
    /// have records. `offsets` must be sorted.
    fn awaited(&self, group: &Group, offsets: &[OffsetAndMetadata]) -> Vec<OffsetAndMetadata> {
        let topics = offsets
            .chunk_by(|a, b| a.topic_partition.topic == b.topic_partition.topic)
            .map(|offsets| offsets[0].topic_partition.topic);
        let begun = topics.filter(|topic| group.subscribes() && group.positions_in(*topic).next().is_none());
        let ends = begun.filter_map(|topic| self.any_topic(topic)).flat_map(|topic| {
            let filled = topic.partitions().filter(|(_, partition)| partition.start_offset() < partition.end_offset());
            filled.map(|(index, partition)| {
                OffsetAndMetadata::new(TopicIdPartition { topic: topic.id, partition: index }, partition.end_offset())
            })
        });
        ends.filter(|end| offsets.binary_search_by_key(&end.topic_partition, |offset| offset.topic_partition).is_err())
            .collect()
    }

    fn decide_reset(&self, name: &str, reset: &OffsetReset) -> Result<Vec<Fact>, Refusal> {
        let eviction =
            match self.group(name).map(|group| &group.membership).filter(|membership| !membership.is_empty()) {
                Some(_) if !reset.evicts => return Err(Refusal::GroupActive),
                membership => membership
                    .map(|membership| MembershipChanged { group: name.to_owned(), change: membership.eviction() }),
            };
        let raise_to_start = |(offset, partition): (&OffsetAndMetadata, &Partition)| {
            OffsetAndMetadata::new(offset.topic_partition, offset.offset().max(partition.start_offset()))
        };
        let offsets: Vec<_> = self.last_per_partition(&reset.offsets).map(raise_to_start).collect();
        if offsets.is_empty() {
            return Err(Refusal::NoSuchTopic);
        }
        self.check_offsets_room(name, &offsets)?;
        let committed = OffsetsCommitted { group: name.to_owned(), offsets, ..OffsetsCommitted::default() };
        Ok(eviction.map(Fact::MembershipChanged).into_iter().chain([Fact::OffsetsCommitted(committed)]).collect())
    }

    /// The last of `offsets` for each partition that exists, sorted by partition.
    fn last_per_partition<'a>(
        &'a self,
        offsets: &'a [OffsetAndMetadata],
    ) -> impl Iterator<Item = (&'a OffsetAndMetadata, &'a Partition)> {
        let last = BTreeMap::from_iter(offsets.iter().map(|offset| (offset.topic_partition, offset)));
        last.into_values().filter_map(|offset| {
            Some((offset, self.any_partition(offset.topic_partition.topic, offset.topic_partition.partition)?))
        })
    }

    /// Checks that the groups have room for `offsets`, which must be sorted.
    fn check_offsets_room(&self, name: &str, offsets: &[OffsetAndMetadata]) -> Result<(), Refusal> {
        if offsets.is_empty() {
            return Ok(());
        }
        let group = self.group(name);
        let awaited = group.map(|group| self.awaited(group, offsets)).unwrap_or_default();
        let size_of = |topic_partition| {
            group.and_then(|group| group.position(topic_partition)).map_or(0, |old| old.committed.size_bytes())
        };
        self.check_room(
            name,
            offsets.iter().chain(&awaited).map(|new| (new.size_bytes(), size_of(new.topic_partition))),
        )
    }
}

impl GroupMembership {
    /// Checks that `sender` may commit these offsets, so that a zombie cannot overwrite its successor's progress.
    fn check_committer(&self, sender: &MemberIdentity, offsets: &[OffsetAndMetadata]) -> Result<(), Refusal> {
        if sender.generation_or_member_epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let member = self.identify(&sender.member_id, sender.instance_id.as_deref())?;
        if self.metadata.group_type() == GroupType::Consumer {
            // A member need not have heard of its newest epoch, if it has owned these partitions since the epoch that
            // it names.
            let has_had = |offset: &OffsetAndMetadata| {
                member
                    .owned(offset.topic_partition)
                    .is_some_and(|owned| owned.since_epoch <= sender.generation_or_member_epoch)
            };
            match sender.generation_or_member_epoch == member.epoch
                || (sender.generation_or_member_epoch < member.epoch && offsets.iter().all(has_had))
            {
                true => Ok(()),
                false if member.is_classic() => Err(Refusal::IllegalGeneration),
                false => Err(Refusal::StaleMemberEpoch),
            }
        } else if sender.generation_or_member_epoch != self.metadata.generation {
            Err(Refusal::IllegalGeneration)
        } else if self.metadata.state() == GroupState::CompletingRebalance {
            Err(Refusal::Rebalancing)
        } else {
            Ok(())
        }
    }

    /// The change that removes every member and starts a new generation.
    fn eviction(&self) -> MembershipChange {
        let metadata = GroupMetadata {
            stamp: self.metadata.stamp.wrapping_add(1),
            group_type: self.metadata.group_type,
            generation: self.metadata.generation.saturating_add(1),
            protocol_type: self.metadata.protocol_type.clone(),
            ..GroupMetadata::default()
        };
        MembershipChange {
            metadata,
            members: Vec::new(),
            removed: self.members().map(|member| member.id.clone()).collect(),
        }
    }
}

impl Group {
    /// The last slot in which any other coordinator committed offsets for the group.
    fn last_offset_commit_by_another(&self, coordinator: NodeId) -> Option<Slot> {
        if self.last_committer == Some(coordinator) { self.other_committed_in } else { self.last_committed_in }
    }

    /// The facts that delete the group's expired offsets, or the group itself.
    fn expire(&self, now_ms: i64) -> Vec<Fact> {
        if !self.membership.is_empty() || self.hold_ms.is_some() {
            return Vec::new();
        }
        if self.positions.is_empty() && now_ms - self.changed_ms >= EMPTY_GROUP_RETENTION_MS {
            return vec![Fact::GroupDeleted(self.name.to_string())];
        }
        let has_expired = |position: &&Position| {
            let unused_ms = now_ms - position.committed_ms.max(self.changed_ms);
            position.lost_records == 0 && position.retention_ms.is_some_and(|retention_ms| unused_ms >= retention_ms)
        };
        partitions_fact(&self.name, self.positions().filter(has_expired).map(partition_of), Fact::OffsetsDeleted)
    }
}

/// The records that a commit shows the group to have lost, because its offset is before the partition's start.
fn revealed_loss(group: Option<&Group>, committed: &OffsetAndMetadata, partition: &Partition) -> Option<LostRange> {
    let (topic_partition, offset) = (committed.topic_partition, committed.offset());
    // Only a first commit can reveal a loss. Whatever lies between an earlier commit and the start is already recorded.
    let old = group.and_then(|group| group.position(topic_partition));
    let is_first = old.is_none_or(|old| old.offset().is_none() && old.losses.is_empty());
    let (from_offset, until_offset) = (offset.max(partition.gaps_until()), partition.start_offset());
    let records = until_offset.count_since(from_offset);
    // A consumer that has read everything often stands just before a marker, so one offset there is no loss.
    let is_loss = records > u64::from(from_offset < partition.markers_until());
    let range = LostRange { topic_partition, from_offset: from_offset.0, until_offset: until_offset.0, records };
    (is_first && offset >= Offset::ZERO && is_loss).then_some(range)
}

fn partition_of(position: &Position) -> TopicIdPartition {
    position.committed.topic_partition
}

/// One fact about these partitions, unless there are none.
fn partitions_fact(
    group: &str,
    partitions: impl Iterator<Item = TopicIdPartition>,
    fact: fn(GroupPartitions) -> Fact,
) -> Vec<Fact> {
    let partitions: Vec<_> = partitions.collect();
    Vec::from_iter((!partitions.is_empty()).then(|| fact(GroupPartitions { group: group.to_owned(), partitions })))
}
