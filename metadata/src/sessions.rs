//! Sessions, which make each submission land at most once, and the epoch and floor, which tell the collector that an
//! unreferenced object can never become referenced.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use siltlog_guards::Guard;

use crate::apply::{CommitInfo, require};
use crate::feature::Feature;
use crate::number::format_as_number;
pub use crate::proto::sessions::*;
use crate::{Checkpoint, Contradiction, Fact, Refusal, Request, Salvage, SessionId, State, SubmissionOutcome};

/// One of the collector's epochs, which number from 0. The floor is an epoch too. It prints and serializes as the bare
/// number.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Epoch(pub u64);

impl Epoch {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

format_as_number!(Epoch);

/// A session, and the epoch in which it began. The objects that it uploads carry that epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub id: SessionId,
    pub epoch: Epoch,
}

/// The sessions' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Sessions {
    epoch: EpochInfo,
    floor: Epoch,
    by_id: OrdMap<SessionId, SessionState>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct SessionState {
    epoch: Epoch,
    next_number: u64,
}

impl State {
    pub fn epoch(&self) -> Epoch {
        self.sessions.epoch.number()
    }

    pub fn epoch_info(&self) -> EpochInfo {
        self.sessions.epoch
    }

    /// The earliest epoch whose sessions are still accepted.
    pub fn floor(&self) -> Epoch {
        self.sessions.floor
    }

    pub fn session_count(&self) -> usize {
        self.sessions.by_id.len()
    }

    /// The number of the submission that `decide` takes next from `session`.
    pub fn next_number(&self, session: SessionId) -> u64 {
        self.sessions.next_number(session)
    }

    /// Whether `session` is below the floor, so that its objects may have been collected.
    pub fn has_forgotten(&self, session: Session) -> bool {
        self.sessions.is_below_floor(session.epoch)
    }

    /// Whether the submission has been decided, or never can be.
    pub fn is_number_spent(&self, session: Session, number: u64) -> bool {
        self.has_forgotten(session) || number < self.next_number(session.id)
    }
}

impl Request {
    pub fn raise_floor(floor: Epoch) -> Self {
        Self::RaiseFloor(floor.0)
    }
}

pub(crate) fn decide_advance_epoch(state: &State) -> Vec<Fact> {
    vec![Fact::EpochAdvanced(state.epoch().next().0)]
}

pub(crate) fn decide_raise_floor(state: &State, floor: Epoch) -> Result<Vec<Fact>, Refusal> {
    if floor > state.epoch() {
        return Err(Refusal::Changed);
    }
    Ok(Vec::from_iter((floor > state.floor()).then_some(Fact::FloorRaised(floor.0))))
}

/// Whether these facts begin an epoch, in which case their commit must close the volume. The checkpoint then tells the
/// collector what was dead when the epoch began, and lets it retire the earlier commits.
pub(crate) fn begins_epoch(facts: &[Fact]) -> bool {
    facts.iter().any(|fact| matches!(fact, Fact::EpochAdvanced(_)))
}

impl Sessions {
    /// Notes that the bucket now holds bytes which nothing needs, so that the collector has work to do.
    pub fn note_garbage(&mut self) {
        self.epoch.has_garbage = true;
    }

    pub fn record_outcome(&mut self, decided: &SubmissionOutcome) -> Result<(), Contradiction> {
        if decided.batches.iter().any(|batch| batch.refused.is_some() || batch.repeat_of_timestamp_ms.is_some()) {
            self.note_garbage();
        }
        // A submission that raises the floor over its own session must leave no trace of that session.
        if self.is_below_floor(decided.epoch()) {
            return Ok(());
        }
        let is_next = decided.number == self.next_number(decided.session) || !Guard::DecidesInOrder.is_on();
        require(is_next, "it takes a submission out of order")?;
        self.by_id.insert(decided.session, SessionState { epoch: decided.epoch(), next_number: decided.number + 1 });
        Ok(())
    }

    pub fn advance_epoch(&mut self, epoch: Epoch, commit: CommitInfo) -> Result<(), Contradiction> {
        require(epoch > self.epoch.number(), "it lowers the epoch")?;
        let (began_ms, closed_volume) = (commit.time_ms, Some(commit.slot.volume));
        self.epoch = EpochInfo { number: epoch.0, began_ms, closed_volume, has_garbage: false };
        Ok(())
    }

    pub fn raise_floor(&mut self, floor: Epoch) -> Result<(), Contradiction> {
        require((self.floor..=self.epoch.number()).contains(&floor), "it moves the floor down, or past the epoch")?;
        self.floor = floor;
        let kept = self.by_id.iter().filter(|(_, session)| session.epoch >= floor);
        self.by_id = kept.map(|(id, session)| (*id, *session)).collect();
        Ok(())
    }

    /// Ends every session after a salvage. A running process numbers its submissions on from the lost ones, so it must
    /// start a new session.
    pub fn end_all(&mut self, closed_volume: u64, now_ms: i64) {
        // One epoch is skipped, because the process's session may be of an epoch that a lost commit began.
        let epoch = self.epoch.number().next().next();
        self.epoch =
            EpochInfo { number: epoch.0, began_ms: now_ms, closed_volume: Some(closed_volume), has_garbage: true };
        self.floor = epoch;
        self.by_id.clear();
    }

    fn next_number(&self, session: SessionId) -> u64 {
        self.by_id.get(&session).map_or(0, |session| session.next_number)
    }

    fn is_below_floor(&self, epoch: Epoch) -> bool {
        epoch < self.floor && Guard::RefusesBelowFloor.is_on()
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        let store = |(&id, &SessionState { epoch, next_number })| StoredSession { id, epoch: epoch.0, next_number };
        checkpoint.epoch = state.sessions.epoch;
        checkpoint.floor = state.sessions.floor.0;
        checkpoint.sessions = state.sessions.by_id.iter().map(store).collect();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        let restore =
            |StoredSession { id, epoch, next_number }| (id, SessionState { epoch: Epoch(epoch), next_number });
        let by_id = checkpoint.sessions.drain(..).map(restore).collect();
        state.sessions = Sessions { epoch: checkpoint.epoch, floor: Epoch(checkpoint.floor), by_id };
        Ok(())
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, _: CommitInfo) {
        let sessions = &mut salvage.state.sessions;
        match fact {
            Fact::Decided(decided) => {
                let session = SessionState { epoch: decided.epoch(), next_number: decided.number };
                if decided.epoch() >= sessions.floor {
                    sessions.by_id.insert(decided.session, session);
                }
                sessions.epoch.number = sessions.epoch.number.max(decided.epoch);
            }
            Fact::FloorRaised(floor) => sessions.epoch.number = sessions.epoch.number.max(*floor),
            _ => {}
        }
    }
}
