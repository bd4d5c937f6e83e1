//! Applies the facts about transactions, and takes the transactions to and from a checkpoint.

use std::sync::Arc;

use imbl::OrdSet;

use super::{
    MarkerOffset, MarkersWritten, StagedOffset, StoredStagedOffsets, StoredTransaction, StoredTransactions,
    TransactionGrown, TransactionMetadata, TransactionState, TransactionStatusChanged, Transactions,
};
use crate::apply::{CommitInfo, require};
use crate::{Contradiction, Marker, Offset, State, TopicIdPartition};

/// About how much memory a transactional id takes, without its name.
pub(super) const TRANSACTIONAL_ID_BYTES: u64 = 384;
/// About how much memory a partition or a group takes in a transaction.
pub(super) const ENTRY_BYTES: u64 = 64;
const UNKNOWN_TRANSACTIONAL_ID: Contradiction = Contradiction("it names a transactional id that does not exist");

pub(crate) fn apply_grown(
    state: &mut State,
    grown: &TransactionGrown,
    commit: CommitInfo,
) -> Result<(), Contradiction> {
    state.transactions.grow(grown, commit)?;
    if let Some(group) = grown.group.as_ref().filter(|_| !grown.offsets.is_empty()) {
        state.groups.get_or_create(group, commit.time_ms);
    }
    Ok(())
}

pub(crate) fn apply_markers(
    state: &mut State,
    written: &MarkersWritten,
    commit: CommitInfo,
) -> Result<(), Contradiction> {
    let (producer_id, producer_epoch) = (written.producer.producer_id, written.producer.epoch);
    let marker = Marker { producer_id, producer_epoch, commits: written.commits, time_ms: commit.time_ms };
    let block = marker.block();
    written.markers.iter().try_for_each(|&MarkerOffset { topic_partition, offset }| {
        state.topics.edit_partition(topic_partition.topic, topic_partition.partition, |partition| {
            require(Offset(offset) == partition.end_offset(), "it puts a marker elsewhere than at a partition's end")?;
            partition.append_marker(marker, block.clone());
            Ok(())
        })
    })
}

impl Transactions {
    pub fn change_status(
        &mut self,
        changed: &TransactionStatusChanged,
        commit: CommitInfo,
    ) -> Result<(), Contradiction> {
        let (status, old) = (changed.status, self.remove(&changed.id));
        require(status.state() != TransactionState::Ongoing, "it opens a transaction without its contents")?;
        self.insert(TransactionMetadata {
            id: old.as_ref().map_or_else(|| changed.id.as_str().into(), |old| old.id.clone()),
            status,
            began: old.and_then(|old| old.began).filter(|_| status.state() != TransactionState::Empty),
            changed_ms: commit.time_ms,
            last_request_in: commit.slot,
            partitions: OrdSet::new(),
            groups: OrdSet::new(),
            staged: OrdSet::new(),
        })
    }

    fn grow(&mut self, grown: &TransactionGrown, commit: CommitInfo) -> Result<(), Contradiction> {
        let transaction = self.ensure_open(&grown.id, commit)?;
        transaction.last_request_in = commit.slot;
        let new_partitions = grown
            .partitions
            .iter()
            .filter(|topic_partition| transaction.partitions.insert(**topic_partition).is_none())
            .count();
        let group = grown.group.as_deref().map(Arc::<str>::from);
        let new_group = group.as_ref().filter(|group| transaction.groups.insert(Arc::clone(group)).is_none());
        let producer_id = transaction.status.producer.producer_id;
        self.size_bytes += ENTRY_BYTES * new_partitions as u64 + new_group.map_or(0, |group| group_bytes(group));
        for (group, offset) in group.iter().flat_map(|group| grown.offsets.iter().map(move |offset| (group, offset))) {
            self.stage(
                group.clone(),
                StagedOffset { producer_id, offset: offset.clone(), retention_ms: grown.retention_ms },
            )?;
        }
        Ok(())
    }

