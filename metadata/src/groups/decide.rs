//! Judges what is asked about a group. This is where a zombie is fenced, be it a member or a coordinator.

use std::collections::BTreeMap;

use siltlog_guards::Guard;

use super::fact::{GroupPartitions, HoldChanged, MembershipChange, MembershipChanged, OffsetsCommitted, Run};
use super::request::{ClearLosses, GroupOperation, GroupRequest, MembershipUpdate, OffsetCommit, Reset};
use super::{
    Group, GroupMembership, GroupMetadata, GroupState, MAX_GROUPS, MAX_GROUPS_BYTES, MemberIdentity, OffsetAndMetadata,
    Position, TopicIdPartition,
};
use crate::fact::Fact;
use crate::{NodeId, Partition, Refusal, Slot, State};

/// How long a group with no members, offsets or hold is still listed.
const LINGER_MS: i64 = 10 * 60 * 1000;

impl State {
    pub(crate) fn group_effects(&self, request: &GroupRequest) -> Result<Vec<Fact>, Refusal> {
        let (name, group) = (&request.group, self.group(&request.group));
        let existing = group.ok_or(Refusal::NoSuchGroup);
        let hold = |hold_ms| {
            let is_news = existing?.hold_ms != hold_ms;
            Ok(Vec::from_iter(is_news.then(|| Fact::HoldChanged(HoldChanged { group: name.clone(), hold_ms }))))
        };
        match request.action.as_ref().ok_or(Refusal::OutcomeUnknown)? {
            GroupOperation::UpdateMembership(amendment) => self.amend(name, amendment),
            GroupOperation::Commit(commit) => self.commit_offsets(name, commit),
            GroupOperation::Reset(reset) => self.reset(name, reset),
            &GroupOperation::ClearLosses(ClearLosses { topic, partition }) => {
                let lossy = existing?.positions_in(topic).filter(|position| position.lost_records > 0).map(part);
                let parts = lossy.filter(|part| partition.is_none_or(|partition| partition == part.partition));
                Ok(about(name, parts, Fact::LossesCleared))
            }
            GroupOperation::DeleteOffsets(doomed) => {
                let group = existing?;
                let mut topics = doomed.parts.chunk_by(|a, b| a.topic == b.topic).map(|parts| parts[0].topic);
                if topics.any(|id| self.topic(id).is_some_and(|topic| group.membership.may_read(topic))) {
                    return Err(Refusal::GroupActive);
                }
                let parts = doomed
                    .parts
                    .iter()
                    .copied()
                    .filter(|part| group.position(*part).is_some() || self.is_unstable(name, *part));
                Ok(about(name, parts, Fact::OffsetsDeleted))
            }
            GroupOperation::Hold(hold_ms) => hold(Some(*hold_ms)),
            GroupOperation::Release(()) => hold(None),
            GroupOperation::Delete(evicts) if !existing?.membership.is_empty() && !evicts => Err(Refusal::GroupActive),
            GroupOperation::Delete(_) => Ok(vec![Fact::GroupDeleted(name.clone())]),
            GroupOperation::Expire(_) if self.has_staged_offsets(name) => Ok(Vec::new()),
            GroupOperation::Expire(now_ms) => Ok(group.map(|group| group.expire(*now_ms)).unwrap_or_default()),
        }
    }

    fn check_coordinator(&self, name: &str, node: NodeId) -> Result<(), Refusal> {
        self.coordinator(name).filter(|coordinator| coordinator.id == node).map(drop).ok_or(Refusal::NotCoordinator)
    }

    /// `growth` is what is added and what that replaces, in bytes.
    fn check_room(&self, name: &str, growth: impl Iterator<Item = (u64, u64)>) -> Result<(), Refusal> {
        let (added, freed) = growth.fold((0, 0), |sums, one| (sums.0 + one.0, sums.1 + one.1));
        let is_full = added > freed && self.groups.size_bytes + added - freed > MAX_GROUPS_BYTES;
        let is_one_too_many = self.group(name).is_none() && self.groups.by_name.len() >= MAX_GROUPS;
        if is_full || is_one_too_many { Err(Refusal::GroupsFull) } else { Ok(()) }
    }

