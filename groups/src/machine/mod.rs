//! One group's state machine. It does no I/O: requests and the time go in, and responses and membership changes come
//! out.
//!
//! This file has the state and the timers. The other files add each protocol's requests.

mod classic;
mod consumer_heartbeat;
mod migration;
mod rebalance;
mod reconcile;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::State;
use siltlog_metadata::groups::{GroupMember, GroupMembership, GroupMetadata, GroupState, GroupType, MembershipChange};
use tokio::time::Instant;

use self::rebalance::JoinPhase;
use crate::assign::Subscriptions;
use crate::{GroupError, GroupOptions, MembershipRequest, MembershipResponse};

/// One group's membership, with the timers and waiting requests that only its coordinator knows.
pub(crate) struct GroupStateMachine {
    options: GroupOptions,
    /// The membership as the machine has decided it, which may be ahead of the chain's.
    membership: GroupMembership,
    /// The group metadata as it was when the changes were last taken.
    taken_metadata: GroupMetadata,
    /// The ids of the members that have been added, updated or removed since then.
    changed_members: BTreeSet<String>,
    /// The timers of each member, by member id.
    timers: BTreeMap<String, MemberTimers>,
    /// The ids that new members have been given and have not yet joined with, and when each expires.
    pending_members: BTreeMap<String, Instant>,
    /// Present while a classic group is in `PreparingRebalance`.
    join_phase: Option<JoinPhase>,
    subscriptions: Subscriptions,
    /// Whether a member has joined, left or changed its subscription since the target assignment was last computed.
    needs_assignment: bool,
    /// The responses that are ready, and have not been taken yet.
    responses: Vec<(RequestId, MemberResult)>,
    /// The time of the current step, or else of the last.
    now: Instant,
    next_tick_at: Instant,
}

/// The deadlines at which a member is removed from its group.
struct MemberTimers {
    session_deadline: Instant,
    /// When the member's rebalance timeout ends, if the group is waiting for it to join, to sync or to revoke
    /// partitions.
    rebalance_deadline: Option<Instant>,
    /// The member's JoinGroup or SyncGroup whose response is delayed. The member does not time out while it waits.
    waiting_request: Option<RequestId>,
}

/// Matches a response to its request.
pub(crate) type RequestId = u64;
/// The response to a member's request, or the error that it gets instead.
pub(crate) type MemberResult = Result<MembershipResponse, GroupError>;

/// What the machine needs from outside at each step.
#[derive(Clone, Copy)]
pub(crate) struct StepContext<'a> {
    pub now: Instant,
    pub state: &'a State,
    pub random: u128,
}

/// The default limit on a group's members.
pub const MAX_MEMBERS: usize = 10_000;
/// The limit on the size of a group's members, with their subscriptions and assignments.
pub(crate) const MAX_MEMBERSHIP_BYTES: u64 = 64 << 20;
/// Kafka's `group.min.session.timeout.ms` and `group.max.session.timeout.ms`.
pub const SESSION_TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(6)..=Duration::from_secs(30 * 60);
/// The longest time between ticks. A tick that is overdue by more than this shows that the process was paused.
pub(crate) const TICK: Duration = Duration::from_secs(1);

impl GroupStateMachine {
    /// Carries on from the membership that the chain has. Every member's timers start afresh.
    pub fn new(membership: GroupMembership, options: GroupOptions, now: Instant) -> Self {
        let mut machine = Self {
            options,
            taken_metadata: membership.metadata.clone(),
            membership: membership.clone(),
            changed_members: BTreeSet::new(),
            timers: BTreeMap::new(),
            pending_members: BTreeMap::new(),
            join_phase: None,
            subscriptions: Subscriptions::default(),
            needs_assignment: false,
            responses: Vec::new(),
            now,
            next_tick_at: now + TICK,
        };
        let group_state = membership.state();
        for member in membership.members() {
            machine.renew_session(member);
            if !member.revoking.is_empty() || group_state == GroupState::CompletingRebalance {
                machine.start_rebalance_timeout(member);
            }
        }
        if group_state == GroupState::PreparingRebalance {
            machine.begin_join_phase();
        }
        machine
    }

