//! Keeps a delayed transactional batch out of a later transaction.
//!
//! Before KIP-890, nothing in a batch says which transaction it belongs to. So the writer submits it with a bound, the
//! `seen` slot of [`TxnVerification::Added`], and `decide` refuses it as late unless the open transaction began before
//! that slot.

use std::sync::{Arc, OnceLock, Weak};

use siltlog_metadata::{Slot, State, TxnVerification};
use tokio::time::Instant;

use crate::TxnContext;

/// One stream's bound. It stays the same while any batch that carries it awaits its outcome, so that a later batch is
/// never stored after an earlier one is refused as late.
#[derive(Default)]
pub(crate) struct TxnBound {
    /// The bound of the batches in flight. It lapses when the last of their guards is dropped.
    current: Weak<Slot>,
    /// Keeps `current` alive for the rest of the stream, once a batch may have been refused as late.
    frozen: Arc<OnceLock<Arc<Slot>>>,
}

/// Keeps a stream's bound as it is while one append awaits its outcome.
pub(crate) struct TxnBoundGuard {
    bound: Arc<Slot>,
    frozen: Arc<OnceLock<Arc<Slot>>>,
}

impl TxnBound {
    /// Writes the stream's bound into `txn`. Returns `None` for KIP-890's batches, which need no bound.
    pub fn apply(&mut self, txn: &mut TxnContext<'_>, state: &State) -> Option<TxnBoundGuard> {
        let TxnVerification::Added { seen } = &mut txn.verification else { return None };
        let own = if Instant::now() < txn.assume_current_until { state.next_slot() } else { *seen };
        let bound = self.current.upgrade().unwrap_or_else(|| Arc::new(own));
        (*seen, self.current) = (*bound, Arc::downgrade(&bound));
        Some(TxnBoundGuard { bound, frozen: self.frozen.clone() })
    }
}

impl TxnBoundGuard {
    /// Makes the bound permanent, so that the stream's later batches are refused as this one may have been. Breaking
    /// the ordering group instead would fail other clients' batches in any segment that has one of this stream's.
    pub fn freeze(self) {
        self.frozen.get_or_init(|| self.bound);
    }
}