    fn amend(&self, name: &str, amendment: &MembershipUpdate) -> Result<Vec<Fact>, Refusal> {
        let MembershipUpdate { coordinator, replaces, change } = amendment;
        let roster = self.group(name).map(|group| group.membership.clone()).unwrap_or_default();
        self.check_coordinator(name, *coordinator)?;
        if roster.metadata.stamp != *replaces {
            return Err(Refusal::Changed);
        }
        let size_of = |id: &str| roster.member(id).map_or(0, |member| member.size_bytes());
        let changed = change.members.iter().map(|member| (member.size_bytes(), size_of(&member.id)));
        self.check_room(name, changed.chain(change.gone.iter().map(|id| (0, size_of(id)))))?;
        Ok(vec![Fact::RosterChanged(MembershipChanged { group: name.to_owned(), change: change.clone() })])
    }

    fn commit_offsets(&self, name: &str, commit: &OffsetCommit) -> Result<Vec<Fact>, Refusal> {
        let OffsetCommit { coordinator, seen, ref by, keep_ms, now_ms, ref offsets } = *commit;
        let group = self.group(name);
        if Guard::FencesCoordinators.is_on() {
            self.check_coordinator(name, coordinator)?;
            // The role may have gone away and come back while this was on its way, and later offsets be in already.
            if group.and_then(|group| group.last_move_by_another(coordinator)) >= Some(seen) {
                return Err(Refusal::NotCoordinator);
            }
        }
        match group {
            Some(group) if Guard::FencesMembers.is_on() => group.membership.check_committer(by, offsets)?,
            None if by.generation >= 0 => return Err(Refusal::NoSuchGroup),
            _ => {}
        }
        let is_known = |offset: &OffsetAndMetadata| {
            // One that expires is written again in good time, or it would go while its consumer is alive.
            let is_recent = |old: &Position| keep_ms.is_none_or(|keep_ms| now_ms - old.committed_ms < keep_ms / 2);
            let old = group.and_then(|group| group.position(offset.part));
            old.is_some_and(|old| old.committed == *offset && old.keep_ms == keep_ms && is_recent(old))
                // It has to supersede what a transaction holds.
                && !self.is_unstable(name, offset.part)
        };
        let offsets: Vec<_> =
            self.latest(offsets).map(|(offset, _)| offset).filter(|one| !is_known(one)).cloned().collect();
        self.check_offsets_room(name, &offsets)?;
        let (group, coordinator) = (name.to_owned(), Some(coordinator));
        Ok(self.offset_facts(OffsetsCommitted { group, coordinator, keep_ms, offsets, ..OffsetsCommitted::default() }))
    }

    /// Judges offsets that a transaction is to commit. Returns the last for each partition that exists.
    pub(crate) fn check_staging(
        &self,
        name: &str,
        by: &MemberIdentity,
        offsets: &[OffsetAndMetadata],
    ) -> Result<Vec<OffsetAndMetadata>, Refusal> {
        // Older producers do not say whose offsets they are, and are fenced by their transactional id alone.
        let is_anonymous = by.generation < 0 && by.member_id.is_empty() && by.instance_id.is_none();
        match self.group(name) {
            Some(group) if !is_anonymous && Guard::FencesMembers.is_on() => {
                match group.membership.check_committer(by, offsets) {
                    // Whoever gets these partitions next waits for the transaction to end.
                    Err(Refusal::Rebalancing) => {}
                    verdict => verdict?,
                }
            }
            None if by.generation >= 0 => return Err(Refusal::NoSuchGroup),
            _ => {}
        }
        let offsets: Vec<_> = self.latest(offsets).map(|(offset, _)| offset.clone()).collect();
        self.check_offsets_room(name, &offsets).map(|()| offsets)
    }