    /// Handles one request. Its response is among [`Self::take_responses`] now or after a later step.
    pub fn handle(&mut self, request_id: RequestId, request: MembershipRequest, context: StepContext<'_>) {
        if context.now >= self.next_tick_at {
            self.tick(context);
        }
        self.now = context.now;
        let response = match request {
            MembershipRequest::Join(join) => self.join(request_id, join, context),
            MembershipRequest::Sync(sync) => self.sync(request_id, sync, context.state),
            MembershipRequest::Heartbeat(identity) => self.heartbeat(&identity).map(Some),
            MembershipRequest::KeepAlive(id) => {
                self.membership.member(&id).cloned().inspect(|member| _ = self.renew_session(member));
                Ok(Some(MembershipResponse::Heartbeat))
            }
            MembershipRequest::Leave(identities) => {
                Ok(Some(MembershipResponse::Left(identities.iter().map(|identity| self.leave(identity)).collect())))
            }
            MembershipRequest::ConsumerHeartbeat(heartbeat) => self
                .consumer_heartbeat(heartbeat, context)
                .map(|result| Some(MembershipResponse::ConsumerHeartbeat(result))),
        };
        self.responses.extend(response.transpose().map(|outcome| (request_id, outcome)));
        self.advance(context.state);
    }

    /// When [`Self::tick`] is next needed.
    pub fn next_tick_at(&self) -> Instant {
        self.next_tick_at
    }

    /// Removes the members that have timed out, and ends a join phase whose time is up.
    pub fn tick(&mut self, context: StepContext<'_>) {
        let overdue_by = context.now.saturating_duration_since(self.next_tick_at);
        if overdue_by > TICK {
            self.postpone_deadlines(overdue_by);
        }
        let now = context.now;
        (self.now, self.next_tick_at) = (now, now + TICK);
        self.pending_members.retain(|_, deadline| *deadline > now);
        let has_expired = |timers: &MemberTimers| timers.deadline().is_some_and(|deadline| deadline <= now);
        let expired = self.timers.iter().filter(|(_, timers)| has_expired(timers)).map(|(id, _)| id.clone());
        for id in Vec::from_iter(expired) {
            tracing::info!("{id:?} has timed out, and is no longer a member of its group");
            self.remove_and_rebalance(&id);
        }
        self.advance(context.state);
        let join_deadline = self.join_phase.as_ref().map(|join_phase| join_phase.deadline);
        let deadlines =
            self.timers.values().filter_map(MemberTimers::deadline).chain(self.pending_members.values().copied());
        self.next_tick_at = deadlines.chain(join_deadline).fold(self.next_tick_at, Instant::min);
    }

    /// Moves every deadline on by the time since the last step, so that this time counts against no member.
    pub fn suspend_timers(&mut self, now: Instant) {
        let pause = now.saturating_duration_since(self.now);
        self.postpone_deadlines(pause);
        (self.now, self.next_tick_at) = (now, self.next_tick_at + pause);
    }

    /// Postpones every deadline, since members must not time out over a pause in which the coordinator was not
    /// listening.
    fn postpone_deadlines(&mut self, pause: Duration) {
        let timers = self
            .timers
            .values_mut()
            .flat_map(|timers| timers.rebalance_deadline.iter_mut().chain([&mut timers.session_deadline]));
        let join_phase = self.join_phase.iter_mut().map(|join_phase| &mut join_phase.deadline);
        timers.chain(self.pending_members.values_mut()).chain(join_phase).for_each(|deadline| *deadline += pause);
    }

    pub fn take_responses(&mut self) -> Vec<(RequestId, MemberResult)> {
        std::mem::take(&mut self.responses)
    }

    /// Whether the membership has changed since [`Self::take_changes`] was last called.
    pub fn has_changes(&self) -> bool {
        self.has_metadata_changes() || !self.changed_members.is_empty()
    }

    /// Whether the group's own metadata has changed, which is worth a commit even if no response waits for one.
    pub fn has_metadata_changes(&self) -> bool {
        self.membership.metadata != self.taken_metadata
    }

    /// The stamp of the changes that were last taken. A stamp identifies one version of the membership.
    pub fn stamp(&self) -> u64 {
        self.taken_metadata.stamp
    }

    /// Returns what has changed since the last call, as the version with this `stamp`.
    pub fn take_changes(&mut self, stamp: u64) -> MembershipChange {
        self.membership.metadata.stamp = stamp;
        self.taken_metadata = self.membership.metadata.clone();
        let mut change = MembershipChange { metadata: self.taken_metadata.clone(), ..MembershipChange::default() };
        for id in std::mem::take(&mut self.changed_members) {
            match self.membership.member(&id) {
                Some(member) => change.members.push(GroupMember::clone(member)),
                None => change.removed.push(id),
            }
        }
        change
    }

