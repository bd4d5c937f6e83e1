//! Applies the facts about groups, and takes the groups to and from a checkpoint.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{
    Group, GroupMember, GroupMembership, GroupPartitions, Groups, HoldChanged, LostOffsets, LostRange,
    MembershipChanged, OffsetsCommitted, OffsetsLost, Position, StoredGroup,
};
use crate::apply::CommitInfo;
use crate::{Contradiction, Offset, State, TopicId, TopicIdPartition};

/// About how much memory a group takes, without its name, members and offsets.
const GROUP_BYTES: u64 = 1024;
const UNKNOWN_POSITION: Contradiction = Contradiction("it names an offset that a group does not have");

pub(crate) fn apply_offsets_committed(state: &mut State, committed: &OffsetsCommitted, commit: CommitInfo) {
    state.groups.commit_offsets(committed, commit);
    let partitions = committed.offsets.iter().map(|offset| offset.topic_partition);
    state.transactions.supersede(&committed.group, partitions, committed.producer_id);
}

pub(crate) fn apply_offsets_deleted(state: &mut State, deleted: &GroupPartitions, commit: CommitInfo) {
    state.groups.delete_offsets(deleted, commit);
    state.transactions.supersede(&deleted.group, deleted.partitions.iter().copied(), None);
}

pub(crate) fn apply_deleted(state: &mut State, name: &str) -> Result<(), Contradiction> {
    state.groups.delete(name)?;
    state.transactions.delete_group(name);
    Ok(())
}

impl Groups {
    /// The number of groups, and the memory that they take.
    pub fn usage(&self) -> (usize, u64) {
        (self.by_name.len(), self.size_bytes)
    }

    pub fn change_membership(&mut self, changed: &MembershipChanged, commit: CommitInfo) {
        let group = self.get_or_create(&changed.group, commit.time_ms);
        let before = group.membership.size_bytes();
        (group.membership.metadata, group.changed_ms) = (changed.change.metadata.clone(), commit.time_ms);
        changed.change.removed.iter().for_each(|id| group.membership.remove(id));
        changed.change.members.iter().for_each(|member| group.membership.put(Arc::new(member.clone())));
        let after = group.membership.size_bytes();
        self.size_bytes = self.size_bytes + after - before;
    }

    fn commit_offsets(&mut self, committed: &OffsetsCommitted, commit: CommitInfo) {
        let group = self.get_or_create(&committed.group, commit.time_ms);
        if committed.coordinator.is_some() {
            if committed.coordinator != group.last_committer {
                group.other_committed_in = group.last_committed_in;
            }
            (group.last_committer, group.last_committed_in) = (committed.coordinator, Some(commit.slot));
        }
        for offset in &committed.offsets {
            let old = self.by_name[&*committed.group].position(offset.topic_partition);
            let mut position = old.cloned().unwrap_or_default();
            if committed.coordinator.is_none() && committed.producer_id.is_none() {
                position.clear_history();
            }
            position.advance(offset.clone(), committed.retention_ms, commit.time_ms);
            position.is_mirrored = committed.is_mirrored;
            self.put(&committed.group, position);
        }
        committed
            .awaited
            .iter()
            .for_each(|end| self.put(&committed.group, Position::uncommitted(end.topic_partition, end.offset())));
    }

    fn delete_offsets(&mut self, deleted: &GroupPartitions, commit: CommitInfo) {
        self.get_or_create(&deleted.group, commit.time_ms);
        deleted.partitions.iter().for_each(|topic_partition| self.remove(&deleted.group, *topic_partition));
        self.drop_unused_topics(deleted);
    }

    /// Removes the group's positions in each of these partitions' topics in which it has no offset and no loss left.
    fn drop_unused_topics(&mut self, changed: &GroupPartitions) {
        let Some(group) = self.by_name.get(&*changed.group).cloned() else { return };
        for topic in BTreeSet::from_iter(changed.partitions.iter().map(|topic_partition| topic_partition.topic)) {
            if group.positions_in(topic).all(|position| position.offset().is_none() && position.lost_records == 0) {
                group
                    .positions_in(topic)
                    .for_each(|position| self.remove(&changed.group, position.committed.topic_partition));
            }
        }
    }

    pub fn record_losses(&mut self, lost: &OffsetsLost, commit: CommitInfo) -> Result<(), Contradiction> {
        for &LostRange { topic_partition, from_offset, until_offset, records } in &lost.ranges {
            if self.by_name.get(&*lost.group).is_some_and(|group| group.position(topic_partition).is_none()) {
                self.put(&lost.group, Position::uncommitted(topic_partition, Offset(from_offset)));
            }
            let loss = LostOffsets { from_offset, until_offset, records, time_ms: commit.time_ms };
            self.position_mut(&lost.group, topic_partition)?.record_loss(loss);
        }
        Ok(())
    }

    pub fn clear_losses(&mut self, cleared: &GroupPartitions) -> Result<(), Contradiction> {
        for topic_partition in &cleared.partitions {
            self.position_mut(&cleared.group, *topic_partition)?.clear_history();
        }
        self.drop_unused_topics(cleared);
        Ok(())
    }

