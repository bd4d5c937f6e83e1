//! Frees space in a directory whose disk has no room for a job's output.

use siltlog_manifest::Slot;
use siltlog_store::{StoreError, Trouble};

use crate::pass::produced_bytes;
use crate::{CompactError, Compactor, Zeal};

/// A full store, as it was when the compactor could free no more of it.
#[derive(Clone)]
pub(crate) struct Shortage {
    pub error: StoreError,
    pub room_bytes: u64,
    pub next_slot: Slot,
}

/// The manifest's own objects come and go by less than this.
pub(crate) const WORTHWHILE_ROOM_BYTES: u64 = 1 << 20;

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

    /// Deletes what is dead, with no grace. Live records are copied out of their objects a little at a time, since each
    /// copy must fit in the room that the last one has left.
    pub(crate) async fn free_space(&self, zeal: Zeal) -> Result<(), CompactError> {
        self.notes.lock().is_full = true;
        let outcome = self.copy_and_collect(zeal).await;
        self.notes.lock().is_full = false;
        outcome
    }

    async fn copy_and_collect(&self, zeal: Zeal) -> Result<(), CompactError> {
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
        Err(CompactError::Store(error)) if error.trouble == Trouble::Full => Ok(()),
        outcome => outcome,
    }
}