    /// Adds a partition to the producer's transaction, because one of its batches has been appended there.
    pub fn add_partition(
        &mut self,
        producer_id: i64,
        topic_partition: TopicIdPartition,
        commit: CommitInfo,
    ) -> Result<(), Contradiction> {
        let id = self.by_producer.get(&producer_id).ok_or(UNKNOWN_TRANSACTIONAL_ID)?;
        if !self.by_id[id].partitions.contains(&topic_partition) {
            self.ensure_open(&id.clone(), commit)?.partitions.insert(topic_partition);
            self.size_bytes += ENTRY_BYTES;
        }
        Ok(())
    }

    /// Drops the staged offsets that can no longer count, because these offsets have just been set, by the transaction
    /// of `producer_id` or else directly. As in Kafka, the offset that was written later wins.
    pub fn supersede(
        &mut self,
        group: &str,
        partitions: impl IntoIterator<Item = TopicIdPartition>,
        producer_id: Option<i64>,
    ) {
        if self.staged.is_empty() {
            return;
        }
        let group = Arc::<str>::from(group);
        for key in partitions.into_iter().map(|topic_partition| (group.clone(), topic_partition)) {
            let all = self.staged.get(&key).into_iter().flatten().map(|staged| staged.producer_id);
            for earlier in Vec::from_iter(all.take_while(|earlier| Some(*earlier) != producer_id)) {
                self.unstage(&key, earlier);
            }
        }
    }

    /// Drops every offset that is staged for the group.
    pub fn delete_group(&mut self, group: &str) {
        self.supersede(group, Vec::from_iter(self.staged_in(group)), None);
    }

    pub fn expire(&mut self, before_ms: i64) {
        for transaction in self.by_id.clone().values().filter(|transaction| transaction.is_idle_since(before_ms)) {
            self.remove(&transaction.id);
        }
    }

    /// Forgets the transactional id that has this producer id, unless that is `id`.
    pub(super) fn release_producer(&mut self, producer_id: i64, id: &str) {
        if let Some(other) = self.by_producer.get(&producer_id).filter(|other| ***other != *id).cloned() {
            self.remove(&other);
        }
    }

    pub(super) fn clamp_times(&mut self, now_ms: i64) {
        for (id, old) in &self.by_id.clone() {
            let began = old.began.map(|(began_ms, slot)| (began_ms.min(now_ms), slot));
            if old.changed_ms > now_ms || began != old.began {
                let transaction = Arc::make_mut(&mut self.by_id[id]);
                (transaction.changed_ms, transaction.began) = (old.changed_ms.min(now_ms), began);
            }
        }
    }

    pub(super) fn store(&self) -> StoredTransactions {
        let store = |transaction: &Arc<TransactionMetadata>| StoredTransaction {
            id: transaction.id.to_string(),
            status: transaction.status,
            began_ms: transaction.began.map(|(time_ms, _)| time_ms),
            began_in: transaction.began.map(|(_, slot)| slot),
            changed_ms: transaction.changed_ms,
            last_request_in: transaction.last_request_in,
            partitions: transaction.partitions().collect(),
            groups: transaction.groups().map(str::to_owned).collect(),
        };
        let mut staged = Vec::<StoredStagedOffsets>::new();
        for ((group, _), list) in &self.staged {
            match staged.last_mut().filter(|last| *last.group == **group) {
                Some(last) => last.offsets.extend_from_slice(list),
                None => staged.push(StoredStagedOffsets { group: group.to_string(), offsets: list.clone() }),
            }
        }
        StoredTransactions { transactions: self.by_id.values().map(store).collect(), staged }
    }