    pub fn change_hold(&mut self, changed: &HoldChanged, commit: CommitInfo) {
        self.get_or_create(&changed.group, commit.time_ms).hold_ms = changed.hold_ms;
    }

    fn delete(&mut self, name: &str) -> Result<(), Contradiction> {
        let group = self.by_name.get(name).cloned().ok_or(Contradiction("it deletes a group that does not exist"))?;
        group.positions.keys().for_each(|topic_partition| self.remove(name, *topic_partition));
        self.size_bytes -= GROUP_BYTES + name.len() as u64 + group.membership.size_bytes();
        self.by_name.remove(name);
        Ok(())
    }

    /// Removes every group's positions in a topic.
    pub(super) fn purge(&mut self, topic: TopicId) {
        let entries = self.by_topic.clone();
        for (_, name) in entries.range((topic, Arc::from(""))..).take_while(|entry| entry.0 == topic) {
            let group = self.by_name[name].clone();
            group.positions_in(topic).for_each(|position| self.remove(name, position.committed.topic_partition));
        }
    }

    pub(super) fn clamp_times(&mut self, now_ms: i64) {
        for old in self.by_name.clone().values().filter(|group| group.times().any(|time_ms| time_ms > now_ms)) {
            self.get_or_create(&old.name, now_ms).changed_ms = old.changed_ms.min(now_ms);
            for position in old.positions().filter(|position| position.committed_ms > now_ms) {
                self.put(&old.name, position.redated(now_ms));
            }
        }
    }

    pub(super) fn store(&self) -> Vec<StoredGroup> {
        let store = |group: &Arc<Group>| StoredGroup {
            name: group.name.to_string(),
            metadata: group.membership.metadata.clone(),
            members: group.membership.members().map(|member| GroupMember::clone(member)).collect(),
            changed_ms: group.changed_ms,
            hold_ms: group.hold_ms,
            positions: group.positions().cloned().collect(),
            last_committer: group.last_committer,
            last_committed_in: group.last_committed_in,
            other_committed_in: group.other_committed_in,
        };
        self.by_name.values().map(store).collect()
    }

    pub(super) fn restore(&mut self, stored: StoredGroup) {
        let group = self.get_or_create(&stored.name, stored.changed_ms);
        (group.hold_ms, group.last_committer, group.last_committed_in) =
            (stored.hold_ms, stored.last_committer, stored.last_committed_in);
        (group.other_committed_in, group.membership.metadata) = (stored.other_committed_in, stored.metadata);
        stored.members.into_iter().for_each(|member| group.membership.put(Arc::new(member)));
        let membership_bytes = group.membership.size_bytes();
        self.size_bytes += membership_bytes;
        stored.positions.into_iter().for_each(|position| self.put(&stored.name, position));
    }

    pub fn get_or_create(&mut self, name: &str, time_ms: i64) -> &mut Group {
        if !self.by_name.contains_key(name) {
            let group = Group {
                name: name.into(),
                membership: GroupMembership::default(),
                changed_ms: time_ms,
                hold_ms: None,
                positions: Default::default(),
                last_committer: None,
                last_committed_in: None,
                other_committed_in: None,
            };
            self.size_bytes += GROUP_BYTES + name.len() as u64;
            self.by_name.insert(group.name.clone(), Arc::new(group));
        }
        Arc::make_mut(&mut self.by_name[name])
    }

    fn position_mut(&mut self, name: &str, topic_partition: TopicIdPartition) -> Result<&mut Position, Contradiction> {
        let group = Arc::make_mut(self.by_name.get_mut(name).ok_or(UNKNOWN_POSITION)?);
        group.positions.get_mut(&topic_partition).map(Arc::make_mut).ok_or(UNKNOWN_POSITION)
    }

    fn put(&mut self, name: &str, position: Position) {
        let (group, topic_partition) = (Arc::make_mut(&mut self.by_name[name]), position.committed.topic_partition);
        self.size_bytes += position.committed.size_bytes();
        match group.positions.insert(topic_partition, Arc::new(position)) {
            Some(old) => self.size_bytes -= old.committed.size_bytes(),
            None => drop(self.by_topic.insert((topic_partition.topic, group.name.clone()))),
        }
    }

    fn remove(&mut self, name: &str, topic_partition: TopicIdPartition) {
        let group = Arc::make_mut(&mut self.by_name[name]);
        self.size_bytes -= group.positions.remove(&topic_partition).map_or(0, |old| old.committed.size_bytes());
        if group.positions_in(topic_partition.topic).next().is_none() {
            self.by_topic.remove(&(topic_partition.topic, group.name.clone()));
        }
    }
}

impl Group {
    /// The times from which the group and its offsets expire.
    pub(super) fn times(&self) -> impl Iterator<Item = i64> {
        self.positions().map(|position| position.committed_ms).chain([self.changed_ms])
    }
}
