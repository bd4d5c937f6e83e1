//! From one protocol to the other while the group runs.
//!
//! The first member of KIP-848's protocol makes the server the assignor. The classic members stay on as its guests, with
//! their epochs for generations and no leader. When only guests are left, the group is classic again.

use std::sync::Arc;

use siltlog_metadata::State;
use siltlog_metadata::groups::{AssignedPartition, CONSUMER, GroupMember, GroupState, TopicIdPartition};

use super::Machine;
use crate::embedded::{Assignment, Subscription, encode_assignment};
use crate::{GroupError, Joined, Synced};

impl Machine {
    pub(super) fn upgrade(&mut self, state: &State) -> Result<(), GroupError> {
        let is_plain = |member: &Arc<GroupMember>| {
            Subscription::decode(&member.protocols[0].metadata, state).is_some()
                && Assignment::decode(&member.assignment, state).is_some_and(|assignment| !assignment.has_user_data)
        };
        let are_consumers = self.roster.is_empty() || self.roster.metadata.protocol_type == CONSUMER;
        if !(are_consumers && self.roster.members().all(is_plain)) {
            let why = "the group is of the classic protocol, and its members' assignor is not one that the server can replace";
            return Err(GroupError::NoSuchGroup(why));
        }
        let epoch = self.roster.metadata.generation;
        for member in self.members() {
            self.unpark(&member, Err(GroupError::Rebalancing));
            // It knows its topics by name, and a name may have passed to another topic since it was assigned.
            let parts = Assignment::decode(&member.assignment, state).unwrap_or_default().parts;
            let held = |part| member.holding(part).unwrap_or(AssignedPartition { part, since_epoch: epoch });
            let member = GroupMember { assigned: parts.into_iter().map(held).collect(), ..GroupMember::clone(&member) };
            // A cooperative member may not yet have heard of what the last generation took from it.
            let owned = Subscription::decode(&member.protocols[0].metadata, state).unwrap_or_default().owned;
            let taken = owned.into_iter().filter(|part| member.holding(*part).is_none());
            let revoking = taken.map(|part| AssignedPartition { part, since_epoch: epoch }).collect();
            let (target, assignment) = (member.parts().collect(), Vec::new());
            self.put(GroupMember { epoch, previous_epoch: epoch, target, revoking, assignment, ..member });
        }
        let charter = &mut self.roster.metadata;
        (charter.is_server_assigned, charter.protocol_type, charter.leader) = (true, CONSUMER.into(), String::new());
        charter.set_phase(GroupState::Empty);
        // As in Kafka, a group's epoch is 1 before it has any assignment.
        charter.generation = charter.generation.max(1);
        (self.gathering, self.is_outdated) = (None, true);
        Ok(())
    }

    pub(super) fn downgrade(&mut self, state: &State) {
        for member in self.members() {
            let (assignment, target, revoking) = (guest_assignment(&member, state), Vec::new(), Vec::new());
            self.put(GroupMember { assignment, target, revoking, ..Arc::unwrap_or_clone(member) });
        }
        (self.roster.metadata.is_server_assigned, self.is_outdated) = (false, false);
        self.roster.metadata.protocol = self.elect_protocol();
        self.roster.metadata.set_phase(GroupState::Stable);
        self.rebalance();
    }

    pub(super) fn join_as_guest(&mut self, member: GroupMember, owned: &[TopicIdPartition], state: &State) -> Joined {
        let (_, member) = self.take_part(member, Some(&owned.iter().copied().collect()), state);
        self.hear(&member).duty_until = None;
        self.give_duty(&member);
        Joined {
            generation: member.epoch,
            protocol_type: CONSUMER.into(),
            protocol: member.protocols[0].name.clone(),
            member_id: member.id,
            ..Joined::default()
        }
    }

    pub(super) fn sync_as_guest(&mut self, member: &GroupMember, state: &State) -> Synced {
        self.hear(member).duty_until = None;
        let (protocol, assignment) = (member.protocols[0].name.clone(), guest_assignment(member, state));
        Synced { protocol_type: CONSUMER.into(), protocol, assignment }
    }

    /// An eager guest gives up everything to join, so it is not asked to until all that it lacks is free.
    pub(super) fn must_rejoin(&self, member: &GroupMember) -> bool {
        let (free, is_waiting) = self.missing(member);
        member.epoch != self.roster.metadata.generation
            || !member.revoking.is_empty()
            || !(free.is_empty() || is_waiting)
    }
}

fn guest_assignment(member: &GroupMember, state: &State) -> Vec<u8> {
    let version =
        Subscription::decode(&member.protocols[0].metadata, state).map_or(0, |subscription| subscription.version);
    encode_assignment(version, &Vec::from_iter(member.parts()), state)
}
