//! Moves the groups on by a fact, and takes them to and from a checkpoint.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message;
use serde::Serialize;

use super::fact::{GroupPartitions, HoldChanged, MembershipChanged, OffsetsCommitted, OffsetsLost, Run};
use super::{Group, GroupMember, GroupMembership, GroupMetadata, Groups, LostOffsets, Position, TopicIdPartition};
use crate::apply::Stamp;
use crate::{Contradiction, NodeId, Slot, TopicId};

#[derive(Clone, PartialEq, Serialize, Message)]
pub(crate) struct StoredGroup {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    charter: GroupMetadata,
    #[prost(message, repeated, tag = "3")]
    members: Vec<GroupMember>,
    #[prost(int64, tag = "4")]
    changed_ms: i64,
    #[prost(int64, optional, tag = "5")]
    hold_ms: Option<i64>,
    #[prost(message, repeated, tag = "6")]
    positions: Vec<Position>,
    #[prost(message, optional, tag = "7")]
    moved_by: Option<NodeId>,
    #[prost(message, optional, tag = "8")]
    moved_in: Option<Slot>,
    #[prost(message, optional, tag = "9")]
    moved_before_in: Option<Slot>,
}

/// What a group takes in memory, beside its name, members and offsets.
const GROUP_BYTES: u64 = 1024;
const UNKNOWN_POSITION: Contradiction = Contradiction("it names an offset that a group does not have");

impl Groups {
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn change_roster(&mut self, changed: &MembershipChanged, stamp: Stamp) {
        let group = self.open(&changed.group, stamp.time_ms);
        let before = group.membership.size_bytes();
        (group.membership.metadata, group.changed_ms) = (changed.change.charter.clone(), stamp.time_ms);
        changed.change.gone.iter().for_each(|id| group.membership.remove(id));
        changed.change.members.iter().for_each(|member| group.membership.put(Arc::new(member.clone())));
        let after = group.membership.size_bytes();
        self.size_bytes = self.size_bytes + after - before;
    }

    pub fn commit(&mut self, committed: &OffsetsCommitted, stamp: Stamp) {
        let group = self.open(&committed.group, stamp.time_ms);
        if committed.coordinator.is_some() {
            if committed.coordinator != group.moved_by {
                group.moved_before_in = group.moved_in;
            }
            (group.moved_by, group.moved_in) = (committed.coordinator, Some(stamp.slot));
        }
        for offset in &committed.offsets {
            let old = self.by_name[&*committed.group].position(offset.part);
            let mut position = old.cloned().unwrap_or_default();
            if committed.coordinator.is_none() && committed.producer_id.is_none() {
                position.start_afresh();
            }
            position.advance(offset.clone(), committed.keep_ms, stamp.time_ms);
            self.put(&committed.group, position);
        }
        committed.awaited.iter().for_each(|end| self.put(&committed.group, Position::blank(end.part, end.offset)));
    }

    pub fn delete_offsets(&mut self, deleted: &GroupPartitions, stamp: Stamp) {
        self.open(&deleted.group, stamp.time_ms);
        deleted.parts.iter().for_each(|part| self.remove(&deleted.group, *part));
        self.tidy(deleted);
    }

    /// Takes the group out of those of these topics in which it has no offset or loss left.
    fn tidy(&mut self, changed: &GroupPartitions) {
        let Some(group) = self.by_name.get(&*changed.group).cloned() else { return };
        for topic in BTreeSet::from_iter(changed.parts.iter().map(|part| part.topic)) {
            if group.positions_in(topic).all(|position| position.offset().is_none() && position.lost_records == 0) {
                group.positions_in(topic).for_each(|position| self.remove(&changed.group, position.committed.part));
            }
        }
    }

    pub fn lose(&mut self, lost: &OffsetsLost, stamp: Stamp) -> Result<(), Contradiction> {
        for &Run { part, from_offset, until_offset, records } in &lost.runs {
            if self.by_name.get(&*lost.group).is_some_and(|group| group.position(part).is_none()) {
                self.put(&lost.group, Position::blank(part, from_offset));
            }
            let loss = LostOffsets { from_offset, until_offset, records, time_ms: stamp.time_ms };
            self.position_mut(&lost.group, part)?.lose(loss);
        }
        Ok(())
    }

    pub fn clear_losses(&mut self, cleared: &GroupPartitions) -> Result<(), Contradiction> {
        for part in &cleared.parts {
            self.position_mut(&cleared.group, *part)?.start_afresh();
        }
        self.tidy(cleared);
        Ok(())
    }

