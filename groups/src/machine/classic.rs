//! The classic protocol's calls: join, sync, heartbeat and leave.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::State;
use siltlog_metadata::groups::{AssignedPartition, CONSUMER, GroupMember, GroupState, MemberIdentity, Protocol};
use uuid::Builder;

use super::{MAX_ROSTER_BYTES, Machine, SESSION_TIMEOUTS, Ticket, Turn};
use crate::embedded::{Assignment, Subscription};
use crate::{Answer, GroupError, Join, Joined, Sync, Synced};

/// Of a client's or an instance's id, in a member's.
const MAX_PREFIX_BYTES: usize = 250;
const MAX_PROTOCOLS: usize = 100;

/// `None` if the call is parked.
type Parkable = Result<Option<Answer>, GroupError>;

impl Machine {
    pub(super) fn join(&mut self, ticket: Ticket, join: Join, turn: Turn<'_>) -> Parkable {
        let session_timeout = Duration::from_millis(join.session_timeout_ms.max(0) as u64);
        if !SESSION_TIMEOUTS.contains(&session_timeout) {
            return Err(GroupError::InvalidSessionTimeout);
        }
        if !self.admits(&join) {
            return Err(GroupError::InconsistentProtocol);
        }
        let is_invited = self.expected.contains_key(&join.member_id) && join.instance_id.is_none();
        let old = match (join.member_id.as_str(), join.instance_id.as_deref()) {
            ("", instance_id) => instance_id.and_then(|instance_id| self.roster.instance(instance_id)).cloned(),
            _ if is_invited => None,
            (id, instance_id) => Some(self.roster.identify(id, instance_id)?.clone()),
        };
        let prefix = join.instance_id.as_ref().unwrap_or(&join.origin.client_id);
        let suffix = Builder::from_random_bytes(turn.random.to_be_bytes()).into_uuid();
        let fresh_id = format!("{}-{suffix}", &prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)]);
        if join.member_id.is_empty() && join.instance_id.is_none() && join.takes_id_first {
            if self.roster.len() + self.expected.len() >= self.options.max_members {
                return Err(GroupError::GroupFull);
            }
            self.expected.insert(fresh_id.clone(), self.now + session_timeout);
            return Err(GroupError::MemberIdRequired(fresh_id));
        }

        let subscription = Subscription::decode(&join.protocols[0].metadata, turn.state);
        let subscription = subscription.filter(|_| join.protocol_type == CONSUMER);
        let base = old.as_deref().cloned().unwrap_or_default();
        let member = GroupMember {
            id: if join.member_id.is_empty() { fresh_id } else { join.member_id },
            instance_id: join.instance_id.or(base.instance_id),
            client_id: join.origin.client_id,
            client_host: join.origin.client_host,
            rack_id: subscription.as_ref().and_then(|subscription| subscription.rack_id.clone()),
            session_timeout_ms: join.session_timeout_ms as u32,
            rebalance_timeout_ms: u32::try_from(join.rebalance_timeout_ms).unwrap_or(join.session_timeout_ms as u32),
            topics: subscription.as_ref().map(|subscription| subscription.topics.clone()).unwrap_or_default(),
            regex: None,
            assignor: None,
            protocols: join.protocols,
            ..base
        };
        self.check_room(&member, old.as_deref())?;
        self.expected.remove(&member.id);
        if self.is_server_assigned() {
            let owned = subscription.ok_or(GroupError::InconsistentProtocol)?.owned;
            return Ok(Some(Answer::Joined(self.join_as_guest(member, &owned, turn.state))));
        }
        self.roster.metadata.is_server_assigned = false;
        self.roster.metadata.protocol_type = join.protocol_type;
        Ok(self.admit(ticket, member, old, join.can_skip_assignment).map(Answer::Joined))
    }

    /// Whether the joiner has a protocol that all the classic members have, itself included if it is one.
    fn admits(&self, join: &Join) -> bool {
        let classic = || self.roster.members().filter(|member| member.is_classic());
        let is_common = |one: &Protocol| classic().all(|member| member.metadata(&one.name).is_some());
        !join.protocol_type.is_empty()
            && (self.roster.is_empty() || self.roster.metadata.protocol_type == join.protocol_type)
            && join.protocols.len() <= MAX_PROTOCOLS
            && join.protocols.iter().any(is_common)
    }

    /// Answers at once if the present generation will do. Otherwise it parks the call, and the group rebalances.
    fn admit(
        &mut self,
        ticket: Ticket,
        member: GroupMember,
        old: Option<Arc<GroupMember>>,
        can_skip_assignment: bool,
    ) -> Option<Joined> {
        let (phase, old_leader) = (self.roster.phase(), self.roster.metadata.leader.clone());
        let is_leader = old.as_ref().is_some_and(|old| old.id == old_leader);
        let is_successor = old.as_ref().is_some_and(|old| old.id != member.id);
        let is_unchanged = old.as_ref().is_some_and(|old| old.protocols == member.protocols);
        let keeps_topics = old.as_ref().is_some_and(|old| old.topics == member.topics);
        match old {
            Some(old) if is_successor => self.forget(&old.id, GroupError::FencedInstance),
            Some(_) => {}
            None => self.gathering.iter_mut().for_each(|gathering| gathering.has_grown = true),
        }
        if is_leader {
            self.roster.metadata.leader = member.id.clone();
        }
        self.hear(&member);
        self.put(member.clone());
        match phase {
            GroupState::Stable
                if is_successor && keeps_topics && self.elect_protocol() == self.roster.metadata.protocol =>
            {
                let joined = self.joined(&member.id);
                return Some(match can_skip_assignment {
                    true => Joined { skips_assignment: is_leader, ..joined },
                    // It must not take itself for the leader, since what it assigned would go nowhere.
                    false => Joined { leader: old_leader, members: Vec::new(), ..joined },
                });
            }
            // It has missed its answer. A leader that joins a stable group wants to assign again.
            GroupState::CompletingRebalance if is_unchanged && !is_successor => return Some(self.joined(&member.id)),
            GroupState::Stable if is_unchanged && !is_successor && !is_leader => return Some(self.joined(&member.id)),
            _ => {}
        }
        self.rebalance();
        self.park(&member, ticket);
        None
    }

    fn park(&mut self, member: &GroupMember, ticket: Ticket) {
        let earlier = self.hear(member).parked.replace(ticket);
        self.answers.extend(earlier.map(|ticket| (ticket, Err(GroupError::Rebalancing))));
    }

    pub(super) fn joined(&self, id: &str) -> Joined {
        let charter = &self.roster.metadata;
        Joined {
            generation: charter.generation,
            protocol_type: charter.protocol_type.clone(),
            protocol: charter.protocol.clone(),
            leader: charter.leader.clone(),
            member_id: id.to_owned(),
            members: if charter.leader == id { self.members() } else { Vec::new() },
            skips_assignment: false,
        }
    }

    /// The classic member that `by` is, if it has the right generation.
    fn caller(&self, by: &MemberIdentity) -> Result<Arc<GroupMember>, GroupError> {
        let member = self.roster.identify(&by.member_id, by.instance_id.as_deref())?;
        let generation = if self.is_server_assigned() { member.epoch } else { self.roster.metadata.generation };
        match member.is_classic() {
            false => Err(GroupError::UnknownMember),
            true if by.generation != generation => Err(GroupError::IllegalGeneration),
            true => Ok(member.clone()),
        }
    }

    pub(super) fn sync(&mut self, ticket: Ticket, sync: Sync, state: &State) -> Parkable {
        let (member, charter) = (self.caller(&sync.by)?, &self.roster.metadata);
        let protocol = if self.is_server_assigned() { &member.protocols[0].name } else { &charter.protocol };
        let differs = |said: &Option<String>, truth: &String| said.as_ref().is_some_and(|said| said != truth);
        if differs(&sync.protocol_type, &charter.protocol_type) || differs(&sync.protocol, protocol) {
            return Err(GroupError::InconsistentProtocol);
        }
        if self.is_server_assigned() {
            // One that has partitions to give up must hear of that first.
            if member.epoch != charter.generation && member.revoking.is_empty() {
                return Err(GroupError::Rebalancing);
            }
            return Ok(Some(Answer::Synced(self.sync_as_guest(&member, state))));
        }
        let (phase, is_leader) = (charter.phase(), charter.leader == member.id);
        if phase == GroupState::PreparingRebalance {
            return Err(GroupError::Rebalancing);
        }
        let given_bytes: usize = sync.assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        if is_leader && phase != GroupState::Stable && self.unassigned_bytes() + given_bytes as u64 > MAX_ROSTER_BYTES {
            return Err(GroupError::GroupFull);
        }
        self.hear(&member).duty_until = None;
        if phase == GroupState::Stable {
            return Ok(Some(self.synced(&member)));
        }
        self.park(&member, ticket);
        if is_leader {
            self.distribute(sync.assignments.into_iter().collect(), state);
        }
        Ok(None)
    }

    fn unassigned_bytes(&self) -> u64 {
        self.roster.members().map(|member| member.size_bytes() - member.assignment.len() as u64).sum()
    }

    fn distribute(&mut self, mut assignments: BTreeMap<String, Vec<u8>>, state: &State) {
        self.roster.metadata.set_phase(GroupState::Stable);
        let (since_epoch, are_consumers) =
            (self.roster.metadata.generation, self.roster.metadata.protocol_type == CONSUMER);
        for member in self.members() {
            let assignment = assignments.remove(&member.id).unwrap_or_default();
            let parts = Assignment::decode(&assignment, state).filter(|_| are_consumers).unwrap_or_default().parts;
            let assigned = parts.into_iter().map(|part| AssignedPartition { part, since_epoch }).collect();
            let member = GroupMember { assignment, assigned, ..Arc::unwrap_or_clone(member) };
            self.unpark(&member, Ok(self.synced(&member)));
            self.put(member);
        }
    }

    fn synced(&self, member: &GroupMember) -> Answer {
        let (protocol_type, protocol) =
            (self.roster.metadata.protocol_type.clone(), self.roster.metadata.protocol.clone());
        Answer::Synced(Synced { protocol_type, protocol, assignment: member.assignment.clone() })
    }

    pub(super) fn heartbeat(&mut self, by: &MemberIdentity) -> Result<Answer, GroupError> {
        let member = self.caller(by)?;
        self.hear(&member);
        if self.is_server_assigned() && self.must_rejoin(&member) {
            self.give_duty(&member);
            return Err(GroupError::Rebalancing);
        }
        if self.gathering.is_some() { Err(GroupError::Rebalancing) } else { Ok(Answer::Alive) }
    }

    pub(super) fn leave(&mut self, leaver: &MemberIdentity) -> Result<(), GroupError> {
        if self.expected.remove(&leaver.member_id).is_some() {
            return Ok(());
        }
        let member = match (leaver.member_id.as_str(), leaver.instance_id.as_deref()) {
            ("", Some(instance_id)) => self.roster.instance(instance_id).ok_or(GroupError::UnknownMember)?,
            (id, instance_id) => self.roster.identify(id, instance_id)?,
        };
        self.expel(&member.id.clone());
        Ok(())
    }
}
