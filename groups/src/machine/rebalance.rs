//! The join phase of a classic rebalance: the group waits until every member has joined again, and then begins a
//! generation.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_metadata::groups::{GroupMember, GroupState};
use tokio::time::Instant;

use super::{GroupStateMachine, MemberResult};
use crate::{GroupError, MembershipResponse};

/// The timer of a group in `PreparingRebalance`, like Kafka's `DelayedJoin`.
pub(super) struct JoinPhase {
    /// When the phase ends, whoever has joined by then.
    pub deadline: Instant,
    /// A group that was empty cannot know whom to wait for. It waits for the initial delay, and again while members
    /// keep arriving, but no longer than this.
    initial_delay_limit: Option<Instant>,
    /// Whether a new member has joined since the initial delay last began.
    pub has_grown: bool,
}

impl GroupStateMachine {
    /// Starts a rebalance, unless one is in its join phase already. Members that wait in SyncGroup are told to join
    /// again.
    pub(super) fn prepare_rebalance(&mut self) {
        if self.join_phase.is_some() {
            return;
        }
        for member in self.members() {
            self.complete_waiting_request(&member, Err(GroupError::Rebalancing));
        }
        self.timers.values_mut().for_each(|timers| timers.rebalance_deadline = None);
        self.begin_join_phase();
    }

    /// Enters `PreparingRebalance`, for as long as the longest rebalance timeout among the members.
    pub(super) fn begin_join_phase(&mut self) {
        let timeout_ms = self.membership.members().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0);
        let limit = self.now + Duration::from_millis(timeout_ms.into());
        let initial_delay_limit = (self.membership.metadata.state() == GroupState::Empty).then_some(limit);
        let deadline = if initial_delay_limit.is_some() {
            limit.min(self.now + self.options.initial_rebalance_delay)
        } else {
            limit
        };
        self.join_phase =
            Some(JoinPhase { deadline: self.schedule_tick(deadline), initial_delay_limit, has_grown: false });
        self.membership.metadata.set_state(GroupState::PreparingRebalance);
    }

    /// Responds to the member's waiting request, if it has one.
    pub(super) fn complete_waiting_request(&mut self, member: &GroupMember, outcome: MemberResult) {
        if let Some(request_id) = self.timers.get_mut(&member.id).and_then(|timers| timers.waiting_request.take()) {
            self.responses.push((request_id, outcome));
            self.renew_session(member);
        }
    }

    /// Begins the next generation if every member has joined or the time is up. A group that was empty and is still
    /// growing waits for another initial delay instead.
    pub(super) fn try_complete_join_phase(&mut self) {
        let Some(join_phase) = &mut self.join_phase else { return };
        let is_over = self.now >= join_phase.deadline;
        match join_phase.initial_delay_limit {
            _ if self.membership.is_empty() => self.begin_generation(),
            Some(limit) if is_over && self.now < limit && std::mem::take(&mut join_phase.has_grown) => {
                join_phase.deadline = limit.min(self.now + self.options.initial_rebalance_delay);
                self.next_tick_at = self.next_tick_at.min(join_phase.deadline);
            }
            _ if is_over => self.begin_generation(),
            None if self.pending_members.is_empty()
                && self.timers.values().all(|timers| timers.waiting_request.is_some()) =>
            {
                self.begin_generation()
            }
            _ => {}
        }
    }

    /// Ends the join phase: removes the members that have not joined, chooses the protocol and the leader, and responds
    /// to every JoinGroup.
    fn begin_generation(&mut self) {
        let (present, absent): (Vec<_>, Vec<_>) =
            self.members().into_iter().partition(|member| self.timers[&member.id].waiting_request.is_some());
        // A static member keeps its place until its session ends.
        for member in absent.iter().filter(|member| member.instance_id.is_none()) {
            self.remove_member(&member.id, GroupError::UnknownMember);
        }
        // Only absent static members are left, so there is nobody to lead, and the group waits again.
        if present.is_empty() && !self.membership.is_empty() {
            self.begin_join_phase();
            // With a rebalance timeout of 0, the new join phase would be due again at once.
            self.join_phase
                .iter_mut()
                .for_each(|join_phase| join_phase.deadline = join_phase.deadline.max(self.now + super::TICK));
            return;
        }
        let protocol = self.select_protocol();
        let metadata = &mut self.membership.metadata;
        let leader = present.iter().find(|member| member.id == metadata.leader).or(present.first());
        metadata.leader = leader.map(|leader| leader.id.clone()).unwrap_or_default();
        (metadata.generation, metadata.protocol) = (metadata.generation.checked_add(1).unwrap_or(1), protocol);
        metadata.set_state(if present.is_empty() { GroupState::Empty } else { GroupState::CompletingRebalance });
        self.join_phase = None;
        for member in present {
            self.complete_waiting_request(&member, Ok(MembershipResponse::Joined(self.join_result(&member.id))));
            self.start_rebalance_timeout(&member);
        }
    }

    /// Chooses, among the protocols that all members support, the one that most of them prefer.
    pub(super) fn select_protocol(&self) -> String {
        let members = || self.membership.members();
        let offered = members().take(1).flat_map(|first| &first.protocols).map(|protocol| protocol.name.as_str());
        let common = offered.filter(|name| members().all(|member| member.metadata(name).is_some()));
        let mut votes: BTreeMap<&str, usize> = common.map(|name| (name, 0)).collect();
        for member in members() {
            if let Some(preferred) = member.protocols.iter().find(|protocol| votes.contains_key(&*protocol.name)) {
                *votes.entry(&preferred.name).or_default() += 1;
            }
        }
        // The current protocol wins a tie, so that a tie does not make a stable group rebalance.
        let winner = votes.into_iter().max_by_key(|(name, count)| (*count, *name == self.membership.metadata.protocol));
        winner.map(|(name, _)| name.to_owned()).unwrap_or_default()
    }
}
