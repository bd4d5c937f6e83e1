//! Drives one group's machine: gives it calls and ticks, commits its changes one at a time, and holds its answers back
//! until the changes behind them are in the chain. What happens during one commit shares the next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use siltlog_metadata::groups::GroupMembership;
use siltlog_metadata::groups::request::{GroupOperation, MembershipUpdate};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::coordinator::Shared;
use crate::machine::{Machine, Outcome, TICK, Ticket, Turn};
use crate::{Answer, Call, GroupError};

/// Holds one entry for each connection that is waiting, so its limit is the door's.
pub(crate) type Calls = mpsc::UnboundedReceiver<(Call, Reply)>;
pub(crate) type Mailbox = mpsc::UnboundedSender<(Call, Reply)>;
type Reply = oneshot::Sender<Outcome>;

struct Steward<'a> {
    shared: &'a Shared,
    group: &'a str,
    machine: Machine,
    next_ticket: Ticket,
    /// Those that have had no answer yet.
    replies: BTreeMap<Ticket, Reply>,
    /// The commit in flight, and the answers that wait for it.
    saving: Option<BoxFuture<'static, Result<(), GroupError>>>,
    riding: Vec<(Ticket, Outcome)>,
    /// The answers that wait for the commit after that.
    held: Vec<(Ticket, Outcome)>,
    /// From when the commit in flight is so slow that members which wait for it must not time out.
    stalled_at: Option<Instant>,
    /// Its part of [`Shared::expected_bytes`].
    expected_bytes: usize,
}

const MAX_EXPECTED_BYTES: usize = 64 << 20;
/// Beside its group's name. It may be all that keeps its steward.
const NEWCOMER_BYTES: usize = 4 << 10;

/// Until the group has no members, or `calls` is closed because it is another node's.
pub(crate) async fn run(shared: Arc<Shared>, group: Arc<str>, mut calls: Calls) {
    loop {
        let head = match shared.manifest.sync().await {
            Ok(head) if shared.coordinates(&head, &group) => head,
            other => {
                let error = other.map_or_else(GroupError::from, |_| GroupError::NotCoordinator);
                calls.close();
                while let Ok((_, reply)) = calls.try_recv() {
                    let _ = reply.send(Err(error.clone()));
                }
                return;
            }
        };
        let roster = head.group(&group).map(|group| group.membership.clone()).unwrap_or_default();
        drop(head);
        let mut steward = Steward {
            shared: &shared,
            group: &group,
            machine: Machine::new(roster, shared.options, Instant::now()),
            next_ticket: 0,
            replies: BTreeMap::new(),
            saving: None,
            riding: Vec::new(),
            held: Vec::new(),
            stalled_at: None,
            expected_bytes: 0,
        };
        let Err(error) = steward.serve(&mut calls).await else { return };
        if error == GroupError::StoreFull {
            tracing::warn!("group {group:?} cannot change: {error}");
        }
        std::mem::take(&mut steward.replies).into_values().for_each(|reply| _ = reply.send(Err(error.clone())));
    }
}

impl Drop for Steward<'_> {
    fn drop(&mut self) {
        self.account_for(0);
    }
}

impl Steward<'_> {
    /// An error means that the machine is no longer the chain's roster.
    async fn serve(&mut self, calls: &mut Calls) -> Result<(), GroupError> {
        loop {
            let call = tokio::select! {
                biased;
                Some(saved) = OptionFuture::from(self.saving.as_mut()) => {
                    self.saving = None;
                    saved?;
                    std::mem::take(&mut self.riding).into_iter().for_each(|answer| self.send(answer));
                    None
                }
                call = calls.recv() => match call {
                    Some(call) => Some(call),
                    None => return Ok(()),
                },
                () = sleep_until(self.machine.due_at()) => None,
            };
            let is_tick = call.is_none() && Instant::now() >= self.machine.due_at();
            self.step(call)?;
            self.pass_on();
            // Only at a tick, so that a run of calls for an empty group does not read the bucket for each.
            if is_tick && self.machine.is_idle() && self.saving.is_none() && self.shared.dismiss(self.group, calls) {
                return Ok(());
            }
        }
    }

    fn step(&mut self, call: Option<(Call, Reply)>) -> Result<(), GroupError> {
        let state = self.shared.manifest.snapshot();
        // An operator, or a coordinator before us whose commit was late, has changed it.
        let stamp = state.group(self.group).map_or(0, |group| group.membership.metadata.stamp);
        if self.saving.is_none() && stamp != self.machine.stamp() {
            // Deleting an empty group must not send the next caller off to look for its coordinator.
            if stamp != 0 || !self.machine.is_vacant() {
                return Err(GroupError::NotCoordinator);
            }
            self.machine = Machine::new(GroupMembership::default(), self.shared.options, Instant::now());
        }
        let turn = Turn { now: Instant::now(), state: &state, random: self.shared.manifest.host().random() };
        if self.stalled_at.is_some_and(|stalled_at| turn.now >= stalled_at) {
            self.machine.stand_still(turn.now);
        }
        self.stalled_at.take_if(|_| self.saving.is_none());
        match call {
            Some((Call::Join(join), reply))
                if join.member_id.is_empty() && self.shared.expected_bytes.load(Relaxed) >= MAX_EXPECTED_BYTES =>
            {
                let _ = reply.send(Err(GroupError::Busy));
            }
            Some((call, reply)) => {
                self.next_ticket += 1;
                self.replies.insert(self.next_ticket, reply);
                self.machine.call(self.next_ticket, call, turn);
            }
            None if turn.now >= self.machine.due_at() => self.machine.tick(turn),
            None => {}
        }
        self.account_for(self.machine.expected());
        Ok(())
    }

    fn account_for(&mut self, newcomers: usize) {
        let before = std::mem::replace(&mut self.expected_bytes, newcomers * (NEWCOMER_BYTES + self.group.len()));
        self.shared.expected_bytes.fetch_add(self.expected_bytes, Relaxed);
        self.shared.expected_bytes.fetch_sub(before, Relaxed);
    }

    fn pass_on(&mut self) {
        for answer in self.machine.take_answers() {
            match answer.1 {
                Err(_) | Ok(Answer::Alive) => self.send(answer),
                Ok(_) if self.machine.has_changes() => self.held.push(answer),
                Ok(_) if self.saving.is_some() => self.riding.push(answer),
                Ok(_) => self.send(answer),
            }
        }
        if self.saving.is_none() && (self.machine.has_news() || !self.held.is_empty()) {
            let (manifest, patience) = (self.shared.manifest.clone(), self.shared.options.patience);
            let replaces = self.machine.stamp();
            let change = self.machine.take_changes(manifest.host().random() as u64 | 1);
            let amendment = MembershipUpdate { coordinator: self.shared.me, replaces, change };
            let pending = manifest.submit(GroupOperation::UpdateMembership(amendment).of(self.group));
            let saving = async move {
                let decided = manifest.within(patience, pending).await?;
                decided.refusal().map_or(Ok(()), |refusal| Err(refusal.into()))
            };
            let in_doubt = |error| match error {
                GroupError::OutcomeUnknown(_) => GroupError::NotCoordinator,
                error => error,
            };
            self.saving = Some(saving.map(move |saved: Result<(), GroupError>| saved.map_err(in_doubt)).boxed());
            (self.riding, self.stalled_at) = (std::mem::take(&mut self.held), Some(Instant::now() + TICK));
        }
    }

    fn send(&mut self, (ticket, outcome): (Ticket, Outcome)) {
        if let Some(reply) = self.replies.remove(&ticket) {
            let _ = reply.send(outcome);
        }
    }
}
