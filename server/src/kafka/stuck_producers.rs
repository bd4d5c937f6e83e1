//! Remembers the librdkafka producers that may be stuck in `send_offsets_to_transaction`. `api/transactions/wake.rs`
//! says how they get stuck, and wakes them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::{Slot, State};

/// The producers that may be stuck and are about to connect to this node, by transactional id.
#[derive(Default)]
pub(super) struct StuckProducers(Mutex<BTreeMap<Arc<str>, (ClientOrigin, TxnProgress)>>);

/// A client's host and client id. Nothing else tells which producer a new connection belongs to.
#[derive(PartialEq)]
pub(super) struct ClientOrigin {
    pub host: IpAddr,
    pub client_id: String,
}

/// How far an open transaction that includes a group has come. Its producer is not stuck once this has changed.
#[derive(PartialEq)]
pub(super) struct TxnProgress {
    id: Arc<str>,
    began_in: Slot,
    offsets: Vec<OffsetAndMetadata>,
}

impl TxnProgress {
    pub fn of(state: &State, id: &str) -> Option<Self> {
        let transaction = state.transaction(id).filter(|found| found.is_open() && found.groups().next().is_some())?;
        let offsets = state.offsets_staged_by(transaction).cloned().collect();
        Some(Self { id: transaction.id.clone(), began_in: transaction.began?.1, offsets })
    }

    pub fn is_unchanged(&self, state: &State) -> bool {
        Self::of(state, &self.id).as_ref() == Some(self)
    }
}

impl StuckProducers {
    /// Remembers a producer, and forgets those that have made progress.
    pub fn add(&self, state: &State, origin: ClientOrigin, progress: TxnProgress) {
        let mut stuck = self.0.lock();
        stuck.retain(|_, (_, progress)| progress.is_unchanged(state));
        stuck.insert(progress.id.clone(), (origin, progress));
    }

    /// Whether a producer from `origin` may still be stuck.
    pub fn contains(&self, state: &State, origin: &ClientOrigin) -> bool {
        let mut stuck = self.0.lock();
        stuck.retain(|_, (_, progress)| progress.is_unchanged(state));
        stuck.values().any(|(own, _)| own == origin)
    }
}