    /// The facts of a consumer's offsets, with what they show it to have lost and to be waiting for.
    pub(crate) fn offset_facts(&self, committed: OffsetsCommitted) -> Vec<Fact> {
        let (name, group) = (&committed.group, self.group(&committed.group));
        let offsets: Vec<_> = self.latest(&committed.offsets).collect();
        let losses = offsets.iter().filter_map(|(offset, partition)| {
            // What lies between an earlier commit and the start is on record already.
            let old = group.and_then(|group| group.position(offset.part));
            let is_first = old.is_none_or(|old| old.offset().is_none() && old.losses.is_empty());
            let gone = offset.offset.max(partition.gaps_until())..partition.start_offset();
            let records = gone.end.saturating_sub(gone.start) as u64;
            let run = Run { part: offset.part, from_offset: gone.start, until_offset: gone.end, records };
            // A consumer that has read everything often stands before a marker.
            let is_news = gone.end.saturating_sub(gone.start) > i64::from(gone.start < partition.markers_until());
            (is_first && offset.offset >= 0 && is_news).then_some(run)
        });
        let losses = Fact::lost(name, losses.collect());
        let offsets: Vec<_> = offsets.into_iter().map(|(offset, _)| offset.clone()).collect();
        let awaited = group.map(|group| self.awaited(group, &offsets)).unwrap_or_default();
        let committed = (!offsets.is_empty()).then_some(OffsetsCommitted { offsets, awaited, ..committed });
        committed.map(Fact::OffsetsCommitted).into_iter().chain(losses).collect()
    }

    /// `offsets` are sorted.
    fn awaited(&self, group: &Group, offsets: &[OffsetAndMetadata]) -> Vec<OffsetAndMetadata> {
        let topics = offsets.chunk_by(|a, b| a.part.topic == b.part.topic).map(|offsets| offsets[0].part.topic);
        let begun = topics.filter(|topic| group.subscribes() && group.positions_in(*topic).next().is_none());
        let ends = begun.filter_map(|topic| self.any_topic(topic)).flat_map(|topic| {
            let filled = topic.partitions().filter(|(_, one)| one.start_offset() < one.end_offset());
            filled.map(|(partition, one)| {
                OffsetAndMetadata::bare(TopicIdPartition { topic: topic.id, partition }, one.end_offset())
            })
        });
        ends.filter(|end| offsets.binary_search_by_key(&end.part, |offset| offset.part).is_err()).collect()
    }

    fn reset(&self, name: &str, reset: &Reset) -> Result<Vec<Fact>, Refusal> {
        let eviction = match self.group(name).map(|group| &group.membership).filter(|roster| !roster.is_empty()) {
            Some(_) if !reset.evicts => return Err(Refusal::GroupActive),
            roster => roster.map(|roster| MembershipChanged { group: name.to_owned(), change: roster.eviction() }),
        };
        let within = |(offset, partition): (&OffsetAndMetadata, &Partition)| {
            OffsetAndMetadata::bare(offset.part, offset.offset.max(partition.start_offset()))
        };
        let offsets: Vec<_> = self.latest(&reset.offsets).map(within).collect();
        if offsets.is_empty() {
            return Err(Refusal::NoSuchTopic);
        }
        self.check_offsets_room(name, &offsets)?;
        let committed = OffsetsCommitted { group: name.to_owned(), offsets, ..OffsetsCommitted::default() };
        Ok(eviction.map(Fact::RosterChanged).into_iter().chain([Fact::OffsetsCommitted(committed)]).collect())
    }

