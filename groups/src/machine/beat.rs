//! KIP-848's heartbeat, by which a member joins, subscribes, takes and gives up partitions, and leaves.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::groups::GroupMember;
use uuid::Builder;

use super::{Machine, Turn};
use crate::assign::{ASSIGNORS, compile};
use crate::{ConsumerHeartbeat, ConsumerHeartbeatResult, GroupError};

const JOINS: i32 = 0;
/// Also the epoch of a static member while it is away.
const STEPS_OUT: i32 = -2;

/// For a member that waits for another to give up a partition, which lies unread until this one asks again.
const EAGER_INTERVAL: Duration = Duration::from_millis(250);

impl Machine {
    pub(super) fn beat(
        &mut self,
        beat: ConsumerHeartbeat,
        turn: Turn<'_>,
    ) -> Result<ConsumerHeartbeatResult, GroupError> {
        beat.check()?;
        let (epoch, instance_id) = (beat.by.generation, beat.by.instance_id.as_deref());
        if epoch != JOINS && !self.roster.metadata.is_server_assigned {
            return Err(GroupError::NoSuchGroup("there is no such group of the consumer protocol"));
        }
        let mut old = match epoch {
            JOINS => self.predecessor(&beat)?,
            _ => Some(self.roster.identify(&beat.by.member_id, instance_id)?.clone()),
        };
        match &old {
            Some(old) if epoch < JOINS => return Ok(self.depart(old, epoch)),
            Some(old) if epoch > JOINS => beat.check_epoch(old)?,
            _ => {}
        }
        if let Some(regex) = &beat.regex
            && old.as_ref().is_none_or(|old| old.regex.as_ref() != Some(regex))
        {
            compile(regex)?;
        }
        self.check_room(&beat.update(old.as_deref()), old.as_deref())?;
        if !self.is_server_assigned() {
            self.upgrade(turn.state)?;
            old = self.predecessor(&beat)?;
        }
        let mut member = beat.update(old.as_deref());
        member.session_timeout_ms = self.options.session_timeout.as_millis() as u32;
        if member.id.is_empty() {
            member.id = Builder::from_random_bytes(turn.random.to_be_bytes()).into_uuid().to_string();
        }
        let (before, mut after) = self.take_part(member, beat.owned.as_ref(), turn.state);
        if epoch == JOINS {
            // It starts again from the committed offsets, which a commit from before it was fenced must not move.
            after.assigned.iter_mut().for_each(|holding| holding.since_epoch = after.epoch);
            self.put(after.clone());
        }
        if after.revoking.is_empty() || after.revoking != before.revoking {
            self.hear(&after).duty_until = None;
        }
        if !after.revoking.is_empty() {
            self.give_duty(&after);
        }
        let is_full = beat.rebalance_timeout_ms.is_some() && beat.owned.is_some() && beat.subscribes();
        let has_missed_one = epoch != before.epoch;
        let is_news = is_full || epoch == JOINS || has_missed_one || !before.parts().eq(after.parts());
        let is_waiting = after.revoking.is_empty() && after.assigned.len() < after.target.len();
        Ok(ConsumerHeartbeatResult {
            member_id: after.id.clone(),
            epoch: after.epoch,
            interval: if is_waiting { EAGER_INTERVAL } else { self.options.heartbeat_interval() },
            assignment: is_news.then(|| after.parts().collect()),
        })
    }

    /// The member whose place a joiner takes: itself, if it has been fenced, or the last one of its instance.
    fn predecessor(&self, beat: &ConsumerHeartbeat) -> Result<Option<Arc<GroupMember>>, GroupError> {
        let same = self.roster.member(&beat.by.member_id);
        match beat.by.instance_id.as_ref().and_then(|instance_id| self.roster.instance(instance_id)) {
            Some(old) if old.id == beat.by.member_id => Ok(Some(old.clone())),
            Some(old) if same.is_none() && (old.epoch == STEPS_OUT || old.is_classic()) => Ok(Some(old.clone())),
            Some(old) => {
                Err(GroupError::UnreleasedInstance(old.instance_id.clone().unwrap_or_default(), old.id.clone()))
            }
            None => Ok(same.cloned()),
        }
    }

