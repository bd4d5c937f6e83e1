//! Looks for commits that have been deleted or overwritten.
//!
//! The protocol survives neither, so a process that finds one stops. The store's own errors are left for the next commit
//! to meet.

use std::sync::Arc;

use super::head::Head;
use crate::chain::{Chain, keys};
use crate::state::State;
use crate::{CommitId, ManifestError, Slot};

/// What an audit has found in the slot of the next commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NextSlot {
    /// Another process has committed there. A PUT could only lose, or overwrite that on a store that ignores its condition.
    Taken,
    MayBeFree,
}

/// Audits what the commit after `tip` builds on, before that commit is sent.
pub(super) async fn before_commit(head: &Head, tip: &State) -> Result<NextSlot, ManifestError> {
    let key = keys::commit(tip.next_slot());
    let (audited, is_taken) = tokio::join!(biased; check_tip(&head.chain, tip), head.chain.store().exists(&key));
    stop_if_damaged(head, audited)?;
    Ok(if matches!(is_taken, Ok(true)) { NextSlot::Taken } else { NextSlot::MayBeFree })
}

/// The same while the commit is on its way, so that no acknowledgement waits.
pub(super) async fn beside_commit(head: Arc<Head>, tip: Arc<State>) {
    let _ = stop_if_damaged(&head, check_tip(&head.chain, &tip).await);
}

/// For a commit of our own that we have not built on. If it has been overwritten, nothing else would ever show that.
pub(super) async fn after_last_commit(head: Arc<Head>, slot: Slot, id: CommitId) {
    let _ = stop_if_damaged(&head, check_commit(&head.chain, slot, id).await.map(drop));
}

fn stop_if_damaged(head: &Head, audited: Result<(), ManifestError>) -> Result<(), ManifestError> {
    match audited {
        Ok(()) | Err(ManifestError::Store(_)) => Ok(()),
        Err(damage) => {
            head.fail(damage.clone());
            Err(damage)
        }
    }
}

/// Fails if the last commit of `tip` is gone or is another, or if a later commit shows the next slot to be a hole.
async fn check_tip(chain: &Chain, tip: &State) -> Result<(), ManifestError> {
    let (parent, slot) = (tip.last_slot(), tip.next_slot());
    let exists = async |slot| Ok::<_, ManifestError>(chain.store().exists(&keys::commit(slot)).await?);
    let has_parent = async { Ok(parent == slot || check_commit(chain, parent, tip.last_commit()).await?) };
    let (has_parent, has_successor) = tokio::try_join!(biased; has_parent, exists(slot.next(false)))?;
    // The parent of a volume's first commit may rightly have been retired.
    let (missing, proof) = if !has_parent && slot.index > 0 {
        (parent, "this process has read it".into())
    } else if has_successor && !exists(slot).await? {
        (slot, format!("{} exists", keys::commit(slot.next(false))))
    } else {
        return Ok(());
    };
    match chain.is_retired(slot.volume).await? {
        true => Ok(()),
        false => Err(ManifestError::Missing { key: keys::commit(missing), proof }),
    }
}

/// Returns whether `slot` has an object, and fails if that is another commit than `id`.
async fn check_commit(chain: &Chain, slot: Slot, id: CommitId) -> Result<bool, ManifestError> {
    match chain.read_commit(slot).await {
        // In a retired volume, a paused process may have filled the slot again, which harms nothing.
        Ok(Some(found)) if found.commit.id != id && !chain.is_retired(slot.volume).await? => {
            Err(ManifestError::Unusable(format!(
                "{} has been overwritten: it held commit {id}, and now holds {}. The store has not enforced \
                 put-if-absent, so what was acknowledged in the first is lost. Move the log to a store that enforces it",
                keys::commit(slot),
                found.commit.id
            )))
        }
        Ok(found) => Ok(found.is_some()),
        Err(error @ ManifestError::Store(_)) => Err(error),
        // This process has applied the commit already, and its next checkpoint makes up for the damage.
        Err(_) => Ok(true),
    }
}
