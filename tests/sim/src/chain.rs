//! The chain as it truly is. It sees every write that takes effect, so it knows which commit was first in each slot.

use std::collections::BTreeMap;

use bytes::Bytes;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{StoredCommit, keys};
use siltlog_metadata::{Fact, FormatLevel, IdempotencyKeyId, Slot, State};

use crate::history::{KEYED, PLAIN};
use crate::journal::Journal;
use crate::ledger::Ledger;

#[derive(Default)]
pub struct TrueChain {
    pub head: State,
    /// After each commit.
    states: BTreeMap<Slot, State>,
    compacted_records: u64,
    pub puts: u64,
    /// The greatest time of any commit.
    pub latest_ms: i64,
    pub ledger: Ledger,
    pub journal: Journal,
    /// How often each has been taken.
    pub tickets: BTreeMap<IdempotencyKeyId, usize>,
}

impl TrueChain {
    pub fn written(&mut self, key: &str, bytes: &Bytes) {
        self.puts += 1;
        let Some(slot) = keys::parse_commit(key).filter(|slot| *slot == self.head.next_slot()) else { return };
        let link = StoredCommit::decode(slot, bytes).unwrap();
        assert_eq!(link.commit.parent, self.head.last_commit(), "the chain has forked at {key}");
        let level = self.head.format_level();
        link.apply_to(&mut self.head).unwrap();
        assert_eq!(
            link.format_level(),
            self.head.format_level(),
            "{key} is stamped with another level than the store's"
        );
        for fact in link.commit.known_facts() {
            match fact {
                Fact::FormatLevelRaised(raised) => {
                    // A writer that joins later in the same commit has not begun to serve.
                    let before = self.states.last_key_value().map(|(_, state)| state);
                    let mut behind = before.into_iter().flat_map(|state| state.writers_below(FormatLevel(*raised)));
                    assert!(!behind.any(|writer| self.head.is_listed(writer.id)), "the level was raised over a writer");
                }
                Fact::TimesClamped(_) => {
                    assert!(self.head.format_level() > FormatLevel::FIRST, "{key} is above level {level}")
                }
                // No run lasts as long as this topic's retention, or as a deleted topic is kept.
                Fact::Trimmed(trimmed) if trimmed.topic != PLAIN[0].topic() => {}
                Fact::Trimmed(_) | Fact::TopicPurged(_) => panic!("records were removed before their time"),
                _ => {}
            }
        }
        self.latest_ms = self.latest_ms.max(link.commit.time_ms);
        link.commit.known_facts().for_each(|fact| self.ledger.read(fact));
        link.commit.known_facts().for_each(|fact| self.journal.read(fact));
        for fact in link.commit.known_facts() {
            if let Fact::IdempotencyKeyUsed(stub) = fact {
                *self.tickets.entry(stub.key.id).or_default() += 1;
            }
        }
        self.ledger.assert_agrees_with(&self.head);
        self.states.insert(slot, self.head.clone());
        if let Some(keyed) = self.head.topic(KEYED.topic()).and_then(|topic| topic.partition(0)) {
            let compacted_records = keyed.end_offset().0 as u64 - keyed.totals().records;
            assert!(compacted_records >= self.compacted_records, "compacted records have come back in {key}");
            self.compacted_records = compacted_records;
        }
    }

    pub fn deleted(&self, key: &str) {
        let Some(object) = Object::parse(key) else { return };
        let partitions = self.head.all_topics().flat_map(|topic| topic.partitions());
        let mut extents = partitions.flat_map(|(_, partition)| partition.extents());
        assert!(!extents.any(|extent| Object::of(&extent.block) == object), "{key} was deleted while it held records");
    }

    pub fn assert_holds(&self, state: &State) {
        let truth = self.states.get(&state.last_slot()).filter(|truth| truth.last_commit() == state.last_commit());
        assert!(truth.is_some(), "a process shows a commit that is not in the chain");
        assert!(truth == Some(state), "a process has another state than its commits lead to");
    }
}