    pub fn change_hold(&mut self, changed: &HoldChanged, stamp: Stamp) {
        self.open(&changed.group, stamp.time_ms).hold_ms = changed.hold_ms;
    }

    pub fn delete(&mut self, name: &str) -> Result<(), Contradiction> {
        let group = self.by_name.get(name).cloned().ok_or(Contradiction("it deletes a group that does not exist"))?;
        group.positions.keys().for_each(|part| self.remove(name, *part));
        self.size_bytes -= GROUP_BYTES + name.len() as u64 + group.membership.size_bytes();
        self.by_name.remove(name);
        Ok(())
    }

    pub fn purge(&mut self, topic: TopicId) {
        let entries = self.by_topic.clone();
        for (_, name) in entries.range((topic, Arc::from(""))..).take_while(|entry| entry.0 == topic) {
            let group = self.by_name[name].clone();
            group.positions_in(topic).for_each(|position| self.remove(name, position.committed.part));
        }
    }

    pub fn clamp_times(&mut self, now_ms: i64) {
        for old in self.by_name.clone().values().filter(|group| group.times().any(|time_ms| time_ms > now_ms)) {
            self.open(&old.name, now_ms).changed_ms = old.changed_ms.min(now_ms);
            for position in old.positions().filter(|position| position.committed_ms > now_ms) {
                self.put(&old.name, position.redated(now_ms));
            }
        }
    }

    pub fn store(&self) -> Vec<StoredGroup> {
        let store = |group: &Arc<Group>| StoredGroup {
            name: group.name.to_string(),
            charter: group.membership.metadata.clone(),
            members: group.membership.members().map(|member| GroupMember::clone(member)).collect(),
            changed_ms: group.changed_ms,
            hold_ms: group.hold_ms,
            positions: group.positions().cloned().collect(),
            moved_by: group.moved_by,
            moved_in: group.moved_in,
            moved_before_in: group.moved_before_in,
        };
        self.by_name.values().map(store).collect()
    }

    pub fn restore(&mut self, stored: StoredGroup) {
        let group = self.open(&stored.name, stored.changed_ms);
        (group.hold_ms, group.moved_by, group.moved_in) = (stored.hold_ms, stored.moved_by, stored.moved_in);
        (group.moved_before_in, group.membership.metadata) = (stored.moved_before_in, stored.charter);
        stored.members.into_iter().for_each(|member| group.membership.put(Arc::new(member)));
        let roster_bytes = group.membership.size_bytes();
        self.size_bytes += roster_bytes;
        stored.positions.into_iter().for_each(|position| self.put(&stored.name, position));
    }

    /// Makes the group if it does not exist.
    pub fn open(&mut self, name: &str, time_ms: i64) -> &mut Group {
        if !self.by_name.contains_key(name) {
            let group = Group {
                name: name.into(),
                membership: GroupMembership::default(),
                changed_ms: time_ms,
                hold_ms: None,
                positions: Default::default(),
                moved_by: None,
                moved_in: None,
                moved_before_in: None,
            };
            self.size_bytes += GROUP_BYTES + name.len() as u64;
            self.by_name.insert(group.name.clone(), Arc::new(group));
        }
        Arc::make_mut(&mut self.by_name[name])
    }

    fn position_mut(&mut self, name: &str, part: TopicIdPartition) -> Result<&mut Position, Contradiction> {
        let group = Arc::make_mut(self.by_name.get_mut(name).ok_or(UNKNOWN_POSITION)?);
        group.positions.get_mut(&part).map(Arc::make_mut).ok_or(UNKNOWN_POSITION)
    }

    fn put(&mut self, name: &str, position: Position) {
        let (group, part) = (Arc::make_mut(&mut self.by_name[name]), position.committed.part);
        self.size_bytes += position.committed.size_bytes();
        match group.positions.insert(part, Arc::new(position)) {
            Some(old) => self.size_bytes -= old.committed.size_bytes(),
            None => drop(self.by_topic.insert((part.topic, group.name.clone()))),
        }
    }

    fn remove(&mut self, name: &str, part: TopicIdPartition) {
        let group = Arc::make_mut(&mut self.by_name[name]);
        self.size_bytes -= group.positions.remove(&part).map_or(0, |old| old.committed.size_bytes());
        if group.positions_in(part.topic).next().is_none() {
            self.by_topic.remove(&(part.topic, group.name.clone()));
        }
    }
}

impl Group {
    /// The times from which the group and its offsets expire.
    pub(crate) fn times(&self) -> impl Iterator<Item = i64> {
        self.positions().map(|position| position.committed_ms).chain([self.changed_ms])
    }
}
