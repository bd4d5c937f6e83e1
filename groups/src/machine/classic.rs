//! The classic protocol's requests: JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::State;
use siltlog_metadata::groups::{
    AssignedPartition, CONSUMER, GroupMember, GroupState, GroupType, MemberIdentity, Protocol,
};
use uuid::Builder;

use super::{GroupStateMachine, MAX_MEMBERSHIP_BYTES, RequestId, SESSION_TIMEOUTS, StepContext};
use crate::embedded::{Assignment, Subscription};
use crate::{GroupError, JoinGroup, JoinGroupResult, MembershipResponse, SyncGroup, SyncGroupResult};

/// The most bytes of a client id or an instance id that go into a generated member id.
const MAX_PREFIX_BYTES: usize = 250;
const MAX_PROTOCOLS: usize = 100;

/// The result of a request that may have to wait for other members. `Ok(None)` means that its response is delayed.
type MaybeDelayed = Result<Option<MembershipResponse>, GroupError>;

impl GroupStateMachine {
    /// Handles JoinGroup: works out which member is joining, and adds it to the group or updates it.
    pub(super) fn join(&mut self, request_id: RequestId, join: JoinGroup, context: StepContext<'_>) -> MaybeDelayed {
        let session_timeout = Duration::from_millis(join.session_timeout_ms.max(0) as u64);
        if !SESSION_TIMEOUTS.contains(&session_timeout) {
            return Err(GroupError::InvalidSessionTimeout);
        }
        if !self.supports_protocols(&join) {
            return Err(GroupError::InconsistentProtocol);
        }
        let is_pending = self.pending_members.contains_key(&join.member_id) && join.instance_id.is_none();
        // `old` is the member whose place this join takes: itself, or the last member with its instance id.
        let old = match (join.member_id.as_str(), join.instance_id.as_deref()) {
            ("", instance_id) => instance_id.and_then(|instance_id| self.membership.instance(instance_id)).cloned(),
            _ if is_pending => None,
            (id, instance_id) => Some(self.membership.identify(id, instance_id)?.clone()),
        };
        let prefix = join.instance_id.as_ref().unwrap_or(&join.client.client_id);
        let suffix = Builder::from_random_bytes(context.random.to_be_bytes()).into_uuid();
        let new_id = format!("{}-{suffix}", &prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)]);
        if join.member_id.is_empty() && join.instance_id.is_none() && join.requires_known_member_id {
            if self.membership.len() + self.pending_members.len() >= self.options.max_members {
                return Err(GroupError::GroupFull);
            }
            self.pending_members.insert(new_id.clone(), self.now + session_timeout);
            return Err(GroupError::MemberIdRequired(new_id));
        }

        let subscription = Subscription::decode(&join.protocols[0].metadata, context.state);
        let subscription = subscription.filter(|_| join.protocol_type == CONSUMER);
        let base = old.as_deref().cloned().unwrap_or_default();
        let member = GroupMember {
            id: if join.member_id.is_empty() { new_id } else { join.member_id },
            instance_id: join.instance_id.or(base.instance_id),
            client_id: join.client.client_id,
            client_host: join.client.client_host,
            rack_id: subscription.as_ref().and_then(|subscription| subscription.rack_id.clone()),
            session_timeout_ms: join.session_timeout_ms as u32,
            rebalance_timeout_ms: u32::try_from(join.rebalance_timeout_ms).unwrap_or(join.session_timeout_ms as u32),
            topics: subscription.as_ref().map(|subscription| subscription.topics.clone()).unwrap_or_default(),
            regex: None,
            assignor: None,
            protocols: join.protocols,
            ..base
        };
        self.check_capacity(&member, old.as_deref())?;
        self.pending_members.remove(&member.id);
        if self.is_server_assigned() {
            let owned = subscription.ok_or(GroupError::InconsistentProtocol)?.owned;
            return Ok(Some(MembershipResponse::Joined(self.join_upgraded_group(member, &owned, context.state))));
        }
        self.membership.metadata.set_group_type(GroupType::Classic);
        self.membership.metadata.protocol_type = join.protocol_type;
        Ok(self.join_classic_group(request_id, member, old, join.can_skip_assignment).map(MembershipResponse::Joined))
    }

    /// Whether the joining member offers a protocol that all classic members support. If it is a member already, its
    /// earlier protocols count too.
    fn supports_protocols(&self, join: &JoinGroup) -> bool {
        let classic = || self.membership.members().filter(|member| member.is_classic());
        let is_common = |protocol: &Protocol| classic().all(|member| member.metadata(&protocol.name).is_some());
        !join.protocol_type.is_empty()
            && (self.membership.is_empty() || self.membership.metadata.protocol_type == join.protocol_type)
            && join.protocols.len() <= MAX_PROTOCOLS
            && join.protocols.iter().any(is_common)
    }

    /// Puts a joining member into a classic group, in the place of `old`. Returns its response if the current
    /// generation still holds. Otherwise the group rebalances, and the response is delayed until the join phase ends.
    fn join_classic_group(
        &mut self,
        request_id: RequestId,
        member: GroupMember,
        old: Option<Arc<GroupMember>>,
        can_skip_assignment: bool,
    ) -> Option<JoinGroupResult> {
        let (group_state, old_leader) = (self.membership.state(), self.membership.metadata.leader.clone());
        let is_leader = old.as_ref().is_some_and(|old| old.id == old_leader);
        let replaces_static_member = old.as_ref().is_some_and(|old| old.id != member.id);
        let is_unchanged = old.as_ref().is_some_and(|old| old.protocols == member.protocols);
        let keeps_topics = old.as_ref().is_some_and(|old| old.topics == member.topics);
        match old {
            Some(old) if replaces_static_member => self.remove_member(&old.id, GroupError::FencedInstance),
            Some(_) => {}
            None => self.join_phase.iter_mut().for_each(|join_phase| join_phase.has_grown = true),
        }
        if is_leader {
            self.membership.metadata.leader = member.id.clone();
        }
        self.renew_session(&member);
        self.put_member(member.clone());
        match group_state {
            // A static member that has restarted gets its assignment back without a rebalance.
            GroupState::Stable
                if replaces_static_member
                    && keeps_topics
                    && self.select_protocol() == self.membership.metadata.protocol =>
            {
                let joined = self.join_result(&member.id);
                return Some(match can_skip_assignment {
                    true => JoinGroupResult { skips_assignment: is_leader, ..joined },
                    // The member must not take itself for the leader, since the assignment that it computed would be
                    // ignored.
                    false => JoinGroupResult { leader: old_leader, members: Vec::new(), ..joined },
                });
            }
            // A member that joins again unchanged has missed its response. The exception is the leader of a stable
            // group, which joins in order to assign again.
            GroupState::CompletingRebalance if is_unchanged && !replaces_static_member => {
                return Some(self.join_result(&member.id));
            }
            GroupState::Stable if is_unchanged && !replaces_static_member && !is_leader => {
                return Some(self.join_result(&member.id));
            }
            _ => {}
        }
        self.prepare_rebalance();
        self.delay_response(&member, request_id);
        None
    }

    /// Leaves the member's request waiting. If it had an earlier one waiting, that one is told to join again.
    fn delay_response(&mut self, member: &GroupMember, request_id: RequestId) {
        let earlier = self.renew_session(member).waiting_request.replace(request_id);
        self.responses.extend(earlier.map(|request_id| (request_id, Err(GroupError::Rebalancing))));
    }

    /// The JoinGroup response of the member `id` in the current generation.
    pub(super) fn join_result(&self, id: &str) -> JoinGroupResult {
        let metadata = &self.membership.metadata;
        JoinGroupResult {
            generation: metadata.generation,
            protocol_type: metadata.protocol_type.clone(),
            protocol: metadata.protocol.clone(),
            leader: metadata.leader.clone(),
            member_id: id.to_owned(),
            members: if metadata.leader == id { self.members() } else { Vec::new() },
            skips_assignment: false,
        }
    }

    /// Finds the classic member that sent a request, and checks its generation.
    fn validate_member(&self, identity: &MemberIdentity) -> Result<Arc<GroupMember>, GroupError> {
        let member = self.membership.identify(&identity.member_id, identity.instance_id.as_deref())?;
        let generation = if self.is_server_assigned() { member.epoch } else { self.membership.metadata.generation };
        match member.is_classic() {
            false => Err(GroupError::UnknownMember),
            true if identity.generation_or_member_epoch != generation => Err(GroupError::IllegalGeneration),
            true => Ok(member.clone()),
        }
    }

    /// Handles SyncGroup. A follower's response is delayed until the leader has sent the assignment.
    pub(super) fn sync(&mut self, request_id: RequestId, sync: SyncGroup, state: &State) -> MaybeDelayed {
        let (member, metadata) = (self.validate_member(&sync.identity)?, &self.membership.metadata);
        let protocol = if self.is_server_assigned() { &member.protocols[0].name } else { &metadata.protocol };
        let differs = |sent: &Option<String>, actual: &String| sent.as_ref().is_some_and(|sent| sent != actual);
        if differs(&sync.protocol_type, &metadata.protocol_type) || differs(&sync.protocol, protocol) {
            return Err(GroupError::InconsistentProtocol);
        }
        if self.is_server_assigned() {
            // A member that is behind the group's epoch must join again. One that has partitions to revoke first needs
            // this response, which tells it so.
            if member.epoch != metadata.generation && member.revoking.is_empty() {
                return Err(GroupError::Rebalancing);
            }
            return Ok(Some(MembershipResponse::Synced(self.sync_upgraded_group(&member, state))));
        }
        let (group_state, is_leader) = (metadata.state(), metadata.leader == member.id);
        if group_state == GroupState::PreparingRebalance {
            return Err(GroupError::Rebalancing);
        }
        let given_bytes: usize = sync.assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        if is_leader
            && group_state != GroupState::Stable
            && self.size_without_assignments() + given_bytes as u64 > MAX_MEMBERSHIP_BYTES
        {
            return Err(GroupError::GroupFull);
        }
        self.renew_session(&member).rebalance_deadline = None;
        if group_state == GroupState::Stable {
            return Ok(Some(self.sync_response(&member)));
        }
        self.delay_response(&member, request_id);
        if is_leader {
            self.apply_leader_assignment(sync.assignments.into_iter().collect(), state);
        }
        Ok(None)
    }

    /// The size of the membership without its assignments, which the leader's are about to replace.
    fn size_without_assignments(&self) -> u64 {
        self.membership.members().map(|member| member.size_bytes() - member.assignment.len() as u64).sum()
    }

    /// Stores the leader's assignment, responds to every waiting SyncGroup, and makes the group stable.
    fn apply_leader_assignment(&mut self, mut assignments: BTreeMap<String, Vec<u8>>, state: &State) {
        self.membership.metadata.set_state(GroupState::Stable);
        let (since_epoch, are_consumers) =
            (self.membership.metadata.generation, self.membership.metadata.protocol_type == CONSUMER);
        for member in self.members() {
            let assignment = assignments.remove(&member.id).unwrap_or_default();
            let partitions =
                Assignment::decode(&assignment, state).filter(|_| are_consumers).unwrap_or_default().partitions;
            let assigned = partitions
                .into_iter()
                .map(|partition| AssignedPartition { topic_partition: partition, since_epoch })
                .collect();
            let member = GroupMember { assignment, assigned, ..Arc::unwrap_or_clone(member) };
            self.complete_waiting_request(&member, Ok(self.sync_response(&member)));
            self.put_member(member);
        }
    }

    fn sync_response(&self, member: &GroupMember) -> MembershipResponse {
        let (protocol_type, protocol) =
            (self.membership.metadata.protocol_type.clone(), self.membership.metadata.protocol.clone());
        MembershipResponse::Synced(SyncGroupResult { protocol_type, protocol, assignment: member.assignment.clone() })
    }

    /// Handles Heartbeat. [`GroupError::Rebalancing`] is how a member learns that it must join again.
    pub(super) fn heartbeat(&mut self, identity: &MemberIdentity) -> Result<MembershipResponse, GroupError> {
        let member = self.validate_member(identity)?;
        self.renew_session(&member);
        if self.is_server_assigned() && self.must_rejoin(&member) {
            self.start_rebalance_timeout(&member);
            return Err(GroupError::Rebalancing);
        }
        if self.join_phase.is_some() { Err(GroupError::Rebalancing) } else { Ok(MembershipResponse::Heartbeat) }
    }

    /// Handles LeaveGroup for one member.
    pub(super) fn leave(&mut self, identity: &MemberIdentity) -> Result<(), GroupError> {
        if self.pending_members.remove(&identity.member_id).is_some() {
            return Ok(());
        }
        let member = match (identity.member_id.as_str(), identity.instance_id.as_deref()) {
            ("", Some(instance_id)) => self.membership.instance(instance_id).ok_or(GroupError::UnknownMember)?,
            (id, instance_id) => self.membership.identify(id, instance_id)?,
        };
        self.remove_and_rebalance(&member.id.clone());
        Ok(())
    }
}