    pub(super) fn restore(stored: StoredTransactions) -> Result<Self, Contradiction> {
        let mut transactions = Self::default();
        for stored in stored.transactions {
            transactions.insert(TransactionMetadata {
                id: stored.id.into(),
                status: stored.status,
                began: stored.began_ms.zip(stored.began_in),
                changed_ms: stored.changed_ms,
                last_request_in: stored.last_request_in,
                partitions: stored.partitions.into_iter().collect(),
                groups: stored.groups.into_iter().map(Arc::<str>::from).collect(),
                staged: OrdSet::new(),
            })?;
        }
        for StoredStagedOffsets { group, offsets } in stored.staged {
            let group = Arc::<str>::from(group);
            offsets.into_iter().try_for_each(|staged| transactions.stage(group.clone(), staged))?;
        }
        Ok(transactions)
    }

    /// Returns the id's open transaction, and begins one if there is none.
    fn ensure_open(&mut self, id: &str, commit: CommitInfo) -> Result<&mut TransactionMetadata, Contradiction> {
        let transaction = Arc::make_mut(self.by_id.get_mut(id).ok_or(UNKNOWN_TRANSACTIONAL_ID)?);
        transaction.changed_ms = commit.time_ms;
        if !transaction.is_open() {
            (transaction.status.state, transaction.began) =
                (TransactionState::Ongoing.into(), Some((commit.time_ms, commit.slot)));
            self.open.insert(transaction.id.clone());
        }
        Ok(transaction)
    }

    fn insert(&mut self, transaction: TransactionMetadata) -> Result<(), Contradiction> {
        let other_id = self.by_producer.insert(transaction.status.producer.producer_id, transaction.id.clone());
        self.open.extend(transaction.is_open().then(|| transaction.id.clone()));
        self.size_bytes += transaction.size_bytes();
        self.by_id.insert(transaction.id.clone(), Arc::new(transaction));
        require(other_id.is_none(), "it gives two transactional ids one producer")
    }

    fn remove(&mut self, id: &str) -> Option<Arc<TransactionMetadata>> {
        let transaction = self.by_id.remove(id)?;
        let producer_id = transaction.status.producer.producer_id;
        self.by_producer.remove(&producer_id);
        transaction.staged.iter().for_each(|key| self.unstage(key, producer_id));
        self.open.remove(id);
        self.size_bytes -= transaction.size_bytes();
        Some(transaction)
    }

    fn stage(&mut self, group: Arc<str>, staged: StagedOffset) -> Result<(), Contradiction> {
        let key = (group, staged.offset.topic_partition);
        self.unstage(&key, staged.producer_id);
        self.transaction_of_mut(staged.producer_id).ok_or(UNKNOWN_TRANSACTIONAL_ID)?.staged.insert(key.clone());
        self.size_bytes += staged.offset.size_bytes();
        self.staged.entry(key).or_default().push(staged);
        Ok(())
    }

    fn unstage(&mut self, key: &(Arc<str>, TopicIdPartition), producer_id: i64) {
        let Some(list) = self.staged.get_mut(key) else { return };
        let removed = list.extract_if(.., |staged| staged.producer_id == producer_id);
        self.size_bytes -= removed.map(|staged| staged.offset.size_bytes()).sum::<u64>();
        if list.is_empty() {
            self.staged.remove(key);
        }
        self.transaction_of_mut(producer_id).and_then(|transaction| transaction.staged.remove(key));
    }

    fn transaction_of_mut(&mut self, producer_id: i64) -> Option<&mut TransactionMetadata> {
        self.by_id.get_mut(self.by_producer.get(&producer_id)?).map(Arc::make_mut)
    }
}

impl TransactionMetadata {
    /// About how much memory it takes, without its staged offsets.
    fn size_bytes(&self) -> u64 {
        let contents = ENTRY_BYTES * self.partitions.len() as u64 + self.groups().map(group_bytes).sum::<u64>();
        TRANSACTIONAL_ID_BYTES + self.id.len() as u64 + contents
    }
}

fn group_bytes(name: &str) -> u64 {
    ENTRY_BYTES + name.len() as u64
}
