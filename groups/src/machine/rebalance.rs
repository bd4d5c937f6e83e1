//! A classic rebalance: the group gathers until every member has joined again, and then begins a generation.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_metadata::groups::{GroupMember, GroupState};
use tokio::time::Instant;

use super::{Machine, Outcome};
use crate::{Answer, GroupError};

pub(super) struct Gathering {
    pub until: Instant,
    /// For a group that was empty, which cannot know whom to wait for: until when it may go on while it grows.
    open_until: Option<Instant>,
    pub has_grown: bool,
}

impl Machine {
    pub(super) fn rebalance(&mut self) {
        if self.gathering.is_some() {
            return;
        }
        for member in self.members() {
            self.unpark(&member, Err(GroupError::Rebalancing));
        }
        self.lives.values_mut().for_each(|life| life.duty_until = None);
        self.gather();
    }

    pub(super) fn gather(&mut self) {
        let timeout_ms = self.roster.members().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0);
        let last = self.now + Duration::from_millis(timeout_ms.into());
        let open_until = (self.roster.metadata.phase() == GroupState::Empty).then_some(last);
        let until = if open_until.is_some() { last.min(self.now + self.options.initial_delay) } else { last };
        self.gathering = Some(Gathering { until: self.wake_at(until), open_until, has_grown: false });
        self.roster.metadata.set_phase(GroupState::PreparingRebalance);
    }

    /// Answers the member's call, if it has one parked.
    pub(super) fn unpark(&mut self, member: &GroupMember, outcome: Outcome) {
        if let Some(ticket) = self.lives.get_mut(&member.id).and_then(|life| life.parked.take()) {
            self.answers.push((ticket, outcome));
            self.hear(member);
        }
    }

    pub(super) fn end_gathering_if_due(&mut self) {
        let Some(gathering) = &mut self.gathering else { return };
        let is_over = self.now >= gathering.until;
        match gathering.open_until {
            _ if self.roster.is_empty() => self.begin_generation(),
            Some(last) if is_over && self.now < last && std::mem::take(&mut gathering.has_grown) => {
                gathering.until = last.min(self.now + self.options.initial_delay);
                self.due_at = self.due_at.min(gathering.until);
            }
            _ if is_over => self.begin_generation(),
            None if self.expected.is_empty() && self.lives.values().all(|life| life.parked.is_some()) => {
                self.begin_generation()
            }
            _ => {}
        }
    }

    fn begin_generation(&mut self) {
        let (present, absent): (Vec<_>, Vec<_>) =
            self.members().into_iter().partition(|member| self.lives[&member.id].parked.is_some());
        // A static member keeps its place until its session ends.
        for member in absent.iter().filter(|member| member.instance_id.is_none()) {
            self.forget(&member.id, GroupError::UnknownMember);
        }
        if present.is_empty() && !self.roster.is_empty() {
            self.gather();
            // With a rebalance timeout of 0 it would be due again at once.
            self.gathering
                .iter_mut()
                .for_each(|gathering| gathering.until = gathering.until.max(self.now + super::TICK));
            return;
        }
        let protocol = self.elect_protocol();
        let charter = &mut self.roster.metadata;
        let leader = present.iter().find(|member| member.id == charter.leader).or(present.first());
        charter.leader = leader.map(|leader| leader.id.clone()).unwrap_or_default();
        (charter.generation, charter.protocol) = (charter.generation.checked_add(1).unwrap_or(1), protocol);
        charter.set_phase(if present.is_empty() { GroupState::Empty } else { GroupState::CompletingRebalance });
        self.gathering = None;
        for member in present {
            self.unpark(&member, Ok(Answer::Joined(self.joined(&member.id))));
            self.give_duty(&member);
        }
    }

    /// Of the protocols that all members have, the favourite of most.
    pub(super) fn elect_protocol(&self) -> String {
        let members = || self.roster.members();
        let offered = members().take(1).flat_map(|first| &first.protocols).map(|protocol| protocol.name.as_str());
        let common = offered.filter(|name| members().all(|member| member.metadata(name).is_some()));
        let mut votes: BTreeMap<&str, usize> = common.map(|name| (name, 0)).collect();
        for member in members() {
            if let Some(favourite) = member.protocols.iter().find(|protocol| votes.contains_key(&*protocol.name)) {
                *votes.entry(&favourite.name).or_default() += 1;
            }
        }
        // A tie must not upset a stable group.
        let winner = votes.into_iter().max_by_key(|(name, count)| (*count, *name == self.roster.metadata.protocol));
        winner.map(|(name, _)| name.to_owned()).unwrap_or_default()
    }
}
