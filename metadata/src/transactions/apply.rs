//! Moves the transactions on by a fact, and takes them to and from a checkpoint.

use std::sync::Arc;

use imbl::OrdSet;
use prost::Message;
use serde::Serialize;

use super::fact::{TransactionGrown, TransactorChanged};
use super::{Staged, TransactionMetadata, TransactionState, TransactionStatus, Transactions};
use crate::apply::{Stamp, require};
use crate::groups::TopicIdPartition;
use crate::{Contradiction, Slot};

#[derive(Clone, PartialEq, Serialize, Message)]
pub(crate) struct StoredTransactions {
    #[prost(message, repeated, tag = "1")]
    transactors: Vec<StoredTransactor>,
    #[prost(message, repeated, tag = "2")]
    staged: Vec<StoredOffsets>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
struct StoredTransactor {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(message, required, tag = "2")]
    #[serde(flatten)]
    standing: TransactionStatus,
    #[prost(int64, optional, tag = "3")]
    began_ms: Option<i64>,
    #[prost(message, optional, tag = "4")]
    began_in: Option<Slot>,
    #[prost(int64, tag = "5")]
    changed_ms: i64,
    #[prost(message, required, tag = "6")]
    steered_in: Slot,
    #[prost(message, repeated, tag = "7")]
    parts: Vec<TopicIdPartition>,
    #[prost(string, repeated, tag = "8")]
    groups: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
struct StoredOffsets {
    #[prost(string, tag = "1")]
    group: String,
    /// For one partition, in the order in which they came.
    #[prost(message, repeated, tag = "2")]
    offsets: Vec<Staged>,
}

/// What a transactional id takes in memory, beside its name.
pub(super) const TRANSACTOR_BYTES: u64 = 384;
/// The same for a partition or a group in a transaction.
pub(super) const ENTRY_BYTES: u64 = 64;
const UNKNOWN_TRANSACTOR: Contradiction = Contradiction("it names a transactional id that does not exist");

impl Transactions {
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn change(&mut self, changed: &TransactorChanged, stamp: Stamp) -> Result<(), Contradiction> {
        let (standing, old) = (changed.standing, self.remove(&changed.id));
        require(standing.stage() != TransactionState::Ongoing, "it opens a transaction without its contents")?;
        self.insert(TransactionMetadata {
            id: old.as_ref().map_or_else(|| changed.id.as_str().into(), |old| old.id.clone()),
            status: standing,
            began: old.and_then(|old| old.began).filter(|_| standing.stage() != TransactionState::Empty),
            changed_ms: stamp.time_ms,
            steered_in: stamp.slot,
            parts: OrdSet::new(),
            groups: OrdSet::new(),
            staged: OrdSet::new(),
        })
    }

    pub fn grow(&mut self, grown: &TransactionGrown, stamp: Stamp) -> Result<(), Contradiction> {
        let transactor = self.open(&grown.id, stamp)?;
        transactor.steered_in = stamp.slot;
        let new_parts = grown.parts.iter().filter(|part| transactor.parts.insert(**part).is_none()).count();
        let group = grown.group.as_deref().map(Arc::<str>::from);
        let new_group = group.as_ref().filter(|group| transactor.groups.insert(Arc::clone(group)).is_none());
        let producer_id = transactor.status.producer.producer_id;
        self.size_bytes += ENTRY_BYTES * new_parts as u64 + new_group.map_or(0, |group| group_bytes(group));
        for (group, offset) in group.iter().flat_map(|group| grown.offsets.iter().map(move |offset| (group, offset))) {
            self.stage(group.clone(), Staged { producer_id, offset: offset.clone(), keep_ms: grown.keep_ms })?;
        }
        Ok(())
    }

    /// A batch of this producer's transaction has joined `part`.
    pub fn enlist(&mut self, producer_id: i64, part: TopicIdPartition, stamp: Stamp) -> Result<(), Contradiction> {
        let id = self.by_producer.get(&producer_id).ok_or(UNKNOWN_TRANSACTOR)?;
        if !self.by_id[id].parts.contains(&part) {
            self.open(&id.clone(), stamp)?.parts.insert(part);
            self.size_bytes += ENTRY_BYTES;
        }
        Ok(())
    }

    /// As in Kafka, the later word on an offset wins. So when one is set, by the transaction of `producer_id` or else
    /// directly, those that were staged before it will never count.
    pub fn supersede(
        &mut self,
        group: &str,
        parts: impl IntoIterator<Item = TopicIdPartition>,
        producer_id: Option<i64>,
    ) {
        if self.staged.is_empty() {
            return;
        }
        let group = Arc::<str>::from(group);
        for key in parts.into_iter().map(|part| (group.clone(), part)) {
            let all = self.staged.get(&key).into_iter().flatten().map(|staged| staged.producer_id);
            for earlier in Vec::from_iter(all.take_while(|earlier| Some(*earlier) != producer_id)) {
                self.unstage(&key, earlier);
            }
        }
    }

    pub fn delete_group(&mut self, group: &str) {
        self.supersede(group, Vec::from_iter(self.staged_in(group)), None);
    }

    pub fn expire(&mut self, before_ms: i64) {
        for transactor in self.by_id.clone().values().filter(|transactor| transactor.is_idle_since(before_ms)) {
            self.remove(&transactor.id);
        }
    }

    /// Forgets the transactional id that has this producer, unless that is `id`.
    pub fn release_producer(&mut self, producer_id: i64, id: &str) {
        if let Some(other) = self.by_producer.get(&producer_id).filter(|other| ***other != *id).cloned() {
            self.remove(&other);
        }
    }

