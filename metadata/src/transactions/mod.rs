//! Transactions as the chain knows them. One commit ends a transaction in all its partitions and groups, so there is no
//! phase between open and ended, and no coordinator that could die in it.

mod apply;
mod decide;
mod salvage;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

pub(crate) use self::apply::{apply_grown, apply_markers};
pub use self::decide::TxnDecision;
pub(crate) use self::decide::decide_expiry;
pub(crate) use self::salvage::{abort_undecided_transactions, review_open_transactions};
use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
use crate::groups::{OffsetAndMetadata, PartitionList};
pub use crate::proto::transactions::transaction_request::Action as TxnAction;
pub use crate::proto::transactions::*;
use crate::{Checkpoint, Contradiction, Fact, ProducerEpoch, Request, Salvage, Slot, State, TopicIdPartition};

/// The limit on the memory that all transactional ids and their open transactions take, on every node.
pub const MAX_TRANSACTIONS_BYTES: u64 = 256 << 20;
/// Kafka's `transaction.max.timeout.ms`.
pub const MAX_TIMEOUT_MS: i32 = 15 * 60 * 1000;
/// Kafka's `transactional.id.expiration.ms`.
pub const TRANSACTIONAL_ID_EXPIRY_MS: i64 = 7 * 24 * 60 * 60 * 1000;

/// The transactions' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Transactions {
    by_id: OrdMap<Arc<str>, Arc<TransactionMetadata>>,
    by_producer: OrdMap<i64, Arc<str>>,
    /// The transactional ids that have an open transaction.
    open: OrdSet<Arc<str>>,
    /// The offsets that open transactions would commit, by group and partition. Each list is in the order in which its
    /// offsets were staged, and none is empty.
    staged: OrdMap<(Arc<str>, TopicIdPartition), Vec<StagedOffset>>,
    size_bytes: u64,
}

/// A transactional id, and its open transaction if it has one.
#[derive(Debug, Clone, PartialEq)]
pub struct TransactionMetadata {
    pub id: Arc<str>,
    pub status: TransactionStatus,
    /// The time and slot at which its latest transaction began. It is `None` if the id has been initialised since.
    pub began: Option<(i64, Slot)>,
    pub changed_ms: i64,
    /// The last slot in which a request changed it. Appending records does not count.
    last_request_in: Slot,
    partitions: OrdSet<TopicIdPartition>,
    groups: OrdSet<Arc<str>>,
    /// The keys in [`Transactions::staged`] under which it has an offset.
    staged: OrdSet<(Arc<str>, TopicIdPartition)>,
}

impl State {
    pub fn transaction(&self, id: &str) -> Option<&TransactionMetadata> {
        self.transactions.by_id.get(id).map(Arc::as_ref)
    }

    /// The transactional id that has this producer id now.
    pub fn transaction_of(&self, producer_id: i64) -> Option<&TransactionMetadata> {
        self.transaction(self.transactions.by_producer.get(&producer_id)?)
    }

    /// All transactional ids, sorted.
    pub fn transactions(&self) -> impl Iterator<Item = &TransactionMetadata> + Send {
        self.transactions.by_id.values().map(Arc::as_ref)
    }

    /// The transactional ids that have an open transaction, sorted.
    pub fn open_transactions(&self) -> impl Iterator<Item = &TransactionMetadata> + Send {
        self.transactions.open.iter().map(|id| self.transactions.by_id[id].as_ref())
    }

    /// Whether an open transaction would change this offset of the group.
    pub fn is_unstable(&self, group: &str, topic_partition: TopicIdPartition) -> bool {
        !self.transactions.staged.is_empty()
            && self.transactions.staged.contains_key(&(Arc::from(group), topic_partition))
    }

