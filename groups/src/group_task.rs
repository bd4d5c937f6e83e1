//! The task that drives one group's state machine. It feeds the machine requests and ticks, and submits its changes.
//! One update is in flight at a time, and the changes that are made meanwhile share the next.
//!
//! Errors and classic heartbeats are answered without waiting for an update. Every other response waits until all the
//! changes so far are in the chain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use siltlog_metadata::groups::{GroupMembership, GroupOperation, MembershipUpdate};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::coordinator::CoordinatorShared;
use crate::error::require_accepted;
use crate::machine::{GroupStateMachine, MemberResult, RequestId, StepContext, TICK};
use crate::{GroupError, MembershipRequest, MembershipResponse};

/// A group task's queue of requests. It holds one entry for each connection that is waiting, so the listener's limit on
/// connections bounds it.
pub(crate) type RequestReceiver = mpsc::UnboundedReceiver<(MembershipRequest, Reply)>;
/// The coordinator's end of that queue. Dropping it stops the task.
pub(crate) type RequestSender = mpsc::UnboundedSender<(MembershipRequest, Reply)>;
/// Carries a response back to the connection that waits for it.
type Reply = oneshot::Sender<MemberResult>;

/// One group's state machine, and the responses that wait for its changes to be committed.
struct GroupTask<'a> {
    shared: &'a CoordinatorShared,
    group: &'a str,
    machine: GroupStateMachine,
    last_request_id: RequestId,
    /// The reply channel of each request that has had no response yet.
    replies: BTreeMap<RequestId, Reply>,
    /// The submission of membership changes that is in flight.
    update_in_flight: Option<BoxFuture<'static, Result<(), GroupError>>>,
    /// The responses that wait for the update in flight.
    awaiting_commit: Vec<(RequestId, MemberResult)>,
    /// The responses that wait for the commit after that.
    awaiting_next_commit: Vec<(RequestId, MemberResult)>,
    /// When the commit in flight starts to count as stalled. From then on the machine's timers are suspended, so that
    /// members which wait for the commit do not time out.
    stalled_at: Option<Instant>,
    /// This group's share of [`CoordinatorShared::pending_member_bytes`].
    pending_member_bytes: usize,
}

/// While the pending members of all groups take this much memory, new members are refused.
const MAX_PENDING_MEMBER_BYTES: usize = 64 << 20;
/// What a pending member is charged, on top of its group's name. It may be all that keeps a whole group task alive.
const PENDING_MEMBER_BYTES: usize = 4 << 10;

/// Serves a group until it has no members, or `requests` is closed because the group has moved to another node.
/// Whenever the machine and the chain may have diverged, it fails the waiting requests and starts again from the chain.
pub(crate) async fn run(shared: Arc<CoordinatorShared>, group: Arc<str>, mut requests: RequestReceiver) {
    loop {
        let head = match shared.manifest.sync().await {
            Ok(head) if shared.coordinates(&head, &group) => head,
            other => {
                let error = other.map_or_else(GroupError::from, |_| GroupError::NotCoordinator);
                requests.close();
                while let Ok((_, reply)) = requests.try_recv() {
                    let _ = reply.send(Err(error.clone()));
                }
                return;
            }
        };
        let membership = head.group(&group).map(|group| group.membership.clone()).unwrap_or_default();
        drop(head);
        let mut task = GroupTask {
            shared: &shared,
            group: &group,
            machine: GroupStateMachine::new(membership, shared.options, Instant::now()),
            last_request_id: 0,
            replies: BTreeMap::new(),
            update_in_flight: None,
            awaiting_commit: Vec::new(),
            awaiting_next_commit: Vec::new(),
            stalled_at: None,
            pending_member_bytes: 0,
        };
        let Err(error) = task.serve(&mut requests).await else { return };
        if error == GroupError::StoreFull {
            tracing::warn!("group {group:?} cannot change: {error}");
        }
        std::mem::take(&mut task.replies).into_values().for_each(|reply| _ = reply.send(Err(error.clone())));
    }
}

impl Drop for GroupTask<'_> {
    fn drop(&mut self) {
        self.account_for_pending_members(0);
    }
}