    pub fn clamp_times(&mut self, now_ms: i64) {
        for (id, old) in &self.by_id.clone() {
            let began = old.began.map(|(began_ms, slot)| (began_ms.min(now_ms), slot));
            if old.changed_ms > now_ms || began != old.began {
                let transactor = Arc::make_mut(&mut self.by_id[id]);
                (transactor.changed_ms, transactor.began) = (old.changed_ms.min(now_ms), began);
            }
        }
    }

    pub fn store(&self) -> StoredTransactions {
        let store = |transactor: &Arc<TransactionMetadata>| StoredTransactor {
            id: transactor.id.to_string(),
            standing: transactor.status,
            began_ms: transactor.began.map(|(time_ms, _)| time_ms),
            began_in: transactor.began.map(|(_, slot)| slot),
            changed_ms: transactor.changed_ms,
            steered_in: transactor.steered_in,
            parts: transactor.partitions().collect(),
            groups: transactor.groups().map(str::to_owned).collect(),
        };
        let mut staged = Vec::<StoredOffsets>::new();
        for ((group, _), list) in &self.staged {
            match staged.last_mut().filter(|last| *last.group == **group) {
                Some(last) => last.offsets.extend_from_slice(list),
                None => staged.push(StoredOffsets { group: group.to_string(), offsets: list.clone() }),
            }
        }
        StoredTransactions { transactors: self.by_id.values().map(store).collect(), staged }
    }

    pub fn restore(stored: StoredTransactions) -> Result<Self, Contradiction> {
        let mut transactions = Self::default();
        for one in stored.transactors {
            transactions.insert(TransactionMetadata {
                id: one.id.into(),
                status: one.standing,
                began: one.began_ms.zip(one.began_in),
                changed_ms: one.changed_ms,
                steered_in: one.steered_in,
                parts: one.parts.into_iter().collect(),
                groups: one.groups.into_iter().map(Arc::<str>::from).collect(),
                staged: OrdSet::new(),
            })?;
        }
        for StoredOffsets { group, offsets } in stored.staged {
            let group = Arc::<str>::from(group);
            offsets.into_iter().try_for_each(|staged| transactions.stage(group.clone(), staged))?;
        }
        Ok(transactions)
    }

    /// Begins a transaction if none is open.
    fn open(&mut self, id: &str, stamp: Stamp) -> Result<&mut TransactionMetadata, Contradiction> {
        let transactor = Arc::make_mut(self.by_id.get_mut(id).ok_or(UNKNOWN_TRANSACTOR)?);
        transactor.changed_ms = stamp.time_ms;
        if !transactor.is_open() {
            (transactor.status.stage, transactor.began) =
                (TransactionState::Ongoing.into(), Some((stamp.time_ms, stamp.slot)));
            self.open.insert(transactor.id.clone());
        }
        Ok(transactor)
    }

    fn insert(&mut self, transactor: TransactionMetadata) -> Result<(), Contradiction> {
        let rival = self.by_producer.insert(transactor.status.producer.producer_id, transactor.id.clone());
        self.open.extend(transactor.is_open().then(|| transactor.id.clone()));
        self.size_bytes += transactor.size_bytes();
        self.by_id.insert(transactor.id.clone(), Arc::new(transactor));
        require(rival.is_none(), "it gives two transactional ids one producer")
    }

    fn remove(&mut self, id: &str) -> Option<Arc<TransactionMetadata>> {
        let transactor = self.by_id.remove(id)?;
        let producer_id = transactor.status.producer.producer_id;
        self.by_producer.remove(&producer_id);
        transactor.staged.iter().for_each(|key| self.unstage(key, producer_id));
        self.open.remove(id);
        self.size_bytes -= transactor.size_bytes();
        Some(transactor)
    }

    fn stage(&mut self, group: Arc<str>, staged: Staged) -> Result<(), Contradiction> {
        let key = (group, staged.offset.part);
        self.unstage(&key, staged.producer_id);
        self.of_producer(staged.producer_id).ok_or(UNKNOWN_TRANSACTOR)?.staged.insert(key.clone());
        self.size_bytes += staged.offset.size_bytes();
        self.staged.entry(key).or_default().push(staged);
        Ok(())
    }

    fn unstage(&mut self, key: &(Arc<str>, TopicIdPartition), producer_id: i64) {
        let Some(list) = self.staged.get_mut(key) else { return };
        let gone = list.extract_if(.., |staged| staged.producer_id == producer_id);
        self.size_bytes -= gone.map(|staged| staged.offset.size_bytes()).sum::<u64>();
        if list.is_empty() {
            self.staged.remove(key);
        }
        self.of_producer(producer_id).and_then(|transactor| transactor.staged.remove(key));
    }

    fn of_producer(&mut self, producer_id: i64) -> Option<&mut TransactionMetadata> {
        self.by_id.get_mut(self.by_producer.get(&producer_id)?).map(Arc::make_mut)
    }
}

impl TransactionMetadata {
    /// But for its staged offsets.
    fn size_bytes(&self) -> u64 {
        let contents = ENTRY_BYTES * self.parts.len() as u64 + self.groups().map(group_bytes).sum::<u64>();
        TRANSACTOR_BYTES + self.id.len() as u64 + contents
    }
}

fn group_bytes(name: &str) -> u64 {
    ENTRY_BYTES + name.len() as u64
}
