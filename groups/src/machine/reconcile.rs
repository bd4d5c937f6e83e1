//! A group that the server assigns: it sets each member a target, and brings the member to it step by step.
//!
//! Invariant: a partition is assigned to a member only when no other has it or is still giving it up.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::Arc;

use siltlog_metadata::groups::{AssignedPartition, GroupMember, TopicIdPartition};
use siltlog_metadata::{State, Topic};
use siphasher::sip::SipHasher13;

use super::Machine;
use crate::GroupError;
use crate::assign::{ASSIGNORS, Problem};

impl Machine {
    /// Enrols or updates `member`, and moves it on as far as it can go. Returns it as it was before that move, and after.
    /// `owned` is what it says that it has, if it says.
    pub(super) fn take_part(
        &mut self,
        member: GroupMember,
        owned: Option<&BTreeSet<TopicIdPartition>>,
        state: &State,
    ) -> (Arc<GroupMember>, GroupMember) {
        let of_instance = || self.roster.instance(member.instance_id.as_ref()?);
        let old = self.roster.member(&member.id).or_else(of_instance).cloned();
        let wishes =
            |one: &GroupMember| (one.topics.clone(), one.regex.clone(), one.assignor.clone(), one.login.clone());
        self.is_outdated |= old.as_ref().is_none_or(|old| wishes(old) != wishes(&member));
        if let Some(old) = old.filter(|old| old.id != member.id) {
            self.forget(&old.id, GroupError::FencedInstance);
        }
        let id = member.id.clone();
        self.hear(&member);
        self.put(member);
        self.assign(state);
        let before = self.roster.member(&id).expect("it was put there").clone();
        let after = self.reconcile(GroupMember::clone(&before), owned, state);
        self.put(after.clone());
        (before, after)
    }

    pub(super) fn reassign(&mut self, state: &State) {
        if !self.roster.is_empty() && self.roster.members().all(|member| member.is_classic()) {
            self.downgrade(state);
        } else {
            self.assign(state);
        }
    }

    /// Begins a generation, with new targets, if the members or their topics have changed.
    fn assign(&mut self, state: &State) {
        if !self.is_outdated && (self.subscriptions.is_current(state) || self.roster.is_empty()) {
            return;
        }
        let mut members = self.members();
        // A static member's range must not depend on the id that it drew at its last start.
        members
            .sort_by(|a, b| (a.instance_id.is_none(), &a.instance_id).cmp(&(b.instance_id.is_none(), &b.instance_id)));
        let topics = self.subscriptions.resolve(&members, state);
        let mut hasher = SipHasher13::new();
        for topic in topics.keys().filter_map(|id| state.topic(*id)) {
            hasher.write(format!("{} {} {} ", topic.id, topic.name, topic.partition_count()).as_bytes());
        }
        if members.iter().any(|member| member.login.is_some() && member.regex.is_some()) {
            // A change of rights can take a topic from one member and leave it to another.
            topics.values().for_each(|wanted| hasher.write(format!("{:?}", wanted.subscribers).as_bytes()));
        }
        if !std::mem::take(&mut self.is_outdated) && hasher.finish() == self.roster.metadata.topics_hash {
            return;
        }
        let votes = |name: &&str| members.iter().filter(|member| member.assignor.as_deref() == Some(*name)).count();
        let assignor = ASSIGNORS.into_iter().rev().max_by_key(votes).expect("there are assignors");
        let charter = &mut self.roster.metadata;
        charter.generation = charter.generation.checked_add(1).unwrap_or(1);
        (charter.protocol, charter.topics_hash) = (assignor.to_owned(), hasher.finish());
        let previous = members.iter().map(|member| &member.target[..]).collect();
        let targets = Problem { topics, previous }.solve(assignor);
        for (member, target) in members.iter().zip(targets).filter(|(member, target)| member.target != *target) {
            self.put(GroupMember { target, ..GroupMember::clone(member) });
        }
    }

    fn reconcile(
        &self,
        mut member: GroupMember,
        owned: Option<&BTreeSet<TopicIdPartition>>,
        state: &State,
    ) -> GroupMember {
        let generation = self.roster.metadata.generation;
        let has_any = |holdings: &[AssignedPartition]| {
            holdings.iter().any(|one| owned.is_none_or(|owned| owned.contains(&one.part)))
        };
        if member.has_settled_in(generation) {
            return member;
        }
        if has_any(&member.revoking) {
            // Only a topic that it no longer subscribes to is taken from it before it has finished that.
            let is_dropped = |holding: &mut AssignedPartition| {
                let is_named = |topic: &Topic| member.topics.iter().any(|name| **name == *topic.name);
                member.regex.is_none() && state.topic(holding.part.topic).is_some_and(|topic| !is_named(topic))
            };
            member.revoking.extend(member.assigned.extract_if(.., is_dropped));
            member.revoking.sort();
            return member;
        }
        let is_kept = |holding: &AssignedPartition| member.target.binary_search(&holding.part).is_ok();
        (member.assigned, member.revoking) = member.assigned.iter().partition(|holding| is_kept(holding));
        if has_any(&member.revoking) {
            // It stays in its epoch until it has let go, so that its last commits for those partitions count.
            return member;
        }
        member.revoking.clear();
        if member.epoch != generation {
            (member.previous_epoch, member.epoch) = (member.epoch, generation);
        }
        let (free, _) = self.missing(&member);
        member.assigned.extend(free.into_iter().map(|part| AssignedPartition { part, since_epoch: generation }));
        member.assigned.sort();
        member
    }

    /// Of what the member lacks of its target: the partitions that are free, and whether another member has any.
    pub(super) fn missing(&self, member: &GroupMember) -> (BTreeSet<TopicIdPartition>, bool) {
        let mut free: BTreeSet<TopicIdPartition> =
            member.target.iter().copied().filter(|part| member.holding(*part).is_none()).collect();
        let wanted = free.len();
        for other in self.roster.members().take_while(|_| wanted > 0).filter(|other| other.id != member.id) {
            other.assigned.iter().chain(&other.revoking).for_each(|holding| _ = free.remove(&holding.part));
        }
        let is_waiting = free.len() < wanted;
        (free, is_waiting)
    }
}