    /// The offsets that this open transaction would commit, sorted by group and partition.
    pub fn offsets_staged_by<'a>(
        &'a self,
        transaction: &'a TransactionMetadata,
    ) -> impl Iterator<Item = &'a OffsetAndMetadata> {
        let staged = transaction.staged.iter().filter_map(|key| self.transactions.staged.get(key)).flatten();
        staged.filter(|staged| transaction.has_producer_id(staged.producer_id)).map(|staged| &staged.offset)
    }

    pub(crate) fn has_staged_offsets(&self, group: &str) -> bool {
        self.transactions.staged_in(group).next().is_some()
    }
}

impl Transactions {
    fn staged_in(&self, group: &str) -> impl Iterator<Item = TopicIdPartition> {
        let partitions = self.staged.range((Arc::from(group), TopicIdPartition::default())..).map(|(key, _)| key);
        partitions.take_while(move |(name, _)| **name == *group).map(|(_, topic_partition)| *topic_partition)
    }
}

impl TransactionMetadata {
    pub fn is_open(&self) -> bool {
        self.status.state() == TransactionState::Ongoing
    }

    /// The partitions in its open transaction.
    pub fn partitions(&self) -> impl Iterator<Item = TopicIdPartition> + Send {
        self.partitions.iter().copied()
    }

    /// Whether the partition is in its open transaction.
    pub fn has_partition(&self, topic_partition: TopicIdPartition) -> bool {
        self.partitions.contains(&topic_partition)
    }

    /// The groups in its open transaction.
    pub fn groups(&self) -> impl Iterator<Item = &str> + Send {
        self.groups.iter().map(Arc::as_ref)
    }

    /// Whether it has this producer id, or had it until its epochs ran out.
    pub fn has_producer_id(&self, producer_id: i64) -> bool {
        [Some(self.status.producer), self.status.previous]
            .iter()
            .flatten()
            .any(|producer| producer.producer_id == producer_id)
    }

    /// Whether it has an open transaction that has passed its timeout.
    pub fn is_overdue(&self, now_ms: i64) -> bool {
        let has_timed_out = |(began_ms, _)| now_ms.saturating_sub(began_ms) >= self.status.timeout_ms.into();
        self.is_open() && self.began.is_some_and(has_timed_out)
    }

    /// The request that aborts the transaction which is open now, and no later one.
    pub fn abort_request(&self, random: u128) -> Option<TransactionRequest> {
        let (_, began_in) = self.began.filter(|_| self.is_open())?;
        Some(TransactionRequest {
            id: self.id.to_string(),
            producer: Some(self.status.producer),
            seen: began_in,
            spare_producer_id: ProducerIdAndEpoch::id_from_random(random),
            action: Some(TxnAction::Abort(began_in)),
        })
    }
}

impl TxnAction {
    pub fn add_partitions(partitions: impl IntoIterator<Item = TopicIdPartition>) -> Self {
        Self::AddPartitions(PartitionList { partitions: partitions.into_iter().collect() })
    }
}

impl From<TransactionRequest> for Request {
    fn from(request: TransactionRequest) -> Self {
        Self::Transaction(request)
    }
}

impl ProducerIdAndEpoch {
    pub fn new(producer_id: i64, epoch: ProducerEpoch) -> Self {
        Self { producer_id, epoch: epoch.0 }
    }

    /// Makes a new producer id. It is one of 2^62, so choosing it needs no commit.
    pub fn id_from_random(random: u128) -> i64 {
        (random >> 66) as i64
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.transactions = state.transactions.store();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        state.transactions = Transactions::restore(std::mem::take(&mut checkpoint.transactions))?;
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.other_bytes += state.transactions.size_bytes;
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        match request {
            Request::Transaction(TransactionRequest { action: None, .. }) => Err(Contradiction::UNKNOWN_KIND),
            _ => Ok(()),
        }
    }

    fn latest_time_ms(&self, state: &State, _: i64) -> Option<i64> {
        let began = state.transactions().filter_map(|transaction| transaction.began).map(|(began_ms, _)| began_ms);
        began.chain(state.transactions().map(|transaction| transaction.changed_ms)).max()
    }

    fn clamp_times(&self, state: &mut State, now_ms: i64) {
        state.transactions.clamp_times(now_ms);
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        salvage::prepare(salvage, fact, commit);
    }
}