    fn depart(&mut self, member: &GroupMember, epoch: i32) -> ConsumerHeartbeatResult {
        if epoch == STEPS_OUT {
            self.hear(member).duty_until = None;
            self.put(GroupMember { epoch, revoking: Vec::new(), ..member.clone() });
        } else {
            self.expel(&member.id);
        }
        ConsumerHeartbeatResult { member_id: member.id.clone(), epoch, ..ConsumerHeartbeatResult::default() }
    }
}

impl ConsumerHeartbeat {
    fn subscribes(&self) -> bool {
        self.topics.is_some() || self.regex.is_some()
    }

    fn check(&self) -> Result<(), GroupError> {
        let is_blank = |text: &Option<String>| text.as_ref().is_some_and(|text| text.trim().is_empty());
        let why = match self.by.generation {
            _ if is_blank(&self.by.instance_id) || is_blank(&self.rack_id) => "an instance id or a rack id is empty",
            epoch if self.by.member_id.is_empty() && !(self.may_lack_id && [JOINS, STEPS_OUT].contains(&epoch)) => {
                "the member id is empty"
            }
            JOINS if self.rebalance_timeout_ms.is_none() => "a member that joins must give its rebalance timeout",
            JOINS if self.owned.as_ref().is_none_or(|owned| !owned.is_empty()) => {
                "a member that joins must say that it has no partitions"
            }
            JOINS if !self.subscribes() => "a member that joins must subscribe to topics or to an expression",
            STEPS_OUT if self.by.instance_id.is_none() => "only a static member can leave for a while",
            epoch if epoch < STEPS_OUT => "the member's epoch is below -2",
            _ => {
                let unknown = self.assignor.clone().filter(|name| !ASSIGNORS.contains(&name.as_str()));
                return unknown.map_or(Ok(()), |name| Err(GroupError::UnknownAssignor(name)));
            }
        };
        Err(GroupError::InvalidRequest(why))
    }

    fn check_epoch(&self, member: &GroupMember) -> Result<(), GroupError> {
        let is_assigned = |part| member.assigned.binary_search_by_key(part, |holding| holding.part).is_ok();
        // The answer that had its new epoch may have been lost.
        let has_missed_one = self.by.generation == member.previous_epoch
            && member.epoch != STEPS_OUT
            && self.owned.as_ref().is_some_and(|owned| owned.iter().all(is_assigned));
        match self.by.generation == member.epoch || has_missed_one {
            _ if member.is_classic() => Err(GroupError::UnknownMember),
            true => Ok(()),
            false => Err(GroupError::FencedEpoch),
        }
    }

    fn update(&self, old: Option<&GroupMember>) -> GroupMember {
        let mut member = old.cloned().unwrap_or_default();
        if let Some(topics) = &self.topics {
            member.topics.clone_from(topics);
            member.topics.sort();
            member.topics.dedup();
        }
        if self.by.generation == JOINS {
            // What a predecessor has asked for is no part of this member's wishes.
            (member.regex, member.assignor, member.rack_id) = (None, None, None);
            member.topics.retain(|_| self.topics.is_some());
        }
        GroupMember {
            id: self.by.member_id.clone(),
            instance_id: self.by.instance_id.clone().or(member.instance_id),
            client_id: self.origin.client_id.clone(),
            client_host: self.origin.client_host.clone(),
            login: self.origin.login.clone(),
            rack_id: self.rack_id.clone().or(member.rack_id),
            rebalance_timeout_ms: self.rebalance_timeout_ms.unwrap_or(member.rebalance_timeout_ms),
            regex: self.regex.clone().or(member.regex).filter(|regex| !regex.is_empty()),
            assignor: self.assignor.clone().or(member.assignor),
            protocols: Vec::new(),
            assignment: Vec::new(),
            ..member
        }
    }
}
