//! One group's membership. No I/O: calls and the time go in, and answers and changes to the roster come out.

mod beat;
mod classic;
mod migration;
mod rebalance;
mod reconcile;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::State;
use siltlog_metadata::groups::fact::MembershipChange;
use siltlog_metadata::groups::{GroupMember, GroupMembership, GroupMetadata, GroupState};
use tokio::time::Instant;

use self::rebalance::Gathering;
use crate::assign::Subscriptions;
use crate::{Answer, Call, GroupError, GroupOptions};

pub(crate) struct Machine {
    options: GroupOptions,
    roster: GroupMembership,
    /// As it was when its changes were last taken, and the members that have changed since.
    taken: GroupMetadata,
    changed: BTreeSet<String>,
    /// One for each member.
    lives: BTreeMap<String, Life>,
    /// Ids that were given to newcomers, and until when they are expected back.
    expected: BTreeMap<String, Instant>,
    gathering: Option<Gathering>,
    subscriptions: Subscriptions,
    /// Whether a member has come, gone or changed its subscription since the server last assigned.
    is_outdated: bool,
    answers: Vec<(Ticket, Outcome)>,
    now: Instant,
    due_at: Instant,
}

struct Life {
    session_until: Instant,
    /// By when it must have done what it was asked: join, sync, or give up partitions.
    duty_until: Option<Instant>,
    /// Its join, while the group gathers, and afterwards its sync. It does not expire meanwhile.
    parked: Option<Ticket>,
}

/// Tells which call an answer is for.
pub(crate) type Ticket = u64;
pub(crate) type Outcome = Result<Answer, GroupError>;

/// What the machine takes from outside at each step.
#[derive(Clone, Copy)]
pub(crate) struct Turn<'a> {
    pub now: Instant,
    pub state: &'a State,
    pub random: u128,
}

pub const MAX_MEMBERS: usize = 10_000;
pub(crate) const MAX_ROSTER_BYTES: u64 = 64 << 20;
/// Kafka's `group.min.session.timeout.ms` and `group.max.session.timeout.ms`.
pub const SESSION_TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(6)..=Duration::from_secs(30 * 60);
/// The longest time between ticks. One that comes later than this again shows that the process was paused.
pub(crate) const TICK: Duration = Duration::from_secs(1);

impl Machine {
    /// Carries on from the chain's roster. Every member's time starts afresh.
    pub fn new(roster: GroupMembership, options: GroupOptions, now: Instant) -> Self {
        let mut machine = Self {
            options,
            taken: roster.metadata.clone(),
            roster: roster.clone(),
            changed: BTreeSet::new(),
            lives: BTreeMap::new(),
            expected: BTreeMap::new(),
            gathering: None,
            subscriptions: Subscriptions::default(),
            is_outdated: false,
            answers: Vec::new(),
            now,
            due_at: now + TICK,
        };
        let phase = roster.phase();
        for member in roster.members() {
            machine.hear(member);
            if !member.revoking.is_empty() || phase == GroupState::CompletingRebalance {
                machine.give_duty(member);
            }
        }
        if phase == GroupState::PreparingRebalance {
            machine.gather();
        }
        machine
    }

    /// The answer is among [`Self::take_answers`] now or after a later step.
    pub fn call(&mut self, ticket: Ticket, call: Call, turn: Turn<'_>) {
        if turn.now >= self.due_at {
            self.tick(turn);
        }
        self.now = turn.now;
        let answer = match call {
            Call::Join(join) => self.join(ticket, join, turn),
            Call::Sync(sync) => self.sync(ticket, sync, turn.state),
            Call::Heartbeat(by) => self.heartbeat(&by).map(Some),
            Call::Touch(id) => {
                self.roster.member(&id).cloned().inspect(|member| _ = self.hear(member));
                Ok(Some(Answer::Alive))
            }
            Call::Leave(leavers) => Ok(Some(Answer::Left(leavers.iter().map(|one| self.leave(one)).collect()))),
            Call::Beat(beat) => self.beat(beat, turn).map(|beaten| Some(Answer::Beaten(beaten))),
        };
        self.answers.extend(answer.transpose().map(|outcome| (ticket, outcome)));
        self.move_on(turn.state);
    }

    /// When [`Self::tick`] is next needed.
    pub fn due_at(&self) -> Instant {
        self.due_at
    }

    pub fn tick(&mut self, turn: Turn<'_>) {
        let late = turn.now.saturating_duration_since(self.due_at);
        if late > TICK {
            self.make_up_for(late);
        }
        let now = turn.now;
        (self.now, self.due_at) = (now, now + TICK);
        self.expected.retain(|_, until| *until > now);
        let is_over = |life: &Life| life.deadline().is_some_and(|deadline| deadline <= now);
        for id in Vec::from_iter(self.lives.iter().filter(|(_, life)| is_over(life)).map(|(id, _)| id.clone())) {
            tracing::info!("{id:?} has timed out, and is no longer a member of its group");
            self.expel(&id);
        }
        self.move_on(turn.state);
        let gathered_at = self.gathering.as_ref().map(|gathering| gathering.until);
        let deadlines = self.lives.values().filter_map(Life::deadline).chain(self.expected.values().copied());
        self.due_at = deadlines.chain(gathered_at).fold(self.due_at, Instant::min);
    }

