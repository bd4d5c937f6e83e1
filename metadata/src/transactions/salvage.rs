//! Infers what a lost commit did to the transactions. One that may have ended in it counts as aborted.

use super::{
    MAX_TIMEOUT_MS, MarkersWritten, ProducerIdAndEpoch, TransactionMetadata, TransactionState, TransactionStatus,
    TransactionStatusChanged,
};
use crate::apply::CommitInfo;
use crate::log;
use crate::{Commit, Fact, ProducerBatch, Salvage};

pub(super) fn prepare(salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
    match fact {
        Fact::Appended(appended) => {
            let extents = appended.blocks.iter().flat_map(|block| &block.extents);
            for batch in extents.flat_map(|extent| &extent.producer_batches).filter(|batch| batch.is_transactional) {
                ensure_transactional_id(salvage, batch, commit);
            }
        }
        Fact::MarkersWritten(written) => {
            for marker in &written.markers {
                log::extend_partition(salvage, marker.topic_partition, marker.offset(), commit);
            }
        }
        Fact::TransactionStatusChanged(changed) => {
            salvage.state.transactions.release_producer(changed.status.producer.producer_id, &changed.id);
        }
        _ => {}
    }
}

/// Makes up a transactional id for the batch's producer, if its real one was initialised in a lost commit.
fn ensure_transactional_id(salvage: &mut Salvage, batch: &ProducerBatch, commit: CommitInfo) {
    if salvage.state.transaction_of(batch.producer_id).is_none() {
        let producer = ProducerIdAndEpoch::new(batch.producer_id, batch.producer_epoch());
        let status = TransactionStatus { producer, timeout_ms: MAX_TIMEOUT_MS, ..TransactionStatus::default() };
        let id = format!("recovered-{}", batch.producer_id);
        salvage.assume(Fact::TransactionStatusChanged(TransactionStatusChanged { id, status }), commit);
    }
}

/// At a lost commit, aborts each open transaction that the `later` commits show to have ended in it, and notes those
/// about which they show nothing.
pub(crate) fn review_open_transactions<'a>(salvage: &mut Salvage, later: impl Iterator<Item = &'a Commit> + Clone) {
    for open in Vec::from_iter(salvage.state.open_transactions().cloned()) {
        let mut facts = later.clone().flat_map(Commit::known_facts);
        match facts.find_map(|fact| is_still_open(&open, fact)) {
            Some(true) => {}
            Some(false) => abort(salvage, &open, open.status.producer),
            None => salvage.undecided_transactions.push(open.id),
        }
    }
}

/// Aborts the transactions that may or may not have ended in a lost commit.
pub(crate) fn abort_undecided_transactions(salvage: &mut Salvage) {
    for id in std::mem::take(&mut salvage.undecided_transactions) {
        if let Some(open) = salvage.state.transaction(&id).filter(|transaction| transaction.is_open()).cloned() {
            // The producer is fenced, because if the transaction had not ended it must not go on to commit the rest.
            let producer = open.status.producer;
            abort(salvage, &open, ProducerIdAndEpoch::new(producer.producer_id, producer.epoch().next()));
        }
    }
}

/// Whether a later fact shows that `open` outlasted a lost commit, or that it did not. `None` if it shows neither.
fn is_still_open(open: &TransactionMetadata, fact: &Fact) -> Option<bool> {
    let producer = open.status.producer;
    match fact {
        Fact::MarkersWritten(written) if written.producer.producer_id == producer.producer_id => Some(
            open.partitions()
                .all(|topic_partition| written.markers.iter().any(|marker| marker.topic_partition == topic_partition)),
        ),
        // A transaction's markers always come before its change of status, and it is never given a partition twice.
        Fact::TransactionStatusChanged(changed) if *changed.id == *open.id => Some(open.partitions().next().is_none()),
        Fact::TransactionGrown(grown) if *grown.id == *open.id => {
            open.partitions().any(|topic_partition| grown.partitions.contains(&topic_partition)).then_some(false)
        }
        Fact::Appended(appended) => {
            let mut batches =
                appended.blocks.iter().flat_map(|block| &block.extents).flat_map(|extent| &extent.producer_batches);
            batches
                .any(|batch| batch.producer_id == producer.producer_id && batch.producer_epoch() != producer.epoch())
                .then_some(false)
        }
        _ => None,
    }
}

/// Aborts a transaction, and gives its id to `producer`. If it were left open, its records would share the outcome of
/// the producer's next transaction.
fn abort(salvage: &mut Salvage, open: &TransactionMetadata, producer: ProducerIdAndEpoch) {
    let commit =
        CommitInfo { slot: salvage.state.next_slot, time_ms: salvage.state.last_commit_ms, records_position: 0 };
    let markers = salvage.state.marker_offsets(open);
    salvage.assume(Fact::MarkersWritten(MarkersWritten { producer, commits: false, markers }), commit);
    let state = TransactionState::CompleteAbort.into();
    let status = TransactionStatus { producer, previous: None, state, ..open.status };
    let changed = TransactionStatusChanged { id: open.id.to_string(), status };
    salvage.assume(Fact::TransactionStatusChanged(changed), commit);
    salvage.notes.push(format!(
            "a transaction of {:?} may have ended in the lost commit, and counts as aborted; consumers of uncommitted records still \
             get its records",
            open.id
        ));
}
