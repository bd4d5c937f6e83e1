//! KIP-848's ConsumerGroupHeartbeat, by which a member joins, subscribes, receives and revokes partitions, and leaves.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::groups::{GroupMember, GroupType};
use uuid::Builder;

use super::{GroupStateMachine, StepContext};
use crate::assign::{ASSIGNORS, compile};
use crate::{ConsumerHeartbeat, ConsumerHeartbeatResult, GroupError};

/// The member epoch with which a member joins.
const JOIN_EPOCH: i32 = 0;
/// The member epoch with which a static member leaves temporarily. It keeps this epoch while it is away.
const STATIC_LEAVE_EPOCH: i32 = -2;

/// The heartbeat interval of a member that waits for another to revoke a partition. It is short because nobody reads
/// that partition until this member's next heartbeat.
const WAITING_INTERVAL: Duration = Duration::from_millis(250);

impl GroupStateMachine {
    /// Updates the member from its heartbeat, moves it towards its target assignment, and tells it what it may own now.
    pub(super) fn consumer_heartbeat(
        &mut self,
        heartbeat: ConsumerHeartbeat,
        context: StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, GroupError> {
        heartbeat.validate()?;
        let (epoch, instance_id) =
            (heartbeat.identity.generation_or_member_epoch, heartbeat.identity.instance_id.as_deref());
        if epoch != JOIN_EPOCH && self.membership.metadata.group_type() == GroupType::Classic {
            return Err(GroupError::NoSuchGroup("there is no such group of the consumer protocol"));
        }
        let mut old = match epoch {
            JOIN_EPOCH => self.predecessor(&heartbeat)?,
            _ => Some(self.membership.identify(&heartbeat.identity.member_id, instance_id)?.clone()),
        };
        match &old {
            Some(old) if epoch < JOIN_EPOCH => return Ok(self.consumer_leave(old, epoch)),
            Some(old) if epoch > JOIN_EPOCH => heartbeat.check_epoch(old)?,
            _ => {}
        }
        if let Some(regex) = &heartbeat.regex
            && old.as_ref().is_none_or(|old| old.regex.as_ref() != Some(regex))
        {
            compile(regex)?;
        }
        self.check_capacity(&heartbeat.updated_member(old.as_deref()), old.as_deref())?;
        if !self.is_server_assigned() {
            self.upgrade(context.state)?;
            old = self.predecessor(&heartbeat)?;
        }
        let mut member = heartbeat.updated_member(old.as_deref());
        member.session_timeout_ms = self.options.session_timeout.as_millis() as u32;
        if member.id.is_empty() {
            member.id = Builder::from_random_bytes(context.random.to_be_bytes()).into_uuid().to_string();
        }
        let (before, mut after) = self.update_and_reconcile(member, heartbeat.owned.as_ref(), context.state);
        if epoch == JOIN_EPOCH {
            // A joining member starts again from the committed offsets, which a commit from before it was fenced must
            // not move.
            after.assigned.iter_mut().for_each(|assigned| assigned.since_epoch = after.epoch);
            self.put_member(after.clone());
        }
        // Each revocation gets a rebalance timeout of its own, and repeating the heartbeat does not extend it.
        if after.revoking.is_empty() || after.revoking != before.revoking {
            self.renew_session(&after).rebalance_deadline = None;
        }
        if !after.revoking.is_empty() {
            self.start_rebalance_timeout(&after);
        }
        let is_full_request =
            heartbeat.rebalance_timeout_ms.is_some() && heartbeat.owned.is_some() && heartbeat.has_subscription();
        let missed_a_response = epoch != before.epoch;
        let sends_assignment = is_full_request
            || epoch == JOIN_EPOCH
            || missed_a_response
            || !before.assigned_partitions().eq(after.assigned_partitions());
        let is_waiting = after.revoking.is_empty() && after.assigned.len() < after.target.len();
        Ok(ConsumerHeartbeatResult {
            member_id: after.id.clone(),
            epoch: after.epoch,
            interval: if is_waiting { WAITING_INTERVAL } else { self.options.heartbeat_interval() },
            assignment: sends_assignment.then(|| after.assigned_partitions().collect()),
        })
    }

    /// The member whose place a joining member takes: itself, if it has been fenced, or the last member with its
    /// instance id.
    fn predecessor(&self, heartbeat: &ConsumerHeartbeat) -> Result<Option<Arc<GroupMember>>, GroupError> {
        let same = self.membership.member(&heartbeat.identity.member_id);
        match heartbeat.identity.instance_id.as_ref().and_then(|instance_id| self.membership.instance(instance_id)) {
            Some(old) if old.id == heartbeat.identity.member_id => Ok(Some(old.clone())),
            Some(old) if same.is_none() && (old.epoch == STATIC_LEAVE_EPOCH || old.is_classic()) => {
                Ok(Some(old.clone()))
            }
            Some(old) => {
                Err(GroupError::UnreleasedInstance(old.instance_id.clone().unwrap_or_default(), old.id.clone()))
            }
            None => Ok(same.cloned()),
        }
    }

    /// Removes a member that leaves. A static member that leaves temporarily keeps its partitions until its session
    /// ends.
    fn consumer_leave(&mut self, member: &GroupMember, epoch: i32) -> ConsumerHeartbeatResult {
        if epoch == STATIC_LEAVE_EPOCH {
            self.renew_session(member).rebalance_deadline = None;
            self.put_member(GroupMember { epoch, revoking: Vec::new(), ..member.clone() });
        } else {
            self.remove_and_rebalance(&member.id);
        }
        ConsumerHeartbeatResult { member_id: member.id.clone(), epoch, ..ConsumerHeartbeatResult::default() }
    }
}

impl ConsumerHeartbeat {
    fn has_subscription(&self) -> bool {
        self.topics.is_some() || self.regex.is_some()
    }