    /// How many new members have been given an id, and have not yet joined with it.
    pub fn pending_member_count(&self) -> usize {
        self.pending_members.len()
    }

    /// Whether nothing would be lost by dropping the machine.
    pub fn is_idle(&self) -> bool {
        self.is_empty() && self.pending_members.is_empty()
    }

    /// Whether the group has no members, and no changes that have yet to be taken for submission.
    pub fn is_empty(&self) -> bool {
        self.membership.is_empty() && !self.has_changes()
    }

    /// Does what the last request or tick has made possible: computes a new target assignment, or ends the join phase.
    fn advance(&mut self, state: &State) {
        if self.membership.metadata.group_type() == GroupType::Consumer {
            self.reassign(state);
        } else {
            self.try_complete_join_phase();
        }
    }

    /// Whether the group runs KIP-848's protocol. An empty group is open to either.
    fn is_server_assigned(&self) -> bool {
        self.membership.metadata.group_type() == GroupType::Consumer && !self.membership.is_empty()
    }

    /// A copy of the list of members, so that the caller can change them as it goes through it.
    fn members(&self) -> Vec<Arc<GroupMember>> {
        self.membership.members().cloned().collect()
    }

    /// Checks that the group stays within its limits if `member` takes the place of `old`.
    fn check_capacity(&self, member: &GroupMember, old: Option<&GroupMember>) -> Result<(), GroupError> {
        let size_bytes = self.membership.size_bytes() + member.size_bytes() - old.map_or(0, GroupMember::size_bytes);
        let is_full = old.is_none() && self.membership.len() >= self.options.max_members;
        let grows = size_bytes > self.membership.size_bytes();
        if is_full || (grows && size_bytes > MAX_MEMBERSHIP_BYTES) { Err(GroupError::GroupFull) } else { Ok(()) }
    }

    /// Adds or updates a member, and records the change if there is one.
    fn put_member(&mut self, member: GroupMember) {
        if self.membership.member(&member.id).is_none_or(|old| **old != member) {
            self.changed_members.insert(member.id.clone());
            self.membership.put(Arc::new(member));
        }
    }

    /// Restarts the member's session timeout, and returns its timers.
    fn renew_session(&mut self, member: &GroupMember) -> &mut MemberTimers {
        let session_deadline = self.now + Duration::from_millis(member.session_timeout_ms.into());
        let timers = self.timers.entry(member.id.clone()).or_insert(MemberTimers {
            session_deadline,
            rebalance_deadline: None,
            waiting_request: None,
        });
        timers.session_deadline = session_deadline;
        timers
    }

    /// Starts the member's rebalance timeout, unless it is running already. It also restarts the session timeout.
    fn start_rebalance_timeout(&mut self, member: &GroupMember) {
        let deadline = self.schedule_tick(self.now + Duration::from_millis(member.rebalance_timeout_ms.into()));
        self.renew_session(member).rebalance_deadline.get_or_insert(deadline);
    }

    /// Makes sure that a tick comes no later than `deadline`, and returns that deadline.
    fn schedule_tick(&mut self, deadline: Instant) -> Instant {
        self.next_tick_at = self.next_tick_at.min(deadline);
        deadline
    }

    /// Removes a member, and fails its waiting request with `error`. Reassigning its partitions is left to the caller.
    fn remove_member(&mut self, id: &str, error: GroupError) {
        if let Some(request_id) = self.timers.remove(id).and_then(|timers| timers.waiting_request) {
            self.responses.push((request_id, Err(error)));
        }
        self.membership.remove(id);
        self.changed_members.insert(id.to_owned());
    }

    /// Removes a member, and has its partitions reassigned.
    fn remove_and_rebalance(&mut self, id: &str) {
        self.remove_member(id, GroupError::UnknownMember);
        if self.membership.metadata.group_type() == GroupType::Consumer {
            self.needs_assignment = true;
        } else {
            self.prepare_rebalance();
        }
    }
}

impl MemberTimers {
    /// When the member times out, or `None` while it waits for a response.
    fn deadline(&self) -> Option<Instant> {
        self.waiting_request
            .is_none()
            .then(|| self.rebalance_deadline.into_iter().fold(self.session_deadline, Instant::min))
    }
}
