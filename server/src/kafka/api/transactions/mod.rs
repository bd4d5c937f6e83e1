//! The transaction APIs. The chain holds all of a transaction, so any node answers them.

mod admin;
mod producer;
pub(super) mod wake;

pub(in crate::kafka) use self::admin::{
    describe_producers, describe_transactions, list_transactions, write_txn_markers,
};
pub(in crate::kafka) use self::producer::{add_offsets, add_partitions, end_txn, init_producer_id, txn_offset_commit};
