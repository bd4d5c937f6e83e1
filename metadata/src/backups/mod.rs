//! The places to which the store is backed up, each with its last finished backup and the pin of a run that is under
//! way. A pin only saves work: a backup that finds an object gone goes on from a newer state.

mod new_cluster;

use std::sync::Arc;

use imbl::OrdMap;

use crate::apply::CommitInfo;
use crate::feature::Feature;
pub use crate::proto::backups::*;
use crate::tables::MAX_URL_BYTES;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Refusal, Request, State};

/// The limit on the number of destinations that the state remembers.
pub const MAX_BACKUP_DESTINATIONS: usize = 100;

/// The backups' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Backups(OrdMap<Arc<str>, Arc<BackupDestination>>);

impl State {
    /// Every place to which a backup has begun and that has not been forgotten, sorted by URL.
    pub fn backup_destinations(&self) -> impl Iterator<Item = &BackupDestination> + Send {
        self.backups.0.values().map(Arc::as_ref)
    }

    pub fn backup_destination(&self, url: &str) -> Option<&BackupDestination> {
        self.backups.0.get(url).map(Arc::as_ref)
    }

    /// The pins that have not expired. The distance counts in either direction, so that a pin which a wrong clock dated
    /// far ahead does not hold up collection until that date.
    pub fn live_pins(&self, now_ms: i64) -> impl Iterator<Item = BackupPin> + Send {
        let pins = self.backup_destinations().filter_map(|destination| destination.pin);
        pins.filter(move |pin| now_ms.abs_diff(pin.renewed_ms) < pin.lifetime_ms.into())
    }
}

pub(crate) fn decide_pin(state: &State, pin: &PinBackup) -> Result<Vec<Fact>, Refusal> {
    check_room(state, &pin.url)?;
    Ok(vec![Fact::BackupPinned(pin.clone())])
}

pub(crate) fn decide_end(state: &State, end: &EndBackup) -> Result<Vec<Fact>, Refusal> {
    check_room(state, &end.url)?;
    Ok(vec![Fact::BackupEnded(end.clone())])
}

pub(crate) fn decide_forget(state: &State, url: &str) -> Vec<Fact> {
    Vec::from_iter(state.backup_destination(url).map(|_| Fact::BackupForgotten(url.to_owned())))
}

/// No destination is dropped to make room, since it may hold erased records that the operator must still hear of.
fn check_room(state: &State, url: &str) -> Result<(), Refusal> {
    if url.is_empty() || url.len() > MAX_URL_BYTES {
        return Err(Refusal::Invalid);
    }
    let is_full = state.backups.0.len() >= MAX_BACKUP_DESTINATIONS && state.backup_destination(url).is_none();
    if is_full { Err(Refusal::BackupsFull) } else { Ok(()) }
}

impl Backups {
    /// A new run's pin replaces the old one, so that runs which keep being killed do not hold up collection for ever.
    pub fn pin(&mut self, &PinBackup { ref url, run, lifetime_ms }: &PinBackup, commit: CommitInfo) {
        let destination = self.get_or_create(url);
        let slot = destination.pin.filter(|pin| pin.run == run).map_or(commit.slot, |pin| pin.slot);
        destination.pin = Some(BackupPin { run, slot, renewed_ms: commit.time_ms, lifetime_ms });
    }

    pub fn end(&mut self, end: &EndBackup) {
        let destination = self.get_or_create(&end.url);
        destination.pin.take_if(|pin| pin.run == end.run);
        // A slow run may report after a later one.
        destination.last = destination.last.into_iter().chain(end.finished).max_by_key(|backup| backup.next_slot);
    }

    pub fn forget(&mut self, url: &str) {
        self.0.remove(url);
    }

    fn get_or_create(&mut self, url: &str) -> &mut BackupDestination {
        let new = || Arc::new(BackupDestination { url: url.to_owned(), ..BackupDestination::default() });
        Arc::make_mut(self.0.entry(url.into()).or_insert_with(new))
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.backups = state.backup_destinations().cloned().collect();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        let entry = |destination: BackupDestination| (Arc::<str>::from(&destination.url[..]), Arc::new(destination));
        state.backups = Backups(checkpoint.backups.drain(..).map(entry).collect());
        Ok(())
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        match request {
            Request::PinBackup(_) | Request::EndBackup(_) | Request::ForgetBackup(_) => FormatLevel::SECOND,
            _ => FormatLevel::FIRST,
        }
    }
}
