//! The true chain of commits. It sees every write that takes effect, so it knows which commit was the first in each
//! slot.

use std::collections::BTreeMap;

use bytes::Bytes;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{StoredCommit, keys};
use siltlog_metadata::{Fact, FormatLevel, IdempotencyKeyId, Slot, State};

use super::collection::CollectionChecker;
use super::erasure::ErasureChecker;
use super::groups::GroupChecker;
use super::schemas::SchemaChecker;
use super::transactions::TransactionChecker;
use crate::tables::TableChecker;
use crate::topics::{COMPACTED, ERASABLE, PLAIN};

/// Applies and checks each commit as it reaches the bucket, and passes its facts to the checkers of groups,
/// transactions and schemas.
#[derive(Default)]
pub struct TrueChain {
    pub head: State,
    /// The state after each commit.
    states: BTreeMap<Slot, State>,
    /// How many records key compaction has removed from `COMPACTED`. This must never fall.
    compacted_records: u64,
    /// How many PUTs have taken effect, for objects of any kind.
    pub puts: u64,
    /// The greatest time of any commit.
    pub latest_ms: i64,
    collection: CollectionChecker,
    pub erasures: ErasureChecker,
    pub groups: GroupChecker,
    pub transactions: TransactionChecker,
    pub schemas: SchemaChecker,
    /// Only a run with tables has this checker, which keeps a copy of the bucket.
    pub tables: Option<TableChecker>,
    /// How many times each idempotency key has been used by a commit.
    pub idempotency_key_uses: BTreeMap<IdempotencyKeyId, usize>,
}