impl GroupTask<'_> {
    /// The task's event loop. An error means that the machine's membership may no longer be the chain's.
    async fn serve(&mut self, requests: &mut RequestReceiver) -> Result<(), GroupError> {
        loop {
            let request = tokio::select! {
                biased;
                Some(committed) = OptionFuture::from(self.update_in_flight.as_mut()) => {
                    self.update_in_flight = None;
                    committed?;
                    std::mem::take(&mut self.awaiting_commit).into_iter().for_each(|response| self.send(response));
                    None
                }
                request = requests.recv() => match request {
                    Some(request) => Some(request),
                    None => return Ok(()),
                },
                () = sleep_until(self.machine.next_tick_at()) => None,
            };
            let is_tick = request.is_none() && Instant::now() >= self.machine.next_tick_at();
            self.step(request)?;
            self.dispatch_responses();
            // The task ends only at a tick, so that a series of requests for an empty group does not start a task, and
            // read the bucket, for each.
            if is_tick
                && self.machine.is_idle()
                && self.update_in_flight.is_none()
                && self.shared.try_remove_task(self.group, requests)
            {
                return Ok(());
            }
        }
    }

    /// Gives the machine a request, or else a tick if one is due.
    fn step(&mut self, request: Option<(MembershipRequest, Reply)>) -> Result<(), GroupError> {
        let state = self.shared.manifest.snapshot();
        // Another stamp means that an operator, or an earlier coordinator whose commit was late, has changed the
        // membership.
        let stamp = state.group(self.group).map_or(0, |group| group.membership.metadata.stamp);
        if self.update_in_flight.is_none() && stamp != self.machine.stamp() {
            // If an empty group has merely been deleted, the next client must not be sent off to look for its
            // coordinator.
            if stamp != 0 || !self.machine.is_empty() {
                return Err(GroupError::NotCoordinator);
            }
            self.machine = GroupStateMachine::new(GroupMembership::default(), self.shared.options, Instant::now());
        }
        let context = StepContext { now: Instant::now(), state: &state, random: self.shared.manifest.host().random() };
        if self.stalled_at.is_some_and(|stalled_at| context.now >= stalled_at) {
            self.machine.suspend_timers(context.now);
        }
        self.stalled_at.take_if(|_| self.update_in_flight.is_none());
        match request {
            Some((MembershipRequest::Join(join), reply))
                if join.member_id.is_empty()
                    && self.shared.pending_member_bytes.load(Relaxed) >= MAX_PENDING_MEMBER_BYTES =>
            {
                let _ = reply.send(Err(GroupError::Busy));
            }
            Some((request, reply)) => {
                self.last_request_id += 1;
                self.replies.insert(self.last_request_id, reply);
                self.machine.handle(self.last_request_id, request, context);
            }
            None if context.now >= self.machine.next_tick_at() => self.machine.tick(context),
            None => {}
        }
        self.account_for_pending_members(self.machine.pending_member_count());
        Ok(())
    }

    /// Updates this group's share of the memory for pending members.
    fn account_for_pending_members(&mut self, count: usize) {
        let before =
            std::mem::replace(&mut self.pending_member_bytes, count * (PENDING_MEMBER_BYTES + self.group.len()));
        self.shared.pending_member_bytes.fetch_add(self.pending_member_bytes, Relaxed);
        self.shared.pending_member_bytes.fetch_sub(before, Relaxed);
    }

    /// Sends each new response at once, or holds it for the commit that has the changes behind it. Then starts that
    /// commit, unless one is in flight.
    fn dispatch_responses(&mut self) {
        for response in self.machine.take_responses() {
            match response.1 {
                // These tell the member of no generation or assignment, so they need no commit.
                Err(_) | Ok(MembershipResponse::Heartbeat) => self.send(response),
                Ok(_) if self.machine.has_changes() => self.awaiting_next_commit.push(response),
                Ok(_) if self.update_in_flight.is_some() => self.awaiting_commit.push(response),
                Ok(_) => self.send(response),
            }
        }
        if self.update_in_flight.is_none()
            && (self.machine.has_metadata_changes() || !self.awaiting_next_commit.is_empty())
        {
            self.start_commit();
        }
    }

    /// Submits the machine's changes. `decide` takes them only from the group's coordinator, and only on top of the
    /// version that they replace.
    fn start_commit(&mut self) {
        let (manifest, timeout) = (self.shared.manifest.clone(), self.shared.options.submission_timeout);
        let replaces = self.machine.stamp();
        // A stamp is never 0, which stands for a group that does not exist.
        let change = self.machine.take_changes(manifest.host().random() as u64 | 1);
        let update = MembershipUpdate { coordinator: self.shared.node_id, replaces, change };
        let pending = manifest.submit(GroupOperation::UpdateMembership(update).of(self.group));
        let commit = async move {
            match require_accepted(manifest.outcome_within(timeout, pending).await) {
                // The members look for their coordinator again, which will know from the chain what has happened.
                Err(GroupError::OutcomeUnknown(_)) => Err(GroupError::NotCoordinator),
                result => result,
            }
        };
        self.update_in_flight = Some(commit.boxed());
        (self.awaiting_commit, self.stalled_at) =
            (std::mem::take(&mut self.awaiting_next_commit), Some(Instant::now() + TICK));
    }

    fn send(&mut self, (request_id, outcome): (RequestId, MemberResult)) {
        if let Some(reply) = self.replies.remove(&request_id) {
            let _ = reply.send(outcome);
        }
    }
}
