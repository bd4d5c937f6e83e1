//! Frees space in a directory whose disk has no room for a job's output.

use siltlog_metadata::Slot;
use siltlog_store::{StoreError, StoreErrorKind};

use crate::pass::produced_bytes;
use crate::{CompactError, Compactor, PassMode};

/// How a full store stood when the compactor could free no more of it.
#[derive(Clone)]
pub(crate) struct SpaceShortage {
    error: StoreError,
    room_bytes: u64,
    next_slot: Slot,
}

/// Less than this does not count as space gained, because the manifest's own objects make the free space vary too.
const WORTHWHILE_ROOM_BYTES: u64 = 1 << 20;

impl Compactor {
    pub(crate) fn room_bytes(&self) -> u64 {
        self.manifest.store().room_for_copy()
    }

    /// Fails while neither the log nor the free space has changed since a shortage, so that an idle node writes
    /// nothing.
    pub(crate) fn check_shortage(&self) -> Result<(), CompactError> {
        let Some(shortage) = self.hints.lock().shortage.take() else { return Ok(()) };
        let has_room = self.room_bytes() >= shortage.room_bytes + WORTHWHILE_ROOM_BYTES;
        if has_room || self.manifest.snapshot().next_slot() != shortage.next_slot {
            return Ok(());
        }
        Err(self.hints.lock().shortage.insert(shortage).error.clone().into())
    }

    /// Frees space after a job has failed with `error`. `last_room_bytes` is the free space that the previous attempt
    /// in this pass left. If nothing has been gained since, it fails with `error`.
    pub(crate) async fn make_room(
        &self,
        mode: PassMode,
        error: StoreError,
        last_room_bytes: &mut Option<u64>,
    ) -> Result<(), CompactError> {
        if self.hints.lock().shortage.is_some() {
            return Err(error.into());
        }
        self.free_space(mode).await?;
        let (room_bytes, next_slot) = (self.room_bytes(), self.manifest.snapshot().next_slot());
        let last = last_room_bytes.replace(room_bytes);
        if last.is_some_and(|last_bytes| room_bytes < last_bytes.saturating_add(WORTHWHILE_ROOM_BYTES)) {
            self.hints.lock().shortage = Some(SpaceShortage { error: error.clone(), room_bytes, next_slot });
            return Err(error.into());
        }
        Ok(())
    }

    /// Deletes what is dead, with no grace period. Live records are copied out of their objects a little at a time,
    /// since each copy must fit in the space that the last one has freed.
    async fn free_space(&self, mode: PassMode) -> Result<(), CompactError> {
        self.begin_planning();
        self.hints.lock().is_full = true;
        let outcome = self.copy_and_collect(mode).await;
        self.hints.lock().is_full = false;
        outcome
    }

    /// Copies and collects in turn, until there is nothing more to copy.
    async fn copy_and_collect(&self, mode: PassMode) -> Result<(), CompactError> {
        let copied = || {
            let summary = self.summary.lock();
            summary.sealed_bytes + summary.rewritten_segments
        };
        let produced_bytes_before = produced_bytes(&self.manifest.snapshot());
        self.collect(true).await?;
        // Once producers can write again there is always more to seal, and that is an ordinary pass's work.
        while produced_bytes(&self.manifest.snapshot()) <= produced_bytes_before {
            let before = copied();
            let window_bytes = self.window_bytes().min(self.room_bytes() as usize / 4 * 3);
            ignore_full(self.seal_windows(mode, window_bytes, 1).await)?;
            if copied() == before {
                ignore_full(self.reclaim(mode).await)?;
            }
            self.collect(true).await?;
            if copied() == before {
                break;
            }
        }
        Ok(())
    }
}

/// Treats a full store as success, since the collection that follows may still free space.
fn ignore_full(outcome: Result<(), CompactError>) -> Result<(), CompactError> {
    match outcome {
        Err(CompactError::Store(error)) if error.kind == StoreErrorKind::Full => Ok(()),
        outcome => outcome,
    }
}