    /// Checks that the heartbeat has the fields that its epoch calls for.
    fn validate(&self) -> Result<(), GroupError> {
        let is_blank = |text: &Option<String>| text.as_ref().is_some_and(|text| text.trim().is_empty());
        let reason = match self.identity.generation_or_member_epoch {
            _ if is_blank(&self.identity.instance_id) || is_blank(&self.rack_id) => {
                "an instance id or a rack id is empty"
            }
            epoch
                if self.identity.member_id.is_empty()
                    && !(self.may_lack_id && [JOIN_EPOCH, STATIC_LEAVE_EPOCH].contains(&epoch)) =>
            {
                "the member id is empty"
            }
            JOIN_EPOCH if self.rebalance_timeout_ms.is_none() => "a member that joins must give its rebalance timeout",
            JOIN_EPOCH if self.owned.as_ref().is_none_or(|owned| !owned.is_empty()) => {
                "a member that joins must say that it has no partitions"
            }
            JOIN_EPOCH if !self.has_subscription() => {
                "a member that joins must subscribe to topics or to an expression"
            }
            STATIC_LEAVE_EPOCH if self.identity.instance_id.is_none() => "only a static member can leave for a while",
            epoch if epoch < STATIC_LEAVE_EPOCH => "the member's epoch is below -2",
            _ => {
                let unknown = self.assignor.clone().filter(|name| !ASSIGNORS.contains(&name.as_str()));
                return unknown.map_or(Ok(()), |name| Err(GroupError::UnknownAssignor(name)));
            }
        };
        Err(GroupError::InvalidRequest(reason))
    }

    /// Fences a member whose epoch is not the one that the group has for it.
    fn check_epoch(&self, member: &GroupMember) -> Result<(), GroupError> {
        let is_assigned =
            |partition| member.assigned.binary_search_by_key(partition, |assigned| assigned.topic_partition).is_ok();
        // The previous epoch is accepted too, because the response that carried the new one may have been lost.
        let missed_a_response = self.identity.generation_or_member_epoch == member.previous_epoch
            && member.epoch != STATIC_LEAVE_EPOCH
            && self.owned.as_ref().is_some_and(|owned| owned.iter().all(is_assigned));
        match self.identity.generation_or_member_epoch == member.epoch || missed_a_response {
            _ if member.is_classic() => Err(GroupError::UnknownMember),
            true => Ok(()),
            false => Err(GroupError::FencedEpoch),
        }
    }

    /// Returns `old`, or a new member, with this heartbeat's fields applied.
    fn updated_member(&self, old: Option<&GroupMember>) -> GroupMember {
        let mut member = old.cloned().unwrap_or_default();
        if let Some(topics) = &self.topics {
            member.topics.clone_from(topics);
            member.topics.sort();
            member.topics.dedup();
        }
        if self.identity.generation_or_member_epoch == JOIN_EPOCH {
            // A joining member does not inherit its predecessor's subscription or preferences.
            (member.regex, member.assignor, member.rack_id) = (None, None, None);
            member.topics.retain(|_| self.topics.is_some());
        }
        GroupMember {
            id: self.identity.member_id.clone(),
            instance_id: self.identity.instance_id.clone().or(member.instance_id),
            client_id: self.client.client_id.clone(),
            client_host: self.client.client_host.clone(),
            login: self.client.login.clone(),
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
