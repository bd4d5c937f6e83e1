//! KIP-848's reconciliation: the coordinator computes a target assignment, and moves each member towards it, one
//! heartbeat at a time.
//!
//! Invariant: a partition is assigned to a member only when no other member owns it or is still revoking it.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::Arc;

use siltlog_metadata::groups::{AssignedPartition, GroupMember};
use siltlog_metadata::{State, Topic, TopicIdPartition};
use siphasher::sip::SipHasher13;

use super::GroupStateMachine;
use crate::GroupError;
use crate::assign::{ASSIGNORS, GroupSpec};

impl GroupStateMachine {
    /// Adds or updates `member`, and moves it as far towards its target as it can go. Returns the member as it was
    /// before that move, and after. `owned` has the partitions that it reports as its own, if it reports any.
    pub(super) fn update_and_reconcile(
        &mut self,
        member: GroupMember,
        owned: Option<&BTreeSet<TopicIdPartition>>,
        state: &State,
    ) -> (Arc<GroupMember>, GroupMember) {
        let of_instance = || self.membership.instance(member.instance_id.as_ref()?);
        let old = self.membership.member(&member.id).or_else(of_instance).cloned();
        let subscription = |member: &GroupMember| {
            (member.topics.clone(), member.regex.clone(), member.assignor.clone(), member.login.clone())
        };
        self.needs_assignment |= old.as_ref().is_none_or(|old| subscription(old) != subscription(&member));
        if let Some(old) = old.filter(|old| old.id != member.id) {
            self.remove_member(&old.id, GroupError::FencedInstance);
        }
        let id = member.id.clone();
        self.renew_session(&member);
        self.put_member(member);
        self.update_target_assignment(state);
        let before = self.membership.member(&id).expect("it was put there").clone();
        let after = self.reconcile(GroupMember::clone(&before), owned, state);
        self.put_member(after.clone());
        (before, after)
    }

    /// Brings the target assignment up to date, or downgrades the group if only classic members are left.
    pub(super) fn reassign(&mut self, state: &State) {
        if !self.membership.is_empty() && self.membership.members().all(|member| member.is_classic()) {
            self.downgrade(state);
        } else {
            self.update_target_assignment(state);
        }
    }

    /// Starts a new group epoch with a new target assignment, if the members or their topics have changed.
    fn update_target_assignment(&mut self, state: &State) {
        if !self.needs_assignment && (self.subscriptions.is_current(state) || self.membership.is_empty()) {
            return;
        }
        let mut members = self.members();
        // Static members are ordered by instance id, since their ranges must not depend on the member ids that they
        // drew at their last start.
        members
            .sort_by(|a, b| (a.instance_id.is_none(), &a.instance_id).cmp(&(b.instance_id.is_none(), &b.instance_id)));
        let topics = self.subscriptions.resolve(&members, state);
        let mut hasher = SipHasher13::new();
        for topic in topics.keys().filter_map(|id| state.topic(*id)) {
            hasher.write(format!("{} {} {} ", topic.id, topic.name, topic.partition_count()).as_bytes());
        }
        if members.iter().any(|member| member.login.is_some() && member.regex.is_some()) {
            // A change of permissions can take a topic from one member and leave it to another.
            topics.values().for_each(|topic| hasher.write(format!("{:?}", topic.subscribers).as_bytes()));
        }
        if !std::mem::take(&mut self.needs_assignment) && hasher.finish() == self.membership.metadata.topics_hash {
            return;
        }
        let votes = |name: &&str| members.iter().filter(|member| member.assignor.as_deref() == Some(*name)).count();
        let assignor = ASSIGNORS.into_iter().rev().max_by_key(votes).expect("there are assignors");
        let metadata = &mut self.membership.metadata;
        metadata.generation = metadata.generation.checked_add(1).unwrap_or(1);
        (metadata.protocol, metadata.topics_hash) = (assignor.to_owned(), hasher.finish());
        let previous = members.iter().map(|member| &member.target[..]).collect();
        let targets = GroupSpec { topics, previous }.assign(assignor);
        for (member, target) in members.iter().zip(targets).filter(|(member, target)| member.target != *target) {
            self.put_member(GroupMember { target, ..GroupMember::clone(member) });
        }
    }

    /// Moves one member towards its target. It first revokes the partitions that are not in the target. Once it no
    /// longer owns those, it enters the group's epoch and gets the target's partitions that are free.
    fn reconcile(
        &self,
        mut member: GroupMember,
        owned: Option<&BTreeSet<TopicIdPartition>>,
        state: &State,
    ) -> GroupMember {
        let group_epoch = self.membership.metadata.generation;
        let still_owns_any = |partitions: &[AssignedPartition]| {
            partitions.iter().any(|assigned| owned.is_none_or(|owned| owned.contains(&assigned.topic_partition)))
        };
        if member.is_reconciled(group_epoch) {
            return member;
        }
        if still_owns_any(&member.revoking) {
            // Until the member has finished this revocation, only topics that it no longer subscribes to are added to
            // it.
            let is_dropped = |assigned: &mut AssignedPartition| {
                let is_named = |topic: &Topic| member.topics.iter().any(|name| **name == *topic.name);
                member.regex.is_none()
                    && state.topic(assigned.topic_partition.topic).is_some_and(|topic| !is_named(topic))
            };
            member.revoking.extend(member.assigned.extract_if(.., is_dropped));
            member.revoking.sort();
            return member;
        }
        let is_kept = |assigned: &AssignedPartition| member.target.binary_search(&assigned.topic_partition).is_ok();
        (member.assigned, member.revoking) = member.assigned.iter().partition(|assigned| is_kept(assigned));
        if still_owns_any(&member.revoking) {
            // The member stays in its epoch until it has revoked these partitions, so that its last commits for them
            // count.
            return member;
        }
        member.revoking.clear();
        if member.epoch != group_epoch {
            (member.previous_epoch, member.epoch) = (member.epoch, group_epoch);
        }
        let (free, _) = self.missing_partitions(&member);
        member.assigned.extend(
            free.into_iter()
                .map(|partition| AssignedPartition { topic_partition: partition, since_epoch: group_epoch }),
        );
        member.assigned.sort();
        member
    }

    /// Looks at the partitions of the member's target that it does not have yet. Returns those that are free, and
    /// whether another member still has any of the rest.
    pub(super) fn missing_partitions(&self, member: &GroupMember) -> (BTreeSet<TopicIdPartition>, bool) {
        let mut free: BTreeSet<TopicIdPartition> =
            member.target.iter().copied().filter(|partition| member.owned(*partition).is_none()).collect();
        let missing_count = free.len();
        for other in self.membership.members().take_while(|_| missing_count > 0).filter(|other| other.id != member.id) {
            other
                .assigned
                .iter()
                .chain(&other.revoking)
                .for_each(|assigned| _ = free.remove(&assigned.topic_partition));
        }
        let is_waiting = free.len() < missing_count;
        (free, is_waiting)
    }
}
