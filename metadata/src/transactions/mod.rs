//! Transactions as the chain knows them. One commit ends a transaction in all its partitions and groups, so there is no
//! phase between open and ended, and no coordinator that could die in it.

mod apply;
mod decide;
pub mod fact;
pub mod request;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use prost::{Enumeration, Message};
use serde::Serialize;

pub(super) use self::apply::StoredTransactions;
pub use self::decide::TxnDecision;
use super::State;
use super::groups::{OffsetAndMetadata, TopicIdPartition};
use crate::Slot;

/// For all transactional ids and their open transactions, which every node keeps in memory.
pub const MAX_TRANSACTIONS_BYTES: u64 = 256 << 20;
/// Kafka's `transaction.max.timeout.ms`.
pub const MAX_TIMEOUT_MS: i32 = 15 * 60 * 1000;
/// Kafka's `transactional.id.expiration.ms`.
pub const TRANSACTIONAL_ID_EXPIRY_MS: i64 = 7 * 24 * 60 * 60 * 1000;

#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Transactions {
    by_id: OrdMap<Arc<str>, Arc<TransactionMetadata>>,
    by_producer: OrdMap<i64, Arc<str>>,
    open: OrdSet<Arc<str>>,
    /// The offsets that open transactions would commit, in the order in which they came. No list is empty.
    staged: OrdMap<(Arc<str>, TopicIdPartition), Vec<Staged>>,
    size_bytes: u64,
}

/// A transactional id, and its open transaction if it has one.
#[derive(Debug, Clone, PartialEq)]
pub struct TransactionMetadata {
    pub id: Arc<str>,
    pub status: TransactionStatus,
    /// When and in which commit its latest transaction began, unless it has been initialised since.
    pub began: Option<(i64, Slot)>,
    pub changed_ms: i64,
    /// The last commit that took a request about it. Records do not count.
    steered_in: Slot,
    parts: OrdSet<TopicIdPartition>,
    groups: OrdSet<Arc<str>>,
    /// Its own among [`Transactions::staged`].
    staged: OrdSet<(Arc<str>, TopicIdPartition)>,
}

/// Tags are part of the format.
#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct TransactionStatus {
    #[prost(message, required, tag = "1")]
    pub producer: ProducerIdAndEpoch,
    /// What the same instance was before, if it may not have heard yet. A new instance has none.
    #[prost(message, optional, tag = "2")]
    pub previous: Option<ProducerIdAndEpoch>,
    #[prost(int32, tag = "3")]
    pub timeout_ms: i32,
    #[prost(enumeration = "TransactionState", tag = "4")]
    pub stage: i32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Message)]
pub struct ProducerIdAndEpoch {
    #[prost(sfixed64, tag = "1")]
    pub producer_id: i64,
    #[prost(sint32, tag = "2")]
    pub epoch: i32,
}

/// Named as in Kafka.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Enumeration)]
pub enum TransactionState {
    Empty = 0,
    Ongoing = 1,
    CompleteCommit = 2,
    CompleteAbort = 3,
}

#[derive(Clone, PartialEq, Serialize, Message)]
struct Staged {
    #[prost(sfixed64, tag = "1")]
    producer_id: i64,
    #[prost(message, required, tag = "2")]
    offset: OffsetAndMetadata,
    #[prost(int64, optional, tag = "3")]
    keep_ms: Option<i64>,
}

impl State {
    pub fn transaction(&self, id: &str) -> Option<&TransactionMetadata> {
        self.transactions.by_id.get(id).map(Arc::as_ref)
    }

    /// The one that has this producer id now.
    pub fn transaction_of(&self, producer_id: i64) -> Option<&TransactionMetadata> {
        self.transaction(self.transactions.by_producer.get(&producer_id)?)
    }

    /// By id.
    pub fn transactions(&self) -> impl Iterator<Item = &TransactionMetadata> + Send {
        self.transactions.by_id.values().map(Arc::as_ref)
    }

    /// Those with an open transaction, by id.
    pub fn open_transactions(&self) -> impl Iterator<Item = &TransactionMetadata> + Send {
        self.transactions.open.iter().map(|id| self.transactions.by_id[id].as_ref())
    }

    /// Whether an open transaction would change this offset of the group.
    pub fn is_unstable(&self, group: &str, part: TopicIdPartition) -> bool {
        !self.transactions.staged.is_empty() && self.transactions.staged.contains_key(&(Arc::from(group), part))
    }

    /// The offsets that its open transaction would commit, by group and partition.
    pub fn offsets_staged_by<'a>(
        &'a self,
        transactor: &'a TransactionMetadata,
    ) -> impl Iterator<Item = &'a OffsetAndMetadata> {
        let staged = transactor.staged.iter().filter_map(|key| self.transactions.staged.get(key)).flatten();
        staged.filter(|staged| transactor.knows(staged.producer_id)).map(|staged| &staged.offset)
    }

    pub(super) fn has_staged_offsets(&self, group: &str) -> bool {
        self.transactions.staged_in(group).next().is_some()
    }
}

impl Transactions {
    fn staged_in(&self, group: &str) -> impl Iterator<Item = TopicIdPartition> {
        let parts = self.staged.range((Arc::from(group), TopicIdPartition::default())..).map(|(key, _)| key);
        parts.take_while(move |(name, _)| **name == *group).map(|(_, part)| *part)
    }
}

impl TransactionMetadata {
    pub fn is_open(&self) -> bool {
        self.status.stage() == TransactionState::Ongoing
    }

    /// Those of its open transaction.
    pub fn partitions(&self) -> impl Iterator<Item = TopicIdPartition> + Send {
        self.parts.iter().copied()
    }

    /// Whether the partition is in its open transaction.
    pub fn has(&self, part: TopicIdPartition) -> bool {
        self.parts.contains(&part)
    }

    /// Those of its open transaction.
    pub fn groups(&self) -> impl Iterator<Item = &str> + Send {
        self.groups.iter().map(Arc::as_ref)
    }

    /// Whether it has this producer id, or had until its epochs ran out.
    pub fn knows(&self, producer_id: i64) -> bool {
        [Some(self.status.producer), self.status.previous].iter().flatten().any(|one| one.producer_id == producer_id)
    }

    pub fn is_overdue(&self, now_ms: i64) -> bool {
        let has_run_out = |(began_ms, _)| now_ms.saturating_sub(began_ms) >= self.status.timeout_ms.into();
        self.is_open() && self.began.is_some_and(has_run_out)
    }
}