    /// The last one for each partition that exists.
    fn latest<'a>(
        &'a self,
        offsets: &'a [OffsetAndMetadata],
    ) -> impl Iterator<Item = (&'a OffsetAndMetadata, &'a Partition)> {
        let latest = BTreeMap::from_iter(offsets.iter().map(|offset| (offset.part, offset)));
        latest.into_values().filter_map(|one| Some((one, self.any_partition(one.part.topic, one.part.partition)?)))
    }

    /// `offsets` are sorted.
    fn check_offsets_room(&self, name: &str, offsets: &[OffsetAndMetadata]) -> Result<(), Refusal> {
        if offsets.is_empty() {
            return Ok(());
        }
        let group = self.group(name);
        let awaited = group.map(|group| self.awaited(group, offsets)).unwrap_or_default();
        let size_of = |part| group.and_then(|group| group.position(part)).map_or(0, |old| old.committed.size_bytes());
        self.check_room(name, offsets.iter().chain(&awaited).map(|new| (new.size_bytes(), size_of(new.part))))
    }
}

impl GroupMembership {
    fn check_committer(&self, by: &MemberIdentity, offsets: &[OffsetAndMetadata]) -> Result<(), Refusal> {
        if by.generation < 0 && self.is_empty() {
            return Ok(());
        }
        let member = self.identify(&by.member_id, by.instance_id.as_deref())?;
        if self.metadata.is_server_assigned {
            // A member need not have heard of its newest epoch, if it has had these partitions since the one it names.
            let has_had = |offset: &OffsetAndMetadata| {
                member.holding(offset.part).is_some_and(|holding| holding.since_epoch <= by.generation)
            };
            match by.generation == member.epoch || (by.generation < member.epoch && offsets.iter().all(has_had)) {
                true => Ok(()),
                false if member.is_classic() => Err(Refusal::IllegalGeneration),
                false => Err(Refusal::StaleMemberEpoch),
            }
        } else if by.generation != self.metadata.generation {
            Err(Refusal::IllegalGeneration)
        } else if self.metadata.phase() == GroupState::CompletingRebalance {
            Err(Refusal::Rebalancing)
        } else {
            Ok(())
        }
    }

    fn eviction(&self) -> MembershipChange {
        let charter = GroupMetadata {
            stamp: self.metadata.stamp.wrapping_add(1),
            is_server_assigned: self.metadata.is_server_assigned,
            generation: self.metadata.generation.saturating_add(1),
            protocol_type: self.metadata.protocol_type.clone(),
            ..GroupMetadata::default()
        };
        MembershipChange {
            charter,
            members: Vec::new(),
            gone: self.members().map(|member| member.id.clone()).collect(),
        }
    }
}

impl Group {
    fn last_move_by_another(&self, coordinator: NodeId) -> Option<Slot> {
        if self.moved_by == Some(coordinator) { self.moved_before_in } else { self.moved_in }
    }

    fn expire(&self, now_ms: i64) -> Vec<Fact> {
        if !self.membership.is_empty() || self.hold_ms.is_some() {
            return Vec::new();
        }
        if self.positions.is_empty() && now_ms - self.changed_ms >= LINGER_MS {
            return vec![Fact::GroupDeleted(self.name.to_string())];
        }
        let has_run_out = |position: &&Position| {
            let unused_ms = now_ms - position.committed_ms.max(self.changed_ms);
            position.lost_records == 0 && position.keep_ms.is_some_and(|keep_ms| unused_ms >= keep_ms)
        };
        about(&self.name, self.positions().filter(has_run_out).map(part), Fact::OffsetsDeleted)
    }
}

fn part(position: &Position) -> TopicIdPartition {
    position.committed.part
}

/// One fact, unless there are no `parts`.
fn about(group: &str, parts: impl Iterator<Item = TopicIdPartition>, fact: fn(GroupPartitions) -> Fact) -> Vec<Fact> {
    let parts: Vec<_> = parts.collect();
    Vec::from_iter((!parts.is_empty()).then(|| fact(GroupPartitions { group: group.to_owned(), parts })))
}
