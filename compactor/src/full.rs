//! Frees space in a directory whose disk has no room for a job's output.

use siltlog_metadata::Slot;
use siltlog_store::{StoreError, StoreErrorKind};

use crate::pass::produced_bytes;
use crate::{CompactError, Compactor, PassMode};

/// A full store, as it was when the compactor could free no more of it.
#[derive(Clone)]
pub(crate) struct Shortage {
    error: StoreError,
    room_bytes: u64,
    next_slot: Slot,
}

/// The manifest's own objects come and go by less than this.
const WORTHWHILE_ROOM_BYTES: u64 = 1 << 20;

impl Compactor {
    pub(crate) fn room_bytes(&self) -> u64 {
        self.manifest.store().room_for_copy()
    }

    /// Fails while neither the log nor the free space has changed since a shortage, so that an idle node writes nothing.
    pub(crate) fn check_shortage(&self) -> Result<(), CompactError> {
        let Some(shortage) = self.notes.lock().shortage.take() else { return Ok(()) };
        let has_room = self.room_bytes() >= shortage.room_bytes + WORTHWHILE_ROOM_BYTES;
        if has_room || self.manifest.snapshot().next_slot() != shortage.next_slot {
            return Ok(());
        }
        Err(self.notes.lock().shortage.insert(shortage).error.clone().into())
    }

    /// Frees space after a job has failed with `error`. Fails with it if that has gained nothing over `last_room_bytes`,
    /// which is the room that the pass's last attempt left.
    pub(crate) async fn make_room(
        &self,
        zeal: PassMode,
        error: StoreError,
        last_room_bytes: &mut Option<u64>,
    ) -> Result<(), CompactError> {
        if self.notes.lock().shortage.is_some() {
            return Err(error.into());
        }
        self.free_space(zeal).await?;
        let (room_bytes, next_slot) = (self.room_bytes(), self.manifest.snapshot().next_slot());
        let last = last_room_bytes.replace(room_bytes);
        if last.is_some_and(|last_bytes| room_bytes < last_bytes.saturating_add(WORTHWHILE_ROOM_BYTES)) {
            self.notes.lock().shortage = Some(Shortage { error: error.clone(), room_bytes, next_slot });
            return Err(error.into());
        }
        Ok(())
    }

    /// Deletes what is dead, with no grace. Live records are copied out of their objects a little at a time, since each
    /// copy must fit in the room that the last one has left.
    async fn free_space(&self, zeal: PassMode) -> Result<(), CompactError> {
        self.notes.lock().is_full = true;
        let outcome = self.copy_and_collect(zeal).await;
        self.notes.lock().is_full = false;
        outcome
    }

    async fn copy_and_collect(&self, zeal: PassMode) -> Result<(), CompactError> {
        let copied = || {
            let summary = self.summary.lock();
            summary.sealed_bytes + summary.rewritten_segments
        };
        let produced_bytes_before = produced_bytes(&self.manifest.snapshot());
        self.collect(true).await?;
        // Once producers are taken again there is always more to seal, and that is an ordinary pass's work.
        while produced_bytes(&self.manifest.snapshot()) <= produced_bytes_before {
            let before = copied();
            let window_bytes = self.window_bytes().min(self.room_bytes() as usize / 4 * 3);
            unless_full(self.seal_windows(zeal, window_bytes, 1).await)?;
            if copied() == before {
                unless_full(self.scrub(zeal).await)?;
            }
            self.collect(true).await?;
            if copied() == before {
                break;
            }
        }
        Ok(())
    }
}

fn unless_full(outcome: Result<(), CompactError>) -> Result<(), CompactError> {
    match outcome {
        Err(CompactError::Store(error)) if error.trouble == StoreErrorKind::Full => Ok(()),
        outcome => outcome,
    }
}