    /// The time since the last step counts against nobody.
    pub fn stand_still(&mut self, now: Instant) {
        let pause = now.saturating_duration_since(self.now);
        self.make_up_for(pause);
        (self.now, self.due_at) = (now, self.due_at + pause);
    }

    /// Members cannot be blamed for the time in which nobody was listening.
    fn make_up_for(&mut self, pause: Duration) {
        let lives =
            self.lives.values_mut().flat_map(|life| life.duty_until.iter_mut().chain([&mut life.session_until]));
        let gathering = self.gathering.iter_mut().map(|gathering| &mut gathering.until);
        lives.chain(self.expected.values_mut()).chain(gathering).for_each(|deadline| *deadline += pause);
    }

    pub fn take_answers(&mut self) -> Vec<(Ticket, Outcome)> {
        std::mem::take(&mut self.answers)
    }

    /// Whether the roster differs from the one that was last taken.
    pub fn has_changes(&self) -> bool {
        self.has_news() || !self.changed.is_empty()
    }

    /// Whether the changes are worth a commit even if no answer waits for one.
    pub fn has_news(&self) -> bool {
        self.roster.metadata != self.taken
    }

    pub fn stamp(&self) -> u64 {
        self.taken.stamp
    }

    pub fn take_changes(&mut self, stamp: u64) -> MembershipChange {
        self.roster.metadata.stamp = stamp;
        self.taken = self.roster.metadata.clone();
        let mut change = MembershipChange { charter: self.taken.clone(), ..MembershipChange::default() };
        for id in std::mem::take(&mut self.changed) {
            match self.roster.member(&id) {
                Some(member) => change.members.push(GroupMember::clone(member)),
                None => change.gone.push(id),
            }
        }
        change
    }

    /// How many newcomers have been given an id, and have not come back with it.
    pub fn expected(&self) -> usize {
        self.expected.len()
    }

    /// Whether nothing would be lost by dropping it.
    pub fn is_idle(&self) -> bool {
        self.is_vacant() && self.expected.is_empty()
    }

    /// Whether it has no members, here or in the changes that were last taken.
    pub fn is_vacant(&self) -> bool {
        self.roster.is_empty() && !self.has_changes()
    }

    /// Takes the steps that the last one has made possible.
    fn move_on(&mut self, state: &State) {
        if self.roster.metadata.is_server_assigned {
            self.reassign(state);
        } else {
            self.end_gathering_if_due();
        }
    }

    fn is_server_assigned(&self) -> bool {
        self.roster.metadata.is_server_assigned && !self.roster.is_empty()
    }

    fn members(&self) -> Vec<Arc<GroupMember>> {
        self.roster.members().cloned().collect()
    }

    /// Whether there is room for `member`, in the place of `old`.
    fn check_room(&self, member: &GroupMember, old: Option<&GroupMember>) -> Result<(), GroupError> {
        let size_bytes = self.roster.size_bytes() + member.size_bytes() - old.map_or(0, GroupMember::size_bytes);
        let is_full = old.is_none() && self.roster.len() >= self.options.max_members;
        let grows = size_bytes > self.roster.size_bytes();
        if is_full || (grows && size_bytes > MAX_ROSTER_BYTES) { Err(GroupError::GroupFull) } else { Ok(()) }
    }

    fn put(&mut self, member: GroupMember) {
        if self.roster.member(&member.id).is_none_or(|old| **old != member) {
            self.changed.insert(member.id.clone());
            self.roster.put(Arc::new(member));
        }
    }

    /// Starts the member's session again.
    fn hear(&mut self, member: &GroupMember) -> &mut Life {
        let session_until = self.now + Duration::from_millis(member.session_timeout_ms.into());
        let life =
            self.lives.entry(member.id.clone()).or_insert(Life { session_until, duty_until: None, parked: None });
        life.session_until = session_until;
        life
    }

    fn give_duty(&mut self, member: &GroupMember) {
        let until = self.wake_at(self.now + Duration::from_millis(member.rebalance_timeout_ms.into()));
        self.hear(member).duty_until.get_or_insert(until);
    }

    fn wake_at(&mut self, deadline: Instant) -> Instant {
        self.due_at = self.due_at.min(deadline);
        deadline
    }

    /// Takes a member off the roster, and leaves its partitions to the caller.
    fn forget(&mut self, id: &str, why: GroupError) {
        self.answers.extend(self.lives.remove(id).and_then(|life| life.parked).map(|ticket| (ticket, Err(why))));
        self.roster.remove(id);
        self.changed.insert(id.to_owned());
    }

    fn expel(&mut self, id: &str) {
        self.forget(id, GroupError::UnknownMember);
        if self.roster.metadata.is_server_assigned {
            self.is_outdated = true;
        } else {
            self.rebalance();
        }
    }
}

impl Life {
    fn deadline(&self) -> Option<Instant> {
        self.parked.is_none().then(|| self.duty_until.into_iter().fold(self.session_until, Instant::min))
    }
}
