//! Converts a running group from one protocol to the other, as Kafka's online migration does.
//!
//! The first KIP-848 member upgrades the group, and the coordinator computes its assignments from then on. Classic
//! members stay in the upgraded group: each sees its member epoch as the generation, and none is the leader. When only
//! classic members are left, the group is downgraded.

use std::sync::Arc;

use siltlog_metadata::groups::{AssignedPartition, CONSUMER, GroupMember, GroupState, GroupType};
use siltlog_metadata::{State, TopicIdPartition};

use super::GroupStateMachine;
use crate::embedded::{Assignment, Subscription, encode_assignment};
use crate::{GroupError, JoinGroupResult, SyncGroupResult};

impl GroupStateMachine {
    /// Converts a classic group to KIP-848's protocol. Fails unless its members are consumers whose subscriptions and
    /// assignments the coordinator can decode, with no user data in the assignments.
    pub(super) fn upgrade(&mut self, state: &State) -> Result<(), GroupError> {
        let is_convertible = |member: &Arc<GroupMember>| {
            Subscription::decode(&member.protocols[0].metadata, state).is_some()
                && Assignment::decode(&member.assignment, state).is_some_and(|assignment| !assignment.has_user_data)
        };
        let are_consumers = self.membership.is_empty() || self.membership.metadata.protocol_type == CONSUMER;
        if !(are_consumers && self.membership.members().all(is_convertible)) {
            let reason = "the group is of the classic protocol, and its members' assignor is not one that the server can replace";
            return Err(GroupError::NoSuchGroup(reason));
        }
        let epoch = self.membership.metadata.generation;
        for member in self.members() {
            self.complete_waiting_request(&member, Err(GroupError::Rebalancing));
            // A classic member knows its topics by name, and a name may have passed to another topic since it was
            // assigned.
            let partitions = Assignment::decode(&member.assignment, state).unwrap_or_default().partitions;
            let assigned_partition = |partition| {
                member.owned(partition).unwrap_or(AssignedPartition { topic_partition: partition, since_epoch: epoch })
            };
            let member = GroupMember {
                assigned: partitions.into_iter().map(assigned_partition).collect(),
                ..GroupMember::clone(&member)
            };
            // A cooperative member may not yet have heard that the last generation took some of its partitions away.
            let owned = Subscription::decode(&member.protocols[0].metadata, state).unwrap_or_default().owned;
            let revoked = owned.into_iter().filter(|partition| member.owned(*partition).is_none());
            let revoking =
                revoked.map(|partition| AssignedPartition { topic_partition: partition, since_epoch: epoch }).collect();
            let (target, assignment) = (member.assigned_partitions().collect(), Vec::new());
            self.put_member(GroupMember { epoch, previous_epoch: epoch, target, revoking, assignment, ..member });
        }
        let metadata = &mut self.membership.metadata;
        metadata.set_group_type(GroupType::Consumer);
        (metadata.protocol_type, metadata.leader) = (CONSUMER.into(), String::new());
        metadata.set_state(GroupState::Empty);
        // As in Kafka, a group's epoch is 1 before it has any assignment.
        metadata.generation = metadata.generation.max(1);
        (self.join_phase, self.needs_assignment) = (None, true);
        Ok(())
    }

    /// Converts the group back to the classic protocol, and starts a rebalance so that a leader assigns again.
    pub(super) fn downgrade(&mut self, state: &State) {
        for member in self.members() {
            let (assignment, target, revoking) = (encode_member_assignment(&member, state), Vec::new(), Vec::new());
            self.put_member(GroupMember { assignment, target, revoking, ..Arc::unwrap_or_clone(member) });
        }
        self.membership.metadata.set_group_type(GroupType::Classic);
        self.needs_assignment = false;
        self.membership.metadata.protocol = self.select_protocol();
        self.membership.metadata.set_state(GroupState::Stable);
        self.prepare_rebalance();
    }

    /// Handles a classic member's JoinGroup in an upgraded group. It acts as a KIP-848 heartbeat, so the response never
    /// waits.
    pub(super) fn join_upgraded_group(
        &mut self,
        member: GroupMember,
        owned: &[TopicIdPartition],
        state: &State,
    ) -> JoinGroupResult {
        let (_, member) = self.update_and_reconcile(member, Some(&owned.iter().copied().collect()), state);
        self.renew_session(&member).rebalance_deadline = None;
        self.start_rebalance_timeout(&member);
        JoinGroupResult {
            generation: member.epoch,
            protocol_type: CONSUMER.into(),
            protocol: member.protocols[0].name.clone(),
            member_id: member.id,
            ..JoinGroupResult::default()
        }
    }

    /// Handles a classic member's SyncGroup in an upgraded group.
    pub(super) fn sync_upgraded_group(&mut self, member: &GroupMember, state: &State) -> SyncGroupResult {
        self.renew_session(member).rebalance_deadline = None;
        let (protocol, assignment) = (member.protocols[0].name.clone(), encode_member_assignment(member, state));
        SyncGroupResult { protocol_type: CONSUMER.into(), protocol, assignment }
    }

    /// Whether a classic member of an upgraded group has to join again to move towards its target. An eager member
    /// revokes everything when it joins, so it is not asked to fetch new partitions until all that it lacks are free.
    pub(super) fn must_rejoin(&self, member: &GroupMember) -> bool {
        let (free, is_waiting) = self.missing_partitions(member);
        member.epoch != self.membership.metadata.generation
            || !member.revoking.is_empty()
            || !(free.is_empty() || is_waiting)
    }
}

/// The member's current partitions, encoded in the version of the embedded protocol that it speaks.
fn encode_member_assignment(member: &GroupMember, state: &State) -> Vec<u8> {
    let version =
        Subscription::decode(&member.protocols[0].metadata, state).map_or(0, |subscription| subscription.version);
    encode_assignment(version, &Vec::from_iter(member.assigned_partitions()), state)
}