impl TrueChain {
    /// Takes note of a PUT that has taken effect. If it fills the next slot, the commit is applied and checked.
    pub fn on_put(&mut self, key: &str, bytes: &Bytes) {
        self.puts += 1;
        Object::parse(key).into_iter().for_each(|object| self.collection.on_put(object, bytes, &self.head));
        if self.head.any_topic(ERASABLE.topic()).is_some() {
            self.erasures.on_put(key, bytes, &self.head);
        }
        let Some(slot) = keys::parse_commit(key).filter(|slot| *slot == self.head.next_slot()) else { return };
        let stored = StoredCommit::decode(slot, bytes).unwrap();
        assert_eq!(stored.commit.parent, self.head.last_commit(), "the chain has forked at {key}");
        let level = self.head.format_level();
        stored.apply_to(&mut self.head).unwrap();
        assert_eq!(
            stored.format_level(),
            self.head.format_level(),
            "{key} is stamped with another level than the store's"
        );
        for fact in stored.commit.known_facts() {
            match fact {
                Fact::FormatLevelRaised(raised) => {
                    // Only the writers from before this commit count, because one that joins later in the same commit
                    // has not begun to serve.
                    let before = self.states.last_key_value().map(|(_, state)| state);
                    let mut behind = before.into_iter().flat_map(|state| state.writers_below(FormatLevel(*raised)));
                    assert!(!behind.any(|writer| self.head.is_listed(writer.id)), "the level was raised over a writer");
                }
                Fact::TimesClamped(_)
                | Fact::BackupPinned(_)
                | Fact::BackupEnded(_)
                | Fact::ClaimsUpdated(_)
                | Fact::SchemaAdded(_) => {
                    assert!(self.head.format_level() > FormatLevel::FIRST, "{key} is above level {level}")
                }
                Fact::Swapped(swapped) if level == FormatLevel::FIRST && self.head.format_level() == level => {
                    let blocks = swapped.block_table.open(None).unwrap().0;
                    let is_repacked = blocks.iter().any(|block| block.is_repacked || block.repacked_share(1) > 0);
                    assert!(!is_repacked, "{key} is above level {level}")
                }
                Fact::Mirrored(mirrored) => {
                    let blocks = mirrored.block_table.open(None).unwrap().0;
                    let is_safe = blocks.iter().all(|block| self.collection.is_stored(Object::of(block)));
                    assert!(is_safe, "a mirror has committed a segment that may be collected");
                }
                Fact::Swept(sweep) => {
                    assert!(self.head.format_level() > FormatLevel::FIRST, "{key} is above level {level}");
                    if let Some(baseline) = &sweep.baseline {
                        let next_volume = Slot { volume: baseline.volume + 1, index: 0 };
                        self.collection.on_baseline(baseline, self.states.range(..next_volume).next_back().unwrap().1);
                    }
                }
                // No run lasts as long as the plain topic's retention, or as long as a deleted topic is kept. So only a
                // wrong clock could lead to a trim of that topic, or to a purge.
                Fact::Trimmed(trimmed) if trimmed.topic != PLAIN[0].topic() => {}
                Fact::Trimmed(_) | Fact::TopicPurged(_) => panic!("records were removed before their time"),
                _ => {}
            }
        }
        for claim in self.head.open_claims() {
            let mut rivals = self.head.open_claims().filter(|other| other.id.compactor != claim.id.compactor);
            assert!(!rivals.any(|other| other.job.overlaps(&claim.job)), "two compactors were given one job in {key}");
        }
        self.latest_ms = self.latest_ms.max(stored.commit.time_ms);
        stored.commit.known_facts().for_each(|fact| self.groups.on_fact(fact));
        stored.commit.known_facts().for_each(|fact| self.transactions.on_fact(fact));
        stored.commit.known_facts().for_each(|fact| self.schemas.on_fact(fact));
        stored.commit.known_facts().for_each(|fact| self.erasures.on_fact(fact));
        self.erasures.assert_rewritten(&self.head, || self.collection.referenced_objects(&self.head));
        for fact in stored.commit.known_facts() {
            if let Fact::IdempotencyKeyUsed(record) = fact {
                *self.idempotency_key_uses.entry(record.key.id).or_default() += 1;
            }
        }
        self.tables.iter_mut().for_each(|tables| tables.on_commit(&stored.commit, &self.head));
        self.groups.assert_agrees_with(&self.head);
        self.schemas.assert_agrees_with(&self.head);
        self.states.insert(slot, self.head.clone());
        if let Some(partition) = self.head.topic(COMPACTED.topic()).and_then(|topic| topic.partition(0)) {
            let compacted_records = partition.end_offset().0 as u64 - partition.totals().records;
            assert!(compacted_records >= self.compacted_records, "compacted records have come back in {key}");
            self.compacted_records = compacted_records;
        }
    }

    /// Asserts that no extent at the head or in its pages, and no table, refers to an object that is being deleted.
    pub fn on_delete(&mut self, key: &str) {
        self.tables.iter_mut().for_each(|tables| tables.on_delete(key));
        self.erasures.on_delete(key);
        let Some(object) = Object::parse(key) else { return };
        self.collection.on_delete(object, &self.head);
    }

    /// Asserts that an object which is being deleted is not needed by a pin that is too young to have expired.
    pub fn assert_unpinned(&self, key: &str, now_ms: i64) {
        let Some(object) = Object::parse(key) else { return };
        for pin in self.head.backup_destinations().filter_map(|backup| backup.pin) {
            let pinned = &self.states[&pin.slot];
            let is_young = now_ms - pinned.last_commit_ms() < i64::from(pin.lifetime_ms);
            let is_needed = is_young && self.collection.referenced_objects(pinned).contains(&object);
            assert!(!is_needed, "{key} was deleted while a backup had pinned it");
        }
    }

    /// Asserts that `state` is exactly the state after some commit of this chain.
    pub fn assert_contains(&self, state: &State) {
        let expected =
            self.states.get(&state.last_slot()).filter(|expected| expected.last_commit() == state.last_commit());
        assert!(expected.is_some(), "a process shows a commit that is not in the chain");
        assert!(expected == Some(state), "a process has another state than its commits lead to");
    }
}
